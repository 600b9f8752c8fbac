/* The log importance ratio of a draw x is log p(d | K(x)) - log p(d | surrogate(x)). The ratios are smoothed
 * by Pareto-smoothed importance sampling (PSIS), whose shape k measures the surrogate's accuracy. */
#include "driver/nonlinear/importance_check.h"

#include "stats/order_statistics.h"
#include "stats/psis.h"
#include "stats/sample_statistics.h"

typedef struct {
  const vi_evaluated_draws *trials;
  const vi_remainder_model *drawn;
  vi_matrix x;
  vi_importance_check *verdict;
} importance_job;

static constexpr int DRAWS_PER_TASK = 16;

/* Omits the Jacobian of the row whitening, which cancels in a ratio. Overwrites `remainder`. */
static double compute_log_likelihood(const importance_job *job, size_t draw, const vi_factor *factor,
                                     const vi_parameters *parameters, vi_matrix remainder,
                                     vi_matrix workspace) {
  double *errors = vi_get_column(workspace, 0), *residual = vi_get_column(workspace, 1), sum = 0;
  vi_add_linearised_values(job->trials->line, 1, vi_view_columns(job->x, draw, 1), remainder);
  vi_compute_whitened_residuals(job->trials->set, remainder, vi_view_columns(workspace, 0, 1));
  vi_decorrelate_rows(&job->trials->solution->fit.groups, &parameters->values, 0, workspace.rows, errors,
                      residual);
  for (size_t first = 0; first < workspace.rows; first += VI_ROW_BATCH)
    factor->ops->compute_log_density(vi_select_batch(factor, parameters, first, workspace.rows),
                                     residual + first, nullptr, errors + first);
  for (size_t i = 0; i < workspace.rows; i++)
    sum += errors[i];
  return sum;
}

