/* --smooth-sets. The prior of the noise-free data y_s = H x_s has the penalty
 *
 *   weight * sum over s of |y_(s-1) - 2 y_s + y_(s+1)|^2 / sigma^2.
 *
 * Given the weight, the other sets' information on y_s is in the Whittaker smoother of the data across the
 * sets. Each set is then solved for its smoothed data, under its own prior, kernel and noise model.
 *
 * The weight is the smallest that maximises the marginal likelihood of a principal component of the fitted
 * values, so that the component that changes fastest is not biased. */
#include "command/batch.h"

#include "api/result.h"
#include "base/banded_cholesky.h"
#include "stats/order_statistics.h"
#include <math.h>
#include <string.h>

static constexpr size_t MIN_SET_COUNT = 4;
static constexpr size_t MAX_COMPONENT_COUNT = 6;
static constexpr int POWER_ITERATION_COUNT = 40;
static constexpr size_t PANEL_WIDTH = 64;
/* The candidate weights are 10^(k / 4) for k in this range. */
static constexpr int MIN_WEIGHT_INDEX = -24;
static constexpr int MAX_WEIGHT_INDEX = 28;
/* The intervals omit the smoother's bias, which this factor on the weight makes small beside the noise. */
static constexpr double UNDERSMOOTHING_FACTOR = 0.25;
static constexpr double GAUSSIAN_SD_PER_MAD = 1.4826;

static const double *get_set_values(const vi_job *job, size_t set, vi_role role) {
  return vi_get_set_part(job, set)->columns.role_values[role];
}

static vi_matrix get_set_data(const vi_job *job, size_t set) {
  const vi_part *part = vi_get_set_part(job, set);
  return vi_view_columns(part->columns.data, set - part->first_set, 1);
}

static bool have_same_rows(const vi_part *a, const vi_part *b) {
  const double *t = a->columns.role_values[VI_ROLE_T], *other_t = b->columns.role_values[VI_ROLE_T];
  const vi_array variables = a->arrays[VI_VARIABLES], other_variables = b->arrays[VI_VARIABLES];
  bool is_same =
      a->columns.data.rows == b->columns.data.rows && a->is_stacked == b->is_stacked && !t == !other_t;
  for (size_t i = 0; is_same && i < a->columns.data.rows; i++) {
    is_same = !t || fabs(t[i] - other_t[i]) <= 1e-4 * fabs(t[i]);
    for (size_t v = 0; is_same && variables.values && v < variables.cols; v++)
      is_same = VI_AT(variables, i, v) == VI_AT(other_variables, i, v);
  }
  return is_same;
}

vi_status vi_check_smoothable(vi_context *cx, const vi_job *job) {
  const vi_settings *settings = &job->problem->options.settings;
  if (job->set_count < MIN_SET_COUNT)
    return VI_INPUT_ERROR(cx, "--smooth-sets needs at least %zu data sets, but there are %zu", MIN_SET_COUNT,
                          job->set_count);
  if (!isnan(settings->sigma) || settings->noise == VI_NOISE_POISSON ||
      job->problem->arrays[VI_COVARIANCE].values)
    return VI_INPUT_ERROR(
        cx,
        "--smooth-sets changes the noise, so it does not go with --sigma, --noise poisson or a covariance");
  const vi_part *first = nullptr;
  for (const vi_part *part = job->parts; part < job->parts + job->part_count; part++) {
    if (part->failure)
      continue;
    first = first ? first : part;
    if (!have_same_rows(first, part))
      return VI_INPUT_ERROR(
          cx, "--smooth-sets needs the same rows and coordinates in every set, but %s differs from %s",
          *part->columns.set_names, *first->columns.set_names);
  }
  return VI_OK;
}

/* b = (diag(is_observed) + weight D'D)^-1 b, where D takes second differences. `log_determinant` is that
 * matrix's. */
