/*
 * layout.c
 *	  The store's geometry, its names, and the one wording of a damaged file.
 */
#include "postgres.h"

#include "store/layout.h"

const MqGeometry *mq_geometry;

/*
 * Backup tools and pg_rewind skip whatever is named like one of the server's
 * temporary files, at any depth.  True if it has had to change the name.
 */
bool
mq_mend_name(char *name)
{
	if (strncmp(name, "pgsql_tmp", strlen("pgsql_tmp")) != 0)
		return false;
	name[strlen("pgsql")] = '-';
	return true;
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
