/* The moves are independent draws from a mixture fitted to the particles, whose clusters follow a curved
 * ridge; and differential evolution, which adds the difference of two particles of one cluster, or of any two
 * to jump between modes. */
#include "driver/nonlinear/particles.h"

#include "stats/psis.h"
#include <string.h>

/* Each reweighting keeps this fraction of the effective sample size. */
static constexpr double STAGE_EFFICIENCY = 0.45;
static constexpr size_t MAX_STAGES = 40;
static constexpr size_t MIN_SWEEPS = 24;
static constexpr size_t MAX_SWEEPS = 30; /* in one stage or round */
static constexpr size_t MAX_ROUNDS = 12;
static constexpr size_t MIN_CLUSTER_LIMIT = 6;

/* After the last stage, rounds of moves continue until the mean and the mean absolute deviation of each
 * coordinate change by less than this fraction of that deviation. Particles then no longer spread into tails
 * that the proposal lacked. */
static constexpr double MAX_DRIFT = 0.09;

/* Accepted moves for each particle after an intermediate stage, and in a round. */
static constexpr double STAGE_MOVES = 1;
static constexpr double ROUND_MOVES = 2.5;

static constexpr double INDEPENDENT_MOVE_FRACTION = 0.6;
static constexpr double JUMP_FRACTION = 0.1;

static vi_status evaluate_particle(vi_context *cx, const vi_population *population, vi_joint_density *density,
                                   double *particle) {
  const double *u = particle + VI_FIRST_COORDINATE;
  particle[VI_LOG_PROPOSAL] =
      population->beta < 1 ? vi_compute_t_mixture_log_density(population->proposal, u, nullptr) : 0;
  return vi_evaluate_joint_density(cx, density, u, particle + VI_FIRST_COORDINATE + density->dimension,
                                   &particle[VI_LOG_TARGET]);
}

/* Fills the normalised weights for raising beta by `increment`, and returns their effective sample size. */
static double compute_weights(vi_matrix particles, double increment, double *weights) {
  for (size_t k = 0; k < particles.cols; k++) {
    const double log_ratio = VI_AT(particles, VI_LOG_TARGET, k) - VI_AT(particles, VI_LOG_PROPOSAL, k);
    weights[k] = log_ratio > -1e100 ? increment * log_ratio : -1e100;
  }
  vi_normalise_log_weights(weights, particles.cols);
  return 1 / vi_dot(weights, weights, particles.cols);
}

static size_t count_feasible(vi_matrix particles) {
  size_t count = 0;
  for (size_t k = 0; k < particles.cols; k++)
    count += VI_AT(particles, VI_LOG_TARGET, k) > -INFINITY;
  return count;
}

