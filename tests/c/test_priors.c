/* Difference matrices and their factors. */
#include "support.h"

#include "model/differences.h"

static double compute_penalty(const vi_differences *differences, const double *x) {
  VI_SCRATCH(pool);
  vi_csr_matrix matrix;
  assert_ok(vi_build_difference_matrix(&test_context, &pool, differences, &matrix));
  const vi_matrix product = vi_allocate_matrix(&pool, matrix.rows, 1);
  vi_apply_csr(&matrix, vi_as_column(x, matrix.cols), product);
  return vi_sum_squares(product);
}

static void test_nonuniform_differences_integrate_the_derivative(void **) {
  VI_SCRATCH(pool);
  const double nodes[] = {0, 0.1, 0.3, 1, 3, 10}, mean_spacing = 2;
  double line[6], parabola[6], weights[6];
  for (size_t j = 0; j < 6; j++) {
    line[j] = 2 + 3 * nodes[j];
    parabola[j] = nodes[j] * nodes[j];
  }
  vi_grid grid;
  assert_ok(vi_create_grid_from_positions(&test_context, &pool, nodes, 6, &grid));
  assert_near(compute_penalty(&(vi_differences){&grid, 2, {VI_FREE, VI_FREE}}, line), 0, 1e-22);
  assert_near(compute_penalty(&(vi_differences){&grid, 1, {VI_FREE, VI_FREE}}, line) / mean_spacing, 90,
              1e-11);
  assert_near(compute_penalty(&(vi_differences){&grid, 2, {VI_FREE, VI_FREE}}, parabola) /
                  pow(mean_spacing, 3),
              4 * (6.5 - 0.05), 1e-10);
  assert_near(vi_dot(grid.width, line, 6), 170, 1e-12);
  vi_compute_area_weights(&grid, 0.2, 2, weights);
  assert_near(vi_dot(weights, line, 6), 2 * 1.8 + 1.5 * (4 - 0.04), 1e-12);
}

/* Periodic first differences have the eigenvalues 4 sin^2(pi k / m), whose product is m^2. */
static void test_periodic_rank_and_log_determinant(void **) {
  for (size_t order = 1; order <= 2; order++) {
    VI_SCRATCH(pool);
    const vi_grid grid = vi_make_index_grid(150);
    const vi_differences differences = {&grid, order, {VI_PERIODIC, VI_PERIODIC}};
    vi_csr_matrix matrix;
    vi_penalty penalties[2];
    assert_ok(vi_build_difference_matrix(&test_context, &pool, &differences, &matrix));
    assert_ok(vi_build_difference_penalty(&test_context, &pool, &differences, &penalties[0]));
    assert_ok(vi_create_penalty_of_unknown_rank(&test_context, &pool, &matrix, &penalties[1]));
    for (size_t k = 0; k < 2; k++) {
      assert_int_equal(penalties[k].rank, 149);
      assert_near(penalties[k].log_det, (double)order * log(150), 1e-9);
    }
  }
}

/* The variance outside a reduced basis is a difference of these two quantities, so they must agree to 1e-12.
 */
static void test_banded_solves_match_prior_variances(void **) {
  VI_SCRATCH(pool);
  const vi_grid grid = vi_make_index_grid(20000);
  vi_penalty penalty;
  assert_ok(vi_build_difference_penalty(&test_context, &pool, &(vi_differences){&grid, 2, {VI_FREE, VI_FREE}},
                                        &penalty));
  const vi_matrix unit = vi_allocate_zero_matrix(&pool, grid.size, 1);
  const vi_matrix y = vi_allocate_matrix(&pool, penalty.rank, 1);
  double *variances = vi_allocate_doubles(&pool, grid.size);
  assert_ok(vi_compute_penalty_variances(&test_context, &penalty, variances));
  unit.values[7000] = 1;
  vi_apply_penalty_inverse_adjoint(&penalty, unit, y);
  assert_near(vi_sum_squares(y) / variances[7000], 1, 1e-12);
  vi_apply_penalty_inverse(&penalty, y, unit);
  assert_near(unit.values[7000] / variances[7000], 1, 1e-12);
}

int main() {
  const struct CMUnitTest tests[] = {cmocka_unit_test(test_nonuniform_differences_integrate_the_derivative),
                                     cmocka_unit_test(test_periodic_rank_and_log_determinant),
                                     cmocka_unit_test(test_banded_solves_match_prior_variances)};
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
