#include "infer/mode/solvers.h"

#include "base/factorisation.h"

/* The iterations are limited to this many matrix entries in all, or this many unknowns of an implicit
 * engine, but to no fewer than the minimum. */
static constexpr double MAX_DENSE_WORK = 1e9;
static constexpr double MAX_IMPLICIT_WORK = 1e7;
static constexpr double MIN_DENSE_ITERATIONS = 300;
static constexpr double MIN_IMPLICIT_ITERATIONS = 100;
static constexpr double MAX_ITERATIONS = 20000;

static constexpr double DENSE_TOLERANCE = 1e-6;
static constexpr double IMPLICIT_TOLERANCE = 1e-4;

/* The squared relative error of each step of conjugate gradients, which later steps correct. */
static constexpr double STEP_TOLERANCE = 1e-3;

/* ---- Dense ---- */

typedef struct {
  vi_matrix matrices[VI_ROW_GROUPS];
  vi_matrix factor;
  vi_matrix fixed_rhs; /* of the blocks that are not split */
  vi_matrix y, rows;
} dense_solver;

static void add_block_rhs(const vi_mode_problem *problem, bool is_split, vi_matrix rhs) {
  const dense_solver *solver = problem->state;
  for (size_t b = 0; b < VI_ROW_GROUPS; b++) {
    const vi_mode_block *block = &problem->blocks[b];
    if (block->row_count == 0 || vi_is_split_block(block) != is_split)
      continue;
    for (size_t i = 0; i < block->row_count; i++)
      solver->rows.values[i] = block->weights[i] * block->targets[i];
    vi_gemm(1, vi_view_transpose(solver->matrices[b]), vi_view_rows(solver->rows, 0, block->row_count), 1,
            rhs);
  }
}

static vi_status set_dense_weights(vi_context *cx, const vi_mode_problem *problem) {
  const dense_solver *solver = problem->state;
  vi_fill_matrix(solver->factor, 0);
  for (size_t b = 0; b < VI_ROW_GROUPS; b++) {
    VI_SCRATCH(scratch);
    const vi_mode_block *block = &problem->blocks[b];
    if (block->row_count == 0)
      continue;
    const vi_matrix weighted = vi_allocate_matrix(&scratch, block->row_count, solver->factor.cols);
    VI_TRY(vi_check_allocation(cx, &scratch));
    for (size_t i = 0; i < weighted.rows; i++)
      solver->rows.values[i] = sqrt(block->weights[i]);
    for (size_t j = 0; j < weighted.cols; j++)
      for (size_t i = 0; i < weighted.rows; i++)
        VI_AT(weighted, i, j) = solver->rows.values[i] * VI_AT(solver->matrices[b], i, j);
    vi_syrk(1, weighted, 1, solver->factor);
  }
  for (size_t j = 0; j < solver->factor.cols; j++) /* This keeps rounding from making it indefinite. */
    VI_AT(solver->factor, j, j) *= 1 + 1e-13;
  if (vi_factorise_cholesky(solver->factor) != 0)
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the precision matrix of map_estimate is not positive definite");
  vi_fill_matrix(solver->fixed_rhs, 0);
  add_block_rhs(problem, false, solver->fixed_rhs);
  return VI_OK;
}

static vi_status solve_dense(vi_context *, const vi_mode_problem *problem) {
  const dense_solver *solver = problem->state;
  vi_copy_matrix(solver->fixed_rhs, solver->y);
  add_block_rhs(problem, true, solver->y);
  vi_solve_triangular(solver->factor, true, solver->y);
  vi_solve_triangular(vi_view_transpose(solver->factor), false, solver->y);
  return VI_OK;
}

static vi_status apply_dense(vi_context *, const vi_mode_problem *problem, size_t block, double *values) {
  const dense_solver *solver = problem->state;
  vi_gemm(1, solver->matrices[block], solver->y, 0, vi_as_column(values, solver->matrices[block].rows));
  return VI_OK;
}

