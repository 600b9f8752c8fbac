/* The single-precision FFT of a real array with up to three axes, in place.
 *
 * An array is a sequence of lines along the last axis, `stride` floats apart. A line holds its samples, or
 * its non-negative frequencies as pairs of real and imaginary parts, and then zeros. */
#ifndef VI_OPERATOR_REAL_FFT_H
#define VI_OPERATOR_REAL_FFT_H

#include "operator/transform.h"

typedef struct {
  vi_extents extents;
  size_t line_count, stride;
  size_t size; /* line_count * stride */
  const struct vi_real_fft_plans *plans;
} vi_real_fft;

/* The least length from `min_length` on at which FFTW is fast. */
size_t vi_find_fast_fft_length(size_t min_length);

vi_status vi_create_real_fft(vi_context *cx, vi_pool *pool, vi_extents extents, vi_real_fft *fft);

/* The inverse includes the normalisation. One `fft` runs one transform at a time. */
void vi_apply_real_fft(const vi_real_fft *fft, float *values);
void vi_apply_inverse_real_fft(const vi_real_fft *fft, float *values);

#endif
