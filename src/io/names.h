/* Compares the names of columns and settings, and extracts their units. */
#ifndef VI_IO_NAMES_H
#define VI_IO_NAMES_H

#include "io/table.h"

bool vi_is_word_character(char c);

/* The index in `choices`, a list that | separates, of the first `length` bytes of `name`; or -1. Letter case
 * and all but word characters are ignored on both sides. `choices` may be nullptr. */
int vi_find_name_key(const char *choices, const char *name, size_t length);

/* The name without a leading minus sign, which is ASCII or U+2212. */
const char *vi_skip_minus_sign(const char *name);

/* The unit in a name such as "Time (s)", "time [ms]", "Re(Z)/Ohm" or "t_us", or else in the second header
 * line. nullptr if there is none, or if allocation fails. */
const char *vi_get_column_unit(vi_pool *pool, const vi_table *table, size_t column);

#endif
