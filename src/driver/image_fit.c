#include "driver/image_fit.h"

#include "infer/image/channel_fit.h"
#include "infer/posterior/interface.h"
#include "model/factor/likelihood.h"

static constexpr double MAX_SWEEP_COUNT = 150;

/* Returns one channel of `values` as a contiguous array; nullptr if it has no values. */
static const double *gather_channel(vi_pool *pool, const vi_image_model *image, size_t channel,
                                    vi_matrix values) {
  if (!values.values || (image->channel_count == 1 && values.row_stride == 1))
    return values.values;
  const size_t count = values.rows / image->channel_count;
  double *copy = vi_allocate_doubles(pool, count);
  for (size_t i = 0; copy && i < count; i++)
    copy[i] = VI_AT(values, vi_get_channel_index(image, channel, i), 0);
  return copy;
}

static vi_status check_counts(vi_context *cx, const vi_settings *settings, const vi_solution *solution,
                              vi_matrix data) {
  const vi_likelihood *likelihood = vi_get_likelihood(vi_get_noise_family(settings));
  if (vi_has_free_scale(likelihood))
    return VI_OK;
  for (size_t row = 0; row < data.rows; row++)
    VI_TRY(vi_check_count(cx, settings, VI_AT(data, row, 0), false, vi_get_row_number(solution->model, row)));
  return VI_OK;
}

static vi_status fit_channel(vi_context *cx, const vi_settings *settings, const vi_solution *solution,
                             vi_matrix data, size_t channel, vi_channel_fit *fit) {
  VI_SCRATCH(scratch);
  const vi_model *model = solution->model;
  const vi_image_model *image = model->image;
  const size_t size = model->matrix.cols;
  const vi_image_arrays arrays = {
      .data = gather_channel(&scratch, image, channel, data),
      .sigmas = gather_channel(&scratch, image, channel, vi_as_column(model->sigmas, data.rows)),
      .lower = gather_channel(&scratch, image, channel, vi_as_column(model->bounds.low, size)),
      .upper = gather_channel(&scratch, image, channel, vi_as_column(model->bounds.high, size)),
      .background = settings->background};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_create_image_problem(cx, solution->pool, image, arrays, &fit->problem));
  VI_TRY(vi_choose_image_noise(cx, solution->pool, settings, arrays, fit));
  const double default_limit = ((vi_settings)VI_DEFAULT_SETTINGS).max_iter;
  const double max_sweeps = settings->max_iter == default_limit ? MAX_SWEEP_COUNT : settings->max_iter;
  VI_TRY(vi_fit_image_prior(cx, solution->pool, image, settings->lambda, (size_t)max_sweeps, fit));
  const double ratio = vi_compute_flux_ratio(&fit->state, settings->background);
  const vi_units units = fit->problem.units, data_units = fit->problem.data_units;
  fit->mean_units = (vi_units){.offset = ratio * units.offset, .scale = ratio * units.scale};
  fit->fitted_units =
      (vi_units){.offset = data_units.offset + (ratio - 1) * (data_units.offset - settings->background),
                 .scale = ratio * data_units.scale};
  return VI_OK;
}

/* The sd of the noise, or with declared sigmas the factor on them; for counts, at the middle of the data's
 * range. */
static double compute_sigma(const vi_model *model, const vi_channel_fit *channel) {
  const vi_image_noise *noise = &channel->problem.noise;
  const double level = noise->has_counts ? fabs(noise->count_offset) : 1;
  double coloured_variance = noise->colour;
  for (size_t axis = 0; noise->colour > 0 && axis < channel->problem.lattice.axis_count; axis++) {
    const double limit = M_PI * sqrt(noise->colour_decay);
    coloured_variance *= erf(limit) / (M_2_SQRTPI * limit);
  }
  const double sigma = sqrt(channel->state.noise_variance * level + coloured_variance);
  return model->sigmas ? sigma : sigma * channel->problem.data_units.scale;
}

/* A Gaussian prior's lambda is its precision. That of any other is the inverse of its scale's square root. */
static double compute_lambda(const vi_channel_fit *channel) {
  const vi_image_state *state = &channel->state;
  const double precision = 1 / (state->scale * vi_square(channel->problem.units.scale));
  return state->prior.shape == VI_MIXTURE_GAUSSIAN ? precision : sqrt(precision);
}

