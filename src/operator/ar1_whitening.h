/* Whitening of heteroscedastic AR(1) noise. Rows k apart have the correlation rho^k, and the innovation of
 * row i has the scale exp(gamma covariate[i]). */
#ifndef VI_OPERATOR_AR1_WHITENING_H
#define VI_OPERATOR_AR1_WHITENING_H

#include "base/matrix.h"

typedef struct {
  double rho;
  const size_t *source_row; /* the original index of each row; nullptr if no rows are missing */
  double gamma;
  const double *covariate; /* one for each row, with mean 0; nullptr for a constant scale */
} vi_ar1_noise;

/* out = W a, where W is the whitening matrix. Both are column-major. */
void vi_whiten_ar1(vi_ar1_noise noise, vi_matrix a, vi_matrix out);

/* a = W' a, for a column-major a. */
void vi_whiten_ar1_adjoint(vi_ar1_noise noise, vi_matrix a);

/* Given whitened = W a, returns the fraction of the entries of a that have the same sign as a[0]. */
double vi_compute_same_sign_fraction(vi_ar1_noise noise, const double *whitened, size_t row_count);

/* Returns log det W. */
double vi_compute_ar1_log_det(vi_ar1_noise noise, size_t row_count);

/* Returns log W(row, row). */
double vi_compute_ar1_log_diagonal(vi_ar1_noise noise, size_t row);

#endif
