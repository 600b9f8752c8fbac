/* The section on the regularisation weight eta: the evidence curve, the L-curve, the Picard plot, and columns
 * of the resolution matrix. */
#include "report/sections.h"

#include "assess/regularisation_path.h"
#include "infer/posterior/draws.h"
#include <math.h>

static constexpr int CURVE_IMPULSE_COUNT = 5;
static constexpr int IMAGE_IMPULSES_PER_AXIS = 3;

/* The regularisation path is computed for white Gaussian noise without bounds. Returns a sentence that says
 * so if the model differs, or else "". */
static const char *get_surrogate_note(const vi_result_report *report) {
  const vi_solution *solution = &report->result->solution;
  if (solution->family != VI_NOISE_GAUSSIAN)
    return " It is computed for white Gaussian noise without bounds, with outliers downweighted.";
  if (solution->correlated || solution->model->bounds.low || vi_is_heteroscedastic(&solution->fit.groups))
    return " It is computed for white noise without bounds.";
  return "";
}

/* Interpolates `values` at `eta`, linearly in the logarithms of both. Returns NaN outside the path. */
static double interpolate_path(const vi_regularisation_path *path, const double *values, double eta) {
  for (size_t k = 1; k < path->count; k++)
    if (path->eta[k - 1] <= eta && eta <= path->eta[k]) {
      const double fraction = log(eta / path->eta[k - 1]) / log(path->eta[k] / path->eta[k - 1]);
      return values[k - 1] * pow(values[k] / values[k - 1], fraction);
    }
  return NAN;
}

static void add_evidence_plot(vi_page *page, const vi_result_report *report,
                              const vi_regularisation_path *path, double eta) {
  const char *caption = vi_format_string(
      page->pool, "The log evidence of each regularisation weight, relative to the largest.%s",
      get_surrogate_note(report));
  vi_figure *figure = vi_add_figure(page, "evidence", VI_HALF_WIDTH, caption);
  /* The plot covers the points near the maximum or near `eta`, and one more on each side. */
  size_t first = path->count, last = 0;
  for (size_t k = 0; k < path->count; k++)
    if (path->log_evidence[k] > -40 || fabs(log(path->eta[k] / eta)) < 1.2) {
      first = vi_min(first, k > 0 ? k - 1 : 0);
      last = vi_min(k + 1, path->count - 1);
    }
  figure->x = (vi_axis){.label = vi_get_hyperparameter_label("eta"), .scale = VI_LOGARITHMIC};
  figure->y.label = "log evidence";
  if (first < last)
    vi_add_layer(figure, (vi_layer){.mark = VI_LINE,
                                    .colour = VI_BLUE,
                                    .count = last + 1 - first,
                                    .x = path->eta + first,
                                    .y = path->log_evidence + first});
  const vi_layer style = {.mark = VI_VERTICAL_RULES, .colour = VI_RED, .label = "the solution's \u03b7"};
  vi_add_single_mark(page, figure, style, eta, 0);
}

static void add_l_curve(vi_page *page, const vi_regularisation_path *path, double eta) {
  vi_figure *figure = vi_add_figure(
      page, "l-curve", VI_HALF_WIDTH,
      "The L-curve of the same model. Left of its corner, a smaller misfit requires a much larger penalty.");
  const double misfit = interpolate_path(path, path->misfit, eta);
  const double penalty = interpolate_path(path, path->penalty, eta);
  size_t first = 0, end = path->count;
  while (first + 2 < end && path->penalty[first] > 300 * penalty)
    first++;
  while (end > first + 2 && path->penalty[end - 1] < penalty / 30)
    end--;
  figure->x = (vi_axis){.label = "misfit \u2016Hx \u2212 d\u2016", .scale = VI_LOGARITHMIC};
  figure->y = (vi_axis){.label = "penalty \u2016Lx\u2016", .scale = VI_LOGARITHMIC};
  vi_add_layer(figure, (vi_layer){.mark = VI_LINE,
                                  .colour = VI_BLUE,
                                  .count = end - first,
                                  .x = path->misfit + first,
                                  .y = path->penalty + first});
  const vi_layer style = {.mark = VI_RINGS, .colour = VI_RED, .label = "the solution's \u03b7"};
  vi_add_single_mark(page, figure, style, misfit, penalty);
}

