/* One page of a TIFF file in memory: its tags, and its samples as doubles. */
#ifndef VI_IO_FORMATS_MODULES_TIFF_PAGE_H
#define VI_IO_FORMATS_MODULES_TIFF_PAGE_H

#include "io/formats/raw_array.h"
#include <tiffio.h>

/* A libtiff handle, which serves one thread. */
typedef struct {
  TIFF *tiff;
  const vi_source *source;
  size_t position;
  char first_error[200];
} vi_tiff_file;

/* Declares a handle that is closed at the end of the enclosing block. */
#define VI_TIFF_FILE(name) [[gnu::cleanup(vi_close_tiff)]] vi_tiff_file name = {}

/* Opens the page whose directory is at `directory_offset`, or with 0 the first page. */
vi_status vi_open_tiff(vi_context *cx, const vi_source *source, uint64_t directory_offset,
                       vi_tiff_file *file);
void vi_close_tiff(const vi_tiff_file *file);
vi_status vi_report_tiff_error(vi_context *cx, const vi_tiff_file *file);

/* The values of one of the current page's tags, of length 0 if it is absent. It also reaches the tags that
 * libtiff does not know, or truncates. */
vi_raw_array vi_find_tiff_tag(const vi_tiff_file *file, uint16_t tag);

typedef struct {
  const vi_source *source;
  uint64_t directory_offset;
  size_t data_shift; /* added to each strip's offset, for the planes that follow a single page */
  size_t shape[3];   /* depth, height and width */
  size_t sample_count, bit_count;
  vi_scalar_type type; /* of a sample, after unpacking and in the host's byte order */
  bool is_rgb, is_planar, is_tiled;
  bool is_raw;             /* the bytes in the file need no decoding */
  size_t alpha_number;     /* from 1; or 0 */
  size_t segment_shape[3]; /* of a strip or a tile */
  double empty_value;      /* of the segments that a sparse file omits */
} vi_tiff_page;

/* Describes the current page, and rejects the sample formats that are not read. */
vi_status vi_describe_tiff_page(vi_context *cx, const vi_tiff_file *file, vi_tiff_page *page);

/* A vi_channel_reader for a vi_tiff_page. */
vi_status vi_read_tiff_channel(vi_context *cx, const void *image, size_t channel, double *out);

#endif
