/* Profile likelihoods, which find the unknowns that the data bound on one side only. */
#ifndef VI_DRIVER_NONLINEAR_PROFILE_H
#define VI_DRIVER_NONLINEAR_PROFILE_H

#include "driver/nonlinear/linearisation.h"

/* One direction of one unknown. */
typedef struct {
  bool is_plateau; /* the profile levels off, so that a flat prior would make the posterior improper */
  double extent;   /* the distance from the mode over which it was traced */
  double limit;   /* the end of the profile-likelihood interval; infinite if it is open, and NaN if unknown */
  double barrier; /* where the profile falls below VI_MAX_PLATEAU_DEPTH; infinite if it does not */
} vi_profile_side;

/* Element 2 j of `sides` is for decreasing unknown j, and 2 j + 1 for increasing it.
 * Only an unknown with a plateau has limits and barriers. */
vi_status vi_trace_profiles(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                            const vi_tangent *tangent, const vi_solution *solution,
                            const vi_profile_side **sides);

/* `sides` may be nullptr. */
bool vi_has_plateau(const vi_profile_side *sides, size_t size);

/* Extends the solution's intervals to the limits, and says so. */
vi_status vi_report_profiles(vi_context *cx, const vi_profile_side *sides, vi_solution *solution);

#endif
