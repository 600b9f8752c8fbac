/* Renders each layer as one SVG path. Long lines are decimated to the first, last, smallest and largest value
 * in each pixel column (M4 aggregation), and large scatter plots are rasterised. */
#include "report/draw/marks.h"

#include <math.h>

/* The Okabe-Ito palette, which is safe for colour-blind readers, and two greys. */
static const char *const COLOURS[VI_COLOUR_COUNT] = {"#0072b2", "#d55e00", "#009e73", "#e69f00",
                                                     "#cc79a7", "#56b4e9", "#222222", "#666666"};

static constexpr int DENSE_POINT_COUNT = 300;   /* beyond it, lines are decimated and rings become dots */
static constexpr int RASTER_POINT_COUNT = 3000; /* beyond it, dots are rasterised */
static constexpr double RING_RADIUS = 4.6;

static bool is_rule(vi_mark_kind mark) { return mark == VI_VERTICAL_RULES || mark == VI_HORIZONTAL_RULES; }

static double get_stroke_width(const vi_layer *layer) {
  switch (layer->mark) {
  case VI_DOTS:
    if (layer->count <= 100)
      return 4.5;
    return layer->count <= DENSE_POINT_COUNT ? 3.6 : 2.4;
  case VI_THIN_LINE:
    return 0.6;
  case VI_LINE:
    return 1.8;
  default:
    return is_rule(layer->mark) ? 1 : 1.4;
  }
}

static vi_mark_kind get_rendered_mark(const vi_layer *layer) {
  return layer->mark == VI_RINGS && layer->count > DENSE_POINT_COUNT ? VI_DOTS : layer->mark;
}

static void open_path(const vi_layer *layer, FILE *stream) {
  if (layer->mark == VI_BAND) {
    fprintf(stream, "<path fill=\"%s\" fill-opacity=\"0.24\" d=\"", COLOURS[layer->colour]);
    return;
  }
  const bool is_light_grey = layer->colour == VI_GREY && layer->count > RASTER_POINT_COUNT;
  const bool is_dashed = layer->mark == VI_DASHED_LINE || is_rule(layer->mark);
  fprintf(stream, "<path fill=\"none\" stroke=\"%s\" stroke-width=\"%g\" stroke-linejoin=\"round\" %s d=\"",
          is_light_grey ? "#aaa" : COLOURS[layer->colour], get_stroke_width(layer),
          is_dashed ? "stroke-dasharray=\"5 3.5\"" : "stroke-linecap=\"round\"");
}

static void close_path(FILE *stream) { fputs("\"/>\n", stream); }

/* Consecutive points whose x lies within half a pixel of the first one's. Coordinates are in pixels. */
typedef struct {
  double x, first_y, last_y, min_y, max_y;
  size_t count;
} pixel_column;

/* Aggregates the points from `*index` on, and advances `*index` past them in `direction` (1 or -1). At a NaN
 * it skips that point and returns an empty column. */
static pixel_column aggregate_column(const vi_plot *plot, const vi_layer *layer, const double *values,
                                     size_t *index, int direction) {
  pixel_column column = {};
  for (; *index < layer->count; *index += (size_t)direction) {
    const double x = vi_map_to_pixel(&plot->x, layer->x[*index]);
    const double y = vi_map_to_pixel(&plot->y, values[*index]);
    if (isnan(x + y))
      break;
    if (column.count == 0)
      column = (pixel_column){.x = x, .first_y = y, .min_y = y, .max_y = y};
    else if (layer->count < DENSE_POINT_COUNT || fabs(x - column.x) > 0.5)
      break;
    column.last_y = y;
    column.min_y = fmin(column.min_y, y);
    column.max_y = fmax(column.max_y, y);
    column.count++;
  }
  if (column.count == 0)
    *index += (size_t)direction;
  return column;
}

static void write_line(const vi_plot *plot, const vi_layer *layer) {
  char command = 'M';
  for (size_t index = 0; index < layer->count;) {
    const pixel_column column = aggregate_column(plot, layer, layer->y, &index, 1);
    if (column.count == 0)
      continue;
    fprintf(plot->stream, "%c%.1f %.1f", command, column.x, column.first_y);
    command = 'L';
    const double net_change = fabs(column.last_y - column.first_y);
    if (column.count > 2 && column.max_y - column.min_y > net_change + 0.3)
      fprintf(plot->stream, "V%.1f %.1f %.1f", column.min_y, column.max_y, column.last_y);
    else if (column.count > 1 && net_change > 0.5)
      fprintf(plot->stream, "V%.1f", column.last_y);
  }
}

/* The outline runs forwards along the upper edge, which has the smaller pixel y, and back along the lower. */
static void write_band(const vi_plot *plot, const vi_layer *layer) {
  char command = 'M';
  for (int direction = 1; direction >= -1; direction -= 2) {
    const bool is_upper = direction > 0;
    const double *edge = is_upper ? layer->end : layer->y;
    for (size_t index = is_upper ? 0 : layer->count - 1; index < layer->count;) {
      const pixel_column column = aggregate_column(plot, layer, edge, &index, direction);
      if (column.count == 0)
        continue;
      fprintf(plot->stream, "%c%.1f %.1f", command, column.x, is_upper ? column.min_y : column.max_y);
      command = 'L';
    }
  }
}

static void write_ring(double x, double y, FILE *stream) {
  fprintf(stream, "M%.1f %.1fa%g %g 0 1 0 .01 0", x, y - RING_RADIUS, RING_RADIUS, RING_RADIUS);
}

