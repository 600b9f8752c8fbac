/* The engine interface. An engine solves the weighted Gaussian problem
 *
 *   q(x) ∝ exp(-ridge |L x|^2 / 2) * product over rows of exp(shift r - precision r^2 / 2),
 *
 * in which each row's residual r is affine in x. The rows form up to three blocks, indexed by
 * vi_row_group_kind: the data (r = d - H x), the prior (r = L x, in place of the ridge term) and the bounds
 * (r = x). An engine knows nothing of the factors that the sites approximate. */
#ifndef VI_ENGINE_INTERFACE_H
#define VI_ENGINE_INTERFACE_H

#include "operator/ar1_whitening.h"
#include <varinv/ranks.h>

typedef enum : unsigned {
  VI_ROW_WEIGHTS = 1 << 0,       /* a precision for each row */
  VI_NEGATIVE_SITES = 1 << 1,    /* a precision may be negative, if the total is positive definite */
  VI_LOG_DETERMINANT = 1 << 2,   /* `log_integral` is known, so that sites give an evidence */
  VI_ROW_WHITENING = 1 << 3,     /* a noise covariance, AR(1) noise and a trend in the scale */
  VI_COVARIANCE_FACTOR = 1 << 4, /* an explicit root of the covariance, for MCMC and predictive scores */
  VI_ACTIVE_SET = 1 << 5,        /* least squares within bounds, and unknowns fixed at zero */
  VI_RANK_TEST = 1 << 6,         /* it detects a singular H, so that it needs no prior */
  VI_RELINEARISATION = 1 << 7,   /* H may change between solves */
  VI_DISTRIBUTED = 1 << 8        /* the rows may lie on several ranks */
} vi_capability;

/* The caller sets the first two arrays, and the engine the others. */
typedef struct {
  double *precision, *shift;
  double *residual, *variance; /* the marginal of r */
} vi_site_arrays;

static inline vi_site_arrays vi_offset_sites(vi_site_arrays sites, size_t first) {
  return (vi_site_arrays){.precision = sites.precision + first,
                          .shift = sites.shift + first,
                          .residual = sites.residual + first,
                          .variance = sites.variance + first};
}

typedef struct {
  vi_site_arrays sites;
  size_t row_count;           /* on this rank */
  bool holds_cavity_variance; /* `variance` excludes the row's own site, which saves an array */
} vi_site_block;

typedef struct vi_solver_ops vi_solver_ops;

/* An engine's state starts with this. */
typedef struct {
  const vi_solver_ops *ops;
  vi_site_block blocks[VI_ROW_GROUPS];

  /* Inputs. The last three serve an engine that iterates and samples. */
  double ridge;
  double stationary_sweeps; /* over which variances may be averaged */
  bool matches_data;        /* the data's cavities will be used for moment matching */
  double progress;

  /* Results. Without a ridge term the first three are 0. */
  double ridge_rank;
  double penalty, covariance_trace; /* |L mean|^2, and the trace of L C L' */
  double penalised_dof;             /* the degrees of freedom outside the null space of L */
  double log_integral;              /* of q, less the log of the sites at the mean */
  double log_jacobian;              /* of the row whitening */
  double step_size;                 /* of the mean in the last solve, in sds; for an iterative engine */
  size_t probe_count;               /* of the last variances; 0 if they are exact */
} vi_weighted_problem;

/* A null entry is a missing capability. */
struct vi_solver_ops {
  unsigned capabilities;
  /* `operators` is the engine's own description of H and L, which must outlive the problem. */
  vi_status (*create)(vi_context *cx, vi_pool *pool, const void *operators, vi_weighted_problem **problem);
  /* Finds the mean and the residuals. */
  vi_status (*solve)(vi_context *cx, vi_weighted_problem *problem, bool *is_positive_definite);
  vi_status (*compute_variances)(vi_context *cx, vi_weighted_problem *problem);

  /* As `solve`, when only the ridge has changed. Returns false if the precision is not positive definite. */
  bool (*change_ridge)(vi_weighted_problem *problem);
  void (*set_whitening)(vi_weighted_problem *problem, vi_ar1_noise shape);
  /* The lower triangle of the covariance of consecutive residuals of the prior or the bounds. */
  void (*compute_row_covariance)(const vi_weighted_problem *problem, size_t block, size_t first,
                                 vi_matrix covariance);
  /* For an engine that samples: true if the data's cavities are accurate enough for moment matching. */
  bool (*resolves_data_cavities)(const vi_weighted_problem *problem);
};

static inline bool vi_has_capability(const vi_weighted_problem *problem, vi_capability capability) {
  return problem->ops->capabilities & capability;
}

#endif
