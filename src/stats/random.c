/* Random variates from the Philox4x64 generator: 256 bits = philox(key = (seed, family), (counter, stream)).
 * Normals use the Box-Muller transform, and Gammas the Marsaglia-Tsang rejection method. */
#include "stats/random.h"

#include "base/vector_math.h"
#include <Random123/philox.h>
#include <string.h>

static constexpr int WORD_BITS = 64;
static constexpr int BLOCK_WORDS = 4;
static constexpr int BLOCK_BITS = BLOCK_WORDS * WORD_BITS;
static constexpr int BATCH_SIZE = 64;

static philox4x64_ctr_t generate_block(vi_random *random) {
  const philox4x64_ctr_t counter = {{random->counter++, random->stream, 0, 0}};
  const philox4x64_key_t key = {{random->seed, random->family}};
  return philox4x64(counter, key);
}

static double to_uniform(uint64_t bits) { return ((double)(bits >> 12) + 0.5) * 0x1p-52; }

double vi_draw_uniform(vi_random *random) { return to_uniform(generate_block(random).v[0]); }

/* (r cos(a), r sin(a)), with r = sqrt(-2 log(U1)) and a = 2 pi U2. The sine and the cosine have separate
 * loops, because the compiler would merge them into sincos, which it does not vectorise. */
VI_VECTORISED static void draw_normal_batch(vi_random *random, double *values, size_t count) {
  const size_t pair_count = (count + 1) / 2;
  double radius[BATCH_SIZE / 2], angle[BATCH_SIZE / 2], sine_part[BATCH_SIZE / 2];
  for (size_t k = 0; k < pair_count; k++) {
    const philox4x64_ctr_t block = generate_block(random);
    radius[k] = to_uniform(block.v[0]);
    angle[k] = 2 * M_PI * to_uniform(block.v[1]);
  }
#pragma omp simd
  for (size_t k = 0; k < pair_count; k++) {
    radius[k] = sqrt(-2 * log(radius[k]));
    sine_part[k] = radius[k] * sin(angle[k]);
  }
  double *cosine_part = radius;
#pragma omp simd
  for (size_t k = 0; k < pair_count; k++)
    cosine_part[k] *= cos(angle[k]);
  for (size_t i = 0; i < count; i++)
    values[i] = i % 2 ? sine_part[i / 2] : cosine_part[i / 2];
}

void vi_draw_normals(vi_random *random, double *values, size_t count) {
  for (size_t first = 0; first < count; first += BATCH_SIZE)
    draw_normal_batch(random, values + first, vi_min(BATCH_SIZE, count - first));
}

static void draw_uniforms(vi_random *random, double *values, size_t count) {
  for (size_t first = 0; first < count; first += BLOCK_WORDS) {
    const philox4x64_ctr_t block = generate_block(random);
    for (size_t i = first; i < vi_min(first + BLOCK_WORDS, count); i++)
      values[i] = to_uniform(block.v[i - first]);
  }
}

double vi_draw_normal(vi_random *random) {
  double value;
  vi_draw_normals(random, &value, 1);
  return value;
}

/* With d = shape - 1/3, c = 1 / sqrt(9 d) and v = (1 + c Z)^3, accept d v if v > 0 and
 * log(U) < Z^2 / 2 + d (1 - v + log(v)). A shape below 1 uses Gamma(shape) = Gamma(shape + 1) U^(1 / shape).
 */
VI_VECTORISED static void draw_gamma_batch(vi_random *random, double shape, double *values, size_t count) {
  const double d = (shape < 1 ? shape + 1 : shape) - 1.0 / 3;
  const double c = 1 / sqrt(9 * d);
  double z[BATCH_SIZE], uniform[BATCH_SIZE], v[BATCH_SIZE], log_margin[BATCH_SIZE];
  for (size_t accepted_count = 0; accepted_count < count;) {
    const size_t trial_count = count - accepted_count;
    draw_normal_batch(random, z, trial_count);
    draw_uniforms(random, uniform, trial_count);
#pragma omp simd
    for (size_t i = 0; i < trial_count; i++) {
      v[i] = vi_square(1 + z[i] * c) * (1 + z[i] * c);
      log_margin[i] = z[i] * z[i] / 2 + d * (1 - v[i] + log(fabs(v[i]))) - log(uniform[i]);
    }
    for (size_t i = 0; i < trial_count; i++)
      if (v[i] > 0 && log_margin[i] > 0)
        values[accepted_count++] = d * v[i];
  }
  if (shape >= 1)
    return;
  draw_uniforms(random, uniform, count);
#pragma omp simd
  for (size_t i = 0; i < count; i++)
    values[i] *= exp(log(uniform[i]) / shape);
}

void vi_draw_gammas(vi_random *random, double shape, double *values, size_t count) {
  for (size_t first = 0; first < count; first += BATCH_SIZE)
    draw_gamma_batch(random, shape, values + first, vi_min(BATCH_SIZE, count - first));
}

double vi_draw_gamma(vi_random *random, double shape) {
  double value;
  vi_draw_gammas(random, shape, &value, 1);
  return value;
}

/* Each entry takes one random byte, so it is uniform on 256 levels. */
VI_VECTORISED static void draw_probe_vector(vi_stream_family family, size_t stream, double *values,
                                            size_t count) {
  vi_random random = {.family = family, .stream = stream};
  const double inverse_sd = 1 / sqrt((256.0 * 256 - 1) / 12);
  int8_t bytes[sizeof(philox4x64_ctr_t)];
  for (size_t first = 0; first < count; first += sizeof bytes) {
    const philox4x64_ctr_t block = generate_block(&random);
    memcpy(bytes, &block, sizeof bytes);
    const size_t length = vi_min(sizeof bytes, count - first);
    if (length == sizeof bytes) /* A constant trip count lets the compiler vectorise this loop. */
      for (size_t i = 0; i < sizeof bytes; i++)
        values[first + i] = (bytes[i] + 0.5) * inverse_sd;
    else
      for (size_t i = 0; i < length; i++)
        values[first + i] = (bytes[i] + 0.5) * inverse_sd;
  }
}

void vi_draw_probe_vectors(vi_stream_family family, size_t first_stream, vi_matrix probes) {
  VI_PARALLEL_FOR(probes.rows * probes.cols, j, probes.cols, 1,
                  draw_probe_vector(family, first_stream + j, vi_get_column(probes, j), probes.rows));
}

/* Each sign is one bit of the stream. */
VI_VECTORISED void vi_draw_rademacher(vi_random random, size_t first, double *values, size_t count) {
  philox4x64_ctr_t block = {};
  random.counter = first / BLOCK_BITS;
  for (size_t offset = 0; offset < count;) {
    const size_t index = first + offset;
    if (offset == 0 || index % BLOCK_BITS == 0)
      block = generate_block(&random);
    const uint64_t word = block.v[index / WORD_BITS % BLOCK_WORDS] >> (index % WORD_BITS);
    const size_t length = vi_min(WORD_BITS - index % WORD_BITS, count - offset);
    for (size_t i = 0; i < length; i++)
      values[offset + i] = (word >> i) & 1 ? 1 : -1;
    offset += length;
  }
}
