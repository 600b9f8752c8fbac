/* The columns of a table that a job's options name: a model's variables, and the roles. */
#ifndef VI_IO_VARIABLES_H
#define VI_IO_VARIABLES_H

#include "io/roles.h"

typedef struct {
  const vi_options *options;
  const vi_kernel *kernel; /* or nullptr */
} vi_column_request;

/* The columns in the right side of --model, and in --scale-model. */
typedef struct {
  const char **names;
  vi_matrix values; /* without values if there are none */
} vi_variables;

/* The left side of --model has the role d. */
vi_status vi_read_job_columns(vi_context *cx, vi_pool *pool, const vi_table *table, vi_column_request request,
                              vi_variables *variables, vi_column_roles *columns, vi_warning_list *warnings);

/* The query borrows the request. */
vi_column_query vi_make_column_query(const vi_column_request *request);

#endif
