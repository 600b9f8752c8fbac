/* The derived quantities of a linear model: sums and ratios, statistics of draws, peaks, and the formulas of
 * --derive. */
#include "api/builder.h"
#include "api/result.h"
#include "assess/peaks.h"
#include "assess/surface_peaks.h"
#include "base/formula.h"
#include <string.h>

/* The summaries, and the values of each in the same posterior draws. */
typedef struct {
  vi_pool *scratch;
  vi_result *result;
  vi_matrix draws;
  vi_summary_list list;
  const double **values; /* for each summary */
} summary_table;

/* An extra coefficient that corrects the scale of x belongs to every sum over x, weighted by the sum's
 * fraction of the total area. */
static vi_status complete_quantity(vi_context *cx, vi_pool *pool, const vi_result *result,
                                   vi_quantity *quantity) {
  const vi_grid *grid = &result->solution.model->grid;
  if (!result->setup->kernel || !result->setup->kernel->has_area_offset || quantity->weights.cols != 1)
    return VI_OK;
  const double *mean = vi_result_mean(result);
  const double fraction =
      vi_dot(quantity->weights.values, mean, grid->size) / vi_dot(grid->width, mean, grid->size);
  quantity->weights = vi_clone_matrix(pool, quantity->weights);
  VI_TRY(vi_check_allocation(cx, pool));
  if (isnormal(fraction))
    quantity->weights.values[grid->size] = fraction;
  return VI_OK;
}

static vi_status summarise_quantity(vi_context *cx, vi_result *result, vi_quantity quantity,
                                    vi_summary *summary) {
  VI_SCRATCH(scratch);
  VI_TRY(complete_quantity(cx, &scratch, result, &quantity));
  return vi_summarise_quantity(cx, &result->solution, result->quantiles, &quantity, summary);
}

vi_status vi_summarise_declared_quantities(vi_context *cx, vi_result *result, vi_summary *summaries) {
  for (size_t k = 0; k < result->setup->quantities.count; k++)
    VI_TRY(summarise_quantity(cx, result, result->setup->quantities.items[k], &summaries[k]));
  return VI_OK;
}

/* Allocates the values of the summary that is appended next. */
static vi_status allocate_values(vi_context *cx, summary_table *table, double **values) {
  *values = vi_allocate_doubles(table->scratch, table->draws.cols);
  table->values =
      vi_reserve_capacity(table->scratch, table->values, table->list.count + 1, sizeof *table->values);
  VI_TRY(vi_check_allocation(cx, table->scratch));
  table->values[table->list.count] = *values;
  return vi_check_allocation(cx, table->list.pool);
}

static vi_status append_quantity(vi_context *cx, summary_table *table, vi_quantity quantity,
                                 vi_summary summary) {
  double *values;
  VI_TRY(allocate_values(cx, table, &values));
  VI_TRY(complete_quantity(cx, table->scratch, table->result, &quantity));
  vi_evaluate_quantity(&quantity, table->draws, values);
  return vi_append_summary(cx, &table->list, summary);
}

static vi_status append_statistic(vi_context *cx, summary_table *table, vi_statistic statistic) {
  double *values;
  VI_TRY(allocate_values(cx, table, &values));
  vi_evaluate_statistic(&statistic, &table->result->solution.model->grid, table->draws, values);
  if (!statistic.evaluate && !statistic.draws)
    return vi_append_summary(cx, &table->list, statistic.summary);
  return vi_append_draws_summary(cx, &table->list, statistic.name, values, table->draws.cols);
}

/* The sd of the grid's coordinate within the peak. */
static double evaluate_peak_width(const vi_statistic *peak, const vi_grid *grid, const double *x) {
  return vi_compute_spread(grid, grid->coordinate, x, peak->first, peak->end);
}

/* An arc of an impedance spectrum has the frequency 1 / (2 pi position) and the capacitance position / area.
 */
