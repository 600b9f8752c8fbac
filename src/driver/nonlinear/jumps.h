/* Unknowns that change the model only by jumps, such as the position of a step. */
#ifndef VI_DRIVER_NONLINEAR_JUMPS_H
#define VI_DRIVER_NONLINEAR_JUMPS_H

#include "driver/nonlinear/linearisation.h"

/* True if the model may jump as unknown j changes. A callback reveals that only by a zero derivative. */
bool vi_may_jump(const vi_nonlinear_data_set *set, const vi_tangent *tangent, size_t j);

/* For each such unknown that the Jacobian does not identify, finds the interval around it in which the data
 * do not notice a jump. The unknown's column becomes a secant, scaled to give it the sd of a uniform
 * distribution on that interval. `has_jumps` is true if any column was replaced. */
vi_status vi_replace_jump_columns(vi_context *cx, const vi_nonlinear_data_set *set, const vi_tangent *tangent,
                                  bool *has_jumps);

#endif
