/* The posterior interface. A representation of p(x | d) is one table of operations, in one file:
 *
 *   spectral.c  a mixture of Gaussians or Student-t distributions in the basis of a factorisation
 *   implicit.c  a mixture whose components store means and variances, and solve for everything else
 *   sample.c    equally weighted draws
 *
 * tests/c/test_posteriors.c is the conformance suite. */
#ifndef VI_INFER_POSTERIOR_INTERFACE_H
#define VI_INFER_POSTERIOR_INTERFACE_H

#include "infer/posterior/draws.h"
#include "infer/posterior/loo_residuals.h"
#include "model/model.h"

/* A posterior together with the problem that it solves. It owns nothing. */
typedef struct {
  const vi_posterior_ops *ops;
  const vi_posterior *posterior;
  const vi_sample *sample;            /* draws that supersede `posterior`; or nullptr */
  const struct vi_ensemble *ensemble; /* a mixture that supersedes it; or nullptr */
  const vi_model *model;
  const double *offset; /* added to all unknowns of `posterior`, usually the prior mean; or nullptr */
  const vi_whitening *whitening;
  const size_t *missing_rows;
  size_t missing_count;
} vi_posterior_view;

typedef struct {
  const char *engine;
  double sd_error;       /* typical relative Monte Carlo error of stochastic variances; 0 without them */
  double cost_per_entry; /* operations that a query takes for each entry of H; it sets the thread count */
  /* Sources of the regularisation path. Each may be nullptr. */
  const vi_bidiagonalisation *spectrum;
  const struct vi_conjugate_model *conjugate_model;
  bool defers_sd; /* the sds are expensive, so compute_moments accepts a null `mean` or `sd` */
} vi_posterior_info;

/* A weighted sum a'x of all unknowns, or an increasing function of a ratio a'x / b'x. */
typedef struct {
  const char *name;
  vi_matrix weights;           /* the column a, or the columns a and b */
  double (*transform)(double); /* of the ratio; or nullptr */
  double fallback;             /* ratio to report, without an interval, if b'x may be zero; or NaN */
} vi_quantity;

/* What the functions of infer/posterior/mixture.h need from a mixture's representation. */
typedef struct {
  /* Returns the functionals that select the elements of x. */
  vi_functionals (*get_unknowns)(const vi_posterior_view *view);
  /* Converts columns of weights on all unknowns to functionals without offsets. */
  vi_status (*create_functionals)(vi_context *cx, vi_pool *pool, const vi_posterior *posterior,
                                  vi_matrix weights, vi_functionals *functionals);
  /* Fills each component's marginals at a noise variance of 1, without offsets or complement variances. */
  vi_status (*compute_unit_marginals)(vi_context *cx, const vi_posterior *posterior,
                                      vi_functionals functionals, vi_component_marginals marginals);
} vi_mixture_ops;

/* Results include the view's offset. x has model->matrix.cols elements, and "all unknowns" are x followed by
 * the extra coefficients z. */
struct vi_posterior_ops {
  vi_posterior_info (*get_info)(const vi_posterior *posterior);

  /* The marginal mean and sd of each element of x. */
  vi_status (*compute_moments)(vi_context *cx, const vi_posterior_view *view, double *mean, double *sd);
  /* Equal-tailed intervals of x: lower limits in column 0, upper in column 1. `sd` is from
   * compute_moments. */
  vi_status (*compute_intervals)(vi_context *cx, const vi_posterior_view *view,
                                 const vi_quantile_table *quantiles, const double *sd, vi_matrix intervals);
  /* The mean and sd of H x + E z in every row, including rows with missing data. */
  vi_status (*compute_fitted)(vi_context *cx, const vi_posterior_view *view, double *mean, double *sd);
  /* The column-major covariance of the first covariance.rows of all unknowns. */
  vi_status (*compute_covariance)(vi_context *cx, const vi_posterior_view *view, vi_matrix covariance);
  /* Leaves `summary` unchanged if the sign of a ratio's denominator is uncertain. */
  vi_status (*summarise_quantity)(vi_context *cx, const vi_posterior_view *view,
                                  const vi_quantile_table *quantiles, const vi_quantity *quantity,
                                  vi_summary *summary);
  /* Draws of x within the bounds, one to a column. */
  vi_status (*draw)(vi_context *cx, const vi_posterior_view *view, uint64_t seed, vi_matrix draws);

  /* The resolution matrix, which maps a true x to the posterior mean for its noise-free data. */
  vi_status (*compute_resolution)(vi_context *cx, const vi_posterior *posterior, vi_matrix resolution);
  /* Multiplies the columns of x, in place, by the resolution matrix of the most probable component. */
  vi_status (*apply_resolution)(vi_context *cx, const vi_posterior *posterior, vi_matrix x);
  /* Leave-one-out residuals under white Gaussian noise. `data` is whitened, less the offset's fitted
   * values. */
  vi_status (*compute_residuals)(vi_context *cx, vi_pool *pool, const vi_posterior_view *view,
                                 const double *data, vi_residuals *residuals);

  const vi_mixture_ops *mixture; /* nullptr unless the representation is a mixture */
};

/* Implementations that every mixture shares (mixture_summary.c). */
vi_status vi_compute_mixture_intervals(vi_context *cx, const vi_posterior_view *view,
                                       const vi_quantile_table *quantiles, const double *sd,
                                       vi_matrix intervals);
vi_status vi_summarise_mixture_quantity(vi_context *cx, const vi_posterior_view *view,
                                        const vi_quantile_table *quantiles, const vi_quantity *quantity,
                                        vi_summary *summary);

/* Converts columns of weights on all unknowns to functionals of a mixture, with their offsets. */
vi_status vi_create_functionals(vi_context *cx, vi_pool *pool, const vi_posterior_view *view,
                                vi_matrix weights, vi_functionals *functionals);

static inline double vi_transform_ratio(const vi_quantity *quantity, double ratio) {
  return quantity->transform ? quantity->transform(ratio) : ratio;
}

#endif
