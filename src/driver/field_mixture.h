/* Combines the fits of the members of a Matern prior into one solution. */
#ifndef VI_DRIVER_FIELD_MIXTURE_H
#define VI_DRIVER_FIELD_MIXTURE_H

#include "driver/fit.h"
#include "infer/field/shape_search.h"

/* `fits` has a solution for each member, in the pool of `solution`. The first chose the noise model, and
 * gives `solution` all that is not mixed. */
vi_status vi_mix_field_members(vi_context *cx, const vi_settings *settings, const vi_shape_request *request,
                               const vi_field_members *members, vi_solution *fits, vi_solution *solution);

/* The fit of the most probable member, for a solution with an ensemble. */
vi_solution *vi_get_modal_member(const vi_solution *solution);

#endif
