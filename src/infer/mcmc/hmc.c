/* Hamiltonian Monte Carlo on p(coefficients | theta, d), with leapfrog steps that reflect off the
 * constraints. The inverse mass matrix is the covariance of the matched approximation. That is as narrow as
 * the constraints make the posterior, so a trajectory meets each about once, however small the noise is. */
#include "infer/mcmc/chain.h"

#include "base/simd.h"

static constexpr double TARGET_ACCEPTANCE = 0.75;
static constexpr double TARGET_SECOND_STAGE_ACCEPTANCE = 0.5;
static constexpr int MAX_LEAPFROG_STEPS = 200;
static constexpr int MAX_REFLECTIONS_PER_CONSTRAINT = 100;

typedef struct {
  const vi_metric *metric;
  vi_dense_problem *state;
  vi_matrix momentum, displacement; /* in the metric's whitened coordinates */
  vi_matrix gradient;
  /* For each constraint. */
  const vi_constraint *constraints;
  double *lower_slack, *upper_slack, *velocity, *hitting_time;
  size_t constraint_count, remaining_reflections;
} trajectory;

static vi_status start_trajectory(vi_context *cx, vi_pool *pool, vi_chain *chain,
                                  const vi_hyperparameter_values *values, trajectory *path) {
  vi_metric_lattice *metrics = &chain->shared->metrics;
  const vi_matrix vectors = vi_allocate_matrix(pool, vi_get_state(chain)->root.rows, 3);
  const vi_matrix table = vi_allocate_matrix(pool, metrics->constraint_count, 4);
  VI_TRY(vi_check_allocation(cx, pool));
  *path = (trajectory){.state = vi_get_state(chain),
                       .momentum = vi_view_columns(vectors, 0, 1),
                       .displacement = vi_view_columns(vectors, 1, 1),
                       .gradient = vi_view_columns(vectors, 2, 1),
                       .constraints = metrics->constraints,
                       .lower_slack = vi_get_column(table, 0),
                       .upper_slack = vi_get_column(table, 1),
                       .velocity = vi_get_column(table, 2),
                       .hitting_time = vi_get_column(table, 3),
                       .constraint_count = table.rows,
                       .remaining_reflections = MAX_REFLECTIONS_PER_CONSTRAINT * (table.rows + 1)};
  vi_draw_normals(&chain->random, path->momentum.values, path->momentum.rows);
  return vi_get_metric(cx, metrics, values, &path->metric);
}

static vi_matrix get_root(const trajectory *path) { return vi_get_dense(path->metric->q)->root; }

/* Moves for `time`, and adds `impulse` along one constraint's normal. Returns the time to the next one. */
VI_VECTORISED static double advance_to_reflection(const trajectory *path, double time, double impulse,
                                                  size_t constraint) {
  const double *normal = vi_get_column(path->metric->normals, constraint);
  const double *products = vi_get_column(path->metric->normal_products, constraint);
  double *momentum = path->momentum.values, *displacement = path->displacement.values;
  double *lower_slack = path->lower_slack, *upper_slack = path->upper_slack;
  double *velocity = path->velocity, *hitting_time = path->hitting_time;
  double min_time = INFINITY;
#pragma omp simd
  for (size_t j = 0; j < path->displacement.rows; j++) {
    displacement[j] += time * momentum[j];
    momentum[j] += impulse * normal[j];
  }
#pragma omp simd reduction(min : min_time)
  for (size_t k = 0; k < path->constraint_count; k++) {
    const double lower = lower_slack[k] + time * velocity[k];
    const double upper = upper_slack[k] - time * velocity[k];
    lower_slack[k] = lower;
    upper_slack[k] = upper;
    velocity[k] -= impulse * products[k];
    hitting_time[k] = (velocity[k] < 0 ? lower : upper) / fabs(velocity[k]);
    min_time = hitting_time[k] < min_time ? hitting_time[k] : min_time;
  }
  return min_time;
}

static void drift_with_reflections(trajectory *path, double time) {
  for (size_t k = 0; k < path->constraint_count; k++) {
    const double residual = path->state->sites.residual[path->constraints[k].row];
    path->lower_slack[k] = residual - path->constraints[k].support.low;
    path->upper_slack[k] = path->constraints[k].support.high - residual;
  }
  vi_gemm(-1, vi_view_transpose(path->metric->normals), path->momentum, 0,
          vi_as_column(path->velocity, path->constraint_count));
  double next_time = advance_to_reflection(path, 0, 0, 0);
  for (; next_time < time && path->remaining_reflections > 0; path->remaining_reflections--) {
    size_t k = 0;
    while (path->hitting_time[k] != next_time)
      k++;
    const double elapsed = fmax(next_time, 0);
    const double impulse = 2 * path->velocity[k] / VI_AT(path->metric->normal_products, k, k);
    time -= elapsed;
    next_time = advance_to_reflection(path, elapsed, impulse, k);
  }
  vi_axpy(time, path->momentum, path->displacement);
}

