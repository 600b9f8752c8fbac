/* The factor of the bounds. */
#ifndef VI_MODEL_FACTOR_BOUND_H
#define VI_MODEL_FACTOR_BOUND_H

#include "model/bounds.h"
#include "model/factor/factor.h"

/* Its constants. */
typedef struct {
  const vi_bounds *bounds;
  const size_t *unknown_of_row; /* nullptr if every unknown has a row, bounded or not */
} vi_bound_rows;

extern const vi_factor_ops vi_bound_factor;

#endif
