/* p(x | d) = integral of q(x | theta) p(theta | d), by cubature about the Laplace approximation of theta. */
#include "infer/hyperparameter_integration.h"

#include "infer/implicit_fit.h"
#include "infer/lattice_cubature.h"
#include "infer/site_iteration.h"
#include "infer/site_posterior.h"
#include "infer/site_summary.h"
#include <stdint.h>

static constexpr int MAX_ASCENT_STEPS = 60;
static constexpr int MAX_FALLBACK_SWEEPS = 500;

static vi_status ascend(vi_context *cx, vi_pool *pool, const vi_approximation *start, double power,
                        vi_mode_search *search) {
  vi_site_model *model = VI_NEW(pool, vi_site_model, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *model = *start->model;
  model->power = power;
  vi_approximation *first;
  VI_TRY(vi_warm_start(cx, pool, model, start, nullptr, &first));
  VI_TRY(vi_run_ep(cx, first, 0.01));
  search->mode = nullptr;
  if (!isfinite(first->value))
    return VI_OK;
  const vi_density_point point = vi_make_density_point(first);
  search->density = vi_make_ep_density(first);
  /* The skew-normal likelihood is flat to third order at alpha = 0. */
  search->density.has_plateau =
      model->noise.family == VI_NOISE_SKEW_NORMAL && isnan(model->noise.shape.alpha);
  const size_t max_failures = power > VI_MIN_EP_POWER ? VI_MAX_EP_FAILURES : SIZE_MAX;
  VI_TRY(vi_maximise_quasi_newton(cx, pool, &search->density, &point,
                                  vi_min(model->max_sweeps, MAX_ASCENT_STEPS), max_failures,
                                  &search->laplace));
  search->mode = (vi_approximation *)search->laplace.mode.state;
  return VI_OK;
}

static vi_status find_mode_from_power(vi_context *cx, vi_pool *pool, vi_approximation *start, double power,
                                      vi_mode_search *search) {
  *search = (vi_mode_search){.start = start, .log_evidence = start->value};
  while (power >= VI_MIN_EP_POWER && !(search->mode && search->laplace.converged)) {
    VI_TRY(ascend(cx, pool, start, power, search));
    power /= 2;
  }
  if (!search->mode)
    return VI_OK;
  VI_TRY(vi_estimate_hessian(cx, pool, &search->density, &search->laplace));
  search->log_evidence = vi_compute_laplace_evidence(&search->density, &search->laplace);
  return VI_OK;
}

vi_status vi_find_mode(vi_context *cx, vi_pool *pool, vi_approximation *start, vi_mode_search *search) {
  return find_mode_from_power(cx, pool, start, 1, search);
}

/* The points in one round of importance sampling; 0 for two on each axis. */
static size_t count_cubature_points(const vi_approximation *q) {
  const double row_count = (double)vi_count_dense_rows(vi_get_dense(q));
  const double size = (double)vi_get_dense(q)->root.cols;
  const double sweep_cost = (row_count + size) * (2000 + 2 * size * size);
  const size_t dimensions = vi_min(vi_max(q->model->hyperparameters.free_count, 2), 4);
  const size_t full_count = (size_t)8 << dimensions;
  if (sweep_cost > VI_AXIAL_CUBATURE_COST)
    return 0;
  return sweep_cost > VI_HALF_CUBATURE_COST ? full_count / 2 : full_count;
}

typedef struct {
  vi_pool *pool;
  vi_site_component *components;
} component_list;

static vi_status save_component(vi_context *cx, void *user, size_t index, const vi_density_point *point) {
  const component_list *list = user;
  return vi_save_site_component(cx, list->pool, point->state, &list->components[index]);
}

static bool may_be_multimodal(const vi_approximation *q) {
  if (!(q->parameters.values.nu < VI_MULTIMODAL_NU))
    return false;
  for (size_t i = 0; i < vi_get_data_block(q).row_count; i++)
    if (vi_has_wide_cavity(q, i, VI_MULTIMODAL_CAVITY_SIGMAS))
      return true;
  return false;
}

static vi_status fall_back_on_vb(vi_context *cx, const vi_mode_search *search, const vi_settings *settings,
                                 vi_fit *fit) {
  vi_settings limited = *settings;
  limited.max_iter = fmin(limited.max_iter, MAX_FALLBACK_SWEEPS);
  VI_TRY(vi_fit_vb_sites(cx, search, &limited, fit));
  fit->approximation_warning =
      "moment matching did not converge, so this is vb's answer, whose error bars are too narrow";
  fit->converged = false;
  return VI_OK;
}

vi_status vi_fit_refined_sites(vi_context *cx, const vi_mode_search *search, const vi_settings *settings,
                               vi_fit *fit) {
  VI_SCRATCH(scratch);
  if (!vi_has_capability(search->start->problem, VI_LOG_DETERMINANT))
    return vi_finish_implicit_fit(cx, search, settings, fit);
  if (!search->mode)
    return fall_back_on_vb(cx, search, settings, fit);
  const double power = search->mode->model->power;
  const bool has_several_weights = vi_has_several_weights(search->mode->model->noise.hyper.prior);
  size_t point_count = count_cubature_points(search->mode);
  if (has_several_weights)
    VI_TRY(vi_adjust_lattice_point_count(cx, search->mode, &point_count));
  component_list list = {.pool = vi_create_pool(&scratch),
                         .components =
                             VI_NEW(&scratch, vi_site_component,
                                    vi_get_cubature_capacity(search->density.dimension, point_count))};
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_cubature cubature;
  const vi_point_observer observer = {save_component, &list};
  if (has_several_weights)
    VI_TRY(vi_integrate_on_lattice(cx, &scratch, search, 3 * point_count, &observer, &cubature));
  else
    VI_TRY(vi_integrate_density(cx, &scratch, &search->density, &search->laplace, point_count, &observer,
                                &cubature));
  if (cubature.failed_fraction > VI_MAX_FAILED_CUBATURE_FRACTION && power > VI_MIN_EP_POWER) {
    vi_mode_search fractional;
    VI_TRY(find_mode_from_power(cx, &scratch, search->mode, power / 2, &fractional));
    if (fractional.mode)
      return vi_fit_refined_sites(cx, &fractional, settings, fit);
  }
  vi_retain_pool(fit->pool, list.pool);
  VI_TRY(vi_set_site_posterior(cx, search->mode, list.components, cubature.weight, cubature.count, fit));
  fit->log_evidence = cubature.log_integral;
  fit->iterations = search->laplace.step_count + 1;
  fit->converged = search->laplace.converged && !search->mode->is_truncated;
  if (power < 1 || cubature.has_spurious_point || may_be_multimodal(search->mode))
    fit->approximation_warning =
        isfinite(search->mode->parameters.values.nu)
            ? "some data can be read either as outliers or as signal, so near them the sds may be "
              "several times too small"
            : "the posterior of the hyperparameters is far from normal, so the sds may be too small";
  if (!fit->converged)
    fit->approximation_warning =
        "not converged: the search for the hyperparameters stopped early; if you set --max-iter, raise it";
  return vi_summarise_sites(cx, search->mode, &cubature, settings->level, true, fit);
}

vi_status vi_fit_vb_sites(vi_context *cx, const vi_mode_search *search, const vi_settings *settings,
                          vi_fit *fit) {
  VI_SCRATCH(scratch);
  if (!vi_has_capability(search->start->problem, VI_LOG_DETERMINANT))
    return vi_finish_implicit_fit(cx, search, settings, fit);
  vi_approximation *q;
  VI_TRY(vi_warm_start(cx, &scratch, search->start->model, search->start, nullptr, &q));
  const vi_iteration_plan plan = {.rule = VI_VARIATIONAL_BAYES,
                                  .steps = VI_STEP_ALL,
                                  .tolerance = settings->tol * vi_count_data(q) / 10,
                                  .max_sweeps = (size_t)settings->max_iter,
                                  .history = fit};
  VI_TRY(vi_iterate_sites(cx, q, plan, &fit->converged));
  if (!isfinite(q->value))
    return VI_FAIL(
        cx, VI_ERROR_NUMERIC,
        "the precision matrix became singular at sigma = %.3g, lambda = %.3g; check the sizes of the "
        "fixed values, the bounds and the hyperpriors",
        q->parameters.values.typical_sigma, q->parameters.values.lambda);
  if (!fit->converged && settings->method == VI_VB)
    vi_append_warning(fit->pool, &fit->warnings, "not converged after %zu sweeps; raise --max-iter",
                      fit->iterations);
  const vi_log_density density = vi_make_vb_density(q);
  vi_laplace_approximation laplace = {.mode = vi_make_density_point(q)};
  vi_cubature cubature;
  vi_site_component component;
  VI_TRY(density.compute_gradient(cx, &density, &laplace.mode, laplace.gradient,
                                  laplace.negative_hessian_diagonal));
  VI_TRY(vi_estimate_hessian(cx, &scratch, &density, &laplace));
  VI_TRY(vi_integrate_density(cx, &scratch, &density, &laplace, 2 * count_cubature_points(q), nullptr,
                              &cubature));
  VI_TRY(vi_save_site_component(cx, fit->pool, q, &component));
  VI_TRY(vi_set_site_posterior(cx, q, &component, &(double){1}, 1, fit));
  fit->log_evidence = cubature.log_integral;
  return vi_summarise_sites(cx, q, &cubature, settings->level, false, fit);
}

typedef struct {
  const vi_approximation *source;
  vi_profile_point *points;
} profile;

static vi_status compute_profile_point(vi_context *cx, void *state, size_t index) {
  VI_SCRATCH(scratch);
  const profile *job = state;
  vi_site_model model = *job->source->model;
  model.noise.shape.nu = job->points[index].nu;
  vi_set_noise(&model, model.noise);
  vi_approximation *q;
  vi_mode_search search;
  VI_TRY(vi_warm_start(cx, &scratch, &model, job->source, nullptr, &q));
  VI_TRY(vi_run_coarse_vb(cx, q));
  VI_TRY(vi_find_mode(cx, &scratch, q, &search));
  job->points[index].log_evidence = search.mode ? search.log_evidence : NAN;
  return VI_OK;
}

vi_status vi_profile_nu(vi_context *cx, const vi_mode_search *search, vi_fit *fit) {
  static const double NU_VALUES[] = {0.5, 0.7, 1, 1.5, 2, 3, 5, 7, 10, 15, 30, 100};
  const vi_approximation *source = vi_get_best_state(search);
  fit->profile = VI_NEW(fit->pool, vi_profile_point, VI_COUNT(NU_VALUES));
  VI_TRY(vi_check_allocation(cx, fit->pool));
  for (size_t k = 0; k < VI_COUNT(NU_VALUES); k++)
    if (NU_VALUES[k] > 1 || source->model->noise.shape.centre != VI_CENTRE_MEAN)
      fit->profile[fit->profile_count++].nu = NU_VALUES[k];
  return vi_run_parallel_tasks(cx, fit->profile_count, compute_profile_point,
                               &(profile){source, fit->profile});
}
