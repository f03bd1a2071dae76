/*
 * identity_file.h
 *	  The file, outside the store, that says which store a cluster has.
 */
#ifndef MQ_IDENTITY_FILE_H
#define MQ_IDENTITY_FILE_H

#include "store/image.h"

#define MQ_IDENTITY_PATH "pg_xact/mqstore"

typedef struct MqIdentityFile
{
	pg_crc32c crc; /* of all that follows */
	uint32 has_topics;

	/*
	 * The checkpoint file has one of these.  They differ while it is replaced.
	 */
	MqIdentity previous;
	MqIdentity next;
	uint64 due; /* a generation that recovery from a backup has to reach */

	/* For pg_upgrade: system identifiers, and where the store was last seen. */
	uint64 system;
	uint64 upgrading_to;
	char data_directory[MAXPGPATH];
} MqIdentityFile;

extern bool mq_identity_file_read(const char *path, MqIdentityFile *file);
extern bool mq_identity_file_write(const char *path, MqIdentityFile *file,
								   int elevel);
extern void mq_identity_file_claim(MqIdentityFile *file);

extern MqIdentity mq_image_identity(const MqImage *image);
extern bool mq_identity_file_names(const MqIdentityFile *file,
								   MqIdentity store);

#endif