static vi_status solve_smoother(vi_context *cx, const bool *is_observed, double weight, vi_matrix b,
                                double *log_determinant) {
  static const double STENCIL[] = {1, -2, 1};
  VI_SCRATCH(scratch);
  const vi_matrix band = vi_create_banded_matrix(&scratch, b.rows, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t set = 0; set < b.rows; set++) {
    VI_AT(band, 0, set) += is_observed[set];
    for (size_t j = 0; set + 2 < b.rows && j < 3; j++)
      for (size_t i = j; i < 3; i++)
        VI_AT(band, i - j, set + j) += weight * STENCIL[i] * STENCIL[j];
  }
  VI_TRY(vi_solve_banded(cx, band, b));
  *log_determinant = 0;
  for (size_t set = 0; set < b.rows; set++) /* The factor's diagonal holds the reciprocal pivots. */
    *log_determinant -= log(VI_AT(band, 0, set));
  return VI_OK;
}

typedef struct {
  const vi_job *job;
  bool *is_solved;
  size_t solved_count;
  vi_matrix fitted;           /* divided by the sigmas, and centred across the sets; a row for each set */
  double noise_variance, dof; /* means over the sets */
} fitted_series;

/* Lowers `weight` to the one that maximises the marginal likelihood of `scores`. */
static vi_status limit_weight(vi_context *cx, const fitted_series *series, vi_matrix scores, double *weight) {
  VI_SCRATCH(scratch);
  const vi_matrix smoothed = vi_allocate_matrix(&scratch, scores.rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  double best_deviance = INFINITY, best_weight = 0;
  for (int index = MIN_WEIGHT_INDEX; index <= MAX_WEIGHT_INDEX; index++) {
    const double candidate = pow(10, index / 4.0);
    double log_determinant, misfit = 0;
    vi_copy_matrix(scores, smoothed);
    VI_TRY(solve_smoother(cx, series->is_solved, candidate, smoothed, &log_determinant));
    for (size_t set = 0; set < scores.rows; set++) {
      const double *value = smoothed.values + set;
      misfit += series->is_solved[set] ? vi_square(scores.values[set] - *value) : 0;
      misfit += set >= 2 ? candidate * vi_square(value[0] - 2 * value[-1] + value[-2]) : 0;
    }
    const double deviance =
        misfit / series->noise_variance + log_determinant - (double)(scores.rows - 2) * log(candidate);
    if (deviance < best_deviance) {
      best_deviance = deviance;
      best_weight = candidate;
    }
  }
  *weight = fmin(*weight, best_weight);
  return VI_OK;
}

/* Finds the leading principal component by power iteration, and subtracts it from `fitted`. */
static void extract_component(vi_matrix fitted, vi_matrix direction, vi_matrix scores) {
  for (size_t set = 0; set < scores.rows; set++)
    scores.values[set] = sin(vi_square((double)set + 1));
  for (int iteration = 0; iteration < POWER_ITERATION_COUNT; iteration++) {
    vi_gemm(1, vi_view_transpose(fitted), scores, 0, direction);
    const double norm = sqrt(vi_sum_squares(direction));
    vi_gemm(norm > 0 ? 1 / norm : 0, fitted, direction, 0, scores);
    vi_scale_matrix(direction, norm > 0 ? 1 / norm : 0);
  }
  vi_gemm(-1, scores, vi_view_transpose(direction), 1, fitted);
}

/* Components below twice the Marchenko-Pastur edge of the fitted values' noise are ignored. */
static vi_status infer_weight(vi_context *cx, const fitted_series *series, double *weight) {
  VI_SCRATCH(scratch);
  const vi_matrix direction = vi_allocate_matrix(&scratch, series->fitted.cols, 1);
  const vi_matrix scores = vi_allocate_matrix(&scratch, series->fitted.rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const double noise_edge =
      series->noise_variance * vi_square(sqrt(series->dof) + sqrt((double)series->solved_count));
  *weight = pow(10, MAX_WEIGHT_INDEX / 4.0);
  for (size_t component = 0; component < MAX_COMPONENT_COUNT; component++) {
    extract_component(series->fitted, direction, scores);
    if (!(vi_sum_squares(scores) > 2 * noise_edge))
      break;
    VI_TRY(limit_weight(cx, series, scores, weight));
  }
  *weight = fmax(*weight * UNDERSMOOTHING_FACTOR, pow(10, MIN_WEIGHT_INDEX / 4.0));
  return VI_OK;
}

/* Adds the set's fitted values, and its noise variance from the median absolute residual. */
static vi_status add_set(vi_context *cx, size_t set, const double *sigmas, double *residuals,
                         fitted_series *series) {
  vi_result *result = series->job->results[set];
  const vi_matrix data = get_set_data(series->job, set);
  const double *fitted;
  VI_TRY(vi_result_vector(result, VI_FITTED, &fitted, cx->error));
  size_t count = 0;
  for (size_t i = 0; i < data.rows; i++) {
    const double scale = sigmas && sigmas[i] > 0 ? 1 / sigmas[i] : 1;
    VI_AT(series->fitted, set, i) = isfinite(fitted[i]) ? scale * fitted[i] : 0;
    residuals[count] = scale * fabs(VI_AT(data, i, 0) - fitted[i]);
    count += isfinite(residuals[count]) ? 1 : 0;
  }
  const double dof = fmin(fmax(result->info.dof, 1), (double)count - 1);
  const double sd = count > 0 ? GAUSSIAN_SD_PER_MAD * vi_select_median(residuals, count) : 0;
  series->noise_variance +=
      vi_square(sd) * (double)count / ((double)count - dof) / (double)series->solved_count;
  series->dof += dof / (double)series->solved_count;
  return VI_OK;
}

static vi_status collect_series(vi_context *cx, vi_pool *pool, const vi_job *job, fitted_series *series) {
  *series = (fitted_series){.job = job, .is_solved = VI_NEW(pool, bool, job->set_count)};
  VI_TRY(vi_check_allocation(cx, pool));
  size_t first = 0;
  for (size_t set = job->set_count; set-- > 0;) {
    series->is_solved[set] = !job->results[set]->failure;
    series->solved_count += series->is_solved[set];
    first = series->is_solved[set] ? set : first;
  }
  if (series->solved_count < MIN_SET_COUNT)
    return VI_INPUT_ERROR(cx, "--smooth-sets needs at least %zu data sets, but only %zu can be solved",
                          MIN_SET_COUNT, series->solved_count);
  const size_t row_count = get_set_data(job, first).rows;
  series->fitted = vi_allocate_zero_matrix(pool, job->set_count, row_count);
  double *residuals = vi_allocate_doubles(pool, row_count);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t set = first; set < job->set_count; set++)
    if (series->is_solved[set])
      VI_TRY(add_set(cx, set, get_set_values(job, first, VI_ROLE_SIGMA), residuals, series));
  for (size_t i = 0; i < row_count; i++) {
    double *values = vi_get_column(series->fitted, i), sum = 0;
    for (size_t set = 0; set < job->set_count; set++)
      sum += values[set];
    for (size_t set = 0; set < job->set_count; set++)
      values[set] -= series->is_solved[set] ? sum / (double)series->solved_count : 0;
  }
  return VI_OK;
}

/* Smooths each row across the sets that have it. A missing datum stays missing. */
static vi_status smooth_rows(vi_context *cx, const fitted_series *series, double weight, vi_matrix smoothed) {
  VI_SCRATCH(scratch);
  const size_t set_count = smoothed.cols;
  bool *is_observed = VI_NEW(&scratch, bool, set_count);
  const vi_matrix values = vi_allocate_matrix(&scratch, set_count, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t i = 0; i < smoothed.rows; i++) {
    size_t observed_count = 0;
    for (size_t set = 0; set < set_count; set++) {
      is_observed[set] = series->is_solved[set] && !isnan(VI_AT(smoothed, i, set));
      values.values[set] = is_observed[set] ? VI_AT(smoothed, i, set) : 0;
      observed_count += is_observed[set];
    }
    if (observed_count < MIN_SET_COUNT)
      continue;
    VI_TRY(solve_smoother(cx, is_observed, weight, values, &(double){}));
    for (size_t set = 0; set < set_count; set++)
      if (is_observed[set])
        VI_AT(smoothed, i, set) = values.values[set];
  }
  return VI_OK;
}

/* The smoother multiplies a set's noise sd by the norm of its row. */
static vi_status compute_noise_factors(vi_context *cx, const fitted_series *series, double weight,
                                       double *factors) {
  VI_SCRATCH(scratch);
  const size_t set_count = series->job->set_count;
  const vi_matrix panel = vi_allocate_matrix(&scratch, set_count, PANEL_WIDTH);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t first = 0; first < set_count; first += PANEL_WIDTH) {
    const vi_matrix rows = vi_view_columns(panel, 0, vi_min(PANEL_WIDTH, set_count - first));
    vi_fill_matrix(rows, 0);
    vi_set_identity(vi_view_rows(rows, first, rows.cols));
    VI_TRY(solve_smoother(cx, series->is_solved, weight, rows, &(double){}));
    for (size_t k = 0; k < rows.cols; k++) {
      double sum = 0;
      for (size_t set = 0; set < set_count; set++)
        sum += series->is_solved[set] ? vi_square(VI_AT(rows, set, k)) : 0;
      factors[first + k] = sqrt(sum);
    }
  }
  return VI_OK;
}

