/* The extended boundary of a 1-D convolution outside the image solver. The exterior is the signal's mirror
 * image plus a line at each end, whose level and slope are the coefficients of extra columns. */
#include "api/build_image.h"

#include "operator/convolution.h"

/* The default needs the adaptive priors' engine, and data that the four columns hardly deplete. */
static bool has_exterior_columns(const vi_builder *builder, const vi_convolution *convolution) {
  const vi_options *options = builder->options;
  if (!convolution || builder->model->grid.axis_count > 1)
    return false;
  if (options->boundary != VI_UNSET)
    return options->boundary == VI_BOUNDARY_EXTEND;
  return !builder->is_implicit && options->settings.method == VI_REFINED && !options->ends &&
         options->settings.noise != VI_NOISE_POISSON && builder->rows >= 32 && !options->penalties.count &&
         vi_count_matrices(builder->problem, VI_PRIOR_MATRIX, nullptr, nullptr) == 0 &&
         vi_parse_prior_choice(options->prior) != VI_PRIOR_SINGLE_PENALTY;
}

/* The image of depth^power beyond one end, where the first exterior sample has a depth of 1. Returns the
 * number of rows that it reaches. */
static size_t fill_exterior_column(vi_filter psf, bool is_right, double power, vi_matrix column) {
  const ptrdiff_t tap_count = (ptrdiff_t)vi_count_elements(psf.extents), size = (ptrdiff_t)column.rows;
  const double negligible = 1e-3 * vi_sum_filter(psf).mass;
  size_t reached_count = 0;
  for (ptrdiff_t row = 0; row < size; row++) {
    double sum = 0;
    for (ptrdiff_t tap = 0; tap < tap_count && (row < tap_count || size - row <= tap_count); tap++) {
      const ptrdiff_t index = row + tap_count / 2 - tap;
      const ptrdiff_t depth = is_right ? index - size + 1 : -index;
      sum += depth > 0 ? psf.taps[tap] * pow((double)depth, power) : 0;
    }
    column.values[row] = sum;
    reached_count += fabs(sum) > negligible;
  }
  return reached_count;
}

vi_status vi_append_exterior_columns(vi_context *cx, const vi_builder *builder) {
  const vi_convolution *convolution = vi_get_convolution(&builder->map);
  if (!has_exterior_columns(builder, convolution))
    return VI_OK;
  const vi_matrix given = builder->model->extra;
  const vi_matrix extra = vi_allocate_matrix(builder->pool, builder->rows, given.cols + 4);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  vi_copy_matrix(given, vi_view_columns(extra, 0, given.cols));
  size_t count = given.cols;
  for (size_t k = 0; k < 4; k++) {
    const size_t power = k % 2;
    count += fill_exterior_column(convolution->psf, k >= 2, (double)power, vi_view_columns(extra, count, 1)) >
             2 * power;
  }
  builder->model->extra = vi_view_columns(extra, 0, count);
  return VI_OK;
}
