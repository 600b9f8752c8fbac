/* The pointwise passes over the data rows: Gaussian noise or counts, with missing rows and outliers. */
#include "infer/image/state.h"

/* An outlier is this many sds from its cavity mean, beyond the local contrast of the fit. */
static constexpr float OUTLIER_Z_SCORE = 3.5F;

static constexpr double MAX_FLUX_CORRECTION = 0.2;

typedef struct {
  const float *data, *weight, *fitted;
  float *shift, *velocity;
  size_t size;
  float site_precision, cavity_variance, noise_variance, count_offset;
  bool has_counts;
  float new_precision, damping, momentum;
} data_pass;

typedef struct {
  float cavity, mean;
  float noise_precision; /* as if the row were no outlier */
} tilted_row;

static data_pass make_pass(const vi_image_state *state) {
  const vi_image_problem *problem = state->problem;
  return (data_pass){.data = problem->observed,
                     .weight = problem->weight,
                     .fitted = state->mean[VI_DATA_BLOCK],
                     .shift = state->shift[VI_DATA_BLOCK][0],
                     .velocity = state->velocity,
                     .size = problem->data_size,
                     .site_precision = (float)state->system.precision[VI_DATA_BLOCK],
                     .cavity_variance = (float)state->cavity_variance[VI_DATA_BLOCK],
                     .noise_variance = (float)state->noise_variance,
                     .count_offset = (float)problem->noise.count_offset,
                     .has_counts = problem->noise.has_counts};
}

/* For counts the mode, which is the root of a quadratic, stands for the tilted mean. */
VI_INLINE tilted_row tilt_row(const data_pass *pass, size_t i, bool has_counts) {
  const float variance = pass->cavity_variance, datum = pass->data[i], weight = pass->weight[i];
  const float cavity = pass->fitted[i] + variance * (pass->site_precision * pass->fitted[i] - pass->shift[i]);
  float mean, precision = fabsf(weight) * (1 / pass->noise_variance);
  if (has_counts) {
    const float step = variance * (1 / pass->noise_variance);
    const float linear = cavity + pass->count_offset - step;
    const float constant = step * vi_maxf(datum + pass->count_offset, 0);
    const float root = (fabsf(linear) + sqrtf(linear * linear + 4 * constant)) / 2 + 1e-30F;
    const float small_root = constant / root;
    const float rate = linear > 0 ? root : small_root;
    mean = rate - pass->count_offset;
    precision /= vi_maxf(rate, pass->noise_variance / 4);
  } else {
    mean = datum + (cavity - datum) / (1 + variance * precision);
  }
  return (tilted_row){.cavity = cavity, .mean = weight > 0 ? mean : cavity, .noise_precision = precision};
}

enum { COUNT, VARIANCE, MISMATCH, SQUARES, MISFIT, FREE_COUNT, FREE_MISMATCH };

VI_INLINE void measure_rows(data_pass pass, size_t first, bool has_counts, double *sums) {
  const size_t end = vi_min(first + VI_CHUNK_SIZE, pass.size);
  float count = 0, variance = 0, mismatch = 0, squares = 0, weighted_misfit = 0, free_count = 0,
        free_mismatch = 0;
#pragma omp simd reduction(+ : count, variance, mismatch, squares, weighted_misfit, free_count, free_mismatch)
  for (size_t i = first; i < end; i++) {
    const tilted_row row = tilt_row(&pass, i, has_counts);
    const float is_used = pass.weight[i] > 0 ? 1 : 0;
    const float residual = pass.data[i] - row.mean, misfit = pass.data[i] - pass.fitted[i];
    const float level =
        has_counts ? vi_maxf((pass.data[i] + pass.fitted[i]) / 2 + pass.count_offset, 0) + pass.noise_variance
                   : 1;
    const float is_free = pass.weight[i] == 0 && pass.fitted[i] != 0 ? 1 : 0;
    const float slope = pass.site_precision * pass.fitted[i] - pass.shift[i];
    free_count += is_free;
    free_mismatch += is_free * slope * slope;
    count += is_used;
    variance += is_used / (1 + pass.cavity_variance * row.noise_precision);
    mismatch += is_used * (row.mean - pass.fitted[i]) * (row.mean - pass.fitted[i]);
    squares += is_used * row.noise_precision * residual * residual;
    weighted_misfit += is_used * pass.weight[i] * misfit * misfit / level;
  }
  sums[COUNT] += count;
  sums[VARIANCE] += variance;
  sums[MISMATCH] += mismatch;
  sums[FREE_COUNT] += free_count;
  sums[FREE_MISMATCH] += free_mismatch;
  sums[SQUARES] += squares;
  sums[MISFIT] += weighted_misfit;
}

