/* The writer in the TIFF module. */
#ifndef VI_IO_FORMATS_TIFF_WRITER_H
#define VI_IO_FORMATS_TIFF_WRITER_H

#include "base/pool.h"
#include <stdio.h>

constexpr size_t VI_MAX_TIFF_SAMPLES = 16;

/* The values are row-major, in the order of these extents. */
typedef struct {
  const double *values;
  size_t page_count, height, width, sample_count;
} vi_tiff_image;

typedef vi_status vi_tiff_writer(vi_context *cx, vi_tiff_image image, FILE *stream);
VI_API vi_tiff_writer vi_write_module_tiff;

#endif
