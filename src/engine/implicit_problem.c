/* One Newton step, mean += A^-1 gradient, by preconditioned conjugate gradients. The variances are exact on
 * the sparse engine. On the Krylov engine they are sampled, and averaged over the sweeps in which the
 * hyperparameters are stationary. */
#include "engine/implicit_problem.h"

#include "base/policy.h"
#include "base/simd.h"
#include <math.h>

/* Squared errors of the mean, in sds: for each unknown during the sweeps, and in all at the end. */
static constexpr double SWEEP_ERROR_PER_UNKNOWN = 1e-5;
static constexpr double FINAL_ERROR = 1e-4;

static double count_all_unknowns(const vi_implicit_problem *problem) {
  return (double)problem->operators.system->local_ranges[VI_OWN_ROWS].all;
}

static vi_status create_problem(vi_context *cx, vi_pool *pool, const void *description,
                                vi_weighted_problem **created) {
  const vi_implicit_operators *operators = description;
  const size_t row_count = operators->whitening->rows;
  const size_t source_row_count = operators->whitening->source_rows;
  const size_t size = vi_get_system_size(operators->system);
  double *weights = vi_allocate_doubles(operators->result_pool, source_row_count);
  const bool is_white = vi_is_identity_whitening(operators->whitening);
  const vi_implicit_problem initial = {
      .base = {.ops = &vi_implicit_solver,
               .blocks[VI_DATA_ROWS] = {.sites = {.precision = is_white
                                                                   ? weights
                                                                   : vi_allocate_doubles(pool, row_count),
                                                  .shift = vi_allocate_doubles(pool, row_count),
                                                  .residual = vi_allocate_doubles(pool, row_count),
                                                  .variance = vi_allocate_doubles(pool, row_count)},
                                        .row_count = row_count},
               .ridge_rank = (double)operators->system->rank},
      .operators = *operators,
      .pool = pool,
      .mean = vi_allocate_matrix(operators->result_pool, size, 1),
      .step = vi_allocate_matrix(pool, size, 1),
      .weights[VI_DATA_ROWS] = weights,
      .cavity_variances[VI_DATA_ROWS] = vi_allocate_doubles(operators->result_pool, source_row_count),
      .cavity_sums[VI_DATA_ROWS] = vi_allocate(pool, source_row_count, sizeof(float))};
  vi_implicit_problem *problem = VI_NEW(pool, vi_implicit_problem, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_check_allocation(cx, operators->result_pool));
  *problem = initial;
  *created = &problem->base;
  return vi_create_system_solver(cx, pool, operators->system, &problem->solver);
}

/* The bounds' residuals are the mean itself. The prior's lie in the solver's workspace, where each solve
 * leaves them. */
vi_status vi_add_implicit_block(vi_context *cx, vi_implicit_problem *problem, size_t block, double precision,
                                bool has_exact_sites) {
  const size_t row_count = problem->operators.system->operators[block].rows;
  problem->weights[block] = vi_allocate_doubles(problem->operators.result_pool, row_count);
  problem->cavity_variances[block] = vi_allocate_doubles(problem->pool, row_count);
  problem->cavity_sums[block] = vi_allocate(problem->pool, row_count, sizeof(float));
  const vi_site_arrays sites = {.precision = problem->weights[block],
                                .shift = VI_NEW(problem->pool, double, row_count),
                                .residual = block == VI_OWN_ROWS ? problem->mean.values
                                                                 : problem->solver->row_workspace,
                                .variance = has_exact_sites ? vi_allocate_doubles(problem->pool, row_count)
                                                            : problem->cavity_variances[block]};
  VI_TRY(vi_check_allocation(cx, problem->pool));
  VI_TRY(vi_check_allocation(cx, problem->operators.result_pool));
  vi_fill_matrix(vi_as_column(sites.precision, row_count), precision);
  problem->base.blocks[block] =
      (vi_site_block){.sites = sites, .row_count = row_count, .holds_cavity_variance = !has_exact_sites};
  if (block == VI_PRIOR_ROWS)
    problem->base.ridge_rank = 0;
  return VI_OK;
}

