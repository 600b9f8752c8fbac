/* The steps of a fit on the Fourier, sparse and Krylov engines. A batch is one data set. The engines keep all
 * the rows of H, and give a missing one no weight. */
#include "driver/steps.h"

#include "base/simd.h"
#include "driver/solution.h"
#include "engine/implicit_problem.h"
#include "infer/conjugate/evidence_interpolant.h"
#include "infer/implicit_fit.h"
#include "infer/posterior/implicit_components.h"
#include "infer/site_iteration.h"
#include "infer/site_updates.h"
#include "model/factor/bound.h"

typedef struct {
  vi_implicit_system system;
  vi_implicit_tikhonov conjugate_problem;
  const vi_conjugate_model *conjugate;
  vi_pool *conjugate_pool; /* its owner, which is cleared as soon as sites replace the conjugate fit */
  bool is_screened;        /* the residuals say something of the noise */
} batch_state;

typedef struct {
  vi_conjugate_model conjugate; /* a copy that outlives its fit; its sampled terms do not */
  vi_site_model model;
  vi_approximation *q;
  vi_bound_rows bound_rows;
} site_state;

/* ---- The conjugate fit ---- */

static vi_status subtract_prior_image(vi_context *cx, const vi_batch *batch, vi_matrix data) {
  const vi_model *model = batch->model;
  const vi_matrix observed = batch->observed;
  if (model->prior_mean)
    VI_TRY(vi_apply_operator(cx, &model->system->operators[VI_DATA_ROWS],
                             vi_as_column(model->prior_mean, model->matrix.cols), data));
  VI_FOR_EACH(i, data.rows,
              const double value = VI_AT(observed, i, 0) - (model->prior_mean ? data.values[i] : 0);
              data.values[i] = isnan(value) ? 0 : value);
  return VI_OK;
}

static vi_status whiten_data(vi_context *cx, const vi_batch *batch, batch_state *state) {
  vi_solution *solution = batch->solutions[0];
  vi_pool *pool = solution->pool;
  vi_whitening *whitening = VI_NEW(pool, vi_whitening, 1);
  const vi_matrix data = vi_allocate_matrix(pool, batch->observed.rows, 1);
  vi_pool *fit_pool = vi_create_pool(state->conjugate_pool);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_check_allocation(cx, state->conjugate_pool));
  VI_TRY(vi_create_whitening(cx, pool, batch->observed, batch->model->sigmas, (vi_matrix){}, whitening));
  const bool has_row_weights = vi_allreduce_max(cx, !vi_is_identity_whitening(whitening)) != 0;
  double *row_weights = has_row_weights ? VI_NEW(pool, double, data.rows) : nullptr;
  const vi_matrix whitened = has_row_weights ? vi_allocate_matrix(pool, whitening->rows, 1) : data;
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(subtract_prior_image(cx, batch, data));
  for (size_t i = 0; row_weights && i < whitening->rows; i++)
    row_weights[vi_get_source_row(whitening, i)] = whitening->scale ? vi_square(whitening->scale[i]) : 1;
  vi_whiten(whitening, data, 0, whitened);
  double squares = 0;
  VI_PARALLEL_SUM(i, whitened.rows, squares += vi_square(whitened.values[i]), squares);
  double sums[] = {(double)whitened.rows, squares};
  vi_allreduce_sum(cx, sums, 2);
  state->conjugate_problem = (vi_implicit_tikhonov){
      .system = &state->system,
      .data = data.values,
      .row_weights = row_weights,
      .row_count = sums[0],
      .data_sum_of_squares = sums[1],
      .seed = (uint64_t)batch->settings->seed,
      .iteration_limit_factor =
          state->system.has_fallback ? VI_EFFORT_WITH_FALLBACK : fmax(batch->settings->max_iter / 10000, 1)};
  vi_start_solution(batch, whitening, whitened.values, fit_pool, solution);
  return VI_OK;
}

/* The data can need a precision for each row where the model does not. The Fourier engine's transform then
 * becomes the preconditioner of the Krylov engine. */
