/* Iterated quasi-likelihood. Each trial is a Gaussian fit of the final model, with its prior and its bounds,
 * on any engine. Its leave-one-out errors give the next trial's variances, which are inflated for outliers.
 * The final fit takes the converged variances as relative sigmas, and selects heavy tails and correlation. */
#include "driver/scale_selection.h"

#include "driver/adaptive_prior.h"
#include "driver/counts.h"
#include "driver/residual_tests.h"
#include "driver/scale_tests.h"
#include "driver/solution.h"

static constexpr int MAX_TRIALS = 8;

/* The rms change of the log sigmas at which trials stop. The final fit takes one more update. */
static constexpr double COUNT_TOLERANCE = 0.15;
static constexpr double FUNCTION_TOLERANCE = 0.3;

static constexpr double ROBUST_PILOT_NU = 1.5;
static constexpr double ROBUST_PILOT_TOLERANCE = 1e-3;

/* Beyond this z-score a row's weight falls with its fourth power. */
static constexpr double DOWNWEIGHTED_Z_SCORE = 3;
static constexpr double MAX_INLIER_INFLATION = 2;

/* A burst's weighted mean sign exceeds the first, with a z-score above the second. */
static constexpr double BURST_MEAN_SIGN = 0.9;
static constexpr double BURST_Z_SCORE = 2.5;

typedef struct {
  vi_pool *pool;
  const vi_model *model;
  const vi_settings *settings;
  vi_matrix data;
  vi_scale_plan plan;
  vi_row_errors first_rows; /* of the fit with the model's own sigmas */
  vi_row_errors rows;       /* of the last fit */
  double *variances;        /* of the noise in each of `rows`, for the next fit */
  double *inflations;       /* the factors on them that set outliers aside */
  double *start;            /* of a nonlinear model: the last fit's mean; or nullptr */
  vi_variance_function function;
} scale_search;

/* ---- Fits with estimated variances ---- */

static vi_status create_scaled_model(vi_context *cx, vi_pool *owner, const scale_search *search,
                                     bool inflates, const vi_model **scaled) {
  const vi_model *original = search->model;
  vi_pool *pool = vi_create_pool(owner);
  vi_model *model = VI_NEW(pool, vi_model, 1);
  vi_nonlinear_model *nonlinear = VI_NEW(pool, vi_nonlinear_model, 1);
  double *sigmas = vi_allocate_doubles(pool, search->data.rows);
  double *start = search->start
                      ? vi_clone_matrix(pool, vi_as_column(search->start, original->matrix.cols)).values
                      : nullptr;
  vi_retain_pool(pool, original->pool);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_fill_matrix(vi_as_column(sigmas, search->data.rows), 1);
  for (size_t i = 0; i < search->rows.count; i++)
    sigmas[search->rows.items[i].source_row] =
        sqrt(search->variances[i] * (inflates ? search->inflations[i] : 1));
  *model = *original;
  model->pool = pool;
  model->sigmas = sigmas;
  model->relative_sigmas = original->relative_sigmas || !search->plan.sigmas;
  if (start) {
    *nonlinear = *original->nonlinear;
    nonlinear->start = start;
    model->nonlinear = nonlinear;
  }
  *scaled = model;
  return VI_OK;
}

/* `owner` keeps the solution. */
static vi_status fit_model(vi_context *cx, vi_pool *owner, const vi_model *model, const vi_settings *settings,
                           vi_matrix data, vi_solution *solution) {
  [[gnu::cleanup(vi_clear_workspace)]] vi_workspace workspace = {};
  *solution = (vi_solution){.pool = vi_create_pool(owner)};
  VI_TRY(vi_check_allocation(cx, owner));
  VI_TRY(vi_check_allocation(cx, solution->pool));
  vi_retain_pool(solution->pool, model->pool);
  VI_TRY(vi_fit_with_given_sigmas(cx, &workspace, model, settings, data, &solution));
  return vi_check_allocation(cx, solution->pool);
}

