/* Metropolis within Gibbs. The compressed problem's chain proposes x, and sigma if that problem leaves it
 * free; the ratio of the exact likelihood to the surrogate's corrects each proposal. The extra coefficients
 * follow x along their least-squares slope. They and the noise's hyperparameters then take one-dimensional
 * Metropolis-Hastings steps. */
#include "infer/adaptive/sampler.h"

#include "base/factorisation.h"
#include "infer/adaptive/compressed.h"
#include "stats/metropolis.h"
#include <string.h>

static constexpr size_t WARM_UP_SWEEP_COUNT = 200;
static constexpr double OPERATIONS_PER_SECOND = 1e10;

/* A sweep costs as much as several of the other samplers', so --max-iter above this counts for less. */
static constexpr double MAX_UNSCALED_ITERATIONS = 1600;
static constexpr double RELATIVE_SWEEP_COST = 6.25;

typedef struct {
  vi_matrix unknowns; /* x and z */
  vi_matrix errors;   /* d - H x - E z */
  vi_theta theta;
  vi_hyperparameter_values values;
  double sigma; /* the surrogate's */
  double surrogate_log_likelihood;
  double log_ratio; /* of the exact density to the surrogate's */
} chain_point;

typedef struct {
  const vi_exact_model *model;
  const vi_compression *compression;
  vi_pool *pool;
  vi_compressed_chain surrogate;
  vi_random random;
  vi_hyperparameter_list list;
  vi_parameters parameters;
  chain_point current, trial;
  bool accepts_all;
  vi_matrix directions;            /* of the steps on z */
  double *displacements;           /* along each direction */
  vi_adaptive_proposal *proposals; /* for theta, and then for those directions */
  double *innovations, *compressed_residual;
  size_t sweep_count;
} exact_chain;

static bool is_feasible(const vi_adaptive_problem *problem, const double *unknowns) {
  for (size_t j = 0; problem->extra_lower && j < problem->extra.cols; j++)
    if (unknowns[problem->design.cols + j] < problem->extra_lower[j])
      return false;
  return true;
}

/* A free sigma of the surrogate is the geometric mean of the groups' sigmas. */
static void decode_hyperparameters(const exact_chain *chain, chain_point *point) {
  vi_hyperparameter_values *values = &point->values;
  *values = vi_compute_values(chain->model->noise, &chain->list, &point->theta);
  if (chain->compression->problem.sigma_is_fixed)
    return;
  vi_scale_matrix(vi_as_column(values->sigma, chain->model->groups->count),
                  point->sigma / values->typical_sigma);
  values->typical_sigma = point->sigma;
}

static double compute_log_ratio(exact_chain *chain, const chain_point *point) {
  const vi_noise_groups *groups = chain->model->groups;
  const vi_factor factor = vi_make_likelihood_factor(chain->model->noise, groups);
  const size_t row_count = point->errors.rows;
  if (!is_feasible(chain->model->problem, point->unknowns.values))
    return -INFINITY;
  vi_set_likelihood_values(&factor, &point->values, &chain->parameters);
  vi_decorrelate_rows(groups, &point->values, 0, row_count, point->errors.values, chain->innovations);
  double sum = vi_compute_ar1_log_det(vi_get_row_whitening(groups, &point->values, 0), row_count) +
               vi_compute_log_hyperprior(&chain->list, &point->values);
  for (size_t first = 0; first < row_count; first += VI_ROW_BATCH) {
    const vi_factor_rows rows = vi_select_batch(&factor, &chain->parameters, first, row_count);
    double log_density[VI_ROW_BATCH];
    factor.ops->compute_log_density(rows, chain->innovations + first, nullptr, log_density);
    for (size_t i = 0; i < rows.count; i++)
      sum += log_density[i];
  }
  return isnan(sum) ? -INFINITY : sum - point->surrogate_log_likelihood;
}

