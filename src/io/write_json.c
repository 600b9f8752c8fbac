/* Results as JSON. */
#include "io/json_build.h"

#include "api/result.h"
#include "io/write_image.h"
#include <float.h>

static json_t *build_row_numbers(const size_t *rows, size_t count) {
  json_t *list = json_array();
  for (size_t k = 0; k < count; k++)
    list = vi_append_json_item(list, json_integer((json_int_t)rows[k]));
  return list;
}

static json_t *build_summaries(const vi_summary *list, size_t count) {
  json_t *object = json_object();
  for (const vi_summary *s = list; count-- > 0; s++)
    object = vi_set_json_member(
        object, s->name,
        json_pack("{so so so so so}", "mean", vi_build_json_number(s->mean), "sd",
                  vi_build_json_number(s->sd), "lower", vi_build_json_number(s->lower), "median",
                  vi_build_json_number(s->median), "upper", vi_build_json_number(s->upper)));
  return object;
}

static json_t *build_messages(const vi_result *result,
                              const char *(*get_message)(const vi_result *, size_t)) {
  json_t *list = json_array();
  for (size_t k = 0; get_message(result, k); k++)
    list = vi_append_json_item(list, vi_build_json_string(get_message(result, k)));
  return list;
}

static json_t *build_settings(const vi_header_values *settings) {
  json_t *object = json_object();
  for (size_t k = 0; k < settings->count; k++)
    object = vi_set_json_member(object, settings->values[k].option,
                                vi_build_json_number(settings->values[k].value));
  return object;
}

static json_t *build_nu_profile(const vi_result *result) {
  const vi_profile_point *points;
  json_t *list = json_array();
  for (size_t k = 0, count = vi_result_profile(result, &points); k < count; k++)
    list = vi_append_json_item(list, json_pack("{sf so}", "nu", points[k].nu, "log_evidence",
                                               vi_build_json_number(points[k].log_evidence)));
  return list;
}

static json_t *build_history(const vi_result *result) {
  const vi_sweep *sweeps;
  json_t *list = json_array();
  for (size_t k = 0, count = vi_result_history(result, &sweeps); k < count; k++)
    list = vi_append_json_item(list, json_pack("{so so so}", "eta", vi_build_json_number(sweeps[k].eta),
                                               "sigma", vi_build_json_number(sweeps[k].sigma), "objective",
                                               vi_build_json_number(sweeps[k].objective)));
  return list;
}

const char *vi_get_vector_name(vi_result_role role) {
  static const char *const NAMES[VI_RESULT_VECTORS] = {
      [VI_MEAN] = "mean", [VI_SD] = "sd",         [VI_LOWER] = "lower",        [VI_UPPER] = "upper",
      [VI_PLACES] = "x",  [VI_FITTED] = "fitted", [VI_FITTED_SD] = "fitted_sd"};
  return NAMES[role];
}

/* JSON has no infinity, so the open end of an interval is the largest double. */
static json_t *build_interval_ends(const double *ends, size_t count) {
  json_t *list = json_array();
  for (size_t j = 0; j < count; j++)
    list = vi_append_json_item(list,
                               vi_build_json_number(isinf(ends[j]) ? copysign(DBL_MAX, ends[j]) : ends[j]));
  return list;
}

static json_t *add_vectors(json_t *object, const vi_result_report *report) {
  for (vi_result_role role = 0; role < VI_RESULT_VECTORS; role++)
    if (vi_get_vector_name(role)) {
      const bool may_be_open = report->info->names && (role == VI_LOWER || role == VI_UPPER);
      object = vi_set_json_member(object, vi_get_vector_name(role),
                                  (may_be_open ? build_interval_ends : vi_build_json_numbers)(
                                      report->vectors[role], vi_get_vector_length(report, role)));
    }
  if (report->result->second_positions)
    object = vi_set_json_member(
        object, "x2", vi_build_json_numbers(report->result->second_positions, report->info->unknown_count));
  return vi_set_json_member(object, "map_estimate",
                            vi_build_json_numbers(report->map_estimate, report->info->unknown_count));
}

