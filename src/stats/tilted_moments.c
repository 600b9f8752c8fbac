/* The normaliser, mean and variance of the tilted distribution
 *
 *   p(u) = N(u; cavity mean, cavity variance) f(u)^power / Z,   with f a skew-t density.
 *
 * If p is narrow compared with the local length scale of f, Laplace's method gives them. Otherwise they come
 * from the trapezoid rule in t = asinh(u / width), over a range that covers the cavity and the mode of f. */
#include "stats/tilted_moments.h"

#include "base/vector_math.h"
#include <string.h>

/* The spacing in t of the finest grid. */
static constexpr double MIN_STEP = 0.045;

/* The maximum spacing in t, as a multiple of the relative sd: the sd divided by the local length scale. */
static constexpr double MAX_STEP_PER_SD = 0.75;

/* Laplace's method is as accurate as the quadrature up to this relative sd. */
static constexpr double MAX_LAPLACE_SD = 0.06;

/* The moments are taken about the approximate mean. */
typedef struct {
  double log_sum, first_moment, second_moment;
} quadrature_sums;

static size_t get_level_size(int level) { return (size_t)VI_TILTED_NODE_COUNT >> level; }

static size_t get_level_offset(int level) { return 2 * (VI_TILTED_NODE_COUNT - get_level_size(level)); }

static bool is_gaussian(const vi_skew_t *distribution) {
  return isinf(distribution->nu) && distribution->alpha == 0;
}

/* Computes u at t = step * (first, first + 1, ...), and the log of f(u)^power du/dt there. */
VI_VECTORISED static void evaluate_nodes(const vi_tilted_quadrature *rule, double step, double first,
                                         size_t count, double *u, double *log_weight) {
  const double width = rule->width;
  const double power = rule->power;
#pragma omp simd
  for (int j = 0; j < (int)count; j++) {
    const double exp_t = exp(step * (first + j));
    u[j] = width * (exp_t - 1 / exp_t) / 2;
  }
  vi_compute_skew_t_lower_bounds(rule->distribution, u, nullptr, count, log_weight);
#pragma omp simd
  for (size_t j = 0; j < count; j++)
    log_weight[j] = power * log_weight[j] + log(width * width + u[j] * u[j]) / 2;
}

void vi_prepare_tilted_quadrature(vi_tilted_quadrature *rule, const vi_skew_t *distribution, double power) {
  const double nu = distribution->nu;
  rule->distribution = distribution;
  rule->power = power;
  rule->width = 1 / sqrt(1 / fmin(nu, 2) + vi_square(distribution->alpha) * (1 + 1 / nu) / 2);
  if (is_gaussian(distribution))
    return;
  evaluate_nodes(rule, MIN_STEP, -VI_TILTED_NODE_COUNT / 2.0, VI_TILTED_NODE_COUNT, rule->u,
                 rule->log_weight);
  for (int level = 1; level < VI_TILTED_LEVEL_COUNT; level++)
    for (size_t j = 0; j < get_level_size(level); j++) {
      rule->u[get_level_offset(level) + j] = rule->u[j << level];
      rule->log_weight[get_level_offset(level) + j] = rule->log_weight[j << level];
    }
}

/* Accurate to 0.01. The logarithm is the IEEE exponent plus a quadratic in the mantissa. */
VI_INLINE double approximate_asinh(double x) {
  const double argument = fabs(x) + sqrt(1 + x * x);
  int64_t bits;
  memcpy(&bits, &argument, sizeof bits);
  const double exponent = (double)((bits >> 52) - 1023);
  const double mantissa = (double)(bits & ((INT64_C(1) << 52) - 1)) * 0x1p-52;
  return copysign(M_LN2 * (exponent + mantissa * (1.3466 - 0.3466 * mantissa)), x);
}

/* The square of the distance from u over which log f is approximately quadratic. */
VI_INLINE double compute_squared_scale(const vi_tilted_quadrature *rule, double u) {
  return rule->width * rule->width + u * u;
}