static void append_estimate(vi_solution *solution, size_t channel, const char *name, double value,
                            bool is_fixed) {
  if (solution->model->image->channel_count > 1)
    name = vi_format_string(solution->pool, "%s(%zu)", name, channel + 1);
  vi_append_hyperparameter_summary(&solution->fit, vi_make_point_summary(name, value, is_fixed));
}

static void append_hyperparameters(const vi_settings *settings, const vi_channel_fit *channel, size_t index,
                                   vi_solution *solution) {
  const vi_image_noise *noise = &channel->problem.noise;
  const vi_units units = channel->problem.data_units;
  if (noise->has_counts)
    append_estimate(solution, index, "sigma", 1, true);
  else
    append_estimate(solution, index, "sigma", compute_sigma(solution->model, channel),
                    !isnan(settings->sigma) || settings->trust_sigma);
  if (noise->has_counts && !noise->is_fixed) {
    append_estimate(solution, index, "gain", channel->state.noise_variance * units.scale, false);
    append_estimate(solution, index, "dark_level", units.offset - noise->count_offset * units.scale, false);
  }
  if (channel->state.prior.shape == VI_MIXTURE_SPIKES)
    append_estimate(solution, index, "sky_level",
                    channel->mean_units.offset + channel->mean_units.scale * channel->state.centre, false);
  else
    append_estimate(solution, index, "lambda", compute_lambda(channel), channel->state.prior.fixed_scale > 0);
  if (channel->state.prior.smoothing > 0)
    append_estimate(solution, index, "edge_width", sqrt(2 * channel->state.prior.smoothing), false);
}

static const char *describe_noise(const vi_image_noise *noise) {
  if (noise->colour > 0)
    return "gaussian noise with a stationary spectrum: the power beyond the psf's passband is not flat";
  if (!noise->has_counts)
    return "gaussian noise: its variance does not rise with the brightness";
  return noise->is_fixed ? "poisson noise: the data are integers whose local variance equals their local mean"
                         : "poisson noise with an estimated gain: the variance rises with the brightness";
}

static size_t count_outliers(const vi_image_problem *problem) {
  size_t count = 0;
  for (size_t i = 0; i < problem->data_size; i++)
    count += problem->weight[i] < 0;
  return count;
}

static void describe_channel(const vi_settings *settings, const vi_channel_fit *channel, const char *prefix,
                             vi_solution *solution) {
  vi_pool *pool = solution->pool;
  const vi_image_problem *problem = &channel->problem;
  const vi_image_prior *prior = &channel->state.prior;
  vi_warning_list *warnings = &solution->fit.warnings;
  if (vi_get_noise_family(settings) == VI_NOISE_AUTO && problem->transfer && !solution->model->sigmas)
    vi_append_warning(pool, &solution->reasons, "%s%s", prefix, describe_noise(&problem->noise));
  if (problem->noise.has_outliers)
    vi_append_warning(pool, &solution->reasons,
                      "%simpulsive noise: %zu isolated pixels were left out as outliers", prefix,
                      count_outliers(problem));
  if (channel->candidate_count > 1)
    vi_append_warning(pool, &solution->reasons,
                      "%sthe prior %s: it has the least leave-one-out error of the %zu that were tried",
                      prefix, prior->name, channel->candidate_count);
  if (channel->has_spectrum_misfit)
    vi_append_warning(pool, warnings,
                      "%sthe data's power spectrum does not match the psf: the psf is probably wrong in its "
                      "width, shape or orientation",
                      prefix);
  else if (problem->noise.colour > 0 && settings->correlation != VI_CORRELATION_STATIONARY)
    vi_append_warning(
        pool, warnings,
        "%sthe data have fine detail that the psf would remove, which was fitted as correlated "
        "noise; unless the image was compressed or filtered, the psf is wrong, and probably too wide",
        prefix);
  if (!channel->state.converged)
    vi_append_warning(pool, warnings, "%sthe image solver did not converge in %zu sweeps; raise --max-iter",
                      prefix, channel->state.sweep_count);
}

