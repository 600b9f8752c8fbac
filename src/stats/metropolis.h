/* Metropolis-Hastings proposals for one coordinate, which adapt during warm-up. */
#ifndef VI_STATS_METROPOLIS_H
#define VI_STATS_METROPOLIS_H

#include "stats/random.h"

typedef struct {
  double step_size;       /* of the random-walk proposal */
  double location, scale; /* of the Student-t independence proposal */
  double sample_count;    /* includes a pseudo-count for the initial values */
} vi_adaptive_proposal;

typedef struct {
  double value;
  double log_hastings_ratio; /* log q(current | proposed) - log q(proposed | current) */
  bool is_independent;       /* true for the independence proposal, false for the random walk */
} vi_proposal;

/* `location` and `scale` are initial estimates for the coordinate's marginal distribution. */
vi_adaptive_proposal vi_init_adaptive_proposal(double location, double scale);

vi_proposal vi_draw_proposal(const vi_adaptive_proposal *kernel, vi_random *random, double current,
                             bool is_independent);

/* Returns min(1, exp(log_ratio)), or 0 if `log_ratio` is NaN. */
double vi_compute_acceptance_probability(double log_ratio);

/* `current` is the coordinate's value after `proposal` was accepted or rejected. */
void vi_adapt_proposal(vi_adaptive_proposal *kernel, vi_proposal proposal, double acceptance_probability,
                       double current);

#endif
