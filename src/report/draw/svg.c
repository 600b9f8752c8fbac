/* Lays out a figure and writes it as SVG: frame, ticks, axis labels, legend and colour bar. All lengths are
 * in pixels. */
#include "report/draw/marks.h"

#include <jansson.h>
#include <math.h>
#include <string.h>

static const struct {
  double width, height;
} FIGURE_SIZES[] = {
    [VI_FULL_WIDTH] = {880, 360}, [VI_HALF_WIDTH] = {432, 310}, [VI_THIRD_WIDTH] = {282, 200}};

static constexpr double MEAN_CHARACTER_WIDTH = 6.7;
static constexpr double LEGEND_ROW_HEIGHT = 18;
static constexpr double LEGEND_INDENT = 60;
static constexpr double LEGEND_KEY_WIDTH = 28;
static constexpr double COLOUR_BAR_WIDTH = 13;
static constexpr int COLOUR_BAR_STEPS = 200;

typedef enum { BOTTOM, LEFT, RIGHT } frame_edge;

/* Text from an input file may have any encoding, but the output is UTF-8. If `text` is not valid UTF-8, each
 * of its non-ASCII bytes becomes '?'. */
void vi_write_escaped(const char *text, FILE *stream) {
  json_t *valid_utf8 = json_string(text);
  for (; *text; text++) {
    const unsigned char byte = (unsigned char)*text;
    if (strchr("<>&\"'", byte))
      fprintf(stream, "&#%d;", byte);
    else if (byte < ' ')
      fputc(' ', stream);
    else
      fputc(byte >= 0x80 && !valid_utf8 ? '?' : byte, stream);
  }
  json_decref(valid_utf8);
}

static double estimate_text_width(const char *text) {
  double width = 0;
  for (; *text; text++) {
    const bool is_continuation_byte = (*text & 0xc0) == 0x80;
    const bool is_narrow = strchr(" ,.;:iljtf()|", *text);
    if (!is_continuation_byte)
      width += is_narrow ? MEAN_CHARACTER_WIDTH / 1.8 : MEAN_CHARACTER_WIDTH;
  }
  return width;
}

static void write_exponent(int exponent, FILE *stream) {
  fprintf(stream, "<tspan dy=\"-5\" font-size=\"9.5\">%s%d</tspan>", exponent < 0 ? "\u2212" : "",
          exponent < 0 ? -exponent : exponent);
}

static void write_text(double x, double y, const char *anchor, const char *text, int exponent, FILE *stream) {
  fprintf(stream, "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"%s\">", x, y, anchor);
  vi_write_escaped(text, stream);
  if (exponent)
    write_exponent(exponent, stream);
  fputs("</text>\n", stream);
}

/* `baseline` is the label's coordinate perpendicular to the axis. A long label gets a smaller font. */
static void write_axis_label(const vi_axis_scale *scale, double baseline, bool is_vertical, FILE *stream) {
  const char *label = scale->axis->label ? scale->axis->label : "";
  const double centre = (scale->start + scale->end) / 2;
  const double available_width = fabs(scale->end - scale->start) + 30;
  const double label_width = estimate_text_width(label) + (scale->exponent ? 50 : 0) + 1;
  const double font_size = fmax(fmin(13.5, 12.5 * available_width / label_width), 8);
  fprintf(stream, "<text transform=\"translate(%.1f %.1f)%s\" text-anchor=\"middle\" font-size=\"%.1f\">",
          is_vertical ? baseline : centre, is_vertical ? centre : baseline, is_vertical ? " rotate(-90)" : "",
          font_size);
  vi_write_escaped(label, stream);
  if (scale->exponent) {
    fputs(" (\u00d710", stream);
    write_exponent(scale->exponent, stream);
    fputs("<tspan dy=\"5\">)</tspan>", stream);
  }
  fputs("</text>\n", stream);
}

