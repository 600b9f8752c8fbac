/* Chooses and fits the noise model under an adaptive prior. */
#ifndef VI_DRIVER_ADAPTIVE_NOISE_H
#define VI_DRIVER_ADAPTIVE_NOISE_H

#include "driver/fit.h"
#include "infer/adaptive/adaptive.h"

typedef struct {
  vi_adaptive_posterior posterior; /* of x less the prior mean; it has no draws if the rank is too high */
  vi_noise noise;
  vi_hyperparameter_values values; /* point estimates */
  bool integrates_sigma;           /* the posterior's draws of sigma hold its uncertainty */
  bool is_provisional;             /* as in vi_solution */
  double log_evidence;
  vi_residuals residuals;
  const char *reason; /* for an automatic choice; or nullptr */
} vi_adaptive_fit;

/* `pilot` holds a fit under a single penalty without bounds, with uncorrelated Gaussian noise.
 * `problem` is whitened, but has no sigma yet. */
vi_status vi_fit_adaptive_noise(vi_context *cx, vi_pool *pool, const vi_settings *settings,
                                const vi_solution *pilot, vi_matrix raw_data,
                                const vi_adaptive_problem *problem, vi_adaptive_fit *fit);

#endif
