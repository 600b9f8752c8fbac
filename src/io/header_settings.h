/* The instrument settings and units that a file declares. */
#ifndef VI_IO_HEADER_SETTINGS_H
#define VI_IO_HEADER_SETTINGS_H

#include "io/roles.h"

typedef struct {
  const char *option;
  double value; /* in the option's unit */
  const char *unit;
} vi_header_value;

/* The values of those options that the user left unset. */
typedef struct {
  vi_header_value *values;
  size_t count;
  const char *t_unit; /* a value of --t-unit; or nullptr */
} vi_header_values;

/* Reads the kernel's header settings from the text above the table. `kernel` may be nullptr. */
vi_status vi_read_header_values(vi_context *cx, vi_pool *pool, const vi_table *table,
                                const vi_column_roles *columns, const vi_kernel *kernel,
                                const vi_options *options, vi_header_values *values);

/* A line of the form NAME [UNIT]: VALUE, or NAME = VALUE UNIT. */
typedef struct {
  char name[64], unit[24], text[64]; /* `text` is the value as typed, without quotes */
  double value;                      /* NaN if `text` is not a number */
} vi_header_entry;

/* Finds the first line of `text` whose name is among `names`, a list that | separates, and that has a value.
 */
bool vi_find_header_entry(const char *text, const char *names, vi_header_entry *entry);

#endif
