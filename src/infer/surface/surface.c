/* Peaks are added one at a time while the evidence rises. As under log-smooth on one axis, each number of
 * peaks is weighted by its tempered Laplace evidence, and the draws are modes of randomly perturbed problems.
 */
#include "infer/surface/surface.h"

#include "infer/surface/peak_fit.h"
#include "stats/distributions.h"
#include "stats/random.h"
#include <math.h>
#include <string.h>

static constexpr double EVIDENCE_POWER = 0.5;
static constexpr double PEAK_COUNT_PENALTY = 2.5; /* in the log prior, for each further peak */
static constexpr int MODE_ITERATIONS = 40;
static constexpr double MODE_TOLERANCE = 0.1;
static constexpr int DRAW_ITERATIONS = 6;
static constexpr double DRAW_TOLERANCE = 1;
static constexpr double TYPICAL_WIDTH = 0.04; /* as a fraction of an axis */
static constexpr size_t DRAWS_PER_TASK = 16;

typedef struct {
  const vi_surface_problem *problem;
  vi_peak_fit fits[VI_MAX_SURFACE_PEAKS];
  double log_evidence[VI_MAX_SURFACE_PEAKS], cumulative_weight[VI_MAX_SURFACE_PEAKS];
  size_t count;
  vi_surface_posterior *posterior;
} model_average;

/* Appends a peak at the mean of its prior, and returns its parameters. */
static double *append_peak(const vi_surface_problem *problem, double log_total, vi_peak_fit *fit) {
  const double size1 = (double)problem->axes[0].size, size2 = (double)problem->axes[1].size;
  const double mean[] = {
      log_total - 1, size1 / 2, size2 / 2, log(TYPICAL_WIDTH * size1), log(TYPICAL_WIDTH * size2), 0};
  const double sd[] = {1.5, 0.3 * size1, 0.3 * size2, 0.8, 0.8, 0.6};
  memcpy(fit->theta + fit->size, mean, sizeof mean);
  memcpy(fit->mean + fit->size, mean, sizeof mean);
  memcpy(fit->sd + fit->size, sd, sizeof sd);
  fit->size += VI_SURFACE_PEAK_SIZE;
  return fit->theta + fit->size - VI_SURFACE_PEAK_SIZE;
}

/* Centres `peak` on the node whose column lowers the misfit of the solver's fitted values most, and gives it
 * the area that does so. */
