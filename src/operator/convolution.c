/* Discrete convolution with zero, periodic or reflecting boundaries:
 *
 *   (H x)(i) = sum_t psf(t) x(i + centre - t).
 *
 * A small psf is applied by direct summation, and any other by the convolution theorem. If no transform
 * diagonalises H, the image is padded and convolved periodically (circulant embedding). */
#include "operator/convolution.h"

#include "base/policy.h"
#include "base/simd.h"
#include "operator/real_fft.h"
#include <string.h>

static constexpr double SYMMETRY_TOLERANCE = 1e-12;

/* Fills the padding with reflected samples; or, for the adjoint, adds the padding to those samples. Along
 * each axis the padded array holds the image, then the padding after it, and last the padding at negative
 * indices. */
static void reflect_padding(const vi_convolution *convolution, bool is_adjoint, double *padded) {
  if (convolution->boundary != VI_BOUNDARY_REFLECT)
    return;
  for (size_t step = 0; step < VI_MAX_AXES; step++) {
    const size_t axis = is_adjoint ? VI_MAX_AXES - 1 - step : step;
    const size_t length = convolution->extents.length[axis];
    const size_t tap_count = convolution->psf.extents.length[axis];
    const size_t radius = tap_count / 2;
    const vi_axis_view view = vi_view_along_axis(convolution->transform.extents, axis);
    for (size_t k = 0; k + 1 < tap_count; k++) {
      const ptrdiff_t index = k < radius ? (ptrdiff_t)(length + k) : (ptrdiff_t)radius - (ptrdiff_t)k - 1;
      const size_t padding_offset = vi_wrap_index(index, view.length, true) * view.stride;
      const size_t image_offset =
          (size_t)vi_resolve_boundary_index(convolution->boundary, length, index) * view.stride;
      for (double *slab = padded; slab < padded + convolution->transform.size;
           slab += view.length * view.stride)
        for (size_t i = 0; i < view.stride; i++)
          if (is_adjoint)
            slab[image_offset + i] += slab[padding_offset + i];
          else
            slab[padding_offset + i] = slab[image_offset + i];
    }
  }
}

/* Fills one line of the padded array with the image's samples and zeros. */
static void pad_line(const vi_convolution *convolution, size_t padded_line, const double *image,
                     double *padded) {
  const size_t *shape = convolution->extents.length;
  const size_t *padded_shape = convolution->transform.extents.length;
  const size_t i = padded_line / padded_shape[1];
  const size_t j = padded_line % padded_shape[1];
  const size_t sample_count = i < shape[0] && j < shape[1] ? shape[2] : 0;
  double *destination = padded + padded_line * padded_shape[2];
  if (sample_count > 0)
    memcpy(destination, image + (i * shape[1] + j) * shape[2], sample_count * sizeof *image);
  memset(destination + sample_count, 0, (padded_shape[2] - sample_count) * sizeof *image);
}

/* Copies one line of the image from the padded array, or adds `*adjoint_factor` times it. */
VI_VECTORISED static void crop_line(const vi_convolution *convolution, size_t line, const double *padded,
                                    const double *adjoint_factor, double *image) {
  const vi_extents extents = convolution->extents;
  const vi_extents padded_extents = convolution->transform.extents;
  const size_t padded_line = line / extents.length[1] * padded_extents.length[1] + line % extents.length[1];
  const double *restrict source = padded + padded_line * padded_extents.length[2];
  double *restrict destination = image + line * extents.length[2];
  for (size_t k = 0; k < extents.length[2]; k++)
    destination[k] = adjoint_factor ? destination[k] + *adjoint_factor * source[k] : source[k];
}

