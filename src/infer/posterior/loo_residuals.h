/* Leave-one-out residuals of the whitened data. For a linear smoother with residual r_i and leverage h_i,
 *
 *   r_(-i) = r_i / (1 - h_i),   Var r_(-i) = sigma^2 (1 + h_i / (1 - h_i)). */
#ifndef VI_INFER_POSTERIOR_LOO_RESIDUALS_H
#define VI_INFER_POSTERIOR_LOO_RESIDUALS_H

#include "infer/posterior/mixture.h"
#include <math.h>

typedef struct {
  size_t count;                    /* rows on this rank; 0 until computed */
  double *loo_residual;            /* the leave-one-out residual */
  double *z_score;                 /* its z-score */
  double *prediction_variance;     /* the variance of the leave-one-out prediction, divided by sigma^2 */
  double *latent_w, *latent_z;     /* latent means E[w] and E[z]; nullptr for Gaussian noise without sites */
  bool is_heavy_tailed, is_skewed; /* the noise is heavy-tailed; skewed */
  size_t global_count;             /* rows on all ranks */
  double inlier_variance[2];       /* variance of the inliers divided by sigma^2, for negative and positive
                                      residuals */
} vi_residuals;

vi_status vi_allocate_residuals(vi_context *cx, vi_pool *pool, size_t count, bool has_latent,
                                vi_residuals *residuals);

/* Fills one row for Gaussian noise, with the score in units of sigma. Returns 1 - leverage. */
static inline double vi_set_loo_residual(const vi_residuals *residuals, size_t row, double residual,
                                         double leverage, double sigma) {
  const bool is_resolved = leverage < 1 - 1e-9;
  const double one_minus_leverage = is_resolved ? 1 - leverage : 1e-9;
  residuals->loo_residual[row] = residual / one_minus_leverage;
  residuals->z_score[row] = is_resolved ? residual / (one_minus_leverage * sigma) : 0;
  residuals->prediction_variance[row] = leverage / one_minus_leverage;
  return one_minus_leverage;
}

/* Converts scores in units of sigma to z-scores. With heavy-tailed or skewed noise, sigma is not the sd of
 * the inliers, so that sd is estimated from the scores near zero. */
void vi_standardise_residuals(const vi_context *cx, vi_residuals *residuals);

/* Returns the z-score of a residual in units of sigma. */
static inline double vi_compute_residual_z_score(const vi_residuals *residuals, size_t row,
                                                 double scaled_residual) {
  return scaled_residual /
         sqrt(residuals->inlier_variance[scaled_residual >= 0] + residuals->prediction_variance[row]);
}

/* For a spectral posterior with constant noise precision. `image` is the whitened image of the basis, or has
 * no values. `serial_z_score`, unless it is nullptr, receives the test statistic for lag-1 autocorrelation.
 */
vi_status vi_compute_gaussian_residuals(vi_context *cx, vi_pool *pool, const vi_posterior *posterior,
                                        vi_matrix image, const double *data, vi_residuals *residuals,
                                        double *serial_z_score);

/* Returns the Bonferroni critical value for the largest magnitude of `count` Gaussian z-scores. */
double vi_get_outlier_threshold(size_t count);

#endif