VI_VECTORISED static void measure_chunk(const void *state, size_t chunk, double *sums) {
  const data_pass *pass = state;
  if (pass->has_counts)
    measure_rows(*pass, chunk * VI_CHUNK_SIZE, true, sums);
  else
    measure_rows(*pass, chunk * VI_CHUNK_SIZE, false, sums);
}

static size_t count_chunks(size_t size) { return (size + VI_CHUNK_SIZE - 1) / VI_CHUNK_SIZE; }

/* A missing row of the image keeps its cavity's variance. The exterior is left out. */
vi_block_statistics vi_measure_data_block(const vi_image_state *state) {
  const data_pass pass = make_pass(state);
  vi_sums totals = vi_run_sampled_pass(measure_chunk, &pass, count_chunks(pass.size), VI_CHUNK_SIZE);
  if (totals.values[COUNT] < 1000)
    totals = vi_run_pass(measure_chunk, &pass, count_chunks(pass.size), VI_CHUNK_SIZE);
  const double *sums = totals.values;
  const double observed_fraction = (double)state->problem->observed_count / (double)state->problem->row_count;
  return (vi_block_statistics){.tilted_variance = 1 - observed_fraction * (1 - sums[VARIANCE] / sums[COUNT]),
                               .mismatch = sums[MISMATCH] / sums[COUNT] / pass.cavity_variance,
                               .leverage = 1 - sums[VARIANCE] / sums[COUNT],
                               .free_mismatch =
                                   sums[FREE_MISMATCH] / fmax(sums[FREE_COUNT], 1) / pass.site_precision,
                               .energy = sums[SQUARES] / sums[VARIANCE],
                               .misfit = sums[MISFIT] / sums[COUNT]};
}

VI_INLINE void update_rows(data_pass pass, size_t first, bool has_counts) {
  const size_t end = vi_min(first + VI_CHUNK_SIZE, pass.size);
#pragma omp simd
  for (size_t i = first; i < end; i++) {
    const tilted_row row = tilt_row(&pass, i, has_counts);
    const float target = pass.new_precision * row.mean + (row.mean - row.cavity) * (1 / pass.cavity_variance);
    const float step =
        pass.damping * (target - pass.shift[i]) + pass.momentum * pass.velocity[i] * pass.site_precision;
    pass.shift[i] += step;
    pass.velocity[i] = pass.weight[i] == 0
                           ? (step - pass.damping * (pass.new_precision - pass.site_precision) * row.mean) *
                                 pass.cavity_variance
                           : 0;
  }
}

VI_VECTORISED static void update_chunk(const void *state, size_t chunk, double *) {
  const data_pass *pass = state;
  if (pass->has_counts)
    update_rows(*pass, chunk * VI_CHUNK_SIZE, true);
  else
    update_rows(*pass, chunk * VI_CHUNK_SIZE, false);
}

void vi_update_data_sites(const vi_image_state *state, vi_site_step step) {
  data_pass pass = make_pass(state);
  pass.new_precision = (float)step.precision;
  pass.damping = (float)step.damping;
  pass.cavity_variance = 1 / pass.site_precision;
  pass.momentum = (float)step.momentum;
  vi_run_pass(update_chunk, &pass, count_chunks(pass.size), VI_CHUNK_SIZE);
}

