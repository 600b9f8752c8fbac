#include "model/nonlinear/parameter_prior.h"

#include "model/hyperpriors.h"
#include <math.h>

static double compute_normal_log_density(double deviation, double precision) {
  return (log(precision / (2 * M_PI)) - precision * deviation * deviation) / 2;
}

/* The log density, its derivative, and the precision of the Gaussian approximation. That precision is
 * positive even where the log density is convex. */
typedef struct {
  double value, derivative, precision;
} local_expansion;

static local_expansion expand_log_density(vi_parameter_prior prior, double x) {
  const double a = prior.a;
  const double b = prior.b;
  const double precision = 1 / (b * b);
  if (prior.family == VI_NORMAL)
    return (local_expansion){.value = compute_normal_log_density(x - a, precision),
                             .derivative = (a - x) * precision,
                             .precision = precision};
  if (!(x > 0))
    return (local_expansion){.value = -INFINITY, .precision = 1};
  if (prior.family == VI_LOGNORMAL)
    return (local_expansion){.value = compute_normal_log_density(log(x) - a, precision) - log(x),
                             .derivative = ((a - log(x)) * precision - 1) / x,
                             .precision = precision / (x * x)};
  return (local_expansion){.value = vi_compute_gamma_log_normaliser((vi_gamma){.shape = a, .rate = b}) +
                                    (a - 1) * log(x) - b * x,
                           .derivative = (a - 1) / x - b,
                           .precision = fmax(fabs(a - 1) / (x * x), 0.01 * b * b / a)};
}

double vi_compute_log_prior(const vi_parameter_prior *priors, const double *x, size_t count) {
  double sum = 0;
  for (size_t j = 0; j < count; j++)
    sum += priors[j].family == VI_FLAT ? 0 : expand_log_density(priors[j], x[j]).value;
  return sum;
}

double vi_compute_prior_precision(vi_parameter_prior prior, double x) {
  return prior.family == VI_FLAT ? 0 : expand_log_density(prior, x).precision;
}

vi_status vi_approximate_priors(vi_context *cx, vi_pool *pool, const vi_parameter_prior *priors,
                                const double *x, size_t count, vi_gaussian_prior_approximation *approximation,
                                vi_prior *prior) {
  *approximation = (vi_gaussian_prior_approximation){.priors = priors,
                                                     .count = count,
                                                     .mean = VI_NEW(pool, double, count),
                                                     .precision = VI_NEW(pool, double, count)};
  *prior = (vi_prior){.name = "parameters", .fixed = true};
  size_t *permutation = VI_NEW(pool, size_t, count);
  size_t flat_count = 0;
  const vi_matrix null_vectors = vi_allocate_zero_matrix(pool, count, count);
  VI_TRY(vi_create_csr_matrix(cx, pool, count, count, count, &prior->matrix));
  for (size_t j = 0; j < count; j++) {
    permutation[j] = j;
    if (priors[j].family == VI_FLAT) {
      VI_AT(null_vectors, j, flat_count++) = 1;
      continue;
    }
    const local_expansion expansion = expand_log_density(priors[j], x[j]);
    approximation->precision[j] = expansion.precision;
    approximation->mean[j] = x[j] + expansion.derivative / expansion.precision;
    vi_append_csr_entry(&prior->matrix, j, sqrt(expansion.precision));
    vi_finish_csr_row(&prior->matrix);
  }
  return vi_create_penalty(cx, pool, &prior->matrix, permutation, count,
                           vi_view_columns(null_vectors, 0, flat_count), &prior->penalty);
}

double vi_compute_log_prior_remainder(const vi_gaussian_prior_approximation *approximation, const double *x,
                                      double *gradient) {
  double sum = 0;
  for (size_t j = 0; approximation->priors && j < approximation->count; j++) {
    if (approximation->priors[j].family == VI_FLAT || approximation->priors[j].family == VI_NORMAL)
      continue;
    const local_expansion expansion = expand_log_density(approximation->priors[j], x[j]);
    sum += expansion.value -
           compute_normal_log_density(x[j] - approximation->mean[j], approximation->precision[j]);
    if (gradient)
      gradient[j] += expansion.derivative + approximation->precision[j] * (x[j] - approximation->mean[j]);
  }
  return sum;
}
