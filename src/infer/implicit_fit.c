/* The posterior is the approximation at theta's mode, or a mixture over a lattice of the prior's weights
 * where those are uncertain. The other coordinates of theta are nearly independent, and each gets the normal
 * distribution that its curvature gives. */
#include "infer/implicit_fit.h"

#include "base/simd.h"
#include "engine/implicit_problem.h"
#include "infer/hyperparameter_steps.h"
#include "infer/posterior/implicit_components.h"
#include "infer/site_iteration.h"
#include "infer/site_summary.h"
#include "infer/site_updates.h"
#include "infer/weight_lattice.h"
#include "stats/psis.h"

static constexpr int SAMPLE_SIZE = 400;

/* Below this leverage, the final variances give a bound's cavity more accurately than the sweeps' probes. */
static constexpr double MAX_DIRECT_CAVITY_LEVERAGE = 0.3;

typedef struct {
  vi_approximation *q;
  vi_implicit_problem *problem;
  const vi_settings *settings;
  vi_fit *fit;
  vi_implicit_posterior *field;
  vi_noise_component *noises;
  vi_weight_lattice lattice;
  size_t capacity; /* of the mixture */
  double dof[VI_MAX_LATTICE_NODES], errors[VI_MAX_LATTICE_NODES], worst_errors[VI_MAX_LATTICE_NODES];
} mixture;

static vi_site_rule get_rule(const vi_settings *settings) {
  return settings->method == VI_VB ? VI_VARIATIONAL_BAYES : VI_EXPECTATION_PROPAGATION;
}

vi_status vi_find_implicit_mode(vi_context *cx, const vi_settings *settings, vi_mode_search *search) {
  search->mode = search->start;
  return vi_run_to_mode(cx, search->mode, get_rule(settings), VI_STEP_ALL, &search->laplace.converged);
}

static bool needs_integration(const mixture *parts) {
  const size_t unknown_count = parts->problem->operators.system->local_ranges[VI_OWN_ROWS].all;
  double max_sd = 0;
  for (size_t k = 0; k < parts->lattice.dimensions; k++)
    max_sd = fmax(max_sd, parts->lattice.sd[k]);
  return parts->settings->method != VI_VB && parts->fit->converged && !parts->q->has_no_signal &&
         max_sd >= VI_MIN_INTEGRATED_WEIGHT_SD && unknown_count <= VI_MAX_INTEGRATED_UNKNOWNS;
}

static void save_bound_cavities(const mixture *parts, size_t component, const double *variance) {
  const vi_site_block bounds = parts->problem->base.blocks[VI_OWN_ROWS];
  const vi_component_marginals cavities = parts->fit->posterior.cavities;
  for (size_t j = 0; j < bounds.row_count; j++) {
    const double precision = bounds.sites.precision[j];
    double marginal_variance = variance[j];
    if (!(precision * marginal_variance < MAX_DIRECT_CAVITY_LEVERAGE))
      marginal_variance = bounds.sites.variance[j] / (1 + precision * bounds.sites.variance[j]);
    vi_site_arrays row = vi_offset_sites(bounds.sites, j);
    row.variance = &marginal_variance;
    const vi_cavity cavity = vi_compute_cavity(row, 0, 1);
    VI_AT(cavities.location, component, j) = cavity.mean;
    VI_AT(cavities.variance, component, j) = cavity.variance;
  }
}

static vi_status save_component(vi_context *cx, mixture *parts, size_t component) {
  const vi_implicit_system *system = parts->problem->operators.system;
  const bool is_mixed = parts->capacity > 1;
  vi_implicit_component *saved = &parts->field->components[component];
  vi_variance_query request = vi_make_variance_request(system, parts->settings, component, parts->capacity);
  parts->problem->base.progress = (double)component / (double)parts->capacity;
  VI_TRY(vi_save_implicit_component(cx, parts->problem, &request, is_mixed, &saved->moments, saved->weights));
  parts->errors[component] = request.rms_error;
  parts->worst_errors[component] = request.max_error;
  parts->field->probe_count += request.probe_count;
  parts->dof[component] =
      vi_allreduce_dot(cx, saved->weights[VI_DATA_ROWS].each, saved->moments.row_variance.each,
                       system->operators[VI_DATA_ROWS].rows);
  parts->noises[component].values = parts->q->parameters.values;
  parts->fit->posterior.eta[component] = parts->fit->posterior.noise_variance[component] = 1;
  save_bound_cavities(parts, component, request.variance);
  return VI_OK;
}

