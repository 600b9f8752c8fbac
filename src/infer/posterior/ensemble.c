#include "infer/posterior/ensemble.h"

#include "base/simd.h"
#include "stats/distributions.h"
#include "stats/random.h"

static constexpr int MAX_NEWTON_STEPS = 40;
static constexpr double PROBABILITY_TOLERANCE = 1e-6;

typedef struct {
  size_t count;
  const double *weights;
  double quantiles[VI_MAX_ENSEMBLE_SIZE][3]; /* lower limit, centre and upper limit */
  double z_score;                            /* of the upper limit */
} two_piece_mixture;

static double compute_cdf(const two_piece_mixture *mixture, double x, double *density) {
  double cdf = 0;
  *density = 0;
  for (size_t g = 0; g < mixture->count; g++) {
    const double *quantiles = mixture->quantiles[g];
    const double half_width = x < quantiles[1] ? quantiles[1] - quantiles[0] : quantiles[2] - quantiles[1];
    if (!(half_width > 0)) {
      cdf += x < quantiles[1] ? 0 : mixture->weights[g];
      continue;
    }
    const double score = mixture->z_score * (x - quantiles[1]) / half_width;
    cdf += mixture->weights[g] * erfc(-score * M_SQRT1_2) / 2;
    *density +=
        mixture->weights[g] * exp(-score * score / 2) * mixture->z_score / half_width / sqrt(2 * M_PI);
  }
  return cdf;
}

/* Newton's method, within the range of the members' own quantiles. */
static double find_quantile(const two_piece_mixture *mixture, size_t index, double probability) {
  double low = INFINITY, high = -INFINITY, x = 0;
  for (size_t g = 0; g < mixture->count; g++) {
    low = fmin(low, mixture->quantiles[g][index]);
    high = fmax(high, mixture->quantiles[g][index]);
    x += mixture->weights[g] * mixture->quantiles[g][index];
  }
  if (!(low < high) || !isfinite(x))
    return low == high && !isnan(x) ? low : x;
  for (int step = 0; step < MAX_NEWTON_STEPS; step++) {
    double density;
    const double excess = compute_cdf(mixture, x, &density) - probability;
    if (fabs(excess) < PROBABILITY_TOLERANCE)
      break;
    *(excess > 0 ? &high : &low) = x;
    x -= excess / density;
    if (!(x > low && x < high))
      x = (low + high) / 2;
  }
  return x;
}

/* Each argument has a row for each scalar, and a column for each member. */
static void mix_moments(const double *weights, vi_matrix means, vi_matrix sds, double *mean, double *sd) {
  for (size_t i = 0; i < means.rows; i++) {
    const double centre = VI_AT(means, i, 0);
    double shift = 0, variance = 0;
    for (size_t g = 0; g < means.cols; g++)
      shift += weights[g] * (VI_AT(means, i, g) - centre);
    for (size_t g = 0; g < means.cols; g++)
      variance += weights[g] * (vi_square(VI_AT(sds, i, g)) + vi_square(VI_AT(means, i, g) - centre - shift));
    mean[i] = centre + shift;
    sd[i] = sqrt(variance);
  }
}

vi_summary vi_mix_summaries(const vi_summary *members, const double *weights, size_t count, double level) {
  two_piece_mixture mixture = {
      .count = count, .weights = weights, .z_score = vi_student_quantile((1 + level) / 2, INFINITY)};
  double means[VI_MAX_ENSEMBLE_SIZE] = {}, sds[VI_MAX_ENSEMBLE_SIZE] = {};
  for (size_t g = 0; g < count; g++) {
    means[g] = members[g].mean;
    sds[g] = members[g].sd;
    mixture.quantiles[g][0] = members[g].lower;
    mixture.quantiles[g][1] = members[g].median;
    mixture.quantiles[g][2] = members[g].upper;
  }
  vi_summary summary = {.name = members->name,
                        .lower = find_quantile(&mixture, 0, (1 - level) / 2),
                        .median = find_quantile(&mixture, 1, 0.5),
                        .upper = find_quantile(&mixture, 2, (1 + level) / 2)};
  mix_moments(weights, vi_as_matrix(means, 1, count), vi_as_matrix(sds, 1, count), &summary.mean,
              &summary.sd);
  return summary;
}

static vi_posterior_info get_info(const vi_posterior *posterior) {
  return posterior->ops->get_info(posterior);
}

