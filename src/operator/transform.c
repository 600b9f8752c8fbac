/* The orthonormal discrete cosine transform (Makhoul's algorithm) and Hartley transform, by complex FFTs.
 * Along one axis, two real lines are packed as one complex line, whose FFT Z gives both lines' coefficients:
 *
 *   X(k) = c(k) Z(k) + conj(c(k)) Z(-k),   with twiddle factors c.
 *
 * Lines are copied to a buffer in batches, so that the FFT runs in cache along any axis. FFTW's own cosine
 * transforms, and its multidimensional plans for large arrays, are three to eight times slower. */
#include "operator/transform.h"

#include "base/simd.h"
#include <math.h>
#include <omp.h>

/* The number of real lines in a full batch. */
static constexpr int BATCH_WIDTH = 16;
static constexpr int PREFETCH_DISTANCE = 12;

/* The buffer is [view.length][batch_width], with the lines interleaved. */
typedef struct vi_axis_plan {
  fftw_plan fft;
  vi_axis_view view;
  size_t batch_width; /* BATCH_WIDTH, or 2 if there are few lines */
  double *twiddles;   /* one complex number for each frequency */
  bool is_permuted;   /* for the DCT: the even samples in order, and then the odd samples in reverse */
} axis_plan;

vi_extents vi_make_extents(size_t axis_count, const size_t *shape) {
  vi_extents extents = {{1, 1, 1}};
  for (size_t axis = 0; axis < axis_count; axis++)
    extents.length[VI_MAX_AXES - axis_count + axis] = shape[axis];
  return extents;
}

vi_axis_view vi_view_along_axis(vi_extents extents, size_t axis) {
  vi_axis_view view = {.slab_count = 1, .length = extents.length[axis], .stride = 1};
  for (size_t outer = 0; outer < axis; outer++)
    view.slab_count *= extents.length[outer];
  for (size_t inner = axis + 1; inner < VI_MAX_AXES; inner++)
    view.stride *= extents.length[inner];
  return view;
}

/* A batch takes adjacent lines: from one slab, or along the last axis from consecutive slabs. */
static size_t count_adjacent_lines(vi_axis_view view) {
  return view.stride > 1 ? view.stride : view.slab_count;
}

static void destroy_axis_plan(void *plan) { fftw_destroy_plan(((axis_plan *)plan)->fft); }

static vi_status create_axis_plan(vi_context *cx, vi_pool *pool, vi_transform_kind kind, vi_axis_view view,
                                  axis_plan **out) {
  VI_SCRATCH(scratch);
  const size_t length = view.length;
  const size_t width = count_adjacent_lines(view) > 4 ? BATCH_WIDTH : 2;
  axis_plan *plan = vi_allocate_with_finaliser(pool, sizeof *plan, destroy_axis_plan);
  double *twiddles = vi_allocate_doubles(pool, 2 * length);
  fftw_complex *buffer = vi_allocate(&scratch, length * width, sizeof *buffer);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_check_allocation(cx, &scratch));
  const bool is_cosine = kind == VI_TRANSFORM_COSINE;
  const ptrdiff_t complex_width = (ptrdiff_t)width / 2;
  const fftw_iodim64 line = {.n = (ptrdiff_t)length, .is = complex_width, .os = complex_width};
  const fftw_iodim64 batch = {.n = complex_width, .is = 1, .os = 1};
  *plan = (axis_plan){.view = view, .batch_width = width, .twiddles = twiddles, .is_permuted = is_cosine};
  vi_make_fft_planner_thread_safe();
  plan->fft = fftw_plan_guru64_dft(1, &line, 1, &batch, buffer, buffer + length * width / 2, FFTW_FORWARD,
                                   FFTW_ESTIMATE | FFTW_DESTROY_INPUT);
  for (size_t k = 0; k < length; k++) {
    const double angle = is_cosine ? -M_PI_2 * (double)k / (double)length : M_PI_4;
    const double modulus = 1 / sqrt((is_cosine && k == 0 ? 4 : 2) * (double)length);
    twiddles[2 * k] = modulus * cos(angle);
    twiddles[2 * k + 1] = modulus * sin(angle);
  }
  *out = plan;
  return VI_OK;
}

vi_status vi_create_transform(vi_context *cx, vi_pool *pool, vi_transform_kind kind, vi_extents extents,
                              vi_transform *transform) {
  *transform = (vi_transform){.kind = kind, .extents = extents, .size = vi_count_elements(extents)};
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++)
    if (extents.length[axis] > 1)
      VI_TRY(create_axis_plan(cx, pool, kind, vi_view_along_axis(extents, axis), &transform->plans[axis]));
  return VI_OK;
}

