/* x is drawn from the compressed problem, and then z | x, sigma ~ N((E'E)^-1 E'(d - H x), sigma^2 (E'E)^-1),
 * truncated at its bounds by Gibbs sampling. A bound that the data contradict is an active constraint on x.
 */
#include "infer/adaptive/adaptive.h"

#include "base/factorisation.h"
#include "infer/adaptive/compressed.h"
#include "stats/distributions.h"
#include "stats/sample_statistics.h"

static constexpr int GIBBS_SWEEP_COUNT = 20;

/* A bound is active if the unconstrained mean of z lies more than this many sds below it. */
static constexpr double ACTIVE_BOUND_Z_SCORE = 1;

/* A draw is rejected if the bounds on z raise its sum of squares by more than this many sigma^2. If less
 * than the stated fraction of the draws remain, a bound becomes active. */
static constexpr double MAX_TRUNCATION_MISFIT = 12;
static constexpr double MIN_ACCEPTED_FRACTION = 0.25;

static vi_status compute_leverages(vi_context *cx, vi_matrix basis, vi_matrix gain,
                                   vi_adaptive_posterior *posterior) {
  VI_SCRATCH(scratch);
  const vi_matrix influence = vi_allocate_matrix(&scratch, gain.cols, gain.cols);
  const size_t extra_count = basis.cols - influence.cols;
  const vi_matrix range = vi_view_columns(basis, extra_count, influence.cols);
  const vi_matrix product = vi_allocate_matrix(&scratch, range.rows, range.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_gemm(1, posterior->compression->problem.matrix, gain, 0, influence);
  vi_gemm(1, range, influence, 0, product);
  vi_add_row_squares(vi_view_columns(basis, 0, extra_count), 1, posterior->leverage);
  posterior->dof = (double)extra_count;
  for (size_t j = 0; j < range.cols; j++) {
    posterior->dof += VI_AT(influence, j, j);
    for (size_t i = 0; i < range.rows; i++)
      posterior->leverage[i] += VI_AT(product, i, j) * VI_AT(range, i, j);
  }
  return VI_OK;
}

static double compute_evidence_constant(const vi_adaptive_problem *problem,
                                        const vi_compression *compression) {
  const double half_count = compression->problem.row_count / 2;
  const double constant =
      -half_count * log(2 * M_PI * vi_square(problem->sigma)) - compression->extra_log_det;
  if (problem->sigma_is_fixed)
    return constant;
  return constant + vi_log_gamma(half_count) + half_count * (1 - log(half_count));
}

static vi_status sample_compressed(vi_context *cx, vi_pool *pool, const vi_compression *compression,
                                   vi_compressed_posterior *posterior) {
  return (compression->log_smooth ? vi_sample_log_smooth
                                  : vi_sample_matern_atoms)(cx, pool, &compression->problem, posterior);
}

/* The fit is deterministic, so repeating it saves storing the gain. */
vi_status vi_compute_adaptive_resolution(vi_context *cx, const vi_compression *compression,
                                         vi_matrix resolution) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(1);
  vi_compressed_posterior posterior = {};
  const vi_matrix gain = vi_allocate_matrix(&scratch, compression->design.cols, compression->design.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(sample_compressed(cx, &scratch, compression, &posterior));
  vi_expand_solutions(compression, posterior.gain, false, gain);
  vi_gemm(1, gain, compression->design, 0, resolution);
  return VI_OK;
}

/* Gives the slope a row of zeros for each extra column whose bound is active. */
static vi_status insert_active_rows(vi_context *cx, vi_pool *pool, const bool *is_active, size_t extra_count,
                                    vi_matrix *slope) {
  const vi_matrix free_rows = *slope;
  *slope = vi_allocate_zero_matrix(pool, extra_count, free_rows.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t j = 0, row = 0; j < extra_count; j++)
    if (!is_active[j])
      vi_copy_matrix(vi_view_rows(free_rows, row++, 1), vi_view_rows(*slope, j, 1));
  return VI_OK;
}

/* Draws x with a flat prior on all extra columns of `problem`, which are those of `extra_count` whose bound
 * is not active. It leaves `extra_count` columns for z. */
static vi_status sample_solution(vi_context *cx, vi_pool *pool, const vi_adaptive_problem *problem,
                                 const bool *is_active, size_t extra_count,
                                 vi_adaptive_posterior *posterior) {
  VI_SCRATCH(scratch);
  const size_t total = problem->design.cols + extra_count;
  vi_compression *compression = VI_NEW(pool, vi_compression, 1);
  vi_compressed_posterior compressed = {};
  vi_matrix basis;
  *posterior = (vi_adaptive_posterior){};
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_compress_problem(cx, pool, &scratch, problem, &basis, compression));
  if (compression->exceeds_max_rank)
    return VI_OK;
  VI_TRY(insert_active_rows(cx, pool, is_active, extra_count, &compression->extra_slope));
  VI_TRY(sample_compressed(cx, &scratch, compression, &compressed));
  const size_t draw_count = compressed.draws.cols;
  *posterior = (vi_adaptive_posterior){.draws = vi_allocate_matrix(pool, draw_count, total),
                                       .sigma = vi_allocate_doubles(pool, draw_count),
                                       .leverage = VI_NEW(pool, double, problem->design.rows),
                                       .log_evidence = compressed.log_evidence +
                                                       compute_evidence_constant(problem, compression),
                                       .compression = compression,
                                       .mode = vi_allocate_doubles(pool, problem->design.cols),
                                       .peak_weight = compressed.peak_weight,
                                       .description = vi_format_string(pool, "%s", compressed.description)};
  VI_TRY(vi_check_allocation(cx, pool));
  const vi_matrix x = vi_view_columns(posterior->draws, 0, problem->design.cols);
  vi_expand_solutions(compression, compressed.draws, true, vi_view_transpose(x));
  vi_expand_solutions(compression, compressed.mode, true, vi_as_column(posterior->mode, x.cols));
  if (isnan(vi_compute_max_abs(x)))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the draws overflowed; check the units and the fixed values");
  for (size_t draw = 0; draw < draw_count; draw++)
    posterior->sigma[draw] = problem->sigma * compressed.sigma[draw];
  return compute_leverages(cx, basis, compressed.gain, posterior);
}

