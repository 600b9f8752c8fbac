/* The components of an implicit posterior. Each stores its mean and marginal variances, but no covariance. */
#ifndef VI_INFER_POSTERIOR_IMPLICIT_COMPONENTS_H
#define VI_INFER_POSTERIOR_IMPLICIT_COMPONENTS_H

#include "engine/implicit/tikhonov_terms.h"
#include "infer/fit.h"
#include "model/bounds.h"

typedef struct {
  vi_implicit_tikhonov_moments moments;
  vi_weights weights[VI_ROW_GROUPS]; /* the row precisions that define its precision matrix */
} vi_implicit_component;

typedef struct vi_implicit_posterior {
  vi_implicit_system system;
  vi_implicit_component *components;
  double sd_error, max_sd_error; /* typical and maximum relative Monte Carlo error of the sds */
  size_t probe_count;            /* number of probe vectors; 0 if the variances are exact */
  bool has_ep_sites;     /* the sites, if any, are from expectation propagation and not from mean field */
  vi_fit *conjugate_fit; /* the conjugate fit that summarises the hyperparameters; or nullptr */
} vi_implicit_posterior;

/* Gives `fit` an implicit posterior with `count` components, which the caller fills. */
vi_status vi_create_implicit_posterior(vi_context *cx, const vi_implicit_system *system, size_t count,
                                       vi_fit *fit, vi_implicit_posterior **field);

/* Returns the probe limits and tolerances for the stochastic variances of one of `count` components. */
vi_variance_query vi_make_variance_request(const vi_implicit_system *system, const vi_settings *settings,
                                           size_t component, size_t count);

/* Converts the mixture over eta from vi_fit_interpolated_evidence to an implicit posterior. A coarse one has
 * one component and four probes, and is only an initial value. */
vi_status vi_build_implicit_posterior(vi_context *cx, vi_implicit_tikhonov *white,
                                      const vi_settings *settings, bool is_coarse, vi_fit *fit);

/* The mean and sd of the first `count` unknowns, without the prior mean. */
void vi_compute_implicit_moments(const vi_posterior *posterior, size_t count, double *mean, double *sd);

#endif
