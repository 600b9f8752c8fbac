#include "driver/adaptive_bounds.h"

/* The prior mean's distance from the bound counts as at least this fraction of its maximum. */
static constexpr double MIN_RELATIVE_SCALE = 0.01;

static bool is_held(const vi_model *model, size_t j) {
  return j < model->matrix.cols && model->prior.penalty.is_fixed && model->prior.penalty.is_fixed[j];
}

vi_status vi_create_log_smooth_bounds(vi_context *cx, vi_pool *pool, const vi_model *model,
                                      vi_bounds *bounds) {
  const size_t size = model->matrix.cols, total = size + model->extra.cols;
  double *low = vi_allocate_doubles(pool, total), *high = vi_allocate_doubles(pool, total);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t j = 0; j < total; j++) {
    const size_t neighbour = j > 0 ? j - 1 : 1;
    const size_t source = is_held(model, j) ? neighbour : j;
    const double default_low = j < size ? 0 : -INFINITY;
    low[j] = model->bounds.low ? model->bounds.low[source] : default_low;
    high[j] = model->bounds.low ? model->bounds.high[source] : INFINITY;
  }
  *bounds = (vi_bounds){.low = low, .high = high};
  return vi_shift_bounds(cx, pool, model->prior_mean, total, bounds);
}

/* The sum of squares by which `estimate` lies beyond the limits, whose inside has the sign `sign`; or -1 if
 * they are not one finite value. */
static double measure_excess(const double *limits, double sign, const double *estimate, size_t size) {
  double sum = 0;
  for (size_t j = 0; j < size; j++) {
    if (!isfinite(limits[j]) || limits[j] != limits[0])
      return -1;
    sum += vi_square(fmin(sign * (estimate[j] - limits[j]), 0));
  }
  return sum;
}

vi_status vi_map_bounds(vi_context *cx, vi_pool *pool, const vi_model *model, const double *estimate,
                        vi_adaptive_problem *problem, bool *is_supported) {
  const vi_bounds *bounds = &model->bounds;
  const size_t size = model->matrix.cols;
  const double lower_excess = measure_excess(bounds->low, 1, estimate, size);
  const double upper_excess = measure_excess(bounds->high, -1, estimate, size);
  *is_supported = fmax(lower_excess, upper_excess) >= 0;
  if (!*is_supported)
    return VI_OK;
  double *scale = vi_allocate_doubles(pool, size), *cap = vi_allocate_doubles(pool, size);
  VI_TRY(vi_check_allocation(cx, pool));
  const double sign = lower_excess >= upper_excess ? 1 : -1;
  const double *origin = sign > 0 ? bounds->shifted_low : bounds->shifted_high;
  double max_distance = 0;
  for (size_t j = 0; j < size; j++)
    max_distance = fmax(max_distance, -sign * origin[j]);
  problem->cap = nullptr;
  for (size_t j = 0; j < size; j++) {
    const double magnitude =
        max_distance > 0 ? fmax(-sign * origin[j] / max_distance, MIN_RELATIVE_SCALE) : 1;
    scale[j] = sign * magnitude;
    cap[j] = (bounds->high[j] - bounds->low[j]) / magnitude;
    problem->cap = isfinite(cap[j]) ? cap : problem->cap;
  }
  problem->origin = origin;
  problem->scale = scale;
  return VI_OK;
}

vi_status vi_hold_fixed_unknowns(vi_context *cx, vi_pool *pool, const vi_model *model,
                                 vi_adaptive_problem *problem) {
  double *scale = vi_allocate_doubles(pool, model->matrix.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t j = 0; j < model->matrix.cols; j++)
    scale[j] = is_held(model, j) ? 0 : 1;
  problem->scale = scale;
  return VI_OK;
}

double vi_compute_feasible_fraction(const vi_model *model, vi_matrix draws, const double *offset) {
  size_t count = 0;
  for (size_t draw = 0; draw < draws.rows; draw++) {
    bool is_feasible = true;
    for (size_t j = 0; is_feasible && j < model->matrix.cols; j++) {
      const double x = VI_AT(draws, draw, j) + (offset ? offset[j] : 0);
      is_feasible = is_held(model, j) || vi_clip_to_bounds(&model->bounds, j, x) == x;
    }
    count += is_feasible;
  }
  return (double)count / (double)draws.rows;
}
