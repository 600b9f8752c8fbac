/* Adaptive multiple importance sampling with quasi-Monte Carlo points, for a log density f:
 *
 *   integral exp(f) = (1 / n) sum_k exp(f(z_k)) / q(z_k),   q = the mean of the proposals of all rounds.
 *
 * The Hessian is a poor guide to a flat or skewed density, so the first proposal is a split normal, whose two
 * scales on each axis come from line searches. While the effective sample size is small, a further round
 * draws from a normal with the estimated moments. The points of a round form a shifted Korobov lattice.
 *
 * z denotes standardised coordinates: position = mode + covariance_root z. */
#include "stats/cubature.h"

#include "base/factorisation.h"
#include "base/policy.h"
#include "stats/distributions.h"
#include <math.h>
#include <stdint.h>

static constexpr int MAX_ROUNDS = 4;

/* A plateau beside the mode can hold several percent of the mass where a normal proposal has no points. */
static constexpr double PLATEAU_DOF = 4;

/* The size of the sample for the marginals when only the axis points are evaluated. */
static constexpr int PROPOSAL_SAMPLE_SIZE = 512;

/* Relative to the mode. A point below this is not passed to the observer. */
static constexpr double NEGLIGIBLE_LOG_DENSITY = -25;

/* z = location + root u, where u(i) is a standard normal times scale[i][0] below 0 and scale[i][1] above. */
typedef struct {
  double location[VI_MAX_DIMENSIONS];
  double scale[VI_MAX_DIMENSIONS][2];
  vi_matrix root; /* lower triangular */
  double dof;     /* if finite, Student-t variables replace the standard normals */
} split_normal;

/* Point 0 is the mode, points 1 + 2 i and 2 + 2 i lie on axis i, and the points of the rounds follow. */
typedef struct {
  const vi_log_density *density;
  const vi_laplace_approximation *laplace;
  const vi_point_observer *observer;
  size_t dimension;
  size_t round_start; /* the index of the current round's first point */
  vi_matrix z;
  double *log_density; /* relative to the mode; NaN outside the box */
  bool *is_spurious;
  split_normal proposals[MAX_ROUNDS];
} cubature_state;

size_t vi_get_cubature_capacity(size_t dimension, size_t points_per_round) {
  return 1 + 2 * dimension + MAX_ROUNDS * points_per_round;
}

/* Converts z to a position, and returns true if that is inside the box. */
static bool compute_position(const cubature_state *state, const double *z, double *position) {
  bool is_inside = true;
  for (size_t i = 0; i < state->dimension; i++) {
    position[i] = state->laplace->mode.position[i];
    for (size_t j = 0; j < state->dimension; j++)
      position[i] += VI_AT(state->laplace->covariance_root, i, j) * z[j];
    is_inside =
        is_inside && position[i] >= state->density->lower[i] && position[i] <= state->density->upper[i];
  }
  return is_inside;
}

static vi_status notify_observer(vi_context *cx, const cubature_state *state, size_t index,
                                 const vi_density_point *point) {
  return state->observer ? state->observer->observe(cx, state->observer->user, index, point) : VI_OK;
}

static vi_status evaluate_point(vi_context *cx, void *user, size_t index_in_round) {
  VI_SCRATCH(scratch);
  const cubature_state *state = user;
  const vi_density_point *mode = &state->laplace->mode;
  const size_t index = state->round_start + index_in_round;
  vi_density_point point;
  state->log_density[index] = NAN;
  if (!compute_position(state, vi_get_column(state->z, index), point.position))
    return VI_OK;
  VI_TRY(state->density->evaluate(cx, &scratch, state->density, mode, false, &point));
  const double log_density = point.value - mode->value;
  state->is_spurious[index] = log_density > VI_MAX_LOG_DENSITY_ABOVE_MODE;
  state->log_density[index] = state->is_spurious[index] ? -INFINITY : log_density;
  if (state->log_density[index] > NEGLIGIBLE_LOG_DENSITY)
    return notify_observer(cx, state, index, &point);
  return VI_OK;
}

/* Fits the first proposal's scale on one half-axis. It brackets and bisects until the decrease of the log
 * density at `radius` scales from the mode is close to a normal's, radius^2 / 2. */
