/* MCMC under an adaptive prior, for any noise model. */
#ifndef VI_INFER_ADAPTIVE_SAMPLER_H
#define VI_INFER_ADAPTIVE_SAMPLER_H

#include "infer/adaptive/adaptive.h"
#include "infer/chains.h"

typedef struct {
  const vi_adaptive_problem *problem;     /* its rows are those to which `noise` applies */
  const vi_adaptive_posterior *surrogate; /* the fit under a Gaussian approximation of that noise */
  const vi_noise *noise;
  const vi_noise_groups *groups;
  vi_hyperparameter_values start;
} vi_exact_model;

vi_status vi_sample_adaptive_posterior(vi_context *cx, vi_pool *pool, const vi_exact_model *model,
                                       const vi_chain_plan *plan, const vi_chains **chains);

#endif
