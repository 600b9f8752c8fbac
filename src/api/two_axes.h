/* The setup, the fit and the derived quantities of a kernel with two axes. */
#ifndef VI_API_TWO_AXES_H
#define VI_API_TWO_AXES_H

#include "api/kernel_model.h"

/* Completes a setup whose pool is the builder's. The builder has its spec and t. */
vi_status vi_build_two_axis_setup(vi_context *cx, const vi_builder *builder, vi_setup *setup);

/* Creates `*result`, which the caller frees even after a failure. `data` is one column. */
vi_status vi_fit_two_axes(vi_context *cx, const vi_problem *problem, vi_matrix data, vi_result **result);

#endif
