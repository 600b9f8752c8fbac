/* The short summary that a command prints. */
#include "io/write.h"

#include "api/result.h"
#include "base/text.h"
#include <math.h>
#include <string.h>

static constexpr int MAX_LISTED_UNKNOWNS = 12;
static constexpr int MAX_LISTED_SETS = 20;
static constexpr int MAX_LISTED_ROWS = 30;
static constexpr int MAX_LISTED_FILES = 8;
static constexpr int MAX_DETAILED_SETS = 4;
static constexpr int MAX_TABLE_COLUMNS = 4;
static constexpr size_t MAX_LISTED_SERIES_WARNINGS = 40;

static void print_settings(const vi_header_values *settings, FILE *stream) {
  for (size_t k = 0; k < settings->count; k++) {
    const vi_header_value *setting = &settings->values[k];
    fprintf(stream, "%s%s %g%s%s", k ? ", " : "Header   ", setting->option, setting->value,
            *setting->unit ? " " : "", setting->unit);
  }
  if (settings->count > 0)
    fputc('\n', stream);
}

/* `parts` are those of one file. */
static void print_file(const vi_part *parts, size_t count, FILE *stream) {
  const vi_table *table = parts->table;
  fprintf(stream, "Read     %s", table->path);
  for (const vi_table *companion = table->companion; companion; companion = companion->companion)
    fprintf(stream, " with %s", companion->path);
  fputs(": ", stream);
  if (table->block_count > 1)
    fprintf(stream, "block %zu of %zu, ", table->block, table->block_count);
  if (table->origins)
    fprintf(stream, "lines %zu to %zu, ", table->origins[0].line,
            table->origins[table->values.rows - 1].line);
  fprintf(stream, "%zu rows; %s", table->values.rows, parts->columns.description);
  if (parts->settings.t_unit)
    fprintf(stream, "; t in %s", parts->settings.t_unit);
  size_t used_row_count = 0;
  for (const vi_part *part = parts; part < parts + count; part++)
    used_row_count += part->columns.data.rows / (part->is_stacked ? 2 : 1);
  if (used_row_count < table->values.rows)
    fprintf(stream, "; --where drops %zu rows", table->values.rows - used_row_count);
  if (count == 1 && !isnan(parts->phase))
    fprintf(stream, "; turned by %.1f degrees onto the real axis", -parts->phase * 180 / M_PI);
  fputc('\n', stream);
  print_settings(&parts->settings, stream);
}

static void print_source(const vi_output *output, FILE *stream) {
  const vi_job *job = output->job;
  if (!job->table) {
    fprintf(stream, "Demo     %s, noise level %g, seed %.0f\n", job->demo, job->problem->options.noise_level,
            job->problem->options.settings.seed);
    return;
  }
  const bool lists_one_file = job->selected_result && job->file_count > 1;
  size_t file_count = 0;
  for (size_t first = 0, end; first < job->part_count; first = end) {
    const vi_table *table = job->parts[first].table;
    for (end = first + 1; end < job->part_count && job->parts[end].table == table;)
      end++;
    if (table && (!lists_one_file || table == output->reports->part->table) &&
        file_count++ < MAX_LISTED_FILES)
      print_file(&job->parts[first], end - first, stream);
  }
  if (file_count > MAX_LISTED_FILES)
    fprintf(stream, "Read     %zu more files\n", file_count - MAX_LISTED_FILES);
}

static void print_model(const vi_job *job, const vi_result_report *report, FILE *stream) {
  const vi_info *info = report->info;
  const vi_grid *grid = &report->result->solution.model->grid;
  const char *kernel = job->problem->options.kernel;
  fprintf(stream, "Model    %zu data, %zu unknowns", info->data_count, info->unknown_count);
  if (grid->position)
    fprintf(stream, " on the grid %s%g:%g:%zu", grid->is_logarithmic ? "log:" : "",
            report->vectors[VI_PLACES][0], report->vectors[VI_PLACES][info->unknown_count - 1],
            info->unknown_count);
  if (report->result->solution.model->convolved)
    for (size_t axis = 0; axis < info->axes; axis++)
      fprintf(stream, axis ? "x%zu" : "; a convolution on %zu", info->shape[axis]);
  fprintf(stream, "%s%s; prior %s%s\n", kernel ? "; kernel " : "", kernel ? kernel : "", info->prior,
          report->result->solution.model->bounds.low ? "; bounded" : "");
}