static void update_position(trajectory *path, double time) {
  vi_fill_matrix(path->displacement, 0);
  if (path->constraint_count > 0)
    drift_with_reflections(path, time);
  else
    vi_axpy(time, path->momentum, path->displacement);
  vi_gemm(1, vi_view_transpose(get_root(path)), path->displacement, 1, vi_get_coefficients(path->state));
}

/* The derivatives go in the state's shifts, which it does not otherwise use. */
static vi_matrix differentiate_block(const vi_approximation *state, size_t block) {
  const vi_site_block rows = state->problem->blocks[block];
  const vi_factor *factor = &state->model->factors[block];
  for (size_t first = 0; first < rows.row_count; first += VI_ROW_BATCH)
    factor->ops->compute_gradient(vi_select_batch(factor, &state->parameters, first, rows.row_count),
                                  rows.sites.residual + first, rows.sites.shift + first);
  return vi_as_column(rows.sites.shift, rows.row_count);
}

static vi_status update_momentum(vi_context *cx, const vi_chain *chain, const trajectory *path, double time) {
  const vi_dense_problem *state = path->state;
  const vi_matrix data_derivatives = differentiate_block(chain->state, VI_DATA_ROWS);
  const vi_matrix prior_derivatives = differentiate_block(chain->state, VI_PRIOR_ROWS);
  const double lambda = chain->state->parameters.values.lambda;
  for (size_t j = 0; j < path->gradient.rows; j++)
    path->gradient.values[j] = j < state->nullity ? 0 : -lambda * state->mean[j];
  vi_gemm(-1, vi_view_transpose(state->design), data_derivatives, 1,
          vi_view_rows(path->gradient, 0, state->design.cols));
  if (prior_derivatives.rows > 0) {
    const vi_matrix prior_rows =
        vi_view_rows(state->constraint_rows, state->operators->bound_count, prior_derivatives.rows);
    vi_gemm(-1, vi_view_transpose(prior_rows), prior_derivatives, 1, path->gradient);
  }
  if (chain->gradient_model)
    VI_TRY(vi_add_nonlinear_gradient(cx, chain, data_derivatives.values, path->gradient));
  vi_gemm(time, get_root(path), path->gradient, 1, path->momentum);
  return VI_OK;
}

static double compute_state_density(const vi_context *cx, const vi_chain *chain) {
  return vi_compute_log_joint(cx, chain, &chain->state->parameters);
}

/* The smaller this is, the further a nonlinear model's posterior extends into its curvature. */
static double compute_lambda_ratio(const vi_chain *chain) {
  return chain->state->parameters.values.lambda / chain->shared->metrics.reference->parameters.values.lambda;
}

/* The step size is random, and occasionally small, so that no stiff region traps a chain for long. */
static vi_status integrate_leapfrog(vi_context *cx, vi_chain *chain, trajectory *path, bool *has_diverged) {
  double step_scale = 1;
  if (chain->gradient_model)
    step_scale = pow(fmin(1, compute_lambda_ratio(chain)), 0.4 + 0.6 * vi_draw_uniform(&chain->random));
  const double step = step_scale * chain->step_size * pow(vi_draw_uniform(&chain->random), 0.3);
  const bool is_usual_model = chain->gradient_model == chain->model->nonlinearity.proposal;
  const double mean_time = is_usual_model ? chain->integration_time : VI_MAX_INTEGRATION_TIME;
  const double total_time = sqrt(step_scale) * mean_time * (0.5 + vi_draw_uniform(&chain->random));
  const size_t step_count = (size_t)fmin(ceil(total_time / step), MAX_LEAPFROG_STEPS);
  const double time = fmin(step, 1.5 * total_time);
  *has_diverged = true;
  for (size_t k = 0; k < step_count; k++) {
    VI_TRY(update_momentum(cx, chain, path, k == 0 ? time / 2 : time));
    if (!(vi_sum_squares(path->momentum) < 1e4 + 10 * (double)path->momentum.rows))
      return VI_OK;
    update_position(path, time);
    VI_TRY(vi_update_state(cx, chain, chain->gradient_model));
    if (path->remaining_reflections == 0 || !(chain->nonlinear.log_prior > -INFINITY))
      return VI_OK;
  }
  *has_diverged = false;
  return update_momentum(cx, chain, path, time / 2);
}

/* A surrogate is poor far from where it was fitted, which a small lambda lets the chain reach. So a model
 * with a cheap gradient drives some trajectories itself. */
