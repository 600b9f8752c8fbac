/* The rank-normalised split R-hat, and the bulk and tail effective sample sizes (ESS), of Vehtari, Gelman,
 * Simpson, Carpenter and Buerkner (2021). */
#ifndef VI_STATS_RHAT_ESS_H
#define VI_STATS_RHAT_ESS_H

#include "base/matrix.h"
#include "base/policy.h"

/* The normal score of each rank, which all variables of one run share. */
typedef struct {
  size_t chain_length, chain_count;
  const double *normal_score;
} vi_rank_normaliser;

vi_status vi_create_rank_normaliser(vi_context *cx, vi_pool *pool, size_t chain_length, size_t chain_count,
                                    vi_rank_normaliser *normaliser);

/* `draws` holds the chains consecutively. For a constant variable, R-hat is NaN and each ESS is the number of
 * draws. */
vi_status vi_compute_rhat_and_ess(vi_context *cx, const vi_rank_normaliser *normaliser, const double *draws,
                                  vi_mixing *mixing);

/* Updates `worst` to the maximum R-hat and the minimum ESS of the two. */
void vi_accumulate_worst_mixing(vi_mixing *worst, vi_mixing other);

static inline double vi_get_min_ess(vi_mixing mixing) {
  return mixing.bulk_ess < mixing.tail_ess ? mixing.bulk_ess : mixing.tail_ess;
}

/* A statistic that is NaN passes its test. */
static inline bool vi_has_mixed(vi_mixing mixing) {
  return !(mixing.r_hat >= VI_MAX_R_HAT) && !(vi_get_min_ess(mixing) < VI_MIN_ESS);
}

#endif
