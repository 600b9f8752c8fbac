/* The public functions that print a job's results, and save them with the report. */
#include "io/write.h"

#include "api/compact_result.h"
#include "io/write_image.h"
#include "report/sections.h"
#include <math.h>
#include <stdlib.h>

typedef struct {
  vi_output output;
  vi_result_role end_role; /* the vectors before this role are needed */
  bool needs_summaries;
} collector;

static double compute_relative_error(const double *estimate, const double *truth, size_t size) {
  double squared_error = 0;
  for (size_t j = 0; j < size; j++)
    squared_error += vi_square(estimate[j] - truth[j]);
  return sqrt(squared_error / vi_dot(truth, truth, size));
}

/* Maps the model's row indices to sorted, unique row numbers of the file. A complex datum has two indices. */
static vi_status convert_to_file_rows(vi_context *cx, const vi_result_report *report, const size_t **rows,
                                      size_t *count) {
  if (*count == 0)
    return VI_OK;
  VI_SCRATCH(scratch);
  const vi_solution *solution = &report->result->solution;
  const size_t *indices = report->part->row_indices;
  size_t last = report->info->data_count;
  for (size_t k = 0; indices && k < *count; k++)
    last = vi_max(last, indices[(*rows)[k]] + 1);
  const size_t input_count = *count;
  bool *is_listed = VI_NEW(&scratch, bool, last + 1);
  size_t *numbers = VI_NEW(solution->pool, size_t, input_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, solution->pool));
  for (size_t k = 0; k < input_count; k++)
    is_listed[(indices ? indices[(*rows)[k]] : (*rows)[k]) + 1] = true;
  *count = 0;
  for (size_t number = 1; number <= last; number++)
    if (is_listed[number])
      numbers[(*count)++] = number;
  *rows = numbers;
  return VI_OK;
}

/* False if t is mostly monotonic but restarts, as concatenated series do. Replicates and random order pass.
 */
static bool is_one_series(const double *t, size_t count) {
  size_t increase_count = 0, decrease_count = 0;
  for (size_t i = 1; i < count; i++) {
    increase_count += t[i] > t[i - 1];
    decrease_count += t[i] < t[i - 1];
  }
  return vi_min(increase_count, decrease_count) == 0 ||
         5 * vi_min(increase_count, decrease_count) > vi_max(increase_count, decrease_count);
}

/* The fields of a report that need no computation. */
static vi_result_report make_report(const vi_job *job, size_t index) {
  vi_result_report report = {
      .result = job->results[index], .info = vi_result_info(job->results[index]), .set = index};
  if (job->kind != VI_SOLVING) {
    for (report.set = 0; index >= vi_study_findings(job->studies[report.set])->count; report.set++)
      index -= vi_study_findings(job->studies[report.set])->count;
    report.variant = &vi_study_findings(job->studies[report.set])->variants[index];
  }
  report.part = vi_get_set_part(job, report.set);
  const vi_column_roles *columns = &report.part->columns;
  const vi_array variables = report.part->arrays[VI_VARIABLES];
  const size_t column = report.set - report.part->first_set;
  report.set_name = columns->set_names ? columns->set_names[column] : nullptr;
  report.data = vi_get_column(columns->data, column);
  report.data_stride = columns->data.row_stride;
  report.t = columns->role_values[VI_ROLE_T];
  if (report.t && !job->problem->options.kernel && !job->problem->options.model &&
      !is_one_series(report.t, columns->data.rows / (report.part->is_stacked ? 2 : 1)))
    report.t = nullptr;
  if (!report.t && report.info->names && variables.cols == 1 && variables.row_stride == 1)
    report.t = variables.values;
  return report;
}

vi_data_set vi_job_data_set(const vi_job *job, size_t index) {
  if (index >= job->result_count)
    return (vi_data_set){};
  const vi_result_report report = make_report(job, index);
  const vi_plot_axes axes = vi_choose_plot_axes(job, &report);
  return (vi_data_set){.name = report.set_name,
                       .data = {report.data, report.info->data_count, 1, report.data_stride, 1},
                       .t = report.t,
                       .rows = report.part->row_indices,
                       .stacked = report.part->is_stacked,
                       .labels = {axes.x.label, axes.solution.label, axes.t.label, axes.d.label},
                       .logarithmic = {axes.x.scale, axes.solution.scale, axes.t.scale, axes.d.scale}};
}

