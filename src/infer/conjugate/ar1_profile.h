/* The profile of the evidence in the AR(1) coefficient rho, for noise e_i = rho e_(i-1) + innovation. */
#ifndef VI_INFER_CONJUGATE_AR1_PROFILE_H
#define VI_INFER_CONJUGATE_AR1_PROFILE_H

#include "infer/conjugate/conjugate_model.h"

typedef struct {
  double rho;
  vi_conjugate_mode mode;
  double log_bayes_factor; /* log Bayes factor against rho = 0 */
} vi_ar1_fit;

/* Returns the conjugate fit with the highest evidence among a few fixed values of rho and `rho_estimate`. If
 * `residuals` is not nullptr, its outliers are omitted, because adjacent outliers resemble correlation. */
vi_status vi_profile_ar1(vi_context *cx, const vi_conjugate_model *white_model, const double *data,
                         const vi_whitening *whitening, const vi_residuals *residuals, double rho_estimate,
                         vi_ar1_fit *best);

#endif
