/* Tikhonov regularisation by iterative solves of the normal equations, for the sparse and krylov engines:
 *
 *   (H' W H + eta L'L) x = H' W d.
 *
 * Each solve is warm-started from the solution at the previous eta. */
#include "engine/implicit/tikhonov_terms.h"

#include "base/simd.h"
#include "stats/random.h"
#include <math.h>

/* Limits on the squared error of the mean, in posterior sds. */
static constexpr double TIGHT_TOLERANCE = 1e-6;
static constexpr double STOCHASTIC_TOLERANCE = 1e-4;

typedef struct {
  vi_system_solver *solver;
  vi_matrix mean;
  vi_matrix correction; /* the right-hand side of the next solve, and then its solution */
  double misfit, penalty, dof;
  size_t first_solve_iterations;
  size_t probe_count; /* for the dof; the same probes at every eta keep the dof smooth in eta */
} tikhonov_state;

/* Hutchinson's estimate of trace(B' diag(weights) B) for a group's operator B, times the number of probes. */
static vi_status estimate_trace(vi_context *cx, const tikhonov_state *state, size_t group,
                                const double *weights, double *trace) {
  constexpr int PROBE_COUNT = 2;
  const vi_implicit_system *system = state->solver->system;
  const vi_matrix product = vi_get_group_workspace(state->solver, group, 1);
  const vi_matrix probe = state->correction;
  double sum = 0;
  for (size_t k = 0; k < PROBE_COUNT; k++) {
    const vi_random random = {.seed = 1, .family = VI_STREAM_SKETCH, .stream = k};
    vi_fill_matrix(probe, 0);
    vi_draw_rademacher(random, system->local_ranges[VI_OWN_ROWS].first, probe.values,
                       system->operators[group].cols);
    VI_TRY(vi_apply_group(cx, state->solver, group, probe, product));
    VI_PARALLEL_SUM(i, product.rows,
                    sum += (weights ? weights[i] : 1) * product.values[i] * product.values[i], sum);
  }
  vi_allreduce_sum(cx, &sum, 1);
  *trace = sum;
  return VI_OK;
}

static vi_status prepare_solver(vi_context *cx, vi_implicit_tikhonov *problem) {
  const size_t size = vi_get_system_size(problem->system);
  const tikhonov_state initial = {.mean = vi_allocate_zero_matrix(problem->pool, size, 1),
                                  .correction = vi_allocate_matrix(problem->pool, size, 1),
                                  .misfit = problem->data_sum_of_squares};
  tikhonov_state *state = VI_NEW(problem->pool, tikhonov_state, 1);
  VI_TRY(vi_check_allocation(cx, problem->pool));
  *state = initial;
  problem->state = state;
  VI_TRY(vi_create_system_solver(cx, problem->pool, problem->system, &state->solver));
  double data_trace;
  double prior_trace = 1;
  VI_TRY(estimate_trace(cx, state, VI_DATA_ROWS, problem->row_weights, &data_trace));
  if (problem->system->rank > 0)
    VI_TRY(estimate_trace(cx, state, VI_PRIOR_ROWS, nullptr, &prior_trace));
  problem->typical_eta = data_trace / (prior_trace > 0 ? prior_trace : 1);
  return VI_OK;
}

/* Computes the misfit and the penalty of the current mean. If `needs_residual` is set, state->correction
 * receives the residual of the normal equations. */
