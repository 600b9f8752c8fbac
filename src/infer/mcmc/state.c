/* A chain's residuals and its log joint density. For a nonlinear model, the residuals are
 * data - design c - whitened remainder(c), where the remainder is the model less its linearisation. */
#include "infer/mcmc/chain.h"

#include "infer/posterior/draws.h"

double vi_compute_log_joint(const vi_context *cx, const vi_chain *chain, const vi_parameters *parameters) {
  const vi_approximation *state = chain->state;
  double log_prior;
  if (vi_has_block(state, VI_PRIOR_ROWS))
    log_prior = parameters->prior_log_normaliser + vi_sum_log_density(cx, state, VI_PRIOR_ROWS, parameters);
  else
    log_prior = vi_score_prior(cx, state, parameters);
  return vi_sum_log_density(cx, state, VI_DATA_ROWS, parameters) + state->problem->log_jacobian + log_prior +
         chain->nonlinear.log_prior +
         vi_compute_log_hyperprior(&chain->model->hyperparameters, &parameters->values);
}

bool vi_is_feasible(const vi_chain *chain) {
  const vi_metric_lattice *metrics = &chain->shared->metrics;
  const double *residual = vi_get_state(chain)->sites.residual;
  for (size_t k = 0; k < metrics->constraint_count; k++)
    if (!vi_satisfies(metrics->constraints[k], residual[metrics->constraints[k].row]))
      return false;
  return true;
}

static vi_matrix get_remainder(const vi_chain *chain, const vi_nonlinear_terms *terms) {
  const size_t row_count = vi_get_target_model(chain) ? chain->model->nonlinearity.whitening->source_rows : 0;
  return vi_as_column(terms->remainder, row_count);
}

vi_status vi_allocate_state(vi_context *cx, vi_pool *pool, vi_chain *chain) {
  const vi_dense_problem *state = vi_get_state(chain);
  const size_t size = state->root.rows;
  const size_t remainder_rows = get_remainder(chain, &chain->nonlinear).rows;
  chain->nonlinear.remainder = vi_allocate_doubles(pool, remainder_rows);
  chain->start = (vi_checkpoint){.coefficients = vi_allocate_doubles(pool, size),
                                 .nonlinear.remainder = vi_allocate_doubles(pool, remainder_rows)};
  chain->end = (vi_checkpoint){.coefficients = vi_allocate_doubles(pool, size),
                               .nonlinear.remainder = vi_allocate_doubles(pool, remainder_rows)};
  chain->mapped = vi_allocate_doubles(pool, size);
  chain->workspace = vi_allocate_doubles(pool, 2 * (remainder_rows + chain->shared->basis.rows));
  for (size_t block = 0; block < VI_ROW_GROUPS; block++) {
    const size_t row_count = state->base.blocks[block].row_count;
    chain->latents[block] = (vi_latent_arrays){.w = vi_allocate_doubles(pool, row_count),
                                               .z = vi_allocate_doubles(pool, row_count)};
  }
  return vi_check_allocation(cx, pool);
}

void vi_update_state_residuals(vi_chain *chain) {
  vi_dense_problem *state = vi_get_state(chain);
  vi_update_residuals(state);
  if (!vi_get_target_model(chain))
    return;
  const size_t row_count = state->design.rows;
  const vi_matrix whitened = vi_as_column(chain->workspace, row_count);
  const vi_matrix decorrelated = vi_as_column(chain->workspace + row_count, row_count);
  vi_whiten(chain->model->nonlinearity.whitening, get_remainder(chain, &chain->nonlinear), 0, whitened);
  vi_whiten_ar1(vi_get_row_whitening(&chain->model->groups, &chain->state->parameters.values, 0), whitened,
                decorrelated);
  vi_axpy(-1, decorrelated, vi_as_column(state->sites.residual, row_count));
}

static vi_matrix compute_unknowns(const vi_chain *chain) {
  const vi_sampler_shared *shared = chain->shared;
  const size_t remainder_rows = get_remainder(chain, &chain->nonlinear).rows;
  const vi_matrix x = vi_as_column(chain->workspace + 2 * remainder_rows, shared->basis.rows);
  vi_gemm(1, shared->basis, vi_get_coefficients(vi_get_state(chain)), 0, x);
  vi_shift_and_clip_draws(shared->offset, chain->model->bounds, x);
  return x;
}

