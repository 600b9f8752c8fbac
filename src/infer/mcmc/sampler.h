/* The exact posterior, by sampling. */
#ifndef VI_INFER_MCMC_SAMPLER_H
#define VI_INFER_MCMC_SAMPLER_H

#include "infer/approximation.h"
#include "infer/conjugate/conjugate_model.h"
#include "stats/log_density.h"

/* Independent draws, for white Gaussian noise and a Gaussian prior without bounds. */
vi_status vi_sample_conjugate_model(vi_context *cx, vi_pool *pool, const vi_conjugate_model *model,
                                    const vi_reported_hyperparameters *hypers, const vi_chain_plan *plan,
                                    const vi_chains **chains);

/* For any other model, on a dense engine. The approximation `reference`, and `laplace` unless that is
 * nullptr, affect only the proposals. */
vi_status vi_sample_sites(vi_context *cx, vi_pool *pool, const vi_approximation *reference,
                          const vi_laplace_approximation *laplace, const vi_reported_hyperparameters *hypers,
                          const vi_chain_plan *plan, const vi_chains **chains);

/* Before any tuning. */
double vi_predict_sweep_seconds(const vi_approximation *reference);

#endif
