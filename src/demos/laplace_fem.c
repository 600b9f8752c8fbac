#include "demos/laplace_fem.h"

#include "base/banded_cholesky.h"
#include "base/factorisation.h"
#include <math.h>

/* The stiffness matrix of a right isosceles triangle is the sum of [1 -1; -1 1] / 2 over its two legs. This
 * adds the leg between nodes `first` < `second`. Free nodes, those below the top edge, go into `band`; their
 * coupling to a top node is that node's right-hand side. */
static void add_leg_stiffness(size_t first, size_t second, vi_matrix band,
                              const vi_laplace_response *response) {
  const size_t free_count = band.cols;
  const size_t nodes[] = {first, second};
  for (size_t k = 0; k < VI_COUNT(nodes); k++)
    if (nodes[k] < free_count)
      VI_AT(band, 0, nodes[k]) += 0.5;
    else
      VI_AT(response->reactions, nodes[k] - free_count, nodes[k] - free_count) += 0.5;
  if (second < free_count) {
    VI_AT(band, second - first, first) -= 0.5;
  } else if (first < free_count) {
    VI_AT(response->nodal_values, first, second - free_count) += 0.5;
  } else {
    VI_AT(response->reactions, first - free_count, second - free_count) -= 0.5;
    VI_AT(response->reactions, second - free_count, first - free_count) -= 0.5;
  }
}

static void add_nodal_load(size_t node, double load, const vi_laplace_response *response) {
  const size_t free_count = response->nodal_values.rows;
  const size_t flux_column = response->reactions.rows;
  if (node < free_count)
    VI_AT(response->nodal_values, node, flux_column) += load;
  else
    VI_AT(response->reactions, node - free_count, flux_column) -= load;
}

/* Integrates the flux over one segment of each Neumann edge, by the two-point Gauss rule. */
static void add_neumann_loads(size_t segment, size_t cells_per_side, vi_neumann_condition *flux,
                              const vi_laplace_response *response) {
  const size_t nodes_per_side = cells_per_side + 1;
  const size_t first_node[] = {[VI_LEFT_EDGE] = segment * nodes_per_side,
                               [VI_RIGHT_EDGE] = segment * nodes_per_side + cells_per_side,
                               [VI_BOTTOM_EDGE] = segment};
  for (vi_edge edge = VI_LEFT_EDGE; edge <= VI_BOTTOM_EDGE; edge++) {
    const size_t node_stride = edge == VI_BOTTOM_EDGE ? 1 : nodes_per_side;
    for (int sign = -1; sign <= 1; sign += 2) {
      const double fraction = 0.5 + sign / sqrt(12);
      const double coordinate = ((double)segment + fraction) / (double)cells_per_side;
      const double load = flux(edge, coordinate) / (2 * (double)cells_per_side);
      add_nodal_load(first_node[edge], load * (1 - fraction), response);
      add_nodal_load(first_node[edge] + node_stride, load * fraction, response);
    }
  }
}

vi_status vi_solve_laplace_fem(vi_context *cx, vi_pool *pool, size_t cells_per_side,
                               vi_neumann_condition *flux, vi_laplace_response *response) {
  VI_SCRATCH(scratch);
  const size_t nodes_per_side = cells_per_side + 1;
  const size_t free_count = nodes_per_side * cells_per_side;
  const vi_matrix band = vi_create_banded_matrix(&scratch, free_count, nodes_per_side);
  response->nodal_values = vi_allocate_zero_matrix(pool, free_count, nodes_per_side + 1);
  response->reactions = vi_allocate_zero_matrix(pool, nodes_per_side, nodes_per_side + 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t row = 0; row < cells_per_side; row++) {
    for (size_t col = 0; col < cells_per_side; col++) {
      const size_t lower_left = row * nodes_per_side + col;
      const size_t upper_left = lower_left + nodes_per_side;
      add_leg_stiffness(lower_left, lower_left + 1, band, response);
      add_leg_stiffness(lower_left + 1, upper_left + 1, band, response);
      add_leg_stiffness(lower_left, upper_left, band, response);
      add_leg_stiffness(upper_left, upper_left + 1, band, response);
    }
    add_neumann_loads(row, cells_per_side, flux, response);
  }
  /* Only the last row of free nodes is coupled to the top edge, so it alone enters the Schur complement. */
  const vi_matrix last_row =
      vi_view_rows(response->nodal_values, free_count - nodes_per_side, nodes_per_side);
  const vi_matrix coupling = vi_clone_matrix(&scratch, vi_view_columns(last_row, 0, nodes_per_side));
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_solve_banded(cx, band, response->nodal_values));
  vi_gemm(-1, vi_view_transpose(coupling), last_row, 1, response->reactions);
  return VI_OK;
}

void vi_fill_hat_basis(vi_matrix basis) {
  for (size_t k = 0; k < basis.cols; k++)
    for (size_t i = 0; i < basis.rows; i++) {
      const double position = (double)(i * (basis.cols - 1)) / (double)(basis.rows - 1);
      VI_AT(basis, i, k) = fmax(1 - fabs(position - (double)k), 0);
    }
}

/* The edge's mass matrix is integrated exactly, for a piecewise linear gamma. */
bool vi_solve_robin_edge(const vi_laplace_response *response, const double *gamma, vi_matrix workspace,
                         double *top_values) {
  const size_t node_count = workspace.rows;
  const double mass_factor = 1 / (12 * (double)(node_count - 1));
  const vi_matrix solution = vi_as_column(top_values, node_count);
  vi_copy_matrix(vi_view_columns(response->reactions, 0, node_count), workspace);
  for (size_t k = 0; k + 1 < node_count; k++) {
    VI_AT(workspace, k, k) += mass_factor * (3 * gamma[k] + gamma[k + 1]);
    VI_AT(workspace, k + 1, k) += mass_factor * (gamma[k] + gamma[k + 1]);
    VI_AT(workspace, k + 1, k + 1) += mass_factor * (gamma[k] + 3 * gamma[k + 1]);
  }
  if (vi_factorise_cholesky(workspace) != 0)
    return false;
  vi_copy_matrix(vi_view_columns(response->reactions, node_count, 1), solution);
  vi_scale_matrix(solution, -1);
  vi_solve_triangular(workspace, true, solution);
  vi_solve_triangular(vi_view_transpose(workspace), false, solution);
  return true;
}

/* With (S + M(gamma)) u = b, the change is -(S + M(gamma))^-1 M(change) u. */
void vi_differentiate_robin_edge(vi_matrix factor, const double *top_values, vi_matrix changes,
                                 vi_matrix derivatives) {
  const double mass_factor = 1 / (12 * (double)(factor.rows - 1));
  vi_fill_matrix(derivatives, 0);
  for (size_t j = 0; j < changes.cols; j++)
    for (size_t k = 0; k + 1 < factor.rows; k++) {
      const double left = mass_factor * VI_AT(changes, k, j), right = mass_factor * VI_AT(changes, k + 1, j);
      VI_AT(derivatives, k, j) -= (3 * left + right) * top_values[k] + (left + right) * top_values[k + 1];
      VI_AT(derivatives, k + 1, j) -= (left + right) * top_values[k] + (left + 3 * right) * top_values[k + 1];
    }
  vi_solve_triangular(factor, true, derivatives);
  vi_solve_triangular(vi_view_transpose(factor), false, derivatives);
}