vi_status vi_use_dense_mode_solver(vi_context *cx, vi_pool *pool, const vi_matrix *matrices,
                                   vi_mode_problem *problem) {
  const size_t size = matrices->cols;
  dense_solver *solver = VI_NEW(pool, dense_solver, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  size_t max_row_count = 0, split_row_count = 0;
  for (size_t b = 0; b < VI_ROW_GROUPS; b++) {
    solver->matrices[b] = matrices[b];
    max_row_count = vi_max(max_row_count, matrices[b].rows);
    split_row_count += vi_is_split_block(&problem->blocks[b]) ? matrices[b].rows : 0;
  }
  solver->factor = vi_allocate_matrix(pool, size, size);
  solver->fixed_rhs = vi_allocate_matrix(pool, size, 1);
  solver->y = vi_allocate_matrix(pool, size, 1);
  solver->rows = vi_allocate_matrix(pool, max_row_count, 1);
  const double iteration_count = MAX_DENSE_WORK / (double)((size + split_row_count) * size + 1);
  problem->max_iterations = (size_t)fmin(fmax(iteration_count, MIN_DENSE_ITERATIONS), MAX_ITERATIONS);
  problem->tolerance = DENSE_TOLERANCE;
  problem->state = solver;
  problem->set_weights = set_dense_weights;
  problem->solve = solve_dense;
  problem->apply = apply_dense;
  return vi_check_allocation(cx, pool);
}

/* ---- Implicit ---- */

typedef struct {
  vi_system_solver *solver;
  const vi_whitening *whitening;
  double *source_weights; /* of the rows of H, which is not whitened */
  vi_matrix y, step, rows, source_rows;
} implicit_solver;

static vi_status set_implicit_weights(vi_context *cx, const vi_mode_problem *problem) {
  const implicit_solver *state = problem->state;
  const vi_whitening *whitening = state->whitening;
  vi_weights weights[VI_ROW_GROUPS] = {};
  for (size_t b = 0; b < VI_ROW_GROUPS; b++)
    if (problem->blocks[b].row_count > 0)
      weights[b] = (vi_weights){.all = 1, .each = problem->blocks[b].weights};
  for (size_t i = 0; i < whitening->rows; i++)
    state->source_weights[vi_get_source_row(whitening, i)] =
        problem->blocks[VI_DATA_ROWS].weights[i] * (whitening->scale ? vi_square(whitening->scale[i]) : 1);
  weights[VI_DATA_ROWS].each = state->source_weights;
  return vi_set_solver_weights(cx, state->solver, weights);
}

static vi_status apply_implicit(vi_context *cx, const vi_mode_problem *problem, size_t block,
                                double *values) {
  const implicit_solver *state = problem->state;
  if (block != VI_DATA_ROWS)
    return vi_apply_group(cx, state->solver, block, state->y,
                          vi_as_column(values, state->solver->system->operators[block].rows));
  VI_TRY(vi_apply_group(cx, state->solver, block, state->y, state->source_rows));
  vi_whiten(state->whitening, state->source_rows, 0, vi_as_column(values, state->whitening->rows));
  return VI_OK;
}

static vi_status solve_implicit(vi_context *cx, const vi_mode_problem *problem) {
  const implicit_solver *state = problem->state;
  vi_fill_matrix(state->step, 0);
  for (size_t b = 0; b < VI_ROW_GROUPS; b++) {
    const vi_mode_block *block = &problem->blocks[b];
    vi_matrix rows = vi_as_column(state->rows.values, block->row_count);
    if (block->row_count == 0)
      continue;
    VI_TRY(apply_implicit(cx, problem, b, rows.values));
    for (size_t i = 0; i < rows.rows; i++)
      rows.values[i] = block->weights[i] * (block->targets[i] - rows.values[i]);
    if (b == VI_DATA_ROWS) {
      vi_whiten_adjoint(state->whitening, rows, state->source_rows);
      rows = state->source_rows;
    }
    VI_TRY(vi_add_group_adjoint_product(cx, state->solver, b, 1, rows, state->step));
  }
  const vi_pcg_tolerance tolerance = {.absolute = 1e-2 * vi_square(IMPLICIT_TOLERANCE),
                                      .relative = STEP_TOLERANCE};
  VI_TRY(vi_solve_pcg(cx, state->solver, state->step, tolerance));
  if (isnan(vi_compute_max_abs(state->step)))
    return vi_report_solver_breakdown(cx, state->solver->system);
  vi_axpy(1, state->step, state->y);
  return VI_OK;
}

vi_status vi_use_implicit_mode_solver(vi_context *cx, vi_pool *pool, const vi_implicit_system *system,
                                      const vi_whitening *whitening, const double *start,
                                      vi_mode_problem *problem) {
  const size_t size = vi_get_system_size(system);
  const size_t max_row_count = vi_max(vi_max(size, whitening->rows), system->operators[VI_PRIOR_ROWS].rows);
  const implicit_solver initial = {.whitening = whitening,
                                   .source_weights = VI_NEW(pool, double, whitening->source_rows),
                                   .y = vi_clone_matrix(pool, vi_as_column(start, size)),
                                   .step = vi_allocate_matrix(pool, size, 1),
                                   .rows = vi_allocate_matrix(pool, max_row_count, 1),
                                   .source_rows = vi_allocate_matrix(pool, whitening->source_rows, 1)};
  implicit_solver *state = VI_NEW(pool, implicit_solver, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *state = initial;
  problem->max_iterations =
      (size_t)fmin(fmax(MAX_IMPLICIT_WORK / (double)size, MIN_IMPLICIT_ITERATIONS), MAX_ITERATIONS);
  problem->tolerance = IMPLICIT_TOLERANCE;
  problem->state = state;
  problem->set_weights = set_implicit_weights;
  problem->solve = solve_implicit;
  problem->apply = apply_implicit;
  return vi_create_system_solver(cx, pool, system, &state->solver);
}
