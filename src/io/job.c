/* Creates a job from a file, from memory, from a demo or from files of draws. */
#include "io/job.h"

#include "api/demo_options.h"
#include "base/text.h"
#include "demos/demo.h"
#include "io/contents.h"
#include "io/image.h"
#include "io/joined_parts.h"
#include "io/row_alignment.h"
#include "io/two_axis_table.h"
#include "io/variables.h"
#include "kernels/kernel.h"
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static vi_status activate_part(vi_context *cx, vi_problem *problem, const vi_part *part) {
  for (vi_array_role role = 0; role < VI_ARRAY_ROLES; role++)
    VI_TRY(vi_set_array(problem, role, part->arrays[role], cx->error));
  problem->source = (vi_row_source){.group_labels = part->columns.group_labels,
                                    .row_number = part->row_indices,
                                    .stacked = part->is_stacked,
                                    .relative_sigmas = part->columns.has_relative_sigmas,
                                    .set_names = part->joined_set_names,
                                    .set_starts = part->joined_set_starts,
                                    .set_count = part->joined_set_count};
  return VI_OK;
}

vi_status vi_copy_part_problem(vi_context *cx, const vi_problem *problem, const vi_part *part,
                               vi_problem *copy) {
  if (part->failure)
    return VI_INPUT_ERROR(cx, "%s", part->failure);
  *copy = *problem;
  copy->cache = (vi_pool){};
  copy->workspace = (vi_workspace){};
  copy->setup = nullptr;
  if (part->settings.t_unit && !copy->options.t_unit)
    copy->options.t_unit = part->settings.t_unit;
  for (size_t k = 0; k < part->settings.count; k++) {
    const vi_header_value *setting = &part->settings.values[k];
    const vi_status status = vi_set_number(copy, setting->option, setting->value, cx->error);
    VI_TRY(vi_prefix_error(cx, status, "the header of %s", part->table->path));
  }
  return part->has_own_arrays ? activate_part(cx, copy, part) : VI_OK;
}

const char *vi_get_source_name(const vi_job *job) {
  if (job->demo)
    return job->demo;
  const char *path = job->table ? job->table->path : job->inputs->table.path;
  const char *slash = strrchr(path, '/');
  return slash ? slash + 1 : path;
}

const vi_part *vi_get_set_part(const vi_job *job, size_t set) {
  size_t low = 0, high = job->part_count;
  while (high - low > 1) {
    const size_t middle = low + (high - low) / 2;
    if (job->parts[middle].first_set <= set)
      low = middle;
    else
      high = middle;
  }
  return &job->parts[low];
}

vi_status vi_prefix_part_error(vi_context *cx, vi_status status, const vi_job *job, const vi_part *part) {
  if (job->part_count == 1 || part->failure)
    return status;
  return vi_prefix_error(cx, status, job->file_count > 1 ? "%s" : "group %s", *part->columns.set_names);
}

/* Sets `kernel` to that of --kernel, or to nullptr. Fails if the problem has no forward model. */
static vi_status find_forward_model(vi_context *cx, const vi_problem *problem, const vi_kernel **kernel) {
  const vi_options *options = &problem->options;
  vi_kernel_spec choice = {};
  if (options->kernel)
    VI_TRY(vi_parse_kernel(cx, options->kernel, &choice));
  *kernel = choice.kernel;
  if (!options->kernel && !options->matrix && !options->psf && !problem->arrays[VI_MATRIX].values &&
      !vi_is_structured(problem) && !vi_is_nonlinear(problem))
    return VI_INPUT_ERROR(
        cx, "give a model: to solve, a matrix (--matrix), a kernel (--kernel) or a psf (--psf); "
            "to fit, a formula (--model)");
  return VI_OK;
}

static vi_status append_parts(vi_context *cx, vi_job *job, const vi_part *parts, size_t count) {
  vi_part *all = vi_reserve_capacity(job->pool, job->parts, job->part_count + count, sizeof *all);
  VI_TRY(vi_check_allocation(cx, job->pool));
  job->parts = all;
  memcpy(all + job->part_count, parts, count * sizeof *all);
  job->part_count += count;
  return VI_OK;
}

