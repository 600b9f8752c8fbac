/* Matern priors of a fixed shape. x = g / weights, where g is a Gaussian field with a mean variance of
 * 1 / lambda.
 *
 * On a grid, g has a precision proportional to (I + sum of length_k^2 G_k)^order, where G_k is the negative
 * second derivative along axis k with reflecting ends. On scattered nodes, g has the Matern covariance of
 * smoothness order - 1/2 in distance / length, which is the same field on an infinite line. */
#ifndef VI_MODEL_PRIOR_MATERN_H
#define VI_MODEL_PRIOR_MATERN_H

#include "model/prior.h"

constexpr size_t VI_MAX_MATERN_ORDER = 3;

typedef struct {
  size_t order;
  double length[VI_MAX_AXES]; /* in the unit of the spacing or the nodes; nodes use the first */
} vi_matern_shape;

static inline double vi_get_cell_size(const vi_grid *grid, size_t axis) {
  return grid->spacing[axis] > 0 ? grid->spacing[axis] : 1;
}

/* The eigenvalue of G_k for the cosine mode `frequency`. */
double vi_compute_axis_eigenvalue(const vi_grid *grid, size_t axis, double frequency);

/* The unnormalised variance of a cosine mode, from its eigenvalue on each axis. */
double vi_compute_mode_variance(const vi_matern_shape *shape, const double *eigenvalues);

/* The diagonal of the nodes' bounding box. */
double vi_compute_node_diameter(vi_matrix nodes);

/* Fills the lower triangle of the correlation matrix of scattered nodes. */
void vi_fill_matern_correlations(vi_matrix nodes, const vi_matern_shape *shape, vi_matrix correlations);

/* `weights` may be nullptr. VI_OPERATOR_ONLY needs a grid. */
vi_status vi_create_matern_prior(vi_context *cx, vi_pool *pool, const vi_grid *grid,
                                 const vi_matern_shape *shape, const double *weights, vi_prior_form form,
                                 vi_prior *prior);

#endif
