/* Noise statistics from each pixel's neighbours in the last two axes. */
#include "infer/image/noise_detection.h"

#include "stats/order_statistics.h"
#include <string.h>

static constexpr size_t NEIGHBOUR_COUNT = 8;
static constexpr size_t MAX_SAMPLE_COUNT = 16'384;

/* An impulse differs from its neighbours' median by this many noise sds, plus a multiple of their spread. */
static constexpr float IMPULSE_Z_SCORE = 6;
static constexpr float MIN_SPREAD_FACTOR = 1;

/* The fraction of the pixels that noise without outliers may have marked. */
static constexpr double MAX_FALSE_IMPULSE_RATE = 2e-5;

/* A row-major image with padding, and some consecutive pixels of one of its lines. */
typedef struct {
  const float *plane;
  size_t row_count, length, stride;
  size_t row, first, count;
} image_chunk;

static image_chunk select_chunk(const vi_image_problem *problem, size_t index) {
  const vi_lattice *lattice = &problem->lattice;
  const size_t *shape = lattice->image.length;
  const size_t chunks_per_line = (shape[2] + VI_CHUNK_SIZE - 1) / VI_CHUNK_SIZE;
  const size_t line = index / chunks_per_line, row = line % shape[1];
  const size_t first = index % chunks_per_line * VI_CHUNK_SIZE;
  return (image_chunk){.plane =
                           problem->data + vi_get_lattice_line(lattice, line - row) * lattice->fft.stride,
                       .row_count = shape[1],
                       .length = shape[2],
                       .stride = lattice->fft.stride,
                       .row = row,
                       .first = first,
                       .count = vi_min(VI_CHUNK_SIZE, shape[2] - first)};
}

static size_t count_chunks(const vi_lattice *lattice) {
  return vi_count_image_lines(lattice) * ((lattice->image.length[2] + VI_CHUNK_SIZE - 1) / VI_CHUNK_SIZE);
}

static const float *get_values(image_chunk chunk) {
  return chunk.plane + chunk.row * chunk.stride + chunk.first;
}

/* Reflects about the first and last samples, so that no pixel is its own neighbour. */
static size_t reflect_index(ptrdiff_t index, size_t length) {
  if (index >= 0 && index < (ptrdiff_t)length)
    return (size_t)index;
  const size_t wrapped = length > 1 ? vi_wrap_index(index, 2 * length - 2, true) : 0;
  return wrapped < length ? wrapped : 2 * length - 2 - wrapped;
}

VI_INLINE void load_shifted(image_chunk chunk, ptrdiff_t row_shift, ptrdiff_t column_shift, float *out) {
  const float *line =
      chunk.plane + reflect_index((ptrdiff_t)chunk.row + row_shift, chunk.row_count) * chunk.stride;
  const ptrdiff_t start = (ptrdiff_t)chunk.first + column_shift, count = (ptrdiff_t)chunk.count;
  ptrdiff_t begin = 0, end = count;
  for (; begin < end && start + begin < 0; begin++)
    out[begin] = line[reflect_index(start + begin, chunk.length)];
  for (; begin < end && start + end > (ptrdiff_t)chunk.length; end--)
    out[end - 1] = line[reflect_index(start + end - 1, chunk.length)];
  for (ptrdiff_t i = begin; i < end; i++)
    out[i] = line[start + i];
}

