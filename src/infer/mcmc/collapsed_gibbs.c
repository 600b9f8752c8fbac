/* Partially collapsed Gibbs sampling. Given their latent variables, the factors are Gaussian, so theta is
 * updated on p(theta | latents, d) with the coefficients integrated out, and does not mix more slowly on a
 * finer grid. The coefficients are then drawn exactly. */
#include "infer/mcmc/chain.h"

bool vi_is_conditionally_gaussian(const vi_site_model *model, size_t block) {
  const vi_factor_ops *ops = model->factors[block].ops;
  return !ops || ops->mixture || (ops->traits & VI_EXACT_SITES);
}

static const vi_latent_ops *get_mixture(const vi_approximation *q, size_t block) {
  return vi_has_block(q, block) ? q->model->factors[block].ops->mixture : nullptr;
}

static vi_factor_rows select_block(const vi_approximation *q, size_t block) {
  return (vi_factor_rows){.factor = &q->model->factors[block],
                          .parameters = &q->parameters,
                          .count = q->problem->blocks[block].row_count};
}

/* The chain's own cache is near this theta, and saves rebuilding the likelihood's tables. */
static vi_status set_conditional_sites(vi_context *cx, const vi_chain *chain, const vi_theta *theta,
                                       vi_approximation *q) {
  q->parameters = chain->state->parameters;
  VI_TRY(vi_set_theta(cx, q, theta));
  for (size_t block = 0; block < VI_ROW_GROUPS; block++) {
    const vi_latent_ops *mixture = get_mixture(q, block);
    if (mixture)
      mixture->set_conditional_sites(select_block(q, block), chain->latents[block],
                                     q->problem->blocks[block].sites);
    else if (vi_has_exact_sites(q, block))
      vi_reset_sites(q, block);
  }
  return VI_OK;
}

/* The bounds take the metric's sites, for which a move must correct. */
vi_status vi_draw_latents(vi_context *cx, vi_chain *chain, bool *is_solved) {
  const vi_approximation *state = chain->state;
  const vi_site_block *blocks = chain->conditional->problem->blocks;
  for (size_t block = 0; block < VI_ROW_GROUPS; block++)
    if (get_mixture(state, block))
      get_mixture(state, block)
          ->draw_latents(select_block(state, block), state->problem->blocks[block].sites.residual,
                         &chain->random, chain->latents[block], blocks[block].sites.residual);
  VI_TRY(set_conditional_sites(cx, chain, &state->parameters.theta, chain->conditional));
  if (vi_has_block(state, VI_OWN_ROWS)) {
    const vi_metric *metric;
    VI_TRY(vi_get_metric(cx, &chain->shared->metrics, &state->parameters.values, &metric));
    vi_copy_sites(metric->q->problem->blocks[VI_OWN_ROWS], blocks[VI_OWN_ROWS].sites);
  }
  return vi_solve_approximation(cx, chain->conditional, false, is_solved);
}

/* An exact site is its factor over that factor's value at zero, which is the root of precision / (2 pi). */
static double sum_data_log_normalisers(const vi_approximation *q) {
  const vi_site_block data = vi_get_data_block(q);
  const vi_latent_ops *mixture = get_mixture(q, VI_DATA_ROWS);
  if (mixture)
    return mixture->sum_log_normalisers(select_block(q, VI_DATA_ROWS), data.sites);
  static const double ZEROS[VI_ROW_BATCH] = {};
  double sum = vi_score_discarded_rows(q->model, &q->parameters.values);
  for (size_t first = 0; first < data.row_count; first += VI_ROW_BATCH) {
    const vi_factor_rows rows =
        vi_select_batch(&q->model->factors[VI_DATA_ROWS], &q->parameters, first, data.row_count);
    double log_density[VI_ROW_BATCH];
    rows.factor->ops->compute_log_density(rows, ZEROS, nullptr, log_density);
    for (size_t i = 0; i < rows.count; i++)
      sum += log_density[i];
  }
  return sum;
}

