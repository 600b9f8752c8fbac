/* With offsets d1 and d2 from its centre, a peak is
 *
 *   F = area exp(-(d1^2 / s1^2 + w^2) / 2) / (2 pi s1 s2),   w = (d2 - shear d1) / s2.
 *
 * Its derivatives are F, F w and F w^2 times polynomials in d1, so three products with K2 serve all six. */
#include "infer/surface/peak_fit.h"

#include "base/factorisation.h"
#include "base/vector_math.h"
#include <string.h>

static constexpr double MIN_WIDTH = 0.5;
static constexpr double SUPPORT_WIDTHS = 6; /* a peak is zero beyond this many sds along the first axis */
static constexpr double MAX_EXPONENT = 60;
static constexpr double INITIAL_DAMPING = 0.1;
static constexpr double MAX_DAMPING = 1e14;
static constexpr int MAX_CHORD_ITERATIONS = 3;

double vi_get_peak_width(double log_width) { return hypot(MIN_WIDTH, exp(fmin(log_width, MAX_EXPONENT))); }

vi_status vi_create_peak_solver(vi_context *cx, vi_pool *pool, const vi_surface_problem *problem,
                                vi_peak_solver *solver) {
  const size_t size1 = problem->axes[0].size, size2 = problem->axes[1].size;
  const size_t rank1 = problem->target.rows, rank2 = problem->target.cols;
  *solver = (vi_peak_solver){
      .problem = problem,
      .target = vi_clone_matrix(pool, problem->target),
      .fitted = vi_allocate_matrix(pool, rank1, rank2),
      .noise_scale = 1,
      .cell = {vi_allocate_doubles(pool, size1), vi_allocate_doubles(pool, size2)},
      .cell_area = 1,
      .kernel = vi_allocate_matrix(pool, rank1, size1),
      .images = vi_allocate_matrix(pool, size2, 3 * size1),
      .moments = vi_allocate_matrix(pool, rank2, 3 * size1),
      .combination = vi_allocate_matrix(pool, rank2, size1),
      .total = vi_allocate_matrix(pool, rank2, size1),
      .jacobian = vi_allocate_matrix(pool, rank1 * rank2, VI_MAX_SURFACE_PARAMETERS),
      .hessian = vi_allocate_matrix(pool, VI_MAX_SURFACE_PARAMETERS, VI_MAX_SURFACE_PARAMETERS),
      .factor = vi_allocate_matrix(pool, VI_MAX_SURFACE_PARAMETERS, VI_MAX_SURFACE_PARAMETERS)};
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t axis = 0; axis < 2; axis++) {
    const vi_grid *grid = &problem->axes[axis];
    const double step = (grid->coordinate[grid->size - 1] - grid->coordinate[0]) / (double)(grid->size - 1);
    for (size_t j = 0; j < grid->size; j++)
      solver->cell[axis][j] = (grid->coordinate[j] - grid->coordinate[0]) / step;
    solver->cell_area *= step;
  }
  return VI_OK;
}

/* The nodes of the first axis on which a peak is not zero. */
typedef struct {
  size_t first, count;
} peak_support;

VI_VECTORISED static void fill_gaussian(const double *cell, size_t count, double centre, double inverse_width,
                                        double log_height, double *values) {
  for (size_t j = 0; j < count; j++) {
    const double exponent = vi_square((cell[j] - centre) * inverse_width) / 2;
    values[j] = exponent < MAX_EXPONENT ? log_height - exponent : log_height - MAX_EXPONENT;
  }
#pragma omp simd
  for (size_t j = 0; j < count; j++)
    values[j] = exp(values[j]);
}

/* For each node of the support, fills `power_count` consecutive columns of the images with F, F w and F w^2.
 */
static peak_support fill_images(vi_peak_solver *s, const double *peak, size_t power_count) {
  const double width1 = vi_get_peak_width(peak[VI_SURFACE_LOG_WIDTH1]),
               width2 = vi_get_peak_width(peak[VI_SURFACE_LOG_WIDTH2]);
  const double log_height = fmax(fmin(peak[VI_SURFACE_LOG_AREA], 2 * MAX_EXPONENT), -2 * MAX_EXPONENT) -
                            log(2 * M_PI * width1 * width2 * s->cell_area);
  const size_t size2 = s->images.rows;
  peak_support support = {};
  for (size_t i = 0; i < s->kernel.cols; i++) {
    const double offset = s->cell[0][i] - peak[VI_SURFACE_CENTRE1];
    if (!(fabs(offset) < SUPPORT_WIDTHS * width1))
      continue;
    support.first = support.count == 0 ? i : support.first;
    double *values = vi_get_column(s->images, power_count * support.count++);
    const double centre = peak[VI_SURFACE_CENTRE2] + peak[VI_SURFACE_SHEAR] * offset;
    fill_gaussian(s->cell[1], size2, centre, 1 / width2, log_height - vi_square(offset / width1) / 2, values);
    for (size_t power = 1; power < power_count; power++) {
      const double *previous = values + (power - 1) * size2;
#pragma omp simd
      for (size_t j = 0; j < size2; j++)
        values[power * size2 + j] = previous[j] * (s->cell[1][j] - centre) * (1 / width2);
    }
  }
  return support;
}

