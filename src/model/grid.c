#include "model/grid.h"

#include "base/text.h"
#include <math.h>

vi_grid vi_make_index_grid(size_t size) { return (vi_grid){.size = size, .axis_count = 1, .shape = {size}}; }

/* Validates the nodes and computes their trapezoid weights. Distinct arrays mean a log grid. */
static vi_status create_from_nodes(vi_context *cx, vi_pool *pool, const double *position,
                                   const double *coordinate, size_t size, vi_grid *grid) {
  double *width = vi_allocate_doubles(pool, size);
  VI_TRY(vi_check_allocation(cx, pool));
  if (size < 2)
    return VI_INPUT_ERROR(cx, "a grid needs at least 2 points");
  for (size_t j = 0; j < size; j++) {
    if (j > 0 && !(coordinate[j] > coordinate[j - 1]))
      return VI_INPUT_ERROR(cx, "the grid must increase, but point %zu is %g after %g", j + 1, position[j],
                            position[j - 1]);
    width[j] = (coordinate[vi_min(j + 1, size - 1)] - coordinate[j ? j - 1 : 0]) / 2;
  }
  *grid = (vi_grid){.size = size,
                    .axis_count = 1,
                    .shape = {size},
                    .position = position,
                    .coordinate = coordinate,
                    .width = width,
                    .is_logarithmic = position != coordinate};
  return VI_OK;
}

vi_status vi_create_uniform_grid(vi_context *cx, vi_pool *pool, double first, double last, size_t size,
                                 bool logarithmic, vi_grid *grid) {
  if (logarithmic && !(first > 0 && last > 0))
    return VI_INPUT_ERROR(cx, "a log grid needs positive ends, not %g and %g", first, last);
  double *position = vi_allocate_doubles(pool, size);
  double *coordinate = logarithmic ? vi_allocate_doubles(pool, size) : position;
  VI_TRY(vi_check_allocation(cx, pool));
  const double low = logarithmic ? log(first) : first;
  const double high = logarithmic ? log(last) : last;
  for (size_t j = 0; j < size; j++) {
    coordinate[j] = low + (high - low) * (double)j / (double)vi_max(size - 1, 1);
    if (j == 0 || j + 1 == size) /* The ends are exact. */
      position[j] = j == 0 ? first : last;
    else if (logarithmic)
      position[j] = exp(coordinate[j]);
  }
  return create_from_nodes(cx, pool, position, coordinate, size, grid);
}

vi_status vi_create_grid_from_positions(vi_context *cx, vi_pool *pool, const double *position, size_t size,
                                        vi_grid *grid) {
  return create_from_nodes(cx, pool, position, position, size, grid);
}

double vi_get_relative_cell_size(const vi_grid *grid, size_t axis) {
  if (grid->spacing[axis] == 0)
    return 1;
  double log_sum = 0, count = 0;
  for (size_t other = 0; other < grid->axis_count; other++)
    if (grid->shape[other] > 1) {
      log_sum += log(grid->spacing[axis] / grid->spacing[other]);
      count++;
    }
  return exp(log_sum / fmax(count, 1));
}

void vi_compute_area_weights(const vi_grid *grid, double from, double to, double *weights) {
  for (size_t j = 0; j < grid->size; j++)
    weights[j] = !grid->position && from <= (double)j + 1 && (double)j + 1 <= to;
  if (grid->is_logarithmic) {
    from = log(fmax(from, 0));
    to = log(fmax(to, 0));
  }
  for (size_t j = 0; grid->position && j + 1 < grid->size; j++) {
    const double left = grid->coordinate[j];
    const double right = grid->coordinate[j + 1];
    const double low = fmax(from, left);
    const double high = fmin(to, right);
    if (high <= low)
      continue;
    const double right_fraction = ((low + high) / 2 - left) / (right - left);
    weights[j] += (high - low) * (1 - right_fraction);
    weights[j + 1] += (high - low) * right_fraction;
  }
}
