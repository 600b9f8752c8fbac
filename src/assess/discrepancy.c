#include "assess/discrepancy.h"

#include <math.h>

static double interpolate_linear(const double *values, size_t left, double fraction) {
  return fraction > 0 ? values[left] + fraction * (values[left + 1] - values[left]) : values[left];
}

vi_gaps vi_measure_discrepancy(vi_marginal_table reference, vi_marginal_table other) {
  vi_gaps result = {.least_sd_ratio = NAN, .most_sd_ratio = NAN};
  size_t left = 0;
  for (size_t j = 0; j < reference.count; j++) {
    while (left + 1 < other.count && other.position[left + 1] <= reference.position[j])
      left++;
    const double distance = reference.position[j] - other.position[left];
    if (distance < 0 || (distance > 0 && left + 1 == other.count))
      continue;
    const double fraction = distance > 0 ? distance / (other.position[left + 1] - other.position[left]) : 0;
    const double reference_sd = fmax(reference.sd[j], reference.min_sd);
    const double other_sd = fmax(interpolate_linear(other.sd, left, fraction), reference.min_sd);
    if (!(reference_sd > 0 && other_sd > 0)) /* An unknown that is fixed in either has no scale. */
      continue;
    const double mean_error =
        fabs(interpolate_linear(other.mean, left, fraction) - reference.mean[j]) / reference_sd;
    const double lower_error = fabs(interpolate_linear(other.lower, left, fraction) - reference.lower[j]);
    const double upper_error = fabs(interpolate_linear(other.upper, left, fraction) - reference.upper[j]);
    if (mean_error > result.mean) {
      result.unknown = j;
      result.mean = mean_error;
    }
    result.interval = fmax(result.interval, fmax(lower_error, upper_error) / reference_sd);
    result.least_sd_ratio = fmin(result.least_sd_ratio, other_sd / reference_sd);
    result.most_sd_ratio = fmax(result.most_sd_ratio, other_sd / reference_sd);
  }
  return result;
}
