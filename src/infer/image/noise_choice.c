/* Combines the user's noise settings with what the data show. */
#include "infer/image/channel_fit.h"

#include "infer/image/noise_detection.h"
#include "model/noise.h"

/* Smaller images are taken to have white Gaussian noise. */
static constexpr size_t MIN_TESTED_PIXELS = 256;
static constexpr size_t MIN_TESTED_LENGTH = 5;

/* A richer noise model needs this gain in log likelihood for each pixel or frequency, plus MIN_TOTAL_GAIN in
 * all. */
static constexpr double MIN_TREND_GAIN = 0.01;
static constexpr double MIN_COLOUR_GAIN = 0.03;
static constexpr double MIN_TOTAL_GAIN = 20;

/* Weaker correlated noise cannot be told from the leakage of the window. */
static constexpr double MIN_COLOUR = 1e-5;

/* Integers are counts if the Poisson model is within this of the best variance line. */
static constexpr double MAX_POISSON_LOSS = 0.01;

/* A periodogram whose deviance exceeds this, beyond that of chance, contradicts the psf. */
static constexpr double MAX_SPECTRUM_DEVIANCE = 0.1;
static constexpr double CHANCE_DEVIANCE = 600;

/* Interpolated pixels colour the periodogram, so correlation is sought only if few are missing. */
static constexpr double MIN_OBSERVED_FRACTION = 0.98;

static bool are_integers(const double *data, size_t count) {
  for (size_t i = 0; i < count; i++)
    if (!isnan(data[i]) && (fabs(data[i]) > 1e15 || data[i] != (double)(int64_t)data[i]))
      return false;
  return true;
}

static void set_declared_counts(const vi_settings *settings, vi_image_problem *problem) {
  const vi_units units = problem->data_units;
  const double gain = isnan(settings->gain) ? 1 : settings->gain;
  problem->noise.has_counts = problem->noise.is_fixed = true;
  problem->noise.variance = gain / units.scale;
  problem->noise.count_offset = (units.offset + vi_square(settings->read_noise) / gain) / units.scale;
}

static vi_status detect_counts(vi_context *cx, const vi_settings *settings, double quantum,
                               vi_image_problem *problem) {
  vi_variance_trend trend;
  VI_TRY(vi_measure_variance_trend(cx, problem, quantum, &trend));
  const double chance = MIN_TOTAL_GAIN / trend.sample_size;
  const bool has_trend = trend.line_advantage > MIN_TREND_GAIN + chance && trend.gain > 0;
  const bool is_non_negative = problem->data_units.offset >= problem->data_units.scale;
  if (quantum > 0 && is_non_negative && trend.poisson_advantage > trend.line_advantage - MAX_POISSON_LOSS) {
    set_declared_counts(settings, problem);
  } else if (has_trend) {
    problem->noise.has_counts = true;
    problem->noise.variance = trend.gain;
    problem->noise.count_offset = trend.count_offset;
  }
  return VI_OK;
}

static double compute_mean_variance_factor(const vi_image_problem *problem) {
  double sum = 0;
  for (size_t i = 0; i < problem->data_size; i++)
    sum += problem->weight[i] > 0 ? 1 / problem->weight[i] : 0;
  return sum / (double)problem->observed_count;
}

/* Without a psf, the sweeps start from noise of 3% of the data's range, and a scene that fills the range. */
static vi_spectrum_model guess_spectrum(const vi_image_problem *problem) {
  return (vi_spectrum_model){.variance = 1e-3,
                             .gradient_variance = problem->transfer ? 0.01 : 0.1 / problem->power[0]};
}

static vi_status choose_spectrum(vi_context *cx, const vi_settings *settings, bool allows_colour,
                                 vi_channel_fit *fit, vi_spectrum_model *model) {
  const vi_image_problem *problem = &fit->problem;
  vi_spectrum_fit spectra;
  VI_TRY(vi_fit_periodogram(cx, problem, &spectra));
  const bool is_complete =
      (double)problem->observed_count >= MIN_OBSERVED_FRACTION * (double)problem->row_count;
  const double gain = spectra.white.deviance - spectra.stationary.deviance;
  const bool is_coloured = spectra.stationary.colour > MIN_COLOUR &&
                           gain > MIN_COLOUR_GAIN + 4 * MIN_TOTAL_GAIN / spectra.frequency_count;
  const bool has_colour =
      settings->correlation == VI_CORRELATION_STATIONARY || (allows_colour && is_complete && is_coloured);
  *model = has_colour ? spectra.stationary : spectra.white;
  fit->has_spectrum_misfit =
      is_complete && model->deviance > MAX_SPECTRUM_DEVIANCE + CHANCE_DEVIANCE / spectra.frequency_count;
  return VI_OK;
}

vi_status vi_choose_image_noise(vi_context *cx, vi_pool *pool, const vi_settings *settings,
                                vi_image_arrays arrays, vi_channel_fit *fit) {
  vi_image_problem *problem = &fit->problem;
  vi_image_noise *noise = &problem->noise;
  const vi_noise_choice family = vi_get_noise_family(settings);
  const bool has_fixed_sigma = !isnan(settings->sigma) || settings->trust_sigma;
  const bool is_testable = problem->transfer && problem->observed_count >= MIN_TESTED_PIXELS &&
                           problem->lattice.image.length[2] >= MIN_TESTED_LENGTH;
  const bool is_automatic = is_testable && family == VI_NOISE_AUTO && !arrays.sigmas;
  const double quantum = are_integers(arrays.data, problem->row_count) ? 1 / problem->data_units.scale : 0;
  if (is_automatic)
    VI_TRY(vi_detect_impulses(cx, pool, problem, quantum));
  const bool seeks_colour = settings->correlation == VI_CORRELATION_AUTO ||
                            (settings->correlation == VI_CORRELATION_DEFAULT && is_automatic);
  const bool allows_colour =
      seeks_colour && !has_fixed_sigma && family != VI_NOISE_POISSON && !problem->map.ops;
  vi_spectrum_model spectrum = guess_spectrum(problem);
  if (is_testable)
    VI_TRY(choose_spectrum(cx, settings, allows_colour, fit, &spectrum));
  fit->gradient_variance = spectrum.gradient_variance;
  const double variance_factor = arrays.sigmas ? compute_mean_variance_factor(problem) : 1;
  noise->variance = spectrum.variance / variance_factor;
  noise->min_variance = VI_MIN_IMAGE_VARIANCE / variance_factor;
  noise->colour = spectrum.colour;
  noise->colour_decay = spectrum.colour_decay;
  noise->is_fixed = has_fixed_sigma || spectrum.colour > 0;
  if (has_fixed_sigma) {
    const double sigma = isnan(settings->sigma) ? 1 : settings->sigma;
    noise->variance =
        fmax(vi_square(arrays.sigmas ? sigma : sigma / problem->data_units.scale), noise->min_variance);
  }
  if (family == VI_NOISE_POISSON)
    set_declared_counts(settings, problem);
  const bool seeks_counts = is_automatic && !noise->is_fixed && settings->scale_model != VI_SCALE_NONE;
  return seeks_counts ? detect_counts(cx, settings, quantum, problem) : VI_OK;
}
