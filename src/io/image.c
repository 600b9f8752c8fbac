#include "io/image.h"

#include "base/text.h"
#include <limits.h>
#include <math.h>
#include <string.h>

bool vi_may_be_image(const vi_problem *problem) {
  const vi_options *options = &problem->options;
  return (options->psf || problem->psf.values) && !options->columns && !options->each && !options->by &&
         !options->where;
}

/* Gives the table's values as one column, in row-major order. */
static vi_status flatten_table(vi_context *cx, vi_pool *pool, const vi_table *table, vi_matrix *column) {
  const vi_matrix values = table->values;
  for (size_t j = 0; j < values.cols; j++)
    if (vi_get_column_kind(table, j) == VI_TEXT_COLUMN)
      return VI_INPUT_ERROR(cx, "%s: column %zu holds text, so it is no image", table->path, j + 1);
  if (table->imaginary.values || values.rows * values.cols == 0)
    return VI_INPUT_ERROR(
        cx, table->imaginary.values ? "%s is complex, but a convolution is real" : "%s is empty",
        table->path);
  const bool is_row_major = values.col_stride == 1 && values.row_stride == values.cols;
  *column =
      vi_as_column(is_row_major ? values.values : vi_clone_matrix(pool, vi_view_transpose(values)).values,
                   values.rows * values.cols);
  return vi_check_allocation(cx, pool);
}

static vi_status read_array(vi_context *cx, vi_job *job, const char *option, const char *name,
                            const vi_table **table, vi_matrix *column) {
  VI_TRY(vi_prefix_error(
      cx, vi_read_job_input(cx, job, option, name, (vi_read_hints){.allow_any_shape = true}, table), "--%s",
      option));
  return vi_prefix_error(cx, flatten_table(cx, job->problem->pool, *table, column), "--%s", option);
}

static size_t count_long_axes(const vi_table *table) {
  return (size_t)(table->shape[0] > 1) + (table->shape[1] > 1) + (table->shape[2] > 1);
}

static vi_status apply_mask(vi_context *cx, vi_job *job, vi_table *table) {
  const vi_table *mask_table;
  vi_matrix mask = {};
  VI_TRY(read_array(cx, job, "mask", job->problem->options.mask, &mask_table, &mask));
  if (table->values.cols != 1 || mask.rows != table->values.rows ||
      (count_long_axes(mask_table) > 1 && count_long_axes(table) > 1 &&
       memcmp(mask_table->shape, table->shape, sizeof mask_table->shape) != 0))
    return VI_INPUT_ERROR(cx,
                          "--mask needs data that are an image or one column, and has to be of their shape");
  for (size_t i = 0; i < mask.rows; i++)
    VI_AT(table->values, i, 0) = mask.values[i] != 0 ? NAN : VI_AT(table->values, i, 0);
  return VI_OK;
}

vi_status vi_apply_image_options(vi_context *cx, vi_job *job, vi_table *table) {
  vi_problem *problem = job->problem;
  const vi_table *psf;
  vi_matrix psf_values = {};
  if (problem->options.psf) {
    VI_TRY(read_array(cx, job, "psf", problem->options.psf, &psf, &psf_values));
    VI_TRY(vi_set_psf(problem, psf_values.values, psf->axis_count, psf->shape, cx->error));
    problem->psf.is_raw = psf->is_raw_image;
  }
  if (vi_may_be_image(problem) && (table->values.cols > 1 || table->axis_count > 2)) {
    char shape[80] = "";
    for (size_t axis = 0; axis < table->axis_count; axis++)
      vi_append_formatted(shape, sizeof shape, "%s%zu", axis ? "x" : "", table->shape[axis]);
    if (count_long_axes(table) > 1 && problem->psf.axes == 1 && problem->psf.shape[0] > 1 &&
        isnan(problem->options.channel_axis))
      return VI_INPUT_ERROR(
          cx, "the psf is a vector, but %s is %s; name the column of data with --columns, or use --each",
          table->path, shape);
    if (count_long_axes(table) > 1 && problem->options.shape &&
        !vi_equals_ignoring_case(problem->options.shape, shape))
      return VI_INPUT_ERROR(cx, "--shape is %s, but the image is %s", problem->options.shape, shape);
    if (count_long_axes(table) > 1)
      VI_TRY(vi_set(problem, "shape", shape, cx->error));
    VI_TRY(flatten_table(cx, problem->pool, table, &table->values));
    table->kinds = nullptr;
    table->origins = nullptr;
    memset(table->names, 0, sizeof table->names);
  }
  return problem->options.mask ? apply_mask(cx, job, table) : VI_OK;
}

vi_status vi_convert_to_csr(vi_context *cx, vi_pool *pool, const vi_coordinate_matrix *entries,
                            vi_sparse_matrix *matrix) {
  if (entries->count > INT_MAX)
    return VI_FAIL(cx, VI_ERROR_TOO_LARGE, "a sparse matrix may have at most %d entries", INT_MAX);
  int *starts = VI_NEW(pool, int, entries->rows + 2);
  int *columns = vi_allocate(pool, entries->count, sizeof(int));
  double *values = vi_allocate_doubles(pool, entries->count);
  VI_TRY(vi_check_allocation(cx, pool));
  /* A counting sort by row. The offsets start one position late, and filling the rows moves them into place.
   */
  for (size_t k = 0; k < entries->count; k++)
    starts[entries->row[k] + 2]++;
  for (size_t i = 2; i <= entries->rows; i++)
    starts[i] += starts[i - 1];
  for (size_t k = 0; k < entries->count; k++) {
    const int position = starts[entries->row[k] + 1]++;
    columns[position] = (int)entries->column[k];
    values[position] = entries->real[k];
  }
  *matrix = (vi_sparse_matrix){entries->rows, entries->cols, starts, columns, values};
  return VI_OK;
}