double vi_get_angular_frequency(const vi_transform *transform, size_t axis, size_t k) {
  const double fraction = (double)k / (double)transform->extents.length[axis];
  return M_PI * (transform->kind == VI_TRANSFORM_COSINE ? fraction : 2 * fraction);
}

/* Sample j of line i of the batch is array[offset + i * line_stride + j * sample_stride]. */
typedef struct {
  size_t offset, line_count, line_stride, sample_stride;
} line_batch;

static size_t count_adjacent_batches(const axis_plan *plan) {
  return (count_adjacent_lines(plan->view) + plan->batch_width - 1) / plan->batch_width;
}

static line_batch locate_batch(const axis_plan *plan, size_t index) {
  const vi_axis_view view = plan->view;
  const size_t slab = index / count_adjacent_batches(plan);
  const size_t first_line = index % count_adjacent_batches(plan) * plan->batch_width;
  const size_t line_count = vi_min(plan->batch_width, count_adjacent_lines(view) - first_line);
  if (view.stride > 1)
    return (line_batch){.offset = slab * view.length * view.stride + first_line,
                        .line_count = line_count,
                        .line_stride = 1,
                        .sample_stride = view.stride};
  return (line_batch){.offset = first_line * view.length,
                      .line_count = line_count,
                      .line_stride = view.length,
                      .sample_stride = 1};
}

/* Returns the buffer row of element j of a line. Samples may be permuted; coefficients never are. */
VI_INLINE size_t get_buffer_row(const axis_plan *plan, bool holds_samples, size_t j) {
  if (!holds_samples || !plan->is_permuted)
    return j;
  return j % 2 ? plan->view.length - 1 - j / 2 : j / 2;
}

/* An unaligned vector of four doubles: the widest for which AVX2 has shuffles. */
static constexpr int VECTOR_WIDTH = 4;
typedef double double4 __attribute__((vector_size(VECTOR_WIDTH * sizeof(double)), aligned(8), may_alias));

VI_INLINE void transpose_4x4(double4 *v) {
  const double4 even_01 = __builtin_shufflevector(v[0], v[1], 0, 4, 2, 6);
  const double4 even_23 = __builtin_shufflevector(v[2], v[3], 0, 4, 2, 6);
  const double4 odd_01 = __builtin_shufflevector(v[0], v[1], 1, 5, 3, 7);
  const double4 odd_23 = __builtin_shufflevector(v[2], v[3], 1, 5, 3, 7);
  v[0] = __builtin_shufflevector(even_01, even_23, 0, 1, 4, 5);
  v[1] = __builtin_shufflevector(odd_01, odd_23, 0, 1, 4, 5);
  v[2] = __builtin_shufflevector(even_01, even_23, 2, 3, 6, 7);
  v[3] = __builtin_shufflevector(odd_01, odd_23, 2, 3, 6, 7);
}

/* Copies elements j to j + 3 of VI_LANES contiguous lines to or from the buffer, which transposes them. */
VI_INLINE void copy_transposed_tile(const axis_plan *plan, bool holds_samples, bool to_buffer, size_t j,
                                    size_t line_stride, double *array, double *buffer) {
#pragma GCC unroll 2
  for (size_t line = 0; line < VI_LANES; line += VECTOR_WIDTH) {
    double4 tile[VECTOR_WIDTH];
    double4 *in_array[VECTOR_WIDTH], *in_buffer[VECTOR_WIDTH];
#pragma GCC unroll 4
    for (size_t k = 0; k < VECTOR_WIDTH; k++) {
      in_array[k] = (double4 *)(array + (line + k) * line_stride + j);
      in_buffer[k] = (double4 *)(buffer + get_buffer_row(plan, holds_samples, j + k) * BATCH_WIDTH + line);
      tile[k] = to_buffer ? *in_array[k] : *in_buffer[k];
    }
    transpose_4x4(tile);
#pragma GCC unroll 4
    for (size_t k = 0; k < VECTOR_WIDTH; k++) {
      double4 *destination = to_buffer ? in_buffer[k] : in_array[k];
      *destination = tile[k];
    }
  }
}

