/* Axis labels and scales. A label comes from the options, or else the file's header, or else the kernel. */
#include "report/sections.h"

#include "kernels/kernel.h"
#include <math.h>
#include <string.h>

static const char *coalesce(const char *first, const char *second, const char *third) {
  if (first)
    return first;
  return second ? second : third;
}

/* True if t is positive and spans a ratio above 300, and either the grid is logarithmic or over a third of
 * the points lie in the lowest 5% of the range, as geometrically spaced points do. */
static bool needs_log_axis(const double *t, size_t count, bool has_log_grid) {
  const vi_data_coordinates points = vi_scan_coordinates(t, count);
  size_t small_count = 0;
  for (size_t i = 0; i < count; i++)
    small_count += t[i] < points.max / 20;
  return points.min > 0 && points.max > 300 * points.min && (has_log_grid || 3 * small_count > count);
}

vi_plot_axes vi_choose_plot_axes(const vi_job *job, const vi_result_report *report) {
  const vi_options *options = &job->problem->options;
  const vi_grid *grid = &report->result->solution.model->grid;
  const vi_column_roles *columns = &report->part->columns;
  const vi_axis_labels kernel_labels = report->result->setup->words;
  const bool has_coordinates = grid->position || (job->coordinates && !report->info->names);
  const bool has_log_t =
      report->t && needs_log_axis(report->t, report->info->data_count, grid->is_logarithmic);
  const char *variable =
      report->t && !columns->role_values[VI_ROLE_T] ? job->problem->variable_names[0] : nullptr;
  const char *t_label = coalesce(columns->role_names[VI_ROLE_T], variable, kernel_labels.t);
  /* The header of an impedance's data column names only the real part. */
  const char *impedance_label = kernel_labels.impedance ? kernel_labels.d : nullptr;
  const char *d_label = coalesce(impedance_label, columns->role_names[VI_ROLE_D], kernel_labels.d);
  return (vi_plot_axes){
      .x = {.label = coalesce(options->x_label, kernel_labels.x, has_coordinates ? "x" : "unknown"),
            .scale = grid->is_logarithmic ? VI_LOGARITHMIC : VI_LINEAR,
            .integer_ticks = !has_coordinates},
      .solution = {.label = coalesce(options->y_label, kernel_labels.solution, "solution")},
      .t = {.label = coalesce(options->t_label, t_label, report->t ? "t" : "row"),
            .scale = has_log_t ? VI_LOGARITHMIC : VI_LINEAR,
            .integer_ticks = !report->t},
      .d = {.label = coalesce(options->d_label, d_label, "data"),
            .scale = kernel_labels.logarithmic_data ? VI_LOGARITHMIC : VI_LINEAR}};
}

const char *vi_get_hyperparameter_label(const char *name) {
  static const struct {
    const char *name, *label;
  } LABELS[] = {{"sigma", "noise scale \u03c3"},
                {"lambda", "prior precision \u03bb"},
                {"eta", "regularisation weight \u03b7"},
                {"nu", "degrees of freedom \u03bd"},
                {"alpha", "skewness \u03b1"},
                {"rho", "correlation \u03c1"},
                {"gamma", "scale exponent \u03b3"}};
  for (size_t k = 0; k < VI_COUNT(LABELS); k++)
    if (strcmp(name, LABELS[k].name) == 0)
      return LABELS[k].label;
  return name;
}

double vi_get_hyperparameter_median(const vi_result_report *report, const char *name) {
  for (size_t k = 0; k < report->hyperparameter_count; k++)
    if (strcmp(report->hyperparameters[k].name, name) == 0)
      return report->hyperparameters[k].median;
  return NAN;
}

const char *vi_format_interval_label(vi_page *page, const vi_result_report *report) {
  return vi_format_string(page->pool, "%g%% interval", 100 * report->info->level);
}

vi_figure *vi_add_image(vi_page *page, const char *name, const char *caption, const double *values,
                        size_t axis_count, const size_t *shape) {
  const char *x_label = page->output->job->problem->options.x_label;
  const size_t rows = shape[axis_count - 2], cols = shape[axis_count - 1];
  const size_t slice = axis_count == 3 ? shape[0] / 2 : 0;
  if (axis_count == 3 && caption)
    caption = vi_format_string(page->pool, "%s Slice %zu of %zu.", caption, slice + 1, shape[0]);
  vi_figure *figure = vi_add_figure(page, name, VI_HALF_WIDTH, caption);
  figure->image = vi_view_transpose(vi_as_matrix(values + slice * rows * cols, cols, rows));
  figure->x = (vi_axis){
      .label = x_label ? x_label : "column", .low = 0.5, .high = (double)cols + 0.5, .integer_ticks = true};
  figure->y = (vi_axis){.label = "row", .low = (double)rows + 0.5, .high = 0.5, .integer_ticks = true};
  figure->colour_axis = (vi_axis){.low = INFINITY, .high = -INFINITY};
  for (size_t k = 0; k < rows * cols; k++) {
    figure->colour_axis.low = fmin(figure->colour_axis.low, figure->image.values[k]);
    figure->colour_axis.high = fmax(figure->colour_axis.high, figure->image.values[k]);
  }
  return figure;
}
