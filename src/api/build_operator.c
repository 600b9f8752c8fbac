/* Builds and validates a structured H: a sparse matrix, a pair of callbacks, or a convolution. */
#include "api/build_image.h"

#include "operator/convolution.h"
#include "stats/random.h"
#include <math.h>

static vi_status validate_csr(vi_context *cx, const vi_csr_matrix *matrix, const char *name) {
  for (size_t i = 0; i < matrix->rows; i++) {
    if (matrix->row_start[0] != 0 || matrix->row_start[i + 1] < matrix->row_start[i] ||
        matrix->row_start[i + 1] > INT32_MAX)
      return VI_INPUT_ERROR(cx, "the starts of the rows of %s must rise from 0, but fail at row %zu", name,
                            i + 1);
    for (size_t index = matrix->row_start[i]; index < matrix->row_start[i + 1]; index++) {
      if (matrix->column[index] >= matrix->cols)
        return VI_INPUT_ERROR(cx, "row %zu of %s has an entry outside its %zu columns", i + 1, name,
                              matrix->cols);
      if (!isfinite(matrix->value[index]))
        return VI_INPUT_ERROR(cx, "row %zu, column %zu of %s is %s", i + 1, (size_t)matrix->column[index] + 1,
                              name, isnan(matrix->value[index]) ? "missing or NaN" : "infinite");
    }
  }
  return vi_check_entries(cx, vi_as_column(matrix->value, matrix->row_start[matrix->rows]), name, false);
}

vi_status vi_wrap_sparse_matrix(vi_context *cx, vi_pool *pool, vi_sparse_matrix given, const char *name,
                                vi_operator *map) {
  vi_csr_matrix *matrix = VI_NEW(pool, vi_csr_matrix, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *matrix = (vi_csr_matrix){.rows = given.rows,
                            .cols = given.cols,
                            .row_start = (uint32_t *)given.starts,
                            .column = (uint32_t *)given.columns,
                            .value = (double *)given.values};
  VI_TRY(validate_csr(cx, matrix, name));
  *map = vi_make_sparse_operator(matrix);
  return VI_OK;
}

/* The dot-product test y' (H x) = (H' y)' x, on random sign vectors. The tolerance admits single
 * precision. */
static vi_status check_adjoint(vi_context *cx, const vi_operator *map, const vi_share *shares,
                               const char *name) {
  VI_SCRATCH(scratch);
  const vi_matrix x = vi_allocate_zero_matrix(&scratch, map->cols, 1);
  const vi_matrix y = vi_allocate_zero_matrix(&scratch, map->rows, 1);
  const vi_matrix forward_product = vi_allocate_zero_matrix(&scratch, map->rows, 1);
  const vi_matrix adjoint_product = vi_allocate_zero_matrix(&scratch, map->cols, 1);
  double *work = vi_allocate_doubles(&scratch, map->workspace_size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  double max_error = 0;
  for (uint64_t k = 0; k < 3; k++) {
    vi_random random = {.seed = 2, .family = VI_STREAM_SKETCH, .stream = 2 * k};
    vi_draw_rademacher(random, shares[1].first, x.values, x.rows);
    random.stream++;
    vi_draw_rademacher(random, shares[0].first, y.values, y.rows);
    vi_fill_matrix(adjoint_product, 0);
    VI_TRY(map->ops->apply(cx, map, x, forward_product, work));
    VI_TRY(map->ops->add_adjoint_product(cx, map, 1, y, adjoint_product, work));
    const double forward_squares =
        vi_allreduce_dot(cx, forward_product.values, forward_product.values, y.rows);
    const double adjoint_squares =
        vi_allreduce_dot(cx, adjoint_product.values, adjoint_product.values, x.rows);
    const double norm = sqrt(forward_squares + adjoint_squares);
    if (!isfinite(norm))
      return VI_INPUT_ERROR(cx, "the operator %s gives values that are not finite", name);
    const double forward_dot = vi_allreduce_dot(cx, y.values, forward_product.values, y.rows);
    const double adjoint_dot = vi_allreduce_dot(cx, x.values, adjoint_product.values, x.rows);
    max_error = fmax(max_error, fabs(forward_dot - adjoint_dot) / norm);
  }
  if (max_error > 1e-4)
    return VI_INPUT_ERROR(
        cx, "the adjoint of %s is not its transpose: on random vectors the two differ by %.2g of their size",
        name, max_error);
  return VI_OK;
}

vi_status vi_wrap_callback_operator(vi_context *cx, vi_pool *pool, vi_linear_operator given,
                                    const vi_share *shares, const char *name, vi_operator *map) {
  vi_linear_operator *callbacks = VI_NEW(pool, vi_linear_operator, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *callbacks = given;
  *map = vi_make_callback_operator(callbacks);
  return check_adjoint(cx, map, shares, name);
}

/* The image solver makes its own convolution, so the map then has only its extents. */
static vi_status build_convolution(vi_context *cx, vi_builder *builder, vi_operator *map) {
  vi_image_model image;
  VI_TRY(vi_describe_channels(cx, builder, &image));
  VI_TRY(vi_prepare_psf(cx, builder, &image.psf));
  VI_TRY(vi_choose_image_solver(cx, builder, image));
  *map = (vi_operator){.rows = builder->rows, .cols = builder->rows};
  if (builder->model->image)
    return VI_OK;
  return vi_create_convolution(cx, builder->pool, image.psf, image.extents, vi_get_boundary(builder->options),
                               map);
}

vi_status vi_build_operator(vi_context *cx, vi_builder *builder) {
  const vi_problem *problem = builder->problem;
  const vi_share shares[] = {problem->ranks.shares[VI_DATA_ROWS], problem->ranks.shares[VI_OWN_ROWS]};
  if (problem->psf.values)
    VI_TRY(build_convolution(cx, builder, &builder->map));
  else if (problem->sparse[0].starts)
    VI_TRY(vi_wrap_sparse_matrix(cx, builder->pool, problem->sparse[0], "H", &builder->map));
  else
    VI_TRY(vi_wrap_callback_operator(cx, builder->pool, problem->callbacks[0], shares, "H", &builder->map));
  builder->model->matrix = (vi_matrix){.rows = builder->map.rows, .cols = builder->map.cols};
  if (builder->map.rows != builder->rows)
    return VI_INPUT_ERROR(cx, "H has %zu rows and %zu columns, but there are %zu data%s", builder->map.rows,
                          builder->map.cols, builder->rows,
                          builder->map.cols == builder->rows ? "; is it transposed?" : "");
  return VI_OK;
}
