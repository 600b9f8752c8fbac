/* The interface of a matrix-free linear operator A. */
#ifndef VI_OPERATOR_LINEAR_OPERATOR_H
#define VI_OPERATOR_LINEAR_OPERATOR_H

#include "operator/csr_matrix.h"
#include "operator/transform.h"

typedef struct vi_operator vi_operator;

/* All matrices are column-major. `workspace` holds the operator's workspace_size doubles for each column. */
typedef struct {
  /* out = A x. */
  vi_status (*apply)(vi_context *cx, const vi_operator *op, vi_matrix x, vi_matrix out, double *workspace);
  /* out += factor A' y. */
  vi_status (*add_adjoint_product)(vi_context *cx, const vi_operator *op, double factor, vi_matrix y,
                                   vi_matrix out, double *workspace);
  /* Optional: A as a sparse matrix. */
  vi_status (*to_sparse)(vi_context *cx, vi_pool *pool, const vi_operator *op, vi_csr_matrix *matrix);
  /* Optional: the diagonal of T A'A T' for the transform T, or an approximation to it. */
  vi_status (*compute_gram_eigenvalues)(vi_context *cx, const vi_operator *op, const vi_transform *transform,
                                        double *eigenvalues);
} vi_operator_ops;

struct vi_operator {
  const vi_operator_ops *ops; /* nullptr if the operator is absent */
  size_t rows, cols;
  size_t workspace_size;
  const void *state;
};

/* The operator borrows the argument. */
vi_operator vi_make_identity_operator(size_t size);
vi_operator vi_make_dense_operator(const vi_matrix *matrix);
vi_operator vi_make_sparse_operator(const vi_csr_matrix *matrix);
vi_operator vi_make_callback_operator(const vi_linear_operator *callbacks);

/* Returns nullptr if `op` was not made by vi_make_sparse_operator. */
const vi_csr_matrix *vi_get_sparse_matrix(const vi_operator *op);

/* out = A x, with a temporary workspace. */
vi_status vi_apply_operator(vi_context *cx, const vi_operator *op, vi_matrix x, vi_matrix out);

vi_status vi_convert_operator_to_dense(vi_context *cx, vi_pool *pool, const vi_operator *op,
                                       vi_matrix *dense);

#endif
