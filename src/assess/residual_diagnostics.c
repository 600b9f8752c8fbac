#include "assess/residual_diagnostics.h"

#include "assess/pointwise.h"
#include <math.h>

/* Scatters the whitened rows to the rows of the data, in the data's units, and lists the outliers. */
static void scatter_rows(const vi_solution *solution, vi_row_report *report) {
  const vi_residuals *residuals = &solution->fit.residuals;
  const vi_whitening *whitening = solution->whitening;
  const double threshold = vi_get_outlier_threshold(residuals->global_count);
  for (size_t i = 0; i < residuals->count; i++) {
    const size_t row = vi_get_source_row(whitening, i);
    report->loo_residual[row] = residuals->loo_residual[i] / (whitening->scale ? whitening->scale[i] : 1);
    report->latent_w[row] = residuals->latent_w ? residuals->latent_w[i] : 1;
    report->latent_z[row] = residuals->latent_z ? residuals->latent_z[i] : NAN;
    if (fabs(residuals->z_score[i]) > threshold)
      report->outliers[report->outlier_count++] = row;
  }
}

static vi_status fill_cache(vi_context *cx, const vi_solution *solution, vi_basis_image_cache *cache) {
  const vi_bidiagonalisation *spectrum = solution->fit.posterior.spectrum;
  if (cache->spectrum)
    return VI_OK;
  cache->image = vi_allocate_matrix(cache->pool, spectrum->form->rows, spectrum->basis.cols);
  VI_TRY(vi_check_allocation(cx, cache->pool));
  VI_TRY(vi_compute_basis_image(cx, spectrum, (vi_matrix){}, cache->image));
  cache->spectrum = spectrum;
  return VI_OK;
}

/* The spectra of a batch all exist at once, so their addresses identify them. */
static vi_status compute_residuals(vi_context *cx, vi_solution *solution, vi_basis_image_cache *cache) {
  vi_fit *fit = &solution->fit;
  if (!cache || solution->point || fit->posterior.ops != &vi_spectral_posterior_ops)
    return vi_compute_residuals(cx, solution);
  vi_status status;
#pragma omp critical(vi_basis_image_cache)
  status = fill_cache(cx, solution, cache);
  VI_TRY(status);
  if (cache->spectrum != fit->posterior.spectrum)
    return vi_compute_residuals(cx, solution);
  return vi_compute_gaussian_residuals(cx, fit->pool, &fit->posterior, cache->image, solution->data,
                                       &fit->residuals, nullptr);
}

vi_status vi_assess_rows(vi_context *cx, vi_solution *solution, vi_basis_image_cache *cache,
                         vi_row_report *report) {
  vi_fit *fit = &solution->fit;
  const size_t row_count = solution->whitening->source_rows;
  const vi_matrix table = vi_allocate_matrix(solution->pool, row_count, 3);
  size_t *outliers = vi_allocate(solution->pool, row_count, sizeof *outliers);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  if (fit->residuals.global_count == 0)
    VI_TRY(compute_residuals(cx, solution, cache));
  if (vi_get_posterior(solution).sample && fit->residuals.latent_w)
    VI_TRY(vi_compute_sampled_row_diagnostics(cx, solution));
  vi_fill_matrix(table, NAN);
  *report = (vi_row_report){.loo_residual = vi_get_column(table, 0),
                            .latent_w = vi_get_column(table, 1),
                            .latent_z = vi_get_column(table, 2),
                            .outliers = outliers};
  scatter_rows(solution, report);
  if (solution->noise_free)
    report->outlier_count = 0;
  return VI_OK;
}
