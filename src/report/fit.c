/* The section that plots the data with the fitted values. */
#include "report/sections.h"

#include "kernels/kernel.h"
#include "stats/distributions.h"
#include "stats/order_statistics.h"
#include <math.h>

/* The columns of a fit table, whose rows are sorted by COORDINATE. OUTLIER repeats DATUM in an outlier's row,
 * and is NaN in the others. */
enum { COORDINATE, DATUM, FITTED, LOWER, UPPER, OUTLIER, COLUMN_COUNT };

/* Up to this many data are drawn over the fitted curve. More would hide it, so they are drawn under it. */
static constexpr int MAX_FOREGROUND_DATA = 300;
static constexpr double MAX_GUINIER_PRODUCT = 1.8;

/* Tabulates `count` rows of the data from row `first` on. Null `coordinates` stand for the row numbers. */
static vi_status build_fit_table(vi_context *cx, vi_pool *pool, const vi_result_report *report, size_t first,
                                 size_t count, const double *coordinates, vi_matrix *table) {
  VI_SCRATCH(scratch);
  const vi_row_report *rows = &report->result->rows;
  const vi_model *model = report->result->solution.model;
  const double normal_quantile = vi_student_quantile(0.5 + report->info->level / 2, INFINITY);
  uint32_t *order = vi_allocate(&scratch, count, sizeof *order);
  double *keys = vi_allocate_doubles(&scratch, count);
  bool *is_outlier = VI_NEW(&scratch, bool, report->info->data_count);
  *table = vi_allocate_matrix(pool, count, COLUMN_COUNT);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t k = 0; k < rows->outlier_count; k++)
    is_outlier[rows->outliers[k]] = true;
  for (size_t i = 0; i < count; i++) {
    const double key = coordinates ? coordinates[first + i] : (double)vi_get_row_number(model, first + i);
    keys[i] = isnan(key) ? INFINITY : key;
  }
  VI_TRY(vi_argsort(cx, keys, count, order));
  for (size_t k = 0; k < count; k++) {
    const size_t row = first + order[k];
    const double datum = report->data[row * report->data_stride];
    const double fitted = report->vectors[VI_FITTED][row];
    const double half_width = normal_quantile * report->vectors[VI_FITTED_SD][row];
    VI_AT(*table, k, COORDINATE) = keys[order[k]];
    VI_AT(*table, k, DATUM) = datum;
    VI_AT(*table, k, FITTED) = fitted;
    VI_AT(*table, k, LOWER) = fitted - half_width;
    VI_AT(*table, k, UPPER) = fitted + half_width;
    VI_AT(*table, k, OUTLIER) = is_outlier[row] ? datum : NAN;
  }
  return VI_OK;
}

/* Plots one column of a fit table against its coordinates. */
static vi_layer create_table_layer(vi_matrix table, size_t column, vi_mark_kind mark, vi_colour colour,
                                   const char *label) {
  return (vi_layer){.mark = mark,
                    .colour = colour,
                    .label = label,
                    .count = table.rows,
                    .x = vi_get_column(table, COORDINATE),
                    .y = vi_get_column(table, column)};
}

/* Rings each point of `data` whose entry in `outliers` is not NaN. */
static void add_outlier_layer(vi_page *page, vi_figure *figure, vi_layer data, const double *outliers) {
  size_t count = 0;
  for (size_t i = 0; i < data.count; i++)
    count += isnan(outliers[i]) ? 0 : 1;
  double *x = vi_allocate_doubles(page->pool, count), *y = vi_allocate_doubles(page->pool, count);
  if (!x || !y)
    return;
  for (size_t i = 0, k = 0; i < data.count; i++)
    if (!isnan(outliers[i])) {
      x[k] = data.x[i];
      y[k] = data.y[i];
      k++;
    }
  vi_add_layer(
      figure,
      (vi_layer){.mark = VI_RINGS, .colour = VI_RED, .label = "outliers", .count = count, .x = x, .y = y});
}

/* Sets an explicit range where autoscaling would compress the curve: with gross outliers, and on a log axis,
 * where data near zero are far below the rest. */
