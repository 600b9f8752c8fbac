/* A low-dimensional log density with box constraints, each evaluation of which is an iterative solve; and its
 * Laplace approximation. */
#ifndef VI_STATS_LOG_DENSITY_H
#define VI_STATS_LOG_DENSITY_H

#include "base/matrix.h"

constexpr int VI_MAX_DIMENSIONS = 40;

/* An evaluated point. Its state is the warm start for evaluations nearby. */
typedef struct {
  double position[VI_MAX_DIMENSIONS];
  double value;      /* the log density; -infinity if the evaluation failed */
  const void *state; /* opaque; defined by the density */
} vi_density_point;

typedef struct vi_log_density vi_log_density;

/* The callbacks must be thread-safe. */
struct vi_log_density {
  size_t dimension;
  bool has_plateau; /* away from its mode, so that a proposal needs heavy tails */
  double lower[VI_MAX_DIMENSIONS], upper[VI_MAX_DIMENSIONS];
  const void *data;
  /* Sets the value and the state of `point` at its position. `pool` owns the state. `needs_gradient` requests
   * the accuracy that a subsequent gradient needs. */
  vi_status (*evaluate)(vi_context *cx, vi_pool *pool, const vi_log_density *density,
                        const vi_density_point *warm_start, bool needs_gradient, vi_density_point *point);
  /* `negative_hessian_diagonal` may be nullptr. It receives coarse estimates, which must be positive. */
  vi_status (*compute_gradient)(vi_context *cx, const vi_log_density *density, const vi_density_point *point,
                                double *gradient, double *negative_hessian_diagonal);
};

/* The mode of a log density, and the Gaussian with the same curvature there. */
typedef struct {
  vi_density_point mode;
  bool converged;
  size_t step_count;
  double gradient[VI_MAX_DIMENSIONS];
  double negative_hessian_diagonal[VI_MAX_DIMENSIONS];
  vi_matrix covariance_root; /* S with S S' = covariance: the sds times the symmetric root of the scaled
                                covariance */
  double log_det_root;       /* log det S */
} vi_laplace_approximation;

/* Finds the mode from `start`, whose value must be finite. It stops after `max_steps` steps or `max_failures`
 * failed evaluations. `pool` owns the state at the mode. */
vi_status vi_maximise_quasi_newton(vi_context *cx, vi_pool *pool, const vi_log_density *density,
                                   const vi_density_point *start, size_t max_steps, size_t max_failures,
                                   vi_laplace_approximation *laplace);

/* Sets the covariance root from finite differences of the gradient. The mode, its gradient and its Hessian
 * diagonal must be set. */
vi_status vi_estimate_hessian(vi_context *cx, vi_pool *pool, const vi_log_density *density,
                              vi_laplace_approximation *laplace);

/* Returns Laplace's estimate of the log of the density's integral. */
double vi_compute_laplace_evidence(const vi_log_density *density, const vi_laplace_approximation *laplace);

#endif
