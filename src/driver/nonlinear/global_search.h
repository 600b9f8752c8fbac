/* Searches for the global minimum of a parametric model's misfit, and for other modes of similar height. */
#ifndef VI_DRIVER_NONLINEAR_GLOBAL_SEARCH_H
#define VI_DRIVER_NONLINEAR_GLOBAL_SEARCH_H

#include "driver/nonlinear/levenberg_marquardt.h"

constexpr size_t VI_MAX_MODES = 8;

/* What the linearisation at the main mode does not show. */
typedef struct {
  vi_tangent other_modes[VI_MAX_MODES];
  size_t other_mode_count;
  bool is_robust; /* the main mode is that of a robust loss */
  bool has_jumps; /* the Jacobian has secant columns, which must not be recomputed */
} vi_search_findings;

/* On entry `tangent` and `result` describe the local minimum from the user's start. They are replaced if
 * another minimum is decisively better. `pool` owns the other modes. */
vi_status vi_search_globally(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                             vi_least_squares_options options, const vi_tangent *tangent,
                             vi_least_squares_result *result, vi_search_findings *findings);

#endif
