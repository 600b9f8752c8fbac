/* How a TIFF file's pages form a stack. The first page's description may give the axes, in the convention of
 * ImageJ, OME or tifffile. A plane is one position along all those axes. */
#ifndef VI_IO_FORMATS_MODULES_TIFF_STACK_H
#define VI_IO_FORMATS_MODULES_TIFF_STACK_H

#include "base/pool.h"

constexpr size_t VI_MAX_STACK_AXES = 8;

typedef struct {
  char name; /* 'c' for channels, 'z' for slices, 't' for frames, or another lower-case letter */
  size_t extent;
} vi_stack_axis;

typedef struct {
  size_t axis_count;
  vi_stack_axis axes[VI_MAX_STACK_AXES]; /* the slowest first */
  size_t plane_count;
  size_t *page_numbers; /* of each plane, from 1, and 0 if it is in another file; nullptr if in page order */
} vi_stack;

/* The planes that FILE:BLOCK selects: `first`, `first + stride` and so on. */
typedef struct {
  size_t first, stride, count;
  size_t sample_number; /* within each pixel, from 1; or 0 */
} vi_plane_selection;

typedef struct {
  const char *path, *block; /* `block` may be nullptr */
  const char *description;
  size_t page_count;
  bool is_volumetric;         /* each page has a depth */
  size_t page_item_count;     /* the samples in the first page */
  size_t contiguous_capacity; /* the planes that would fit after the start of a single uncompressed page */
} vi_stack_request;

/* `stack->plane_count` exceeds the page count only if the planes follow a single page contiguously. */
vi_status vi_select_planes(vi_context *cx, vi_pool *pool, const vi_stack_request *request, vi_stack *stack,
                           vi_plane_selection *selection);

/* Parses OME-XML, for the image `image_number`, from 1. With 0 there must be only one image. */
vi_status vi_parse_ome_stack(vi_context *cx, vi_pool *pool, const vi_stack_request *request,
                             size_t image_number, vi_stack *stack);

#endif
