/* Writes MCMC draws, and their convergence diagnostics as text, CSV and JSON. */
#include "io/json_build.h"

#include "stats/rhat_ess.h"
#include <math.h>

static constexpr int MAX_LISTED_VARIABLES = 30;

vi_status vi_write_draws(vi_context *cx, const vi_output *output, FILE *stream) {
  const vi_result_report *report = &output->reports[output->file->set];
  const vi_array draws = vi_result_chain(report->result, output->file->chain);
  for (size_t j = 0; j < draws.cols; j++)
    VI_TRY(vi_write_csv_text(cx, stream, report->chains.diagnoses[j].name, j + 1 < draws.cols ? ',' : '\n'));
  for (size_t i = 0; i < draws.rows; i++)
    for (size_t j = 0; j < draws.cols; j++)
      fprintf(stream, "%.17g%c", draws.values[i + j * draws.col_stride], j + 1 < draws.cols ? ',' : '\n');
  return VI_OK;
}

void vi_get_chain_statistics(const vi_diagnosis *diagnosis, size_t chain_count, double *statistics) {
  double geweke = NAN, stationary = 0;
  for (const vi_chain_tests *tests = diagnosis->chains; tests < diagnosis->chains + chain_count; tests++) {
    geweke = fabs(tests->geweke) > fabs(geweke) || isnan(geweke) ? tests->geweke : geweke;
    stationary += tests->stationary;
  }
  const double values[VI_CHAIN_STATISTIC_COUNT] = {diagnosis->mean,
                                                   diagnosis->sd,
                                                   diagnosis->mixing.r_hat,
                                                   diagnosis->mixing.bulk_ess,
                                                   diagnosis->mixing.tail_ess,
                                                   diagnosis->spectral_ess,
                                                   diagnosis->autocorrelation[1],
                                                   geweke,
                                                   diagnosis->sd > 0 ? stationary : NAN};
  vi_copy_matrix(vi_as_column(values, VI_CHAIN_STATISTIC_COUNT),
                 vi_as_column(statistics, VI_CHAIN_STATISTIC_COUNT));
}

static void print_variable(const vi_diagnosis *diagnosis, size_t chain_count, size_t first_statistic,
                           FILE *stream) {
  static const int WIDTHS[VI_CHAIN_STATISTIC_COUNT] = {12, 10, 7, 9, 9, 12, 6, 7, 10},
                   DIGITS[VI_CHAIN_STATISTIC_COUNT] = {6, 3, 3, 0, 0, 0, 2, 2, 0};
  double statistics[VI_CHAIN_STATISTIC_COUNT];
  vi_get_chain_statistics(diagnosis, chain_count, statistics);
  fprintf(stream, "  %-14s", diagnosis->name);
  for (size_t k = first_statistic; k < VI_CHAIN_STATISTIC_COUNT; k++)
    if (isnan(statistics[k]))
      fprintf(stream, " %*s", WIDTHS[k], "-");
    else
      fprintf(stream, k < 2 ? " %*.*g" : " %*.*f", WIDTHS[k], DIGITS[k], statistics[k]);
  fputc('\n', stream);
}

bool vi_should_list_variable(const vi_chain_report *chains, size_t variable, size_t listed_count,
                             size_t *shown_count) {
  const vi_mixing mixing = chains->diagnoses[variable].mixing, worst = chains->info.worst;
  const bool is_worst = mixing.r_hat == worst.r_hat || vi_get_min_ess(mixing) == vi_get_min_ess(worst);
  const bool is_shown = variable < listed_count || (*shown_count < listed_count + 2 && is_worst);
  *shown_count += is_shown;
  return is_shown;
}

void vi_print_chains(const vi_chain_report *chains, FILE *stream) {
  const vi_chain_info *info = &chains->info;
  fprintf(stream, "Chains   %zu of %zu draws", info->count, info->length);
  if (info->thinning > 1)
    fprintf(stream, ", one kept in %zu", info->thinning);
  fprintf(stream, "; R-hat at most %.3f; worth at least %.0f independent draws\n", info->worst.r_hat,
          vi_get_min_ess(info->worst));
}

void vi_print_diagnostics(const vi_chain_report *chains, size_t listed_count, bool has_moments,
                          FILE *stream) {
  const vi_chain_info *info = &chains->info;
  size_t shown_count = 0;
  fprintf(stream, "\n  %-14s%s   R-hat  bulk ESS  tail ESS spectral ESS  lag 1  Geweke stationary\n", "",
          has_moments ? "         mean         sd" : "");
  for (size_t j = 0; j < info->variable_count; j++)
    if (vi_should_list_variable(chains, j, listed_count, &shown_count))
      print_variable(&chains->diagnoses[j], info->count, has_moments ? 0 : 2, stream);
  if (shown_count < info->variable_count)
    fprintf(stream, "  %zu more variables mix no worse.\n", info->variable_count - shown_count);
}