static vi_status set_weights(vi_context *cx, const vi_implicit_problem *problem) {
  const vi_whitening *whitening = problem->operators.whitening;
  const double *precision = problem->base.blocks[VI_DATA_ROWS].sites.precision;
  double *data_weights = problem->weights[VI_DATA_ROWS];
  if (data_weights != precision) {
    vi_fill_matrix(vi_as_column(data_weights, whitening->source_rows), 0);
    VI_FOR_EACH(i, whitening->rows,
                data_weights[vi_get_source_row(whitening, i)] =
                    precision[i] * vi_square(vi_get_whitening_scale(whitening, i)));
  }
  vi_weights weights[VI_ROW_GROUPS] = {[VI_PRIOR_ROWS].all = problem->base.ridge};
  for (size_t block = 0; block < VI_ROW_GROUPS; block++)
    if (problem->weights[block])
      weights[block] = (vi_weights){.all = 1, .each = problem->weights[block]};
  return vi_set_solver_weights(cx, problem->solver, weights);
}

static vi_status add_data_gradient(vi_context *cx, const vi_implicit_problem *problem) {
  const vi_whitening *whitening = problem->operators.whitening;
  const vi_site_arrays sites = problem->base.blocks[VI_DATA_ROWS].sites;
  const vi_matrix rows = vi_get_group_workspace(problem->solver, VI_DATA_ROWS, 1);
  if (whitening->source_row)
    vi_fill_matrix(rows, 0);
  VI_FOR_EACH(i, whitening->rows,
              rows.values[vi_get_source_row(whitening, i)] =
                  vi_get_whitening_scale(whitening, i) *
                  (sites.precision[i] * sites.residual[i] - sites.shift[i]));
  return vi_add_group_adjoint_product(cx, problem->solver, VI_DATA_ROWS, 1, rows, problem->step);
}

static vi_status add_block_gradient(vi_context *cx, const vi_implicit_problem *problem, size_t block) {
  const vi_matrix rows = vi_get_group_workspace(problem->solver, block, 1);
  const vi_weights weights = problem->solver->weights[block];
  const double *shift = problem->base.blocks[block].sites.shift;
  if (!(weights.all > 0))
    return VI_OK;
  VI_TRY(vi_apply_group(cx, problem->solver, block, problem->mean, rows));
  VI_FOR_EACH(i, rows.rows,
              rows.values[i] = (shift ? shift[i] : 0) - vi_get_row_weight(weights, i) * rows.values[i]);
  return vi_add_group_adjoint_product(cx, problem->solver, block, 1, rows, problem->step);
}

static vi_status update_data_residuals(vi_context *cx, const vi_implicit_problem *problem) {
  const vi_whitening *whitening = problem->operators.whitening;
  const vi_matrix fitted = vi_get_group_workspace(problem->solver, VI_DATA_ROWS, 1);
  const double *data = problem->operators.data;
  double *residual = problem->base.blocks[VI_DATA_ROWS].sites.residual;
  VI_TRY(vi_apply_group(cx, problem->solver, VI_DATA_ROWS, problem->mean, fitted));
  VI_FOR_EACH(i, whitening->rows, const size_t row = vi_get_source_row(whitening, i);
              residual[i] = vi_get_whitening_scale(whitening, i) * (data[row] - fitted.values[row]));
  return VI_OK;
}

static vi_status solve_to_error(vi_context *cx, vi_implicit_problem *problem, double squared_error) {
  vi_system_solver *solver = problem->solver;
  VI_TRY(set_weights(cx, problem));
  vi_fill_matrix(problem->step, 0);
  VI_TRY(add_data_gradient(cx, problem));
  VI_TRY(add_block_gradient(cx, problem, VI_PRIOR_ROWS));
  VI_TRY(add_block_gradient(cx, problem, VI_OWN_ROWS));
  const vi_pcg_tolerance tolerance = {.absolute = squared_error, .relative = squared_error > 1e-3 ? 1e-3 : 0};
  VI_TRY(vi_solve_pcg(cx, solver, problem->step, tolerance));
  problem->base.step_size = sqrt(solver->energy / count_all_unknowns(problem));
  vi_axpy(1, problem->step, problem->mean);
  return update_data_residuals(cx, problem);
}

