/* A grid's prior has two forms: the sparse L, and the covariance root T = diag(1 / weights) C diag(sds),
 * where C is the cosine basis. T needs no factorisation, whose bandwidth would be a whole plane in 3-D. */
#include "model/prior/matern.h"

#include "base/factorisation.h"
#include "base/simd.h"

/* A longer axis has no dense basis, and takes the banded factor of L. */
static constexpr size_t MAX_DENSE_AXIS_LENGTH = 512;
static constexpr size_t BUFFER_SIZE = 16 * MAX_DENSE_AXIS_LENGTH;

/* It keeps the correlation matrix of close or equal nodes positive definite. */
static constexpr double NUGGET = 1e-9;

double vi_compute_axis_eigenvalue(const vi_grid *grid, size_t axis, double frequency) {
  return vi_square(2 * sin(M_PI_2 * frequency / (double)grid->shape[axis]) / vi_get_cell_size(grid, axis));
}

double vi_compute_mode_variance(const vi_matern_shape *shape, const double *eigenvalues) {
  double symbol = 1, variance = 1;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++)
    symbol += vi_square(shape->length[axis]) * eigenvalues[axis];
  for (size_t k = 0; k < shape->order; k++)
    variance /= symbol;
  return variance;
}

static double get_weight(const double *weights, size_t j) { return weights ? weights[j] : 1; }

/* ---- Scattered nodes ---- */

double vi_compute_node_diameter(vi_matrix nodes) {
  double diameter = 0;
  for (size_t axis = 0; axis < nodes.cols; axis++) {
    double low = INFINITY, high = -INFINITY;
    for (size_t j = 0; j < nodes.rows; j++) {
      low = fmin(low, VI_AT(nodes, j, axis));
      high = fmax(high, VI_AT(nodes, j, axis));
    }
    diameter = hypot(diameter, high - low);
  }
  return diameter;
}

VI_VECTORISED static void fill_correlation_column(vi_matrix nodes, const vi_matern_shape *shape, size_t j,
                                                  double *column) {
  const double linear = shape->order > 1, quadratic = shape->order > 2 ? 1.0 / 3 : 0;
  for (size_t i = j; i < nodes.rows; i++) {
    double square = 0;
    for (size_t axis = 0; axis < nodes.cols; axis++)
      square += vi_square(VI_AT(nodes, i, axis) - VI_AT(nodes, j, axis));
    const double distance = sqrt(square) / shape->length[0];
    /* The limit avoids subnormal numbers in the factorisation. */
    column[i] = distance < 60 ? (1 + distance * (linear + quadratic * distance)) * exp(-distance) : 0;
  }
  column[j] += NUGGET;
}

void vi_fill_matern_correlations(vi_matrix nodes, const vi_matern_shape *shape, vi_matrix correlations) {
  VI_PARALLEL_FOR(10 * nodes.rows * nodes.rows, j, nodes.rows, 1,
                  fill_correlation_column(nodes, shape, j, vi_get_column(correlations, j)));
}

typedef struct {
  vi_covariance_root root;
  vi_matrix inverse; /* L, which is lower triangular */
} triangular_root;

static void apply_triangular_root(const vi_covariance_root *root, bool is_adjoint, vi_matrix in,
                                  vi_matrix out) {
  const vi_matrix inverse = ((const triangular_root *)root)->inverse;
  vi_copy_matrix(in, out);
  vi_solve_triangular(is_adjoint ? vi_view_transpose(inverse) : inverse, !is_adjoint, out);
}