static void copy_point(const chain_point *source, chain_point *destination) {
  const vi_matrix unknowns = destination->unknowns, errors = destination->errors;
  *destination = *source;
  destination->unknowns = unknowns;
  destination->errors = errors;
  vi_copy_matrix(source->unknowns, unknowns);
  vi_copy_matrix(source->errors, errors);
}

/* Returns true if the trial point has become the current one. From a point of zero density any move is
 * accepted. */
static bool test_trial(exact_chain *chain, double log_hastings_ratio, double *probability) {
  decode_hyperparameters(chain, &chain->trial);
  *probability = 1;
  if (!chain->accepts_all)
    chain->trial.log_ratio = compute_log_ratio(chain, &chain->trial);
  if (isfinite(chain->current.log_ratio))
    *probability = vi_compute_acceptance_probability(chain->trial.log_ratio - chain->current.log_ratio +
                                                     log_hastings_ratio);
  if (vi_draw_uniform(&chain->random) > *probability)
    return false;
  copy_point(&chain->trial, &chain->current);
  return true;
}

static double compute_surrogate_log_likelihood(const exact_chain *chain, const double *solution,
                                               double sigma) {
  const vi_compressed_problem *problem = &chain->compression->problem;
  const vi_matrix residual = vi_as_column(chain->compressed_residual, problem->matrix.rows);
  vi_copy_matrix(vi_as_column(problem->target, residual.rows), residual);
  vi_gemm(-1, problem->matrix, vi_as_column(solution, problem->matrix.cols), 1, residual);
  return -problem->row_count * log(sigma) -
         (vi_sum_squares(residual) + problem->residual) / (2 * sigma * sigma);
}

static bool accept_solution(void *user, const double *solution, double sigma) {
  exact_chain *chain = user;
  const vi_adaptive_problem *problem = chain->model->problem;
  const vi_compression *compression = chain->compression;
  chain_point *trial = &chain->trial;
  const vi_matrix x = vi_view_rows(trial->unknowns, 0, problem->design.cols);
  const vi_matrix z = vi_view_rows(trial->unknowns, x.rows, problem->extra.cols);
  copy_point(&chain->current, trial);
  vi_gemm(1, compression->extra_slope, x, 1, z);
  vi_expand_solutions(compression, vi_as_column(solution, compression->problem.matrix.cols), true, x);
  vi_gemm(-1, compression->extra_slope, x, 1, z);
  trial->sigma = sigma * compression->sigma_unit;
  if (!chain->accepts_all) {
    trial->surrogate_log_likelihood = compute_surrogate_log_likelihood(chain, solution, sigma);
    vi_copy_matrix(vi_as_column(problem->data, trial->errors.rows), trial->errors);
    vi_gemm(-1, problem->design, x, 1, trial->errors);
    vi_gemm(-1, problem->extra, z, 1, trial->errors);
  }
  return test_trial(chain, 0, &(double){});
}

static void update_hyperparameter(exact_chain *chain, size_t k, bool tuning) {
  const vi_hyperparameter *item = vi_get_free(&chain->list, k);
  const bool is_relative = item->effect == VI_NOISE_SCALE && !chain->compression->problem.sigma_is_fixed;
  if (is_relative && chain->model->groups->count == 1)
    return;
  const vi_proposal proposal =
      vi_draw_proposal(&chain->proposals[k], &chain->random, chain->current.theta.at[k],
                       !is_relative && chain->sweep_count % 2);
  double probability = 0;
  copy_point(&chain->current, &chain->trial);
  chain->trial.theta.at[k] = proposal.value;
  if (proposal.value >= item->low && proposal.value <= item->high)
    test_trial(chain, proposal.log_hastings_ratio, &probability);
  if (tuning)
    vi_adapt_proposal(&chain->proposals[k], proposal, probability, chain->current.theta.at[k]);
}