/* A ring above or below the plot area becomes a triangle at that edge. */
static void write_point(const vi_plot *plot, const vi_layer *layer, double x, double y) {
  if (layer->mark == VI_DOTS)
    fprintf(plot->stream, "M%.1f %.1fh0", x, y);
  else if (y < plot->y.end)
    fprintf(plot->stream, "M%.1f %.1fl4 7h-8z", x, plot->y.end + 2);
  else if (y > plot->y.start)
    fprintf(plot->stream, "M%.1f %.1fl4-7h-8z", x, plot->y.start - 2);
  else
    write_ring(x, y, plot->stream);
}

/* Snaps the dots to a grid, and writes each vertical run of occupied cells as one stroke. */
static vi_status write_rasterised_dots(vi_context *cx, const vi_plot *plot, const vi_layer *layer) {
  VI_SCRATCH(scratch);
  const double cell_size = 1.6;
  const size_t cols = (size_t)((plot->x.end - plot->x.start) / cell_size) + 1;
  /* The extra last row stays empty, so that every run ends. */
  const size_t rows = (size_t)((plot->y.start - plot->y.end) / cell_size) + 2;
  const size_t cell_count = cols * rows;
  bool *occupied = VI_NEW(&scratch, bool, cell_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t k = 0; k < layer->count; k++) {
    const double j = (vi_map_to_pixel(&plot->x, layer->x[k]) - plot->x.start) / cell_size;
    const double i = (vi_map_to_pixel(&plot->y, layer->y[k]) - plot->y.end) / cell_size;
    if (j >= 0 && j < (double)cols && i >= 0 && i < (double)rows - 1)
      occupied[(size_t)j * rows + (size_t)i] = true;
  }
  for (size_t j = 0; j < cols; j++)
    for (size_t i = 0, run_length = 0; i < rows; i++) {
      const bool is_occupied = occupied[j * rows + i];
      if (run_length > 0 && !is_occupied)
        fprintf(plot->stream, "M%.1f %.1fv%g", plot->x.start + ((double)j + 0.5) * cell_size,
                plot->y.end + ((double)(i - run_length) + 0.5) * cell_size,
                (double)(run_length - 1) * cell_size);
      run_length = is_occupied ? run_length + 1 : 0;
    }
  return VI_OK;
}

static void write_segments(const vi_plot *plot, const vi_layer *layer) {
  for (size_t k = 0; k < layer->count; k++)
    fprintf(plot->stream, "%c%.1f %.1f", k % 2 ? 'L' : 'M', vi_map_to_pixel(&plot->x, layer->x[k]),
            vi_map_to_pixel(&plot->y, layer->y[k]));
}

/* Writes one dot, ring, bar or rule. */
static void write_mark(const vi_plot *plot, const vi_layer *layer, size_t index) {
  const vi_mark_kind mark = layer->mark;
  const double x = mark == VI_HORIZONTAL_RULES ? plot->x.start : vi_map_to_pixel(&plot->x, layer->x[index]);
  const double y = mark == VI_VERTICAL_RULES ? plot->y.start : vi_map_to_pixel(&plot->y, layer->y[index]);
  const bool is_vertical = mark == VI_VERTICAL_BARS || mark == VI_VERTICAL_RULES;
  const vi_axis_scale *end_scale = is_vertical ? &plot->y : &plot->x;
  const double end = layer->end ? vi_map_to_pixel(end_scale, layer->end[index]) : end_scale->end;
  if (isnan(x + y + end))
    return;
  if (mark == VI_DOTS || mark == VI_RINGS)
    write_point(plot, layer, x, y);
  else
    fprintf(plot->stream, "M%.1f %.1f%c%.1f", x, y, is_vertical ? 'V' : 'H', end);
}

vi_status vi_draw_layer(vi_context *cx, const vi_plot *plot, const vi_layer *layer) {
  vi_layer rendered = *layer;
  rendered.mark = get_rendered_mark(layer);
  open_path(&rendered, plot->stream);
  if (rendered.mark == VI_LINE || rendered.mark == VI_THIN_LINE || rendered.mark == VI_DASHED_LINE)
    write_line(plot, &rendered);
  else if (rendered.mark == VI_BAND)
    write_band(plot, &rendered);
  else if (rendered.mark == VI_SEGMENTS)
    write_segments(plot, &rendered);
  else if (rendered.mark == VI_DOTS && rendered.count > RASTER_POINT_COUNT)
    VI_TRY(write_rasterised_dots(cx, plot, &rendered));
  else
    for (size_t k = 0; k < rendered.count; k++)
      write_mark(plot, &rendered, k);
  close_path(plot->stream);
  return VI_OK;
}

void vi_draw_legend_key(const vi_layer *layer, double x, double y, FILE *stream) {
  const vi_layer key = {.mark = get_rendered_mark(layer), .colour = layer->colour, .count = 1};
  open_path(&key, stream);
  if (key.mark == VI_RINGS)
    write_ring(x + 15, y, stream);
  else if (key.mark == VI_DOTS)
    fprintf(stream, "M%.1f %.1fh0", x + 18, y);
  else if (key.mark == VI_BAND)
    fprintf(stream, "M%.1f %.1fv-5h22v10h-22z", x, y);
  else
    fprintf(stream, "M%.1f %.1fh22", x, y);
  close_path(stream);
}
