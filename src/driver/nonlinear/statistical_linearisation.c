/* Iterated posterior linearisation by statistical linear regression: K(x) = A x + b + e over draws of the
 * posterior, where the covariance of e is added to the noise's. Unlike a tangent, it does not constrain
 * directions that the data leave free. */
#include "driver/nonlinear/statistical_linearisation.h"

#include "base/factorisation.h"
#include "infer/method.h"
#include "stats/sample_statistics.h"

static constexpr int ROUND_COUNT = 6;
static constexpr int MIN_DRAWS = 400;
static constexpr int DRAWS_PER_UNKNOWN = 10;
static constexpr int FINAL_DRAWS = 4000;

typedef struct {
  vi_evaluated_draws *trials;
  const vi_linearised_problem *linear;
  vi_hyperparameter_values noise;
  double centre, mean, variance; /* of the standard noise; the last two of its bulk */
} ensemble;

/* nu is averaged as its inverse, which may be 0. */
static vi_hyperparameter_values average_hyperparameters(vi_sample sample) {
  vi_hyperparameter_values sum = {};
  const double fraction = 1 / (double)sample.unknowns.rows;
  for (const vi_hyperparameter_values *v = sample.values; v < sample.values + sample.unknowns.rows; v++) {
    sum.nu += fraction / v->nu;
    sum.alpha += fraction * v->alpha;
    sum.rho += fraction * v->rho;
    sum.trend += fraction * v->trend;
    sum.typical_sigma += fraction * v->typical_sigma;
    for (size_t g = 0; g < VI_MAX_GROUPS; g++)
      sum.sigma[g] += fraction * v->sigma[g];
  }
  sum.nu = 1 / sum.nu;
  return sum;
}

static void compute_noise_moments(ensemble *state) {
  double draws[FINAL_DRAWS], sd;
  vi_skew_t distribution = {};
  vi_random random = {0, VI_STREAM_NOISE, 0, 0};
  vi_set_skew_t_parameters(&distribution, state->noise.nu, state->noise.alpha);
  for (size_t k = 0; k < FINAL_DRAWS; k++)
    draws[k] = fmax(-3, fmin(vi_draw_skew_t(&distribution, &random), 3));
  vi_compute_mean_and_sd(draws, FINAL_DRAWS, &state->mean, &sd);
  state->variance = sd * sd;
  state->centre = vi_compute_noise_centre(state->trials->solution->fit.noise.shape.centre, &distribution);
}

/* Fills a row of each for every draw from `first` on at which the model did not fail: with its standard
 * errors, and with a one and its steps from the tangent's point. */
