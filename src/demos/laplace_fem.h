/* Laplace's equation, u_xx + u_yy = 0, on the unit square, by linear triangular finite elements. The left,
 * right and bottom edges have Neumann conditions. All nodes below the top edge are eliminated (static
 * condensation), so that any condition on the top edge leaves a small system. Nodes are in row-major order,
 * from the bottom left. */
#ifndef VI_DEMOS_LAPLACE_FEM_H
#define VI_DEMOS_LAPLACE_FEM_H

#include "base/matrix.h"

typedef enum { VI_LEFT_EDGE, VI_RIGHT_EDGE, VI_BOTTOM_EDGE } vi_edge;

/* Returns the outward normal derivative at a coordinate along `edge`. */
typedef double vi_neumann_condition(vi_edge edge, double coordinate);

/* In each matrix, column k is the response to u = 1 at top node k, with u = 0 at the others and zero flux.
 * The last column is the response to the Neumann data, with u = 0 on the top edge. */
typedef struct {
  vi_matrix nodal_values; /* u at the nodes below the top edge */
  vi_matrix
      reactions; /* the outward derivative on the top edge, integrated against each node's basis function */
} vi_laplace_response;

vi_status vi_solve_laplace_fem(vi_context *cx, vi_pool *pool, size_t cells_per_side,
                               vi_neumann_condition *flux, vi_laplace_response *response);

/* Sets column k of `basis` to the k-th of equally spaced hat functions, sampled at equally spaced nodes. */
void vi_fill_hat_basis(vi_matrix basis);

/* Solves for u on the top edge under the Robin condition du/dn + gamma u = 0, with `gamma` given at its
 * nodes. `workspace` is square, with a row for each top node. Returns false if the system is not positive
 * definite. */
bool vi_solve_robin_edge(const vi_laplace_response *response, const double *gamma, vi_matrix workspace,
                         double *top_values);

/* Gives the change of those values for each column of `changes`, a change of gamma. `factor` is the workspace
 * that the solve left. */
void vi_differentiate_robin_edge(vi_matrix factor, const double *top_values, vi_matrix changes,
                                 vi_matrix derivatives);

#endif