/* The median of the eight neighbours, and their range without the two extremes. */
VI_VECTORISED static void rank_neighbours(image_chunk chunk, float *median, float *spread) {
  static const unsigned char NETWORK[][2] = {{0, 1}, {2, 3}, {4, 5}, {6, 7}, {0, 2}, {1, 3}, {4, 6},
                                             {5, 7}, {1, 2}, {5, 6}, {0, 4}, {1, 5}, {2, 6}, {3, 7},
                                             {2, 4}, {3, 5}, {1, 2}, {3, 4}, {5, 6}};
  float sorted[NEIGHBOUR_COUNT][VI_CHUNK_SIZE];
  for (ptrdiff_t k = 0; k < (ptrdiff_t)NEIGHBOUR_COUNT; k++) {
    const ptrdiff_t cell = k + (k >= 4);
    if (chunk.row_count > 1)
      load_shifted(chunk, cell / 3 - 1, cell % 3 - 1, sorted[k]);
    else
      load_shifted(chunk, 0, cell - 4, sorted[k]);
  }
  for (size_t k = 0; k < VI_COUNT(NETWORK); k++) {
    float *low = sorted[NETWORK[k][0]], *high = sorted[NETWORK[k][1]];
#pragma omp simd
    for (size_t i = 0; i < chunk.count; i++) {
      const float a = low[i], b = high[i];
      low[i] = vi_minf(a, b);
      high[i] = vi_maxf(a, b);
    }
  }
  for (size_t i = 0; i < chunk.count; i++) {
    median[i] = (sorted[3][i] + sorted[4][i]) / 2;
    spread[i] = sorted[6][i] - sorted[1][i];
  }
}

static void compute_median_residuals(image_chunk chunk, float *level, float *residual) {
  rank_neighbours(chunk, level, residual);
  for (size_t i = 0; i < chunk.count; i++)
    residual[i] = get_values(chunk)[i] - level[i];
}

/* The fourth difference along both axes, with a unit norm; and the mean under its squared coefficients. */
VI_VECTORISED static void compute_high_pass(image_chunk chunk, float *level, float *residual) {
  static const float TAPS[] = {0.11952286F, -0.47809144F, 0.71713717F, -0.47809144F, 0.11952286F};
  const ptrdiff_t row_radius = chunk.row_count >= VI_COUNT(TAPS) ? 2 : 0;
  float shifted[VI_CHUNK_SIZE];
  memset(level, 0, chunk.count * sizeof *level);
  memset(residual, 0, chunk.count * sizeof *residual);
  for (ptrdiff_t row = -row_radius; row <= row_radius; row++)
    for (ptrdiff_t column = -2; column <= 2; column++) {
      const float tap = TAPS[column + 2] * (row_radius ? TAPS[row + 2] : 1);
      load_shifted(chunk, row, column, shifted);
      for (size_t i = 0; i < chunk.count; i++) {
        residual[i] += tap * shifted[i];
        level[i] += tap * tap * shifted[i];
      }
    }
}

typedef struct {
  float *level, *square; /* the local mean, and the squared residual */
  size_t count;
  float min_level, min_variance;
  float median_variance;
} noise_sample;

typedef void residual_filter(image_chunk chunk, float *level, float *residual);

static vi_status sample_noise(vi_context *cx, vi_pool *pool, const vi_image_problem *problem,
                              residual_filter *filter, noise_sample *sample) {
  const size_t step = (vi_count_elements(problem->lattice.image) / MAX_SAMPLE_COUNT) | 1;
  const size_t capacity = (count_chunks(&problem->lattice) / step + 1) * VI_CHUNK_SIZE;
  *sample = (noise_sample){.level = vi_allocate(pool, capacity, sizeof(float)),
                           .square = vi_allocate(pool, capacity, sizeof(float)),
                           .min_level = INFINITY};
  double *squares = vi_allocate_doubles(pool, capacity);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t index = 0; index < count_chunks(&problem->lattice); index += step) {
    const image_chunk chunk = select_chunk(problem, index);
    const float *weight = problem->weight + (get_values(chunk) - problem->data);
    float level[VI_CHUNK_SIZE], residual[VI_CHUNK_SIZE];
    filter(chunk, level, residual);
    for (size_t i = 0; i < chunk.count; i++) {
      sample->level[sample->count] = level[i];
      squares[sample->count] = sample->square[sample->count] = residual[i] * residual[i];
      sample->min_level = vi_minf(level[i], sample->min_level);
      sample->count += weight[i] > 0;
    }
  }
  sample->median_variance = sample->count ? (float)(vi_select_median(squares, sample->count) / 0.455) : 0;
  return VI_OK;
}

/* The variance is intercept + slope * (level - min_level). */
typedef struct {
  float intercept, slope;
} variance_line;

static constexpr float MAX_SQUARED_Z_SCORE = 12;

