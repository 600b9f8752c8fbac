/* Conformance of every implementation of vi_posterior_ops. With sigma and eta fixed, the posterior is
 * Gaussian,
 *
 *   C = sigma^2 (G'G + eta L'L)^-1,   m = m_0 + C G' (d - G m_0) / sigma^2,   G = the observed rows of [H E],
 *
 * and the reference computes it in long double. */
#include "support.h"

#include "api/result.h"

static constexpr size_t ROW_COUNT =
    700;                           /* enough for the krylov engine to estimate variances stochastically */
static constexpr size_t SIZE = 12; /* of x */
static constexpr size_t TOTAL = SIZE + 1; /* with the extra coefficient */
static constexpr size_t MISSING_ROW = 7;
static constexpr long double SIGMA = 0.02L;
static constexpr long double ETA = 0.01L;
static constexpr long double PRIOR_MEAN = 0.3L;
static constexpr long double NORMAL_QUANTILE = 1.959963984540054235L; /* at 0.975 */

typedef struct {
  const char *name;
  const vi_posterior_ops *ops;
  const char *engine, *option, *value;
  /* In posterior sds: for results that need only solves, and for those that use stored marginal variances. */
  double solve_tolerance, variance_tolerance;
} test_case;

/* Monte Carlo tolerances are about five standard errors. Distant bounds give sites, but change no result. */
static const test_case CASES[] = {
    {"spectral, dense", &vi_spectral_posterior_ops, "dense", "method", "refined", 1e-7, 1e-7},
    {"spectral, lowrank", &vi_spectral_posterior_ops, "lowrank", "method", "refined", 1e-5, 1e-5},
    {"spectral, with sites", &vi_spectral_posterior_ops, "dense", "lower", "-100", 1e-5, 1e-5},
    {"implicit, sparse", &vi_implicit_posterior_ops, "sparse", "method", "refined", 1e-6, 1e-6},
    {"implicit, krylov", &vi_implicit_posterior_ops, "krylov", "draws", "4000", 0.01, 0.06},
    {"sample", &vi_sample_posterior_ops, "dense", "method", "mcmc", 0.04, 0.04}};

typedef struct {
  const test_case *test;
  vi_pool pool;
  vi_problem *problem;
  vi_result *result;
  vi_posterior_view view;
  vi_quantile_table quantiles;
  vi_matrix design, data; /* [H E] and d */
  long double gram[TOTAL][TOTAL], covariance[TOTAL][TOTAL], mean[TOTAL];
} fixture;

/* Gauss-Jordan elimination in place, for a positive definite matrix. */
static void invert_matrix(long double a[TOTAL][TOTAL]) {
  for (size_t p = 0; p < TOTAL; p++) {
    const long double pivot = a[p][p];
    a[p][p] = 1;
    for (size_t j = 0; j < TOTAL; j++)
      a[p][j] /= pivot;
    for (size_t i = 0; i < TOTAL; i++) {
      const long double factor = i == p ? 0 : a[i][p];
      a[i][p] -= factor;
      for (size_t j = 0; j < TOTAL; j++)
        a[i][j] -= factor * a[p][j];
    }
  }
}

/* Omits `omitted_row` as well as the missing row. L is the identity on x. */
static void compute_reference(fixture *f, size_t omitted_row) {
  long double rhs[TOTAL] = {};
  for (size_t j = 0; j < TOTAL; j++) {
    const long double prior_precision = j < SIZE ? ETA : 0;
    rhs[j] = prior_precision * PRIOR_MEAN;
    for (size_t k = 0; k < TOTAL; k++)
      f->gram[j][k] = 0;
    for (size_t i = 0; i < ROW_COUNT; i++) {
      if (i == MISSING_ROW || i == omitted_row)
        continue;
      const long double entry = VI_AT(f->design, i, j);
      rhs[j] += entry * f->data.values[i];
      for (size_t k = 0; k < TOTAL; k++)
        f->gram[j][k] += entry * VI_AT(f->design, i, k);
    }
    for (size_t k = 0; k < TOTAL; k++)
      f->covariance[j][k] = (f->gram[j][k] + (j == k ? prior_precision : 0)) / (SIGMA * SIGMA);
  }
  invert_matrix(f->covariance);
  for (size_t j = 0; j < TOTAL; j++) {
    f->mean[j] = 0;
    for (size_t k = 0; k < TOTAL; k++)
      f->mean[j] += f->covariance[j][k] * rhs[k] / (SIGMA * SIGMA);
  }
}