/* Copies a batch from the array to the buffer, padded with lines of zeros, or back. */
VI_INLINE void copy_batch(const axis_plan *plan, line_batch batch, bool holds_samples, bool to_buffer,
                          double *array, double *buffer) {
  const size_t length = plan->view.length;
  const size_t width = plan->batch_width;
  const bool is_full = batch.line_count == BATCH_WIDTH;
  size_t j = 0; /* the first element that has not been copied */
  array += batch.offset;
  if (is_full && batch.line_stride > 1) {
    for (size_t line = 0; line < BATCH_WIDTH; line += VI_LANES)
      for (j = 0; j + VECTOR_WIDTH <= length; j += VECTOR_WIDTH)
        copy_transposed_tile(plan, holds_samples, to_buffer, j, batch.line_stride,
                             array + line * batch.line_stride, buffer + line);
  } else if (is_full) {
    for (; j < length; j++) {
      double *buffer_row = buffer + get_buffer_row(plan, holds_samples, j) * BATCH_WIDTH;
      double *array_row = array + j * batch.sample_stride;
      const double *source = to_buffer ? array_row : buffer_row;
      double *destination = to_buffer ? buffer_row : array_row;
      const size_t prefetch_offset =
          j + PREFETCH_DISTANCE < length ? PREFETCH_DISTANCE * batch.sample_stride : 0;
      for (size_t line = 0; line < BATCH_WIDTH; line += VI_LANES) {
        __builtin_prefetch(array_row + line + prefetch_offset);
        VI_EACH_LANE(k)
          destination[line + k] = source[line + k];
      }
    }
  }
  for (; j < length; j++) {
    double *buffer_row = buffer + get_buffer_row(plan, holds_samples, j) * width;
    double *array_row = array + j * batch.sample_stride;
    if (to_buffer)
      for (size_t line = 0; line < width; line++)
        buffer_row[line] = line < batch.line_count ? array_row[line * batch.line_stride] : 0;
    else
      for (size_t line = 0; line < batch.line_count; line++)
        array_row[line * batch.line_stride] = buffer_row[line];
  }
}

/* out(k) = c(k) z(k) + conj(d) z(-k), where d is c(k), or c(-k) for the transpose. */
VI_INLINE void apply_twiddles(const axis_plan *plan, bool transpose, const double *z, double *out) {
  const size_t width = plan->batch_width;
  const size_t length = plan->view.length;
  for (size_t k = 0; k < length; k++, out += width) {
    const size_t minus_k = vi_negate_frequency(k, length);
    const double *c = plan->twiddles + 2 * k;
    const double *d = transpose ? plan->twiddles + 2 * minus_k : c;
    const double c_real = c[0], c_imag = c[1];
    const double d_real = d[0], d_imag = d[1];
    const double *z_plus = z + k * width;
    const double *z_minus = z + minus_k * width;
    if (width == BATCH_WIDTH) {
      for (size_t line = 0; line < BATCH_WIDTH; line += VECTOR_WIDTH) {
        const double4 plus = *(const double4 *)(z_plus + line);
        const double4 minus = *(const double4 *)(z_minus + line);
        const double4 cross = c_imag * plus - d_imag * minus;
        const double4 i_times_cross = __builtin_shufflevector(-cross, cross, 1, 4, 3, 6);
        *(double4 *)(out + line) = c_real * plus + d_real * minus + i_times_cross;
      }
    } else {
      out[0] = c_real * z_plus[0] + d_real * z_minus[0] - (c_imag * z_plus[1] - d_imag * z_minus[1]);
      out[1] = c_real * z_plus[1] + d_real * z_minus[1] + (c_imag * z_plus[0] - d_imag * z_minus[0]);
    }
  }
}

/* One pass over the array: a forward transform along one axis, a multiplication, and an inverse transform.
 * Each of the three is optional. */
typedef struct {
  const axis_plan *plan;
  bool has_forward, has_inverse;
  const double *eigenvalues;
  const double *in;
  double *out;
} axis_pass;

/* `buffer` has space for two batches. */
VI_VECTORISED static void transform_batch(const axis_pass *pass, line_batch batch, double *buffer) {
  const axis_plan plan = *pass->plan; /* A local copy cannot alias the buffers. */
  const size_t size = plan.view.length * plan.batch_width;
  double *temporary = buffer + size;
  copy_batch(&plan, batch, pass->has_forward, true, (double *)pass->in, buffer);
  if (pass->has_forward) {
    fftw_execute_dft(plan.fft, (fftw_complex *)buffer, (fftw_complex *)temporary);
    apply_twiddles(&plan, false, temporary, buffer);
  }
  if (pass->eigenvalues) {
    copy_batch(&plan, batch, false, true, (double *)pass->eigenvalues, temporary);
#pragma omp simd
    for (size_t k = 0; k < size; k++)
      buffer[k] *= temporary[k];
  }
  if (pass->has_inverse) {
    apply_twiddles(&plan, true, buffer, temporary);
    fftw_execute_dft(plan.fft, (fftw_complex *)temporary, (fftw_complex *)buffer);
  }
  copy_batch(&plan, batch, pass->has_inverse, false, pass->out, buffer);
}