/* Returns the width of the widest tick label or category label. */
static double measure_tick_labels(const vi_axis_scale *scale) {
  double width = 0;
  for (const vi_tick *tick = scale->ticks; tick < scale->ticks + scale->tick_count; tick++)
    width = fmax(width, estimate_text_width(tick->label) + (tick->exponent ? 14 : 0));
  for (size_t k = 0; k < scale->axis->category_count; k++)
    width = fmax(width, fmin(estimate_text_width(scale->axis->categories[k]), 400));
  return width;
}

static void write_tick_marks(const vi_axis_scale *scale, frame_edge edge, double offset, FILE *stream) {
  fputs("<path stroke=\"#222\" stroke-width=\"0.9\" d=\"", stream);
  for (const vi_tick *tick = scale->ticks; tick < scale->ticks + scale->tick_count; tick++) {
    const double position = vi_map_to_pixel(scale, tick->value);
    const double length = *tick->label ? 4.5 : 2.5;
    if (edge == BOTTOM)
      fprintf(stream, "M%.1f %.1fv%g", position, offset, length);
    else
      fprintf(stream, "M%.1f %.1fh%g", offset, position, edge == LEFT ? -length : length);
  }
  fputs("\"/>\n", stream);
}

static void write_tick_label(frame_edge edge, double offset, double position, const char *label, int exponent,
                             FILE *stream) {
  if (edge == BOTTOM)
    write_text(position, offset + 19, "middle", label, exponent, stream);
  else if (edge == LEFT)
    write_text(offset - 7, position + 4.3, "end", label, exponent, stream);
  else
    write_text(offset + 7, position + 4.3, "start", label, exponent, stream);
}

/* Writes the ticks and labels outside one edge of a frame. `offset` is that edge's x, or for BOTTOM its y. */
static void write_axis(const vi_axis_scale *scale, frame_edge edge, double offset, FILE *stream) {
  write_tick_marks(scale, edge, offset, stream);
  for (const vi_tick *tick = scale->ticks; tick < scale->ticks + scale->tick_count; tick++)
    if (*tick->label)
      write_tick_label(edge, offset, vi_map_to_pixel(scale, tick->value), tick->label, tick->exponent,
                       stream);
  for (size_t k = 0; k < scale->axis->category_count; k++)
    write_tick_label(edge, offset, vi_map_to_pixel(scale, (double)k), scale->axis->categories[k], 0, stream);
  const double margin = measure_tick_labels(scale) + 16;
  if (edge == BOTTOM)
    write_axis_label(scale, offset + 38, false, stream);
  else
    write_axis_label(scale, edge == LEFT ? offset - margin : offset + margin + 9, true, stream);
}

static void write_frame(const vi_plot *plot) {
  fprintf(plot->stream,
          "<path fill=\"none\" stroke=\"#222\" stroke-width=\"0.9\" d=\"M%.1f %.1fH%.1fV%.1fH%.1fz\"/>\n",
          plot->x.start, plot->y.start, plot->x.end, plot->y.end, plot->x.start);
}

/* Writes the legend above the plot area, and returns its height. A null `stream` only measures it. */
static double write_legend(const vi_figure *figure, double left, double right, FILE *stream) {
  double x = left, height = 0;
  for (const vi_layer *layer = figure->layers; layer < figure->layers + figure->layer_count; layer++) {
    if (!layer->label)
      continue;
    const double width = LEGEND_KEY_WIDTH + estimate_text_width(layer->label);
    if (height == 0 || x + width > right) {
      x = left;
      height += LEGEND_ROW_HEIGHT;
    }
    if (stream) {
      vi_draw_legend_key(layer, x, height - 7, stream);
      write_text(x + LEGEND_KEY_WIDTH, height - 2.7, "start", layer->label, 0, stream);
    }
    x += 1.1 * width + 14; /* A fallback font may be wider than the estimate. */
  }
  return height;
}

