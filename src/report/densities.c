/* Marginal posterior densities, by a weighted Gaussian kernel density estimate with shrinkage:
 *
 *   p(u) ~ sum_i w_i exp(-(u - v_i)^2 / (2 h^2)),   v_i = mean + sqrt(1 - h^2 / variance) (u_i - mean).
 *
 * Shrinking the samples u_i towards their mean keeps the estimate's variance equal to theirs. */
#include "report/sections.h"

#include "assess/hyperparameter_sample.h"
#include "stats/distributions.h"
#include <math.h>

static constexpr int CURVE_POINT_COUNT = 160;
static constexpr int MAX_DENSITIES = 12;
static constexpr double KERNEL_CUTOFF = 4.5;  /* in bandwidths */
static constexpr double MAX_HALF_WIDTH = 3.8; /* of the plotted range, in sds */

enum { COORDINATE, DENSITY, BASELINE };

typedef struct {
  const double *weights; /* nullptr for equal weights */
  double *samples;       /* their logarithms, if `is_logarithmic` */
  size_t count;
  bool is_logarithmic;
  double bandwidth;
} density_estimate;

static double get_weight(const density_estimate *estimate, size_t i) {
  return estimate->weights ? estimate->weights[i] : 1 / (double)estimate->count;
}

/* Sets the bandwidth in proportion to (effective sample size)^(-1/5), and shrinks the samples. `robust_sd`
 * keeps heavy tails from widening the kernel. */
static void fit_density(density_estimate *estimate, double robust_sd) {
  double *samples = estimate->samples;
  double mean = 0, variance = 0, inverse_ess = 0;
  for (size_t i = 0; i < estimate->count; i++) {
    mean += get_weight(estimate, i) * samples[i];
    inverse_ess += vi_square(get_weight(estimate, i));
  }
  for (size_t i = 0; i < estimate->count; i++)
    variance += get_weight(estimate, i) * vi_square(samples[i] - mean);
  estimate->bandwidth = fmin(1.2 * pow(inverse_ess, 0.2), 0.75) * fmin(sqrt(variance), robust_sd);
  const double shrinkage = sqrt(1 - vi_square(estimate->bandwidth) / variance);
  for (size_t i = 0; i < estimate->count; i++)
    samples[i] = mean + shrinkage * (samples[i] - mean);
}

/* Fills the columns COORDINATE and DENSITY of `curve` on [from, to], and returns the largest density. */
static double evaluate_density(const density_estimate *estimate, double from, double to, vi_matrix curve) {
  double max_density = 0;
  for (size_t j = 0; j < curve.rows; j++) {
    const double u = from + (to - from) * (double)j / (double)(curve.rows - 1);
    double density = 0;
    for (size_t i = 0; i < estimate->count; i++) {
      const double z = (estimate->samples[i] - u) / estimate->bandwidth;
      if (fabs(z) < KERNEL_CUTOFF)
        density += get_weight(estimate, i) * exp(-z * z / 2);
    }
    VI_AT(curve, j, COORDINATE) = estimate->is_logarithmic ? exp(u) : u;
    VI_AT(curve, j, DENSITY) = density;
    max_density = fmax(max_density, density);
  }
  return max_density;
}

static bool needs_log_scale(const vi_summary *summary, const double *samples, size_t count) {
  for (size_t i = 0; i < count; i++)
    if (!(samples[i] > 0))
      return false;
  return summary->lower > 0 && summary->upper > 3.5 * summary->lower;
}

