/* Register-blocked direct convolution along the lines of the last axis:
 *
 *   out(i) = sum_t psf(t) in(i + centre - t).
 *
 * A separable psf, psf(t) = a(t0) b(t1) c(t2), is applied as one 1-D pass for each axis. */
#include "operator/direct_convolution.h"

#include "base/policy.h"
#include "base/simd.h"
#include <math.h>
#include <string.h>

static constexpr int LAST_AXIS = VI_MAX_AXES - 1;

/* The outputs that are accumulated in registers, and those in one parallel task. */
static constexpr int BLOCK_LENGTH = 4 * VI_LANES;
static constexpr int SEGMENT_LENGTH = 64 * BLOCK_LENGTH;

/* The number of parallel tasks of a separable convolution. */
static constexpr int STRIP_COUNT = 64;

/* An image with more samples does not fit in cache, so the next line is prefetched. */
static constexpr int MAX_CACHED_SAMPLES = 1 << 19;

/* Extracts the 1-D sections through the largest tap into `factors`, one axis after another, scaled so that
 * their outer product matches that tap. Returns true if it matches all taps. */
static bool factorise_separable_psf(vi_filter psf, double *factors) {
  const size_t *shape = psf.extents.length;
  const size_t tap_count = vi_count_elements(psf.extents);
  size_t pivot = 0;
  for (size_t tap = 0; tap < tap_count; tap++)
    if (fabs(psf.taps[tap]) > fabs(psf.taps[pivot]))
      pivot = tap;
  double *const axis_factors[] = {factors, factors + shape[0], factors + shape[0] + shape[1]};
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const vi_axis_view view = vi_view_along_axis(psf.extents, axis);
    const size_t section_start = pivot - pivot / view.stride % view.length * view.stride;
    const double divisor = axis == LAST_AXIS ? 1 : psf.taps[pivot];
    for (size_t k = 0; k < view.length; k++)
      axis_factors[axis][k] = psf.taps[section_start + k * view.stride] / divisor;
  }
  for (size_t tap = 0; tap < tap_count; tap++) {
    const size_t line = tap / shape[2];
    const double product =
        axis_factors[0][line / shape[1]] * axis_factors[1][line % shape[1]] * axis_factors[2][tap % shape[2]];
    if (!(fabs(product - psf.taps[tap]) <= 1e-14 * fabs(psf.taps[pivot])))
      return false;
  }
  return true;
}

vi_status vi_create_direct_convolution(vi_context *cx, vi_pool *pool, vi_filter psf, vi_extents extents,
                                       vi_boundary_choice boundary, vi_direct_convolution *direct) {
  const size_t *shape = psf.extents.length;
  const size_t tap_count = vi_count_elements(psf.extents);
  const size_t separable_tap_count = shape[0] + shape[1] + shape[2];
  const size_t size = vi_count_elements(extents);
  const size_t line_count = size / extents.length[LAST_AXIS];
  double *factors = vi_allocate_doubles(pool, separable_tap_count);
  VI_TRY(vi_check_allocation(cx, pool));
  /* The workspace holds one image, and another with padded lines. */
  *direct = (vi_direct_convolution){.extents = extents,
                                    .boundary = boundary,
                                    .passes = {psf},
                                    .workspace_size = 2 * size + line_count * shape[LAST_AXIS]};
  if (extents.length[LAST_AXIS] < BLOCK_LENGTH)
    return VI_OK;
  const bool is_separable_faster =
      separable_tap_count <= VI_MAX_DIRECT_CONVOLUTION_TAPS && 2 * separable_tap_count < tap_count;
  if (is_separable_faster && factorise_separable_psf(psf, factors)) {
    direct->passes[0] = (vi_filter){.taps = factors + shape[0] + shape[1], .extents = {{1, 1, shape[2]}}};
    direct->passes[1] = (vi_filter){.taps = factors + shape[0], .extents = {{1, shape[1], 1}}};
    direct->passes[2] = (vi_filter){.taps = factors, .extents = {{shape[0], 1, 1}}};
    direct->pass_count = shape[0] > 1 ? 3 : 2;
  } else if (tap_count <= VI_MAX_DIRECT_CONVOLUTION_TAPS) {
    direct->pass_count = 1;
  }
  return VI_OK;
}

