/* Starts the chains of the general sampler, and orders the moves of a Metropolis-within-Gibbs sweep. */
#include "infer/mcmc/chain.h"

#include "infer/mcmc/sampler.h"

static constexpr int WARM_UP_SWEEPS = 250;
static constexpr int TRANSPORT_STEPS_PER_TRAJECTORY = 16;

static bool uses_transport(const vi_chain *chain) {
  return chain->shared->transport.reference && chain->angle > VI_MIN_TRANSPORT_ANGLE;
}

static bool can_collapse(const vi_site_model *model) {
  return !model->nonlinearity.target && vi_is_conditionally_gaussian(model, VI_DATA_ROWS) &&
         vi_is_conditionally_gaussian(model, VI_PRIOR_ROWS) &&
         vi_is_conditionally_gaussian(model, VI_OWN_ROWS);
}

/* The latent variables of skewed noise, or of a prior, constrain the coefficients far more than the factor
 * itself does, so Gibbs sampling alone would mix slowly. */
static bool needs_hmc(const vi_site_model *model) {
  const vi_factor_ops *prior = model->factors[VI_PRIOR_ROWS].ops;
  return !can_collapse(model) || model->noise.shape.alpha != 0 || (prior && prior->mixture);
}

static vi_status update_coefficients(vi_context *cx, vi_chain *chain) {
  const bool collapses = can_collapse(chain->model);
  const bool switches = chain->shared->switch_row_count > 0;
  bool is_solved = false;
  if (collapses || switches)
    VI_TRY(vi_draw_latents(cx, chain, &is_solved));
  if (is_solved && collapses)
    VI_TRY(vi_run_collapsed_gibbs(cx, chain));
  if (is_solved && switches)
    VI_TRY(vi_switch_outliers(cx, chain));
  if (uses_transport(chain))
    VI_TRY(vi_run_transport_pcn(cx, chain));
  const bool is_transported = uses_transport(chain) && !isnan(chain->log_determinant);
  const size_t trajectory_period = chain->is_tuning ? 4 : TRANSPORT_STEPS_PER_TRAJECTORY;
  if (needs_hmc(chain->model) && (!is_transported || chain->sweep_count % trajectory_period == 0))
    VI_TRY(vi_run_hmc(cx, chain));
  return VI_OK;
}

static vi_status run_sweep(vi_context *cx, void *chains, size_t index, bool is_tuning,
                           vi_hyperparameter_values *values, double *coefficients) {
  vi_chain *chain = ((vi_chain **)chains)[index];
  chain->is_tuning = is_tuning;
  chain->sweep_count++;
  VI_TRY(vi_update_noise(cx, chain));
  if (chain->shared->skewness_response.values)
    VI_TRY(vi_shift_skewness(cx, chain));
  if (!can_collapse(chain->model))
    VI_TRY(vi_update_weights(cx, chain));
  VI_TRY(update_coefficients(cx, chain));
  const vi_matrix current = vi_get_coefficients(vi_get_state(chain));
  *values = chain->state->parameters.values;
  vi_copy_matrix(current, vi_as_column(coefficients, current.rows));
  return VI_OK;
}

/* The constants are measured costs of a call, a row, an entry and a multiply-add. */
static double predict_seconds(const vi_approximation *reference, double leapfrog_steps) {
  const vi_dense_problem *problem = vi_get_dense(reference);
  const vi_sampler_remainders *nonlinearity = &reference->model->nonlinearity;
  const double row_count = (double)vi_count_dense_rows(problem);
  const double size = (double)problem->root.cols;
  const double entry_count = (row_count + size) * size;
  double step_seconds = 8e-9 * row_count + 3e-10 * entry_count;
  if (nonlinearity->proposal)
    step_seconds += vi_estimate_remainder_seconds(nonlinearity->proposal, false) +
                    vi_estimate_remainder_seconds(nonlinearity->proposal, true);
  double seconds = reference->model->noise.shape.alpha != 0 ? 8e-5 : 1e-5;
  seconds += 6e-8 * row_count + 4e-11 * entry_count * size;
  if (needs_hmc(reference->model))
    seconds += leapfrog_steps * step_seconds;
  if (nonlinearity->target)
    seconds += vi_estimate_remainder_seconds(nonlinearity->target, false);
  return seconds;
}

double vi_predict_sweep_seconds(const vi_approximation *reference) {
  return predict_seconds(reference, 4 + 1.5 * sqrt((double)vi_get_dense(reference)->constraint_rows.rows));
}

static double predict_tuned_seconds(const void *chains) {
  const vi_chain *first = *(vi_chain *const *)chains;
  const vi_approximation *reference = first->shared->metrics.reference;
  const double leapfrog_steps = fmin(1.4 * first->integration_time / first->step_size, 200);
  if (uses_transport(first))
    return predict_seconds(reference, 3 + leapfrog_steps / TRANSPORT_STEPS_PER_TRAJECTORY);
  return fmax(vi_predict_sweep_seconds(reference), predict_seconds(reference, leapfrog_steps));
}

