#include "assess/hyperparameter_sample.h"

#include "stats/distributions.h"
#include <math.h>

static constexpr int HALF_NODE_COUNT = 6;
static constexpr int MAX_DRAWS = 4000;

/* The quantiles at evenly spaced normal scores, weighted as the trapezoid rule does. */
static vi_status sample_from_quantiles(vi_context *cx, vi_pool *pool, const vi_fit *fit,
                                       vi_hyper_sample *sample) {
  const double step = 0.55;
  const vi_matrix values = vi_allocate_matrix(pool, (size_t)2 * HALF_NODE_COUNT, fit->hyper_count);
  double *weights = vi_allocate_doubles(pool, values.rows), total = 0;
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t node = 0; node < HALF_NODE_COUNT; node++) {
    const double score = ((double)node + 0.5) * step;
    vi_fit copy = *fit;
    copy.pool = pool;
    copy.hypers = nullptr;
    copy.hyper_count = 0;
    VI_TRY(fit->summarise_hyperparameters(cx, &copy, 2 * vi_student_cdf(score, INFINITY) - 1));
    for (size_t k = 0; k < values.cols; k++) {
      VI_AT(values, 2 * node, k) = copy.hypers[k].lower;
      VI_AT(values, 2 * node + 1, k) = copy.hypers[k].upper;
    }
    total += 2 * (weights[2 * node] = weights[2 * node + 1] = exp(-score * score / 2));
  }
  vi_scale_matrix(vi_as_column(weights, values.rows), 1 / total);
  *sample = (vi_hyper_sample){values, weights};
  return VI_OK;
}

static vi_status sample_from_draws(vi_context *cx, vi_pool *pool, const vi_fit *fit,
                                   vi_hyper_sample *sample) {
  const vi_reported_hyperparameters list =
      vi_list_reported_hyperparameters(pool, &fit->noise, fit->groups.names);
  const size_t draw_count = fit->sample->unknowns.rows;
  const vi_matrix values = sample->values =
      vi_allocate_matrix(pool, vi_min(draw_count, MAX_DRAWS), list.count);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < values.rows; i++)
    for (size_t k = 0; k < list.count; k++)
      VI_AT(values, i, k) =
          vi_get_reported_value(&list.items[k], &fit->sample->values[i * draw_count / values.rows]);
  return VI_OK;
}

vi_status vi_sample_hyperparameters(vi_context *cx, vi_pool *pool, const vi_fit *fit,
                                    vi_hyper_sample *sample) {
  *sample = fit->sample ? (vi_hyper_sample){} : fit->hyper_sample;
  return fit->sample                      ? sample_from_draws(cx, pool, fit, sample)
         : fit->summarise_hyperparameters ? sample_from_quantiles(cx, pool, fit, sample)
                                          : VI_OK;
}
