/* The convergence section: the iteration's history, or the chains' diagnostics, traces and autocorrelations.
 */
#include "report/sections.h"

#include "stats/rhat_ess.h"
#include <math.h>

/* vi_should_list_variable adds the two worst-mixing variables to the first two limits. */
static constexpr int MAX_TRACED_VARIABLES = 6;
static constexpr int MAX_TABULATED_VARIABLES = 40;
static constexpr int MAX_TRACED_CHAINS = 6;
static constexpr int MAX_TRACED_DRAWS = 1000;
static constexpr int MAX_DOTTED_SWEEPS = 30;

static void add_trace_plot(vi_page *page, const vi_chain_report *chains, size_t variable) {
  const size_t length = chains->info.length;
  const size_t thinning = (length + MAX_TRACED_DRAWS - 1) / MAX_TRACED_DRAWS;
  const size_t count = length / thinning;
  const double *draws = vi_get_column(chains->draws, variable);
  const double *draw_numbers = vi_create_sequence(page, 1, (double)thinning, count);
  double min_draw = INFINITY, max_draw = 0;
  for (size_t i = 0; i < chains->draws.rows; i++) {
    min_draw = fmin(min_draw, draws[i]);
    max_draw = fmax(max_draw, draws[i]);
  }
  const bool is_logarithmic = min_draw > 0 && max_draw > 30 * min_draw;
  vi_figure *figure =
      vi_add_figure(page, vi_format_string(page->pool, "trace-%zu", variable + 1), VI_HALF_WIDTH, nullptr);
  figure->compact = true;
  figure->x = (vi_axis){.label = "draw", .integer_ticks = true};
  figure->y = (vi_axis){.label = chains->diagnoses[variable].name,
                        .scale = is_logarithmic ? VI_LOGARITHMIC : VI_LINEAR};
  for (size_t chain = 0; chain < vi_min(chains->info.count, MAX_TRACED_CHAINS); chain++) {
    const double *thinned = vi_copy_to_page(page, draws + chain * length, count, thinning);
    vi_add_layer(figure, (vi_layer){.mark = VI_THIN_LINE,
                                    .colour = (vi_colour)chain,
                                    .count = count,
                                    .x = draw_numbers,
                                    .y = thinned});
  }
}

static void add_autocorrelation_plot(vi_page *page, const vi_chain_report *chains, size_t variable) {
  const vi_diagnosis *diagnosis = &chains->diagnoses[variable];
  const size_t lag_count = VI_LAGS + 1;
  const double limit = 2 / sqrt((double)chains->draws.rows); /* two standard errors for independent draws */
  const char *name = vi_format_string(page->pool, "autocorrelation-%zu", variable + 1);
  vi_figure *figure = vi_add_figure(page, name, VI_HALF_WIDTH, nullptr);
  figure->compact = true;
  figure->x =
      (vi_axis){.label = vi_format_string(page->pool, "lag in %s", diagnosis->name), .integer_ticks = true};
  figure->y.label = "autocorrelation";
  vi_add_layer(figure, (vi_layer){.mark = VI_VERTICAL_BARS,
                                  .colour = VI_BLUE,
                                  .count = lag_count,
                                  .x = vi_create_sequence(page, 0, 1, lag_count),
                                  .y = vi_create_sequence(page, 0, 0, lag_count),
                                  .end = diagnosis->autocorrelation});
  vi_add_layer(figure, (vi_layer){.mark = VI_HORIZONTAL_RULES,
                                  .colour = VI_GREY,
                                  .count = 2,
                                  .y = vi_create_sequence(page, -limit, 2 * limit, 2)});
}

static void add_diagnostics_table(vi_page *page, const vi_chain_report *chains, size_t listed_count) {
  static const int DECIMALS[VI_CHAIN_STATISTIC_COUNT] = {-5, -3, 3, 0, 0, 0, 2, 2, 0};
  vi_begin_table(page, "|mean|sd|R-hat|bulk ESS|tail ESS|spectral ESS|lag 1|Geweke|stationary");
  for (size_t j = 0, row_count = 0; j < chains->info.variable_count; j++) {
    if (!vi_should_list_variable(chains, j, vi_min(listed_count, MAX_TABULATED_VARIABLES), &row_count))
      continue;
    double statistics[VI_CHAIN_STATISTIC_COUNT];
    vi_get_chain_statistics(&chains->diagnoses[j], chains->info.count, statistics);
    vi_begin_table_row(page, chains->diagnoses[j].name);
    for (size_t k = 0; k < VI_CHAIN_STATISTIC_COUNT; k++)
      vi_add_number_cell(page, statistics[k], DECIMALS[k]);
  }
  vi_end_table(page);
  vi_add_element(
      page, "small",
      "The table includes the variables that mix worst. Geweke is the largest z-score of any chain. "
      "Stationary is the number of chains that pass the Heidelberger-Welch test.");
}

