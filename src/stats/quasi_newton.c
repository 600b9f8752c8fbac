/* Projected BFGS maximisation of a log density f on a box, with a backtracking line search, and the Laplace
 * approximation at its mode m, from a finite-difference Hessian H in d dimensions:
 *
 *   log integral exp(f) = f(m) + (d / 2) log(2 pi) - (1 / 2) log det(-H). */
#include "base/factorisation.h"
#include "stats/log_density.h"

#include <math.h>
#include <string.h>

/* The coordinates are logarithms or similar transforms, so steps and standard deviations are of order 1. */
static constexpr double MAX_STEP = 1.5;
static constexpr double MAX_SD = 2;
static constexpr double MIN_CURVATURE = 1 / (MAX_SD * MAX_SD);

static constexpr int MAX_LINE_SEARCH_STEPS = 5;
static constexpr double BACKTRACKING_FACTOR = 0.3;

/* No step is tried for a smaller predicted increase of the log density. */
static constexpr double MIN_PREDICTED_INCREASE = 0.005;

/* If no step is taken, a predicted increase below these tolerances is attributed to evaluation noise. */
static constexpr double NOISE_TOLERANCE = 0.05;
static constexpr double NOISE_TOLERANCE_AFTER_RESET = 1;

typedef struct {
  const vi_log_density *density;
  double *gradient;
  double *negative_hessian_diagonal;
  double step[VI_MAX_DIMENSIONS];
  double inverse_hessian[VI_MAX_DIMENSIONS][VI_MAX_DIMENSIONS]; /* of -f */
  size_t failure_count;
} bfgs_state;

static void reset_inverse_hessian(bfgs_state *bfgs) {
  memset(bfgs->inverse_hessian, 0, sizeof bfgs->inverse_hessian);
  for (size_t i = 0; i < bfgs->density->dimension; i++)
    bfgs->inverse_hessian[i][i] = 1 / fmax(bfgs->negative_hessian_diagonal[i], MIN_CURVATURE);
}

/* A bound is active if coordinate i lies on it and the gradient points out of the box. */
static bool is_bound_active(const bfgs_state *bfgs, const double *position, size_t i) {
  if (bfgs->gradient[i] > 0)
    return position[i] >= bfgs->density->upper[i];
  return position[i] <= bfgs->density->lower[i];
}

/* Sets the quasi-Newton step in the free coordinates, limited to MAX_STEP. Returns the increase that the
 * quadratic model predicts for the unlimited step. */
static double compute_step(bfgs_state *bfgs, const double *position) {
  const size_t dimension = bfgs->density->dimension;
  double predicted_increase = 0;
  double max_component = MAX_STEP;
  for (size_t i = 0; i < dimension; i++) {
    bfgs->step[i] = 0;
    for (size_t j = 0; j < dimension && !is_bound_active(bfgs, position, i); j++)
      bfgs->step[i] +=
          is_bound_active(bfgs, position, j) ? 0 : bfgs->inverse_hessian[i][j] * bfgs->gradient[j];
    predicted_increase += bfgs->step[i] * bfgs->gradient[i] / 2;
    max_component = fmax(max_component, fabs(bfgs->step[i]));
  }
  vi_scale_matrix(vi_as_column(bfgs->step, dimension), MAX_STEP / max_component);
  return predicted_increase;
}

/* The BFGS update of B = inverse_hessian, for the last step s and the decrease y of the gradient over it. If
 * the curvature condition s'y > 0 fails, B is doubled instead, which lengthens the next step. */
static void update_inverse_hessian(bfgs_state *bfgs, const double *y) {
  const size_t dimension = bfgs->density->dimension;
  const double *s = bfgs->step;
  double b_y[VI_MAX_DIMENSIONS];
  for (size_t i = 0; i < dimension; i++)
    b_y[i] = vi_dot(bfgs->inverse_hessian[i], y, dimension);
  const double s_y = vi_dot(s, y, dimension);
  const double y_b_y = vi_dot(b_y, y, dimension);
  for (size_t i = 0; i < dimension; i++)
    for (size_t j = 0; j < dimension; j++) {
      if (s_y <= 0)
        bfgs->inverse_hessian[i][j] *= 2;
      else
        bfgs->inverse_hessian[i][j] +=
            ((1 + y_b_y / s_y) * s[i] * s[j] - s[i] * b_y[j] - b_y[i] * s[j]) / s_y;
    }
}

