/* Checks a problem's options and arrays, and turns them into a model. */
#ifndef VI_API_SETUP_H
#define VI_API_SETUP_H

#include "api/problem.h"

/* What earlier fits say of a kernel's model. Zeros select the kernel's defaults. */
typedef struct {
  double first, last; /* of the default grid */
  size_t size;
  const struct vi_kernel_spec *spec;
  const double *unknowns; /* x and the kernel's own extra coefficients, at which the model is linearised */
  bool has_background;
} vi_pilot_estimate;

/* `owner` retains the result. */
vi_status vi_create_setup(vi_context *cx, vi_pool *owner, const vi_problem *problem, vi_matrix data,
                          vi_pilot_estimate extent, const vi_setup **setup);

#endif
