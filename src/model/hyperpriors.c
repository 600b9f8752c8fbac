#include "model/hyperpriors.h"

#include "stats/distributions.h"
#include <math.h>

static constexpr vi_gamma PUBLISHED_PRIOR = {.shape = 1, .rate = 1e-10};

bool vi_is_unpenalised(const vi_settings *settings) {
  return settings->method == VI_LSQ || settings->eta == 0 || settings->lambda == 0;
}

double vi_compute_gamma_log_normaliser(vi_gamma prior) {
  return prior.shape > 0 && prior.rate > 0 ? prior.shape * log(prior.rate) - vi_log_gamma(prior.shape) : 0;
}

static void complete_fixed_values(vi_hyperpriors *hyper) {
  if (isnan(hyper->eta))
    hyper->eta = hyper->lambda / hyper->tau;
  if (isnan(hyper->tau))
    hyper->tau = hyper->lambda / hyper->eta;
  if (isnan(hyper->lambda))
    hyper->lambda = hyper->eta * hyper->tau;
}

static vi_status resolve_fixed_values(vi_context *cx, const vi_settings *settings, vi_hyperpriors *hyper) {
  if (settings->trust_sigma && !isnan(settings->sigma) && settings->sigma != 1)
    return VI_INPUT_ERROR(cx, "--trust-sigma fixes the sigmas' factor at 1, so it does not go with --sigma");
  hyper->tau = settings->trust_sigma ? 1 : 1 / vi_square(settings->sigma);
  hyper->lambda = NAN;
  hyper->eta = 1;
  if (hyper->has_weight) {
    hyper->lambda = hyper->shows_weight ? settings->lambda : 1;
    hyper->eta = settings->eta;
  }
  if (fabs(hyper->eta * hyper->tau / hyper->lambda - 1) > 1e-6)
    return VI_INPUT_ERROR(
        cx, "the fixed values disagree: eta must be lambda * sigma^2, so give only two of them");
  complete_fixed_values(hyper);
  return VI_OK;
}

static vi_gamma choose_gamma_prior(vi_gamma given, bool is_published) {
  if (!isnan(given.shape))
    return given;
  return is_published ? PUBLISHED_PRIOR : (vi_gamma){};
}

vi_status vi_resolve_hyperpriors(vi_context *cx, const vi_settings *settings, const vi_prior *prior,
                                 vi_hyperpriors *hyper) {
  const vi_penalty *penalty = &prior->penalty;
  const bool is_published = settings->preset == VI_PRESET_PUBLISHED;
  const bool has_tau_prior = !isnan(settings->tau_prior.shape);
  const bool has_lambda_prior = !isnan(settings->lambda_prior.shape);
  *hyper = (vi_hyperpriors){.has_weight = penalty->rank > 0,
                            .shows_weight = penalty->rank > 0 && !prior->fixed,
                            .prior = prior->ops ? prior : nullptr};
  VI_TRY(resolve_fixed_values(cx, settings, hyper));
  const bool is_tau_free = isnan(hyper->tau);
  const bool is_lambda_free = isnan(hyper->lambda) && isnan(hyper->eta);
  if (vi_has_several_weights(prior) && (!is_lambda_free || is_published))
    return VI_INPUT_ERROR(cx,
                          "the weights of several penalties are inferred, so --lambda, --eta and --preset do "
                          "not go with --penalty; scale the penalties into one matrix for --prior");
  if (has_tau_prior && !is_tau_free)
    return VI_INPUT_ERROR(cx, "--tau-prior does not go with a fixed sigma");
  if ((has_lambda_prior || !isnan(settings->adapt)) && !is_lambda_free)
    return VI_INPUT_ERROR(cx, "--lambda-prior and --adapt need a prior whose weight is not fixed");
  if (has_lambda_prior && !isnan(settings->adapt))
    return VI_INPUT_ERROR(cx, "--adapt sets the prior on lambda, so it does not go with --lambda-prior");
  hyper->tau_prior = choose_gamma_prior(settings->tau_prior, is_published && is_tau_free);
  hyper->lambda_prior = choose_gamma_prior(settings->lambda_prior, is_published && is_lambda_free);
  hyper->tau_informed = has_tau_prior && hyper->tau_prior.rate > 0;
  hyper->lambda_informed = has_lambda_prior && hyper->lambda_prior.rate > 0;
  hyper->lambda_count = (double)(penalty->rank + (is_published && is_lambda_free ? penalty->nullity : 0));
  return VI_OK;
}

vi_hyperpriors vi_fix_sigma(const vi_hyperpriors *hyperpriors, double sigma) {
  vi_hyperpriors fixed = *hyperpriors;
  fixed.tau = 1 / vi_square(sigma);
  fixed.tau_prior = (vi_gamma){};
  complete_fixed_values(&fixed);
  return fixed;
}

double vi_convert_to_precision(const vi_hyperpriors *hyperpriors, double lambda) {
  if (!hyperpriors->prior)
    return lambda;
  const vi_prior_ops *ops = hyperpriors->prior->ops;
  return ops->precision_coefficient * pow(lambda, ops->precision_exponent);
}

double vi_convert_to_lambda(const vi_hyperpriors *hyperpriors, double precision) {
  if (!hyperpriors->prior)
    return precision;
  const vi_prior_ops *ops = hyperpriors->prior->ops;
  return pow(precision / ops->precision_coefficient, 1 / ops->precision_exponent);
}

vi_hyperpriors vi_approximate_by_gaussian(const vi_hyperpriors *hyperpriors) {
  vi_hyperpriors gaussian = *hyperpriors;
  if (!hyperpriors->prior)
    return gaussian;
  gaussian.prior = nullptr;
  gaussian.lambda = vi_convert_to_precision(hyperpriors, hyperpriors->lambda);
  gaussian.eta = gaussian.has_weight ? gaussian.lambda / gaussian.tau : 1;
  gaussian.lambda_prior = (vi_gamma){};
  gaussian.lambda_informed = false;
  return gaussian;
}