static void add_picard_plot(vi_page *page, const vi_result_report *report,
                            const vi_regularisation_path *path) {
  const double *indices = vi_create_sequence(page, 1, 1, path->rank);
  vi_figure *figure = vi_add_figure(page, "picard", VI_HALF_WIDTH,
                                    "The Picard plot of the problem in standard form. The data determine the "
                                    "components whose coefficients exceed the noise level.");
  figure->x = (vi_axis){
      .label = "index", .scale = path->rank > 300 ? VI_LOGARITHMIC : VI_LINEAR, .integer_ticks = true};
  figure->y = (vi_axis){.label = "magnitude", .scale = VI_LOGARITHMIC};
  vi_add_layer(figure, (vi_layer){.mark = VI_DOTS,
                                  .colour = VI_GREY,
                                  .label = "data coefficient",
                                  .count = path->rank,
                                  .x = indices,
                                  .y = path->picard_coefficients});
  vi_add_layer(figure, (vi_layer){.mark = VI_LINE,
                                  .colour = VI_BLUE,
                                  .label = "singular value",
                                  .count = path->rank,
                                  .x = indices,
                                  .y = path->singular_values});
  const vi_layer style = {.mark = VI_HORIZONTAL_RULES, .colour = VI_RED, .label = "\u03c3"};
  vi_add_single_mark(page, figure, style, 0, report->result->solution.fit.sigma);
}

/* Returns the centre of part k, when `size` indices are divided into `count` equal parts. */
static size_t get_impulse_index(size_t k, size_t count, size_t size) {
  return (2 * k + 1) * size / (2 * count);
}

static vi_status add_resolution_image(vi_context *cx, vi_page *page, const vi_result_report *report) {
  const vi_info *info = report->info;
  const size_t rows = info->shape[info->axes - 2], cols = info->shape[info->axes - 1];
  const size_t slice = info->axes == 3 ? info->shape[0] / 2 : 0;
  const vi_matrix response = vi_allocate_zero_matrix(page->pool, info->unknown_count, 1);
  VI_TRY(vi_check_allocation(cx, page->pool));
  for (size_t i = 0; i < IMAGE_IMPULSES_PER_AXIS; i++)
    for (size_t j = 0; j < IMAGE_IMPULSES_PER_AXIS; j++) {
      const size_t row = get_impulse_index(i, IMAGE_IMPULSES_PER_AXIS, rows);
      const size_t col = get_impulse_index(j, IMAGE_IMPULSES_PER_AXIS, cols);
      response.values[(slice * rows + row) * cols + col] = 1;
    }
  VI_TRY(vi_apply_resolution(cx, &report->result->solution.fit.posterior, response));
  vi_figure *figure =
      vi_add_image(page, "resolution", "Resolution: the noise-free response to nine unit impulses.",
                   response.values, info->axes, info->shape);
  const double limit = fmax(figure->colour_axis.high, -figure->colour_axis.low);
  figure->colour_axis = (vi_axis){.label = "response", .low = -limit, .high = limit};
  figure->colour_map = VI_DIVERGING;
  return VI_OK;
}

