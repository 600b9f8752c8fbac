#include "infer/posterior/truncated_marginals.h"

#include "stats/distributions.h"
#include "stats/truncated_normal.h"

/* Keeps the normal CDF of a z-score distinguishable from 0 and 1. */
static constexpr double MAX_Z_SCORE = 6;

static vi_truncated_mixture get_marginal(const vi_posterior *posterior, const vi_bounds *bounds, size_t j) {
  return (vi_truncated_mixture){.count = posterior->component_count,
                                .weight = posterior->mixture_weight,
                                .mean = vi_get_column(posterior->cavities.location, j),
                                .variance = vi_get_column(posterior->cavities.variance, j),
                                .lower = bounds->shifted_low[j],
                                .upper = bounds->shifted_high[j]};
}

static bool has_cavity(const vi_posterior *posterior, const vi_bounds *bounds, size_t j) {
  return posterior->cavities.location.values && vi_has_finite_bound(bounds, j);
}

void vi_truncate_intervals(const vi_posterior *posterior, const vi_bounds *bounds, const double *prior_mean,
                           const vi_quantile_table *quantiles, const double *sd, vi_matrix intervals) {
#pragma omp parallel for schedule(dynamic, 4)
  for (size_t j = 0; j < intervals.rows; j++)
    for (size_t endpoint = 0; endpoint < 2; endpoint++) {
      double limit = VI_AT(intervals, j, endpoint);
      if (has_cavity(posterior, bounds, j)) {
        const vi_truncated_mixture marginal = get_marginal(posterior, bounds, j);
        const double offset = prior_mean ? prior_mean[j] : 0;
        const double probability = quantiles->probability[2 * endpoint];
        limit = offset + vi_truncated_mixture_quantile(&marginal, probability, limit - offset, sd[j]);
      }
      VI_AT(intervals, j, endpoint) = vi_clip_to_bounds(bounds, j, limit);
    }
}

void vi_truncate_draw(const vi_posterior *posterior, const vi_bounds *bounds, size_t component,
                      vi_matrix draw) {
  const double unit_weight = 1;
  for (size_t j = 0; j < draw.rows; j++) {
    if (!has_cavity(posterior, bounds, j))
      continue;
    vi_truncated_mixture marginal = get_marginal(posterior, bounds, j);
    marginal.count = 1;
    marginal.weight = &unit_weight;
    marginal.mean += component;
    marginal.variance += component;
    const vi_moments moments =
        vi_compute_truncated_moments(*marginal.mean, *marginal.variance, marginal.lower, marginal.upper);
    const double sd = sqrt(moments.variance);
    const double z_score = fmax(-MAX_Z_SCORE, fmin((draw.values[j] - moments.mean) / sd, MAX_Z_SCORE));
    draw.values[j] =
        vi_truncated_mixture_quantile(&marginal, vi_student_cdf(z_score, INFINITY), draw.values[j], sd);
  }
}