/* log(x), by its Taylor series if x is close to 1. */
VI_INLINE double compute_log_near_one(double x) {
  const double d = x - 1;
  return fabs(d) < 0.01 ? d * (1 - d * (0.5 - d * (1.0 / 3 - d / 4))) : log(x);
}

/* Expands log f to second order at the tilted mode, which Newton's method finds. Returns false if the tilted
 * distribution is too wide for that, after improving the approximate moments in `cavity`. */
static bool match_by_laplace(const vi_tilted_quadrature *rule, vi_cavity *cavity, vi_jet jet,
                             vi_matched_site *site) {
  constexpr int MAX_ITERATIONS = 20;
  const bool is_exact = is_gaussian(rule->distribution);
  const double origin = cavity->approximate_mean;
  for (int iteration = 0; iteration < MAX_ITERATIONS; iteration++) {
    const double u = cavity->approximate_mean;
    const double squared_scale = is_exact ? INFINITY : compute_squared_scale(rule, u);
    const double precision = -rule->power * jet.second_derivative;
    const double gradient = rule->power * jet.first_derivative;
    const double offset = cavity->mean - u;
    const double variance_ratio = 1 + precision * cavity->variance; /* cavity over tilted */
    const double gradient_at_mean = gradient - precision * offset;
    if (variance_ratio < 0.5 ||
        cavity->variance > MAX_LAPLACE_SD * MAX_LAPLACE_SD * squared_scale * variance_ratio)
      return false;
    const double step = offset + cavity->variance * gradient_at_mean / variance_ratio;
    if (step * step < 0.01 * squared_scale) {
      const double value_at_mean = rule->power * jet.value + offset * (gradient - precision * offset / 2);
      const double quadratic_term = cavity->variance * gradient_at_mean * gradient_at_mean / variance_ratio;
      *site = (vi_matched_site){.log_normaliser = value_at_mean +
                                                  (quadratic_term - compute_log_near_one(variance_ratio)) / 2,
                                .shift = gradient + precision * (u - origin),
                                .precision = precision};
      return true;
    }
    cavity->approximate_mean += step;
    cavity->approximate_variance = cavity->variance / variance_ratio;
    vi_compute_skew_t_jets(rule->distribution, &cavity->approximate_mean, 1, &jet);
  }
  return false;
}

/* `count` is a multiple of VI_LANES. */
VI_INLINE quadrature_sums sum_nodes(const double *u, const double *log_weight, size_t count,
                                    vi_cavity cavity) {
  constexpr double MIN_LOG_TERM = -60; /* The vectorised exp is slow on arguments that underflow. */
  const double half_precision = 0.5 / cavity.variance;
  double log_term[VI_TILTED_NODE_COUNT];
  double max_log_term = -INFINITY;
#pragma omp simd reduction(max : max_log_term)
  for (size_t j = 0; j < count; j++) {
    log_term[j] = log_weight[j] - half_precision * vi_square(u[j] - cavity.mean);
    max_log_term = log_term[j] > max_log_term ? log_term[j] : max_log_term;
  }
  double sum = 0, first_sum = 0, second_sum = 0;
#pragma omp simd reduction(+ : sum, first_sum, second_sum)
  for (size_t j = 0; j < count; j++) {
    const double relative = log_term[j] - max_log_term;
    const double deviation = u[j] - cavity.approximate_mean;
    const double term = exp(relative > MIN_LOG_TERM ? relative : MIN_LOG_TERM);
    sum += term;
    first_sum += term * deviation;
    second_sum += term * deviation * deviation;
  }
  return (quadrature_sums){
      .log_sum = max_log_term + log(sum), .first_moment = first_sum / sum, .second_moment = second_sum / sum};
}

/* Finds the range of t that covers the cavity, the approximate tilted distribution and, unless its
 * contribution is negligible, the mode of f. */
