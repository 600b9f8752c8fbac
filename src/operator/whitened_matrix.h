/* The product R H of a whitening transform and a dense matrix, applied without being formed. */
#ifndef VI_OPERATOR_WHITENED_MATRIX_H
#define VI_OPERATOR_WHITENED_MATRIX_H

#include "operator/whitening.h"

typedef struct {
  vi_matrix matrix;
  vi_whitening whitening; /* selects and scales rows; never has a Cholesky factor */
} vi_whitened_matrix;

/* R is the identity. The matrix is borrowed. */
vi_whitened_matrix vi_wrap_unwhitened_matrix(vi_matrix matrix);

/* Borrows `matrix`, unless the whitening has a Cholesky factor, in which case it stores R H in `pool`. */
vi_status vi_create_whitened_matrix(vi_context *cx, vi_pool *pool, vi_matrix matrix,
                                    const vi_whitening *whitening, vi_whitened_matrix *out);

/* out = the last out.rows rows of R H x. */
vi_status vi_apply_whitened_matrix(vi_context *cx, const vi_whitened_matrix *op, vi_matrix x, vi_matrix out);

/* out = (R H)' y. */
vi_status vi_apply_whitened_adjoint(vi_context *cx, const vi_whitened_matrix *op, vi_matrix y, vi_matrix out);

/* out = out.rows rows of R H, starting at `first_row`. */
void vi_copy_whitened_rows(const vi_whitened_matrix *op, size_t first_row, vi_matrix out);

#endif
