/* (I - Q Q') H = U B + O(tolerance), where Q spans the extra columns: the blocked randomised QB
 * factorisation, with an adaptive rank. */
#include "infer/adaptive/compressed.h"

#include "base/factorisation.h"

static constexpr size_t BLOCK_WIDTH = 16;

static constexpr double MAX_RELATIVE_OFFSET = 300;
static constexpr size_t MIN_NODE_COUNT = 160;
static constexpr double MIN_RELATIVE_TOLERANCE = 1e-12;

/* A part of H is dropped if a solution of the estimated norm moves it by less than `signal` sigmas, and it is
 * less than `fraction` of H. The first rule bounds the Frobenius norm, and the second the spectral norm. */
typedef struct {
  double signal, fraction;
} tolerance_rule;
static const tolerance_rule TOLERANCE = {.signal = 0.02, .fraction = 1e-3};
static const tolerance_rule MATERN_TOLERANCE = {.signal = 0.5, .fraction = 3e-3};

static double compute_tolerance(const vi_adaptive_problem *problem, const tolerance_rule *rule) {
  const double norm = sqrt(vi_sum_squares(problem->design));
  const double tolerance = rule->signal * problem->sigma / problem->solution_norm;
  return fmax(fmin(tolerance, rule->fraction * norm), MIN_RELATIVE_TOLERANCE * norm);
}

/* Appends one block to the first `*width` columns of the basis. `*is_complete` is set if the block holds all
 * that remains of the design. */
