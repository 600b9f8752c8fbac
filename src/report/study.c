/* The section of a model comparison or of a sensitivity study. */
#include "report/sections.h"

#include <math.h>

/* Adds an empty forest plot: a labelled row for each variant, and a rule at zero. */
static vi_figure *add_forest_plot(vi_page *page, const char *name, const char *caption,
                                  const vi_variant *variants, size_t count) {
  const char **labels = VI_NEW(page->pool, const char *, count);
  for (size_t k = 0; labels && k < count; k++)
    labels[k] = variants[k].label;
  vi_figure *figure = vi_add_figure(page, name, VI_FULL_WIDTH, caption);
  figure->y =
      (vi_axis){.low = (double)count - 0.4, .high = -0.6, .categories = labels, .category_count = count};
  vi_add_single_mark(page, figure, (vi_layer){.mark = VI_VERTICAL_RULES, .colour = VI_GREY}, 0, 0);
  return figure;
}

/* Plots each model's difference from the best in PSIS-LOO or WAIC, with a bar of one standard error. */
static vi_status add_criterion_layers(vi_context *cx, vi_page *page, vi_figure *figure,
                                      const vi_study_info *study, bool is_loo) {
  const size_t count = study->count;
  double *difference = vi_allocate_doubles(page->pool, count);
  double *lower = vi_allocate_doubles(page->pool, count), *upper = vi_allocate_doubles(page->pool, count);
  const double *y = vi_create_sequence(page, is_loo ? 0.16 : -0.16, 1, count);
  VI_TRY(vi_check_allocation(cx, page->pool));
  for (size_t k = 0; k < count; k++) {
    const vi_criterion *criterion = is_loo ? &study->variants[k].loo : &study->variants[k].waic;
    difference[k] = -fabs(criterion->gap);
    lower[k] = difference[k] - criterion->gap_error;
    upper[k] = difference[k] + criterion->gap_error;
  }
  const vi_colour colour = is_loo ? VI_RED : VI_BLUE;
  vi_add_layer(
      figure,
      (vi_layer){
          .mark = VI_HORIZONTAL_BARS, .colour = colour, .count = count, .x = lower, .y = y, .end = upper});
  vi_add_layer(figure, (vi_layer){.mark = VI_DOTS,
                                  .colour = colour,
                                  .label = is_loo ? "PSIS-LOO" : "WAIC",
                                  .count = count,
                                  .x = difference,
                                  .y = y});
  return VI_OK;
}

static vi_status add_comparison(vi_context *cx, vi_page *page, const vi_study_info *study) {
  vi_figure *figure = add_forest_plot(
      page, "comparison",
      "Each model's difference from the best in predictive accuracy, with its standard error.",
      study->variants, study->count);
  figure->x.label = "log predictive density, relative to the best";
  VI_TRY(add_criterion_layers(cx, page, figure, study, false));
  VI_TRY(add_criterion_layers(cx, page, figure, study, true));
  vi_begin_table(page, "|WAIC|\u0394|se|parameters|LOO|\u0394|se|high Pareto k|\u0394 log evidence");
  for (const vi_variant *variant = study->variants; variant < study->variants + study->count; variant++) {
    const vi_criterion *waic = &variant->waic, *loo = &variant->loo;
    const double criteria[] = {waic->value, waic->gap, waic->gap_error, waic->parameters,
                               loo->value,  loo->gap,  loo->gap_error};
    vi_begin_table_row(page, variant->label);
    for (size_t k = 0; k < VI_COUNT(criteria); k++)
      vi_add_number_cell(page, criteria[k], 1);
    vi_add_number_cell(page, (double)variant->doubtful_count, 0);
    vi_add_number_cell(page, variant->evidence_gap, 1);
  }
  vi_end_table(page);
  return VI_OK;
}

static void add_sensitivity(vi_page *page, const vi_variant *variants, size_t count) {
  const size_t stride = sizeof *variants / sizeof(double);
  const double *y = vi_create_sequence(page, 0, 1, count);
  const double *mean_shifts = vi_copy_to_page(page, &variants->gaps.mean, count, stride);
  const double *interval_shifts = vi_copy_to_page(page, &variants->gaps.interval, count, stride);
  vi_figure *figure =
      add_forest_plot(page, "sensitivity",
                      "The largest shift of any unknown, in sds of the baseline solution.", variants, count);
  figure->x.label = "shift (sd)";
  vi_add_layer(figure, (vi_layer){.mark = VI_HORIZONTAL_BARS,
                                  .colour = VI_BLUE,
                                  .count = count,
                                  .x = vi_create_sequence(page, 0, 0, count),
                                  .y = y,
                                  .end = mean_shifts});
  vi_add_layer(figure, (vi_layer){.mark = VI_DOTS,
                                  .colour = VI_BLUE,
                                  .label = "of the mean",
                                  .count = count,
                                  .x = mean_shifts,
                                  .y = y});
  vi_add_layer(figure, (vi_layer){.mark = VI_RINGS,
                                  .colour = VI_RED,
                                  .label = "of an interval endpoint",
                                  .count = count,
                                  .x = interval_shifts,
                                  .y = y});
  vi_begin_table(page, "|mean|at unknown|interval|min sd ratio|max sd ratio|derived|quantity");
  for (const vi_variant *variant = variants; variant < variants + count; variant++) {
    vi_begin_table_row(page, variant->label);
    vi_add_number_cell(page, variant->gaps.mean, 2);
    vi_add_number_cell(page, (double)variant->gaps.unknown + 1, 0);
    vi_add_number_cell(page, variant->gaps.interval, 2);
    vi_add_number_cell(page, variant->gaps.least_sd_ratio, 2);
    vi_add_number_cell(page, variant->gaps.most_sd_ratio, 2);
    vi_add_number_cell(page, variant->derived_gap, 2);
    vi_add_element(page, "td", variant->derived_name ? variant->derived_name : "");
  }
  vi_end_table(page);
}

vi_status vi_add_study_section(vi_context *cx, vi_page *page, const vi_result_report *reports,
                               const vi_study_info *study) {
  const bool is_comparison = page->output->kind == VI_COMPARING;
  vi_add_element(page, "h2", is_comparison ? "Comparison" : "Sensitivity");
  if (is_comparison)
    VI_TRY(add_comparison(cx, page, study));
  else if (study->count > 1) /* Variant 0 is the baseline. */
    add_sensitivity(page, study->variants + 1, study->count - 1);
  VI_TRY(vi_add_solution_overlay(cx, page, reports, study->count, true));
  vi_add_html(page, "<p>");
  if (is_comparison)
    vi_add_text(page, "The sections below are for the chosen model: %s.",
                study->variants[study->choice].label);
  else
    vi_add_text(page, "The sections below are for the baseline: the problem as it was given.");
  vi_add_html(page, "</p>");
  return VI_OK;
}
