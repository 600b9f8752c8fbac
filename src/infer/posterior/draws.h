/* Draws from a spectral posterior, and stored samples. */
#ifndef VI_INFER_POSTERIOR_DRAWS_H
#define VI_INFER_POSTERIOR_DRAWS_H

#include "infer/posterior/mixture.h"
#include "model/bounds.h"

/* The number of consecutive draws that share a component in vi_draw_sample. */
constexpr int VI_DRAWS_PER_COMPONENT = 20;

/* Draws of a posterior, one to a row. */
typedef struct {
  vi_matrix unknowns; /* all unknowns, including the prior mean */
  const vi_hyperparameter_values *values;
} vi_sample;

/* Row g of `means` is the mean of the basis coefficients in component g. */
vi_status vi_compute_coefficient_means(vi_context *cx, vi_pool *pool, const vi_posterior *posterior,
                                       vi_matrix *means);

/* Draws the first draws.rows unknowns, one draw to a column, without the prior mean. Draw k depends only on
 * `seed` and k. If `noises` is nullptr the draws are independent. Otherwise it receives the noise model of
 * each draw, and blocks of VI_DRAWS_PER_COMPONENT draws share a component. */
vi_status vi_draw_spectral(vi_context *cx, const vi_posterior *posterior, const vi_bounds *bounds,
                           uint64_t seed, vi_matrix draws, vi_noise_component *noises);

/* Draws all unknowns and hyperparameters. `noises`, unless nullptr, receives the noise model of each draw. */
vi_status vi_draw_sample(vi_context *cx, vi_pool *pool, const vi_posterior *posterior,
                         const vi_bounds *bounds, const double *offset, uint64_t seed, size_t count,
                         vi_sample *sample, const vi_noise_component **noises);

/* Copies up to `count` draws: those at `indices`, or evenly spaced ones if that is nullptr. */
vi_status vi_thin_sample(vi_context *cx, vi_pool *pool, vi_sample source, size_t count, const size_t *indices,
                         vi_sample *subset);

/* x = basis * coefficients + a draw of the complement. Column k of the complement has the scale prior_sd[k],
 * and uses the random stream first_stream.stream + k. */
vi_status vi_expand_coefficient_draws(vi_context *cx, const vi_bidiagonalisation *spectrum,
                                      vi_matrix coefficients, const double *prior_sd, vi_random first_stream,
                                      vi_matrix x);

/* Adds `offset`, unless it is nullptr, to each column, and clips the result to the bounds. */
void vi_shift_and_clip_draws(const double *offset, const vi_bounds *bounds, vi_matrix draws);

#endif
