/* The verdict at the top of the page: the highest severity of any finding, and the findings' messages. */
#include "report/sections.h"

#include "base/policy.h"

static constexpr int MAX_LISTED_MESSAGES = 30;

typedef struct {
  vi_pool *pool;
  vi_verdict_level severity;
  vi_warning_list messages;
} finding_list;

static void raise_severity(finding_list *findings, vi_verdict_level severity) {
  if (severity > findings->severity)
    findings->severity = severity;
}

/* The message is prefixed with the name of the report's data set, if it has one. `report` may be nullptr. */
static void add_finding(finding_list *findings, vi_verdict_level severity, const vi_result_report *report,
                        const char *message) {
  const char *set_name = report ? report->set_name : nullptr;
  raise_severity(findings, severity);
  if (message)
    vi_append_warning(findings->pool, &findings->messages, "%s%s%s", set_name ? set_name : "",
                      set_name ? ": " : "", message);
}

static void assess_result(finding_list *findings, const vi_result_report *report) {
  for (size_t k = 0; vi_result_warning(report->result, k); k++)
    add_finding(findings, VI_VERDICT_OK, report, vi_result_warning(report->result, k));
  add_finding(findings, report->verdict->level, report, report->verdict->caveat);
}

static void assess_study(finding_list *findings, const vi_job *job, const vi_result_report *reports,
                         const vi_study_info *study) {
  vi_pool *pool = findings->pool;
  const bool is_comparison = job->kind == VI_COMPARING;
  const vi_variant *choice = &study->variants[study->choice];
  if (is_comparison) {
    add_finding(findings, VI_VERDICT_OK, reports,
                vi_format_string(pool,
                                 "the choice is %s: the simplest model whose WAIC is within %g of the best",
                                 choice->label, VI_MIN_ELPD_DIFFERENCE));
  } else {
    const double shift = choice->gaps.mean;
    add_finding(
        findings, shift > VI_MAX_SENSITIVITY_SHIFT ? VI_VERDICT_WARNING : VI_VERDICT_OK, reports,
        vi_format_string(pool, "the mean moves by at most %.2f sds, under: %s", shift, choice->label));
  }
  for (size_t k = 0; k < study->warning_count; k++)
    add_finding(findings, VI_VERDICT_WARNING, reports, study->warnings[k]);
  for (size_t k = 0; k < study->count; k++)
    if (!reports[k].info->converged)
      add_finding(findings, VI_VERDICT_WARNING, reports,
                  vi_format_string(pool, "the fit of %s did not converge", study->variants[k].label));
  assess_result(findings, &reports[is_comparison ? study->choice : 0]);
}

static finding_list collect_findings(vi_pool *pool, const vi_output *output) {
  const vi_job *job = output->job;
  finding_list findings = {.pool = pool, .severity = VI_VERDICT_OK};
  if (job->kind == VI_DIAGNOSING && !vi_job_converged(job))
    raise_severity(&findings, VI_VERDICT_FAILURE);
  for (size_t k = 0; k < job->warnings.count; k++)
    add_finding(&findings, VI_VERDICT_WARNING, nullptr, job->warnings.items[k]);
  for (const vi_result_report *report = output->reports; report < output->reports + output->count; report++) {
    const vi_study_info *study = report->variant ? vi_study_findings(job->studies[report->set]) : nullptr;
    if (!study)
      assess_result(&findings, report);
    else if (report->variant == study->variants) /* Once for each study, at its first variant. */
      assess_study(&findings, job, report, study);
  }
  return findings;
}

void vi_add_verdict(vi_page *page) {
  static const struct {
    const char *opening_tag, *for_result, *for_chains;
  } VERDICTS[] = {[VI_VERDICT_OK] = {"<section class=\"ok\">",
                                     "This result can be trusted, if the model is right.",
                                     "These chains can be trusted: they have mixed."},
                  [VI_VERDICT_WARNING] = {"<section class=\"warning\">", "Use this result with care.",
                                          "Use these chains with care."},
                  [VI_VERDICT_FAILURE] = {"<section class=\"failure\">", "Do not trust this result.",
                                          "Do not trust these chains: they have not mixed."}};
  const finding_list findings = collect_findings(page->pool, page->output);
  const vi_warning_list *messages = &findings.messages;
  const bool is_diagnosis = page->output->job->kind == VI_DIAGNOSING;
  auto verdict = &VERDICTS[findings.severity];
  vi_add_html(page, verdict->opening_tag);
  vi_add_element(page, "strong", is_diagnosis ? verdict->for_chains : verdict->for_result);
  if (findings.severity == VI_VERDICT_OK && !is_diagnosis)
    vi_add_element(
        page, "p",
        "The computation converged and passed all of its checks. The error bars account for the noise, "
        "and for the components that the data do not determine. They do not account for an incorrect "
        "forward model or an unsuitable prior.");
  vi_add_html(page, "<ul>");
  for (size_t k = 0; k < vi_min(messages->count, MAX_LISTED_MESSAGES); k++)
    vi_add_element(page, "li", messages->items[k]);
  if (messages->count > MAX_LISTED_MESSAGES)
    vi_add_element(page, "li",
                   vi_format_string(page->pool, "and %zu more", messages->count - MAX_LISTED_MESSAGES));
  vi_add_html(page, "</ul></section>\n");
}
