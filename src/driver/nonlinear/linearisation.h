/* The first-order Taylor approximation of a nonlinear problem at x0, as a linear problem:
 *
 *   d - (K(x0) - J x0) = J x + noise. */
#ifndef VI_DRIVER_NONLINEAR_LINEARISATION_H
#define VI_DRIVER_NONLINEAR_LINEARISATION_H

#include "base/policy.h"
#include "driver/fit.h"

/* One data set of a nonlinear problem. With log errors, the data and the sigmas are on the log scale. */
typedef struct {
  const vi_model *model;
  const vi_settings *settings;
  vi_evaluator evaluator; /* it holds the data */
  const double *sigmas;
  vi_whitening whitening;
  vi_difference_scheme difference_scheme;
  double
      rounding_misfit; /* the sum of squared whitened residuals that rounding errors in the data can cause */
} vi_nonlinear_data_set;

/* Returns true if thousands of model evaluations are affordable. */
static inline bool vi_is_model_cheap(const vi_nonlinear_data_set *set) {
  return set->evaluator.forward.seconds < VI_MAX_CHEAP_MODEL_SECONDS;
}

/* Returns true if the prior has no weight to infer. */
static inline bool vi_is_parametric(const vi_nonlinear_data_set *set) {
  return set->model->nonlinear->priors || set->model->prior.penalty.rank == 0;
}

static inline bool vi_is_sigma_known(const vi_nonlinear_data_set *set) {
  return set->settings->trust_sigma || !isnan(set->settings->sigma);
}

/* Returns the start that the user gave, if that is known; the model's own may be a warm start. */
const double *vi_get_user_start(const vi_nonlinear_data_set *set);

/* Each takes a sum of squared whitened residuals, and assumes Gaussian noise. The log likelihood is maximised
 * over a free sigma, and omits a constant. */
double vi_estimate_noise_sd(const vi_nonlinear_data_set *set, double misfit);
double vi_compute_profile_log_likelihood(const vi_nonlinear_data_set *set, double misfit);

/* A linearised problem. model.pool owns it. */
typedef struct {
  vi_model model;
  vi_linearisation linearisation;
  double *data;
} vi_linearised_problem;

/* Creates a problem with the data d - offset, and without its matrix. `pool` is shared, and owns `offset`. */
vi_status vi_create_linearised_problem(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                                       const double *offset, vi_linearised_problem **linear);

vi_status vi_linearise(vi_context *cx, vi_pool *owner, const vi_nonlinear_data_set *set,
                       const vi_tangent *tangent, vi_linearised_problem **linear);

/* `owner` retains the solution's pool. `model` is linear->model, or a modified copy that outlives the
 * solution. */
vi_status vi_solve_linearised(vi_context *cx, vi_pool *owner, const vi_linearised_problem *linear,
                              const vi_model *model, const vi_settings *settings, vi_solution *solution);

/* Computes whitened residuals from columns of model values, which it overwrites. */
void vi_compute_whitened_residuals(const vi_nonlinear_data_set *set, vi_matrix values, vi_matrix residuals);

#endif
