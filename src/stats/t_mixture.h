/* A mixture of multivariate Student-t distributions with 4 degrees of freedom, as a proposal. */
#ifndef VI_STATS_T_MIXTURE_H
#define VI_STATS_T_MIXTURE_H

#include "stats/random.h"

constexpr size_t VI_MAX_T_COMPONENTS = 16;
constexpr size_t VI_MAX_T_DIMENSION = 64;

/* A point is mean + root * (a standard variable). */
typedef struct {
  double weight;
  double *mean;
  vi_matrix root, inverse_root; /* triangular, with explicit zeros */
  double log_normaliser;        /* the log of weight / |det root| */
} vi_t_component;

typedef struct {
  size_t dimension, count;
  vi_t_component components[VI_MAX_T_COMPONENTS];
} vi_t_mixture;

/* Allocates `capacity` components, of which none is in use. */
vi_status vi_create_t_mixture(vi_context *cx, vi_pool *pool, size_t dimension, size_t capacity,
                              vi_t_mixture *mixture);

/* Sets the weight, after the roots. */
void vi_set_t_weight(vi_t_component *component, double weight);

/* Returns the log density, up to a constant that depends only on the dimension. `nearest`, unless nullptr,
 * receives the component with the highest responsibility. */
double vi_compute_t_mixture_log_density(const vi_t_mixture *mixture, const double *point, size_t *nearest);

/* Fills each column of `points`. The components are stratified, so the columns are not in random order. */
void vi_draw_t_mixture(const vi_t_mixture *mixture, vi_random *random, vi_matrix points);

/* Fits `fitted`, of full capacity, to the columns of `points` by one step of hard EM from the clusters of
 * `previous`, which may be the same mixture. The largest cluster is first split at its mean along coordinate
 * `split_axis`, if there are fewer than `max_count`. `clusters` receives each point's cluster. */
vi_status vi_refit_t_mixture(vi_context *cx, const vi_t_mixture *previous, vi_matrix points,
                             size_t split_axis, size_t max_count, size_t *clusters, vi_t_mixture *fitted);

#endif
