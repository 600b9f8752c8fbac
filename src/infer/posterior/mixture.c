/* Moments and quantiles of scalar mixtures. By the law of total variance,
 *
 *   mean = sum w_g m_g,   variance = sum w_g v_g + sum w_g (m_g - mean)^2. */
#include "infer/posterior/mixture.h"

#include "base/simd.h"
#include "infer/posterior/interface.h"
#include "stats/distributions.h"
#include <math.h>

static size_t round_up_to_lanes(size_t count) { return (count + VI_LANES - 1) / VI_LANES * VI_LANES; }

vi_status vi_allocate_components(vi_context *cx, vi_pool *pool, size_t count, vi_posterior *posterior) {
  const size_t padded_count = round_up_to_lanes(count);
  double *memory = VI_NEW(pool, double, 3 * padded_count);
  VI_TRY(vi_check_allocation(cx, pool));
  posterior->component_count = count;
  posterior->mixture_weight = memory;
  posterior->eta = memory + padded_count;
  posterior->noise_variance = memory + 2 * padded_count;
  return VI_OK;
}

double vi_get_variance_inflation(const vi_posterior *posterior) {
  const double dof = posterior->student_dof;
  if (isinf(dof) || posterior->reports_standard_error)
    return 1;
  return dof > 2 ? dof / (dof - 2) : INFINITY;
}

/* Adds the offsets and the complement's variance, and scales the variances from unit noise. */
VI_VECTORISED static void shift_and_scale_marginals(const vi_posterior *posterior, const double *inverse_eta,
                                                    vi_functionals functionals,
                                                    vi_component_marginals *marginals) {
  const double *noise_variance = posterior->noise_variance;
  for (size_t i = 0; i < functionals.rows.rows; i++) {
    const double complement = functionals.complement_variance ? functionals.complement_variance[i] : 0;
    const double offset = functionals.offset ? functionals.offset[i] : 0;
    double *location = vi_get_column(marginals->location, i);
    double *variance = vi_get_column(marginals->variance, i);
    for (size_t g = 0; g < posterior->component_count; g += VI_LANES)
      VI_EACH_LANE(k) {
        location[g + k] += offset;
        variance[g + k] = (variance[g + k] + complement * inverse_eta[g + k]) * noise_variance[g + k];
      }
  }
}

vi_status vi_compute_component_marginals(vi_context *cx, vi_pool *pool, const vi_posterior *posterior,
                                         vi_functionals functionals, vi_component_marginals *marginals) {
  const size_t padded_count = round_up_to_lanes(posterior->component_count);
  marginals->location = vi_allocate_matrix(pool, padded_count, functionals.rows.rows);
  marginals->variance = vi_allocate_matrix(pool, padded_count, functionals.rows.rows);
  double *inverse_eta = VI_NEW(pool, double, padded_count);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t g = 0; g < posterior->component_count; g++)
    inverse_eta[g] = 1 / posterior->eta[g];
  VI_TRY(posterior->ops->mixture->compute_unit_marginals(cx, posterior, functionals, *marginals));
  shift_and_scale_marginals(posterior, inverse_eta, functionals, marginals);
  return VI_OK;
}

/* Returns a block of functionals, from index `first`, whose marginals fit in the cache. */
static vi_functionals get_functional_block(const vi_posterior *posterior, vi_functionals all, size_t first) {
  const size_t cache_doubles = vi_max(8192, 100 * all.rows.cols);
  const size_t max_count =
      vi_max(round_up_to_lanes(cache_doubles / (posterior->component_count + VI_LANES)), 64);
  const size_t count = vi_min(max_count, all.rows.rows - first);
  return (vi_functionals){
      .rows = all.rows.values ? vi_view_rows(all.rows, first, count) : (vi_matrix){.rows = count},
      .complement_variance = all.complement_variance ? all.complement_variance + first : nullptr,
      .offset = all.offset ? all.offset + first : nullptr,
      .first_unknown = all.first_unknown + first};
}

