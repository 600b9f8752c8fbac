/* A model of the data's power spectrum: |H|^2 times a non-negative sum of scene spectra, plus noise. The
 * periodogram is averaged in bins of the frequency's magnitude and of |H|^2. */
#include "infer/image/noise_detection.h"

#include <string.h>

static constexpr size_t RADIUS_BIN_COUNT = 48;
static constexpr size_t POWER_BIN_COUNT = 16;
static constexpr size_t MAX_BIN_COUNT = RADIUS_BIN_COUNT * POWER_BIN_COUNT;
static constexpr size_t MAX_SAMPLED_FREQUENCIES = 30'000;

/* Stationary noise keeps at least this white fraction of its peak, so that the exterior converges. */
static constexpr double MIN_WHITE_FRACTION = 0.003;

typedef struct {
  size_t count;
  double weight[MAX_BIN_COUNT]; /* the number of frequencies */
  double periodogram[MAX_BIN_COUNT], power[MAX_BIN_COUNT], squared_frequency[MAX_BIN_COUNT];
} binned_spectrum;

static double get_taper(size_t index, size_t length) {
  return vi_square(sin(M_PI * ((double)index + 0.5) / (double)length));
}

/* Applies a Hann window, scaled so that white noise of variance 1 has a periodogram of 1. */
static void taper_data(const vi_image_problem *problem, float *window, float *field) {
  const vi_lattice *lattice = &problem->lattice;
  const size_t *shape = lattice->image.length;
  double energy = 0, total_weight = 0, total = 0;
  for (size_t i = 0; i < shape[2]; i++) {
    window[i] = (float)get_taper(i, shape[2]);
    energy += vi_square(window[i]);
  }
  for (size_t line = 0; line < vi_count_image_lines(lattice); line++) {
    const float factor = (float)(get_taper(line / shape[1], shape[0]) * get_taper(line % shape[1], shape[1]));
    const size_t first = vi_get_lattice_line(lattice, line) * lattice->fft.stride;
    total_weight += vi_square(factor);
    for (size_t i = 0; i < shape[2]; i++)
      field[first + i] = factor * window[i] * problem->data[first + i];
  }
  total = 1 / sqrt(energy * total_weight);
  VI_FOR_EACH(i, lattice->fft.size, field[i] *= (float)total);
}

/* The window spreads each frequency over its neighbours, which fills the zeros of |H|^2. */
static double compute_tapered_power(const vi_image_problem *problem, const size_t neighbours[2][2],
                                    size_t line, size_t k) {
  const vi_lattice *lattice = &problem->lattice;
  const size_t width = lattice->fft.stride / 2;
  const float *power = problem->power;
  const double centre = power[line * width + k];
  double sum = centre;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const size_t length = lattice->fft.extents.length[axis];
    const double variance = vi_square((double)length / (double)lattice->image.length[axis]) / 3;
    const bool is_inner = k > 0 && k < length / 2;
    if (axis + 1 < VI_MAX_AXES)
      sum += variance / 2 *
             (power[neighbours[axis][0] * width + k] + power[neighbours[axis][1] * width + k] - 2 * centre);
    else if (is_inner)
      sum += variance / 2 * (power[line * width + k - 1] + power[line * width + k + 1] - 2 * centre);
  }
  return fmax(sum, centre / 4);
}

