/* A small problem that needs iterations or draws is solved set by set, each on one thread and with its own
 * factorisation, so that its answer is that of solving it alone. The sets of any other problem share a
 * factorisation, in chunks. */
#include "command/batch.h"

#include "api/compact_result.h"
#include "api/setup.h"
#include "driver/adaptive_prior.h"
#include "kernels/kernel.h"
#include <omp.h>

/* In a job with more sets than the first limit, the results after the second are compacted. */
static constexpr size_t MAX_UNCOMPACTED_SETS = 8;
static constexpr size_t FULL_RESULT_COUNT = 4;
/* Up to this many entries of H, every thread can hold a factorisation. */
static constexpr double MAX_SMALL_MATRIX_SIZE = 4e6;
static constexpr double TYPICAL_GRID_SIZE = 120;
static constexpr size_t CHUNK_SIZE = 512;
static const char STAGE[] = "solving the data sets";

typedef struct {
  const vi_job *job;
  vi_problem problem; /* the job's at the time of the solve */
  vi_rate_limiter no_monitor;
  vi_result_source source;
  const vi_result *reference; /* the first full result, if the others are compacted */
  bool compacts;
  vi_error first_failure; /* of set 0 */
  vi_context *caller;
  size_t first_task;
  atomic_size_t done_count;
  atomic_bool is_aborted;
  size_t count;
  vi_result *results[];
} set_batch;

static void free_results(void *memory) {
  const set_batch *batch = memory;
  for (size_t set = 0; set < batch->count; set++)
    vi_result_free(batch->results[set]);
}

static bool is_set_failure(vi_status status) {
  return status == VI_ERROR_INPUT || status == VI_ERROR_NUMERIC;
}

static vi_array get_set_data(const vi_part *part, size_t set, size_t count) {
  return vi_as_array(vi_view_columns(part->columns.data, set - part->first_set, count));
}

static vi_status solve_alone(vi_context *cx, const void *user, size_t set, vi_result **result) {
  const set_batch *batch = user;
  const vi_part *part = vi_get_set_part(batch->job, set);
  VI_PROBLEM_COPY(problem);
  VI_TRY(vi_copy_part_problem(cx, &batch->problem, part, &problem));
  problem.options.threads = 1;
  problem.rate_limiter = (vi_rate_limiter *)&batch->no_monitor;
  return vi_solve_each(&problem, get_set_data(part, set, 1), result, cx->error);
}

static vi_status record_failure(vi_context *cx, set_batch *batch, size_t set, const vi_error *error) {
  if (!is_set_failure(error->status))
    return VI_FAIL(cx, error->status, "%s", error->message);
  if (set == 0)
    batch->first_failure = *error;
  return vi_create_failed_result(cx, error->message, &batch->results[set]);
}

static vi_status compact_set(vi_context *cx, set_batch *batch, size_t set) {
  vi_result **result = &batch->results[set];
  if (!batch->compacts || (*result)->failure || *result == batch->reference)
    return VI_OK;
  if (batch->reference)
    return set < FULL_RESULT_COUNT ? VI_OK
                                   : vi_compact_result(cx, batch->reference, &batch->source, set, result);
  batch->reference = *result;
  return vi_compute_result_values(cx, *result);
}

static vi_status solve_independent_set(vi_context *cx, set_batch *batch, size_t set) {
  VI_USE_THREADS(1);
  vi_error error;
  const vi_status status = solve_alone(&(vi_context){.error = &error}, batch, set, &batch->results[set]);
  VI_TRY(status == VI_OK ? compact_set(cx, batch, set) : record_failure(cx, batch, set, &error));
  return VI_OK;
}

/* Only the calling thread may call the monitor. */
static vi_status run_set_task(vi_context *cx, void *state, size_t index) {
  set_batch *batch = state;
  if (batch->is_aborted)
    return VI_OK;
  vi_status status = solve_independent_set(cx, batch, batch->first_task + index);
  const double fraction = (double)++batch->done_count / (double)batch->count;
  vi_context progress = *batch->caller;
  progress.error = cx->error;
  if (status == VI_OK && omp_get_thread_num() == 0)
    status = vi_report_progress(&progress, STAGE, fraction);
  if (status != VI_OK)
    batch->is_aborted = true;
  return status;
}

