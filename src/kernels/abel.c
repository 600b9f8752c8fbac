/* The Abel transform, which projects an axially symmetric f(x) along a chord at distance t from the axis:
 *
 *   d(t) = 2 * integral over x > |t| of f(x) x / sqrt(x^2 - t^2) dx.
 *
 * The singular kernel is integrated exactly against a piecewise linear f (product integration). */
#include "kernels/kernel.h"

#include <math.h>

static constexpr size_t MIN_DATA_COUNT = 12; /* for the tests of the axis and of the ends */
static constexpr double MIN_Z_SCORE = 3;
static constexpr int AXIS_SCAN_COUNT = 64;

/* Data whose t has one sign are taken as a whole projection if their asymmetry about some axis is at most
 * this fraction of their variance. */
static constexpr double MAX_ASYMMETRY = 0.1;

/* With s(x) = sqrt(x^2 - t^2), each cell needs the integrals of x / s and of 2 x^2 / s. Both are written so
 * that they avoid cancellation. */
static void fill_row(const vi_kernel_spec *spec, double t, const vi_grid *grid, double *row) {
  t = fabs(t - spec->parameters[0].value);
  vi_fill_matrix(vi_as_column(row, grid->size), 0);
  for (size_t j = 0; j + 1 < grid->size; j++) {
    const double left = grid->position[j], right = grid->position[j + 1];
    if (right <= t)
      continue;
    const double start = fmax(left, t);
    const double s_start = sqrt((start - t) * (start + t));
    const double s_right = sqrt((right - t) * (right + t));
    const double chord_length = (right - start) * (right + start) / (s_right + s_start);
    const double log_term = t > 0 ? t * t * log1p((right - start + chord_length) / (start + s_start)) : 0;
    const double first_moment = (right - start) * s_right + start * chord_length + log_term;
    const double right_weight = (first_moment - 2 * left * chord_length) / (right - left);
    row[j] += 2 * chord_length - right_weight;
    row[j + 1] += right_weight;
  }
  vi_convert_row_to_grid_density(grid, row);
}

/* `sorted` has the columns t and d. Averages (d(t) - d(2 axis - t))^2 / 2 over the rows whose mirror image
 * lies within the data, with linear interpolation. `asymmetry` receives that mean over the variance of those
 * d. Returns their number. */
static double measure_asymmetry(vi_matrix sorted, double axis, double *asymmetry) {
  const double *t = vi_get_column(sorted, 0), *d = vi_get_column(sorted, 1);
  double count = 0, differences = 0, sum = 0, squares = 0;
  size_t left = sorted.rows - 2;
  for (size_t i = 0; i < sorted.rows; i++) {
    const double mirror = 2 * axis - t[i];
    if (mirror > t[sorted.rows - 1] || mirror < t[0])
      continue;
    while (left > 0 && t[left] > mirror)
      left--;
    const double fraction = t[left + 1] > t[left] ? (mirror - t[left]) / (t[left + 1] - t[left]) : 0;
    /* Interpolation averages the noise, which must not favour an axis between two rows. */
    const double variance_factor = 1 + vi_square(fraction) + vi_square(1 - fraction);
    differences += vi_square(d[i] - d[left] - fraction * (d[left + 1] - d[left])) / variance_factor;
    sum += d[i] - d[0];
    squares += vi_square(d[i] - d[0]);
    count++;
  }
  *asymmetry = differences / (squares - sum * sum / count);
  return count;
}

/* Scans the middle three fifths of t for the axis of least asymmetry, and then twice the neighbourhood of the
 * best. */
static double find_axis(vi_matrix sorted, double *min_asymmetry) {
  const double range = VI_AT(sorted, sorted.rows - 1, 0) - VI_AT(sorted, 0, 0);
  double best = VI_AT(sorted, 0, 0) + range / 2, step = 0.6 * range / AXIS_SCAN_COUNT;
  *min_asymmetry = INFINITY;
  for (int level = 0; level < 3; level++) {
    const double centre = best;
    for (int k = -AXIS_SCAN_COUNT / 2; k <= AXIS_SCAN_COUNT / 2; k++) {
      double asymmetry;
      measure_asymmetry(sorted, centre + k * step, &asymmetry);
      best = asymmetry < *min_asymmetry ? centre + k * step : best;
      *min_asymmetry = fmin(asymmetry, *min_asymmetry);
    }
    step /= AXIS_SCAN_COUNT / 4.0;
  }
  return best;
}

