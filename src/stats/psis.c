/* Pareto-smoothed importance sampling. The M = min(n / 5, 3 sqrt(n)) largest of n importance ratios are
 * replaced by the quantiles of a generalised Pareto distribution that is fitted to their exceedances:
 *
 *   ratio(j) = threshold + (scale / k) ((1 - p_j)^-k - 1),   p_j = (j + 1/2) / M. */
#include "stats/psis.h"

#include "base/matrix.h"
#include "base/vector_math.h"
#include "stats/order_statistics.h"
#include "stats/sample_statistics.h"
#include <float.h>

VI_VECTORISED static double find_maximum(const double *values, size_t count) {
  double maximum = -INFINITY;
#pragma omp simd reduction(max : maximum)
  for (size_t i = 0; i < count; i++)
    maximum = values[i] > maximum ? values[i] : maximum;
  return maximum;
}

VI_VECTORISED static double sum_exp(const double *values, size_t count, double shift) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < count; i++)
    sum += exp(values[i] - shift);
  return sum;
}

static double log_sum_exp(const double *values, size_t count) {
  const double maximum = find_maximum(values, count);
  return maximum + log(sum_exp(values, count, maximum));
}

VI_VECTORISED void vi_normalise_log_weights(double *values, size_t count) {
  const double log_sum = log_sum_exp(values, count);
#pragma omp simd
  for (size_t i = 0; i < count; i++)
    values[i] = exp(values[i] - log_sum);
}

void vi_resample_systematic(const double *weights, size_t weight_count, size_t count, size_t *indices) {
  double offset = 0.5 / (double)count; /* from the start of the interval of weights[index] */
  size_t index = 0;
  for (size_t k = 0; k < count; k++) {
    for (; index + 1 < weight_count && offset > weights[index]; index++)
      offset -= weights[index];
    indices[k] = index;
    offset += 1 / (double)count;
  }
}

/* The maximum-likelihood shape k for a given theta = -k / scale. */
VI_VECTORISED static double compute_profile_shape(const double *exceedances, size_t count, double theta) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < count; i++)
    sum += log(1 - theta * exceedances[i]);
  return sum / (double)count;
}

/* Zhang and Stephens's estimator from sorted exceedances: the mean of theta over a grid, weighted by the
 * profile likelihood. Returns the shape, shrunk towards 0.5 with the weight of 10 observations. */
static double fit_generalised_pareto(const double *exceedances, size_t count, double *scale) {
  const double n = (double)count;
  const double first_quartile = exceedances[(size_t)(n / 4 + 0.5) - 1];
  const double grid_size = 30 + floor(sqrt(n));
  double max_log_likelihood = -INFINITY;
  double weight_sum = 0, theta_sum = 0; /* relative to the running maximum */
  for (size_t j = 0; j < (size_t)grid_size; j++) {
    const double theta =
        1 / exceedances[count - 1] + (1 - sqrt(grid_size / ((double)j + 0.5))) / (3 * first_quartile);
    const double shape = compute_profile_shape(exceedances, count, theta);
    const double log_likelihood = n * (log(-theta / shape) - shape - 1);
    const double rescaling = exp(fmin(max_log_likelihood - log_likelihood, 0));
    max_log_likelihood = fmax(max_log_likelihood, log_likelihood);
    const double weight = exp(log_likelihood - max_log_likelihood);
    weight_sum = weight_sum * rescaling + weight;
    theta_sum = theta_sum * rescaling + weight * theta;
  }
  const double shape = compute_profile_shape(exceedances, count, theta_sum / weight_sum);
  *scale = -shape * weight_sum / theta_sum;
  return isnan(shape) ? INFINITY : (shape * n + 5) / (n + 10);
}

