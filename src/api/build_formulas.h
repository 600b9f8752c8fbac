/* Compiles the formulas of a nonlinear problem: --model, --derive and --predict. */
#ifndef VI_API_BUILD_FORMULAS_H
#define VI_API_BUILD_FORMULAS_H

#include "api/builder.h"
#include "model/nonlinear/formula_model.h"

vi_status vi_build_formulas(vi_context *cx, const vi_builder *builder, const vi_parameter_map *map,
                            vi_nonlinear_model *nonlinear);

/* Returns map->count if there is no such parameter. */
size_t vi_find_parameter(const vi_parameter_map *map, const char *name);

/* Returns the name of a quantity in one of several joined sets, as in a[north]. */
const char *vi_format_set_quantity(const vi_builder *builder, const char *name, size_t set);

/* True for a model with Jacobian products whose linearised problems a dense engine solves faster. */
bool vi_prefers_dense_jacobian(const vi_builder *builder);

#endif