static vi_status fit_half_axis_scale(vi_context *cx, void *user, size_t half_axis) {
  constexpr int MAX_ATTEMPTS = 5;
  constexpr double MIN_DECREASE_RATIO = 0.4;
  constexpr double MAX_DECREASE_RATIO = 2.5;
  cubature_state *state = user;
  const size_t axis = half_axis / 2;
  const size_t index = 1 + half_axis;
  const double sign = half_axis % 2 ? 1 : -1;
  const double radius = fmax(2, sqrt((double)state->dimension));
  double *scale = &state->proposals[0].scale[axis][half_axis % 2];
  double lower = 0, upper = INFINITY;
  for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
    VI_AT(state->z, axis, index) = sign * radius * *scale;
    VI_TRY(evaluate_point(cx, state, index));
    const double decrease_ratio = -state->log_density[index] / (vi_square(radius) / 2);
    if (decrease_ratio > MIN_DECREASE_RATIO && decrease_ratio < MAX_DECREASE_RATIO) {
      *scale /= sqrt(decrease_ratio);
      return VI_OK;
    }
    if (decrease_ratio <= MIN_DECREASE_RATIO)
      lower = *scale;
    else
      upper = *scale;
    *scale = isinf(upper) ? 2 * lower : (lower + upper) / 2;
  }
  return VI_OK;
}

/* The probability of each half is proportional to its scale, so that the density is continuous at 0. */
static double compute_split_quantile(const double scale[2], double dof, double probability) {
  const double lower_probability = scale[0] / (scale[0] + scale[1]);
  if (probability < lower_probability)
    return scale[0] * vi_student_quantile(probability / lower_probability / 2, dof);
  return -scale[1] * vi_student_quantile((1 - probability) / (1 - lower_probability) / 2, dof);
}

/* Returns the odd multiplier whose Korobov lattice has the largest minimum distance between points. */
static size_t find_korobov_multiplier(size_t point_count, size_t dimension) {
  size_t best_multiplier = 1;
  size_t best_distance = 0; /* all distances are squared */
  for (size_t multiplier = 3; multiplier < point_count / 2; multiplier += 2) {
    size_t min_distance = SIZE_MAX;
    for (size_t k = 1; k <= point_count / 2 && min_distance > best_distance; k++) {
      size_t distance = 0;
      size_t coordinate = k;
      for (size_t i = 0; i < dimension; i++) {
        const size_t wrapped = vi_min(coordinate, point_count - coordinate);
        distance += wrapped * wrapped;
        coordinate = coordinate * multiplier % point_count;
      }
      min_distance = vi_min(min_distance, distance);
    }
    if (min_distance > best_distance) {
      best_multiplier = multiplier;
      best_distance = min_distance;
    }
  }
  return best_multiplier;
}

/* Maps a shifted lattice rule through the proposal's quantiles. Every coordinate visits each stratum once. */
static void generate_points(const split_normal *proposal, size_t round, vi_matrix z) {
  const size_t point_count = z.cols;
  const size_t multiplier = find_korobov_multiplier(point_count, z.rows);
  for (size_t k = 0; k < point_count; k++) {
    double u[VI_MAX_DIMENSIONS];
    size_t coordinate = k;
    for (size_t i = 0; i < z.rows; i++) {
      const double unit_shift = fmod(sqrt((double)(2 + i + 7 * round)) * M_PI, 1);
      const size_t stratum = (coordinate + (size_t)(unit_shift * (double)point_count)) % point_count;
      u[i] = compute_split_quantile(proposal->scale[i], proposal->dof,
                                    ((double)stratum + 0.5) / (double)point_count);
      VI_AT(z, i, k) = proposal->location[i];
      for (size_t j = 0; j <= i; j++)
        VI_AT(z, i, k) += VI_AT(proposal->root, i, j) * u[j];
      coordinate = coordinate * multiplier % point_count;
    }
  }
}

static double compute_proposal_density(const split_normal *proposal, const double *z) {
  double u[VI_MAX_DIMENSIONS];
  double exponent = 0;
  double normaliser = 1;
  for (size_t i = 0; i < proposal->root.rows; i++) {
    const double *scale = proposal->scale[i];
    u[i] = z[i] - proposal->location[i];
    for (size_t j = 0; j < i; j++)
      u[i] -= VI_AT(proposal->root, i, j) * u[j];
    u[i] /= VI_AT(proposal->root, i, i);
    exponent += vi_student_log_density(u[i] / scale[u[i] > 0], proposal->dof);
    normaliser *= VI_AT(proposal->root, i, i) * (scale[0] + scale[1]) / 2;
  }
  return exp(exponent) / normaliser;
}

static double compute_modal_density(const split_normal *proposal) {
  return compute_proposal_density(proposal, proposal->location);
}

