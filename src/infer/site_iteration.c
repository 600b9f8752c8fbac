/* Each sweep solves the weighted problem, tests convergence, steps the hyperparameters if asked, and updates
 * every block's sites from the marginals. */
#include "infer/site_iteration.h"

#include "infer/convergence.h"
#include "infer/hyperparameter_steps.h"
#include "infer/site_updates.h"

/* A cavity is improper if it keeps less than this fraction of the marginal's precision. */
static constexpr double MIN_PROPER_FRACTION = 1e-6;
static constexpr double MIN_DAMPING = 0.01;

static constexpr int MAX_EP_SWEEPS = 200;
static constexpr int MAX_COARSE_SWEEPS = 100;
static constexpr int MAX_MODE_SWEEPS = 400;

static void choose_block_rules(vi_approximation *q, vi_site_rule rule) {
  const vi_solver_ops *solver = q->problem->ops;
  for (size_t block = 0; block < VI_ROW_GROUPS; block++) {
    const vi_factor_ops *factor = q->model->factors[block].ops;
    bool prefers_matching = rule == VI_EXPECTATION_PROPAGATION;
    if (block == VI_DATA_ROWS && solver->resolves_data_cavities)
      prefers_matching = prefers_matching && solver->resolves_data_cavities(q->problem);
    q->is_matched[block] = factor && factor->tilt && (prefers_matching || !factor->update_vb_sites);
  }
  q->problem->matches_data = q->is_matched[VI_DATA_ROWS];
}

static void reset_variational_sites(const vi_approximation *q) {
  for (size_t block = 0; block < VI_ROW_GROUPS; block++)
    if (vi_has_block(q, block) && !q->is_matched[block])
      vi_reset_sites(q, block);
}

static vi_status update_sites(vi_context *cx, const vi_approximation *q, const vi_convergence *convergence,
                              bool *is_finite) {
  *is_finite = true;
  reset_variational_sites(q);
  for (size_t block = 0; block < VI_ROW_GROUPS; block++)
    if (q->is_matched[block])
      VI_TRY(vi_match_moments(cx, q, block, vi_get_damping(convergence, q, block), is_finite));
  return VI_OK;
}

static bool has_proper_cavities(const vi_approximation *q) {
  const vi_site_block data = vi_get_data_block(q);
  if (!q->is_matched[VI_DATA_ROWS] || (q->model->factors[VI_DATA_ROWS].ops->traits & VI_LOG_CONCAVE))
    return true;
  for (size_t i = 0; i < data.row_count; i++)
    if (!(1 - q->model->power * data.sites.precision[i] * data.sites.variance[i] > MIN_PROPER_FRACTION))
      return false;
  return true;
}

static vi_status solve_and_check(vi_context *cx, vi_approximation *q, bool *is_proper) {
  VI_TRY(vi_solve_approximation(cx, q, true, is_proper));
  *is_proper = *is_proper && has_proper_cavities(q);
  return VI_OK;
}

static void halve_site_step(const vi_approximation *q, const vi_site_arrays *previous) {
  for (size_t block = 0; block < VI_ROW_GROUPS; block++) {
    const vi_site_block rows = q->problem->blocks[block];
    for (size_t i = 0; i < rows.row_count; i++) {
      rows.sites.precision[i] = (rows.sites.precision[i] + previous[block].precision[i]) / 2;
      rows.sites.shift[i] = (rows.sites.shift[i] + previous[block].shift[i]) / 2;
    }
  }
}

/* Negative sites can make the precision or a cavity improper. A warm start then falls back on variational
 * sites at its own marginals, and a later step is shortened. */
static vi_status solve_with_backtracking(vi_context *cx, vi_approximation *q, vi_convergence *convergence,
                                         bool *is_proper) {
  VI_TRY(solve_and_check(cx, q, is_proper));
  if (!*is_proper && convergence->sweep == 0) {
    for (size_t block = 0; block < VI_ROW_GROUPS; block++) {
      const vi_site_block rows = q->problem->blocks[block];
      vi_copy_sites((vi_site_block){.sites = convergence->previous[block], .row_count = rows.row_count},
                    rows.sites);
    }
    vi_reset_sites(q, VI_DATA_ROWS);
    return solve_and_check(cx, q, is_proper);
  }
  while (!*is_proper && convergence->damping / 2 > MIN_DAMPING) {
    convergence->damping /= 2;
    halve_site_step(q, convergence->previous);
    VI_TRY(solve_and_check(cx, q, is_proper));
  }
  return VI_OK;
}

