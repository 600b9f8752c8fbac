/* Splits a job's data into parts, each with its own rows: all that --where keeps, or one part for each group
 * of --by. */
#ifndef VI_IO_PARTS_H
#define VI_IO_PARTS_H

#include "api/problem.h"
#include "io/header_settings.h"

typedef struct {
  vi_column_roles columns;         /* with complex data stacked, or rotated onto the real axis */
  vi_array arrays[VI_ARRAY_ROLES]; /* the problem's arrays for these rows */
  size_t *row_indices;             /* in the table, from 0; nullptr if the rows are the table's */
  bool is_stacked;                 /* the real parts come first, and then the imaginary ones */
  double phase;                    /* by which the signal was rotated, in radians; or NaN */
  const vi_table *table;           /* of its file; nullptr for a demo */
  vi_header_values settings;
  bool has_own_arrays;      /* else the job's problem has its arrays */
  size_t first_set;         /* the job's index of the first column of data */
  const char *failure;      /* why its file could not be read; or nullptr */
  vi_warning_list warnings; /* about its file, in a job with several */
  /* The sets that --shared has joined, as in vi_row_source. */
  const char *const *joined_set_names;
  const size_t *joined_set_starts;
  size_t joined_set_count;
} vi_part;

/* The data of all rows. The arrays that have a row for each datum come from `problem`. */
typedef struct {
  const vi_problem *problem;
  const vi_table *table;
  const vi_column_roles *columns;
  vi_matrix imaginary_matrix; /* of H; or without values */
  const vi_kernel *kernel;    /* or nullptr */
} vi_part_source;

/* `scratch` owns the list, and the problem's pool owns the parts' arrays. */
vi_status vi_split_parts(vi_context *cx, vi_pool *scratch, const vi_part_source *source, vi_part **parts,
                         size_t *count, vi_warning_list *warnings);

#endif
