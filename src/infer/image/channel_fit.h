/* Fits one channel of an image: chooses its noise model and its prior, and runs the sweeps. */
#ifndef VI_INFER_IMAGE_CHANNEL_FIT_H
#define VI_INFER_IMAGE_CHANNEL_FIT_H

#include "infer/image/state.h"

typedef struct {
  vi_image_problem problem;
  vi_image_state state;
  double gradient_variance;          /* of the Gaussian prior that starts the sweeps */
  bool has_spectrum_misfit;          /* no scene and noise explain the data's power spectrum */
  vi_units mean_units, fitted_units; /* the problem's, with the correction of the flux */
  size_t candidate_count;            /* of the priors that were compared */
} vi_channel_fit;

/* Sets problem.noise, `gradient_variance` and `has_spectrum_misfit`. */
vi_status vi_choose_image_noise(vi_context *cx, vi_pool *pool, const vi_settings *settings,
                                vi_image_arrays arrays, vi_channel_fit *fit);

/* Sets `state` and `candidate_count`. `lambda` is NaN unless it is fixed. */
vi_status vi_fit_image_prior(vi_context *cx, vi_pool *pool, const vi_image_model *model, double lambda,
                             size_t max_sweeps, vi_channel_fit *fit);

/* The posterior of the image solver: independent channels. It is the `state` of a vi_posterior. */
typedef struct {
  const vi_image_model *model;
  const vi_channel_fit *channels;
  size_t draw_count; /* for Monte Carlo sds; 0 for the local approximation */
  uint64_t seed;
} vi_image_posterior;

extern const struct vi_posterior_ops vi_image_posterior_ops;

#endif