/* No site is negative, so a singular precision is the problem's own, and is an error. */
static vi_status solve_problem(vi_context *cx, vi_weighted_problem *base, bool *is_positive_definite) {
  vi_implicit_problem *problem = (vi_implicit_problem *)base;
  problem->solver->stage = base->matches_data ? "matching moments" : "fitting the noise";
  problem->solver->progress = base->progress;
  *is_positive_definite = true;
  return solve_to_error(cx, problem, SWEEP_ERROR_PER_UNKNOWN * count_all_unknowns(problem));
}

/* A sampled cavity variance is a ratio of means, whose heavy tail would destabilise a matched site. */
static void update_data_variances(const vi_implicit_problem *problem) {
  const vi_whitening *whitening = problem->operators.whitening;
  const vi_site_arrays sites = problem->base.blocks[VI_DATA_ROWS].sites;
  const double *cavity = problem->cavity_variances[VI_DATA_ROWS];
  const size_t probe_count = problem->base.probe_count;
  const double max_ratio = problem->base.matches_data && probe_count ? 2 * (double)probe_count : INFINITY;
  VI_FOR_EACH(i, whitening->rows,
              const double scaled =
                  cavity[vi_get_source_row(whitening, i)] * vi_square(vi_get_whitening_scale(whitening, i));
              const double capped =
                  sites.precision[i] * scaled > max_ratio ? max_ratio / sites.precision[i] : scaled;
              sites.variance[i] = capped / (1 + sites.precision[i] * capped));
}

/* The probes estimate both the leverage h and 1 - h without bias. Their difference has the least variance. */
static void update_prior_variances(const vi_implicit_problem *problem) {
  const vi_site_block *block = &problem->base.blocks[VI_PRIOR_ROWS];
  const double *cavity = problem->cavity_variances[VI_PRIOR_ROWS];
  for (size_t i = 0; !block->holds_cavity_variance && i < block->row_count; i++) {
    const double odds = block->sites.precision[i] * cavity[i];
    const double leverage = problem->base.probe_count
                                ? (1 + problem->cavity_sums[VI_PRIOR_ROWS][i] * (odds - 1)) / 2
                                : odds / (1 + odds);
    block->sites.variance[i] = leverage / block->sites.precision[i];
  }
}

static vi_status update_penalty(vi_context *cx, vi_implicit_problem *problem) {
  vi_weighted_problem *base = &problem->base;
  const vi_matrix rows = vi_get_group_workspace(problem->solver, VI_PRIOR_ROWS, 1);
  base->penalty = 0;
  base->covariance_trace = 0;
  if (problem->operators.system->rank > 0)
    VI_TRY(vi_apply_group(cx, problem->solver, VI_PRIOR_ROWS, problem->mean, rows));
  if (base->ridge_rank > 0) {
    base->penalty = vi_allreduce_dot(cx, rows.values, rows.values, rows.rows);
    base->covariance_trace = (base->ridge_rank - base->penalised_dof) / base->ridge;
  }
  return VI_OK;
}

static vi_status compute_requested_variances(vi_context *cx, vi_implicit_problem *problem,
                                             vi_variance_query *request) {
  const vi_implicit_system *system = problem->operators.system;
  for (size_t block = 0; block < VI_ROW_GROUPS; block++) {
    request->cavity[block] = problem->cavity_variances[block];
    request->one_minus_leverage[block] = problem->cavity_sums[block];
  }
  VI_TRY(system->engine->compute_variances(cx, problem->solver, request));
  if (problem->solver->has_broken_down)
    return vi_report_solver_breakdown(cx, system);
  problem->base.probe_count = request->probe_count;
  problem->base.penalised_dof = fmax(request->dof, 0);
  update_data_variances(problem);
  update_prior_variances(problem);
  return update_penalty(cx, problem);
}

