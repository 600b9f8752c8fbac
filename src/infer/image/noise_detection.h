/* Chooses the noise model of a convolution from its data, before any sweep. */
#ifndef VI_INFER_IMAGE_NOISE_DETECTION_H
#define VI_INFER_IMAGE_NOISE_DETECTION_H

#include "infer/image/problem.h"

/* Marks the isolated pixels that no blurred source explains as outliers, if there are more than chance gives.
 * `quantum` is the spacing of the data's values in the problem's units, or 0. */
vi_status vi_detect_impulses(vi_context *cx, vi_pool *pool, vi_image_problem *problem, double quantum);

typedef struct {
  double gain, count_offset; /* the variance is gain * (datum + count_offset) */
  /* Log likelihoods for each pixel, over that of a constant variance. */
  double line_advantage, poisson_advantage;
  double sample_size;
} vi_variance_trend;

/* Regresses the local variance on the local mean. The Poisson model has the gain `quantum`. */
vi_status vi_measure_variance_trend(vi_context *cx, const vi_image_problem *problem, double quantum,
                                    vi_variance_trend *trend);

typedef struct {
  double variance, colour, colour_decay; /* as in vi_image_noise */
  double gradient_variance;              /* of the best Gaussian prior on the gradient */
  double deviance;                       /* for each frequency; near 0 if the model fits the periodogram */
} vi_spectrum_model;

typedef struct {
  vi_spectrum_model white, stationary;
  double frequency_count;
} vi_spectrum_fit;

/* Fits the periodogram as a blurred scene plus noise, by the Whittle likelihood. */
vi_status vi_fit_periodogram(vi_context *cx, const vi_image_problem *problem, vi_spectrum_fit *fit);

#endif
