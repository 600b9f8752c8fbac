/* Renders layers and images as SVG elements. Points closer than the output's resolution are merged. */
#ifndef VI_REPORT_DRAW_MARKS_H
#define VI_REPORT_DRAW_MARKS_H

#include "report/draw/axis_scale.h"

/* SVG's y coordinate grows downwards, so y.start is the bottom edge and y.end the top. */
typedef struct {
  vi_axis_scale x, y;
  FILE *stream;
} vi_plot;

vi_status vi_draw_layer(vi_context *cx, const vi_plot *plot, const vi_layer *layer);

/* Draws the layer's legend symbol: 22 pixels wide from x, and centred on y. */
void vi_draw_legend_key(const vi_layer *layer, double x, double y, FILE *stream);

/* Fills the plot area with `values`. The range of `colour_scale` spans the colour map. */
vi_status vi_draw_image(vi_context *cx, const vi_plot *plot, vi_matrix values,
                        const vi_axis_scale *colour_scale, vi_colour_map colour_map);

#endif
