/* Reads the files that options name. */
#include "io/job.h"

#include "base/text.h"
#include "io/image.h"
#include "model/noise.h"
#include <string.h>

/* An option whose value may name a file. */
typedef struct {
  const char *option, *value;
  vi_array_role role;
  bool is_file, is_matrix, may_be_sparse;
} file_option;

static bool is_extra_file_name(const char *text) {
  const char *suffix = strrchr(text, '.');
  return vi_table_file_exists(text) ||
         (suffix && vi_find_choice(".csv|.txt|.dat|.tsv|.npy|.npz|.mat|.mtx|.xlsx|.gz", suffix) >= 0);
}

vi_status vi_read_job_input(vi_context *cx, vi_job *job, const char *role, const char *name,
                            vi_read_hints hints, const vi_table **table) {
  vi_pool *pool = job->problem->pool;
  vi_input *input = VI_NEW(job->pool, vi_input, 1);
  VI_TRY(vi_check_allocation(cx, job->pool));
  hints.decimal = (vi_decimal_choice)job->problem->options.decimal;
  VI_TRY(vi_read_table(cx, pool, name, hints, &input->table));
  if (!hints.query)
    VI_TRY(vi_drop_index_column(cx, pool, &input->table));
  for (size_t k = 0; k < input->table.warnings.count; k++)
    vi_append_warning(pool, &job->input_warnings, "%s: %s", input->table.path,
                      input->table.warnings.items[k]);
  input->role = role;
  *(job->last_input ? &job->last_input->next : &job->inputs) = input;
  job->last_input = input;
  *table = &input->table;
  return vi_check_allocation(cx, pool);
}

/* Sets `array`, or `sparse` if the file is sparse and the option allows that. */
static vi_status read_option_file(vi_context *cx, vi_job *job, const file_option *file, vi_array *array,
                                  vi_sparse_matrix *sparse) {
  const vi_table *table = nullptr;
  vi_matrix matrix;
  *array = (vi_array){};
  *sparse = (vi_sparse_matrix){};
  const vi_read_hints hints = {
      .needs_several_columns = file->is_matrix, .keep_sparse = file->may_be_sparse, .is_matrix = true};
  const vi_status status = vi_read_job_input(cx, job, file->option, file->value, hints, &table);
  if (status != VI_OK)
    return vi_prefix_error(cx, status, "--%s", file->option);
  if (!table->values.values)
    return vi_convert_to_csr(cx, job->problem->pool, &table->entries, sparse);
  const bool is_bound = file->role == VI_LOWER_BOUNDS || file->role == VI_UPPER_BOUNDS;
  vi_matrix *imaginary = file->role == VI_MATRIX ? &job->imaginary_matrix : nullptr;
  VI_TRY(vi_get_numeric_matrix(cx, table, is_bound, &matrix, imaginary));
  *array = vi_as_array(matrix);
  if (file->is_matrix)
    vi_report_ambiguous_header(job->problem->pool, table, &job->input_warnings);
  return vi_check_allocation(cx, job->problem->pool);
}

static file_option describe_prior_option(const char *name) {
  const bool is_file =
      name && !vi_is_built_in_prior(name) && (strpbrk(name, "./") || vi_table_file_exists(name));
  return (file_option){"prior", name, VI_PRIOR_MATRIX, .is_file = is_file, .is_matrix = true};
}

static bool is_given_and_not_number(const char *value) {
  return value && !vi_parse_number(value, &(double){});
}

vi_status vi_read_prior_matrix(vi_context *cx, vi_job *job, const char *name, vi_array *matrix) {
  const file_option file = describe_prior_option(name);
  return file.is_file ? read_option_file(cx, job, &file, matrix, &(vi_sparse_matrix){}) : VI_OK;
}

static vi_status read_penalty_files(vi_context *cx, vi_job *job) {
  const vi_text_list *penalties = &job->problem->options.penalties;
  for (size_t k = 0; k < penalties->count; k++) {
    file_option file = describe_prior_option(penalties->items[k]);
    if (!file.is_file || vi_is_built_in_penalty(file.value))
      continue;
    file.option = "penalty";
    file.may_be_sparse = true;
    vi_penalty_matrix *matrix = &job->problem->penalty_matrices[k];
    vi_invalidate_cache(job->problem);
    VI_TRY(read_option_file(cx, job, &file, &matrix->dense, &matrix->sparse));
  }
  return VI_OK;
}

vi_status vi_read_option_files(vi_context *cx, vi_job *job) {
  const vi_options *options = &job->problem->options;
  file_option prior = describe_prior_option(options->prior);
  prior.may_be_sparse = true;
  /* Only a dense H can have its rows selected or stacked. */
  const bool is_complex = (job->table && job->table->imaginary.values) ||
                          (options->columns && strcasestr(options->columns, "imag"));
  const bool uses_whole_matrix = !options->where && !options->by && !is_complex;
  const file_option files[] = {
      {"matrix", options->matrix, VI_MATRIX, .is_file = true, .is_matrix = true,
       .may_be_sparse = uses_whole_matrix},
      {"grid", options->grid, VI_GRID, .is_file = options->grid && !vi_is_grid_range(options->grid)},
      {"t2", options->t2, VI_POINTS2, .is_file = options->t2 && !vi_is_grid_range(options->t2)},
      {"grid2", options->grid2, VI_GRID2, .is_file = options->grid2 && !vi_is_grid_range(options->grid2)},
      {"irf", options->irf, VI_IRF, .is_file = true},
      prior,
      {"prior-mean", options->prior_mean, VI_PRIOR_MEAN,
       .is_file = is_given_and_not_number(options->prior_mean)},
      {"lower", options->lower, VI_LOWER_BOUNDS, .is_file = is_given_and_not_number(options->lower)},
      {"upper", options->upper, VI_UPPER_BOUNDS, .is_file = is_given_and_not_number(options->upper)},
      {"extra", options->extra, VI_EXTRA, .is_file = options->extra && is_extra_file_name(options->extra),
       .is_matrix = true},
      {"correlation", options->correlation, VI_COVARIANCE,
       .is_file = options->correlation && !vi_is_correlation_model(options->correlation), .is_matrix = true},
      {"points", options->points, VI_NODES, .is_file = true},
      {"cell-weights", options->cell_weights, VI_CELL_WEIGHTS,
       .is_file = options->cell_weights && vi_find_choice("auto|none", options->cell_weights) < 0},
      {"functional", options->functional, VI_FUNCTIONALS, .is_file = true, .is_matrix = true},
  };
  for (const file_option *file = files; file < files + VI_COUNT(files); file++) {
    if (!file->value || !file->is_file)
      continue;
    vi_array array;
    vi_sparse_matrix sparse;
    VI_TRY(read_option_file(cx, job, file, &array, &sparse));
    if (sparse.starts)
      VI_TRY(vi_set_sparse(job->problem, file->role, sparse, cx->error));
    VI_TRY(vi_set_array(job->problem, file->role, array, cx->error));
  }
  return read_penalty_files(cx, job);
}
