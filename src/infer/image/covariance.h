/* The Gaussian approximation that gives an image's error bars. Its site precisions vary between rows: each is
 * matched to the tilted variances in its neighbourhood. */
#ifndef VI_INFER_IMAGE_COVARIANCE_H
#define VI_INFER_IMAGE_COVARIANCE_H

#include "infer/image/state.h"
#include "stats/random.h"

typedef struct {
  const vi_image_state *state;
  vi_image_system system;
  float *rhs, *solution; /* spectra */
} vi_image_covariance;

vi_status vi_create_image_covariance(vi_context *cx, vi_pool *pool, const vi_image_state *state,
                                     vi_image_covariance *covariance);

/* The arrays below are row-major images, in the user's units. */

/* Takes the precisions as constant within the covariance's reach of each pixel, so it needs no solve. */
vi_status vi_approximate_image_sds(vi_context *cx, const vi_image_covariance *covariance, double *sd);

/* values = C values, for the covariance matrix C. */
vi_status vi_apply_image_covariance(vi_context *cx, const vi_image_covariance *covariance, double *values);

/* values = C H' W H values. */
vi_status vi_apply_image_resolution(vi_context *cx, const vi_image_covariance *covariance, double *values);

/* A draw from N(0, C). */
vi_status vi_draw_image_deviation(vi_context *cx, const vi_image_covariance *covariance, vi_random *random,
                                  double *deviation);

#endif
