/* The grid of the unknowns. */
#ifndef VI_MODEL_GRID_H
#define VI_MODEL_GRID_H

#include "base/matrix.h"

typedef struct {
  size_t size;
  size_t axis_count, shape[VI_MAX_AXES];
  const double *position;   /* the node positions; or nullptr */
  const double *coordinate; /* the position, or its log on a log grid; x is a density in this */
  const double *width;      /* trapezoid weights in the coordinate */
  bool is_logarithmic;
  double spacing[VI_MAX_AXES]; /* the cell sizes; zeros if they are not given */
  vi_matrix nodes;             /* the coordinates of scattered unknowns, a row each; or without values */
} vi_grid;

/* An application's axis labels and plot style. Any label may be nullptr. */
typedef struct {
  const char *x, *solution, *t, *d;
  bool logarithmic_data, impedance;
} vi_axis_labels;

/* Returns a 1-D grid without positions. */
vi_grid vi_make_index_grid(size_t size);

vi_status vi_create_uniform_grid(vi_context *cx, vi_pool *pool, double first, double last, size_t size,
                                 bool logarithmic, vi_grid *grid);
vi_status vi_create_grid_from_positions(vi_context *cx, vi_pool *pool, const double *position, size_t size,
                                        vi_grid *grid);

/* Returns the position of unknown j, or j + 1 if the grid has no positions. */
static inline double vi_get_node_position(const vi_grid *grid, size_t j) {
  return grid->position ? grid->position[j] : (double)j + 1;
}

static inline double vi_get_node_width(const vi_grid *grid, size_t j) {
  return grid->width ? grid->width[j] : 1;
}

/* Returns an axis's cell size over the geometric mean of those of all axes that are longer than 1. */
double vi_get_relative_cell_size(const vi_grid *grid, size_t axis);

/* Fills quadrature weights for the piecewise linear interpolant of x over [from, to]. Without positions, they
 * sum the unknowns whose 1-based indices are in that range. */
void vi_compute_area_weights(const vi_grid *grid, double from, double to, double *weights);

/* The difference between the indices of neighbouring nodes along `axis`. */
static inline size_t vi_get_axis_stride(const vi_grid *grid, size_t axis) {
  size_t stride = 1;
  for (size_t later_axis = axis + 1; later_axis < grid->axis_count; later_axis++)
    stride *= grid->shape[later_axis];
  return stride;
}

#endif