/* Backtracks along the projected step until the density increases, and then replaces `current`. `state_pool`
 * retains the state of the current point only. */
static vi_status run_line_search(vi_context *cx, bfgs_state *bfgs, vi_pool *state_pool,
                                 vi_density_point *current, bool *is_accepted) {
  const vi_log_density *density = bfgs->density;
  *is_accepted = false;
  for (int attempt = 0; attempt < MAX_LINE_SEARCH_STEPS && !*is_accepted; attempt++) {
    VI_SCRATCH(scratch);
    vi_pool *trial_pool = vi_create_pool(&scratch);
    VI_TRY(vi_check_allocation(cx, &scratch));
    const double step_length = attempt == 0 ? 1 : BACKTRACKING_FACTOR;
    vi_density_point trial;
    for (size_t i = 0; i < density->dimension; i++) {
      const double unconstrained = current->position[i] + bfgs->step[i] * step_length;
      trial.position[i] = fmin(fmax(unconstrained, density->lower[i]), density->upper[i]);
      bfgs->step[i] = trial.position[i] - current->position[i];
    }
    VI_TRY(density->evaluate(cx, trial_pool, density, current, true, &trial));
    if (!isfinite(trial.value))
      bfgs->failure_count++;
    *is_accepted = trial.value > current->value;
    if (*is_accepted) {
      *current = trial;
      vi_clear_pool(state_pool);
      vi_retain_pool(state_pool, trial_pool);
    }
  }
  return vi_check_allocation(cx, state_pool);
}

vi_status vi_maximise_quasi_newton(vi_context *cx, vi_pool *pool, const vi_log_density *density,
                                   const vi_density_point *start, size_t max_steps, size_t max_failures,
                                   vi_laplace_approximation *laplace) {
  vi_pool *state_pool = vi_create_pool(pool);
  VI_TRY(vi_check_allocation(cx, pool));
  *laplace = (vi_laplace_approximation){.mode = *start};
  bfgs_state bfgs = {.density = density,
                     .gradient = laplace->gradient,
                     .negative_hessian_diagonal = laplace->negative_hessian_diagonal};
  VI_TRY(density->compute_gradient(cx, density, start, bfgs.gradient, bfgs.negative_hessian_diagonal));
  reset_inverse_hessian(&bfgs);
  bool was_reset = true;
  for (; laplace->step_count < max_steps && bfgs.failure_count < max_failures; laplace->step_count++) {
    const double predicted_increase = compute_step(&bfgs, laplace->mode.position);
    bool is_accepted = false;
    if (predicted_increase > MIN_PREDICTED_INCREASE)
      VI_TRY(run_line_search(cx, &bfgs, state_pool, &laplace->mode, &is_accepted));
    if (!is_accepted) {
      const double tolerance = was_reset ? NOISE_TOLERANCE_AFTER_RESET : NOISE_TOLERANCE;
      laplace->converged = predicted_increase < tolerance;
      if (laplace->converged || was_reset)
        break;
      reset_inverse_hessian(&bfgs);
      was_reset = true;
      continue;
    }
    was_reset = false;
    double gradient_decrease[VI_MAX_DIMENSIONS];
    memcpy(gradient_decrease, bfgs.gradient, sizeof gradient_decrease);
    VI_TRY(density->compute_gradient(cx, density, &laplace->mode, bfgs.gradient,
                                     bfgs.negative_hessian_diagonal));
    vi_axpy(-1, vi_as_column(bfgs.gradient, density->dimension),
            vi_as_column(gradient_decrease, density->dimension));
    update_inverse_hessian(&bfgs, gradient_decrease);
    VI_TRY(vi_report_progress(cx, "fitting the noise", 1 - 1 / (1 + (double)laplace->step_count / 4)));
  }
  return VI_OK;
}

typedef struct {
  const vi_log_density *density;
  const vi_laplace_approximation *laplace;
  vi_matrix negative_hessian;
} hessian_task;

/* Column j by a one-sided difference of the gradient, with a step of 0.7 sd. If the evaluation fails, the
 * column holds only the density's diagonal estimate. */