static int create_fixture(void **state) {
  fixture *f = test_calloc(1, sizeof *f);
  f->test = *state;
  *state = f;
  const vi_matrix matrix = blur_matrix(&f->pool, ROW_COUNT, SIZE, 0.08);
  f->design = random_matrix(&f->pool, ROW_COUNT, TOTAL, 3);
  vi_copy_matrix(matrix, vi_view_columns(f->design, 0, SIZE));
  f->data = bump_data(&f->pool, matrix, (double)SIGMA, 1);
  f->data.values[MISSING_ROW] = NAN;
  f->problem =
      problem_with(matrix, "prior", "identity", "prior-mean", "0.3", "sigma", "0.02", "eta", "0.01", "noise",
                   "gaussian", "engine", f->test->engine, f->test->option, f->test->value, nullptr);
  if (f->test->ops == &vi_sample_posterior_ops)
    assert_ok(vi_set(f->problem, "draws", "20000", &test_error));
  assert_ok(
      vi_set_array(f->problem, VI_EXTRA, vi_as_array(vi_view_columns(f->design, SIZE, 1)), &test_error));
  f->result = solve_problem(f->problem, f->data);
  f->view = vi_get_posterior(&f->result->solution);
  vi_init_quantile_table(f->view.posterior, 0.95, &f->quantiles);
  compute_reference(f, MISSING_ROW);
  return 0;
}

static int destroy_fixture(void **state) {
  fixture *f = *state;
  vi_result_free(f->result);
  vi_problem_free(f->problem);
  vi_clear_pool(&f->pool);
  test_free(f);
  return 0;
}

static double get_reference_sd(const fixture *f, size_t j) { return (double)sqrtl(f->covariance[j][j]); }

/* The reference mean and sd of a'(x, z), for a column of weights a. */
static vi_summary summarise_reference(const fixture *f, vi_matrix weights) {
  long double mean = 0, variance = 0;
  for (size_t j = 0; j < TOTAL; j++) {
    mean += VI_AT(weights, j, 0) * f->mean[j];
    for (size_t k = 0; k < TOTAL; k++)
      variance += VI_AT(weights, j, 0) * f->covariance[j][k] * VI_AT(weights, k, 0);
  }
  return (vi_summary){.mean = (double)mean, .sd = (double)sqrtl(variance)};
}

/* Quantiles have 2.7 times the Monte Carlo error of a mean, and the tabulated CDF has an error of its own. */
static double get_quantile_tolerance(double tolerance) { return 2.7 * tolerance + 1e-5; }

static void check_info(const fixture *f) {
  assert_ptr_equal(f->view.ops, f->test->ops);
  const vi_posterior_info info = f->view.ops->get_info(f->view.posterior);
  assert_string_equal(info.engine, f->test->engine);
  assert_int_equal(info.sd_error > 0, f->test->variance_tolerance > f->test->solve_tolerance);
}

static void check_moments_and_intervals(fixture *f) {
  double mean[SIZE], sd[SIZE];
  const vi_matrix intervals = vi_allocate_matrix(&f->pool, SIZE, 2);
  assert_ok(f->view.ops->compute_moments(&test_context, &f->view, mean, sd));
  assert_ok(f->view.ops->compute_intervals(&test_context, &f->view, &f->quantiles, sd, intervals));
  for (size_t j = 0; j < SIZE; j++) {
    const double expected_sd = get_reference_sd(f, j);
    const double tolerance = get_quantile_tolerance(f->test->variance_tolerance) * expected_sd;
    assert_near(mean[j], (double)f->mean[j], f->test->solve_tolerance * expected_sd);
    assert_near(sd[j], expected_sd, f->test->variance_tolerance * expected_sd);
    assert_near(VI_AT(intervals, j, 0), (double)(f->mean[j] - NORMAL_QUANTILE * expected_sd), tolerance);
    assert_near(VI_AT(intervals, j, 1), (double)(f->mean[j] + NORMAL_QUANTILE * expected_sd), tolerance);
  }
}

static void check_fitted(const fixture *f) {
  double mean[ROW_COUNT], sd[ROW_COUNT];
  assert_ok(f->view.ops->compute_fitted(&test_context, &f->view, mean, sd));
  for (size_t i = 0; i < ROW_COUNT; i++) {
    const vi_summary expected = summarise_reference(f, vi_view_transpose(vi_view_rows(f->design, i, 1)));
    assert_near(mean[i], expected.mean, f->test->solve_tolerance * expected.sd);
    assert_near(sd[i], expected.sd, f->test->variance_tolerance * expected.sd);
  }
}

static void compare_covariance(const fixture *f, vi_matrix actual, double tolerance) {
  for (size_t j = 0; j < actual.rows; j++)
    for (size_t k = 0; k < actual.cols; k++)
      assert_near(VI_AT(actual, j, k), (double)f->covariance[j][k],
                  tolerance * get_reference_sd(f, j) * get_reference_sd(f, k));
}

