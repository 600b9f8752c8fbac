/* Mean-field variational Bayes for the conjugate model,
 *
 *   p(x, lambda, tau | d) ~ q(x) q(lambda) q(tau),
 *
 * with a Gaussian q(x) and Gamma factors; and its two variants with a point estimate in place of q(x). */
#include "infer/conjugate/coordinate_ascent.h"
#include "infer/method.h"
#include "stats/distributions.h"

#include <math.h>

/* The order in which vi_append_point_summaries appends the summaries. */
enum { SIGMA_INDEX, LAMBDA_INDEX, ETA_INDEX };

/* Fills the sd and the quantiles of G^power for a Gamma variable G. summary->mean holds E[G]^power. */
static void summarise_gamma_power(vi_summary *summary, double shape, double power, double level) {
  const double first_moment = vi_gamma_moment(power, shape);
  const double second_moment = vi_gamma_moment(2 * power, shape);
  summary->sd = summary->mean * sqrt(second_moment - first_moment * first_moment) / pow(shape, power);
  double *const quantiles[3] = {&summary->lower, &summary->median, &summary->upper};
  for (int k = 0; k < 3; k++) {
    const double probability = 0.5 + (power < 0 ? 1 - k : k - 1) * level / 2;
    *quantiles[k] = summary->mean * pow(vi_gamma_quantile(probability, shape) / shape, power);
  }
}

/* The same for a ratio of independent Gamma variables with shapes a and b, which has a scaled F
 * distribution. */
static void summarise_gamma_ratio(vi_summary *summary, double a, double b, double level) {
  summary->sd = summary->mean * b / (b - 1) * sqrt((a + b - 1) / (a * (b - 2)));
  double *const quantiles[3] = {&summary->lower, &summary->median, &summary->upper};
  for (int k = 0; k < 3; k++)
    *quantiles[k] = summary->mean * vi_gamma_ratio_quantile(0.5 + (k - 1) * level / 2, a, b);
}

static vi_status summarise_hyperparameters(vi_context *cx, vi_fit *fit, double level) {
  const vi_conjugate_model *model = fit->posterior.state;
  const vi_hyperpriors *hyper = &model->hyperpriors;
  const double tau_shape = vi_get_tau_shape(model);
  const double lambda_shape = isnan(hyper->eta) ? vi_get_lambda_shape(model) : tau_shape;
  vi_append_point_summaries(fit, hyper, fit->posterior.eta[0], 1 / fit->posterior.noise_variance[0]);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  if (isnan(hyper->tau))
    summarise_gamma_power(&fit->hypers[SIGMA_INDEX], tau_shape, -0.5, level);
  if (hyper->has_weight && isnan(hyper->lambda))
    summarise_gamma_power(&fit->hypers[LAMBDA_INDEX], lambda_shape, 1, level);
  if (!isnan(hyper->eta))
    return VI_OK;
  if (!isnan(hyper->tau))
    summarise_gamma_power(&fit->hypers[ETA_INDEX], lambda_shape, 1, level);
  else if (!isnan(hyper->lambda))
    summarise_gamma_power(&fit->hypers[ETA_INDEX], tau_shape, -1, level);
  else
    summarise_gamma_ratio(&fit->hypers[ETA_INDEX], lambda_shape, tau_shape, level);
  return VI_OK;
}

vi_status vi_fit_vb(vi_context *cx, const vi_conjugate_model *model, const vi_settings *settings,
                    vi_fit *fit) {
  const vi_ascent_rule rule = {.includes_covariance = true};
  vi_eta_tau point;
  vi_eta_position position;
  VI_TRY(vi_run_coordinate_ascent(cx, model, settings, rule, fit, &point, &position));
  if (position != VI_ETA_INTERIOR) {
    vi_warn_of_conjugate_limit(model, position == VI_ETA_AT_UPPER_LIMIT, fit);
    fit->converged = true;
  }
  fit->log_evidence = fit->history[fit->iterations - 1].objective;
  fit->summarise_hyperparameters = summarise_hyperparameters;
  return VI_OK;
}

/* A point estimate ignores the covariance of x, so lambda or tau can diverge. */
static vi_status fit_point_estimate(vi_context *cx, const vi_conjugate_model *model,
                                    const vi_settings *settings, double shape_offset, vi_fit *fit,
                                    vi_eta_tau *point) {
  const vi_ascent_rule rule = {.shape_offset = shape_offset};
  vi_eta_position position;
  VI_TRY(vi_run_coordinate_ascent(cx, model, settings, rule, fit, point, &position));
  if (position != VI_ETA_INTERIOR) {
    vi_append_warning(fit->pool, &fit->warnings,
                      "no interior solution: the estimate collapsed %s; use vb or refined",
                      position == VI_ETA_AT_UPPER_LIMIT ? "into the prior's null space" : "onto the noise");
    fit->converged = false;
  }
  return VI_OK;
}

vi_status vi_fit_vb_point(vi_context *cx, const vi_conjugate_model *model, const vi_settings *settings,
                          vi_fit *fit) {
  vi_eta_tau point;
  fit->summarise_hyperparameters = summarise_hyperparameters;
  return fit_point_estimate(cx, model, settings, 0, fit, &point);
}

/* Augmented Tikhonov regularisation: the joint mode of x, lambda and tau. */
vi_status vi_fit_map(vi_context *cx, const vi_conjugate_model *model, const vi_settings *settings,
                     vi_fit *fit) {
  vi_eta_tau point;
  VI_TRY(fit_point_estimate(cx, model, settings, 1, fit, &point));
  vi_append_point_summaries(fit, &model->hyperpriors, point.eta, point.tau);
  return VI_OK;
}
