/* Multisection searches, which evaluate VI_LANES interior points for each step, and the adaptive trapezoid
 * rule with Gregory's end corrections c_i for a log density f on a grid of spacing h:
 *
 *   integral exp(f) = h sum_i c_i exp(f(x_i)). */
#include "stats/scalar_function.h"

#include "base/simd.h"
#include <math.h>

/* Divides [lower, upper] into VI_LANES + 1 equal intervals, and evaluates the interior nodes. */
static void subdivide_interval(vi_scalar_function function, double lower, double upper, double *nodes,
                               double *values) {
  for (size_t i = 0; i <= VI_LANES + 1; i++)
    nodes[i] = lower + (upper - lower) * (double)i / (VI_LANES + 1);
  function.evaluate(function.state, nodes + 1, VI_LANES, values + 1);
}

double vi_find_zero_crossing(vi_scalar_function function, double lower, double upper) {
  double nodes[VI_LANES + 2], values[VI_LANES + 2];
  while (upper - lower > 1e-12) {
    subdivide_interval(function, lower, upper, nodes, values);
    size_t i = 1;
    while (i <= VI_LANES && values[i] > 0)
      i++;
    lower = nodes[i - 1];
    upper = nodes[i];
  }
  return (lower + upper) / 2;
}

double vi_find_argmax(vi_scalar_function function, double lower, double upper) {
  double nodes[VI_LANES + 2], values[VI_LANES + 2];
  size_t argmax;
  do {
    subdivide_interval(function, lower, upper, nodes, values);
    argmax = 1;
    for (size_t i = 2; i <= VI_LANES; i++)
      if (values[i] > values[argmax])
        argmax = i;
    lower = nodes[argmax - 1];
    upper = nodes[argmax + 1];
  } while (upper - lower > 1e-3);
  if (argmax == 1 || argmax == VI_LANES)
    return nodes[argmax];
  /* Finish by parabolic interpolation: the values at closer nodes would differ only by rounding error. */
  const double curvature = 2 * values[argmax] - values[argmax - 1] - values[argmax + 1];
  const double difference = values[argmax + 1] - values[argmax - 1];
  const double offset = curvature > 0 ? (upper - lower) / 4 * difference / curvature : 0;
  return nodes[argmax] + offset;
}

static vi_status allocate_table(vi_context *cx, vi_pool *pool, size_t count, double step,
                                vi_function_table *table) {
  double *memory = vi_allocate_doubles(pool, 2 * count);
  VI_TRY(vi_check_allocation(cx, pool));
  *table = (vi_function_table){.count = count, .step = step, .node = memory, .value = memory + count};
  return VI_OK;
}

vi_status vi_tabulate_function(vi_context *cx, vi_pool *pool, vi_scalar_function function, double lower,
                               double upper, double max_step, vi_function_table *table) {
  const double cell_count = fmax(ceil((upper - lower) / max_step), 2);
  VI_TRY(allocate_table(cx, pool, (size_t)cell_count + 1, (upper - lower) / cell_count, table));
  for (size_t i = 0; i < table->count; i++)
    table->node[i] = lower + table->step * (double)i;
  table->node[table->count - 1] = upper;
  function.evaluate(function.state, table->node, table->count, table->value);
  return VI_OK;
}

size_t vi_find_table_argmax(const vi_function_table *table) {
  size_t argmax = 0;
  for (size_t i = 1; i < table->count; i++)
    if (table->value[i] > table->value[argmax] || isnan(table->value[argmax]))
      argmax = i;
  return argmax;
}

static size_t clamp_to_interior(const vi_function_table *table, size_t i) {
  return vi_min(vi_max(i, 1), table->count - 2);
}

/* Returns minus the second difference at the interior node nearest to i. */
static double compute_curvature(const vi_function_table *table, size_t i) {
  const size_t centre = clamp_to_interior(table, i);
  return 2 * table->value[centre] - table->value[centre - 1] - table->value[centre + 1];
}

/* Tests whether node i contributes to the integral, with two margins. A narrow mode between nodes can exceed
 * them by an eighth of the second difference. Nodes left of the mode count more, because the variances that
 * are integrated grow as exp(-node). */
static bool is_significant(const vi_function_table *table, size_t argmax, size_t i) {
  constexpr double MAX_LOG_DENSITY_DECREASE = 12;
  const double curvature_margin = fmax(compute_curvature(table, i), 0) / 4;
  const double variance_margin = fmin(fmax(table->node[argmax] - table->node[i], 0), 10);
  return table->value[i] + curvature_margin + variance_margin >
         table->value[argmax] - MAX_LOG_DENSITY_DECREASE;
}

