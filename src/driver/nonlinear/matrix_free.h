/* Fits a large nonlinear model from products with its Jacobian. */
#ifndef VI_DRIVER_NONLINEAR_MATRIX_FREE_H
#define VI_DRIVER_NONLINEAR_MATRIX_FREE_H

#include "driver/nonlinear/linearisation.h"

/* True on the krylov engine, and on a dense one for a large model with such products. */
bool vi_is_matrix_free(const vi_nonlinear_data_set *set);

/* Returns the last linearised problem and its solution, whose pool `owner` retains. */
vi_status vi_fit_matrix_free(vi_context *cx, vi_pool *owner, const vi_nonlinear_data_set *set,
                             vi_linearised_problem **linear, vi_solution *solution, bool *converged);

#endif
