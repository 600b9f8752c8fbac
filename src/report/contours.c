/* The solution of a kernel with two axes: a contour map, by marching squares, and the two marginals. */
#include "report/sections.h"

#include "kernels/kernel.h"
#include <math.h>
#include <string.h>

/* As fractions of the maximum. */
static const struct {
  double fraction;
  vi_colour colour;
} LEVELS[] = {{0.02, VI_GREY}, {0.05, VI_LIGHT_BLUE}, {0.1, VI_BLUE},
              {0.2, VI_GREEN}, {0.4, VI_AMBER},       {0.7, VI_RED}};

typedef struct {
  const vi_grid *axes; /* of the rows, and of the columns */
  vi_matrix values;
  double level;
  double *x, *y; /* along the columns, and along the rows */
  size_t count;
} contour_tracer;

static double interpolate_position(const vi_grid *axis, size_t from, size_t to, double fraction) {
  const double coordinate =
      axis->coordinate[from] + fraction * (axis->coordinate[to] - axis->coordinate[from]);
  return axis->is_logarithmic ? exp(coordinate) : coordinate;
}

/* Appends the crossings of the cell's edges, in order around it. There are 0, 2 or 4, which pair up. */
static void trace_cell(contour_tracer *tracer, size_t i, size_t j) {
  const size_t rows[] = {i, i, i + 1, i + 1, i}, cols[] = {j, j + 1, j + 1, j, j};
  for (size_t edge = 0; edge < 4; edge++) {
    const double from = VI_AT(tracer->values, rows[edge], cols[edge]);
    const double to = VI_AT(tracer->values, rows[edge + 1], cols[edge + 1]);
    if ((from < tracer->level) == (to < tracer->level))
      continue;
    const double fraction = (tracer->level - from) / (to - from);
    if (tracer->x) {
      tracer->x[tracer->count] = interpolate_position(&tracer->axes[1], cols[edge], cols[edge + 1], fraction);
      tracer->y[tracer->count] = interpolate_position(&tracer->axes[0], rows[edge], rows[edge + 1], fraction);
    }
    tracer->count++;
  }
}

/* Only counts the points if the tracer has no arrays. */
static void trace_level(contour_tracer *tracer) {
  tracer->count = 0;
  for (size_t i = 0; i + 1 < tracer->values.rows; i++)
    for (size_t j = 0; j + 1 < tracer->values.cols; j++)
      trace_cell(tracer, i, j);
}

static vi_axis describe_axis(const vi_grid *grid, const char *label) {
  return (vi_axis){.label = label,
                   .scale = grid->is_logarithmic ? VI_LOGARITHMIC : VI_LINEAR,
                   .low = grid->position[0],
                   .high = grid->position[grid->size - 1]};
}

/* Integrates `values` along its rows, whose grid is `other`. */
static vi_status add_marginal(vi_context *cx, vi_page *page, const char *name, vi_axis axis,
                              const vi_grid *grid, const vi_grid *other, vi_matrix values) {
  const vi_matrix marginal = vi_allocate_matrix(page->pool, values.rows, 1);
  VI_TRY(vi_check_allocation(cx, page->pool));
  vi_gemm(1, values, vi_as_column(other->width, other->size), 0, marginal);
  vi_figure *figure = vi_add_figure(page, name, VI_HALF_WIDTH, "The mean, integrated over the other axis.");
  figure->x = axis;
  figure->y.label = "marginal";
  vi_add_layer(figure, (vi_layer){.mark = VI_LINE,
                                  .colour = VI_BLUE,
                                  .count = grid->size,
                                  .x = grid->position,
                                  .y = marginal.values});
  return VI_OK;
}

vi_status vi_add_contour_map(vi_context *cx, vi_page *page, const vi_result_report *report) {
  const vi_setup *setup = report->result->setup;
  const vi_grid *axes = setup->axes;
  const vi_matrix mean =
      vi_view_transpose(vi_as_matrix(report->vectors[VI_MEAN], axes[1].size, axes[0].size));
  const vi_options *options = &page->output->job->problem->options;
  vi_figure *figure =
      vi_add_figure(page, "contours", VI_FULL_WIDTH, "Contours of the mean, at percentages of its maximum.");
  figure->y = describe_axis(
      &axes[0], options->x_label ? options->x_label
                                 : vi_append_unit(page, setup->words.x, vi_get_quantity_unit(report, "x")));
  figure->x =
      describe_axis(&axes[1], strcmp(setup->kernel->name, "t2t2") == 0 ? "second T\u2082" : "T\u2082");
  for (size_t k = 0; k < VI_COUNT(LEVELS); k++) {
    contour_tracer tracer = {
        .axes = axes, .values = mean, .level = LEVELS[k].fraction * vi_compute_max_abs(mean)};
    trace_level(&tracer);
    tracer.x = vi_allocate_doubles(page->pool, tracer.count);
    tracer.y = vi_allocate_doubles(page->pool, tracer.count);
    VI_TRY(vi_check_allocation(cx, page->pool));
    trace_level(&tracer);
    vi_add_layer(figure, (vi_layer){.mark = VI_SEGMENTS,
                                    .colour = LEVELS[k].colour,
                                    .label = vi_format_string(page->pool, "%g%%", 100 * LEVELS[k].fraction),
                                    .count = tracer.count,
                                    .x = tracer.x,
                                    .y = tracer.y});
  }
  VI_TRY(add_marginal(cx, page, "marginal-1", figure->y, &axes[0], &axes[1], mean));
  return add_marginal(cx, page, "marginal-2", figure->x, &axes[1], &axes[0], vi_view_transpose(mean));
}
