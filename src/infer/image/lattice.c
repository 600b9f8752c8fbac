#include "infer/image/lattice.h"

#include <string.h>

static constexpr size_t MAX_PART_COUNT = 64;

/* A sampled pass visits about this many values, or one item in MAX_SAMPLE_STEP if that is more. */
static constexpr size_t SAMPLE_SIZE = 40'000;
static constexpr size_t MAX_SAMPLE_STEP = 11;

float *vi_allocate_field(vi_pool *pool, const vi_lattice *lattice) {
  return VI_NEW(pool, float, lattice->fft.size);
}

float *vi_allocate_multiplier(vi_pool *pool, const vi_lattice *lattice) {
  return VI_NEW(pool, float, lattice->fft.size / 2);
}

double vi_get_lattice_frequency(const vi_lattice *lattice, size_t axis, size_t k) {
  const double cycles = (double)k / (double)lattice->fft.extents.length[axis];
  return 2 * M_PI * (cycles > 0.5 ? cycles - 1 : cycles);
}

double vi_get_squared_line_frequency(const vi_lattice *lattice, size_t line) {
  const size_t length = lattice->fft.extents.length[1];
  return vi_square(vi_get_lattice_frequency(lattice, 0, line / length)) +
         vi_square(vi_get_lattice_frequency(lattice, 1, line % length));
}

static float get_difference_eigenvalue(const vi_lattice *lattice, size_t axis, size_t k) {
  return (float)vi_square(2 * sin(vi_get_lattice_frequency(lattice, axis, k) / 2));
}

static void fill_multipliers(const vi_lattice *lattice, float *laplacian, float *multiplicity) {
  const size_t *length = lattice->fft.extents.length;
  const size_t width = lattice->fft.stride / 2;
  for (size_t k = 0; k < width; k++) {
    const bool is_used = 2 * k <= length[2];
    const double copy_count = k == 0 || 2 * k == length[2] ? 1 : 2;
    laplacian[k] = is_used ? get_difference_eigenvalue(lattice, 2, k) : 1;
    multiplicity[k] = is_used ? (float)(copy_count / (double)vi_count_elements(lattice->fft.extents)) : 0;
  }
  for (size_t line = 1; line < lattice->fft.line_count; line++) {
    const float term = get_difference_eigenvalue(lattice, 0, line / length[1]) +
                       get_difference_eigenvalue(lattice, 1, line % length[1]);
    for (size_t k = 0; k < width; k++)
      laplacian[line * width + k] = laplacian[k] + term;
  }
}

vi_status vi_create_lattice(vi_context *cx, vi_pool *pool, vi_extents image, vi_extents margin,
                            vi_lattice *lattice) {
  vi_extents extents = image;
  *lattice = (vi_lattice){.image = image};
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    if (margin.length[axis] > 0)
      extents.length[axis] = vi_find_fast_fft_length(image.length[axis] + margin.length[axis]);
    if (extents.length[axis] > 1)
      lattice->axes[lattice->axis_count++] = axis;
  }
  VI_TRY(vi_create_real_fft(cx, pool, extents, &lattice->fft));
  float *laplacian = vi_allocate_multiplier(pool, lattice);
  float *multiplicity = VI_NEW(pool, float, lattice->fft.stride / 2);
  VI_TRY(vi_check_allocation(cx, pool));
  fill_multipliers(lattice, laplacian, multiplicity);
  lattice->laplacian = laplacian;
  lattice->multiplicity = multiplicity;
  return VI_OK;
}

size_t vi_get_adjacent_line(const vi_lattice *lattice, size_t line, size_t axis, bool is_forward) {
  const size_t length = lattice->fft.extents.length[axis];
  const size_t step = axis == 0 ? lattice->fft.extents.length[1] : 1;
  const size_t position = line / step % length;
  if (is_forward)
    return position + 1 < length ? line + step : line - position * step;
  return position > 0 ? line - step : line + (length - 1) * step;
}

VI_VECTORISED static void embed_line(const vi_lattice *lattice, size_t line, const double *image,
                                     vi_units units, float exterior, float *field) {
  const size_t *shape = lattice->image.length, *extents = lattice->fft.extents.length;
  const size_t plane = line / extents[1], row = line % extents[1];
  const size_t count = plane < shape[0] && row < shape[1] ? shape[2] : 0;
  const double factor = 1 / units.scale;
  float *out = field + line * lattice->fft.stride;
  for (size_t i = 0; i < count; i++)
    out[i] = (float)((image[(plane * shape[1] + row) * shape[2] + i] - units.offset) * factor);
  for (size_t i = count; i < lattice->fft.stride; i++)
    out[i] = i < extents[2] ? exterior : 0;
}

