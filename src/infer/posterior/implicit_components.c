/* Builds the implicit posterior for white Gaussian noise. Gauss quadrature for the weight p(log eta | d)
 * reduces
 *
 *   p(x | d) = integral of p(x | eta, d) p(log eta | d) d(log eta)
 *
 * to a few components, each of which costs a solve and a variance estimate. */
#include "infer/posterior/implicit_components.h"

#include "base/policy.h"
#include "infer/conjugate/conjugate_model.h"
#include "stats/gauss_quadrature.h"
#include <math.h>

static constexpr int COARSE_PROBE_COUNT = 4;

vi_status vi_create_implicit_posterior(vi_context *cx, const vi_implicit_system *system, size_t count,
                                       vi_fit *fit, vi_implicit_posterior **field) {
  vi_implicit_component *components = VI_NEW(fit->pool, vi_implicit_component, count);
  *field = VI_NEW(fit->pool, vi_implicit_posterior, 1);
  fit->posterior =
      (vi_posterior){.ops = &vi_implicit_posterior_ops, .implicit = *field, .student_dof = INFINITY};
  VI_TRY(vi_allocate_components(cx, fit->pool, count, &fit->posterior));
  **field = (vi_implicit_posterior){.system = *system, .components = components};
  return VI_OK;
}

/* The Monte Carlo errors of the components average out, so the probes are divided among up to three. */
vi_variance_query vi_make_variance_request(const vi_implicit_system *system, const vi_settings *settings,
                                           size_t component, size_t count) {
  const double unknown_count = (double)system->local_ranges[VI_OWN_ROWS].all;
  const double divisor = fmin((double)count, 3);
  double min_probes = settings->draws;
  double max_probes = settings->draws;
  if (isnan(settings->draws)) {
    min_probes = VI_MIN_PROBE_COUNT;
    max_probes = fmin(fmax(VI_PROBE_BUDGET / unknown_count, VI_PROBE_LIMIT_LOW), VI_PROBE_LIMIT_HIGH);
  }
  return (vi_variance_query){.min_probes = (size_t)fmax(min_probes / divisor, 8),
                             .max_probes = (size_t)(max_probes / divisor),
                             .target_error = VI_TARGET_SD_ERROR * sqrt(divisor),
                             .tolerance = fmin(0.3, 1e-4 * unknown_count),
                             .progress_fraction = 1 / (double)count,
                             .seed = (uint64_t)settings->seed,
                             .stream = component + 1};
}

static double compute_log_eta_sd(const vi_posterior *posterior) {
  double mean = 0, variance = 0;
  for (size_t g = 0; g < posterior->component_count; g++)
    mean += posterior->mixture_weight[g] * log(posterior->eta[g]);
  for (size_t g = 0; g < posterior->component_count; g++)
    variance += posterior->mixture_weight[g] * vi_square(log(posterior->eta[g]) - mean);
  return sqrt(variance);
}

static size_t choose_component_count(const vi_posterior *fine, const vi_implicit_system *system) {
  const double sd = compute_log_eta_sd(fine);
  if (sd < (system->engine->is_exact ? VI_SINGLE_COMPONENT_SD_EXACT : VI_SINGLE_COMPONENT_SD_STOCHASTIC))
    return 1;
  size_t k = 0;
  while (k < VI_COUNT(VI_COMPONENT_SD_LIMITS) && sd >= VI_COMPONENT_SD_LIMITS[k])
    k++;
  size_t count = VI_COMPONENT_COUNTS[k];
  if (system->local_ranges[VI_OWN_ROWS].all > VI_MEMORY_LIMITED_UNKNOWNS)
    count = vi_min(count, VI_MEMORY_LIMITED_COMPONENT_COUNT);
  return vi_min(count, fine->component_count);
}

/* Sets the nodes and weights of `coarse` to the Gauss quadrature for the discrete measure `fine`. */
static vi_status reduce_quadrature(vi_context *cx, const vi_posterior *fine, vi_posterior *coarse) {
  VI_SCRATCH(scratch);
  const vi_conjugate_model *model = fine->state;
  double *log_eta = vi_allocate_doubles(&scratch, fine->component_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t g = 0; g < fine->component_count; g++)
    log_eta[g] = log(fine->eta[g]);
  VI_TRY(vi_compute_gauss_quadrature(cx, log_eta, fine->mixture_weight, fine->component_count,
                                     &coarse->component_count, coarse->eta, coarse->mixture_weight));
  for (size_t g = 0; g < coarse->component_count; g++) {
    if (fine->component_count == 1) {
      coarse->eta[g] = fine->eta[0];
      coarse->noise_variance[g] = fine->noise_variance[0];
    } else {
      const double eta = exp(coarse->eta[g]);
      const double objective = vi_compute_conjugate_terms(model, eta).objective;
      coarse->eta[g] = eta;
      coarse->noise_variance[g] = 1 / vi_compute_tau_conditional(model, eta, objective).mean;
    }
  }
  coarse->student_dof = fine->student_dof;
  coarse->reports_standard_error = fine->reports_standard_error;
  return VI_OK;
}

static vi_status summarise_hyperparameters(vi_context *cx, vi_fit *fit, double level) {
  vi_fit conjugate_fit = *fit->posterior.implicit->conjugate_fit;
  conjugate_fit.pool = fit->pool;
  VI_TRY(conjugate_fit.summarise_hyperparameters(cx, &conjugate_fit, level));
  fit->hypers = conjugate_fit.hypers;
  fit->hyper_count = conjugate_fit.hyper_count;
  return VI_OK;
}

vi_status vi_build_implicit_posterior(vi_context *cx, vi_implicit_tikhonov *white,
                                      const vi_settings *settings, bool is_coarse, vi_fit *fit) {
  vi_fit *conjugate_fit = VI_NEW(fit->pool, vi_fit, 1);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  *conjugate_fit = *fit;
  const size_t count = is_coarse ? 1 : choose_component_count(&conjugate_fit->posterior, white->system);
  vi_implicit_posterior *field;
  VI_TRY(vi_create_implicit_posterior(cx, white->system, count, fit, &field));
  field->conjugate_fit = conjugate_fit;
  if (fit->summarise_hyperparameters)
    fit->summarise_hyperparameters = summarise_hyperparameters;
  vi_posterior *posterior = &fit->posterior;
  VI_TRY(reduce_quadrature(cx, &conjugate_fit->posterior, posterior));
  for (size_t g = 0; g < posterior->component_count; g++) {
    vi_implicit_component *component = &field->components[g];
    vi_variance_query request =
        vi_make_variance_request(white->system, settings, g, posterior->component_count);
    if (is_coarse) {
      request.min_probes = COARSE_PROBE_COUNT;
      request.max_probes = COARSE_PROBE_COUNT;
    }
    component->weights[VI_DATA_ROWS] = (vi_weights){.all = 1, .each = white->row_weights};
    component->weights[VI_PRIOR_ROWS] = (vi_weights){.all = posterior->eta[g]};
    VI_TRY(white->system->engine->tikhonov->compute_moments(cx, fit->pool, white, posterior->eta[g], &request,
                                                            &component->moments));
    field->sd_error = hypot(field->sd_error, posterior->mixture_weight[g] * request.rms_error);
    field->max_sd_error = hypot(field->max_sd_error, posterior->mixture_weight[g] * request.max_error);
    field->probe_count += request.probe_count;
  }
  return VI_OK;
}
