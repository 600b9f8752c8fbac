#include "driver/solution.h"

#include "infer/posterior/ensemble.h"
#include <math.h>

void vi_fix_noise_model(const vi_solution *solution, vi_settings *settings) {
  /* Only the selection itself reproduces working weights that set outliers aside. */
  if (solution->is_provisional || solution->has_working_weights)
    return;
  vi_choose_family(settings, solution->family);
  settings->screens_scale = false;
  if (settings->scale_model == VI_SCALE_AUTO || settings->scale_model == VI_SCALE_DEFAULT)
    settings->scale_model =
        solution->scale_model == VI_SCALE_AUTO ? VI_SCALE_NONE : (int)solution->scale_model;
  settings->correlation = solution->correlated ? VI_CORRELATION_AR1 : VI_CORRELATION_NONE;
}

const char *vi_get_scale_model_name(const vi_solution *solution) {
  if (solution->scale_model == VI_SCALE_FITTED)
    return "fitted";
  if (solution->scale_model == VI_SCALE_SMOOTH)
    return "smooth";
  return solution->model->groups.covariate ? "column" : "none";
}

/* The driver for small problems records reasons only when it selects the noise model. */
bool vi_is_noise_selected(const vi_solution *solution) {
  return solution->fit.posterior.implicit || solution->model->image ? solution->is_selected_by_tests
                                                                    : solution->reasons.count > 0;
}

vi_posterior_view vi_get_posterior(const vi_solution *solution) {
  const vi_fit *fit = &solution->fit;
  const vi_posterior_ops *ops = fit->sample ? &vi_sample_posterior_ops : fit->posterior.ops;
  if (fit->ensemble && fit->ensemble->count > 1 && !fit->chains)
    ops = &vi_ensemble_posterior_ops;
  return (vi_posterior_view){.ops = ops,
                             .ensemble = fit->ensemble,
                             .posterior = &fit->posterior,
                             .sample = fit->sample,
                             .model = solution->model,
                             .offset = solution->offset,
                             .whitening = solution->whitening,
                             .missing_rows = solution->missing,
                             .missing_count = solution->missing_count};
}

vi_posterior_info vi_get_posterior_info(const vi_solution *solution) {
  const vi_posterior_view view = vi_get_posterior(solution);
  return view.ops->get_info(view.posterior);
}

vi_status vi_compute_unknown_moments(vi_context *cx, const vi_solution *solution, double *mean, double *sd) {
  const vi_posterior_view view = vi_get_posterior(solution);
  const vi_bounds *bounds = &solution->model->bounds;
  const size_t size = solution->model->matrix.cols;
  VI_TRY(view.ops->compute_moments(cx, &view, mean, sd));
  if (isnan(vi_compute_max_abs(vi_as_column(mean, size))))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the solution overflowed; check the units and the fixed values");
  for (size_t j = 0; bounds->low && j < size; j++)
    mean[j] = vi_clip_to_bounds(bounds, j, solution->point ? solution->point[j] : mean[j]);
  return VI_OK;
}

vi_status vi_compute_fitted_moments(vi_context *cx, const vi_solution *solution, vi_matrix moments) {
  if (solution->fitted) {
    vi_copy_matrix(solution->fitted->moments, moments);
    return VI_OK;
  }
  const vi_posterior_view view = vi_get_posterior(solution);
  double *mean = vi_get_column(moments, 0);
  double *sd = vi_get_column(moments, 1);
  VI_TRY(view.ops->compute_fitted(cx, &view, mean, sd));
  for (size_t i = 0; solution->background != 0 && i < moments.rows; i++)
    mean[i] += solution->background;
  /* A linearised model adds its constant term. With log errors, the delta method undoes the logarithm. */
  for (size_t i = 0; solution->model->data_offset && i < moments.rows; i++) {
    mean[i] += solution->model->data_offset[i];
    if (solution->log_data)
      mean[i] = exp(mean[i]);
    if (solution->log_data || isnan(mean[i]))
      sd[i] *= mean[i];
  }
  return VI_OK;
}

/* A point estimate within bounds is the unconstrained estimate plus a shift, so the data are shifted by its
 * image. The leverages do not hold at active bounds, so there are scores but no leave-one-out residuals. */
static vi_status compute_constrained_residuals(vi_context *cx, const vi_posterior_view *view,
                                               vi_solution *solution) {
  VI_SCRATCH(scratch);
  const vi_standard_form *form = view->posterior->spectrum->form;
  const double *prior_mean = solution->model->prior_mean;
  const vi_matrix data = vi_allocate_zero_matrix(&scratch, form->rows, 1);
  const vi_matrix shift = vi_allocate_matrix(&scratch, form->unknown_count, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t j = 0; j < form->unknown_count; j++)
    shift.values[j] = (prior_mean ? prior_mean[j] : 0) - solution->offset[j];
  VI_TRY(vi_compute_whitened_fit(cx, form, shift, data));
  vi_axpy(1, vi_as_column(solution->data, form->rows), data);
  vi_residuals *residuals = &solution->fit.residuals;
  VI_TRY(view->ops->compute_residuals(cx, solution->fit.pool, view, data.values, residuals));
  for (size_t i = 0; i < residuals->count; i++) {
    residuals->z_score[i] =
        residuals->loo_residual[i] / ((1 + residuals->prediction_variance[i]) * solution->fit.sigma);
    residuals->loo_residual[i] = NAN;
  }
  return VI_OK;
}

vi_status vi_compute_residuals(vi_context *cx, vi_solution *solution) {
  const vi_posterior_view view = vi_get_posterior(solution);
  if (solution->point)
    return compute_constrained_residuals(cx, &view, solution);
  return view.ops->compute_residuals(cx, solution->fit.pool, &view, solution->data, &solution->fit.residuals);
}