static vi_status locate_peak(vi_context *cx, const vi_peak_solver *solver, double *peak) {
  VI_SCRATCH(scratch);
  const vi_surface_problem *problem = solver->problem;
  const vi_matrix residual = vi_clone_matrix(&scratch, problem->target);
  const vi_matrix product = vi_allocate_matrix(&scratch, solver->kernel.cols, residual.cols);
  const vi_matrix scores = vi_allocate_matrix(&scratch, solver->kernel.cols, problem->second.rows);
  double *squares2 = VI_NEW(&scratch, double, scores.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_axpy(-1, solver->fitted, residual);
  vi_gemm(1, vi_view_transpose(solver->kernel), residual, 0, product);
  vi_gemm(1, product, vi_view_transpose(problem->second), 0, scores);
  vi_add_row_squares(problem->second, 1, squares2);
  double best_score = 0;
  for (size_t i = 0; i < scores.rows; i++) {
    const double squares1 = vi_sum_squares(vi_view_columns(solver->kernel, i, 1));
    for (size_t j = 0; j < scores.cols; j++) {
      const double norm = sqrt(squares1 * squares2[j]), score = VI_AT(scores, i, j) / norm;
      if (!(score > best_score && isfinite(score)))
        continue;
      best_score = score;
      peak[VI_SURFACE_LOG_AREA] = log(score / norm * problem->axes[0].width[i] * problem->axes[1].width[j]);
      peak[VI_SURFACE_CENTRE1] = solver->cell[0][i];
      peak[VI_SURFACE_CENTRE2] = solver->cell[1][j];
    }
  }
  return VI_OK;
}

/* Splits the peak with the largest area times extent, along its major axis, into itself and the last peak. */
static void split_peak(vi_peak_fit *fit) {
  double *added = fit->theta + fit->size - VI_SURFACE_PEAK_SIZE, *chosen = fit->theta + 1;
  double best_score = -INFINITY, direction[2] = {};
  for (double *peak = fit->theta + 1; peak < added; peak += VI_SURFACE_PEAK_SIZE) {
    const double width1 = vi_get_peak_width(peak[VI_SURFACE_LOG_WIDTH1]),
                 width2 = vi_get_peak_width(peak[VI_SURFACE_LOG_WIDTH2]);
    const double length1 = width1 * hypot(1, peak[VI_SURFACE_SHEAR]);
    const double score = peak[VI_SURFACE_LOG_AREA] + 2 * log(fmax(length1, width2));
    if (!(score > best_score))
      continue;
    best_score = score;
    chosen = peak;
    direction[0] = length1 > width2 ? width1 : 0;
    direction[1] = length1 > width2 ? width1 * peak[VI_SURFACE_SHEAR] : width2;
  }
  chosen[VI_SURFACE_LOG_AREA] -= M_LN2;
  chosen[direction[0] > 0 ? VI_SURFACE_LOG_WIDTH1 : VI_SURFACE_LOG_WIDTH2] += log(0.6);
  memcpy(added, chosen, VI_SURFACE_PEAK_SIZE * sizeof *added);
  for (size_t axis = 0; axis < 2; axis++) {
    chosen[VI_SURFACE_CENTRE1 + axis] -= 0.8 * direction[axis];
    added[VI_SURFACE_CENTRE1 + axis] += 0.8 * direction[axis];
  }
}

/* The variance of the compressed residuals, if it exceeds that of the noise. */
static double compute_misfit_factor(const vi_surface_problem *problem, const vi_peak_fit *fit) {
  return fmax(fit->misfit / (double)(problem->target.rows * problem->target.cols), 1);
}

/* A misfit beyond the noise is taken as more noise, whose variance is estimated. */
static double compute_log_evidence(const vi_surface_problem *problem, const vi_peak_fit *fit) {
  const double count = (double)(fit->size - 1) / (double)VI_SURFACE_PEAK_SIZE;
  const double factor = compute_misfit_factor(problem, fit);
  const double row_count = (double)(problem->target.rows * problem->target.cols);
  const double log_prior = vi_log_gamma(count + 1) - PEAK_COUNT_PENALTY * (count - 1);
  const double value =
      log_prior + fit->log_volume -
      (fit->penalty + fit->misfit / factor + (row_count - (double)fit->size) * log(factor)) / 2;
  return isnan(value) ? -INFINITY : value;
}

/* Fits one more peak than `fit` has, from two starts. */
static vi_status extend_fit(vi_context *cx, vi_peak_solver *solver, double log_total, vi_peak_fit *fit) {
  vi_fit_peaks(solver, fit, 0, 0);
  double *peak = append_peak(solver->problem, log_total, fit);
  vi_peak_fit split = *fit;
  VI_TRY(locate_peak(cx, solver, peak));
  peak[VI_SURFACE_LOG_AREA] = fmin(peak[VI_SURFACE_LOG_AREA] + 1, log_total - 1);
  vi_fit_peaks(solver, fit, MODE_ITERATIONS, MODE_TOLERANCE);
  if (fit->size == 1 + VI_SURFACE_PEAK_SIZE)
    return VI_OK;
  split_peak(&split);
  vi_fit_peaks(solver, &split, MODE_ITERATIONS, MODE_TOLERANCE);
  if (compute_log_evidence(solver->problem, &split) > compute_log_evidence(solver->problem, fit))
    *fit = split;
  return VI_OK;
}

static vi_status fit_models(vi_context *cx, model_average *average) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(1);
  const vi_surface_problem *problem = average->problem;
  vi_peak_solver solver;
  VI_TRY(vi_create_peak_solver(cx, &scratch, problem, &solver));
  vi_peak_fit fit = {.size = 1, .theta = {problem->c_mean}, .mean = {problem->c_mean}, .sd = {problem->c_sd}};
  double largest[VI_SURFACE_PEAK_SIZE] = {}, max_log_evidence = -INFINITY;
  vi_fit_peaks(&solver, &fit, 0, 0);
  VI_TRY(locate_peak(cx, &solver, largest));
  while (average->count < VI_MAX_SURFACE_PEAKS) {
    VI_TRY(vi_report_progress(cx, "averaging priors", (double)average->count / VI_MAX_SURFACE_PEAKS));
    VI_TRY(extend_fit(cx, &solver, largest[VI_SURFACE_LOG_AREA], &fit));
    const double log_evidence = average->log_evidence[average->count] = compute_log_evidence(problem, &fit);
    average->fits[average->count++] = fit;
    if (log_evidence < max_log_evidence - 1)
      break;
    max_log_evidence = fmax(max_log_evidence, log_evidence);
  }
  if (!isfinite(max_log_evidence))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "no number of peaks has a finite evidence");
  average->posterior->log_evidence = max_log_evidence;
  return VI_OK;
}

