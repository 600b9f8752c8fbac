/* Preconditioned Crank-Nicolson steps in the coordinates of a transport map,
 *
 *   y = w + projector' remainder(w),
 *
 * the whitened coefficients at which the linearisation would fit the model's values at w. Most of a model's
 * curvature is that of its parametrisation, so the posterior is nearly normal in y, and a step can be as long
 * as the posterior is wide. The inverse takes a few evaluations of the model, and the Jacobian one for each
 * unknown. */
#include "infer/mcmc/chain.h"

#include "base/factorisation.h"

/* The proposals leave a Student-t distribution in y invariant, whose tails are heavier than the posterior's.
 */
static constexpr double REFERENCE_DOF = 8;
static constexpr double TARGET_ACCEPTANCE = 0.35;

/* In whitened coordinates. */
static constexpr double TOLERANCE = 3e-4;
static constexpr double ROUND_TRIP_TOLERANCE = 0.02;
static constexpr double DIFFERENCE_STEP = 1e-4;

static constexpr int MAX_ITERATIONS = 20;

vi_status vi_create_transport_map(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                                  vi_transport_map *map) {
  VI_SCRATCH(scratch);
  const vi_dense_problem *problem = vi_get_dense(q);
  const vi_whitening *whitening = q->model->nonlinearity.whitening;
  const vi_matrix weighted = vi_allocate_matrix(&scratch, problem->design.rows, problem->root.rows);
  *map = (vi_transport_map){.reference = problem,
                            .projector = vi_allocate_matrix(pool, whitening->source_rows, weighted.cols)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_gemm(1, problem->design, vi_view_transpose(vi_view_columns(problem->root, 0, problem->design.cols)), 0,
          weighted);
  for (size_t j = 0; j < weighted.cols; j++)
    for (size_t i = 0; i < weighted.rows; i++)
      VI_AT(weighted, i, j) *= problem->sites.precision[i];
  vi_unwhiten_weights(q, weighted, map->projector);
  return VI_OK;
}

typedef struct {
  vi_chain *chain;
  const vi_transport_map *map;
  vi_matrix w, y;
  vi_matrix jacobian, workspace;
} transport;

/* Moves the state to w, and computes y. */
static vi_status apply_map(vi_context *cx, const transport *job, bool *exists) {
  const vi_matrix coefficients = vi_as_column(vi_get_state(job->chain)->mean, job->w.rows);
  vi_copy_matrix(vi_as_column(job->map->reference->mean, job->w.rows), coefficients);
  vi_gemm(1, vi_view_transpose(job->map->reference->root), job->w, 1, coefficients);
  VI_TRY(vi_update_nonlinear_terms(cx, job->chain, vi_get_target_model(job->chain)));
  vi_copy_matrix(job->w, job->y);
  vi_gemm(1, vi_view_transpose(job->map->projector),
          vi_as_column(job->chain->nonlinear.remainder, job->map->projector.rows), 1, job->y);
  *exists = vi_compute_max_abs(job->y) < 1e10;
  return VI_OK;
}

/* Broyden's method, from a start that depends on the target alone. `jacobian` holds the inverse Jacobian. */
static vi_status invert_map(vi_context *cx, const transport *job, vi_matrix target, bool *has_converged) {
  const vi_matrix step = vi_view_columns(job->workspace, 0, 1), next = vi_view_columns(job->workspace, 1, 1),
                  row = vi_view_columns(job->workspace, 2, 1);
  vi_copy_matrix(target, job->w);
  vi_set_identity(job->jacobian);
  for (int iteration = 0; iteration < MAX_ITERATIONS; iteration++) {
    VI_TRY(apply_map(cx, job, has_converged));
    vi_axpy(-1, target, job->y);
    if (!*has_converged || vi_compute_max_abs(job->y) < TOLERANCE)
      return VI_OK;
    vi_gemm(-1, job->jacobian, job->y, 0, next);
    if (iteration > 0) {
      const double denominator = vi_sum_squares(step) - vi_dot(step.values, next.values, step.rows);
      vi_gemm(1 / denominator, vi_view_transpose(job->jacobian), step, 0, row);
      vi_gemm(1, next, vi_view_transpose(row), 1, job->jacobian);
      vi_gemm(-1, job->jacobian, job->y, 0, next);
    }
    vi_copy_matrix(next, step);
    vi_axpy(1, step, job->w);
  }
  *has_converged = false;
  return VI_OK;
}

/* The log determinant of dy/dw at the state, where y is known; NaN if the model fails nearby. It leaves
 * the state elsewhere. */
static vi_status compute_log_determinant(vi_context *cx, const transport *job, vi_matrix y,
                                         double *log_determinant) {
  bool exists = true;
  for (size_t j = 0; j < y.rows && exists; j++) {
    job->w.values[j] += DIFFERENCE_STEP;
    VI_TRY(apply_map(cx, job, &exists));
    job->w.values[j] -= DIFFERENCE_STEP;
    vi_axpy(-1, y, job->y);
    vi_copy_matrix(job->y, vi_view_columns(job->jacobian, j, 1));
  }
  *log_determinant = exists ? 0 : NAN;
  if (exists)
    VI_TRY(vi_factorise_qr(cx, (vi_householder_product){job->jacobian, job->workspace.values}));
  for (size_t j = 0; j < y.rows; j++)
    *log_determinant += log(fabs(VI_AT(job->jacobian, j, j)) / DIFFERENCE_STEP);
  return VI_OK;
}

/* Maps the state. The move is reversible only if the inverse map returns to it. */
static vi_status map_state(vi_context *cx, const transport *job, vi_matrix state_w) {
  vi_chain *chain = job->chain;
  const vi_matrix y = vi_as_column(chain->mapped, state_w.rows);
  bool has_converged;
  vi_copy_matrix(vi_as_column(vi_get_state(chain)->mean, state_w.rows), state_w);
  vi_axpy(-1, vi_as_column(job->map->reference->mean, state_w.rows), state_w);
  vi_solve_triangular(vi_view_transpose(job->map->reference->root), false, state_w);
  vi_copy_matrix(state_w, y);
  vi_gemm(1, vi_view_transpose(job->map->projector),
          vi_as_column(chain->nonlinear.remainder, job->map->projector.rows), 1, y);
  vi_save_checkpoint(chain, &chain->start);
  VI_TRY(invert_map(cx, job, y, &has_converged));
  vi_axpy(-1, state_w, job->w);
  chain->log_determinant = NAN;
  if (has_converged &&
      vi_compute_max_abs(job->w) < ROUND_TRIP_TOLERANCE * (1 + vi_compute_max_abs(state_w))) {
    vi_copy_matrix(state_w, job->w);
    VI_TRY(compute_log_determinant(cx, job, y, &chain->log_determinant));
  }
  vi_restore_checkpoint(chain, &chain->start);
  chain->is_mapped = true;
  return VI_OK;
}

static double compute_log_reference(vi_matrix y) {
  return -(REFERENCE_DOF + (double)y.rows) / 2 * log1p(vi_sum_squares(y) / REFERENCE_DOF);
}

/* The proposals' centre follows the skewness. */
static void shift_centre(const vi_chain *chain, double sign, vi_matrix y) {
  const vi_sampler_shared *shared = chain->shared;
  if (shared->skewness_response.values)
    vi_axpy(sign * (vi_get_bulk_offset(chain, &chain->state->parameters) -
                    vi_get_bulk_offset(chain, &shared->metrics.reference->parameters)),
            vi_view_columns(shared->skewness_response, 0, 1), y);
}

/* A Crank-Nicolson step, at a scale that is drawn given y. */
static void propose_pcn(vi_chain *chain, vi_matrix from, vi_matrix to) {
  const double scale = sqrt((REFERENCE_DOF + vi_sum_squares(from)) /
                            (2 * vi_draw_gamma(&chain->random, (REFERENCE_DOF + (double)from.rows) / 2))),
               angle = chain->angle * fmin(1, 4 * vi_draw_uniform(&chain->random));
  vi_draw_normals(&chain->random, to.values, to.rows);
  vi_scale_matrix(to, scale * sin(angle));
  vi_axpy(cos(angle), from, to);
}

vi_status vi_run_transport_pcn(vi_context *cx, vi_chain *chain) {
  VI_SCRATCH(scratch);
  const size_t size = vi_get_state(chain)->root.rows;
  const vi_matrix all = vi_allocate_matrix(&scratch, size, size + 6), target = vi_view_columns(all, 2, 1),
                  from = vi_as_column(chain->mapped, size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const transport job = {chain,
                         &chain->shared->transport,
                         vi_view_columns(all, 0, 1),
                         vi_view_columns(all, 1, 1),
                         vi_view_columns(all, 6, size),
                         vi_view_columns(all, 3, 3)};
  if (!chain->is_mapped)
    VI_TRY(map_state(cx, &job, target));
  if (isnan(chain->log_determinant))
    return VI_OK;
  shift_centre(chain, -1, from);
  const double initial_log_weight = vi_compute_log_joint(cx, chain, &chain->state->parameters) -
                                    chain->log_determinant - compute_log_reference(from);
  double log_ratio = -INFINITY, log_determinant = NAN;
  bool has_converged;
  propose_pcn(chain, from, target);
  const double reference = compute_log_reference(target);
  shift_centre(chain, 1, from);
  shift_centre(chain, 1, target);
  vi_save_checkpoint(chain, &chain->start);
  VI_TRY(invert_map(cx, &job, target, &has_converged));
  vi_axpy(1, job.y, target);
  if (has_converged)
    vi_update_state_residuals(chain);
  if (has_converged && vi_is_feasible(chain)) {
    log_ratio = vi_compute_log_joint(cx, chain, &chain->state->parameters) - reference - initial_log_weight;
    vi_save_checkpoint(chain, &chain->end);
    VI_TRY(compute_log_determinant(cx, &job, target, &log_determinant));
  }
  const bool accepted =
      vi_accept_and_tune(chain, log_ratio - log_determinant, TARGET_ACCEPTANCE, M_PI_2, &chain->angle);
  if (accepted) {
    vi_copy_matrix(target, from);
    chain->log_determinant = log_determinant;
  }
  vi_restore_checkpoint(chain, accepted ? &chain->end : &chain->start);
  return VI_OK;
}
