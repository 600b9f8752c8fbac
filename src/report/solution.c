/* The solution's figures, and the table of estimates. */
#include "report/sections.h"

#include <math.h>

static constexpr int MAX_LISTED_UNKNOWNS = 12;
static constexpr int MAX_LISTED_QUANTITIES = 200;
static constexpr int DENSITY_DRAW_COUNT = 4000;
static constexpr int MAX_OVERLAID_CURVES = 8;
static constexpr size_t PLOTTED_DRAW_COUNT = 6;
static constexpr int MAX_DISCRETE_UNKNOWNS = 30;

/* True for a few unknowns with no grid and no coupling by the prior. They are drawn as points with error
 * bars, not as a curve. */
static bool has_discrete_unknowns(const vi_result_report *report) {
  const vi_model *model = report->result->solution.model;
  const vi_penalty *penalty = &model->prior.penalty;
  if (model->grid.position || report->info->unknown_count > MAX_DISCRETE_UNKNOWNS)
    return false;
  if (penalty->rank == 0)
    return true;
  return model->prior.differences ? model->prior.differences->order == 0 : !vi_has_penalty_inverse(penalty);
}

static bool has_few_named_parameters(const vi_result_report *report) {
  return report->info->names && report->info->unknown_count <= MAX_LISTED_UNKNOWNS;
}

/* Plots one value for each unknown against the grid coordinates. */
static vi_layer create_grid_layer(const vi_result_report *report, vi_mark_kind mark, vi_colour colour,
                                  const char *label, const double *values) {
  return (vi_layer){.mark = mark,
                    .colour = colour,
                    .label = label,
                    .count = report->info->unknown_count,
                    .x = report->vectors[VI_PLACES],
                    .y = values};
}

static vi_figure *add_solution_figure(vi_page *page, const vi_result_report *report, const char *name,
                                      const char *caption, bool with_interval) {
  const vi_plot_axes axes = vi_choose_plot_axes(page->output->job, report);
  vi_figure *figure = vi_add_figure(page, name, VI_FULL_WIDTH, caption);
  figure->x = axes.x;
  figure->y = axes.solution;
  if (with_interval) {
    const vi_mark_kind mark = has_discrete_unknowns(report) ? VI_VERTICAL_BARS : VI_BAND;
    vi_layer interval = create_grid_layer(report, mark, VI_BLUE, vi_format_interval_label(page, report),
                                          report->vectors[VI_LOWER]);
    interval.end = report->vectors[VI_UPPER];
    vi_add_layer(figure, interval);
  }
  return figure;
}

static void add_solution_plot(vi_page *page, const vi_result_report *report) {
  const double *truth = page->output->job->truth;
  const bool is_discrete = has_discrete_unknowns(report);
  const vi_mark_kind mean_mark = is_discrete ? VI_DOTS : VI_LINE;
  const vi_mark_kind truth_mark = is_discrete ? VI_RINGS : VI_DASHED_LINE;
  vi_figure *figure = add_solution_figure(
      page, report, "solution", "The solution. The intervals are pointwise, not simultaneous.", true);
  vi_add_layer(figure, create_grid_layer(report, mean_mark, VI_BLUE, "mean", report->vectors[VI_MEAN]));
  if (truth)
    vi_add_layer(figure, create_grid_layer(report, truth_mark, VI_BLACK, "truth", truth));
  vi_annotate_solution_figure(page, report, figure);
}

/* A mixture's draws show the shapes that its mean averages, such as an edge at several positions. */
static vi_status add_draws_plot(vi_context *cx, vi_page *page, const vi_result_report *report) {
  const vi_matrix draws = vi_allocate_matrix(page->pool, report->info->unknown_count, PLOTTED_DRAW_COUNT);
  VI_TRY(vi_check_allocation(cx, page->pool));
  VI_TRY(vi_result_draws(report->result, draws.cols, 1, draws.values, cx->error));
  const char *caption = "Draws from the posterior. Each fits the data, so a feature that only some have is "
                        "not established.";
  vi_figure *figure = add_solution_figure(page, report, "draws", caption, false);
  for (size_t k = 0; k < draws.cols; k++)
    vi_add_layer(figure, create_grid_layer(report, VI_LINE, (vi_colour)k, nullptr, vi_get_column(draws, k)));
  return VI_OK;
}

