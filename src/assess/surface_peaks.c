#include "assess/surface_peaks.h"

#include "base/policy.h"
#include "stats/order_statistics.h"
#include <string.h>

/* Fills `neighbours` with the cells that touch `cell`, and returns their number. */
static size_t list_neighbours(const vi_grid *grid, size_t cell, size_t *neighbours) {
  const size_t row = cell / grid->shape[1], col = cell % grid->shape[1];
  size_t count = 0;
  for (size_t i = row - (row > 0); i < vi_min(row + 2, grid->shape[0]); i++)
    for (size_t j = col - (col > 0); j < vi_min(col + 2, grid->shape[1]); j++)
      if (i != row || j != col)
        neighbours[count++] = i * grid->shape[1] + j;
  return count;
}

/* A 3 by 3 binomial filter. Without it, a thin oblique ridge would have a maximum at each node that it
 * passes. */
static void smooth_surface(const vi_grid *grid, const double *x, double *smoothed) {
  const size_t length = grid->shape[1];
  for (size_t i = 0; i < grid->shape[0]; i++) {
    const double *row = x + i * length, *above = i > 0 ? row - length : row;
    const double *below = i + 1 < grid->shape[0] ? row + length : row;
    double left = above[0] + 2 * row[0] + below[0], centre = left;
    for (size_t j = 0; j < length; j++) {
      const double right = j + 1 < length ? above[j + 1] + 2 * row[j + 1] + below[j + 1] : centre;
      smoothed[i * length + j] = (left + 2 * centre + right) / 16;
      left = centre;
      centre = right;
    }
  }
}

static size_t find_root(size_t *parent, size_t cell) {
  while (parent[cell] != cell)
    cell = parent[cell] = parent[parent[cell]];
  return cell;
}

/* Cells join their highest neighbour in descending order. Two basins merge where they meet, unless that
 * saddle is deep enough. `parent` receives a forest whose roots are the basins' maxima. */
static vi_status flood_basins(vi_context *cx, const vi_grid *grid, const double *x, size_t *parent) {
  VI_SCRATCH(scratch);
  uint32_t *order = VI_NEW(&scratch, uint32_t, grid->size);
  bool *is_flooded = VI_NEW(&scratch, bool, grid->size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_argsort(cx, x, grid->size, order));
  for (size_t rank = grid->size; rank-- > 0;) {
    size_t neighbours[8], highest = order[rank];
    const size_t cell = order[rank], count = list_neighbours(grid, cell, neighbours);
    for (size_t k = 0; k < count; k++)
      if (is_flooded[neighbours[k]] && (highest == cell || x[neighbours[k]] > x[highest]))
        highest = neighbours[k];
    parent[cell] = highest;
    is_flooded[cell] = true;
    for (size_t k = 0; k < count; k++) {
      if (!is_flooded[neighbours[k]])
        continue;
      const size_t own = find_root(parent, cell), other = find_root(parent, neighbours[k]);
      const size_t lower = x[own] < x[other] ? own : other;
      if (own != other && x[cell] >= VI_MAX_VALLEY_RATIO * x[lower])
        parent[lower] = lower == own ? other : own;
    }
  }
  return VI_OK;
}

/* True if the largest value of x in the peak's cells is a local maximum, and those cells hold enough of the
 * area. */
static bool has_peak(const vi_grid *grid, const vi_surface_peak *peak, const double *x) {
  size_t argmax = 0, neighbours[8];
  double maximum = -1;
  for (size_t j = 0; j < grid->size; j++)
    if (x[j] > maximum && peak->weights[j] > 0) {
      maximum = x[j];
      argmax = j;
    }
  const size_t count = list_neighbours(grid, argmax, neighbours);
  for (size_t k = 0; k < count; k++)
    if (x[neighbours[k]] > maximum)
      return false;
  return vi_dot(peak->weights, x, grid->size) >=
         VI_MIN_PEAK_AREA_FRACTION / 2 * vi_dot(grid->width, x, grid->size);
}

vi_status vi_find_surface_peaks(vi_context *cx, vi_pool *pool, const vi_grid *grid, const double *mean,
                                vi_matrix draws, vi_surface_peak **peaks, size_t *count) {
  size_t *parent = VI_NEW(pool, size_t, grid->size);
  double *area = VI_NEW(pool, double, grid->size);
  const vi_matrix smoothed = vi_allocate_matrix(pool, grid->size, draws.cols + 1);
  *peaks = VI_NEW(pool, vi_surface_peak, grid->size);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t k = 0; k < smoothed.cols; k++)
    smooth_surface(grid, k < draws.cols ? vi_get_column(draws, k) : mean, vi_get_column(smoothed, k));
  VI_TRY(flood_basins(cx, grid, vi_get_column(smoothed, draws.cols), parent));
  for (size_t j = 0; j < grid->size; j++)
    area[find_root(parent, j)] += grid->width[j] * mean[j];
  const double min_area = VI_MIN_PEAK_AREA_FRACTION * vi_dot(grid->width, mean, grid->size);
  *count = 0;
  for (size_t root = 0; root < grid->size; root++) {
    if (!(area[root] > min_area))
      continue;
    vi_surface_peak peak = {.weights = vi_allocate_doubles(pool, grid->size)};
    VI_TRY(vi_check_allocation(cx, pool));
    for (size_t j = 0; j < grid->size; j++)
      peak.weights[j] = find_root(parent, j) == root ? grid->width[j] : 0;
    size_t match_count = 0;
    for (size_t draw = 0; draw < draws.cols; draw++)
      match_count += has_peak(grid, &peak, vi_get_column(smoothed, draw));
    peak.probability = (double)match_count / (double)draws.cols;
    if (peak.probability >= VI_MIN_PEAK_PROBABILITY)
      (*peaks)[(*count)++] = peak;
  }
  return VI_OK;
}

vi_status vi_add_region_quantities(vi_context *cx, const vi_grid *axes, const double *weights,
                                   const char *const *names, vi_quantity_list *list) {
  double *numerator, *denominator;
  VI_TRY(vi_add_sum(cx, list, names[0], &numerator));
  memcpy(numerator, weights, list->unknown_count * sizeof *weights);
  for (size_t axis = 0; axis < 2; axis++) {
    VI_TRY(vi_add_ratio(cx, list, names[1 + axis], exp, &numerator, &denominator));
    for (size_t j = 0; j < list->unknown_count; j++) {
      denominator[j] = weights[j];
      numerator[j] = weights[j] * log(axes[axis].position[axis == 0 ? j / axes[1].size : j % axes[1].size]);
    }
  }
  return VI_OK;
}