/* Theta is overdispersed against the approximation, so that R-hat can detect chains that do not mix. */
static vi_theta initialise_theta(const vi_approximation *reference, const vi_laplace_approximation *laplace,
                                 vi_chain *chain) {
  const vi_site_model *model = reference->model;
  const size_t count = model->hyperparameters.free_count;
  vi_theta theta = reference->parameters.theta;
  for (size_t k = 0; k < count; k++) {
    const double sd =
        laplace ? fmin(sqrt(vi_sum_squares(vi_view_rows(laplace->covariance_root, k, 1))), 3) : 0.3;
    chain->conditional_proposers[k] = chain->collapsed_proposers[k] =
        vi_init_adaptive_proposal(theta.at[k], sd);
    if (vi_get_free(&model->hyperparameters, k)->slot == VI_SLOT(alpha))
      chain->skewness_proposer = chain->conditional_proposers[k];
    theta.at[k] += 1.5 * fmin(sd, 1) * vi_draw_normal(&chain->random);
  }
  for (int round = 0; round < 3; round++) /* The limits depend on each other. */
    for (size_t k = 0; k < count; k++) {
      const vi_hyperparameter_values values =
          vi_compute_values(&model->noise, &model->hyperparameters, &theta);
      vi_theta low, high;
      vi_get_theta_limits(model, &values, &low, &high);
      theta.at[k] = fmax(low.at[k] + 1e-3, fmin(theta.at[k], high.at[k] - 1e-3));
    }
  return theta;
}

static vi_status start_chain(vi_context *cx, vi_pool *pool, vi_sampler_shared *shared,
                             const vi_laplace_approximation *laplace, vi_random random, vi_chain **created) {
  const vi_approximation *reference = shared->metrics.reference;
  vi_chain *chain = *created = VI_NEW(pool, vi_chain, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *chain = (vi_chain){.shared = shared,
                      .model = reference->model,
                      .random = random,
                      .scaling_proposer = vi_init_adaptive_proposal(0, 0.02),
                      .step_size = 0.4,
                      .integration_time = VI_MAX_INTEGRATION_TIME,
                      .angle = M_PI_2};
  const vi_theta theta = initialise_theta(reference, laplace, chain);
  VI_TRY(vi_create_approximation(cx, pool, chain->model, &theta, &chain->state));
  VI_TRY(vi_create_approximation(cx, pool, chain->model, &theta, &chain->conditional));
  VI_TRY(vi_create_approximation(cx, pool, chain->model, &theta, &chain->trial));
  VI_TRY(vi_allocate_state(cx, pool, chain));
  return vi_initialise_coefficients(cx, chain);
}

static vi_status prepare_shared(vi_context *cx, vi_pool *pool, const vi_approximation *reference,
                                const vi_chain_plan *plan, vi_sampler_shared *shared) {
  const vi_site_model *model = reference->model;
  const vi_metric *metric;
  VI_TRY(vi_create_metric_lattice(cx, pool, reference, &shared->metrics));
  VI_TRY(vi_get_metric(cx, &shared->metrics, &reference->parameters.values, &metric));
  shared->dof = vi_sum_leverages(metric->q, VI_DATA_ROWS);
  if (vi_is_free(&model->hyperparameters, VI_SLOT(alpha)))
    VI_TRY(vi_compute_skewness_response(cx, pool, metric->q, shared));
  if (!model->nonlinearity.target)
    return vi_find_switch_rows(cx, pool, metric->q, shared);
  const vi_reduced_basis *design = vi_get_basis(model);
  shared->basis = vi_allocate_matrix(pool, design->spectrum->basis.rows, design->spectrum->basis.cols);
  shared->offset = plan->offset;
  VI_TRY(vi_check_allocation(cx, pool));
  vi_gemm(1, design->spectrum->basis, design->rotation, 0, shared->basis);
  if (!model->nonlinearity.proposal->is_exact)
    return VI_OK;
  return vi_create_transport_map(cx, pool, metric->q, &shared->transport);
}

vi_status vi_sample_sites(vi_context *cx, vi_pool *pool, const vi_approximation *reference,
                          const vi_laplace_approximation *laplace, const vi_reported_hyperparameters *hypers,
                          const vi_chain_plan *plan, const vi_chains **chains) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(1);
  const size_t count = vi_get_chain_count(plan->settings);
  vi_sampler_shared *shared = VI_NEW(&scratch, vi_sampler_shared, 1);
  vi_chain **states = VI_NEW(&scratch, vi_chain *, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(prepare_shared(cx, &scratch, reference, plan, shared));
  for (size_t index = 0; index < count; index++) {
    const vi_random random = {
        .seed = (uint64_t)plan->settings->seed, .family = VI_STREAM_CHAINS, .stream = index};
    VI_TRY(start_chain(cx, &scratch, shared, laplace, random, &states[index]));
  }
  const vi_reduced_basis *design = vi_get_basis(reference->model);
  const vi_sampler sampler = {.state = states,
                              .sweep = run_sweep,
                              .spectrum = design->spectrum,
                              .rotation = design->rotation,
                              .size = vi_get_dense(reference)->root.rows,
                              .hypers = hypers,
                              .warm_up = WARM_UP_SWEEPS,
                              .sweep_seconds = predict_tuned_seconds};
  return vi_run_chains(cx, pool, &sampler, plan, chains);
}
