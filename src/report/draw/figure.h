/* A declarative figure: two axes, and either layers of marks or an image. svg.c renders it. */
#ifndef VI_REPORT_DRAW_FIGURE_H
#define VI_REPORT_DRAW_FIGURE_H

#include "base/matrix.h"
#include <stdio.h>

/* VI_ASINH maps v to asinh(v / 2): linear near zero, and logarithmic far from it. */
typedef enum { VI_LINEAR, VI_LOGARITHMIC, VI_ASINH } vi_scale_kind;

typedef struct {
  const char *label;
  vi_scale_kind scale;
  double low, high; /* if they are equal, the range is computed from the layers */
  bool integer_ticks;
  bool no_ticks;
  const char *const *categories; /* labels of the values 0, 1, ... of a y axis; or nullptr */
  size_t category_count;
} vi_axis;

typedef enum {
  VI_LINE,
  VI_THIN_LINE,
  VI_DASHED_LINE,
  VI_BAND, /* from y to `end` */
  VI_DOTS,
  VI_RINGS,
  VI_VERTICAL_BARS,   /* from y to `end` */
  VI_HORIZONTAL_BARS, /* from x to `end` */
  VI_SEGMENTS,        /* from each point with an even index to the next */
  VI_VERTICAL_RULES,  /* across the whole plot, at x */
  VI_HORIZONTAL_RULES /* across the whole plot, at y */
} vi_mark_kind;

typedef enum {
  VI_BLUE,
  VI_RED,
  VI_GREEN,
  VI_AMBER,
  VI_PINK,
  VI_LIGHT_BLUE,
  VI_BLACK,
  VI_GREY,
  VI_COLOUR_COUNT
} vi_colour;

/* Points with a NaN coordinate are skipped. */
typedef struct {
  vi_mark_kind mark;
  vi_colour colour;
  const char *label; /* the legend entry; or nullptr */
  size_t count;
  const double *x, *y, *end;
  const char *const *texts; /* written above the points; or nullptr */
  bool no_autoscale;        /* the layer does not affect the axis ranges */
} vi_layer;

typedef enum { VI_FULL_WIDTH, VI_HALF_WIDTH, VI_THIRD_WIDTH } vi_figure_size;
typedef enum { VI_SEQUENTIAL, VI_DIVERGING, VI_GREYSCALE } vi_colour_map;
constexpr int VI_MAX_LAYERS = 20;

typedef struct {
  const char *path; /* the path of its SVG file, relative to the output directory */
  const char *caption;
  vi_figure_size size;
  vi_axis x, y;
  bool compact;     /* reduced height */
  bool equal_units; /* one unit has the same length on both axes */
  vi_layer layers[VI_MAX_LAYERS];
  size_t layer_count;

  vi_matrix image; /* `values` is nullptr in a plot of layers. Row 0 is drawn at the top */
  vi_axis colour_axis;
  vi_colour_map colour_map;
} vi_figure;

/* Ignores an empty layer, and any beyond VI_MAX_LAYERS. */
static inline void vi_add_layer(vi_figure *figure, vi_layer layer) {
  if (figure->layer_count < VI_MAX_LAYERS && layer.count > 0)
    figure->layers[figure->layer_count++] = layer;
}

/* The output's size is bounded by the figure's area, not by the number of points. The thread's locale must be
 * C. */
vi_status vi_write_svg(vi_context *cx, const vi_figure *figure, FILE *stream);

/* Writes arbitrary bytes as HTML or SVG character data. */
void vi_write_escaped(const char *text, FILE *stream);

#endif
