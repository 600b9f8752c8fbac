/* What a report adds for a kernel: units, the numbers of the peaks, and the model's equation. */
#include "report/sections.h"

#include "kernels/kernel.h"
#include <math.h>
#include <string.h>

static constexpr size_t MAX_MARKED_PEAKS = 20;
/* A peak with a lower probability shows it in its label. */
static constexpr double MIN_CERTAIN_PROBABILITY = 0.95;

const char *vi_append_unit(vi_page *page, const char *label, vi_unit unit) {
  return *unit.text ? vi_format_string(page->pool, "%s (%s)", label, unit.text) : label;
}

const char *vi_label_quantity(vi_page *page, const vi_result_report *report, const char *name) {
  return vi_append_unit(page, name, vi_get_quantity_unit(report, name));
}

/* The top of the interval band at the nodes near the position. */
static double get_mark_height(const vi_result_report *report, double position) {
  const double *x = report->vectors[VI_PLACES];
  const size_t count = report->info->unknown_count, radius = count / 40 + 1;
  size_t nearest = 0;
  for (size_t j = 1; j < count; j++)
    nearest = fabs(x[j] - position) < fabs(x[nearest] - position) ? j : nearest;
  double height = NAN;
  for (size_t j = nearest - vi_min(nearest, radius); j < vi_min(nearest + radius + 1, count); j++)
    height = fmax(height, fmax(report->vectors[VI_UPPER][j], report->vectors[VI_MEAN][j]));
  return height;
}

void vi_annotate_solution_figure(vi_page *page, const vi_result_report *report, vi_figure *figure) {
  if (!report->result->options.x_label && !strchr(figure->x.label, '('))
    figure->x.label = vi_append_unit(page, figure->x.label, vi_get_quantity_unit(report, "x"));
  double *x = vi_allocate_doubles(page->pool, MAX_MARKED_PEAKS),
         *y = vi_allocate_doubles(page->pool, MAX_MARKED_PEAKS);
  const char **texts = VI_NEW(page->pool, const char *, MAX_MARKED_PEAKS);
  size_t count = 0;
  for (size_t k = 0; x && y && texts && k < report->derived_count && count < MAX_MARKED_PEAKS; k++) {
    const char *suffix;
    const size_t number = vi_parse_peak_number(report->derived[k].name, &suffix);
    if (number == 0 || strcmp(suffix, "_position") != 0)
      continue;
    char name[48];
    snprintf(name, sizeof name, "peak%zu_probability", number);
    const double probability = vi_find_quantity(report, name).mean;
    x[count] = report->derived[k].mean;
    y[count] = get_mark_height(report, x[count]);
    texts[count++] = probability < MIN_CERTAIN_PROBABILITY
                         ? vi_format_string(page->pool, "%zu (P = %.2f)", number, probability)
                         : vi_format_string(page->pool, "%zu", number);
  }
  vi_layer layer = {
      .mark = VI_DOTS, .colour = VI_RED, .label = "peaks", .count = count, .x = x, .y = y, .texts = texts};
  vi_add_layer(figure, layer);
  const double reliable_distance = vi_find_quantity(report, "reliable_distance").mean;
  const vi_layer limit = {.mark = VI_VERTICAL_RULES,
                          .colour = VI_BLACK,
                          .label = "largest reliable distance",
                          .no_autoscale = true};
  if (!isnan(reliable_distance))
    vi_add_single_mark(page, figure, limit, reliable_distance, 0);
}

void vi_describe_kernel_model(vi_page *page, const vi_result_report *report) {
  const vi_kernel *kernel = report->result->setup->kernel;
  const vi_header_values *settings = &report->part->settings;
  if (kernel && kernel->equation)
    vi_add_text(page, "The kernel's equation is %s. ", kernel->equation);
  for (size_t k = 0; k < settings->count; k++) {
    const vi_header_value *setting = &settings->values[k];
    vi_add_text(page, "%s%s %g%s%s%s", k ? ", " : "The file's header gave the ", setting->option,
                setting->value, *setting->unit ? " " : "", setting->unit,
                k + 1 == settings->count ? ". " : "");
  }
  if (page->output->job->set_weight > 0)
    vi_add_text(page,
                "The data were first smoothed across the series, with a penalty on their second differences "
                "whose weight, %.3g, "
                "was inferred from the marginal likelihood. ",
                page->output->job->set_weight);
}