static void limit_range(vi_matrix table, vi_axis *axis) {
  const bool is_logarithmic = axis->scale == VI_LOGARITHMIC;
  double min_value = INFINITY, max_value = -INFINITY;
  for (size_t i = 0; i < table.rows; i++) {
    const double inlier = isnan(VI_AT(table, i, OUTLIER)) ? VI_AT(table, i, DATUM) : NAN;
    const double fitted = VI_AT(table, i, FITTED);
    min_value = fmin(min_value, is_logarithmic ? fitted : fmin(inlier, fitted));
    max_value = fmax(max_value, fmax(inlier, fitted));
  }
  double max_overshoot = 0;
  for (size_t i = 0; i < table.rows; i++) {
    const double outlier = VI_AT(table, i, OUTLIER);
    max_overshoot = fmax(max_overshoot, fmax(outlier - max_value, min_value - outlier));
  }
  const double span = max_value - min_value;
  if (is_logarithmic) {
    axis->low = fmax(min_value / 8, 1e-7 * max_value);
    axis->high = 1.6 * max_value;
  } else if (max_overshoot > 3 * span) {
    axis->low = min_value - 0.2 * span;
    axis->high = max_value + 0.2 * span;
  }
}

static vi_figure *add_fit_plot(vi_page *page, const vi_result_report *report, const char *name,
                               vi_figure_size size, const char *caption, vi_matrix table) {
  const vi_plot_axes axes = vi_choose_plot_axes(page->output->job, report);
  vi_figure *figure = vi_add_figure(page, name, size, caption);
  figure->x = axes.t;
  figure->y = axes.d;
  limit_range(table, &figure->y);
  const vi_layer data = create_table_layer(table, DATUM, VI_DOTS, VI_GREY, "data");
  const char *band_label = size == VI_FULL_WIDTH ? vi_format_interval_label(page, report) : nullptr;
  vi_layer band = create_table_layer(table, LOWER, VI_BAND, VI_BLUE, band_label);
  band.end = vi_get_column(table, UPPER);
  band.no_autoscale = true;
  if (table.rows > MAX_FOREGROUND_DATA)
    vi_add_layer(figure, data);
  vi_add_layer(figure, band);
  vi_add_layer(figure, create_table_layer(table, FITTED, VI_LINE, VI_BLUE, "fit"));
  if (table.rows <= MAX_FOREGROUND_DATA)
    vi_add_layer(figure, data);
  add_outlier_layer(page, figure, data, vi_get_column(table, OUTLIER));
  return figure;
}

static void add_nyquist_plot(vi_page *page, const char *label, vi_matrix real, vi_matrix minus_imaginary) {
  vi_figure *figure =
      vi_add_figure(page, "nyquist", VI_FULL_WIDTH, "The Nyquist plot of the data and the fit.");
  figure->x.label = vi_format_string(page->pool, "Re %s", label);
  figure->y.label = vi_format_string(page->pool, "\u2212Im %s", label);
  figure->equal_units = true;
  vi_layer fit = create_table_layer(minus_imaginary, FITTED, VI_LINE, VI_BLUE, "fit");
  vi_layer data = create_table_layer(minus_imaginary, DATUM, VI_DOTS, VI_GREY, "data");
  fit.x = vi_get_column(real, FITTED);
  data.x = vi_get_column(real, DATUM);
  vi_add_layer(figure, fit);
  vi_add_layer(figure, data);
  double *outliers = vi_allocate_doubles(page->pool, real.rows);
  if (!outliers)
    return;
  for (size_t i = 0; i < real.rows; i++) /* fmax is NaN only if neither part is an outlier. */
    outliers[i] = fmax(VI_AT(real, i, OUTLIER), VI_AT(minus_imaginary, i, OUTLIER));
  add_outlier_layer(page, figure, data, outliers);
}

/* Plots the columns DATUM and FITTED of a transformed table. */
static vi_figure *add_transformed_plot(vi_page *page, const char *name, const char *caption,
                                       vi_matrix table) {
  vi_figure *figure = vi_add_figure(page, name, VI_HALF_WIDTH, caption);
  vi_add_layer(figure, create_table_layer(table, DATUM, VI_DOTS, VI_GREY, "data"));
  vi_add_layer(figure, create_table_layer(table, FITTED, VI_LINE, VI_BLUE, "fit"));
  return figure;
}

