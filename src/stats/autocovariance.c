/* The sample autocovariance of a centred series of length n,
 *
 *   c(k) = (1 / n) sum_i x(i) x(i + k),
 *
 * by direct summation for few lags, and otherwise by FFT (the Wiener-Khinchin theorem). */
#include "stats/autocovariance.h"

#include "base/fft.h"
#include "base/policy.h"

static void destroy_plan(fftw_plan *plan) { fftw_destroy_plan(*plan); }

/* The lagged sums are the inverse transform of the zero-padded power spectrum. That spectrum is real and
 * even, so the forward plan also computes the inverse. */
static vi_status sum_lagged_products_by_fft(vi_context *cx, vi_matrix centred, size_t lag_count,
                                            double *sums) {
  VI_SCRATCH(scratch);
  size_t fft_length = 1;
  while (fft_length < centred.rows + lag_count)
    fft_length *= 2;
  double *series = vi_allocate_doubles(&scratch, fft_length);
  double *power = VI_NEW(&scratch, double, fft_length / 2 + 1);
  fftw_complex *spectrum = vi_allocate(&scratch, fft_length / 2 + 1, sizeof *spectrum);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_make_fft_planner_thread_safe();
  const fftw_iodim64 dimension = {.n = (ptrdiff_t)fft_length, .is = 1, .os = 1};
  [[gnu::cleanup(destroy_plan)]] fftw_plan plan =
      fftw_plan_guru64_dft_r2c(1, &dimension, 0, nullptr, series, spectrum, FFTW_ESTIMATE);
  for (size_t j = 0; j < centred.cols; j++) {
    for (size_t i = 0; i < fft_length; i++)
      series[i] = i < centred.rows ? VI_AT(centred, i, j) : 0;
    fftw_execute(plan);
    for (size_t k = 0; k <= fft_length / 2; k++)
      power[k] += vi_square(spectrum[k][0]) + vi_square(spectrum[k][1]);
  }
  for (size_t i = 0; i < fft_length; i++)
    series[i] = power[vi_min(i, fft_length - i)];
  fftw_execute(plan);
  for (size_t lag = 0; lag < lag_count; lag++)
    sums[lag] = spectrum[lag][0] / (double)fft_length;
  return VI_OK;
}

static void add_lagged_products(vi_matrix centred, size_t lag_count, double *sums) {
  for (size_t j = 0; j < centred.cols; j++) {
    const double *series = vi_get_column(centred, j);
    for (size_t lag = 0; lag < lag_count; lag++)
      sums[lag] += vi_dot(series, series + lag, centred.rows - lag);
  }
}

vi_status vi_compute_autocovariance(vi_context *cx, vi_matrix centred, size_t lag_count, double *covariance) {
  const size_t nonzero_count = vi_min(lag_count, centred.rows);
  vi_fill_matrix(vi_as_column(covariance, lag_count), 0);
  if (nonzero_count > VI_MAX_DIRECT_AUTOCOVARIANCE_LAGS)
    VI_TRY(sum_lagged_products_by_fft(cx, centred, nonzero_count, covariance));
  else
    add_lagged_products(centred, nonzero_count, covariance);
  vi_scale_matrix(vi_as_column(covariance, nonzero_count), 1 / (double)(centred.rows * centred.cols));
  return VI_OK;
}
