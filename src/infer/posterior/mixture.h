/* A posterior as a finite mixture over the hyperparameters,
 *
 *   p(x | d) = sum over g of weight[g] t(x; m_g, noise_variance[g] C_g, student_dof),
 *
 * with Student-t or normal components. A linear functional of x then has a scalar mixture as its marginal.
 * The functions here compute with those marginals, for any representation of m_g and C_g. */
#ifndef VI_INFER_POSTERIOR_MIXTURE_H
#define VI_INFER_POSTERIOR_MIXTURE_H

#include "engine/spectral/bidiagonalisation.h"
#include "model/noise.h"
#include "stats/mixture.h"

typedef struct vi_posterior vi_posterior;

/* The operations of one representation. infer/posterior/interface.h defines the table. */
typedef struct vi_posterior_ops vi_posterior_ops;
extern const vi_posterior_ops vi_spectral_posterior_ops, vi_implicit_posterior_ops, vi_sample_posterior_ops;

/* A component's hyperparameters and, unless the noise is Gaussian, the site of each datum. */
typedef struct {
  vi_hyperparameter_values values;
  const double *precision, *shift;
} vi_noise_component;

/* Marginal parameters, with a row for each component and a column for each functional. */
typedef struct {
  vi_matrix location, variance;
} vi_component_marginals;

/* The distribution of the basis coefficients in a spectral posterior, at a noise variance of 1. */
typedef struct {
  /* Means and variances of the functionals in `rows`, as vi_compute_reduced_marginals returns them. */
  vi_status (*compute_marginals)(vi_context *cx, const vi_posterior *posterior, vi_matrix rows,
                                 vi_matrix mean, vi_matrix variance);
  /* b = S b, or S' b, where S S' is the component's covariance. */
  vi_status (*apply_covariance_root)(vi_context *cx, const vi_posterior *posterior, size_t component,
                                     bool transpose, vi_matrix b);
  /* Multiplies whitened rows by the noise precision. nullptr if that is constant. */
  vi_status (*apply_noise_precision)(vi_context *cx, const vi_posterior *posterior, size_t component,
                                     vi_matrix image);
} vi_coefficient_ops;

struct vi_posterior {
  const vi_posterior_ops *ops;
  const void *state;
  /* Spectral representation. The complement of the basis has variance noise_variance[g] / eta[g]. */
  const vi_bidiagonalisation *spectrum;
  const vi_coefficient_ops *coefficient_ops;
  /* Implicit representation. */
  const struct vi_implicit_posterior *implicit;

  size_t component_count;                        /* of components */
  double *mixture_weight, *eta, *noise_variance; /* padded with zeros to a multiple of VI_LANES */
  const vi_noise_component *noise_models;        /* nullptr if the posterior is exact */
  double student_dof;                            /* infinite for normal components */
  vi_component_marginals cavities;               /* of the bounded unknowns, if they have sites */
  bool reports_standard_error;                   /* report the Student scale (a standard error) as the sd */
};

/* Affine functionals of the unknowns. */
typedef struct {
  /* One functional to a row: weights on the basis coefficients (spectral) or on the unknowns (implicit). */
  vi_matrix rows;
  const double *complement_variance; /* outside the basis, at lambda = 1; or nullptr */
  const double *offset;              /* constant terms; or nullptr */
  size_t first_unknown;              /* if `rows` has no values, functional i is unknown first_unknown + i */
} vi_functionals;

/* Tables for the quantiles of one posterior's marginals: lower limit, median and upper limit. */
typedef struct {
  double level;
  vi_cdf_table cdf_table;
  double probability[3];
  double standard_quantile[3];
} vi_quantile_table;

/* Allocates `weight`, `eta` and `noise_variance` for `count` components. */
vi_status vi_allocate_components(vi_context *cx, vi_pool *pool, size_t count, vi_posterior *posterior);

void vi_init_quantile_table(const vi_posterior *posterior, double level, vi_quantile_table *quantiles);

vi_status vi_compute_component_marginals(vi_context *cx, vi_pool *pool, const vi_posterior *posterior,
                                         vi_functionals functionals, vi_component_marginals *marginals);
vi_status vi_compute_mixture_moments(vi_context *cx, const vi_posterior *posterior,
                                     vi_functionals functionals, double *mean, double *sd);

/* `median` may be nullptr. */
vi_status vi_compute_mixture_quantiles(vi_context *cx, const vi_posterior *posterior,
                                       const vi_quantile_table *quantiles, vi_functionals functionals,
                                       double *lower, double *median, double *upper);

/* Calls the posterior's apply_resolution. */
vi_status vi_apply_resolution(vi_context *cx, const vi_posterior *posterior, vi_matrix x);

/* Returns the index of the component with the largest weight. */
size_t vi_find_modal_component(const vi_posterior *posterior);

/* Returns the ratio of a component's variance to its squared scale. */
double vi_get_variance_inflation(const vi_posterior *posterior);

/* The first two stages of ancestral sampling: the component, and the noise variance within it. */
size_t vi_draw_component(const vi_posterior *posterior, vi_random *random);
double vi_draw_noise_variance(const vi_posterior *posterior, size_t component, vi_random *random);

#endif
