/* The noise is estimated without a fit, from fourth differences. For white noise they have 70 times its
 * variance, and consecutive ones differ in sign 80% of the time. A sampled smooth signal adds little. */
#include "stats/tied_runs.h"

#include "base/policy.h"
#include "stats/order_statistics.h"
#include "stats/sample_statistics.h"
#include <math.h>

static constexpr size_t WINDOW_SIZE = 5;

/* The median magnitude of a fourth difference of unit normal noise. */
static constexpr double MEDIAN_DIFFERENCE = 5.643;

static constexpr double MIN_ALTERNATING_FRACTION = 0.6;
static constexpr double MIN_RELATIVE_DIFFERENCE = 1e-9;

/* Above this fraction of the range, the scatter may be a signal whose rows have no order. */
static constexpr double MAX_RELATIVE_NOISE = 0.05;

/* Rounding alone gives fourth differences of at most 8 steps. */
static constexpr double MIN_SPIKE_DIFFERENCE = 12;

typedef struct {
  size_t max_length;      /* of a run */
  double value;           /* of the longest run */
  size_t short_row_count; /* in the runs that are too short to be clipped */
  size_t short_tie_count; /* of neighbours in those runs */
  double min, max;
} run_summary;

static size_t find_run_end(const double *values, size_t count, size_t first) {
  size_t end = first + 1;
  while (end < count && values[end] == values[first])
    end++;
  return end;
}

static run_summary summarise_runs(const double *values, size_t count) {
  run_summary summary = {.min = INFINITY, .max = -INFINITY};
  for (size_t first = 0, end; first < count; first = end) {
    end = find_run_end(values, count, first);
    const double value = values[first];
    if (end - first > summary.max_length) {
      summary.max_length = end - first;
      summary.value = value;
    }
    if (end - first < VI_MIN_CLIPPED_RUN && !isnan(value)) {
      summary.short_row_count += end - first;
      summary.short_tie_count += end - first - 1;
    }
    summary.min = value < summary.min ? value : summary.min;
    summary.max = value > summary.max ? value : summary.max;
  }
  return summary;
}

/* Skips the windows that contain the value `excluded`, or a run of at least `excluded_length`. Returns the
 * number of differences. */
static size_t compute_fourth_differences(const double *values, size_t count, double excluded,
                                         size_t excluded_length, double *differences) {
  size_t difference_count = 0, window_length = 0;
  for (size_t first = 0, end; first < count; first = end) {
    end = find_run_end(values, count, first);
    if (values[first] == excluded || end - first >= excluded_length) {
      window_length = 0;
      continue;
    }
    for (size_t i = first; i < end; i++)
      if (++window_length >= WINDOW_SIZE)
        differences[difference_count++] =
            values[i] - 4 * values[i - 1] + 6 * values[i - 2] - 4 * values[i - 3] + values[i - 4];
  }
  return difference_count;
}

static bool is_noisy(const double *differences, size_t count, double range) {
  size_t alternation_count = 0;
  for (size_t i = 1; i < count; i++)
    alternation_count +=
        differences[i] * differences[i - 1] < 0 && fabs(differences[i]) > MIN_RELATIVE_DIFFERENCE * range;
  return count >= VI_MIN_SCREENED_ROWS &&
         (double)alternation_count > MIN_ALTERNATING_FRACTION * (double)count;
}

/* Overwrites the differences. */
static double estimate_noise_sd(double *differences, size_t count) {
  if (count < VI_MIN_SCREENED_ROWS)
    return NAN;
  for (size_t i = 0; i < count; i++)
    differences[i] = fabs(differences[i]);
  return vi_compute_quantile(differences, count, 0.5) / MEDIAN_DIFFERENCE;
}

static bool are_adjacent_levels(double a, double b, double step) { return fabs(a - b) < 1.5 * step; }

/* A smooth signal passes through consecutive levels. Exact data with a few flat parts do not. */
static bool is_staircase(const double *values, size_t count, const run_summary *summary, double step) {
  size_t unit_step_count = 0;
  for (size_t i = 1; i < count; i++)
    unit_step_count += values[i] != values[i - 1] && are_adjacent_levels(values[i], values[i - 1], step);
  return unit_step_count >= VI_MIN_STAIRCASE_STEPS &&
         summary->max - summary->min >= VI_MIN_STAIRCASE_STEPS * step;
}

