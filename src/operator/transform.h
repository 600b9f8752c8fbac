/* Real orthonormal transforms on a grid, which diagonalise convolutions and finite differences. */
#ifndef VI_OPERATOR_TRANSFORM_H
#define VI_OPERATOR_TRANSFORM_H

#include "base/fft.h"
#include "base/matrix.h"

/* The shape of a row-major array, padded with leading ones to VI_MAX_AXES axes. */
typedef struct {
  size_t length[VI_MAX_AXES];
} vi_extents;

vi_extents vi_make_extents(size_t axis_count, const size_t *shape);

static inline size_t vi_count_elements(vi_extents extents) {
  return extents.length[0] * extents.length[1] * extents.length[2];
}

/* An array reshaped to [slab_count][length][stride], with one chosen axis in the middle. */
typedef struct {
  size_t slab_count, length, stride;
} vi_axis_view;

vi_axis_view vi_view_along_axis(vi_extents extents, size_t axis);

typedef enum {
  VI_TRANSFORM_COSINE,            /* the DCT-II along each axis: for reflecting boundaries */
  VI_TRANSFORM_SEPARABLE_HARTLEY, /* the Hartley transform along each axis: for periodic boundaries */
  VI_TRANSFORM_FULL_HARTLEY       /* the kernel cas(k . x): for periodic boundaries and a filter that is not
                                     axis-symmetric */
} vi_transform_kind;

typedef struct {
  vi_transform_kind kind;
  vi_extents extents;
  size_t size;
  struct vi_axis_plan *plans[VI_MAX_AXES]; /* nullptr for an axis of length 1 */
} vi_transform;

vi_status vi_create_transform(vi_context *cx, vi_pool *pool, vi_transform_kind kind, vi_extents extents,
                              vi_transform *transform);

/* out = T in, or T' in if `is_inverse` is set. `in` and `out` may be the same array. */
vi_status vi_apply_transform(vi_context *cx, const vi_transform *transform, bool is_inverse, const double *in,
                             double *out);

/* out = T' diag(eigenvalues) T in. */
vi_status vi_apply_spectral_multiplier(vi_context *cx, const vi_transform *transform,
                                       const double *eigenvalues, const double *in, double *out);

/* Returns the frequency of coefficient k along `axis`, in radians per sample. */
double vi_get_angular_frequency(const vi_transform *transform, size_t axis, size_t k);

/* Returns the index of frequency -k, modulo `length`. */
static inline size_t vi_negate_frequency(size_t k, size_t length) { return k ? length - k : 0; }

#endif
