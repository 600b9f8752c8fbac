/* H as a convolution with a point-spread function (psf). The data have the same shape as the unknowns. */
#ifndef VI_OPERATOR_CONVOLUTION_H
#define VI_OPERATOR_CONVOLUTION_H

#include "base/settings.h"
#include "operator/direct_convolution.h"
#include "operator/linear_operator.h"

typedef struct {
  vi_filter psf;
  vi_extents extents;
  vi_boundary_choice boundary;
  /* True if a transform of the image's own shape diagonalises H. Otherwise the transform is periodic, on a
   * padded array, and is not created at all if direct convolution is used. */
  bool is_diagonalised;
  vi_transform transform;
  double *transfer_function;
  vi_direct_convolution direct;
} vi_convolution;

/* `pool` owns the operator's state. The taps of `psf` are borrowed. */
vi_status vi_create_convolution(vi_context *cx, vi_pool *pool, vi_filter psf, vi_extents extents,
                                vi_boundary_choice boundary, vi_operator *op);

/* Returns nullptr if `op` is not a convolution. */
const vi_convolution *vi_get_convolution(const vi_operator *op);

/* Chooses the unpadded transform that best diagonalises H'H, and computes the eigenvalues of H'H in it. They
 * are approximate unless the convolution is diagonalised. */
vi_status vi_compute_power_spectrum(vi_context *cx, vi_pool *pool, const vi_convolution *convolution,
                                    vi_transform *transform, double *power);

#endif
