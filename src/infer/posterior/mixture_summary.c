/* Intervals and derived quantities of a mixture posterior. A ratio uses Fieller's method: if b > 0, then
 *
 *   P(a / b < c + t) = P(u - t b < 0),   u = a - c b,
 *
 * and u - t b is a linear functional, whose marginal is a scalar mixture. */
#include "base/policy.h"
#include "infer/posterior/interface.h"
#include "infer/posterior/truncated_marginals.h"
#include "stats/distributions.h"
#include "stats/scalar_function.h"
#include <math.h>

vi_status vi_create_functionals(vi_context *cx, vi_pool *pool, const vi_posterior_view *view,
                                vi_matrix weights, vi_functionals *functionals) {
  double *offset = VI_NEW(pool, double, weights.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  if (view->offset)
    vi_gemm(1, vi_view_transpose(weights), vi_as_column(view->offset, weights.rows), 0,
            vi_as_column(offset, weights.cols));
  VI_TRY(view->ops->mixture->create_functionals(cx, pool, view->posterior, weights, functionals));
  functionals->offset = offset;
  return VI_OK;
}

vi_status vi_compute_mixture_intervals(vi_context *cx, const vi_posterior_view *view,
                                       const vi_quantile_table *quantiles, const double *sd,
                                       vi_matrix intervals) {
  const vi_functionals unknowns = view->ops->mixture->get_unknowns(view);
  VI_TRY(vi_compute_mixture_quantiles(cx, view->posterior, quantiles, unknowns, vi_get_column(intervals, 0),
                                      nullptr, vi_get_column(intervals, 1)));
  if (view->model->bounds.low)
    vi_truncate_intervals(view->posterior, &view->model->bounds, view->offset, quantiles, sd, intervals);
  return VI_OK;
}

/* The ratio is centre + scale t. `marginals` holds u, b and u + b, with u and b scaled to about unit
 * variance. */
enum { COLUMN_U, COLUMN_B, COLUMN_SUM, COLUMN_COUNT };

typedef struct {
  const vi_posterior *posterior;
  const vi_cdf_table *cdf_table;
  vi_component_marginals marginals;
  double centre, scale;
  double *component_location, *component_scale; /* workspace */
  double target_probability;
} ratio_distribution;

/* Evaluates target_probability - CDF(t) at t = s / (1 - |s|), for each s in (-1, 1). */
static void evaluate_cdf_residual(const void *state, const double *points, size_t count, double *values) {
  const ratio_distribution *ratio = state;
  const vi_matrix location = ratio->marginals.location;
  const vi_matrix variance = ratio->marginals.variance;
  const vi_mixture mixture = {.table = ratio->cdf_table,
                              .count = ratio->posterior->component_count,
                              .weight = ratio->posterior->mixture_weight,
                              .location = ratio->component_location,
                              .scale = ratio->component_scale};
  for (size_t k = 0; k < count; k++) {
    const double t = points[k] / (1 - fabs(points[k]));
    for (size_t g = 0; g < mixture.count; g++) {
      const double u_variance = VI_AT(variance, g, COLUMN_U);
      const double b_variance = VI_AT(variance, g, COLUMN_B);
      const double twice_covariance = VI_AT(variance, g, COLUMN_SUM) - u_variance - b_variance;
      ratio->component_location[g] = VI_AT(location, g, COLUMN_U) - t * VI_AT(location, g, COLUMN_B);
      ratio->component_scale[g] = sqrt(fmax(u_variance - t * twice_covariance + t * t * b_variance, 0));
    }
    double density;
    values[k] = ratio->target_probability - vi_mixture_cdf(&mixture, 0, &density);
  }
}

/* Sets `centre`, `scale` and `marginals`. The centre is NaN if the sign of the denominator is uncertain. */
static vi_status standardise_ratio(vi_context *cx, vi_pool *pool, const vi_posterior_view *view,
                                   vi_matrix ratio_weights, ratio_distribution *ratio) {
  const vi_matrix weights = vi_allocate_zero_matrix(pool, ratio_weights.rows, COLUMN_COUNT);
  vi_functionals functionals;
  double mean[2], sd[2];
  VI_TRY(vi_create_functionals(cx, pool, view, ratio_weights, &functionals));
  VI_TRY(vi_compute_mixture_moments(cx, view->posterior, functionals, mean, sd));
  const bool has_known_sign = fabs(mean[1]) > VI_MIN_DENOMINATOR_Z_SCORE * sd[1];
  ratio->centre = has_known_sign ? mean[0] / mean[1] : NAN;
  if (isnan(ratio->centre))
    return VI_OK;
  const double u_scale = copysign(fmax(sd[0] + fabs(ratio->centre) * sd[1], 1e-300), mean[1]);
  const double b_scale = copysign(fmax(sd[1], 1e-16 * fabs(mean[1])), mean[1]);
  ratio->scale = u_scale / b_scale;
  const vi_matrix numerator = vi_view_columns(ratio_weights, 0, 1);
  const vi_matrix denominator = vi_view_columns(ratio_weights, 1, 1);
  const vi_matrix u = vi_view_columns(weights, COLUMN_U, 1);
  const vi_matrix b = vi_view_columns(weights, COLUMN_B, 1);
  const vi_matrix sum = vi_view_columns(weights, COLUMN_SUM, 1);
  vi_axpy(1 / u_scale, numerator, u);
  vi_axpy(-ratio->centre / u_scale, denominator, u);
  vi_axpy(1 / b_scale, denominator, b);
  vi_axpy(1, u, sum);
  vi_axpy(1, b, sum);
  VI_TRY(vi_create_functionals(cx, pool, view, weights, &functionals));
  return vi_compute_component_marginals(cx, pool, view->posterior, functionals, &ratio->marginals);
}

static double compute_ratio_quantile(ratio_distribution *ratio, const vi_quantity *quantity,
                                     double probability) {
  ratio->target_probability = probability;
  const double root = vi_find_zero_crossing((vi_scalar_function){evaluate_cdf_residual, ratio}, -1, 1);
  return vi_transform_ratio(quantity, ratio->centre + ratio->scale * root / (1 - fabs(root)));
}

/* Applies five-point Gauss-Hermite quadrature to the quantile function. The central node is the median. */
static void compute_ratio_moments(ratio_distribution *ratio, const vi_quantity *quantity,
                                  vi_summary *summary) {
  const double inner_node = sqrt(5 - sqrt(10));
  const double outer_node = sqrt(5 + sqrt(10));
  const double outer_weight = (7 - 2 * sqrt(10)) / 60;
  const double inner_weight = 7.0 / 30 - outer_weight;
  const double nodes[] = {-inner_node, inner_node, -outer_node, outer_node};
  const double weights[] = {inner_weight, inner_weight, outer_weight, outer_weight};
  double first_moment = 0, second_moment = 0;
  for (size_t k = 0; k < VI_COUNT(nodes); k++) {
    const double probability = vi_student_cdf(nodes[k], INFINITY);
    const double deviation = compute_ratio_quantile(ratio, quantity, probability) - summary->median;
    first_moment += weights[k] * deviation;
    second_moment += weights[k] * deviation * deviation;
  }
  summary->mean = summary->median + first_moment;
  summary->sd = sqrt(second_moment - first_moment * first_moment);
}

static vi_status summarise_ratio(vi_context *cx, const vi_posterior_view *view,
                                 const vi_quantile_table *quantiles, const vi_quantity *quantity,
                                 vi_summary *summary) {
  VI_SCRATCH(scratch);
  ratio_distribution ratio = {
      .posterior = view->posterior,
      .cdf_table = &quantiles->cdf_table,
      .component_location = vi_allocate_doubles(&scratch, view->posterior->component_count),
      .component_scale = vi_allocate_doubles(&scratch, view->posterior->component_count)};
  VI_TRY(standardise_ratio(cx, &scratch, view, quantity->weights, &ratio));
  if (isnan(ratio.centre))
    return VI_OK;
  summary->lower = compute_ratio_quantile(&ratio, quantity, quantiles->probability[0]);
  summary->median = compute_ratio_quantile(&ratio, quantity, 0.5);
  summary->upper = compute_ratio_quantile(&ratio, quantity, quantiles->probability[2]);
  compute_ratio_moments(&ratio, quantity, summary);
  return VI_OK;
}

/* Clips the summary of a weighted sum to the range that the bounds on its terms allow. */
static void clip_sum_summary(const vi_bounds *bounds, vi_matrix weights, vi_summary *summary) {
  if (!bounds->low)
    return;
  double min_sum = 0, max_sum = 0;
  for (size_t j = 0; j < weights.rows; j++) {
    const double weight = weights.values[j];
    if (weight == 0)
      continue;
    min_sum += weight * (weight > 0 ? bounds->low[j] : bounds->high[j]);
    max_sum += weight * (weight > 0 ? bounds->high[j] : bounds->low[j]);
  }
  const vi_bounds range = {.low = &min_sum, .high = &max_sum};
  double *const values[] = {&summary->mean, &summary->lower, &summary->median, &summary->upper};
  for (size_t k = 0; k < VI_COUNT(values); k++)
    *values[k] = vi_clip_to_bounds(&range, 0, *values[k]);
}

vi_status vi_summarise_mixture_quantity(vi_context *cx, const vi_posterior_view *view,
                                        const vi_quantile_table *quantiles, const vi_quantity *quantity,
                                        vi_summary *summary) {
  VI_SCRATCH(scratch);
  if (quantity->weights.cols == 2)
    return summarise_ratio(cx, view, quantiles, quantity, summary);
  vi_functionals sum;
  VI_TRY(vi_create_functionals(cx, &scratch, view, quantity->weights, &sum));
  VI_TRY(vi_compute_mixture_moments(cx, view->posterior, sum, &summary->mean, &summary->sd));
  VI_TRY(vi_compute_mixture_quantiles(cx, view->posterior, quantiles, sum, &summary->lower, &summary->median,
                                      &summary->upper));
  clip_sum_summary(&view->model->bounds, quantity->weights, summary);
  return VI_OK;
}