typedef struct {
  const vi_direct_convolution *direct;
  vi_filter filter;
  ptrdiff_t direction; /* 1, or -1 for the adjoint */
  const double *in;    /* its lines are padded if the filter extends along the last axis */
  size_t in_stride;    /* between lines */
  double *out;
  size_t out_stride;
  const double *factor; /* if not nullptr, this multiple of the result is added to `out` */
} filter_pass;

/* Fills the padding before and after a line, by the boundary condition. */
static void fill_line_padding(const vi_direct_convolution *direct, double *line) {
  const size_t length = direct->extents.length[LAST_AXIS];
  const ptrdiff_t radius = (ptrdiff_t)(direct->passes[0].extents.length[LAST_AXIS] / 2);
  for (ptrdiff_t k = 0; k < 2 * radius; k++) {
    const ptrdiff_t index = k % 2 ? (ptrdiff_t)length + k / 2 : -1 - k / 2;
    const ptrdiff_t source = vi_resolve_boundary_index(direct->boundary, length, index);
    line[index] = source == VI_OUTSIDE_DOMAIN ? 0 : line[source];
  }
}

/* Returns the offset of the input from the output, for one tap along one axis. */
static ptrdiff_t get_tap_offset(const filter_pass *pass, size_t axis, size_t tap) {
  return pass->direction * ((ptrdiff_t)(pass->filter.extents.length[axis] / 2) - (ptrdiff_t)tap);
}

/* Lists the nonzero taps for one output line, each with the input that it multiplies for the line's first
 * sample. Returns their count. */
static size_t list_nonzero_taps(const filter_pass *pass, size_t line, double *weights,
                                const double **sources) {
  const size_t *shape = pass->direct->extents.length;
  const size_t *filter_shape = pass->filter.extents.length;
  const vi_boundary_choice boundary = pass->direct->boundary;
  size_t count = 0;
  for (size_t row = 0; row < filter_shape[0] * filter_shape[1]; row++) {
    const ptrdiff_t shifted_i = (ptrdiff_t)(line / shape[1]) + get_tap_offset(pass, 0, row / filter_shape[1]);
    const ptrdiff_t shifted_j = (ptrdiff_t)(line % shape[1]) + get_tap_offset(pass, 1, row % filter_shape[1]);
    const ptrdiff_t i = vi_resolve_boundary_index(boundary, shape[0], shifted_i);
    const ptrdiff_t j = vi_resolve_boundary_index(boundary, shape[1], shifted_j);
    if (i == VI_OUTSIDE_DOMAIN || j == VI_OUTSIDE_DOMAIN)
      continue;
    const double *input_line = pass->in + ((size_t)i * shape[1] + (size_t)j) * pass->in_stride;
    for (size_t k = 0; k < filter_shape[LAST_AXIS]; k++) {
      weights[count] = pass->filter.taps[row * filter_shape[LAST_AXIS] + k];
      sources[count] = input_line + get_tap_offset(pass, LAST_AXIS, k);
      count += weights[count] != 0;
    }
  }
  return count;
}

/* Computes at most SEGMENT_LENGTH outputs of one line, starting at `first`. A partial block at the end of the
 * line is moved back to overlap its predecessor, and stores only its new outputs. */
VI_VECTORISED static void convolve_segment(const filter_pass *pass, size_t line, size_t first) {
  const size_t length = pass->direct->extents.length[LAST_AXIS];
  const double *sources[VI_MAX_DIRECT_CONVOLUTION_TAPS];
  double weights[VI_MAX_DIRECT_CONVOLUTION_TAPS];
  double *out = pass->out + line * pass->out_stride;
  const size_t tap_count = list_nonzero_taps(pass, line, weights, sources);
  const bool needs_prefetch = vi_count_elements(pass->direct->extents) > MAX_CACHED_SAMPLES;
  const double *leading_source = out;
  if (tap_count > 0)
    leading_source = sources[pass->direction > 0 ? 0 : tap_count - 1];
  const double factor = pass->factor ? *pass->factor : 1;
  for (size_t next = first; next < vi_min(first + SEGMENT_LENGTH, length); next += BLOCK_LENGTH) {
    const size_t start = vi_min(next, length - BLOCK_LENGTH);
    vi_lanes sums[BLOCK_LENGTH / VI_LANES] = {};
    for (size_t k = start; needs_prefetch && k < start + BLOCK_LENGTH; k += VI_LANES) {
      __builtin_prefetch(leading_source + pass->in_stride + k, 0, 2);
      __builtin_prefetch(out + pass->out_stride + k, 1, 2);
    }
    for (size_t tap = 0; tap < tap_count; tap++) {
      const double weight = weights[tap];
      const double *source = sources[tap] + start;
#pragma GCC unroll 4
      for (size_t v = 0; v < VI_COUNT(sums); v++)
        VI_EACH_LANE(k)
          sums[v][k] += weight * source[v * VI_LANES + k];
    }
    for (size_t v = 0; start == next && v < VI_COUNT(sums); v++) {
      double *destination = out + start + v * VI_LANES;
      if (pass->factor)
        VI_EACH_LANE(k)
          destination[k] += factor * sums[v][k];
      else
        VI_EACH_LANE(k)
          destination[k] = sums[v][k];
    }
    for (size_t k = next; start < next && k < length; k++) {
      const double sum = sums[(k - start) / VI_LANES][(k - start) % VI_LANES];
      out[k] = pass->factor ? out[k] + factor * sum : sum;
    }
  }
}