/* Splits a data table into parts, and appends them to the job's. */
static vi_status split_data_table(vi_context *cx, vi_job *job, vi_table *table, vi_column_request request) {
  VI_SCRATCH(scratch);
  vi_problem *problem = job->problem;
  const vi_options *options = &problem->options;
  if (request.kernel && request.kernel->has_two_axes)
    VI_TRY(vi_prefix_error(cx, vi_flatten_two_axis_table(cx, problem, table), "%s", table->path));
  VI_TRY(vi_align_data_rows(cx, job, table));
  if (vi_may_be_image(problem))
    VI_TRY(vi_drop_index_column(cx, problem->pool, table));
  VI_TRY(vi_apply_image_options(cx, job, table));
  if ((options->psf || problem->psf.values) && options->where)
    return VI_INPUT_ERROR(
        cx, "--where would close the gaps in a convolution's data; use --mask, or mark them as missing");
  vi_variables variables;
  vi_column_roles columns;
  vi_header_values settings;
  vi_status status =
      vi_read_job_columns(cx, problem->pool, table, request, &variables, &columns, &job->input_warnings);
  if (status == VI_OK)
    status = vi_read_header_values(cx, problem->pool, table, &columns, request.kernel, options, &settings);
  VI_TRY(vi_prefix_error(cx, status, "%s", table->path));
  if (variables.values.values)
    VI_TRY(vi_set_variables(problem, variables.names, vi_as_array(variables.values), cx->error));
  const vi_part_source source = {.problem = problem,
                                 .table = table,
                                 .columns = &columns,
                                 .imaginary_matrix = job->imaginary_matrix,
                                 .kernel = request.kernel};
  vi_part *parts;
  size_t count;
  VI_TRY(vi_split_parts(cx, &scratch, &source, &parts, &count, &job->input_warnings));
  for (size_t k = 0; k < count; k++)
    parts[k].settings = settings;
  return append_parts(cx, job, parts, count);
}

/* Numbers the data sets, and gives the problem the arrays of the first part that was read. */
static vi_status finish_loading(vi_context *cx, vi_job *job) {
  if (job->problem->options.shared)
    VI_TRY(vi_join_parts(cx, job));
  for (vi_part *part = job->parts; part < job->parts + job->part_count; part++) {
    part->has_own_arrays = job->part_count > 1;
    job->has_stacked_part |= part->is_stacked;
    part->first_set = job->set_count;
    job->set_count += part->columns.data.cols;
  }
  const vi_part *first = job->parts;
  while (first->failure)
    first++;
  job->table = first->table;
  return activate_part(cx, job->problem, first);
}

/* `table` is the new input's. */
static vi_status read_data_file(vi_context *cx, vi_job *job, const char *path, vi_column_request request,
                                vi_table **table) {
  const vi_options *options = request.options;
  const vi_column_query query = vi_make_column_query(&request);
  const bool names_several_columns = options->columns && strcmp(options->columns, "d=1") != 0;
  const bool has_noise_groups = options->columns && strcasestr(options->columns, "noise-group");
  const vi_read_hints hints = {.needs_several_columns = options->kernel || options->model || options->each ||
                                                        options->by || names_several_columns,
                               .allow_any_shape = vi_may_be_image(job->problem),
                               .keep_channels = !isnan(options->channel_axis),
                               .keep_text = options->by || has_noise_groups ||
                                            (options->where && strpbrk(options->where, "'\"")),
                               .block_titles = request.kernel ? request.kernel->column_names.block : nullptr,
                               .query = &query};
  VI_TRY(vi_read_job_input(cx, job, "data", path, hints, &(const vi_table *){}));
  *table = &job->last_input->table;
  return VI_OK;
}

/* The parts from `first` on are one file's. Their sets are named FILE, or FILE:SET. */
static vi_status name_file_parts(vi_context *cx, vi_job *job, size_t first, const char *name) {
  for (vi_part *part = job->parts + first; part < job->parts + job->part_count; part++) {
    const char *const *set_names = part->columns.set_names;
    const char **names = VI_NEW(job->pool, const char *, part->columns.data.cols);
    for (size_t k = 0; names && k < part->columns.data.cols; k++)
      names[k] = vi_format_string(job->pool, set_names ? "%s:%s" : "%s", name, set_names ? set_names[k] : "");
    part->columns.set_names = names;
  }
  job->parts[first].warnings = job->input_warnings;
  job->input_warnings = (vi_warning_list){};
  return vi_check_allocation(cx, job->pool);
}

static vi_status append_failed_part(vi_context *cx, vi_job *job, const char *reason) {
  static const double NO_DATA = NAN;
  const vi_part part = {.columns.data = vi_as_column(&NO_DATA, 0),
                        .phase = NAN,
                        .failure = vi_format_string(job->pool, "%s", reason)};
  return append_parts(cx, job, &part, 1);
}

/* Sets `failure` if the data file itself is invalid. The options' files are read after the first table, whose
 * type decides how H is stored. */
