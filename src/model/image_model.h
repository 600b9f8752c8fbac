/* What the image solver needs to know of a problem, beyond its vi_model. */
#ifndef VI_MODEL_IMAGE_MODEL_H
#define VI_MODEL_IMAGE_MODEL_H

#include "base/settings.h"
#include "operator/linear_operator.h"
#include "operator/transfer_function.h"

#define VI_IMAGE_PRIOR_NAMES "auto|edges|spikes|tv|sparse|identity|diff1|diff2"

/* In the order of the names. */
typedef enum {
  VI_IMAGE_AUTO,
  VI_IMAGE_EDGES,
  VI_IMAGE_SPIKES,
  VI_IMAGE_TV,
  VI_IMAGE_SPARSE,
  VI_IMAGE_IDENTITY,
  VI_IMAGE_DIFF1,
  VI_IMAGE_DIFF2
} vi_image_prior_choice;

typedef struct vi_image_model {
  vi_extents extents; /* of one channel */
  size_t channel_count;
  size_t channel_stride; /* the product of the extents after the channel axis */
  vi_filter psf;         /* without taps unless H is a convolution */
  bool is_periodic;
  vi_operator map; /* H, unless it is a convolution with an extended or periodic boundary */
  vi_image_prior_choice prior;
} vi_image_model;

typedef struct {
  double sum, mass; /* of the taps, and of their magnitudes */
} vi_filter_sums;

/* Both are 0 for a filter without taps. */
static inline vi_filter_sums vi_sum_filter(vi_filter filter) {
  vi_filter_sums sums = {};
  for (size_t tap = 0; filter.taps && tap < vi_count_elements(filter.extents); tap++) {
    sums.sum += filter.taps[tap];
    sums.mass += fabs(filter.taps[tap]);
  }
  return sums;
}

/* The index, among the unknowns or the data, of one channel's pixel. */
static inline size_t vi_get_channel_index(const vi_image_model *image, size_t channel, size_t pixel) {
  if (image->channel_count == 1)
    return pixel;
  const size_t stride = image->channel_stride;
  return (pixel / stride * image->channel_count + channel) * stride + pixel % stride;
}

#endif