static vi_status evaluate_objective(vi_context *cx, const vi_implicit_tikhonov *problem, double eta,
                                    bool needs_residual) {
  tikhonov_state *state = problem->state;
  const double *data = problem->data;
  const double *weights = problem->row_weights;
  const vi_matrix data_rows = vi_get_group_workspace(state->solver, VI_DATA_ROWS, 1);
  double misfit = 0, penalty = 0;
  vi_fill_matrix(state->correction, 0);
  VI_TRY(vi_apply_group(cx, state->solver, VI_DATA_ROWS, state->mean, data_rows));
  double *values = data_rows.values;
  VI_PARALLEL_SUM(
      i, data_rows.rows,
      {
        const double residual = data[i] - values[i];
        values[i] = weights ? weights[i] * residual : residual;
        misfit += values[i] * residual;
      },
      misfit);
  if (needs_residual)
    VI_TRY(vi_add_group_adjoint_product(cx, state->solver, VI_DATA_ROWS, 1, data_rows, state->correction));
  if (problem->system->rank > 0) {
    const vi_matrix prior_rows = vi_get_group_workspace(state->solver, VI_PRIOR_ROWS, 1);
    VI_TRY(vi_apply_group(cx, state->solver, VI_PRIOR_ROWS, state->mean, prior_rows));
    VI_PARALLEL_SUM(i, prior_rows.rows, penalty += vi_square(prior_rows.values[i]), penalty);
    if (needs_residual)
      VI_TRY(vi_add_group_adjoint_product(cx, state->solver, VI_PRIOR_ROWS, -eta, prior_rows,
                                          state->correction));
  }
  double sums[] = {misfit, penalty};
  vi_allreduce_sum(cx, sums, VI_COUNT(sums));
  state->misfit = sums[0];
  state->penalty = sums[1];
  return VI_OK;
}

/* `tolerance` limits the squared error of the mean, in posterior sds, with the noise variance estimated from
 * the objective. If the objective falls by many orders of magnitude, cancellation has spoiled that estimate,
 * and one step of iterative refinement follows. */
static vi_status solve_for_mean(vi_context *cx, const vi_implicit_tikhonov *problem, double eta,
                                double tolerance) {
  tikhonov_state *state = problem->state;
  const vi_weights weights[VI_ROW_GROUPS] = {[VI_DATA_ROWS] = {.all = 1, .each = problem->row_weights},
                                             [VI_PRIOR_ROWS] = {.all = eta}};
  VI_TRY(vi_set_solver_weights(cx, state->solver, weights));
  for (int pass = 0; pass < 2 && !state->solver->has_broken_down; pass++) {
    VI_TRY(evaluate_objective(cx, problem, eta, true));
    const double initial_objective = state->misfit + eta * state->penalty;
    const vi_pcg_tolerance limits = {.objective_fraction = tolerance / problem->row_count,
                                     .objective = initial_objective};
    VI_TRY(vi_solve_pcg(cx, state->solver, state->correction, limits));
    if (!state->solver->has_broken_down)
      vi_axpy(1, state->correction, state->mean);
    VI_TRY(evaluate_objective(cx, problem, eta, false));
    if (state->misfit + eta * state->penalty > 1e-8 * initial_objective)
      break;
  }
  return VI_OK;
}

static size_t choose_iteration_limit(const vi_implicit_tikhonov *problem, double eta) {
  const tikhonov_state *state = problem->state;
  if (state->first_solve_iterations == 0 || eta > problem->typical_eta)
    return VI_MAX_PCG_ITERATIONS;
  const double affordable = VI_LOW_ETA_WORK_BUDGET / (double)vi_get_global_system_size(problem->system);
  const double clamped = fmax(fmin(affordable, VI_MAX_LOW_ETA_ITERATIONS), VI_MIN_LOW_ETA_ITERATIONS);
  const double limit = fmax(clamped, VI_LOW_ETA_ITERATION_GROWTH * (double)state->first_solve_iterations);
  return (size_t)fmin(problem->iteration_limit_factor * limit, VI_MAX_PCG_ITERATIONS / 4.0);
}

/* The posterior sd of log(eta) is about sqrt(2 / dof), and its Monte Carlo error is that over the square root
 * of the probe count. So only a small dof needs many probes, and their total cost is capped. */
static double choose_probe_count(const vi_implicit_system *system, double dof) {
  const double affordable = 4e5 / (double)vi_get_global_system_size(system);
  return fmin(fmin(5000 / dof, 128), affordable);
}