VI_INLINE void find_integration_range(const vi_tilted_quadrature *rule, vi_cavity cavity, double *lower_t,
                                      double *upper_t) {
  const double cavity_radius = 5.5 * sqrt(cavity.variance);
  const double tilted_radius = 5 * sqrt(cavity.approximate_variance);
  const double distance = fabs(cavity.mean);
  const double nu = rule->distribution->nu;
  double lower = fmin(cavity.mean - cavity_radius, cavity.approximate_mean - tilted_radius);
  double upper = fmax(cavity.mean + cavity_radius, cavity.approximate_mean + tilted_radius);
  double log_density_decrease = INFINITY; /* a bound on log f(0) - log f(cavity.mean) */
  if (!isinf(nu))
    log_density_decrease = (nu + 1) * (approximate_asinh(distance / sqrt(nu)) +
                                       approximate_asinh(fabs(rule->distribution->alpha)));
  if (distance * distance < 2 * cavity.variance * (rule->power * log_density_decrease + 12)) {
    const double mode_radius = fmin(4, cavity_radius);
    lower = fmin(lower, -mode_radius);
    upper = fmax(upper, mode_radius);
  }
  *lower_t = approximate_asinh(lower / rule->width);
  *upper_t = approximate_asinh(upper / rule->width);
}

/* The site is centred at `origin`. */
VI_VECTORISED static vi_matched_site match_by_quadrature(const vi_tilted_quadrature *rule, vi_cavity cavity,
                                                         double origin) {
  const double relative_variance =
      fmin(cavity.variance / compute_squared_scale(rule, cavity.mean),
           cavity.approximate_variance / compute_squared_scale(rule, cavity.approximate_mean));
  double lower, upper;
  find_integration_range(rule, cavity, &lower, &upper);

  /* Take the coarsest level that resolves both distributions, or a coarser one if the range needs it. */
  int level = 0;
  double step = MIN_STEP;
  for (;; level++) {
    const bool can_coarsen =
        level + 1 < VI_TILTED_LEVEL_COUNT && 4 * step * step < vi_square(MAX_STEP_PER_SD) * relative_variance;
    const bool must_coarsen = upper - lower > step * (VI_TILTED_NODE_COUNT - 2 * VI_LANES);
    if (!can_coarsen && !must_coarsen)
      break;
    step *= 2;
  }

  const double first = floor(lower / step);
  const size_t count = ((size_t)(upper / step - first) + 1 + VI_LANES) / VI_LANES * VI_LANES;
  const double half_level_size = level < VI_TILTED_LEVEL_COUNT ? (double)get_level_size(level) / 2 : 0;
  const bool is_tabulated = first >= -half_level_size && first + (double)count <= half_level_size;
  quadrature_sums sums;
  if (is_tabulated) {
    const size_t offset = get_level_offset(level) + (size_t)(first + half_level_size);
    sums = sum_nodes(rule->u + offset, rule->log_weight + offset, count, cavity);
  } else {
    double u[VI_TILTED_NODE_COUNT], log_weight[VI_TILTED_NODE_COUNT];
    evaluate_nodes(rule, step, first, count, u, log_weight);
    sums = sum_nodes(u, log_weight, count, cavity);
  }
  const double mean = cavity.approximate_mean + sums.first_moment;
  const double variance =
      fmax(sums.second_moment - sums.first_moment * sums.first_moment, 1e-4 * cavity.approximate_variance);
  return (vi_matched_site){.log_normaliser = sums.log_sum + log(step / sqrt(2 * M_PI * cavity.variance)),
                           .shift = (mean - origin) / variance - (cavity.mean - origin) / cavity.variance,
                           .precision = 1 / variance - 1 / cavity.variance};
}

vi_matched_site vi_match_tilted_moments(const vi_tilted_quadrature *rule, vi_cavity cavity, vi_jet jet) {
  const double origin = cavity.approximate_mean;
  vi_matched_site site = {.log_normaliser = NAN};
  if (!isfinite(cavity.mean + cavity.variance + cavity.approximate_mean))
    return site;
  const bool may_be_narrow =
      is_gaussian(rule->distribution) ||
      cavity.approximate_variance < 2 * MAX_LAPLACE_SD * MAX_LAPLACE_SD * compute_squared_scale(rule, origin);
  if (may_be_narrow && match_by_laplace(rule, &cavity, jet, &site))
    return site;
  return cavity.approximate_variance > 0 ? match_by_quadrature(rule, cavity, origin) : site;
}
