#include "infer/image/scale_mixture.h"

static constexpr size_t TERM_COUNT = 16;

/* Chosen on photographs and phantoms, whose errors change by 2% between 3 and 5. */
static constexpr double EDGES_LOG_VARIANCE_SD = 5;

static double get_node(int node) { return ldexp(1 + (node % 8) / 8.0, node / 8) - 1; }

typedef struct {
  double variance[TERM_COUNT], log_weight[TERM_COUNT];
} mixture_terms;

/* The variances are evenly spaced in their logarithm. An exponential mixing density gives exp(-|g|), and a
 * log-normal one gives heavier tails. */
static mixture_terms list_terms(vi_mixture_shape shape) {
  mixture_terms terms;
  for (size_t j = 0; j < TERM_COUNT; j++) {
    const double fraction = (double)j / (TERM_COUNT - 1);
    double log_variance = 0, log_weight = 0;
    if (shape == VI_MIXTURE_LAPLACE) {
      log_variance = -7 + 11 * fraction;
      log_weight = log_variance - exp(log_variance) / 2;
    } else if (shape == VI_MIXTURE_EDGES) {
      log_variance = -6 + 20 * fraction;
      log_weight = -vi_square(log_variance / EDGES_LOG_VARIANCE_SD) / 2;
    }
    terms.variance[j] = exp(log_variance);
    terms.log_weight[j] = log_weight - log_variance / 2;
  }
  return terms;
}

VI_VECTORISED void vi_tabulate_scale_mixture(vi_mixture_shape shape, size_t component_count,
                                             double scale_over_variance, vi_mixture_table *table) {
  const mixture_terms terms = list_terms(shape);
  const double k = (double)component_count;
  double gain[TERM_COUNT], complement[TERM_COUNT], log_weight[TERM_COUNT];
  for (size_t j = 0; j < TERM_COUNT; j++) {
    const double variance = scale_over_variance * terms.variance[j];
    complement[j] = 1 / (1 + variance);
    gain[j] = variance * complement[j];
    log_weight[j] = terms.log_weight[j] + k / 2 * log(gain[j]);
  }
  for (int node = 0; node < VI_MIXTURE_NODE_COUNT; node++) {
    const double u = get_node(node);
    double peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (size_t j = 0; j < TERM_COUNT; j++) {
      const double exponent = log_weight[j] - u * complement[j] / 2;
      peak = exponent > peak ? exponent : peak;
    }
    double total = 0, mean_gain = 0, mean_complement = 0, squared_complement = 0, energy = 0;
#pragma omp simd reduction(+ : total, mean_gain, mean_complement, squared_complement, energy)
    for (size_t j = 0; j < TERM_COUNT; j++) {
      const double exponent = log_weight[j] - u * complement[j] / 2 - peak;
      const double weight = exp(exponent > -100 ? exponent : -100);
      total += weight;
      mean_gain += weight * gain[j];
      mean_complement += weight * complement[j];
      squared_complement += weight * complement[j] * complement[j];
      energy += weight * complement[j] * (gain[j] * u + k);
    }
    const double gain_variance = squared_complement / total - vi_square(mean_complement / total);
    table->gain[node] = (float)(mean_gain / total);
    table->variance[node] = (float)(mean_gain / total + fmax(gain_variance, 0) * u / k);
    table->energy[node] = (float)(energy / total);
  }
}

void vi_tabulate_garrote(double threshold, vi_mixture_table *table) {
  for (int node = 0; node < VI_MIXTURE_NODE_COUNT; node++) {
    const bool is_kept = get_node(node) > threshold;
    table->gain[node] = is_kept ? (float)(1 - threshold / get_node(node)) : 0;
    table->variance[node] = is_kept;
    table->energy[node] = 1;
  }
}
