/* The residuals section: standardised leave-one-out residuals, and their histogram and Q-Q plot against the
 * fitted noise distribution. */
#include "report/sections.h"

#include "stats/order_statistics.h"
#include <math.h>

static constexpr int CURVE_POINT_COUNT = 200;
static constexpr int MAX_LISTED_OUTLIERS = 60;
static constexpr int MIN_HISTOGRAM_COUNT = 5;

/* The CDF of the noise u is tabulated by the midpoint rule in s = asinh u, on |s| <= CDF_LIMIT. */
static constexpr int CDF_CELL_COUNT = 4000;
static constexpr double CDF_LIMIT = 40;

static double compute_density(const vi_skew_t *distribution, double u) {
  double log_density;
  vi_compute_skew_t_lower_bounds(distribution, &u, nullptr, 1, &log_density);
  return exp(log_density);
}

/* Returns s at a fractional cell index. */
static double get_cdf_coordinate(double index) { return CDF_LIMIT * (2 * index / CDF_CELL_COUNT - 1); }

/* Sets quantiles[i] to the quantile of probability (i + 1/2) / count. */
static void compute_quantiles(const vi_skew_t *distribution, double *quantiles, size_t count) {
  double mass[CDF_CELL_COUNT];
  double total_mass = 0;
  for (size_t cell = 0; cell < CDF_CELL_COUNT; cell++) {
    const double s = get_cdf_coordinate((double)cell + 0.5);
    mass[cell] = compute_density(distribution, sinh(s)) * cosh(s);
    total_mass += mass[cell];
  }
  double cumulative_mass = 0;
  for (size_t i = 0, cell = 0; i < count; i++) {
    const double target_mass = total_mass * ((double)i + 0.5) / (double)count;
    for (; cell + 1 < CDF_CELL_COUNT && cumulative_mass + mass[cell] < target_mass; cell++)
      cumulative_mass += mass[cell];
    quantiles[i] = sinh(get_cdf_coordinate((double)cell + (target_mass - cumulative_mass) / mass[cell]));
  }
}

static vi_axis create_residual_axis(const char *label, const double *values, size_t count) {
  const bool has_large_values = vi_compute_max_abs(vi_as_column(values, count)) > 12;
  return (vi_axis){.label = label, .scale = has_large_values ? VI_ASINH : VI_LINEAR};
}

static vi_status add_quantile_plot(vi_context *cx, vi_page *page, const vi_skew_t *distribution,
                                   const double *sorted, size_t count) {
  double *expected = vi_allocate_doubles(page->pool, count);
  VI_TRY(vi_check_allocation(cx, page->pool));
  compute_quantiles(distribution, expected, count);
  const double extremes[] = {expected[0], expected[count - 1], sorted[0], sorted[count - 1]};
  const double *diagonal = vi_copy_to_page(page, extremes, 2, 1);
  vi_figure *figure = vi_add_figure(page, "quantiles", VI_HALF_WIDTH,
                                    "Q-Q plot. Residuals from the fitted distribution follow the line.");
  figure->x = create_residual_axis("quantile of the fitted distribution", extremes, VI_COUNT(extremes));
  figure->y = create_residual_axis("residual / \u03c3", extremes, VI_COUNT(extremes));
  vi_add_layer(figure, (vi_layer){.mark = VI_DOTS,
                                  .colour = VI_GREY,
                                  .label = "residuals",
                                  .count = count,
                                  .x = expected,
                                  .y = sorted});
  vi_add_layer(figure, (vi_layer){.mark = VI_LINE,
                                  .colour = VI_BLUE,
                                  .label = "fitted distribution",
                                  .count = 2,
                                  .x = diagonal,
                                  .y = diagonal});
  return VI_OK;
}

/* A histogram's outline is a step function with two vertices for each bin. */
typedef struct {
  double low, high;
  size_t vertex_count, excluded_count;
  double *edges, *heights, *baseline;
} histogram;

