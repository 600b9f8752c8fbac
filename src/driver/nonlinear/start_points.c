/* The values of an unknown come from two families. A uniform grid covers its bounds, or the data's range if
 * it is a location; otherwise it is centred on the current value, with a spacing over which the model stays
 * correlated with itself. A geometric grid covers many orders of magnitude around the user's start. */
#include "driver/nonlinear/start_points.h"

#include "driver/nonlinear/jumps.h"
#include "driver/nonlinear/levenberg_marquardt.h"
#include "model/nonlinear/formula_model.h"
#include "stats/order_statistics.h"
#include "stats/random.h"

/* The geometric grid reaches this factor above and below its centre. */
static constexpr double MAX_LOG_FACTOR = 14;

/* A jump is located by this many rounds, each of which divides the spacing by the second value. */
static constexpr int ZOOM_ROUNDS = 6;
static constexpr int ZOOM_FACTOR = 4;

/* An unknown is on a plateau if its derivative times its magnitude is below the first number of noise sds. It
 * returns, in at most that many steps, until the cost has risen by the last value. */
static constexpr double MAX_PLATEAU_SENSITIVITY = 1e-3;
static constexpr int RETURN_STEP_COUNT = 400;
static constexpr double RETURN_COST = 0.1;

double vi_compute_search_cost(const vi_nonlinear_data_set *set, const double *x, double misfit) {
  const vi_parameter_prior *priors = set->model->nonlinear->priors;
  const double log_prior = priors ? vi_compute_log_prior(priors, x, set->evaluator.forward.unknown_count) : 0;
  return fmin(-vi_compute_profile_log_likelihood(set, misfit) - log_prior, INFINITY);
}

vi_status vi_evaluate_search_cost(vi_context *cx, const vi_projector *projector, double *x, double *cost) {
  double misfit;
  VI_TRY(vi_project_linear_unknowns(cx, projector, x, &misfit));
  *cost = vi_compute_search_cost(projector->set, x, misfit);
  return VI_OK;
}

static void add_start(vi_start_list *starts, vi_matrix x, double cost) {
  const size_t capacity = starts->x.cols;
  if (!isfinite(cost) || (starts->count == capacity && cost >= starts->costs[capacity - 1]))
    return;
  starts->count = vi_min(starts->count + 1, capacity);
  size_t index = starts->count - 1;
  for (; index > 0 && starts->costs[index - 1] > cost; index--) {
    starts->costs[index] = starts->costs[index - 1];
    vi_copy_matrix(vi_view_columns(starts->x, index - 1, 1), vi_view_columns(starts->x, index, 1));
  }
  starts->costs[index] = cost;
  vi_copy_matrix(x, vi_view_columns(starts->x, index, 1));
}

typedef struct {
  double low, high; /* of the uniform grid */
  double scale;     /* the centre of the geometric grid, with its sign */
  bool is_location; /* the uniform grid alone covers every useful value */
} value_range;

/* Returns the change of unknown j that would change the model by as much as the model varies over the rows.
 */
static double estimate_correlation_length(const vi_tangent *tangent, size_t j) {
  double count = 0, mean = 0, value_squares = 0, slope_squares = 0;
  for (size_t i = 0; i < tangent->jacobian.rows; i++) {
    if (isnan(tangent->value[i]))
      continue;
    const double deviation = tangent->value[i] - mean;
    mean += deviation / ++count;
    value_squares += deviation * (tangent->value[i] - mean);
    slope_squares += vi_square(VI_AT(tangent->jacobian, i, j));
  }
  return sqrt(value_squares / slope_squares);
}

static value_range choose_range(const vi_nonlinear_data_set *set, const vi_tangent *centre, size_t j,
                                double grid_size) {
  const vi_nonlinear_model *nonlinear = set->model->nonlinear;
  const vi_bounds *bounds = set->evaluator.bounds;
  const double length = estimate_correlation_length(centre, j);
  const double start = vi_get_user_start(set)[j];
  value_range range = {.scale = start != 0 ? start : centre->x[j]};
  if (range.scale == 0)
    range.scale = isnormal(length) ? length : 1;
  const double radius = isnormal(length) ? length * grid_size / 2 : 3 * fabs(range.scale);
  range.low = centre->x[j] - radius;
  range.high = centre->x[j] + radius;
  const double *locations = nonlinear->structure ? nonlinear->structure->location_range[j] : nullptr;
  if (locations && locations[0] < locations[1]) {
    range.low = locations[0];
    range.high = locations[1];
    range.is_location = true;
  } else if (bounds->low && isfinite(bounds->high[j] - bounds->low[j])) {
    range.low = bounds->low[j];
    range.high = bounds->high[j];
  }
  range.low = vi_clip_to_bounds(bounds, j, range.low);
  range.high = vi_clip_to_bounds(bounds, j, range.high);
  return range;
}