/* Lists the indices of the values above `log_threshold`, and then of enough ties to reach `tail_length`. */
static void find_tail_indices(const double *log_ratios, size_t count, double log_threshold,
                              size_t tail_length, size_t *indices) {
  size_t found_count = 0;
  for (size_t i = count; found_count < tail_length && i-- > 0;)
    if (log_ratios[i] > log_threshold)
      indices[found_count++] = i;
  for (size_t i = count; found_count < tail_length && i-- > 0;)
    if (log_ratios[i] == log_threshold)
      indices[found_count++] = i;
  /* Only a NaN among the ratios leaves the list short. */
  while (found_count < tail_length)
    indices[found_count++] = 0;
}

/* Replaces the `tail_length` largest log ratios, whose maximum must be 0, by the fitted quantiles. */
static vi_status smooth_tail(vi_context *cx, double *log_ratios, size_t count, size_t tail_length,
                             double *shape) {
  VI_SCRATCH(scratch);
  double *copy = vi_clone_matrix(&scratch, vi_as_column(log_ratios, count)).values;
  double *exceedances = vi_allocate_doubles(&scratch, tail_length);
  uint32_t *order = vi_allocate(&scratch, tail_length, sizeof *order);
  size_t *indices = vi_allocate(&scratch, tail_length, sizeof *indices);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const double log_threshold = vi_select_order_statistic(copy, count, count - tail_length - 1);
  const double threshold = exp(log_threshold);
  find_tail_indices(log_ratios, count, log_threshold, tail_length, indices);
  double *tail = copy;
  for (size_t k = 0; k < tail_length; k++)
    tail[k] = log_ratios[indices[k]];
  VI_TRY(vi_argsort(cx, tail, tail_length, order));
  const bool is_tail_constant = !(tail[order[0]] < -DBL_EPSILON / 100);
  if (is_tail_constant) {
    *shape = -INFINITY;
    return VI_OK;
  }
  for (size_t k = 0; k < tail_length; k++)
    exceedances[k] = exp(tail[order[k]]) - threshold;
  double scale;
  *shape = fit_generalised_pareto(exceedances, tail_length, &scale);
  for (size_t k = 0; isfinite(*shape) && k < tail_length; k++) {
    const double probability = ((double)k + 0.5) / (double)tail_length;
    const double quantile = threshold + scale * expm1(-*shape * log1p(-probability)) / *shape;
    log_ratios[indices[order[k]]] = fmin(log(quantile), 0);
  }
  return VI_OK;
}

static void subtract_constant(double *values, size_t count, double constant) {
  for (size_t i = 0; i < count; i++)
    values[i] -= constant;
}

vi_status vi_smooth_importance_ratios(vi_context *cx, double *log_ratios, size_t count, double *pareto_k) {
  const size_t tail_length = (size_t)ceil(fmin(0.2 * (double)count, 3 * sqrt((double)count)));
  subtract_constant(log_ratios, count, find_maximum(log_ratios, count));
  *pareto_k = INFINITY;
  if (tail_length >= VI_MIN_PARETO_TAIL_LENGTH)
    VI_TRY(smooth_tail(cx, log_ratios, count, tail_length, pareto_k));
  subtract_constant(log_ratios, count, log_sum_exp(log_ratios, count));
  return VI_OK;
}

vi_status vi_compute_pointwise_elpd(vi_context *cx, const double *log_likelihood, size_t count,
                                    vi_datum_score *score) {
  VI_SCRATCH(scratch);
  const vi_matrix draws = vi_as_column(log_likelihood, count);
  const vi_matrix workspace = vi_clone_matrix(&scratch, draws);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_subtract_mean(workspace.values, count);
  const double variance = vi_sum_squares(workspace) / (double)(count - 1);
  score->fit = log_sum_exp(log_likelihood, count) - log((double)count);
  score->waic = score->fit - variance;
  /* The leave-one-out importance ratio is the reciprocal of the likelihood. */
  vi_scale_matrix(workspace, -1);
  VI_TRY(vi_smooth_importance_ratios(cx, workspace.values, count, &score->pareto_k));
  vi_axpy(1, draws, workspace);
  score->loo = log_sum_exp(workspace.values, count);
  return VI_OK;
}
