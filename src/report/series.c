/* The section that compares the data sets of a series. */
#include "report/sections.h"

#include "base/text.h"
#include <math.h>
#include <string.h>

static constexpr size_t MAX_OVERLAID_SETS = 8;
static constexpr size_t MAX_LISTED_SETS = 500;
static constexpr size_t MAX_PLOTTED_QUANTITIES = 9;
static constexpr size_t MAX_LISTED_QUANTITIES = 4;
static constexpr size_t MAP_WIDTH = 300;
static constexpr size_t MAX_MAP_HEIGHT = 1200;
/* More error bars than this would overlap. */
static constexpr size_t MAX_ERROR_BAR_COUNT = 200;

/* Interpolates the mean linearly at increasing positions. It is 0 outside the set's own grid. */
static void resample_mean(const vi_result_report *report, const double *positions, double *values) {
  const double *x = report->vectors[VI_PLACES], *mean = report->vectors[VI_MEAN];
  const size_t last = report->info->unknown_count - 1;
  for (size_t k = 0, j = 0; k < MAP_WIDTH; k++) {
    while (j + 1 < last && x[j + 1] < positions[k])
      j++;
    const double fraction = (positions[k] - x[j]) / (x[j + 1] - x[j]);
    values[k] = fraction < 0 || fraction > 1 ? 0 * mean[j] : mean[j] + fraction * (mean[j + 1] - mean[j]);
  }
}

/* Draws the means as an image, with a row for each data set, on the grid's own axis. */
static vi_status add_solution_map(vi_context *cx, vi_page *page, const vi_output *output) {
  const vi_plot_axes axes = vi_choose_plot_axes(output->job, vi_get_first_solved_report(output));
  const size_t row_count = vi_min(output->count, MAX_MAP_HEIGHT);
  const vi_matrix means = vi_allocate_matrix(page->pool, MAP_WIDTH, row_count);
  VI_TRY(vi_check_allocation(cx, page->pool));
  double low = INFINITY, high = -INFINITY, positions[MAP_WIDTH];
  for (const vi_result_report *report = output->reports; report < output->reports + output->count; report++) {
    low = fmin(low, report->vectors[VI_PLACES][0]);
    high = fmax(high, report->vectors[VI_PLACES][report->info->unknown_count - 1]);
  }
  for (size_t k = 0; k < MAP_WIDTH; k++) {
    const double fraction = ((double)k + 0.5) / MAP_WIDTH;
    positions[k] =
        axes.x.scale == VI_LOGARITHMIC ? low * pow(high / low, fraction) : low + fraction * (high - low);
  }
  for (size_t row = 0; row < row_count; row++)
    resample_mean(&output->reports[row * output->count / row_count], positions, vi_get_column(means, row));
  vi_figure *figure = vi_add_image(page, "solutions", "The mean of each data set's solution.", means.values,
                                   2, (size_t[]){row_count, MAP_WIDTH});
  figure->size = VI_FULL_WIDTH;
  figure->x = axes.x;
  if (!output->job->problem->options.x_label && !strchr(axes.x.label, '('))
    figure->x.label =
        vi_append_unit(page, axes.x.label, vi_get_quantity_unit(vi_get_first_solved_report(output), "x"));
  figure->x.low = low;
  figure->x.high = high;
  figure->y.label = "data set";
  figure->y.low = (double)output->count + 0.5;
  figure->colour_axis.label = axes.solution.label;
  return VI_OK;
}

/* The sets' names if all are numbers, as the labels of --by may be, and otherwise their indices from 1. */
static vi_axis choose_set_axis(const vi_output *output, double *coordinates) {
  const char *by = output->job->problem->options.by;
  bool is_numeric = true;
  for (size_t set = 0; is_numeric && set < output->count; set++)
    is_numeric = vi_parse_number(output->reports[set].set_name, &coordinates[set]);
  for (size_t set = 0; !is_numeric && set < output->count; set++)
    coordinates[set] = (double)set + 1;
  return (vi_axis){.label = is_numeric && by ? by : "data set", .integer_ticks = !is_numeric};
}