/* Maps a position in (0, 1) to a value. The geometric grid is densest at its centre. An eighth of it has the
 * opposite sign. */
static double get_range_value(value_range range, double position) {
  const double uniform_fraction = range.is_location ? 0.75 : 0.5;
  if (position < uniform_fraction)
    return range.low + (range.high - range.low) * position / uniform_fraction;
  const double eighths = 8 * (position - uniform_fraction) / (1 - uniform_fraction);
  const double coordinate = eighths < 1 ? 2 * eighths - 1 : 2 * (eighths - 1) / 7 - 1;
  const double log_factor = MAX_LOG_FACTOR * coordinate * (0.2 + 0.8 * vi_square(coordinate));
  return (eighths < 1 ? -range.scale : range.scale) * exp(log_factor);
}

typedef struct {
  const vi_projector *projector;
  const vi_tangent *centre;
  vi_matrix point;
  double *values, *costs; /* of the grid; the last value is the centre's */
  uint32_t *order;
  size_t count;
} scan_state;

static vi_status evaluate_value(vi_context *cx, const scan_state *scan, size_t j, double value,
                                double *cost) {
  vi_copy_matrix(vi_as_column(scan->centre->x, scan->point.rows), scan->point);
  scan->point.values[j] = vi_clip_to_bounds(scan->projector->set->evaluator.bounds, j, value);
  return vi_evaluate_search_cost(cx, scan->projector, scan->point.values, cost);
}

/* The optimiser cannot move an unknown across a jump, so nested grids around `value` refine it. */
static vi_status zoom_in(vi_context *cx, const scan_state *scan, size_t j, double spacing, double *value,
                         double cost) {
  for (int round = 0; round < ZOOM_ROUNDS; round++) {
    const double middle = *value;
    spacing /= ZOOM_FACTOR;
    for (int k = 1 - ZOOM_FACTOR; k < ZOOM_FACTOR; k++) {
      double trial_cost;
      VI_TRY(evaluate_value(cx, scan, j, middle + k * spacing, &trial_cost));
      *value = trial_cost < cost ? middle + k * spacing : *value;
      cost = fmin(cost, trial_cost);
    }
  }
  return VI_OK;
}

/* The centre's own minimum is a start only if the unknown jumps and has the lowest cost there. */
static vi_status add_local_minima(vi_context *cx, const scan_state *scan, size_t j, vi_start_list *starts) {
  const bool may_jump = vi_may_jump(scan->projector->set, scan->centre, j);
  double min_cost = INFINITY;
  for (size_t k = 0; k < scan->count; k++)
    min_cost = fmin(min_cost, scan->costs[k]);
  for (size_t k = 0; k < scan->count; k++) {
    const size_t index = scan->order[k];
    const size_t previous = scan->order[k > 0 ? k - 1 : k],
                 next = scan->order[vi_min(k + 1, scan->count - 1)];
    double value = scan->values[index], cost = scan->costs[index];
    const bool is_minimum = (k == 0 || cost < scan->costs[previous] - 1e-6) && cost <= scan->costs[next];
    const bool needs_zoom = may_jump && cost == min_cost;
    const bool is_new = index + 1 < scan->count && (cost == min_cost || cost < scan->costs[next] - 1e-6);
    if (!is_minimum || !(is_new || needs_zoom))
      continue;
    if (needs_zoom)
      VI_TRY(zoom_in(cx, scan, j, scan->values[next] - scan->values[previous], &value, cost));
    VI_TRY(evaluate_value(cx, scan, j, value, &cost));
    add_start(starts, scan->point, cost);
  }
  return VI_OK;
}

vi_status vi_scan_unknowns(vi_context *cx, const vi_projector *projector, const vi_tangent *centre,
                           size_t count, vi_start_list *starts) {
  VI_SCRATCH(scratch);
  const size_t size = centre->jacobian.cols;
  const scan_state scan = {.projector = projector,
                           .centre = centre,
                           .point = vi_allocate_matrix(&scratch, size, 1),
                           .values = vi_allocate_doubles(&scratch, count + 1),
                           .costs = vi_allocate_doubles(&scratch, count + 1),
                           .order = VI_NEW(&scratch, uint32_t, count + 1),
                           .count = count + 1};
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t n = projector->linear_count; n < size; n++) {
    const size_t j = projector->unknowns[n];
    const value_range range = choose_range(projector->set, centre, j, (double)count / 2);
    VI_TRY(vi_report_progress(cx, "searching for other minima", 0));
    for (size_t k = 0; k <= count; k++) {
      const double value =
          k < count ? get_range_value(range, ((double)k + 0.3) / (double)count) : centre->x[j];
      scan.values[k] = vi_clip_to_bounds(projector->set->evaluator.bounds, j, isfinite(value) ? value : 0);
      VI_TRY(evaluate_value(cx, &scan, j, scan.values[k], &scan.costs[k]));
    }
    VI_TRY(vi_argsort(cx, scan.values, scan.count, scan.order));
    VI_TRY(add_local_minima(cx, &scan, j, starts));
  }
  return VI_OK;
}

