/* Independent priors, without hyperparameters, on the parameters of a nonlinear model. */
#ifndef VI_MODEL_NONLINEAR_PARAMETER_PRIOR_H
#define VI_MODEL_NONLINEAR_PARAMETER_PRIOR_H

#include "model/prior.h"

typedef enum { VI_FLAT, VI_NORMAL, VI_GAMMA, VI_LOGNORMAL } vi_parameter_prior_family;

/* (a, b) is the mean and sd of the value (normal) or of its logarithm (lognormal), or the shape and rate
 * (gamma). */
typedef struct {
  vi_parameter_prior_family family;
  double a, b;
} vi_parameter_prior;

/* A Gaussian approximation, with lambda = 1, whose log density has the priors' gradient at one point. */
typedef struct {
  const vi_parameter_prior *priors; /* nullptr if all are flat */
  size_t count;
  double *mean, *precision;
} vi_gaussian_prior_approximation;

vi_status vi_approximate_priors(vi_context *cx, vi_pool *pool, const vi_parameter_prior *priors,
                                const double *x, size_t count, vi_gaussian_prior_approximation *approximation,
                                vi_prior *prior);

double vi_compute_log_prior(const vi_parameter_prior *priors, const double *x, size_t count);

/* Returns the precision of one prior's Gaussian approximation at x, which is 0 for a flat prior. */
double vi_compute_prior_precision(vi_parameter_prior prior, double x);

/* Returns the true log prior minus that of the approximation, and adds its gradient to `gradient` unless that
 * is nullptr. */
double vi_compute_log_prior_remainder(const vi_gaussian_prior_approximation *approximation, const double *x,
                                      double *gradient);

#endif