static void summarise_channels(const vi_settings *settings, const vi_image_posterior *posterior,
                               vi_solution *solution) {
  const size_t channel_count = posterior->model->channel_count;
  vi_fit *fit = &solution->fit;
  for (size_t index = 0; index < channel_count; index++) {
    const vi_channel_fit *channel = &posterior->channels[index];
    const char *prefix =
        channel_count > 1 ? vi_format_string(solution->pool, "channel %zu: ", index + 1) : "";
    append_hyperparameters(settings, channel, index, solution);
    describe_channel(settings, channel, prefix ? prefix : "", solution);
    fit->converged = fit->converged && channel->state.converged;
    fit->iterations = vi_max(fit->iterations, channel->state.sweep_count);
    fit->dof += (double)channel->problem.observed_count * channel->state.leverage;
  }
  const vi_image_noise *noise = &posterior->channels->problem.noise;
  solution->family = noise->has_counts ? VI_NOISE_POISSON : VI_NOISE_GAUSSIAN;
  solution->is_selected_by_tests = vi_get_noise_family(settings) == VI_NOISE_AUTO;
  fit->sigma = compute_sigma(solution->model, posterior->channels);
  solution->noise_free =
      !noise->is_fixed &&
      fit->sigma < 1.1 * sqrt(VI_MIN_IMAGE_VARIANCE) * posterior->channels->problem.data_units.scale &&
      !solution->model->sigmas;
  if (solution->noise_free)
    vi_append_warning(solution->pool, &fit->warnings,
                      "the data are constant or free of noise, so the error bars reflect rounding alone");
}

static vi_status fit_image(vi_context *cx, const vi_model *original, const vi_settings *settings,
                           vi_matrix data, vi_solution *solution) {
  vi_pool *pool = solution->pool;
  const vi_image_model *image = original->image;
  vi_model *model = VI_NEW(pool, vi_model, 1);
  vi_whitening *whitening = VI_NEW(pool, vi_whitening, 1);
  vi_image_posterior *posterior = VI_NEW(pool, vi_image_posterior, 1);
  vi_channel_fit *channels = VI_NEW(pool, vi_channel_fit, image->channel_count);
  VI_TRY(vi_check_allocation(cx, pool));
  *model = *original;
  *posterior = (vi_image_posterior){.model = image,
                                    .channels = channels,
                                    .draw_count = isnan(settings->draws) ? 0 : (size_t)settings->draws,
                                    .seed = (uint64_t)settings->seed};
  *solution = (vi_solution){
      .pool = pool, .model = model, .whitening = whitening, .fit = vi_init_fit(pool), .pareto_k = NAN};
  vi_fit *fit = &solution->fit;
  vi_hyperpriors hyperpriors;
  VI_TRY(vi_resolve_hyperpriors(cx, settings, &model->prior, &hyperpriors));
  VI_TRY(vi_create_whitening(cx, pool, data, model->sigmas, (vi_matrix){}, whitening));
  VI_TRY(check_counts(cx, settings, solution, data));
  for (size_t channel = 0; channel < image->channel_count; channel++)
    VI_TRY(fit_channel(cx, settings, solution, data, channel, &channels[channel]));
  model->has_stationary_noise = channels->problem.noise.colour > 0;
  model->prior.name = channels->state.prior.name;
  fit->posterior =
      (vi_posterior){.ops = &vi_image_posterior_ops, .state = posterior, .student_dof = INFINITY};
  fit->groups.count = 1;
  summarise_channels(settings, posterior, solution);
  fit->noise =
      vi_make_noise_model(settings, &hyperpriors, model->matrix.cols, &fit->groups, solution->family, false);
  return vi_add_common_warnings(cx, data, &hyperpriors, solution);
}

vi_status vi_fit_images(vi_context *cx, const vi_model *model, const vi_settings *settings, vi_matrix data,
                        vi_solution *const *solutions) {
  VI_USE_C_LOCALE();
  VI_TRY(vi_check_noise_settings(cx, settings));
  for (size_t set = 0; set < data.cols; set++) {
    const vi_status status = fit_image(cx, model, settings, vi_view_columns(data, set, 1), solutions[set]);
    VI_TRY(data.cols > 1 ? vi_prefix_error(cx, status, "data set %zu", set + 1) : status);
  }
  return VI_OK;
}
