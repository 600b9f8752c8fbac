/* A decay that is convolved with a measured instrument response r, as in time-correlated photon counting:
 *
 *   k(t, x) = integral over s < t of r(s - shift) exp(-(t - s) / x) ds.
 *
 * r is normalised to unit area, shifted by cubic interpolation, and then taken as piecewise linear, for which
 * the integral has an exact recurrence from one t to the next. */
#include "kernels/kernel.h"

#include <math.h>

/* Smaller entries are set to zero, because subnormal numbers would slow every product with H. */
static constexpr double MIN_ENTRY = 1e-35;

/* Linear interpolation smooths by a twelfth of the second difference, which is subtracted in advance. */
static double get_response(const double *irf, size_t count, ptrdiff_t index) {
  const size_t row = index < 0 ? 0 : vi_min((size_t)index, count - 1);
  const double second_difference = irf[row - (row > 0)] - 2 * irf[row] + irf[vi_min(row + 1, count - 1)];
  return irf[row] - second_difference / 12;
}

/* Catmull-Rom interpolation in the row index. `left` is the row at which the search starts and ends. */
static double interpolate_response(const double *irf, vi_data_coordinates points, double t, size_t *left) {
  while (*left + 2 < points.count && points.t[*left + 1] <= t)
    ++*left;
  const double u = fmin(fmax((t - points.t[*left]) / (points.t[*left + 1] - points.t[*left]), 0), 1);
  double p[4];
  for (ptrdiff_t k = 0; k < 4; k++)
    p[k] = get_response(irf, points.count, (ptrdiff_t)*left + k - 1);
  const double cubic = 3 * (p[1] - p[2]) + p[3] - p[0];
  const double quadratic = 2 * p[0] - 5 * p[1] + 4 * p[2] - p[3];
  return p[1] + u * (p[2] - p[0] + u * (quadratic + u * cubic)) / 2;
}

/* Fills the columns with the factors, for one step in t, on the previous row and on r at the step's two ends.
 */
static void fill_recurrence(double step, const vi_grid *grid, vi_matrix factors) {
  for (size_t j = 0; j < grid->size; j++) {
    const double x = grid->position[j];
    const double decay = exp(-step / x);
    const double mean_decay = -expm1(-step / x) * x / step;
    VI_AT(factors, j, 0) = decay;
    VI_AT(factors, j, 1) = grid->width[j] * x * (mean_decay - decay);
    VI_AT(factors, j, 2) = grid->width[j] * x * (1 - mean_decay);
  }
}

static vi_status integrate_response(vi_context *cx, const double *irf, vi_data_coordinates points,
                                    double *area) {
  *area = 0;
  for (size_t i = 1; i < points.count; i++) {
    if (!(points.t[i] > points.t[i - 1]))
      return VI_INPUT_ERROR(cx, "--irf needs increasing t, but row %zu has %g after %g", i + 1, points.t[i],
                            points.t[i - 1]);
    *area += (points.t[i] - points.t[i - 1]) * (irf[i] + irf[i - 1]) / 2;
  }
  return *area > 0 ? VI_OK : VI_INPUT_ERROR(cx, "the integral of --irf is %g; it must be positive", *area);
}

static vi_status fill_matrix(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                             const vi_grid *grid, vi_matrix transpose) {
  VI_SCRATCH(scratch);
  const vi_matrix factors = vi_allocate_matrix(&scratch, grid->size, 3);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const double *irf = spec->instrument.irf;
  const double shift = spec->parameters[0].value;
  double area, step = NAN;
  VI_TRY(integrate_response(cx, irf, points, &area));
  size_t left = 0;
  double response = interpolate_response(irf, points, points.t[0] - shift, &left) / area;
  vi_fill_matrix(vi_view_columns(transpose, 0, 1), 0);
  for (size_t i = 1; i < points.count; i++) {
    if (!(fabs(points.t[i] - points.t[i - 1] - step) < 1e-9 * step)) {
      step = points.t[i] - points.t[i - 1];
      fill_recurrence(step, grid, factors);
    }
    const double previous = response;
    response = interpolate_response(irf, points, points.t[i] - shift, &left) / area;
    for (size_t j = 0; j < grid->size; j++) {
      const double entry = VI_AT(factors, j, 0) * VI_AT(transpose, j, i - 1) +
                           VI_AT(factors, j, 1) * previous + VI_AT(factors, j, 2) * response;
      VI_AT(transpose, j, i) = fabs(entry) < MIN_ENTRY ? 0 : entry;
    }
  }
  return VI_OK;
}

static double get_mean_step(vi_data_coordinates points) {
  return (points.max - points.min) / (double)(points.count - 1);
}

static vi_status initialise(vi_context *, vi_data_coordinates points, const double *, vi_kernel_spec *spec) {
  spec->parameters[spec->parameter_count++] = (vi_kernel_parameter){
      .name = "shift", .lower = -INFINITY, .upper = INFINITY, .scale = get_mean_step(points)};
  return VI_OK;
}

/* A lifetime below one step is collinear with a shift of the response. */
static vi_status choose_default_grid(vi_context *cx, const vi_kernel_spec *, vi_data_coordinates points,
                                     double *first, double *last, size_t *size) {
  if (!(points.max > points.min))
    return VI_INPUT_ERROR(cx, "a default grid needs a range of times, but every t is %g", points.max);
  *first = get_mean_step(points);
  *last = 2 * (points.max - points.min);
  *size = 100;
  return VI_OK;
}

const vi_kernel vi_reconvolution_kernel = {
    .name = "decay",
    .equation = "d(t) = ∫ f(x) ∫ r(s − shift) exp(−(t − s)/x) ds d ln x + B, over s < t",
    .units = "x={t},area={d},peak_area={d},background={d},shift={t},mean={x},log_mean={x},mode={x},"
             "median={x},sd={x},peak_position={x}",
    .default_ends = "zero",
    .labels = {.x = "lifetime", .solution = "amplitude", .t = "time", .d = "signal"},
    .fill_matrix = fill_matrix,
    .initialise = initialise,
    .choose_default_grid = choose_default_grid,
    .add_quantities = vi_add_decay_quantities,
    .extra_columns = {{.name = "background", .evaluate = vi_evaluate_constant_column}},
    .edge_sensitive_quantities = "area, mean and log_mean",
    .has_log_grid = true,
    .requires_nonnegative_x = true};