vi_status vi_add_chain_diagnostics(vi_context *cx, vi_page *page, const vi_chain_report *chains,
                                   size_t listed_count) {
  const vi_chain_info *info = &chains->info;
  vi_add_html(page, "<p>");
  vi_add_text(page, "There are %zu chains of %zu draws each. ", info->count, info->length);
  vi_add_text(page, "The largest R-hat is %.3f (required: below %g). ", info->worst.r_hat, VI_MAX_R_HAT);
  vi_add_text(page, "The smallest effective sample size is %.0f (required: at least %d).",
              vi_get_min_ess(info->worst), VI_MIN_ESS);
  vi_add_html(page, "</p>");
  add_diagnostics_table(page, chains, listed_count);
  for (size_t j = 0, traced_count = 0; j < info->variable_count; j++)
    if (vi_should_list_variable(chains, j, vi_min(listed_count, MAX_TRACED_VARIABLES), &traced_count)) {
      add_trace_plot(page, chains, j);
      add_autocorrelation_plot(page, chains, j);
    }
  return vi_check_allocation(cx, page->pool);
}

static void add_history_plots(vi_page *page, const vi_sweep *sweeps, size_t count) {
  const size_t stride = sizeof *sweeps / sizeof(double);
  const struct {
    const char *name;
    vi_axis axis;
    const double *values;
  } series[] = {
      {"sweeps-objective", {.label = "objective"}, &sweeps->objective},
      {"sweeps-sigma", {.label = vi_get_hyperparameter_label("sigma")}, &sweeps->sigma},
      {"sweeps-eta", {.label = vi_get_hyperparameter_label("eta"), .scale = VI_LOGARITHMIC}, &sweeps->eta}};
  const double *sweep_numbers = vi_create_sequence(page, 1, 1, count);
  for (size_t k = 0; k < VI_COUNT(series); k++) {
    const double *values = vi_copy_to_page(page, series[k].values, count, stride);
    vi_figure *figure = vi_add_figure(page, series[k].name, VI_THIRD_WIDTH, nullptr);
    figure->x = (vi_axis){.label = "sweep", .integer_ticks = true};
    figure->y = series[k].axis;
    vi_layer layer = {.mark = VI_LINE, .colour = VI_BLUE, .count = count, .x = sweep_numbers, .y = values};
    vi_add_layer(figure, layer);
    layer.mark = VI_DOTS;
    if (count <= MAX_DOTTED_SWEEPS)
      vi_add_layer(figure, layer);
  }
}

static void describe_check(vi_page *page, const vi_check *check) {
  vi_add_element(
      page, "p",
      vi_format_string(page->pool,
                       "The result was checked against MCMC. The means agree to within %.2f sds, and the "
                       "reported sds are %.2f to %.2f times those of MCMC.",
                       check->gaps.mean, check->gaps.least_sd_ratio, check->gaps.most_sd_ratio));
}

static const char *describe_convergence(vi_page *page, const vi_result_report *report, size_t sweep_count) {
  const vi_info *info = report->info;
  if (!info->converged)
    return "The iteration stopped without converging.";
  if (sweep_count > 1)
    return vi_format_string(page->pool, "The iteration converged in %zu sweeps.", sweep_count);
  const bool is_iterative = info->iterations > 1 || info->names ||
                            report->result->solution.fit.posterior.noise_models || info->sd_error > 0;
  return is_iterative ? "The iteration converged." : "The solution was computed by a direct method.";
}

vi_status vi_add_convergence_section(vi_context *cx, vi_page *page, const vi_result_report *report) {
  const vi_sweep *sweeps;
  const size_t sweep_count = vi_result_history(report->result, &sweeps);
  const vi_check *check = vi_result_check(report->result);
  vi_add_element(page, "h2", "Convergence");
  if (check)
    describe_check(page, check);
  if (report->chains.diagnoses) {
    /* The hyperparameters come first. The unknowns are listed only if they are named parameters. */
    const size_t omitted_count = report->info->names ? 0 : report->result->setup->quantities.unknown_count;
    return vi_add_chain_diagnostics(cx, page, &report->chains,
                                    report->chains.info.variable_count - omitted_count);
  }
  vi_add_element(page, "p", describe_convergence(page, report, sweep_count));
  if (sweep_count > 2)
    add_history_plots(page, sweeps, sweep_count);
  return VI_OK;
}
