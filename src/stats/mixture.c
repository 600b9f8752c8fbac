/* A location-scale mixture of one distribution function G,
 *
 *   F(x) = sum_g weight_g G((x - location_g) / scale_g),
 *
 * with cubic Hermite interpolation of G, and quantiles by a safeguarded Newton iteration. The table of G(z)
 * is uniform in v = z / (GRID_SCALE + |z|), which maps the real line to (-1, 1). */
#include "stats/mixture.h"

#include "stats/distributions.h"
#include <math.h>

static constexpr double GRID_SCALE = 4;
static constexpr double HALF_CELL_COUNT = VI_CDF_TABLE_CELLS / 2.0;

static double compute_node(size_t index) {
  const double v = (double)index / HALF_CELL_COUNT - 1;
  return GRID_SCALE * v / (1 - fabs(v));
}

/* The derivative of z with respect to the node index. */
static double compute_node_spacing(double z) {
  return (GRID_SCALE + fabs(z)) * (GRID_SCALE + fabs(z)) / (GRID_SCALE * HALF_CELL_COUNT);
}

/* The end nodes are at infinity. Their slopes are one-sided differences. */
static void set_end_nodes(vi_cdf_table *table) {
  table->cdf[0] = 0;
  table->cdf[VI_CDF_TABLE_CELLS] = 1;
  table->slope[0] = table->cdf[1];
  table->slope[VI_CDF_TABLE_CELLS] = 1 - table->cdf[VI_CDF_TABLE_CELLS - 1];
}

void vi_tabulate_student_cdf(vi_cdf_table *table, double dof) {
  for (size_t i = 1; i <= VI_CDF_TABLE_CELLS / 2; i++) {
    const double z = compute_node(i);
    table->cdf[i] = vi_student_cdf(z, dof);
    table->slope[i] = exp(vi_student_log_density(z, dof)) * compute_node_spacing(z);
    table->cdf[VI_CDF_TABLE_CELLS - i] = 1 - table->cdf[i];
    table->slope[VI_CDF_TABLE_CELLS - i] = table->slope[i];
  }
  set_end_nodes(table);
}

void vi_tabulate_log_gamma_cdf(vi_cdf_table *table, double shape) {
  for (size_t i = 1; i < VI_CDF_TABLE_CELLS; i++) {
    const double z = compute_node(i);
    const double exponent = fmax(-300, fmin(z / sqrt(shape), 300));
    const double x = shape * exp(exponent);
    table->cdf[i] = vi_gamma_cdf(x, shape);
    table->slope[i] = vi_gamma_density(x, shape) * x / sqrt(shape) * compute_node_spacing(z);
  }
  set_end_nodes(table);
}

static double interpolate_cdf(const vi_cdf_table *table, double z, double *density) {
  const double reciprocal = 1 / (GRID_SCALE + fabs(z));
  const double position = (z * reciprocal + 1) * HALF_CELL_COUNT;
  const size_t cell = position < VI_CDF_TABLE_CELLS ? (size_t)position : VI_CDF_TABLE_CELLS - 1;
  const double t = position - (double)cell;
  const double increment = table->cdf[cell + 1] - table->cdf[cell];
  const double left_slope = table->slope[cell];
  const double right_slope = table->slope[cell + 1];
  const double c2 = 3 * increment - 2 * left_slope - right_slope;
  const double c3 = left_slope + right_slope - 2 * increment;
  const double slope = left_slope + t * (2 * c2 + 3 * t * c3);
  *density = slope * GRID_SCALE * HALF_CELL_COUNT * reciprocal * reciprocal;
  return table->cdf[cell] + t * (left_slope + t * (c2 + t * c3));
}

double vi_mixture_cdf(const vi_mixture *mixture, double x, double *density) {
  double cdf = 0;
  double density_sum = 0;
  for (size_t g = 0; g < mixture->count; g++) {
    const double deviation = x - mixture->location[g];
    const double inverse_scale = 1 / mixture->scale[g];
    const double z = deviation * inverse_scale;
    const bool is_continuous = isfinite(z); /* otherwise the component is a point mass */
    double standard_density = 0;
    const double component_cdf =
        is_continuous ? interpolate_cdf(mixture->table, z, &standard_density) : deviation >= 0;
    cdf += mixture->weight[g] * component_cdf;
    density_sum += is_continuous ? mixture->weight[g] * standard_density * inverse_scale : 0;
  }
  *density = density_sum;
  return cdf;
}

/* The components' quantiles bracket the root. A Newton step that leaves the bracket is replaced by bisection.
 */
double vi_mixture_quantile(const vi_mixture *mixture, double probability, double standard_quantile) {
  constexpr int MAX_ITERATIONS = 100;
  double lower = INFINITY, upper = -INFINITY;
  double x = 0;
  for (size_t g = 0; g < mixture->count; g++) {
    const double quantile = mixture->location[g] + mixture->scale[g] * standard_quantile;
    lower = quantile < lower ? quantile : lower;
    upper = quantile > upper ? quantile : upper;
    x += mixture->weight[g] * quantile;
  }
  if (!(lower < upper))
    return lower == upper ? lower : NAN;
  const double tolerance = 1e-4 * fmin(probability, 1 - probability);
  for (int iteration = 0; iteration < MAX_ITERATIONS && lower < x && x < upper; iteration++) {
    double density;
    const double residual = vi_mixture_cdf(mixture, x, &density) - probability;
    const double next = x - residual / density;
    if (fabs(residual) < tolerance && density > 0)
      return next;
    if (residual > 0)
      upper = x;
    else
      lower = x;
    x = next > lower && next < upper ? next : (lower + upper) / 2;
  }
  return x;
}
