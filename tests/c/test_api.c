/* The public C interface. */
#include "support.h"

#include "api/options.h"
#include <string.h>

static void assert_same_and_free(vi_result *a, vi_result *b, double tolerance_in_sds) {
  for (size_t j = 0; j < vi_result_info(a)->unknown_count; j++) {
    assert_near(vi_result_mean(a)[j], vi_result_mean(b)[j], tolerance_in_sds * vi_result_sd(b)[j]);
    assert_near(vi_result_sd(a)[j], vi_result_sd(b)[j], tolerance_in_sds * vi_result_sd(b)[j]);
  }
  vi_result_free(a);
  vi_result_free(b);
}

static vi_result *solve_new_problem(vi_matrix matrix, vi_matrix data) {
  vi_problem *problem = problem_with(matrix, "prior", "diff2", nullptr);
  vi_result *result = solve_problem(problem, data);
  vi_problem_free(problem);
  return result;
}

static void test_prior_mean_with_any_strides(void **) {
  double identity[] = {1, 0, 0, 0, 1, 0, 0, 0, 1}, data[] = {1, 2, 3};
  const double mean[] = {10, 20, 30}, strided[] = {10, -1, 20, -1, 30};
  const vi_array layouts[] = {
      vi_vector(mean, 3), vi_row_major(mean, 1, 3), {strided, 3, 1, 2, 1}, {strided, 1, 3, 1, 2}};
  for (size_t k = 0; k < VI_COUNT(layouts); k++) {
    vi_problem *problem =
        problem_with((vi_matrix){identity, 3, 3, 3, 1}, "sigma", "1", "lambda", "1", nullptr);
    assert_ok(vi_set_array(problem, VI_PRIOR_MEAN, layouts[k], &test_error));
    vi_result *result = solve_problem(problem, vi_as_column(data, 3));
    for (size_t j = 0; j < 3; j++)
      assert_near(vi_result_mean(result)[j], 5.5 * (double)(j + 1), 1e-12);
    vi_result_free(result);
    vi_problem_free(problem);
  }
}

static void test_matrix_with_any_strides(void **) {
  VI_SCRATCH(pool);
  const vi_matrix matrix = blur_matrix(&pool, 1100, 600, 0.05);
  const vi_matrix data = bump_data(&pool, matrix, 0.01, 1);
  const vi_matrix row_major = vi_view_transpose(vi_clone_matrix(&pool, vi_view_transpose(matrix)));
  const vi_matrix buffer = vi_allocate_zero_matrix(&pool, 2 * matrix.rows, matrix.cols);
  const vi_matrix strided = {buffer.values, matrix.rows, matrix.cols, 2, buffer.col_stride};
  vi_copy_matrix(matrix, strided);
  assert_same_and_free(solve_new_problem(row_major, data), solve_new_problem(matrix, data), 1e-6);
  assert_same_and_free(solve_new_problem(strided, vi_view_transpose(data)), solve_new_problem(matrix, data),
                       1e-6);
}

/* Each noise level, and the missing row, needs a different update of the cached factorisation. */
static void test_reused_problem_matches_new_problem(void **) {
  VI_SCRATCH(pool);
  const vi_matrix matrices[] = {blur_matrix(&pool, 400, 300, 0.05), random_matrix(&pool, 50, 30, 1),
                                blur_matrix(&pool, 40, 70, 0.05)};
  const double noise[] = {0.01, 0.02, 1e-9, 0.1, 0.1};
  for (size_t k = 0; k < VI_COUNT(matrices); k++) {
    vi_problem *problem = problem_with(matrices[k], "prior", "diff2", nullptr);
    for (size_t seed = 0; seed < VI_COUNT(noise); seed++) {
      const vi_matrix data = bump_data(&pool, matrices[k], noise[seed], seed);
      if (seed == VI_COUNT(noise) - 1)
        data.values[3] = NAN;
      assert_same_and_free(solve_problem(problem, data), solve_new_problem(matrices[k], data), 0.005);
    }
    vi_problem_free(problem);
  }
}

static void test_result_outlives_problem(void **) {
  VI_SCRATCH(pool);
  const vi_matrix matrix = blur_matrix(&pool, 60, 40, 0.05);
  vi_result *result = solve_new_problem(matrix, bump_data(&pool, matrix, 0.01, 1));
  const double *lower, *fitted_sd;
  vi_summary sigma;
  assert_ok(vi_result_vector(result, VI_LOWER, &lower, &test_error));
  assert_ok(vi_result_vector(result, VI_FITTED_SD, &fitted_sd, &test_error));
  assert_ok(vi_result_summary(result, "sigma", &sigma, &test_error));
  assert_near((vi_result_mean(result)[15] - lower[15]) / vi_result_sd(result)[15], 1.97, 0.05);
  assert_true(sigma.lower < 0.01 && 0.01 < sigma.upper);
  assert_true(fitted_sd[30] < sigma.mean);
  assert_int_equal(vi_result_summary(result, "rg", &sigma, &test_error), VI_ERROR_INPUT);
  vi_result_free(result);
}