static vi_status create_node_prior(vi_context *cx, vi_pool *pool, vi_matrix nodes,
                                   const vi_matern_shape *shape, const double *weights, vi_prior_form form,
                                   vi_prior *prior) {
  const size_t size = nodes.rows;
  const vi_matrix factor = vi_allocate_zero_matrix(pool, size, size);
  double *variances = vi_allocate_doubles(pool, size);
  triangular_root *root = VI_NEW(pool, triangular_root, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_fill_matern_correlations(nodes, shape, factor);
  if (vi_factorise_cholesky(factor) != 0 || !vi_invert_triangular(factor, true))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the Matern covariance of length %g is not positive definite",
                   shape->length[0]);
  for (size_t j = 0; j < size; j++) {
    vi_scale_matrix(vi_view_columns(factor, j, 1), get_weight(weights, j));
    variances[j] = (1 + NUGGET) / vi_square(get_weight(weights, j));
    prior->penalty.log_det += log(VI_AT(factor, j, j));
  }
  *root =
      (triangular_root){.root = {.apply = apply_triangular_root, .variances = variances}, .inverse = factor};
  prior->penalty.root = &root->root;
  return form == VI_FACTOR_ONLY ? VI_OK : vi_convert_dense_to_csr(cx, pool, factor, &prior->matrix);
}

/* ---- The covariance root of a grid ---- */

typedef struct {
  vi_covariance_root root;
  vi_extents extents;
  vi_matrix bases[VI_MAX_AXES]; /* a mode in each column */
  const double *mode_sds, *weights;
} cosine_root;

/* lines = basis * lines, for a view with one unit stride. */
static void transform_lines(vi_matrix basis, vi_matrix lines) {
  double buffer[BUFFER_SIZE];
  const size_t width = BUFFER_SIZE / lines.rows;
  for (size_t first = 0; first < lines.cols; first += width) {
    const vi_matrix panel = vi_view_panel(lines, first, width);
    const vi_matrix product = lines.row_stride == 1
                                  ? vi_as_matrix(buffer, panel.rows, panel.cols)
                                  : vi_view_transpose(vi_as_matrix(buffer, panel.cols, panel.rows));
    vi_gemm(1, basis, panel, 0, product);
    vi_copy_matrix(product, panel);
  }
}

/* x = the Kronecker product of the bases, or its transpose, times x. */
static void apply_kronecker_product(vi_extents extents, const vi_matrix *bases, bool transpose, double *x) {
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const vi_axis_view view = vi_view_along_axis(extents, axis);
    const vi_matrix basis = transpose ? vi_view_transpose(bases[axis]) : bases[axis];
    if (view.length > 1 && view.stride == 1)
      transform_lines(basis, vi_as_matrix(x, view.length, view.slab_count));
    for (size_t slab = 0; view.length > 1 && view.stride > 1 && slab < view.slab_count; slab++) {
      const double *slab_values = x + slab * view.length * view.stride;
      transform_lines(basis, vi_view_transpose(vi_as_matrix(slab_values, view.stride, view.length)));
    }
  }
}

static void apply_root_to_vector(const cosine_root *root, bool is_adjoint, const double *in, double *out) {
  const size_t size = vi_count_elements(root->extents);
  for (size_t j = 0; j < size; j++)
    out[j] = is_adjoint ? in[j] / get_weight(root->weights, j) : in[j] * root->mode_sds[j];
  apply_kronecker_product(root->extents, root->bases, is_adjoint, out);
  for (size_t j = 0; j < size; j++)
    out[j] = is_adjoint ? out[j] * root->mode_sds[j] : out[j] / get_weight(root->weights, j);
}

static void apply_cosine_root(const vi_covariance_root *root, bool is_adjoint, vi_matrix in, vi_matrix out) {
  VI_PARALLEL_FOR(in.cols > 1 ? 10 * in.rows * in.cols : 0, j, in.cols, 1,
                  apply_root_to_vector((const cosine_root *)root, is_adjoint, vi_get_column(in, j),
                                       vi_get_column(out, j)));
}