/* The sets of one part share a column of sigmas, which gets the factor of the middle one. */
static vi_status replace_part_data(vi_context *cx, vi_pool *pool, vi_matrix smoothed, const double *factors,
                                   vi_part *part) {
  vi_column_roles *columns = &part->columns;
  columns->data = vi_view_columns(smoothed, part->first_set, columns->data.cols);
  if (!columns->role_values[VI_ROLE_SIGMA] || columns->has_relative_sigmas)
    return VI_OK;
  const vi_matrix sigmas =
      vi_clone_matrix(pool, vi_as_column(columns->role_values[VI_ROLE_SIGMA], smoothed.rows));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_scale_matrix(sigmas, factors[part->first_set + columns->data.cols / 2]);
  columns->role_values[VI_ROLE_SIGMA] = sigmas.values;
  part->arrays[VI_SIGMAS] = vi_as_array(sigmas);
  part->has_own_arrays = true;
  return VI_OK;
}

vi_status vi_smooth_job_sets(vi_context *cx, vi_job *job) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(1);
  vi_pool *pool = job->problem->pool;
  fitted_series series;
  double weight;
  VI_TRY(collect_series(cx, &scratch, job, &series));
  VI_TRY(infer_weight(cx, &series, &weight));
  const vi_matrix smoothed = vi_allocate_zero_matrix(pool, series.fitted.cols, job->set_count);
  vi_part *measured_parts = VI_NEW(pool, vi_part, job->part_count);
  double *factors = vi_allocate_doubles(pool, job->set_count);
  VI_TRY(vi_check_allocation(cx, pool));
  job->measured_parts = memcpy(measured_parts, job->parts, job->part_count * sizeof *job->parts);
  for (size_t set = 0; set < job->set_count; set++)
    if (!vi_get_set_part(job, set)->failure)
      vi_copy_matrix(get_set_data(job, set), vi_view_columns(smoothed, set, 1));
  VI_TRY(smooth_rows(cx, &series, weight, smoothed));
  VI_TRY(compute_noise_factors(cx, &series, weight, factors));
  for (vi_part *part = job->parts; part < job->parts + job->part_count; part++)
    if (!part->failure)
      VI_TRY(replace_part_data(cx, pool, smoothed, factors, part));
  job->set_weight = weight;
  job->set_noise_factor = vi_select_median(factors, job->set_count);
  return VI_OK;
}
