/* The remainder of a linearisation at x0,
 *
 *   R(x) = K(x) - K(x0) - J (x - x0),
 *
 * evaluated exactly or by a quadratic surrogate. */
#ifndef VI_MODEL_NONLINEAR_REMAINDER_H
#define VI_MODEL_NONLINEAR_REMAINDER_H

#include "model/nonlinear/forward.h"
#include "model/nonlinear/parameter_prior.h"
#include "stats/quadratic_regression.h"

/* A model with its linearisation, and the Gaussian approximation of its priors, at one point. */
typedef struct {
  vi_evaluator evaluator;
  vi_tangent tangent;
  vi_gaussian_prior_approximation prior_approximation;
} vi_linearisation;

/* The remainder is that of K if `exact` is true; else `quadratic`; or zero if that is nullptr. */
typedef struct {
  const vi_linearisation *linearisation;
  bool is_exact;
  const vi_quadratic_model *quadratic;
} vi_remainder_model;

/* values += factor * (K(x0) + J (x - x0)), for each column of x. */
void vi_add_linearised_values(const vi_linearisation *linearisation, double factor, vi_matrix x,
                              vi_matrix values);

/* Evaluates R at each column of x. A column where K fails is all NaN. A row where K is undefined is zero. */
vi_status vi_evaluate_remainders(vi_context *cx, const vi_remainder_model *model, vi_matrix x,
                                 vi_matrix remainders);

/* Adds the gradient of weights' R(x) to `gradient`. `remainder` holds R(x). */
vi_status vi_add_remainder_gradient(vi_context *cx, const vi_remainder_model *model, const double *x,
                                    const double *remainder, const double *weights, double *gradient);

/* Returns the estimated time for one remainder, or for one gradient. */
double vi_estimate_remainder_seconds(const vi_remainder_model *model, bool is_gradient);

#endif