/* One step of iteratively reweighted least squares. Samples beyond MAX_SQUARED_Z_SCORE are left out. */
VI_VECTORISED static variance_line refit_line(const noise_sample *sample, variance_line line,
                                              bool has_slope) {
  double w = 0, wx = 0, wxx = 0, wy = 0, wxy = 0;
#pragma omp simd reduction(+ : w, wx, wxx, wy, wxy)
  for (size_t i = 0; i < sample->count; i++) {
    const float x = sample->level[i] - sample->min_level, y = sample->square[i];
    const float variance = line.intercept + line.slope * x;
    const float relative = line.intercept / variance;
    const double weight = y < MAX_SQUARED_Z_SCORE * variance ? relative * relative : 0;
    w += weight;
    wx += weight * x;
    wxx += weight * x * x;
    wy += weight * y;
    wxy += weight * x * y;
  }
  const double determinant = w * wxx - wx * wx;
  const double slope =
      has_slope && determinant > 1e-9 * w * wxx ? fmax((w * wxy - wx * wy) / determinant, 0) : 0;
  const double intercept = fmax((wy - slope * wx) / w, line.intercept / 4);
  return (variance_line){.intercept = vi_maxf((float)intercept, sample->min_variance), .slope = (float)slope};
}

static variance_line fit_line(const noise_sample *sample, float initial_variance, bool has_slope) {
  variance_line line = {.intercept = vi_maxf(initial_variance, sample->min_variance)};
  for (size_t iteration = 0; iteration < 8; iteration++)
    line = refit_line(sample, line, has_slope);
  return line;
}

VI_VECTORISED static double compute_mean_log_likelihood(const noise_sample *sample, variance_line line) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < sample->count; i++) {
    const float variance =
        vi_maxf(line.intercept + line.slope * (sample->level[i] - sample->min_level), sample->min_variance);
    sum += logf(variance) + vi_minf(sample->square[i] / variance, MAX_SQUARED_Z_SCORE);
  }
  return -sum / (2 * (double)sample->count);
}

vi_status vi_measure_variance_trend(vi_context *cx, const vi_image_problem *problem, double quantum,
                                    vi_variance_trend *trend) {
  VI_SCRATCH(scratch);
  noise_sample sample;
  VI_TRY(sample_noise(cx, &scratch, problem, compute_high_pass, &sample));
  sample.min_variance =
      (float)fmax(fmax(quantum * quantum / 12, sample.median_variance / 100), VI_MIN_IMAGE_VARIANCE);
  const variance_line constant = fit_line(&sample, 4 * sample.median_variance, false);
  const variance_line line = fit_line(&sample, constant.intercept, true);
  const double min_count = sample.min_level + problem->data_units.offset / problem->data_units.scale;
  const variance_line poisson = {.intercept = (float)(quantum * min_count), .slope = (float)quantum};
  const double baseline = compute_mean_log_likelihood(&sample, constant);
  *trend = (vi_variance_trend){.gain = line.slope,
                               .count_offset = line.intercept / line.slope - sample.min_level,
                               .line_advantage = compute_mean_log_likelihood(&sample, line) - baseline,
                               .poisson_advantage = compute_mean_log_likelihood(&sample, poisson) - baseline,
                               .sample_size = (double)sample.count};
  return VI_OK;
}

/* Twice the ratio of residual to spread that the peak of a point source has. */
static vi_status find_spread_factor(vi_context *cx, vi_filter psf, size_t image_row_count, float *factor) {
  VI_SCRATCH(scratch);
  const size_t *shape = psf.extents.length;
  size_t peak = 0;
  for (size_t tap = 0; tap < vi_count_elements(psf.extents); tap++)
    peak = fabs(psf.taps[tap]) > fabs(psf.taps[peak]) ? tap : peak;
  constexpr size_t WIDTH = NEIGHBOUR_COUNT + 1;
  float patch[3][WIDTH] = {}, median, spread;
  for (size_t row = 0; row < 3; row++)
    for (size_t column = 0; column < WIDTH; column++) {
      const size_t psf_row = peak / shape[2] % shape[1] + row - 1,
                   psf_column = peak % shape[2] + column - WIDTH / 2;
      const size_t plane_start = peak - peak % (shape[1] * shape[2]);
      if (psf_row < shape[1] && psf_column < shape[2])
        patch[row][column] =
            (float)(psf.taps[plane_start + psf_row * shape[2] + psf_column] / psf.taps[peak]);
    }
  const bool has_rows = image_row_count > 1;
  rank_neighbours((image_chunk){.plane = has_rows ? (float *)patch : patch[1],
                                .row_count = has_rows ? 3 : 1,
                                .length = WIDTH,
                                .stride = WIDTH,
                                .row = has_rows,
                                .first = WIDTH / 2,
                                .count = 1},
                  &median, &spread);
  *factor = vi_maxf(2 * (1 - median) / vi_maxf(spread, 1e-6F), MIN_SPREAD_FACTOR);
  return vi_check_allocation(cx, &scratch);
}

