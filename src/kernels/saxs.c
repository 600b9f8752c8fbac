/* The indirect Fourier transform of small-angle scattering, by the trapezoid rule. For the pair-distance
 * distribution p(r),
 *
 *   I(q) = 4 pi * integral of p(r) sin(q r) / (q r) dr. */
#include "kernels/kernel.h"

#include "stats/distributions.h"
#include <math.h>

static constexpr double MAX_GUINIER_PRODUCT = 1.3; /* of q and Rg */
static constexpr size_t MIN_GUINIER_COUNT = 5;

/* The two radii disagree if they differ by this many sds, beyond the relative error of Guinier's
 * approximation. */
static constexpr double MAX_RADIUS_Z_SCORE = 3;
static constexpr double GUINIER_RELATIVE_ERROR = 0.03;

static void fill_row(const vi_kernel_spec *, double q, const vi_grid *grid, double *row) {
  for (size_t j = 0; j < grid->size; j++) {
    const double phase = q * grid->position[j];
    const double sinc = phase == 0 ? 1 : sin(phase) / phase;
    row[j] = 4 * M_PI * grid->width[j] * sinc;
  }
}

/* The data resolve distances up to about 2 pi / q, for the smallest q or the spacing of q, whichever is
 * larger. */
static vi_status choose_default_grid(vi_context *cx, const vi_kernel_spec *, vi_data_coordinates points,
                                     double *first, double *last, size_t *size) {
  if (points.min < 0 || points.max <= points.min)
    return VI_INPUT_ERROR(cx, "q must cover a range that is not negative, but it runs from %g to %g",
                          points.min, points.max);
  const double q_spacing = points.max / (double)vi_min(points.count, 300);
  *first = 0;
  *last = 2 * M_PI / fmax(points.min, q_spacing);
  *size = 101;
  return VI_OK;
}

/* The resolution in r is pi / q_max. */
static double compute_min_extent(vi_data_coordinates points) { return M_PI / points.max; }

/* The radius of gyration, rg^2 = integral of r^2 p / (2 integral of p), and the forward intensity i0 = I(0).
 */
static vi_status add_quantities(vi_context *cx, const vi_kernel_spec *, const vi_grid *grid,
                                vi_quantity_list *list) {
  double *rg_numerator, *rg_denominator, *i0_weights;
  VI_TRY(vi_add_ratio(cx, list, "rg", sqrt, &rg_numerator, &rg_denominator));
  VI_TRY(vi_add_sum(cx, list, "i0", &i0_weights));
  for (size_t j = 0; j < grid->size; j++) {
    rg_numerator[j] = grid->width[j] * vi_square(grid->position[j]);
    rg_denominator[j] = 2 * grid->width[j];
    i0_weights[j] = 4 * M_PI * grid->width[j];
  }
  return VI_OK;
}

/* Weighted least squares of ln I = ln I(0) - (q Rg)^2 / 3 over q < max_q. The weights use the fitted law,
 * with the radius `rg`. Leaves `summary` unchanged if there are too few rows, or if the slope is not
 * negative. */
static void fit_guinier_law(vi_data_coordinates points, const vi_solution *solution, double background,
                            double rg, double i0, vi_summary *summary) {
  const vi_whitening *whitening = solution->whitening;
  double total = 0, sum_u = 0, sum_uu = 0, sum_y = 0, sum_uy = 0;
  size_t count = 0;
  for (size_t i = 0; i < whitening->rows; i++) {
    const double q = points.t[vi_get_source_row(whitening, i)];
    if (q * rg > MAX_GUINIER_PRODUCT)
      continue;
    const double scale = whitening->scale ? whitening->scale[i] : 1;
    const double u = q * q / 3, fitted = i0 * exp(-u * rg * rg);
    const double y = (solution->data[i] / scale - background) / fitted - 1 - u * rg * rg;
    const double weight = vi_square(fitted * scale / solution->fit.sigma);
    total += weight;
    sum_u += weight * u;
    sum_uu += weight * u * u;
    sum_y += weight * y;
    sum_uy += weight * u * y;
    count++;
  }
  const double spread = sum_uu - sum_u * sum_u / total;
  const double squared_radius = (sum_u * sum_y / total - sum_uy) / spread;
  if (count < MIN_GUINIER_COUNT || !(squared_radius > 0))
    return;
  summary->mean = summary->median = sqrt(squared_radius);
  summary->sd = 1 / (2 * summary->mean * sqrt(spread));
}

/* Appends guinier_rg, and compares it with rg. */
static vi_status check_guinier_radius(vi_context *cx, const vi_kernel_spec *, vi_data_coordinates points,
                                      vi_solution *solution, vi_summary_list *derived) {
  if (solution->whitening->cholesky.values || solution->model->prior_mean)
    return VI_OK;
  const vi_summary rg = vi_find_summary(derived, "rg");
  const double background = vi_find_summary(derived, "background").mean;
  const double i0 = vi_find_summary(derived, "i0").mean;
  vi_summary guinier = vi_make_point_summary("guinier_rg", NAN, false);
  for (int iteration = 0; iteration < 3; iteration++)
    fit_guinier_law(points, solution, isnan(background) ? 0 : background,
                    isnan(guinier.mean) ? rg.mean : guinier.mean, i0, &guinier);
  if (isnan(guinier.mean))
    return VI_OK;
  const double half_width = guinier.sd * vi_student_quantile((1 + derived->level) / 2, INFINITY);
  guinier.lower = guinier.mean - half_width;
  guinier.upper = guinier.mean + half_width;
  const double tolerance = MAX_RADIUS_Z_SCORE * hypot(guinier.sd, rg.sd) + GUINIER_RELATIVE_ERROR * rg.mean;
  if (fabs(guinier.mean - rg.mean) > tolerance)
    vi_append_warning(
        solution->pool, &solution->fit.warnings,
        "guinier_rg is %.4g, but rg is %.4g, which suggests aggregation or repulsion between the "
        "particles; exclude the smallest q with --where",
        guinier.mean, rg.mean);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  return vi_append_summary(cx, derived, guinier);
}

const vi_kernel vi_saxs_kernel = {
    .name = "saxs",
    .equation = "I(q) = 4π ∫ p(r) sin(q r) / (q r) dr",
    .column_names = {.t = "q|s", .d = "I|I(q)|intensity|int", .sigma = "sigma|error|err|sd|dI"},
    .units =
        "x=1/{t},rg={x},guinier_rg={x},dmax={x},i0={d},background={d},mean={x},mode={x},median={x},sd={x}",
    .default_columns = "t,d,sigma",
    .default_ends = "zero",
    .labels = {.x = "distance r", .solution = "p(r)", .t = "q", .d = "intensity", .logarithmic_data = true},
    .fill_row = fill_row,
    .choose_default_grid = choose_default_grid,
    .compute_min_extent = compute_min_extent,
    .add_quantities = add_quantities,
    .review_solution = check_guinier_radius,
    .extra_columns = {VI_CANDIDATE_BACKGROUND},
    .requires_nonnegative_x = true};