static vi_status add_quantity_plot(vi_context *cx, vi_page *page, const vi_output *output, const char *name,
                                   size_t index) {
  enum { COORDINATE, MEAN, LOWER, UPPER, COLUMN_COUNT };
  const vi_matrix table = vi_allocate_matrix(page->pool, output->count, COLUMN_COUNT);
  VI_TRY(vi_check_allocation(cx, page->pool));
  for (size_t set = 0; set < output->count; set++) {
    const vi_summary quantity = vi_find_quantity(&output->reports[set], name);
    VI_AT(table, set, MEAN) = quantity.mean;
    VI_AT(table, set, LOWER) = quantity.lower;
    VI_AT(table, set, UPPER) = quantity.upper;
  }
  vi_figure *figure =
      vi_add_figure(page, vi_format_string(page->pool, "series-%zu", index + 1), VI_THIRD_WIDTH, nullptr);
  figure->x = choose_set_axis(output, vi_get_column(table, COORDINATE));
  figure->y.label = vi_label_quantity(page, vi_get_first_solved_report(output), name);
  vi_layer layer = {.mark = VI_VERTICAL_BARS,
                    .colour = VI_LIGHT_BLUE,
                    .count = output->count,
                    .x = vi_get_column(table, COORDINATE),
                    .y = vi_get_column(table, LOWER),
                    .end = vi_get_column(table, UPPER)};
  if (output->count <= MAX_ERROR_BAR_COUNT)
    vi_add_layer(figure, layer);
  vi_add_layer(figure, (vi_layer){.mark = VI_DOTS,
                                  .colour = VI_BLUE,
                                  .count = layer.count,
                                  .x = layer.x,
                                  .y = vi_get_column(table, MEAN)});
  return VI_OK;
}

static void add_quantity_cell(vi_page *page, vi_summary quantity) {
  const int digit_count = vi_count_required_digits(quantity.mean, quantity.sd, 4);
  if (isnan(quantity.mean) || isnan(quantity.sd))
    vi_add_number_cell(page, quantity.mean, -4);
  else
    vi_add_element(page, "td",
                   vi_format_string(page->pool, "%.*g \u00b1 %.2g", digit_count, quantity.mean, quantity.sd));
}

static void add_data_set_table(vi_page *page, const vi_output *output, const char *const *names,
                               size_t count) {
  vi_begin_table(page, "data set|noise|\u03c3|outliers|verdict");
  for (size_t k = 0; k < count; k++)
    vi_add_element(page, "th", vi_label_quantity(page, vi_get_first_solved_report(output), names[k]));
  for (size_t set = 0; set < vi_min(output->count, MAX_LISTED_SETS); set++) {
    const vi_result_report *report = &output->reports[set];
    vi_begin_table_row(page, report->set_name);
    vi_add_element(page, "td", report->info->noise);
    vi_add_number_cell(page, vi_has_noise_scale(report) ? vi_get_hyperparameter_median(report, "sigma") : NAN,
                       -3);
    vi_add_number_cell(page, (double)report->outlier_count, 0);
    vi_add_element(page, "td", report->verdict->name);
    for (size_t k = 0; k < count; k++)
      add_quantity_cell(page, vi_find_quantity(report, names[k]));
  }
  vi_end_table(page);
}

vi_status vi_add_series_section(vi_context *cx, vi_page *page, const vi_output *output) {
  const vi_info *info = vi_get_first_solved_report(output)->info;
  vi_add_element(page, "h2", "Data sets");
  if (output->count > MAX_OVERLAID_SETS && info->axes == 1 && info->unknown_count > 1 && !info->names)
    VI_TRY(add_solution_map(cx, page, output));
  else
    VI_TRY(vi_add_solution_overlay(cx, page, output->reports, output->count, false));
  const char *names[MAX_PLOTTED_QUANTITIES];
  const size_t count = vi_list_series_quantities(output, names, MAX_PLOTTED_QUANTITIES);
  for (size_t k = 0; k < count; k++)
    VI_TRY(add_quantity_plot(cx, page, output, names[k], k));
  if (count > 0)
    vi_add_element(page, "small", "Each data set's means and intervals. derived.csv has all the quantities.");
  add_data_set_table(page, output, names, vi_min(count, MAX_LISTED_QUANTITIES));
  return VI_OK;
}
