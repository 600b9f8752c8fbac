/* The posterior of the image solver. Its mean is stored, and all else comes from a vi_image_covariance that
 * each call creates, so calls share no state. */
#include "infer/image/channel_fit.h"
#include "infer/image/covariance.h"
#include "infer/posterior/interface.h"

static vi_posterior_info get_info(const vi_posterior *posterior) {
  const vi_image_posterior *image = posterior->state;
  return (vi_posterior_info){.engine = "vamp",
                             .sd_error = image->draw_count ? sqrt(0.5 / (double)image->draw_count) : 0,
                             .cost_per_entry = 100,
                             .defers_sd = true};
}

/* One channel's part of a call. */
typedef struct {
  const vi_image_posterior *image;
  const vi_image_state *state;
  size_t index, size;
  vi_pool *pool;
  vi_image_covariance covariance;
  const void *arguments;
} channel_task;

/* Reads and writes one channel's `values`. `column` counts the calls for a channel. */
typedef vi_status channel_function(vi_context *cx, const channel_task *task, size_t column, double *values);

/* Applies the function to each channel of each column of `values`. */
static vi_status map_channels(vi_context *cx, const vi_image_posterior *image, channel_function *function,
                              bool needs_covariance, const void *arguments, vi_matrix values) {
  const vi_image_model *model = image->model;
  const bool is_contiguous = model->channel_count == 1 && values.row_stride == 1;
  for (size_t channel = 0; channel < model->channel_count; channel++) {
    VI_SCRATCH(scratch);
    channel_task task = {.image = image,
                         .state = &image->channels[channel].state,
                         .index = channel,
                         .size = values.rows / model->channel_count,
                         .pool = &scratch,
                         .arguments = arguments};
    double *copy = vi_allocate_doubles(&scratch, is_contiguous ? 0 : task.size);
    VI_TRY(vi_check_allocation(cx, &scratch));
    if (needs_covariance)
      VI_TRY(vi_create_image_covariance(cx, &scratch, task.state, &task.covariance));
    for (size_t column = 0; column < values.cols; column++) {
      for (size_t j = 0; !is_contiguous && j < task.size; j++)
        copy[j] = VI_AT(values, vi_get_channel_index(model, channel, j), column);
      VI_TRY(function(cx, &task, column, is_contiguous ? vi_get_column(values, column) : copy));
      for (size_t j = 0; !is_contiguous && j < task.size; j++)
        VI_AT(values, vi_get_channel_index(model, channel, j), column) = copy[j];
    }
  }
  return VI_OK;
}

static vi_status compute_channel_mean(vi_context *cx, const channel_task *task, size_t, double *mean) {
  const vi_image_state *state = task->state;
  const vi_lattice *lattice = &state->problem->lattice;
  float *field = vi_allocate_field(task->pool, lattice);
  VI_TRY(vi_check_allocation(cx, task->pool));
  if (state->mean[VI_PIXEL_BLOCK])
    vi_get_tilted_moments(state, VI_PIXEL_BLOCK, field, nullptr);
  else
    VI_TRY(vi_project_spectrum(cx, &state->system, VI_PIXEL_BLOCK, state->spectrum, false, field));
  vi_extract_image(lattice, field, task->image->channels[task->index].mean_units, mean);
  return VI_OK;
}

static vi_random select_stream(const channel_task *task, uint64_t seed, size_t draw) {
  return (vi_random){.seed = seed,
                     .family = VI_STREAM_DRAWS,
                     .stream = draw * task->image->model->channel_count + task->index};
}

static vi_status compute_channel_sd(vi_context *cx, const channel_task *task, size_t, double *sd) {
  const size_t draw_count = task->image->draw_count;
  if (draw_count == 0)
    return vi_approximate_image_sds(cx, &task->covariance, sd);
  double *deviation = vi_allocate_doubles(task->pool, task->size);
  VI_TRY(vi_check_allocation(cx, task->pool));
  for (size_t draw = 0; draw < draw_count; draw++) {
    vi_random random = select_stream(task, task->image->seed, draw);
    VI_TRY(vi_draw_image_deviation(cx, &task->covariance, &random, deviation));
    VI_FOR_EACH(j, task->size, sd[j] = (draw ? sd[j] : 0) + vi_square(deviation[j]));
  }
  VI_FOR_EACH(j, task->size, sd[j] = sqrt(sd[j] / (double)draw_count));
  return VI_OK;
}

static vi_status compute_mean(vi_context *cx, const vi_posterior_view *view, double *mean) {
  return map_channels(cx, view->posterior->state, compute_channel_mean, false, nullptr,
                      vi_as_column(mean, view->model->matrix.cols));
}