static bool cancel_on_second_call(void *call_count, const char *stage, double progress) {
  assert_true(strlen(stage) > 0 && progress >= 0 && progress <= 1);
  int *count = call_count;
  ++*count;
  return *count != 2;
}

static void test_monitor_cancels_solve(void **) {
  VI_SCRATCH(pool);
  const vi_matrix matrix = blur_matrix(&pool, 60, 40, 0.05);
  const vi_matrix data = bump_data(&pool, matrix, 0.01, 1);
  vi_problem *problem = problem_with(matrix, "prior", "diff2", nullptr);
  vi_result *result;
  int call_count = 0;
  vi_set_monitor(problem, cancel_on_second_call, &call_count);
  assert_int_equal(vi_solve(problem, vi_as_array(data), &result, &test_error), VI_CANCELLED);
  assert_null(result);
  assert_same_and_free(solve_problem(problem, data), solve_new_problem(matrix, data), 1e-12);
  vi_problem_free(problem);
}

static void test_invalid_input_is_rejected(void **) {
  double matrix[] = {1, 0, INFINITY, 1}, data[] = {1, 2};
  vi_problem *problem = problem_with((vi_matrix){matrix, 2, 2, 2, 1}, nullptr);
  vi_result *result;
  assert_int_equal(vi_solve(problem, vi_vector(data, 2), &result, &test_error), VI_ERROR_INPUT);
  assert_string_equal(test_error.message, "row 2, column 1 of H is infinite");
  assert_int_equal(vi_solve(problem, vi_vector(data, 1), &result, nullptr), VI_ERROR_INPUT);
  assert_int_equal(vi_solve(problem, vi_vector(nullptr, 2), &result, nullptr), VI_ERROR_INPUT);
  assert_int_equal(vi_set(problem, "sigma", "-1", nullptr), VI_ERROR_INPUT);
  assert_int_equal(vi_set(problem, "colour", "red", nullptr), VI_ERROR_INPUT);
  vi_problem_free(problem);
}

static void test_option_table_matches_defaults(void **) {
  VI_SCRATCH(pool);
  const vi_option_info *option;
  for (size_t k = 0; (option = vi_option_at(k)); k++) {
    vi_options options;
    bool invalidates_model;
    memcpy(&options, &vi_default_options, sizeof options);
    assert_ok(
        vi_set_option(&test_context, &pool, &options, option->name, option->fallback, &invalidates_model));
    assert_memory_equal(&options, &vi_default_options, sizeof options);
  }
}

static void test_clearing_penalties_clears_their_matrices(void **) {
  double identity[] = {1, 0, 0, 0, 1, 0, 0, 0, 1}, data[] = {1, 2, 4};
  const vi_matrix matrix = {identity, 3, 3, 3, 1};
  vi_problem *problem = problem_with(matrix, "sigma", "1", "lambda", "1", nullptr);
  vi_problem *expected = problem_with(matrix, "sigma", "1", "lambda", "1", "prior", "diff1", nullptr);
  assert_int_equal(vi_add_penalty(problem, (vi_array){}, (vi_sparse_matrix){}, nullptr), VI_ERROR_INPUT);
  assert_ok(vi_add_penalty(problem, vi_row_major(identity, 3, 3), (vi_sparse_matrix){}, nullptr));
  vi_result *result = solve_problem(problem, vi_as_column(data, 3));
  assert_near(vi_result_mean(result)[2], data[2] / 2, 1e-12);
  vi_result_free(result);
  assert_ok(vi_set(problem, "penalty", nullptr, nullptr));
  assert_ok(vi_set(problem, "penalty", "diff1", nullptr));
  assert_same_and_free(solve_problem(problem, vi_as_column(data, 3)),
                       solve_problem(expected, vi_as_column(data, 3)), 1e-12);
  vi_problem_free(problem);
  vi_problem_free(expected);
}

int main() {
  const struct CMUnitTest tests[] = {cmocka_unit_test(test_prior_mean_with_any_strides),
                                     cmocka_unit_test(test_matrix_with_any_strides),
                                     cmocka_unit_test(test_reused_problem_matches_new_problem),
                                     cmocka_unit_test(test_clearing_penalties_clears_their_matrices),
                                     cmocka_unit_test(test_result_outlives_problem),
                                     cmocka_unit_test(test_monitor_cancels_solve),
                                     cmocka_unit_test(test_invalid_input_is_rejected),
                                     cmocka_unit_test(test_option_table_matches_defaults)};
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
