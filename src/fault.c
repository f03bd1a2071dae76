/*
 * fault.c
 *	  Fault points, armed by the file mq_faults/NAME in the data directory.
 *
 * The file holds one word: "crash", "error" and "trap" (a failed assertion) act
 * once, "pause" waits until the file is removed, "hold" does that only in a
 * client's backend, and "skip" makes MQ_FAULT_SKIPS true.
 */
#include "postgres.h"

#include "fault.h"

#ifdef MQ_FAULT_POINTS

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include "common/file_perm.h"
#include "miscadmin.h"

static void
pause_at(const char *path)
{
	char reached[MAXPGPATH + 8];
	int fd;

	snprintf(reached, sizeof(reached), "%s.reached", path);
	fd = open(reached, O_WRONLY | O_CREAT, pg_file_create_mode);
	if (fd >= 0)
		close(fd);
	while (access(path, F_OK) == 0)
		pg_usleep(5000);
}

bool
mq_fault_point(const char *name)
{
	char path[MAXPGPATH];
	char action[6] = {0};
	ssize_t length;
	int fd;

	snprintf(path, sizeof(path), "mq_faults/%s", name);
	fd = open(path, O_RDONLY);
	if (fd < 0)
		return false;
	length = read(fd, action, sizeof(action) - 1);
	close(fd);
	if (length < 4)
		return false;

	if (strcmp(action, "crash") == 0 && unlink(path) == 0)
		kill(getpid(), SIGKILL);
	if (strcmp(action, "error") == 0 && unlink(path) == 0)
		elog(ERROR, "fault point \"%s\" reached", name);
	if (strcmp(action, "trap") == 0 && unlink(path) == 0)
		Assert(false);
	if (strcmp(action, "pause") == 0 ||
		(strcmp(action, "hold") == 0 && MyBackendType == B_BACKEND))
		pause_at(path);
	return strncmp(action, "skip", 4) == 0;
}

#endif
