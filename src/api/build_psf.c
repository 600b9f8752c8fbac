/* Checks a psf, and recognises one that is in FFT order or in raw counts. */
#include "api/build_image.h"

/* A shorter axis cannot show where the psf's centre is. */
static constexpr size_t MIN_WRAPPED_LENGTH = 6;

/* A psf is in FFT order if, along each axis, its mass is concentrated on both sides of index 0. A causal
 * response is on one side only. */
static bool is_in_fft_order(vi_filter psf) {
  bool has_long_axis = false;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const vi_axis_view view = vi_view_along_axis(psf.extents, axis);
    if (view.length < MIN_WRAPPED_LENGTH)
      continue;
    double corner_moment = 0, centre_moment = 0, side_mass[2] = {};
    for (size_t tap = 0; tap < vi_count_elements(psf.extents); tap++) {
      const size_t index = tap / view.stride % view.length, lag = vi_min(index, view.length - index);
      const double mass = vi_square(psf.taps[tap]);
      corner_moment += mass * (double)lag;
      const size_t centre_distance = view.length / 2 - lag;
      centre_moment += mass * (double)centre_distance;
      side_mass[index > view.length / 2] += index > 0 ? mass : 0;
    }
    if (3 * corner_moment > 2 * centre_moment ||
        fmax(side_mass[0], side_mass[1]) > 10 * fmin(side_mass[0], side_mass[1]))
      return false;
    has_long_axis = has_long_axis || side_mass[0] > 0;
  }
  return has_long_axis;
}

/* out = factor * psf, with index 0 moved to the centre if `is_shifted`. */
static void copy_psf(vi_filter psf, double factor, bool is_shifted, double *out) {
  const size_t *shape = psf.extents.length;
  for (size_t tap = 0; tap < vi_count_elements(psf.extents); tap++) {
    size_t index[] = {tap / shape[2] / shape[1], tap / shape[2] % shape[1], tap % shape[2]};
    for (size_t axis = 0; is_shifted && axis < VI_MAX_AXES; axis++)
      index[axis] = (index[axis] + shape[axis] / 2) % shape[axis];
    out[(index[0] * shape[1] + index[1]) * shape[2] + index[2]] = factor * psf.taps[tap];
  }
}

/* The psf must have the data's number of axes, except that a 1-D signal accepts a row or a column vector. */
static vi_status check_psf(vi_context *cx, const vi_builder *builder, vi_filter *filter) {
  const vi_psf *psf = &builder->problem->psf;
  const size_t axis_count = builder->model->grid.axis_count - (isnan(builder->options->channel_axis) ? 0 : 1);
  *filter = (vi_filter){.taps = psf->values, .extents = vi_make_extents(psf->axes, psf->shape)};
  const size_t *length = filter->extents.length;
  const size_t tap_count = vi_count_elements(filter->extents);
  if (axis_count == 1 && vi_max(length[0], vi_max(length[1], length[2])) == tap_count)
    filter->extents = vi_make_extents(1, &tap_count);
  else if (psf->axes != axis_count && tap_count > 1)
    return VI_INPUT_ERROR(cx, "the psf has %zu %s, but the data have %zu%s", psf->axes,
                          psf->axes > 1 ? "dimensions" : "dimension", axis_count,
                          psf->axes + 1 == axis_count ? "; give --channel-axis if one holds channels" : "");
  const vi_matrix values = vi_as_column(psf->values, tap_count);
  VI_TRY(vi_check_entries(cx, values, "the psf", false));
  return vi_compute_max_abs(values) == 0 ? VI_INPUT_ERROR(cx, "the psf is all zeros") : VI_OK;
}

vi_status vi_prepare_psf(vi_context *cx, const vi_builder *builder, vi_filter *psf) {
  VI_TRY(check_psf(cx, builder, psf));
  const size_t tap_count = vi_count_elements(psf->extents);
  const int choice = builder->options->normalise_psf;
  const bool is_raw = choice == VI_NORMALISE_AUTO && builder->problem->psf.is_raw;
  const bool is_normalised = is_raw || choice == VI_NORMALISE_TRUE, is_shifted = is_in_fft_order(*psf);
  if (!is_normalised && !is_shifted)
    return VI_OK;
  const double sum = vi_sum_filter(*psf).sum;
  if (is_normalised && !(sum > 0))
    return VI_INPUT_ERROR(cx, "the psf's sum is %g, so it cannot be normalised", sum);
  double *taps = vi_allocate_doubles(builder->pool, tap_count);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  copy_psf(*psf, is_normalised ? 1 / sum : 1, is_shifted, taps);
  psf->taps = taps;
  if (is_raw && fabs(sum - 1) > 1e-6)
    vi_append_warning(builder->pool, &builder->model->notes,
                      "the psf is an image or holds unsigned integers, so it was divided by its sum, %g; "
                      "--normalise-psf false keeps its scale",
                      sum);
  if (is_shifted)
    vi_append_warning(
        builder->pool, &builder->model->notes,
        "the psf wraps around its first element, as in FFT order, so that element was taken as its centre");
  return VI_OK;
}