static void weigh_models(model_average *average) {
  vi_surface_posterior *posterior = average->posterior;
  double total = 0;
  for (size_t k = 0; k < average->count; k++)
    total += exp(EVIDENCE_POWER * (average->log_evidence[k] - posterior->log_evidence));
  for (size_t k = 0; k < average->count; k++) {
    const double weight = exp(EVIDENCE_POWER * (average->log_evidence[k] - posterior->log_evidence)) / total;
    average->cumulative_weight[k] = (k > 0 ? average->cumulative_weight[k - 1] : 0) + weight;
    posterior->peak_count += weight * (double)(k + 1);
    posterior->dof += weight * (double)average->fits[k].size;
    posterior->misfit_factor +=
        weight > 0 ? weight * compute_misfit_factor(average->problem, &average->fits[k]) : 0;
  }
}

/* Consecutive draws are antithetic pairs. */
static void fit_perturbed_problem(const model_average *average, size_t draw, vi_peak_solver *solver,
                                  vi_peak_fit *fit) {
  const vi_surface_problem *problem = average->problem;
  const size_t pair = draw / 2;
  size_t index = 0;
  while (index + 1 < average->count &&
         average->cumulative_weight[index] < (double)(2 * pair + 1) / (double)problem->draw_count)
    index++;
  *fit = average->fits[index];
  const double sign = draw % 2 ? -1 : 1;
  vi_random random = {.seed = problem->seed, .family = VI_STREAM_CHAINS, .stream = pair};
  solver->noise_scale = sqrt(compute_misfit_factor(problem, fit));
  vi_draw_normals(&random, solver->target.values, solver->jacobian.rows);
  vi_scale_matrix(solver->target, sign * solver->noise_scale);
  vi_axpy(1, problem->target, solver->target);
  for (size_t k = 0; k < fit->size; k++)
    fit->mean[k] += sign * fit->sd[k] * vi_draw_normal(&random);
  vi_fit_peaks(solver, fit, DRAW_ITERATIONS, DRAW_TOLERANCE);
}

static vi_status draw_block(vi_context *cx, void *state, size_t block) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(1);
  const model_average *average = state;
  const vi_surface_posterior *posterior = average->posterior;
  vi_peak_solver solver;
  const vi_matrix density = vi_allocate_matrix(&scratch, posterior->draws.cols, 1);
  VI_TRY(vi_create_peak_solver(cx, &scratch, average->problem, &solver));
  VI_TRY(
      vi_report_progress(cx, "sampling", (double)(block * DRAWS_PER_TASK) / (double)posterior->draws.rows));
  for (size_t draw = block * DRAWS_PER_TASK;
       draw < vi_min((block + 1) * DRAWS_PER_TASK, posterior->draws.rows); draw++) {
    vi_peak_fit fit;
    fit_perturbed_problem(average, draw, &solver, &fit);
    posterior->c[draw] = fit.theta[0];
    vi_copy_matrix(vi_as_column(solver.fitted.values, posterior->fitted.rows),
                   vi_view_columns(posterior->fitted, draw, 1));
    vi_evaluate_surface(&solver, &fit, density.values);
    vi_copy_matrix(vi_view_transpose(density), vi_view_rows(posterior->draws, draw, 1));
  }
  return VI_OK;
}

vi_status vi_sample_surface(vi_context *cx, vi_pool *pool, const vi_surface_problem *problem,
                            vi_surface_posterior *posterior) {
  VI_SCRATCH(scratch);
  const size_t size = problem->axes[0].size * problem->axes[1].size;
  VI_TRY(vi_require_memory(cx, 2 * (double)size * (double)problem->draw_count, "the draws"));
  *posterior = (vi_surface_posterior){
      .draws = vi_allocate_matrix(pool, problem->draw_count, size),
      .c = vi_allocate_doubles(pool, problem->draw_count),
      .fitted = vi_allocate_matrix(pool, problem->target.rows * problem->target.cols, problem->draw_count)};
  model_average *average = VI_NEW(&scratch, model_average, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_check_allocation(cx, &scratch));
  average->problem = problem;
  average->posterior = posterior;
  VI_TRY(fit_models(cx, average));
  weigh_models(average);
  return vi_run_parallel_tasks(cx, (problem->draw_count + DRAWS_PER_TASK - 1) / DRAWS_PER_TASK, draw_block,
                               average);
}