static void add_solution_images(vi_page *page, const vi_result_report *report) {
  const vi_info *info = report->info;
  const double *truth = page->output->job->truth;
  vi_figure *mean_figure = vi_add_image(page, "solution", "The solution's mean.", report->vectors[VI_MEAN],
                                        info->axes, info->shape);
  mean_figure->colour_axis.label = vi_choose_plot_axes(page->output->job, report).solution.label;
  vi_figure *sd_figure =
      vi_add_image(page, "sd", "Its standard deviation.", report->vectors[VI_SD], info->axes, info->shape);
  sd_figure->colour_axis.label = "sd";
  if (truth) {
    vi_figure *truth_figure =
        vi_add_image(page, "truth", "The truth, on the mean's colour scale.", truth, info->axes, info->shape);
    truth_figure->colour_axis = mean_figure->colour_axis;
  }
}

static vi_summary summarise_unknown(vi_page *page, const vi_result_report *report, size_t index) {
  const char *const *names = report->info->names;
  return (vi_summary){.name = names ? names[index] : vi_format_string(page->pool, "x%zu", index + 1),
                      .mean = report->vectors[VI_MEAN][index],
                      .sd = report->vectors[VI_SD][index],
                      .lower = report->vectors[VI_LOWER][index],
                      .median = NAN,
                      .upper = report->vectors[VI_UPPER][index]};
}

static vi_status add_parameter_densities(vi_context *cx, vi_page *page, const vi_result_report *report) {
  const size_t count = report->info->unknown_count;
  const double *truth = page->output->job->truth;
  const vi_layer truth_style = {.mark = VI_VERTICAL_RULES, .colour = VI_BLACK, .label = "truth"};
  const vi_matrix draws = vi_allocate_matrix(page->pool, count, DENSITY_DRAW_COUNT);
  VI_TRY(vi_check_allocation(cx, page->pool));
  VI_TRY(vi_result_draws(report->result, DENSITY_DRAW_COUNT, 1, draws.values, cx->error));
  for (size_t j = 0; j < count; j++) {
    const vi_summary summary = summarise_unknown(page, report, j);
    const double *samples = vi_copy_to_page(page, draws.values + j, DENSITY_DRAW_COUNT, count);
    const char *name = vi_format_string(page->pool, "parameter-%zu", j + 1);
    const size_t item_index = page->item_count;
    VI_TRY(vi_check_allocation(cx, page->pool));
    VI_TRY(vi_add_density(cx, page, name, &summary, samples, nullptr, DENSITY_DRAW_COUNT));
    if (truth && page->item_count > item_index) /* A degenerate interval adds no figure. */
      vi_add_single_mark(page, page->items[item_index].figure, truth_style, truth[j], 0);
  }
  vi_add_element(page, "small", "Each parameter's posterior density, with its interval shaded.");
  return VI_OK;
}

vi_status vi_add_solution_section(vi_context *cx, vi_page *page, const vi_result_report *report) {
  vi_add_element(page, "h2", "Solution");
  if (has_few_named_parameters(report))
    return add_parameter_densities(cx, page, report);
  if (report->result->setup->axes[0].position)
    return vi_add_contour_map(cx, page, report);
  if (report->info->axes > 1)
    add_solution_images(page, report);
  else
    add_solution_plot(page, report);
  if (!isnan(report->relative_error))
    vi_add_element(
        page, "p",
        vi_format_string(page->pool, "The mean's relative error is %.3g.", report->relative_error));
  const bool is_mixture = report->result->solution.compression && !has_discrete_unknowns(report);
  return is_mixture ? add_draws_plot(cx, page, report) : VI_OK;
}

/* Adds a cell in scientific notation whose last digit stands for about 10^last_digit. */
static void add_scientific_cell(vi_page *page, double value, double last_digit) {
  const int decimals = (int)fmin(fmax(floor(log10(fabs(value))) - last_digit, 1), 12);
  vi_add_element(page, "td",
                 vi_format_string(page->pool, "%s%.*e", value < 0 ? "\u2212" : "", decimals, fabs(value)));
}

