/* The Golub-Welsch algorithm for a discrete measure. The columns of Q are its orthonormal polynomials at the
 * points, times the square roots of the weights, from the Lanczos process. With the Jacobi matrix
 *
 *   Q' diag(points) Q = V diag(nodes) V',
 *
 * the weight of node k is V(0, k)^2. V comes from the SVD of diag(points - shift)^(1/2) Q. */
#include "stats/gauss_quadrature.h"

#include "base/factorisation.h"
#include <math.h>

static constexpr double BREAKDOWN_TOLERANCE = 1e-6;

vi_status vi_compute_gauss_quadrature(vi_context *cx, const double *points, const double *weights,
                                      size_t point_count, size_t *node_count, double *nodes,
                                      double *node_weights) {
  VI_SCRATCH(scratch);
  const vi_matrix basis = vi_allocate_matrix(&scratch, point_count, *node_count);
  const vi_matrix coefficients = vi_allocate_matrix(&scratch, *node_count, 1);
  double *eigenvector_storage = vi_allocate_doubles(&scratch, *node_count * *node_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const double shift = points[0] - 1;
  const double range = points[point_count - 1] - points[0];
  for (size_t k = 0; k < *node_count; k++) {
    const vi_matrix column = vi_view_columns(basis, k, 1);
    for (size_t i = 0; i < point_count; i++)
      column.values[i] = k == 0 ? sqrt(weights[i]) : (points[i] - points[0]) / range * VI_AT(basis, i, k - 1);
    for (int pass = 0; pass < 2; pass++) /* Gram-Schmidt with reorthogonalisation */
      vi_project_out(vi_view_columns(basis, 0, k), column, vi_view_rows(coefficients, 0, k));
    const double norm = sqrt(vi_sum_squares(column));
    if (!(norm > BREAKDOWN_TOLERANCE))
      *node_count = k;
    vi_scale_matrix(column, 1 / norm);
  }
  const vi_matrix jacobi_root = vi_view_columns(basis, 0, *node_count);
  const vi_matrix eigenvectors = vi_as_matrix(eigenvector_storage, *node_count, *node_count); /* V' */
  for (size_t k = 0; k < *node_count; k++)
    for (size_t i = 0; i < point_count; i++)
      VI_AT(jacobi_root, i, k) *= sqrt(points[i] - shift);
  VI_TRY(vi_compute_svd(cx, jacobi_root, nodes, eigenvectors));
  for (size_t k = 0; k < *node_count; k++) {
    nodes[k] = shift + vi_square(nodes[k]);
    node_weights[k] = vi_square(VI_AT(eigenvectors, k, 0));
  }
  return VI_OK;
}
