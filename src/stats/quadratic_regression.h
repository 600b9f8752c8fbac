/* A quadratic regression model with few inputs and many outputs. */
#ifndef VI_STATS_QUADRATIC_REGRESSION_H
#define VI_STATS_QUADRATIC_REGRESSION_H

#include "base/matrix.h"

typedef struct {
  double *centre;
  vi_matrix whitening_matrix; /* lower triangular; it transforms the training inputs to unit covariance */
  vi_matrix coefficients;     /* one row for each output, and one column for each monomial */
} vi_quadratic_model;

static inline size_t vi_count_quadratic_terms(size_t input_count) {
  return (input_count + 1) * (input_count + 2) / 2;
}

/* Column k of `y` is the output at column k of `x`, and has the least-squares weight weights[k]. */
vi_status vi_fit_quadratic(vi_context *cx, vi_pool *pool, vi_matrix x, vi_matrix y, const double *weights,
                           vi_quadratic_model *model);

/* Here and below, `workspace` holds twice vi_count_quadratic_terms doubles. */
void vi_evaluate_quadratic(const vi_quadratic_model *model, const double *x, double *workspace,
                           double *outputs);

/* gradient += J' weights, where J is the Jacobian of the outputs at x. */
void vi_add_quadratic_gradient(const vi_quadratic_model *model, const double *x, const double *weights,
                               double *workspace, double *gradient);

#endif
