/* Penalised nonlinear least squares, from a starting point that may be far from the minimum. */
#ifndef VI_DRIVER_NONLINEAR_LEVENBERG_MARQUARDT_H
#define VI_DRIVER_NONLINEAR_LEVENBERG_MARQUARDT_H

#include "driver/nonlinear/separable.h"

typedef struct {
  const vi_bounds *bounds; /* equal bounds fix an unknown */
  bool is_robust;          /* reweight the rows for Cauchy noise at each step */
  const double *weights;   /* otherwise fixed weights of the whitened rows; or nullptr */
  double tolerance; /* stop if a Gauss-Newton step would reduce the objective by fewer noise variances */
  size_t max_steps;
  const vi_projector *projector; /* solves for its linear unknowns at each trial point; or nullptr */
} vi_least_squares_options;

typedef struct {
  bool converged;
  size_t step_count;
  double objective;             /* the weighted misfit plus the penalty */
  double cauchy_log_likelihood; /* for comparing two minima */
} vi_least_squares_result;

/* `tangent` holds the starting point on entry and the minimum on return, each with its value and Jacobian. */
vi_status vi_run_levenberg_marquardt(vi_context *cx, const vi_nonlinear_data_set *set,
                                     vi_least_squares_options options, const vi_tangent *tangent,
                                     vi_least_squares_result *result);

/* Computes the Jacobian at tangent->x, where the value is already set. */
vi_status vi_update_jacobian(vi_context *cx, const vi_nonlinear_data_set *set, const vi_tangent *tangent,
                             bool *is_finite);

/* Computes the value and the Jacobian at tangent->x. */
vi_status vi_update_tangent(vi_context *cx, const vi_nonlinear_data_set *set, const vi_tangent *tangent,
                            bool *is_finite);

#endif