static vi_status compute_terms(vi_context *cx, vi_implicit_tikhonov *problem, double eta, double progress,
                               vi_tikhonov_terms *out) {
  tikhonov_state *state = problem->state;
  vi_system_solver *solver = state->solver;
  const vi_implicit_system *system = problem->system;
  double tolerance = TIGHT_TOLERANCE;
  if (!system->engine->is_exact)
    tolerance = fmax(TIGHT_TOLERANCE, TIGHT_TOLERANCE * state->dof * sqrt(state->dof));
  solver->stage = "choosing the weight";
  solver->progress = progress;
  solver->max_iterations = choose_iteration_limit(problem, eta);
  VI_TRY(solve_for_mean(cx, problem, eta, tolerance));
  if (state->first_solve_iterations == 0)
    state->first_solve_iterations = solver->iteration_count;

  state->probe_count = vi_max(state->probe_count, 2);
  vi_variance_query query = {
      .min_probes = state->probe_count, .tolerance = fmax(1e-3 * state->dof, 1e-3), .seed = problem->seed};
  VI_TRY(system->engine->compute_variances(cx, solver, &query));
  const double target_probe_count = choose_probe_count(system, query.dof);
  if (query.probe_count > 0 && !solver->has_broken_down &&
      target_probe_count > 2 * (double)state->probe_count) {
    state->probe_count = (size_t)target_probe_count;
    query.min_probes = state->probe_count;
    VI_TRY(system->engine->compute_variances(cx, solver, &query));
  }
  if (!solver->has_broken_down)
    state->dof = fmax(query.dof, 0);
  *out = (vi_tikhonov_terms){.log_det =
                                 query.log_det - (double)system->rank * log(eta) - 2 * system->prior_log_det,
                             .objective = state->misfit + eta * state->penalty,
                             .dof = solver->has_broken_down ? NAN : query.dof,
                             .misfit = state->misfit,
                             .penalty = state->penalty};
  return VI_OK;
}

static vi_status compute_moments(vi_context *cx, vi_pool *pool, vi_implicit_tikhonov *problem, double eta,
                                 vi_variance_query *query, vi_implicit_tikhonov_moments *out) {
  VI_SCRATCH(scratch);
  const tikhonov_state *state = problem->state;
  vi_system_solver *solver = state->solver;
  const vi_implicit_system *system = problem->system;
  const bool is_deferred = system->engine->defers_row_variances;
  const size_t row_count = is_deferred ? 0 : system->operators[VI_DATA_ROWS].rows;
  const double *weights = problem->row_weights;
  double *row_variance = is_deferred ? nullptr : vi_allocate_doubles(pool, row_count);
  query->cavity[VI_DATA_ROWS] = row_variance;
  query->variance = vi_allocate_doubles(pool, state->mean.rows);
  query->one_minus_leverage[VI_DATA_ROWS] = vi_allocate(&scratch, row_count, sizeof(float));
  VI_TRY(vi_check_allocation(cx, &scratch));
  solver->max_iterations = VI_MAX_PCG_ITERATIONS;
  solver->stage = "finding error bars";
  solver->progress = (double)(query->stream - 1) * query->progress_fraction;
  VI_TRY(solve_for_mean(cx, problem, eta, system->engine->is_exact ? TIGHT_TOLERANCE : STOCHASTIC_TOLERANCE));
  *out = (vi_implicit_tikhonov_moments){.mean = vi_clone_matrix(pool, state->mean).values,
                                        .variance = {.all = 1, .each = query->variance},
                                        .row_variance = {.all = 1, .each = row_variance}};
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(system->engine->compute_variances(cx, solver, query));
  VI_FOR_EACH(i, row_count,
              row_variance[i] = vi_get_marginal_variance(row_variance[i], weights ? weights[i] : 1));
  return solver->has_broken_down ? vi_report_solver_breakdown(cx, system) : VI_OK;
}

const vi_implicit_tikhonov_ops vi_iterative_tikhonov_ops = {
    .prepare = prepare_solver, .compute_terms = compute_terms, .compute_moments = compute_moments};
