/* The metrics of the chains: Gaussian approximations on a lattice in log lambda and log sigma. Each depends
 * only on its node, and is computed when a chain first needs it. */
#ifndef VI_INFER_MCMC_MASS_MATRIX_H
#define VI_INFER_MCMC_MASS_MATRIX_H

#include "infer/approximation.h"

/* A limit of a factor's support, off which trajectories reflect. */
typedef struct {
  size_t row; /* among all rows of the dense problem */
  vi_interval support;
} vi_constraint;

typedef struct {
  const vi_approximation *q; /* solved, with no negative site */
  vi_matrix normals;         /* of the constraints, a column each, in whitened coordinates */
  vi_matrix normal_products;
} vi_metric;

constexpr int VI_LAMBDA_NODES = 15;
constexpr int VI_SIGMA_NODES = 11;

typedef struct {
  vi_pool *pool;
  const vi_approximation *reference;
  vi_constraint *constraints; /* the bounds come first */
  size_t constraint_count;
  vi_matrix constraint_rows;
  vi_metric nodes[VI_LAMBDA_NODES][VI_SIGMA_NODES];
} vi_metric_lattice;

/* The lattice starts as zeros. */
vi_status vi_create_metric_lattice(vi_context *cx, vi_pool *pool, const vi_approximation *reference,
                                   vi_metric_lattice *lattice);

/* The node nearest to the values. Any thread may call it. */
vi_status vi_get_metric(vi_context *cx, vi_metric_lattice *lattice, const vi_hyperparameter_values *values,
                        const vi_metric **metric);

static inline bool vi_satisfies(vi_constraint constraint, double residual) {
  return residual >= constraint.support.low && residual <= constraint.support.high;
}

#endif
