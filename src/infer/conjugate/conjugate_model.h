/* The conjugate model for one data set,
 *
 *   d | x ~ N(H x, I / tau),   L x ~ N(0, I / lambda),   tau and lambda ~ Gamma,   eta = lambda / tau.
 *
 * x and tau integrate out in closed form, which leaves a marginal density in log eta. */
#ifndef VI_INFER_CONJUGATE_CONJUGATE_MODEL_H
#define VI_INFER_CONJUGATE_CONJUGATE_MODEL_H

#include "infer/fit.h"
#include "model/hyperpriors.h"
#include "stats/scalar_function.h"

/* Tikhonov terms that are interpolated between solves, for a problem without a spectrum. */
typedef struct vi_terms_interpolant {
  void (*evaluate)(const struct vi_terms_interpolant *interpolant, double eta, vi_tikhonov_terms *terms);
  double log_eta_range[2]; /* the interval of log eta that it covers */
  bool is_extensible[2];   /* that end is not a limit of eta, so the interval could be extended */
  bool is_iterative;       /* the solver is iterative, so a closed lower end is where it fails to converge */
} vi_terms_interpolant;

typedef struct vi_conjugate_model {
  const vi_bidiagonalisation *spectrum;
  vi_reduced_problem data;
  vi_hyperpriors hyperpriors;
  double row_count;                /* the number of data, n */
  double residual_dof;             /* n minus the dimension of the unpenalised subspace */
  double rank;                     /* of L */
  double squared_data_norm;        /* squared norm of the whitened data */
  double log_scale;                /* the log determinants that do not depend on the hyperparameters */
  double min_log_eta, max_log_eta; /* the limits of log eta */
  bool is_exact_fit_at_min_eta;    /* at the lower limit the data are interpolated */
  /* Derived from `hyper`: the exponents and the constants of p(d, log lambda, log tau). */
  double lambda_power, tau_power, constant, log_gamma_shape;
  double *work;
  /* Unless nullptr, replaces the terms by those of the bound-constrained solution. */
  void (*constrain)(const struct vi_conjugate_model *model, double eta, vi_tikhonov_terms *terms);
  void *constraint;
  const vi_terms_interpolant *interpolant; /* or nullptr */
} vi_conjugate_model;

/* For data set `set` of the projection. `pool` owns the workspace of vi_compute_conjugate_terms. */
vi_status vi_create_conjugate_model(vi_context *cx, vi_pool *pool, const vi_projection *projection,
                                    size_t set, const vi_hyperpriors *hyper, double data_norm,
                                    double whitening_log_det, vi_conjugate_model *model);

static inline vi_conjugate_model vi_copy_without_bounds(const vi_conjugate_model *model) {
  vi_conjugate_model unconstrained = *model;
  unconstrained.constrain = nullptr;
  return unconstrained;
}

/* Sets the hyperpriors, and everything that depends on them. */
void vi_set_conjugate_hyperpriors(vi_conjugate_model *model, const vi_hyperpriors *hyper);

/* Fails if sigma is free and there are no residual degrees of freedom. */
vi_status vi_check_residual_dof(vi_context *cx, const vi_conjugate_model *model);

vi_tikhonov_terms vi_compute_conjugate_terms(const vi_conjugate_model *model, double eta);

/* The terms at `count` values of eta, without bounds. The misfit and the penalty require `needs_solution`. */
void vi_compute_terms_batch(const vi_conjugate_model *model, const double *eta, size_t count,
                            bool needs_solution, vi_tikhonov_terms *terms);

/* The Gamma distribution of tau given eta. The shape is infinite if eta determines tau. */
typedef struct {
  double shape, mean;
} vi_tau_conditional;
vi_tau_conditional vi_compute_tau_conditional(const vi_conjugate_model *model, double eta, double objective);

/* log p(d, log lambda, log tau), and log p(d, log eta), in which a free tau is integrated out. */
double vi_compute_conjugate_log_joint(const vi_conjugate_model *model, double eta, double tau,
                                      const vi_tikhonov_terms *terms);
double vi_compute_conjugate_log_marginal(const vi_conjugate_model *model, double eta,
                                         const vi_tikhonov_terms *terms);

/* A function of the terms, which vi_wrap_terms_function wraps as a scalar function of log eta. */
typedef struct {
  const vi_conjugate_model *model;
  double (*evaluate)(const vi_conjugate_model *model, double eta, const vi_tikhonov_terms *terms);
  bool needs_solution; /* it reads the misfit or the penalty */
} vi_terms_function;
vi_scalar_function vi_wrap_terms_function(const vi_terms_function *function);

/* Tabulates the log marginal density of log eta at quadrature nodes. */
vi_status vi_tabulate_evidence(vi_context *cx, vi_pool *pool, const vi_conjugate_model *model,
                               vi_function_table *table);

/* Tabulates it on [low, high] for quantiles, at a much smaller step than `node_count` quadrature nodes
 * have. */
vi_status vi_tabulate_evidence_finely(vi_context *cx, vi_pool *pool, const vi_conjugate_model *model,
                                      double low, double high, size_t node_count, vi_function_table *table);

/* The exact evidence, and eta and sigma near the posterior mode. */
typedef struct {
  double log_evidence, eta, sigma;
} vi_conjugate_mode;
vi_status vi_find_conjugate_mode(vi_context *cx, const vi_conjugate_model *model, vi_conjugate_mode *mode);

/* Gives `fit` a spectral posterior with `count` components, which the caller fills. */
vi_status vi_create_conjugate_posterior(vi_context *cx, const vi_conjugate_model *model, size_t count,
                                        vi_fit *fit);

/* Gives `fit` the posterior of x conditional on `eta` and `noise_variance`. */
vi_status vi_set_conditional_posterior(vi_context *cx, const vi_conjugate_model *model, double eta,
                                       double noise_variance, vi_fit *fit);

/* Appends the warning for an eta at its upper or its lower limit. */
void vi_warn_of_conjugate_limit(const vi_conjugate_model *model, bool is_upper, vi_fit *fit);

#endif