/* Rounds every value at the second significant digit of the sd. */
static void add_estimate_row(vi_page *page, const char *name, const vi_summary *summary) {
  const double values[] = {summary->mean, summary->sd, summary->lower, summary->upper};
  const double magnitude = fmax(fabs(summary->mean), fmax(fabs(summary->lower), fabs(summary->upper)));
  const bool has_sd = summary->sd > 0 && isfinite(summary->sd);
  const double last_digit = floor(log10(fmin(summary->sd, fabs(summary->upper - summary->lower)))) - 1;
  const bool is_fixed_point = has_sd && magnitude < 1e5 && magnitude > 1e-3 && last_digit > -9;
  vi_begin_table_row(page, name);
  for (size_t k = 0; k < VI_COUNT(values); k++)
    if (is_fixed_point)
      vi_add_number_cell(page, values[k], (int)fmax(-last_digit, 0));
    else if (has_sd && isnormal(values[k]))
      add_scientific_cell(page, values[k], last_digit);
    else
      vi_add_number_cell(page, values[k], -5);
}

vi_status vi_add_estimates_table(vi_context *, vi_page *page, const vi_result_report *report) {
  const size_t unknown_count = report->info->unknown_count;
  const bool lists_unknowns = unknown_count <= MAX_LISTED_UNKNOWNS || report->result->options.model;
  const double tail_percent = 50 * (1 - report->info->level);
  vi_begin_table(page, vi_format_string(page->pool, "|mean|sd|%g%%|%g%%", tail_percent, 100 - tail_percent));
  for (size_t j = 0; lists_unknowns && j < unknown_count; j++) {
    const vi_summary summary = summarise_unknown(page, report, j);
    add_estimate_row(page, summary.name, &summary);
  }
  for (size_t k = 0; k < vi_min(report->derived_count, MAX_LISTED_QUANTITIES); k++)
    add_estimate_row(page, vi_label_quantity(page, report, report->derived[k].name), &report->derived[k]);
  for (size_t k = vi_get_first_listed_hyperparameter(report); k < report->hyperparameter_count; k++)
    add_estimate_row(page, vi_get_hyperparameter_label(report->hyperparameters[k].name),
                     &report->hyperparameters[k]);
  vi_end_table(page);
  return VI_OK;
}

/* Counts the variants, other than the first, whose mean shifts more than that of variant `index`. */
static size_t count_larger_shifts(const vi_result_report *reports, size_t count, size_t index) {
  size_t larger_count = 0;
  for (size_t k = 1; k < count; k++)
    larger_count += reports[k].variant->gaps.mean > reports[index].variant->gaps.mean;
  return larger_count;
}

vi_status vi_add_solution_overlay(vi_context *, vi_page *page, const vi_result_report *reports, size_t count,
                                  bool with_interval) {
  if (reports->info->axes > 1 || has_few_named_parameters(reports))
    return VI_OK;
  const char *caption = with_interval ? "Each model's mean, and the first model's interval."
                                      : "The mean of each data set's solution.";
  if (count > MAX_OVERLAID_CURVES)
    caption =
        vi_format_string(page->pool, "The means of %d of the %zu solutions.", MAX_OVERLAID_CURVES, count);
  vi_figure *figure = add_solution_figure(page, reports, "solutions", caption, with_interval);
  for (size_t k = 0, curve_count = 0; k < count && curve_count < MAX_OVERLAID_CURVES; k++) {
    const vi_result_report *report = &reports[k];
    const bool is_alternative = with_interval && k > 0;
    if (is_alternative && count_larger_shifts(reports, count, k) >= MAX_OVERLAID_CURVES - 1)
      continue;
    const char *label = report->variant ? report->variant->label : report->set_name;
    vi_add_layer(figure, create_grid_layer(report, is_alternative ? VI_DASHED_LINE : VI_LINE,
                                           (vi_colour)curve_count, label, report->vectors[VI_MEAN]));
    curve_count++;
  }
  return VI_OK;
}
