#include "infer/posterior/loo_residuals.h"

#include "base/policy.h"
#include "base/simd.h"
#include "stats/distributions.h"
#include <math.h>

static constexpr int ROW_BLOCK_SIZE = 256;

vi_status vi_allocate_residuals(vi_context *cx, vi_pool *pool, size_t count, bool has_latent,
                                vi_residuals *residuals) {
  double *memory = vi_allocate_doubles(pool, (has_latent ? 5 : 3) * count);
  VI_TRY(vi_check_allocation(cx, pool));
  double global_count = (double)count;
  vi_allreduce_sum(cx, &global_count, 1);
  *residuals = (vi_residuals){.count = count,
                              .loo_residual = memory,
                              .z_score = memory + count,
                              .prediction_variance = memory + 2 * count,
                              .latent_w = has_latent ? memory + 3 * count : nullptr,
                              .latent_z = has_latent ? memory + 4 * count : nullptr,
                              .global_count = (size_t)global_count};
  return VI_OK;
}

double vi_get_outlier_threshold(size_t count) {
  return -vi_student_quantile(VI_OUTLIER_SIGNIFICANCE / 2 / (double)count, INFINITY);
}

/* Iterative sigma clipping at 3 sds, of the scores with the given sign, or of all scores if `sign` is 0. */
static double estimate_inlier_variance(const vi_context *cx, const vi_residuals *residuals, double sign) {
  const double clipped_normal_variance = 0.9733;
  double variance = 1;
  for (int iteration = 0; iteration < 12; iteration++) {
    double square_sum = 0, inlier_count = 0;
    VI_PARALLEL_SUM(
        i, residuals->count,
        {
          const double square =
              vi_square(residuals->z_score[i]) / (variance + residuals->prediction_variance[i]);
          const bool is_inlier = square < 9 && residuals->z_score[i] * sign >= 0;
          square_sum += is_inlier ? square : 0;
          inlier_count += is_inlier;
        },
        square_sum, inlier_count);
    double sums[] = {square_sum, inlier_count};
    vi_allreduce_sum(cx, sums, 2);
    variance *= (sums[0] + 0.5) / ((sums[1] + 0.5) * clipped_normal_variance);
  }
  return variance;
}

void vi_standardise_residuals(const vi_context *cx, vi_residuals *residuals) {
  if (residuals->is_skewed) {
    residuals->inlier_variance[0] = estimate_inlier_variance(cx, residuals, -1);
    residuals->inlier_variance[1] = estimate_inlier_variance(cx, residuals, 1);
  } else {
    residuals->inlier_variance[0] =
        residuals->is_heavy_tailed ? estimate_inlier_variance(cx, residuals, 0) : 1;
    residuals->inlier_variance[1] = residuals->inlier_variance[0];
  }
  VI_FOR_EACH(i, residuals->count,
              residuals->z_score[i] = vi_compute_residual_z_score(residuals, i, residuals->z_score[i]));
}

typedef struct {
  double product;          /* sum of r_i r_(i-1) / sigma^2 */
  double expected_product; /* its expectation under white noise: minus the hat matrix's subdiagonal sum */
  double residual_dof;     /* sum of 1 - h_i */
  bool is_needed;
} lag_sums;

/* Fills the rows from `first`. Every block but the first overlaps the previous one by a row. */
static vi_status process_row_block(vi_context *cx, const vi_posterior *component, vi_matrix image,
                                   const double *data, size_t first, vi_residuals *residuals,
                                   lag_sums *sums) {
  VI_SCRATCH(scratch);
  vi_component_marginals rows, pairs = {};
  VI_TRY(vi_compute_component_marginals(cx, &scratch, component, (vi_functionals){.rows = image}, &rows));
  if (sums->is_needed) {
    const vi_matrix pair_sums = vi_clone_matrix(&scratch, vi_view_rows(image, 1, image.rows - 1));
    VI_TRY(vi_check_allocation(cx, &scratch));
    vi_axpy(1, vi_view_rows(image, 0, pair_sums.rows), pair_sums);
    VI_TRY(
        vi_compute_component_marginals(cx, &scratch, component, (vi_functionals){.rows = pair_sums}, &pairs));
  }
  const double noise_variance = component->noise_variance[0];
  const double sigma = sqrt(noise_variance);
  for (size_t i = first > 0 ? 1 : 0; i < image.rows; i++) {
    const double residual = data[first + i] - VI_AT(rows.location, 0, i);
    const double leverage = VI_AT(rows.variance, 0, i) / noise_variance;
    sums->residual_dof += vi_set_loo_residual(residuals, first + i, residual, leverage, sigma);
    if (i == 0 || !sums->is_needed)
      continue;
    const double previous_residual = data[first + i - 1] - VI_AT(rows.location, 0, i - 1);
    const double variance_increment = VI_AT(pairs.variance, 0, i - 1) - VI_AT(rows.variance, 0, i - 1);
    sums->product += residual * previous_residual / noise_variance;
    sums->expected_product -= (variance_increment / noise_variance - leverage) / 2;
  }
  return VI_OK;
}

vi_status vi_compute_gaussian_residuals(vi_context *cx, vi_pool *pool, const vi_posterior *posterior,
                                        vi_matrix image, const double *data, vi_residuals *residuals,
                                        double *serial_z_score) {
  VI_SCRATCH(scratch);
  const vi_bidiagonalisation *spectrum = posterior->spectrum;
  const size_t row_count = spectrum->form->rows;
  const size_t block_size = vi_min(row_count, ROW_BLOCK_SIZE);
  const size_t mode = vi_find_modal_component(posterior);
  vi_posterior component = *posterior;
  VI_TRY(vi_allocate_components(cx, &scratch, 1, &component));
  component.eta[0] = posterior->eta[mode];
  component.noise_variance[0] = posterior->noise_variance[mode];
  const vi_matrix workspace =
      vi_allocate_matrix(&scratch, block_size, image.values ? 0 : spectrum->basis.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_allocate_residuals(cx, pool, row_count, false, residuals));
  lag_sums sums = {.is_needed = serial_z_score};
  for (size_t first = 0; first == 0 || first + 1 < row_count; first += vi_max(block_size - 1, 1)) {
    const size_t count = vi_min(block_size, row_count - first);
    const vi_matrix block =
        image.values ? vi_view_rows(image, first, count) : vi_view_rows(workspace, 0, count);
    if (!image.values)
      VI_TRY(vi_compute_basis_image_rows(cx, spectrum, first, block));
    VI_TRY(process_row_block(cx, &component, block, data, first, residuals, &sums));
  }
  vi_standardise_residuals(cx, residuals);
  if (serial_z_score)
    *serial_z_score = (sums.product - sums.expected_product) / (sums.residual_dof / sqrt((double)row_count));
  return VI_OK;
}
