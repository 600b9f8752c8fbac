/* Fits each data set, under the variant of its kernel's model that the evidence selects. */
#ifndef VI_API_KERNEL_SELECTION_H
#define VI_API_KERNEL_SELECTION_H

#include "api/result.h"

/* Creates a result for each column of data, which the caller frees even after a failure. The problem must
 * have its setup. A result gets a setup of its own if its model depends on its data. */
vi_status vi_fit_models(vi_context *cx, vi_problem *problem, vi_matrix data, vi_result **results);

#endif
