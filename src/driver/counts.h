/* Recognises Poisson counts, and gives the variances that fit them by reweighted least squares. */
#ifndef VI_DRIVER_COUNTS_H
#define VI_DRIVER_COUNTS_H

#include "driver/row_errors.h"

/* True if all data on all ranks are non-negative integers or missing, and not all 0. `data` is a column. */
bool vi_are_counts(const vi_context *cx, vi_matrix data);

/* True if the data are counts, and each sigma lies between the square roots of its count and of one more. */
bool vi_are_count_sigmas(const vi_context *cx, vi_matrix data, const double *sigmas);

/* A lenient test of the errors' size, which holds for a fit of counts with any variances. */
bool vi_could_be_poisson(const vi_context *cx, const vi_row_errors *rows);

/* The variance of a datum at its fitted rate. It is positive where the fitted value is not. */
double vi_compute_count_variance(const vi_settings *settings, const vi_row_error *row);

/* The log of a datum's Poisson probability over its Gaussian density in the fit, at the fitted value. */
double vi_compute_count_correction(const vi_settings *settings, const vi_row_error *row);

/* The signed root of the deviance of a datum from its prediction, which is nearly standard normal. */
double vi_compute_count_score(const vi_settings *settings, const vi_row_error *row);

typedef enum {
  VI_NOT_COUNTS,
  VI_COUNTS_WITH_MISFIT, /* the rapid variation of the errors is that of counts, but they have runs */
  VI_POISSON_COUNTS      /* apart from isolated outliers */
} vi_count_verdict;

/* `rows` are of a fit with the variances of counts. */
vi_status vi_test_counts(vi_context *cx, const vi_settings *settings, const vi_row_errors *rows,
                         vi_count_verdict *verdict);

#endif
