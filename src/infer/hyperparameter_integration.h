/* The methods vb and refined, for a model that needs sites. */
#ifndef VI_INFER_HYPERPARAMETER_INTEGRATION_H
#define VI_INFER_HYPERPARAMETER_INTEGRATION_H

#include "infer/fit.h"
#include "infer/hyperparameter_density.h"

/* A search for the mode of theta's posterior. */
typedef struct {
  vi_approximation *start;
  vi_approximation *mode; /* nullptr if the search was not run, or expectation propagation failed */
  vi_log_density density;
  vi_laplace_approximation laplace;
  double log_evidence; /* Laplace's estimate; without a mode, the start's variational bound */
} vi_mode_search;

/* The mode, or else the start; nullptr if there is neither. */
static inline vi_approximation *vi_get_best_state(const vi_mode_search *search) {
  return search->mode ? search->mode : search->start;
}

/* Quasi-Newton ascent from a state with marginals, on an engine with VI_LOG_DETERMINANT. Where a cavity stays
 * improper, it takes fractional updates. The pool keeps what the search refers to, but for `start`. */
vi_status vi_find_mode(vi_context *cx, vi_pool *pool, vi_approximation *start, vi_mode_search *search);

/* Each completes a fit. */
typedef vi_status vi_site_method(vi_context *cx, const vi_mode_search *search, const vi_settings *settings,
                                 vi_fit *fit);
vi_site_method vi_fit_refined_sites, vi_fit_vb_sites;

/* The evidence at several fixed values of nu, each with the other hyperparameters integrated out. */
vi_status vi_profile_nu(vi_context *cx, const vi_mode_search *search, vi_fit *fit);

#endif
