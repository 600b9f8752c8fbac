/* Posteriors of d = H x + E z + N(0, sigma^2 I) under the priors on x that adapt to the data, with a flat
 * prior on z and on log sigma. Each is a Bayesian model average, and is represented by draws. */
#ifndef VI_INFER_ADAPTIVE_ADAPTIVE_H
#define VI_INFER_ADAPTIVE_ADAPTIVE_H

#include "base/matrix.h"
#include <stdint.h>

typedef struct {
  bool log_smooth;           /* x = exp(u); otherwise x is a Matern process plus atoms */
  vi_matrix design, extra;   /* H and E, whitened. E has full column rank */
  const double *extra_lower; /* the lower bound of each z, 0 or -INFINITY; or nullptr */
  const double *data;        /* whitened */
  const double *coordinate;  /* strictly monotonic; nullptr for a uniform grid */
  /* x = origin + scale * y, elementwise, and the prior is on y. Under log_smooth, 0 < y < cap. Each may be
   * nullptr, for 0, 1 and infinity. A scale of 0 holds an unknown fixed. */
  const double *origin, *scale, *cap;
  bool sigma_is_fixed;
  double sigma;         /* the fixed value, or a positive initial estimate */
  double solution_norm; /* an estimate of |x|, which sets the numerical rank of H */
  size_t max_rank;      /* above which no posterior is computed */
  bool is_trial;        /* only the residuals and the evidence are needed, so fewer draws suffice */
  size_t min_draw_count;
  uint64_t seed;
} vi_adaptive_problem;

typedef struct vi_compression vi_compression;

typedef struct {
  vi_matrix draws;  /* of x and then z, a row each; without values if the rank exceeds max_rank */
  double *sigma;    /* of each draw */
  double *leverage; /* of each row, in the linearised model of highest probability */
  double *mode;     /* x in the most probable member */
  double dof, log_evidence;
  double peak_weight;      /* the probability that x is a sum of Gaussian peaks */
  const char *description; /* of the members that carry the weight */
  const vi_compression *compression;
} vi_adaptive_posterior;

/* The result does not depend on the number of threads. */
vi_status vi_fit_adaptive_posterior(vi_context *cx, vi_pool *pool, const vi_adaptive_problem *problem,
                                    vi_adaptive_posterior *posterior);

/* The derivative of the most probable member's estimate of x with respect to the true x. */
vi_status vi_compute_adaptive_resolution(vi_context *cx, const vi_compression *compression,
                                         vi_matrix resolution);

#endif