static void print_cells(const vi_summary *summary, FILE *stream) {
  const double values[] = {summary->mean, summary->sd, summary->lower, summary->upper};
  fprintf(stream, "  %-17s", summary->name);
  for (size_t k = 0; k < VI_COUNT(values); k++)
    if (isnan(values[k]))
      fprintf(stream, " %12s", "-");
    else
      fprintf(stream, " %12.*g", k == 1 ? 3 : vi_count_required_digits(values[k], summary->sd, 6), values[k]);
}

static void print_row(const vi_summary *summary, FILE *stream) {
  print_cells(summary, stream);
  fputc('\n', stream);
}

static void print_estimates(const vi_result_report *report, FILE *stream) {
  const double *const *vectors = report->vectors;
  const char *const *names = report->info->names;
  const bool lists_unknowns =
      report->info->unknown_count <= MAX_LISTED_UNKNOWNS || report->result->options.model;
  fprintf(stream, "\n  %-17s %12s %12s %15g%% interval\n", "", "mean", "sd", 100 * report->info->level);
  for (size_t j = 0; j < report->info->unknown_count && lists_unknowns; j++) {
    char name[32];
    snprintf(name, sizeof name, "x%zu", j + 1);
    print_row(&(vi_summary){.name = names ? names[j] : name,
                            .mean = vectors[VI_MEAN][j],
                            .sd = vectors[VI_SD][j],
                            .lower = vectors[VI_LOWER][j],
                            .upper = vectors[VI_UPPER][j]},
              stream);
  }
  for (size_t k = 0; k < report->derived_count; k++) {
    const vi_unit unit = vi_get_quantity_unit(report, report->derived[k].name);
    print_cells(&report->derived[k], stream);
    fprintf(stream, "%s%s\n", *unit.text ? "  " : "", unit.text);
  }
  for (size_t k = vi_get_first_listed_hyperparameter(report); k < report->hyperparameter_count; k++)
    print_row(&report->hyperparameters[k], stream);
}

/* True if the first variant of the report's study has the same warning. */
static bool is_repeated(const vi_output *output, const vi_result_report *report, const char *warning) {
  const vi_result_report *first = report;
  while (first > output->reports && first[-1].set == report->set)
    first--;
  for (size_t k = 0; first < report && vi_result_warning(first->result, k); k++)
    if (strcmp(vi_result_warning(first->result, k), warning) == 0)
      return true;
  return false;
}

static void print_warning(const vi_result_report *report, const char *model, const char *prefix,
                          const char *warning, FILE *stream) {
  const char *set = report ? report->set_name : nullptr;
  fprintf(stream, "%s%s%s%s%s%s\n", prefix, set ? set : "", set ? ": " : "", model ? model : "",
          model ? ": " : "", warning);
}

void vi_print_warnings(const vi_output *output, const char *prefix, FILE *stream) {
  const char *warning;
  for (size_t k = 0; k < output->job->warnings.count; k++)
    print_warning(nullptr, nullptr, prefix, output->job->warnings.items[k], stream);
  for (const vi_result_report *report = output->reports; report < output->reports + output->count; report++) {
    const vi_study_info *study =
        report->variant ? vi_study_findings(output->job->studies[report->set]) : nullptr;
    for (size_t k = 0; study && report->variant == study->variants && k < study->warning_count; k++)
      print_warning(report, nullptr, prefix, study->warnings[k], stream);
    for (size_t k = 0; (warning = vi_result_warning(report->result, k)); k++)
      if (!is_repeated(output, report, warning))
        print_warning(report, report->variant ? report->variant->label : nullptr, prefix, warning, stream);
  }
}

vi_status vi_write_warnings(vi_context *, const vi_output *output, FILE *stream) {
  vi_print_warnings(output, "varinv: warning: ", stream);
  return VI_OK;
}

static void print_check(const vi_check *check, FILE *stream) {
  const vi_mixing worst = vi_result_chains(check->sampled)->worst;
  fprintf(
      stream,
      "Check    the sampler's means are within %.2f sds, at worst for unknown %zu; the sds are %.2f to %.2f "
      "times its own (R-hat %.3f, ESS %.0f)\n",
      check->gaps.mean, check->gaps.unknown + 1, check->gaps.least_sd_ratio, check->gaps.most_sd_ratio,
      worst.r_hat, fmin(worst.bulk_ess, worst.tail_ess));
}

static void print_outliers(const vi_result_report *report, FILE *stream) {
  for (size_t k = 0; k < vi_min(report->outlier_count, MAX_LISTED_ROWS); k++)
    fprintf(stream, k ? ", %zu" : "Outliers rows %zu", report->outliers[k]);
  if (report->outlier_count > MAX_LISTED_ROWS)
    fprintf(stream, ", and %zu more", report->outlier_count - MAX_LISTED_ROWS);
  if (report->outlier_count > 0)
    fputc('\n', stream);
}