static vi_status collect_regression_rows(vi_context *cx, const ensemble *state, size_t first,
                                         vi_matrix *errors, vi_matrix *design) {
  VI_SCRATCH(scratch);
  const vi_evaluated_draws *trials = state->trials;
  const vi_matrix values = vi_allocate_matrix(&scratch, trials->remainders.rows, 1),
                  workspace = vi_allocate_matrix(&scratch, errors->cols, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  size_t count = 0;
  for (size_t k = first; k < trials->x.cols; k++) {
    if (!vi_compute_draw_residuals(trials, k, values, vi_view_columns(workspace, 0, 1)))
      continue;
    const vi_noise_groups *groups = &trials->solution->fit.groups;
    double *standard = vi_get_column(workspace, 1);
    vi_decorrelate_rows(groups, &state->noise, 0, workspace.rows, workspace.values, standard);
    for (size_t i = 0; i < workspace.rows; i++)
      standard[i] = standard[i] / state->noise.sigma[vi_get_noise_group(groups, i)] + state->centre;
    vi_copy_matrix(vi_view_transpose(vi_view_columns(workspace, 1, 1)), vi_view_rows(*errors, count, 1));
    for (size_t j = 0; j < design->cols; j++)
      VI_AT(*design, count, j) = j ? VI_AT(trials->x, j - 1, k) - trials->line->tangent.x[j - 1] : 1;
    count++;
  }
  *errors = vi_view_rows(*errors, 0, count);
  *design = vi_view_rows(*design, 0, count);
  return count > 2 * design->cols ? VI_OK
                                  : VI_FAIL(cx, VI_ERROR_NUMERIC,
                                            "the model fails on most of the posterior; bound its parameters");
}

/* Under heavy tails, a row that lies over three sds off gets as much more variance as it needs. */
static void add_noise_variance(const ensemble *state, vi_matrix sums, double factor, vi_matrix covariance) {
  for (size_t i = 0; i < covariance.rows; i++) {
    double *variance = &VI_AT(covariance, i, i);
    *variance += state->variance;
    const double deviation = fabs(factor * VI_AT(sums, 0, i) - state->mean);
    *variance += isfinite(state->noise.nu) ? fmax(deviation * deviation - 9 * *variance, 0) : 0;
  }
}

/* Fills the data and then the matrix of a linear problem with standard noise. */
static vi_status fit_regression(vi_context *cx, const ensemble *state, size_t first, vi_matrix problem) {
  VI_SCRATCH(scratch);
  const size_t count = state->trials->x.cols - first, size = problem.cols - 1;
  vi_matrix errors = vi_allocate_matrix(&scratch, count, problem.rows),
            design = vi_allocate_matrix(&scratch, count, problem.cols);
  const vi_matrix triangle = vi_allocate_matrix(&scratch, problem.cols, problem.cols),
                  coefficients = vi_allocate_matrix(&scratch, problem.cols, problem.rows),
                  covariance = vi_allocate_matrix(&scratch, problem.rows, problem.rows),
                  data = vi_view_columns(problem, 0, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(collect_regression_rows(cx, state, first, &errors, &design));
  VI_TRY(vi_orthonormalise(cx, design, triangle));
  vi_gemm(1, vi_view_transpose(design), errors, 0, coefficients);
  vi_gemm(-1, design, coefficients, 1, errors);
  vi_syrk(1 / (double)(errors.rows - problem.cols), errors, 0, covariance);
  add_noise_variance(state, vi_view_rows(coefficients, 0, 1), 1 / *triangle.values, covariance);
  vi_solve_triangular(triangle, false, coefficients);
  vi_copy_matrix(vi_view_transpose(coefficients), problem);
  vi_scale_matrix(vi_view_columns(problem, 1, size), -1);
  vi_gemm(1, vi_view_columns(problem, 1, size), vi_as_column(state->trials->line->tangent.x, size), 1, data);
  for (size_t i = 0; i < data.rows; i++)
    data.values[i] -= state->mean;
  if (vi_factorise_cholesky(covariance) != 0)
    return VI_FAIL(cx, VI_ERROR_NUMERIC,
                   "the model's values overflowed across the posterior; bound its parameters");
  vi_solve_triangular(covariance, true, problem);
  return VI_OK;
}

/* The draws take their noise from `noises` in turn. */
static vi_status draw_linearised_posterior(vi_context *cx, const ensemble *state, size_t first,
                                           vi_sample noises, size_t count, vi_sample *sample) {
  VI_SCRATCH(scratch);
  const vi_evaluated_draws *trials = state->trials;
  const vi_matrix problem = vi_allocate_matrix(&scratch, trials->set->whitening.rows, trials->x.rows + 1);
  vi_hyperparameter_values *values = VI_NEW(trials->pool, vi_hyperparameter_values, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, trials->pool));
  VI_TRY(fit_regression(cx, state, first, problem));
  const vi_model *model = &state->linear->model;
  const vi_linearised_problem linear = {{model->pool,
                                         vi_view_columns(problem, 1, trials->x.rows),
                                         {.rows = problem.rows},
                                         model->grid,
                                         model->prior,
                                         model->prior_mean,
                                         .groups = {1},
                                         model->bounds,
                                         .unordered = true},
                                        .data = problem.values};
  vi_settings settings = VI_DEFAULT_SETTINGS;
  const vi_settings *user_settings = trials->set->settings;
  vi_choose_family(&settings, VI_NOISE_GAUSSIAN);
  settings.sigma = 1;
  settings.lambda = isnan(user_settings->eta) ? user_settings->lambda
                                              : user_settings->eta / vi_square(state->noise.typical_sigma);
  settings.lambda_prior = user_settings->lambda_prior;
  vi_solution solution;
  VI_TRY(vi_solve_linearised(cx, &scratch, &linear, &linear.model, &settings, &solution));
  VI_TRY(vi_draw_sample(cx, trials->pool, &solution.fit.posterior, &model->bounds, solution.offset,
                        (uint64_t)user_settings->seed + trials->x.cols, count, sample, nullptr));
  for (size_t k = 0; k < count; k++) {
    values[k] = noises.values[k % noises.unknowns.rows];
    values[k].lambda = sample->values[k].lambda;
    values[k].eta = values[k].lambda * vi_square(values[k].typical_sigma);
  }
  sample->values = values;
  return VI_OK;
}

/* Each regression is fitted to the last two rounds' draws, which damps the iteration. */
vi_status vi_run_statistical_linearisation(vi_context *cx, vi_evaluated_draws *trials,
                                           const vi_linearised_problem *linear, vi_sample noises,
                                           vi_sample *sample) {
  const size_t count = vi_max(MIN_DRAWS, DRAWS_PER_UNKNOWN * trials->x.rows);
  ensemble state = {trials, linear, average_hyperparameters(noises)};
  compute_noise_moments(&state);
  for (int round = 0; round < ROUND_COUNT; round++) {
    VI_TRY(draw_linearised_posterior(cx, &state, trials->x.cols - vi_min(trials->x.cols, 2 * count), noises,
                                     count, sample));
    VI_TRY(vi_evaluate_draws(cx, trials, *sample));
  }
  return draw_linearised_posterior(cx, &state, trials->x.cols - 2 * count, noises, FINAL_DRAWS, sample);
}
