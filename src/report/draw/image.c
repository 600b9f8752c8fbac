/* Embeds an image in SVG as a base64 PNG with a 256-entry palette. Large images are downsampled by block
 * averaging. */
#include "report/draw/marks.h"

#include <math.h>
#include <nettle/base64.h>
#include <png.h>

static constexpr int MAX_SIDE = 400;          /* in pixels */
static constexpr int MIN_SMOOTHED_SIDE = 200; /* smaller images are enlarged without interpolation */
static constexpr int LEVEL_COUNT = 255;
static constexpr int MISSING_INDEX = LEVEL_COUNT;
static constexpr int STOP_COUNT = 5;

/* Equally spaced RGB stops. The sequential map is uniform in lightness; the diverging one is white at its
 * centre. */
static const double COLOUR_STOPS[][STOP_COUNT][3] = {
    [VI_SEQUENTIAL] = {{68, 1, 84}, {59, 82, 139}, {33, 145, 140}, {94, 201, 98}, {253, 231, 37}},
    [VI_DIVERGING] = {{8, 62, 120}, {96, 160, 206}, {250, 250, 250}, {232, 130, 90}, {140, 20, 20}},
    [VI_GREYSCALE] = {{0, 0, 0}, {64, 64, 64}, {128, 128, 128}, {191, 191, 191}, {255, 255, 255}}};
static const png_byte MISSING_COLOUR[3] = {235, 170, 205};

static void fill_palette(vi_colour_map colour_map, png_byte palette[LEVEL_COUNT + 1][3]) {
  for (size_t level = 0; level < LEVEL_COUNT; level++) {
    const double position = (double)level * (STOP_COUNT - 1) / (LEVEL_COUNT - 1);
    const size_t stop = vi_min((size_t)position, STOP_COUNT - 2);
    const double fraction = position - (double)stop;
    const double *from = COLOUR_STOPS[colour_map][stop], *to = COLOUR_STOPS[colour_map][stop + 1];
    for (size_t channel = 0; channel < 3; channel++)
      palette[level][channel] = (png_byte)lround(from[channel] + fraction * (to[channel] - from[channel]));
  }
  for (size_t channel = 0; channel < 3; channel++)
    palette[MISSING_INDEX][channel] = MISSING_COLOUR[channel];
}

/* Returns the palette index of the mean of the block's entries that are not NaN. */
static png_byte quantise_block(vi_matrix block, const vi_axis_scale *colour_scale) {
  double sum = 0, count = 0;
  for (size_t i = 0; i < block.rows; i++)
    for (size_t j = 0; j < block.cols; j++)
      if (!isnan(VI_AT(block, i, j))) {
        sum += VI_AT(block, i, j);
        count++;
      }
  const double fraction = (sum / count - colour_scale->low) / (colour_scale->high - colour_scale->low);
  if (isnan(fraction))
    return MISSING_INDEX;
  return (png_byte)lround(fmin(fmax(fraction, 0), 1) * (LEVEL_COUNT - 1));
}

/* Returns block `index` of a partition of the rows into `block_count` nearly equal blocks. */
static vi_matrix get_row_block(vi_matrix matrix, size_t index, size_t block_count) {
  const size_t first = index * matrix.rows / block_count;
  const size_t end = (index + 1) * matrix.rows / block_count;
  return vi_view_rows(matrix, first, end - first);
}

static size_t compute_downsampled_size(size_t size) {
  const size_t factor = (size + MAX_SIDE - 1) / MAX_SIDE;
  return size / factor;
}

vi_status vi_draw_image(vi_context *cx, const vi_plot *plot, vi_matrix values,
                        const vi_axis_scale *colour_scale, vi_colour_map colour_map) {
  VI_SCRATCH(scratch);
  const size_t rows = compute_downsampled_size(values.rows);
  const size_t cols = compute_downsampled_size(values.cols);
  png_image image = {.version = PNG_IMAGE_VERSION,
                     .width = (png_uint_32)cols,
                     .height = (png_uint_32)rows,
                     .format = PNG_FORMAT_RGB_COLORMAP,
                     .flags = PNG_IMAGE_FLAG_FAST,
                     .colormap_entries = LEVEL_COUNT + 1};
  png_alloc_size_t png_size = PNG_IMAGE_PNG_SIZE_MAX(image);
  png_byte *pixels = vi_allocate(&scratch, rows, cols);
  png_byte *png = vi_allocate(&scratch, png_size, 1);
  char *base64 = vi_allocate(&scratch, BASE64_ENCODE_RAW_LENGTH(png_size), 1);
  VI_TRY(vi_check_allocation(cx, &scratch));

  png_byte palette[LEVEL_COUNT + 1][3];
  fill_palette(colour_map, palette);
  for (size_t i = 0; i < rows; i++) {
    const vi_matrix strip = vi_view_transpose(get_row_block(values, i, rows));
    for (size_t j = 0; j < cols; j++)
      pixels[i * cols + j] = quantise_block(get_row_block(strip, j, cols), colour_scale);
  }
  if (!png_image_write_to_memory(&image, png, &png_size, 0, pixels, 0, palette))
    return VI_FAIL(cx, VI_ERROR_MEMORY, "cannot encode an image of %zu x %zu pixels as PNG: %s", rows, cols,
                   image.message);
  base64_encode_raw(base64, png_size, png);
  fprintf(plot->stream,
          "<image x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" preserveAspectRatio=\"none\" %s"
          "xlink:href=\"data:image/png;base64,%.*s\"/>\n",
          plot->x.start, plot->y.end, plot->x.end - plot->x.start, plot->y.start - plot->y.end,
          vi_max(rows, cols) < MIN_SMOOTHED_SIDE ? "style=\"image-rendering:pixelated\" " : "",
          (int)BASE64_ENCODE_RAW_LENGTH(png_size), base64);
  return VI_OK;
}
