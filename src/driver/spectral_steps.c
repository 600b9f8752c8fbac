/* The steps of a fit on the dense and low-rank engines. One factorisation serves every eta and every set of a
 * batch, and is refined until it is accurate at the smallest eta that they need. */
#include "driver/dense_candidate.h"

#include "driver/noise_rule.h"
#include "infer/method.h"

static constexpr int MAX_REFINEMENTS = 50;

typedef struct {
  vi_matrix data; /* whitened, less the prior mean's image */
  vi_projection projection;
  vi_matrix design; /* the image of the basis, if several sets share it */
} batch_state;

static vi_status check_identified(vi_context *cx, const vi_model *model, const vi_standard_form *form) {
  if (form->rank_deficiency == 0 || model->is_min_norm)
    return VI_OK;
  if (model->prior.penalty.rank == 0)
    return VI_INPUT_ERROR(
        cx,
        "H has rank %zu for %zu unknowns, so without a prior the posterior is improper; choose a "
        "prior, or --method lsq for the least norm",
        form->null_image.cols, form->unknown_count);
  return VI_INPUT_ERROR(
      cx,
      "neither the data nor the prior determine %zu of the %zu unpenalised directions (the "
      "prior's null space and the extra columns); try --ends zero, another prior or fewer extra columns",
      form->rank_deficiency, form->rank_deficiency + form->null_image.cols);
}

static bool can_share(const vi_batch *batch, vi_matrix observed) {
  return vi_has_same_missing_rows(batch->workspace->whitening, observed);
}

static vi_status prepare_workspace(vi_context *cx, const vi_batch *batch, vi_matrix observed) {
  vi_workspace *workspace = batch->workspace;
  const vi_model *model = batch->model;
  if (workspace->solver.form && can_share(batch, observed))
    return VI_OK;
  vi_clear_workspace(workspace);
  vi_pool *pool = vi_create_pool(&workspace->owner);
  vi_standard_form *form = VI_NEW(pool, vi_standard_form, 1);
  vi_whitening *whitening = VI_NEW(pool, vi_whitening, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  workspace->whitening = whitening;
  vi_retain_pool(pool, model->pool);
  VI_TRY(vi_create_whitening(cx, pool, observed, model->sigmas, model->covariance, whitening));
  const vi_matrix extra = vi_allocate_matrix(pool, whitening->rows, model->extra.cols);
  vi_whitened_matrix whitened;
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_create_whitened_matrix(cx, pool, model->matrix, whitening, &whitened));
  vi_whiten(whitening, model->extra, 0, extra);
  VI_TRY(vi_create_standard_form(cx, pool, whitened, extra, &model->prior.penalty, form));
  VI_TRY(check_identified(cx, model, form));
  VI_TRY(vi_upload_form(cx, pool, model->device, form));
  workspace->solver = vi_create_factorisation_cache(pool, form, (vi_engine_choice)batch->settings->engine);
  return VI_OK;
}

