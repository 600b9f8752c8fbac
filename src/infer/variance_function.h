/* Estimates how the noise's scale varies between rows, from leave-one-out residuals. */
#ifndef VI_INFER_VARIANCE_FUNCTION_H
#define VI_INFER_VARIANCE_FUNCTION_H

#include "base/settings.h"

/* The rows of this rank. */
typedef struct {
  size_t count;
  double *log_error;     /* the log magnitude of a residual that has the variance of the row's noise */
  double *weight;        /* the fraction of a degree of freedom that the residual holds */
  double *log_magnitude; /* of the fitted value */
  size_t *position;      /* along the data, over all ranks */
  size_t position_count;
} vi_scale_sample;

constexpr size_t VI_SCALE_BIN_COUNT = 64;

/* For VI_SCALE_FITTED, the variance is proportional to knee^power + |fitted value|^power. For
 * VI_SCALE_SMOOTH, each bin of consecutive positions has its own scale. */
typedef struct {
  vi_scale_choice kind;
  double gain; /* in log evidence, over a constant scale */
  int power;
  double log_knee;
  double log_scale[VI_SCALE_BIN_COUNT];
} vi_variance_function;

/* `kind` is VI_SCALE_FITTED or VI_SCALE_SMOOTH. A sample without weight gives a constant and no gain. */
vi_status vi_fit_variance_function(vi_context *cx, const vi_scale_sample *sample, vi_scale_choice kind,
                                   vi_variance_function *function);

/* A cheap test that is true whenever that function is likely to have a positive gain. */
bool vi_may_scale_vary(const vi_context *cx, const vi_scale_sample *sample, vi_scale_choice kind);

/* The log scale of one row of `sample`, up to a constant. */
double vi_evaluate_log_scale(const vi_variance_function *function, const vi_scale_sample *sample, size_t row);

#endif