vi_status vi_write_diagnostics_summary(vi_context *, const vi_output *output, FILE *stream) {
  const vi_job *job = output->job;
  vi_print_chains(&job->chains, stream);
  vi_print_diagnostics(&job->chains, MAX_LISTED_VARIABLES, true, stream);
  fputs("\nGeweke is the largest z-score of any chain, and stationary counts the chains that pass "
        "Heidelberger and "
        "Welch's test.\n",
        stream);
  fprintf(stream,
          "The chains have %smixed: that takes an R-hat below %g, and bulk and tail ESS of at least %d.\n",
          vi_has_mixed(job->chains.info.worst) ? "" : "not ", VI_MAX_R_HAT, VI_MIN_ESS);
  vi_print_warnings(output, "Warning  ", stream);
  return VI_OK;
}

vi_status vi_write_diagnostics_table(vi_context *cx, const vi_output *output, FILE *stream) {
  const vi_chain_report *chains = &output->job->chains;
  fputs("variable,mean,sd,r_hat,bulk_ess,tail_ess,spectral_ess,lag_1,geweke,stationary\n", stream);
  for (size_t j = 0; j < chains->info.variable_count; j++) {
    double statistics[VI_CHAIN_STATISTIC_COUNT];
    vi_get_chain_statistics(&chains->diagnoses[j], chains->info.count, statistics);
    VI_TRY(vi_write_csv_text(cx, stream, chains->diagnoses[j].name, ','));
    vi_write_csv_row(stream, statistics, VI_CHAIN_STATISTIC_COUNT, 1);
  }
  return VI_OK;
}

static json_t *add_mixing(json_t *object, vi_mixing mixing) {
  object = vi_set_json_member(object, "r_hat", vi_build_json_number(mixing.r_hat));
  object = vi_set_json_member(object, "bulk_ess", vi_build_json_number(mixing.bulk_ess));
  return vi_set_json_member(object, "tail_ess", vi_build_json_number(mixing.tail_ess));
}

static json_t *build_variable(const vi_diagnosis *diagnosis, size_t chain_count) {
  json_t *list = json_array();
  for (const vi_chain_tests *tests = diagnosis->chains; tests < diagnosis->chains + chain_count; tests++)
    list = vi_append_json_item(
        list,
        json_pack("{so so sb so so so so sb}", "geweke", vi_build_json_number(tests->geweke), "spectral_ess",
                  vi_build_json_number(tests->spectral_ess), "stationary", tests->stationary, "start",
                  tests->stationary ? json_integer((json_int_t)tests->start + 1) : json_null(), "p_value",
                  vi_build_json_number(tests->p_value), "mean", vi_build_json_number(tests->mean),
                  "half_width", vi_build_json_number(tests->half_width), "precise", tests->precise));
  json_t *object = add_mixing(json_pack("{so so}", "mean", vi_build_json_number(diagnosis->mean), "sd",
                                        vi_build_json_number(diagnosis->sd)),
                              diagnosis->mixing);
  object = vi_set_json_member(object, "spectral_ess", vi_build_json_number(diagnosis->spectral_ess));
  object = vi_set_json_member(object, "autocorrelation",
                              vi_build_json_numbers(diagnosis->autocorrelation, VI_LAGS + 1));
  return vi_set_json_member(object, "chains", list);
}

json_t *vi_build_chains_json(const vi_chain_report *chains) {
  const vi_chain_info *info = &chains->info;
  json_t *object =
      json_pack("{sI sI sI sI}", "chains", (json_int_t)info->count, "draws", (json_int_t)info->length,
                "warm_up", (json_int_t)info->warm_up, "thinning", (json_int_t)info->thinning);
  object = add_mixing(object, info->worst);
  if (!chains->diagnoses)
    return object;
  json_t *variables = json_object();
  for (const vi_diagnosis *diagnosis = chains->diagnoses;
       diagnosis < chains->diagnoses + info->variable_count; diagnosis++)
    variables = vi_set_json_member(variables, diagnosis->name, build_variable(diagnosis, info->count));
  return vi_set_json_member(object, "variables", variables);
}

static json_t *build_diagnostics(const vi_output *output, size_t) {
  const vi_job *job = output->job;
  return json_pack("{sb so so}", "converged", vi_job_converged(job), "warnings",
                   vi_build_json_strings(job->warnings.items, job->warnings.count), "diagnostics",
                   vi_build_chains_json(&job->chains));
}

vi_status vi_write_diagnostics_json(vi_context *cx, const vi_output *output, FILE *stream) {
  return vi_write_json_objects(cx, output, build_diagnostics, 1, false, stream);
}
