/* Independent draws from the conjugate model, by composition:
 *
 *   eta ~ p(eta | d) by inverse CDF,   tau ~ p(tau | eta, d),   coefficients ~ p(y | tau, eta, d). */
#include "infer/mcmc/sampler.h"

#include "stats/random.h"

/* Aligned so that threads share no cache line. */
typedef struct {
  alignas(64) vi_random random;
  double *work;
} chain_state;

typedef struct {
  const vi_conjugate_model *model;
  vi_function_table eta_table; /* empty if eta is fixed */
  double *eta_weight;
  chain_state *chains;
} conjugate_sampler;

static vi_status draw_once(vi_context *, void *state, size_t chain_index, bool,
                           vi_hyperparameter_values *values, double *coefficients) {
  const conjugate_sampler *sampler = state;
  const vi_reduced_problem *data = &sampler->model->data;
  chain_state *chain = &sampler->chains[chain_index];
  double eta = sampler->model->hyperpriors.eta;
  if (sampler->eta_table.node)
    eta = exp(
        vi_compute_table_quantile(&sampler->eta_table, sampler->eta_weight, vi_draw_uniform(&chain->random)));
  const double objective = vi_factor_reduced_problem(data, eta, chain->work);
  const vi_tau_conditional conditional = vi_compute_tau_conditional(sampler->model, eta, objective);
  double tau = conditional.mean;
  if (!isinf(conditional.shape))
    tau *= vi_draw_gamma(&chain->random, conditional.shape) / conditional.shape;
  *values = vi_make_conjugate_values(eta, tau);
  vi_draw_normals(&chain->random, coefficients, data->nullity + data->core->size);
  vi_draw_reduced_coefficients(data, chain->work, values->typical_sigma, coefficients);
  return VI_OK;
}

static double estimate_draw_seconds(const void *state) {
  const conjugate_sampler *sampler = state;
  return 1e-6 + 2e-8 * (double)sampler->model->spectrum->basis.cols;
}

vi_status vi_sample_conjugate_model(vi_context *cx, vi_pool *pool, const vi_conjugate_model *model,
                                    const vi_reported_hyperparameters *hypers, const vi_chain_plan *plan,
                                    const vi_chains **chains) {
  VI_SCRATCH(scratch);
  const size_t chain_count = vi_get_chain_count(plan->settings);
  conjugate_sampler state = {.model = model, .chains = VI_NEW(&scratch, chain_state, chain_count)};
  if (isnan(model->hyperpriors.eta)) {
    vi_function_table coarse;
    VI_TRY(vi_tabulate_evidence(cx, &scratch, model, &coarse));
    VI_TRY(vi_tabulate_evidence_finely(cx, &scratch, model, coarse.node[0], coarse.node[coarse.count - 1],
                                       coarse.count, &state.eta_table));
  }
  state.eta_weight = vi_allocate_doubles(&scratch, state.eta_table.count);
  for (size_t k = 0; state.chains && k < chain_count; k++)
    state.chains[k] = (chain_state){
        .random = {.seed = (uint64_t)plan->settings->seed, .family = VI_STREAM_CHAINS, .stream = k},
        .work = vi_allocate_doubles(&scratch, vi_get_terms_workspace_size(model->data.core))};
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (state.eta_table.node)
    vi_compute_trapezoid_weights(&state.eta_table, state.eta_weight);
  const vi_sampler sampler = {.state = &state,
                              .sweep = draw_once,
                              .spectrum = model->spectrum,
                              .size = model->spectrum->basis.cols,
                              .hypers = hypers,
                              .sweep_seconds = estimate_draw_seconds};
  return vi_run_chains(cx, pool, &sampler, plan, chains);
}