static vi_status compute_moments(vi_context *cx, const vi_posterior_view *view, double *mean, double *sd) {
  if (mean)
    VI_TRY(compute_mean(cx, view, mean));
  if (!sd)
    return VI_OK;
  return map_channels(cx, view->posterior->state, compute_channel_sd, true, nullptr,
                      vi_as_column(sd, view->model->matrix.cols));
}

static vi_status compute_intervals(vi_context *cx, const vi_posterior_view *view,
                                   const vi_quantile_table *quantiles, const double *sd,
                                   vi_matrix intervals) {
  double *lower = vi_get_column(intervals, 0), *upper = vi_get_column(intervals, 1);
  const double z_score = quantiles->standard_quantile[2];
  VI_TRY(compute_mean(cx, view, lower));
  VI_PARALLEL_FOR(intervals.rows, j, intervals.rows, 1, {
    upper[j] = vi_clip_to_bounds(&view->model->bounds, j, lower[j] + z_score * sd[j]);
    lower[j] = vi_clip_to_bounds(&view->model->bounds, j, lower[j] - z_score * sd[j]);
  });
  return VI_OK;
}

/* The columns of a table with a row for each datum. */
enum { FITTED, FITTED_SD };
enum { LOO_RESIDUAL, Z_SCORE, CAVITY_RATIO, LATENT_WEIGHT };

/* Stationary noise is part of the data block's rows, but not of H x. */
static vi_status compute_channel_fit(vi_context *cx, const channel_task *task, size_t column,
                                     double *values) {
  const vi_image_state *state = task->state;
  const vi_image_problem *problem = state->problem;
  float *rows = VI_NEW(task->pool, float, problem->data_size);
  float *precision = VI_NEW(task->pool, float, problem->data_size);
  VI_TRY(vi_check_allocation(cx, task->pool));
  vi_image_system unfiltered = state->system;
  unfiltered.filter[VI_DATA_BLOCK] = nullptr;
  if (column == FITTED) {
    VI_TRY(vi_project_spectrum(cx, &unfiltered, VI_DATA_BLOCK, state->spectrum, false, rows));
    vi_extract_rows(problem, rows, task->image->channels[task->index].fitted_units, values);
    return VI_OK;
  }
  const float cavity_precision = (float)(1 / state->cavity_variance[VI_DATA_BLOCK]);
  vi_get_data_cavities(state, rows, precision);
  VI_FOR_EACH(i, problem->data_size, rows[i] = 1 / sqrtf(cavity_precision + vi_maxf(precision[i], 0)));
  vi_extract_rows(problem, rows, (vi_units){.scale = problem->data_units.scale}, values);
  return VI_OK;
}

