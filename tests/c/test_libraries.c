/* The limits of LAPACK and Rmath. */
#include "support.h"

#include "base/factorisation.h"
#include "stats/distributions.h"
#include <string.h>

/* The matrices have no values, so each call must fail before it reads one. */
static void test_workspace_overflow_is_an_error(void **) {
  const vi_matrix square = vi_as_matrix(nullptr, 27000, 27000);
  const vi_matrix wide = vi_as_matrix(nullptr, 40, 40000000);
  assert_int_equal(vi_compute_svd(&test_context, square, nullptr, square), VI_ERROR_TOO_LARGE);
  assert_non_null(strstr(test_error.message, "dgesdd"));
  assert_int_equal(vi_compute_bidiagonal_svd(&test_context, nullptr, nullptr, nullptr, square),
                   VI_ERROR_TOO_LARGE);
  const vi_householder_product reflectors = {.vectors = vi_as_matrix(nullptr, 40, 2)};
  assert_int_equal(vi_apply_householder(&test_context, reflectors, false, wide), VI_ERROR_TOO_LARGE);
}

static void test_cholesky_reports_a_nan_pivot(void **) {
  double values[] = {4, NAN, NAN, 1};
  assert_int_equal(vi_factorise_cholesky(vi_as_matrix(values, 2, 2)), 2);
}

/* For equal shapes a, (sqrt(F) - 1 / sqrt(F)) sqrt(a / 2) has Student's distribution with 2a degrees of
 * freedom. */
static void test_gamma_ratio_quantile_at_large_shapes(void **) {
  const double shapes[] = {0.5, 30, 1e5, 3e5, 1e8};
  const double probabilities[] = {1e-4, 0.025, 0.7, 0.9999};
  for (size_t i = 0; i < VI_COUNT(shapes); i++)
    for (size_t j = 0; j < VI_COUNT(probabilities); j++) {
      const double root = sqrt(vi_gamma_ratio_quantile(probabilities[j], shapes[i], shapes[i]));
      const double expected = vi_student_quantile(probabilities[j], 2 * shapes[i]);
      assert_near((root - 1 / root) * sqrt(shapes[i] / 2) / expected, 1, 1e-8);
    }
  /* With an upper shape of 1, the tail probability is (1 + F / b)^-b. */
  for (size_t i = 0; i < VI_COUNT(shapes); i++)
    assert_near(vi_gamma_ratio_quantile(0.9, 1, shapes[i]) / (shapes[i] * expm1(log(10) / shapes[i])), 1,
                1e-10);
}

int main() {
  const struct CMUnitTest tests[] = {cmocka_unit_test(test_workspace_overflow_is_an_error),
                                     cmocka_unit_test(test_cholesky_reports_a_nan_pivot),
                                     cmocka_unit_test(test_gamma_ratio_quantile_at_large_shapes)};
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
