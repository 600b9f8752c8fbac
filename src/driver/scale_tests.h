/* Which scale models the settings leave open, and the tests of a fit's residuals that admit them. */
#ifndef VI_DRIVER_SCALE_TESTS_H
#define VI_DRIVER_SCALE_TESTS_H

#include "driver/row_errors.h"
#include "infer/variance_function.h"

typedef struct {
  bool tries_counts, tries_fitted, tries_smooth;
  bool has_count_sigmas; /* the declared sigmas are the square roots of the data */
  const double *sigmas;  /* that a scale model multiplies; or nullptr */
} vi_scale_plan;

/* True if the scale model is to be selected. Rejects a named one that the problem does not take. */
vi_status vi_is_scale_open(vi_context *cx, const vi_model *model, const vi_settings *settings, bool *is_open);

/* For a named or an open scale model. */
vi_scale_plan vi_plan_scales(const vi_context *cx, const vi_model *model, const vi_settings *settings,
                             const vi_row_errors *rows);

/* Fits the variance functions that `plan` tries, and keeps the one of the highest evidence. `variances`,
 * unless nullptr, receives its value in each of `rows`, up to a factor. */
vi_status vi_estimate_variances(vi_context *cx, const vi_model *model, vi_scale_plan plan,
                                const vi_row_errors *rows, vi_variance_function *function, double *variances);

/* Tests the errors of a fit with the model's own sigmas. */
vi_status vi_suspect_varying_scale(vi_context *cx, const vi_model *model, const vi_settings *settings,
                                   vi_residual_source source, bool *is_suspected);

#endif
