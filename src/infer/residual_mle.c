/* Maximises the sum over bins of count * log t(centre - location; theta), by a pattern search. */
#include "infer/residual_mle.h"

/* The leading bits of 1 + |value| are the index of its bin, so that each doubling has 32 bins. */
static constexpr int DROPPED_BITS = 47;
static constexpr int MIDDLE_BIN = VI_HISTOGRAM_BINS / 2;

static constexpr int SEARCH_ROUNDS = 40;

typedef union {
  double value;
  uint64_t bits;
} double_bits;

static inline size_t find_bin(double value) {
  const uint64_t excess = (double_bits){1 + fabs(value)}.bits - (double_bits){1}.bits;
  const size_t distance = vi_min(excess >> DROPPED_BITS, MIDDLE_BIN - 1);
  return MIDDLE_BIN + (distance ^ -(size_t)(value < 0));
}

static double compute_bin_centre(size_t bin) {
  const uint64_t distance = bin < MIDDLE_BIN ? MIDDLE_BIN - 1 - bin : bin - MIDDLE_BIN;
  const uint64_t excess = (2 * distance + 1) << (DROPPED_BITS - 1);
  const double magnitude = (double_bits){.bits = (double_bits){1}.bits + excess}.value - 1;
  return bin < MIDDLE_BIN ? -magnitude : magnitude;
}

void vi_build_histogram(const vi_context *cx, const double *z_scores, size_t count, vi_histogram *histogram) {
  *histogram = (vi_histogram){};
  double *counts = histogram->counts;
#pragma omp parallel for reduction(+ : counts[ : VI_HISTOGRAM_BINS]) if (count > 20000)
  for (size_t i = 0; i < count; i++)
    counts[find_bin(z_scores[i])]++;
  vi_allreduce_sum(cx, counts, VI_HISTOGRAM_BINS);
  for (size_t bin = 0; bin < VI_HISTOGRAM_BINS; bin++) {
    if (counts[bin] == 0)
      continue;
    const size_t index = histogram->bin_count++;
    counts[index] = counts[bin];
    histogram->centres[index] = compute_bin_centre(bin);
    histogram->total += counts[index];
    histogram->max_magnitude = fmax(histogram->max_magnitude, fabs(histogram->centres[index]));
  }
}

/* The location follows the free hyperparameters in theta. */
typedef struct {
  const vi_histogram *histogram;
  vi_noise noise;
  vi_hyperparameter_list list;
  vi_factor factor;
  vi_parameters parameters;
} histogram_fit;

static double compute_log_likelihood(histogram_fit *fit, const vi_theta *theta) {
  const vi_histogram *histogram = fit->histogram;
  const vi_hyperparameter_values values = vi_compute_values(&fit->noise, &fit->list, theta);
  vi_set_likelihood_values(&fit->factor, &values, &fit->parameters);
  double sum = 0;
  for (size_t first = 0; first < histogram->bin_count; first += VI_ROW_BATCH) {
    const vi_factor_rows rows = vi_select_batch(&fit->factor, &fit->parameters, first, histogram->bin_count);
    double residuals[VI_ROW_BATCH], log_density[VI_ROW_BATCH];
    for (size_t i = 0; i < rows.count; i++)
      residuals[i] = histogram->centres[first + i] - theta->at[fit->list.free_count];
    fit->factor.ops->compute_log_density(rows, residuals, nullptr, log_density);
    sum += vi_dot(histogram->counts + first, log_density, rows.count);
  }
  return sum;
}

/* Each coordinate's step grows while it gains, and otherwise shrinks and reverses. The order is the scale,
 * the location, and the shape. */
static double maximise(histogram_fit *fit, vi_theta *theta) {
  const size_t count = fit->list.free_count + 1;
  double steps[VI_MAX_HYPERPARAMETERS] = {};
  for (size_t k = 0; k < count; k++)
    steps[k] = k == vi_find_coordinate(&fit->list, VI_SLOT(nu)) && k + 1 < count ? 0.6 : 0.3;
  double best = compute_log_likelihood(fit, theta);
  for (size_t trial_index = 0; trial_index < SEARCH_ROUNDS * count; trial_index++) {
    const size_t k = (trial_index + count - 2) % count;
    vi_theta trial = *theta;
    trial.at[k] = fmax(trial.at[k] + steps[k], -12);
    if (k < fit->list.free_count)
      trial.at[k] =
          fmin(fmax(trial.at[k], vi_get_free(&fit->list, k)->low), vi_get_free(&fit->list, k)->high);
    const double value = compute_log_likelihood(fit, &trial);
    steps[k] *= value > best ? 1.5 : -0.6;
    if (value > best) {
      best = value;
      *theta = trial;
    }
  }
  return best;
}

double vi_fit_histogram(const vi_histogram *histogram, const vi_settings *settings, vi_noise_choice family,
                        vi_hyperparameter_values *values) {
  const vi_hyperpriors flat = {.tau = NAN, .lambda = NAN, .eta = NAN};
  const vi_noise_groups one_group = {.count = 1};
  histogram_fit fit = {.histogram = histogram,
                       .noise = vi_make_noise_model(settings, &flat, 0, &one_group, family, false)};
  fit.noise.shape.centre = VI_CENTRE_MODE;
  fit.factor = vi_make_likelihood_factor(&fit.noise, &one_group);
  vi_list_hyperparameters(&fit.noise, &fit.list);
  const int first_sign = vi_is_free(&fit.list, VI_SLOT(alpha)) ? -1 : 1;
  double best = -INFINITY;
  for (int sign = first_sign; sign <= 1; sign += 2) {
    const vi_hyperparameter_values start = {.lambda = 1, .nu = 4, .alpha = sign, .sigma = {1}};
    vi_theta theta = vi_compute_theta(&fit.noise, &fit.list, &start);
    const double value = maximise(&fit, &theta);
    if (sign == first_sign || value > best) {
      best = value;
      *values = vi_compute_values(&fit.noise, &fit.list, &theta);
    }
  }
  return best;
}
