/* Fits a noise family to many z-scores at once, through their histogram. */
#ifndef VI_INFER_RESIDUAL_MLE_H
#define VI_INFER_RESIDUAL_MLE_H

#include "model/noise.h"

constexpr int VI_HISTOGRAM_BINS = 2000;

/* The bins that are not empty, over all ranks. They widen with the distance from zero. */
typedef struct {
  double centres[VI_HISTOGRAM_BINS], counts[VI_HISTOGRAM_BINS];
  size_t bin_count;
  double total, max_magnitude;
} vi_histogram;

void vi_build_histogram(const vi_context *cx, const double *z_scores, size_t count, vi_histogram *histogram);

/* Returns the maximum log likelihood with a free scale and location, and gives the values there. */
double vi_fit_histogram(const vi_histogram *histogram, const vi_settings *settings, vi_noise_choice family,
                        vi_hyperparameter_values *values);

#endif
