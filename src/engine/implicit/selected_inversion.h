/* Selected inversion: the entries of A^-1 on the sparsity pattern of A's supernodal Cholesky factor. */
#ifndef VI_ENGINE_IMPLICIT_SELECTED_INVERSION_H
#define VI_ENGINE_IMPLICIT_SELECTED_INVERSION_H

#include "base/matrix.h"
#include <cholmod.h>

typedef SuiteSparse_long vi_cholmod_index;

typedef struct {
  const cholmod_factor *factor;
  vi_cholmod_index *permuted_index;  /* the factor's column for each unknown */
  vi_cholmod_index *supernode_index; /* the supernode of each column of the factor */
} vi_selected_inverse;

/* Needs only the symbolic factor, which it borrows. */
vi_status vi_create_selected_inverse(vi_context *cx, vi_pool *pool, const cholmod_factor *factor,
                                     vi_selected_inverse *inverse);

/* Returns log det A. */
double vi_compute_supernodal_log_det(const cholmod_factor *factor);

/* Overwrites the factor's values with the corresponding entries of A^-1. */
vi_status vi_compute_selected_inverse(vi_context *cx, const vi_selected_inverse *inverse);

/* Copies the lower triangle of a principal submatrix of A^-1 to `out`. `indices` are permuted indices in
 * ascending order, and every pair of them must be in the factor's pattern. */
void vi_gather_inverse_entries(const vi_selected_inverse *inverse, const vi_cholmod_index *indices,
                               vi_matrix out);

#endif
