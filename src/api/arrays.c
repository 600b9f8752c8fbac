#include "api/arrays.h"

#include <limits.h>
#include <math.h>

static constexpr double MAX_MAGNITUDE = 1e60;
static constexpr double MIN_MAGNITUDE = 1e-60;

vi_status vi_check_extent(vi_context *cx, vi_array array, const char *name) {
  if (!array.values || array.rows == 0 || array.cols == 0)
    return VI_INPUT_ERROR(cx, "%s is empty", name);
  if (array.rows > INT_MAX || array.cols > INT_MAX || array.row_stride > INT_MAX ||
      array.col_stride > INT_MAX)
    return VI_INPUT_ERROR(cx, "%s has an extent or a stride above %d", name, INT_MAX);
  return VI_OK;
}

vi_status vi_check_entries(vi_context *cx, vi_matrix matrix, const char *name, bool allows_missing) {
  double max_magnitude = vi_compute_max_abs(matrix);
  const bool is_all_finite = !isnan(max_magnitude);
  for (size_t i = 0; !is_all_finite && i < matrix.rows; i++)
    for (size_t j = 0; j < matrix.cols; j++) {
      const double entry = VI_AT(matrix, i, j);
      max_magnitude = fmax(max_magnitude, fabs(entry));
      if (isfinite(entry) || (allows_missing && isnan(entry)))
        continue;
      const char *description = isnan(entry) ? "missing or NaN" : "infinite";
      if (matrix.cols > 1)
        return VI_INPUT_ERROR(cx, "row %zu, column %zu of %s is %s", i + 1, j + 1, name, description);
      const size_t first_row = allows_missing ? cx->first_row : 0;
      return VI_INPUT_ERROR(cx, "row %zu of %s is %s", first_row + i + 1, name, description);
    }
  if (max_magnitude > MAX_MAGNITUDE || (max_magnitude > 0 && max_magnitude < MIN_MAGNITUDE))
    return VI_INPUT_ERROR(cx, "the largest entry of %s is %g; choose units that put it between %g and %g",
                          name, max_magnitude, MIN_MAGNITUDE, MAX_MAGNITUDE);
  return VI_OK;
}

vi_status vi_validate_matrix(vi_context *cx, vi_pool *pool, vi_array array, const char *name, size_t rows,
                             size_t cols, vi_matrix *matrix) {
  if (rows && array.rows != rows)
    return VI_INPUT_ERROR(cx, "%s has %zu rows and %zu columns, but there are %zu data%s", name, array.rows,
                          array.cols, rows, array.cols == rows ? "; is it transposed?" : "");
  if (cols && array.cols != cols)
    return VI_INPUT_ERROR(cx, "%s has %zu columns, but needs %zu", name, array.cols, cols);
  *matrix = vi_borrow_matrix(pool, array);
  VI_TRY(vi_check_allocation(cx, pool));
  return vi_check_entries(cx, *matrix, name, false);
}

vi_status vi_copy_validated_vector(vi_context *cx, vi_pool *pool, vi_array array, const char *name,
                                   size_t size, bool allows_missing, const double **vector) {
  *vector = nullptr;
  if (!array.values)
    return VI_OK;
  if (array.rows > 1 && array.cols > 1)
    return VI_INPUT_ERROR(cx, "%s must be one row or one column, not %zu by %zu", name, array.rows,
                          array.cols);
  if (size && array.rows * array.cols != size)
    return VI_INPUT_ERROR(cx, "%s has %zu values, but needs %zu", name, array.rows * array.cols, size);
  const vi_matrix view = {.values = (double *)array.values,
                          .rows = array.rows,
                          .cols = array.cols,
                          .row_stride = array.row_stride,
                          .col_stride = array.col_stride};
  const vi_matrix copy = vi_clone_matrix(pool, view.cols > 1 ? vi_view_transpose(view) : view);
  VI_TRY(vi_check_allocation(cx, pool));
  *vector = copy.values;
  return vi_check_entries(cx, copy, name, allows_missing);
}
