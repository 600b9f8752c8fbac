/* The whitening transform R, which removes missing rows and gives the remaining noise an identity covariance.
 */
#ifndef VI_OPERATOR_WHITENING_H
#define VI_OPERATOR_WHITENING_H

#include "base/matrix.h"

typedef struct {
  size_t rows, source_rows; /* after and before the missing rows are removed */
  const size_t *source_row; /* the original index of each row; nullptr if none is missing */
  const double *scale;      /* 1 / sigma of each row; nullptr if all are 1 */
  vi_matrix cholesky;       /* the lower Cholesky factor of the covariance; empty if there is none */
  double log_det;           /* of R on the remaining rows, over all ranks */
} vi_whitening;

/* A row is missing if the first column of `data` is NaN. `sigmas` may be nullptr, and `covariance` empty. */
vi_status vi_create_whitening(vi_context *cx, vi_pool *pool, vi_matrix data, const double *sigmas,
                              vi_matrix covariance, vi_whitening *whitening);

/* Returns true if the first column of `data` is NaN in exactly the rows that `whitening` removes. */
bool vi_has_same_missing_rows(const vi_whitening *whitening, vi_matrix data);

static inline bool vi_is_identity_whitening(const vi_whitening *whitening) {
  return !whitening->source_row && !whitening->scale && !whitening->cholesky.values;
}

static inline size_t vi_get_source_row(const vi_whitening *whitening, size_t row) {
  return whitening->source_row ? whitening->source_row[row] : row;
}

/* Returns one row's term in log_det. */
double vi_compute_whitening_log_diagonal(const vi_whitening *whitening, size_t row);

/* out = out.rows rows of R a, starting at `first_row`. If there is a Cholesky factor, `out` must be
 * column-major and have all the rows. */
void vi_whiten(const vi_whitening *whitening, vi_matrix a, size_t first_row, vi_matrix out);

/* out = R' a. The whitening must not have a Cholesky factor. */
void vi_whiten_adjoint(const vi_whitening *whitening, vi_matrix a, vi_matrix out);

static inline double vi_get_whitening_scale(const vi_whitening *whitening, size_t row) {
  return whitening->scale ? whitening->scale[row] : 1;
}

#endif