static const vi_remainder_model *choose_gradient_model(const vi_chain *chain) {
  const vi_remainder_model *target = vi_get_target_model(chain);
  const size_t period = compute_lambda_ratio(chain) < 0.15 ? 2 : 200;
  if (target && chain->sweep_count % period == 0 &&
      vi_estimate_remainder_seconds(target, true) < VI_MAX_EXACT_GRADIENT_SECONDS)
    return target;
  return chain->model->nonlinearity.proposal;
}

/* Delayed acceptance: a surrogate's trajectory must pass under it, before the target model is evaluated. */
vi_status vi_run_hmc(vi_context *cx, vi_chain *chain) {
  VI_SCRATCH(scratch);
  chain->gradient_model = choose_gradient_model(chain);
  const bool has_two_stages = chain->gradient_model != vi_get_target_model(chain);
  trajectory path;
  bool has_diverged;
  VI_TRY(start_trajectory(cx, &scratch, chain, &chain->state->parameters.values, &path));
  const double initial_density = compute_state_density(cx, chain);
  const double initial_kinetic_energy = vi_sum_squares(path.momentum) / 2;
  double initial_surrogate_density = initial_density;
  vi_save_checkpoint(chain, &chain->start);
  if (has_two_stages) {
    VI_TRY(vi_update_state(cx, chain, chain->gradient_model));
    initial_surrogate_density = compute_state_density(cx, chain);
  }
  VI_TRY(integrate_leapfrog(cx, chain, &path, &has_diverged));
  const double density_change =
      has_diverged ? -INFINITY : compute_state_density(cx, chain) - initial_surrogate_density;
  const double log_ratio = density_change + initial_kinetic_energy - vi_sum_squares(path.momentum) / 2;
  bool is_accepted = vi_accept_and_tune(chain, log_ratio, TARGET_ACCEPTANCE, 2, &chain->step_size);
  if (is_accepted && has_two_stages) {
    VI_TRY(vi_update_state(cx, chain, vi_get_target_model(chain)));
    const double correction = compute_state_density(cx, chain) - initial_density - density_change;
    is_accepted = vi_accept_and_tune(chain, correction, TARGET_SECOND_STAGE_ACCEPTANCE,
                                     VI_MAX_INTEGRATION_TIME, &chain->integration_time);
  }
  if (is_accepted)
    chain->is_mapped = false;
  else
    vi_restore_checkpoint(chain, &chain->start);
  return VI_OK;
}

/* A matched mean is feasible. Any other is projected inside each violated constraint in turn. */
static bool project_inside(const vi_chain *chain, const trajectory *path) {
  for (size_t round = 0; round < 100 * path->constraint_count && !vi_is_feasible(chain); round++) {
    const size_t k = round % path->constraint_count;
    const vi_interval support = path->constraints[k].support;
    const double residual = path->state->sites.residual[path->constraints[k].row];
    if (vi_satisfies(path->constraints[k], residual))
      continue;
    const double variance = VI_AT(path->metric->normal_products, k, k);
    const double margin = fmin(sqrt(variance), support.high - support.low) / 4;
    const double target = fmax(support.low + margin, fmin(residual, support.high - margin));
    vi_gemm((residual - target) / variance, vi_view_transpose(get_root(path)),
            vi_view_columns(path->metric->normals, k, 1), 1, vi_get_coefficients(path->state));
    vi_update_residuals(path->state);
  }
  return vi_is_feasible(chain);
}

/* A drift from the metric's mean, which is shortened while it ends far below the mean's density. */
vi_status vi_initialise_coefficients(vi_context *cx, vi_chain *chain) {
  VI_SCRATCH(scratch);
  trajectory path;
  VI_TRY(start_trajectory(cx, &scratch, chain, &chain->shared->metrics.reference->parameters.values, &path));
  vi_copy_matrix(vi_get_coefficients(vi_get_dense(path.metric->q)), vi_get_coefficients(path.state));
  vi_update_residuals(path.state);
  if (!project_inside(chain, &path))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "no start for the chains was found inside the bounds");
  VI_TRY(vi_update_state(cx, chain, vi_get_target_model(chain)));
  const double central_density = compute_state_density(cx, chain);
  if (!isfinite(central_density))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the model fails at the chains' start");
  const double min_density = central_density - 20 - 3 * (double)path.momentum.rows;
  for (int halving = 0; halving < 4; halving++) {
    vi_save_checkpoint(chain, &chain->start);
    update_position(&path, ldexp(1.5, -halving));
    VI_TRY(vi_update_state(cx, chain, vi_get_target_model(chain)));
    if (path.remaining_reflections > 0 && compute_state_density(cx, chain) > min_density)
      break;
    vi_restore_checkpoint(chain, &chain->start);
  }
  return VI_OK;
}
