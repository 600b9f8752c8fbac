/* Assigns the roles of --columns to the columns of a data table. */
#ifndef VI_IO_ROLES_H
#define VI_IO_ROLES_H

#include "io/columns.h"
#include "kernels/kernel.h"

typedef enum {
  VI_ROLE_T,
  VI_ROLE_D,
  VI_ROLE_SIGMA,
  VI_ROLE_NOISE_GROUP,
  VI_ROLE_IMAG,
  VI_ROLE_COUNT
} vi_role;

typedef struct {
  double *role_values[VI_ROLE_COUNT];    /* nullptr for a role that no column has */
  const char *role_names[VI_ROLE_COUNT]; /* the name of its column; or nullptr */
  const char *role_units[VI_ROLE_COUNT]; /* the unit in that column's header; or nullptr */
  vi_matrix data;                        /* d, or with --each every set */
  vi_matrix imaginary;                   /* of the data; or without values */
  bool has_relative_sigmas;              /* a kernel supplied them */
  const char **set_names;                /* with --each */
  const char *group_labels;              /* each noise group's value is the offset of its label in this */
  const char *description;               /* of the roles, for the summary */
  bool *is_numeric;                      /* for each column of the table: the job reads it as numbers */
  bool is_positional;                    /* some role was inferred from the order of the columns */
} vi_column_roles;

typedef struct {
  const char *roles; /* as in --columns; nullptr to infer them */
  const char *by;
  bool each;
  const vi_kernel *kernel; /* or nullptr */
} vi_role_request;

/* `columns` is zero, except for `is_numeric`, which marks the columns that are already in use. */
vi_status vi_assign_roles(vi_context *cx, vi_pool *pool, const vi_table *table, vi_role_request request,
                          vi_column_roles *columns, vi_warning_list *warnings);

/* Infers the value of --columns from the header's names, and then from the order of the `candidates`. */
vi_status vi_infer_roles(vi_context *cx, vi_pool *pool, const vi_table *table, vi_role_request request,
                         const size_t *candidates, size_t candidate_count, const char **roles,
                         bool *is_positional, vi_warning_list *warnings);

/* Fails if a value in the row is invalid for its role. */
vi_status vi_check_row(vi_context *cx, const vi_column_roles *columns, size_t row);

#endif
