/* Conformance of the engines' covariance, resolution and draws. */
#include "support.h"

#include "model/differences.h"

typedef struct {
  const char *engine, *prior;
  size_t order, rows, cols;
  double width;
} engine_case;

static const engine_case CASES[] = {{"dense", "diff2", 2, 60, 40, 0.05},
                                    {"dense", "identity", 0, 30, 60, 0.02},
                                    {"dense", "diff1", 1, 45, 60, 0.1},
                                    {"lowrank", "diff2", 2, 90, 70, 0.1},
                                    {"lowrank", "identity", 0, 50, 80, 0.1}};

static vi_matrix get_covariance(vi_pool *pool, vi_result *result) {
  const size_t size = vi_result_info(result)->unknown_count;
  const vi_matrix covariance = vi_allocate_matrix(pool, size, size);
  assert_ok(vi_result_covariance(result, covariance.values, &test_error));
  return covariance;
}

/* Returns (H'H + eta L'L)^-1, and writes H'H to `gram`. */
static vi_matrix compute_reference_covariance(vi_pool *pool, vi_matrix matrix, size_t order, double eta,
                                              vi_matrix gram) {
  const vi_grid grid = vi_make_index_grid(matrix.cols);
  vi_csr_matrix sparse;
  assert_ok(vi_build_difference_matrix(&test_context, pool,
                                       &(vi_differences){&grid, order, {VI_FREE, VI_FREE}}, &sparse));
  const vi_matrix penalty = vi_allocate_matrix(pool, sparse.rows, matrix.cols);
  vi_set_identity(gram);
  vi_apply_csr(&sparse, gram, penalty);
  vi_gemm(1, vi_view_transpose(matrix), matrix, 0, gram);
  const vi_matrix precision = vi_clone_matrix(pool, gram);
  vi_gemm(eta, vi_view_transpose(penalty), penalty, 1, precision);
  double log_det;
  return naive_inverse(pool, precision, &log_det);
}

static void test_covariance_and_resolution_match_the_inverse(void **) {
  for (const engine_case *c = CASES; c < CASES + VI_COUNT(CASES); c++) {
    VI_SCRATCH(pool);
    const vi_matrix matrix = blur_matrix(&pool, c->rows, c->cols, c->width);
    const vi_matrix gram = vi_allocate_matrix(&pool, c->cols, c->cols);
    const vi_matrix expected = compute_reference_covariance(&pool, matrix, c->order, 0.01, gram);
    const vi_matrix resolution = vi_view_transpose(vi_allocate_matrix(&pool, c->cols, c->cols));
    vi_problem *problem =
        problem_with(matrix, "engine", c->engine, "prior", c->prior, "sigma", "1", "eta", "0.01", nullptr);
    vi_result *result = solve_problem(problem, bump_data(&pool, matrix, 0.01, 1));
    const vi_matrix actual = get_covariance(&pool, result);
    vi_axpy(-1, expected, actual);
    assert_near(vi_compute_max_abs(actual), 0, 1e-6 * vi_compute_max_abs(expected));
    assert_ok(vi_result_resolution(result, resolution.values, &test_error));
    vi_gemm(-1, expected, gram, 1, resolution);
    assert_near(vi_compute_max_abs(resolution), 0, 1e-6);
    vi_result_free(result);
    vi_problem_free(problem);
  }
}

static void test_draws_match_posterior_moments(void **) {
  constexpr int DRAW_COUNT = 20000;
  for (const engine_case *c = CASES; c < CASES + VI_COUNT(CASES); c++) {
    VI_SCRATCH(pool);
    const vi_matrix matrix = blur_matrix(&pool, c->rows, c->cols, c->width);
    const vi_matrix draws = vi_allocate_matrix(&pool, c->cols, DRAW_COUNT);
    vi_problem *problem = problem_with(matrix, "engine", c->engine, "prior", c->prior, "prior-mean", "0.3",
                                       "noise", (c - CASES) % 2 ? "t" : "gaussian", nullptr);
    vi_result *result = solve_problem(problem, bump_data(&pool, matrix, 0.01, 2));
    const vi_matrix covariance = get_covariance(&pool, result);
    const double *sd = vi_result_sd(result);
    for (size_t j = 0; j < c->cols; j++)
      assert_near(sqrt(VI_AT(covariance, j, j)), sd[j], 1e-6 * sd[j]);
    assert_ok(vi_result_draws(result, DRAW_COUNT, 7, draws.values, &test_error));
    for (size_t k = 0; k < DRAW_COUNT; k++)
      vi_axpy(-1, vi_as_column(vi_result_mean(result), c->cols), vi_view_columns(draws, k, 1));
    vi_gemm(-1.0 / DRAW_COUNT, draws, vi_view_transpose(draws), 1, covariance);
    for (size_t k = 0; k < c->cols * c->cols; k++)
      assert_near(covariance.values[k] / (sd[k / c->cols] * sd[k % c->cols]), 0, 0.045);
    vi_result_free(result);
    vi_problem_free(problem);
  }
}

static void test_draws_respect_bounds(void **) {
  constexpr int DRAW_COUNT = 4000;
  constexpr int UNKNOWN_COUNT = 40;
  VI_SCRATCH(pool);
  const vi_matrix matrix = blur_matrix(&pool, 60, UNKNOWN_COUNT, 0.05);
  const vi_matrix draws = vi_allocate_matrix(&pool, UNKNOWN_COUNT, DRAW_COUNT);
  vi_problem *problem =
      problem_with(matrix, "prior", "diff2", "nonneg", "true", "upper", "0.98", "prior-mean", "0.2", nullptr);
  vi_result *result = solve_problem(problem, bump_data(&pool, matrix, 0.01, 2));
  const double *lower;
  assert_ok(vi_result_vector(result, VI_LOWER, &lower, &test_error));
  assert_ok(vi_result_draws(result, DRAW_COUNT, 7, draws.values, &test_error));
  for (size_t j = 0; j < UNKNOWN_COUNT; j++) {
    double mean = 0, count_below_lower = 0;
    for (size_t k = 0; k < DRAW_COUNT; k++) {
      assert_true(VI_AT(draws, j, k) > 0 && VI_AT(draws, j, k) < 0.98);
      mean += VI_AT(draws, j, k) / DRAW_COUNT;
      count_below_lower += VI_AT(draws, j, k) < lower[j];
    }
    assert_near(mean, vi_result_mean(result)[j], 0.08 * vi_result_sd(result)[j]);
    assert_near(count_below_lower / DRAW_COUNT, 0.025, 0.011);
  }
  vi_result_free(result);
  vi_problem_free(problem);
}

int main() {
  const struct CMUnitTest tests[] = {cmocka_unit_test(test_covariance_and_resolution_match_the_inverse),
                                     cmocka_unit_test(test_draws_match_posterior_moments),
                                     cmocka_unit_test(test_draws_respect_bounds)};
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
