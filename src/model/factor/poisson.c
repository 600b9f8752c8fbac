/* The Poisson likelihood, as a factor on the rate. With the gain g and the read noise s, a datum d has
 *
 *   count = d / g + (s / g)^2,   rate = (H x + background) / g + (s / g)^2 = count - r / g,
 *   t(r) = rate^count exp(-rate) / (g Gamma(count + 1))   for rate >= 0.
 *
 * The shift by (s / g)^2 gives the datum the mean and the variance that read noise would. Tilted moments have
 * a closed form for a count of zero, and otherwise come from Gauss-Legendre quadrature in sqrt(rate). */
#include "model/factor/likelihood.h"

#include "base/vector_math.h"
#include "stats/distributions.h"

static constexpr int NODE_COUNT = 32;

/* Below this ratio of sd to mode, Laplace's method with a skewness correction is accurate to 1e-3. */
static constexpr double NARROW_RATIO = 0.03;

/* The quadrature covers the rates whose log density is within 6^2 / 2 of the mode's. */
static constexpr double RANGE_SDS = 6;

typedef struct {
  double gain;
  bool is_rate_bounded;  /* the bounds on x already keep every rate at or above 0 */
  double *shifted_count; /* the rate at a residual of zero, which read noise can make negative */
  double *log_peak;      /* log t at rate = count */
  double nodes[NODE_COUNT], weights[NODE_COUNT]; /* on [0, 1] */
} constants;

typedef struct {
  double count, shifted_count, log_peak, gain;
} datum;

static datum get_datum(vi_factor_rows rows, size_t i) {
  const constants *all = rows.factor->constants;
  const double shifted_count = all->shifted_count[rows.first + i];
  return (datum){.count = fmax(shifted_count, 0),
                 .shifted_count = shifted_count,
                 .log_peak = all->log_peak[rows.first + i],
                 .gain = all->gain};
}

static double compute_rate(datum d, double residual) { return d.shifted_count - residual / d.gain; }

static double compute_half_deviance(double count, double rate) {
  if (!(rate >= 0))
    return INFINITY;
  return count > 0 ? rate - count - count * log(rate / count) : rate;
}

static void compute_log_density(vi_factor_rows rows, const double *residual, const double *,
                                double *log_density) {
  for (size_t i = 0; i < rows.count; i++) {
    const datum d = get_datum(rows, i);
    log_density[i] = d.log_peak - compute_half_deviance(d.count, compute_rate(d, residual[i]));
  }
}

static void compute_gradient(vi_factor_rows rows, const double *residual, double *gradient) {
  for (size_t i = 0; i < rows.count; i++) {
    const datum d = get_datum(rows, i);
    gradient[i] = (d.count > 0 ? 1 - d.count / compute_rate(d, residual[i]) : 1) / d.gain;
  }
}

static vi_interval get_support(vi_factor_rows row) {
  const datum d = get_datum(row, 0);
  return (vi_interval){.low = -INFINITY, .high = d.shifted_count * d.gain};
}

/* The moments of the likelihood itself, a Gamma(count + 1) density in the rate. */
static void initialise_sites(vi_factor_rows rows, vi_site_arrays sites) {
  for (size_t i = 0; i < rows.count; i++) {
    const datum d = get_datum(rows, i);
    sites.precision[i] = 1 / ((d.count + 1) * d.gain * d.gain);
    sites.shift[i] = sites.precision[i] * (d.shifted_count - d.count - 1) * d.gain;
  }
}

/* A residual over this scale is the signed root of the deviance, which is nearly normal at low counts too. */
static double get_scale(vi_factor_rows row, double residual) {
  const datum d = get_datum(row, 0);
  const double rate = fmax(compute_rate(d, residual), 1e-9);
  const double deviance = 2 * compute_half_deviance(d.count, rate);
  return d.gain * (deviance > 1e-6 ? fabs(rate - d.count) / sqrt(deviance) : sqrt(rate));
}

/* The functions from here to tilt_rate work in the rate, and leave out log_peak. */
static double compute_log_tilted(double count, vi_cavity cavity, double rate) {
  return -compute_half_deviance(count, rate) - vi_square(rate - cavity.mean) / (2 * cavity.variance);
}

