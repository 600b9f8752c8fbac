/* Posterior predictive checks: tests of the standardised leave-one-out residuals against the fitted noise. */
#ifndef VI_ASSESS_PREDICTIVE_CHECKS_H
#define VI_ASSESS_PREDICTIVE_CHECKS_H

#include "driver/solution.h"

typedef struct {
  const double *values;    /* NaN in a row that was left out */
  const double *positions; /* t; or nullptr */
  double gain;             /* the value of one count */
  bool is_rounding_dominated;
} vi_checked_data;

/* Needs the solution's residuals. Sets the verdict's checks, and appends a warning for each that fails. */
vi_status vi_run_predictive_checks(vi_context *cx, vi_solution *solution, vi_checked_data data,
                                   vi_verdict *verdict);

/* Sets the rest of the verdict, from the checks and the current warnings. */
void vi_update_verdict(const vi_solution *solution, const vi_settings *settings, size_t benign_warning_count,
                       vi_verdict *verdict);

#endif