static vi_status compute_fitted(vi_context *cx, const vi_posterior_view *view, double *mean, double *sd) {
  VI_SCRATCH(scratch);
  const size_t count = view->model->matrix.rows;
  const vi_matrix table = vi_allocate_zero_matrix(&scratch, count, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(map_channels(cx, view->posterior->state, compute_channel_fit, false, nullptr, table));
  memcpy(mean, vi_get_column(table, FITTED), count * sizeof *mean);
  memcpy(sd, vi_get_column(table, FITTED_SD), count * sizeof *sd);
  return VI_OK;
}

/* An outlier's latent weight is the ratio of the noise variance to its squared residual. */
static vi_status compute_channel_residuals(vi_context *cx, const channel_task *task, size_t column,
                                           double *values) {
  VI_SCRATCH(scratch);
  const vi_image_state *state = task->state;
  const vi_image_problem *problem = state->problem;
  float *rows = VI_NEW(&scratch, float, problem->data_size);
  float *precision = VI_NEW(&scratch, float, problem->data_size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const float cavity_variance = (float)state->cavity_variance[VI_DATA_BLOCK];
  vi_get_data_cavities(state, rows, precision);
  VI_FOR_EACH(i, problem->data_size, {
    const float residual = problem->observed[i] - rows[i];
    const float z_score = residual / sqrtf(cavity_variance + 1 / fabsf(precision[i]));
    const float latent_weight = precision[i] < 0 ? 1 / (1 + z_score * z_score) : 1;
    rows[i] = ((float[]){residual, z_score, cavity_variance * fabsf(precision[i]), latent_weight})[column];
  });
  vi_extract_rows(problem, rows, (vi_units){.scale = column == LOO_RESIDUAL ? problem->data_units.scale : 1},
                  values);
  return VI_OK;
}

static vi_status compute_residuals(vi_context *cx, vi_pool *pool, const vi_posterior_view *view,
                                   const double *, vi_residuals *residuals) {
  VI_SCRATCH(scratch);
  const vi_image_posterior *image = view->posterior->state;
  const vi_whitening *whitening = view->whitening;
  const vi_matrix table = vi_allocate_zero_matrix(&scratch, whitening->source_rows, LATENT_WEIGHT + 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_allocate_residuals(cx, pool, whitening->rows, true, residuals));
  VI_TRY(map_channels(cx, image, compute_channel_residuals, false, nullptr, table));
  for (size_t i = 0; i < whitening->rows; i++) {
    const size_t row = vi_get_source_row(whitening, i);
    residuals->loo_residual[i] =
        VI_AT(table, row, LOO_RESIDUAL) * (whitening->scale ? whitening->scale[i] : 1);
    residuals->z_score[i] = VI_AT(table, row, Z_SCORE);
    residuals->prediction_variance[i] = VI_AT(table, row, CAVITY_RATIO);
    residuals->latent_w[i] = VI_AT(table, row, LATENT_WEIGHT);
  }
  residuals->latent_z = nullptr;
  residuals->inlier_variance[0] = residuals->inlier_variance[1] = 1;
  for (size_t channel = 0; channel < image->model->channel_count; channel++)
    residuals->is_heavy_tailed |= image->channels[channel].problem.noise.has_outliers;
  return VI_OK;
}

static vi_status multiply_by_covariance(vi_context *cx, const channel_task *task, size_t, double *values) {
  return vi_apply_image_covariance(cx, &task->covariance, values);
}

static vi_status compute_covariance(vi_context *cx, const vi_posterior_view *view, vi_matrix covariance) {
  vi_set_identity(covariance);
  VI_TRY(map_channels(cx, view->posterior->state, multiply_by_covariance, true, nullptr, covariance));
  vi_symmetrise_from_lower(covariance);
  return VI_OK;
}

/* The quantities of an image are sums; only kernels define ratios. */
static vi_status summarise_quantity(vi_context *cx, const vi_posterior_view *view,
                                    const vi_quantile_table *quantiles, const vi_quantity *quantity,
                                    vi_summary *summary) {
  VI_SCRATCH(scratch);
  const double *weights = quantity->weights.values;
  const size_t size = quantity->weights.rows;
  const vi_matrix work = vi_allocate_zero_matrix(&scratch, size, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(compute_mean(cx, view, work.values));
  summary->mean = summary->median = vi_dot(weights, work.values, size);
  vi_copy_matrix(vi_as_column(weights, size), work);
  VI_TRY(map_channels(cx, view->posterior->state, multiply_by_covariance, true, nullptr, work));
  summary->sd = sqrt(fmax(vi_dot(weights, work.values, size), 0));
  summary->lower = summary->mean + quantiles->standard_quantile[0] * summary->sd;
  summary->upper = summary->mean + quantiles->standard_quantile[2] * summary->sd;
  return VI_OK;
}

static vi_status draw_channel(vi_context *cx, const channel_task *task, size_t column, double *deviation) {
  vi_random random = select_stream(task, *(const uint64_t *)task->arguments, column);
  return vi_draw_image_deviation(cx, &task->covariance, &random, deviation);
}

static vi_status draw_unknowns(vi_context *cx, const vi_posterior_view *view, uint64_t seed,
                               vi_matrix draws) {
  VI_SCRATCH(scratch);
  double *mean = VI_NEW(&scratch, double, draws.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(compute_mean(cx, view, mean));
  VI_TRY(map_channels(cx, view->posterior->state, draw_channel, true, &seed, draws));
  for (size_t draw = 0; draw < draws.cols; draw++)
    for (size_t j = 0; j < draws.rows; j++)
      VI_AT(draws, j, draw) = vi_clip_to_bounds(&view->model->bounds, j, mean[j] + VI_AT(draws, j, draw));
  return VI_OK;
}

static vi_status multiply_by_resolution(vi_context *cx, const channel_task *task, size_t, double *values) {
  return vi_apply_image_resolution(cx, &task->covariance, values);
}

static vi_status apply_resolution(vi_context *cx, const vi_posterior *posterior, vi_matrix x) {
  return map_channels(cx, posterior->state, multiply_by_resolution, true, nullptr, x);
}

static vi_status compute_resolution(vi_context *cx, const vi_posterior *posterior, vi_matrix resolution) {
  vi_set_identity(resolution);
  return apply_resolution(cx, posterior, resolution);
}

const vi_posterior_ops vi_image_posterior_ops = {.get_info = get_info,
                                                 .compute_moments = compute_moments,
                                                 .compute_intervals = compute_intervals,
                                                 .compute_fitted = compute_fitted,
                                                 .compute_covariance = compute_covariance,
                                                 .summarise_quantity = summarise_quantity,
                                                 .draw = draw_unknowns,
                                                 .compute_resolution = compute_resolution,
                                                 .apply_resolution = apply_resolution,
                                                 .compute_residuals = compute_residuals};