static vi_status add_bode_plots(vi_context *cx, vi_page *page, vi_plot_axes axes, vi_matrix real,
                                vi_matrix minus_imaginary) {
  const vi_matrix modulus = vi_clone_matrix(page->pool, real), phase = vi_clone_matrix(page->pool, real);
  VI_TRY(vi_check_allocation(cx, page->pool));
  for (size_t column = DATUM; column <= FITTED; column++)
    for (size_t i = 0; i < real.rows; i++) {
      VI_AT(modulus, i, column) = hypot(VI_AT(real, i, column), VI_AT(minus_imaginary, i, column));
      VI_AT(phase, i, column) = atan2(VI_AT(minus_imaginary, i, column), VI_AT(real, i, column)) * 180 / M_PI;
    }
  vi_figure *figure = add_transformed_plot(page, "bode-modulus", "The Bode plot: the modulus.", modulus);
  figure->x = axes.t;
  figure->y = (vi_axis){.label = vi_format_string(page->pool, "modulus of %s", axes.d.label),
                        .scale = VI_LOGARITHMIC};
  figure = add_transformed_plot(page, "bode-phase", "The Bode plot: the phase.", phase);
  figure->x = axes.t;
  figure->y.label = "\u2212phase (degrees)";
  return VI_OK;
}

/* The Guinier plot ends at q rg = MAX_GUINIER_PRODUCT, and its rule marks the limit of Guinier's law. */
static vi_status add_scattering_plots(vi_context *cx, vi_page *page, const vi_result_report *report,
                                      vi_matrix table) {
  const vi_matrix guinier = vi_clone_matrix(page->pool, table), kratky = vi_clone_matrix(page->pool, table);
  VI_TRY(vi_check_allocation(cx, page->pool));
  const double rg = vi_find_quantity(report, "rg").mean;
  size_t guinier_count = 0;
  for (size_t i = 0; i < table.rows; i++) {
    const double q = VI_AT(table, i, COORDINATE);
    guinier_count += q * rg < MAX_GUINIER_PRODUCT;
    VI_AT(guinier, i, COORDINATE) = q * q;
    for (size_t column = DATUM; column <= FITTED; column++) {
      VI_AT(guinier, i, column) = VI_AT(table, i, column) > 0 ? log(VI_AT(table, i, column)) : NAN;
      VI_AT(kratky, i, column) *= q * q;
    }
  }
  if (guinier_count > 2) {
    vi_figure *figure =
        add_transformed_plot(page, "guinier", "The Guinier plot.", vi_view_rows(guinier, 0, guinier_count));
    figure->x.label = "q\u00b2";
    figure->y.label = "ln I";
    const vi_layer limit = {.mark = VI_VERTICAL_RULES, .colour = VI_BLACK, .label = "q rg = 1.3"};
    vi_add_single_mark(page, figure, limit, vi_square(1.3 / rg), 0);
  }
  vi_figure *figure = add_transformed_plot(page, "kratky", "The Kratky plot.", kratky);
  figure->x.label = vi_choose_plot_axes(page->output->job, report).t.label;
  figure->y.label = "q\u00b2 I";
  return VI_OK;
}

static vi_status add_complex_plots(vi_context *cx, vi_page *page, const vi_result_report *report) {
  const size_t point_count = report->info->data_count / 2;
  const bool is_impedance = report->result->setup->words.impedance;
  vi_plot_axes axes = vi_choose_plot_axes(page->output->job, report);
  if (is_impedance && !report->result->options.d_label)
    axes.d.label = vi_append_unit(page, axes.d.label, vi_get_quantity_unit(report, "r_pol"));
  VI_TRY(vi_check_allocation(cx, page->pool));
  const char *label = axes.d.label;
  vi_matrix real, imaginary;
  VI_TRY(build_fit_table(cx, page->pool, report, 0, point_count, report->t, &real));
  VI_TRY(build_fit_table(cx, page->pool, report, point_count, point_count, report->t, &imaginary));
  if (is_impedance) {
    vi_scale_matrix(vi_view_columns(imaginary, DATUM, COLUMN_COUNT - DATUM), -1);
    add_nyquist_plot(page, label, real, imaginary);
    VI_TRY(add_bode_plots(cx, page, axes, real, imaginary));
  }
  vi_figure *figure = add_fit_plot(page, report, "fit-real", VI_HALF_WIDTH, nullptr, real);
  figure->y.label = vi_format_string(page->pool, "Re %s", label);
  figure = add_fit_plot(page, report, "fit-imaginary", VI_HALF_WIDTH, nullptr, imaginary);
  figure->y.label = vi_format_string(page->pool, "%sIm %s", is_impedance ? "\u2212" : "", label);
  return VI_OK;
}