/* The rounding errors of a long run are one slowly varying function, not independent noise. Those at the
 * run's quartiles have about the variance of uniform rounding. */
static void thin_plateaus(double *values, size_t count, double step) {
  double previous = values[0];
  for (size_t first = 0, end; first < count; first = end) {
    end = find_run_end(values, count, first);
    const size_t length = end - first;
    const double value = values[first];
    const bool is_smooth = are_adjacent_levels(previous, value, step) &&
                           (end == count || are_adjacent_levels(values[end], value, step));
    for (size_t i = first; is_smooth && length >= VI_MIN_PLATEAU_LENGTH && i < end; i++)
      if (i != first + length / 4 && i != end - 1 - length / 4)
        values[i] = NAN;
    previous = value;
  }
}

/* Replaces the value of the longest run by NaN and returns it, if chance cannot explain the run. A run of
 * zeros may be a true signal with proportional noise, or counts. Rounded data tie more often at other values
 * than at their extremes. */
static double remove_clipped_value(double *values, size_t count, double step) {
  const run_summary summary = summarise_runs(values, count);
  const double tie_probability =
      (double)(summary.short_tie_count + 1) / (double)(summary.short_row_count + 2);
  const double run_probability = (double)count * pow(tie_probability, (double)summary.max_length - 1);
  const bool is_extreme = summary.value == summary.max || (summary.value == summary.min && summary.min < 0);
  if (summary.max_length < VI_MIN_CLIPPED_RUN || summary.value == 0 || (step > 0 && !is_extreme) ||
      run_probability > VI_CLIPPING_SIGNIFICANCE)
    return NAN;
  for (size_t i = 0; i < count; i++)
    values[i] = values[i] == summary.value ? NAN : values[i];
  return summary.value;
}

vi_status vi_find_tied_runs(vi_context *cx, double *values, size_t count, vi_tied_runs *runs) {
  VI_SCRATCH(scratch);
  *runs = (vi_tied_runs){.clipped_value = NAN};
  const run_summary summary = summarise_runs(values, count);
  if (summary.max_length < VI_MIN_CLIPPED_RUN)
    return VI_OK;
  double *differences = vi_allocate_doubles(&scratch, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  double step;
  VI_TRY(vi_detect_quantisation_step(cx, values, count, &step));
  /* The zeros of sparse counts would make their noise look small. */
  size_t difference_count = compute_fourth_differences(values, count, summary.value, SIZE_MAX, differences);
  if (estimate_noise_sd(differences, difference_count) < VI_MAX_ROUNDING_DOMINATED_SD * step &&
      is_staircase(values, count, &summary, step)) {
    difference_count = compute_fourth_differences(values, count, NAN, SIZE_MAX, differences);
    runs->rounding_step = step;
    runs->has_spikes =
        vi_compute_max_abs(vi_as_column(differences, difference_count)) > MIN_SPIKE_DIFFERENCE * step;
    thin_plateaus(values, count, step);
    return VI_OK;
  }
  difference_count = compute_fourth_differences(values, count, NAN, VI_MIN_CLIPPED_RUN, differences);
  if (is_noisy(differences, difference_count, summary.max - summary.min))
    runs->clipped_value = remove_clipped_value(values, count, step);
  if (!isnan(runs->clipped_value)) /* The range has two ends. */
    remove_clipped_value(values, count, step);
  return VI_OK;
}

vi_status vi_estimate_series_noise(vi_context *cx, const double *values, size_t count, double *sd) {
  VI_SCRATCH(scratch);
  double *differences = vi_allocate_doubles(&scratch, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const run_summary summary = summarise_runs(values, count);
  const double range = summary.max - summary.min;
  const size_t difference_count = compute_fourth_differences(values, count, NAN, SIZE_MAX, differences);
  const bool has_noise = is_noisy(differences, difference_count, range);
  const double estimate = estimate_noise_sd(differences, difference_count);
  *sd = has_noise && estimate < MAX_RELATIVE_NOISE * range ? estimate : NAN;
  return VI_OK;
}
