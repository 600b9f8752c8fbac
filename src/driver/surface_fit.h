/* Fits data on two axes whose matrix is the Kronecker product of two kernels, which is never formed. */
#ifndef VI_DRIVER_SURFACE_FIT_H
#define VI_DRIVER_SURFACE_FIT_H

#include "driver/fit.h"

/* D = (K0 + c K1) F K2'. */
typedef struct vi_kronecker_model {
  const vi_grid *axes; /* two */
  vi_matrix first[2];  /* K0, and K1 or a matrix without values */
  vi_matrix second;
} vi_kronecker_model;

/* `data` has no missing values, and its second index is fastest. `c` receives a value for each draw of the
 * solution's sample. The noise is white and Gaussian. */
vi_status vi_fit_surface(vi_context *cx, const vi_model *model, const vi_kronecker_model *factors,
                         const vi_settings *settings, const double *data, vi_solution *solution,
                         const double **c);

#endif
