/* Tempered sequential Monte Carlo from a proposal q to the posterior p, through q^(1 - beta) p^beta. */
#ifndef VI_DRIVER_NONLINEAR_PARTICLES_H
#define VI_DRIVER_NONLINEAR_PARTICLES_H

#include "driver/nonlinear/joint_density.h"
#include "stats/t_mixture.h"

/* The rows of a particle are log p, log q, and then u and x. */
enum { VI_LOG_TARGET, VI_LOG_PROPOSAL, VI_FIRST_COORDINATE };

typedef struct {
  vi_pool *pool;
  vi_joint_density *density;
  const vi_t_mixture *proposal;
  vi_random random;
  vi_matrix particles; /* a column each */
  double beta;
  double efficiency, pareto_k; /* of the importance weights from q straight to p */
  size_t stage_count, sweep_count;
  bool is_truncated; /* the budget ended the tempering or the moves early */

  /* The moves draw on a frozen copy of the particles, sorted by cluster, and on a mixture fitted to it. */
  vi_matrix frozen;
  size_t *indices, *clusters;
  size_t cluster_starts[VI_MAX_T_COMPONENTS + 1];
  vi_t_mixture fitted;
} vi_population;

static inline vi_matrix vi_view_coordinates(const vi_population *population, vi_matrix particles) {
  return vi_view_rows(particles, VI_FIRST_COORDINATE, population->density->dimension);
}

static inline vi_matrix vi_view_unknowns(const vi_population *population, vi_matrix particles) {
  const size_t first = VI_FIRST_COORDINATE + population->density->dimension;
  return vi_view_rows(particles, first, particles.rows - first);
}

/* Draws `count` particles from the proposal, and resamples them. `beta` is then 1 if their importance weights
 * sufficed, and 0 if the density vanished at nearly all of them. */
vi_status vi_create_population(vi_context *cx, vi_pool *pool, vi_joint_density *density,
                               const vi_t_mixture *proposal, size_t count, uint64_t seed,
                               vi_population *population);

/* Alternates moves and reweighting until beta is 1, and then moves until the particles have decorrelated. It
 * spends about `max_evaluations` at most. */
vi_status vi_temper_population(vi_context *cx, vi_population *population, double max_evaluations);

/* One Metropolis-Hastings step of any particle, after tempering. `trial` is a workspace of the same size. */
vi_status vi_move_particle(vi_context *cx, const vi_population *population, vi_joint_density *density,
                           vi_random *random, double *particle, double *trial, bool *is_accepted);

#endif