typedef struct {
  const vi_image_problem *problem;
  variance_line line;
  float min_level, spread_factor;
} impulse_pass;

VI_VECTORISED static void mark_impulses(const void *state, size_t index, double *sums) {
  const impulse_pass pass = *(const impulse_pass *)state;
  const image_chunk chunk = select_chunk(pass.problem, index);
  const float *values = get_values(chunk);
  float *weight = pass.problem->weight + (values - pass.problem->data);
  float median[VI_CHUNK_SIZE], spread[VI_CHUNK_SIZE], count = 0;
  /* The Cornish-Fisher term of a Poisson quantile. */
  const float skew_term = (IMPULSE_Z_SCORE * IMPULSE_Z_SCORE - 1) / 6 * pass.line.slope;
  rank_neighbours(chunk, median, spread);
#pragma omp simd reduction(+ : count)
  for (size_t i = 0; i < chunk.count; i++) {
    const float variance = pass.line.intercept + pass.line.slope * vi_maxf(median[i] - pass.min_level, 0);
    const float limit =
        vi_maxf(IMPULSE_Z_SCORE * sqrtf(variance) + skew_term, pass.spread_factor * spread[i]);
    weight[i] = fabsf(values[i] - median[i]) > limit ? -fabsf(weight[i]) : weight[i];
    count += weight[i] < 0 ? 1 : 0;
  }
  *sums += count;
}

vi_status vi_detect_impulses(vi_context *cx, vi_pool *pool, vi_image_problem *problem, double quantum) {
  VI_SCRATCH(scratch);
  noise_sample sample;
  impulse_pass pass = {.problem = problem};
  VI_TRY(sample_noise(cx, &scratch, problem, compute_median_residuals, &sample));
  VI_TRY(find_spread_factor(cx, problem->psf, problem->lattice.image.length[1], &pass.spread_factor));
  sample.min_variance =
      (float)fmax(fmax(quantum * quantum, sample.median_variance / 10), VI_MIN_IMAGE_VARIANCE);
  pass.line = fit_line(&sample, sample.median_variance, true);
  pass.min_level = sample.min_level;
  const double count =
      vi_run_pass(mark_impulses, &pass, count_chunks(&problem->lattice), VI_CHUNK_SIZE).values[0];
  problem->noise.has_outliers = count > MAX_FALSE_IMPULSE_RATE * (double)problem->observed_count;
  if (!problem->noise.has_outliers && count > 0)
    VI_FOR_EACH(i, problem->data_size, problem->weight[i] = fabsf(problem->weight[i]));
  if (!problem->noise.has_outliers)
    return VI_OK;
  float *observed = vi_allocate(pool, problem->data_size, sizeof *observed);
  VI_TRY(vi_check_allocation(cx, pool));
  problem->observed = memcpy(observed, problem->data, problem->data_size * sizeof *observed);
  vi_interpolate_missing_rows(problem);
  /* Frequent impulses hide one another. The sweeps restore the pixels that these passes mark wrongly. */
  pass.spread_factor *= 0.6F;
  for (size_t repeat = 0; repeat < 2 && count > 1e-3 * (double)problem->observed_count; repeat++) {
    vi_run_pass(mark_impulses, &pass, count_chunks(&problem->lattice), VI_CHUNK_SIZE);
    vi_interpolate_missing_rows(problem);
  }
  return VI_OK;
}