static void require_row_weights(vi_implicit_system *system) {
  if (system->engine == &vi_fourier_engine)
    system->engine = &vi_krylov_engine;
}

/* True if the evidence still rises at the lowest eta that the engine can reach. */
static bool is_eta_unreachable(const vi_batch *batch) {
  const batch_state *state = batch->state;
  const vi_terms_interpolant *sampled = state->conjugate->interpolant;
  const double log_eta = log(batch->solutions[0]->fit.posterior.eta[0]);
  return state->system.engine != &vi_fourier_engine && isnan(batch->hyper.eta) &&
         !sampled->is_extensible[0] && !state->conjugate->is_exact_fit_at_min_eta &&
         log_eta < sampled->log_eta_range[0] + VI_REACHABLE_ETA_MARGIN;
}

static vi_status fit_conjugate(vi_context *cx, vi_batch *batch) {
  VI_SCRATCH(workspace);
  vi_solution *solution = batch->solutions[0];
  batch_state *state = batch->state = VI_NEW(batch->pool, batch_state, 1);
  vi_pool *conjugate_pool = vi_create_pool(batch->pool);
  VI_TRY(vi_check_allocation(cx, batch->pool));
  *state = (batch_state){.system = *batch->model->system, .conjugate_pool = conjugate_pool};
  VI_TRY(whiten_data(cx, batch, state));
  if (state->conjugate_problem.row_weights && batch->settings->engine == VI_ENGINE_FOURIER)
    return VI_INPUT_ERROR(cx, "the fourier engine takes no missing data and no sigmas; use --engine krylov");
  if (state->conjugate_problem.row_weights)
    require_row_weights(&state->system);
  const bool is_only_start = vi_needs_sites(batch->model, batch->plan, (vi_screen){});
  const vi_hyperpriors hyper = vi_approximate_by_gaussian(&batch->hyper);
  vi_settings settings = *batch->settings;
  if (is_only_start)
    settings.method = VI_REFINED;
  const bool sets_limits =
      vi_has_several_weights(batch->hyper.prior) && batch->model->matrix.cols <= VI_MAX_INTEGRATED_UNKNOWNS;
  state->conjugate_problem.pool = &workspace;
  VI_TRY(vi_fit_interpolated_evidence(cx, &state->conjugate_problem, &hyper, solution->whitening->log_det,
                                      &settings, &state->conjugate, &solution->fit));
  VI_TRY(vi_build_implicit_posterior(cx, &state->conjugate_problem, &settings, is_only_start && !sets_limits,
                                     &solution->fit));
  state->conjugate_problem.pool = nullptr;
  vi_finish_conjugate_fit(batch, state->conjugate, false, solution);
  solution->needs_dense = is_eta_unreachable(batch);
  if (solution->needs_dense && !isnan(batch->hyper.tau))
    return vi_report_solver_breakdown(cx, &state->system);
  return vi_check_allocation(cx, solution->fit.pool);
}

/* The residuals also start the sites, and on several ranks they cannot be computed later. */
static vi_status screen_residuals(vi_context *cx, vi_batch *batch) {
  batch_state *state = batch->state;
  vi_solution *solution = batch->solutions[0];
  solution->is_selected_by_tests = batch->plan.family == VI_NOISE_AUTO;
  if (solution->is_selected_by_tests || cx->allreduce ||
      vi_needs_sites(batch->model, batch->plan, (vi_screen){}))
    VI_TRY(vi_compute_residuals(cx, solution));
  state->is_screened = !solution->noise_free && !solution->needs_dense &&
                       solution->fit.dof < VI_MAX_SCREENED_DOF_FRACTION * state->conjugate_problem.row_count;
  batch->screens->is_non_normal =
      solution->is_selected_by_tests && state->is_screened &&
      vi_residuals_reject_gaussian(cx, batch->settings, &solution->fit.residuals, isnan(batch->hyper.tau));
  return VI_OK;
}

/* ---- Sites ---- */

