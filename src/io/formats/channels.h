/* Reduces an image's channels to one value for each pixel. */
#ifndef VI_IO_FORMATS_CHANNELS_H
#define VI_IO_FORMATS_CHANNELS_H

#include "base/pool.h"

/* Decodes one channel, counted from 0, of every pixel. */
typedef vi_status vi_channel_reader(vi_context *cx, const void *image, size_t channel, double *out);

typedef struct {
  vi_channel_reader *read_channel;
  const void *image;
  const char *path; /* for messages */
  size_t pixel_count, channel_count;
  bool is_rgb;
  size_t alpha_number;    /* the opacity channel, from 1; or 0 */
  size_t selected_number; /* the channel that the user chose, from 1; or 0 */
} vi_channels;

/* Without a selected channel the image must be grey: one channel, or equal red, green and blue. A fully
 * transparent pixel becomes NaN. */
vi_status vi_reduce_channels(vi_context *cx, const vi_channels *channels, double *out);

/* The number of channels other than the opacity, if the reader is to keep them all; otherwise 1. */
size_t vi_count_kept_channels(const vi_channels *channels, bool keep_channels);

/* Reads the first `count` channels, as the last axis of `out`; for a count of 1, as vi_reduce_channels. */
vi_status vi_interleave_channels(vi_context *cx, const vi_channels *channels, size_t count, double *out);

/* Replaces the values from `low` to `high` with NaN. */
void vi_mark_missing_values(double low, double high, size_t count, double *values);

#endif
