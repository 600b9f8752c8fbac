/* Steps of theta towards its mode, between the updates of the sites. */
#ifndef VI_INFER_HYPERPARAMETER_STEPS_H
#define VI_INFER_HYPERPARAMETER_STEPS_H

#include "infer/approximation.h"

/* The evidence is stationary in the sites. So its slope in a hyperparameter with this effect is that of this
 * objective, in which only the factors and the hyperprior change. `trial` keeps its caches between calls. */
vi_status vi_evaluate_objective(vi_context *cx, const vi_approximation *q, vi_effect effect,
                                const vi_theta *theta, vi_parameters *trial, double *objective);

/* Minus the second derivative of that objective in one coordinate. */
vi_status vi_estimate_curvature(vi_context *cx, const vi_approximation *q, size_t coordinate,
                                double *curvature);

/* The slope of the log posterior in a weight's coordinate is (dof - energy) * scale. */
typedef struct {
  double dof, energy, scale;
} vi_weight_equation;

/* Without VI_LOG_DETERMINANT, or for a prior with several weights. */
vi_status vi_compute_weight_equation(vi_context *cx, const vi_approximation *q, size_t weight,
                                     vi_weight_equation *equation);

/* Steps the noise's shape and scales, and if asked the prior's weights, at the current marginals. */
vi_status vi_step_hyperparameters(vi_context *cx, vi_approximation *q, bool steps_weights);

/* Solves with variances. With VI_LOG_DETERMINANT, x integrates out at fixed sites, and this also steps the
 * whitening and a Gaussian prior's lambda on that integral. */
vi_status vi_solve_with_collapsed_steps(vi_context *cx, vi_approximation *q, bool *is_positive_definite);

#endif