/* Least squares within bounds needs only the whitened H, which a kernel or a small problem has. */
static vi_status create_bounded_form(vi_context *cx, vi_site_fit *fit) {
  const vi_model *model = fit->batch->model;
  const vi_whitening *whitening = fit->solution->whitening;
  const bool is_affordable =
      model->is_distribution || (double)model->matrix.cols <= VI_DENSE_BREAK_EVEN_UNKNOWNS;
  if (!model->bounds.low || !model->matrix.values || !is_affordable)
    return VI_OK;
  vi_standard_form *form = VI_NEW(fit->pool, vi_standard_form, 1);
  const vi_matrix extra = vi_allocate_matrix(fit->pool, whitening->rows, model->extra.cols);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  *form = (vi_standard_form){.extra = extra,
                             .penalty = &model->prior.penalty,
                             .rows = whitening->rows,
                             .unknown_count = model->matrix.cols + extra.cols};
  vi_whiten(whitening, model->extra, 0, extra);
  fit->form = form;
  return vi_create_whitened_matrix(cx, fit->pool, model->matrix, whitening, &form->whitened_matrix);
}

static vi_status start_site_fit(vi_context *cx, size_t, vi_site_fit *fit) {
  const batch_state *batch = fit->batch->state;
  site_state *state = fit->state = VI_NEW(fit->pool, site_state, 1);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  state->conjugate = *batch->conjugate;
  fit->conjugate = &state->conjugate;
  return create_bounded_form(cx, fit);
}

static vi_status set_values(vi_context *cx, site_state *state, const vi_hyperparameter_values *values) {
  const vi_theta theta = vi_compute_theta(&state->model.noise, &state->model.hyperparameters, values);
  state->q->problem->stationary_sweeps = 0;
  VI_TRY(vi_set_theta(cx, state->q, &theta));
  vi_reset_sites(state->q, VI_DATA_ROWS);
  return VI_OK;
}

/* Takes the mean and the marginals of the conjugate fit, and frees that. */
static vi_status replace_conjugate_fit(vi_context *cx, const vi_site_fit *fit, site_state *state,
                                       vi_hyperparameter_values *values) {
  batch_state *batch = fit->batch->state;
  vi_solution *solution = fit->solution;
  const vi_fit *conjugate = &solution->fit;
  require_row_weights(&batch->system);
  const vi_implicit_operators operators = {.system = &batch->system,
                                           .whitening = solution->whitening,
                                           .data = batch->conjugate_problem.data,
                                           .seed = batch->conjugate_problem.seed,
                                           .result_pool = solution->pool};
  state->q = VI_NEW(fit->pool, vi_approximation, 1);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  state->q->model = &state->model;
  VI_TRY(vi_implicit_solver.create(cx, fit->pool, &operators, &state->q->problem));
  const vi_implicit_problem *problem = (vi_implicit_problem *)state->q->problem;
  const vi_site_block data = vi_get_data_block(state->q);
  vi_compute_implicit_moments(&conjugate->posterior, problem->mean.rows, problem->mean.values,
                              problem->step.values);
  for (size_t i = 0; i < data.row_count; i++) {
    const double cavity_ratio = conjugate->residuals.prediction_variance[i];
    data.sites.residual[i] = conjugate->residuals.loo_residual[i] / (1 + cavity_ratio);
    data.sites.variance[i] = vi_square(conjugate->sigma) * cavity_ratio / (1 + cavity_ratio);
  }
  const double eta = conjugate->posterior.eta[vi_find_modal_component(&conjugate->posterior)];
  *values = vi_make_conjugate_values(eta, 1 / vi_square(fmax(conjugate->sigma, state->model.min_sigma)));
  for (size_t group = 0; group < state->model.groups.count; group++)
    values->sigma[group] = values->typical_sigma;
  vi_clear_pool(batch->conjugate_pool);
  solution->fit = vi_init_fit(solution->pool);
  return VI_OK;
}

/* The coarse fits that select the noise leave out the bounds, and approximate the prior by a Gaussian. */
static vi_status make_unconstrained_model(vi_context *cx, const vi_site_fit *fit, vi_noise_choice family) {
  vi_site_fit unconstrained = *fit;
  unconstrained.is_constrained = false;
  unconstrained.hyper = vi_approximate_by_gaussian(&fit->hyper);
  return vi_make_site_model(cx, &unconstrained, family, false, &((site_state *)fit->state)->model);
}