/* The solution is unchanged if the fit fails. */
static vi_status replace_fit(vi_context *cx, const vi_model *model, const vi_settings *settings,
                             vi_matrix data, vi_solution *solution) {
  vi_solution replacement;
  VI_TRY(fit_model(cx, solution->pool, model, settings, data, &replacement));
  *solution = replacement;
  return VI_OK;
}

static vi_status describe_rows(vi_context *cx, vi_matrix data, vi_solution *solution,
                               vi_residual_source *source) {
  if (solution->fit.residuals.global_count == 0)
    VI_TRY(vi_compute_residuals(cx, solution));
  *source = (vi_residual_source){.data = data,
                                 .whitening = solution->whitening,
                                 .residuals = &solution->fit.residuals,
                                 .sigma = fmax(solution->fit.sigma, 1e-100)};
  return VI_OK;
}

/* Takes the errors of a fit, and a nonlinear model's mean. */
static vi_status adopt_errors(vi_context *cx, scale_search *search, vi_solution *solution) {
  vi_residual_source source;
  VI_TRY(describe_rows(cx, search->data, solution, &source));
  VI_TRY(vi_collect_row_errors(cx, search->pool, source, &search->rows));
  for (size_t i = 0; search->inflations && i < search->rows.count; i++)
    search->rows.items[i].variance /= search->inflations[i];
  if (!search->model->nonlinear)
    return VI_OK;
  const vi_matrix moments = vi_allocate_matrix(search->pool, search->model->matrix.cols, 2);
  VI_TRY(vi_check_allocation(cx, search->pool));
  search->start = moments.values;
  return vi_compute_unknown_moments(cx, solution, search->start, vi_get_column(moments, 1));
}

static vi_settings make_gaussian_settings(const vi_settings *original) {
  vi_settings settings = *original;
  vi_choose_family(&settings, VI_NOISE_GAUSSIAN);
  settings.correlation = VI_CORRELATION_NONE;
  return settings;
}

static vi_settings make_trial_settings(const vi_settings *original) {
  vi_settings settings = make_gaussian_settings(original);
  settings.method = settings.method == VI_MCMC ? VI_REFINED : settings.method;
  settings.draws = settings.chains = NAN;
  settings.finish_seconds = 0;
  settings.is_trial = true;
  return settings;
}

/* A Gaussian fit spreads a burst of outliers over its neighbours, where it resembles a larger scale.
 * Variational Bayes with heavy tails isolates it from several starts, and is cheap under a single penalty
 * without bounds. A nonlinear model is replaced by its tangent in the `first` fit. */
