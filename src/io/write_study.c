/* Comparisons and sensitivity studies, as text, CSV and JSON. */
#include "io/json_build.h"

#include <math.h>
#include <string.h>

static bool is_comparison(const vi_output *output) { return output->job->kind == VI_COMPARING; }

static const vi_study_info *get_study(const vi_output *output, size_t set) {
  return vi_study_findings(output->job->studies[set]);
}

/* The reports of one data set's variants are consecutive. */
static const vi_result_report *find_first_report(const vi_output *output, size_t set) {
  const vi_result_report *report = output->reports;
  while (report->set != set)
    report++;
  return report;
}

static void print_number(double value, int width, int digits, FILE *stream) {
  if (isnan(value))
    fprintf(stream, " %*s", width, "-");
  else
    fprintf(stream, " %*.*f", width, digits, value);
}

static void print_criteria(const vi_variant *variant, FILE *stream) {
  fprintf(stream, " %10.1f %7.1f %6.1f %6.1f %10.1f %7.1f %6.1f", variant->waic.value, variant->waic.gap,
          variant->waic.gap_error, variant->waic.parameters, variant->loo.value, variant->loo.gap,
          variant->loo.gap_error);
  print_number(variant->evidence_gap, 12, 1, stream);
}

static void print_shift(const vi_variant *variant, FILE *stream) {
  fprintf(stream, " %7.2f %8zu %9.2f", variant->gaps.mean, variant->gaps.unknown + 1, variant->gaps.interval);
  print_number(variant->gaps.least_sd_ratio, 8, 2, stream);
  print_number(variant->gaps.most_sd_ratio, 7, 2, stream);
  print_number(variant->derived_gap, 8, 2, stream);
  fprintf(stream, " %s", variant->derived_name ? variant->derived_name : "");
}

static void print_study(const vi_output *output, size_t set, FILE *stream) {
  const vi_study_info *study = get_study(output, set);
  const vi_variant *choice = &study->variants[study->choice];
  int width = 0;
  for (size_t k = 0; k < study->count; k++)
    width = (int)vi_max((size_t)width, strlen(study->variants[k].label));
  vi_print_method(find_first_report(output, set) + (is_comparison(output) ? study->choice : 0), stream);
  fprintf(stream, "\n  %*s%s\n", width, "",
          is_comparison(output) ? "       WAIC     gap     se params        LOO     gap     se evidence gap"
                                : "    mean  unknown  interval sds from      to  derived");
  for (const vi_variant *variant = study->variants + !is_comparison(output);
       variant < study->variants + study->count; variant++) {
    const vi_chain_info *chains = vi_result_chains(variant->result);
    fprintf(stream, "  %-*s", width, variant->label);
    (is_comparison(output) ? print_criteria : print_shift)(variant, stream);
    if (chains)
      fprintf(stream, "   R-hat %.3f, ESS %.0f", chains->worst.r_hat,
              fmin(chains->worst.bulk_ess, chains->worst.tail_ess));
    fputc('\n', stream);
  }
  if (is_comparison(output))
    fprintf(stream, "\nChoice   %s: the simplest model whose WAIC is within %g of the best\n", choice->label,
            VI_MIN_ELPD_DIFFERENCE);
  else
    fprintf(stream, "\nLargest  the mean moves by %.2f sds under: %s\n", choice->gaps.mean, choice->label);
}

vi_status vi_write_study_summary(vi_context *, const vi_output *output, FILE *stream) {
  vi_print_problem(output, stream);
  for (size_t set = 0; set < output->job->set_count; set++)
    print_study(output, set, stream);
  vi_print_warnings(output, "Warning  ", stream);
  fputs(
      is_comparison(output)
          ? "WAIC and LOO estimate the log predictive density, so higher is better. se is that of the gap.\n"
          : "Each shift is the largest one, in the sds of the answer as given.\n",
      stream);
  return VI_OK;
}

