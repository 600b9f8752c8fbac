/* Moments of truncated normals through the Mills ratio M(a) = (1 - Phi(a)) / phi(a). For a standard normal Z,
 *
 *   E[Z | Z > a] = 1 / M(a),   var(Z | Z > a) = 1 - (1 / M(a)) (1 / M(a) - a).
 *
 * For large a these differences cancel, and Laplace's continued fraction for M gives them directly. */
#include "stats/truncated_normal.h"

#include "base/context.h"
#include <math.h>

static constexpr double LOG_SQRT_TWO_PI = 0.91893853320467274;

/* The normal probability beyond this many standard deviations is below the machine epsilon. */
static constexpr double NEGLIGIBLE_TAIL_Z = 8;

/* A standard normal Z, conditional on Z > a. */
typedef struct {
  double log_mills_ratio;
  double mean_excess; /* E[Z - a] */
  double variance;
} normal_tail;

static int count_continued_fraction_terms(double a) {
  if (a < 8)
    return 30;
  return a < 25 ? 12 : 6;
}

static normal_tail compute_upper_tail(double a) {
  if (a < 4) {
    const double log_mills_ratio = log(erfc(a * M_SQRT1_2) / 2) + a * a / 2 + LOG_SQRT_TWO_PI;
    const double hazard = exp(-log_mills_ratio);
    return (normal_tail){
        .log_mills_ratio = log_mills_ratio, .mean_excess = hazard - a, .variance = 1 - hazard * (hazard - a)};
  }
  double fraction = 0; /* 2 / (a + 3 / (a + ...)) */
  for (int k = count_continued_fraction_terms(a); k >= 2; k--)
    fraction = k / (a + fraction);
  const double mean_excess = 1 / (a + fraction);
  return (normal_tail){.log_mills_ratio = -log(a + mean_excess),
                       .mean_excess = mean_excess,
                       .variance = mean_excess * (fraction - mean_excess)};
}

/* Returns log P(Z > b | Z > a). */
static double compute_log_tail_ratio(double a, normal_tail tail_a, double b, normal_tail tail_b) {
  if (a < -NEGLIGIBLE_TAIL_Z)
    return tail_b.log_mills_ratio - b * b / 2 - LOG_SQRT_TWO_PI;
  return tail_b.log_mills_ratio - tail_a.log_mills_ratio - (b - a) * (b + a) / 2;
}

/* The moments of Z - a, for a standard normal Z truncated to [a, b], where a + b >= 0. */
static vi_moments compute_standard_moments(double a, double b) {
  const double width = b - a;
  const double midpoint = a + width / 2;
  const bool is_nearly_uniform = width * (1 + fabs(midpoint)) < 0.02;
  if (is_nearly_uniform)
    return (vi_moments){.log_normaliser = log(width) - midpoint * midpoint / 2 - LOG_SQRT_TWO_PI,
                        .mean = width / 2 - midpoint * width * width / 12,
                        .variance = width * width / 12};
  const normal_tail tail_a = compute_upper_tail(a);
  const double log_tail_probability = tail_a.log_mills_ratio - a * a / 2 - LOG_SQRT_TWO_PI;
  if (isinf(b))
    return (vi_moments){
        .log_normaliser = log_tail_probability, .mean = tail_a.mean_excess, .variance = tail_a.variance};
  /* The tail above a is a mixture of the interval and, with probability p, the tail above b. */
  const normal_tail tail_b = compute_upper_tail(b);
  const double p = exp(compute_log_tail_ratio(a, tail_a, b, tail_b));
  const double mean_difference = width + tail_b.mean_excess - tail_a.mean_excess;
  const double between_variance = p * mean_difference * mean_difference / (1 - p);
  return (vi_moments){.log_normaliser = log_tail_probability + log1p(-p),
                      .mean = tail_a.mean_excess - p * mean_difference / (1 - p),
                      .variance = (tail_a.variance - p * tail_b.variance - between_variance) / (1 - p)};
}

vi_moments vi_compute_truncated_moments(double mean, double variance, double lower, double upper) {
  const double sd = sqrt(variance);
  const double a = (lower - mean) / sd;
  const double b = (upper - mean) / sd;
  if (a < -NEGLIGIBLE_TAIL_Z && b > NEGLIGIBLE_TAIL_Z)
    return (vi_moments){.log_normaliser = 0, .mean = mean, .variance = variance};
  const bool is_reflected = a + b < 0;
  const vi_moments standard =
      is_reflected ? compute_standard_moments(-b, -a) : compute_standard_moments(a, b);
  return (vi_moments){.log_normaliser = standard.log_normaliser,
                      .mean = is_reflected ? upper - sd * standard.mean : lower + sd * standard.mean,
                      .variance = variance * standard.variance};
}