/* Raises beta as far as the weights allow, or to 1 if `is_last`, and resamples. */
static vi_status reweight(vi_context *cx, vi_population *population, bool is_last) {
  VI_SCRATCH(scratch);
  const vi_matrix particles = population->particles;
  double *weights = vi_allocate_doubles(&scratch, particles.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const double target_size = STAGE_EFFICIENCY * (double)count_feasible(particles);
  double increment = 1 - population->beta;
  double effective_size = compute_weights(particles, increment, weights);
  if (population->stage_count++ == 0)
    population->efficiency = effective_size / (double)particles.cols;
  const bool is_complete = is_last || effective_size >= target_size;
  for (int reduction = 0; !is_complete && effective_size < target_size && reduction < 100; reduction++) {
    increment *= effective_size < target_size / 2 ? 0.4 : 0.8;
    effective_size = compute_weights(particles, increment, weights);
  }
  population->beta = is_complete ? 1 : population->beta + increment;
  vi_resample_systematic(weights, particles.cols, particles.cols, population->indices);
  for (size_t k = 0; k < particles.cols; k++)
    memcpy(vi_get_column(population->frozen, k), vi_get_column(particles, population->indices[k]),
           particles.rows * sizeof(double));
  population->particles = population->frozen;
  population->frozen = particles;
  return VI_OK;
}

vi_status vi_create_population(vi_context *cx, vi_pool *pool, vi_joint_density *density,
                               const vi_t_mixture *proposal, size_t count, uint64_t seed,
                               vi_population *population) {
  const size_t rows = VI_FIRST_COORDINATE + density->dimension + density->taper->centres.rows;
  *population = (vi_population){.pool = pool,
                                .density = density,
                                .proposal = proposal,
                                .random = {.seed = seed, .family = VI_STREAM_DRAWS, .stream = UINT32_MAX},
                                .particles = vi_allocate_matrix(pool, rows, count),
                                .frozen = vi_allocate_matrix(pool, rows, count),
                                .indices = VI_NEW(pool, size_t, count),
                                .clusters = VI_NEW(pool, size_t, count)};
  double *log_ratios = vi_allocate_doubles(pool, count);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_draw_t_mixture(proposal, &population->random, vi_view_coordinates(population, population->particles));
  for (size_t k = 0; k < count; k++) {
    double *particle = vi_get_column(population->particles, k);
    if (k % VI_ROW_BATCH == 0)
      VI_TRY(vi_report_progress(cx, "sampling", 0));
    VI_TRY(evaluate_particle(cx, population, density, particle));
    log_ratios[k] = fmax(particle[VI_LOG_TARGET] - particle[VI_LOG_PROPOSAL], -1e100);
  }
  if (count_feasible(population->particles) < 5 * density->dimension)
    return VI_OK;
  VI_TRY(vi_smooth_importance_ratios(cx, log_ratios, count, &population->pareto_k));
  return reweight(cx, population, false);
}

/* A counting sort by cluster. */
static vi_status freeze_particles(vi_context *cx, vi_population *population, size_t sweep) {
  const vi_matrix particles = population->particles;
  const size_t linear_count = population->density->projector.linear_count;
  const size_t nonlinear_count = population->density->taper->centres.rows - linear_count;
  const size_t split_axis = nonlinear_count > 0 ? linear_count + sweep % nonlinear_count : 0;
  const size_t max_count = vi_min(MIN_CLUSTER_LIMIT + population->proposal->count, VI_MAX_T_COMPONENTS);
  const vi_t_mixture *previous = population->fitted.count > 0 ? &population->fitted : population->proposal;
  VI_TRY(vi_refit_t_mixture(cx, previous, vi_view_coordinates(population, particles), split_axis, max_count,
                            population->clusters, &population->fitted));
  size_t position = 0;
  for (size_t cluster = 0; cluster < VI_MAX_T_COMPONENTS; cluster++) {
    population->cluster_starts[cluster] = position;
    for (size_t k = 0; position < particles.cols && k < particles.cols; k++)
      if (population->clusters[k] == cluster)
        memcpy(vi_get_column(population->frozen, position++), vi_get_column(particles, k),
               particles.rows * sizeof(double));
  }
  population->cluster_starts[VI_MAX_T_COMPONENTS] = position;
  return VI_OK;
}

static size_t draw_index(vi_random *random, size_t first, size_t end) {
  return vi_min(first + (size_t)(vi_draw_uniform(random) * (double)(end - first)), end - 1);
}

/* The proposal is symmetric, because the pair does not depend on the current point. */
static void propose_difference(const vi_population *population, vi_random *random, const double *current,
                               double *trial) {
  const vi_matrix frozen = vi_view_coordinates(population, population->frozen);
  const size_t *start = population->cluster_starts;
  const size_t first = draw_index(random, 0, frozen.cols);
  while (start[1] <= first)
    start++;
  const double uniform = vi_draw_uniform(random);
  const bool is_jump = uniform < JUMP_FRACTION;
  const size_t second = is_jump ? draw_index(random, 0, frozen.cols) : draw_index(random, start[0], start[1]);
  const double scale = is_jump ? 1 : 2.5 * uniform / sqrt((double)frozen.rows);
  for (size_t j = 0; j < frozen.rows; j++)
    trial[j] = current[j] + scale * (VI_AT(frozen, j, first) - VI_AT(frozen, j, second));
}

static double compute_tempered_density(const vi_population *population, const double *particle) {
  return population->beta * particle[VI_LOG_TARGET] + (1 - population->beta) * particle[VI_LOG_PROPOSAL];
}

vi_status vi_move_particle(vi_context *cx, const vi_population *population, vi_joint_density *density,
                           vi_random *random, double *particle, double *trial, bool *is_accepted) {
  const vi_t_mixture *fitted = &population->fitted;
  const double *current = particle + VI_FIRST_COORDINATE;
  double *proposed = trial + VI_FIRST_COORDINATE;
  double log_ratio = 0;
  if (fitted->count > 0 && vi_draw_uniform(random) < INDEPENDENT_MOVE_FRACTION) {
    vi_draw_t_mixture(fitted, random, vi_as_column(proposed, density->dimension));
    log_ratio = vi_compute_t_mixture_log_density(fitted, current, nullptr) -
                vi_compute_t_mixture_log_density(fitted, proposed, nullptr);
  } else {
    propose_difference(population, random, current, proposed);
  }
  VI_TRY(evaluate_particle(cx, population, density, trial));
  log_ratio += compute_tempered_density(population, trial) - compute_tempered_density(population, particle);
  *is_accepted = log(vi_draw_uniform(random)) < log_ratio;
  if (*is_accepted)
    memcpy(particle, trial, population->particles.rows * sizeof *trial);
  return VI_OK;
}

/* Sweeps until each particle has made `move_count` moves on average, or the sweep counter reaches `limit`. */
static vi_status run_sweeps(vi_context *cx, vi_population *population, double move_count, size_t limit) {
  VI_SCRATCH(scratch);
  const size_t count = population->particles.cols;
  double *trial = vi_allocate_doubles(&scratch, population->particles.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  limit = vi_min(limit, population->sweep_count + MAX_SWEEPS);
  while (move_count > 0 && population->sweep_count < limit) {
    VI_TRY(freeze_particles(cx, population, population->sweep_count++));
    for (size_t k = 0; k < count; k++) {
      bool is_accepted;
      if (k % VI_ROW_BATCH == 0)
        VI_TRY(vi_report_progress(cx, "sampling", population->beta));
      VI_TRY(vi_move_particle(cx, population, population->density, &population->random,
                              vi_get_column(population->particles, k), trial, &is_accepted));
      move_count -= is_accepted / (double)count;
    }
  }
  population->is_truncated =
      population->is_truncated || (population->beta == 1 && move_count > ROUND_MOVES / 2);
  return VI_OK;
}

/* Updates each coordinate's mean and mean absolute deviation, and returns their largest relative change. */
static double measure_drift(const vi_population *population, double *means, double *deviations) {
  const vi_matrix points = vi_view_coordinates(population, population->particles);
  double drift = 0;
  for (size_t j = 0; j < points.rows; j++) {
    double mean = 0, deviation = 0;
    for (size_t k = 0; k < points.cols; k++)
      mean += VI_AT(points, j, k) / (double)points.cols;
    for (size_t k = 0; k < points.cols; k++)
      deviation += fabs(VI_AT(points, j, k) - mean) / (double)points.cols;
    drift = fmax(drift, fmax(fabs(mean - means[j]), fabs(deviation - deviations[j])) / deviation);
    means[j] = mean;
    deviations[j] = deviation;
  }
  return drift;
}

/* Half the sweeps are reserved for the last stage. */
vi_status vi_temper_population(vi_context *cx, vi_population *population, double max_evaluations) {
  VI_TRY(vi_create_t_mixture(cx, population->pool, population->density->dimension, VI_MAX_T_COMPONENTS,
                             &population->fitted));
  const size_t max_sweeps =
      (size_t)fmin(fmax(max_evaluations / (double)population->particles.cols, MIN_SWEEPS), 1e4);
  while (population->beta < 1) {
    VI_TRY(run_sweeps(cx, population, STAGE_MOVES, max_sweeps / 2));
    population->is_truncated =
        population->sweep_count == max_sweeps / 2 || population->stage_count == MAX_STAGES;
    VI_TRY(reweight(cx, population, population->is_truncated));
  }
  double means[VI_MAX_T_DIMENSION] = {}, deviations[VI_MAX_T_DIMENSION] = {};
  double drift = INFINITY;
  for (size_t round = 0; round < MAX_ROUNDS && drift > MAX_DRIFT && population->sweep_count < max_sweeps;
       round++) {
    VI_TRY(run_sweeps(cx, population, ROUND_MOVES, max_sweeps));
    drift = measure_drift(population, means, deviations);
  }
  population->is_truncated = population->is_truncated || drift > 2 * MAX_DRIFT;
  return VI_OK;
}