void vi_evaluate_surface(vi_peak_solver *s, const vi_peak_fit *fit, double *density) {
  const vi_matrix surface = vi_as_matrix(density, s->images.rows, s->kernel.cols);
  vi_fill_matrix(surface, 0);
  for (const double *peak = fit->theta + 1; peak < fit->theta + fit->size; peak += VI_SURFACE_PEAK_SIZE) {
    const peak_support support = fill_images(s, peak, 1);
    vi_axpy(1, vi_view_columns(s->images, 0, support.count),
            vi_view_columns(surface, support.first, support.count));
  }
}

static vi_matrix view_derivative(const vi_peak_solver *s, size_t parameter) {
  return vi_as_matrix(vi_get_column(s->jacobian, parameter), s->fitted.rows, s->fitted.cols);
}

/* Fills the peak's columns of the Jacobian from the three moments of each node. */
static void differentiate_peak(vi_peak_solver *s, const double *peak, size_t first_parameter,
                               peak_support support) {
  const double width1 = vi_get_peak_width(peak[VI_SURFACE_LOG_WIDTH1]),
               width2 = vi_get_peak_width(peak[VI_SURFACE_LOG_WIDTH2]);
  const double slope1 = 1 - vi_square(MIN_WIDTH / width1), slope2 = 1 - vi_square(MIN_WIDTH / width2);
  const vi_matrix combination = vi_view_columns(s->combination, 0, support.count);
  for (size_t parameter = 0; parameter < VI_SURFACE_PEAK_SIZE; parameter++) {
    for (size_t k = 0; k < support.count; k++) {
      const double offset = s->cell[0][support.first + k] - peak[VI_SURFACE_CENTRE1];
      const double coefficients[VI_SURFACE_PEAK_SIZE][3] = {
          [VI_SURFACE_LOG_AREA] = {1, 0, 0},
          [VI_SURFACE_CENTRE1] = {offset / vi_square(width1), -peak[VI_SURFACE_SHEAR] / width2, 0},
          [VI_SURFACE_CENTRE2] = {0, 1 / width2, 0},
          [VI_SURFACE_LOG_WIDTH1] = {slope1 * (vi_square(offset / width1) - 1), 0, 0},
          [VI_SURFACE_LOG_WIDTH2] = {-slope2, 0, slope2},
          [VI_SURFACE_SHEAR] = {0, offset / width2, 0}};
      const double *weights = coefficients[parameter], *moments = vi_get_column(s->moments, 3 * k);
      const size_t rank = combination.rows;
      for (size_t j = 0; j < rank; j++)
        VI_AT(combination, j, k) =
            weights[0] * moments[j] + weights[1] * moments[rank + j] + weights[2] * moments[2 * rank + j];
    }
    vi_gemm(1, vi_view_columns(s->kernel, support.first, support.count), vi_view_transpose(combination), 0,
            view_derivative(s, first_parameter + parameter));
  }
}

/* Sets solver->fitted, the misfit and the penalty, and the Jacobian if it is needed. Returns the cost. */
static double evaluate_fit(vi_peak_solver *s, vi_peak_fit *fit, bool needs_jacobian) {
  const vi_surface_problem *problem = s->problem;
  const size_t power_count = needs_jacobian ? 3 : 1;
  vi_copy_matrix(problem->first[0], s->kernel);
  vi_axpy(fit->theta[0], problem->first[1], s->kernel);
  vi_fill_matrix(s->total, 0);
  if (needs_jacobian)
    vi_fill_matrix(vi_view_columns(s->jacobian, 0, fit->size), 0);
  for (size_t first = 1; first < fit->size; first += VI_SURFACE_PEAK_SIZE) {
    const peak_support support = fill_images(s, fit->theta + first, power_count);
    if (support.count == 0)
      continue;
    vi_matrix moments = vi_view_columns(s->moments, 0, power_count * support.count);
    vi_gemm(1, vi_view_transpose(problem->second), vi_view_columns(s->images, 0, moments.cols), 0, moments);
    moments.cols = support.count;
    moments.col_stride *= power_count;
    vi_axpy(1, moments, vi_view_columns(s->total, support.first, support.count));
    if (needs_jacobian)
      differentiate_peak(s, fit->theta + first, first, support);
  }
  vi_gemm(1, s->kernel, vi_view_transpose(s->total), 0, s->fitted);
  if (needs_jacobian)
    vi_gemm(1, problem->first[1], vi_view_transpose(s->total), 0, view_derivative(s, 0));
  fit->misfit = fit->penalty = 0;
  for (size_t i = 0; i < s->jacobian.rows; i++)
    fit->misfit += vi_square((s->fitted.values[i] - s->target.values[i]) / s->noise_scale);
  for (size_t k = 0; k < fit->size; k++)
    fit->penalty += vi_square((fit->theta[k] - fit->mean[k]) / fit->sd[k]);
  return fit->misfit + fit->penalty;
}

