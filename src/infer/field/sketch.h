/* A projection of d = H x + E z + noise on a few orthonormal directions P, which do not depend on d and are
 * orthogonal to E:
 *
 *   P'd = P'H x + white noise.
 *
 * Its evidence is an exact marginal likelihood of the prior's shape, at a cost that hardly grows with H. */
#ifndef VI_INFER_FIELD_SKETCH_H
#define VI_INFER_FIELD_SKETCH_H

#include "model/model.h"
#include "operator/ar1_whitening.h"
#include "operator/whitening.h"

/* The rows are whitened by `whitening`, then by `correlation`, and then multiplied by `row_scale`. */
typedef struct {
  const vi_grid *grid;
  vi_operator map;
  vi_whitening whitening; /* without a Cholesky factor */
  vi_matrix extra;        /* after `whitening` */
  const double *data;     /* after `whitening` */
  vi_ar1_noise correlation;
  const double *row_scale; /* or nullptr */
  const double *row_shift; /* is subtracted from the scaled data; or nullptr */
} vi_field_problem;

typedef struct {
  vi_matrix adjoint; /* H'P */
  const double *data;
} vi_field_sketch;

vi_status vi_create_field_sketch(vi_context *cx, vi_pool *pool, const vi_field_problem *problem,
                                 size_t max_direction_count, vi_field_sketch *sketch);

#endif