void vi_embed_image(const vi_lattice *lattice, const double *image, vi_units units, float exterior,
                    float *field) {
  VI_PARALLEL_FOR(lattice->fft.size, line, lattice->fft.line_count, 1,
                  embed_line(lattice, line, image, units, exterior, field));
}

VI_VECTORISED static void extract_line(const vi_lattice *lattice, size_t line, const float *field,
                                       vi_units units, double *image) {
  const size_t length = lattice->image.length[2];
  const float *in = field + vi_get_lattice_line(lattice, line) * lattice->fft.stride;
  for (size_t i = 0; i < length; i++)
    image[line * length + i] = units.offset + units.scale * in[i];
}

void vi_extract_image(const vi_lattice *lattice, const float *field, vi_units units, double *image) {
  VI_PARALLEL_FOR(lattice->fft.size, line, vi_count_image_lines(lattice), 1,
                  extract_line(lattice, line, field, units, image));
}

VI_VECTORISED void vi_load_differences(const vi_lattice *lattice, const float *field, size_t axis,
                                       size_t line, size_t first, size_t count, float *restrict out) {
  const size_t stride = lattice->fft.stride;
  const bool is_last_axis = axis + 1 == VI_MAX_AXES;
  const float *here = field + line * stride + first;
  const float *next =
      is_last_axis ? here + 1 : field + vi_get_adjacent_line(lattice, line, axis, true) * stride + first;
  for (size_t i = 0; i < count; i++)
    out[i] = next[i] - here[i];
  if (is_last_axis && first + count == lattice->fft.extents.length[2])
    out[count - 1] = field[line * stride] - here[count - 1];
}

VI_VECTORISED static void apply_line_adjoint(const vi_lattice *lattice, float *const *gradient, size_t line,
                                             float *field) {
  const size_t stride = lattice->fft.stride, length = lattice->fft.extents.length[2];
  float *restrict out = field + line * stride;
  memset(out, 0, stride * sizeof *out);
  for (size_t component = 0; component < lattice->axis_count; component++) {
    const size_t axis = lattice->axes[component];
    const float *here = gradient[component] + line * stride;
    if (axis + 1 == VI_MAX_AXES) {
      out[0] += here[length - 1] - here[0];
      for (size_t i = 1; i < length; i++)
        out[i] += here[i - 1] - here[i];
    } else {
      const float *previous = gradient[component] + vi_get_adjacent_line(lattice, line, axis, false) * stride;
      for (size_t i = 0; i < length; i++)
        out[i] += previous[i] - here[i];
    }
  }
}

void vi_apply_gradient_adjoint(const vi_lattice *lattice, float *const *gradient, float *field) {
  VI_PARALLEL_FOR(lattice->fft.size, line, lattice->fft.line_count, 1,
                  apply_line_adjoint(lattice, gradient, line, field));
}

static vi_sums run_strided_pass(vi_pass_kernel *kernel, const void *state, size_t count, size_t item_size,
                                size_t step) {
  const size_t visit_count = (count + step - 1) / step;
  const size_t part_count = vi_min(visit_count, MAX_PART_COUNT);
  vi_sums partial[MAX_PART_COUNT];
  VI_PARALLEL_FOR(visit_count * item_size, part, part_count, 1, {
    vi_sums sums = {};
    for (size_t k = part * visit_count / part_count; k < (part + 1) * visit_count / part_count; k++)
      kernel(state, k * step, sums.values);
    partial[part] = sums;
  });
  vi_sums total = {};
  for (size_t part = 0; part < part_count; part++)
    for (size_t k = 0; k < VI_COUNT(total.values); k++)
      total.values[k] += partial[part].values[k];
  return total;
}

vi_sums vi_run_pass(vi_pass_kernel *kernel, const void *state, size_t count, size_t item_size) {
  return run_strided_pass(kernel, state, count, item_size, 1);
}

/* An odd step does not resonate with blocks whose size is a power of two. */
vi_sums vi_run_sampled_pass(vi_pass_kernel *kernel, const void *state, size_t count, size_t item_size) {
  const size_t step = vi_min(vi_min(count * item_size / SAMPLE_SIZE, count / 32) | 1, MAX_SAMPLE_STEP);
  return run_strided_pass(kernel, state, count, item_size, step);
}
