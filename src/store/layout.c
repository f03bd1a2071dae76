/*
 * layout.c
 *	  The store's geometry, its names, and the one wording of a damaged file.
 */
#include "postgres.h"

#include <sys/stat.h>

#include "store/layout.h"

const MqGeometry *mq_geometry;

/*
 * Backup tools and pg_rewind skip whatever is named like one of the server's
 * temporary files, at any depth.  True if it has had to change the name.
 */
bool
mq_avoid_temp_prefix(char *name)
{
	if (strncmp(name, "pgsql_tmp", strlen("pgsql_tmp")) != 0)
		return false;
	name[strlen("pgsql")] = '-';
	return true;
}

/*
 * The first of the store's directories under a data directory that is a
 * symbolic link, which backups skip; or NULL.
 */
const char *
mq_linked_path(const char *data_directory)
{
	static const char *const paths[] = {MQ_DIR,			MQ_COMMITLOG_DIR,
										MQ_QUEUE_DIR,	MQ_INDEX_DIR,
										MQ_ARCHIVE_DIR, MQ_CONFIG_DIR};

	for (size_t i = 0; i < lengthof(paths); i++)
	{
		char path[MAXPGPATH];
		struct stat st;

		snprintf(path, sizeof(path), "%s/%s", data_directory, paths[i]);
		if (lstat(path, &st) == 0 && S_ISLNK(st.st_mode))
			return paths[i];
	}
	return NULL;
}

void
mq_damage_set(MqDamage *damage, const char *path, uint64 offset,
			  const char *problem)
{
	strlcpy(damage->path, path, sizeof(damage->path));
	damage->offset = offset;
	damage->problem = problem;
}

void
mq_damage_report(int elevel, const MqDamage *damage)
{
	ereport(
		elevel,
		(errcode(ERRCODE_DATA_CORRUPTED),
		 errmsg("file \"%s\" is damaged at offset %llu: %s", damage->path,
				(unsigned long long) damage->offset, damage->problem),
		 errhint(
			 "mq_verify() lists all faults, mq_rebuild() repairs consumequeue and index files, and mqstore.skip_damaged steps over damaged messages.")));
}
