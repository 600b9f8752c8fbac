/* The Gaussian likelihood, t(r) = N(r; 0, sigma^2). It is its own site. */
#include "model/factor/likelihood.h"

static void compute_log_density(vi_factor_rows rows, const double *residual, const double *variance,
                                double *log_density) {
  double inverse_scale[VI_ROW_BATCH];
  vi_fill_inverse_scales(rows, inverse_scale);
  for (size_t i = 0; i < rows.count; i++) {
    const double second_moment = vi_square(residual[i]) + (variance ? variance[i] : 0);
    log_density[i] = -(second_moment * vi_square(inverse_scale[i]) + log(2 * M_PI)) / 2;
  }
  vi_subtract_log_scales(rows, log_density);
}

static void compute_gradient(vi_factor_rows rows, const double *residual, double *gradient) {
  vi_fill_inverse_scales(rows, gradient);
  for (size_t i = 0; i < rows.count; i++)
    gradient[i] = -residual[i] * vi_square(gradient[i]);
}

static void update_vb_sites(vi_factor_rows rows, vi_site_arrays sites) {
  vi_fill_inverse_scales(rows, sites.precision);
  for (size_t i = 0; i < rows.count; i++) {
    sites.precision[i] = vi_square(sites.precision[i]);
    sites.shift[i] = 0;
  }
}

static const vi_factor_ops FACTOR = {.traits = VI_EXACT_SITES | VI_LOG_CONCAVE,
                                     .compute_log_density = compute_log_density,
                                     .compute_gradient = compute_gradient,
                                     .update_vb_sites = update_vb_sites,
                                     .get_scale = vi_get_group_scale};

const vi_likelihood vi_gaussian_likelihood = {
    .name = "gaussian", .description = "Gaussian", .factor = &FACTOR};