static vi_status create_cosine_root(vi_context *cx, vi_pool *pool, const vi_grid *grid,
                                    const double *mode_variances, const double *weights,
                                    vi_penalty *penalty) {
  VI_SCRATCH(scratch);
  cosine_root *root = VI_NEW(pool, cosine_root, 1);
  double *mode_sds = vi_allocate_doubles(pool, grid->size);
  double *variances = vi_allocate_doubles(pool, grid->size);
  VI_TRY(vi_check_allocation(cx, pool));
  *root = (cosine_root){.root = {.apply = apply_cosine_root, .variances = variances},
                        .extents = vi_make_extents(grid->axis_count, grid->shape),
                        .mode_sds = mode_sds,
                        .weights = weights};
  vi_matrix squares[VI_MAX_AXES];
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const size_t length = root->extents.length[axis];
    const vi_matrix basis = vi_allocate_matrix(pool, length, length);
    root->bases[axis] = basis;
    squares[axis] = vi_allocate_matrix(&scratch, length, length);
    VI_TRY(vi_check_allocation(cx, pool));
    VI_TRY(vi_check_allocation(cx, &scratch));
    for (size_t k = 0; k < length; k++)
      for (size_t i = 0; i < length; i++) {
        const double angle = M_PI * (double)k * ((double)i + 0.5) / (double)length;
        VI_AT(basis, i, k) = sqrt((k ? 2 : 1) / (double)length) * cos(angle);
        VI_AT(squares[axis], i, k) = vi_square(VI_AT(basis, i, k));
      }
  }
  for (size_t j = 0; j < grid->size; j++) {
    mode_sds[j] = sqrt(mode_variances[j]);
    variances[j] = mode_variances[j];
  }
  apply_kronecker_product(root->extents, squares, false, variances);
  for (size_t j = 0; j < grid->size; j++)
    variances[j] /= vi_square(get_weight(weights, j));
  penalty->root = &root->root;
  return VI_OK;
}

/* ---- The sparse L of a grid ---- */

/* With S = I + sum of length_k^2 G_k = F'F, where F stacks I and the scaled first differences, L is F, S or
 * F S for the orders 1, 2 and 3, times a constant and the weights. */
typedef struct {
  vi_csr_matrix matrix; /* first, because it is the state of the sparse operator */
  const vi_grid *grid;
  vi_matern_shape shape;
  const double *weights;
  double scale;
} sparse_form;

static double get_length_in_cells(const sparse_form *form, size_t axis) {
  return form->shape.length[axis] / vi_get_cell_size(form->grid, axis);
}

/* Adds `factor` times a row of S, or of I for the order 1, to the current row. */
static void append_inner_row(sparse_form *form, size_t node, double factor) {
  const vi_grid *grid = form->grid;
  double diagonal = 1;
  factor *= form->scale;
  for (size_t axis = 0; form->shape.order > 1 && axis < grid->axis_count; axis++) {
    const size_t stride = vi_get_axis_stride(grid, axis), index = node / stride % grid->shape[axis];
    const size_t neighbours[] = {index > 0 ? node - stride : node,
                                 index + 1 < grid->shape[axis] ? node + stride : node};
    const double coupling = vi_square(get_length_in_cells(form, axis));
    for (size_t side = 0; side < 2; side++) {
      if (neighbours[side] == node)
        continue;
      vi_append_csr_entry(&form->matrix, neighbours[side],
                          -factor * coupling * get_weight(form->weights, neighbours[side]));
      diagonal += coupling;
    }
  }
  vi_append_csr_entry(&form->matrix, node, factor * diagonal * get_weight(form->weights, node));
}

static vi_status fill_sparse_form(vi_context *cx, vi_pool *pool, sparse_form *form) {
  const vi_grid *grid = form->grid;
  const size_t difference_axis_count = form->shape.order % 2 ? grid->axis_count : 0;
  const size_t inner_entry_count = form->shape.order > 1 ? 1 + 2 * grid->axis_count : 1;
  VI_TRY(vi_create_csr_matrix(cx, pool, (1 + difference_axis_count) * grid->size, grid->size,
                              (1 + 2 * difference_axis_count) * inner_entry_count * grid->size,
                              &form->matrix));
  for (size_t node = 0; node < grid->size; node++) {
    append_inner_row(form, node, 1);
    vi_finish_csr_row(&form->matrix);
    for (size_t axis = 0; axis < difference_axis_count; axis++) {
      const size_t stride = vi_get_axis_stride(grid, axis);
      if (node / stride % grid->shape[axis] + 1 == grid->shape[axis])
        continue;
      append_inner_row(form, node, -get_length_in_cells(form, axis));
      append_inner_row(form, node + stride, get_length_in_cells(form, axis));
      vi_finish_csr_row(&form->matrix);
    }
  }
  return VI_OK;
}

