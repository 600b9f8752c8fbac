/* Bounded-variable least squares: minimise |A x - b|^2 subject to low <= x <= high, by Lawson and Hanson's
 * active-set method. A QR update keeps the free columns triangular, so no step squares the condition number,
 * and a column that depends on the free ones is never released. */
#include "engine/spectral/bvls.h"

#include "base/simd.h"
#include <math.h>
#include <stdint.h>

vi_status vi_create_bvls_problem(vi_context *cx, vi_pool *pool, const vi_standard_form *form,
                                 const double *data, const double *row_weights, vi_bvls_problem *problem) {
  VI_SCRATCH(scratch);
  const size_t height = vi_min(form->rows, 384), size = form->penalty->size;
  const vi_matrix buffer = vi_allocate_matrix(&scratch, height, form->unknown_count + 1), no_rhs = {};
  problem->triangle = vi_allocate_zero_matrix(pool, buffer.cols, buffer.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t first = 0; first < form->rows; first += height) {
    const vi_matrix rows = vi_view_rows(buffer, 0, vi_min(height, form->rows - first));
    vi_copy_whitened_rows(&form->whitened_matrix, first, vi_view_columns(rows, 0, size));
    vi_copy_matrix(vi_view_rows(form->extra, first, rows.rows),
                   vi_view_columns(rows, size, form->extra.cols));
    vi_copy_matrix(vi_as_column(data + first, rows.rows), vi_view_columns(rows, form->unknown_count, 1));
    for (size_t i = 0; row_weights && i < rows.rows; i++)
      if (row_weights[first + i] != 1)
        vi_scale_matrix(vi_view_rows(rows, i, 1), row_weights[first + i]);
    VI_TRY(vi_append_qr_rows(cx, problem->triangle, rows, no_rhs, no_rhs));
  }
  return VI_OK;
}

typedef struct {
  vi_matrix work; /* Q' times the columns, and last Q' times the residual */
  const double *low, *high;
  double *x, *column_norms, *step;
  size_t *free_columns, free_count; /* free_columns[k] has its diagonal entry in row k */
  bool *is_free;
} active_set;

static double *get_residual(const active_set *state) {
  return vi_get_column(state->work, state->work.cols - 1);
}

/* The fixed variable whose release reduces the misfit most; SIZE_MAX if no reduction exceeds min_gain. */
static size_t choose_variable_to_release(const active_set *state, double min_gain) {
  const size_t first_row = state->free_count, row_count = state->work.rows - first_row;
  size_t best = SIZE_MAX;
  for (size_t j = 0; j + 1 < state->work.cols; j++) {
    if (state->is_free[j])
      continue;
    const double *column = vi_get_column(state->work, j) + first_row;
    const double correlation = vi_dot(column, get_residual(state) + first_row, row_count);
    const bool is_blocked = correlation > 0 ? state->x[j] >= state->high[j] : state->x[j] <= state->low[j];
    if (correlation == 0 || is_blocked)
      continue;
    const double squared_norm = vi_dot(column, column, row_count);
    if (squared_norm > vi_square(1e-13 * state->column_norms[j]) &&
        correlation * correlation > min_gain * squared_norm) {
      min_gain = correlation * correlation / squared_norm;
      best = j;
    }
  }
  return best;
}

VI_VECTORISED static void apply_householder(const double *vector, size_t count, double scale, double *x) {
  const double coefficient = scale * vi_dot(vector, x, count);
#pragma omp simd
  for (size_t i = 0; i < count; i++)
    x[i] -= coefficient * vector[i];
}

static void release_variable(active_set *state, size_t j) {
  const size_t first_row = state->free_count, row_count = state->work.rows - first_row;
  double *vector = vi_get_column(state->work, j) + first_row;
  const double diagonal = -copysign(sqrt(vi_dot(vector, vector, row_count)), vector[0]);
  vector[0] -= diagonal;
  state->free_columns[state->free_count++] = j;
  state->is_free[j] = true;
  VI_PARALLEL_FOR(row_count * (state->work.cols - first_row), c, state->work.cols, 1,
                  apply_householder(vector, state->is_free[c] ? 0 : row_count, -1 / (diagonal * vector[0]),
                                    vi_get_column(state->work, c) + first_row));
  vi_fill_matrix(vi_as_column(vector, row_count), 0);
  vector[0] = diagonal;
}

/* Removes the k-th free column, and restores the triangle by Givens rotations. */
static void fix_variable(active_set *state, size_t k) {
  state->is_free[state->free_columns[k]] = false;
  for (state->free_count--; k < state->free_count; k++) {
    const size_t j = state->free_columns[k + 1];
    state->free_columns[k] = j;
    const double length = hypot(VI_AT(state->work, k, j), VI_AT(state->work, k + 1, j));
    const double cosine = VI_AT(state->work, k, j) / length, sine = VI_AT(state->work, k + 1, j) / length;
    for (size_t c = 0; c < state->work.cols; c++) {
      const double upper = VI_AT(state->work, k, c), lower = VI_AT(state->work, k + 1, c);
      VI_AT(state->work, k, c) = cosine * upper + sine * lower;
      VI_AT(state->work, k + 1, c) = c == j ? 0 : cosine * lower - sine * upper;
    }
  }
}

