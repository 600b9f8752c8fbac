/* The discrepancy between the marginals of two posteriors, in sds of the reference. */
#ifndef VI_ASSESS_DISCREPANCY_H
#define VI_ASSESS_DISCREPANCY_H

#include "base/pool.h"

typedef struct {
  size_t count;
  const double *position; /* increasing */
  const double *mean, *sd, *lower, *upper;
  double min_sd; /* of the reference; smaller sds in either table count as this */
} vi_marginal_table;

/* Compares at the reference's positions within the range of `other`, which is interpolated linearly. */
vi_gaps vi_measure_discrepancy(vi_marginal_table reference, vi_marginal_table other);

#endif