static void autoscale_axes(const vi_figure *figure, vi_plot *plot) {
  double x_margin = 0, y_margin = 0.06;
  for (const vi_layer *layer = figure->layers; layer < figure->layers + figure->layer_count; layer++) {
    if (layer->no_autoscale)
      continue;
    if (layer->texts) /* They must fit above their points. */
      y_margin = 0.1;
    vi_extend_range(&plot->x, layer->x, layer->count);
    vi_extend_range(&plot->y, layer->y, layer->count);
    vi_extend_range(layer->mark == VI_HORIZONTAL_BARS ? &plot->x : &plot->y, layer->end, layer->count);
    if (layer->mark >= VI_DOTS &&
        layer->mark <= VI_HORIZONTAL_BARS) /* Points and bars must clear the frame. */
      x_margin = figure->size == VI_FULL_WIDTH ? 0.015 : 0.04;
  }
  vi_finalise_range(&plot->x, x_margin);
  vi_finalise_range(&plot->y, y_margin);
}

/* Widens the range of one axis, so that one unit has the same length on both. */
static void equalise_units(vi_plot *plot) {
  const double x_per_pixel = (plot->x.high - plot->x.low) / (plot->x.end - plot->x.start);
  const double y_per_pixel = (plot->y.high - plot->y.low) / (plot->y.start - plot->y.end);
  const bool widens_x = x_per_pixel < y_per_pixel;
  vi_axis_scale *scale = widens_x ? &plot->x : &plot->y;
  const double extension = fabs(x_per_pixel - y_per_pixel) * fabs(scale->end - scale->start);
  const double fraction_below = widens_x ? 0.5 : 0.1;
  scale->low -= fraction_below * extension;
  scale->high += (1 - fraction_below) * extension;
}

static double get_default_plot_height(const vi_figure *figure) {
  if (figure->y.categories)
    return 16 + 26 * (double)figure->y.category_count;
  return figure->compact ? 130 : FIGURE_SIZES[figure->size].height - 72;
}

/* Returns the image's height over its width, clamped to what fits the page. */
static double get_image_aspect_ratio(const vi_figure *figure) {
  const double ratio = (double)figure->image.rows / (double)figure->image.cols;
  return fmin(fmax(ratio, 0.35), figure->size == VI_FULL_WIDTH ? 0.4 : 1.4);
}

/* Sets the plot area and the ticks, and returns the figure's height. */
static double compute_layout(const vi_figure *figure, double right_margin, vi_plot *plot) {
  const double width = FIGURE_SIZES[figure->size].width;
  const double top = 10 + write_legend(figure, LEGEND_INDENT, width, nullptr);
  double plot_height = get_default_plot_height(figure);
  for (int pass = 0; pass < 2; pass++) { /* The y ticks set the left margin, which may change the y ticks. */
    vi_choose_ticks(&plot->y, fmax(plot_height / 48, 3));
    const double left_margin = measure_tick_labels(&plot->y) + (figure->y.label ? 31 : 12);
    plot->x.start = fmax(left_margin, figure->y.no_ticks ? 16 : 0);
    plot->x.end = width - right_margin;
    if (figure->image.values)
      plot_height = (plot->x.end - plot->x.start) * get_image_aspect_ratio(figure);
    plot->y.start = top + plot_height;
    plot->y.end = top;
    if (figure->equal_units && pass == 0)
      equalise_units(plot);
  }
  const double plot_width = plot->x.end - plot->x.start;
  const double tick_spacing = figure->size == VI_THIRD_WIDTH ? 52 : 62;
  vi_choose_ticks(&plot->x, fmin(plot_width / tick_spacing, 10));
  const double label_width = measure_tick_labels(&plot->x);
  if (label_width > 36)
    vi_choose_ticks(&plot->x, fmax(plot_width / (2 * label_width), 2));
  return top + plot_height + 46;
}