/* The draws do not depend on the seed, so that neither does a least-squares fit. */
vi_status vi_draw_start_points(vi_context *cx, const vi_projector *projector, const vi_tangent *centre,
                               size_t count, vi_start_list *starts) {
  VI_SCRATCH(scratch);
  const size_t size = centre->jacobian.cols;
  const vi_matrix point = vi_clone_matrix(&scratch, vi_as_column(centre->x, size));
  value_range *ranges = VI_NEW(&scratch, value_range, size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t n = projector->linear_count; n < size; n++)
    ranges[n] = choose_range(projector->set, centre, projector->unknowns[n], 16);
  vi_random random = {.family = VI_STREAM_SKETCH};
  for (size_t k = 0; k < count; k++) {
    for (size_t n = projector->linear_count; n < size; n++) {
      const size_t j = projector->unknowns[n];
      const double value = get_range_value(ranges[n], vi_draw_uniform(&random));
      point.values[j] = vi_clip_to_bounds(projector->set->evaluator.bounds, j, value);
    }
    double cost;
    VI_TRY(vi_report_progress(cx, "searching for other minima", (double)k / (double)count));
    VI_TRY(vi_evaluate_search_cost(cx, projector, point.values, &cost));
    add_start(starts, point, cost);
  }
  return VI_OK;
}

/* The path is geometric if both ends have the same sign. */
static vi_status return_to_edge(vi_context *cx, const scan_state *scan, size_t j, double *edge) {
  const double from = scan->centre->x[j], to = vi_get_user_start(scan->projector->set)[j];
  double initial_cost, cost;
  VI_TRY(evaluate_value(cx, scan, j, from, &initial_cost));
  *edge = from;
  for (int step = 1; step <= RETURN_STEP_COUNT; step++) {
    const double fraction = (double)step / RETURN_STEP_COUNT;
    const double value =
        from * to > 0 ? from * pow(to / from, fraction) : to + (from - to) * pow(1e-40, fraction);
    VI_TRY(evaluate_value(cx, scan, j, value, &cost));
    if (cost > initial_cost + RETURN_COST)
      break;
    *edge = value;
  }
  return VI_OK;
}

vi_status vi_return_from_plateaus(vi_context *cx, const vi_nonlinear_data_set *set,
                                  const vi_tangent *tangent) {
  VI_SCRATCH(scratch);
  const size_t size = tangent->jacobian.cols;
  const double *start = vi_get_user_start(set);
  vi_projector projector;
  const scan_state scan = {
      .projector = &projector, .centre = tangent, .point = vi_allocate_matrix(&scratch, size, 1)};
  const vi_matrix whitened = vi_allocate_matrix(&scratch, set->whitening.rows, 1);
  const vi_matrix values = vi_clone_matrix(&scratch, vi_as_column(tangent->value, set->evaluator.rows));
  VI_TRY(vi_create_projector(cx, &scratch, set, nullptr, &projector));
  vi_compute_whitened_residuals(set, values, whitened);
  const double sigma = vi_estimate_noise_sd(set, vi_sum_squares(whitened));
  for (size_t n = projector.linear_count; n < size; n++) {
    const size_t j = projector.unknowns[n];
    vi_whiten(&set->whitening, vi_view_columns(tangent->jacobian, j, 1), 0, whitened);
    const double sensitivity = sqrt(vi_sum_squares(whitened)) * fabs(tangent->x[j] - start[j]);
    const bool has_drifted = fabs(tangent->x[j] - start[j]) > fabs(start[j]) / 2;
    const bool has_jump = set->model->nonlinear->structure && vi_may_jump(set, tangent, j);
    if (!has_drifted || has_jump || sensitivity > MAX_PLATEAU_SENSITIVITY * sigma)
      continue;
    const double original = tangent->x[j];
    double edge;
    bool is_finite;
    VI_TRY(return_to_edge(cx, &scan, j, &edge));
    tangent->x[j] = edge;
    VI_TRY(vi_update_tangent(cx, set, tangent, &is_finite));
    if (is_finite)
      continue;
    tangent->x[j] = original;
    VI_TRY(vi_update_tangent(cx, set, tangent, &is_finite));
  }
  return VI_OK;
}
