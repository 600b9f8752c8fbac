/* The parts of a model that only a nonlinear problem has. */
#ifndef VI_MODEL_NONLINEAR_NONLINEAR_MODEL_H
#define VI_MODEL_NONLINEAR_NONLINEAR_MODEL_H

#include "model/nonlinear/remainder.h"
#include "operator/whitening.h"

typedef struct {
  vi_forward forward;
  const char *const *names;
  double *start;
  const vi_parameter_prior *priors;           /* nullptr if vi_model.prior applies */
  const bool *is_row_undefined;               /* true in rows with a missing variable; or nullptr */
  const struct vi_model_structure *structure; /* of a formula; or nullptr */

  /* Functions of the parameters. Each has 0 rows unless it was requested. */
  vi_evaluator derived, predicted;
  const char *const *derived_names;
  vi_prediction prediction; /* its `values` is nullptr */
} vi_nonlinear_model;

/* Adds a remainder to the sampler of a linearised model. */
typedef struct {
  const vi_remainder_model *target;   /* defines the target density, in the acceptance test */
  const vi_remainder_model *proposal; /* defines the gradients of the HMC trajectories */
  const vi_whitening *whitening;      /* set by the driver */
} vi_sampler_remainders;

#endif