/* Removes the insignificant nodes at both ends, except for one at each. */
static void trim_tails(vi_function_table *table) {
  const size_t argmax = vi_find_table_argmax(table);
  size_t first = 0;
  size_t last = table->count - 1;
  while (first + 1 < argmax && !is_significant(table, argmax, first) &&
         !is_significant(table, argmax, first + 1))
    first++;
  while (last > argmax + 1 && !is_significant(table, argmax, last) &&
         !is_significant(table, argmax, last - 1))
    last--;
  table->count = last - first + 1;
  table->node += first;
  table->value += first;
}

/* The step must be below the standard deviation of each mode, and small where the density is concentrated at
 * an endpoint. */
static bool is_resolved(const vi_function_table *table) {
  if (table->count < 5 || table->step > 0.8)
    return false;
  const double max_value = table->value[vi_find_table_argmax(table)];
  for (size_t i = 0; i < table->count; i++) {
    if (table->value[i] < max_value - 3)
      continue;
    const double endpoint_difference = table->value[clamp_to_interior(table, i)] - table->value[i];
    if (compute_curvature(table, i) > 1 || fabs(endpoint_difference) > 0.5)
      return false;
  }
  return true;
}

static vi_status halve_step(vi_context *cx, vi_pool *pool, vi_scalar_function function,
                            vi_function_table *table) {
  const vi_function_table coarse = *table;
  vi_function_table midpoints;
  VI_TRY(allocate_table(cx, pool, coarse.count - 1, coarse.step, &midpoints));
  VI_TRY(allocate_table(cx, pool, 2 * coarse.count - 1, coarse.step / 2, table));
  for (size_t i = 0; i < midpoints.count; i++)
    midpoints.node[i] = coarse.node[i] + coarse.step / 2;
  function.evaluate(function.state, midpoints.node, midpoints.count, midpoints.value);
  for (size_t i = 0; i < table->count; i++) {
    const vi_function_table *source = i % 2 ? &midpoints : &coarse;
    table->node[i] = source->node[i / 2];
    table->value[i] = source->value[i / 2];
  }
  return VI_OK;
}

vi_status vi_tabulate_log_density(vi_context *cx, vi_pool *pool, vi_scalar_function log_density, double lower,
                                  double upper, vi_function_table *table) {
  constexpr double INITIAL_STEP = 1.5;
  constexpr double MIN_STEP = 1e-9;
  constexpr int MAX_NODE_COUNT = 20000;
  VI_TRY(vi_tabulate_function(cx, pool, log_density, lower, upper, INITIAL_STEP, table));
  const double max_value = table->value[vi_find_table_argmax(table)];
  if (!isfinite(max_value))
    return VI_FAIL(cx, VI_ERROR_NUMERIC,
                   "the evidence is not finite (its maximum log is %g); check the magnitudes of the fixed "
                   "hyperparameters",
                   max_value);
  trim_tails(table);
  while (!is_resolved(table) && table->step > MIN_STEP && table->count < MAX_NODE_COUNT) {
    VI_TRY(halve_step(cx, pool, log_density, table));
    trim_tails(table);
  }
  return VI_OK;
}

/* Gregory's corrections keep the trapezoid rule accurate if the density is large at an endpoint. */
static double get_gregory_coefficient(size_t count, size_t i) {
  static const double COEFFICIENTS[] = {3.0 / 8, 7.0 / 6, 23.0 / 24};
  const size_t distance_to_end = vi_min(i, count - 1 - i);
  if (count < 2 * VI_COUNT(COEFFICIENTS))
    return distance_to_end == 0 ? 0.5 : 1;
  return distance_to_end < VI_COUNT(COEFFICIENTS) ? COEFFICIENTS[distance_to_end] : 1;
}

double vi_compute_trapezoid_weights(const vi_function_table *table, double *weight) {
  const double max_value = table->value[vi_find_table_argmax(table)];
  double sum = 0;
  for (size_t i = 0; i < table->count; i++) {
    weight[i] = exp(table->value[i] - max_value) * get_gregory_coefficient(table->count, i);
    sum += weight[i];
  }
  for (size_t i = 0; i < table->count; i++)
    weight[i] /= sum;
  return max_value + log(sum * table->step);
}

/* The density is linear within a cell, so the quantile is the root of a quadratic. */
double vi_compute_table_quantile(const vi_function_table *table, const double *weight, double probability) {
  double cumulative = 0;
  for (size_t i = 0; i + 1 < table->count; i++) {
    const double left = weight[i] / get_gregory_coefficient(table->count, i);
    const double right = weight[i + 1] / get_gregory_coefficient(table->count, i + 1);
    const double remaining = probability - cumulative;
    if ((left + right) / 2 >= remaining) {
      const double discriminant = left * left + 2 * (right - left) * remaining;
      return table->node[i] + table->step * 2 * remaining / (left + sqrt(discriminant));
    }
    cumulative += (left + right) / 2;
  }
  return table->node[table->count - 1];
}