static vi_status add_observed_vs_fitted_plot(vi_context *cx, vi_page *page, const vi_result_report *report) {
  vi_matrix table;
  VI_TRY(build_fit_table(cx, page->pool, report, 0, report->info->data_count, report->vectors[VI_FITTED],
                         &table));
  vi_figure *figure = add_fit_plot(
      page, report, "fit", VI_FULL_WIDTH,
      "The model has several variables, so each datum is plotted against its fitted value.", table);
  figure->x = (vi_axis){.label = "fitted value"};
  return VI_OK;
}

static vi_status add_prediction_plot(vi_context *cx, vi_page *page, const vi_result_report *report,
                                     const vi_prediction *prediction) {
  const size_t count = prediction->points.rows;
  const size_t stride = sizeof *prediction->values / sizeof(double);
  const double *x = vi_copy_to_page(page, prediction->points.values, count, prediction->points.row_stride);
  const double *mean = vi_copy_to_page(page, &prediction->values->mean, count, stride);
  const double *lower = vi_copy_to_page(page, &prediction->values->lower, count, stride);
  const double *upper = vi_copy_to_page(page, &prediction->values->upper, count, stride);
  vi_figure *figure = vi_add_figure(page, "prediction", VI_FULL_WIDTH, "The model at the requested points.");
  figure->x.label = prediction->names[0];
  figure->y = vi_choose_plot_axes(page->output->job, report).d;
  vi_add_layer(figure, (vi_layer){.mark = VI_BAND,
                                  .colour = VI_BLUE,
                                  .label = vi_format_interval_label(page, report),
                                  .count = count,
                                  .x = x,
                                  .y = lower,
                                  .end = upper});
  vi_add_layer(
      figure,
      (vi_layer){.mark = VI_LINE, .colour = VI_BLUE, .label = "mean", .count = count, .x = x, .y = mean});
  return vi_check_allocation(cx, page->pool);
}

vi_status vi_add_fit_section(vi_context *cx, vi_page *page, const vi_result_report *report) {
  vi_add_element(page, "h2", "Data and fit");
  if (vi_has_image_data(report))
    return vi_add_fitted_images(cx, page, report);
  if (report->result->solution.model->stacked)
    return add_complex_plots(cx, page, report);
  const bool has_several_variables =
      report->info->names && !report->t && report->part->arrays[VI_VARIABLES].values;
  if (has_several_variables && report->vectors[VI_FITTED])
    return add_observed_vs_fitted_plot(cx, page, report);

  const bool has_two_axes = report->result->setup->axes[0].position; /* Each t has a run of data. */
  vi_matrix table;
  VI_TRY(build_fit_table(cx, page->pool, report, 0, report->info->data_count,
                         has_two_axes ? nullptr : report->t, &table));
  vi_figure *figure =
      add_fit_plot(page, report, "fit", VI_FULL_WIDTH,
                   "The band is the interval of the fitted values, and excludes the noise.", table);
  if (has_two_axes)
    figure->x = (vi_axis){.label = "datum", .integer_ticks = true};
  if (figure->y.low != figure->y.high) {
    const char *note = figure->y.scale == VI_LINEAR ? "Some outliers lie outside the plotted range."
                                                    : "Data at or near zero lie below the plotted range.";
    figure->caption = vi_format_string(page->pool, "%s %s", figure->caption, note);
  }
  if (report->result->setup->kernel == &vi_saxs_kernel)
    return add_scattering_plots(cx, page, report, table);
  const vi_prediction *prediction = vi_result_prediction(report->result);
  if (prediction && prediction->points.cols == 1 && prediction->points.rows > 2)
    return add_prediction_plot(cx, page, report, prediction);
  return VI_OK;
}