vi_status vi_add_density(vi_context *cx, vi_page *page, const char *name, const vi_summary *summary,
                         const double *samples, const double *weights, size_t count) {
  const double interval_width = summary->upper - summary->lower;
  if (!(interval_width > 1e-12 * fabs(summary->upper)) || !isfinite(interval_width))
    return VI_OK;
  const bool is_logarithmic = needs_log_scale(summary, samples, count);
  density_estimate estimate = {.weights = weights,
                               .samples = vi_allocate_doubles(page->pool, count),
                               .count = count,
                               .is_logarithmic = is_logarithmic};
  const vi_matrix curve = vi_allocate_matrix(page->pool, CURVE_POINT_COUNT, DENSITY + 1);
  const vi_matrix shaded = vi_allocate_zero_matrix(page->pool, CURVE_POINT_COUNT / 2, BASELINE + 1);
  VI_TRY(vi_check_allocation(cx, page->pool));
  double min_sample = INFINITY, max_sample = -INFINITY;
  for (size_t i = 0; i < count; i++) {
    estimate.samples[i] = is_logarithmic ? log(samples[i]) : samples[i];
    min_sample = fmin(min_sample, estimate.samples[i]);
    max_sample = fmax(max_sample, estimate.samples[i]);
  }
  const double lower = is_logarithmic ? log(summary->lower) : summary->lower;
  const double upper = is_logarithmic ? log(summary->upper) : summary->upper;
  const double level = page->output->job->problem->options.settings.level;
  const double robust_sd = (upper - lower) / (2 * vi_student_quantile(0.5 + level / 2, INFINITY));
  fit_density(&estimate, robust_sd);

  const double centre = (lower + upper) / 2;
  const double from = fmax(min_sample - 2 * estimate.bandwidth, centre - MAX_HALF_WIDTH * robust_sd);
  const double to = fmin(max_sample + 2 * estimate.bandwidth, centre + MAX_HALF_WIDTH * robust_sd);
  const double max_density = evaluate_density(&estimate, fmin(from, lower), fmax(to, upper), curve);
  evaluate_density(&estimate, lower, upper, shaded);

  vi_figure *figure = vi_add_figure(page, name, VI_THIRD_WIDTH, nullptr);
  figure->x = (vi_axis){.label = summary->name, .scale = is_logarithmic ? VI_LOGARITHMIC : VI_LINEAR};
  figure->y = (vi_axis){.high = 1.08 * max_density, .no_ticks = true};
  vi_add_layer(figure, (vi_layer){.mark = VI_BAND,
                                  .colour = VI_BLUE,
                                  .count = shaded.rows,
                                  .x = vi_get_column(shaded, COORDINATE),
                                  .y = vi_get_column(shaded, BASELINE),
                                  .end = vi_get_column(shaded, DENSITY)});
  vi_add_layer(figure, (vi_layer){.mark = VI_LINE,
                                  .colour = VI_BLUE,
                                  .count = curve.rows,
                                  .x = vi_get_column(curve, COORDINATE),
                                  .y = vi_get_column(curve, DENSITY)});
  return VI_OK;
}

vi_status vi_add_hyperparameters_section(vi_context *cx, vi_page *page, const vi_result_report *report) {
  vi_hyper_sample sample;
  VI_TRY(vi_sample_hyperparameters(cx, page->pool, &report->result->solution.fit, &sample));
  size_t free_count = 0;
  for (size_t k = 0; k < sample.values.cols; k++)
    free_count += report->hyperparameters[k].sd > 0;
  if (free_count == 0)
    return VI_OK;
  vi_add_element(page, "h2", "Hyperparameters");
  for (size_t k = 0; k < vi_min(sample.values.cols, MAX_DENSITIES); k++) {
    const char *name = report->hyperparameters[k].name;
    vi_summary summary = report->hyperparameters[k];
    summary.name = vi_get_hyperparameter_label(name);
    /* A name without a label, such as sigma(GROUP), may hold user input, so it cannot name a file. */
    if (summary.name == name)
      name = vi_format_string(page->pool, "hyperparameter-%zu", k + 1);
    VI_TRY(vi_add_density(cx, page, name, &summary, vi_get_column(sample.values, k), sample.weights,
                          sample.values.rows));
  }
  vi_add_element(page, "small", "Marginal posterior densities, with each credible interval shaded.");
  return VI_OK;
}
