/* The demos' PDE solvers, against conservation laws and closed forms. */
#include "support.h"

#include "demos/laplace_fem.h"
#include "demos/two_phase_flow.h"

static constexpr double VISCOSITY_RATIO = 5;

static void test_two_phase_flow_conserves_mass(void **) {
  VI_SCRATCH(pool);
  const vi_matrix permeability = random_matrix(&pool, (size_t)23 * 17, 1, 3);
  for (size_t c = 0; c < permeability.rows; c++)
    permeability.values[c] = exp(2 * permeability.values[c]);
  vi_two_phase_flow flow;
  assert_ok(
      vi_create_two_phase_flow(&test_context, &pool, 23, 17, VISCOSITY_RATIO, permeability.values, &flow));
  for (int step = 1; step <= 15; step++) {
    assert_ok(vi_solve_pressure(&test_context, &flow));
    vi_advance_saturation(&flow, 0.1);
    double water_volume = flow.produced_water;
    for (size_t c = 0; c < permeability.rows; c++) {
      assert_near(flow.saturation[c], 0.5, 0.5 + 1e-9);
      water_volume += flow.saturation[c] / (double)permeability.rows;
    }
    assert_near(water_volume, 0.1 * step, 1e-13);
  }
  assert_true(flow.produced_water > 0.5);
}

/* Returns the saturation s with characteristic speed f'(s) = `speed`, by bisection, where f is the fractional
 * flow. The saturation is (1 + VISCOSITY_RATIO)^-1/2 at the shock, and 0 ahead of it. */
static double solve_buckley_leverett(double speed) {
  double low = 1 / sqrt(1 + VISCOSITY_RATIO), high = 1;
  bool is_behind_front = false;
  for (int iteration = 0; iteration < 50; iteration++) {
    const double s = (low + high) / 2;
    const bool is_faster =
        2 * s * (1 - s) / (VISCOSITY_RATIO * vi_square(s * s + (1 - s) * (1 - s) / VISCOSITY_RATIO)) > speed;
    if (is_faster)
      low = s;
    else
      high = s;
    is_behind_front = is_behind_front || is_faster;
  }
  return is_behind_front ? low : 0;
}

static double compute_saturation_error(size_t columns) {
  VI_SCRATCH(pool);
  const vi_matrix permeability = vi_allocate_matrix(&pool, 2 * columns, 1);
  vi_fill_matrix(permeability, 3);
  vi_two_phase_flow flow;
  assert_ok(vi_create_two_phase_flow(&test_context, &pool, columns, 2, VISCOSITY_RATIO, permeability.values,
                                     &flow));
  for (int step = 0; step < 4; step++) {
    assert_ok(vi_solve_pressure(&test_context, &flow));
    vi_advance_saturation(&flow, 0.1);
  }
  double error = 0;
  for (size_t k = 0; k < columns; k++)
    error += fabs(flow.saturation[2 * k] - solve_buckley_leverett(((double)k + 0.5) / (double)columns / 0.4));
  return error / (double)columns;
}

/* The upwind scheme is at most first order. */
static void test_two_phase_flow_converges_to_buckley_leverett(void **) {
  const double errors[] = {compute_saturation_error(40), compute_saturation_error(160),
                           compute_saturation_error(640)};
  assert_true(errors[1] < errors[0] / 2);
  assert_true(errors[2] < errors[1] / 2.5);
  assert_true(errors[2] < 2e-3);
}

static double evaluate_harmonic(double x, double y) { return 4 + exp(x) * cos(y); }

static double evaluate_harmonic_flux(vi_edge edge, double position) {
  if (edge == VI_BOTTOM_EDGE)
    return 0;
  return (edge == VI_LEFT_EDGE ? -1 : M_E) * cos(position);
}

/* Returns the root mean square error over all nodes. */
static double compute_robin_error(size_t cells) {
  VI_SCRATCH(pool);
  const size_t nodes_per_side = cells + 1;
  const vi_matrix u = vi_allocate_matrix(&pool, nodes_per_side * cells, 1);
  double *gamma = vi_allocate_doubles(&pool, nodes_per_side);
  double *top_values = vi_allocate_doubles(&pool, nodes_per_side + 1);
  double sum_of_squares = 0;
  for (size_t k = 0; k < nodes_per_side; k++)
    gamma[k] = exp((double)k / (double)cells) * sin(1) / evaluate_harmonic((double)k / (double)cells, 1);
  vi_laplace_response response;
  assert_ok(vi_solve_laplace_fem(&test_context, &pool, cells, evaluate_harmonic_flux, &response));
  assert_true(vi_solve_robin_edge(&response, gamma, vi_allocate_matrix(&pool, nodes_per_side, nodes_per_side),
                                  top_values));
  top_values[nodes_per_side] = 1;
  vi_gemm(1, response.nodal_values, vi_as_column(top_values, nodes_per_side + 1), 0, u);
  for (size_t row = 0; row < nodes_per_side; row++)
    for (size_t k = 0; k < nodes_per_side; k++)
      sum_of_squares += vi_square((row < cells ? u.values[row * nodes_per_side + k] : top_values[k]) -
                                  evaluate_harmonic((double)k / (double)cells, (double)row / (double)cells));
  return sqrt(sum_of_squares) / (double)nodes_per_side;
}

static void test_robin_solver_is_second_order(void **) {
  for (size_t cells = 10; cells <= 40; cells *= 2)
    assert_near(log2(compute_robin_error(cells) / compute_robin_error(2 * cells)), 2, 0.1);
}

int main() {
  const struct CMUnitTest tests[] = {cmocka_unit_test(test_two_phase_flow_conserves_mass),
                                     cmocka_unit_test(test_two_phase_flow_converges_to_buckley_leverett),
                                     cmocka_unit_test(test_robin_solver_is_second_order)};
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