static vi_matrix view_square(vi_matrix storage, size_t size) {
  return vi_as_matrix(storage.values, size, size);
}

/* The Jacobian and the Hessian are in units of the noise and of the prior's sds. */
static double linearise_fit(vi_peak_solver *s, vi_peak_fit *fit) {
  const double cost = evaluate_fit(s, fit, true);
  for (size_t k = 0; k < fit->size; k++)
    vi_scale_matrix(vi_view_columns(s->jacobian, k, 1), fit->sd[k] / s->noise_scale);
  vi_syrk(1, vi_view_columns(s->jacobian, 0, fit->size), 0, view_square(s->hessian, fit->size));
  return cost;
}

static bool factorise_hessian(vi_peak_solver *s, size_t size, double damping) {
  const vi_matrix hessian = view_square(s->hessian, size), factor = view_square(s->factor, size);
  for (size_t j = 0; j < size; j++) {
    for (size_t i = j; i < size; i++)
      VI_AT(factor, i, j) = VI_AT(hessian, i, j);
    VI_AT(factor, j, j) = VI_AT(hessian, j, j) * (1 + 1e-13) + 1 + damping;
  }
  return vi_factorise_cholesky(factor) == 0;
}

/* One step from `trial`, whose fitted values are the solver's, with the Jacobian at `origin`. It overwrites
 * those values. */
static void take_step(vi_peak_solver *s, const vi_peak_fit *origin, double damping, vi_peak_fit *trial) {
  double step[VI_MAX_SURFACE_PARAMETERS];
  const vi_matrix column = vi_as_column(step, trial->size), factor = view_square(s->factor, trial->size);
  for (size_t k = 0; k < trial->size; k++)
    step[k] =
        (trial->theta[k] - trial->mean[k] + damping * (trial->theta[k] - origin->theta[k])) / trial->sd[k];
  vi_axpy(-1, s->target, s->fitted);
  vi_gemm(1 / s->noise_scale, vi_view_transpose(vi_view_columns(s->jacobian, 0, trial->size)),
          vi_as_column(s->fitted.values, s->jacobian.rows), 1, column);
  vi_solve_triangular(factor, true, column);
  vi_solve_triangular(vi_view_transpose(factor), false, column);
  for (size_t k = 0; k < trial->size; k++)
    trial->theta[k] -= step[k] * trial->sd[k];
}

/* Repeats the step with one factorisation, which follows a curved valley. Returns the lowest cost, whose fit
 * is `best`. */
static double run_chord_iterations(vi_peak_solver *s, const vi_peak_fit *origin, double damping,
                                   double tolerance, vi_peak_fit *best) {
  vi_peak_fit trial = *origin;
  double min_cost = INFINITY, previous = origin->misfit + origin->penalty;
  for (int iteration = 0; iteration < MAX_CHORD_ITERATIONS; iteration++) {
    take_step(s, origin, damping, &trial);
    const double cost = evaluate_fit(s, &trial, false);
    if (!(cost < min_cost))
      break;
    *best = trial;
    min_cost = cost;
    if (fabs(previous - cost) < tolerance)
      break;
    previous = cost;
  }
  return min_cost;
}

void vi_fit_peaks(vi_peak_solver *s, vi_peak_fit *fit, int max_iterations, double tolerance) {
  double damping = INITIAL_DAMPING, cost = linearise_fit(s, fit);
  for (int iteration = 0; iteration < max_iterations && damping < MAX_DAMPING;) {
    vi_peak_fit best;
    const double new_cost = factorise_hessian(s, fit->size, damping)
                                ? run_chord_iterations(s, fit, damping, tolerance, &best)
                                : INFINITY;
    if (!(new_cost <= cost)) {
      damping *= 10;
      evaluate_fit(s, fit, false);
      continue;
    }
    *fit = best;
    if (cost - new_cost < tolerance && (damping <= 1 || cost - new_cost < 1e-3 * tolerance))
      break;
    damping = fmax(damping / 5, INITIAL_DAMPING);
    if (++iteration < max_iterations)
      cost = linearise_fit(s, fit);
  }
  evaluate_fit(s, fit, false);
  fit->log_volume = factorise_hessian(s, fit->size, 0) ? 0 : -INFINITY;
  for (size_t k = 0; k < fit->size && isfinite(fit->log_volume); k++)
    fit->log_volume -= log(VI_AT(view_square(s->factor, fit->size), k, k));
}