static vi_status compute_log_ratios(vi_context *cx, void *state, size_t task) {
  VI_SCRATCH(scratch);
  const importance_job *job = state;
  const vi_linearisation *line = job->trials->line;
  const vi_matrix remainder = vi_allocate_matrix(&scratch, line->evaluator.rows, 1),
                  workspace = vi_allocate_matrix(&scratch, job->trials->set->whitening.rows, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const vi_fit *fit = &job->trials->solution->fit;
  const vi_factor factor = vi_make_likelihood_factor(&fit->noise, &fit->groups);
  vi_parameters parameters = {};
  for (size_t draw = task * DRAWS_PER_TASK; draw < vi_min((task + 1) * DRAWS_PER_TASK, job->x.cols); draw++) {
    const vi_matrix x = vi_view_columns(job->x, draw, 1);
    vi_set_likelihood_values(&factor, &job->verdict->sample.values[draw], &parameters);
    vi_copy_matrix(vi_view_columns(job->verdict->remainders, draw, 1), remainder);
    double ratio = isnan(*remainder.values)
                       ? NAN
                       : compute_log_likelihood(job, draw, &factor, &parameters, remainder, workspace);
    VI_TRY(vi_evaluate_remainders(cx, job->drawn ? job->drawn : &(vi_remainder_model){line}, x, remainder));
    ratio -= compute_log_likelihood(job, draw, &factor, &parameters, remainder, workspace);
    ratio += job->drawn ? 0 : vi_compute_log_prior_remainder(&line->prior_approximation, x.values, nullptr);
    job->verdict->weight[draw] = isnan(ratio) ? -INFINITY : ratio;
  }
  return VI_OK;
}

static vi_status append_columns(vi_context *cx, vi_pool *pool, size_t rows, size_t column_count,
                                vi_matrix *table) {
  double *values =
      vi_reserve_capacity(pool, table->values, rows * (table->cols + column_count), sizeof *values);
  VI_TRY(vi_check_allocation(cx, pool));
  *table = vi_as_matrix(values, rows, table->cols + column_count);
  return VI_OK;
}

vi_status vi_evaluate_draws(vi_context *cx, vi_evaluated_draws *trials, vi_sample sample) {
  const size_t count = sample.unknowns.rows, first = trials->x.cols;
  VI_TRY(append_columns(cx, trials->pool, sample.unknowns.cols, count, &trials->x));
  VI_TRY(append_columns(cx, trials->pool, trials->line->evaluator.rows, count, &trials->remainders));
  const vi_matrix x = vi_view_columns(trials->x, first, count);
  vi_copy_matrix(vi_view_transpose(sample.unknowns), x);
  return vi_evaluate_remainders(cx, &(vi_remainder_model){trials->line, true}, x,
                                vi_view_columns(trials->remainders, first, count));
}

bool vi_compute_draw_residuals(const vi_evaluated_draws *trials, size_t trial, vi_matrix workspace,
                               vi_matrix errors) {
  if (isnan(VI_AT(trials->remainders, 0, trial)))
    return false;
  vi_copy_matrix(vi_view_columns(trials->remainders, trial, 1), workspace);
  vi_add_linearised_values(trials->line, 1, vi_view_columns(trials->x, trial, 1), workspace);
  vi_compute_whitened_residuals(trials->set, workspace, errors);
  return true;
}

vi_status vi_compute_importance_check(vi_context *cx, vi_evaluated_draws *trials, vi_sample sample,
                                      const vi_remainder_model *drawn, vi_importance_check *verdict) {
  const size_t count = sample.unknowns.rows, first = trials->x.cols;
  VI_TRY(vi_evaluate_draws(cx, trials, sample));
  *verdict = (vi_importance_check){sample, vi_view_columns(trials->remainders, first, count),
                                   vi_allocate_doubles(trials->pool, count)};
  VI_TRY(vi_check_allocation(cx, trials->pool));
  importance_job job = {trials, drawn, vi_view_columns(trials->x, first, count), verdict};
  VI_USE_THREADS(cx->max_threads);
  VI_TRY(vi_run_parallel_tasks(cx, (count + DRAWS_PER_TASK - 1) / DRAWS_PER_TASK, compute_log_ratios, &job));
  double mean;
  vi_compute_mean_and_sd(verdict->weight, count, &mean, &verdict->log_weight_sd);
  verdict->log_weight_sd = isnan(verdict->log_weight_sd) ? INFINITY : verdict->log_weight_sd;
  for (size_t k = 0; k < count; k++)
    verdict->weight[k] = fmax(verdict->weight[k], -1e100);
  VI_TRY(vi_smooth_importance_ratios(cx, verdict->weight, count, &verdict->pareto_k));
  vi_normalise_log_weights(verdict->weight, count);
  verdict->effective_size = 1 / vi_dot(verdict->weight, verdict->weight, count);
  return VI_OK;
}

/* Draws far off the posterior's ridge have large remainders, and get lower regression weights. */
vi_status vi_fit_quadratic_remainder(vi_context *cx, const vi_evaluated_draws *trials,
                                     vi_remainder_model *curvature) {
  VI_SCRATCH(scratch);
  const vi_matrix x = vi_allocate_matrix(&scratch, trials->x.rows, trials->x.cols),
                  remainders = vi_allocate_matrix(&scratch, trials->remainders.rows, x.cols),
                  values = vi_allocate_matrix(&scratch, remainders.rows, 1),
                  errors = vi_allocate_matrix(&scratch, trials->set->whitening.rows, 1);
  double *misfit = vi_allocate_doubles(&scratch, x.cols), *weight = vi_allocate_doubles(&scratch, x.cols);
  vi_quadratic_model *quadratic = VI_NEW(trials->pool, vi_quadratic_model, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, trials->pool));
  size_t count = 0;
  for (size_t k = 0; k < x.cols; k++) {
    if (!vi_compute_draw_residuals(trials, k, values, errors))
      continue;
    vi_copy_matrix(vi_view_columns(trials->x, k, 1), vi_view_columns(x, count, 1));
    vi_copy_matrix(vi_view_columns(trials->remainders, k, 1), vi_view_columns(remainders, count, 1));
    weight[count] = misfit[count] = vi_sum_squares(errors);
    count++;
  }
  *curvature = (vi_remainder_model){trials->line};
  if (count < vi_count_quadratic_terms(x.rows))
    return VI_OK;
  const double median_misfit = fmax(vi_select_median(weight, count), 1e-300);
  for (size_t k = 0; k < count; k++)
    weight[k] = 1 / vi_square(fmax(misfit[k] / median_misfit, 0.5));
  curvature->quadratic = quadratic;
  return vi_fit_quadratic(cx, trials->pool, vi_view_columns(x, 0, count),
                          vi_view_columns(remainders, 0, count), weight, quadratic);
}

vi_status vi_set_fitted(vi_context *cx, const vi_evaluated_draws *trials, vi_sample sample,
                        vi_matrix remainders, vi_solution *solution) {
  VI_SCRATCH(scratch);
  vi_pool *pool = solution->pool;
  const vi_matrix values = remainders, row_values = vi_allocate_matrix(&scratch, values.cols, 1);
  vi_fitted_draws *fitted = VI_NEW(pool, vi_fitted_draws, 1);
  const vi_fitted_draws result = {sample.values,
                                  vi_allocate_matrix(pool, trials->set->whitening.rows, values.cols),
                                  vi_allocate_matrix(pool, values.rows, 2)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_add_linearised_values(trials->line, 1, vi_view_transpose(sample.unknowns), values);
  for (size_t i = 0; i < values.rows; i++) {
    for (size_t k = 0; k < values.cols; k++)
      row_values.values[k] =
          trials->line->evaluator.is_logarithmic ? exp(VI_AT(values, i, k)) : VI_AT(values, i, k);
    vi_compute_mean_and_sd(row_values.values, row_values.rows, &VI_AT(result.moments, i, 0),
                           &VI_AT(result.moments, i, 1));
  }
  vi_compute_whitened_residuals(trials->set, values, result.errors);
  *fitted = result;
  solution->fitted = fitted;
  return VI_OK;
}
