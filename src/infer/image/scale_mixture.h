/* Isotropic Gaussian scale mixtures, as factors on a vector g of k components:
 *
 *   t(g) = sum over j of weight_j v_j^(-1/2) exp(-|g|^2 / (2 scale v_j)).
 *
 * Under a cavity N(c, variance I), the tilted moments depend on c only through u = |c|^2 / variance, so one
 * table in u serves a whole block. */
#ifndef VI_INFER_IMAGE_SCALE_MIXTURE_H
#define VI_INFER_IMAGE_SCALE_MIXTURE_H

#include "infer/image/lattice.h"
#include <string.h>

typedef enum {
  VI_MIXTURE_GAUSSIAN,
  VI_MIXTURE_LAPLACE,
  VI_MIXTURE_EDGES,
  VI_MIXTURE_SPIKES
} vi_mixture_shape;

/* The nodes are the floats 1 + u whose mantissas have only their three leading bits set. */
constexpr int VI_MIXTURE_NODE_COUNT = 256;

typedef struct {
  float gain[VI_MIXTURE_NODE_COUNT];     /* the tilted mean over c */
  float variance[VI_MIXTURE_NODE_COUNT]; /* the mean tilted variance of a component, over the cavity's */
  float energy[VI_MIXTURE_NODE_COUNT];   /* E[|g|^2 / (scale v)], whose mean is 1 at the best scale */
} vi_mixture_table;

void vi_tabulate_scale_mixture(vi_mixture_shape shape, size_t component_count, double scale_over_variance,
                               vi_mixture_table *table);

/* The non-negative garrote, gain = max(1 - threshold / u, 0): the mode under a prior with a peak at zero and
 * very heavy tails. It serves VI_MIXTURE_SPIKES. */
void vi_tabulate_garrote(double threshold, vi_mixture_table *table);

/* Linear interpolation in one of the table's columns. */
VI_INLINE float vi_interpolate_mixture(const float *column, float u) {
  const float argument = 1 + vi_minf(u, 3e9F);
  int bits;
  memcpy(&bits, &argument, sizeof bits);
  const int node = (bits - 0x3F80'0000) >> 20;
  const float fraction = (float)(bits & 0xF'FFFF) * 0x1p-20F;
  return column[node] + fraction * (column[node + 1] - column[node]);
}

#endif