vi_status vi_result_second_positions(vi_result *result, const double **values, vi_error *error) {
  VI_TRY(vi_result_vector(result, VI_PLACES, values, error));
  *values = result->second_positions;
  return VI_OK;
}

static vi_status collect_result(vi_context *cx, void *state, size_t index) {
  const collector *collection = state;
  const vi_job *job = collection->output.job;
  vi_result_report *report = &collection->output.reports[index];
  *report = make_report(job, job->selected_result ? (size_t)(job->selected_result - job->results) : index);
  vi_result *result = report->result;
  report->variant = job->selected_result ? nullptr : report->variant;
  report->relative_error =
      job->truth ? compute_relative_error(vi_result_mean(result), job->truth, report->info->unknown_count)
                 : NAN;
  for (vi_result_role role = 0; role < collection->end_role; role++)
    VI_TRY(vi_result_vector(result, role, &report->vectors[role], cx->error));
  VI_TRY(vi_result_outliers(result, &report->outliers, &report->outlier_count, cx->error));
  report->missing = result->solution.missing;
  report->missing_count = result->solution.missing_count;
  VI_TRY(convert_to_file_rows(cx, report, &report->outliers, &report->outlier_count));
  VI_TRY(convert_to_file_rows(cx, report, &report->missing, &report->missing_count));
  VI_TRY(vi_result_verdict(result, &report->verdict, cx->error));
  if (!collection->needs_summaries)
    return VI_OK;
  if (collection->end_role == VI_RESULT_VECTORS)
    VI_TRY(vi_result_map_estimate(result, &report->map_estimate, cx->error));
  if (vi_result_chains(result)) {
    report->chains.info = *vi_result_chains(result);
    report->chains.draws = result->solution.fit.chains->table;
    VI_TRY(vi_result_diagnoses(result, &report->chains.diagnoses, &report->chains.info.variable_count,
                               cx->error));
  }
  VI_TRY(vi_result_hypers(result, &report->hyperparameters, &report->hyperparameter_count, cx->error));
  return vi_result_derived(result, &report->derived, &report->derived_count, cx->error);
}

/* A user's operator is called only on the calling thread. */
static vi_status run_result_tasks(vi_context *cx, const vi_job *job, size_t count, vi_task task,
                                  void *state) {
  const bool has_callbacks = job->problem->callbacks[0].apply || job->problem->callbacks[1].apply;
  if (!has_callbacks)
    return vi_run_parallel_tasks(cx, count, task, state);
  for (size_t k = 0; k < count; k++)
    VI_TRY(task(cx, state, k));
  return VI_OK;
}

static vi_status collect_output(vi_context *cx, vi_pool *pool, const vi_job *job, vi_result_role end_role,
                                bool needs_summaries, vi_output *output) {
  if (!job->results && (job->selected_result || job->kind != VI_DIAGNOSING))
    return VI_INPUT_ERROR(cx, "the job has not been solved");
  VI_USE_THREADS(vi_get_thread_count(&job->problem->options, INFINITY));
  const size_t count = job->selected_result ? 1 : job->result_count;
  *output = (vi_output){.job = job,
                        .reports = VI_NEW(pool, vi_result_report, count),
                        .count = count,
                        .kind = job->selected_result ? VI_SOLVING : job->kind};
  VI_TRY(vi_check_allocation(cx, pool));
  collector collection = {.output = *output, .end_role = end_role, .needs_summaries = needs_summaries};
  return run_result_tasks(cx, job, count, collect_result, &collection);
}

static vi_status assess_result(vi_context *cx, void *results, size_t index) {
  const vi_verdict *verdict;
  return vi_result_verdict(((vi_result **)results)[index], &verdict, cx->error);
}

