/* String utilities and parsers for option values. None depends on the locale. */
#ifndef VI_BASE_TEXT_H
#define VI_BASE_TEXT_H

#include "base/pool.h"

/* Returns true if all of `text` is one finite decimal number. */
bool vi_parse_number(const char *text, double *value);

/* Returns true if all of `text` is an integer from 1 to 2^31 - 1. */
bool vi_parse_count(const char *text, size_t *value);

/* Returns false if either string is nullptr. */
bool vi_equals_ignoring_case(const char *a, const char *b);

/* Returns the index of `word` in a list such as "a|b|c", ignoring case, or -1 if it is absent. */
int vi_find_choice(const char *choices, const char *word);

/* Returns the index of `name` in `names`, or `count` if it is absent. */
size_t vi_find_name(const char *const *names, size_t count, const char *name);

typedef struct {
  char **items;
  size_t count;
} vi_string_list;

/* Splits `text` at each separator outside parentheses, and trims spaces and tabs from the items. Returns an
 * empty list if allocation fails. */
vi_string_list vi_split_string(vi_pool *pool, const char *text, char separator);

/* Quotes `word` for a POSIX shell. Returns `word` itself if it needs no quotes, or if allocation fails. */
const char *vi_quote_for_shell(vi_pool *pool, const char *word);

/* Appends to the string in a buffer of `size` bytes, truncating if necessary. */
void vi_append_formatted(char *message, size_t size, const char *format, ...) VI_PRINTF(3);

#endif
