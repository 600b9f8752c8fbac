/* The transfer function of a convolution: its eigenvalues in a cosine or Hartley transform. */
#ifndef VI_OPERATOR_TRANSFER_FUNCTION_H
#define VI_OPERATOR_TRANSFER_FUNCTION_H

#include "operator/transform.h"

/* Along each axis, the centre is the tap at index extent / 2, rounded down. */
typedef struct {
  const double *taps;
  vi_extents extents;
} vi_filter;

/* Returns the maximum over the axes of |filter - filter reflected along that axis| / |filter|. */
double vi_compute_filter_asymmetry(vi_filter filter);

/* Computes the transfer function of the filter's axis-symmetric part. In the full Hartley transform it
 * represents the whole filter: its odd part in frequency encodes the imaginary part of the Fourier transform.
 */
vi_status vi_compute_transfer_function(vi_context *cx, const vi_transform *transform, vi_filter filter,
                                       double *transfer_function);

/* Applies the filter, or its adjoint, to transform coefficients in place. */
void vi_apply_transfer_function(const vi_transform *transform, const double *transfer_function,
                                bool is_adjoint, double *coefficients);

/* Computes the power spectrum: the eigenvalues of H'H. */
void vi_square_transfer_function(const vi_transform *transform, const double *transfer_function,
                                 double *power);

/* Overwrites `eigenvalues` with the diagonal of T' diag(eigenvalues) T, for a cosine transform T. Callers use
 * the mean of the eigenvalues for a periodic transform. */
vi_status vi_convert_eigenvalues_to_diagonal(vi_context *cx, const vi_transform *transform,
                                             double *eigenvalues);

static inline bool vi_is_periodic_transform(const vi_transform *transform) {
  return transform->kind != VI_TRANSFORM_COSINE;
}

/* Maps any index to [0, length), for a periodic signal or one with half-sample symmetry at both ends. */
size_t vi_wrap_index(ptrdiff_t index, size_t length, bool is_periodic);

#endif