static void check_covariance(fixture *f) {
  for (size_t size = SIZE; size <= TOTAL; size++) {
    const vi_matrix covariance = vi_allocate_matrix(&f->pool, size, size);
    assert_ok(f->view.ops->compute_covariance(&test_context, &f->view, covariance));
    compare_covariance(f, covariance, f->test->solve_tolerance);
  }
}

/* The resolution matrix is C G'G / sigma^2. It has no Monte Carlo error in any implementation. */
static void check_resolution(fixture *f) {
  const double tolerance = fmin(f->test->solve_tolerance, 1e-4);
  const vi_matrix resolution = vi_allocate_matrix(&f->pool, SIZE, SIZE);
  const vi_matrix applied = vi_allocate_matrix(&f->pool, SIZE, SIZE);
  vi_set_identity(applied);
  assert_ok(f->view.ops->compute_resolution(&test_context, f->view.posterior, resolution));
  assert_ok(f->view.ops->apply_resolution(&test_context, f->view.posterior, applied));
  for (size_t j = 0; j < SIZE; j++)
    for (size_t k = 0; k < SIZE; k++) {
      long double expected = 0;
      for (size_t inner = 0; inner < TOTAL; inner++)
        expected += f->covariance[j][inner] * f->gram[inner][k] / (SIGMA * SIGMA);
      assert_near(VI_AT(resolution, j, k), (double)expected, tolerance);
      assert_near(VI_AT(applied, j, k), (double)expected, tolerance);
    }
}

static vi_summary summarise_quantity(const fixture *f, vi_matrix weights) {
  const vi_quantity quantity = {.name = "quantity", .weights = weights, .fallback = NAN};
  vi_summary summary = vi_make_point_summary(quantity.name, NAN, false);
  assert_ok(f->view.ops->summarise_quantity(&test_context, &f->view, &f->quantiles, &quantity, &summary));
  return summary;
}

static void check_sum(fixture *f) {
  const vi_matrix weights = random_matrix(&f->pool, TOTAL, 1, 5);
  const vi_summary expected = summarise_reference(f, weights);
  const vi_summary actual = summarise_quantity(f, weights);
  const double tolerance = get_quantile_tolerance(f->test->solve_tolerance) * expected.sd;
  assert_near(actual.mean, expected.mean, f->test->solve_tolerance * expected.sd);
  assert_near(actual.sd, expected.sd, f->test->solve_tolerance * expected.sd);
  assert_near(actual.lower, expected.mean - (double)NORMAL_QUANTILE * expected.sd, tolerance);
  assert_near(actual.median, expected.mean, tolerance);
  assert_near(actual.upper, expected.mean + (double)NORMAL_QUANTILE * expected.sd, tolerance);
}

/* Returns the reference z-score of r b'x - a'x, whose normal CDF is P(a'x / b'x < r) for a positive b'x. */
static double compute_ratio_z_score(fixture *f, vi_matrix weights, double ratio) {
  const vi_matrix combination = vi_allocate_zero_matrix(&f->pool, TOTAL, 1);
  vi_axpy(-1, vi_view_columns(weights, 0, 1), combination);
  vi_axpy(ratio, vi_view_columns(weights, 1, 1), combination);
  const vi_summary summary = summarise_reference(f, combination);
  return summary.mean / summary.sd;
}

static void check_ratio(fixture *f) {
  const vi_matrix weights = vi_allocate_zero_matrix(&f->pool, TOTAL, 2);
  for (size_t j = 0; j < SIZE; j++) {
    VI_AT(weights, j, 0) = (double)j;
    VI_AT(weights, j, 1) = 1;
  }
  const vi_summary actual = summarise_quantity(f, weights);
  const double tolerance = get_quantile_tolerance(f->test->solve_tolerance);
  assert_near(compute_ratio_z_score(f, weights, actual.lower), -(double)NORMAL_QUANTILE, tolerance);
  assert_near(compute_ratio_z_score(f, weights, actual.median), 0, tolerance);
  assert_near(compute_ratio_z_score(f, weights, actual.upper), (double)NORMAL_QUANTILE, tolerance);
  /* The last element of x is within a few sds of zero, so a ratio with it as the denominator is
   * undetermined. */
  vi_fill_matrix(vi_view_columns(weights, 1, 1), 0);
  VI_AT(weights, SIZE - 1, 1) = 1;
  assert_true(isnan(summarise_quantity(f, weights).mean));
}

