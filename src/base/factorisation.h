/* LAPACK's factorisations on column-major views. Each works in place and allocates its own workspace. */
#ifndef VI_BASE_FACTORISATION_H
#define VI_BASE_FACTORISATION_H

#include "base/matrix.h"

/* A product Q of Householder reflections, stored below the diagonal as LAPACK stores it. */
typedef struct {
  vi_matrix vectors;
  double *tau;
} vi_householder_product;

/* a = Q R for rows >= cols: R is left on and above the diagonal. */
vi_status vi_factorise_qr(vi_context *cx, vi_householder_product q);

/* b = Q b or Q' b. b may also be row-major. */
vi_status vi_apply_householder(vi_context *cx, vi_householder_product q, bool transpose, vi_matrix b);

/* Overwrites a with an orthonormal basis of its columns. `triangle`, if it has values, receives R. */
vi_status vi_orthonormalise(vi_context *cx, vi_matrix a, vi_matrix triangle);

/* Updates the upper triangle R to that of R stacked on `rows`. `top` and `bottom` are right-hand
 * sides stacked in the same way, and are multiplied by Q'; they may have no columns. */
vi_status vi_append_qr_rows(vi_context *cx, vi_matrix triangle, vi_matrix rows, vi_matrix top,
                            vi_matrix bottom);

/* The order in which a pivoted QR takes the columns of a, which it destroys. */
vi_status vi_compute_qr_pivots(vi_context *cx, vi_matrix a, size_t *order);

/* a = U diag(values) V' for rows >= cols: U overwrites a, and `right` receives V'. */
vi_status vi_compute_svd(vi_context *cx, vi_matrix a, double *values, vi_matrix right);

/* The singular values of an upper bidiagonal matrix, largest first, and its right singular vectors. */
vi_status vi_compute_bidiagonal_svd(vi_context *cx, const double *diagonal, const double *off_diagonal,
                                    double *values, vi_matrix right);

/* Overwrites `diagonal` with the singular values, and b with U' b, without forming the vectors. */
vi_status vi_apply_bidiagonal_svd(vi_context *cx, double *diagonal, const double *off_diagonal, vi_matrix b);

/* The lower Cholesky factor. Returns 0, or the 1-based index of the first pivot that is not positive. */
size_t vi_factorise_cholesky(vi_matrix a);

/* Inverts a triangle, and returns false if it is singular. */
bool vi_invert_triangular(vi_matrix a, bool lower);

/* a = W T W' from the lower triangle: T is tridiagonal, and W overwrites a. If `packed` is not nullptr, it
 * receives W in size (size + 3) / 2 doubles, for vi_apply_packed_householder. */
vi_status vi_tridiagonalise(vi_context *cx, vi_matrix a, double *diagonal, double *off_diagonal,
                            double *packed);
/* The same T, without W. It destroys a. The first column of W would be the first unit vector. */
vi_status vi_reduce_to_tridiagonal(vi_context *cx, vi_matrix a, double *diagonal, double *off_diagonal);
void vi_apply_packed_householder(const double *packed, bool transpose, vi_matrix b);

/* a = U B V' for rows >= cols, with B upper bidiagonal. The side to `keep` overwrites a, as U or as V;
 * `rhs` is multiplied by the transpose of the other. Keeping V needs a square a. */
typedef enum { VI_KEEP_LEFT, VI_KEEP_RIGHT } vi_singular_vector_side;
vi_status vi_bidiagonalise(vi_context *cx, vi_matrix a, vi_singular_vector_side keep, double *diagonal,
                           double *off_diagonal, vi_matrix rhs);

#endif