static void update_extra(exact_chain *chain, size_t j, bool tuning) {
  const vi_adaptive_problem *problem = chain->model->problem;
  const vi_matrix direction = vi_view_columns(chain->directions, j, 1);
  vi_adaptive_proposal *kernel = &chain->proposals[chain->list.free_count + j];
  const vi_proposal proposal =
      vi_draw_proposal(kernel, &chain->random, chain->displacements[j], chain->sweep_count % 2);
  const double step = proposal.value - chain->displacements[j];
  double probability;
  copy_point(&chain->current, &chain->trial);
  vi_axpy(step, direction, vi_view_rows(chain->trial.unknowns, problem->design.cols, direction.rows));
  vi_gemm(-step, problem->extra, direction, 1, chain->trial.errors);
  if (test_trial(chain, proposal.log_hastings_ratio, &probability))
    chain->displacements[j] = proposal.value;
  if (tuning)
    vi_adapt_proposal(kernel, proposal, probability, chain->displacements[j]);
}

/* Raises z to its bounds. It is needed only until the first feasible point. */
static void clip_extras(exact_chain *chain) {
  const vi_adaptive_problem *problem = chain->model->problem;
  double *z = chain->current.unknowns.values + problem->design.cols;
  for (size_t j = 0; problem->extra_lower && j < problem->extra.cols; j++)
    z[j] = fmax(z[j], problem->extra_lower[j]);
}

static vi_status sweep(vi_context *cx, void *state, size_t index, bool tuning,
                       vi_hyperparameter_values *values, double *unknowns) {
  exact_chain *chain = (exact_chain *)state + index;
  const vi_correction correction = {
      .accept = accept_solution, .user = chain, .accepts_all = chain->accepts_all};
  clip_extras(chain);
  VI_TRY(chain->surrogate.sweep(cx, chain->surrogate.state, tuning, correction));
  for (int repeat = 0; repeat < 2 && isfinite(chain->current.log_ratio); repeat++, chain->sweep_count++) {
    for (size_t k = 0; k < chain->list.free_count; k++)
      update_hyperparameter(chain, k, tuning);
    for (size_t j = 0; j < chain->directions.cols; j++)
      update_extra(chain, j, tuning);
  }
  *values = chain->current.values;
  memcpy(unknowns, chain->current.unknowns.values, chain->current.unknowns.rows * sizeof *unknowns);
  return VI_OK;
}

