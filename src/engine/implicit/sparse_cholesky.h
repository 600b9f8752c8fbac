/* The sparse engine's symbolic analysis: the fill-reducing ordering, and the cost of one factorisation. */
#ifndef VI_ENGINE_IMPLICIT_SPARSE_CHOLESKY_H
#define VI_ENGINE_IMPLICIT_SPARSE_CHOLESKY_H

#include "engine/implicit/system.h"

/* Estimates `operation_count`, and stores the analysis in `system`; `pool` owns it. If the count exceeds
 * `max_operations`, no analysis is stored, and the count may be only a lower bound. */
vi_status vi_analyse_sparse_cholesky(vi_context *cx, vi_pool *pool, vi_implicit_system *system,
                                     double max_operations, double *operation_count);

#endif