/* Fuses the passes along the last two axes through one padded line buffer, which stays in cache. */
static void convolve_strip(filter_pass middle, filter_pass last, size_t first_line, size_t end_line,
                           double *line_buffer) {
  const size_t length = last.direct->extents.length[LAST_AXIS];
  middle.out = line_buffer;
  middle.out_stride = 0;
  last.in = line_buffer;
  last.in_stride = 0;
  for (size_t line = first_line; line < end_line; line++) {
    for (size_t first = 0; first < length; first += SEGMENT_LENGTH)
      convolve_segment(&middle, line, first);
    fill_line_padding(last.direct, line_buffer);
    for (size_t first = 0; first < length; first += SEGMENT_LENGTH)
      convolve_segment(&last, line, first);
  }
}

static void run_filter_pass(filter_pass pass) {
  const size_t size = vi_count_elements(pass.direct->extents);
  const size_t length = pass.direct->extents.length[LAST_AXIS];
  const size_t segments_per_line = (length + SEGMENT_LENGTH - 1) / SEGMENT_LENGTH;
  VI_PARALLEL_FOR(
      4 * size, task, size / length * segments_per_line, 1,
      convolve_segment(&pass, task / segments_per_line, task % segments_per_line * SEGMENT_LENGTH));
}

static void copy_and_pad_line(const vi_direct_convolution *direct, const double *source, double *line) {
  memcpy(line, source, direct->extents.length[LAST_AXIS] * sizeof *source);
  fill_line_padding(direct, line);
}

void vi_apply_direct_convolution(const vi_direct_convolution *direct, const double *adjoint_factor,
                                 const double *in, double *out, double *workspace) {
  const size_t size = vi_count_elements(direct->extents);
  const size_t length = direct->extents.length[LAST_AXIS];
  const size_t line_count = size / length;
  const size_t radius = direct->passes[0].extents.length[LAST_AXIS] / 2;
  const size_t padded_length = length + 2 * radius;
  const ptrdiff_t direction = adjoint_factor ? -1 : 1;
  double *padded = workspace + size + radius;
  const filter_pass last = {.direct = direct,
                            .filter = direct->passes[0],
                            .direction = direction,
                            .in = padded,
                            .in_stride = padded_length,
                            .out = out,
                            .out_stride = length,
                            .factor = adjoint_factor};
  if (direct->pass_count == 1) {
    VI_PARALLEL_FOR(size, line, line_count, 1,
                    copy_and_pad_line(direct, in + line * length, padded + line * padded_length));
    run_filter_pass(last);
    return;
  }
  if (direct->pass_count == 3) {
    run_filter_pass((filter_pass){.direct = direct,
                                  .filter = direct->passes[2],
                                  .direction = direction,
                                  .in = in,
                                  .in_stride = length,
                                  .out = workspace,
                                  .out_stride = length});
    in = workspace;
  }
  const filter_pass middle = {
      .direct = direct, .filter = direct->passes[1], .direction = direction, .in = in, .in_stride = length};
  const size_t strip_lines = (line_count + STRIP_COUNT - 1) / STRIP_COUNT;
  VI_PARALLEL_FOR(4 * size, line, line_count, strip_lines,
                  convolve_strip(middle, last, line, vi_min(line + strip_lines, line_count),
                                 padded + line * padded_length));
}
