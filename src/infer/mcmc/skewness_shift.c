/* A joint Metropolis-Hastings move of alpha and the coefficients. A change of alpha moves the bulk of the
 * noise, whose position many data determine, so the coefficients move by
 *
 *   (change of the bulk's offset) * C D' W (sigma / typical sigma),
 *
 * which is the response of the mean to that shift of the data. */
#include "infer/mcmc/chain.h"

/* Its two columns are in the metric's whitened coordinates, and in the coefficients. */
vi_status vi_compute_skewness_response(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                                       vi_sampler_shared *shared) {
  VI_SCRATCH(scratch);
  const vi_dense_problem *problem = vi_get_dense(q);
  const vi_matrix weighted_shift = vi_allocate_matrix(&scratch, problem->design.rows, 1);
  const vi_matrix rhs = vi_allocate_matrix(&scratch, problem->design.cols, 1);
  shared->skewness_response = vi_allocate_matrix(pool, problem->root.rows, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  const vi_matrix whitened = vi_view_columns(shared->skewness_response, 0, 1);
  for (size_t i = 0; i < weighted_shift.rows; i++)
    weighted_shift.values[i] =
        problem->sites.precision[i] * vi_get_row_sigma(q, i) / q->parameters.values.typical_sigma;
  vi_gemm(1, vi_view_transpose(problem->design), weighted_shift, 0, rhs);
  vi_gemm(1, vi_view_columns(problem->root, 0, rhs.rows), rhs, 0, whitened);
  vi_gemm(1, vi_view_transpose(problem->root), whitened, 0, vi_view_columns(shared->skewness_response, 1, 1));
  return VI_OK;
}

double vi_get_bulk_offset(const vi_chain *chain, const vi_parameters *parameters) {
  return chain->model->factors[VI_DATA_ROWS].ops->mixture->get_bulk_offset(parameters);
}

vi_status vi_shift_skewness(vi_context *cx, vi_chain *chain) {
  const vi_parameters *current = &chain->state->parameters;
  const size_t coordinate = vi_find_coordinate(&chain->model->hyperparameters, VI_SLOT(alpha));
  const double position = current->theta.at[coordinate];
  const double log_joint = vi_compute_log_joint(cx, chain, current);
  const bool is_independent = chain->sweep_count % (chain->is_tuning ? 2 : 4) != 0;
  const vi_proposal proposal =
      vi_draw_proposal(&chain->skewness_proposer, &chain->random, position, is_independent);
  vi_parameters trial = *current;
  vi_theta theta = trial.theta;
  theta.at[coordinate] = proposal.value;
  double log_ratio = -INFINITY;
  vi_save_checkpoint(chain, &chain->start);
  if (vi_is_theta_allowed(chain->model, &theta)) {
    VI_TRY(vi_set_parameters(cx, chain->model, &theta, &trial));
    vi_axpy(vi_get_bulk_offset(chain, &trial) - vi_get_bulk_offset(chain, current),
            vi_view_columns(chain->shared->skewness_response, 1, 1),
            vi_get_coefficients(vi_get_state(chain)));
    VI_TRY(vi_update_state(cx, chain, vi_get_target_model(chain)));
    if (vi_is_feasible(chain))
      log_ratio = vi_compute_log_joint(cx, chain, &trial) - log_joint;
  }
  if (vi_accept_metropolis(chain, &chain->skewness_proposer, proposal, position, log_ratio)) {
    chain->state->parameters = trial;
    chain->is_mapped = false;
  } else {
    vi_restore_checkpoint(chain, &chain->start);
  }
  return VI_OK;
}
