/* The banded upper triangular factor R of a sparse matrix's QR factorisation, and solves with it. */
#ifndef VI_OPERATOR_BANDED_QR_H
#define VI_OPERATOR_BANDED_QR_H

#include "operator/csr_matrix.h"
#include <stdint.h>

typedef struct {
  size_t size;
  size_t bandwidth;  /* R(i, j) is zero unless i <= j <= i + bandwidth */
  vi_matrix entries; /* a view of band storage, valid only in and near the band */
  /* For a narrow band, the substitution coefficients of each row; otherwise nullptr. */
  double *recurrence;
} vi_banded_qr;

constexpr size_t VI_OMITTED_COLUMN = SIZE_MAX;

/* Factorises `a` with its column j moved to column_map[j], which is below `size` or is VI_OMITTED_COLUMN. If
 * `ridge` is positive, it factorises [a; ridge I]. */
vi_status vi_factorise_banded_qr(vi_context *cx, vi_pool *pool, const vi_csr_matrix *a,
                                 const size_t *column_map, size_t size, double ridge, vi_banded_qr *factor);

/* b = R^-1 b, or R'^-1 b if `transpose` is set, for a column-major b. */
void vi_solve_banded_triangular(const vi_banded_qr *factor, bool transpose, vi_matrix b);

/* Computes the diagonal of (R'R)^-1. */
vi_status vi_compute_banded_inverse_diagonal(vi_context *cx, const vi_banded_qr *factor, double *diagonal);

#endif
