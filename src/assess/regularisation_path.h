/* The regularisation path x(eta) = argmin |H x - d|^2 + eta |L x|^2, for white Gaussian noise without bounds:
 * the L-curve, the evidence and the Picard plot. Outliers are first shrunk by their latent weights. */
#ifndef VI_ASSESS_REGULARISATION_PATH_H
#define VI_ASSESS_REGULARISATION_PATH_H

#include "driver/fit.h"

typedef struct {
  size_t count; /* of values of eta */
  double *eta;
  double *log_evidence;     /* relative to its maximum */
  double *misfit, *penalty; /* |H x - d| and |L x| */
  size_t rank;              /* the number of singular values */
  double *singular_values;
  double *picard_coefficients; /* |u_k' d| */
} vi_regularisation_path;

/* `data` and `fitted` have the model's rows. The path is centred on `eta`. */
vi_status vi_compute_regularisation_path(vi_context *cx, vi_pool *pool, const vi_solution *solution,
                                         vi_matrix data, const double *fitted, double eta,
                                         vi_regularisation_path *path);

#endif
