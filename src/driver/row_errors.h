/* The leave-one-out predictions of a fit with uncorrelated noise, in the units of the data. */
#ifndef VI_DRIVER_ROW_ERRORS_H
#define VI_DRIVER_ROW_ERRORS_H

#include "driver/fit.h"

typedef struct {
  size_t source_row; /* among the rows of this rank, with the missing ones */
  double datum;
  double error;           /* the datum less its prediction from all other rows */
  double cavity_variance; /* of that prediction */
  double variance;        /* of the noise in the fit, without any factor that set an outlier aside */
  double fitted, fitted_variance;
} vi_row_error;

typedef struct {
  vi_row_error *items; /* of the rows that are not missing */
  size_t count;
  double global_count;
  vi_matrix data; /* a column, with NaN in the missing rows */
} vi_row_errors;

typedef struct {
  vi_matrix data; /* a column; the data are this plus `background` and `offset` */
  double background;
  const double *offset; /* or nullptr */
  const vi_whitening *whitening;
  const vi_residuals *residuals;
  double sigma;
} vi_residual_source;

vi_status vi_collect_row_errors(vi_context *cx, vi_pool *pool, vi_residual_source source,
                                vi_row_errors *rows);

/* One less the leverage. */
static inline double vi_get_residual_weight(const vi_row_error *row) {
  return row->variance / (row->variance + row->cavity_variance);
}

/* The error, scaled to have the variance of the row's noise. */
static inline double vi_get_noise_residual(const vi_row_error *row) {
  return row->error * sqrt(vi_get_residual_weight(row));
}

/* An estimate of the sd of normal `scores` that tolerates a third of them being outliers. */
double vi_estimate_robust_sd(const vi_context *cx, const double *scores, size_t count);

/* The lag-1 autocorrelation about zero, of the scores clipped to [-limit, limit]. */
double vi_compute_clipped_autocorrelation(const vi_context *cx, const double *scores, size_t count,
                                          double limit);

#endif
