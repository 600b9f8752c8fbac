/* Symmetric positive definite banded matrices: linear solves and eigenvalues. */
#ifndef VI_BASE_BANDED_CHOLESKY_H
#define VI_BASE_BANDED_CHOLESKY_H

#include "base/matrix.h"

/* Allocates a zero matrix with `bandwidth` subdiagonals. Column j stores a(j, j), a(j + 1, j), ... */
vi_matrix vi_create_banded_matrix(vi_pool *pool, size_t size, size_t bandwidth);

/* b = band^-1 b. `band` must come from vi_create_banded_matrix, and is overwritten by its factor. */
vi_status vi_solve_banded(vi_context *cx, vi_matrix band, vi_matrix b);

/* Computes the eigenvalues in ascending order. `band` is overwritten. */
vi_status vi_compute_banded_eigenvalues(vi_context *cx, vi_matrix band, double *eigenvalues);

#endif