/* The error of a sum over the unknowns falls with their number, so a large problem needs few probes. */
static size_t count_sweep_probes(const vi_implicit_problem *problem) {
  return (size_t)fmin(fmax(131072 / count_all_unknowns(problem), 2), 64);
}

static vi_status compute_variances(vi_context *cx, vi_weighted_problem *base) {
  vi_implicit_problem *problem = (vi_implicit_problem *)base;
  vi_variance_query request = {.min_probes = count_sweep_probes(problem),
                               .averaging_weight = base->stationary_sweeps / (base->stationary_sweeps + 3),
                               .tolerance = fmax(2e-3 * base->penalised_dof, 1e-3),
                               .seed = problem->operators.seed,
                               .stream = 1000 + problem->solve_count++};
  /* The leverages of exact sites are subtracted from the rank at the current weights. If they lagged behind
   * those weights, the steps would oscillate. */
  request.skips_prior_averaging = !base->blocks[VI_PRIOR_ROWS].holds_cavity_variance;
  return compute_requested_variances(cx, problem, &request);
}

static bool resolves_data_cavities(const vi_weighted_problem *base) {
  const vi_implicit_problem *problem = (const vi_implicit_problem *)base;
  const vi_implicit_system *system = problem->operators.system;
  return system->engine->is_exact || count_sweep_probes(problem) >= VI_MIN_CAVITY_PROBES ||
         base->penalised_dof < VI_MAX_CAVITY_DOF_FRACTION * (double)system->local_ranges[VI_DATA_ROWS].all;
}

static double *keep_array(const vi_implicit_problem *problem, double *values, size_t count, bool is_copied) {
  if (!is_copied || !values)
    return values;
  return vi_clone_matrix(problem->operators.result_pool, vi_as_column(values, count)).values;
}

vi_status vi_save_implicit_component(vi_context *cx, vi_implicit_problem *problem, vi_variance_query *request,
                                     bool is_copied, vi_implicit_tikhonov_moments *moments,
                                     vi_weights *weights) {
  vi_pool *result_pool = problem->operators.result_pool;
  const vi_implicit_system *system = problem->operators.system;
  const size_t row_count = system->operators[VI_DATA_ROWS].rows;
  request->variance = vi_allocate_doubles(result_pool, problem->mean.rows);
  VI_TRY(vi_check_allocation(cx, result_pool));
  problem->solver->stage = "finding error bars";
  problem->solver->progress = problem->base.progress;
  VI_TRY(solve_to_error(cx, problem, FINAL_ERROR));
  VI_TRY(compute_requested_variances(cx, problem, request));
  for (size_t block = 0; block < VI_ROW_GROUPS; block++) {
    weights[block] = problem->solver->weights[block];
    weights[block].each =
        keep_array(problem, problem->weights[block], system->operators[block].rows, is_copied);
  }
  double *row_variance = keep_array(problem, problem->cavity_variances[VI_DATA_ROWS], row_count, is_copied);
  *moments = (vi_implicit_tikhonov_moments){
      .mean = keep_array(problem, problem->mean.values, problem->mean.rows, is_copied),
      .variance = {.all = 1, .each = request->variance},
      .row_variance = {.all = 1, .each = row_variance}};
  VI_TRY(vi_check_allocation(cx, result_pool));
  const double *data_weights = problem->weights[VI_DATA_ROWS];
  VI_FOR_EACH(i, row_count, row_variance[i] /= 1 + data_weights[i] * row_variance[i]);
  return VI_OK;
}

const vi_solver_ops vi_implicit_solver = {.capabilities = VI_IMPLICIT_CAPABILITIES,
                                          .create = create_problem,
                                          .solve = solve_problem,
                                          .compute_variances = compute_variances,
                                          .resolves_data_cavities = resolves_data_cavities};
