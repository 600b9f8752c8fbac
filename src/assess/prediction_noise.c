#include "assess/prediction_noise.h"

#include "driver/solution.h"
#include "stats/distributions.h"
#include "stats/order_statistics.h"

vi_status vi_create_prediction_noise(vi_context *cx, vi_pool *pool, const vi_solution *solution,
                                     const vi_settings *settings, vi_prediction_noise *noise) {
  const vi_whitening *whitening = solution->whitening;
  *noise = (vi_prediction_noise){.solution = solution, .settings = settings};
  if (!whitening->scale && !whitening->cholesky.values && !vi_is_heteroscedastic(&solution->fit.groups))
    return VI_OK;
  const vi_matrix moments = vi_allocate_matrix(pool, whitening->source_rows, 2);
  noise->order = VI_NEW(pool, uint32_t, whitening->rows);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_compute_fitted_moments(cx, solution, moments));
  noise->fitted = moments.values;
  for (size_t i = 0; i < whitening->rows; i++)
    noise->fitted[i] = fmax(moments.values[vi_get_source_row(whitening, i)], -INFINITY);
  return vi_argsort(cx, noise->fitted, whitening->rows, noise->order);
}

static size_t find_nearest_row(const vi_prediction_noise *noise, double value) {
  if (!noise->order)
    return 0;
  size_t low = 0, high = noise->solution->whitening->rows - 1;
  while (high - low > 1) {
    const size_t middle = (low + high) / 2;
    *(noise->fitted[noise->order[middle]] < value ? &low : &high) = middle;
  }
  const size_t below = noise->order[low], above = noise->order[high];
  return value - noise->fitted[below] < noise->fitted[above] - value ? below : above;
}

/* Returns the factor by which whitening divides one row's noise. */
static double get_row_scale(const vi_whitening *whitening, size_t row) {
  double variance = whitening->cholesky.values ? 0 : 1;
  for (size_t j = 0; whitening->cholesky.values && j <= row; j++)
    variance += vi_square(VI_AT(whitening->cholesky, row, j));
  return sqrt(variance) / (whitening->scale ? whitening->scale[row] : 1);
}

void vi_draw_standard_errors(const vi_prediction_noise *noise, vi_sample sample, double *errors) {
  vi_random random = {.seed = (uint64_t)noise->settings->seed, .family = VI_STREAM_NOISE};
  vi_skew_t distribution = {};
  for (size_t k = 0; k < sample.unknowns.rows; k++) {
    vi_set_skew_t_parameters(&distribution, sample.values[k].nu, sample.values[k].alpha);
    errors[k] = vi_draw_skew_t(&distribution, &random) -
                vi_compute_noise_centre(noise->solution->fit.noise.shape.centre, &distribution);
  }
}

/* Counts get the Gaussian noise with their variance. */
void vi_add_prediction_noise(const vi_prediction_noise *noise, vi_sample sample, const double *errors,
                             double mean, double *values) {
  const vi_solution *solution = noise->solution;
  const vi_noise_groups *groups = &solution->fit.groups;
  const size_t row = find_nearest_row(noise, mean);
  const double row_scale = get_row_scale(solution->whitening, row);
  const double gain = isnan(noise->settings->gain) ? 1 : noise->settings->gain;
  for (size_t k = 0; k < sample.unknowns.rows; k++) {
    double sd = row_scale * sample.values[k].sigma[vi_get_noise_group(groups, row)];
    if (groups->covariate)
      sd *= exp(sample.values[k].trend * groups->covariate[row]);
    if (solution->family == VI_NOISE_POISSON)
      sd = sqrt(gain * fmax(values[k], 0) + vi_square(noise->settings->read_noise));
    values[k] = solution->log_data ? values[k] * exp(sd * errors[k]) : values[k] + sd * errors[k];
  }
}

vi_summary vi_widen_prediction(const vi_prediction_noise *noise, vi_summary value) {
  const vi_solution *solution = noise->solution;
  const double sigma =
      solution->fit.sigma * get_row_scale(solution->whitening, find_nearest_row(noise, value.mean));
  const bool is_sigma_known = !isnan(solution->fit.noise.hyper.tau);
  const double dof = is_sigma_known ? INFINITY : (double)solution->whitening->rows - solution->fit.dof;
  value.sd = hypot(value.sd, solution->log_data ? sigma * value.mean : sigma);
  const double half_width = value.sd * vi_student_quantile((1 + noise->settings->level) / 2, dof);
  value.lower = solution->log_data ? value.mean * exp(-half_width / value.mean) : value.mean - half_width;
  value.upper = solution->log_data ? value.mean * exp(half_width / value.mean) : value.mean + half_width;
  return value;
}
