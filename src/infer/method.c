#include "infer/method.h"

#include "infer/conjugate/coordinate_ascent.h"
#include <math.h>

static const vi_method METHODS[] = {
    [VI_REFINED] = {"refined", true, false, vi_fit_refined, vi_fit_refined_sites},
    [VI_VB] = {"vb", true, true, vi_fit_vb, vi_fit_vb_sites},
    [VI_VB_POINT] = {"vb-point", true, true, vi_fit_vb_point},
    [VI_MAP] = {"map", true, true, vi_fit_map},
    [VI_TIKHONOV] = {"tikhonov", false, false, vi_fit_tikhonov},
    [VI_LSQ] = {"lsq", false, false, vi_fit_lsq},
    [VI_MCMC] = {"mcmc", true, false, vi_fit_refined, vi_fit_refined_sites}, /* The driver then samples. */
};

const vi_method *vi_get_method(const vi_settings *settings) { return &METHODS[settings->method]; }

/* The consistency rule, free of units: lambda ~ Gamma((sigma / rms d)^-D, |L x|^2), at the vb solution. */
static vi_status adapt_lambda_prior(vi_context *cx, vi_conjugate_model *model, double rate, vi_fit *fit) {
  vi_eta_tau point;
  VI_TRY(vi_find_best_fixed_point(cx, model, &point));
  vi_hyperpriors hyper = model->hyperpriors;
  hyper.lambda_prior.shape = pow(point.tau * model->squared_data_norm / model->row_count, rate / 2);
  hyper.lambda_prior.rate =
      fmax(vi_compute_conjugate_terms(model, point.eta).penalty, 1e-30 / (point.eta * point.tau));
  hyper.lambda_informed = true;
  hyper.lambda_count = model->rank;
  vi_set_conjugate_hyperpriors(model, &hyper);
  fit->min_required_eta = point.eta;
  return VI_OK;
}

vi_status vi_fit_gaussian(vi_context *cx, const vi_conjugate_model *model, const vi_settings *settings,
                          vi_fit *fit) {
  const vi_method *method = vi_get_method(settings);
  vi_conjugate_model adapted = *model;
  if (method->bayesian)
    VI_TRY(vi_check_residual_dof(cx, model));
  if (method->bayesian && !isnan(settings->adapt))
    VI_TRY(adapt_lambda_prior(cx, &adapted, settings->adapt, fit));
  VI_TRY(method->gaussian(cx, &adapted, settings, fit));
  return vi_check_allocation(cx, fit->pool);
}