/* Fills a column of `values` with each draw's unconstrained z. `triangle` and `rhs` receive R and
 * Q'(d - H x), where E = Q R. */
static vi_status sample_unconstrained_extras(vi_context *cx, const vi_adaptive_problem *problem,
                                             const vi_adaptive_posterior *posterior, vi_matrix triangle,
                                             vi_matrix rhs, vi_matrix values) {
  VI_SCRATCH(scratch);
  const size_t size = problem->design.cols;
  const vi_matrix basis = vi_clone_matrix(&scratch, problem->extra);
  const vi_matrix projected = vi_allocate_matrix(&scratch, basis.cols, size);
  const vi_matrix target = vi_allocate_matrix(&scratch, basis.cols, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_orthonormalise(cx, basis, triangle));
  vi_gemm(1, vi_view_transpose(basis), problem->design, 0, projected);
  vi_gemm(1, vi_view_transpose(basis), vi_as_column(problem->data, basis.rows), 0, target);
  vi_gemm(-1, projected, vi_view_transpose(vi_view_columns(posterior->draws, 0, size)), 0, rhs);
  vi_random random = {.seed = problem->seed, .family = VI_STREAM_COMPLEMENT};
  double *previous = vi_allocate_doubles(&scratch, basis.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t draw = 0; draw < values.cols; draw++)
    for (size_t j = 0; j < values.rows; j++) {
      previous[j] = draw % 2 ? -previous[j] : vi_draw_normal(&random); /* Antithetic pairs. */
      VI_AT(rhs, j, draw) += target.values[j];
      VI_AT(values, j, draw) = VI_AT(rhs, j, draw) + posterior->sigma[draw] * previous[j];
    }
  vi_solve_triangular(triangle, false, values);
  return VI_OK;
}

