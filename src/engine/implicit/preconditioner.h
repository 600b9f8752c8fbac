/* The built-in preconditioner M^-1: an approximation to A^-1 that is cheap to apply and has a known diagonal.
 */
#ifndef VI_ENGINE_IMPLICIT_PRECONDITIONER_H
#define VI_ENGINE_IMPLICIT_PRECONDITIONER_H

#include "engine/implicit/system.h"

/* Allocates the preconditioner as the solver's state. */
vi_status vi_prepare_preconditioner(vi_context *cx, vi_system_solver *solver);

/* Recomputes it for the solver's current weights. */
vi_status vi_update_preconditioner(vi_context *cx, vi_system_solver *solver);

/* out = M^-1 in. */
vi_status vi_apply_preconditioner(vi_context *cx, vi_system_solver *solver, vi_matrix in, vi_matrix out);

/* Computes the diagonal of M^-1. */
vi_status vi_compute_preconditioner_diagonal(vi_context *cx, const vi_system_solver *solver,
                                             double *diagonal);

/* Estimates the diagonal of A - L' W_L L. It is valid only if the preconditioner has no transform. */
void vi_estimate_data_diagonal(const vi_context *cx, const vi_system_solver *solver, double *diagonal);

#endif