/* out = H in if `adjoint_factor` is nullptr, and otherwise out += *adjoint_factor H' in. */
static vi_status convolve_image(vi_context *cx, const vi_convolution *convolution,
                                const double *adjoint_factor, const double *in, double *out,
                                double *workspace) {
  const vi_transform *transform = &convolution->transform;
  const bool is_adjoint = adjoint_factor != nullptr;
  if (convolution->direct.pass_count > 0) {
    vi_apply_direct_convolution(&convolution->direct, adjoint_factor, in, out, workspace);
    return VI_OK;
  }
  if (!convolution->is_diagonalised) {
    const size_t padded_line_count = transform->size / transform->extents.length[2];
    VI_PARALLEL_FOR(transform->size, line, padded_line_count, 1, pad_line(convolution, line, in, workspace));
    if (!is_adjoint)
      reflect_padding(convolution, false, workspace);
    in = workspace;
  }
  if (transform->kind == VI_TRANSFORM_FULL_HARTLEY) {
    VI_TRY(vi_apply_transform(cx, transform, false, in, workspace));
    vi_apply_transfer_function(transform, convolution->transfer_function, is_adjoint, workspace);
    VI_TRY(vi_apply_transform(cx, transform, true, workspace, workspace));
  } else {
    VI_TRY(vi_apply_spectral_multiplier(cx, transform, convolution->transfer_function, in, workspace));
  }
  if (is_adjoint && !convolution->is_diagonalised)
    reflect_padding(convolution, true, workspace);
  const size_t line_count = convolution->extents.length[0] * convolution->extents.length[1];
  VI_PARALLEL_FOR(transform->size, line, line_count, 1,
                  crop_line(convolution, line, workspace, adjoint_factor, out));
  return VI_OK;
}

static vi_status apply_convolution(vi_context *cx, const vi_operator *op, vi_matrix x, vi_matrix out,
                                   double *workspace) {
  for (size_t j = 0; j < x.cols; j++)
    VI_TRY(convolve_image(cx, op->state, nullptr, vi_get_column(x, j), vi_get_column(out, j), workspace));
  return VI_OK;
}

static vi_status add_convolution_adjoint(vi_context *cx, const vi_operator *op, double factor, vi_matrix y,
                                         vi_matrix out, double *workspace) {
  for (size_t j = 0; j < y.cols; j++)
    VI_TRY(convolve_image(cx, op->state, &factor, vi_get_column(y, j), vi_get_column(out, j), workspace));
  return VI_OK;
}

/* Returns the column of H that `tap` contributes to in `row`, or VI_OUTSIDE_DOMAIN. */
static ptrdiff_t find_tap_column(const vi_convolution *convolution, size_t row, size_t tap) {
  size_t column = 0;
  size_t stride = 1;
  for (size_t axis = VI_MAX_AXES; axis-- > 0;) {
    const size_t length = convolution->extents.length[axis];
    const size_t tap_count = convolution->psf.extents.length[axis];
    const ptrdiff_t shifted = (ptrdiff_t)(row % length + tap_count / 2) - (ptrdiff_t)(tap % tap_count);
    const ptrdiff_t index = vi_resolve_boundary_index(convolution->boundary, length, shifted);
    if (index == VI_OUTSIDE_DOMAIN)
      return VI_OUTSIDE_DOMAIN;
    column += (size_t)index * stride;
    stride *= length;
    row /= length;
    tap /= tap_count;
  }
  return (ptrdiff_t)column;
}

static vi_status convert_convolution_to_csr(vi_context *cx, vi_pool *pool, const vi_operator *op,
                                            vi_csr_matrix *matrix) {
  const vi_convolution *convolution = op->state;
  const double *taps = convolution->psf.taps;
  const size_t tap_count = vi_count_elements(convolution->psf.extents);
  VI_TRY(vi_create_csr_matrix(cx, pool, op->rows, op->cols, op->rows * tap_count, matrix));
  for (size_t row = 0; row < op->rows; row++) {
    for (size_t tap = 0; tap < tap_count; tap++) {
      const ptrdiff_t column = taps[tap] != 0 ? find_tap_column(convolution, row, tap) : VI_OUTSIDE_DOMAIN;
      if (column != VI_OUTSIDE_DOMAIN)
        vi_append_csr_entry(matrix, (size_t)column, taps[tap]);
    }
    vi_finish_csr_row(matrix);
  }
  return VI_OK;
}

static const vi_operator_ops CONVOLUTION_OPS = {.apply = apply_convolution,
                                                .add_adjoint_product = add_convolution_adjoint,
                                                .to_sparse = convert_convolution_to_csr};

const vi_convolution *vi_get_convolution(const vi_operator *op) {
  return op->ops == &CONVOLUTION_OPS ? op->state : nullptr;
}

/* Zero padding can be shared by both ends of an axis, so it needs only half the length. */
static vi_extents compute_padded_extents(vi_extents extents, vi_extents psf_extents,
                                         vi_boundary_choice boundary) {
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const size_t padding =
        boundary == VI_BOUNDARY_ZERO ? psf_extents.length[axis] / 2 : psf_extents.length[axis] - 1;
    extents.length[axis] = vi_find_fast_fft_length(extents.length[axis] + padding);
  }
  return extents;
}