vi_status vi_job_assess(vi_job *job, vi_error *error) {
  VI_USE_THREADS(vi_get_thread_count(&job->problem->options, INFINITY));
  return run_result_tasks(&(vi_context){.error = error}, job, job->result_count, assess_result, job->results);
}

/* The writers of each kind of job, indexed by vi_print_format. */
static const struct {
  vi_writer *writers[VI_PRINT_TABLE + 1];
  const char *table_name;
} WRITERS_BY_KIND[] = {
    [VI_SOLVING] = {{vi_write_summary, vi_write_json, vi_write_solution, vi_write_fit, vi_write_solution}},
    [VI_COMPARING] = {{vi_write_study_summary, vi_write_study_json, vi_write_solution, vi_write_fit,
                       vi_write_study_table},
                      "comparison.csv"},
    [VI_TESTING_SENSITIVITY] = {{vi_write_study_summary, vi_write_study_json, vi_write_solution, vi_write_fit,
                                 vi_write_study_table},
                                "sensitivity.csv"},
    [VI_DIAGNOSING] = {{vi_write_diagnostics_summary, vi_write_diagnostics_json, nullptr, nullptr,
                        vi_write_diagnostics_table},
                       "diagnostics.csv"}};

/* nullptr if the job has no such format. */
static vi_writer *find_writer(const vi_job *job, vi_print_format format) {
  if (format == VI_PRINT_WARNINGS)
    return vi_write_warnings;
  const vi_job_kind kind = job->selected_result ? VI_SOLVING : job->kind;
  return (unsigned)format <= VI_PRINT_TABLE ? WRITERS_BY_KIND[kind].writers[format] : nullptr;
}

vi_status vi_job_print(vi_job *job, vi_print_format format, FILE *stream, vi_error *error) {
  VI_SCRATCH(scratch);
  VI_USE_C_LOCALE();
  vi_context cx = {.error = error};
  vi_output output;
  vi_writer *write = find_writer(job, format);
  if (!write)
    return VI_INPUT_ERROR(&cx, "there is no print format %d for this job", (int)format);
  const bool needs_fitted_vectors = format == VI_PRINT_JSON || format == VI_PRINT_FIT;
  VI_TRY(collect_output(&cx, &scratch, job, needs_fitted_vectors ? VI_RESULT_VECTORS : VI_FITTED,
                        format <= VI_PRINT_JSON, &output));
  VI_TRY(write(&cx, &output, stream));
  return vi_flush_stream(&cx, stream);
}

vi_status vi_job_text(vi_job *job, vi_print_format format, const char **text, vi_error *error) {
  size_t length;
  free(job->text);
  job->text = nullptr;
  FILE *stream = open_memstream(&job->text, &length);
  if (!stream)
    return vi_check_allocation(&(vi_context){.error = error}, nullptr);
  const vi_status status = vi_job_print(job, format, stream, error);
  fclose(stream);
  *text = job->text;
  return job->text ? status : vi_check_allocation(&(vi_context){.error = error}, nullptr);
}

typedef struct {
  vi_pool *pool;
  vi_output_file *items;
  size_t count;
} file_list;

static void add_file(file_list *list, vi_output_file file) {
  vi_output_file *items = vi_reserve_capacity(list->pool, list->items, list->count + 1, sizeof *items);
  if (!items)
    return;
  list->items = items;
  items[list->count++] = file;
}

static void add_tables(const vi_output *output, file_list *list) {
  const vi_job_kind kind = output->kind;
  const bool has_rows = !vi_omits_pixel_tables(output);
  const char *const names[] = {nullptr, "summary.json", has_rows ? "solution.csv" : nullptr,
                               has_rows ? "fit.csv" : nullptr, WRITERS_BY_KIND[kind].table_name};
  for (size_t format = 0; format < VI_COUNT(names); format++)
    if (names[format] && WRITERS_BY_KIND[kind].writers[format])
      add_file(list, (vi_output_file){names[format], WRITERS_BY_KIND[kind].writers[format]});
  if (kind == VI_SOLVING && (output->reports->set_name || output->reports->derived_count > 0))
    add_file(list, (vi_output_file){"derived.csv", vi_write_derived});
  if (output->job->problem->options.predict)
    add_file(list, (vi_output_file){"prediction.csv", vi_write_prediction});
  for (size_t set = 0; kind == VI_SOLVING && set < output->count; set++)
    for (size_t chain = 0; chain < output->reports[set].chains.info.count; chain++) {
      const char *name = output->reports->set_name
                             ? vi_format_string(list->pool, "draws-%zu-%zu.csv", set + 1, chain + 1)
                             : vi_format_string(list->pool, "draws-%zu.csv", chain + 1);
      add_file(list, (vi_output_file){.name = name, .write = vi_write_draws, .set = set, .chain = chain});
    }
}

