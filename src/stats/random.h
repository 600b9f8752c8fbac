/* Counter-based random numbers. A value depends only on its key and counter, never on the thread count. */
#ifndef VI_STATS_RANDOM_H
#define VI_STATS_RANDOM_H

#include "base/matrix.h"
#include <stdint.h>

/* Part of the key, so that different uses of one seed are independent. */
typedef enum {
  VI_STREAM_SKETCH,
  VI_STREAM_NULL_SPACE,
  VI_STREAM_NOISE,
  VI_STREAM_DRAWS,
  VI_STREAM_CHAINS,
  VI_STREAM_COMPLEMENT,
  VI_STREAM_PROBES
} vi_stream_family;

typedef struct {
  uint64_t seed;
  vi_stream_family family;
  uint64_t stream, counter;
} vi_random;

/* Uniform on the open interval (0, 1). */
double vi_draw_uniform(vi_random *random);

/* Standard normal. */
double vi_draw_normal(vi_random *random);
void vi_draw_normals(vi_random *random, double *values, size_t count);

/* Gamma(shape, rate 1). */
double vi_draw_gamma(vi_random *random, double shape);
void vi_draw_gammas(vi_random *random, double shape, double *values, size_t count);

/* Elements `first` to first + count - 1 of the stream's sequence of +1 and -1. Each depends only on its
 * index. */
void vi_draw_rademacher(vi_random random, size_t first, double *values, size_t count);

/* Fills a column-major matrix with entries of mean 0 and variance 1. Column j uses stream first_stream + j.
 */
void vi_draw_probe_vectors(vi_stream_family family, size_t first_stream, vi_matrix probes);

#endif
