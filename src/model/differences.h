/* Finite-difference penalties |L x|^2, where L stacks the divided differences of one order along each grid
 * axis. */
#ifndef VI_MODEL_DIFFERENCES_H
#define VI_MODEL_DIFFERENCES_H

#include "model/grid.h"
#include "operator/penalty.h"

/* Boundary conditions: none, homogeneous Dirichlet, periodic, and reflecting (Neumann). */
typedef enum { VI_FREE, VI_ZERO, VI_PERIODIC, VI_REFLECTING } vi_boundary_condition;

typedef struct {
  const vi_grid *grid;
  size_t order;                                 /* 0, 1 or 2 */
  vi_boundary_condition boundary_conditions[2]; /* at the lower and the upper end of every axis */
  bool ignores_spacing;                         /* ignore the grid spacing, as total variation does */
} vi_differences;

/* True if a Dirichlet end fixes the end node of a grid with positions at 0. */
static inline bool vi_has_fixed_end(const vi_differences *differences) {
  const vi_boundary_condition *ends = differences->boundary_conditions;
  return differences->grid->position && (ends[0] == VI_ZERO || ends[1] == VI_ZERO);
}

/* Returns the factor by which the cell sizes scale the differences along an axis. */
double vi_get_axis_scale(const vi_differences *differences, size_t axis);

/* Builds L. On a grid with positions, a Dirichlet end fixes the end node at 0. Otherwise it is a ghost node
 * of 0. */
vi_status vi_build_difference_matrix(vi_context *cx, vi_pool *pool, const vi_differences *differences,
                                     vi_csr_matrix *matrix);

/* Builds the rows of L along one axis; VI_MAX_AXES selects all. */
vi_status vi_build_axis_differences(vi_context *cx, vi_pool *pool, const vi_differences *differences,
                                    size_t selected_axis, vi_csr_matrix *matrix);

/* Factorises any L that couples only nearby cells, in an order of small bandwidth. */
vi_status vi_factorise_grid_penalty(vi_context *cx, vi_pool *pool, const vi_differences *differences,
                                    const vi_csr_matrix *matrix, vi_matrix null_vectors, vi_penalty *penalty);

/* Builds and factorises the penalty. */
vi_status vi_build_difference_penalty(vi_context *cx, vi_pool *pool, const vi_differences *differences,
                                      vi_penalty *penalty);

/* Sets only the penalty's size, rank and null space. */
vi_status vi_build_difference_null_space(vi_context *cx, vi_pool *pool, const vi_differences *differences,
                                         vi_penalty *penalty);

/* Returns the number of rows of L along a line of `length` nodes. */
size_t vi_count_line_rows(const vi_differences *differences, size_t length);

/* Returns the node that coefficient `tap` of such a row multiplies, or `length` for a ghost node of 0. */
size_t vi_get_tap_node(const vi_differences *differences, size_t length, size_t row, size_t tap);

/* Returns the dimension of the polynomials along `axis` that have zero differences and satisfy the boundary
 * conditions. */
size_t vi_get_axis_nullity(const vi_differences *differences, size_t axis);

#endif
