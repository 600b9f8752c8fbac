/* The pointwise passes over the gradient and the pixels: a scale mixture, and for the pixels the bounds. */
#include "infer/image/state.h"

typedef struct {
  const vi_image_state *state;
  vi_image_block block;
  vi_site_step step;
  float *mean, *variance; /* outputs */
} prior_pass;

/* Consecutive rows of one line. */
typedef struct {
  size_t start, count, component_count;
  float marginal[VI_MAX_AXES][VI_CHUNK_SIZE], cavity[VI_MAX_AXES][VI_CHUNK_SIZE];
  float mean[VI_MAX_AXES][VI_CHUNK_SIZE]; /* tilted */
  float u[VI_CHUNK_SIZE];                 /* the argument of the mixture's table */
} tilted_chunk;

VI_INLINE void load_cavities(const prior_pass *pass, size_t line, size_t first, tilted_chunk *chunk) {
  const vi_image_state *state = pass->state;
  const vi_lattice *lattice = &state->problem->lattice;
  const float *field = state->mean[pass->block];
  const float precision = (float)state->system.precision[pass->block];
  const float variance = (float)state->cavity_variance[pass->block], centre = (float)state->centre;
  for (size_t component = 0; component < chunk->component_count; component++) {
    const float *shift = state->shift[pass->block][component] + chunk->start;
    float *marginal = chunk->marginal[component];
    if (pass->block == VI_GRADIENT_BLOCK)
      vi_load_differences(lattice, field, lattice->axes[component], line, first, chunk->count, marginal);
    else
      memcpy(marginal, field + chunk->start, chunk->count * sizeof *field);
#pragma omp simd
    for (size_t i = 0; i < chunk->count; i++) {
      const float cavity = marginal[i] + variance * (precision * marginal[i] - shift[i]);
      chunk->cavity[component][i] = cavity;
      chunk->u[i] = (component ? chunk->u[i] : 0) + (cavity - centre) * (cavity - centre) * (1 / variance);
    }
  }
}

VI_INLINE bool has_bounds(const prior_pass *pass) {
  return pass->block == VI_PIXEL_BLOCK && pass->state->problem->lower;
}

/* The bounds project the mean. Unlike a truncated mean, that adds no flux where the truth is on a bound. */
VI_INLINE void tilt_chunk(const prior_pass *pass, size_t line, size_t first, size_t length,
                          tilted_chunk *chunk) {
  const vi_image_state *state = pass->state;
  const vi_image_problem *problem = state->problem;
  const size_t count = chunk->count = vi_min(VI_CHUNK_SIZE, length - first);
  const size_t start = chunk->start = line * problem->lattice.fft.stride + first;
  chunk->component_count = pass->block == VI_GRADIENT_BLOCK ? problem->lattice.axis_count : 1;
  load_cavities(pass, line, first, chunk);
  if (state->prior.shape == VI_MIXTURE_SPIKES)
    for (size_t i = 0; i < count; i++)
      chunk->u[i] = chunk->cavity[0][i] > (float)state->centre ? chunk->u[i] : 0;
  if (pass->block == state->prior.block) {
    const float centre = (float)state->centre;
    float gain[VI_CHUNK_SIZE];
#pragma omp simd
    for (size_t i = 0; i < count; i++)
      gain[i] = vi_interpolate_mixture(state->table.gain, chunk->u[i]);
    for (size_t component = 0; component < chunk->component_count; component++)
      for (size_t i = 0; i < count; i++)
        chunk->mean[component][i] = centre + gain[i] * (chunk->cavity[component][i] - centre);
  } else {
    memcpy(chunk->mean[0], chunk->cavity[0], count * sizeof(float));
  }
  if (has_bounds(pass))
    for (size_t i = 0; i < count; i++)
      chunk->mean[0][i] =
          vi_minf(vi_maxf(chunk->mean[0][i], problem->lower[start + i]), problem->upper[start + i]);
}

VI_INLINE void compute_variances(const prior_pass *pass, const tilted_chunk *chunk, float *variance) {
  const vi_image_state *state = pass->state;
  const bool has_mixture = pass->block == state->prior.block;
#pragma omp simd
  for (size_t i = 0; i < chunk->count; i++)
    variance[i] = has_mixture ? vi_interpolate_mixture(state->table.variance, chunk->u[i]) : 1;
  if (!has_bounds(pass))
    return;
  const float *lower = state->problem->lower + chunk->start, *upper = state->problem->upper + chunk->start;
  for (size_t i = 0; i < chunk->count; i++)
    variance[i] = vi_minf(chunk->mean[0][i] - lower[i], upper[i] - chunk->mean[0][i]) > 0 ? variance[i] : 0;
}

