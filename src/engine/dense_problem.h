/* The weighted problem of the dense engines, in the coefficients c of a reduced basis. The residuals are
 * data - design c and -constraint_rows c, and the ridge acts on all but the first `nullity` coefficients. */
#ifndef VI_ENGINE_DENSE_PROBLEM_H
#define VI_ENGINE_DENSE_PROBLEM_H

#include "engine/interface.h"
#include "engine/spectral/reduced_basis.h"

typedef struct {
  const vi_reduced_basis *basis;
  vi_matrix design; /* the basis's image, or its compression; it may cover only the leading coefficients */
  const double *data;
  vi_matrix constraint_rows; /* the bounds' and then the prior's, on all coefficients */
  size_t bound_count;
  bool has_prior_block; /* there is then no ridge */
  bool has_whitening;   /* each problem then whitens its own copy of the design */
} vi_dense_operators;

typedef struct {
  vi_weighted_problem base;
  const vi_dense_operators *operators;
  vi_ar1_noise whitening;
  vi_matrix design, constraint_rows;
  const double *data;
  size_t nullity;
  vi_site_arrays sites; /* of all rows: the data's, the bounds' and the prior's */

  vi_matrix gram; /* the precision without the ridge */
  double *rhs;
  vi_matrix root; /* lower triangular; the covariance is root' root */
  double *mean;
  vi_matrix constraint_root; /* constraint_rows root' */
} vi_dense_problem;

constexpr unsigned VI_DENSE_CAPABILITIES = VI_ROW_WEIGHTS | VI_NEGATIVE_SITES | VI_LOG_DETERMINANT |
                                           VI_ROW_WHITENING | VI_COVARIANCE_FACTOR | VI_ACTIVE_SET |
                                           VI_RANK_TEST | VI_RELINEARISATION;

extern const vi_solver_ops vi_dense_solver;

static inline size_t vi_count_dense_rows(const vi_dense_problem *problem) {
  return problem->design.rows + problem->constraint_rows.rows;
}

static inline vi_matrix vi_get_coefficients(const vi_dense_problem *problem) {
  return vi_as_column(problem->mean, problem->root.rows);
}

/* Sets the residuals and the penalty from the coefficients. */
void vi_update_residuals(vi_dense_problem *problem);

/* The log integral of q at the last solve, with the whitening's Jacobian. */
double vi_compute_dense_log_integral(const vi_dense_problem *problem);

/* variances[i] = |root (row i of `rows`)'|^2. `rows` may cover only the leading coefficients. */
vi_status vi_compute_row_variances(vi_context *cx, vi_matrix root, vi_matrix rows, double *variances);

/* Rows that share one precision act only through the triangle of their QR factorisation. This replaces the
 * design and the data by it, and gives the sum of squares of the data that it discards. */
vi_status vi_compress_rows(vi_context *cx, vi_pool *pool, vi_dense_operators *operators,
                           double *discarded_squares);

#endif
