#include "assess/peaks.h"

#include "base/policy.h"

/* The integral of `mean` over the cells [first, end). */
static double integrate_cells(const vi_grid *grid, const double *mean, size_t first, size_t end) {
  return vi_dot(grid->width + first, mean + first, end - first);
}

/* Finds the peak that starts at `first`. It ends at a change of sign, or at a deep enough minimum of |x|. */
static vi_peak delimit_peak(const vi_grid *grid, const double *x, size_t first) {
  size_t argmax = first, argmin = first, end = first;
  for (; end < grid->size && (x[end] < 0) == (x[first] < 0); end++) {
    if (argmin > argmax && fabs(x[argmin]) < VI_MAX_VALLEY_RATIO * fmin(fabs(x[argmax]), fabs(x[end]))) {
      end = argmin;
      break;
    }
    if (fabs(x[end]) > fabs(x[argmax]))
      argmax = end;
    if (argmax == end || fabs(x[end]) < fabs(x[argmin]))
      argmin = end;
  }
  return (vi_peak){
      .first = first, .end = end, .argmax = argmax, .area = integrate_cells(grid, x, first, end)};
}

/* Fills `peaks` with those that have `min_fraction` of the integral of |x|, and returns their number. */
static size_t list_peaks(const vi_grid *grid, const double *x, double min_fraction, vi_peak *peaks) {
  double total_area = 0;
  for (size_t j = 0; j < grid->size; j++)
    total_area += grid->width[j] * fabs(x[j]);
  size_t count = 0;
  for (size_t first = 0; first < grid->size && total_area > 0;) {
    const vi_peak peak = delimit_peak(grid, x, first);
    if (fabs(peak.area) >= min_fraction * total_area)
      peaks[count++] = peak;
    first = peak.end;
  }
  return count;
}

static bool has_matching_peak(const vi_peak *peak, const vi_peak *others, size_t count) {
  for (const vi_peak *other = others; other < others + count; other++)
    if (other->argmax >= peak->first && other->argmax < peak->end && (other->area < 0) == (peak->area < 0))
      return true;
  return false;
}

vi_status vi_find_peaks(vi_context *cx, vi_pool *pool, const vi_grid *grid, const double *mean,
                        vi_matrix draws, vi_peak **peaks, size_t *count) {
  vi_peak *found = *peaks = VI_NEW(pool, vi_peak, grid->size);
  vi_peak *drawn = VI_NEW(pool, vi_peak, grid->size);
  VI_TRY(vi_check_allocation(cx, pool));
  const size_t found_count = list_peaks(grid, mean, VI_MIN_PEAK_AREA_FRACTION, found);
  for (size_t draw = 0; draw < draws.cols; draw++) {
    const size_t drawn_count =
        list_peaks(grid, vi_get_column(draws, draw), VI_MIN_PEAK_AREA_FRACTION / 2, drawn);
    for (size_t k = 0; k < found_count; k++)
      found[k].probability += has_matching_peak(&found[k], drawn, drawn_count);
  }
  *count = 0;
  for (size_t k = 0; k < found_count; k++) {
    found[k].probability = draws.cols > 1 ? found[k].probability / (double)draws.cols : NAN;
    if (!(found[k].probability < VI_MIN_PEAK_PROBABILITY))
      found[(*count)++] = found[k];
  }
  return VI_OK;
}

vi_status vi_add_peak_quantities(vi_context *cx, const vi_grid *grid, const double *mean, const vi_peak *peak,
                                 size_t number, vi_quantity_list *list) {
  double *numerator, *denominator, *area_weights;
  VI_TRY(vi_add_ratio(cx, list, vi_format_string(list->pool, "peak%zu_position", number),
                      grid->is_logarithmic ? exp : nullptr, &numerator, &denominator));
  VI_TRY(vi_add_sum(cx, list, vi_format_string(list->pool, "peak%zu_area", number), &area_weights));
  for (size_t j = peak->first; j < peak->end; j++) {
    numerator[j] = grid->width[j] * grid->coordinate[j];
    denominator[j] = grid->width[j];
    area_weights[j] = grid->width[j];
  }
  list->items[list->count - 2].fallback = vi_dot(numerator, mean, grid->size) / peak->area;
  return VI_OK;
}

void vi_check_grid_edges(vi_solution *solution, const double *mean, const char *affected) {
  const vi_grid *grid = &solution->model->grid;
  if (grid->size < VI_GRID_EDGE_DIVISOR)
    return;
  const size_t edge_size = vi_max(grid->size / VI_GRID_EDGE_DIVISOR, 2);
  const double total_area = integrate_cells(grid, mean, 0, grid->size);
  for (int is_upper = 0; is_upper <= 1; is_upper++) {
    const size_t first = is_upper ? grid->size - edge_size : 0;
    const double fraction = integrate_cells(grid, mean, first, first + edge_size) / total_area;
    if (fraction > 1.0 / VI_GRID_EDGE_DIVISOR)
      vi_append_warning(
          solution->pool, &solution->fit.warnings,
          "%.0f%% of the solution is concentrated at the grid's %s end, %g, so %s depend on where the grid "
          "stops; widen --grid, or allow for a background with --extra",
          100 * fraction, is_upper ? "upper" : "lower", grid->position[is_upper ? grid->size - 1 : 0],
          affected);
  }
}
