/* Monte Carlo EM. Draws of the residuals give the noise's hyperparameters, and a Gaussian surrogate of its
 * likelihood (iteratively reweighted least squares, scaled to the Fisher information). The adaptive posterior
 * q of that surrogate gives new draws. Noise models are compared by the variational bound log Z = log
 * Z_surrogate + E_q[log likelihood - log surrogate]. */
#include "driver/adaptive_noise.h"

#include "driver/noise_rule.h"
#include "driver/residual_tests.h"
#include "driver/scale_tests.h"
#include "infer/residual_mle.h"
#include "stats/order_statistics.h"
#include "stats/sample_statistics.h"

static constexpr size_t RESIDUAL_DRAW_COUNT = 40;
static constexpr int MAX_EM_ITERATIONS = 6;
static constexpr double EVIDENCE_TOLERANCE = 1;

/* A fit with white noise absorbs much of a correlation, so EM from its errors would stay at a low rho. */
static constexpr double MIN_START_RHO = 0.7;

typedef struct {
  vi_pool *pool;
  const vi_settings *settings;
  const vi_solution *pilot;
  vi_matrix raw_data;
  const vi_noise_groups *groups;
  vi_adaptive_problem problem;
  vi_matrix errors;           /* d - H x - E z, a column for each draw */
  vi_matrix standardised;     /* the errors as standard variables u of the noise's distribution */
  double *precision, *centre; /* the surrogate of row i is N(u; centre[i], 1 / precision[i]) */
  vi_skew_t distribution;
} em_state;

/* `draws` has a row for each draw, and may hold antithetic pairs. */
static vi_status compute_errors(vi_context *cx, em_state *s, vi_matrix draws) {
  VI_SCRATCH(scratch);
  const vi_adaptive_problem *problem = &s->problem;
  const vi_matrix chosen = vi_allocate_matrix(&scratch, draws.cols, RESIDUAL_DRAW_COUNT);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t k = 0; k < chosen.cols; k++) {
    const size_t pair = k / 2 * draws.rows / chosen.cols;
    vi_copy_matrix(vi_view_transpose(vi_view_rows(draws, 2 * pair + k % 2, 1)),
                   vi_view_columns(chosen, k, 1));
    vi_copy_matrix(vi_as_column(problem->data, s->errors.rows), vi_view_columns(s->errors, k, 1));
  }
  vi_gemm(-1, problem->design, vi_view_rows(chosen, 0, problem->design.cols), 1, s->errors);
  vi_gemm(-1, problem->extra, vi_view_rows(chosen, problem->design.cols, problem->extra.cols), 1, s->errors);
  return VI_OK;
}

static double standardise_errors(em_state *s, const vi_adaptive_fit *fit) {
  vi_set_skew_t_parameters(&s->distribution, fit->values.nu, fit->values.alpha);
  const double zero = vi_compute_noise_centre(fit->noise.shape.centre, &s->distribution);
  vi_whiten_ar1(vi_get_row_whitening(s->groups, &fit->values, 0), s->errors, s->standardised);
  for (size_t k = 0; k < s->errors.cols; k++) {
    double *u = vi_get_column(s->standardised, k);
    for (size_t i = 0; i < s->errors.rows; i++)
      u[i] = u[i] / fit->values.sigma[vi_get_noise_group(s->groups, i)] + zero;
  }
  return zero;
}

