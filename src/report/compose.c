/* Assembles a report from its sections. */
#include "report/sections.h"

#include "base/text.h"
#include <string.h>

/* These limits bound the page's size, whatever the number of data sets. */
static constexpr int MAX_DETAILED_SETS = 4;
static constexpr int MAX_DETAILED_LARGE_SETS = 1; /* images and sampled results */

static void add_title(vi_page *page) {
  /* Indexed by vi_job_kind. */
  static const char *const PREFIXES[] = {"Solution for", "Models compared on",
                                         "Sensitivity of the solution for", "Chains in"};
  const vi_job *job = page->output->job;
  const char *title = job->problem->options.title;
  const char *source = vi_get_source_name(job);
  if (job->file_count > 1)
    source = job->selected_result ? page->output->reports->set_name
                                  : vi_format_string(page->pool, "%zu files", job->file_count);
  if (!title && source)
    title = vi_format_string(page->pool, "%s %s%s", PREFIXES[page->output->kind],
                             job->demo ? "the demo " : "", source);
  vi_add_element(page, "title", title);
  vi_add_html(page, "</head><body>\n");
  vi_add_element(page, "h1", title);
}

static vi_status add_result_sections(vi_context *cx, vi_page *page, const vi_result_report *report) {
  static vi_section_builder *const BUILDERS[] = {
      vi_add_solution_section,   vi_add_estimates_table,         vi_add_fit_section,
      vi_add_residuals_section,  vi_add_hyperparameters_section, vi_add_regularisation_section,
      vi_add_convergence_section};
  for (size_t k = 0; k < VI_COUNT(BUILDERS); k++) {
    VI_TRY(BUILDERS[k](cx, page, report));
    VI_TRY(vi_check_allocation(cx, page->pool));
  }
  return VI_OK;
}

/* Of one data set's reports, returns the one to show in detail: a comparison's choice, or else the first. */
static const vi_result_report *get_primary_report(const vi_job *job, const vi_result_report *reports) {
  if (reports->variant && job->kind == VI_COMPARING)
    return &reports[vi_study_findings(job->studies[reports->set])->choice];
  return reports;
}

static vi_status add_data_sets(vi_context *cx, vi_page *page, const vi_output *output) {
  const vi_result_report *report = output->reports;
  const size_t set_count = report[output->count - 1].set - report->set + 1;
  const bool is_large = report->info->axes > 1 || report->chains.diagnoses;
  const size_t max_detailed = is_large ? MAX_DETAILED_LARGE_SETS : MAX_DETAILED_SETS;
  if (set_count > 1 && !report->variant)
    VI_TRY(vi_add_series_section(cx, page, output));
  if (set_count > max_detailed)
    vi_add_element(page, "p",
                   vi_format_string(page->pool, "Of the %zu data sets, %zu %s shown in full below.",
                                    set_count, max_detailed, max_detailed > 1 ? "are" : "is"));
  for (size_t k = 0; k < vi_min(set_count, max_detailed); k++) {
    const vi_study_info *study =
        report->variant ? vi_study_findings(output->job->studies[report->set]) : nullptr;
    if (!vi_has_posterior(report->result)) {
      report++;
      continue;
    }
    if (set_count > 1) {
      page->figure_prefix = vi_format_string(page->pool, "set-%zu-", report->set + 1);
      vi_add_element(page, "h1", vi_format_string(page->pool, "Data set %s", report->set_name));
    }
    if (study)
      VI_TRY(vi_add_study_section(cx, page, report, study));
    VI_TRY(add_result_sections(cx, page, get_primary_report(output->job, report)));
    report += study ? study->count : 1;
  }
  return VI_OK;
}

static void add_provenance(vi_page *page, const vi_output *output) {
  vi_add_element(page, "h2", "Provenance");
  vi_add_html(page, "<p>");
  vi_add_text(page, "varinv %s%s", vi_version(), output->command ? ", run as " : ".");
  vi_add_html(page, "<code>");
  for (const char *const *argument = output->command; argument && *argument; argument++)
    vi_add_text(page, " %s", vi_quote_for_shell(page->pool, *argument));
  vi_add_html(page, "</code></p><ul>");
  for (const vi_input *input = output->job->inputs; input; input = input->next)
    for (const vi_table *table = &input->table; table && *table->sha256; table = table->companion) {
      vi_add_html(page, "<li>");
      vi_add_text(page, "%s: %s, %zu bytes, SHA-256 ", input->role, table->path, table->file_size);
      vi_add_element(page, "code", table->sha256);
      vi_add_html(page, "</li>");
    }
  vi_add_html(page, "</ul>");
}

/* A rough operation count, which sets the number of threads. */
static double estimate_work(const vi_output *output) {
  if (output->count == 0)
    return 0;
  const vi_info *info = output->reports->info;
  return 100 * (double)(info->data_count * info->unknown_count);
}

vi_status vi_compose_page(vi_context *cx, vi_pool *pool, const vi_output *output, const vi_page **out) {
  const vi_job *job = output->job;
  VI_USE_C_LOCALE();
  VI_USE_THREADS(vi_get_thread_count(&job->problem->options, estimate_work(output)));
  vi_page *page = VI_NEW(pool, vi_page, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  page->pool = pool;
  page->output = output;
  *out = page;
  const bool is_diagnosis = job->kind == VI_DIAGNOSING;
  add_title(page);
  vi_add_verdict(page);
  if (is_diagnosis)
    VI_TRY(vi_add_chain_diagnostics(cx, page, &job->chains, job->chains.info.variable_count));
  else
    VI_TRY(add_data_sets(cx, page, output));
  add_provenance(page, output);
  vi_add_methods_section(page, is_diagnosis ? nullptr
                                            : get_primary_report(job, vi_get_first_solved_report(output)));
  return vi_check_allocation(cx, pool);
}