static vi_status allocate_posterior(vi_context *cx, mixture *parts) {
  vi_fit *fit = parts->fit;
  parts->noises = VI_NEW(fit->pool, vi_noise_component, parts->capacity);
  VI_TRY(vi_create_implicit_posterior(cx, parts->problem->operators.system, parts->capacity, fit,
                                      &parts->field));
  fit->posterior.noise_models = parts->noises;
  if (vi_has_block(parts->q, VI_OWN_ROWS))
    fit->posterior.cavities = (vi_component_marginals){
        .location = vi_allocate_matrix(fit->pool, parts->capacity, parts->problem->mean.rows),
        .variance = vi_allocate_matrix(fit->pool, parts->capacity, parts->problem->mean.rows)};
  return vi_check_allocation(cx, fit->pool);
}

/* Leaves q at the last node. */
static vi_status fill_lattice(vi_context *cx, mixture *parts) {
  vi_approximation *q = parts->q;
  const bool is_conjugate = q->model->hyperparameters.free_count == parts->lattice.dimensions &&
                            vi_has_exact_sites(q, VI_DATA_ROWS) && vi_has_exact_sites(q, VI_PRIOR_ROWS) &&
                            !vi_has_block(q, VI_OWN_ROWS);
  vi_lattice_node node;
  while (parts->capacity > 1 && vi_propose_lattice_node(&parts->lattice, &node)) {
    VI_TRY(vi_set_theta(cx, q, &node.theta));
    q->problem->stationary_sweeps = 0;
    q->sweep_count = 0;
    for (size_t block = 0; block < VI_ROW_GROUPS; block++)
      if (vi_has_exact_sites(q, block))
        vi_reset_sites(q, block);
    if (!is_conjugate)
      VI_TRY(vi_run_to_mode(cx, q, get_rule(parts->settings), VI_STEP_NOISE, &(bool){}));
    VI_TRY(save_component(cx, parts, parts->lattice.node_count));
    VI_TRY(vi_add_lattice_node(cx, q, node, &parts->lattice));
  }
  return VI_OK;
}

static void set_mixture_weights(const mixture *parts) {
  vi_posterior *posterior = &parts->fit->posterior;
  posterior->component_count = parts->lattice.node_count;
  vi_normalise_lattice(&parts->lattice, posterior->mixture_weight);
  for (size_t n = 0; n < posterior->component_count; n++) {
    parts->fit->dof += posterior->mixture_weight[n] * parts->dof[n];
    parts->field->sd_error = hypot(parts->field->sd_error, posterior->mixture_weight[n] * parts->errors[n]);
    parts->field->max_sd_error =
        hypot(parts->field->max_sd_error, posterior->mixture_weight[n] * parts->worst_errors[n]);
  }
}

/* Antithetic pairs of normal offsets, with exactly this sd. */
static void draw_offsets(size_t coordinate, double sd, vi_matrix offsets) {
  double normals[SAMPLE_SIZE / 2];
  vi_draw_normals(&(vi_random){.family = VI_STREAM_DRAWS, .stream = coordinate}, normals, VI_COUNT(normals));
  const double scale = sd / sqrt(vi_dot(normals, normals, VI_COUNT(normals)) / (SAMPLE_SIZE / 2.0));
  for (size_t i = 0; i < SAMPLE_SIZE; i++)
    VI_AT(offsets, coordinate, i) = (i % 2 ? -scale : scale) * normals[i / 2];
}

