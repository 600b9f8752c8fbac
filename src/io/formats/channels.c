#include "io/formats/channels.h"

#include "base/simd.h"
#include <math.h>

static vi_status check_grey(vi_context *cx, const vi_channels *channels, const double *red, double *buffer) {
  for (size_t channel = 1; channel < 3; channel++) {
    VI_TRY(channels->read_channel(cx, channels->image, channel, buffer));
    for (size_t i = 0; i < channels->pixel_count; i++)
      if (buffer[i] != red[i] && !isnan(red[i]))
        return VI_INPUT_ERROR(cx,
                              "the image is in colour; choose a channel, as in %s:2 for green, or give "
                              "--channel-axis -1 with --psf",
                              channels->path);
  }
  return VI_OK;
}

vi_status vi_reduce_channels(vi_context *cx, const vi_channels *channels, double *out) {
  VI_SCRATCH(scratch);
  const size_t selected = channels->selected_number;
  const size_t data_channel_count = channels->channel_count - (channels->alpha_number > 0);
  const bool must_be_grey = !selected && data_channel_count > 1;
  const bool has_opacity = channels->alpha_number && channels->alpha_number != selected;
  if (selected > channels->channel_count)
    return VI_INPUT_ERROR(cx, "there is no channel %zu; the image has %zu", selected,
                          channels->channel_count);
  if (must_be_grey && !(channels->is_rgb && data_channel_count == 3))
    return VI_INPUT_ERROR(cx, "the image has %zu channels; choose one, as in %s:1", data_channel_count,
                          channels->path);
  VI_TRY(channels->read_channel(cx, channels->image, selected ? selected - 1 : 0, out));
  if (!must_be_grey && !has_opacity)
    return VI_OK;
  double *buffer = vi_allocate_doubles(&scratch, channels->pixel_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (has_opacity) {
    VI_TRY(channels->read_channel(cx, channels->image, channels->alpha_number - 1, buffer));
    VI_FOR_EACH(i, channels->pixel_count, out[i] = buffer[i] == 0 ? NAN : out[i]);
  }
  return must_be_grey ? check_grey(cx, channels, out, buffer) : VI_OK;
}

size_t vi_count_kept_channels(const vi_channels *channels, bool keep_channels) {
  const bool keeps_all = keep_channels && !channels->selected_number;
  return keeps_all ? channels->channel_count - (channels->alpha_number > 0) : 1;
}

vi_status vi_interleave_channels(vi_context *cx, const vi_channels *channels, size_t count, double *out) {
  VI_SCRATCH(scratch);
  if (count == 1)
    return vi_reduce_channels(cx, channels, out);
  double *plane = vi_allocate_doubles(&scratch, channels->pixel_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_channels one = *channels;
  for (size_t channel = 0; channel < count; channel++) {
    one.selected_number = channel + 1;
    VI_TRY(vi_reduce_channels(cx, &one, plane));
    VI_FOR_EACH(i, channels->pixel_count, out[i * count + channel] = plane[i]);
  }
  return VI_OK;
}

void vi_mark_missing_values(double low, double high, size_t count, double *values) {
  VI_FOR_EACH(i, count, values[i] = values[i] >= low && values[i] <= high ? NAN : values[i]);
}
