#include "driver/scale_tests.h"

#include "driver/counts.h"
#include "infer/method.h"
#include "stats/sample_statistics.h"

/* nullptr if there is no conflict. */
static const char *find_scale_conflict(const vi_model *model, const vi_settings *settings) {
  const struct {
    bool applies;
    const char *name;
  } conflicts[] = {{!vi_get_method(settings)->sites, "a method other than refined, vb and mcmc"},
                   {!isnan(settings->adapt) || !isnan(settings->start_eta), "--adapt or --start-eta"},
                   {settings->noise == VI_NOISE_POISSON, "--noise poisson"},
                   {model->covariance.values, "a covariance"},
                   {vi_is_heteroscedastic(&model->groups), "noise groups"},
                   {settings->log_errors, "--log-errors"},
                   {settings->engine == VI_ENGINE_FOURIER, "--engine fourier"}};
  for (size_t k = 0; k < VI_COUNT(conflicts); k++)
    if (conflicts[k].applies)
      return conflicts[k].name;
  return nullptr;
}

/* These settings describe one scale for all rows. */
static bool mentions_scale(const vi_settings *settings) {
  return settings->trust_sigma || !isnan(settings->sigma) || !isnan(settings->eta) ||
         !isnan(settings->tau_prior.shape) || settings->preset != VI_PRESET_DEFAULT;
}

vi_status vi_is_scale_open(vi_context *cx, const vi_model *model, const vi_settings *settings,
                           bool *is_open) {
  const int choice = settings->scale_model;
  const char *conflict = find_scale_conflict(model, settings);
  if (conflict && (choice == VI_SCALE_FITTED || choice == VI_SCALE_SMOOTH))
    return VI_INPUT_ERROR(cx, "--scale-model %s does not go with %s",
                          choice == VI_SCALE_FITTED ? "fitted" : "smooth", conflict);
  const bool is_open_by_default = vi_get_noise_family(settings) == VI_NOISE_AUTO && !mentions_scale(settings);
  *is_open = !conflict && (choice == VI_SCALE_AUTO || (choice == VI_SCALE_DEFAULT && is_open_by_default));
  return VI_OK;
}

/* Sigmas that the user declares are kept, unless they come from the counts themselves. */
vi_scale_plan vi_plan_scales(const vi_context *cx, const vi_model *model, const vi_settings *settings,
                             const vi_row_errors *rows) {
  const bool are_counts = !model->stacked && vi_are_counts(cx, rows->data);
  const bool has_sigmas = vi_allreduce_max(cx, model->sigmas != nullptr) != 0;
  vi_scale_plan plan = {.has_count_sigmas =
                            are_counts && has_sigmas && vi_are_count_sigmas(cx, rows->data, model->sigmas)};
  plan.sigmas = plan.has_count_sigmas ? nullptr : model->sigmas;
  if (settings->scale_model == VI_SCALE_FITTED || settings->scale_model == VI_SCALE_SMOOTH) {
    plan.tries_fitted = settings->scale_model == VI_SCALE_FITTED;
    plan.tries_smooth = !plan.tries_fitted;
    return plan;
  }
  if (rows->global_count < VI_MIN_SCALED_ROWS)
    return plan;
  const bool is_series = !model->unordered && !(model->convolved && model->grid.axis_count > 1);
  plan.tries_counts = are_counts && (!has_sigmas || plan.has_count_sigmas) &&
                      vi_get_noise_family(settings) == VI_NOISE_AUTO && !mentions_scale(settings);
  plan.tries_fitted = !has_sigmas;
  plan.tries_smooth = is_series && (!has_sigmas || model->relative_sigmas);
  return plan;
}

/* The step of rounded data, or 0. */
static vi_status detect_rounding(vi_context *cx, const vi_row_errors *rows, double *step) {
  VI_SCRATCH(scratch);
  const vi_matrix data = vi_allocate_matrix(&scratch, rows->count, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t i = 0; i < rows->count; i++)
    data.values[i] = rows->items[i].datum;
  VI_TRY(vi_detect_quantisation_step(cx, data.values, rows->count, step));
  *step = -vi_allreduce_max(cx, rows->count ? -*step : -INFINITY);
  return VI_OK;
}

