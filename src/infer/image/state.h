/* Expectation propagation with one site precision for each block, and a site shift for each row. This is
 * vector approximate message passing (VAMP). */
#ifndef VI_INFER_IMAGE_STATE_H
#define VI_INFER_IMAGE_STATE_H

#include "infer/image/scale_mixture.h"
#include "infer/image/system.h"

/* A scale mixture on the rows of one block. The gradient is that of F x, where F = 1 + smoothing D'D, so that
 * x is a field with edges that has been smoothed. */
typedef struct {
  const char *name;
  vi_image_block block;
  vi_mixture_shape shape;
  double smoothing;
  double fixed_scale;   /* 0 if the scale is inferred */
  bool is_second_order; /* F = (D'D)^(1/2) */
} vi_image_prior;

typedef struct {
  const vi_image_problem *problem;
  vi_image_prior prior;
  vi_image_system system;
  double noise_variance, min_noise_variance;
  double scale, prior_damping;
  double centre; /* of a prior on the pixels: the background of spikes, and otherwise x = 0 */
  vi_mixture_table table;

  float *spectrum;                   /* of the mean */
  float *mean[VI_IMAGE_BLOCK_COUNT]; /* H x, F x and x at the mean; nullptr for an absent block */
  float *shift[VI_IMAGE_BLOCK_COUNT][VI_MAX_AXES];
  double cavity_variance[VI_IMAGE_BLOCK_COUNT];
  float *velocity;  /* the last step of the site mean, in each data row that has no datum */
  float *data_gain; /* a multiplier: the white fraction of stationary noise; or nullptr */

  size_t sweep_count;
  bool converged;
  double leverage;  /* the mean over the observed rows */
  double loo_error; /* the mean squared leave-one-out residual, weighted independently of the fit */
} vi_image_state;

/* The precision of one pixel if all the others are known. */
static inline double vi_get_matched_precision(const vi_image_state *state) {
  return state->system.precision[VI_DATA_BLOCK] * state->problem->mean_power;
}

/* The means over a block's rows, within the image. Variances are relative to the cavity's. */
typedef struct {
  double tilted_variance;
  double mismatch; /* the squared difference between the tilted and the marginal mean */
  double energy;   /* the ratio of the factor's best variance parameter to its current one */
  double mean_shift;
  double leverage;      /* of the observed data rows */
  double free_mismatch; /* `mismatch` of the data rows without a datum, relative to the site's variance */
  double misfit;        /* the weighted squared residual of the data */
} vi_block_statistics;

/* The new site: shift += damping (precision * tilted mean + (tilted mean - cavity) / variance - shift). */
typedef struct {
  double precision, damping;
  double momentum; /* of the data rows without a datum */
} vi_site_step;

vi_block_statistics vi_measure_data_block(const vi_image_state *state);
void vi_update_data_sites(const vi_image_state *state, vi_site_step step);

/* The factor on x that gives the fit the data's total count; 1 unless the data are counts. */
double vi_compute_flux_ratio(const vi_image_state *state, double background);

/* Negates the weights of the rows that are far from their cavity, and restores the others. */
void vi_classify_outliers(const vi_image_state *state);

/* For each row, its cavity mean, and the inverse of its noise variance, which is negated for an outlier. */
void vi_get_data_cavities(const vi_image_state *state, float *cavity, float *precision);

/* For the gradient block or the pixel block, which includes the bounds. */
vi_block_statistics vi_measure_prior_block(const vi_image_state *state, vi_image_block block);
void vi_update_prior_sites(const vi_image_state *state, vi_image_block block, vi_site_step step);

/* Fields of a block's tilted moments. The mean is of its first component, and the variance is relative to the
 * cavity's. Either may be nullptr. */
void vi_get_tilted_moments(const vi_image_state *state, vi_image_block block, float *mean, float *variance);

/* `gradient_variance` is the initial variance of a Gaussian prior on the gradient. */
vi_status vi_create_image_state(vi_context *cx, vi_pool *pool, const vi_image_problem *problem,
                                vi_image_prior prior, double gradient_variance, vi_image_state *state);

/* Sweeps until the sites and the hyperparameters converge. */
vi_status vi_run_image_sweeps(vi_context *cx, vi_image_state *state, size_t min_sweeps, size_t max_sweeps);

#endif
