/* From a Gaussian fit, the sweeps find the wrong mode when outliers come in a burst or lie on rows of high
 * leverage. A robust start is iteratively reweighted least squares at a large eta, with the Cauchy weights
 * 1 / (1 + (e / s)^2) of the leave-one-out residuals e. */
#include "infer/initialisation.h"

#include "infer/site_iteration.h"
#include "infer/site_updates.h"
#include "stats/order_statistics.h"

static constexpr int ROBUST_START_COUNT = 3;
static constexpr int MAX_REWEIGHTINGS = 15;

/* The width s, over the median magnitude: about the data's median, and then of the residuals. */
static constexpr double FIRST_CAUCHY_WIDTH = 4.4;
static constexpr double CAUCHY_WIDTH = 1.5;

typedef struct {
  const vi_site_model *model;
  const vi_hyperparameter_values *gaussian_values;
  vi_pool *pools[1 + ROBUST_START_COUNT];
  vi_approximation *states[1 + ROBUST_START_COUNT];
} start_list;

/* `scales` receives each group's median magnitude. Returns the largest change of a weight. */
static double set_cauchy_weights(const vi_approximation *q, const double *residuals, double width,
                                 double *workspace, double *scales) {
  const vi_noise_groups *groups = &q->model->groups;
  const vi_site_block data = vi_get_data_block(q);
  for (size_t group = 0; group < groups->count; group++) {
    size_t count = 0;
    for (size_t i = 0; i < data.row_count; i++)
      if (vi_get_noise_group(groups, i) == group)
        workspace[count++] = fabs(residuals[i]);
    scales[group] = fmax(count ? vi_select_median(workspace, count) : 0, q->model->min_sigma);
  }
  double max_change = 0;
  for (size_t i = 0; i < data.row_count; i++) {
    const double weight = 1 / (1 + vi_square(residuals[i] / (width * scales[vi_get_noise_group(groups, i)])));
    max_change = fmax(max_change, fabs(weight - data.sites.precision[i]));
    data.sites.precision[i] = weight;
  }
  return max_change;
}

static vi_status fit_robustly(vi_context *cx, vi_approximation *q, double *scales, bool *is_solved) {
  VI_SCRATCH(scratch);
  const vi_site_block data = vi_get_data_block(q);
  const vi_matrix values = vi_as_column(vi_get_dense(q)->data, data.row_count);
  double *residuals = vi_allocate_doubles(&scratch, data.row_count);
  double *workspace = vi_clone_matrix(&scratch, values).values;
  VI_TRY(vi_check_allocation(cx, &scratch));
  const double median = vi_select_median(workspace, data.row_count);
  for (size_t i = 0; i < data.row_count; i++)
    residuals[i] = values.values[i] - median;
  set_cauchy_weights(q, residuals, FIRST_CAUCHY_WIDTH, workspace, scales);
  for (int round = 0; round < MAX_REWEIGHTINGS; round++) {
    VI_TRY(vi_solve_approximation(cx, q, true, is_solved));
    if (!*is_solved)
      break;
    for (size_t i = 0; i < data.row_count; i++)
      residuals[i] =
          data.sites.residual[i] / fmax(1 - data.sites.precision[i] * data.sites.variance[i], 1e-9);
    if (set_cauchy_weights(q, residuals, CAUCHY_WIDTH, workspace, scales) <= 0.02)
      break;
  }
  return VI_OK;
}

/* Only the sites of constraint rows read the marginals of this fit. */
static vi_status fit_least_squares(vi_context *cx, vi_approximation *q, bool *is_solved) {
  const vi_site_block data = vi_get_data_block(q);
  vi_fill_matrix(vi_as_column(data.sites.precision, data.row_count), 1);
  return vi_get_dense(q)->constraint_rows.rows ? vi_solve_approximation(cx, q, true, is_solved) : VI_OK;
}

static double choose_start_eta(const start_list *starts, size_t index) {
  const vi_site_model *model = starts->model;
  if (!model->noise.hyper.has_weight)
    return 1;
  if (index == 0)
    return starts->gaussian_values->lambda * vi_square(starts->gaussian_values->sigma[0]);
  const double fraction = pow(VI_MIN_START_ETA_FRACTION, (double)index / ROBUST_START_COUNT);
  return fmax(fraction * vi_get_basis(model)->spectrum->max_eigenvalue, model->min_eta);
}

