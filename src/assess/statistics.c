#include "assess/statistics.h"

#include "stats/sample_statistics.h"
#include <string.h>

static constexpr size_t DRAW_COUNT = 256; /* from a posterior that is not a sample */
static constexpr double MIN_FINITE_FRACTION = 0.9;

vi_status vi_add_statistic(vi_context *cx, vi_quantity_list *list, vi_statistic statistic) {
  vi_statistic *items =
      vi_reserve_capacity(list->pool, list->statistics, list->statistic_count + 1, sizeof *items);
  VI_TRY(vi_check_allocation(cx, list->pool));
  list->statistics = items;
  items[list->statistic_count++] = statistic;
  return VI_OK;
}

double vi_compute_spread(const vi_grid *grid, const double *position, const double *x, size_t first,
                         size_t end) {
  double area = 0, first_moment = 0, second_moment = 0;
  for (size_t j = first; j < end; j++) {
    const double mass = grid->width[j] * x[j];
    area += mass;
    first_moment += mass * (position[j] - position[first]);
    second_moment += mass * vi_square(position[j] - position[first]);
  }
  const double variance = second_moment / area - vi_square(first_moment / area);
  return variance < 0 ? 0 : sqrt(variance);
}

static double evaluate_sd(const vi_statistic *, const vi_grid *grid, const double *x) {
  return vi_compute_spread(grid, grid->position, x, 0, grid->size);
}

static double convert_to_position(const vi_grid *grid, double coordinate) {
  return grid->is_logarithmic ? exp(coordinate) : coordinate;
}

/* The vertex of the parabola through the largest value and its neighbours. Logarithms make it exact for a
 * Gaussian. */
static double evaluate_mode(const vi_statistic *, const vi_grid *grid, const double *x) {
  size_t j = 0;
  for (size_t other = 1; other < grid->size; other++)
    j = x[other] > x[j] ? other : j;
  if (j == 0 || j + 1 == grid->size)
    return grid->position[j];
  const double *u = grid->coordinate;
  const bool is_positive = x[j - 1] > 0 && x[j + 1] > 0;
  const double left_slope = (is_positive ? log(x[j] / x[j - 1]) : x[j] - x[j - 1]) / (u[j] - u[j - 1]);
  const double right_slope = (is_positive ? log(x[j + 1] / x[j]) : x[j + 1] - x[j]) / (u[j + 1] - u[j]);
  const double fraction = left_slope / (left_slope - right_slope);
  return convert_to_position(grid, (u[j - 1] + u[j] + fraction * (u[j + 1] - u[j - 1])) / 2);
}

/* x is taken as constant over the cell of each node. */
static double evaluate_median(const vi_statistic *, const vi_grid *grid, const double *x) {
  double remainder = vi_dot(grid->width, x, grid->size) / 2, edge = grid->coordinate[0];
  size_t j = 0;
  for (; j + 1 < grid->size && remainder > grid->width[j] * x[j]; j++) {
    remainder -= grid->width[j] * x[j];
    edge += grid->width[j];
  }
  return convert_to_position(grid, edge + remainder / x[j]);
}

vi_status vi_add_shape_statistics(vi_context *cx, vi_quantity_list *list) {
  VI_TRY(vi_add_statistic(cx, list, (vi_statistic){.name = "sd", .evaluate = evaluate_sd}));
  VI_TRY(vi_add_statistic(cx, list, (vi_statistic){.name = "mode", .evaluate = evaluate_mode}));
  return vi_add_statistic(cx, list, (vi_statistic){.name = "median", .evaluate = evaluate_median});
}

vi_status vi_draw_all_unknowns(vi_context *cx, vi_pool *pool, const vi_solution *solution, uint64_t seed,
                               vi_matrix *draws) {
  const size_t size = solution->model->matrix.cols + solution->model->extra.cols;
  if (solution->point) {
    *draws = vi_as_column(solution->point, size);
    return VI_OK;
  }
  if (solution->fit.sample) {
    *draws = vi_clone_matrix(pool, vi_view_transpose(solution->fit.sample->unknowns));
    return vi_check_allocation(cx, pool);
  }
  const vi_posterior_view view = vi_get_posterior(solution);
  *draws = vi_allocate_matrix(pool, size, DRAW_COUNT);
  VI_TRY(vi_check_allocation(cx, pool));
  return view.ops->draw(cx, &view, seed, *draws);
}

void vi_evaluate_statistic(const vi_statistic *statistic, const vi_grid *grid, vi_matrix draws,
                           double *values) {
  for (size_t k = 0; k < draws.cols; k++)
    if (statistic->evaluate)
      values[k] = statistic->evaluate(statistic, grid, vi_get_column(draws, k));
    else
      values[k] = statistic->draws ? statistic->draws[k] : statistic->summary.median;
}

void vi_evaluate_quantity(const vi_quantity *quantity, vi_matrix draws, double *values) {
  const vi_matrix weights = quantity->weights;
  for (size_t k = 0; k < draws.cols; k++) {
    const double *x = vi_get_column(draws, k);
    const double denominator = weights.cols == 2 ? vi_dot(vi_get_column(weights, 1), x, weights.rows) : 1;
    values[k] = vi_transform_ratio(quantity, vi_dot(weights.values, x, weights.rows) / denominator);
  }
}

vi_status vi_append_summary(vi_context *cx, vi_summary_list *list, vi_summary summary) {
  vi_summary *items = vi_reserve_capacity(list->pool, list->items, list->count + 1, sizeof *items);
  VI_TRY(vi_check_allocation(cx, list->pool));
  list->items = items;
  items[list->count++] = summary;
  return VI_OK;
}

vi_status vi_append_draws_summary(vi_context *cx, vi_summary_list *list, const char *name,
                                  const double *values, size_t count) {
  VI_SCRATCH(scratch);
  double *finite = vi_allocate_doubles(&scratch, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  size_t finite_count = 0;
  for (size_t k = 0; k < count; k++)
    if (isfinite(values[k]))
      finite[finite_count++] = values[k];
  vi_summary summary = vi_make_point_summary(name, count == 1 && finite_count == 1 ? values[0] : NAN, false);
  if (count > 1 && (double)finite_count >= MIN_FINITE_FRACTION * (double)count)
    VI_TRY(vi_summarise_draws(cx, finite, finite_count, list->level, &summary));
  return vi_append_summary(cx, list, summary);
}

vi_summary vi_find_summary(const vi_summary_list *list, const char *name) {
  for (size_t k = 0; k < list->count; k++)
    if (strcmp(list->items[k].name, name) == 0)
      return list->items[k];
  return vi_make_point_summary(name, NAN, false);
}