/* Scales the weights to sum to 1, and returns their previous sum. */
static double normalise_weights(double *weight, size_t count) {
  double sum = 0;
  for (size_t k = 0; k < count; k++)
    sum += weight[k];
  vi_scale_matrix(vi_as_column(weight, count), 1 / sum);
  return sum;
}

/* Weights the points from `first` on against the mixture of the first `round_count` proposals. Returns the
 * effective sample size. */
static double compute_importance_weights(const cubature_state *state, size_t first, size_t round_count,
                                         vi_cubature *out) {
  const size_t count = out->count - first;
  /* A failed evaluation is counted only where the proposal density is above this. */
  const double min_relevant_density = 0.02 * compute_modal_density(&state->proposals[0]);
  double failed_count = 0;
  for (size_t k = first; k < out->count; k++) {
    double mixture_density = 0;
    for (size_t round = 0; round < round_count; round++)
      mixture_density += compute_proposal_density(&state->proposals[round], vi_get_column(state->z, k)) /
                         (double)round_count;
    out->weight[k] = isnan(state->log_density[k]) ? 0 : exp(state->log_density[k]) / mixture_density;
    if (isinf(state->log_density[k]) && mixture_density > min_relevant_density)
      failed_count++;
  }
  double *weight = out->weight + first;
  out->failed_fraction = failed_count / (double)count;
  out->log_integral = log(normalise_weights(weight, count) / (double)count);
  return 1 / vi_dot(weight, weight, count);
}

/* Fits a normal to the weighted points. Its covariance is regularised by the first proposal's variances, more
 * strongly for a small effective sample size, and then inflated. */
static void fit_proposal(cubature_state *state, const vi_cubature *out, size_t first, double effective_size,
                         split_normal *proposal) {
  constexpr double SCALE_INFLATION = 1.25;
  const size_t dimension = state->dimension;
  const vi_matrix z = vi_view_columns(state->z, first, out->count - first);
  const double *weight = out->weight + first;
  const double shrinkage = (double)dimension / ((double)dimension + effective_size);
  const vi_matrix covariance = proposal->root;
  double *mean = proposal->location;
  vi_gemm(1, z, vi_as_column(weight, z.cols), 0, vi_as_column(mean, dimension));
  for (size_t i = 0; i < dimension; i++) {
    const double *initial_scale = state->proposals[0].scale[i];
    proposal->scale[i][0] = SCALE_INFLATION;
    proposal->scale[i][1] = SCALE_INFLATION;
    for (size_t j = 0; j <= i; j++) {
      VI_AT(covariance, i, j) = i == j ? shrinkage * initial_scale[0] * initial_scale[1] : 0;
      for (size_t k = 0; k < z.cols; k++)
        VI_AT(covariance, i, j) += weight[k] * (VI_AT(z, i, k) - mean[i]) * (VI_AT(z, j, k) - mean[j]);
    }
  }
  vi_factorise_cholesky(covariance);
}

static vi_status run_importance_sampling(vi_context *cx, cubature_state *state, size_t points_per_round,
                                         vi_cubature *out) {
  const size_t first = out->count;
  for (size_t round = 0; state->density->has_plateau && round < MAX_ROUNDS; round++)
    state->proposals[round].dof = PLATEAU_DOF;
  const double scale_inflation = 1 + 0.5 / sqrt((double)state->dimension);
  vi_scale_matrix(vi_as_column(state->proposals[0].scale[0], 2 * state->dimension), scale_inflation);
  for (size_t round = 0; round < MAX_ROUNDS; round++) {
    VI_TRY(vi_report_progress(cx, "integrating the hyperparameters", (double)round / MAX_ROUNDS));
    state->round_start = out->count;
    out->count += points_per_round;
    generate_points(&state->proposals[round], round,
                    vi_view_columns(state->z, state->round_start, points_per_round));
    VI_TRY(vi_run_parallel_tasks(cx, points_per_round, evaluate_point, state));
    const double effective_size = compute_importance_weights(state, first, round + 1, out);
    const bool needs_more_points = effective_size < VI_MIN_CUBATURE_ESS_FRACTION * (double)points_per_round;
    if (!needs_more_points || round + 1 == MAX_ROUNDS)
      break;
    fit_proposal(state, out, first, effective_size, &state->proposals[round + 1]);
  }
  out->points = vi_view_columns(state->z, first, out->count - first);
  out->point_weight = out->weight + first;
  return VI_OK;
}

/* A sigma-point rule: the mode and the two points on each axis are weighted to match the first proposal's
 * first two moments along that axis. The marginals come from an unevaluated sample of that proposal. */