static vi_status run_axis_pass(vi_context *cx, axis_pass pass) {
  VI_SCRATCH(scratch);
  const vi_axis_view view = pass.plan->view;
  const size_t batch_count = count_adjacent_batches(pass.plan) * (view.stride > 1 ? view.slab_count : 1);
  /* Rounded up, so that each thread's buffer has the alignment that the FFTW plan assumes. */
  const size_t buffer_size = (2 * view.length * pass.plan->batch_width + VI_LANES - 1) / VI_LANES * VI_LANES;
  const size_t work = batch_count > 1 ? 8 * view.slab_count * view.length * view.stride : 0;
  const bool is_parallel = work > VI_MIN_PARALLEL_WORK;
  double *buffers =
      vi_allocate_doubles(&scratch, buffer_size * (is_parallel ? (size_t)omp_get_max_threads() : 1));
  VI_TRY(vi_check_allocation(cx, &scratch));
  const size_t thread_stride = is_parallel ? buffer_size : 0;
  VI_PARALLEL_FOR(work, k, batch_count, 1,
                  transform_batch(&pass, locate_batch(pass.plan, k),
                                  buffers + thread_stride * (size_t)omp_get_thread_num()));
  return VI_OK;
}

/* Converts between the separable and the full Hartley transform, for the frequencies (+-i, +-j, +-k):
 *
 *   2 H(i, j, k) = S(-i, j, k) + S(i, -j, k) + S(i, j, -k) - S(-i, -j, -k).
 *
 * The conversion is its own inverse. */
static void convert_hartley_line(vi_extents extents, size_t i, size_t j, double *x) {
  for (size_t k = 0; k <= extents.length[2] / 2; k++) {
    size_t index[8];
    double old[8];
    for (size_t signs = 0; signs < 8; signs++) { /* one bit for each negated axis */
      const size_t signed_i = signs & 4 ? vi_negate_frequency(i, extents.length[0]) : i;
      const size_t signed_j = signs & 2 ? vi_negate_frequency(j, extents.length[1]) : j;
      const size_t signed_k = signs & 1 ? vi_negate_frequency(k, extents.length[2]) : k;
      index[signs] = (signed_i * extents.length[1] + signed_j) * extents.length[2] + signed_k;
      old[signs] = x[index[signs]];
    }
    for (size_t signs = 0; signs < 8; signs++)
      x[index[signs]] = (old[signs ^ 1] + old[signs ^ 2] + old[signs ^ 4] - old[signs ^ 7]) / 2;
  }
}

/* Transforms along `first_axis` and all later axes. */
static vi_status transform_axes(vi_context *cx, const vi_transform *transform, size_t first_axis,
                                bool is_inverse, const double *in, double *out) {
  for (size_t axis = VI_MAX_AXES; axis-- > first_axis;) {
    if (!transform->plans[axis])
      continue;
    const axis_pass pass = {.plan = transform->plans[axis],
                            .has_forward = !is_inverse,
                            .has_inverse = is_inverse,
                            .in = in,
                            .out = out};
    VI_TRY(run_axis_pass(cx, pass));
    in = out;
  }
  vi_copy_matrix(vi_as_column(in, transform->size), vi_as_column(out, transform->size));
  return VI_OK;
}

/* The Hartley conversion commutes with the separable transform, so it comes last in both directions. */
vi_status vi_apply_transform(vi_context *cx, const vi_transform *transform, bool is_inverse, const double *in,
                             double *out) {
  VI_TRY(transform_axes(cx, transform, 0, is_inverse, in, out));
  if (transform->kind != VI_TRANSFORM_FULL_HARTLEY)
    return VI_OK;
  const vi_extents extents = transform->extents;
  const size_t i_count = extents.length[0] / 2 + 1;
  const size_t j_count = extents.length[1] / 2 + 1;
  VI_PARALLEL_FOR(transform->size, line, i_count * j_count, 1,
                  convert_hartley_line(extents, line / j_count, line % j_count, out));
  return VI_OK;
}

/* For a separable transform, the multiplication is fused with both transforms along the outermost axis. */
vi_status vi_apply_spectral_multiplier(vi_context *cx, const vi_transform *transform,
                                       const double *eigenvalues, const double *in, double *out) {
  size_t outer_axis = 0;
  while (outer_axis < VI_MAX_AXES && !transform->plans[outer_axis])
    outer_axis++;
  if (transform->kind == VI_TRANSFORM_FULL_HARTLEY || outer_axis == VI_MAX_AXES) {
    VI_TRY(vi_apply_transform(cx, transform, false, in, out));
    VI_FOR_EACH(k, transform->size, out[k] *= eigenvalues[k]);
    return vi_apply_transform(cx, transform, true, out, out);
  }
  const axis_pass fused = {.plan = transform->plans[outer_axis],
                           .has_forward = true,
                           .has_inverse = true,
                           .eigenvalues = eigenvalues,
                           .in = out,
                           .out = out};
  VI_TRY(transform_axes(cx, transform, outer_axis + 1, false, in, out));
  VI_TRY(run_axis_pass(cx, fused));
  return transform_axes(cx, transform, outer_axis + 1, true, out, out);
}