static vi_status append_arc(vi_context *cx, summary_table *table, size_t position_index, size_t number) {
  const double *position = table->values[position_index], *area = table->values[position_index + 1];
  for (int is_capacitance = 0; is_capacitance <= 1; is_capacitance++) {
    const char *name = vi_format_string(table->list.pool, "peak%zu_%s", number,
                                        is_capacitance ? "capacitance" : "frequency");
    double *values;
    VI_TRY(allocate_values(cx, table, &values));
    for (size_t k = 0; k < table->draws.cols; k++)
      values[k] = is_capacitance ? position[k] / area[k] : 1 / (2 * M_PI * position[k]);
    VI_TRY(vi_append_draws_summary(cx, &table->list, name, values, table->draws.cols));
  }
  return VI_OK;
}

static vi_status append_quantities(vi_context *cx, summary_table *table, const vi_quantity_list *quantities) {
  for (size_t k = 0; k < quantities->count; k++) {
    vi_summary summary;
    VI_TRY(summarise_quantity(cx, table->result, quantities->items[k], &summary));
    VI_TRY(append_quantity(cx, table, quantities->items[k], summary));
  }
  return VI_OK;
}

static vi_status append_probability(vi_context *cx, summary_table *table, size_t number, double probability) {
  const char *name = vi_format_string(table->list.pool, "peak%zu_probability", number);
  return append_statistic(cx, table,
                          (vi_statistic){.summary = vi_make_point_summary(name, probability, false)});
}

static vi_status append_peak(vi_context *cx, summary_table *table, const vi_peak *peak, size_t number) {
  vi_result *result = table->result;
  vi_pool *pool = table->list.pool;
  vi_quantity_list quantities = {.pool = pool, .unknown_count = table->draws.rows};
  const size_t position_index = table->list.count;
  VI_TRY(vi_add_peak_quantities(cx, &result->solution.model->grid, vi_result_mean(result), peak, number,
                                &quantities));
  VI_TRY(append_quantities(cx, table, &quantities));
  const vi_statistic width = {.name = vi_format_string(pool, "peak%zu_width", number),
                              .evaluate = evaluate_peak_width,
                              .first = peak->first,
                              .end = peak->end};
  VI_TRY(append_statistic(cx, table, width));
  if (result->setup->words.impedance)
    VI_TRY(append_arc(cx, table, position_index, number));
  return append_probability(cx, table, number, peak->probability);
}

static vi_status append_surface_peaks(vi_context *cx, summary_table *table) {
  const vi_setup *setup = table->result->setup;
  vi_pool *pool = table->list.pool;
  vi_surface_peak *peaks;
  size_t count;
  VI_TRY(vi_find_surface_peaks(cx, table->scratch, &setup->model.grid, vi_result_mean(table->result),
                               table->draws, &peaks, &count));
  for (size_t k = 0; k < count; k++) {
    vi_quantity_list quantities = {.pool = table->scratch, .unknown_count = table->draws.rows};
    const char *names[] = {vi_format_string(pool, "peak%zu_area", k + 1),
                           vi_format_string(pool, "peak%zu_position", k + 1),
                           vi_format_string(pool, "peak%zu_position2", k + 1)};
    VI_TRY(vi_check_allocation(cx, pool));
    VI_TRY(vi_add_region_quantities(cx, setup->axes, peaks[k].weights, names, &quantities));
    VI_TRY(append_quantities(cx, table, &quantities));
    VI_TRY(append_probability(cx, table, k + 1, peaks[k].probability));
  }
  return VI_OK;
}

static vi_status append_peaks(vi_context *cx, summary_table *table) {
  vi_peak *peaks;
  size_t count;
  VI_TRY(vi_find_peaks(cx, table->scratch, &table->result->solution.model->grid,
                       vi_result_mean(table->result), table->draws, &peaks, &count));
  for (size_t k = 0; k < count; k++)
    VI_TRY(append_peak(cx, table, &peaks[k], k + 1));
  return VI_OK;
}

