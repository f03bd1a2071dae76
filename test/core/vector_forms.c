/*
 * vector_forms.c
 *	  Compares each vector form that this processor has with the portable one.
 *
 * Inputs lie against pages that cannot be read, so that no form reads past them.
 */
#include "postgres.h"

/* The server's own would not link. */
#undef Assert
#define Assert(condition) ((condition) ? (void) 0 : abort())

#include "store/crc.c" /* NOLINT(bugprone-suspicious-include): for its statics */

#include <sys/mman.h>

#include "backend/read/substring.c" /* NOLINT(bugprone-suspicious-include) */

#undef printf

#define AREA_BYTES 65536L
#define ROUNDS 100000

static char *
guarded_area(void)
{
	char *area = mmap(NULL, 3 * AREA_BYTES, PROT_NONE,
					  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (area == MAP_FAILED ||
		mprotect(area + AREA_BYTES, AREA_BYTES, PROT_READ | PROT_WRITE) != 0)
		abort();
	return area + AREA_BYTES;
}

/* At either end of the area, or anywhere. */
static const char *
some_place(const char *area, size_t length)
{
	size_t room = AREA_BYTES - length;
	int choice = random() % 3;

	return area + (choice == 0 ? 0 :
				   choice == 1 ? room :
								 random() % (room + 1));
}

static bool
crcs_agree(const char *data, size_t length)
{
	pg_crc32c right = crc_portable(data, length);
	bool agree = mq_crc(data, 0, length) == right;

#ifdef HAS_VECTOR_FORMS
	if (length >= MIN_VECTOR_BYTES && can_use_streams())
		agree &= crc_in_streams(data, length) == right;
	if (length >= MIN_VECTOR_BYTES && can_fold())
		agree &= crc_by_folding(data, length) == right;
#endif
	return agree;
}

/* With the only such byte anywhere in the text, or just outside it. */
static bool
rare_bytes_agree(char *area, const char *text, size_t length, const char *part,
				 size_t part_length)
{
	long at = text - area - 1 + random() % (long) (length + 2);
	char *place = area + Min(Max(at, 0), AREA_BYTES - 1);
	char saved = *place;
	bool agree;

	if (random() % 2)
		*place = '!';
	agree = mq_may_have_substring_or_byte(text, length, part, part_length,
										  '!') ||
			(!memchr(text, '!', length) &&
			 !memmem(text, length, part, part_length));
	*place = saved;
	return agree;
}

/* The argument is a seed. */
int
main(int argc, char **argv)
{
	char *area = guarded_area();
	int wrong_crcs = 0;
	int wrong_finds = 0;
	int found = 0;
	const char absent[70] = {0};

	srandom(argc > 1 ? strtol(argv[1], NULL, 10) : 0);
	for (int i = 0; i < AREA_BYTES; i++)
		area[i] = random();
	for (int i = 0; i < ROUNDS; i++)
	{
		size_t length = i % 100 == 99 ? random() % AREA_BYTES : i % 1500;

		wrong_crcs += !crcs_agree(some_place(area, length), length);
	}

	/* Few letters, so that near misses are common. */
	for (int i = 0; i < AREA_BYTES; i++)
		area[i] = "aaab\xff"[random() % 5];
	for (int i = 0; i < ROUNDS; i++)
	{
		size_t length = random() % 400;
		size_t part_length = 1 + random() % (i % 10 ? 12 : 300);
		const char *text = some_place(area, length);
		const char *part = i % 2 && part_length <= length ?
							   text + length - part_length :
							   some_place(area, part_length);
		const char *right = memmem(text, length, part, part_length);

		found += right != NULL;
#ifdef HAS_VECTOR_FORM
		if (length >= part_length - 1 + WIDTH &&
			__builtin_cpu_supports("avx2"))
			wrong_finds += find_with_vectors(text, length, part,
											 part_length) != right;
#endif
		wrong_finds += mq_find_substring(text, length, part, part_length) !=
					   right;
		wrong_finds += !rare_bytes_agree(area, text, length, part,
										 part_length);
		wrong_finds += !rare_bytes_agree(area, text, length, absent,
										 Min(part_length, sizeof(absent)));
	}
	printf("%d %d %d\n", wrong_crcs, wrong_finds, found * 100 / ROUNDS);
	return 0;
}
