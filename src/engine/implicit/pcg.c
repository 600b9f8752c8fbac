/* Preconditioned conjugate gradients for A x = b, with the preconditioner M. Each right-hand side has its own
 * recurrence; they share the operator products and the two global reductions of an iteration.
 *
 * The stopping rule is the Hestenes-Stiefel error estimate. Iteration k reduces the squared energy norm of
 * the error by a known decrement, so that with a delay of d iterations
 *
 *   e_k' A e_k >= sum_(j = k .. k + d) (r_j' M^-1 r_j)^2 / (p_j' A p_j).
 *
 * The delay grows with the iteration count, so that a plateau in convergence does not stop the solve. */
#include "engine/implicit/system.h"

#include "base/simd.h"
#include <math.h>

typedef struct {
  double *decrements;
  double residual_product; /* r' M^-1 r */
  double energy;           /* x' A x, which is the sum of the decrements */
  bool has_converged;
} column_state;

/* Returns the limit on e' A e, with floors for rounding error. */
static double compute_error_limit(vi_pcg_tolerance tolerance, const column_state *column) {
  const double remaining_objective = fmax(tolerance.objective - column->energy, 1e-14 * tolerance.objective);
  const double absolute_limit = tolerance.absolute + tolerance.objective_fraction * remaining_objective;
  const double relative_limit = tolerance.relative * column->energy;
  const bool is_relative_tighter =
      relative_limit > 0 && (relative_limit < absolute_limit || absolute_limit == 0);
  return fmax(is_relative_tighter ? relative_limit : absolute_limit, 1e-26 * column->energy);
}

/* products[j] = a(:, j)' b(:, j) over all ranks, with one reduction. */
static void compute_column_dots(const vi_context *cx, vi_matrix a, vi_matrix b, double *products) {
  for (size_t j = 0; j < a.cols; j++) {
    const double *x = vi_get_column(a, j);
    const double *y = vi_get_column(b, j);
    double sum = 0;
    VI_PARALLEL_SUM(i, a.rows, sum += x[i] * y[i], sum);
    products[j] = sum;
  }
  vi_allreduce_sum(cx, products, a.cols);
}

/* p = z + beta p, with z = M^-1 r. If M^-1 is the exact inverse, the residual collapses in one iteration, and
 * the column converges without the delay. */
static void update_direction(column_state *column, double residual_product, size_t iteration,
                             double negligible_product, size_t size, const double *z, double *p) {
  const double beta =
      iteration > 0 && !column->has_converged ? residual_product / column->residual_product : 0;
  const bool has_collapsed = iteration > 0 && beta < 1e-9 && residual_product < negligible_product;
  if (!(residual_product > 0) || has_collapsed)
    column->has_converged = true;
  column->residual_product = residual_product;
  VI_FOR_EACH(i, size, p[i] = beta == 0 ? z[i] : z[i] + beta * p[i]);
}

/* Records the decrement for the curvature p' A p, tests for convergence, and returns the step length alpha.
 */
static double compute_step_length(column_state *column, double curvature, size_t iteration,
                                  vi_pcg_tolerance tolerance, double error_amplification) {
  if (column->has_converged)
    return 0;
  column->decrements[iteration] = column->residual_product * column->residual_product / curvature;
  column->energy += column->decrements[iteration];
  const size_t delay = 2 + iteration / 4;
  if (iteration >= delay) {
    double delayed_error = 0;
    for (size_t k = iteration + 1 - delay; k <= iteration; k++)
      delayed_error += column->decrements[k];
    const double error = fmax(delayed_error, error_amplification * column->residual_product);
    column->has_converged = error <= compute_error_limit(tolerance, column);
  }
  return column->residual_product / curvature;
}

static bool have_all_converged(const column_state *columns, size_t count) {
  for (size_t j = 0; j < count; j++)
    if (!columns[j].has_converged)
      return false;
  return true;
}

/* x += alpha p, and r -= alpha A p. */
static void update_iterate(double alpha, size_t size, const double *p, const double *a_p, double *x,
                           double *r) {
  VI_FOR_EACH(i, size, {
    x[i] += alpha * p[i];
    r[i] -= alpha * a_p[i];
  });
}

vi_status vi_solve_pcg(vi_context *cx, vi_system_solver *solver, vi_matrix b, vi_pcg_tolerance tolerance) {
  VI_SCRATCH(scratch);
  const size_t size = b.rows;
  const vi_matrix residual = vi_as_matrix(solver->pcg_workspace, size, b.cols);
  const vi_matrix direction = vi_as_matrix(solver->pcg_workspace + size * b.cols, size, b.cols);
  const vi_matrix product =
      vi_as_matrix(solver->pcg_workspace + 2 * size * b.cols, size, b.cols); /* M^-1 r or A p */
  column_state columns[VI_MAX_BLOCK_WIDTH] = {};
  double dots[VI_MAX_BLOCK_WIDTH];
  double *decrements = vi_allocate_doubles(&scratch, solver->max_iterations * b.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t j = 0; j < b.cols; j++) {
    double *x = vi_get_column(b, j);
    double *r = vi_get_column(residual, j);
    VI_FOR_EACH(i, size, {
      r[i] = x[i];
      x[i] = 0;
    });
    columns[j].decrements = decrements + j * solver->max_iterations;
  }
  for (size_t iteration = 0; iteration < solver->max_iterations; iteration++) {
    if (solver->has_broken_down || have_all_converged(columns, b.cols))
      break;
    VI_TRY(vi_report_progress(cx, solver->stage, solver->progress));
    VI_TRY(solver->system->engine->precondition(cx, solver, residual, product));
    compute_column_dots(cx, residual, product, dots);
    if (isnan(vi_compute_max_abs(vi_as_column(dots, b.cols))))
      return VI_FAIL(cx, VI_ERROR_NUMERIC, "the operator returned a value that is not finite");
    for (size_t j = 0; j < b.cols; j++) {
      const double negligible =
          compute_error_limit(tolerance, &columns[j]) / fmax(solver->error_amplification, 1e4);
      update_direction(&columns[j], dots[j], iteration, negligible, size, vi_get_column(product, j),
                       vi_get_column(direction, j));
    }
    if (have_all_converged(columns, b.cols))
      break;
    VI_TRY(vi_apply_system_precision(cx, solver, direction, product));
    compute_column_dots(cx, direction, product, dots);
    for (size_t j = 0; j < b.cols; j++) {
      if (!columns[j].has_converged && dots[j] <= 0)
        solver->has_broken_down = true;
      const double alpha =
          solver->has_broken_down
              ? 0
              : compute_step_length(&columns[j], dots[j], iteration, tolerance, solver->error_amplification);
      update_iterate(alpha, size, vi_get_column(direction, j), vi_get_column(product, j), vi_get_column(b, j),
                     vi_get_column(residual, j));
    }
    solver->iteration_count++;
  }
  solver->energy = 0;
  for (size_t j = 0; j < b.cols; j++)
    solver->energy += columns[j].energy;
  solver->has_broken_down = solver->has_broken_down || !have_all_converged(columns, b.cols);
  return VI_OK;
}