/* Each point is a node, by systematic resampling, plus an offset within its cell or from the curvature. */
static vi_status summarise_hyperparameters(vi_context *cx, const mixture *parts, const double *noise_sds) {
  VI_SCRATCH(scratch);
  const vi_weight_lattice *lattice = &parts->lattice;
  const vi_cubature sample = {
      .points = vi_allocate_matrix(&scratch, parts->q->model->hyperparameters.free_count, SAMPLE_SIZE),
      .point_weight = vi_allocate_doubles(&scratch, SAMPLE_SIZE)};
  size_t *nodes = VI_NEW(&scratch, size_t, SAMPLE_SIZE);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_fill_matrix(vi_as_column(sample.point_weight, SAMPLE_SIZE), 1.0 / SAMPLE_SIZE);
  for (size_t k = 0; k < lattice->dimensions; k++)
    draw_offsets(k, parts->capacity > 1 ? lattice->spacing[k] / 3 : fmin(lattice->sd[k], 1), sample.points);
  for (size_t k = lattice->dimensions; k < sample.points.rows; k++)
    draw_offsets(k, noise_sds[k], sample.points);
  vi_resample_systematic(parts->fit->posterior.mixture_weight, lattice->node_count, SAMPLE_SIZE, nodes);
  for (size_t i = 0; i < SAMPLE_SIZE; i++)
    vi_axpy(1, vi_as_column(lattice->nodes[nodes[i]].theta.at, sample.points.rows),
            vi_view_columns(sample.points, i, 1));
  return vi_summarise_hyperparameters(cx, parts->q->model, &sample, parts->settings->level,
                                      parts->settings->method != VI_VB, parts->fit);
}

static vi_status estimate_noise_sds(vi_context *cx, const mixture *parts, double *sds) {
  for (size_t k = parts->lattice.dimensions; k < parts->q->model->hyperparameters.free_count; k++) {
    double curvature;
    VI_TRY(vi_estimate_curvature(cx, parts->q, k, &curvature));
    sds[k] = 1 / sqrt(fmax(curvature, 1));
  }
  return VI_OK;
}

vi_status vi_finish_implicit_fit(vi_context *cx, const vi_mode_search *search, const vi_settings *settings,
                                 vi_fit *fit) {
  VI_SCRATCH(scratch);
  vi_mode_search completed = *search;
  if (!completed.mode)
    VI_TRY(vi_find_implicit_mode(cx, settings, &completed));
  vi_approximation *q = completed.mode;
  mixture *parts = VI_NEW(&scratch, mixture, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  *parts = (mixture){.q = q, .problem = (vi_implicit_problem *)q->problem, .settings = settings, .fit = fit};
  fit->converged = completed.laplace.converged;
  fit->iterations = q->sweep_count;
  fit->sigma = q->parameters.values.typical_sigma;
  VI_TRY(vi_start_weight_lattice(cx, q, &parts->lattice));
  parts->capacity = needs_integration(parts) ? parts->lattice.capacity : 1;
  VI_TRY(allocate_posterior(cx, parts));
  parts->field->has_ep_sites =
      q->is_matched[VI_DATA_ROWS] || (vi_has_exact_sites(q, VI_DATA_ROWS) && settings->method != VI_VB);
  VI_TRY(save_component(cx, parts, 0));
  if (q->has_no_signal)
    vi_warn_of_eta_limit(fit, VI_LIMIT_NO_SIGNAL);
  if (!fit->converged)
    vi_append_warning(fit->pool, &fit->warnings, "not converged after %zu sweeps%s", fit->iterations,
                      (double)fit->iterations >= settings->max_iter ? "; raise --max-iter" : "");
  double noise_sds[VI_MAX_HYPERPARAMETERS] = {};
  VI_TRY(estimate_noise_sds(cx, parts, noise_sds));
  VI_TRY(vi_summarise_state(cx, q, settings->method != VI_VB, fit));
  VI_TRY(fill_lattice(cx, parts));
  set_mixture_weights(parts);
  return summarise_hyperparameters(cx, parts, noise_sds);
}