/* The axis is a parameter if the data are symmetric about another t than zero. */
static vi_status initialise(vi_context *cx, vi_data_coordinates points, const double *data,
                            vi_kernel_spec *spec) {
  VI_SCRATCH(scratch);
  vi_matrix sorted;
  VI_TRY(vi_sort_data(cx, &scratch, points, data, &sorted));
  if (sorted.rows < MIN_DATA_COUNT)
    return VI_OK;
  double asymmetry, asymmetry_at_zero;
  const double axis = find_axis(sorted, &asymmetry);
  const double pair_count = measure_asymmetry(sorted, 0, &asymmetry_at_zero) / 2;
  const bool has_both_signs = 2 * pair_count >= MIN_DATA_COUNT;
  const double squared_z_score = pair_count * (asymmetry_at_zero - asymmetry) / fmax(asymmetry, 1e-12);
  if (!(asymmetry < MAX_ASYMMETRY) || (has_both_signs && !(squared_z_score > vi_square(MIN_Z_SCORE))))
    return VI_OK;
  const double spacing = (points.max - points.min) / (double)points.count;
  spec->parameters[spec->parameter_count++] = (vi_kernel_parameter){
      .name = "axis", .value = axis, .lower = -INFINITY, .upper = INFINITY, .scale = spacing};
  return VI_OK;
}

/* Tests the mean of the twentieth of the data that is farthest from the axis. The noise is estimated from the
 * differences of the farthest quarter. */
static vi_status test_truncation(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                                 const double *data, bool *is_truncated) {
  VI_SCRATCH(scratch);
  double *distance = vi_allocate_doubles(&scratch, points.count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t i = 0; i < points.count; i++)
    distance[i] = -fabs(points.t[i] - spec->parameters[0].value);
  vi_matrix sorted;
  VI_TRY(vi_sort_data(cx, &scratch, vi_scan_coordinates(distance, points.count), data, &sorted));
  *is_truncated = false;
  if (sorted.rows < MIN_DATA_COUNT)
    return VI_OK;
  const double *d = vi_get_column(sorted, 1);
  const size_t edge_count = vi_max(sorted.rows / 20, 2), noise_count = sorted.rows / 4;
  double sum = 0, variance = 0;
  for (size_t i = 0; i < edge_count; i++)
    sum += d[i];
  for (size_t i = 0; i < noise_count; i++)
    variance += vi_square(d[i] - 2 * d[i + 1] + d[i + 2]) / (6 * (double)noise_count);
  *is_truncated = sum * sum > vi_square(MIN_Z_SCORE - 1) * variance * (double)edge_count;
  return VI_OK;
}

static vi_status choose_default_grid(vi_context *, const vi_kernel_spec *spec, vi_data_coordinates points,
                                     double *first, double *last, size_t *size) {
  const double axis = spec->parameters[0].value;
  *first = 0;
  *last = fmax(points.max - axis, axis - points.min);
  *size = vi_min(vi_max(points.count, 20), 1000);
  return VI_OK;
}

const vi_kernel vi_abel_kernel = {
    .name = "abel",
    .equation = "d(t) = 2 ∫ f(x) x / √(x² − t²) dx, over x > |t|",
    .units = "x={t},area={d},background={d},axis={t}",
    .fill_row = fill_row,
    .initialise = initialise,
    .test_truncation = test_truncation,
    .extra_columns = {VI_CANDIDATE_BACKGROUND},
    .choose_default_grid = choose_default_grid,
    .add_quantities = vi_add_area,
    .requires_nonnegative_x = true,
    .labels = {.x = "radius", .solution = "profile", .t = "offset", .d = "projection"}};