static vi_status append_block(vi_context *cx, vi_matrix design, double tolerance, vi_matrix basis,
                              size_t *width, bool *is_complete) {
  VI_SCRATCH(scratch);
  const vi_matrix known = vi_view_columns(basis, 0, *width);
  const vi_matrix block = vi_view_panel(basis, *width, BLOCK_WIDTH);
  const vi_matrix probes = vi_allocate_matrix(&scratch, design.cols, block.cols);
  const vi_matrix overlaps = vi_allocate_matrix(&scratch, *width, block.cols);
  const vi_matrix triangle = vi_allocate_zero_matrix(&scratch, block.cols, block.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_random random = {.family = VI_STREAM_SKETCH, .stream = *width};
  vi_draw_normals(&random, probes.values, probes.rows * probes.cols);
  vi_gemm(1, design, probes, 0, block);
  vi_project_out(known, block, overlaps);
  VI_TRY(vi_orthonormalise(cx, block, triangle));
  vi_project_out(known, block, overlaps);
  VI_TRY(vi_orthonormalise(cx, block, (vi_matrix){}));
  /* A diagonal entry estimates the Frobenius norm of what the preceding columns leave. */
  size_t kept = block.cols;
  while (kept > 0 && fabs(VI_AT(triangle, kept - 1, kept - 1)) < tolerance)
    kept--;
  *is_complete = kept + 2 <= block.cols;
  *width += *is_complete ? vi_max(kept, *width == 0) : block.cols;
  return VI_OK;
}

static vi_status find_basis(vi_context *cx, vi_pool *pool, const vi_adaptive_problem *problem,
                            vi_matrix triangle, vi_matrix *found, vi_compression *compression) {
  const size_t extra_count = problem->extra.cols;
  const size_t full_width = vi_min(problem->design.rows, extra_count + problem->design.cols);
  const size_t max_width = extra_count + vi_min(problem->max_rank, problem->design.cols);
  const vi_matrix basis = vi_allocate_matrix(pool, problem->design.rows, vi_min(full_width, max_width));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_copy_matrix(problem->extra, vi_view_columns(basis, 0, extra_count));
  if (extra_count > 0)
    VI_TRY(vi_orthonormalise(cx, vi_view_columns(basis, 0, extra_count), triangle));
  for (size_t j = 0; j < extra_count; j++) {
    const double pivot = fabs(VI_AT(triangle, j, j));
    if (!(pivot > MIN_RELATIVE_TOLERANCE * sqrt(vi_sum_squares(vi_view_columns(problem->extra, j, 1)))))
      return VI_INPUT_ERROR(cx, "extra column %zu is zero, or a combination of the preceding ones", j + 1);
    compression->extra_log_det += log(pivot);
  }
  const double tolerance = compute_tolerance(problem, &TOLERANCE);
  size_t width = extra_count;
  bool is_complete = false;
  while (!is_complete && width < basis.cols)
    VI_TRY(append_block(cx, problem->design, tolerance, basis, &width, &is_complete));
  *found = vi_view_columns(basis, 0, width);
  compression->exceeds_max_rank = !is_complete && width < full_width;
  return VI_OK;
}

/* The randomised basis is too large where the singular values decay slowly. The QLP decomposition (Stewart)
 * orders it nearly as the SVD does, but is continuous in the matrix. This drops the trailing directions from
 * `range` and from `rows`, its product with the design. */
static vi_status truncate_basis(vi_context *cx, double tolerance, vi_matrix *range, vi_matrix *rows) {
  VI_SCRATCH(scratch);
  const vi_matrix transposed = vi_clone_matrix(&scratch, vi_view_transpose(*rows));
  const vi_matrix triangle = vi_allocate_zero_matrix(&scratch, rows->rows, rows->rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_orthonormalise(cx, transposed, triangle));
  const vi_matrix rotation = vi_clone_matrix(&scratch, vi_view_transpose(triangle));
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_orthonormalise(cx, rotation, triangle));
  size_t rank = rows->rows;
  while (rank > BLOCK_WIDTH && fabs(VI_AT(triangle, rank - 1, rank - 1)) < tolerance)
    rank--;
  if (rank == rows->rows)
    return VI_OK;
  const vi_matrix old_range = vi_clone_matrix(&scratch, *range), old_rows = vi_clone_matrix(&scratch, *rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  *range = vi_view_columns(*range, 0, rank);
  *rows = vi_view_rows(*rows, 0, rank);
  vi_gemm(1, old_range, vi_view_columns(rotation, 0, rank), 0, *range);
  vi_gemm(1, vi_view_transpose(vi_view_columns(rotation, 0, rank)), old_rows, 0, *rows);
  return VI_OK;
}

/* Fills the compression's design and extra slope, and shortens the basis. */
static vi_status project_design(vi_context *cx, vi_pool *pool, const vi_adaptive_problem *problem,
                                vi_matrix triangle, vi_matrix *basis, vi_compression *compression) {
  VI_SCRATCH(scratch);
  const size_t extra_count = problem->extra.cols;
  const vi_matrix projected = vi_allocate_matrix(&scratch, basis->cols, problem->design.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_gemm(1, vi_view_transpose(*basis), problem->design, 0, projected);
  vi_matrix range = vi_view_columns(*basis, extra_count, basis->cols - extra_count);
  vi_matrix rows = vi_view_rows(projected, extra_count, range.cols);
  if (!problem->log_smooth && range.cols > 2 * BLOCK_WIDTH)
    VI_TRY(truncate_basis(cx, compute_tolerance(problem, &MATERN_TOLERANCE), &range, &rows));
  *basis = vi_view_columns(*basis, 0, extra_count + range.cols);
  compression->design = vi_clone_matrix(pool, rows);
  compression->extra_slope = vi_clone_matrix(pool, vi_view_rows(projected, 0, extra_count));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_scale_matrix(compression->design, 1 / problem->sigma);
  vi_solve_triangular(triangle, false, compression->extra_slope);
  return VI_OK;
}

/* A positive solution needs few more nodes than the rank, and its cost grows as their cube. */
static size_t count_nodes(const vi_adaptive_problem *problem, size_t rank) {
  const size_t size = problem->design.cols;
  const size_t count = vi_max(vi_min(3 * rank, vi_max(rank + rank / 2, 300)), MIN_NODE_COUNT);
  return problem->log_smooth && count + count / 4 < size ? count : size;
}

/* Index j of `from` points lies between the indices `left` and left + 1 of `to` points over the same range.
 */
typedef struct {
  size_t left;
  double right_weight;
} interpolation;

static interpolation locate_index(size_t j, size_t from, size_t to) {
  const double position = (double)(j * (to - 1)) / (double)(from - 1);
  const size_t left = vi_min((size_t)position, to - 2);
  return (interpolation){.left = left, .right_weight = position - (double)left};
}

static double interpolate_values(interpolation at, double left, double right) {
  return at.right_weight == 0 ? left : (1 - at.right_weight) * left + at.right_weight * right;
}

void vi_expand_solutions(const vi_compression *compression, vi_matrix solutions, bool adds_origin,
                         vi_matrix x) {
  for (size_t j = 0; j < x.rows; j++) {
    const interpolation at = locate_index(j, x.rows, solutions.rows);
    const double origin = adds_origin ? compression->origin[j] : 0;
    const double scale = compression->scale[j];
    for (size_t k = 0; k < x.cols; k++)
      VI_AT(x, j, k) = origin + scale * interpolate_values(at, VI_AT(solutions, at.left, k),
                                                           VI_AT(solutions, at.left + 1, k));
  }
}

/* Fills the matrix of the nodes, which has unit norm, and the compression's origin and scale. */
static vi_status map_unknowns(vi_context *cx, const vi_adaptive_problem *problem, vi_compression *compression,
                              double *unit) {
  const vi_matrix matrix = compression->problem.matrix;
  const size_t size = problem->design.cols;
  for (size_t j = 0; j < size; j++) {
    const interpolation at = locate_index(j, size, matrix.cols);
    const vi_matrix column = vi_view_columns(compression->design, j, 1);
    const double scale = compression->scale[j] = problem->scale ? problem->scale[j] : 1;
    compression->origin[j] = problem->origin ? problem->origin[j] : 0;
    vi_axpy(scale * (1 - at.right_weight), column, vi_view_columns(matrix, at.left, 1));
    vi_axpy(scale * at.right_weight, column, vi_view_columns(matrix, at.left + 1, 1));
  }
  *unit = 1 / sqrt(vi_sum_squares(matrix));
  if (!isfinite(*unit))
    return VI_INPUT_ERROR(
        cx, "H is zero outside the span of the %zu extra columns, so the data do not depend on x",
        problem->extra.cols);
  vi_scale_matrix(matrix, *unit);
  vi_scale_matrix(vi_as_column(compression->scale, size), *unit);
  return VI_OK;
}

/* `cap` may be nullptr. */
static void describe_nodes(const vi_adaptive_problem *problem, size_t count, double unit, double *position,
                           double *cap) {
  const size_t size = problem->design.cols;
  const double *coordinate = problem->coordinate;
  for (size_t j = 0; j < count; j++) {
    const interpolation at = locate_index(j, count, size);
    position[j] = (double)j;
    if (coordinate) {
      const double value = interpolate_values(at, coordinate[at.left], coordinate[at.left + 1]);
      position[j] = (double)(count - 1) * (value - coordinate[0]) / (coordinate[size - 1] - coordinate[0]);
    }
    if (cap)
      cap[j] = problem->cap[at.left + (at.right_weight > 0.5)] / unit;
  }
}

/* Moves a constant that dwarfs the rest of x from the target to the origin, because the process would need
 * an amplitude to match. `image` is a workspace. */
static void remove_offset(const vi_compression *compression, vi_matrix target, vi_matrix image) {
  const vi_matrix scale = vi_as_column(compression->scale, compression->design.cols);
  vi_gemm(1, compression->design, scale, 0, image);
  const double product = vi_dot(image.values, target.values, target.rows);
  const double offset = product / vi_sum_squares(image);
  const double total = vi_sum_squares(target) + compression->problem.residual;
  if (!(total - offset * product < total / vi_square(MAX_RELATIVE_OFFSET)))
    return;
  vi_axpy(offset, scale, vi_as_column(compression->origin, scale.rows));
  vi_axpy(-offset, image, target);
}

static vi_status create_problem(vi_context *cx, vi_pool *pool, const vi_adaptive_problem *problem,
                                vi_matrix basis, vi_compression *compression) {
  VI_SCRATCH(scratch);
  const size_t size = problem->design.cols, rank = compression->design.rows;
  const size_t node_count = count_nodes(problem, rank);
  const vi_matrix remainder = vi_clone_matrix(&scratch, vi_as_column(problem->data, basis.rows));
  const vi_matrix coefficients = vi_allocate_matrix(pool, basis.cols, 1);
  double *position = vi_allocate_doubles(pool, node_count);
  double *cap = problem->cap ? vi_allocate_doubles(pool, node_count) : nullptr;
  compression->origin = vi_allocate_doubles(pool, size);
  compression->scale = vi_allocate_doubles(pool, size);
  compression->problem.matrix = vi_allocate_zero_matrix(pool, rank, node_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  double unit;
  VI_TRY(map_unknowns(cx, problem, compression, &unit));
  describe_nodes(problem, node_count, unit, position, cap);
  const vi_matrix target = vi_view_rows(coefficients, problem->extra.cols, rank);
  vi_scale_matrix(remainder, 1 / problem->sigma);
  vi_project_out(basis, remainder, coefficients);
  vi_gemm(-1, compression->design, vi_as_column(compression->origin, size), 1, target);
  const double tolerance = compute_tolerance(problem, &TOLERANCE) / problem->sigma;
  compression->problem = (vi_compressed_problem){
      .matrix = compression->problem.matrix,
      .target = target.values,
      .residual = vi_sum_squares(remainder),
      .row_count = (double)(basis.rows - problem->extra.cols),
      .position = position,
      .cap = cap,
      .negligible_gram = vi_square(tolerance) / vi_sum_squares(compression->design),
      .has_zero_ends = compression->scale[0] == 0 && compression->scale[size - 1] == 0,
      .sigma_is_fixed = problem->sigma_is_fixed,
      .is_trial = problem->is_trial,
      .min_draw_count = problem->min_draw_count,
      .seed = problem->seed};
  if (!problem->log_smooth && !compression->problem.has_zero_ends)
    remove_offset(compression, target, vi_view_rows(remainder, 0, rank));
  return VI_OK;
}

vi_status vi_compress_problem(vi_context *cx, vi_pool *pool, vi_pool *basis_pool,
                              const vi_adaptive_problem *problem, vi_matrix *basis,
                              vi_compression *compression) {
  VI_SCRATCH(scratch);
  const vi_matrix triangle = vi_allocate_matrix(&scratch, problem->extra.cols, problem->extra.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  *compression = (vi_compression){.log_smooth = problem->log_smooth, .sigma_unit = problem->sigma};
  VI_TRY(find_basis(cx, basis_pool, problem, triangle, basis, compression));
  if (compression->exceeds_max_rank)
    return VI_OK;
  VI_TRY(project_design(cx, pool, problem, triangle, basis, compression));
  return create_problem(cx, pool, problem, *basis, compression);
}
