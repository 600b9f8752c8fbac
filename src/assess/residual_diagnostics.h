/* Residual diagnostics for each row of the data. */
#ifndef VI_ASSESS_RESIDUAL_DIAGNOSTICS_H
#define VI_ASSESS_RESIDUAL_DIAGNOSTICS_H

#include "driver/solution.h"

/* The arrays are indexed by the rows of the data, and hold NaN in a missing row. */
typedef struct {
  double *loo_residual;
  double *latent_w, *latent_z; /* posterior means of the noise model's latent variables */
  size_t *outliers;
  size_t outlier_count;
} vi_row_report;

/* The whitened image of a basis, which costs more than the rest of a data set's residuals. The results of one
 * batch share it, and the first that needs it computes it. */
typedef struct {
  vi_pool *pool;
  const vi_bidiagonalisation *spectrum; /* nullptr until then */
  vi_matrix image;
} vi_basis_image_cache;

/* `cache` may be nullptr. */
vi_status vi_assess_rows(vi_context *cx, vi_solution *solution, vi_basis_image_cache *cache,
                         vi_row_report *report);

#endif
