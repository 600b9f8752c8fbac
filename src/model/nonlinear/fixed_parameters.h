/* A callback model as a function of the parameters that are not fixed. */
#ifndef VI_MODEL_NONLINEAR_FIXED_PARAMETERS_H
#define VI_MODEL_NONLINEAR_FIXED_PARAMETERS_H

#include "model/nonlinear/formula_model.h"

/* Replaces `forward`, which takes all parameters of the map and has at most a dense Jacobian. */
vi_status vi_fix_callback_parameters(vi_context *cx, vi_pool *pool, const vi_parameter_map *map,
                                     size_t row_count, vi_forward *forward);

#endif