VI_VECTORISED static void add_chunk_flux(const void *state, size_t chunk, double *sums) {
  const data_pass pass = *(const data_pass *)state;
  const size_t first = chunk * VI_CHUNK_SIZE, end = vi_min(first + VI_CHUNK_SIZE, pass.size);
  float count = 0, fitted = 0, residual = 0;
#pragma omp simd reduction(+ : count, fitted, residual)
  for (size_t i = first; i < end; i++) {
    const float is_used = pass.weight[i] > 0 ? 1 : 0;
    count += is_used;
    fitted += is_used * pass.fitted[i];
    residual += is_used * (pass.data[i] - pass.fitted[i]);
  }
  sums[0] += count;
  sums[1] += fitted;
  sums[2] += residual;
}

/* The mode of the likelihood loses about one count for each degree of freedom, which the mean does not. */
double vi_compute_flux_ratio(const vi_image_state *state, double background) {
  const data_pass pass = make_pass(state);
  if (!pass.has_counts)
    return 1;
  const vi_units units = state->problem->data_units;
  const vi_sums sums = vi_run_pass(add_chunk_flux, &pass, count_chunks(pass.size), VI_CHUNK_SIZE);
  const double flux = sums.values[1] + sums.values[0] * (units.offset - background) / units.scale;
  return flux > 0 ? 1 + fmin(fmax(sums.values[2] / flux, 0), MAX_FLUX_CORRECTION) : 1;
}

/* The shared cavity variance is too small at edges and point sources, so their contrast widens the limit. */
VI_VECTORISED static void classify_line(const void *opaque, size_t image_line, double *) {
  const vi_image_state *state = opaque;
  const vi_lattice *lattice = &state->problem->lattice;
  const data_pass pass = make_pass(state);
  const size_t line = vi_get_lattice_line(lattice, image_line);
  const size_t length = lattice->image.length[2];
  for (size_t first = 0; first < length; first += VI_CHUNK_SIZE) {
    const size_t count = vi_min(VI_CHUNK_SIZE, length - first), start = line * lattice->fft.stride + first;
    float contrast[VI_CHUNK_SIZE] = {}, difference[VI_CHUNK_SIZE];
    for (size_t component = 0; component < lattice->axis_count; component++) {
      vi_load_differences(lattice, pass.fitted, lattice->axes[component], line, first, count, difference);
      for (size_t i = 0; i < count; i++)
        contrast[i] += difference[i] * difference[i];
    }
    float *weight = state->problem->weight + start;
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
      const tilted_row row = tilt_row(&pass, start + i, false);
      const float level =
          pass.has_counts ? vi_maxf(row.cavity + pass.count_offset, 0) + pass.noise_variance : 1;
      const float variance = pass.cavity_variance + level / vi_maxf(row.noise_precision, 1e-30F);
      const float residual = pass.data[start + i] - row.cavity;
      const bool is_outlier =
          residual * residual > OUTLIER_Z_SCORE * OUTLIER_Z_SCORE * variance + contrast[i];
      weight[i] = is_outlier ? -fabsf(weight[i]) : fabsf(weight[i]);
    }
  }
}

void vi_classify_outliers(const vi_image_state *state) {
  const vi_lattice *lattice = &state->problem->lattice;
  vi_run_pass(classify_line, state, vi_count_image_lines(lattice), lattice->fft.stride);
}

VI_VECTORISED void vi_get_data_cavities(const vi_image_state *state, float *cavity, float *precision) {
  const data_pass pass = make_pass(state);
#pragma omp simd
  for (size_t i = 0; i < pass.size; i++) {
    const tilted_row row = tilt_row(&pass, i, pass.has_counts);
    cavity[i] = row.cavity;
    precision[i] = copysignf(row.noise_precision, pass.weight[i]);
  }
}
