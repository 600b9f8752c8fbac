/* What is fixed or assumed of the noise precision tau, the prior's weight lambda and eta = lambda / tau. */
#ifndef VI_MODEL_HYPERPRIORS_H
#define VI_MODEL_HYPERPRIORS_H

#include "base/settings.h"
#include "model/prior.h"

typedef struct {
  double tau, lambda, eta;            /* NaN if free; any two that are fixed fix the third */
  vi_gamma tau_prior, lambda_prior;   /* zeros mean flat in the log */
  bool tau_informed, lambda_informed; /* a proper prior of the user's, which no limit on eta may cut off */
  bool has_weight;                    /* false without a penalty, where eta is an unused 1 */
  bool shows_weight;                  /* it has a weight that is not a fixed prior's 1 */
  double lambda_count;                /* the prior's density has lambda to half this power */
  const vi_prior *prior;              /* if it has a factor; nullptr for a Gaussian prior with one weight */
  vi_interval precision_limits;       /* of the rows of a prior with several weights */
} vi_hyperpriors;

vi_status vi_resolve_hyperpriors(vi_context *cx, const vi_settings *settings, const vi_prior *prior,
                                 vi_hyperpriors *hyperpriors);

vi_hyperpriors vi_fix_sigma(const vi_hyperpriors *hyperpriors, double sigma);

/* For the Gaussian prior with one weight that approximates the prior, and has the same variance. */
vi_hyperpriors vi_approximate_by_gaussian(const vi_hyperpriors *hyperpriors);

/* Between the prior's own lambda and the precision of that Gaussian prior. */
double vi_convert_to_precision(const vi_hyperpriors *hyperpriors, double lambda);
double vi_convert_to_lambda(const vi_hyperpriors *hyperpriors, double precision);

/* The derivative of the log of that precision in log lambda. */
static inline double vi_get_precision_exponent(const vi_hyperpriors *hyperpriors) {
  return hyperpriors->prior ? hyperpriors->prior->ops->precision_exponent : 1;
}

/* True if the settings ask for no penalty, whatever the prior. */
bool vi_is_unpenalised(const vi_settings *settings);

/* The log of a Gamma prior's normalising constant; 0 for an improper one. */
double vi_compute_gamma_log_normaliser(vi_gamma prior);

#endif