json_t *vi_build_discrepancy_json(const vi_gaps *gaps) {
  return json_pack("{so sI so so so}", "mean_gap", vi_build_json_number(gaps->mean), "unknown",
                   (json_int_t)gaps->unknown + 1, "interval_gap", vi_build_json_number(gaps->interval),
                   "least_sd_ratio", vi_build_json_number(gaps->least_sd_ratio), "most_sd_ratio",
                   vi_build_json_number(gaps->most_sd_ratio));
}

static json_t *build_check(const vi_check *check) {
  if (!check)
    return json_null();
  json_t *object = vi_set_json_member(vi_build_discrepancy_json(&check->gaps), "converged",
                                      json_boolean(vi_result_info(check->sampled)->converged));
  return vi_set_json_member(object, "diagnostics",
                            vi_build_chains_json(&(vi_chain_report){*vi_result_chains(check->sampled)}));
}

static json_t *build_verdict(const vi_verdict *verdict) {
  json_t *checks = json_object();
  for (size_t k = 0; k < verdict->check_count; k++)
    checks = vi_set_json_member(checks, verdict->checks[k].name,
                                json_pack("{so sb}", "statistic",
                                          vi_build_json_number(verdict->checks[k].statistic), "passed",
                                          verdict->checks[k].passed));
  return json_pack("{ss ss? so}", "level", verdict->name, "caveat", verdict->caveat, "checks", checks);
}

static json_t *add_statistics(json_t *object, const vi_summary *summaries, size_t count) {
  static const struct {
    const char *key;
    size_t offset;
  } STATISTICS[] = {{"mean", offsetof(vi_summary, mean)},
                    {"sd", offsetof(vi_summary, sd)},
                    {"lower", offsetof(vi_summary, lower)},
                    {"upper", offsetof(vi_summary, upper)}};
  for (size_t k = 0; k < VI_COUNT(STATISTICS); k++) {
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
      list = vi_append_json_item(
          list, vi_build_json_number(*(const double *)((const char *)&summaries[i] + STATISTICS[k].offset)));
    object = vi_set_json_member(object, STATISTICS[k].key, list);
  }
  return object;
}

static json_t *build_prediction(const vi_prediction *prediction) {
  json_t *at = json_object();
  for (size_t v = 0; v < prediction->points.cols; v++)
    at = vi_set_json_member(at, prediction->names[v],
                            vi_build_json_numbers(&VI_AT(prediction->points, 0, v), prediction->points.rows));
  json_t *object = json_pack("{so}", "at", at);
  const size_t count = prediction->points.rows;
  object = vi_set_json_member(object, "observation",
                              add_statistics(json_object(), prediction->observations, count));
  return add_statistics(object, prediction->values, count);
}

static json_t *build_modes(const vi_result *result) {
  const vi_mode *modes;
  json_t *list = json_array();
  for (size_t k = 0, count = vi_result_modes(result, &modes); k < count; k++)
    list =
        vi_append_json_item(list, json_pack("{sf so}", "weight", modes[k].weight, "x",
                                            vi_build_json_numbers(modes[k].x, result->info.unknown_count)));
  return list;
}

static json_t *build_parameter_correlation(const vi_result *result) {
  const size_t size = result->info.unknown_count;
  json_t *rows = result->parameter_correlation ? json_array() : json_null();
  for (size_t j = 0; result->parameter_correlation && j < size; j++)
    rows = vi_append_json_item(rows, vi_build_json_numbers(result->parameter_correlation + j * size, size));
  return rows;
}

