/* The sequence of a linear fit on every engine: the conjugate model in closed form, tests of its residuals,
 * sites where the model or the residuals need them, and MCMC if it is asked for. */
#include "driver/fit.h"

#include "driver/adaptive_prior.h"
#include "driver/bounds.h"
#include "driver/field_prior.h"
#include "driver/image_fit.h"
#include "driver/model_selection.h"
#include "driver/sampling.h"
#include "driver/scale_selection.h"
#include "driver/scale_tests.h"
#include "infer/method.h"

void vi_clear_workspace(vi_workspace *workspace) {
  vi_clear_factorisation_cache(&workspace->solver);
  vi_clear_pool(&workspace->owner);
  *workspace = (vi_workspace){};
}

void vi_start_solution(const vi_batch *batch, const vi_whitening *whitening, const double *data,
                       vi_pool *fit_pool, vi_solution *solution) {
  *solution = (vi_solution){.pool = solution->pool,
                            .model = batch->model,
                            .whitening = whitening,
                            .data = data,
                            .background = batch->settings->background,
                            .family = VI_NOISE_GAUSSIAN,
                            .offset = batch->model->prior_mean,
                            .fit = vi_init_fit(fit_pool),
                            .pareto_k = NAN};
}

static bool are_data_zero(const vi_conjugate_model *conjugate) {
  return conjugate->squared_data_norm < 1e-140;
}

void vi_finish_conjugate_fit(const vi_batch *batch, const vi_conjugate_model *conjugate, bool fits_null_space,
                             vi_solution *solution) {
  vi_fit *fit = &solution->fit;
  fit->groups.count = 1;
  fit->noise = vi_make_noise_model(batch->settings, &conjugate->hyperpriors, (size_t)conjugate->rank,
                                   &fit->groups, VI_NOISE_GAUSSIAN, false);
  const double noise_energy = vi_square(fit->sigma) * conjugate->row_count;
  solution->noise_free =
      fits_null_space || !(noise_energy > VI_NOISE_FREE_RATIO * conjugate->squared_data_norm);
  if (!solution->noise_free || !isnan(conjugate->hyperpriors.tau) || isnan(fit->sigma))
    return;
  const char *description = fits_null_space ? "fitted exactly by the unpenalised unknowns" : "free of noise";
  vi_append_warning(fit->pool, &fit->warnings, "the data are %s, so the error bars reflect rounding alone",
                    are_data_zero(conjugate) ? "all zero" : description);
}

/* Data of zeros give a free sigma no scale. The prior mean is then the answer, if it is within the bounds. */
static bool is_trivial(const vi_context *cx, const vi_site_fit *fit) {
  const vi_model *model = fit->batch->model;
  bool is_outside = false;
  for (size_t j = 0; model->bounds.low && j < model->matrix.cols + model->extra.cols; j++)
    is_outside = is_outside || model->bounds.shifted_low[j] > 0 || model->bounds.shifted_high[j] < 0;
  return are_data_zero(fit->conjugate) && isnan(fit->conjugate->hyperpriors.tau) &&
         vi_has_free_scale(vi_get_likelihood(fit->batch->plan.family)) &&
         vi_allreduce_max(cx, is_outside) == 0;
}

/* Sets take turns here, because each may refine the shared factorisation. Even a small one now has enough
 * work for all threads. */
static vi_status refit_set(vi_context *cx, const vi_batch *batch, size_t set) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(batch->settings->method == VI_MCMC ? 1 : cx->max_threads);
  vi_site_fit fit = {.batch = batch,
                     .pool = &scratch,
                     .solution = batch->solutions[set],
                     .observed = vi_view_columns(batch->observed, set, 1)};
  VI_TRY(batch->steps->start_site_fit(cx, set, &fit));
  if (is_trivial(cx, &fit))
    return VI_OK;
  if (!vi_get_method(batch->settings)->sites)
    return vi_fit_bounded_point(cx, &fit);
  /* The limits of several weights come from the conjugate fit, whose notes the site fit replaces. */
  const bool has_arbitrary_limits =
      vi_has_several_weights(batch->hyper.prior) && fit.solution->fit.has_no_signal;
  VI_TRY(vi_select_and_fit_model(cx, &fit, batch->screens[set]));
  if (has_arbitrary_limits)
    vi_append_warning(
        fit.solution->pool, &fit.solution->fit.warnings,
        "no signal was found beyond the penalties' null space with one common weight, so the limits of "
        "the weights determine the error bars, which may be far too narrow");
  return vi_check_allocation(cx, fit.solution->pool);
}

static vi_status screen_scale(vi_context *cx, void *state, size_t set) {
  const vi_batch *batch = state;
  vi_solution *solution = batch->solutions[set];
  const vi_residual_source source = {.data = vi_view_columns(batch->observed, set, 1),
                                     .background = batch->settings->background,
                                     .offset = batch->model->data_offset,
                                     .whitening = solution->whitening,
                                     .residuals = &solution->fit.residuals,
                                     .sigma = solution->fit.sigma};
  if (source.residuals->global_count == 0 || solution->noise_free)
    return VI_OK;
  return vi_suspect_varying_scale(cx, batch->model, batch->settings, source, &solution->is_provisional);
}