static void check_draws(fixture *f) {
  constexpr size_t DRAW_COUNT = 10000;
  const vi_matrix draws = vi_allocate_matrix(&f->pool, SIZE, DRAW_COUNT);
  const vi_matrix covariance = vi_allocate_matrix(&f->pool, SIZE, SIZE);
  assert_ok(f->view.ops->draw(&test_context, &f->view, 7, draws));
  for (size_t j = 0; j < SIZE; j++) {
    double mean_deviation = 0;
    for (size_t k = 0; k < DRAW_COUNT; k++) {
      VI_AT(draws, j, k) -= (double)f->mean[j];
      mean_deviation += VI_AT(draws, j, k) / DRAW_COUNT;
    }
    assert_near(mean_deviation, 0, 5 / sqrt(DRAW_COUNT) * get_reference_sd(f, j));
  }
  vi_gemm(1.0 / DRAW_COUNT, draws, vi_view_transpose(draws), 0, covariance);
  compare_covariance(f, covariance, 5 * sqrt(2.0 / DRAW_COUNT));
}

/* The reference refits without each row, so it does not use the leverage formula. */
static void check_residuals(fixture *f) {
  vi_residuals residuals;
  assert_ok(f->view.ops->compute_residuals(&test_context, &f->pool, &f->view, f->result->solution.data,
                                           &residuals));
  assert_int_equal(residuals.count, ROW_COUNT - 1);
  for (size_t i = 0; i < residuals.count; i += 37) {
    const size_t row = i < MISSING_ROW ? i : i + 1;
    compute_reference(f, row);
    const vi_summary prediction = summarise_reference(f, vi_view_transpose(vi_view_rows(f->design, row, 1)));
    const double expected = f->data.values[row] - prediction.mean;
    const double sd = hypot(prediction.sd, (double)SIGMA);
    assert_near(residuals.loo_residual[i], expected, 2 * f->test->variance_tolerance * sd);
    assert_near(residuals.z_score[i], expected / sd, 2 * f->test->variance_tolerance);
  }
  compute_reference(f, MISSING_ROW);
}

static void test_operations_match_reference(void **state) {
  fixture *f = *state;
  check_info(f);
  check_moments_and_intervals(f);
  check_fitted(f);
  check_covariance(f);
  check_resolution(f);
  check_sum(f);
  check_ratio(f);
  check_draws(f);
  if (!f->view.posterior->noise_models) /* A fit with sites computes its residuals from the cavities. */
    check_residuals(f);
}

static constexpr size_t LINE_ROW_COUNT = 13;

/* The last row has high leverage. */
static double get_abscissa(size_t row) { return row + 1 < LINE_ROW_COUNT ? (double)row : 60; }

static int evaluate_line(void *, size_t count, const double *x, double *values) {
  for (size_t k = 0; k < count; k++)
    for (size_t i = 0; i < LINE_ROW_COUNT; i++)
      values[k * LINE_ROW_COUNT + i] = 100 + x[2 * k] + x[2 * k + 1] * get_abscissa(i);
  return VI_FORWARD_DONE;
}

/* An outlier with high leverage makes the sampler finish the fit of a model whose linearisation is accepted.
 */
static void test_sampled_fitted_values_include_constant_term(void **) {
  double data[LINE_ROW_COUNT], expected[LINE_ROW_COUNT];
  for (size_t i = 0; i < LINE_ROW_COUNT; i++)
    data[i] = 100 + 2 * get_abscissa(i) + 0.3 * sin(5 * (double)(i * i));
  data[LINE_ROW_COUNT - 1] += 10;
  vi_problem *problem = vi_problem_create();
  vi_set_forward(problem, (vi_forward){.unknown_count = 2, .evaluate = evaluate_line, .seconds = 1e-7});
  assert_ok(vi_set(problem, "noise", "t", &test_error));
  vi_result *result = solve_problem(problem, vi_as_column(data, LINE_ROW_COUNT));
  assert_ptr_equal(vi_get_posterior(&result->solution).ops, &vi_sample_posterior_ops);
  assert_null(result->solution.fitted);
  const double *fitted;
  assert_ok(vi_result_vector(result, VI_FITTED, &fitted, &test_error));
  evaluate_line(nullptr, 1, vi_result_mean(result), expected);
  for (size_t i = 0; i < LINE_ROW_COUNT; i++)
    assert_near(fitted[i], expected[i], 1e-5);
  vi_result_free(result);
  vi_problem_free(problem);
}

int main() {
  struct CMUnitTest tests[VI_COUNT(CASES) + 1] = {
      [VI_COUNT(CASES)] = cmocka_unit_test(test_sampled_fitted_values_include_constant_term)};
  for (size_t k = 0; k < VI_COUNT(CASES); k++)
    tests[k] = (struct CMUnitTest){.name = CASES[k].name,
                                   .test_func = test_operations_match_reference,
                                   .setup_func = create_fixture,
                                   .teardown_func = destroy_fixture,
                                   .initial_state = (void *)&CASES[k]};
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
