/* Checks draws of an approximate posterior against the nonlinear model, and stores the model's evaluations.
 */
#ifndef VI_DRIVER_NONLINEAR_IMPORTANCE_CHECK_H
#define VI_DRIVER_NONLINEAR_IMPORTANCE_CHECK_H

#include "driver/nonlinear/linearisation.h"

typedef struct {
  vi_pool *pool;
  const vi_nonlinear_data_set *set;
  const vi_linearisation *line;
  const vi_solution *solution; /* of the linear problem */
  vi_matrix x, remainders;     /* of all the draws so far, a column each */
} vi_evaluated_draws;

typedef struct {
  vi_sample sample;
  vi_matrix remainders;
  double *weight;       /* Pareto-smoothed; they sum to 1 */
  double log_weight_sd; /* the sd of their logs before that; infinite if K failed */
  double pareto_k, effective_size;
} vi_importance_check;

/* Runs the model at each draw, and keeps its remainder. */
vi_status vi_evaluate_draws(vi_context *cx, vi_evaluated_draws *trials, vi_sample sample);

/* A draw's whitened residuals; false if the model failed there. `workspace` has the model's rows. */
bool vi_compute_draw_residuals(const vi_evaluated_draws *trials, size_t trial, vi_matrix workspace,
                               vi_matrix errors);

/* Evaluates the draws and computes their importance weights. The draws are from the posterior with the
 * curvature `drawn`; or if that is nullptr, from the linear problem's.
 */
vi_status vi_compute_importance_check(vi_context *cx, vi_evaluated_draws *trials, vi_sample sample,
                                      const vi_remainder_model *drawn, vi_importance_check *verdict);

/* Fits a quadratic to the remainders of all the draws so far. */
vi_status vi_fit_quadratic_remainder(vi_context *cx, const vi_evaluated_draws *trials,
                                     vi_remainder_model *curvature);

/* Gives the solution its fitted values, from draws whose remainders it overwrites. */
vi_status vi_set_fitted(vi_context *cx, const vi_evaluated_draws *trials, vi_sample sample,
                        vi_matrix remainders, vi_solution *solution);

#endif
