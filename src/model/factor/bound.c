/* The indicator t(r) = 1 for low <= r <= high. Its tilted distribution is a truncated normal. */
#include "model/factor/bound.h"

static vi_interval get_support(vi_factor_rows row) {
  const vi_bound_rows *rows = row.factor->constants;
  const size_t unknown = rows->unknown_of_row ? rows->unknown_of_row[row.first] : row.first;
  if (!vi_has_finite_bound(rows->bounds, unknown))
    return (vi_interval){.low = -INFINITY, .high = INFINITY};
  return (vi_interval){.low = rows->bounds->shifted_low[unknown],
                       .high = rows->bounds->shifted_high[unknown]};
}

static void compute_log_density(vi_factor_rows rows, const double *residual, const double *,
                                double *log_density) {
  for (size_t i = 0; i < rows.count; i++) {
    const vi_interval support = get_support(vi_select_row(rows.factor, rows.parameters, rows.first + i));
    log_density[i] = residual[i] >= support.low && residual[i] <= support.high ? 0 : -INFINITY;
  }
}

static void tilt(vi_factor_rows rows, const vi_tilted_quadrature *, const vi_cavity *cavities,
                 vi_matched_site *tilts) {
  for (size_t i = 0; i < rows.count; i++) {
    const vi_interval support = get_support(vi_select_row(rows.factor, rows.parameters, rows.first + i));
    const vi_cavity cavity = cavities[i];
    tilts[i] = (vi_matched_site){};
    if (cavity.variance > 0 && (isfinite(support.low) || isfinite(support.high)))
      tilts[i] = vi_convert_moments(
          cavity, vi_compute_truncated_moments(cavity.mean, cavity.variance, support.low, support.high));
  }
}

const vi_factor_ops vi_bound_factor = {.traits = VI_LOG_CONCAVE,
                                       .compute_log_density = compute_log_density,
                                       .get_support = get_support,
                                       .tilt = tilt};