/* Each start begins with a fit at unit noise, with a Gaussian prior and without bounds. */
static vi_status run_start(vi_context *cx, void *state, size_t index) {
  start_list *starts = state;
  const vi_site_model *model = starts->model;
  vi_hyperparameter_values values = *starts->gaussian_values;
  values.nu = index ? 1 : 10;
  vi_theta theta = vi_compute_theta(&model->noise, &model->hyperparameters, &values);
  vi_approximation *q;
  VI_TRY(vi_create_approximation(cx, starts->pools[index], model, &theta, &q));
  vi_dense_problem *problem = vi_get_dense(q);
  const size_t row_count = vi_count_dense_rows(problem);
  double *const arrays[] = {problem->sites.precision, problem->sites.shift, problem->sites.residual,
                            problem->sites.variance};
  for (size_t k = 0; k < VI_COUNT(arrays); k++)
    vi_fill_matrix(vi_as_column(arrays[k], row_count), 0);
  const size_t nullity = problem->nullity;
  const double eta = choose_start_eta(starts, index);
  bool is_solved = true;
  problem->nullity = vi_get_basis(model)->nullity;
  problem->base.ridge = eta;
  VI_TRY(index ? fit_robustly(cx, q, values.sigma, &is_solved) : fit_least_squares(cx, q, &is_solved));
  problem->nullity = nullity;
  if (!is_solved)
    return VI_OK;
  values.lambda = vi_convert_to_lambda(&model->noise.hyper, eta / vi_square(values.sigma[0]));
  vi_scale_matrix(vi_as_column(problem->sites.variance, row_count), vi_square(values.sigma[0]));
  theta = vi_compute_theta(&model->noise, &model->hyperparameters, &values);
  VI_TRY(vi_set_theta(cx, q, &theta));
  vi_reset_sites(q, VI_DATA_ROWS);
  VI_TRY(vi_run_coarse_vb(cx, q));
  starts->states[index] = isfinite(q->value) ? q : nullptr;
  return VI_OK;
}

vi_status vi_find_best_start(vi_context *cx, vi_pool *pool, const vi_site_model *model,
                             const vi_hyperparameter_values *gaussian_values, vi_approximation **best) {
  VI_SCRATCH(scratch);
  size_t count = 1;
  if (vi_get_likelihood(model->noise.family)->has_heavy_tails)
    count += model->noise.hyper.has_weight ? ROBUST_START_COUNT : 1;
  start_list starts = {.model = model, .gaussian_values = gaussian_values};
  for (size_t k = 0; k < count; k++)
    starts.pools[k] = vi_create_pool(&scratch);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_run_parallel_tasks(cx, count, run_start, &starts));
  size_t selected = 0;
  for (size_t k = 1; k < count; k++) {
    const vi_approximation *leader = starts.states[selected];
    /* The margin keeps rounding from choosing between equal modes. */
    if (starts.states[k] && (!leader || starts.states[k]->value > leader->value + 1e-3))
      selected = k;
  }
  *best = starts.states[selected];
  vi_retain_pool(pool, starts.pools[selected]);
  return vi_check_allocation(cx, pool);
}

/* The evidence is stationary at alpha = 0, so the start takes the best of a few other values, each with the
 * noise's mode at zero. */
vi_status vi_start_skewed(vi_context *cx, vi_pool *pool, const vi_site_model *model,
                          const vi_approximation *symmetric, vi_approximation **created) {
  static const double CANDIDATES[] = {1, -1, 1.8, -1.8};
  const vi_hyperparameter_list *list = &model->hyperparameters;
  const size_t coordinate = vi_find_coordinate(list, VI_SLOT(alpha));
  vi_theta best = vi_convert_theta(&symmetric->model->hyperparameters, &symmetric->parameters.theta, list);
  vi_site_model centred = *model;
  centred.factors[VI_DATA_ROWS].centre = VI_CENTRE_MODE;
  const vi_approximation view = {.model = &centred, .problem = symmetric->problem};
  vi_parameters trial = symmetric->parameters;
  double best_score = -INFINITY;
  for (size_t k = 0; coordinate < list->free_count && k < VI_COUNT(CANDIDATES); k++) {
    vi_theta theta = best;
    theta.at[coordinate] = CANDIDATES[k];
    VI_TRY(vi_set_parameters(cx, &centred, &theta, &trial));
    const double score = vi_score_block(cx, &view, VI_DATA_ROWS, &trial);
    if (k == 0 || score > best_score) {
      best_score = score;
      best = theta;
    }
  }
  return vi_warm_start(cx, pool, model, symmetric, &best, created);
}
