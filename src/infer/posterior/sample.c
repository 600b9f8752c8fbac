/* The sample posterior: Monte Carlo estimates E f(x) = (1/S) sum f(x_s), from S equally weighted draws. The
 * resolution and the leave-one-out residuals are properties of a linear estimator, so they come from the
 * approximation that the draws supersede. */
#include "stats/sample_statistics.h"

#include "infer/posterior/interface.h"
#include "stats/order_statistics.h"
#include "stats/random.h"

static constexpr int ROW_BLOCK_SIZE = 128;

static vi_posterior_info get_info(const vi_posterior *approximation) {
  vi_posterior_info info = approximation->ops->get_info(approximation);
  info.cost_per_entry = 1e4;
  return info;
}

static vi_status compute_moments(vi_context *, const vi_posterior_view *view, double *mean, double *sd) {
  vi_compute_column_moments(vi_view_columns(view->sample->unknowns, 0, view->model->matrix.cols), mean, sd);
  return VI_OK;
}

typedef struct {
  vi_matrix draws, intervals;
  double level;
} interval_task;

static vi_status compute_one_interval(vi_context *cx, void *state, size_t j) {
  VI_SCRATCH(scratch);
  const interval_task *task = state;
  const vi_matrix draws = vi_clone_matrix(&scratch, vi_view_columns(task->draws, j, 1));
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_AT(task->intervals, j, 0) = vi_compute_quantile(draws.values, draws.rows, 0.5 - task->level / 2);
  VI_AT(task->intervals, j, 1) = vi_compute_quantile(draws.values, draws.rows, 0.5 + task->level / 2);
  return VI_OK;
}

static vi_status compute_intervals(vi_context *cx, const vi_posterior_view *view,
                                   const vi_quantile_table *quantiles, const double *, vi_matrix intervals) {
  interval_task task = {.draws = view->sample->unknowns, .intervals = intervals, .level = quantiles->level};
  return vi_run_parallel_tasks(cx, intervals.rows, compute_one_interval, &task);
}

typedef struct {
  const vi_model *model;
  vi_matrix draws;
  double *mean, *sd;
} fitted_task;

static vi_status compute_fitted_block(vi_context *cx, void *state, size_t block) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(1);
  const fitted_task *task = state;
  const size_t first = block * ROW_BLOCK_SIZE;
  const size_t size = task->model->matrix.cols;
  const vi_matrix matrix_rows = vi_view_panel(vi_view_transpose(task->model->matrix), first, ROW_BLOCK_SIZE);
  const vi_matrix fitted = vi_allocate_matrix(&scratch, task->draws.rows, matrix_rows.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_gemm(1, vi_view_columns(task->draws, 0, size), matrix_rows, 0, fitted);
  if (task->draws.cols > size) {
    const vi_matrix extra_rows = vi_view_panel(vi_view_transpose(task->model->extra), first, ROW_BLOCK_SIZE);
    vi_gemm(1, vi_view_columns(task->draws, size, task->draws.cols - size), extra_rows, 1, fitted);
  }
  vi_compute_column_moments(fitted, task->mean + first, task->sd + first);
  return VI_OK;
}

static vi_status compute_fitted(vi_context *cx, const vi_posterior_view *view, double *mean, double *sd) {
  const size_t block_count = (view->model->matrix.rows + ROW_BLOCK_SIZE - 1) / ROW_BLOCK_SIZE;
  fitted_task task = {.model = view->model, .draws = view->sample->unknowns, .mean = mean, .sd = sd};
  return vi_run_parallel_tasks(cx, block_count, compute_fitted_block, &task);
}

static vi_status compute_covariance(vi_context *cx, const vi_posterior_view *view, vi_matrix covariance) {
  VI_SCRATCH(scratch);
  const vi_matrix centred =
      vi_clone_matrix(&scratch, vi_view_columns(view->sample->unknowns, 0, covariance.cols));
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t j = 0; j < centred.cols; j++)
    vi_subtract_mean(vi_get_column(centred, j), centred.rows);
  vi_syrk(1 / (double)(centred.rows - 1), centred, 0, covariance);
  vi_symmetrise_from_lower(covariance);
  return VI_OK;
}

/* A ratio is accepted if its denominator has one sign in all draws, which bounds can ensure at any sd. */
static vi_status summarise_quantity(vi_context *cx, const vi_posterior_view *view,
                                    const vi_quantile_table *quantiles, const vi_quantity *quantity,
                                    vi_summary *summary) {
  VI_SCRATCH(scratch);
  const vi_matrix draws = view->sample->unknowns;
  const vi_matrix sums = vi_allocate_matrix(&scratch, draws.rows, quantity->weights.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_gemm(1, draws, quantity->weights, 0, sums);
  for (size_t k = 0; sums.cols == 2 && k < sums.rows; k++) {
    const double denominator = VI_AT(sums, k, 1);
    sums.values[k] = vi_transform_ratio(quantity, sums.values[k] / denominator);
    if (!isfinite(sums.values[k]) || signbit(denominator) != signbit(VI_AT(sums, 0, 1)))
      return VI_OK;
  }
  return vi_summarise_draws(cx, sums.values, sums.rows, 2 * quantiles->probability[2] - 1, summary);
}

/* Samples the stored draws without replacement (Fisher-Yates), and starts again when all have been used. */
static vi_status draw_unknowns(vi_context *cx, const vi_posterior_view *view, uint64_t seed,
                               vi_matrix draws) {
  VI_SCRATCH(scratch);
  const vi_matrix stored = vi_view_rows(vi_view_transpose(view->sample->unknowns), 0, draws.rows);
  size_t *permutation = vi_allocate(&scratch, stored.cols, sizeof *permutation);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_random random = {.seed = seed, .family = VI_STREAM_DRAWS};
  for (size_t k = 0; k < stored.cols; k++)
    permutation[k] = k;
  size_t position = 0;
  for (size_t k = 0; k < draws.cols; k++) {
    const size_t selected = position + (size_t)(vi_draw_uniform(&random) * (double)(stored.cols - position));
    const size_t index = permutation[selected];
    permutation[selected] = permutation[position];
    permutation[position] = index;
    vi_copy_matrix(vi_view_columns(stored, index, 1), vi_view_columns(draws, k, 1));
    position = position + 1 < stored.cols ? position + 1 : 0;
  }
  return VI_OK;
}

static vi_status compute_resolution(vi_context *cx, const vi_posterior *approximation, vi_matrix resolution) {
  return approximation->ops->compute_resolution(cx, approximation, resolution);
}

static vi_status compute_residuals(vi_context *cx, vi_pool *pool, const vi_posterior_view *view,
                                   const double *data, vi_residuals *residuals) {
  vi_posterior_view approximation = *view;
  approximation.ops = view->posterior->ops;
  approximation.sample = nullptr;
  return approximation.ops->compute_residuals(cx, pool, &approximation, data, residuals);
}

const vi_posterior_ops vi_sample_posterior_ops = {.get_info = get_info,
                                                  .compute_moments = compute_moments,
                                                  .compute_intervals = compute_intervals,
                                                  .compute_fitted = compute_fitted,
                                                  .compute_covariance = compute_covariance,
                                                  .summarise_quantity = summarise_quantity,
                                                  .draw = draw_unknowns,
                                                  .compute_resolution = compute_resolution,
                                                  .apply_resolution = vi_apply_resolution,
                                                  .compute_residuals = compute_residuals};