/* The log density is concave, so Newton's method converges from above after its first step. */
static double find_upper_limit(double count, vi_cavity cavity, double mode, double sd) {
  const double target = compute_log_tilted(count, cavity, mode) - RANGE_SDS * RANGE_SDS / 2;
  double rate = mode + RANGE_SDS * sd;
  for (int step = 0; step < 3; step++) {
    const double slope = count / rate - 1 - (rate - cavity.mean) / cavity.variance;
    rate -= (compute_log_tilted(count, cavity, rate) - target) / slope;
  }
  return rate;
}

VI_VECTORISED static vi_moments integrate_tilted(const constants *rule, double count, vi_cavity cavity,
                                                 double mode, double sd) {
  const double low = sqrt(fmax(mode - RANGE_SDS * sd, 0));
  const double width = sqrt(find_upper_limit(count, cavity, mode, sd)) - low;
  const double half_precision = 0.5 / cavity.variance;
  const double linear_term = 1 + (mode - cavity.mean) / cavity.variance;
  double mass = 0, first_moment = 0, second_moment = 0;
#pragma omp simd reduction(+ : mass, first_moment, second_moment)
  for (size_t j = 0; j < NODE_COUNT; j++) {
    const double root = low + width * rule->nodes[j];
    const double offset = root * root - mode;
    const double log_ratio =
        count * log(root * root / mode) - offset * (linear_term + half_precision * offset);
    const double weight = rule->weights[j] * root * exp(log_ratio);
    mass += weight;
    first_moment += weight * offset;
    second_moment += weight * offset * offset;
  }
  const double mean_offset = first_moment / mass;
  return (vi_moments){.log_normaliser = compute_log_tilted(count, cavity, mode) +
                                        log(2 * width * mass / sqrt(2 * M_PI * cavity.variance)),
                      .mean = mode + mean_offset,
                      .variance = second_moment / mass - mean_offset * mean_offset};
}

/* exp(-rate) moves the cavity's mean down by its variance, and the support truncates it. Expectation
 * propagation counts a redundant truncation again and underestimates the variance, so one is omitted. */
static vi_matched_site tilt_zero_count(const constants *all, vi_cavity cavity) {
  if (all->is_rate_bounded)
    return (vi_matched_site){.log_normaliser = cavity.variance / 2 - cavity.mean, .shift = -1};
  vi_cavity shifted = cavity;
  shifted.mean -= cavity.variance;
  vi_matched_site tilted =
      vi_convert_moments(shifted, vi_compute_truncated_moments(shifted.mean, shifted.variance, 0, INFINITY));
  tilted.log_normaliser += cavity.variance / 2 - cavity.mean;
  tilted.shift -= 1;
  return tilted;
}

static vi_matched_site tilt_rate(const constants *rule, double count, vi_cavity cavity) {
  if (!(cavity.variance > 0)) /* A row of H that is zero has a constant rate. */
    return (vi_matched_site){.log_normaliser = -compute_half_deviance(count, cavity.mean)};
  if (count == 0)
    return tilt_zero_count(rule, cavity);
  /* The mode is the positive root of rate^2 - b rate - count * variance. */
  const double b = cavity.mean - cavity.variance;
  const double root = sqrt(b * b + 4 * count * cavity.variance);
  const double mode = b >= 0 ? (b + root) / 2 : 2 * count * cavity.variance / (root - b);
  const double curvature = count / (mode * mode);
  const double variance = cavity.variance / (1 + curvature * cavity.variance);
  if (variance > vi_square(NARROW_RATIO * mode))
    return vi_convert_moments(cavity, integrate_tilted(rule, count, cavity, mode, sqrt(variance)));
  const double slope = count / mode - 1;
  const double log_cavity = -(slope * slope * cavity.variance + log1p(curvature * cavity.variance)) / 2;
  return (vi_matched_site){.log_normaliser = log_cavity - compute_half_deviance(count, mode),
                           .shift = slope + curvature * (variance / mode + mode - cavity.approximate_mean),
                           .precision = curvature};
}

static void tilt(vi_factor_rows rows, const vi_tilted_quadrature *, const vi_cavity *cavities,
                 vi_matched_site *tilts) {
  for (size_t i = 0; i < rows.count; i++) {
    const datum d = get_datum(rows, i);
    const vi_cavity cavity = {.mean = compute_rate(d, cavities[i].mean),
                              .variance = cavities[i].variance / (d.gain * d.gain),
                              .approximate_mean = compute_rate(d, cavities[i].approximate_mean)};
    const vi_matched_site tilted = tilt_rate(rows.factor->constants, d.count, cavity);
    tilts[i] = (vi_matched_site){.log_normaliser = tilted.log_normaliser + d.log_peak,
                                 .shift = -tilted.shift / d.gain,
                                 .precision = tilted.precision / (d.gain * d.gain)};
  }
}

