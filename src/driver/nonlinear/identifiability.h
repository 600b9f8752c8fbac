/* Local identifiability of parameters with flat priors, by the Jacobian's rank. */
#ifndef VI_DRIVER_NONLINEAR_IDENTIFIABILITY_H
#define VI_DRIVER_NONLINEAR_IDENTIFIABILITY_H

#include "driver/nonlinear/linearisation.h"

/* Fails if the Jacobian's columns for the parameters with flat priors are linearly dependent. */
vi_status vi_check_identifiability(vi_context *cx, const vi_nonlinear_data_set *set,
                                   const vi_tangent *tangent);

/* Marks the parameters that such a dependence involves. */
vi_status vi_find_unidentified(vi_context *cx, const vi_nonlinear_data_set *set, const vi_tangent *tangent,
                               bool *is_unidentified);

bool vi_has_flat_prior(const vi_model *model, size_t j);

#endif