/* The two parts of a complex datum share their position and their modulus. */
static vi_status locate_rows(vi_context *cx, const vi_model *model, const vi_row_errors *rows,
                             vi_scale_sample *sample) {
  VI_SCRATCH(scratch);
  const size_t local_count = model->matrix.rows / (model->stacked ? 2 : 1);
  double *squares = VI_NEW(&scratch, double, local_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  double position_count = (double)local_count;
  vi_allreduce_sum(cx, &position_count, 1);
  sample->position_count = (size_t)position_count;
  for (const vi_row_error *row = rows->items; row < rows->items + rows->count; row++)
    squares[row->source_row % local_count] += vi_square(row->fitted) + row->fitted_variance;
  for (size_t i = 0; i < rows->count; i++) {
    const size_t position = rows->items[i].source_row % local_count;
    sample->position[i] = model->first_row + position;
    sample->log_magnitude[i] = log(fmax(squares[position], 1e-300)) / 2;
  }
  return VI_OK;
}

/* Rounding is noise of at least step^2 / 12. Other data that repeat exactly were clipped or filled in, and
 * have no weight. Correlated errors hold fewer degrees of freedom than there are rows. */
static vi_status create_sample(vi_context *cx, vi_pool *pool, const vi_model *model, const double *sigmas,
                               const vi_row_errors *rows, vi_scale_sample *sample) {
  *sample = (vi_scale_sample){.count = rows->count,
                              .log_error = vi_allocate_doubles(pool, rows->count),
                              .weight = vi_allocate_doubles(pool, rows->count),
                              .log_magnitude = vi_allocate_doubles(pool, rows->count),
                              .position = VI_NEW(pool, size_t, rows->count)};
  double *scores = vi_allocate_doubles(pool, rows->count);
  VI_TRY(vi_check_allocation(cx, pool));
  double step;
  VI_TRY(detect_rounding(cx, rows, &step));
  for (size_t i = 0; i < rows->count; i++)
    scores[i] = vi_get_noise_residual(&rows->items[i]) / sqrt(rows->items[i].variance);
  const double correlation = fmax(vi_compute_clipped_autocorrelation(cx, scores, rows->count, 3), 0);
  const double efficiency = (1 - vi_square(correlation)) / (1 + vi_square(correlation));
  for (size_t i = 0; i < rows->count; i++) {
    const vi_row_error *row = &rows->items[i];
    const double error = fmax(fabs(vi_get_noise_residual(row)), step / sqrt(12));
    const bool is_repeated = step == 0 && i > 0 && row->datum == row[-1].datum;
    const bool is_informative = error > 0 && !is_repeated;
    sample->log_error[i] = is_informative ? log(error / (sigmas ? sigmas[row->source_row] : 1)) : 0;
    sample->weight[i] = is_informative ? efficiency * vi_get_residual_weight(row) : 0;
  }
  return locate_rows(cx, model, rows, sample);
}

static vi_status fit_best_function(vi_context *cx, vi_scale_plan plan, const vi_scale_sample *sample,
                                   vi_variance_function *function) {
  *function = (vi_variance_function){.gain = -INFINITY};
  if (plan.tries_fitted)
    VI_TRY(vi_fit_variance_function(cx, sample, VI_SCALE_FITTED, function));
  if (!plan.tries_smooth)
    return VI_OK;
  vi_variance_function smooth;
  VI_TRY(vi_fit_variance_function(cx, sample, VI_SCALE_SMOOTH, &smooth));
  if (!plan.tries_fitted || smooth.gain > function->gain + VI_PARAMETER_PENALTY)
    *function = smooth;
  return VI_OK;
}

vi_status vi_estimate_variances(vi_context *cx, const vi_model *model, vi_scale_plan plan,
                                const vi_row_errors *rows, vi_variance_function *function,
                                double *variances) {
  VI_SCRATCH(scratch);
  vi_scale_sample sample;
  VI_TRY(create_sample(cx, &scratch, model, plan.sigmas, rows, &sample));
  VI_TRY(fit_best_function(cx, plan, &sample, function));
  for (size_t i = 0; variances && i < rows->count; i++) {
    const double sigma = plan.sigmas ? plan.sigmas[rows->items[i].source_row] : 1;
    variances[i] = vi_square(sigma * exp(vi_evaluate_log_scale(function, &sample, i)));
  }
  return VI_OK;
}

vi_status vi_suspect_varying_scale(vi_context *cx, const vi_model *model, const vi_settings *settings,
                                   vi_residual_source source, bool *is_suspected) {
  VI_SCRATCH(scratch);
  vi_row_errors rows;
  VI_TRY(vi_collect_row_errors(cx, &scratch, source, &rows));
  vi_scale_plan plan = vi_plan_scales(cx, model, settings, &rows);
  *is_suspected = plan.tries_counts && (plan.has_count_sigmas || vi_could_be_poisson(cx, &rows));
  if (*is_suspected || !(plan.tries_fitted || plan.tries_smooth))
    return VI_OK;
  vi_variance_function function;
  vi_scale_sample sample;
  VI_TRY(create_sample(cx, &scratch, model, plan.sigmas, &rows, &sample));
  plan.tries_fitted = plan.tries_fitted && vi_may_scale_vary(cx, &sample, VI_SCALE_FITTED);
  plan.tries_smooth = plan.tries_smooth && vi_may_scale_vary(cx, &sample, VI_SCALE_SMOOTH);
  VI_TRY(fit_best_function(cx, plan, &sample, &function));
  *is_suspected = function.gain > VI_SUSPECT_SCALE_GAIN;
  return VI_OK;
}
