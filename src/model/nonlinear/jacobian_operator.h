/* The Jacobian of a model that supplies products with it, or a sparse matrix. */
#ifndef VI_MODEL_NONLINEAR_JACOBIAN_OPERATOR_H
#define VI_MODEL_NONLINEAR_JACOBIAN_OPERATOR_H

#include "model/nonlinear/forward.h"
#include "operator/linear_operator.h"

static inline bool vi_has_jacobian_operator(const vi_forward *forward) {
  return forward->jvp || forward->sparse_jacobian;
}

static inline bool vi_has_jacobian(const vi_forward *forward) {
  return forward->jacobian || vi_has_jacobian_operator(forward);
}

/* Creates the Jacobian of the evaluator's values at x, where they are `value`. It is zero in undefined rows.
 * Each call of jvp or vjp counts as an evaluation for each vector. */
vi_status vi_create_jacobian_operator(vi_context *cx, vi_pool *pool, const vi_evaluator *evaluator,
                                      const double *x, const double *value, vi_operator *jacobian);

/* out = A' y, with a temporary workspace. */
vi_status vi_apply_adjoint(vi_context *cx, const vi_operator *op, vi_matrix y, vi_matrix out);

/* Forms the matrix by a product for each row or for each column, whichever are fewer. */
vi_status vi_assemble_operator(vi_context *cx, vi_pool *pool, const vi_operator *op, vi_matrix *dense);

/* Fails if the operator disagrees with finite differences, or with its adjoint, along random directions. */
vi_status vi_verify_jacobian_operator(vi_context *cx, const vi_evaluator *evaluator, const double *x,
                                      const double *value, const vi_operator *jacobian);

#endif
