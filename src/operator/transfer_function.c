/* Diagonalisation of a convolution H by a real orthonormal transform T. The eigenvalues follow from the first
 * column of H:
 *
 *   H = T' diag(eigenvalues) T,   eigenvalues(k) = (T H e_0)(k) / (T e_0)(k). */
#include "operator/transfer_function.h"

#include "base/simd.h"
#include <math.h>

size_t vi_wrap_index(ptrdiff_t index, size_t length, bool is_periodic) {
  const ptrdiff_t period = (ptrdiff_t)(is_periodic ? length : 2 * length);
  const size_t wrapped = (size_t)((index % period + period) % period);
  return wrapped < length ? wrapped : 2 * length - 1 - wrapped;
}

/* Computes a tap's offset from the centre along each axis. */
static void compute_tap_offsets(vi_filter filter, size_t tap, ptrdiff_t *offsets) {
  for (size_t axis = VI_MAX_AXES; axis-- > 0;) {
    const size_t length = filter.extents.length[axis];
    offsets[axis] = (ptrdiff_t)(tap % length) - (ptrdiff_t)(length / 2);
    tap /= length;
  }
}

double vi_compute_filter_asymmetry(vi_filter filter) {
  const size_t tap_count = vi_count_elements(filter.extents);
  const double scale = vi_compute_max_abs(vi_as_column(filter.taps, tap_count));
  double max_ratio = 0;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const vi_axis_view view = vi_view_along_axis(filter.extents, axis);
    double difference_squares = 0;
    double tap_squares = 0;
    for (size_t tap = 0; tap < tap_count; tap++) {
      const size_t j = tap / view.stride % view.length;
      const size_t reflected_j = view.length / 2 * 2 - j;
      const double reflected =
          reflected_j < view.length ? filter.taps[tap - j * view.stride + reflected_j * view.stride] : 0;
      difference_squares += vi_square((filter.taps[tap] - reflected) / scale);
      tap_squares += vi_square(filter.taps[tap] / scale);
    }
    max_ratio = fmax(max_ratio, difference_squares / tap_squares);
  }
  return sqrt(max_ratio);
}

/* Computes H e_0; for a periodic transform, already divided by the constant (T e_0)(k). For a cosine
 * transform, a tap at offset o is split equally between o and o - 1 along each axis, which symmetrises the
 * filter. */
static void compute_impulse_response(const vi_transform *transform, vi_filter filter, double *out) {
  const bool is_periodic = vi_is_periodic_transform(transform);
  const size_t corner_count = is_periodic ? 1 : 8;
  const double weight = is_periodic ? sqrt((double)transform->size) : 1.0 / 8;
  VI_FOR_EACH(k, transform->size, out[k] = 0);
  for (size_t tap = 0; tap < vi_count_elements(filter.extents); tap++) {
    if (filter.taps[tap] == 0)
      continue;
    ptrdiff_t offsets[VI_MAX_AXES];
    compute_tap_offsets(filter, tap, offsets);
    for (size_t corner = 0; corner < corner_count; corner++) {
      size_t index = 0;
      for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
        const size_t length = transform->extents.length[axis];
        const ptrdiff_t offset = offsets[axis] - (ptrdiff_t)((corner >> axis) & 1);
        index = index * length + vi_wrap_index(offset, length, is_periodic);
      }
      out[index] += filter.taps[tap] * weight;
    }
  }
}

/* (T e_0)(k) for the 1-D cosine transform. */
static double compute_impulse_coefficient(size_t k, size_t length) {
  const double normaliser = sqrt((k ? 2 : 1) / (double)length);
  return normaliser * cos(M_PI_2 * (double)k / (double)length);
}

vi_status vi_compute_transfer_function(vi_context *cx, const vi_transform *transform, vi_filter filter,
                                       double *transfer_function) {
  VI_SCRATCH(scratch);
  const size_t *shape = transform->extents.length;
  compute_impulse_response(transform, filter, transfer_function);
  VI_TRY(vi_apply_transform(cx, transform, false, transfer_function, transfer_function));
  if (vi_is_periodic_transform(transform))
    return VI_OK;
  double *reciprocals[VI_MAX_AXES];
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    reciprocals[axis] = vi_allocate_doubles(&scratch, shape[axis]);
    VI_TRY(vi_check_allocation(cx, &scratch));
    for (size_t k = 0; k < shape[axis]; k++)
      reciprocals[axis][k] = 1 / compute_impulse_coefficient(k, shape[axis]);
  }
  for (size_t line = 0; line < shape[0] * shape[1]; line++) {
    const double line_factor = reciprocals[0][line / shape[1]] * reciprocals[1][line % shape[1]];
    for (size_t k = 0; k < shape[2]; k++)
      transfer_function[line * shape[2] + k] *= line_factor * reciprocals[2][k];
  }
  return VI_OK;
}

/* Returns the line whose frequencies along the first two axes are the negatives of those of `line`. */
static size_t get_negated_line(vi_extents extents, size_t line) {
  const size_t i = vi_negate_frequency(line / extents.length[1], extents.length[0]);
  const size_t j = vi_negate_frequency(line % extents.length[1], extents.length[1]);
  return i * extents.length[1] + j;
}