/* A peak or a background that this data set does not have is NaN, so that a series does not stop there. */
static vi_status resolve_summary(vi_context *cx, const void *user, const char *name, const double **values,
                                 size_t *stride) {
  static const double MISSING = NAN;
  const summary_table *table = user;
  for (size_t k = 0; k < table->list.count; k++)
    if (strcmp(table->list.items[k].name, name) == 0) {
      *values = table->values[k];
      *stride = 1;
      return VI_OK;
    }
  *values = &MISSING;
  *stride = 0;
  const bool is_optional =
      (table->result->setup->has_peaks && strncmp(name, "peak", 4) == 0) || strcmp(name, "background") == 0;
  return is_optional ? VI_OK : VI_INPUT_ERROR(cx, "%s is not a derived quantity", name);
}

static vi_status append_formulas(vi_context *cx, summary_table *table, const char *text) {
  vi_solution *solution = &table->result->solution;
  const vi_string_list assignments = vi_split_string(table->list.pool, text, ',');
  for (size_t k = 0; k < assignments.count; k++) {
    const char *name, *formula;
    double *values;
    VI_TRY(vi_split_assignment(cx, table->list.pool, "derive", assignments.items[k], &name, &formula));
    for (size_t other = 0; other < table->list.count; other++)
      if (strcmp(table->list.items[other].name, name) == 0)
        return VI_INPUT_ERROR(cx, "--derive names %s, which is already a derived quantity", name);
    VI_TRY(allocate_values(cx, table, &values));
    VI_TRY(vi_prefix_error(
        cx, vi_evaluate_formula_text(cx, formula, resolve_summary, table, table->draws.cols, values),
        "--derive"));
    VI_TRY(vi_append_draws_summary(cx, &table->list, name, values, table->draws.cols));
    if (isnan(table->list.items[table->list.count - 1].mean))
      vi_append_warning(solution->pool, &solution->fit.warnings,
                        "%s is not a finite number in all of the posterior", name);
  }
  return vi_check_allocation(cx, solution->pool);
}

static vi_status fill_table(vi_context *cx, summary_table *table, const vi_summary *declared) {
  vi_result *result = table->result;
  const vi_setup *setup = result->setup;
  const vi_quantity_list *quantities = &setup->quantities;
  if (quantities->statistic_count > 0 || setup->has_peaks || result->options.derive)
    VI_TRY(vi_draw_all_unknowns(cx, table->scratch, &result->solution,
                                (uint64_t)result->options.settings.seed, &table->draws));
  for (size_t k = 0; k < quantities->count; k++)
    VI_TRY(append_quantity(cx, table, quantities->items[k], declared[k]));
  for (size_t k = 0; k < quantities->statistic_count; k++)
    VI_TRY(append_statistic(cx, table, quantities->statistics[k]));
  if (setup->has_peaks)
    VI_TRY(setup->factors ? append_surface_peaks(cx, table) : append_peaks(cx, table));
  if (result->options.derive)
    VI_TRY(append_formulas(cx, table, result->options.derive));
  if (!setup->kernel || !setup->kernel->review_solution)
    return VI_OK;
  return setup->kernel->review_solution(cx, setup->spec,
                                        vi_scan_coordinates(setup->positions, result->info.data_count),
                                        &result->solution, &table->list);
}

vi_status vi_append_linear_summaries(vi_context *cx, vi_result *result) {
  VI_SCRATCH(scratch);
  summary_table table = {.scratch = &scratch,
                         .result = result,
                         .list = {.pool = result->solution.pool, .level = result->options.settings.level}};
  vi_summary *declared = result->derived;
  result->derived = nullptr;
  VI_TRY(fill_table(cx, &table, declared));
  result->derived = table.list.count > 0 ? table.list.items : declared;
  result->derived_count = table.list.count;
  return VI_OK;
}
