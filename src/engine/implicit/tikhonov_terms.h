/* The Tikhonov problem on an implicit engine: one data set, white Gaussian noise of unit variance, and a
 * Gaussian prior with any regularisation parameter eta. */
#ifndef VI_ENGINE_IMPLICIT_TIKHONOV_TERMS_H
#define VI_ENGINE_IMPLICIT_TIKHONOV_TERMS_H

#include "engine/implicit/system.h"
#include "engine/spectral/bidiagonal.h"

typedef struct {
  const vi_implicit_system *system;
  vi_pool *pool;              /* owns the state */
  const double *data;         /* minus H times the prior mean; 0 in a missing row */
  const double *row_weights;  /* 0 in a missing row; nullptr if all are 1 */
  double row_count;           /* the number of rows that are not missing */
  double data_sum_of_squares; /* weighted by row_weights */
  uint64_t seed;
  double iteration_limit_factor; /* multiplies the iteration limit for an eta below typical_eta */
  double typical_eta;            /* trace(H' W H) / trace(L'L), set by `prepare` */
  void *state;
} vi_implicit_tikhonov;

/* The posterior at one eta. The pool owns the arrays. */
typedef struct {
  double *mean;
  vi_weights variance;     /* of the unknowns */
  vi_weights row_variance; /* of the fitted values */
} vi_implicit_tikhonov_moments;

typedef struct vi_implicit_tikhonov_ops {
  vi_status (*prepare)(vi_context *cx, vi_implicit_tikhonov *problem);
  /* terms->log_det is NaN if the engine cannot compute it, and terms->dof is NaN if the solve failed at this
   * eta. `progress` is passed to the monitor. */
  vi_status (*compute_terms)(vi_context *cx, vi_implicit_tikhonov *problem, double eta, double progress,
                             vi_tikhonov_terms *terms);
  /* `query` supplies the probe settings, and receives the Monte Carlo errors. */
  vi_status (*compute_moments)(vi_context *cx, vi_pool *pool, vi_implicit_tikhonov *problem, double eta,
                               vi_variance_query *query, vi_implicit_tikhonov_moments *out);
} vi_implicit_tikhonov_ops;

extern const vi_implicit_tikhonov_ops vi_iterative_tikhonov_ops, vi_fourier_tikhonov_ops;

#endif