/* The range covers the central 99% of the values and the bulk of the distribution, within [-8, 8]. */
static vi_status compute_histogram(vi_context *cx, vi_pool *pool, double skewness, const double *sorted,
                                   size_t count, histogram *out) {
  const size_t tail_count = count / 200;
  const double low = fmax(fmin(sorted[tail_count], skewness > 1 ? -1.5 : -3.5), -8);
  const double high = fmin(fmax(sorted[count - 1 - tail_count], skewness < -1 ? 1.5 : 3.5), 8);
  const size_t bin_count = (size_t)fmin(fmax((high - low) * cbrt((double)count) / 2.7, 10), 60);
  const double bin_width = (high - low) / (double)bin_count;
  *out = (histogram){.low = low,
                     .high = high,
                     .vertex_count = 2 * bin_count,
                     .excluded_count = count,
                     .edges = vi_allocate_doubles(pool, 2 * bin_count),
                     .heights = VI_NEW(pool, double, 2 * bin_count),
                     .baseline = VI_NEW(pool, double, 2 * bin_count)};
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < count; i++)
    if (sorted[i] >= low && sorted[i] <= high) {
      const size_t bin = vi_min((size_t)((sorted[i] - low) / bin_width), bin_count - 1);
      out->heights[2 * bin] += 1 / (bin_width * (double)count);
      out->excluded_count--;
    }
  for (size_t bin = 0; bin < bin_count; bin++) {
    out->edges[2 * bin] = low + bin_width * (double)bin;
    out->edges[2 * bin + 1] = low + bin_width * (double)(bin + 1);
    out->heights[2 * bin + 1] = out->heights[2 * bin];
  }
  return VI_OK;
}

static vi_status add_histogram(vi_context *cx, vi_page *page, const vi_result_report *report,
                               const vi_skew_t *distribution, const double *sorted, size_t count) {
  histogram bins;
  VI_TRY(compute_histogram(cx, page->pool, distribution->alpha, sorted, count, &bins));
  const double step = (bins.high - bins.low) / (CURVE_POINT_COUNT - 1);
  const double *u = vi_create_sequence(page, bins.low, step, CURVE_POINT_COUNT);
  double *density = vi_allocate_doubles(page->pool, CURVE_POINT_COUNT);
  VI_TRY(vi_check_allocation(cx, page->pool));
  double max_density = vi_compute_max_abs(vi_as_column(bins.heights, bins.vertex_count));
  for (size_t k = 0; k < CURVE_POINT_COUNT; k++) {
    density[k] = compute_density(distribution, u[k]);
    max_density = fmax(max_density, density[k]);
  }
  const char *caption =
      vi_has_noise_scale(report)
          ? vi_format_string(page->pool, "The residuals and the fitted %s distribution.", report->info->noise)
          : "The deviance residuals and the standard normal distribution, which they follow at high counts.";
  if (bins.excluded_count > 0)
    caption =
        vi_format_string(page->pool, "%s Outside the plotted range: %zu.", caption, bins.excluded_count);
  vi_figure *figure = vi_add_figure(page, "noise", VI_HALF_WIDTH, caption);
  figure->x.label = "residual / \u03c3";
  figure->y = (vi_axis){.label = "density", .high = 1.06 * max_density};
  vi_add_layer(figure, (vi_layer){.mark = VI_BAND,
                                  .colour = VI_BLACK,
                                  .label = "residuals",
                                  .count = bins.vertex_count,
                                  .x = bins.edges,
                                  .y = bins.baseline,
                                  .end = bins.heights});
  vi_add_layer(figure, (vi_layer){.mark = VI_LINE,
                                  .colour = VI_BLUE,
                                  .label = "fitted distribution",
                                  .count = CURVE_POINT_COUNT,
                                  .x = u,
                                  .y = density});
  return VI_OK;
}

/* A leave-one-out residual includes the variance of its prediction. Dividing by sqrt(1 + that variance /
 * sigma^2) makes it comparable with the noise. */
static vi_status add_distribution_plots(vi_context *cx, vi_page *page, const vi_result_report *report,
                                        const vi_residuals *residuals) {
  VI_SCRATCH(scratch);
  const double nu = residuals->is_heavy_tailed ? vi_get_hyperparameter_median(report, "nu") : INFINITY;
  const double alpha = residuals->is_skewed ? vi_get_hyperparameter_median(report, "alpha") : 0;
  vi_skew_t distribution = {};
  vi_set_skew_t_parameters(&distribution, nu, alpha);
  double *u = vi_allocate_doubles(&scratch, residuals->count);
  double *sorted = vi_allocate_doubles(page->pool, residuals->count);
  uint32_t *order = vi_allocate(&scratch, residuals->count, sizeof *order);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, page->pool));
  size_t count = 0;
  for (size_t i = 0; i < residuals->count; i++) {
    const double z_score = residuals->z_score[i];
    const double inlier_variance = residuals->inlier_variance[z_score >= 0];
    const double prediction_variance = residuals->prediction_variance[i];
    const double value = distribution.mode +
                         z_score * sqrt((inlier_variance + prediction_variance) / (1 + prediction_variance));
    if (isfinite(value))
      u[count++] = value;
  }
  if (count < MIN_HISTOGRAM_COUNT)
    return VI_OK;
  VI_TRY(vi_argsort(cx, u, count, order));
  for (size_t i = 0; i < count; i++)
    sorted[i] = u[order[i]];
  VI_TRY(add_histogram(cx, page, report, &distribution, sorted, count));
  return add_quantile_plot(cx, page, &distribution, sorted, count);
}

