#include "support.h"

#include "stats/random.h"

vi_error test_error;
vi_context test_context = {.error = &test_error};

void check_ok(vi_status status, const char *call) {
  if (status != VI_OK)
    fail_msg("%s: %s", call, test_error.message);
}

void check_near(double actual, double expected, double tolerance, const char *expression) {
  if (!(fabs(actual - expected) <= tolerance))
    fail_msg("%s is %.15g; expected %.15g within %g", expression, actual, expected, tolerance);
}

vi_matrix random_matrix(vi_pool *pool, size_t rows, size_t cols, uint64_t seed) {
  const vi_matrix a = vi_allocate_matrix(pool, rows, cols);
  vi_draw_normals(&(vi_random){.seed = seed, .family = VI_STREAM_NOISE}, a.values, rows * cols);
  return a;
}

static double get_midpoint(size_t i, size_t count) { return ((double)i + 0.5) / (double)count; }

vi_matrix blur_matrix(vi_pool *pool, size_t rows, size_t cols, double width) {
  const vi_matrix a = vi_allocate_matrix(pool, rows, cols);
  for (size_t j = 0; j < cols; j++)
    for (size_t i = 0; i < rows; i++)
      VI_AT(a, i, j) = exp(-vi_square((get_midpoint(i, rows) - get_midpoint(j, cols)) / width) / 2) /
                       (width * sqrt(2 * M_PI) * (double)cols);
  return a;
}

vi_matrix bump_data(vi_pool *pool, vi_matrix matrix, double noise, uint64_t seed) {
  const vi_matrix truth = vi_allocate_matrix(pool, matrix.cols, 1);
  const vi_matrix data = random_matrix(pool, matrix.rows, 1, seed);
  for (size_t j = 0; j < matrix.cols; j++)
    truth.values[j] = exp(-vi_square((get_midpoint(j, matrix.cols) - 0.4) / 0.1) / 2);
  vi_gemm(1, matrix, truth, noise, data);
  return data;
}

vi_problem *problem_with(vi_matrix matrix, ...) {
  vi_problem *problem = vi_problem_create();
  assert_ok(vi_set_array(problem, VI_MATRIX, vi_as_array(matrix), &test_error));
  va_list arguments;
  va_start(arguments, matrix);
  for (const char *name; (name = va_arg(arguments, const char *));)
    assert_ok(vi_set(problem, name, va_arg(arguments, const char *), &test_error));
  va_end(arguments);
  return problem;
}

vi_result *solve_problem(vi_problem *problem, vi_matrix data) {
  vi_result *result;
  assert_ok(vi_solve(problem, vi_as_array(data), &result, &test_error));
  return result;
}

vi_matrix naive_inverse(vi_pool *pool, vi_matrix a, double *log_det) {
  const size_t size = a.rows;
  long double *work = VI_NEW(pool, long double, size *size);
  for (size_t i = 0; i < size; i++)
    for (size_t j = 0; j < size; j++)
      work[i * size + j] = VI_AT(a, i, j);
  *log_det = 0;
  for (size_t p = 0; p < size; p++) {
    const long double pivot = work[p * size + p];
    *log_det += (double)logl(pivot);
    work[p * size + p] = 1;
    for (size_t j = 0; j < size; j++)
      work[p * size + j] /= pivot;
    for (size_t i = 0; i < size; i++) {
      const long double factor = i == p ? 0 : work[i * size + p];
      work[i * size + p] -= factor;
      for (size_t j = 0; j < size; j++)
        work[i * size + j] -= factor * work[p * size + j];
    }
  }
  const vi_matrix inverse = vi_allocate_matrix(pool, size, size);
  for (size_t i = 0; i < size; i++)
    for (size_t j = 0; j < size; j++)
      VI_AT(inverse, i, j) = (double)work[i * size + j];
  return inverse;
}