/* The nodes are the roots of a Legendre polynomial, which Newton's method finds from its recurrence. */
static void fill_gauss_legendre(constants *rule) {
  for (size_t j = 0; j < NODE_COUNT; j++) {
    double x = cos(M_PI * ((double)j + 0.75) / (NODE_COUNT + 0.5));
    double derivative = 1;
    for (int step = 0; step < 5; step++) {
      double value = 1, previous = 0;
      for (int degree = 1; degree <= NODE_COUNT; degree++) {
        const double next = ((2 * degree - 1) * x * value - (degree - 1) * previous) / degree;
        previous = value;
        value = next;
      }
      derivative = NODE_COUNT * (previous - x * value) / (1 - x * x);
      x -= value / derivative;
    }
    rule->nodes[j] = (1 + x) / 2;
    rule->weights[j] = 1 / ((1 - x * x) * derivative * derivative);
  }
}

/* Data in other units would silently get the wrong variance, so fractions need a stated gain. */
static const char *find_invalid_count(const vi_settings *settings, double value, bool is_zero_row) {
  if (settings->read_noise > 0)
    return nullptr;
  if (is_zero_row && value > 0 && settings->background == 0)
    return "that row of H is zero, so its rate is 0; give --background, or mark the datum as missing";
  if (value < -1e-9 * settings->background)
    return "counts are not negative; give --read-noise, or --background in place of subtracting it";
  if (isnan(settings->gain) && fabs(value - round(value)) > 1e-6)
    return "counts are whole numbers; give --gain, the value of one count";
  return nullptr;
}

vi_status vi_check_count(vi_context *cx, const vi_settings *settings, double value, bool is_zero_row,
                         size_t row_number) {
  const char *problem = find_invalid_count(settings, value, is_zero_row);
  if (problem)
    return VI_INPUT_ERROR(cx, "--noise poisson: the datum in row %zu is %g, but %s", row_number, value,
                          problem);
  return VI_OK;
}

static vi_status bind_data(vi_context *cx, vi_pool *pool, const vi_observations *observations,
                           const void **bound_constants, double *typical_sd) {
  const vi_settings *settings = observations->settings;
  const size_t row_count = observations->whitening->rows;
  constants *all = VI_NEW(pool, constants, 1);
  double *columns = vi_allocate_doubles(pool, 2 * row_count);
  VI_TRY(vi_check_allocation(cx, pool));
  *all = (constants){.gain = isnan(settings->gain) ? 1 : settings->gain,
                     .is_rate_bounded = observations->has_nonneg_image,
                     .shifted_count = columns,
                     .log_peak = columns + row_count};
  fill_gauss_legendre(all);
  double sums[] = {0, (double)row_count};
  for (size_t i = 0; i < row_count; i++) {
    const size_t row = vi_get_source_row(observations->whitening, i);
    const double value = VI_AT(observations->values, row, 0) + settings->background;
    const size_t row_index =
        observations->row_number ? observations->row_number[row] : observations->first_row + row;
    VI_TRY(vi_check_count(cx, settings, value, observations->random_image[row] == 0, row_index + 1));
    all->shifted_count[i] = value / all->gain + vi_square(settings->read_noise / all->gain);
    const double count = fmax(all->shifted_count[i], 0);
    all->log_peak[i] = (count > 0 ? count * (log(count) - 1) : 0) - vi_log_gamma(count + 1) - log(all->gain);
    sums[0] += count;
  }
  vi_allreduce_sum(cx, sums, 2);
  *typical_sd = all->gain * sqrt((sums[0] + 1) / sums[1]);
  *bound_constants = all;
  return VI_OK;
}

static const vi_factor_ops FACTOR = {.traits = VI_LOG_CONCAVE,
                                     .compute_log_density = compute_log_density,
                                     .compute_gradient = compute_gradient,
                                     .get_support = get_support,
                                     .initialise_sites = initialise_sites,
                                     .tilt = tilt,
                                     .get_scale = get_scale};

const vi_likelihood vi_poisson_likelihood = {
    .name = "poisson", .description = "Poisson", .factor = &FACTOR, .complexity = 1, .bind_data = bind_data};