/* `frequency_step` is 1 for the cosine modes, and 2 for the periodic ones. */
static void fill_mode_variances(const vi_grid *grid, const vi_matern_shape *shape, double frequency_step,
                                double *variances) {
  for (size_t j = 0; j < grid->size; j++) {
    double eigenvalues[VI_MAX_AXES] = {};
    for (size_t axis = grid->axis_count, rest = j; axis-- > 0; rest /= grid->shape[axis])
      eigenvalues[axis] =
          vi_compute_axis_eigenvalue(grid, axis, frequency_step * (double)(rest % grid->shape[axis]));
    variances[j] = vi_compute_mode_variance(shape, eigenvalues);
  }
}

static vi_status compute_gram_eigenvalues(vi_context *, const vi_operator *map, const vi_transform *transform,
                                          double *eigenvalues) {
  const sparse_form *form = map->state;
  double factor = vi_square(form->scale);
  if (form->weights)
    factor *= vi_dot(form->weights, form->weights, map->cols) / (double)map->cols;
  fill_mode_variances(form->grid, &form->shape, transform->kind == VI_TRANSFORM_COSINE ? 1 : 2, eigenvalues);
  for (size_t j = 0; j < map->cols; j++)
    eigenvalues[j] = factor / eigenvalues[j];
  return VI_OK;
}

static vi_status create_sparse_form(vi_context *cx, vi_pool *pool, sparse_form initial, vi_prior *prior) {
  sparse_form *form = VI_NEW(pool, sparse_form, 1);
  vi_operator_ops *ops = VI_NEW(pool, vi_operator_ops, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *form = initial;
  VI_TRY(fill_sparse_form(cx, pool, form));
  prior->matrix = form->matrix;
  const vi_operator map = vi_make_sparse_operator(&form->matrix);
  *ops = *map.ops;
  prior->map = map;
  ops->compute_gram_eigenvalues = compute_gram_eigenvalues;
  prior->map.ops = ops;
  return VI_OK;
}

static vi_status create_grid_prior(vi_context *cx, vi_pool *pool, const vi_grid *grid,
                                   const vi_matern_shape *shape, const double *weights, vi_prior_form form,
                                   vi_prior *prior) {
  VI_SCRATCH(scratch);
  double *mode_variances = vi_allocate_doubles(&scratch, grid->size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  fill_mode_variances(grid, shape, 1, mode_variances);
  double mean_variance = 0;
  for (size_t j = 0; j < grid->size; j++)
    mean_variance += mode_variances[j] / (double)grid->size;
  for (size_t j = 0; j < grid->size; j++) {
    mode_variances[j] /= mean_variance;
    prior->penalty.log_det += log(get_weight(weights, j) / sqrt(mode_variances[j]));
  }
  bool has_long_axis = false;
  for (size_t axis = 0; axis < grid->axis_count; axis++)
    has_long_axis = has_long_axis || grid->shape[axis] > MAX_DENSE_AXIS_LENGTH;
  const sparse_form sparse = {
      .grid = grid, .shape = *shape, .weights = weights, .scale = sqrt(mean_variance)};
  if (form != VI_FACTOR_ONLY || has_long_axis)
    VI_TRY(create_sparse_form(cx, pool, sparse, prior));
  if (form == VI_OPERATOR_ONLY)
    return VI_OK;
  if (!has_long_axis)
    return create_cosine_root(cx, pool, grid, mode_variances, weights, &prior->penalty);
  return vi_factorise_grid_penalty(cx, pool, &(vi_differences){.grid = grid}, &prior->matrix,
                                   (vi_matrix){.rows = grid->size}, &prior->penalty);
}

vi_status vi_create_matern_prior(vi_context *cx, vi_pool *pool, const vi_grid *grid,
                                 const vi_matern_shape *shape, const double *weights, vi_prior_form form,
                                 vi_prior *prior) {
  *prior = (vi_prior){.name = "matern", .penalty = vi_make_identity_penalty(grid->size)};
  if (grid->nodes.values)
    return create_node_prior(cx, pool, grid->nodes, shape, weights, form, prior);
  return create_grid_prior(cx, pool, grid, shape, weights, form, prior);
}