/* Each direction moves the data by sigma. Without bounds, their images are orthogonal. */
static vi_status compute_directions(vi_context *cx, const vi_exact_model *model, vi_matrix directions) {
  VI_SCRATCH(scratch);
  const vi_matrix basis = vi_clone_matrix(&scratch, model->problem->extra);
  const vi_matrix triangle = vi_allocate_zero_matrix(&scratch, basis.cols, basis.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  bool is_bounded = false;
  for (size_t j = 0; j < basis.cols; j++) {
    is_bounded = is_bounded || (model->problem->extra_lower && isfinite(model->problem->extra_lower[j]));
    VI_AT(triangle, j, j) = sqrt(vi_sum_squares(vi_view_columns(basis, j, 1)));
  }
  if (basis.cols > 0 && !is_bounded)
    VI_TRY(vi_orthonormalise(cx, basis, triangle));
  vi_set_identity(directions);
  vi_scale_matrix(directions, model->start.typical_sigma);
  vi_solve_triangular(triangle, false, directions);
  return VI_OK;
}

static chain_point allocate_point(vi_pool *pool, const vi_adaptive_problem *problem) {
  return (chain_point){.unknowns = vi_allocate_matrix(pool, problem->design.cols + problem->extra.cols, 1),
                       .errors = vi_allocate_zero_matrix(pool, problem->design.rows, 1),
                       .log_ratio = -INFINITY};
}

static vi_status create_chain(vi_context *cx, void *state, size_t index) {
  VI_USE_THREADS(1);
  exact_chain *chain = (exact_chain *)state + index;
  const vi_exact_model *model = chain->model;
  const vi_adaptive_problem *problem = model->problem;
  const size_t extra_count = problem->extra.cols;
  vi_pool *pool = chain->pool;
  vi_list_hyperparameters(model->noise, &chain->list);
  chain->compression = model->surrogate->compression;
  chain->random = (vi_random){.seed = problem->seed, .family = VI_STREAM_COMPLEMENT, .stream = 2 + index};
  chain->accepts_all = model->noise->family == VI_NOISE_GAUSSIAN && extra_count == 0 &&
                       !model->noise->correlated && !vi_is_heteroscedastic(model->groups);
  chain->current = allocate_point(pool, problem);
  chain->trial = allocate_point(pool, problem);
  chain->directions = vi_allocate_matrix(pool, extra_count, extra_count);
  chain->displacements = VI_NEW(pool, double, extra_count);
  chain->proposals = VI_NEW(pool, vi_adaptive_proposal, chain->list.free_count + extra_count);
  chain->innovations = vi_allocate_doubles(pool, problem->design.rows);
  chain->compressed_residual = vi_allocate_doubles(pool, chain->compression->problem.matrix.rows);
  VI_TRY(vi_check_allocation(cx, pool));
  const vi_matrix draws = model->surrogate->draws;
  vi_copy_matrix(vi_view_transpose(vi_view_rows(draws, vi_draw_index(&chain->random, draws.rows), 1)),
                 chain->current.unknowns);
  chain->current.theta = vi_compute_theta(model->noise, &chain->list, &model->start);
  for (size_t k = 0; k < chain->list.free_count; k++) {
    const vi_hyperparameter *item = vi_get_free(&chain->list, k);
    const double sd = item->effect == VI_NOISE_SHAPE ? 0.5 : 1 / sqrt((double)problem->design.rows);
    chain->current.theta.at[k] = fmin(fmax(chain->current.theta.at[k], item->low), item->high);
    chain->proposals[k] = vi_init_adaptive_proposal(chain->current.theta.at[k], sd);
  }
  for (size_t j = 0; j < extra_count; j++)
    chain->proposals[chain->list.free_count + j] = vi_init_adaptive_proposal(0, 1);
  VI_TRY(compute_directions(cx, model, chain->directions));
  const vi_random random = {.seed = problem->seed, .family = VI_STREAM_CHAINS, .stream = (index + 1) << 32};
  return (chain->compression->log_smooth ? vi_create_log_smooth_chain : vi_create_matern_chain)(
      cx, pool, &chain->compression->problem, random, &chain->surrogate);
}

static double predict_sweep_seconds(const void *state) {
  const exact_chain *chain = state;
  const vi_matrix design = chain->model->problem->design;
  const double correction_operations = 20 * (double)design.rows * ((double)design.cols + 100);
  return (chain->surrogate.sweep_operations + (chain->accepts_all ? 0 : correction_operations)) /
         OPERATIONS_PER_SECOND;
}

vi_status vi_sample_adaptive_posterior(vi_context *cx, vi_pool *pool, const vi_exact_model *model,
                                       const vi_chain_plan *plan, const vi_chains **chains) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(cx->max_threads);
  const size_t chain_count = vi_get_chain_count(plan->settings);
  const vi_reported_hyperparameters hypers =
      vi_list_reported_hyperparameters(pool, model->noise, model->groups->names);
  exact_chain *state = VI_NEW(&scratch, exact_chain, chain_count);
  for (size_t index = 0; state && index < chain_count; index++) {
    state[index].model = model;
    state[index].pool = vi_create_pool(&scratch);
  }
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_run_parallel_tasks(cx, chain_count, create_chain, state));
  const vi_sampler sampler = {.state = state,
                              .sweep = sweep,
                              .extra_count = model->problem->extra.cols,
                              .size = state->current.unknowns.rows,
                              .hypers = &hypers,
                              .warm_up = WARM_UP_SWEEP_COUNT,
                              .sweep_seconds = predict_sweep_seconds};
  vi_settings settings = *plan->settings;
  vi_chain_plan scaled_plan = *plan;
  settings.max_iter =
      fmax(fmin(settings.max_iter, MAX_UNSCALED_ITERATIONS), ceil(settings.max_iter / RELATIVE_SWEEP_COST));
  scaled_plan.settings = &settings;
  return vi_run_chains(cx, pool, &sampler, &scaled_plan, chains);
}