static vi_status estimate_hessian_column(vi_context *cx, void *state, size_t j) {
  VI_SCRATCH(scratch);
  const hessian_task *task = state;
  const vi_log_density *density = task->density;
  const vi_laplace_approximation *laplace = task->laplace;
  double step = fmin(0.7 / sqrt(laplace->negative_hessian_diagonal[j]), 0.4);
  if (laplace->mode.position[j] + step > density->upper[j])
    step = -step;
  vi_density_point point = laplace->mode;
  point.position[j] += step;
  VI_TRY(density->evaluate(cx, &scratch, density, &laplace->mode, true, &point));
  if (!isfinite(point.value)) {
    vi_fill_matrix(vi_view_columns(task->negative_hessian, j, 1), 0);
    VI_AT(task->negative_hessian, j, j) = laplace->negative_hessian_diagonal[j];
    return VI_OK;
  }
  double gradient[VI_MAX_DIMENSIONS] = {};
  VI_TRY(density->compute_gradient(cx, density, &point, gradient, nullptr));
  for (size_t i = 0; i < density->dimension; i++)
    VI_AT(task->negative_hessian, i, j) = (laplace->gradient[i] - gradient[i]) / step;
  return VI_OK;
}

/* Scales the symmetrised precision matrix to a unit diagonal, and takes its symmetric inverse square root.
 * The curvature in a flat direction is unreliable, so it is clamped; the cubature finds the true width. */
static vi_status compute_covariance_root(vi_context *cx, vi_matrix precision,
                                         vi_laplace_approximation *laplace) {
  constexpr double MAX_CORRELATION = 0.99;
  constexpr double MIN_EIGENVALUE = 0.02;
  const size_t dimension = precision.rows;
  double sd[VI_MAX_DIMENSIONS], eigenvalues[VI_MAX_DIMENSIONS];
  double storage[2][VI_MAX_DIMENSIONS * VI_MAX_DIMENSIONS];
  const vi_matrix eigenvectors = vi_as_matrix(storage[0], dimension, dimension); /* one in each row */
  const vi_matrix scaled = vi_as_matrix(storage[1], dimension, dimension);
  for (size_t i = 0; i < dimension; i++)
    sd[i] = 1 / sqrt(fmax(VI_AT(precision, i, i), MIN_CURVATURE));
  for (size_t i = 0; i < dimension; i++)
    for (size_t j = 0; j < dimension; j++) {
      const double entry = sd[i] * sd[j] * (VI_AT(precision, i, j) + VI_AT(precision, j, i)) / 2;
      VI_AT(scaled, i, j) = i == j ? 1 : fmax(-MAX_CORRELATION, fmin(entry, MAX_CORRELATION));
    }
  VI_TRY(vi_compute_svd(cx, scaled, eigenvalues, eigenvectors));
  for (size_t k = 0; k < dimension; k++) {
    const double inverse_root = 1 / sqrt(fmax(eigenvalues[k], MIN_EIGENVALUE));
    laplace->log_det_root += log(sd[k] * inverse_root);
    for (size_t i = 0; i < dimension; i++)
      for (size_t j = 0; j < dimension; j++)
        VI_AT(laplace->covariance_root, i, j) +=
            sd[i] * VI_AT(eigenvectors, k, i) * inverse_root * VI_AT(eigenvectors, k, j);
  }
  return VI_OK;
}

vi_status vi_estimate_hessian(vi_context *cx, vi_pool *pool, const vi_log_density *density,
                              vi_laplace_approximation *laplace) {
  const size_t dimension = density->dimension;
  hessian_task task = {.density = density,
                       .laplace = laplace,
                       .negative_hessian = vi_allocate_matrix(pool, dimension, dimension)};
  laplace->covariance_root = vi_allocate_zero_matrix(pool, dimension, dimension);
  laplace->log_det_root = 0;
  VI_TRY(vi_check_allocation(cx, pool));
  if (dimension == 0)
    return VI_OK;
  VI_TRY(vi_run_parallel_tasks(cx, dimension, estimate_hessian_column, &task));
  return compute_covariance_root(cx, task.negative_hessian, laplace);
}

double vi_compute_laplace_evidence(const vi_log_density *density, const vi_laplace_approximation *laplace) {
  return laplace->mode.value + laplace->log_det_root + (double)density->dimension / 2 * log(2 * M_PI);
}
