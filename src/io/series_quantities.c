/* The scalar quantities by which the data sets of a series are compared. */
#include "io/write.h"

#include "base/text.h"
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Only the first sets are searched for names, which bounds the time. */
static constexpr size_t MAX_SEARCHED_SETS = 200;
static constexpr int MAX_LISTED_PRIORITY = 5;

const vi_result_report *vi_get_first_solved_report(const vi_output *output) {
  for (size_t set = 0; set < output->count; set++)
    if (!vi_result_failure(output->reports[set].result))
      return &output->reports[set];
  return output->reports;
}

static size_t count_parameters(const vi_result_report *report) {
  return report->info->names ? report->info->unknown_count : 0;
}

size_t vi_count_quantities(const vi_result_report *report) {
  return count_parameters(report) + report->derived_count;
}

vi_summary vi_get_quantity(const vi_result_report *report, size_t index) {
  if (index >= count_parameters(report))
    return report->derived[index - count_parameters(report)];
  return (vi_summary){.name = report->info->names[index],
                      .mean = report->vectors[VI_MEAN][index],
                      .sd = report->vectors[VI_SD][index],
                      .lower = report->vectors[VI_LOWER][index],
                      .median = NAN,
                      .upper = report->vectors[VI_UPPER][index]};
}

vi_summary vi_find_quantity(const vi_result_report *report, const char *name) {
  for (size_t k = 0; k < vi_count_quantities(report); k++)
    if (strcmp(vi_get_quantity(report, k).name, name) == 0)
      return vi_get_quantity(report, k);
  return (vi_summary){name, NAN, NAN, NAN, NAN, NAN};
}

size_t vi_parse_peak_number(const char *name, const char **suffix) {
  const size_t prefix_length = strlen("peak");
  if (strncmp(name, "peak", prefix_length) != 0)
    return 0;
  char *end;
  const size_t number = strtoul(name + prefix_length, &end, 10);
  *suffix = end;
  return *end == '_' ? number : 0;
}

int vi_count_required_digits(double value, double sd, int min_count) {
  const double count = floor(log10(fabs(value))) - floor(log10(sd)) + 2;
  return isfinite(count) ? (int)fmin(fmax(count, min_count), DBL_DIG) : min_count;
}

/* 0 for the quantities that are listed first: the parameters, and a kernel's main results. The first peaks
 * follow. */
static int get_priority(const vi_result_report *report, size_t index) {
  const char *name = vi_get_quantity(report, index).name, *suffix;
  const size_t number = vi_parse_peak_number(name, &suffix);
  if (number > 0)
    return vi_find_choice("_position|_area", suffix) >= 0 ? (int)vi_min(number, MAX_LISTED_PRIORITY - 1)
                                                          : INT_MAX;
  if (report->info->names || index == 0)
    return 0;
  return vi_find_choice("log_mean|pdi|depth|r_inf|i0|dmax", name) >= 0 ? 0 : MAX_LISTED_PRIORITY;
}

/* True if at least a fifth of the sets have the quantity. */
static bool is_common(const vi_result_report *reports, size_t set_count, const char *name) {
  size_t count = 0;
  for (size_t set = 0; set < set_count && 5 * count < set_count; set++)
    count += isnan(vi_find_quantity(&reports[set], name).mean) ? 0 : 1;
  return 5 * count >= set_count;
}

size_t vi_list_series_quantities(const vi_output *output, const char **names, size_t max_count) {
  const vi_result_report *first = vi_get_first_solved_report(output);
  const size_t set_count = vi_min(output->count - (size_t)(first - output->reports), MAX_SEARCHED_SETS);
  size_t count = 0;
  for (int priority = 0; priority <= MAX_LISTED_PRIORITY; priority++)
    for (const vi_result_report *report = first; report < first + set_count; report++)
      for (size_t k = 0; k < vi_count_quantities(report) && count < max_count; k++) {
        const char *name = vi_get_quantity(report, k).name;
        if (get_priority(report, k) == priority && vi_find_name(names, count, name) == count &&
            is_common(first, set_count, name))
          names[count++] = name;
      }
  return count;
}