static json_t *add_nonlinear(json_t *object, const vi_result_report *report) {
  const vi_info *info = report->info;
  const vi_prediction *prediction = vi_result_prediction(report->result);
  object = vi_set_json_member(object, "names", vi_build_json_strings(info->names, info->unknown_count));
  object =
      vi_set_json_member(object, "log_errors", json_boolean(report->result->options.settings.log_errors));
  object = vi_set_json_member(object, "forward_solves", json_integer((json_int_t)info->forward_solves));
  object = vi_set_json_member(object, "modes", build_modes(report->result));
  object = vi_set_json_member(object, "parameter_correlation", build_parameter_correlation(report->result));
  object = vi_set_json_member(object, "pareto_k", vi_build_json_number(info->pareto_k));
  return vi_set_json_member(object, "prediction", prediction ? build_prediction(prediction) : json_null());
}

static const char *get_correlation_name(const vi_result_report *report) {
  if (report->info->correlated)
    return "ar1";
  if (report->result->solution.model->has_stationary_noise)
    return "stationary";
  return report->result->solution.model->covariance.values ? "known" : "none";
}

json_t *vi_build_result_json(const vi_output *output, size_t index) {
  const vi_job *job = output->job;
  const vi_result_report *report = &output->reports[index];
  const vi_info *info = report->info;
  json_t *object = json_pack("{ss ss ss ss sb sI sf so}", "method", info->method, "noise", info->noise,
                             "prior", info->prior, "engine", info->engine, "converged", info->converged,
                             "iterations", (json_int_t)info->iterations, "level", info->level, "warnings",
                             build_messages(report->result, vi_result_warning));
  if (report->set_name)
    object = vi_set_json_member(object, "set", vi_build_json_string(report->set_name));
  const char *failure = vi_result_failure(report->result);
  if (report->set_name)
    object = vi_set_json_member(object, "failure", failure ? vi_build_json_string(failure) : json_null());
  if (report->part->settings.count > 0)
    object = vi_set_json_member(object, "settings", build_settings(&report->part->settings));
  if (job->set_weight > 0)
    object = vi_set_json_member(object, "set_weight", vi_build_json_number(job->set_weight));
  object = vi_set_json_member(object, "hyper",
                              build_summaries(report->hyperparameters, report->hyperparameter_count));
  object = vi_set_json_member(object, "derived", build_summaries(report->derived, report->derived_count));
  object = vi_set_json_member(object, "device", vi_build_json_string(info->device));
  object = vi_set_json_member(object, "sd_error", vi_build_json_number(info->sd_error));
  object = vi_set_json_member(object, "dof", vi_build_json_number(info->dof));
  object = vi_set_json_member(object, "log_evidence", vi_build_json_number(info->log_evidence));
  object = vi_set_json_member(object, "outliers", build_row_numbers(report->outliers, report->outlier_count));
  object = vi_set_json_member(object, "scale_model", json_string(info->scale_model));
  object = vi_set_json_member(object, "verdict", build_verdict(report->verdict));
  object = vi_set_json_member(object, "correlation", json_string(get_correlation_name(report)));
  object = vi_set_json_member(object, "reasons", build_messages(report->result, vi_result_reason));
  object = vi_set_json_member(object, "nu_profile", build_nu_profile(report->result));
  object = vi_set_json_member(object, "missing", build_row_numbers(report->missing, report->missing_count));
  object = vi_set_json_member(object, "history", build_history(report->result));
  object = vi_set_json_member(object, "check", build_check(vi_result_check(report->result)));
  object = vi_set_json_member(object, "diagnostics",
                              report->chains.diagnoses ? vi_build_chains_json(&report->chains) : json_null());
  if (info->names)
    object = add_nonlinear(object, report);
  if (job->truth) {
    object = vi_set_json_member(object, "error", vi_build_json_number(report->relative_error));
    object = vi_set_json_member(object, "truth", vi_build_json_numbers(job->truth, info->unknown_count));
  }
  return output->file && vi_omits_pixel_tables(output) ? object : add_vectors(object, report);
}

vi_status vi_write_json(vi_context *cx, const vi_output *output, FILE *stream) {
  return vi_write_json_objects(cx, output, vi_build_result_json, output->count, output->reports->set_name,
                               stream);
}
