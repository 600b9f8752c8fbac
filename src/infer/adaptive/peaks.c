/* x_j = sum over peaks of exp(log_sum) f(t_j) / sum_i f(t_i), with z = (t - centre) / width.
 * A Gaussian peak has log f = -z^2 / 2. A shaped peak is a skewed generalised normal density with a rounded
 * top: log f = -(v^2 + 1/4)^(power / 2) / 2, where v = z exp(-skew sign z) and power = 2 exp(log_power). */
#include "infer/adaptive/peaks.h"

#include "base/vector_math.h"
#include <string.h>

/* In cells. It is added in quadrature, so that a narrow peak moves smoothly between two cells. */
static constexpr double MIN_WIDTH = 0.3;
static constexpr double TOP_ROUNDING = 0.25;
static constexpr double MAX_DECAY = 30;
static constexpr size_t BLOCK_SIZE = 128;

typedef struct {
  bool is_shaped;
  double sum, centre, width, half_power, left_scale, right_scale;
  double centre_derivative, width_derivative; /* of centre / width and of log width */
} peak_shape;

static double clamp_magnitude(double value, double limit) {
  return value > limit ? limit : value < -limit ? -limit : value;
}

static peak_shape decode_peak(const double *theta, size_t peak_size, size_t size) {
  const double unit = VI_PEAK_LENGTH_UNIT * (double)size;
  const bool is_shaped = peak_size == VI_SHAPED_PEAK_SIZE;
  const double free_width = unit * exp(clamp_magnitude(theta[VI_PEAK_LOG_WIDTH], 10));
  const double width = sqrt(vi_square(free_width) + vi_square(MIN_WIDTH));
  const double skew = is_shaped ? clamp_magnitude(theta[VI_PEAK_SKEW], 5) : 0;
  return (peak_shape){.is_shaped = is_shaped,
                      .sum = exp(clamp_magnitude(theta[VI_PEAK_LOG_SUM], 100)),
                      .centre = unit * theta[VI_PEAK_CENTRE],
                      .width = width,
                      .half_power = is_shaped ? exp(clamp_magnitude(theta[VI_PEAK_LOG_POWER], 3)) : 1,
                      .left_scale = exp(skew),
                      .right_scale = exp(-skew),
                      .centre_derivative = unit / width,
                      .width_derivative = vi_square(free_width / width)};
}

/* Fills `decay` with -log f at up to BLOCK_SIZE positions, and `slopes` with the derivatives of log f. */
VI_VECTORISED static void evaluate_exponent(const peak_shape *peak, const double *position, size_t count,
                                            double *decay, vi_matrix slopes) {
  double z[BLOCK_SIZE], v[BLOCK_SIZE], log_base[BLOCK_SIZE];
  const double inverse_width = 1 / peak->width;
  for (size_t j = 0; j < count; j++) {
    z[j] = (position[j] - peak->centre) * inverse_width;
    v[j] = z[j] * (z[j] < 0 ? peak->left_scale : peak->right_scale);
    decay[j] = v[j] * v[j] / 2;
  }
  if (peak->is_shaped) {
#pragma omp simd
    for (size_t j = 0; j < count; j++) {
      log_base[j] = peak->half_power * log(v[j] * v[j] + TOP_ROUNDING);
      decay[j] = exp(log_base[j]) / 2;
    }
  }
  for (size_t j = 0; slopes.values && j < count; j++) {
    const double slope =
        peak->is_shaped ? 2 * peak->half_power * decay[j] * v[j] / (v[j] * v[j] + TOP_ROUNDING) : v[j];
    const double scale = z[j] < 0 ? peak->left_scale : peak->right_scale;
    VI_AT(slopes, j, VI_PEAK_CENTRE) = slope * scale * peak->centre_derivative;
    VI_AT(slopes, j, VI_PEAK_LOG_WIDTH) = slope * v[j] * peak->width_derivative;
    if (peak->is_shaped) {
      VI_AT(slopes, j, VI_PEAK_LOG_POWER) = -decay[j] * log_base[j];
      VI_AT(slopes, j, VI_PEAK_SKEW) = slope * fabs(v[j]);
    }
  }
}

/* Turns -log f into f / sum f. Only the cells about the peak, where f is not negligible, need exp. */
VI_VECTORISED static void normalise_peak(double *values, size_t count, const double *position,
                                         double centre) {
  size_t top = (size_t)fmin(fmax(centre, 0), (double)(count - 1));
  while (top > 0 && position[top] > centre)
    top--;
  while (top + 1 < count && (position[top + 1] <= centre || values[top + 1] < values[top]))
    top++;
  const double min_decay = values[top];
  size_t first = top, end = top + 1;
  while (first > 0 && values[first - 1] < min_decay + MAX_DECAY)
    first--;
  while (end < count && values[end] < min_decay + MAX_DECAY)
    end++;
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t j = first; j < end; j++) {
    values[j] = exp(min_decay - values[j]);
    sum += values[j];
  }
  const double scale = 1 / sum;
  for (size_t j = first; j < end; j++)
    values[j] *= scale;
  memset(values, 0, first * sizeof *values);
  memset(values + end, 0, (count - end) * sizeof *values);
}

VI_VECTORISED void vi_evaluate_peaks(const vi_compressed_problem *problem, const vi_positive_model *model,
                                     const double *theta, double *x, vi_matrix derivative,
                                     bool needs_derivative) {
  const size_t size = problem->matrix.cols;
  memset(x, 0, size * sizeof *x);
  for (size_t first = 0; first < model->size; first += model->peak_size) {
    const peak_shape peak = decode_peak(theta + first, model->peak_size, size);
    const vi_matrix columns = vi_view_columns(derivative, first, model->peak_size);
    double *profile = vi_get_column(columns, VI_PEAK_LOG_SUM);
    for (size_t j = 0; j < size; j += BLOCK_SIZE) {
      const size_t count = vi_min(BLOCK_SIZE, size - j);
      evaluate_exponent(&peak, problem->position + j, count, profile + j,
                        needs_derivative ? vi_view_rows(columns, j, count) : (vi_matrix){});
    }
    normalise_peak(profile, size, problem->position, peak.centre);
    for (size_t parameter = VI_PEAK_CENTRE; needs_derivative && parameter < model->peak_size; parameter++) {
      double *slope = vi_get_column(columns, parameter);
      const double mean_slope = vi_dot(slope, profile, size);
      for (size_t j = 0; j < size; j++)
        slope[j] = peak.sum * profile[j] * (slope[j] - mean_slope);
    }
    for (size_t j = 0; j < size; j++) {
      profile[j] *= peak.sum;
      x[j] += profile[j];
    }
  }
}