static void add_arrays(const vi_output *output, file_list *list) {
  for (vi_result_role role = 0; output->count > 0 && role < VI_RESULT_VECTORS; role++)
    if (vi_get_vector_name(role) && vi_have_equal_lengths(output, role))
      add_file(list, (vi_output_file){vi_format_string(list->pool, "%s.npy", vi_get_vector_name(role)),
                                      vi_write_npy, role});
  if (vi_is_image_output(output))
    add_file(list, (vi_output_file){"mean.tif", vi_write_tiff, VI_MEAN});
  if (vi_is_image_output(output) && !output->job->problem->options.no_error_bars)
    add_file(list, (vi_output_file){"sd.tif", vi_write_tiff, VI_SD});
}

static vi_status save_files(vi_job *job, const char *directory, const char *report_name,
                            const char *const *command, vi_error *error) {
  VI_SCRATCH(scratch);
  vi_context cx = vi_make_problem_context(job->problem, error);
  vi_output output;
  file_list list = {&scratch};
  VI_TRY(collect_output(&cx, &scratch, job, VI_RESULT_VECTORS, true, &output));
  if (job->selected_result) { /* The report's sections need the posterior. */
    VI_TRY(vi_get_full_result(&cx, &scratch, &output.reports->result));
    VI_TRY(vi_compute_result_values(&cx, output.reports->result));
  }
  output.command = command;
  VI_TRY(vi_compose_page(&cx, &scratch, &output, &output.page));
  if (directory) {
    add_tables(&output, &list);
    add_arrays(&output, &list);
  }
  add_file(&list, (vi_output_file){report_name, vi_write_page});
  for (size_t k = 0; directory && k < output.page->item_count; k++)
    if (output.page->items[k].kind == VI_FIGURE)
      add_file(&list, (vi_output_file){output.page->items[k].figure->path, vi_write_figure, k});
  VI_TRY(vi_check_allocation(&cx, &scratch));
  const vi_destination destination = {.directory = directory, .has_manifest = directory != nullptr};
  return vi_write_files(&cx, destination, list.items, list.count, &output);
}

vi_status vi_job_save(vi_job *job, const char *directory, const char *const *command, vi_error *error) {
  return save_files(job, directory, "report.html", command, error);
}

vi_status vi_job_report(vi_job *job, const char *path, vi_error *error) {
  return *path ? save_files(job, nullptr, path, nullptr, error)
               : VI_INPUT_ERROR(&(vi_context){.error = error}, "the report has no name");
}

static const char *get_matrix_file_name(const vi_problem *problem) {
  if (problem->psf.values)
    return "psf.csv";
  return problem->sparse[0].starts ? "H.mtx" : "H.csv";
}

vi_status vi_job_export(vi_job *job, const char *directory, vi_error *error) {
  const vi_output_file files[] = {{get_matrix_file_name(job->problem), vi_write_demo_matrix},
                                  {"d.csv", vi_write_demo_data},
                                  {"truth.csv", vi_write_demo_truth}};
  vi_context cx = vi_make_problem_context(job->problem, error);
  if (!job->demo)
    return VI_INPUT_ERROR(&cx, "only a demo can be exported");
  const size_t first = vi_is_nonlinear(job->problem) ? 1 : 0; /* A nonlinear demo has no matrix. */
  return vi_write_files(&cx, (vi_destination){.directory = directory}, files + first, VI_COUNT(files) - first,
                        &(vi_output){.job = job});
}