static vi_status compute_moments(vi_context *, const vi_posterior_view *view, double *mean, double *sd) {
  mix_moments(view->ensemble->weights, view->ensemble->means, view->ensemble->sds, mean, sd);
  return VI_OK;
}

/* `limits` has two columns for each member. The mean serves as a member's centre. */
static void mix_interval(const vi_ensemble *ensemble, vi_matrix limits, double level, double z_score,
                         size_t j, vi_matrix intervals) {
  two_piece_mixture mixture;
  mixture.count = ensemble->count;
  mixture.weights = ensemble->weights;
  mixture.z_score = z_score;
  for (size_t g = 0; g < ensemble->count; g++) {
    mixture.quantiles[g][0] = VI_AT(limits, j, 2 * g);
    mixture.quantiles[g][1] = VI_AT(ensemble->means, j, g);
    mixture.quantiles[g][2] = VI_AT(limits, j, 2 * g + 1);
  }
  VI_AT(intervals, j, 0) = find_quantile(&mixture, 0, (1 - level) / 2);
  VI_AT(intervals, j, 1) = find_quantile(&mixture, 2, (1 + level) / 2);
}

static vi_status compute_intervals(vi_context *cx, const vi_posterior_view *view,
                                   const vi_quantile_table *quantiles, const double *, vi_matrix intervals) {
  VI_SCRATCH(scratch);
  const vi_ensemble *ensemble = view->ensemble;
  const vi_matrix limits = vi_allocate_matrix(&scratch, intervals.rows, 2 * ensemble->count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t g = 0; g < ensemble->count; g++) {
    const vi_posterior_view *member = &ensemble->views[g];
    VI_TRY(member->ops->compute_intervals(cx, member, quantiles, vi_get_column(ensemble->sds, g),
                                          vi_view_columns(limits, 2 * g, 2)));
  }
  const double z_score = vi_student_quantile(quantiles->probability[2], INFINITY);
  VI_PARALLEL_FOR(100 * limits.rows * limits.cols, j, intervals.rows, 1,
                  mix_interval(ensemble, limits, quantiles->level, z_score, j, intervals));
  return VI_OK;
}

static vi_status compute_fitted(vi_context *cx, const vi_posterior_view *view, double *mean, double *sd) {
  VI_SCRATCH(scratch);
  const vi_ensemble *ensemble = view->ensemble;
  const vi_matrix means = vi_allocate_matrix(&scratch, view->model->matrix.rows, ensemble->count);
  const vi_matrix sds = vi_allocate_matrix(&scratch, means.rows, means.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t g = 0; g < ensemble->count; g++) {
    const vi_posterior_view *member = &ensemble->views[g];
    VI_TRY(member->ops->compute_fitted(cx, member, vi_get_column(means, g), vi_get_column(sds, g)));
  }
  mix_moments(ensemble->weights, means, sds, mean, sd);
  return VI_OK;
}