static vi_status fit_symmetric(vi_context *cx, vi_site_fit *fit, vi_noise_choice family) {
  site_state *state = fit->state;
  vi_hyperparameter_values values;
  VI_TRY(make_unconstrained_model(cx, fit, family));
  if (state->q)
    values = state->q->parameters.values;
  else
    VI_TRY(replace_conjugate_fit(cx, fit, state, &values));
  values.nu = 4;
  VI_TRY(set_values(cx, state, &values));
  const bool differs_from_conjugate = family != VI_NOISE_GAUSSIAN || state->model.groups.count > 1;
  return differs_from_conjugate ? vi_run_coarse_vb(cx, state->q) : VI_OK;
}

/* The evidence is stationary at alpha = 0, so the skewness starts at the residuals' own. */
static vi_status fit_skewed(vi_context *cx, vi_site_fit *fit, vi_noise_choice family) {
  site_state *state = fit->state;
  vi_skewness_test test;
  VI_TRY(vi_test_skewness(cx, fit->batch->settings, state->q, family, &test));
  vi_hyperparameter_values values = state->q->parameters.values;
  values.alpha = test.alpha;
  for (size_t group = 0; group < state->model.groups.count; group++)
    values.sigma[group] *= test.sigma_ratio;
  VI_TRY(make_unconstrained_model(cx, fit, family));
  VI_TRY(set_values(cx, state, &values));
  return vi_run_coarse_vb(cx, state->q);
}

static vi_status add_constraints(vi_context *cx, vi_site_fit *fit, vi_noise_choice family) {
  site_state *state = fit->state;
  const vi_model *model = fit->batch->model;
  vi_implicit_problem *problem = (vi_implicit_problem *)state->q->problem;
  vi_hyperparameter_values values = state->q->parameters.values;
  const bool keeps_weights = vi_has_block(state->q, VI_PRIOR_ROWS);
  VI_TRY(vi_make_site_model(cx, fit, family, false, &state->model));
  if (model->bounds.low) {
    state->bound_rows.bounds = &model->bounds;
    state->model.factors[VI_OWN_ROWS] = (vi_factor){.ops = &vi_bound_factor, .constants = &state->bound_rows};
    if (!problem->weights[VI_OWN_ROWS])
      VI_TRY(vi_add_implicit_block(cx, problem, VI_OWN_ROWS, 0, false));
  }
  const bool is_exact = vi_has_exact_sites(state->q, VI_PRIOR_ROWS);
  if (model->prior.ops && !keeps_weights) {
    VI_TRY(vi_add_implicit_block(cx, problem, VI_PRIOR_ROWS, values.lambda, is_exact));
    values.lambda = vi_convert_to_lambda(&fit->hyper, values.lambda);
  }
  VI_TRY(set_values(cx, state, &values));
  if (is_exact)
    vi_reset_sites(state->q, VI_PRIOR_ROWS);
  return VI_OK;
}

static bool has_family(const site_state *state, vi_noise_choice family) {
  return state->q && state->model.noise.family == family;
}

static vi_status fit_candidate(vi_context *cx, vi_site_fit *fit, vi_candidate_request request,
                               vi_mode_search *search) {
  site_state *state = fit->state;
  const vi_likelihood *likelihood = vi_get_likelihood(request.family);
  const vi_noise_choice symmetric = likelihood->is_skewed ? likelihood->symmetric_family : request.family;
  if (!has_family(state, request.family) && !has_family(state, symmetric))
    VI_TRY(fit_symmetric(cx, fit, symmetric));
  if (!has_family(state, request.family))
    VI_TRY(fit_skewed(cx, fit, request.family));
  *search = (vi_mode_search){.start = state->q, .log_evidence = NAN};
  if (!fit->is_constrained)
    return VI_OK;
  if (!fit->form && !(fit->reference_sigma > 0))
    fit->reference_sigma = state->q->parameters.values.typical_sigma;
  VI_TRY(add_constraints(cx, fit, request.family));
  return vi_find_implicit_mode(cx, fit->batch->settings, search);
}