/* The Hartley convolution theorem: y(k) = even(k) x(k) + odd(k) x(-k). Each pair (k, -k) is updated once,
 * from the earlier of its two lines. `sign` is -1 for the adjoint. */
static void multiply_hartley_line(vi_extents extents, size_t line, const double *transfer_function,
                                  double sign, double *x) {
  const size_t negated_line = get_negated_line(extents, line);
  if (line > negated_line)
    return;
  const size_t length = extents.length[2];
  const size_t pair_count = line < negated_line ? length : length / 2 + 1;
  for (size_t k = 0; k < pair_count; k++) {
    const size_t plus = line * length + k;
    const size_t minus = negated_line * length + vi_negate_frequency(k, length);
    const double even = (transfer_function[plus] + transfer_function[minus]) / 2;
    const double odd = sign * (transfer_function[plus] - transfer_function[minus]) / 2;
    const double x_plus = x[plus];
    const double x_minus = x[minus];
    x[plus] = even * x_plus + odd * x_minus;
    x[minus] = even * x_minus - odd * x_plus;
  }
}

void vi_apply_transfer_function(const vi_transform *transform, const double *transfer_function,
                                bool is_adjoint, double *coefficients) {
  const vi_extents extents = transform->extents;
  if (transform->kind == VI_TRANSFORM_FULL_HARTLEY)
    VI_PARALLEL_FOR(
        transform->size, line, extents.length[0] * extents.length[1], 1,
        multiply_hartley_line(extents, line, transfer_function, is_adjoint ? -1 : 1, coefficients));
  else
    VI_FOR_EACH(k, transform->size, coefficients[k] *= transfer_function[k]);
}

void vi_square_transfer_function(const vi_transform *transform, const double *transfer_function,
                                 double *power) {
  if (transform->kind != VI_TRANSFORM_FULL_HARTLEY) {
    VI_FOR_EACH(k, transform->size, power[k] = transfer_function[k] * transfer_function[k]);
    return;
  }
  const vi_extents extents = transform->extents;
  const size_t length = extents.length[2];
  for (size_t line = 0; line < extents.length[0] * extents.length[1]; line++) {
    const double *plus = transfer_function + line * length;
    const double *minus = transfer_function + get_negated_line(extents, line) * length;
    for (size_t k = 0; k < length; k++)
      power[line * length + k] = (vi_square(plus[k]) + vi_square(minus[vi_negate_frequency(k, length)])) / 2;
  }
}

/* The number of adjacent lines in one parallel task. */
static constexpr int STRIP_WIDTH = 256;

static size_t count_strips_per_slab(vi_axis_view view) {
  return (view.stride + STRIP_WIDTH - 1) / STRIP_WIDTH;
}

/* Computes the cosine coefficients of sum_k in(k) (basis vector k)^2 along one axis, for one strip of lines.
 * It uses cos^2(a) = (1 + cos(2 a)) / 2; a frequency 2 k above `length` aliases to 2 (length - k), negated.
 */
VI_VECTORISED static void expand_squared_cosines(vi_axis_view view, size_t strip, const double *in,
                                                 double *out) {
  const size_t slab = strip / count_strips_per_slab(view);
  const size_t first_line = strip % count_strips_per_slab(view) * STRIP_WIDTH;
  const size_t line_count = vi_min(STRIP_WIDTH, view.stride - first_line);
  const size_t offset = slab * view.length * view.stride + first_line;
  const double constant_scale = 1 / sqrt((double)view.length);
  const double cosine_scale = 1 / sqrt(2 * (double)view.length);
  double sums[STRIP_WIDTH] = {};
  in += offset;
  out += offset;
  for (size_t k = 0; k < view.length; k++) {
    const double *current = in + k * view.stride;
    const double *half = in + k / 2 * view.stride;
    const double *aliased = in + vi_negate_frequency(k / 2, view.length) * view.stride;
    for (size_t i = 0; i < line_count; i++) {
      sums[i] += current[i];
      out[k * view.stride + i] = k % 2 ? 0 : cosine_scale * (half[i] - aliased[i]);
    }
  }
  for (size_t i = 0; i < line_count; i++)
    out[i] = constant_scale * sums[i];
}

vi_status vi_convert_eigenvalues_to_diagonal(vi_context *cx, const vi_transform *transform,
                                             double *eigenvalues) {
  VI_SCRATCH(scratch);
  double *current = eigenvalues;
  double *next = vi_allocate_doubles(&scratch, transform->size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    if (transform->extents.length[axis] == 1)
      continue;
    const vi_axis_view view = vi_view_along_axis(transform->extents, axis);
    VI_PARALLEL_FOR(transform->size, strip, view.slab_count * count_strips_per_slab(view), 1,
                    expand_squared_cosines(view, strip, current, next));
    double *previous = current;
    current = next;
    next = previous;
  }
  return vi_apply_transform(cx, transform, true, current, eigenvalues);
}