static vi_status add_residual_plot(vi_context *cx, vi_page *page, const vi_result_report *report,
                                   const vi_residuals *residuals) {
  const vi_solution *solution = &report->result->solution;
  const size_t count = residuals->count;
  const double *z_scores = residuals->z_score;
  const double threshold = vi_get_outlier_threshold(count);
  double *t = vi_allocate_doubles(page->pool, count);
  double *outlier_t = vi_allocate_doubles(page->pool, count),
         *outlier_z = vi_allocate_doubles(page->pool, count);
  VI_TRY(vi_check_allocation(cx, page->pool));
  size_t outlier_count = 0, real_count = 0;
  for (size_t i = 0; i < count; i++) {
    const size_t row = vi_get_source_row(solution->whitening, i);
    if (!solution->model->stacked || 2 * row < report->info->data_count)
      real_count++;
    t[i] = report->t ? report->t[row] : (double)vi_get_row_number(solution->model, row);
    if (fabs(z_scores[i]) > threshold) {
      outlier_t[outlier_count] = t[i];
      outlier_z[outlier_count] = z_scores[i];
      outlier_count++;
    }
  }
  vi_figure *figure =
      vi_add_figure(page, "residuals", VI_FULL_WIDTH,
                    "Leave-one-out residuals, divided by the sd that they have for an inlier. A "
                    "pattern indicates an error in the model.");
  figure->x = vi_choose_plot_axes(page->output->job, report).t;
  figure->y = create_residual_axis("leave-one-out residual (sd)", z_scores, count);
  vi_add_layer(figure, (vi_layer){.mark = VI_DOTS,
                                  .colour = VI_GREY,
                                  .label = real_count < count ? "real part" : "data",
                                  .count = real_count,
                                  .x = t,
                                  .y = z_scores});
  vi_add_layer(figure, (vi_layer){.mark = VI_DOTS,
                                  .colour = VI_BLUE,
                                  .label = "imaginary part",
                                  .count = count - real_count,
                                  .x = t + real_count,
                                  .y = z_scores + real_count});
  vi_add_layer(figure, (vi_layer){.mark = VI_RINGS,
                                  .colour = VI_RED,
                                  .label = "outliers",
                                  .count = outlier_count,
                                  .x = outlier_t,
                                  .y = outlier_z});
  vi_add_layer(figure, (vi_layer){.mark = VI_HORIZONTAL_RULES,
                                  .colour = VI_RED,
                                  .label = "outlier threshold",
                                  .count = 2,
                                  .y = vi_create_sequence(page, -threshold, 2 * threshold, 2)});
  return VI_OK;
}

static void list_outliers(vi_page *page, const vi_result_report *report) {
  if (report->outlier_count == 0) {
    vi_add_element(page, "p", "No row is an outlier.");
    return;
  }
  vi_add_html(page, "<p>");
  vi_add_text(page, vi_has_image_data(report) ? "Outlying pixels, in row-major order: " : "Outlying rows: ");
  for (size_t k = 0; k < vi_min(report->outlier_count, MAX_LISTED_OUTLIERS); k++)
    vi_add_text(page, "%s%zu", k > 0 ? ", " : "", report->outliers[k]);
  if (report->outlier_count > MAX_LISTED_OUTLIERS)
    vi_add_text(page, ", and %zu more", report->outlier_count - MAX_LISTED_OUTLIERS);
  vi_add_html(page, ".</p>");
}

vi_status vi_add_residuals_section(vi_context *cx, vi_page *page, const vi_result_report *report) {
  const vi_solution *solution = &report->result->solution;
  if (solution->noise_free || isnan(solution->fit.sigma))
    return VI_OK;
  vi_add_element(page, "h2", "Residuals");
  list_outliers(page, report);
  if (vi_has_image_data(report))
    VI_TRY(vi_add_residual_image(cx, page, report));
  else
    VI_TRY(add_residual_plot(cx, page, report, &solution->fit.residuals));
  return add_distribution_plots(cx, page, report, &solution->fit.residuals);
}
