/* A mixture of the posteriors of several models of the same unknowns. */
#ifndef VI_INFER_POSTERIOR_ENSEMBLE_H
#define VI_INFER_POSTERIOR_ENSEMBLE_H

#include "infer/posterior/interface.h"

constexpr size_t VI_MAX_ENSEMBLE_SIZE = 32;

typedef struct vi_ensemble {
  size_t count;
  double weights[VI_MAX_ENSEMBLE_SIZE];
  vi_posterior_view views[VI_MAX_ENSEMBLE_SIZE];
  vi_matrix means, sds; /* of x, a column for each member */
} vi_ensemble;

/* The resolution and the leave-one-out residuals are those of the view's own `posterior`. */
extern const vi_posterior_ops vi_ensemble_posterior_ops;

/* The summary of a mixture from those of its members, whose intervals have the probability `level`. Means and
 * sds are exact. For quantiles, each member is a two-piece normal through its own three. */
vi_summary vi_mix_summaries(const vi_summary *members, const double *weights, size_t count, double level);

#endif