static vi_status whiten_data(vi_context *cx, const vi_batch *batch, batch_state *state) {
  const vi_whitening *whitening = batch->workspace->whitening;
  const vi_whitened_matrix *whitened = &batch->workspace->solver.form->whitened_matrix;
  vi_pool *pool = vi_create_pool(batch->pool);
  VI_TRY(vi_check_allocation(cx, batch->pool));
  for (size_t set = 0; set < batch->observed.cols; set++)
    vi_retain_pool(batch->solutions[set]->pool, pool);
  state->data = vi_allocate_matrix(pool, whitening->rows, batch->observed.cols);
  const vi_matrix prior_image = vi_allocate_matrix(pool, whitening->rows, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_whiten(whitening, batch->observed, 0, state->data);
  if (!batch->model->prior_mean)
    return VI_OK;
  VI_TRY(vi_apply_whitened_matrix(cx, whitened, vi_as_column(batch->model->prior_mean, whitened->matrix.cols),
                                  prior_image));
  for (size_t set = 0; set < state->data.cols; set++)
    vi_axpy(-1, prior_image, vi_view_columns(state->data, set, 1));
  return VI_OK;
}

static vi_status create_conjugate_model(vi_context *cx, vi_pool *pool, const vi_batch *batch, size_t set,
                                        vi_conjugate_model *conjugate) {
  const batch_state *state = batch->state;
  const double *data = vi_get_column(state->data, set);
  const vi_hyperpriors hyper = vi_approximate_by_gaussian(&batch->hyper);
  return vi_create_conjugate_model(cx, pool, &state->projection, set, &hyper,
                                   vi_dot(data, data, state->data.rows), batch->workspace->whitening->log_det,
                                   conjugate);
}

static vi_status fit_set(vi_context *cx, void *user, size_t set) {
  VI_SCRATCH(scratch);
  const vi_batch *batch = user;
  const batch_state *state = batch->state;
  vi_solution *solution = batch->solutions[set];
  vi_conjugate_model conjugate;
  VI_TRY(create_conjugate_model(cx, &scratch, batch, set, &conjugate));
  vi_start_solution(batch, batch->workspace->whitening, vi_get_column(state->data, set), solution->pool,
                    solution);
  VI_TRY(vi_fit_gaussian(cx, &conjugate, batch->settings, &solution->fit));
  const vi_reduced_problem *data = &conjugate.data;
  const double penalised_squares =
      vi_dot(data->rotated_data, data->rotated_data, data->core->size) + data->squared_residual;
  vi_finish_conjugate_fit(batch, &conjugate,
                          penalised_squares <= VI_EXACT_NULL_FIT_RATIO * conjugate.squared_data_norm,
                          solution);
  return VI_OK;
}

static vi_status fit_conjugate(vi_context *cx, vi_batch *batch) {
  batch_state *state = batch->state = VI_NEW(batch->pool, batch_state, 1);
  VI_TRY(vi_check_allocation(cx, batch->pool));
  VI_TRY(whiten_data(cx, batch, state));
  double eta = batch->hyper.has_weight && !isnan(batch->hyper.eta) ? batch->hyper.eta : INFINITY;
  for (int round = 0; round < MAX_REFINEMENTS; round++) {
    VI_SCRATCH(projection_owner);
    VI_TRY(vi_report_progress(cx, "factoring", 0));
    VI_TRY(vi_project_data(cx, &projection_owner, &batch->workspace->solver, eta, state->data,
                           &state->projection));
    VI_TRY(vi_run_parallel_tasks(cx, state->data.cols, fit_set, batch));
    for (size_t set = 0; set < state->data.cols; set++)
      eta = fmin(eta, batch->solutions[set]->fit.min_required_eta);
    if (eta < state->projection.spectrum->min_accurate_eta)
      continue;
    for (size_t set = 0; set < state->data.cols; set++)
      vi_retain_pool(batch->solutions[set]->pool, state->projection.pool);
    return VI_OK;
  }
  return VI_FAIL(cx, VI_ERROR_NUMERIC, "the factorisation is not accurate at eta = %.3g after %d refinements",
                 eta, MAX_REFINEMENTS);
}

static bool is_noise_open(vi_noise_plan plan) {
  return plan.family == VI_NOISE_AUTO || plan.correlation != VI_WHITE;
}

static vi_status screen_set(vi_context *cx, void *user, size_t set) {
  const vi_batch *batch = user;
  const batch_state *state = batch->state;
  const vi_bidiagonalisation *spectrum = state->projection.spectrum;
  vi_solution *solution = batch->solutions[set];
  vi_fit *fit = &solution->fit;
  vi_screen *screen = &batch->screens[set];
  if (solution->noise_free || state->data.rows < spectrum->form->null_image.cols + VI_MIN_SCREENED_ROWS)
    return VI_OK;
  double serial_z_score;
  VI_TRY(vi_compute_gaussian_residuals(cx, solution->pool, &fit->posterior, state->design, solution->data,
                                       &fit->residuals, &serial_z_score));
  if (batch->plan.family == VI_NOISE_AUTO)
    VI_TRY(vi_suspect_heavy_tails(cx, &fit->residuals, fit->dof, &screen->is_non_normal));
  /* A fit with many degrees of freedom can absorb correlation, and leave residuals that look white. */
  const double row_count = (double)state->data.rows;
  const bool may_be_absorbed =
      fit->dof > VI_ABSORBING_DOF_FRACTION * row_count &&
      row_count * vi_square((double)spectrum->basis.cols) < VI_MAX_SPECULATIVE_SCAN_COST;
  screen->is_correlated =
      batch->plan.correlation == VI_MAYBE_AR1 && (serial_z_score > VI_SERIAL_Z_SCORE || may_be_absorbed);
  screen->rho = isfinite(serial_z_score) ? serial_z_score / sqrt(row_count) : 0;
  if (batch->plan.family == VI_NOISE_AUTO && !vi_needs_sites(batch->model, batch->plan, *screen))
    vi_append_warning(solution->pool, &solution->reasons, "%s",
                      vi_explain_gaussian_noise(batch->plan.correlation == VI_MAYBE_AR1));
  return VI_OK;
}

static vi_status screen_residuals(vi_context *cx, vi_batch *batch) {
  VI_SCRATCH(scratch);
  batch_state *state = batch->state;
  if (!is_noise_open(batch->plan))
    return VI_OK;
  if (state->data.cols > 1) {
    state->design = vi_allocate_matrix(&scratch, state->data.rows, state->projection.spectrum->basis.cols);
    VI_TRY(vi_check_allocation(cx, &scratch));
    VI_TRY(vi_compute_basis_image(cx, state->projection.spectrum, (vi_matrix){}, state->design));
  }
  return vi_run_parallel_tasks(cx, state->data.cols, screen_set, batch);
}

static vi_status start_site_fit(vi_context *cx, size_t set, vi_site_fit *fit) {
  vi_conjugate_model *conjugate = VI_NEW(fit->pool, vi_conjugate_model, 1);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  fit->conjugate = conjugate;
  fit->form = fit->batch->workspace->solver.form;
  return create_conjugate_model(cx, fit->pool, fit->batch, set, conjugate);
}

static vi_status finish_set(vi_context *cx, const vi_batch *batch, size_t set) {
  vi_solution *solution = batch->solutions[set];
  const size_t rank_deficiency = batch->workspace->solver.form->rank_deficiency;
  if (vi_has_prior_factors(batch->model) && batch->settings->engine == VI_ENGINE_LOWRANK)
    vi_append_warning(
        solution->pool, &solution->reasons,
        "bounds, tv, sparse and several penalties act on every unknown, so lowrank served only the first "
        "fit");
  if (rank_deficiency > 0)
    vi_append_warning(
        solution->pool, &solution->fit.warnings,
        "H is rank deficient by %zu: this is the solution of least norm, and its error bars leave out the "
        "directions that the data do not determine",
        rank_deficiency);
  return vi_check_allocation(cx, solution->pool);
}

const vi_fit_steps vi_spectral_steps = {.solver = &vi_dense_solver,
                                        .prepare = prepare_workspace,
                                        .can_share = can_share,
                                        .fit_conjugate = fit_conjugate,
                                        .screen_residuals = screen_residuals,
                                        .start_site_fit = start_site_fit,
                                        .fit_candidate = vi_fit_dense_candidate,
                                        .finish = finish_set};
