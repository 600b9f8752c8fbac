/* The Prais-Winsten transform, with c the correlation between rows i - 1 and i (0 for the first row):
 *
 *   (W a)(i) = exp(-gamma covariate(i)) (a(i) - c a(i - 1)) / sqrt(1 - c^2). */
#include "operator/ar1_whitening.h"

#include "base/vector_math.h"

/* Returns the lag between `row` and its predecessor, which exceeds 1 if rows are missing between them. */
static size_t get_lag(vi_ar1_noise noise, size_t row) {
  return noise.source_row ? noise.source_row[row] - noise.source_row[row - 1] : 1;
}

static double compute_correlation(vi_ar1_noise noise, size_t row) {
  const size_t lag = get_lag(noise, row);
  return lag == 1 ? noise.rho : pow(noise.rho, (double)lag);
}

VI_VECTORISED static void divide_by_row_scales(vi_ar1_noise noise, vi_matrix a) {
  constexpr int BLOCK_ROWS = 256;
  for (size_t first = 0; first < a.rows; first += BLOCK_ROWS) {
    const size_t count = vi_min(BLOCK_ROWS, a.rows - first);
    double inverse_scale[BLOCK_ROWS];
#pragma omp simd
    for (size_t i = 0; i < count; i++)
      inverse_scale[i] = exp(-noise.gamma * noise.covariate[first + i]);
    for (size_t j = 0; j < a.cols; j++)
      for (size_t i = 0; i < count; i++)
        vi_get_column(a, j)[first + i] *= inverse_scale[i];
  }
}

/* A vectorised loop assumes lag 1, and a second loop corrects the rows that follow missing ones. */
VI_VECTORISED static void decorrelate_column(vi_ar1_noise noise, const double *a, size_t row_count,
                                             double *out) {
  const double scale = 1 / sqrt(1 - noise.rho * noise.rho);
  out[0] = a[0];
#pragma omp simd
  for (size_t i = 1; i < row_count; i++)
    out[i] = (a[i] - noise.rho * a[i - 1]) * scale;
  if (!noise.source_row || noise.rho == 0)
    return;
  for (size_t i = 1; i < row_count; i++)
    if (get_lag(noise, i) > 1) {
      const double c = compute_correlation(noise, i);
      out[i] = (a[i] - c * a[i - 1]) / sqrt(1 - c * c);
    }
}

void vi_whiten_ar1(vi_ar1_noise noise, vi_matrix a, vi_matrix out) {
  VI_PARALLEL_FOR(a.rows * a.cols, j, a.cols, 1,
                  decorrelate_column(noise, vi_get_column(a, j), a.rows, vi_get_column(out, j)));
  if (noise.covariate)
    divide_by_row_scales(noise, out);
}

void vi_whiten_ar1_adjoint(vi_ar1_noise noise, vi_matrix a) {
  if (noise.covariate)
    divide_by_row_scales(noise, a);
  if (noise.rho == 0)
    return;
  for (size_t j = 0; j < a.cols; j++)
    for (size_t i = 1; i < a.rows; i++) {
      const double c = compute_correlation(noise, i);
      VI_AT(a, i, j) /= sqrt(1 - c * c);
      VI_AT(a, i - 1, j) -= c * VI_AT(a, i, j);
    }
}

/* Recovers the entries of a by forward substitution. */
double vi_compute_same_sign_fraction(vi_ar1_noise noise, const double *whitened, size_t row_count) {
  double entry = 0;
  double same_sign_count = 0;
  for (size_t i = 0; i < row_count; i++) {
    const double prediction = i > 0 ? compute_correlation(noise, i) * entry : 0;
    entry = prediction + whitened[i] * exp(-vi_compute_ar1_log_diagonal(noise, i));
    same_sign_count += entry * whitened[0] > 0;
  }
  return same_sign_count / (double)row_count;
}

/* The row scales do not contribute, because the covariate has mean 0. */
double vi_compute_ar1_log_det(vi_ar1_noise noise, size_t row_count) {
  const double unit_lag_term = log1p(-noise.rho * noise.rho);
  double sum = 0;
  for (size_t i = 1; i < row_count; i++)
    sum += get_lag(noise, i) == 1 ? unit_lag_term : log1p(-vi_square(compute_correlation(noise, i)));
  return -sum / 2;
}

double vi_compute_ar1_log_diagonal(vi_ar1_noise noise, size_t row) {
  const double correlation_term =
      row > 0 && noise.rho != 0 ? -log1p(-vi_square(compute_correlation(noise, row))) / 2 : 0;
  const double log_scale = noise.covariate ? noise.gamma * noise.covariate[row] : 0;
  return correlation_term - log_scale;
}