static vi_status fit_batch(vi_context *cx, vi_batch *batch) {
  VI_TRY(batch->steps->fit_conjugate(cx, batch));
  VI_TRY(batch->steps->screen_residuals(cx, batch));
  if (batch->settings->screens_scale && batch->plan.family == VI_NOISE_AUTO)
    VI_TRY(vi_run_parallel_tasks(cx, batch->observed.cols, screen_scale, batch));
  for (size_t set = 0; set < batch->observed.cols; set++) {
    vi_solution *solution = batch->solutions[set];
    if (!solution->is_provisional && vi_needs_sites(batch->model, batch->plan, batch->screens[set]))
      VI_TRY(refit_set(cx, batch, set));
    if (batch->settings->method == VI_MCMC && !solution->is_provisional && !solution->fit.chains)
      VI_TRY(vi_sample_conjugate(cx, batch->settings, solution));
    VI_TRY(batch->steps->finish(cx, batch, set));
    VI_TRY(vi_add_common_warnings(cx, vi_view_columns(batch->observed, set, 1), &batch->hyper, solution));
  }
  return VI_OK;
}

static vi_status prefix_set_number(vi_context *cx, vi_status status, vi_matrix data, size_t set) {
  return data.cols > 1 ? vi_prefix_error(cx, status, "data set %zu", set + 1) : status;
}

static size_t find_batch_members(const vi_batch *batch, vi_matrix data, vi_solution *const *solutions,
                                 size_t first, size_t *members) {
  size_t count = 0;
  members[count++] = first;
  if (!batch->steps->can_share || first + 1 == data.cols)
    return count;
  const bool is_complete = !isnan(vi_compute_max_abs(data));
  for (size_t set = first + 1; set < data.cols; set++)
    if (!solutions[set]->model &&
        (is_complete || batch->steps->can_share(batch, vi_view_columns(data, set, 1))))
      members[count++] = set;
  return count;
}

/* Fits the set `first`, with all unsolved ones that can share its factorisation. */
static vi_status fit_next_batch(vi_context *cx, vi_batch batch, vi_matrix data, vi_solution *const *solutions,
                                size_t first) {
  VI_SCRATCH(scratch);
  size_t *members = VI_NEW(&scratch, size_t, data.cols - first);
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (batch.steps->prepare)
    VI_TRY(prefix_set_number(cx, batch.steps->prepare(cx, &batch, vi_view_columns(data, first, 1)), data,
                             first));
  const size_t count = find_batch_members(&batch, data, solutions, first, members);
  const double background = batch.settings->background;
  const bool is_copied = members[count - 1] - first + 1 != count || background != 0;
  batch.pool = &scratch;
  batch.observed =
      is_copied ? vi_allocate_matrix(&scratch, data.rows, count) : vi_view_columns(data, first, count);
  batch.solutions = VI_NEW(&scratch, vi_solution *, count);
  batch.screens = VI_NEW(&scratch, vi_screen, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t k = 0; k < count; k++) {
    batch.solutions[k] = solutions[members[k]];
    for (size_t i = 0; is_copied && i < data.rows; i++)
      VI_AT(batch.observed, i, k) = VI_AT(data, i, members[k]) - background;
  }
  const vi_status status = fit_batch(cx, &batch);
  return count == 1 ? prefix_set_number(cx, status, data, first) : status;
}

vi_status vi_fit_linear_sets(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                             const vi_settings *settings, vi_matrix data, vi_solution *const *solutions) {
  VI_USE_C_LOCALE();
  vi_batch batch = {.steps = model->system ? &vi_implicit_steps : &vi_spectral_steps,
                    .model = model,
                    .settings = settings,
                    .workspace = workspace};
  VI_TRY(vi_plan_noise(cx, model, settings, &batch.plan));
  VI_TRY(vi_resolve_hyperpriors(cx, settings, &model->prior, &batch.hyper));
  for (size_t first = 0; first < data.cols; first++)
    if (!solutions[first]->model)
      VI_TRY(fit_next_batch(cx, batch, data, solutions, first));
  return VI_OK;
}

vi_status vi_fit_data_sets(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                           const vi_settings *settings, vi_matrix data, vi_solution *const *solutions) {
  if (model->image)
    return vi_fit_images(cx, model, settings, data, solutions);
  return vi_fit_scale_models(cx, workspace, model, settings, data, solutions);
}

vi_status vi_fit_with_given_sigmas(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                                   const vi_settings *settings, vi_matrix data,
                                   vi_solution *const *solutions) {
  if (vi_has_field_prior(model))
    return vi_fit_field_priors(cx, model, settings, data, solutions);
  if (model->prior_choice != VI_PRIOR_SINGLE_PENALTY)
    return vi_fit_adaptive_priors(cx, workspace, model, settings, data, solutions);
  return vi_drive_single_penalty(cx, workspace, model, settings, data, solutions);
}

vi_status vi_drive_single_penalty(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                                  const vi_settings *settings, vi_matrix data,
                                  vi_solution *const *solutions) {
  if (!model->nonlinear)
    return vi_fit_linear_sets(cx, workspace, model, settings, data, solutions);
  for (size_t set = 0; set < data.cols; set++) {
    const vi_status status =
        vi_fit_nonlinear_set(cx, model, settings, vi_view_columns(data, set, 1), solutions[set]);
    VI_TRY(prefix_set_number(cx, status, data, set));
  }
  return VI_OK;
}
