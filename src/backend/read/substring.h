/*
 * substring.h
 *	  Finding bytes among bytes.
 */
#ifndef MQ_SUBSTRING_H
#define MQ_SUBSTRING_H

/* The first occurrence of a part that is not empty, or NULL. */
extern const char *mq_find_substring(const char *text, size_t length,
									 const char *part, size_t part_length);

/* False only if the text has neither. */
extern bool mq_may_have_substring_or_byte(const char *text, size_t length,
										  const char *part, size_t part_length,
										  char byte);

#endif