static vi_status draw_image_and_colour_bar(vi_context *cx, const vi_figure *figure, const vi_plot *plot,
                                           vi_axis_scale *colour_scale) {
  vi_plot bar = *plot;
  bar.x.start = plot->x.end + 10;
  bar.x.end = bar.x.start + COLOUR_BAR_WIDTH;
  colour_scale->start = plot->y.start;
  colour_scale->end = plot->y.end;
  const double span = colour_scale->high - colour_scale->low;
  double levels[COLOUR_BAR_STEPS];
  for (size_t k = 0; k < COLOUR_BAR_STEPS; k++)
    levels[k] = colour_scale->high - span * ((double)k + 0.5) / COLOUR_BAR_STEPS;
  VI_TRY(vi_draw_image(cx, plot, figure->image, colour_scale, figure->colour_map));
  VI_TRY(vi_draw_image(cx, &bar, vi_as_column(levels, COLOUR_BAR_STEPS), colour_scale, figure->colour_map));
  write_frame(&bar);
  write_axis(colour_scale, RIGHT, bar.x.end, plot->stream);
  return VI_OK;
}

/* A nested svg element clips the layers to the plot area. */
static vi_status draw_layers(vi_context *cx, const vi_figure *figure, const vi_plot *plot) {
  const double x = plot->x.start, y = plot->y.end;
  const double width = plot->x.end - x, height = plot->y.start - y;
  fprintf(plot->stream,
          "<svg x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" viewBox=\"%.1f %.1f %.1f %.1f\">\n", x,
          y, width, height, x, y, width, height);
  for (size_t k = 0; k < figure->layer_count; k++)
    VI_TRY(vi_draw_layer(cx, plot, &figure->layers[k]));
  fputs("</svg>\n", plot->stream);
  for (const vi_layer *layer = figure->layers; layer < figure->layers + figure->layer_count; layer++)
    for (size_t k = 0; layer->texts && k < layer->count; k++) {
      const double text_x = vi_map_to_pixel(&plot->x, layer->x[k]),
                   text_y = vi_map_to_pixel(&plot->y, layer->y[k]);
      if (!isnan(text_x + text_y))
        write_text(text_x, text_y - 7, "middle", layer->texts[k], 0, plot->stream);
    }
  return VI_OK;
}

vi_status vi_write_svg(vi_context *cx, const vi_figure *figure, FILE *stream) {
  vi_plot plot = {
      .x = vi_create_axis_scale(&figure->x), .y = vi_create_axis_scale(&figure->y), .stream = stream};
  vi_axis_scale colour_scale = vi_create_axis_scale(&figure->colour_axis);
  autoscale_axes(figure, &plot);
  vi_finalise_range(&colour_scale, 0);
  vi_choose_ticks(&colour_scale, 5);
  const bool is_image = figure->image.values;
  const double right_margin = is_image ? COLOUR_BAR_WIDTH + 42 + measure_tick_labels(&colour_scale) : 18;
  const double width = FIGURE_SIZES[figure->size].width;
  const double height = compute_layout(figure, right_margin, &plot);
  fprintf(
      stream,
      "<svg xmlns=\"http://www.w3.org/2000/svg\" xmlns:xlink=\"http://www.w3.org/1999/xlink\" role=\"img\" "
      "width=\"%.0f\" height=\"%.0f\" viewBox=\"0 0 %.0f %.0f\" font-family=\"Helvetica, Arial, sans-serif\" "
      "font-size=\"12.5\" fill=\"#222\">\n<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n",
      width, height, width, height);
  if (is_image)
    VI_TRY(draw_image_and_colour_bar(cx, figure, &plot, &colour_scale));
  else
    VI_TRY(draw_layers(cx, figure, &plot));
  write_frame(&plot);
  write_axis(&plot.x, BOTTOM, plot.y.start, stream);
  write_axis(&plot.y, LEFT, plot.x.start, stream);
  /* The legend keeps the width at which compute_layout measured it. */
  const double legend_left = fmin(plot.x.start, LEGEND_INDENT);
  write_legend(figure, legend_left, width + legend_left - LEGEND_INDENT, stream);
  fputs("</svg>\n", stream);
  return VI_OK;
}
