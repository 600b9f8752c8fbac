#include "model/bounds.h"

vi_status vi_shift_bounds(vi_context *cx, vi_pool *pool, const double *prior_mean, size_t count,
                          vi_bounds *bounds) {
  double *low = vi_allocate_doubles(pool, count);
  double *high = vi_allocate_doubles(pool, count);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t j = 0; j < count; j++) {
    const double shift = prior_mean ? prior_mean[j] : 0;
    low[j] = bounds->low[j] - shift;
    high[j] = bounds->high[j] - shift;
  }
  bounds->shifted_low = low;
  bounds->shifted_high = high;
  return VI_OK;
}