static vi_status write_row(vi_context *cx, const vi_output *output, const vi_variant *variant, FILE *stream) {
  const double evidence = vi_result_info(variant->result)->log_evidence;
  const double criteria[] = {variant->waic.value,
                             variant->waic.error,
                             variant->waic.parameters,
                             variant->waic.gap,
                             variant->waic.gap_error,
                             variant->loo.value,
                             variant->loo.error,
                             variant->loo.parameters,
                             variant->loo.gap,
                             variant->loo.gap_error,
                             (double)variant->doubtful_count,
                             evidence,
                             variant->evidence_gap};
  const double shift[] = {variant->gaps.mean,          (double)variant->gaps.unknown + 1,
                          variant->gaps.interval,      variant->gaps.least_sd_ratio,
                          variant->gaps.most_sd_ratio, variant->derived_gap};
  VI_TRY(vi_write_csv_text(cx, stream, variant->label, ','));
  if (is_comparison(output))
    vi_write_csv_row(stream, criteria, VI_COUNT(criteria), 1);
  else
    vi_write_csv_row(stream, shift, VI_COUNT(shift), 1);
  return VI_OK;
}

vi_status vi_write_study_table(vi_context *cx, const vi_output *output, FILE *stream) {
  fprintf(stream, "%smodel,%s\n", output->reports->set_name ? "set," : "",
          is_comparison(output)
              ? "waic,waic_se,waic_parameters,waic_gap,waic_gap_se,loo,loo_se,loo_parameters,loo_gap,"
                "loo_gap_se,doubtful,log_evidence,evidence_gap"
              : "mean_gap,unknown,interval_gap,least_sd_ratio,most_sd_ratio,derived_gap");
  for (const vi_result_report *report = output->reports; report < output->reports + output->count; report++) {
    if (report->set_name)
      VI_TRY(vi_write_csv_text(cx, stream, report->set_name, ','));
    VI_TRY(write_row(cx, output, report->variant, stream));
  }
  return VI_OK;
}

static json_t *build_criterion(const vi_criterion *criterion) {
  return json_pack("{sI so so so so so}", "rank", (json_int_t)criterion->rank, "value",
                   vi_build_json_number(criterion->value), "se", vi_build_json_number(criterion->error),
                   "parameters", vi_build_json_number(criterion->parameters), "gap",
                   vi_build_json_number(criterion->gap), "gap_se",
                   vi_build_json_number(criterion->gap_error));
}

static json_t *build_variant(const vi_output *output, const vi_result_report *report) {
  const vi_variant *variant = report->variant;
  json_t *object =
      is_comparison(output)
          ? json_pack("{so so sI so}", "waic", build_criterion(&variant->waic), "loo",
                      build_criterion(&variant->loo), "doubtful", (json_int_t)variant->doubtful_count,
                      "evidence_gap", vi_build_json_number(variant->evidence_gap))
          : vi_set_json_member(vi_set_json_member(vi_build_discrepancy_json(&variant->gaps), "derived_gap",
                                                  vi_build_json_number(variant->derived_gap)),
                               "derived_name",
                               variant->derived_name ? vi_build_json_string(variant->derived_name)
                                                     : json_null());
  object = vi_set_json_member(object, "label", vi_build_json_string(variant->label));
  return vi_set_json_member(object, "result",
                            vi_build_result_json(output, (size_t)(report - output->reports)));
}

static json_t *build_study(const vi_output *output, size_t set) {
  const vi_study_info *study = get_study(output, set);
  const vi_result_report *reports = find_first_report(output, set);
  json_t *models = json_array();
  for (size_t k = 0; k < study->count; k++)
    models = vi_append_json_item(models, build_variant(output, &reports[k]));
  json_t *object = json_pack("{so so so}", is_comparison(output) ? "choice" : "largest",
                             vi_build_json_string(study->variants[study->choice].label), "warnings",
                             vi_build_json_strings(study->warnings, study->warning_count), "models", models);
  return reports->set_name ? vi_set_json_member(object, "set", vi_build_json_string(reports->set_name))
                           : object;
}

vi_status vi_write_study_json(vi_context *cx, const vi_output *output, FILE *stream) {
  return vi_write_json_objects(cx, output, build_study, output->job->set_count, output->reports->set_name,
                               stream);
}