static vi_status apply_sigma_point_rule(vi_context *cx, vi_pool *pool, cubature_state *state,
                                        vi_cubature *out) {
  const split_normal *proposal = &state->proposals[0];
  out->points = vi_allocate_matrix(pool, state->dimension, PROPOSAL_SAMPLE_SIZE);
  out->point_weight = vi_allocate_doubles(pool, PROPOSAL_SAMPLE_SIZE);
  VI_TRY(vi_check_allocation(cx, pool));
  generate_points(proposal, 0, out->points);
  for (size_t k = 0; k < PROPOSAL_SAMPLE_SIZE; k++) {
    double position[VI_MAX_DIMENSIONS];
    const bool is_inside = compute_position(state, vi_get_column(out->points, k), position);
    out->point_weight[k] = is_inside ? 1 : 1e-30;
  }
  normalise_weights(out->point_weight, PROPOSAL_SAMPLE_SIZE);
  vi_fill_matrix(vi_as_column(out->weight, out->count), 0);
  out->weight[0] = 1;
  out->log_integral = -log(compute_modal_density(proposal));
  for (size_t half_axis = 0; half_axis < 2 * state->dimension; half_axis++) {
    const size_t axis = half_axis / 2;
    const size_t index = 1 + half_axis;
    const double scale = proposal->scale[axis][half_axis % 2];
    const double probability = scale / (proposal->scale[axis][0] + proposal->scale[axis][1]);
    if (state->log_density[index] > NEGLIGIBLE_LOG_DENSITY)
      out->weight[index] = probability * vi_square(scale / VI_AT(state->z, axis, index));
    out->weight[0] = fmax(out->weight[0] - out->weight[index], 0);
  }
  normalise_weights(out->weight, out->count);
  return notify_observer(cx, state, 0, &state->laplace->mode);
}

static bool is_nearly_gaussian(const cubature_state *state) {
  for (size_t i = 0; i < state->dimension; i++) {
    const double *scale = state->proposals[0].scale[i];
    if (fabs(log(scale[0] / scale[1])) > VI_MAX_GAUSSIAN_LOG_ASYMMETRY ||
        VI_AT(state->laplace->covariance_root, i, i) > VI_MAX_GAUSSIAN_AXIS_SD ||
        fabs(log(scale[0])) > VI_MAX_GAUSSIAN_LOG_SCALE_ERROR)
      return false;
  }
  return true;
}

vi_status vi_integrate_density(vi_context *cx, vi_pool *pool, const vi_log_density *density,
                               const vi_laplace_approximation *laplace, size_t points_per_round,
                               const vi_point_observer *observer, vi_cubature *out) {
  const size_t dimension = density->dimension;
  const size_t capacity = vi_get_cubature_capacity(dimension, points_per_round);
  cubature_state state = {.density = density,
                          .laplace = laplace,
                          .observer = observer,
                          .dimension = dimension,
                          .z = vi_allocate_zero_matrix(pool, dimension, capacity),
                          .log_density = vi_allocate_doubles(pool, capacity),
                          .is_spurious = VI_NEW(pool, bool, capacity)};
  *out = (vi_cubature){.count = 1 + 2 * dimension, .weight = VI_NEW(pool, double, capacity)};
  for (size_t round = 0; round < MAX_ROUNDS; round++)
    state.proposals[round] =
        (split_normal){.root = vi_allocate_matrix(pool, dimension, dimension), .dof = INFINITY};
  VI_TRY(vi_check_allocation(cx, pool));
  vi_set_identity(state.proposals[0].root);
  vi_fill_matrix(vi_as_column(state.proposals[0].scale[0], 2 * dimension), 1);
  VI_TRY(vi_run_parallel_tasks(cx, 2 * dimension, fit_half_axis_scale, &state));
  const bool needs_sampling = points_per_round > 0 && !is_nearly_gaussian(&state);
  if (needs_sampling)
    VI_TRY(run_importance_sampling(cx, &state, points_per_round, out));
  if (!needs_sampling || !isfinite(out->log_integral))
    VI_TRY(apply_sigma_point_rule(cx, pool, &state, out));
  for (size_t k = 0; k < out->count; k++)
    out->has_spurious_point = out->has_spurious_point || state.is_spurious[k];
  /* Convert the results from standardised coordinates. */
  out->log_integral += laplace->mode.value + laplace->log_det_root;
  for (size_t k = 0; k < out->points.cols; k++) {
    double position[VI_MAX_DIMENSIONS];
    compute_position(&state, vi_get_column(out->points, k), position);
    vi_copy_matrix(vi_as_column(position, dimension), vi_view_columns(out->points, k, 1));
  }
  return VI_OK;
}