static vi_status run_robust_pilot(vi_context *cx, const scale_search *search, const vi_solution *first,
                                  vi_row_errors *rows) {
  VI_SCRATCH(scratch);
  [[gnu::cleanup(vi_clear_workspace)]] vi_workspace workspace = {};
  vi_settings settings = make_trial_settings(search->settings);
  vi_choose_family(&settings, VI_NOISE_T);
  settings.method = VI_VB;
  settings.nu = ROBUST_PILOT_NU;
  settings.tol = fmax(settings.tol, ROBUST_PILOT_TOLERANCE);
  vi_model model = search->model->nonlinear ? *first->model : *search->model;
  model.bounds = (vi_bounds){};
  model.nonlinearity = (vi_sampler_remainders){};
  model.is_distribution = false;
  model.is_min_norm = true;
  const vi_matrix data = vi_clone_matrix(&scratch, search->data);
  vi_solution pilot = {.pool = vi_create_pool(&scratch)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (model.data_offset)
    vi_axpy(-1, vi_as_column(model.data_offset, data.rows), data);
  VI_TRY(vi_fit_linear_sets(cx, &workspace, &model, &settings, data, &(vi_solution *){&pilot}));
  vi_residual_source source;
  VI_TRY(describe_rows(cx, search->data, &pilot, &source));
  return vi_collect_row_errors(cx, search->pool, source, rows);
}

/* Without variances, it has the model's own sigmas. */
static vi_status run_trial(vi_context *cx, scale_search *search) {
  VI_SCRATCH(scratch);
  const vi_settings settings = make_trial_settings(search->settings);
  const vi_model *model = search->model;
  vi_solution solution;
  if (search->variances)
    VI_TRY(create_scaled_model(cx, &scratch, search, true, &model));
  VI_TRY(fit_model(cx, &scratch, model, &settings, search->data, &solution));
  return adopt_errors(cx, search, &solution);
}

/* ---- The iteration ---- */

/* Gives the variances a geometric mean of 1 relative to the plan's sigmas, so that sigma is a typical sd. */
static void normalise_variances(const vi_context *cx, scale_search *search) {
  double log_sum = 0;
  for (size_t i = 0; i < search->rows.count; i++) {
    const double sigma = search->plan.sigmas ? search->plan.sigmas[search->rows.items[i].source_row] : 1;
    log_sum += log(search->variances[i] / vi_square(sigma));
  }
  vi_allreduce_sum(cx, &log_sum, 1);
  vi_scale_matrix(vi_as_column(search->variances, search->rows.count),
                  exp(-log_sum / search->rows.global_count));
}

/* z-scores of the errors under the new variances, whose common factor is estimated from those errors. */
static void compute_scores(const vi_context *cx, const scale_search *search, bool are_counts,
                           double *scores) {
  const vi_row_errors *rows = &search->rows;
  for (size_t i = 0; i < rows->count; i++)
    scores[i] = are_counts ? vi_compute_count_score(search->settings, &rows->items[i])
                           : vi_get_noise_residual(&rows->items[i]) / sqrt(search->variances[i]);
  const double sd = fmax(vi_estimate_robust_sd(cx, scores, rows->count), are_counts ? 1 : 1e-100);
  for (size_t i = 0; i < rows->count; i++) {
    const double variance = sd * sd * search->variances[i] + rows->items[i].cavity_variance;
    scores[i] = are_counts ? scores[i] / sd : rows->items[i].error / sqrt(variance);
  }
}

/* Sets the variances and the inflations from the last fit. `change` is the sd of the log sigmas' change. */
static vi_status update_variances(vi_context *cx, scale_search *search, bool are_counts, double *change) {
  const vi_row_errors *rows = &search->rows;
  const double *last_inflations = search->inflations;
  search->variances = vi_allocate_doubles(search->pool, rows->count);
  search->inflations = vi_allocate_doubles(search->pool, rows->count);
  VI_TRY(vi_check_allocation(cx, search->pool));
  for (size_t i = 0; are_counts && i < rows->count; i++)
    search->variances[i] = vi_compute_count_variance(search->settings, &rows->items[i]);
  if (!are_counts) {
    VI_TRY(
        vi_estimate_variances(cx, search->model, search->plan, rows, &search->function, search->variances));
    normalise_variances(cx, search);
  }
  compute_scores(cx, search, are_counts, search->inflations);
  const bool allows_outliers = search->settings->noise != VI_NOISE_POISSON;
  const double threshold =
      fmax(vi_get_outlier_threshold((size_t)rows->global_count) - 0.5, DOWNWEIGHTED_Z_SCORE);
  double sums[2] = {};
  for (size_t i = 0; i < rows->count; i++) {
    const double excess = allows_outliers ? fabs(search->inflations[i]) / threshold : 0;
    search->inflations[i] = vi_square(vi_square(fmin(fmax(excess, 1), 1e6)));
    const double weight_change =
        1 / sqrt(search->inflations[i]) - (last_inflations ? 1 / sqrt(last_inflations[i]) : 1);
    const double log_ratio = log(search->variances[i] / rows->items[i].variance) / 2;
    sums[0] += log_ratio / rows->global_count;
    sums[1] += (vi_square(log_ratio) + vi_square(3 * weight_change)) / rows->global_count;
  }
  vi_allreduce_sum(cx, sums, 2);
  *change = sqrt(fmax(sums[1] - vi_square(sums[0]), 0));
  return VI_OK;
}

static vi_status iterate_variances(vi_context *cx, scale_search *search, bool are_counts) {
  for (int trial_count = 0;; trial_count++) {
    double change;
    VI_TRY(update_variances(cx, search, are_counts, &change));
    const bool has_converged = change < (are_counts ? COUNT_TOLERANCE : FUNCTION_TOLERANCE);
    if ((has_converged && trial_count > 0) || trial_count == MAX_TRIALS)
      return VI_OK;
    VI_TRY(run_trial(cx, search));
  }
}

/* A scale model can explain a feature of the signal as local noise. The errors there are then correlated, and
 * larger than those of the fit with the model's own sigmas. Isolated outliers are left out. */
static vi_status test_for_lost_signal(vi_context *cx, const scale_search *search, bool *is_lost) {
  VI_SCRATCH(scratch);
  const vi_row_errors *rows = &search->rows;
  double *errors = vi_allocate_doubles(&scratch, rows->count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  enum { SQUARES, FIRST_SQUARES, VARIANCE, VARIANCE_PRODUCTS, SUM_COUNT };
  double sums[SUM_COUNT] = {}, previous_variance = 0;
  for (size_t i = 0; i < rows->count; i++) {
    const vi_row_error *row = &rows->items[i];
    const double sigma = search->plan.sigmas ? search->plan.sigmas[row->source_row] : 1;
    const double factor = 1 / (sigma * search->inflations[i]);
    const double variance = search->variances[i] * factor * factor;
    errors[i] = factor * vi_get_noise_residual(row);
    sums[SQUARES] += vi_square(errors[i]);
    sums[FIRST_SQUARES] += vi_square(factor * vi_get_noise_residual(&search->first_rows.items[i]));
    sums[VARIANCE] += variance;
    sums[VARIANCE_PRODUCTS] += variance * previous_variance;
    previous_variance = variance;
  }
  vi_allreduce_sum(cx, sums, SUM_COUNT);
  const double correlation = vi_compute_clipped_autocorrelation(cx, errors, rows->count, INFINITY);
  const double standard_error = sqrt(sums[VARIANCE_PRODUCTS]) / sums[VARIANCE];
  *is_lost = correlation > VI_LOST_SIGNAL_CORRELATION + standard_error &&
             sums[SQUARES] > VI_LOST_SIGNAL_MISFIT_RATIO * sums[FIRST_SQUARES];
  return VI_OK;
}

/* A scale describes errors of both signs. If the rows that hold the variance err in one direction, they are a
 * burst of gross errors, which heavy tails set aside. This is a sign test, weighted by the squared errors up
 * to their variances. */
static bool fits_burst_as_scale(const vi_context *cx, const scale_search *search) {
  enum { SIGNED_WEIGHTS, WEIGHTS, SQUARED_WEIGHTS, SUM_COUNT };
  double sums[SUM_COUNT] = {};
  for (size_t i = 0; i < search->rows.count; i++) {
    const vi_row_error *row = &search->rows.items[i];
    const double sigma = search->plan.sigmas ? search->plan.sigmas[row->source_row] : 1;
    const double weight = fmin(search->variances[i], vi_square(row->error)) / vi_square(sigma);
    sums[SIGNED_WEIGHTS] += copysign(weight, row->error);
    sums[WEIGHTS] += weight;
    sums[SQUARED_WEIGHTS] += vi_square(weight);
  }
  vi_allreduce_sum(cx, sums, SUM_COUNT);
  return fabs(sums[SIGNED_WEIGHTS]) >
         fmax(BURST_MEAN_SIGN * sums[WEIGHTS], BURST_Z_SCORE * sqrt(sums[SQUARED_WEIGHTS]));
}

/* ---- The final fits ---- */

static vi_status fit_scaled(vi_context *cx, const scale_search *search, const vi_settings *settings,
                            bool inflates, vi_solution *solution) {
  VI_SCRATCH(scratch);
  const vi_model *model;
  VI_TRY(create_scaled_model(cx, &scratch, search, inflates, &model));
  return replace_fit(cx, model, settings, search->data, solution);
}

/* An outlier can lead the Gaussian trials far astray, so a nonlinear model returns to its own start. */
static vi_status fit_selected_scales(vi_context *cx, const scale_search *search, vi_solution *solution) {
  scale_search restarted = *search;
  restarted.start = nullptr;
  return fit_scaled(cx, &restarted, search->settings, false, solution);
}

/* Replaces the z-scores and the evidence of the Gaussian fit by those of counts. Outliers keep their wide
 * Gaussian density. */
static vi_status convert_to_poisson(vi_context *cx, scale_search *search, vi_solution *solution) {
  VI_TRY(adopt_errors(cx, search, solution));
  double *offsets = VI_NEW(solution->pool, double, search->rows.count);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  double offset_sum = 0;
  for (size_t i = 0; i < search->rows.count; i++) {
    const vi_row_error *row = &search->rows.items[i];
    solution->fit.residuals.z_score[i] = vi_compute_count_score(search->settings, row);
    offsets[i] = search->inflations[i] == 1 ? vi_compute_count_correction(search->settings, row) : 0;
    offset_sum += offsets[i];
  }
  vi_allreduce_sum(cx, &offset_sum, 1);
  solution->fit.log_evidence += offset_sum;
  solution->log_likelihood_offsets = offsets;
  solution->family = VI_NOISE_POISSON;
  solution->has_working_weights = true;
  solution->noise_free = false;
  return VI_OK;
}

static vi_status fit_working_weights(vi_context *cx, scale_search *search, vi_solution *solution) {
  vi_settings settings = make_gaussian_settings(search->settings);
  settings.sigma = 1;
  VI_TRY(fit_scaled(cx, search, &settings, true, solution));
  return convert_to_poisson(cx, search, solution);
}

static vi_status fit_variance_function(vi_context *cx, const scale_search *search, vi_solution *solution) {
  const vi_variance_function *function = &search->function;
  VI_TRY(fit_selected_scales(cx, search, solution));
  solution->scale_model = function->kind;
  const char *growth = function->power == 1 ? "the noise's variance grows with the fitted value"
                                            : "the noise's sd grows with the fitted value";
  vi_append_warning(solution->pool, &solution->reasons,
                    "the scale model %s: %s, with a gain in log evidence of %.1f over a constant",
                    vi_get_scale_model_name(solution),
                    function->kind == VI_SCALE_FITTED ? growth : "the noise's sd varies along the data",
                    function->gain);
  return vi_check_allocation(cx, solution->pool);
}

/* ---- Selection ---- */

/* Only a linear model with a single penalty has sites for the Poisson factor itself. */
static bool needs_working_weights(const vi_model *model, const vi_settings *settings) {
  const vi_settings gaussian = make_gaussian_settings(settings);
  if (model->nonlinear || model->prior_choice != VI_PRIOR_AUTO)
    return model->nonlinear || vi_has_adaptive_prior(model);
  return !model->system && model->grid.axis_count == 1 && !vi_find_single_penalty_setting(&gaussian);
}

/* The sampler takes that factor too, unless there are outliers. */
static vi_status fit_selected_poisson(vi_context *cx, scale_search *search, vi_solution *solution) {
  const double max_inflation = vi_compute_max_abs(vi_as_column(search->inflations, search->rows.count));
  if (search->settings->method != VI_MCMC || needs_working_weights(search->model, search->settings) ||
      max_inflation > MAX_INLIER_INFLATION || search->model->sigmas)
    return fit_working_weights(cx, search, solution);
  vi_settings settings = make_gaussian_settings(search->settings);
  vi_choose_family(&settings, VI_NOISE_POISSON);
  return replace_fit(cx, search->model, &settings, search->data, solution);
}

static vi_status select_counts(vi_context *cx, scale_search *search, vi_solution *solution,
                               bool *is_selected) {
  vi_count_verdict verdict;
  VI_TRY(iterate_variances(cx, search, true));
  VI_TRY(vi_test_counts(cx, search->settings, &search->rows, &verdict));
  *is_selected = verdict != VI_NOT_COUNTS || search->plan.has_count_sigmas;
  if (!*is_selected)
    return VI_OK;
  if (verdict == VI_POISSON_COUNTS) {
    VI_TRY(fit_selected_poisson(cx, search, solution));
    solution->is_selected_by_tests = true;
    vi_append_warning(solution->pool, &solution->reasons,
                      "poisson noise: the data are counts, and the residuals have the variance of counts");
    return vi_check_allocation(cx, solution->pool);
  }
  VI_TRY(fit_selected_scales(cx, search, solution));
  solution->scale_model = VI_SCALE_FITTED;
  vi_append_warning(
      solution->pool, &solution->reasons,
      "the scale model fitted: the data are counts, but their residuals are not those of Poisson "
      "noise, so the variance is sigma^2 times the fitted value");
  return vi_check_allocation(cx, solution->pool);
}

static vi_status select_variance_function(vi_context *cx, scale_search *search, vi_solution *solution,
                                          bool *is_selected) {
  VI_TRY(vi_estimate_variances(cx, search->model, search->plan, &search->rows, &search->function, nullptr));
  if (search->function.gain > VI_SUSPECT_SCALE_GAIN && !solution->fit.residuals.is_heavy_tailed) {
    vi_row_errors robust_rows;
    VI_TRY(run_robust_pilot(cx, search, solution, &robust_rows));
    VI_TRY(vi_estimate_variances(cx, search->model, search->plan, &robust_rows, &search->function, nullptr));
  }
  if (!(search->function.gain > VI_SUSPECT_SCALE_GAIN))
    return VI_OK;
  bool is_lost;
  VI_TRY(iterate_variances(cx, search, false));
  VI_TRY(test_for_lost_signal(cx, search, &is_lost));
  *is_selected =
      search->function.gain > VI_DECISIVE_LOG_EVIDENCE && !is_lost && !fits_burst_as_scale(cx, search);
  if (!*is_selected)
    return VI_OK;
  /* The final fit takes one more update of the variances, so it can lose what the last trial kept. */
  vi_solution scaled = *solution;
  VI_TRY(fit_variance_function(cx, search, &scaled));
  if (!scaled.correlated) {
    VI_TRY(adopt_errors(cx, search, &scaled));
    VI_TRY(test_for_lost_signal(cx, search, &is_lost));
  }
  *is_selected = !is_lost;
  if (*is_selected)
    *solution = scaled;
  return VI_OK;
}

/* A candidate that cannot be fitted is not selected. */
static vi_status ignore_failed_fit(vi_status status, bool *is_selected) {
  *is_selected = *is_selected && status == VI_OK;
  return status == VI_ERROR_NUMERIC || status == VI_ERROR_INPUT ? VI_OK : status;
}

static vi_status select_scale_model(vi_context *cx, scale_search *search, vi_solution *solution) {
  bool is_selected = false;
  VI_TRY(adopt_errors(cx, search, solution));
  search->first_rows = search->rows;
  search->plan = vi_plan_scales(cx, search->model, search->settings, &search->rows);
  scale_search counts = *search;
  if (search->plan.tries_counts)
    VI_TRY(ignore_failed_fit(select_counts(cx, &counts, solution, &is_selected), &is_selected));
  if (!is_selected && (search->plan.tries_fitted || search->plan.tries_smooth))
    VI_TRY(ignore_failed_fit(select_variance_function(cx, search, solution, &is_selected), &is_selected));
  if (is_selected || !solution->is_provisional)
    return VI_OK;
  return replace_fit(cx, search->model, search->settings, search->data, solution);
}

/* Outliers can hide a varying scale from a Gaussian fit, so the residuals of any other are tested again. */
static vi_status revise_fit(vi_context *cx, scale_search *search, vi_solution *solution) {
  const bool was_tested =
      solution->family == VI_NOISE_GAUSSIAN && vi_get_noise_family(search->settings) == VI_NOISE_AUTO;
  bool is_suspected = solution->is_provisional;
  if (!is_suspected && !was_tested && !solution->correlated && !solution->noise_free) {
    vi_residual_source source;
    VI_TRY(describe_rows(cx, search->data, solution, &source));
    VI_TRY(vi_suspect_varying_scale(cx, search->model, search->settings, source, &is_suspected));
  }
  return is_suspected ? select_scale_model(cx, search, solution) : VI_OK;
}

/* ---- Named models ---- */

static vi_status fit_named_function(vi_context *cx, scale_search *search, vi_solution *solution) {
  VI_TRY(run_trial(cx, search));
  search->plan = vi_plan_scales(cx, search->model, search->settings, &search->rows);
  VI_TRY(iterate_variances(cx, search, false));
  return fit_variance_function(cx, search, solution);
}

static vi_status fit_named_poisson(vi_context *cx, scale_search *search, vi_solution *solution) {
  const vi_model *original = search->model;
  vi_model *model = VI_NEW(solution->pool, vi_model, 1);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  *model = *original;
  if (model->sigmas && vi_are_count_sigmas(cx, search->data, model->sigmas))
    model->sigmas = nullptr;
  search->model = model;
  if (!needs_working_weights(model, search->settings))
    return replace_fit(cx, model, search->settings, search->data, solution);
  VI_TRY(vi_plan_noise(cx, model, search->settings, &(vi_noise_plan){}));
  for (size_t i = 0; i < search->data.rows; i++)
    VI_TRY(
        vi_check_count(cx, search->settings, VI_AT(search->data, i, 0), false, vi_get_row_number(model, i)));
  VI_TRY(run_trial(cx, search));
  VI_TRY(iterate_variances(cx, search, true));
  return fit_working_weights(cx, search, solution);
}

typedef struct {
  const vi_model *model;
  const vi_settings *settings;
  vi_matrix data;
  vi_solution *const *solutions;
  vi_status (*fit)(vi_context *cx, scale_search *search, vi_solution *solution);
} set_task;

static vi_status fit_data_set(vi_context *cx, void *state, size_t set) {
  VI_SCRATCH(scratch);
  VI_USE_C_LOCALE();
  const set_task *task = state;
  scale_search search = {.pool = &scratch,
                         .model = task->model,
                         .settings = task->settings,
                         .data = vi_view_columns(task->data, set, 1)};
  const vi_status status = task->fit(cx, &search, task->solutions[set]);
  return task->data.cols > 1 ? vi_prefix_error(cx, status, "data set %zu", set + 1) : status;
}

/* Callbacks and the large engines take one data set at a time. */
static vi_status fit_each_set(vi_context *cx, set_task task) {
  if (!task.model->nonlinear && !task.model->system)
    return vi_run_parallel_tasks(cx, task.data.cols, fit_data_set, &task);
  for (size_t set = 0; set < task.data.cols; set++)
    VI_TRY(fit_data_set(cx, &task, set));
  return VI_OK;
}

vi_status vi_fit_scale_models(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                              const vi_settings *settings, vi_matrix data, vi_solution *const *solutions) {
  set_task task = {.model = model, .settings = settings, .data = data, .solutions = solutions};
  bool is_open;
  VI_TRY(vi_is_scale_open(cx, model, settings, &is_open));
  if (settings->scale_model == VI_SCALE_FITTED || settings->scale_model == VI_SCALE_SMOOTH)
    task.fit = fit_named_function;
  else if (settings->noise == VI_NOISE_POISSON && (model->sigmas || needs_working_weights(model, settings)))
    task.fit = fit_named_poisson;
  if (task.fit)
    return fit_each_set(cx, task);
  vi_settings screening = *settings;
  screening.screens_scale = is_open && vi_get_noise_family(settings) == VI_NOISE_AUTO;
  VI_TRY(vi_fit_with_given_sigmas(cx, workspace, model, &screening, data, solutions));
  task.fit = revise_fit;
  return is_open ? fit_each_set(cx, task) : VI_OK;
}