static vi_status load_data_file(vi_context *cx, vi_job *job, const char *path, vi_column_request request,
                                vi_error *failure) {
  vi_context file_context = *cx;
  file_context.error = failure;
  vi_table *table;
  vi_status status = read_data_file(&file_context, job, path, request, &table);
  if (status == VI_OK && !job->table) {
    job->table = table;
    VI_TRY(vi_read_option_files(cx, job));
  }
  const vi_array second_axis = job->problem->arrays[VI_POINTS2];
  if (status == VI_OK)
    status = split_data_table(&file_context, job, table, request);
  job->problem->arrays[VI_POINTS2] = second_axis;
  failure->status = status;
  return status == VI_OK || status == VI_ERROR_INPUT ? VI_OK : VI_FAIL(cx, status, "%s", failure->message);
}

/* The length of the directory, with its slash, that starts all the paths. */
static size_t get_common_directory_length(const char *const *paths) {
  size_t length = strlen(paths[0]);
  for (const char *const *path = paths; *path; path++)
    while (length > 0 && (paths[0][length - 1] != '/' || strncmp(*path, paths[0], length) != 0))
      length--;
  return length;
}

static vi_status load_files(vi_context *cx, vi_job *job, const void *list) {
  const char *const *paths = list;
  if (!*paths)
    return VI_INPUT_ERROR(cx, "the list of data files is empty");
  size_t file_count = 0;
  for (; paths[file_count]; file_count++)
    if (paths[1] && strcmp(paths[file_count], "-") != 0 && !vi_table_file_exists(paths[file_count]))
      return VI_INPUT_ERROR(cx, "%s: %s", paths[file_count], strerror(ENOENT));
  job->file_count = file_count;
  vi_column_request request = {.options = &job->problem->options};
  VI_TRY(find_forward_model(cx, job->problem, &request.kernel));
  const size_t directory_length = get_common_directory_length(paths);
  size_t failed_count = 0;
  for (size_t k = 0; k < file_count; k++) {
    const size_t first_part = job->part_count;
    vi_error failure;
    VI_TRY(load_data_file(cx, job, paths[k], request, &failure));
    if (failure.status != VI_OK)
      VI_TRY(append_failed_part(cx, job, failure.message));
    failed_count += failure.status != VI_OK;
    if (job->file_count > 1)
      VI_TRY(name_file_parts(cx, job, first_part, paths[k] + directory_length));
  }
  return failed_count < job->file_count ? finish_loading(cx, job)
                                        : VI_INPUT_ERROR(cx, "%s", job->parts->failure);
}

typedef struct {
  const vi_contents *data;
  vi_array imaginary_matrix;
} memory_source;

static vi_status load_memory(vi_context *cx, vi_job *job, const void *user) {
  const memory_source *source = user;
  const vi_array real = job->problem->arrays[VI_MATRIX], imaginary = source->imaginary_matrix;
  vi_column_request request = {.options = &job->problem->options};
  VI_TRY(find_forward_model(cx, job->problem, &request.kernel));
  if (imaginary.values && (imaginary.rows != real.rows || imaginary.cols != real.cols))
    return VI_INPUT_ERROR(cx, "the real and imaginary parts of H differ in size");
  job->imaginary_matrix = imaginary.values ? vi_borrow_matrix(job->pool, imaginary) : (vi_matrix){};
  job->inputs = VI_NEW(job->pool, vi_input, 1);
  VI_TRY(vi_check_allocation(cx, job->pool));
  job->last_input = job->inputs;
  job->inputs->role = "data";
  job->table = &job->inputs->table;
  VI_TRY(vi_copy_contents_to_table(cx, job->problem->pool, source->data, &job->inputs->table));
  VI_TRY(vi_read_option_files(cx, job));
  VI_TRY(split_data_table(cx, job, &job->inputs->table, request));
  return finish_loading(cx, job);
}

static vi_status set_demo_operator(vi_context *cx, vi_problem *problem, const vi_demo_problem *instance) {
  const vi_csr_matrix *sparse = vi_get_sparse_matrix(&instance->forward_operator);
  if (!problem->options.shape)
    problem->options.shape =
        vi_format_string(problem->pool, "%zux%zu", instance->shape[0], instance->shape[1]);
  VI_TRY(vi_check_allocation(cx, problem->pool));
  if (sparse)
    return vi_set_sparse(problem, VI_MATRIX,
                         (vi_sparse_matrix){sparse->rows, sparse->cols, (const int *)sparse->row_start,
                                            (const int *)sparse->column, sparse->value},
                         cx->error);
  return vi_set_psf(problem, instance->psf.values, 2, (size_t[]){instance->psf.cols, instance->psf.rows},
                    cx->error);
}