enum { COUNT, VARIANCE, MISMATCH, ENERGY, SHIFT, SHRINKAGE };

VI_VECTORISED static void measure_line(const void *opaque, size_t image_line, double *sums) {
  const prior_pass *pass = opaque;
  const vi_image_state *state = pass->state;
  const vi_lattice *lattice = &state->problem->lattice;
  const size_t length = lattice->image.length[2];
  tilted_chunk chunk = {};
  float variances[VI_CHUNK_SIZE];
  for (size_t first = 0; first < length; first += VI_CHUNK_SIZE) {
    tilt_chunk(pass, vi_get_lattice_line(lattice, image_line), first, length, &chunk);
    compute_variances(pass, &chunk, variances);
    float variance = 0, mismatch = 0, energy = 0, shift = 0;
#pragma omp simd reduction(+ : variance, energy, shift)
    for (size_t i = 0; i < chunk.count; i++) {
      variance += variances[i];
      energy += vi_interpolate_mixture(state->table.energy, chunk.u[i]);
      shift += chunk.cavity[0][i] - chunk.mean[0][i];
    }
    for (size_t component = 0; component < chunk.component_count; component++)
#pragma omp simd reduction(+ : mismatch)
      for (size_t i = 0; i < chunk.count; i++) {
        const float difference = chunk.mean[component][i] - chunk.marginal[component][i];
        mismatch += difference * difference;
      }
    sums[COUNT] += (double)chunk.count;
    sums[VARIANCE] += variance;
    sums[MISMATCH] += mismatch / (double)chunk.component_count;
    sums[ENERGY] += energy;
    sums[SHIFT] += shift;
  }
}

vi_block_statistics vi_measure_prior_block(const vi_image_state *state, vi_image_block block) {
  const vi_lattice *lattice = &state->problem->lattice;
  const prior_pass pass = {.state = state, .block = block};
  const vi_sums totals =
      vi_run_sampled_pass(measure_line, &pass, vi_count_image_lines(lattice), lattice->image.length[2]);
  const double *sums = totals.values;
  return (vi_block_statistics){.tilted_variance = sums[VARIANCE] / sums[COUNT],
                               .mismatch = sums[MISMATCH] / sums[COUNT] / state->cavity_variance[block],
                               .energy = sums[ENERGY] / sums[COUNT],
                               .mean_shift = sums[SHIFT] / sums[COUNT]};
}

VI_VECTORISED static void update_line(const void *opaque, size_t line, double *) {
  const prior_pass *pass = opaque;
  const vi_image_state *state = pass->state;
  const size_t length = state->problem->lattice.fft.extents.length[2];
  const float precision = (float)pass->step.precision, damping = (float)pass->step.damping;
  const float cavity_precision = (float)(1 / state->cavity_variance[pass->block]);
  tilted_chunk chunk = {};
  for (size_t first = 0; first < length; first += VI_CHUNK_SIZE) {
    tilt_chunk(pass, line, first, length, &chunk);
    for (size_t component = 0; component < chunk.component_count; component++) {
      float *shift = state->shift[pass->block][component] + chunk.start;
      const float *mean = chunk.mean[component], *cavity = chunk.cavity[component];
#pragma omp simd
      for (size_t i = 0; i < chunk.count; i++)
        shift[i] += damping * (precision * mean[i] + cavity_precision * (mean[i] - cavity[i]) - shift[i]);
    }
  }
}

void vi_update_prior_sites(const vi_image_state *state, vi_image_block block, vi_site_step step) {
  const vi_real_fft *fft = &state->problem->lattice.fft;
  const prior_pass pass = {.state = state, .block = block, .step = step};
  vi_run_pass(update_line, &pass, fft->line_count, fft->stride);
}

VI_VECTORISED static void store_line(const void *opaque, size_t line, double *) {
  const prior_pass *pass = opaque;
  const size_t length = pass->state->problem->lattice.fft.extents.length[2];
  tilted_chunk chunk = {};
  for (size_t first = 0; first < length; first += VI_CHUNK_SIZE) {
    tilt_chunk(pass, line, first, length, &chunk);
    if (pass->mean)
      memcpy(pass->mean + chunk.start, chunk.mean[0], chunk.count * sizeof(float));
    if (pass->variance)
      compute_variances(pass, &chunk, pass->variance + chunk.start);
  }
}

void vi_get_tilted_moments(const vi_image_state *state, vi_image_block block, float *mean, float *variance) {
  const vi_real_fft *fft = &state->problem->lattice.fft;
  const prior_pass pass = {.state = state, .block = block, .mean = mean, .variance = variance};
  vi_run_pass(store_line, &pass, fft->line_count, fft->stride);
}
