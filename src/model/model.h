/* A linear problem, all but its data: d = H x + E z + noise, with a prior on x. */
#ifndef VI_MODEL_MODEL_H
#define VI_MODEL_MODEL_H

#include "backend/device.h"
#include "engine/implicit/system.h"
#include "model/noise.h"
#include "model/nonlinear/nonlinear_model.h"
#include "model/prior.h"

/* Unless it is a single penalty, the model's `prior` serves a pilot fit, and as the fallback of auto. */
typedef enum {
  VI_PRIOR_SINGLE_PENALTY,
  VI_PRIOR_AUTO,
  VI_PRIOR_ADAPTIVE,
  VI_PRIOR_LOG_SMOOTH
} vi_prior_choice;

typedef struct {
  vi_pool *pool; /* owns the model, or keeps what does */
  vi_matrix matrix, extra;
  vi_grid grid;
  vi_prior prior;
  const double *prior_mean; /* of x and then, as zeros, of z; or nullptr */
  const double *sigmas;     /* or nullptr */
  vi_matrix covariance;     /* or without values */
  vi_noise_groups groups;
  vi_bounds bounds;
  const size_t *row_number; /* each row's in the user's file, from 0; or nullptr */
  size_t first_row;         /* this rank's */
  bool stacked;             /* the rows are real parts, and then imaginary parts */
  bool relative_sigmas;     /* the sigmas are weights, whose size nobody declared */
  bool unordered;           /* the rows are no series, so that correlation is not looked for */
  bool is_min_norm;         /* directions that nothing determines are set to zero, and not rejected */
  bool is_distribution;     /* x is a distribution, whose truth may lie on its bound nearly everywhere */
  bool has_nonneg_image;    /* the bounds and the signs of H imply H x + E z >= 0 */
  vi_warning_list notes;
  vi_device device;
  const vi_implicit_system *system; /* for a large problem, whose matrix need have no values; else nullptr */
  bool convolved;                   /* the data lie on the unknowns' own grid */
  bool has_stationary_noise;        /* in a result's model */
  const struct vi_image_model *image; /* for the image solver; else nullptr */

  /* With a nonlinear K, the matrix has no values until it is a tangent's. */
  vi_nonlinear_model *nonlinear; /* or nullptr */
  const double *data_offset;     /* K less the matrix's product, at the tangent's point */
  vi_sampler_remainders nonlinearity;

  vi_prior_choice prior_choice;
  bool has_given_ends;

  /* For the Gaussian field priors of driver/field_prior.h. */
  bool is_matern;             /* --prior matern; its prior_choice is VI_PRIOR_AUTO */
  bool infers_cell_weights;   /* the prior may be scaled by a power of the column norms of H */
  const double *cell_weights; /* the user's; or nullptr */
} vi_model;

/* True if factors act on the unknowns themselves, so that no direction can be left out. */
static inline bool vi_has_prior_factors(const vi_model *model) {
  return model->bounds.low || model->prior.ops || model->nonlinearity.target;
}

/* `name` is the value of --prior, or nullptr. */
static inline vi_prior_choice vi_parse_prior_choice(const char *name) {
  return name ? (vi_prior_choice)(1 + vi_find_choice(VI_ADAPTIVE_PRIOR_NAMES, name)) : VI_PRIOR_AUTO;
}

/* For a result's model, in which VI_PRIOR_AUTO means that the single penalty was kept. */
static inline bool vi_has_adaptive_prior(const vi_model *model) {
  return model->prior_choice > VI_PRIOR_AUTO;
}

/* A row's number as the user counts it, from 1. */
static inline size_t vi_get_row_number(const vi_model *model, size_t row) {
  return 1 + (model->row_number ? model->row_number[row] : model->first_row + row);
}

#endif