/* Sets the surrogate from the standardised errors. Its slope at their mean is the mean score. */
static vi_status update_surrogate(vi_context *cx, em_state *s, const vi_adaptive_fit *fit) {
  VI_SCRATCH(scratch);
  const vi_matrix u = s->standardised;
  vi_fill_matrix(vi_as_column(s->precision, u.rows), fit->noise.family == VI_NOISE_GAUSSIAN);
  vi_fill_matrix(vi_as_column(s->centre, u.rows), 0);
  if (fit->noise.family == VI_NOISE_GAUSSIAN)
    return VI_OK;
  vi_jet *jets = VI_NEW(&scratch, vi_jet, u.rows);
  double *score = VI_NEW(&scratch, double, u.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const double count = (double)u.cols;
  double information = 0, total_precision = 0;
  for (size_t k = 0; k < u.cols; k++) {
    vi_compute_skew_t_jets(&s->distribution, vi_get_column(u, k), u.rows, jets);
    for (size_t i = 0; i < u.rows; i++) {
      const double offset = VI_AT(u, i, k) - s->distribution.mode;
      const double precision =
          fmax(fabs(offset) > 1e-3 ? -jets[i].first_derivative / offset : -jets[i].second_derivative, 1e-200);
      s->precision[i] += precision / count;
      s->centre[i] += VI_AT(u, i, k) / count;
      score[i] += jets[i].first_derivative / count;
      information += vi_square(jets[i].first_derivative);
      total_precision += precision;
    }
  }
  for (size_t i = 0; i < u.rows; i++) {
    s->precision[i] *= fmax(fmin(information / total_precision, 1), 0.5);
    s->centre[i] += score[i] / s->precision[i];
  }
  return VI_OK;
}

static void scale_sigmas(vi_hyperparameter_values *values, size_t group_count, double factor) {
  vi_scale_matrix(vi_as_column(values->sigma, group_count), factor);
  values->typical_sigma *= factor;
}

/* The mean over the draws of row i's squared standardised error, weighted as its surrogate is. */
static double compute_weighted_product(const em_state *s, size_t i, size_t other) {
  double sum = 0;
  for (size_t k = 0; k < s->standardised.cols; k++)
    sum += (VI_AT(s->standardised, i, k) - s->distribution.mode) *
           (VI_AT(s->standardised, other, k) - s->distribution.mode);
  return sqrt(s->precision[i] * s->precision[other]) * sum / (double)s->standardised.cols;
}

/* One scoring step for the groups' relative scales and the trend. */
static void update_scales(const em_state *s, vi_hyperparameter_values *values) {
  const vi_noise_groups *groups = s->groups;
  double squares[VI_MAX_GROUPS] = {}, counts[VI_MAX_GROUPS] = {};
  double total = 0, moment = 0, mean_log = 0;
  for (size_t i = 0; i < s->errors.rows; i++) {
    const double square = compute_weighted_product(s, i, i);
    squares[vi_get_noise_group(groups, i)] += square;
    counts[vi_get_noise_group(groups, i)]++;
    total += square;
    moment += groups->covariate ? square * groups->covariate[i] : 0;
  }
  if (groups->covariate)
    values->trend += moment / total / (2 * vi_square(groups->covariate_sd));
  for (size_t g = 0; g < groups->count; g++) {
    values->sigma[g] *= counts[g] > 0 ? sqrt(squares[g] / counts[g] * (double)s->errors.rows / total) : 1;
    mean_log += log(values->sigma[g]) / (double)groups->count;
  }
  values->typical_sigma = exp(mean_log);
}

/* Weighted least squares of each error on the preceding one. */
static void update_rho(const em_state *s, vi_hyperparameter_values *values) {
  const vi_noise_groups *groups = s->groups;
  double product = 0, squares = 0;
  for (size_t i = 1; i < s->errors.rows; i++) {
    if (groups->source && groups->source[i] != groups->source[i - 1] + 1)
      continue;
    const double scale = groups->covariate ? exp(-2 * values->trend * groups->covariate[i]) : 1;
    const double weight = s->precision[i] * scale / vi_square(values->sigma[vi_get_noise_group(groups, i)]);
    for (size_t k = 0; k < s->errors.cols; k++) {
      product += weight * VI_AT(s->errors, i, k) * VI_AT(s->errors, i - 1, k);
      squares += weight * vi_square(VI_AT(s->errors, i - 1, k));
    }
  }
  if (squares > 0)
    values->rho = fmax(fmin(product / squares, VI_MAX_RHO), -VI_MAX_RHO);
}

/* Maximum likelihood for nu, alpha and the scale, from the pooled standardised errors. */
static void update_distribution(vi_context *cx, const em_state *s, vi_adaptive_fit *fit) {
  vi_histogram histogram;
  vi_hyperparameter_values fitted;
  vi_build_histogram(cx, s->standardised.values, s->standardised.rows * s->standardised.cols, &histogram);
  vi_fit_histogram(&histogram, s->settings, fit->noise.family, &fitted);
  fit->values.nu = fitted.nu;
  fit->values.alpha = fitted.alpha;
  if (isnan(fit->noise.hyper.tau))
    scale_sigmas(&fit->values, s->groups->count, fitted.sigma[0]);
}

/* The M-step, given the errors and the previous surrogate. */
static void update_hyperparameters(vi_context *cx, em_state *s, vi_adaptive_fit *fit) {
  if (fit->noise.correlated)
    update_rho(s, &fit->values);
  standardise_errors(s, fit);
  if (vi_is_heteroscedastic(s->groups))
    update_scales(s, &fit->values);
  standardise_errors(s, fit);
  if (fit->noise.family != VI_NOISE_GAUSSIAN)
    update_distribution(cx, s, fit);
}

static double get_relative_sigma(const em_state *s, const vi_hyperparameter_values *values, size_t row) {
  return values->sigma[vi_get_noise_group(s->groups, row)] / values->typical_sigma;
}

/* Replaces `a` by a copy in which the surrogate's noise is white. */
static vi_status reweight_rows(vi_context *cx, vi_pool *pool, const em_state *s,
                               const vi_hyperparameter_values *values, vi_matrix *a) {
  const vi_matrix source = vi_clone_matrix(pool, *a);
  *a = vi_allocate_matrix(pool, source.rows, source.cols);
  double *factor = vi_allocate_doubles(pool, source.rows);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_whiten_ar1(vi_get_row_whitening(s->groups, values, 0), source, *a);
  for (size_t i = 0; i < a->rows; i++)
    factor[i] = sqrt(s->precision[i]) / get_relative_sigma(s, values, i);
  for (size_t j = 0; j < a->cols; j++)
    for (size_t i = 0; i < a->rows; i++)
      VI_AT(*a, i, j) *= factor[i];
  return VI_OK;
}

static bool is_white_gaussian(const em_state *s, const vi_noise *noise) {
  return noise->family == VI_NOISE_GAUSSIAN && !noise->correlated && !vi_is_heteroscedastic(s->groups);
}

/* The E-step. `zero` is the standard variable of a zero error. */
static vi_status fit_surrogate(vi_context *cx, em_state *s, double zero, vi_adaptive_fit *fit) {
  VI_SCRATCH(scratch);
  vi_adaptive_problem problem = s->problem;
  vi_matrix data = vi_as_column(problem.data, problem.design.rows);
  problem.sigma = fit->values.typical_sigma;
  problem.sigma_is_fixed = !fit->integrates_sigma;
  if (!is_white_gaussian(s, &fit->noise)) {
    VI_TRY(reweight_rows(cx, &scratch, s, &fit->values, &problem.design));
    VI_TRY(reweight_rows(cx, &scratch, s, &fit->values, &problem.extra));
    VI_TRY(reweight_rows(cx, &scratch, s, &fit->values, &data));
    for (size_t i = 0; i < data.rows; i++)
      data.values[i] += sqrt(s->precision[i]) * problem.sigma * (zero - s->centre[i]);
    problem.data = data.values;
  }
  VI_TRY(vi_fit_adaptive_posterior(cx, s->pool, &problem, &fit->posterior));
  if (!fit->posterior.draws.values)
    return VI_OK;
  double sigma, sd;
  vi_compute_mean_and_sd(fit->posterior.sigma, fit->posterior.draws.rows, &sigma, &sd);
  if (fit->integrates_sigma)
    scale_sigmas(&fit->values, s->groups->count, sigma / problem.sigma);
  return compute_errors(cx, s, fit->posterior.draws);
}

static double count_point_estimates(const vi_adaptive_fit *fit) {
  const vi_noise *noise = &fit->noise;
  const size_t sigma_count = isnan(noise->hyper.tau) ? noise->group_count - fit->integrates_sigma : 0;
  const int shape_count = (isnan(noise->shape.nu) != 0) + (isnan(noise->shape.alpha) != 0);
  return (double)sigma_count + shape_count + noise->correlated + (noise->covariate_sd > 0);
}

/* From the standardised errors of the surrogate's posterior. The median over the draws replaces their mean,
 * which one draw that was clipped to a bound could dominate. */
static vi_status compute_evidence(vi_context *cx, const em_state *s, vi_adaptive_fit *fit) {
  VI_SCRATCH(scratch);
  const vi_matrix u = s->standardised;
  double *log_density = vi_allocate_doubles(&scratch, u.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  double sum = fit->posterior.log_evidence + s->pilot->whitening->log_det +
               vi_compute_ar1_log_det(vi_get_row_whitening(s->groups, &fit->values, 0), u.rows);
  for (size_t i = 0; i < u.rows; i++)
    sum -= log(get_relative_sigma(s, &fit->values, i));
  double log_ratios[RESIDUAL_DRAW_COUNT] = {};
  for (size_t k = 0; fit->noise.family != VI_NOISE_GAUSSIAN && k < u.cols; k++) {
    vi_compute_skew_t_lower_bounds(&s->distribution, vi_get_column(u, k), nullptr, u.rows, log_density);
    for (size_t i = 0; i < u.rows; i++) {
      const double log_surrogate =
          -(log(2 * M_PI) + s->precision[i] * vi_square(VI_AT(u, i, k) - s->centre[i])) / 2;
      log_ratios[k] += log_density[i] - log_surrogate;
    }
  }
  const double log_ratio = isnan(vi_compute_max_abs(vi_as_column(log_ratios, u.cols)))
                               ? -INFINITY
                               : vi_select_median(log_ratios, u.cols);
  fit->log_evidence = sum + log_ratio - VI_PARAMETER_PENALTY * count_point_estimates(fit);
  return VI_OK;
}

static vi_status compute_residuals(vi_context *cx, const em_state *s, vi_adaptive_fit *fit) {
  vi_residuals *residuals = &fit->residuals;
  const vi_matrix u = s->standardised;
  VI_TRY(vi_allocate_residuals(cx, s->pool, u.rows, fit->noise.family != VI_NOISE_GAUSSIAN, residuals));
  residuals->is_heavy_tailed = isfinite(fit->values.nu);
  residuals->is_skewed = fit->noise.family >= VI_NOISE_SKEW_NORMAL;
  for (size_t i = 0; i < u.rows; i++) {
    double error = 0, offset = -s->distribution.mode;
    for (size_t k = 0; k < u.cols; k++) {
      error += VI_AT(s->errors, i, k) / (double)u.cols;
      offset += VI_AT(u, i, k) / (double)u.cols;
    }
    const double complement = vi_set_loo_residual(residuals, i, offset, fit->posterior.leverage[i], 1);
    residuals->loo_residual[i] = error / complement;
  }
  vi_standardise_residuals(cx, residuals);
  return VI_OK;
}

/* Runs EM for one noise model, from the draws and the hyperparameters of `start`. */
static vi_status fit_candidate(vi_context *cx, em_state *s, const vi_adaptive_fit *start,
                               vi_noise_choice family, bool correlated, vi_adaptive_fit *best) {
  vi_hyperpriors hyper = s->pilot->fit.noise.hyper;
  hyper.shows_weight = false;
  hyper.lambda = 1;
  vi_adaptive_fit fit = {.noise = vi_make_noise_model(s->settings, &hyper, 0, s->groups, family, correlated),
                         .values = start->values,
                         .integrates_sigma = family == VI_NOISE_GAUSSIAN && isnan(hyper.tau)};
  fit.values.nu = isnan(fit.noise.shape.nu) ? fit.values.nu : fit.noise.shape.nu;
  fit.values.alpha = isnan(fit.noise.shape.alpha) ? fit.values.alpha : fit.noise.shape.alpha;
  fit.values.rho = correlated ? fit.values.rho : 0;
  VI_TRY(compute_errors(cx, s, start->posterior.draws));
  vi_fill_matrix(vi_as_column(s->precision, s->errors.rows), 1);
  if (family > start->noise.family || correlated > start->noise.correlated)
    update_hyperparameters(cx, s, &fit);
  if (correlated > start->noise.correlated && fit.values.rho > 0)
    fit.values.rho = fmax(fit.values.rho, MIN_START_RHO);
  for (int iteration = 0; iteration < MAX_EM_ITERATIONS; iteration++) {
    const double zero = standardise_errors(s, &fit);
    VI_TRY(update_surrogate(cx, s, &fit));
    VI_TRY(fit_surrogate(cx, s, zero, &fit));
    if (!fit.posterior.draws.values) {
      *best = fit;
      return VI_OK;
    }
    standardise_errors(s, &fit);
    VI_TRY(compute_evidence(cx, s, &fit));
    VI_TRY(compute_residuals(cx, s, &fit));
    const double gain = iteration > 0 ? fit.log_evidence - best->log_evidence : INFINITY;
    if (gain > -EVIDENCE_TOLERANCE)
      *best = fit;
    if (is_white_gaussian(s, &fit.noise) || !(gain > EVIDENCE_TOLERANCE))
      break;
    update_hyperparameters(cx, s, &fit);
  }
  return VI_OK;
}

/* Takes draws of a pilot, less the prior mean, and its hyperparameters. */
static vi_status sample_pilot(vi_context *cx, vi_pool *pool, const vi_fit *fit, uint64_t seed,
                              vi_adaptive_fit *start) {
  vi_sample sample;
  VI_TRY(vi_draw_sample(cx, pool, &fit->posterior, &(vi_bounds){}, nullptr, seed, RESIDUAL_DRAW_COUNT,
                        &sample, nullptr));
  *start =
      (vi_adaptive_fit){.posterior.draws = sample.unknowns, .noise = fit->noise, .values = sample.values[0]};
  if (fit->posterior.noise_models)
    start->values = fit->posterior.noise_models[vi_find_modal_component(&fit->posterior)].values;
  else
    scale_sigmas(&start->values, 1, fit->sigma / start->values.typical_sigma);
  return VI_OK;
}

/* Lets second differences choose the noise. That search has several starts, and so finds clusters of
 * outliers; and that prior is too smooth to absorb correlated noise. */
static vi_status run_noise_pilot(vi_context *cx, vi_pool *pool, const em_state *s, vi_adaptive_fit *start) {
  [[gnu::cleanup(vi_clear_workspace)]] vi_workspace workspace = {};
  vi_solution solution = {.pool = vi_create_pool(pool)};
  vi_settings settings = *s->settings;
  settings.finish_seconds = 0;
  settings.screens_scale = false;
  vi_model *model = VI_NEW(pool, vi_model, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *model = *s->pilot->model;
  VI_TRY(vi_create_named_prior(cx, pool, vi_find_prior("diff2"), (vi_differences){.grid = &model->grid},
                               VI_FACTOR_ONLY, &model->prior));
  VI_TRY(vi_fit_linear_sets(cx, &workspace, model, &settings, s->raw_data, &(vi_solution *){&solution}));
  return sample_pilot(cx, pool, &solution.fit, s->problem.seed, start);
}

/* True if the fit is flexible enough to absorb outliers or correlated noise, and leave normal residuals. */
static bool may_absorb_noise(const vi_adaptive_fit *fit) {
  const size_t row_count = fit->residuals.count;
  return fit->posterior.dof > VI_MAX_RIGID_DOF_FRACTION * (double)row_count ||
         vi_compute_max_abs(vi_as_column(fit->posterior.leverage, row_count)) > VI_MAX_RIGID_LEVERAGE;
}

typedef struct {
  vi_adaptive_fit fits[4]; /* from the simplest on */
  size_t count;
} candidate_list;

/* Adds the noise models that the residuals of the simplest one suggest, or that the single penalty chooses.
 */
static vi_status add_alternatives(vi_context *cx, em_state *s, vi_noise_plan plan, candidate_list *list) {
  VI_SCRATCH(scratch);
  const vi_adaptive_fit *simplest = list->fits;
  const bool is_family_open = plan.family == VI_NOISE_AUTO;
  const bool is_correlation_open = plan.correlation == VI_MAYBE_AR1;
  const double correlation = vi_estimate_noise_correlation(cx, &simplest->residuals, simplest->posterior.dof);
  const bool is_serial = is_correlation_open &&
                         correlation * sqrt((double)simplest->residuals.count) > VI_ADAPTIVE_SERIAL_Z_SCORE;
  bool is_abnormal = false;
  if (is_family_open)
    VI_TRY(vi_suspect_heavy_tails(cx, &simplest->residuals, simplest->posterior.dof, &is_abnormal));
  if (!is_serial && !is_abnormal && !((is_family_open || is_correlation_open) && may_absorb_noise(simplest)))
    return VI_OK;
  vi_adaptive_fit pilot;
  VI_TRY(run_noise_pilot(cx, &scratch, s, &pilot));
  const bool is_pilot_robust = is_family_open && pilot.noise.family != VI_NOISE_GAUSSIAN;
  const bool tries_ar1 = is_serial || (is_correlation_open && pilot.noise.correlated);
  const vi_noise_choice robust_family = is_pilot_robust ? pilot.noise.family : VI_NOISE_T;
  if (is_pilot_robust || is_abnormal)
    VI_TRY(fit_candidate(cx, s, is_pilot_robust ? &pilot : simplest, robust_family,
                         simplest->noise.correlated, &list->fits[list->count++]));
  if (tries_ar1)
    VI_TRY(fit_candidate(cx, s, pilot.noise.correlated ? &pilot : simplest, simplest->noise.family, true,
                         &list->fits[list->count++]));
  if (tries_ar1 && is_pilot_robust)
    VI_TRY(fit_candidate(cx, s, &pilot, robust_family, true, &list->fits[list->count++]));
  return VI_OK;
}

static double sum_squared_errors(const vi_residuals *residuals) {
  double sum = 0;
  for (size_t i = 0; i < residuals->count; i++)
    sum += vi_square(residuals->loo_residual[i] / (1 + residuals->prediction_variance[i]));
  return sum;
}

/* With rho near 1, AR(1) noise can absorb a misfit of one sign in nearly all rows. If the sigmas were
 * computed from the data, such a misfit also cancels their noise, and so has a spuriously high evidence. */
static const char *find_objection(const em_state *s, const vi_adaptive_fit *simplest,
                                  const vi_adaptive_fit *fit) {
  if (!fit->posterior.draws.values)
    return "its rank is too high";
  double sign_sum = 0;
  for (size_t i = 0; i < fit->residuals.count; i++)
    sign_sum += fit->residuals.loo_residual[i] > 0 ? 1 : -1;
  const bool has_one_sign = fabs(sign_sum) > VI_MAX_MEAN_SIGN * (double)fit->residuals.count;
  const double misfit_ratio = sum_squared_errors(&fit->residuals) / sum_squared_errors(&simplest->residuals);
  const bool is_spurious = s->pilot->model->sigmas || misfit_ratio > VI_MAX_AR1_MISFIT_RATIO;
  if (fit->noise.correlated && has_one_sign && is_spurious)
    return "it misses all the data";
  const size_t count = fit->residuals.count;
  const bool adds_tails = fit->noise.family != simplest->noise.family;
  return adds_tails ? vi_object_to_outliers(fit->residuals.z_score, count, vi_get_outlier_threshold(count))
                    : nullptr;
}

static vi_adaptive_fit select_candidate(const em_state *s, const candidate_list *list) {
  vi_noise_score scores[VI_COUNT(list->fits)] = {};
  for (size_t k = 0; k < list->count; k++)
    scores[k] = (vi_noise_score){.family = list->fits[k].noise.family,
                                 .correlated = list->fits[k].noise.correlated,
                                 .log_evidence = list->fits[k].log_evidence,
                                 .objection = find_objection(s, list->fits, &list->fits[k])};
  const size_t selected = vi_select_noise(scores, list->count);
  vi_adaptive_fit fit = list->fits[selected];
  fit.reason = vi_explain_noise_selection(s->pool, scores, list->count, selected);
  return fit;
}

vi_status vi_fit_adaptive_noise(vi_context *cx, vi_pool *pool, const vi_settings *settings,
                                const vi_solution *pilot, vi_matrix raw_data,
                                const vi_adaptive_problem *problem, vi_adaptive_fit *fit) {
  VI_SCRATCH(scratch);
  const size_t row_count = problem->design.rows;
  em_state s = {.pool = pool,
                .settings = settings,
                .pilot = pilot,
                .raw_data = raw_data,
                .groups = &pilot->fit.groups,
                .problem = *problem,
                .errors = vi_allocate_matrix(&scratch, row_count, RESIDUAL_DRAW_COUNT),
                .standardised = vi_allocate_matrix(&scratch, row_count, RESIDUAL_DRAW_COUNT),
                .precision = vi_allocate_doubles(&scratch, row_count),
                .centre = vi_allocate_doubles(&scratch, row_count)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_noise_plan plan;
  vi_adaptive_fit start;
  candidate_list list = {.count = 1};
  VI_TRY(vi_plan_noise(cx, pilot->model, settings, &plan));
  if (plan.family > VI_NOISE_GAUSSIAN || plan.correlation == VI_AR1)
    VI_TRY(run_noise_pilot(cx, &scratch, &s, &start));
  else
    VI_TRY(sample_pilot(cx, &scratch, &pilot->fit, problem->seed, &start));
  VI_TRY(fit_candidate(cx, &s, &start, plan.family == VI_NOISE_AUTO ? VI_NOISE_GAUSSIAN : plan.family,
                       plan.correlation == VI_AR1, list.fits));
  *fit = list.fits[0];
  if (!fit->posterior.draws.values)
    return VI_OK;
  const vi_residual_source source = {.data = raw_data,
                                     .whitening = pilot->whitening,
                                     .residuals = &fit->residuals,
                                     .sigma = fit->values.typical_sigma};
  if (settings->screens_scale && !fit->noise.correlated)
    VI_TRY(vi_suspect_varying_scale(cx, pilot->model, settings, source, &fit->is_provisional));
  if (!fit->is_provisional && row_count >= problem->extra.cols + VI_MIN_SCREENED_ROWS)
    VI_TRY(add_alternatives(cx, &s, plan, &list));
  if (list.count > 1)
    *fit = select_candidate(&s, &list);
  else if (plan.family == VI_NOISE_AUTO)
    fit->reason = vi_explain_gaussian_noise(plan.correlation == VI_MAYBE_AR1);
  return vi_check_allocation(cx, pool);
}
