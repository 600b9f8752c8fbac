/* Bounded-variable least squares (BVLS), solved exactly by an active-set method. */
#ifndef VI_ENGINE_SPECTRAL_BVLS_H
#define VI_ENGINE_SPECTRAL_BVLS_H

#include "engine/spectral/standard_form.h"

/* Minimise |R H x + R E z - b|^2 + eta |L x|^2 over all unknowns. A QR factorisation has reduced the data
 * rows to an upper triangle. */
typedef struct {
  vi_matrix triangle; /* with b as its last column */
  const vi_csr_matrix *penalty;
  const double *lower_bounds, *upper_bounds;
} vi_bvls_problem;

typedef struct {
  double misfit, penalty;
  size_t free_count; /* the number of unknowns strictly inside their bounds */
} vi_bvls_result;

/* `row_weights`, unless nullptr, scale the rows. */
vi_status vi_create_bvls_problem(vi_context *cx, vi_pool *pool, const vi_standard_form *form,
                                 const double *data, const double *row_weights, vi_bvls_problem *problem);

vi_status vi_solve_bvls(vi_context *cx, const vi_bvls_problem *problem, double eta, double *x,
                        vi_bvls_result *fit);

#endif
