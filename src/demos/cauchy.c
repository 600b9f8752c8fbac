/* The Cauchy problem for Laplace's equation on the unit square, by finite elements, with the exact solution
 *
 *   u = sin(pi x) exp(pi y) + x + y.
 *
 * The flux is known on the left, right and bottom edges. The unknown is u on the top edge, in a basis of hat
 * functions, and the data are u on the two vertical edges. The forward map is affine, so the contribution of
 * the flux is subtracted from the data. */
#include "demos/demo.h"

#include "demos/laplace_fem.h"
#include <math.h>

static constexpr int CELLS_PER_SIDE = 40;
static constexpr int NODES_PER_SIDE = CELLS_PER_SIDE + 1;
static constexpr int BASIS_SIZE = 21;

static double evaluate_u(double x, double y) { return sin(M_PI * x) * exp(M_PI * y) + x + y; }

static double evaluate_du_dx(double x, double y) { return M_PI * cos(M_PI * x) * exp(M_PI * y) + 1; }

static double evaluate_du_dy(double x, double y) { return M_PI * sin(M_PI * x) * exp(M_PI * y) + 1; }

static double evaluate_flux(vi_edge edge, double coordinate) {
  if (edge == VI_LEFT_EDGE)
    return -evaluate_du_dx(0, coordinate);
  if (edge == VI_RIGHT_EDGE)
    return evaluate_du_dx(1, coordinate);
  return -evaluate_du_dy(coordinate, 0);
}

/* The rows run up the left edge, and then up the right. */
static vi_status build_instance(vi_context *cx, vi_pool *, const vi_demo *demo, vi_demo_problem *instance) {
  VI_SCRATCH(scratch);
  double basis_values[NODES_PER_SIDE * BASIS_SIZE];
  const vi_matrix basis = vi_as_matrix(basis_values, NODES_PER_SIDE, BASIS_SIZE);
  vi_laplace_response response;
  VI_TRY(vi_solve_laplace_fem(cx, &scratch, CELLS_PER_SIDE, evaluate_flux, &response));
  vi_fill_hat_basis(basis);
  for (size_t k = 0; k < BASIS_SIZE; k++) {
    instance->coordinates[k] = (double)k / (BASIS_SIZE - 1);
    instance->truth[k] = evaluate_u(instance->coordinates[k], 1);
  }
  for (size_t i = 0; i < demo->rows; i++) {
    const size_t mesh_row = i % CELLS_PER_SIDE;
    const size_t mesh_col = i < CELLS_PER_SIDE ? 0 : CELLS_PER_SIDE;
    const vi_matrix node_response =
        vi_view_rows(response.nodal_values, mesh_row * NODES_PER_SIDE + mesh_col, 1);
    const vi_matrix row = vi_view_rows(instance->matrix, i, 1);
    vi_gemm(1, vi_view_columns(node_response, 0, NODES_PER_SIDE), basis, 0, row);
    instance->t[i] = (double)mesh_row / CELLS_PER_SIDE;
    /* The noise level is relative to the measured u, which includes the contribution of the flux. */
    double u = VI_AT(node_response, 0, NODES_PER_SIDE);
    vi_gemm(1, row, vi_as_column(instance->truth, BASIS_SIZE), 1, vi_as_column(&u, 1));
    instance->reference_scale = fmax(instance->reference_scale, fabs(u));
  }
  return VI_OK;
}

#define COMMON_FIELDS                                                                                        \
  .prior = "diff1", .rows = (size_t)2 * CELLS_PER_SIDE, .cols = BASIS_SIZE, .build = build_instance

const vi_demo vi_cauchy_demo = {.name = "cauchy",
                                .description = "Boundary values of Laplace's equation, by finite elements",
                                COMMON_FIELDS};
const vi_demo vi_cauchy_impulsive_demo = {.name = "cauchy-impulsive",
                                          .description = "The same, with outliers",
                                          COMMON_FIELDS,
                                          .outlier_fraction = 0.2};
const vi_demo vi_cauchy_skew_demo = {
    .name = "cauchy-skew", .description = "The same, with skew-t noise", COMMON_FIELDS, .skewed = true};