/* The distribution is a mixture of two shifted normals, truncated to x > 0 and to x < 0. */
vi_moments vi_compute_laplace_tilted_moments(double mean, double variance, double rate) {
  const double sd = sqrt(variance);
  const double z = mean / sd;
  const double shift = rate * sd;
  if (fabs(z) - shift > NEGLIGIBLE_TAIL_Z)
    return (vi_moments){.log_normaliser = shift * (shift / 2 - fabs(z)),
                        .mean = mean - copysign(rate * variance, mean),
                        .variance = variance};
  const normal_tail positive = compute_upper_tail(shift - z);
  const normal_tail negative = compute_upper_tail(shift + z);
  const double max_log_weight = fmax(positive.log_mills_ratio, negative.log_mills_ratio);
  const double weight_sum =
      exp(positive.log_mills_ratio - max_log_weight) + exp(negative.log_mills_ratio - max_log_weight);
  const double p = exp(positive.log_mills_ratio - max_log_weight) / weight_sum; /* P(x > 0) */
  const double mean_difference = positive.mean_excess + negative.mean_excess;
  const double standard_variance =
      p * positive.variance + (1 - p) * (negative.variance + p * mean_difference * mean_difference);
  return (vi_moments){.log_normaliser = max_log_weight + log(weight_sum) - z * z / 2 - LOG_SQRT_TWO_PI,
                      .mean = sd * (p * mean_difference - negative.mean_excess),
                      .variance = variance * standard_variance};
}

/* The standardised interval [a, b] is reflected if necessary, so that a + b >= 0. */
static double compute_truncated_cdf(double mean, double variance, double lower, double upper, double x,
                                    double *density) {
  const double sd = sqrt(variance);
  const bool is_reflected = lower - mean + upper - mean < 0;
  const double sign = is_reflected ? -1 : 1;
  const double a = fmax(sign * ((is_reflected ? upper : lower) - mean) / sd, -40);
  const double b = sign * ((is_reflected ? lower : upper) - mean) / sd;
  const double z = fmax(sign * (x - mean) / sd, a);
  const normal_tail tail_a = compute_upper_tail(a);
  const normal_tail tail_z = compute_upper_tail(z);
  /* Both probabilities are conditional on Z > a. */
  const double interval_probability =
      isinf(b) ? 1 : -expm1(compute_log_tail_ratio(a, tail_a, b, compute_upper_tail(b)));
  const double log_survival = compute_log_tail_ratio(a, tail_a, z, tail_z);
  *density = exp(log_survival - tail_z.log_mills_ratio) / (interval_probability * sd);
  const double cdf = -expm1(log_survival) / interval_probability;
  return is_reflected ? 1 - cdf : cdf;
}

/* Newton's method with a bisection safeguard. */
double vi_truncated_mixture_quantile(const vi_truncated_mixture *mixture, double probability,
                                     double initial_guess, double approximate_sd) {
  constexpr int MAX_ITERATIONS = 60;
  const double tolerance = 2e-3 * fmin(probability, 1 - probability);
  double lower = fmax(mixture->lower, initial_guess - 100 * approximate_sd);
  double upper = fmin(mixture->upper, initial_guess + 100 * approximate_sd);
  double x = fmin(fmax(initial_guess, lower), upper);
  for (int iteration = 0; iteration < MAX_ITERATIONS && lower < upper; iteration++) {
    double residual = -probability;
    double density = 0;
    for (size_t g = 0; g < mixture->count; g++) {
      double component_density;
      const double cdf = compute_truncated_cdf(mixture->mean[g], mixture->variance[g], mixture->lower,
                                               mixture->upper, x, &component_density);
      residual += mixture->weight[g] * cdf;
      density += mixture->weight[g] * component_density;
    }
    const double next = x - residual / density;
    if (residual > 0)
      upper = x;
    else
      lower = x;
    x = next >= lower && next <= upper ? next : (lower + upper) / 2;
    if (fabs(residual) < tolerance && x == next)
      break;
  }
  return x;
}
