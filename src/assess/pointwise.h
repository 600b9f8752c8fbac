/* What draws of the posterior say of each datum. */
#ifndef VI_ASSESS_POINTWISE_H
#define VI_ASSESS_POINTWISE_H

#include "driver/fit.h"

/* For each row of the data, with NaN in a missing one. Without chains, it draws from the approximation. */
vi_status vi_score_data(vi_context *cx, const vi_solution *solution, uint64_t seed, vi_datum_score *scores);

/* Replaces the residuals' latent variables with the chains' means. With heavy tails the chains may have found
 * other outliers than the approximation did, so it replaces the scores too. */
vi_status vi_compute_sampled_row_diagnostics(vi_context *cx, vi_solution *solution);

#endif
