/* Convolution by direct summation, which is faster than a transform if the psf has few taps. */
#ifndef VI_OPERATOR_DIRECT_CONVOLUTION_H
#define VI_OPERATOR_DIRECT_CONVOLUTION_H

#include "base/settings.h"
#include "operator/transfer_function.h"

typedef struct {
  vi_extents extents;
  vi_boundary_choice boundary;
  /* The psf itself; or, if it is separable, its 1-D factors, starting with the last axis. */
  vi_filter passes[VI_MAX_AXES];
  size_t pass_count;     /* 0 if a transform is faster */
  size_t workspace_size; /* in doubles */
} vi_direct_convolution;

/* The adjoint is computed with the reversed psf, so a reflecting boundary requires a symmetric psf. */
vi_status vi_create_direct_convolution(vi_context *cx, vi_pool *pool, vi_filter psf, vi_extents extents,
                                       vi_boundary_choice boundary, vi_direct_convolution *direct);

/* out = H in if `adjoint_factor` is nullptr, and otherwise out += *adjoint_factor H' in. */
void vi_apply_direct_convolution(const vi_direct_convolution *direct, const double *adjoint_factor,
                                 const double *in, double *out, double *workspace);

constexpr int VI_OUTSIDE_DOMAIN = -1;

/* Maps any index to [0, length) by the boundary condition. Beyond a zero boundary it returns
 * VI_OUTSIDE_DOMAIN. */
static inline ptrdiff_t vi_resolve_boundary_index(vi_boundary_choice boundary, size_t length,
                                                  ptrdiff_t index) {
  if (index >= 0 && (size_t)index < length)
    return index;
  if (boundary == VI_BOUNDARY_ZERO)
    return VI_OUTSIDE_DOMAIN;
  return (ptrdiff_t)vi_wrap_index(index, length, boundary == VI_BOUNDARY_PERIODIC);
}

#endif
