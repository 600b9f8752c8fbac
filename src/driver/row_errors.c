#include "driver/row_errors.h"

/* A heavy-tailed fit gives a row beyond this z-score almost no weight. */
static constexpr double UNFITTED_Z_SCORE = 3;

/* The ratio of the cavity's variance to the noise's, for a row that the other rows do not predict. */
static constexpr double UNPREDICTED_VARIANCE_RATIO = 1e9;

vi_status vi_collect_row_errors(vi_context *cx, vi_pool *pool, vi_residual_source source,
                                vi_row_errors *rows) {
  const vi_residuals *residuals = source.residuals;
  *rows = (vi_row_errors){.items = VI_NEW(pool, vi_row_error, residuals->count),
                          .count = residuals->count,
                          .global_count = (double)residuals->global_count,
                          .data = vi_allocate_matrix(pool, source.data.rows, 1)};
  VI_TRY(vi_check_allocation(cx, pool));
  vi_fill_matrix(rows->data, NAN);
  for (size_t i = 0; i < rows->count; i++) {
    const size_t row = vi_get_source_row(source.whitening, i);
    const double unit = source.whitening->scale ? 1 / source.whitening->scale[i] : 1;
    const bool is_predicted = isfinite(residuals->loo_residual[i]);
    const double error = is_predicted ? unit * residuals->loo_residual[i] : 0;
    const double ratio =
        is_predicted ? fmax(residuals->prediction_variance[i], 0) : UNPREDICTED_VARIANCE_RATIO;
    const bool is_unfitted = residuals->is_heavy_tailed && fabs(residuals->z_score[i]) > UNFITTED_Z_SCORE;
    const double shrinkage = is_unfitted ? 1 : 1 / (1 + ratio);
    const double datum =
        VI_AT(source.data, row, 0) + source.background + (source.offset ? source.offset[row] : 0);
    const double variance = vi_square(unit * source.sigma);
    rows->data.values[row] = datum;
    rows->items[i] = (vi_row_error){.source_row = row,
                                    .datum = datum,
                                    .error = error,
                                    .cavity_variance = ratio * variance,
                                    .variance = variance,
                                    .fitted = datum - shrinkage * error,
                                    .fitted_variance = shrinkage * ratio * variance};
  }
  return VI_OK;
}

/* The M-estimate of Cauchy's scale, by reweighting from the geometric mean. */
double vi_estimate_robust_sd(const vi_context *cx, const double *scores, size_t count) {
  const double normal_consistency = 0.612;
  double sums[2] = {};
  for (size_t i = 0; i < count; i++)
    if (scores[i] != 0) {
      sums[0]++;
      sums[1] += log(fabs(scores[i]));
    }
  vi_allreduce_sum(cx, sums, 2);
  if (sums[0] == 0)
    return 0;
  double variance = exp(2 * sums[1] / sums[0]);
  for (int iteration = 0; iteration < 6; iteration++) {
    double fraction = 0;
    for (size_t i = 0; i < count; i++)
      fraction += vi_square(scores[i]) / (variance + vi_square(scores[i])) / sums[0];
    vi_allreduce_sum(cx, &fraction, 1);
    variance *= fraction / (1 - fraction);
  }
  return sqrt(variance) / normal_consistency;
}

double vi_compute_clipped_autocorrelation(const vi_context *cx, const double *scores, size_t count,
                                          double limit) {
  double sums[2] = {}, previous = 0;
  for (size_t i = 0; i < count; i++) {
    const double clipped = fmax(fmin(scores[i], limit), -limit);
    sums[0] += clipped * previous;
    sums[1] += clipped * clipped;
    previous = clipped;
  }
  vi_allreduce_sum(cx, sums, 2);
  return sums[1] > 0 ? sums[0] / sums[1] : 0;
}