vi_status vi_update_nonlinear_terms(vi_context *cx, vi_chain *chain, const vi_remainder_model *model) {
  const vi_matrix x = compute_unknowns(chain);
  VI_TRY(vi_evaluate_remainders(cx, model, x, get_remainder(chain, &chain->nonlinear)));
  const bool has_failed = isnan(*chain->nonlinear.remainder);
  chain->nonlinear.log_prior =
      has_failed
          ? -INFINITY
          : vi_compute_log_prior_remainder(&model->linearisation->prior_approximation, x.values, nullptr);
  return VI_OK;
}

vi_status vi_update_state(vi_context *cx, vi_chain *chain, const vi_remainder_model *model) {
  if (model)
    VI_TRY(vi_update_nonlinear_terms(cx, chain, model));
  vi_update_state_residuals(chain);
  return VI_OK;
}

void vi_unwhiten_weights(const vi_approximation *q, vi_matrix weights, vi_matrix unwhitened) {
  const vi_whitening *whitening = q->model->nonlinearity.whitening;
  vi_whiten_ar1_adjoint(vi_get_row_whitening(&q->model->groups, &q->parameters.values, 0), weights);
  if (whitening->cholesky.values)
    vi_solve_triangular(vi_view_transpose(whitening->cholesky), false, weights);
  vi_whiten_adjoint(whitening, weights, unwhitened);
}

vi_status vi_add_nonlinear_gradient(vi_context *cx, const vi_chain *chain, const double *derivatives,
                                    vi_matrix gradient) {
  const vi_whitening *whitening = chain->model->nonlinearity.whitening;
  const vi_matrix x = compute_unknowns(chain);
  const vi_matrix x_gradient = vi_as_column(x.values + x.rows, x.rows);
  const vi_matrix whitened = vi_as_column(chain->workspace, whitening->rows);
  const vi_matrix weights = vi_as_column(chain->workspace + whitening->source_rows, whitening->source_rows);
  vi_fill_matrix(whitened, 0);
  vi_axpy(-1, vi_as_column(derivatives, whitened.rows), whitened);
  vi_unwhiten_weights(chain->state, whitened, weights);
  vi_fill_matrix(x_gradient, 0);
  vi_compute_log_prior_remainder(&chain->gradient_model->linearisation->prior_approximation, x.values,
                                 x_gradient.values);
  VI_TRY(vi_add_remainder_gradient(cx, chain->gradient_model, x.values, chain->nonlinear.remainder,
                                   weights.values, x_gradient.values));
  vi_gemm(1, vi_view_transpose(chain->shared->basis), x_gradient, 1, gradient);
  return VI_OK;
}

void vi_save_checkpoint(const vi_chain *chain, vi_checkpoint *checkpoint) {
  const vi_matrix coefficients = vi_get_coefficients(vi_get_state(chain));
  vi_copy_matrix(coefficients, vi_as_column(checkpoint->coefficients, coefficients.rows));
  vi_copy_matrix(get_remainder(chain, &chain->nonlinear), get_remainder(chain, &checkpoint->nonlinear));
  checkpoint->nonlinear.log_prior = chain->nonlinear.log_prior;
}

void vi_restore_checkpoint(vi_chain *chain, const vi_checkpoint *checkpoint) {
  const vi_matrix coefficients = vi_get_coefficients(vi_get_state(chain));
  vi_copy_matrix(vi_as_column(checkpoint->coefficients, coefficients.rows), coefficients);
  vi_copy_matrix(get_remainder(chain, &checkpoint->nonlinear), get_remainder(chain, &chain->nonlinear));
  chain->nonlinear.log_prior = checkpoint->nonlinear.log_prior;
  vi_update_state_residuals(chain);
}

bool vi_accept_metropolis(vi_chain *chain, vi_adaptive_proposal *proposer, vi_proposal proposal,
                          double current, double log_ratio) {
  const double probability = vi_compute_acceptance_probability(log_ratio + proposal.log_hastings_ratio);
  const bool is_accepted = vi_draw_uniform(&chain->random) < probability;
  if (chain->is_tuning)
    vi_adapt_proposal(proposer, proposal, probability, is_accepted ? proposal.value : current);
  return is_accepted;
}

/* The tuning is a Robbins-Monro iteration in the log of the length. */
bool vi_accept_and_tune(vi_chain *chain, double log_ratio, double target_rate, double max_length,
                        double *length) {
  const double probability = vi_compute_acceptance_probability(log_ratio);
  if (chain->is_tuning) {
    const double log_change = (probability - target_rate) * 2 / sqrt((double)chain->sweep_count + 5);
    *length = fmin(*length * exp(log_change), max_length);
  }
  return vi_draw_uniform(&chain->random) < probability;
}
