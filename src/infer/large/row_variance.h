/* The variances of a component's fitted values, which an engine may leave until they are requested. */
#ifndef VI_INFER_LARGE_ROW_VARIANCE_H
#define VI_INFER_LARGE_ROW_VARIANCE_H

#include "infer/posterior/implicit_components.h"

/* At a noise variance of 1. If they were not stored, they are computed into `pool`. */
vi_status vi_get_row_variances(vi_context *cx, vi_pool *pool, const vi_implicit_posterior *field,
                               size_t component_index, vi_weights *variances);

#endif
