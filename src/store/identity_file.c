/*
 * identity_file.c
 *	  The file, outside the store, that says which store a cluster has.
 *
 * It is in pg_xact, because pg_upgrade copies that directory whole and nothing
 * there minds another name.  Like pg_control it is overwritten in place, which
 * needs no free space, and what changes at a mark lies in its first sector.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/fd.h"

#include "store/files/directory.h"
#include "store/hash.h"
#include "store/identity_file.h"

StaticAssertDecl(sizeof(MqIdentityFile) == 1136, "it is part of the format");

static pg_crc32c
file_crc(const MqIdentityFile *file)
{
	return mq_crc(file, offsetof(MqIdentityFile, has_topics), sizeof(*file));
}

/* False, with zeros, if it is missing or damaged. */
bool
mq_identity_file_read(const char *path, MqIdentityFile *file)
{
	int fd = OpenTransientFile(path, O_RDONLY);
	bool is_sound = fd >= 0 &&
					read(fd, file, sizeof(*file)) == sizeof(*file) &&
					file_crc(file) == file->crc &&
					file->data_directory[MAXPGPATH - 1] == '\0';

	if (fd >= 0)
		(void) CloseTransientFile(fd);
	if (!is_sound)
		memset(file, 0, sizeof(*file));
	return is_sound;
}

bool
mq_identity_file_write(const char *path, MqIdentityFile *file, int elevel)
{
	bool is_new = !mq_path_exists(path);

	file->crc = file_crc(file);
	if (!mq_write_whole_file(path, file, sizeof(*file), elevel))
		return false;
	fsync_fname(path, false);
	if (is_new)
		fsync_fname("pg_xact", true);
	return true;
}

/* Have it say that the store is this cluster's, in its present directory. */
void
mq_identity_file_claim(MqIdentityFile *file)
{
	file->system = GetSystemIdentifier();
	file->upgrading_to = 0;
	strlcpy(file->data_directory, DataDir, MAXPGPATH);
}

MqIdentity
mq_image_identity(const MqImage *image)
{
	const MqIdentity *identity = mq_section_find(mq_image_sections(image),
												 MQ_SECTION_IDENTITY);

	return identity ? *identity : (MqIdentity){0};
}

/* Whether this is the store that the file was written for. */
bool
mq_identity_file_names(const MqIdentityFile *file, MqIdentity store)
{
	if (memcmp(&store, &file->previous, sizeof(store)) == 0)
		return true;

	/* A mark that failed is made again with the same generation. */
	return file->next.generation != file->previous.generation &&
		   store.cluster == file->next.cluster &&
		   store.generation == file->next.generation;
}