static vi_status add_resolution_plot(vi_context *cx, vi_page *page, const vi_result_report *report) {
  const size_t size = report->info->unknown_count;
  const size_t count = vi_min(CURVE_IMPULSE_COUNT, size);
  const double *coordinates = report->vectors[VI_PLACES];
  const vi_matrix responses = vi_allocate_zero_matrix(page->pool, size, count);
  VI_TRY(vi_check_allocation(cx, page->pool));
  for (size_t k = 0; k < count; k++)
    VI_AT(responses, get_impulse_index(k, count, size), k) = 1;
  VI_TRY(vi_apply_resolution(cx, &report->result->solution.fit.posterior, responses));
  vi_figure *figure =
      vi_add_figure(page, "resolution", VI_HALF_WIDTH,
                    "Resolution: the noise-free response to a unit impulse at each dashed line. "
                    "Finer detail is not resolved.");
  figure->x = vi_choose_plot_axes(page->output->job, report).x;
  figure->y.label = "response";
  for (size_t k = 0; k < count; k++) {
    const vi_colour colour = (vi_colour)k;
    vi_add_single_mark(page, figure, (vi_layer){.mark = VI_VERTICAL_RULES, .colour = colour},
                       coordinates[get_impulse_index(k, count, size)], 0);
    vi_add_layer(figure, (vi_layer){.mark = VI_LINE,
                                    .colour = colour,
                                    .count = size,
                                    .x = coordinates,
                                    .y = vi_get_column(responses, k)});
  }
  return VI_OK;
}

static void add_nu_profile(vi_page *page, const vi_result_report *report) {
  const vi_profile_point *points;
  const size_t count = vi_result_profile(report->result, &points);
  if (count == 0)
    return;
  const size_t stride = sizeof *points / sizeof(double);
  const double *nu = vi_copy_to_page(page, &points->nu, count, stride);
  const double *log_evidence = vi_copy_to_page(page, &points->log_evidence, count, stride);
  vi_figure *figure =
      vi_add_figure(page, "nu-profile", VI_HALF_WIDTH, "The evidence at fixed degrees of freedom.");
  figure->x = (vi_axis){.label = vi_get_hyperparameter_label("nu"), .scale = VI_LOGARITHMIC};
  figure->y.label = "log evidence";
  vi_layer layer = {.mark = VI_LINE, .colour = VI_BLUE, .count = count, .x = nu, .y = log_evidence};
  vi_add_layer(figure, layer);
  layer.mark = VI_DOTS;
  vi_add_layer(figure, layer);
}

static void describe_evidence(vi_page *page, const vi_result_report *report) {
  vi_add_html(page, "<p>");
  vi_add_text(page, "The data determine %.1f effective parameters.", report->info->dof);
  if (isfinite(report->info->log_evidence))
    vi_add_text(page, " The log evidence is %.2f.", report->info->log_evidence);
  vi_add_html(page, "</p><ul>");
  for (size_t k = 0; vi_result_reason(report->result, k); k++)
    vi_add_element(page, "li", vi_result_reason(report->result, k));
  vi_add_html(page, "</ul>");
}

vi_status vi_add_regularisation_section(vi_context *cx, vi_page *page, const vi_result_report *report) {
  const vi_solution *solution = &report->result->solution;
  const double eta = vi_get_hyperparameter_median(report, "eta");
  vi_add_element(page, "h2", isnan(eta) ? "Evidence" : "Evidence and resolution");
  describe_evidence(page, report);
  add_nu_profile(page, report);
  if (isnan(eta))
    return VI_OK;
  const vi_matrix data = {.values = (double *)report->data,
                          .rows = report->info->data_count,
                          .cols = 1,
                          .row_stride = report->data_stride,
                          .col_stride = 1};
  vi_regularisation_path path;
  VI_TRY(
      vi_compute_regularisation_path(cx, page->pool, solution, data, report->vectors[VI_FITTED], eta, &path));
  if (path.count > 1 && !solution->model->prior.ops) {
    add_evidence_plot(page, report, &path, eta);
    add_l_curve(page, &path, eta);
  }
  if (path.rank > 1)
    add_picard_plot(page, report, &path);
  if (report->info->axes > 1)
    return add_resolution_image(cx, page, report);
  return add_resolution_plot(cx, page, report);
}