static void add_line_to_bins(const vi_image_problem *problem, const float *spectrum, size_t line, size_t step,
                             binned_spectrum *bins) {
  const vi_lattice *lattice = &problem->lattice;
  const size_t *length = lattice->fft.extents.length;
  const double line_frequency = vi_get_squared_line_frequency(lattice, line);
  const double bins_per_radius = RADIUS_BIN_COUNT / (M_PI * sqrt((double)lattice->axis_count) + 0.01);
  size_t neighbours[2][2];
  for (size_t k = 0; k < 4; k++)
    neighbours[k / 2][k % 2] = vi_get_adjacent_line(lattice, line, k / 2, k % 2);
  for (size_t k = line % step; 2 * k <= length[2]; k += step) {
    const double last_frequency = 2 * M_PI * (double)k / (double)length[2];
    const double squared_frequency = line_frequency + vi_square(last_frequency);
    const double power = compute_tapered_power(problem, neighbours, line, k);
    const size_t power_bin =
        vi_min((size_t)(-ilogb(fmin(fmax(power, 1e-30), 1)) * 2 / 3), POWER_BIN_COUNT - 1);
    const size_t bin = (size_t)(sqrt(squared_frequency) * bins_per_radius) * POWER_BIN_COUNT + power_bin;
    const float *value = spectrum + line * lattice->fft.stride + 2 * k;
    bins->weight[bin]++;
    bins->periodogram[bin] += vi_square(value[0]) + vi_square(value[1]);
    bins->power[bin] += power;
    bins->squared_frequency[bin] += squared_frequency;
  }
}

/* The lowest frequencies are left out, because the window leaks the image's mean into them. */
static void average_bins(const vi_lattice *lattice, binned_spectrum *bins) {
  double min_frequency = 0;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++)
    if (lattice->image.length[axis] > 1)
      min_frequency = fmax(min_frequency, fmin(4 * M_PI / (double)lattice->image.length[axis], 1));
  for (size_t bin = 0; bin < MAX_BIN_COUNT; bin++) {
    const double weight = bins->weight[bin];
    if (!(bins->squared_frequency[bin] > weight * vi_square(min_frequency)))
      continue;
    const size_t kept = bins->count++;
    bins->weight[kept] = weight;
    bins->periodogram[kept] = bins->periodogram[bin] / weight + VI_MIN_IMAGE_VARIANCE;
    bins->power[kept] = bins->power[bin] / weight;
    bins->squared_frequency[kept] = bins->squared_frequency[bin] / weight;
  }
}

/* The terms of the model. The scene's spectra follow the two of the noise. */
enum { WHITE, COLOUR, GRADIENT_SCENE, TERM_COUNT = GRADIENT_SCENE + 6 };

typedef struct {
  double values[TERM_COUNT][MAX_BIN_COUNT];
} spectrum_terms;

static void fill_terms(const binned_spectrum *bins, spectrum_terms *terms) {
  for (size_t bin = 0; bin < bins->count; bin++) {
    const double k2 = bins->squared_frequency[bin];
    const double scenes[] = {1 / k2, 1 / (k2 * k2), 1, exp(-k2), exp(-4 * k2), exp(-16 * k2)};
    terms->values[WHITE][bin] = 1;
    for (size_t j = 0; j < VI_COUNT(scenes); j++)
      terms->values[GRADIENT_SCENE + j][bin] = bins->power[bin] * scenes[j];
  }
}

/* Multiplicative updates of the coefficients from `first` to `end` - 1. Returns the mean deviance. */
VI_VECTORISED static double fit_coefficients(const binned_spectrum *bins, const spectrum_terms *terms,
                                             size_t first, size_t end, double *coefficients) {
  constexpr size_t ITERATION_COUNT = 40;
  double model[MAX_BIN_COUNT], inverse[MAX_BIN_COUNT];
  for (size_t iteration = 0; iteration <= ITERATION_COUNT; iteration++) {
    memset(model, 0, bins->count * sizeof *model);
    for (size_t j = 0; j < TERM_COUNT; j++)
      for (size_t bin = 0; bin < bins->count; bin++)
        model[bin] += coefficients[j] * terms->values[j][bin];
    for (size_t bin = 0; bin < bins->count; bin++)
      inverse[bin] = 1 / model[bin];
    for (size_t j = first; j < end && iteration < ITERATION_COUNT; j++) {
      double observed = 0, expected = 1e-300;
#pragma omp simd reduction(+ : observed, expected)
      for (size_t bin = 0; bin < bins->count; bin++) {
        const double share = bins->weight[bin] * terms->values[j][bin] * inverse[bin];
        observed += share * bins->periodogram[bin] * inverse[bin];
        expected += share;
      }
      coefficients[j] *= fmax(observed / expected, 0.01);
    }
  }
  double deviance = 0, total_weight = 1e-300;
#pragma omp simd reduction(+ : deviance, total_weight)
  for (size_t bin = 0; bin < bins->count; bin++) {
    const double ratio = bins->periodogram[bin] * inverse[bin];
    deviance += bins->weight[bin] * (ratio - 1 - log(ratio));
    total_weight += bins->weight[bin];
  }
  return deviance / total_weight;
}