VI_VECTORISED static void combine_moments(const vi_posterior *posterior, vi_component_marginals marginals,
                                          double *mean, double *sd) {
  const double inflation = vi_get_variance_inflation(posterior);
  for (size_t i = 0; i < marginals.location.cols; i++) {
    const double *location = vi_get_column(marginals.location, i);
    /* Centring on one component avoids cancellation when |mean| is far larger than the sd. */
    const double centre = location[posterior->component_count / 2];
    vi_lanes first_moment = {}, second_moment = {}, within_sum = {};
    for (size_t g = 0; g < posterior->component_count; g += VI_LANES)
      VI_EACH_LANE(k) {
        const double weight = posterior->mixture_weight[g + k];
        const double deviation = location[g + k] - centre;
        first_moment[k] += weight * deviation;
        second_moment[k] += weight * deviation * deviation;
        within_sum[k] += weight * vi_get_column(marginals.variance, i)[g + k];
      }
    const double shift = vi_sum_lanes(first_moment);
    const double squared_scale = vi_sum_lanes(within_sum);
    const double within_variance = squared_scale <= 0 ? 0 : inflation * squared_scale;
    const double variance = within_variance + vi_sum_lanes(second_moment) - shift * shift;
    mean[i] = centre + shift;
    sd[i] = variance < 0 ? 0 : sqrt(variance);
  }
}

vi_status vi_compute_mixture_moments(vi_context *cx, const vi_posterior *posterior,
                                     vi_functionals functionals, double *mean, double *sd) {
  for (size_t first = 0; first < functionals.rows.rows;) {
    VI_SCRATCH(scratch);
    const vi_functionals block = get_functional_block(posterior, functionals, first);
    vi_component_marginals marginals;
    VI_TRY(vi_compute_component_marginals(cx, &scratch, posterior, block, &marginals));
    combine_moments(posterior, marginals, mean + first, sd + first);
    first += block.rows.rows;
  }
  return VI_OK;
}

void vi_init_quantile_table(const vi_posterior *posterior, double level, vi_quantile_table *quantiles) {
  quantiles->level = level;
  vi_tabulate_student_cdf(&quantiles->cdf_table, posterior->student_dof);
  for (size_t k = 0; k < 3; k++) {
    quantiles->probability[k] = 0.5 + ((double)k - 1) * level / 2;
    quantiles->standard_quantile[k] = vi_student_quantile(quantiles->probability[k], posterior->student_dof);
  }
}

vi_status vi_compute_mixture_quantiles(vi_context *cx, const vi_posterior *posterior,
                                       const vi_quantile_table *quantiles, vi_functionals functionals,
                                       double *lower, double *median, double *upper) {
  double *const outputs[3] = {lower, median, upper};
  for (size_t first = 0; first < functionals.rows.rows;) {
    VI_SCRATCH(scratch);
    const vi_functionals block = get_functional_block(posterior, functionals, first);
    vi_component_marginals marginals;
    VI_TRY(vi_compute_component_marginals(cx, &scratch, posterior, block, &marginals));
#pragma omp parallel for if (block.rows.rows * posterior->component_count > VI_MIN_PARALLEL_WORK / 50)
    for (size_t i = 0; i < block.rows.rows; i++) {
      double *scale = vi_get_column(marginals.variance, i);
      for (size_t g = 0; g < posterior->component_count; g++)
        scale[g] = scale[g] < 0 ? 0 : sqrt(scale[g]);
      const vi_mixture mixture = {.table = &quantiles->cdf_table,
                                  .count = posterior->component_count,
                                  .weight = posterior->mixture_weight,
                                  .location = vi_get_column(marginals.location, i),
                                  .scale = scale};
      for (size_t k = 0; k < 3; k++)
        if (outputs[k])
          outputs[k][first + i] =
              vi_mixture_quantile(&mixture, quantiles->probability[k], quantiles->standard_quantile[k]);
    }
    first += block.rows.rows;
  }
  return VI_OK;
}

size_t vi_find_modal_component(const vi_posterior *posterior) {
  size_t argmax = 0;
  for (size_t g = 1; g < posterior->component_count; g++)
    if (posterior->mixture_weight[g] > posterior->mixture_weight[argmax])
      argmax = g;
  return argmax;
}

size_t vi_draw_component(const vi_posterior *posterior, vi_random *random) {
  double remaining = vi_draw_uniform(random);
  size_t g = 0;
  while (g + 1 < posterior->component_count && remaining > posterior->mixture_weight[g]) {
    remaining -= posterior->mixture_weight[g];
    g++;
  }
  return g;
}

double vi_draw_noise_variance(const vi_posterior *posterior, size_t component, vi_random *random) {
  const double shape = posterior->student_dof / 2;
  const double factor = isinf(shape) ? 1 : shape / vi_draw_gamma(random, shape);
  return posterior->noise_variance[component] * factor;
}

vi_status vi_apply_resolution(vi_context *cx, const vi_posterior *posterior, vi_matrix x) {
  return posterior->ops->apply_resolution(cx, posterior, x);
}
