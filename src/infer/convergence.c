#include "infer/convergence.h"

#include "infer/site_updates.h"

static void save_sites(const vi_convergence *convergence, const vi_approximation *q) {
  for (size_t block = 0; block < VI_ROW_GROUPS; block++)
    vi_copy_sites(q->problem->blocks[block], convergence->previous[block]);
}

vi_status vi_start_convergence(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                               vi_iteration_plan plan, vi_convergence *convergence) {
  *convergence = (vi_convergence){.plan = plan,
                                  .criterion = VI_MARGINAL_CHANGE,
                                  .damping = 1,
                                  .max_damping = 1,
                                  .last_measure = INFINITY,
                                  .checkpoint_measure = INFINITY};
  if (!vi_has_capability(q->problem, VI_LOG_DETERMINANT)) {
    convergence->criterion = VI_THETA_DRIFT;
    convergence->damping = 0.7;
    return VI_OK;
  }
  if (plan.steps != VI_STEP_NOTHING) {
    convergence->criterion = VI_BOUND_CHANGE;
    return VI_OK;
  }
  for (size_t block = 0; block < VI_ROW_GROUPS; block++) {
    const vi_matrix storage = vi_allocate_matrix(pool, q->problem->blocks[block].row_count, 4);
    VI_TRY(vi_check_allocation(cx, pool));
    convergence->previous[block] = (vi_site_arrays){.precision = vi_get_column(storage, 0),
                                                    .shift = vi_get_column(storage, 1),
                                                    .residual = vi_get_column(storage, 2),
                                                    .variance = vi_get_column(storage, 3)};
  }
  save_sites(convergence, q);
  return VI_OK;
}

static double measure_marginal_change(const vi_convergence *convergence, const vi_approximation *q) {
  double max_square = 0;
  for (size_t block = 0; block < VI_ROW_GROUPS; block++) {
    const vi_site_arrays current = q->problem->blocks[block].sites;
    const vi_site_arrays previous = convergence->previous[block];
    for (size_t i = 0; i < q->problem->blocks[block].row_count; i++) {
      if (!(previous.variance[i] > 0))
        continue;
      const double mean_change = vi_square(current.residual[i] - previous.residual[i]) / previous.variance[i];
      const double sd_change =
          vi_square((current.variance[i] - previous.variance[i]) / (2 * previous.variance[i]));
      max_square = mean_change > max_square ? mean_change : max_square;
      max_square = sd_change > max_square ? sd_change : max_square;
    }
  }
  return sqrt(max_square);
}

/* Full steps converge fastest where they converge, so the damping falls only when they overshoot or stall. */
static bool test_marginal_change(vi_convergence *convergence, const vi_approximation *q) {
  if (convergence->sweep == 0)
    return !q->is_matched[VI_DATA_ROWS] && !q->is_matched[VI_PRIOR_ROWS] && !q->is_matched[VI_OWN_ROWS];
  const double mismatch = measure_marginal_change(convergence, q) / convergence->damping;
  if (mismatch > 0.7 * convergence->last_measure)
    convergence->max_damping = fmin(convergence->max_damping, 0.6);
  convergence->last_measure = mismatch;
  if (convergence->sweep % 8 == 0) {
    if (mismatch > 0.8 * convergence->checkpoint_measure)
      convergence->max_damping /= 2;
    convergence->checkpoint_measure = mismatch;
  }
  return mismatch < convergence->plan.tolerance;
}

/* Matched blocks are no ascent steps, so the bound may also fall. */
static bool test_bound_change(vi_convergence *convergence, const vi_approximation *q) {
  const vi_hyperparameter_values *values = &q->parameters.values;
  const double rounding = 1e-14 * vi_count_data(q) * q->model->data_magnitude / values->typical_sigma;
  const double change = fabs(q->value - convergence->last_measure);
  convergence->last_measure = q->value;
  if (convergence->plan.history)
    vi_record_sweep(convergence->plan.history, (vi_sweep){values->eta, values->typical_sigma, q->value});
  return change < convergence->plan.tolerance + rounding;
}

