/* A factorised quadratic penalty |L x|^2. Every x has the form T y + N z, where |L x| = |y| and the columns
 * of N span the null space of L. T is a generalised inverse of L, up to an orthogonal change of y. */
#ifndef VI_OPERATOR_PENALTY_H
#define VI_OPERATOR_PENALTY_H

#include "operator/banded_qr.h"

/* A square T that is applied directly, as the factor of a covariance T T'. Matrices are column-major. */
typedef struct vi_covariance_root vi_covariance_root;
struct vi_covariance_root {
  /* out = T in, or T' in. It may overwrite `in` unless it is the adjoint, and the two may share memory. */
  void (*apply)(const vi_covariance_root *root, bool is_adjoint, vi_matrix in, vi_matrix out);
  const double *variances; /* the diagonal of T T' */
};

typedef struct {
  size_t size, rank, nullity;
  /* N, with orthonormal columns. If the rank is 0, N is the identity and is not stored. */
  vi_matrix null_basis;
  const size_t *unknown_index; /* for each column of the factor; nullptr if T is the identity or empty */
  const bool *is_fixed;        /* for each unknown, true if it is fixed at zero; may be nullptr */
  vi_banded_qr factor;
  double log_det;                 /* half the log pseudo-determinant of L'L */
  const vi_covariance_root *root; /* in place of the factor; or nullptr */
} vi_penalty;

/* False if T is the identity or empty. */
static inline bool vi_has_penalty_inverse(const vi_penalty *penalty) {
  return penalty->unknown_index || penalty->root;
}

vi_penalty vi_make_identity_penalty(size_t size);
vi_penalty vi_make_zero_penalty(size_t size);

/* `order` lists the `free_count` unknowns that are not fixed at zero, in an order that keeps L banded. The
 * columns of `null_vectors` span the null space on those unknowns; they are orthonormalised in place, and
 * borrowed. */
vi_status vi_create_penalty(vi_context *cx, vi_pool *pool, const vi_csr_matrix *matrix, const size_t *order,
                            size_t free_count, vi_matrix null_vectors, vi_penalty *penalty);

/* Finds the rank and the null space of `matrix` numerically. */
vi_status vi_create_penalty_of_unknown_rank(vi_context *cx, vi_pool *pool, const vi_csr_matrix *matrix,
                                            vi_penalty *penalty);

/* x = T y, which overwrites y. Both are column-major. */
void vi_apply_penalty_inverse(const vi_penalty *penalty, vi_matrix y, vi_matrix x);

/* y = T' x. Both are column-major. */
void vi_apply_penalty_inverse_adjoint(const vi_penalty *penalty, vi_matrix x, vi_matrix y);

/* Sets the entries of x that belong to fixed unknowns to zero. */
void vi_zero_fixed_unknowns(const vi_penalty *penalty, double *x);

/* Computes the diagonal of T T'. */
vi_status vi_compute_penalty_variances(vi_context *cx, const vi_penalty *penalty, double *variances);

#endif
