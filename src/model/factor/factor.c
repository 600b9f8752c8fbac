#include "model/factor/factor.h"

double vi_get_group_scale(vi_factor_rows row, double) {
  return row.parameters->values.sigma[vi_get_row_group(row.factor, row.first)];
}

void vi_fill_inverse_scales(vi_factor_rows rows, double *inverse_scale) {
  const double *sigma = rows.parameters->values.sigma;
  if (!rows.factor->group_of_row) {
    const double inverse = 1 / sigma[0];
    for (size_t i = 0; i < rows.count; i++)
      inverse_scale[i] = inverse;
    return;
  }
  for (size_t i = 0; i < rows.count; i++)
    inverse_scale[i] = 1 / sigma[rows.factor->group_of_row[rows.first + i]];
}

void vi_subtract_log_scales(vi_factor_rows rows, double *log_density) {
  double log_sigma[VI_MAX_GROUPS] = {};
  for (size_t group = 0; group < rows.factor->group_count; group++)
    log_sigma[group] = log(rows.parameters->values.sigma[group]);
  for (size_t i = 0; i < rows.count; i++)
    log_density[i] -= log_sigma[vi_get_row_group(rows.factor, rows.first + i)];
}