/* The bound towards which the k-th free variable's step points. */
static double get_bound_ahead(const active_set *state, size_t k) {
  const size_t j = state->free_columns[k];
  return state->step[k] > 0 ? state->high[j] : state->low[j];
}

/* Moves the free variables towards their unconstrained optimum. If a bound blocks the step, it fixes that
 * variable and returns false. */
static bool take_feasible_step(active_set *state) {
  const size_t count = state->free_count;
  size_t blocking_index = SIZE_MAX;
  double step_length = 1;
  vi_copy_matrix(vi_as_column(get_residual(state), count), vi_as_column(state->step, count));
  for (size_t k = count; k-- > 0;) {
    const size_t j = state->free_columns[k];
    state->step[k] /= VI_AT(state->work, k, j);
    vi_axpy(-state->step[k], vi_as_column(vi_get_column(state->work, j), k), vi_as_column(state->step, k));
    const double max_step_length = (get_bound_ahead(state, k) - state->x[j]) / state->step[k];
    if (state->step[k] != 0 && max_step_length < step_length) {
      blocking_index = k;
      step_length = max_step_length;
    }
  }
  for (size_t k = 0; k < count; k++) {
    const size_t j = state->free_columns[k];
    const double clipped =
        fmin(fmax(state->x[j] + step_length * state->step[k], state->low[j]), state->high[j]);
    state->x[j] = k == blocking_index ? get_bound_ahead(state, k) : clipped;
  }
  vi_scale_matrix(vi_as_column(get_residual(state), count), 1 - step_length);
  if (blocking_index != SIZE_MAX)
    fix_variable(state, blocking_index);
  return blocking_index == SIZE_MAX;
}

static vi_status append_penalty_rows(vi_context *cx, const vi_csr_matrix *penalty, double eta,
                                     vi_matrix triangle) {
  VI_SCRATCH(scratch);
  const vi_matrix rows = vi_allocate_zero_matrix(&scratch, penalty->rows, triangle.cols), no_rhs = {};
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t i = 0; i < penalty->rows; i++)
    for (size_t entry = penalty->row_start[i]; entry < penalty->row_start[i + 1]; entry++)
      VI_AT(rows, i, penalty->column[entry]) += sqrt(eta) * penalty->value[entry];
  return vi_append_qr_rows(cx, triangle, rows, no_rhs, no_rhs);
}

static vi_status run_active_set(vi_context *cx, active_set *state) {
  const size_t size = state->work.cols - 1;
  const vi_matrix residual = vi_view_columns(state->work, size, 1);
  for (size_t j = 0; j < size; j++) {
    state->x[j] = fmin(fmax(0, state->low[j]), state->high[j]);
    state->column_norms[j] = sqrt(vi_sum_squares(vi_view_columns(state->work, j, 1)));
  }
  vi_gemm(-1, vi_view_columns(state->work, 0, size), vi_as_column(state->x, size), 1, residual);
  const double rounding = 1e-30 * vi_sum_squares(residual);
  const size_t max_iterations = 30 * size + 100;
  for (size_t iteration = 0; iteration < max_iterations; iteration++) {
    const size_t j = choose_variable_to_release(state, rounding + 1e-22 * vi_sum_squares(residual));
    if (j == SIZE_MAX)
      return VI_OK;
    release_variable(state, j);
    while (!take_feasible_step(state))
      continue;
    VI_TRY(vi_report_progress(cx, "meeting the bounds", (double)state->free_count / (double)size));
  }
  return VI_FAIL(cx, VI_ERROR_NUMERIC,
                 "bounded least squares did not converge in %zu iterations, for %zu unknowns", max_iterations,
                 size);
}

vi_status vi_solve_bvls(vi_context *cx, const vi_bvls_problem *problem, double eta, double *x,
                        vi_bvls_result *fit) {
  VI_SCRATCH(scratch);
  const size_t size = problem->triangle.cols - 1;
  active_set state = {.work = vi_clone_matrix(&scratch, problem->triangle),
                      .low = problem->lower_bounds,
                      .high = problem->upper_bounds,
                      .x = x,
                      .column_norms = vi_allocate_doubles(&scratch, size),
                      .step = vi_allocate_doubles(&scratch, size),
                      .free_columns = VI_NEW(&scratch, size_t, size),
                      .is_free = VI_NEW(&scratch, bool, size + 1)};
  const vi_matrix residual = vi_clone_matrix(&scratch, vi_view_columns(problem->triangle, size, 1));
  const vi_matrix penalty_residual = vi_allocate_matrix(&scratch, problem->penalty->rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (eta > 0)
    VI_TRY(append_penalty_rows(cx, problem->penalty, eta, state.work));
  VI_TRY(run_active_set(cx, &state));
  vi_gemm(-1, vi_view_columns(problem->triangle, 0, size), vi_as_column(x, size), 1, residual);
  if (penalty_residual.rows > 0)
    vi_apply_csr(problem->penalty, vi_as_column(x, size), penalty_residual);
  *fit = (vi_bvls_result){.misfit = vi_sum_squares(residual),
                          .penalty = vi_sum_squares(penalty_residual),
                          .free_count = state.free_count};
  return VI_OK;
}