/* Fills a column for each member with the means of its first means.rows unknowns. */
static vi_status compute_member_means(vi_context *cx, const vi_posterior_view *view, vi_matrix means) {
  VI_SCRATCH(scratch);
  const vi_ensemble *ensemble = view->ensemble;
  const size_t size = ensemble->means.rows;
  const vi_quantity quantity = {.weights = vi_allocate_matrix(&scratch, size + view->model->extra.cols, 1)};
  vi_quantile_table *quantiles = VI_NEW(&scratch, vi_quantile_table, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_init_quantile_table(view->posterior, 0.5, quantiles);
  vi_copy_matrix(vi_view_rows(ensemble->means, 0, vi_min(size, means.rows)),
                 vi_view_rows(means, 0, vi_min(size, means.rows)));
  for (size_t j = size; j < means.rows; j++) {
    vi_fill_matrix(quantity.weights, 0);
    quantity.weights.values[j] = 1;
    for (size_t g = 0; g < ensemble->count; g++) {
      const vi_posterior_view *member = &ensemble->views[g];
      vi_summary summary = {};
      VI_TRY(member->ops->summarise_quantity(cx, member, quantiles, &quantity, &summary));
      VI_AT(means, j, g) = summary.mean;
    }
  }
  return VI_OK;
}

static vi_status compute_covariance(vi_context *cx, const vi_posterior_view *view, vi_matrix covariance) {
  VI_SCRATCH(scratch);
  const vi_ensemble *ensemble = view->ensemble;
  const vi_matrix means = vi_allocate_matrix(&scratch, covariance.rows, ensemble->count);
  const vi_matrix mean = vi_allocate_matrix(&scratch, covariance.rows, 1);
  const vi_matrix term = vi_allocate_matrix(&scratch, covariance.rows, covariance.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(compute_member_means(cx, view, means));
  vi_gemm(1, means, vi_as_column(ensemble->weights, ensemble->count), 0, mean);
  vi_fill_matrix(covariance, 0);
  for (size_t g = 0; g < ensemble->count; g++) {
    const vi_posterior_view *member = &ensemble->views[g];
    const vi_matrix deviation = vi_view_columns(means, g, 1);
    VI_TRY(member->ops->compute_covariance(cx, member, term));
    vi_axpy(-1, mean, deviation);
    vi_gemm(1, deviation, vi_view_transpose(deviation), 1, term);
    vi_axpy(ensemble->weights[g], term, covariance);
  }
  vi_symmetrise_from_lower(covariance);
  return VI_OK;
}

static vi_status summarise_quantity(vi_context *cx, const vi_posterior_view *view,
                                    const vi_quantile_table *quantiles, const vi_quantity *quantity,
                                    vi_summary *summary) {
  const vi_ensemble *ensemble = view->ensemble;
  vi_summary members[VI_MAX_ENSEMBLE_SIZE] = {};
  for (size_t g = 0; g < ensemble->count; g++) {
    const vi_posterior_view *member = &ensemble->views[g];
    members[g] = (vi_summary){.name = summary->name, .mean = NAN};
    VI_TRY(member->ops->summarise_quantity(cx, member, quantiles, quantity, &members[g]));
    if (isnan(members[g].mean))
      return VI_OK;
  }
  *summary = vi_mix_summaries(members, ensemble->weights, ensemble->count, quantiles->level);
  return VI_OK;
}

static size_t draw_member(const vi_ensemble *ensemble, uint64_t seed, size_t index) {
  const vi_posterior mixture = {.component_count = ensemble->count,
                                .mixture_weight = (double *)ensemble->weights};
  return vi_draw_component(&mixture, &(vi_random){.seed = seed, .family = VI_STREAM_DRAWS, .stream = index});
}

static vi_status draw_unknowns(vi_context *cx, const vi_posterior_view *view, uint64_t seed,
                               vi_matrix draws) {
  const vi_ensemble *ensemble = view->ensemble;
  for (size_t g = 0; g < ensemble->count; g++) {
    VI_SCRATCH(scratch);
    size_t count = 0;
    for (size_t k = 0; k < draws.cols; k++)
      count += draw_member(ensemble, seed, k) == g;
    const vi_matrix member_draws = vi_allocate_matrix(&scratch, draws.rows, count);
    VI_TRY(vi_check_allocation(cx, &scratch));
    const uint64_t member_seed = seed + ((uint64_t)(g + 1) << 56);
    if (count > 0)
      VI_TRY(ensemble->views[g].ops->draw(cx, &ensemble->views[g], member_seed, member_draws));
    for (size_t k = 0, used = 0; k < draws.cols; k++)
      if (draw_member(ensemble, seed, k) == g)
        vi_copy_matrix(vi_view_columns(member_draws, used++, 1), vi_view_columns(draws, k, 1));
  }
  return VI_OK;
}

static vi_status compute_resolution(vi_context *cx, const vi_posterior *posterior, vi_matrix resolution) {
  return posterior->ops->compute_resolution(cx, posterior, resolution);
}

static vi_status compute_residuals(vi_context *cx, vi_pool *pool, const vi_posterior_view *view,
                                   const double *data, vi_residuals *residuals) {
  vi_posterior_view own = *view;
  own.ops = view->posterior->ops;
  return own.ops->compute_residuals(cx, pool, &own, data, residuals);
}

const vi_posterior_ops vi_ensemble_posterior_ops = {.get_info = get_info,
                                                    .compute_moments = compute_moments,
                                                    .compute_intervals = compute_intervals,
                                                    .compute_fitted = compute_fitted,
                                                    .compute_covariance = compute_covariance,
                                                    .summarise_quantity = summarise_quantity,
                                                    .draw = draw_unknowns,
                                                    .compute_resolution = compute_resolution,
                                                    .apply_resolution = vi_apply_resolution,
                                                    .compute_residuals = compute_residuals};
