/* The weighted least-squares solvers of a mode problem. Each sets the problem's state, operations and
 * limits. */
#ifndef VI_INFER_MODE_SOLVERS_H
#define VI_INFER_MODE_SOLVERS_H

#include "engine/implicit/system.h"
#include "infer/mode/admm.h"
#include "operator/whitening.h"

/* `matrices` has the column-major B of each block. */
vi_status vi_use_dense_mode_solver(vi_context *cx, vi_pool *pool, const vi_matrix *matrices,
                                   vi_mode_problem *problem);

/* The data block has the whitened rows. y starts at `start`. */
vi_status vi_use_implicit_mode_solver(vi_context *cx, vi_pool *pool, const vi_implicit_system *system,
                                      const vi_whitening *whitening, const double *start,
                                      vi_mode_problem *problem);

#endif