/* Moves z, which violates a bound, to a draw from exp(-|R z - rhs|^2 / (2 sigma^2)) within the bounds. It
 * overwrites rhs. */
static void truncate_extras(vi_matrix triangle, const double *lower, double sigma, vi_random *random,
                            double *rhs, double *z) {
  const size_t count = triangle.cols;
  for (size_t j = 0; j < count; j++) {
    z[j] = fmax(z[j], lower[j]);
    vi_axpy(-z[j], vi_view_columns(triangle, j, 1), vi_as_column(rhs, count));
  }
  for (int sweep = 0; sweep < GIBBS_SWEEP_COUNT; sweep++)
    for (size_t j = 0; j < count; j++) {
      const double *column = vi_get_column(triangle, j);
      const double precision = vi_dot(column, column, count);
      const double mean = z[j] + vi_dot(column, rhs, count) / precision;
      const double sd = sigma / sqrt(precision);
      const double log_mass = isfinite(lower[j]) ? vi_student_log_cdf((mean - lower[j]) / sd, INFINITY) : 0;
      const double quantile = vi_student_quantile_from_log(log_mass + log(vi_draw_uniform(random)), INFINITY);
      const double value = fmax(mean - sd * quantile, lower[j]);
      vi_axpy(z[j] - value, vi_view_columns(triangle, j, 1), vi_as_column(rhs, count));
      z[j] = value;
    }
}

/* Rejection: a draw of x that leaves z no plausible value within its bounds is replaced by an accepted one.
 */
static void replace_rejected_draws(const size_t *accepted, size_t accepted_count,
                                   const vi_adaptive_posterior *posterior) {
  const vi_matrix draws = posterior->draws;
  for (size_t draw = 0, next = 0; draw < draws.rows; draw++) {
    if (next < accepted_count && accepted[next] == draw) {
      next++;
      continue;
    }
    const size_t source = accepted[(draw - next) * accepted_count / (draws.rows - accepted_count)];
    vi_copy_matrix(vi_view_rows(draws, source, 1), vi_view_rows(draws, draw, 1));
    posterior->sigma[draw] = posterior->sigma[source];
  }
}

/* The finite, inactive bound that lies furthest above the mean of its draws, in sds; or SIZE_MAX. */
static size_t find_most_violated_bound(vi_matrix draws, const double *lower, const bool *is_active,
                                       double *max_z_score) {
  size_t worst = SIZE_MAX;
  *max_z_score = -INFINITY;
  for (size_t j = 0; j < draws.cols; j++) {
    double mean, sd;
    vi_compute_mean_and_sd(vi_get_column(draws, j), draws.rows, &mean, &sd);
    if (!is_active[j] && (lower[j] - mean) / sd > *max_z_score) {
      *max_z_score = (lower[j] - mean) / sd;
      worst = j;
    }
  }
  return worst;
}

/* Fills the draws of z. `violated` receives the index of the bound that the data contradict most, among those
 * that are not yet active; or SIZE_MAX. */