/* Up to a constant. */
static double compute_collapsed_density(const vi_approximation *q) {
  return vi_compute_dense_log_integral(vi_get_dense(q)) + sum_data_log_normalisers(q) +
         q->parameters.prior_log_normaliser +
         vi_compute_log_hyperprior(&q->model->hyperparameters, &q->parameters.values);
}

/* A ridge changes neither the Gram matrix nor the right-hand side. */
static vi_status solve_trial(vi_context *cx, vi_chain *chain, size_t coordinate, const vi_theta *theta,
                             bool *is_solved) {
  const vi_dense_problem *current = vi_get_dense(chain->conditional);
  vi_dense_problem *trial = vi_get_dense(chain->trial);
  VI_TRY(set_conditional_sites(cx, chain, theta, chain->trial));
  const bool is_weight = vi_get_free(&chain->model->hyperparameters, coordinate)->effect == VI_PRIOR_WEIGHT;
  if (!is_weight || vi_has_block(chain->trial, VI_PRIOR_ROWS))
    return vi_solve_approximation(cx, chain->trial, false, is_solved);
  vi_copy_matrix(current->gram, trial->gram);
  vi_copy_matrix(vi_as_column(current->rhs, current->gram.rows),
                 vi_as_column(trial->rhs, current->gram.rows));
  *is_solved = trial->base.ops->change_ridge(&trial->base);
  return VI_OK;
}

static vi_status update_coordinate(vi_context *cx, vi_chain *chain, size_t coordinate) {
  vi_approximation *current = chain->conditional;
  vi_adaptive_proposal *proposer = &chain->collapsed_proposers[coordinate];
  vi_theta theta = current->parameters.theta;
  const double position = theta.at[coordinate];
  const bool is_independent = vi_draw_uniform(&chain->random) < (chain->is_tuning ? 0.5 : 0.7);
  const vi_proposal proposal = vi_draw_proposal(proposer, &chain->random, position, is_independent);
  theta.at[coordinate] = proposal.value;
  bool is_solved = false;
  if (vi_is_theta_allowed(chain->model, &theta))
    VI_TRY(solve_trial(cx, chain, coordinate, &theta, &is_solved));
  const double log_ratio =
      is_solved ? compute_collapsed_density(chain->trial) - compute_collapsed_density(current) : -INFINITY;
  if (vi_accept_metropolis(chain, proposer, proposal, position, log_ratio)) {
    chain->conditional = chain->trial;
    chain->trial = current;
  }
  return VI_OK;
}

/* The distribution of the latent w depends on nu, which therefore never takes this move. */
vi_status vi_run_collapsed_gibbs(vi_context *cx, vi_chain *chain) {
  const vi_site_model *model = chain->model;
  const bool is_noise_coupled =
      chain->shared->dof > VI_COLLAPSED_NOISE_DOF_FRACTION * vi_count_data(chain->state) ||
      vi_has_row_whitening(&model->noise) || vi_is_lambda_tied(&model->noise);
  for (size_t k = 0; k < model->hyperparameters.free_count; k++) {
    const vi_hyperparameter *parameter = vi_get_free(&model->hyperparameters, k);
    if (parameter->effect == VI_PRIOR_WEIGHT || (is_noise_coupled && parameter->slot != VI_SLOT(nu)))
      VI_TRY(update_coordinate(cx, chain, k));
  }
  const vi_dense_problem *conditional = vi_get_dense(chain->conditional);
  const vi_matrix coefficients = vi_get_coefficients(vi_get_state(chain));
  const vi_matrix normals = vi_get_coefficients(vi_get_dense(chain->trial));
  vi_draw_normals(&chain->random, normals.values, normals.rows);
  vi_copy_matrix(vi_get_coefficients(conditional), coefficients);
  vi_gemm(1, vi_view_transpose(conditional->root), normals, 1, coefficients);
  chain->state->parameters = chain->conditional->parameters;
  VI_TRY(vi_set_theta(cx, chain->state, &chain->conditional->parameters.theta));
  vi_update_residuals(vi_get_state(chain));
  return VI_OK;
}