/* ---- Notes ---- */

/* A fit makes neighbouring residuals differ, so agreement of their signs indicates correlated noise. */
static void test_sign_agreement(const vi_context *cx, const batch_state *state, vi_solution *solution) {
  const vi_residuals *residuals = &solution->fit.residuals;
  const double *z_score = residuals->z_score;
  const double row_count = state->conjugate_problem.row_count;
  double agreement = 0;
  VI_PARALLEL_SUM(i, vi_max(residuals->count, 1) - 1, agreement += z_score[i] * z_score[i + 1] > 0 ? 1 : -1,
                  agreement);
  vi_allreduce_sum(cx, &agreement, 1);
  const double threshold =
      VI_SIGN_AGREEMENT_FRACTION * row_count + VI_SIGN_AGREEMENT_Z_SCORE * sqrt(row_count);
  solution->needs_dense = agreement > threshold && !vi_get_likelihood(solution->family)->is_skewed;
  if (solution->needs_dense)
    vi_append_warning(
        solution->pool, &solution->fit.warnings,
        "neighbouring residuals are correlated, which the %s engine does not allow for, so the solution "
        "is noisier than it need be, and its error bars are rough; a wrong H leaves the same pattern",
        state->system.engine->name);
}

/* A flexible fit of a blurred series absorbs most of a correlation, which the dense engine's evidence finds.
 */
static bool may_absorb_correlation(const vi_context *cx, const batch_state *state,
                                   const vi_solution *solution) {
  const vi_model *model = solution->model;
  if (!state->system.has_fallback || !model->convolved || model->grid.axis_count > 1)
    return false;
  const double threshold = VI_SIGN_AGREEMENT_Z_SCORE / sqrt(state->conjugate_problem.row_count);
  return vi_estimate_noise_correlation(cx, &solution->fit.residuals, solution->fit.dof) >
         fmax(threshold, VI_SIGN_AGREEMENT_FRACTION);
}

static void note_approximations(vi_solution *solution) {
  const vi_posterior *posterior = &solution->fit.posterior;
  const vi_implicit_posterior *field = posterior->implicit;
  if (posterior->noise_models)
    vi_append_warning(solution->pool, &solution->reasons,
                      "the posterior is approximate: its sites are %s, and %s at their mode",
                      field->has_ep_sites ? "matched to moments, with no negative weight" : "mean-field ones",
                      posterior->component_count > 1 ? "the noise's hyperparameters are"
                                                     : "the hyperparameters are");
  if (field->probe_count > 0)
    vi_append_warning(
        solution->pool, &solution->reasons,
        "the sds are sampled, from %zu perturbed solves: their Monte Carlo error is typically %.1f%%, "
        "and at most %.0f%%; --draws sets the number",
        field->probe_count, 100 * field->sd_error, ceil(100 * field->max_sd_error));
}

static vi_status finish_set(vi_context *cx, const vi_batch *batch, size_t) {
  const batch_state *state = batch->state;
  vi_solution *solution = batch->solutions[0];
  if (solution->fit.pool != solution->pool)
    vi_retain_pool(solution->pool, solution->fit.pool);
  if (solution->is_selected_by_tests && solution->family == VI_NOISE_GAUSSIAN)
    vi_append_warning(solution->pool, &solution->reasons, "gaussian noise: the residuals %s",
                      state->is_screened ? "are near enough to normal" : "say nothing of its distribution");
  if (batch->plan.correlation == VI_MAYBE_AR1 && state->is_screened) {
    test_sign_agreement(cx, state, solution);
    solution->needs_dense = solution->needs_dense || may_absorb_correlation(cx, state, solution);
  }
  note_approximations(solution);
  return vi_check_allocation(cx, solution->pool);
}

const vi_fit_steps vi_implicit_steps = {.solver = &vi_implicit_solver,
                                        .fit_conjugate = fit_conjugate,
                                        .screen_residuals = screen_residuals,
                                        .start_site_fit = start_site_fit,
                                        .fit_candidate = fit_candidate,
                                        .finish = finish_set};
