/* The registry of noise families. */
#ifndef VI_MODEL_FACTOR_LIKELIHOOD_H
#define VI_MODEL_FACTOR_LIKELIHOOD_H

#include "model/factor/factor.h"
#include "operator/whitening.h"

/* What the settings fix or assume of a likelihood's shape. */
typedef struct {
  vi_centre_choice centre;
  double nu, alpha; /* NaN if free; infinite and 0 in a family without them */
  double nu_min, nu_rate;
} vi_shape_settings;

/* One data set as the user gave it, less the background. */
typedef struct {
  const vi_settings *settings;
  vi_matrix values;
  const vi_whitening *whitening; /* it lists the rows that are not missing */
  const size_t *row_number;      /* as in vi_model */
  size_t first_row;
  const double *random_image; /* H x + E z for random x and z, which is 0 only in rows that are zero */
  bool has_nonneg_image;      /* as in vi_model, if the fit includes the bounds */
} vi_observations;

typedef struct {
  const char *name, *description;
  const vi_factor_ops *factor;
  bool has_heavy_tails, is_skewed;
  vi_noise_choice symmetric_family; /* a skewed fit starts from a fit of this */
  int complexity;                   /* of two families that the evidence allows, the lower is selected */

  /* Optional. The scale's coordinate in theta is log(sigma * ratio), which the second makes nearly
   * independent of the shape. */
  void (*add_hyperparameters)(const vi_shape_settings *shape, vi_hyperparameter_list *list);
  double (*compute_scale_ratio)(const vi_hyperparameter_values *values);

  /* For a family whose variance follows from the data, so that it has no sigma; otherwise nullptr. It checks
   * the data, and gives the factor's constants and a typical sd. */
  vi_status (*bind_data)(vi_context *cx, vi_pool *pool, const vi_observations *observations,
                         const void **constants, double *typical_sd);
} vi_likelihood;

extern const vi_likelihood vi_gaussian_likelihood, vi_student_t_likelihood, vi_skew_normal_likelihood,
    vi_skew_t_likelihood, vi_poisson_likelihood;

/* nullptr past the last. VI_NOISE_AUTO has no factor, and the traits of every family that it may select. */
const vi_likelihood *vi_get_likelihood(size_t family);

static inline bool vi_has_free_scale(const vi_likelihood *likelihood) { return !likelihood->bind_data; }

/* Rejects a datum that Poisson noise with these settings cannot produce. */
vi_status vi_check_count(vi_context *cx, const vi_settings *settings, double value, bool is_zero_row,
                         size_t row_number);

/* The value of a standard skew-t variable that counts as a residual of zero. */
double vi_compute_noise_centre(vi_centre_choice centre, const vi_skew_t *distribution);

#endif
