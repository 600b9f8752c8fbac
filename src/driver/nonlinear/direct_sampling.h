/* Samples the exact posterior of a cheap model with few parameters, from proposals at its modes. */
#ifndef VI_DRIVER_NONLINEAR_DIRECT_SAMPLING_H
#define VI_DRIVER_NONLINEAR_DIRECT_SAMPLING_H

#include "driver/nonlinear/global_search.h"
#include "driver/nonlinear/profile.h"

typedef struct {
  const vi_nonlinear_data_set *set;
  const vi_tangent *mode;
  const vi_search_findings *findings;
  const vi_profile_side *sides; /* or nullptr */
  vi_sample pilot; /* draws of the linearised posterior, which give the hyperparameters' scales */
  bool may_temper; /* otherwise only importance resampling is tried */
} vi_sampling_request;

/* `solution` solves the linearised problem. On success it gets the sample, and the modes if there are
 * several.
 */
vi_status vi_sample_directly(vi_context *cx, vi_sampling_request request, vi_solution *solution,
                             bool *is_sampled);

/* Lists the modes in the solution, with a warning. Each gets the weight of its Laplace approximation, unless
 * `weights` gives them. */
vi_status vi_report_modes(vi_context *cx, const vi_nonlinear_data_set *set, const vi_tangent *mode,
                          const vi_search_findings *findings, const double *weights, vi_solution *solution);

#endif
