/* A row-column FFT on FFTW's contiguous 1-D plans, which are fast without measurement. Each line is
 * transformed by the same plan on any thread, so the result does not depend on the thread count. */
#include "operator/real_fft.h"

#include "base/simd.h"
#include <omp.h>
#include <string.h>

/* The columns that are transposed together: one cache line of complex floats. */
static constexpr size_t TILE_WIDTH = 8;

typedef struct vi_real_fft_plans {
  fftwf_plan forward, inverse;         /* along the last axis */
  fftwf_plan columns[VI_MAX_AXES - 1]; /* forward, of one tile; nullptr for an axis of length 1 */
  float *buffers;                      /* two for each thread */
  size_t buffer_size;
  int thread_count;
} fft_plans;

size_t vi_find_fast_fft_length(size_t min_length) {
  static const size_t FACTORS[] = {1, 2, 4, 6, 8, 9, 10, 12, 14};
  for (size_t power_of_two = 1;; power_of_two *= 2)
    for (size_t k = 0; k < VI_COUNT(FACTORS); k++)
      if (FACTORS[k] * power_of_two >= min_length)
        return FACTORS[k] * power_of_two;
}

static void destroy_plans(void *memory) {
  const fft_plans *plans = memory;
  fftwf_destroy_plan(plans->forward);
  fftwf_destroy_plan(plans->inverse);
  for (size_t axis = 0; axis + 1 < VI_MAX_AXES; axis++)
    fftwf_destroy_plan(plans->columns[axis]);
}

vi_status vi_create_real_fft(vi_context *cx, vi_pool *pool, vi_extents extents, vi_real_fft *fft) {
  const size_t *length = extents.length;
  const size_t stride = (length[2] / 2 / TILE_WIDTH + 1) * 2 * TILE_WIDTH;
  const size_t line_count = length[0] * length[1];
  const size_t buffer_size = vi_max(stride, 2 * TILE_WIDTH * vi_max(length[0], length[1]));
  const bool is_parallel = line_count > 1 && line_count * stride > VI_MIN_PARALLEL_WORK;
  const int thread_count = is_parallel ? omp_get_max_threads() : 1;
  fft_plans *plans = vi_allocate_with_finaliser(pool, sizeof *plans, destroy_plans);
  float *in = vi_allocate(pool, 2 * buffer_size * (size_t)thread_count, sizeof *in);
  VI_TRY(vi_check_allocation(cx, pool));
  fftwf_complex *out = (fftwf_complex *)(in + buffer_size);
  vi_make_fft_planner_thread_safe();
  *plans = (fft_plans){.forward = fftwf_plan_dft_r2c_1d((int)length[2], in, out, FFTW_ESTIMATE),
                       .inverse = fftwf_plan_dft_c2r_1d((int)length[2], out, in, FFTW_ESTIMATE),
                       .buffers = in,
                       .buffer_size = buffer_size,
                       .thread_count = thread_count};
  for (size_t axis = 0; axis + 1 < VI_MAX_AXES; axis++) {
    const int n = (int)length[axis];
    if (n > 1)
      plans->columns[axis] = fftwf_plan_many_dft(1, &n, TILE_WIDTH, (fftwf_complex *)in, nullptr, 1, n, out,
                                                 nullptr, 1, n, FFTW_FORWARD, FFTW_ESTIMATE);
  }
  *fft = (vi_real_fft){.extents = extents,
                       .line_count = line_count,
                       .stride = stride,
                       .size = line_count * stride,
                       .plans = plans};
  return VI_OK;
}

typedef struct {
  const vi_real_fft *fft;
  float *values;
  size_t axis;
  bool is_inverse;
} fft_pass;

VI_VECTORISED static void transform_line(const fft_pass *pass, size_t line, float *restrict buffer) {
  const vi_real_fft *fft = pass->fft;
  const size_t length = fft->extents.length[2];
  float *restrict values = pass->values + line * fft->stride;
  size_t used = length;
  if (pass->is_inverse) {
    const float factor = 1 / (float)vi_count_elements(fft->extents);
    fftwf_execute_dft_c2r(fft->plans->inverse, (fftwf_complex *)values, buffer);
    for (size_t i = 0; i < length; i++)
      values[i] = factor * buffer[i];
  } else {
    memcpy(buffer, values, length * sizeof *values);
    fftwf_execute_dft_r2c(fft->plans->forward, buffer, (fftwf_complex *)values);
    used = length / 2 * 2 + 2;
  }
  memset(values + used, 0, (fft->stride - used) * sizeof *values);
}

/* A complex float, as the transpositions move it. */
typedef double __attribute__((may_alias)) packed_complex;

/* The inverse transform is the forward one with its output reversed. */
VI_VECTORISED static void transform_tile(const fft_pass *pass, size_t tile, float *buffer) {
  const vi_real_fft *fft = pass->fft;
  const size_t length = fft->extents.length[pass->axis];
  const size_t step = fft->stride / 2 * (pass->axis == 0 ? fft->extents.length[1] : 1);
  const size_t column = tile * TILE_WIDTH;
  packed_complex *restrict values =
      (packed_complex *)pass->values + column / step * step * length + column % step;
  packed_complex *in = (packed_complex *)buffer;
  packed_complex *out = (packed_complex *)(buffer + fft->plans->buffer_size);
  for (size_t i = 0; i < length; i++) {
    __builtin_prefetch(values + i * step + TILE_WIDTH, 1, 2);
    for (size_t k = 0; k < TILE_WIDTH; k++)
      in[k * length + i] = values[i * step + k];
  }
  fftwf_execute_dft(fft->plans->columns[pass->axis], (fftwf_complex *)in, (fftwf_complex *)out);
  for (size_t i = 0; i < length; i++) {
    const size_t source = pass->is_inverse ? vi_negate_frequency(i, length) : i;
    for (size_t k = 0; k < TILE_WIDTH; k++)
      values[i * step + k] = out[k * length + source];
  }
}

static void run_pass(fft_pass pass) {
  const vi_real_fft *fft = pass.fft;
  const fft_plans *plans = fft->plans;
  const bool is_last_axis = pass.axis + 1 == VI_MAX_AXES;
  if (!is_last_axis && !plans->columns[pass.axis])
    return;
  const size_t count =
      is_last_axis ? fft->line_count : fft->size / (2 * TILE_WIDTH * fft->extents.length[pass.axis]);
  const size_t part_count = (size_t)plans->thread_count;
  VI_PARALLEL_FOR(part_count * VI_MIN_PARALLEL_WORK, part, part_count, 1, {
    float *buffer = plans->buffers + 2 * part * plans->buffer_size;
    for (size_t index = part * count / part_count; index < (part + 1) * count / part_count; index++)
      (is_last_axis ? transform_line : transform_tile)(&pass, index, buffer);
  });
}

void vi_apply_real_fft(const vi_real_fft *fft, float *values) {
  for (size_t axis = VI_MAX_AXES; axis-- > 0;)
    run_pass((fft_pass){.fft = fft, .values = values, .axis = axis});
}

void vi_apply_inverse_real_fft(const vi_real_fft *fft, float *values) {
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++)
    run_pass((fft_pass){.fft = fft, .values = values, .axis = axis, .is_inverse = true});
}