static vi_status solve_independent_sets(vi_context *cx, set_batch *batch) {
  VI_USE_THREADS(vi_get_thread_count(&batch->problem.options, INFINITY));
  for (; batch->compacts && !batch->reference && batch->first_task < batch->count; batch->first_task++)
    VI_TRY(run_set_task(cx, batch, 0));
  return vi_run_parallel_tasks(cx, batch->count - batch->first_task, run_set_task, batch);
}

/* Without a kernel, a conjugate posterior on a shared factorisation is already small, and its values are
 * computed on demand. */
static bool is_small_result(const vi_result *result) {
  return !result->setup->kernel && !result->setup->has_peaks && !result->solution.fit.sample &&
         !vi_has_prior_factors(result->solution.model) && result->solution.family == VI_NOISE_GAUSSIAN &&
         !result->solution.correlated;
}

static vi_status compact_task(vi_context *cx, void *state, size_t index) {
  set_batch *batch = state;
  const size_t set = batch->first_task + index;
  const bool is_small = batch->job->part_count == 1 && is_small_result(batch->results[set]);
  return is_small ? VI_OK : compact_set(cx, batch, set);
}

static vi_status compact_chunk(vi_context *cx, set_batch *batch, size_t first, size_t count) {
  VI_USE_THREADS(vi_get_thread_count(&batch->problem.options, INFINITY));
  batch->first_task = first;
  for (; !batch->reference && batch->first_task < first + count; batch->first_task++)
    VI_TRY(compact_task(cx, batch, 0));
  return vi_run_parallel_tasks(cx, first + count - batch->first_task, compact_task, batch);
}

/* A chunk that fails is bisected down to the sets that fail. */
static vi_status solve_chunk(vi_context *cx, set_batch *batch, vi_problem *problem, size_t first,
                             size_t count) {
  vi_error error;
  const vi_array data = get_set_data(vi_get_set_part(batch->job, first), first, count);
  if (vi_solve_each(problem, data, batch->results + first, &error) == VI_OK)
    return batch->compacts ? compact_chunk(cx, batch, first, count) : VI_OK;
  if (count == 1 || !is_set_failure(error.status))
    return record_failure(cx, batch, first, &error);
  VI_TRY(solve_chunk(cx, batch, problem, first, count / 2));
  return solve_chunk(cx, batch, problem, first + count / 2, count - count / 2);
}

static vi_status solve_shared_part(vi_context *cx, set_batch *batch, const vi_part *part) {
  VI_PROBLEM_COPY(problem);
  vi_error error;
  if (vi_copy_part_problem(&(vi_context){.error = &error}, &batch->problem, part, &problem) != VI_OK)
    return record_failure(cx, batch, part->first_set, &error);
  const size_t end = part->first_set + part->columns.data.cols;
  for (size_t first = part->first_set; first < end; first += CHUNK_SIZE) {
    if (first > 0)
      VI_TRY(vi_report_progress(cx, STAGE, (double)first / (double)batch->count));
    VI_TRY(solve_chunk(cx, batch, &problem, first, vi_min(end - first, CHUNK_SIZE)));
  }
  return VI_OK;
}

static bool is_small_problem(const vi_job *job) {
  const vi_problem *problem = job->problem;
  const vi_options *options = &problem->options;
  if (vi_is_structured(problem) || (problem->forward.evaluate && !problem->forward.thread_safe) ||
      options->device == VI_DEVICE_CUDA || options->settings.engine >= VI_ENGINE_FOURIER)
    return false;
  vi_kernel_spec spec;
  if (options->kernel && vi_parse_kernel(&(vi_context){}, options->kernel, &spec) == VI_OK &&
      spec.kernel->has_two_axes)
    return false;
  const double unknown_count = options->kernel ? TYPICAL_GRID_SIZE : (double)problem->arrays[VI_MATRIX].cols;
  for (const vi_part *part = job->parts; part < job->parts + job->part_count; part++)
    if ((double)part->columns.data.rows * unknown_count > MAX_SMALL_MATRIX_SIZE)
      return false;
  return true;
}