/* A coordinate counts for less if the data determine it less: the shape, and a weight that has few of the
 * degrees of freedom. */
static double measure_theta_change(const vi_approximation *q, const vi_theta *earlier) {
  const vi_hyperparameter_list *list = &q->model->hyperparameters;
  const bool has_several_weights = vi_has_several_weights(q->model->noise.hyper.prior);
  double max_change = 0;
  for (size_t k = 0; k < list->free_count; k++) {
    const vi_effect effect = vi_get_free(list, k)->effect;
    double change = fabs(q->parameters.theta.at[k] - earlier->at[k]);
    if (effect == VI_NOISE_SHAPE)
      change /= 3;
    if (effect == VI_PRIOR_WEIGHT && has_several_weights)
      change *= sqrt(q->weight_dof[k] / (q->problem->penalised_dof + 1));
    max_change = fmax(max_change, change);
  }
  return max_change;
}

static bool test_theta_drift(vi_convergence *convergence, const vi_approximation *q) {
  vi_weighted_problem *problem = q->problem;
  const size_t sweep = convergence->sweep;
  const bool is_sampled = problem->probe_count > 0;
  if (!is_sampled && sweep > 2 && problem->step_size > convergence->last_measure)
    convergence->damping = fmax(0.7 * convergence->damping, 0.1);
  convergence->last_measure = problem->step_size;
  vi_theta *oldest = &convergence->recent_thetas[sweep % VI_DRIFT_WINDOW];
  const double drift = sweep > VI_DRIFT_WINDOW ? measure_theta_change(q, oldest) : INFINITY;
  *oldest = q->parameters.theta;
  const double max_drift = is_sampled ? fmax(0.008, 0.26 / sqrt(problem->penalised_dof + 1)) : 0.004;
  const double max_step = is_sampled ? 0.03 : 0.003;
  const double excess = fmax(drift / max_drift, problem->step_size / max_step) / convergence->plan.tolerance;
  const double progress = 1 - fmin(log(fmax(excess, 1)) / log(300), 1);
  problem->progress = sweep == 0 ? progress : fmax(problem->progress, progress);
  return excess < 1;
}

vi_status vi_test_convergence(vi_context *cx, vi_convergence *convergence, vi_approximation *q,
                              bool *is_valid, bool *converged) {
  switch (convergence->criterion) {
  case VI_MARGINAL_CHANGE:
    *converged = test_marginal_change(convergence, q);
    if (*converged)
      q->value = vi_compute_value(cx, q);
    return VI_OK;
  case VI_BOUND_CHANGE:
    q->value = vi_compute_value(cx, q);
    *is_valid = isfinite(q->value);
    *converged = *is_valid && test_bound_change(convergence, q);
    return vi_report_progress(cx, "fitting the noise", 0);
  default:
    *converged = test_theta_drift(convergence, q);
    return VI_OK;
  }
}

void vi_prepare_site_update(vi_convergence *convergence, const vi_approximation *q) {
  if (convergence->criterion == VI_MARGINAL_CHANGE) {
    save_sites(convergence, q);
    convergence->damping = fmin(2 * convergence->damping, convergence->max_damping);
  }
  if (convergence->criterion == VI_THETA_DRIFT) {
    /* Sampled variances are averaged over as many sweeps as theta takes to move by a half. */
    const double step =
        measure_theta_change(q, &convergence->recent_thetas[convergence->sweep % VI_DRIFT_WINDOW]);
    q->problem->stationary_sweeps = fmin(q->problem->stationary_sweeps + 1, fmax(0.5 / step, 2));
  }
}

/* Beside variational blocks, a full step is safe only if each site sees the changes of all the others. */
double vi_get_damping(const vi_convergence *convergence, const vi_approximation *q, size_t block) {
  if (convergence->criterion != VI_BOUND_CHANGE)
    return convergence->damping;
  return vi_is_sequential(q, block) && q->problem->blocks[block].row_count <= VI_ROW_BATCH ? 1 : 0.5;
}