static vi_transform_kind choose_transform_kind(bool is_symmetric, vi_boundary_choice boundary) {
  if (!is_symmetric)
    return VI_TRANSFORM_FULL_HARTLEY;
  return boundary == VI_BOUNDARY_REFLECT ? VI_TRANSFORM_COSINE : VI_TRANSFORM_SEPARABLE_HARTLEY;
}

vi_status vi_create_convolution(vi_context *cx, vi_pool *pool, vi_filter psf, vi_extents extents,
                                vi_boundary_choice boundary, vi_operator *op) {
  const bool is_symmetric = vi_compute_filter_asymmetry(psf) < SYMMETRY_TOLERANCE;
  const vi_transform_kind kind = choose_transform_kind(is_symmetric, boundary);
  const bool is_diagonalised = kind == VI_TRANSFORM_COSINE || boundary == VI_BOUNDARY_PERIODIC;
  const vi_extents padded =
      is_diagonalised ? extents : compute_padded_extents(extents, psf.extents, boundary);
  vi_convolution *convolution = VI_NEW(pool, vi_convolution, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *convolution = (vi_convolution){
      .psf = psf, .extents = extents, .boundary = boundary, .is_diagonalised = is_diagonalised};
  if (is_symmetric || boundary != VI_BOUNDARY_REFLECT)
    VI_TRY(vi_create_direct_convolution(cx, pool, psf, extents, boundary, &convolution->direct));
  const bool is_direct = convolution->direct.pass_count > 0;
  *op = (vi_operator){.ops = &CONVOLUTION_OPS,
                      .rows = vi_count_elements(extents),
                      .cols = vi_count_elements(extents),
                      .workspace_size =
                          is_direct ? convolution->direct.workspace_size : vi_count_elements(padded),
                      .state = convolution};
  if (is_direct && !is_diagonalised)
    return VI_OK;
  convolution->transfer_function = vi_allocate_doubles(pool, vi_count_elements(padded));
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_create_transform(cx, pool, kind, padded, &convolution->transform));
  return vi_compute_transfer_function(cx, &convolution->transform, psf, convolution->transfer_function);
}

/* Applies H'H to a unit impulse, on a periodic grid that is large enough to avoid wrap-around. */
static vi_status compute_psf_autocorrelation(vi_context *cx, vi_pool *pool, vi_filter psf,
                                             vi_filter *autocorrelation) {
  vi_extents extents;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++)
    extents.length[axis] = 2 * psf.extents.length[axis] - 1;
  vi_operator op;
  VI_TRY(vi_create_convolution(cx, pool, psf, extents, VI_BOUNDARY_PERIODIC, &op));
  const vi_convolution *periodic = op.state;
  double *taps = vi_allocate_zeros(pool, op.rows, sizeof *taps);
  double *power = vi_allocate_doubles(pool, op.rows);
  VI_TRY(vi_check_allocation(cx, pool));
  taps[op.rows / 2] = 1;
  vi_square_transfer_function(&periodic->transform, periodic->transfer_function, power);
  *autocorrelation = (vi_filter){.taps = taps, .extents = extents};
  return vi_apply_spectral_multiplier(cx, &periodic->transform, power, taps, taps);
}

/* Away from the boundary, H'H is the convolution with the psf's autocorrelation. Even for a zero boundary, a
 * cosine preconditioner needs a third fewer iterations than a sine preconditioner. */
vi_status vi_compute_power_spectrum(vi_context *cx, vi_pool *pool, const vi_convolution *convolution,
                                    vi_transform *transform, double *power) {
  VI_SCRATCH(scratch);
  *transform = convolution->transform;
  if (convolution->is_diagonalised) {
    vi_square_transfer_function(transform, convolution->transfer_function, power);
    return VI_OK;
  }
  vi_filter autocorrelation;
  VI_TRY(compute_psf_autocorrelation(cx, &scratch, convolution->psf, &autocorrelation));
  const bool is_oblique =
      vi_compute_filter_asymmetry(autocorrelation) > VI_MAX_COSINE_PRECONDITIONER_ASYMMETRY;
  VI_TRY(vi_create_transform(cx, pool, is_oblique ? VI_TRANSFORM_FULL_HARTLEY : VI_TRANSFORM_COSINE,
                             convolution->extents, transform));
  VI_TRY(vi_compute_transfer_function(cx, transform, autocorrelation, power));
  VI_FOR_EACH(k, transform->size, power[k] = power[k] < 0 ? -power[k] : power[k]);
  return VI_OK;
}