static void print_verdict(const vi_verdict *verdict, FILE *stream) {
  size_t failed_count = 0;
  fprintf(stream, "Verdict  %s", verdict->name);
  for (size_t k = 0; k < verdict->check_count; k++)
    if (!verdict->checks[k].passed)
      fprintf(stream, "%s %s", failed_count++ ? "," : "; failed checks:", verdict->checks[k].name);
  if (failed_count == 0 && verdict->check_count > 0)
    fputs("; the residuals pass all checks", stream);
  fprintf(stream, "%s%s\n", verdict->caveat ? "; " : "", verdict->caveat ? verdict->caveat : "");
}

static void print_correlations(const vi_result_report *report, FILE *stream) {
  const double *correlation = report->result->parameter_correlation;
  const size_t size = report->info->unknown_count;
  if (!correlation || !report->info->names || size < 2 || size > MAX_LISTED_UNKNOWNS)
    return;
  fprintf(stream, "\n  %-17s", "correlation");
  for (size_t j = 0; j + 1 < size; j++)
    fprintf(stream, " %9s", report->info->names[j]);
  for (size_t i = 1; i < size; i++) {
    fprintf(stream, "\n  %-17s", report->info->names[i]);
    for (size_t j = 0; j < i; j++)
      fprintf(stream, " %9.3f", correlation[i * size + j]);
  }
  fputc('\n', stream);
}

/* Prints at most MAX_LISTED_UNKNOWNS points, evenly spaced. */
static void print_prediction(const vi_prediction *prediction, FILE *stream) {
  const size_t count = vi_min(prediction->points.rows, MAX_LISTED_UNKNOWNS);
  fputc('\n', stream);
  for (size_t k = 0; k < count; k++) {
    const size_t i = k * (prediction->points.rows - 1) / vi_max(count - 1, 1);
    char name[200] = "";
    for (size_t v = 0; v < prediction->points.cols; v++)
      vi_append_formatted(name, sizeof name, "%s%s=%.4g", v ? "," : "", prediction->names[v],
                          VI_AT(prediction->points, i, v));
    vi_summary labelled = prediction->values[i];
    labelled.name = name;
    print_row(&labelled, stream);
  }
}

static void print_profile(const vi_result_report *report, FILE *stream) {
  const vi_profile_point *points;
  for (size_t k = 0, count = vi_result_profile(report->result, &points); k < count; k++)
    fprintf(stream, "%s  %-14g %12.2f\n", k ? "" : "\n  fixed nu       log evidence\n", points[k].nu,
            points[k].log_evidence);
}

void vi_print_method(const vi_result_report *report, FILE *stream) {
  const vi_info *info = report->info;
  if (report->set_name)
    fprintf(stream, "\nSet      %s\n", report->set_name);
  fprintf(stream, "Method   %s with %s%s%s noise, on the %s engine%s\n", info->method,
          info->correlated ? "correlated " : "", report->result->options.settings.log_errors ? "log-" : "",
          info->noise, info->engine, info->converged ? "" : "; not converged");
  for (size_t k = 0; vi_result_reason(report->result, k); k++)
    fprintf(stream, "Choice   %s\n", vi_result_reason(report->result, k));
  if (vi_result_check(report->result))
    print_check(vi_result_check(report->result), stream);
}

static void print_result(const vi_result_report *report, FILE *stream) {
  const vi_info *info = report->info;
  if (vi_result_failure(report->result))
    return;
  vi_print_method(report, stream);
  if (report->chains.diagnoses)
    vi_print_chains(&report->chains, stream);
  fprintf(stream, "Fit      %.1f degrees of freedom", info->dof);
  if (isfinite(info->log_evidence))
    fprintf(stream, "; log evidence %.2f", info->log_evidence);
  if (info->names)
    fprintf(stream, "; %zu runs of the model", info->forward_solves);
  if (!isnan(report->relative_error))
    fprintf(stream, "; relative error %.4f", report->relative_error);
  fputc('\n', stream);
  print_outliers(report, stream);
  print_verdict(report->verdict, stream);
  print_estimates(report, stream);
  print_correlations(report, stream);
  if (vi_result_prediction(report->result))
    print_prediction(vi_result_prediction(report->result), stream);
  if (report->chains.diagnoses)
    vi_print_diagnostics(&report->chains,
                         report->chains.info.variable_count - report->result->setup->quantities.unknown_count,
                         false, stream);
  print_profile(report, stream);
}

void vi_print_problem(const vi_output *output, FILE *stream) {
  print_source(output, stream);
  print_model(output->job, vi_get_first_solved_report(output), stream);
}