/* True if the columns of the part are fitted in closed form, on a model that does not depend on them. */
static vi_status has_shared_closed_form(vi_context *cx, const set_batch *batch, const vi_part *part,
                                        bool *result) {
  VI_SCRATCH(scratch);
  VI_PROBLEM_COPY(problem);
  vi_error error;
  vi_context trial = {.error = &error};
  const vi_setup *setup;
  vi_status status = vi_copy_part_problem(&trial, &batch->problem, part, &problem);
  if (status == VI_OK)
    status = vi_create_setup(&trial, &scratch, &problem, part->columns.data, (vi_pilot_estimate){}, &setup);
  *result = false;
  if (status != VI_OK)
    return is_set_failure(status) ? VI_OK : VI_FAIL(cx, status, "%s", error.message);
  const vi_settings *settings = &problem.options.settings;
  const bool is_adaptive =
      setup->model.prior_choice != VI_PRIOR_SINGLE_PENALTY && !vi_find_single_penalty_setting(settings);
  const vi_kernel *kernel = setup->kernel;
  const bool infers_model = kernel && (kernel->initialise || kernel->rescale || kernel->compute_min_extent);
  *result = !is_adaptive && !infers_model && !vi_has_prior_factors(&setup->model) &&
            settings->method != VI_MCMC && settings->noise <= VI_NOISE_GAUSSIAN;
  return VI_OK;
}

static vi_status solve_sets(vi_context *cx, set_batch *batch) {
  const vi_job *job = batch->job;
  bool is_shared = batch->count == 1 || !is_small_problem(job);
  if (!is_shared && job->parts->columns.data.cols > 1)
    VI_TRY(has_shared_closed_form(cx, batch, job->parts, &is_shared));
  if (!is_shared)
    return solve_independent_sets(cx, batch);
  for (const vi_part *part = job->parts; part < job->parts + job->part_count; part++)
    VI_TRY(solve_shared_part(cx, batch, part));
  return VI_OK;
}

static vi_status fill_failed_results(vi_context *cx, const set_batch *batch) {
  size_t first_solved = 0;
  while (first_solved < batch->count && batch->results[first_solved]->failure)
    first_solved++;
  if (first_solved == batch->count) {
    const vi_status status = VI_FAIL(cx, batch->first_failure.status, "%s", batch->first_failure.message);
    return vi_prefix_part_error(cx, status, batch->job, batch->job->parts);
  }
  for (size_t set = 0; set < batch->count; set++) {
    if (!batch->results[set]->failure)
      continue;
    VI_TRY(vi_compute_result_values(cx, batch->results[first_solved]));
    VI_TRY(vi_fill_failed_result(cx, batch->results[first_solved],
                                 vi_get_set_part(batch->job, set)->columns.data.rows, batch->results[set]));
  }
  return VI_OK;
}

vi_status vi_solve_job_sets(vi_context *cx, vi_job *job) {
  vi_context caller = vi_make_problem_context(job->problem, cx->error);
  const size_t size = sizeof(set_batch) + job->set_count * sizeof(vi_result *);
  set_batch *batch = vi_allocate_with_finaliser(&job->result_pool, size, free_results);
  VI_TRY(vi_check_allocation(cx, &job->result_pool));
  batch->job = job;
  batch->problem = *job->problem;
  batch->source = (vi_result_source){.solve = solve_alone, .user = batch};
  batch->caller = &caller;
  batch->count = job->set_count;
  batch->compacts =
      batch->count > MAX_UNCOMPACTED_SETS && !job->problem->options.check && !vi_is_structured(job->problem);
  const vi_status status = solve_sets(&caller, batch);
  batch->caller = nullptr;
  VI_TRY(status);
  VI_TRY(fill_failed_results(cx, batch));
  job->results = batch->results;
  job->result_count = batch->count;
  return vi_match_peaks(cx, job->results, job->result_count);
}