static vi_status sample_extras(vi_context *cx, const vi_adaptive_problem *problem, const bool *is_active,
                               const vi_adaptive_posterior *posterior, size_t *violated) {
  VI_SCRATCH(scratch);
  const size_t count = problem->extra.cols;
  const vi_matrix output = vi_view_columns(posterior->draws, problem->design.cols, count);
  const vi_matrix triangle = vi_allocate_zero_matrix(&scratch, count, count);
  const vi_matrix rhs = vi_allocate_matrix(&scratch, count, output.rows);
  const vi_matrix values = vi_allocate_matrix(&scratch, count, output.rows);
  size_t *accepted = VI_NEW(&scratch, size_t, output.rows), accepted_count = 0;
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(sample_unconstrained_extras(cx, problem, posterior, triangle, rhs, values));
  vi_copy_matrix(vi_view_transpose(values), output);
  const double *lower = problem->extra_lower;
  if (!lower)
    return VI_OK;
  double z_score;
  const size_t worst = find_most_violated_bound(output, lower, is_active, &z_score);
  vi_random random = {.seed = problem->seed, .family = VI_STREAM_COMPLEMENT, .stream = 1};
  for (size_t draw = 0; draw < values.cols; draw++) {
    bool is_feasible = true;
    for (size_t j = 0; j < count; j++)
      is_feasible = is_feasible && VI_AT(values, j, draw) >= lower[j];
    if (!is_feasible)
      truncate_extras(triangle, lower, posterior->sigma[draw], &random, vi_get_column(rhs, draw),
                      vi_get_column(values, draw));
    const double misfit = vi_sum_squares(vi_view_columns(rhs, draw, 1)) / vi_square(posterior->sigma[draw]);
    if (is_feasible || misfit < (double)count + MAX_TRUNCATION_MISFIT)
      accepted[accepted_count++] = draw;
  }
  vi_copy_matrix(vi_view_transpose(values), output);
  const bool has_enough = (double)accepted_count >= MIN_ACCEPTED_FRACTION * (double)output.rows;
  if (has_enough)
    replace_rejected_draws(accepted, accepted_count, posterior);
  if (!has_enough || z_score > ACTIVE_BOUND_Z_SCORE)
    *violated = worst;
  return VI_OK;
}

/* Rounds the initial estimates, in units of the data, so that their rounding errors cannot change a draw. */
static vi_adaptive_problem round_estimates(vi_adaptive_problem problem, double min_sigma) {
  const size_t row_count = problem.design.rows;
  const double data_norm = fmax(sqrt(vi_dot(problem.data, problem.data, row_count)), problem.sigma * 1e-3);
  const double solution_unit = data_norm / sqrt(vi_sum_squares(problem.design));
  const double relative_sigma = fmax(problem.sigma, min_sigma) / data_norm;
  if (!problem.sigma_is_fixed)
    problem.sigma = data_norm * exp2(round(16 * log2(relative_sigma)) / 16);
  problem.solution_norm = solution_unit * exp2(round(log2(fmax(problem.solution_norm / solution_unit, 1))));
  return problem;
}

vi_status vi_fit_adaptive_posterior(vi_context *cx, vi_pool *pool, const vi_adaptive_problem *problem,
                                    vi_adaptive_posterior *posterior) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(1);
  VI_USE_C_LOCALE();
  const size_t extra_count = problem->extra.cols;
  const vi_matrix free_columns = vi_allocate_matrix(&scratch, problem->design.rows, extra_count);
  bool *is_active = VI_NEW(&scratch, bool, extra_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_data_scales scales;
  VI_TRY(vi_measure_data_scales(cx, problem->data, problem->design.rows, &scales));
  for (;;) {
    vi_adaptive_problem constrained = round_estimates(*problem, scales.min_sigma);
    size_t free_count = 0;
    for (size_t j = 0; j < extra_count; j++)
      if (!is_active[j])
        vi_copy_matrix(vi_view_columns(problem->extra, j, 1), vi_view_columns(free_columns, free_count++, 1));
    constrained.extra = vi_view_columns(free_columns, 0, free_count);
    VI_TRY(sample_solution(cx, pool, &constrained, is_active, extra_count, posterior));
    size_t violated = SIZE_MAX;
    if (extra_count > 0 && posterior->draws.values)
      VI_TRY(sample_extras(cx, problem, is_active, posterior, &violated));
    if (violated == SIZE_MAX)
      return VI_OK;
    is_active[violated] = true;
  }
}