static vi_status solve_sweep(vi_context *cx, vi_approximation *q, vi_convergence *convergence,
                             bool *is_proper) {
  switch (convergence->criterion) {
  case VI_MARGINAL_CHANGE:
    return solve_with_backtracking(cx, q, convergence, is_proper);
  case VI_BOUND_CHANGE:
    return vi_solve_with_collapsed_steps(cx, q, is_proper);
  default:
    return vi_solve_approximation(cx, q, true, is_proper);
  }
}

vi_status vi_iterate_sites(vi_context *cx, vi_approximation *q, vi_iteration_plan plan, bool *converged) {
  VI_SCRATCH(scratch);
  vi_convergence convergence;
  choose_block_rules(q, plan.rule);
  VI_TRY(vi_start_convergence(cx, &scratch, q, plan, &convergence));
  if (convergence.criterion == VI_BOUND_CHANGE)
    reset_variational_sites(q);
  *converged = false;
  for (; convergence.sweep < plan.max_sweeps; convergence.sweep++) {
    bool is_valid;
    q->value = -INFINITY;
    q->sweep_count++;
    VI_TRY(solve_sweep(cx, q, &convergence, &is_valid));
    if (is_valid)
      VI_TRY(vi_test_convergence(cx, &convergence, q, &is_valid, converged));
    if (!is_valid || *converged || convergence.sweep + 1 == plan.max_sweeps)
      break;
    if (plan.steps != VI_STEP_NOTHING)
      VI_TRY(vi_step_hyperparameters(cx, q, plan.steps == VI_STEP_ALL));
    vi_prepare_site_update(&convergence, q);
    VI_TRY(update_sites(cx, q, &convergence, &is_valid));
    if (!is_valid && convergence.criterion == VI_MARGINAL_CHANGE)
      break;
  }
  return VI_OK;
}

vi_status vi_run_ep(vi_context *cx, vi_approximation *q, double tolerance) {
  const vi_iteration_plan plan = {.rule = VI_EXPECTATION_PROPAGATION,
                                  .steps = VI_STEP_NOTHING,
                                  .tolerance = tolerance,
                                  .max_sweeps = vi_min(q->model->max_sweeps, MAX_EP_SWEEPS) + 1};
  return vi_iterate_sites(cx, q, plan, &(bool){});
}

/* The sweeps of one in-place state share --max-iter. Each call gets one, so that it ends on a solve. */
static size_t count_remaining_sweeps(const vi_approximation *q) {
  const size_t remaining = q->model->max_sweeps - vi_min(q->sweep_count, q->model->max_sweeps);
  return vi_max(vi_min(remaining, MAX_MODE_SWEEPS), 1);
}

vi_status vi_run_coarse_vb(vi_context *cx, vi_approximation *q) {
  vi_iteration_plan plan = {.rule = VI_VARIATIONAL_BAYES, .steps = VI_STEP_ALL};
  if (vi_has_capability(q->problem, VI_LOG_DETERMINANT)) {
    plan.tolerance = 0.02 + 1e-6 * (double)vi_get_data_block(q).row_count;
    plan.max_sweeps = vi_min(q->model->max_sweeps, MAX_COARSE_SWEEPS);
  } else {
    plan.tolerance = 4;
    plan.max_sweeps = count_remaining_sweeps(q);
  }
  bool converged;
  VI_TRY(vi_iterate_sites(cx, q, plan, &converged));
  if (!converged && plan.max_sweeps == q->model->max_sweeps)
    q->is_truncated = true;
  return VI_OK;
}

vi_status vi_run_to_mode(vi_context *cx, vi_approximation *q, vi_site_rule rule, vi_theta_steps steps,
                         bool *converged) {
  const vi_iteration_plan plan = {
      .rule = rule, .steps = steps, .tolerance = 1, .max_sweeps = count_remaining_sweeps(q)};
  return vi_iterate_sites(cx, q, plan, converged);
}