/* `colour_decay` is 0 for white noise. Each coefficient starts where its term first touches the data. */
static vi_spectrum_model fit_model(const binned_spectrum *bins, spectrum_terms *terms, double colour_decay) {
  double coefficients[TERM_COUNT];
  for (size_t bin = 0; bin < bins->count; bin++)
    terms->values[COLOUR][bin] = colour_decay > 0 ? exp(-colour_decay * bins->squared_frequency[bin]) : 0;
  for (size_t j = 0; j < TERM_COUNT; j++) {
    double max_ratio = 1e-30;
    for (size_t bin = 0; bin < bins->count; bin++)
      max_ratio = fmax(max_ratio, terms->values[j][bin] / bins->periodogram[bin]);
    coefficients[j] = 1 / max_ratio;
  }
  const double deviance = fit_coefficients(bins, terms, 0, TERM_COUNT, coefficients);
  const double colour = colour_decay > 0 ? coefficients[COLOUR] : 0;
  const double variance = fmax(coefficients[WHITE], MIN_WHITE_FRACTION * colour);
  coefficients[GRADIENT_SCENE] = fmax(coefficients[GRADIENT_SCENE], coefficients[WHITE]);
  memset(coefficients + GRADIENT_SCENE + 1, 0, (TERM_COUNT - GRADIENT_SCENE - 1) * sizeof *coefficients);
  fit_coefficients(bins, terms, GRADIENT_SCENE, GRADIENT_SCENE + 1, coefficients);
  return (vi_spectrum_model){.variance = fmin(fmax(variance, VI_MIN_IMAGE_VARIANCE), 1),
                             .colour = colour,
                             .colour_decay = colour_decay,
                             .gradient_variance =
                                 fmin(fmax(coefficients[GRADIENT_SCENE], VI_MIN_IMAGE_VARIANCE), 1),
                             .deviance = deviance};
}

vi_status vi_fit_periodogram(vi_context *cx, const vi_image_problem *problem, vi_spectrum_fit *fit) {
  VI_SCRATCH(scratch);
  const vi_lattice *lattice = &problem->lattice;
  float *spectrum = vi_allocate_field(&scratch, lattice);
  float *window = VI_NEW(&scratch, float, lattice->fft.stride);
  binned_spectrum *bins = VI_NEW(&scratch, binned_spectrum, 1);
  spectrum_terms *terms = VI_NEW(&scratch, spectrum_terms, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  taper_data(problem, window, spectrum);
  vi_apply_real_fft(&lattice->fft, spectrum);
  const size_t step = (lattice->fft.size / 2 / MAX_SAMPLED_FREQUENCIES) | 1;
  for (size_t line = 0; line < lattice->fft.line_count; line++)
    add_line_to_bins(problem, spectrum, line, step, bins);
  average_bins(lattice, bins);
  fill_terms(bins, terms);
  *fit = (vi_spectrum_fit){.white = fit_model(bins, terms, 0),
                           .stationary.deviance = INFINITY,
                           .frequency_count =
                               fmin((double)problem->observed_count / 2, MAX_SAMPLED_FREQUENCIES)};
  for (int power = 0; power < 10; power++) {
    const vi_spectrum_model model = fit_model(bins, terms, 0.08 * pow(1.4, power));
    if (model.deviance < fit->stationary.deviance)
      fit->stationary = model;
  }
  return VI_OK;
}
