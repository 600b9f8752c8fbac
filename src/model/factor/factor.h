/* The factor interface. The model is
 *
 *   p(x, theta | d) ∝ p(theta) / Z(theta) * product over blocks and rows of t(r; theta),
 *
 * where r is the row's residual, and each block has one kind of scalar factor t. */
#ifndef VI_MODEL_FACTOR_FACTOR_H
#define VI_MODEL_FACTOR_FACTOR_H

#include "base/settings.h"
#include "engine/interface.h"
#include "model/hyperparameters.h"
#include "stats/tilted_moments.h"
#include "stats/truncated_normal.h"

/* The most rows in one call, unless its comment says otherwise. */
constexpr int VI_ROW_BATCH = 256;

typedef enum : unsigned {
  VI_EXACT_SITES = 1 << 0, /* it is Gaussian, so that its variational site is the factor itself */
  VI_LOG_CONCAVE = 1 << 1  /* no site is negative, and no cavity improper */
} vi_factor_trait;

/* The hyperparameters at one theta, and what is derived from them. It starts as zeros. */
typedef struct {
  vi_theta theta;
  vi_hyperparameter_values values;
  double prior_log_normaliser;
  alignas(double) unsigned char cache[2048]; /* the likelihood's, which rebuilds only what is out of date */
} vi_parameters;

typedef struct vi_factor_ops vi_factor_ops;

typedef struct {
  const vi_factor_ops *ops; /* nullptr for an absent block */
  const void *constants;    /* the factor's own */
  /* For a likelihood. */
  const unsigned char *group_of_row; /* nullptr for one noise group */
  size_t group_count;
  vi_centre_choice centre;
} vi_factor;

/* Consecutive rows of a block. Every array in a call starts at the first of them. */
typedef struct {
  const vi_factor *factor;
  const vi_parameters *parameters;
  size_t first, count;
} vi_factor_rows;

typedef struct {
  double low, high;
} vi_interval;

/* The latent variables of a Gaussian mixture: a weight w, and for a skewed factor an offset z. */
typedef struct {
  double *w, *z;
} vi_latent_arrays;

/* For a factor that is Gaussian given its latent variables. These take any number of rows. */
typedef struct {
  /* `workspace` has a value for each row. */
  void (*draw_latents)(vi_factor_rows rows, const double *residual, vi_random *random,
                       vi_latent_arrays latents, double *workspace);
  void (*set_conditional_sites)(vi_factor_rows rows, vi_latent_arrays latents, vi_site_arrays sites);

  /* For a likelihood. The log of the conditional density over its site, up to a constant, summed. */
  double (*sum_log_normalisers)(vi_factor_rows rows, vi_site_arrays sites);
  /* These two take one row. The means are variational; a variance of 0 makes them exact. */
  vi_latent_moments (*compute_latent_means)(vi_factor_rows row, double residual, double variance);
  double (*draw_residual)(vi_factor_rows row, vi_random *random);
  /* The shift of all fitted values that keeps the bulk of the noise in place as the skewness changes. */
  double (*get_bulk_offset)(const vi_parameters *parameters);
} vi_latent_ops;

/* Only compute_log_density is required, with update_vb_sites or tilt. */
struct vi_factor_ops {
  unsigned traits;
  void (*update_cache)(const vi_factor *factor, vi_parameters *parameters);

  /* log t. With variances, which need update_vb_sites, the variational lower bound on its expectation. */
  void (*compute_log_density)(vi_factor_rows rows, const double *residual, const double *variance,
                              double *log_density);
  void (*compute_gradient)(vi_factor_rows rows, const double *residual, double *gradient);
  /* Of one row; nullptr for the real line. */
  vi_interval (*get_support)(vi_factor_rows row);

  /* The first sites of a factor without variational ones; nullptr leaves them flat. */
  void (*initialise_sites)(vi_factor_rows rows, vi_site_arrays sites);
  /* The sites that maximise the variational bound at the current marginals. None is negative. */
  void (*update_vb_sites)(vi_factor_rows rows, vi_site_arrays sites);

  /* Moment matching: the normaliser of cavity * t^power, and the site that reproduces its mean and variance.
   * The power is 1 for a log-concave factor. One rule serves all the rows of a block. */
  void (*prepare_tilt_rule)(const vi_parameters *parameters, double power, vi_tilted_quadrature *rule);
  void (*tilt)(vi_factor_rows rows, const vi_tilted_quadrature *rule, const vi_cavity *cavities,
               vi_matched_site *tilts);

  /* For a likelihood. The scale that turns one row's residual into a z-score; and the residual at the mode,
   * over that scale, where it is not 0. */
  double (*get_scale)(vi_factor_rows row, double residual);
  double (*get_mode)(const vi_parameters *parameters);

  const vi_latent_ops *mixture;
};

static inline vi_factor_rows vi_select_row(const vi_factor *factor, const vi_parameters *parameters,
                                           size_t row) {
  return (vi_factor_rows){.factor = factor, .parameters = parameters, .first = row, .count = 1};
}

/* The batch of rows that starts at `first`, of `row_count` in all. */
static inline vi_factor_rows vi_select_batch(const vi_factor *factor, const vi_parameters *parameters,
                                             size_t first, size_t row_count) {
  return (vi_factor_rows){.factor = factor,
                          .parameters = parameters,
                          .first = first,
                          .count = vi_min(VI_ROW_BATCH, row_count - first)};
}

static inline double vi_get_mode(const vi_factor *factor, const vi_parameters *parameters) {
  return factor->ops->get_mode ? factor->ops->get_mode(parameters) : 0;
}

/* For a log-concave factor: the site that turns the cavity into a distribution with these moments. */
static inline vi_matched_site vi_convert_moments(vi_cavity cavity, vi_moments tilted) {
  const double precision = fmax(1 / tilted.variance - 1 / cavity.variance, 0);
  const double slope_at_mean = (tilted.mean - cavity.mean) / cavity.variance;
  return (vi_matched_site){.log_normaliser = tilted.log_normaliser,
                           .shift = slope_at_mean + precision * (tilted.mean - cavity.approximate_mean),
                           .precision = precision};
}

/* ---- For likelihoods with a scale sigma in each noise group ---- */

static inline size_t vi_get_row_group(const vi_factor *factor, size_t row) {
  return factor->group_of_row ? factor->group_of_row[row] : 0;
}

double vi_get_group_scale(vi_factor_rows row, double residual);
void vi_fill_inverse_scales(vi_factor_rows rows, double *inverse_scale);
void vi_subtract_log_scales(vi_factor_rows rows, double *log_density);

#endif