static vi_status load_demo(vi_context *cx, vi_job *job, const void *name) {
  vi_problem *problem = job->problem;
  const vi_demo *demo;
  vi_demo_problem instance;
  VI_TRY(vi_find_demo(cx, name, &demo));
  vi_demo_settings settings;
  VI_TRY(vi_resolve_demo_options(cx, demo, &problem->options, &settings));
  VI_TRY(vi_generate_demo_problem(cx, problem->pool, demo, &settings, &instance));
  if (settings.has_counts)
    problem->options.settings.gain = instance.gain;
  problem->default_prior = demo->prior;
  job->demo = demo->name;
  job->truth = instance.truth;
  job->unknown_count = instance.matrix.cols;
  vi_set_forward(problem, instance.forward);
  VI_TRY(vi_set_array(problem, VI_START,
                      vi_vector(demo->nonlinear ? instance.initial_values : nullptr, instance.matrix.cols),
                      cx->error));
  job->coordinates = instance.coordinates;
  job->set_count = job->part_count = 1;
  job->parts = VI_NEW(job->pool, vi_part, 1);
  VI_TRY(vi_check_allocation(cx, job->pool));
  *job->parts = (vi_part){.columns = {.role_values[VI_ROLE_T] = instance.t,
                                      .data = vi_as_column(instance.data, instance.matrix.rows)},
                          .phase = NAN};
  VI_TRY(vi_set_array(problem, VI_MATRIX, vi_as_array(instance.matrix), cx->error));
  if (instance.forward_operator.ops)
    VI_TRY(set_demo_operator(cx, problem, &instance));
  VI_TRY(vi_set_array(problem, VI_POINTS, vi_vector(instance.t, instance.matrix.rows), cx->error));
  return vi_read_option_files(cx, job);
}

static vi_status load_chains(vi_context *cx, vi_job *job, const void *list) {
  VI_SCRATCH(scratch);
  const char *const *paths = list;
  size_t count = 0;
  while (paths[count])
    count++;
  const vi_table **tables = VI_NEW(&scratch, const vi_table *, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const vi_read_hints hints = {.preprocess = vi_erase_stan_warm_up};
  for (size_t k = 0; k < count; k++)
    VI_TRY(vi_read_job_input(cx, job, "draws", paths[k], hints, &tables[k]));
  job->kind = VI_DIAGNOSING;
  for (size_t k = 0; k < job->input_warnings.count; k++)
    vi_append_warning(job->pool, &job->warnings, "%s", job->input_warnings.items[k]);
  return vi_diagnose_tables(cx, job->pool, tables, count, &job->chains, &job->warnings);
}

typedef vi_status job_loader(vi_context *cx, vi_job *job, const void *source);

static vi_status create_job(vi_problem *problem, job_loader *load, const void *source, vi_job **job,
                            vi_error *error) {
  vi_context cx = vi_make_problem_context(problem, error);
  VI_USE_THREADS(vi_get_thread_count(&problem->options, INFINITY));
  vi_pool *pool = vi_create_pool(nullptr);
  vi_job *created = VI_NEW(pool, vi_job, 1);
  if (created)
    *created = (vi_job){.pool = pool, .problem = problem};
  const vi_status status = created ? load(&cx, created, source) : vi_check_allocation(&cx, nullptr);
  if (status != VI_OK)
    vi_release_pool(pool);
  *job = status == VI_OK ? created : nullptr;
  return status;
}

vi_status vi_job_read(vi_problem *problem, const char *path, vi_job **job, vi_error *error) {
  return vi_job_read_files(problem, (const char *[]){path, nullptr}, job, error);
}

vi_status vi_job_read_files(vi_problem *problem, const char *const *paths, vi_job **job, vi_error *error) {
  return create_job(problem, load_files, paths, job, error);
}

vi_status vi_job_create(vi_problem *problem, const vi_contents *data, vi_array imaginary_matrix, vi_job **job,
                        vi_error *error) {
  return create_job(problem, load_memory, &(memory_source){data, imaginary_matrix}, job, error);
}

vi_status vi_job_demo(vi_problem *problem, const char *name, vi_job **job, vi_error *error) {
  return create_job(problem, load_demo, name, job, error);
}

vi_status vi_job_diagnose(vi_problem *problem, const char *const *paths, vi_job **job, vi_error *error) {
  return create_job(problem, load_chains, paths, job, error);
}

void vi_job_free(vi_job *job) {
  if (!job)
    return;
  free(job->text);
  vi_clear_pool(&job->result_pool);
  vi_release_pool(job->pool);
}

const char *vi_demo_at(size_t index, const char **description) {
  const vi_demo *demo = vi_get_demo(index);
  if (demo && description)
    *description = demo->description;
  return demo ? demo->name : nullptr;
}

vi_array vi_job_data(const vi_job *job) {
  return job->parts ? vi_as_array(job->parts->columns.data) : (vi_array){};
}

vi_array vi_job_truth(const vi_job *job) { return vi_vector(job->truth, job->unknown_count); }
