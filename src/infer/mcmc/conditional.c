/* Metropolis-Hastings and Gibbs updates of p(theta | coefficients, d), with the latent variables integrated
 * out. */
#include "infer/mcmc/chain.h"

static vi_status rewhiten_state(vi_context *cx, vi_chain *chain, const vi_theta *theta) {
  VI_TRY(vi_set_theta(cx, chain->state, theta));
  vi_update_state_residuals(chain);
  return VI_OK;
}

/* `log_joint` is the state's, before and after. */
static vi_status update_coordinate(vi_context *cx, vi_chain *chain, size_t coordinate, bool is_independent,
                                   double *log_joint) {
  vi_adaptive_proposal *proposer = &chain->conditional_proposers[coordinate];
  vi_parameters trial = chain->state->parameters;
  const vi_theta current = trial.theta;
  const vi_proposal proposal =
      vi_draw_proposal(proposer, &chain->random, current.at[coordinate], is_independent);
  vi_theta theta = current;
  theta.at[coordinate] = proposal.value;
  const bool is_allowed = vi_is_theta_allowed(chain->model, &theta);
  const bool rewhitens =
      is_allowed && vi_get_free(&chain->model->hyperparameters, coordinate)->effect == VI_NOISE_WHITENING;
  double proposed = -INFINITY;
  if (rewhitens)
    VI_TRY(rewhiten_state(cx, chain, &theta));
  if (is_allowed) {
    VI_TRY(vi_set_parameters(cx, chain->model, &theta, &trial));
    proposed = vi_compute_log_joint(cx, chain, &trial);
  }
  if (!vi_accept_metropolis(chain, proposer, proposal, current.at[coordinate], proposed - *log_joint))
    return rewhitens ? rewhiten_state(cx, chain, &current) : VI_OK;
  chain->state->parameters = trial;
  *log_joint = proposed;
  return VI_OK;
}

/* A random-walk proposal in each coordinate, and then an independent one. */
static vi_status update_coordinates(vi_context *cx, vi_chain *chain, size_t first, size_t end) {
  if (first == end)
    return VI_OK;
  double log_joint = vi_compute_log_joint(cx, chain, &chain->state->parameters);
  for (int is_independent = 0; is_independent < 2; is_independent++)
    for (size_t k = first; k < end; k++)
      VI_TRY(update_coordinate(cx, chain, k, is_independent, &log_joint));
  return VI_OK;
}

vi_status vi_update_noise(vi_context *cx, vi_chain *chain) {
  const vi_hyperparameter_list *list = &chain->model->hyperparameters;
  return update_coordinates(cx, chain, vi_count_free(list, VI_PRIOR_WEIGHT), list->free_count);
}

/* The log of a prior with one weight is a log(lambda) - lambda energy(x), so lambda is Gamma given x. */
static vi_status draw_lambda(vi_context *cx, vi_chain *chain) {
  const vi_noise *noise = &chain->model->noise;
  vi_approximation *state = chain->state;
  const double rank =
      noise->hyper.prior ? (double)noise->hyper.prior->penalty.rank : state->problem->ridge_rank;
  const double shape = noise->extra_lambda_power + rank * vi_get_precision_exponent(&noise->hyper) / 2;
  const double block_energy =
      -vi_sum_log_density(cx, state, VI_PRIOR_ROWS, &state->parameters) / state->parameters.values.lambda;
  const double rate = noise->hyper.lambda_prior.rate + state->problem->penalty / 2 + block_energy;
  vi_theta theta = state->parameters.theta;
  theta.at[0] = log(vi_draw_gamma(&chain->random, shape) / rate);
  return vi_is_theta_allowed(chain->model, &theta) ? vi_set_theta(cx, state, &theta) : VI_OK;
}

/* Scales the penalised coefficients and the prior's sd together, which changes little where the data are
 * weak. */
static vi_status rescale_jointly(vi_context *cx, vi_chain *chain, size_t weight_count) {
  const vi_site_model *model = chain->model;
  const vi_matrix coefficients = vi_get_coefficients(vi_get_state(chain));
  const size_t nullity = vi_get_basis(model)->nullity;
  const vi_matrix penalised = vi_view_rows(coefficients, nullity, coefficients.rows - nullity);
  const vi_proposal proposal = vi_draw_proposal(&chain->scaling_proposer, &chain->random, 0, false);
  vi_parameters trial = chain->state->parameters;
  const double current = vi_compute_log_joint(cx, chain, &trial);
  vi_theta theta = trial.theta;
  for (size_t k = 0; k < weight_count; k++)
    theta.at[k] -= proposal.value * 2 / vi_get_precision_exponent(&model->noise.hyper);
  VI_TRY(vi_set_parameters(cx, model, &theta, &trial));
  vi_save_checkpoint(chain, &chain->start);
  vi_scale_matrix(penalised, exp(proposal.value));
  VI_TRY(vi_update_state(cx, chain, vi_get_target_model(chain)));
  double log_ratio = -INFINITY;
  if (vi_is_theta_allowed(model, &theta) && vi_is_feasible(chain))
    log_ratio = vi_compute_log_joint(cx, chain, &trial) - current + (double)penalised.rows * proposal.value;
  if (vi_accept_metropolis(chain, &chain->scaling_proposer, proposal, 0, log_ratio)) {
    chain->state->parameters = trial;
    chain->is_mapped = false;
  } else {
    vi_restore_checkpoint(chain, &chain->start);
  }
  return VI_OK;
}

/* The joint scaling evaluates a nonlinear model, so that takes it on every fourth sweep. */
vi_status vi_update_weights(vi_context *cx, vi_chain *chain) {
  const size_t weight_count = vi_count_free(&chain->model->hyperparameters, VI_PRIOR_WEIGHT);
  if (weight_count == 0)
    return VI_OK;
  VI_TRY(weight_count == 1 ? draw_lambda(cx, chain) : update_coordinates(cx, chain, 0, weight_count));
  if (vi_get_target_model(chain) && chain->sweep_count % 4 != 0)
    return VI_OK;
  return rescale_jointly(cx, chain, weight_count);
}