static void print_series_row(const vi_result_report *report, const char *const *names, size_t count,
                             int width, FILE *stream) {
  const char *state = report->info->converged ? "" : "  not converged";
  fprintf(stream, "  %-*s %-11s", width, report->set_name,
          vi_result_failure(report->result) ? "-" : report->info->noise);
  for (size_t k = 0; k < count; k++) {
    const vi_summary quantity = vi_find_quantity(report, names[k]);
    char cell[64] = "";
    vi_append_formatted(cell, sizeof cell, isnan(quantity.mean) ? "-" : "%.*g",
                        vi_count_required_digits(quantity.mean, quantity.sd, 4), quantity.mean);
    if (!isnan(quantity.sd))
      vi_append_formatted(cell, sizeof cell, " (%.2g)", quantity.sd);
    fprintf(stream, " %20s", cell);
  }
  fprintf(stream, "%s\n", vi_result_failure(report->result) ? "  failed" : state);
}

static void print_series_table(const vi_output *output, FILE *stream) {
  const size_t row_count = vi_min(output->count, MAX_LISTED_SETS);
  const char *names[MAX_TABLE_COLUMNS];
  const size_t count = vi_list_series_quantities(output, names, MAX_TABLE_COLUMNS);
  size_t width = strlen("set");
  for (size_t set = 0; set < row_count; set++)
    width = vi_max(width, strlen(output->reports[set].set_name));
  fprintf(stream, "Series   %zu data sets; each cell is a mean (sd)\n\n  %-*s %-11s", output->count,
          (int)width, "set", "noise");
  for (size_t k = 0; k < count; k++)
    fprintf(stream, " %20s", names[k]);
  fputc('\n', stream);
  for (size_t set = 0; set < row_count; set++)
    print_series_row(&output->reports[set], names, count, (int)width, stream);
}

/* Lists the failures, and the warnings of the first sets that have any. */
static void print_series_warnings(const vi_output *output, FILE *stream) {
  size_t failed_count = 0, warning_count = 0;
  const vi_result_report *end = output->reports + output->count;
  for (const vi_result_report *report = output->reports; report < end; report++)
    if (vi_result_failure(report->result) && failed_count++ < MAX_LISTED_SETS)
      print_warning(report, nullptr, "Failed   ", vi_result_failure(report->result), stream);
  if (failed_count > MAX_LISTED_SETS)
    fprintf(stream, "Failed   %zu more sets\n", failed_count - MAX_LISTED_SETS);
  for (const vi_result_report *report = output->reports; report < end; report++)
    for (size_t k = vi_result_failure(report->result) ? 1 : 0; vi_result_warning(report->result, k); k++)
      if (warning_count++ < MAX_LISTED_SERIES_WARNINGS)
        print_warning(report, nullptr, "Warning  ", vi_result_warning(report->result, k), stream);
  if (warning_count > MAX_LISTED_SERIES_WARNINGS)
    fprintf(stream, "Warning  %zu more, which --json lists\n", warning_count - MAX_LISTED_SERIES_WARNINGS);
}

vi_status vi_write_summary(vi_context *, const vi_output *output, FILE *stream) {
  vi_print_problem(output, stream);
  if (output->job->set_weight > 0)
    fprintf(stream,
            "Smoothed across the sets with the weight %.3g, which multiplies the noise by about %.2f\n",
            output->job->set_weight, output->job->set_noise_factor);
  for (size_t set = 0; output->count <= MAX_DETAILED_SETS && set < output->count; set++)
    print_result(&output->reports[set], stream);
  if (output->count > MAX_DETAILED_SETS)
    print_series_table(output, stream);
  if (output->count > MAX_LISTED_SETS)
    fprintf(stream, "\n%zu more sets are not shown.\n", output->count - MAX_LISTED_SETS);
  fputc('\n', stream);
  const vi_prior *prior = &output->reports->result->solution.model->prior;
  const bool lists_weights = output->count <= MAX_DETAILED_SETS;
  if (lists_weights && vi_has_several_weights(prior))
    fputs("lambda(k) weighs the k-th --penalty: the prior's precision is the sum of lambda(k) L_k' L_k.\n",
          stream);
  else if (lists_weights && prior->penalty.rank > 0 && !prior->fixed && vi_has_noise_scale(output->reports))
    fprintf(stream, "eta is the weight in |Hx-d|^2 + %s, and lambda = eta / sigma^2.\n",
            prior->ops ? "2 eta |Lx|_1" : "eta |Lx|^2");
  if (output->count > 1)
    print_series_warnings(output, stream);
  else
    vi_print_warnings(output, "Warning  ", stream);
  return VI_OK;
}
