/* Runs a solve, a model comparison or a sensitivity study on each of a job's data sets. */
#include "io/job.h"

#include "api/study.h"
#include "base/text.h"
#include "command/batch.h"
#include "stats/rhat_ess.h"
#include <string.h>

static vi_status reserve_results(vi_context *cx, vi_job *job, size_t additional_count) {
  job->results = vi_reserve_capacity(&job->result_pool, job->results, job->result_count + additional_count,
                                     sizeof(vi_result *));
  return vi_check_allocation(cx, &job->result_pool);
}

static vi_status study_part(vi_context *cx, vi_job *job, const vi_part *part, const vi_rivals *rivals) {
  const vi_matrix data = part->columns.data;
  VI_PROBLEM_COPY(problem);
  VI_TRY(vi_copy_part_problem(cx, job->problem, part, &problem));
  for (size_t column = 0; column < data.cols; column++) {
    vi_study **study = &job->studies[part->first_set + column];
    const vi_array set_data = vi_as_array(vi_view_columns(data, column, 1));
    const vi_status status = rivals ? vi_compare(&problem, set_data, *rivals, study, cx->error)
                                    : vi_sensitivity(&problem, set_data, study, cx->error);
    VI_TRY(data.cols > 1 ? vi_prefix_error(cx, status, "data set %zu", column + 1) : status);
    vi_adopt_pool(&job->result_pool, (*study)->pool);
    VI_TRY(vi_check_allocation(cx, &job->result_pool));
    VI_TRY(reserve_results(cx, job, (*study)->info.count));
    for (size_t k = 0; k < (*study)->info.count; k++)
      job->results[job->result_count++] = (*study)->variants[k].result;
  }
  return VI_OK;
}

static void clear_results(vi_job *job) {
  vi_clear_pool(&job->result_pool);
  job->results = job->selected_result = nullptr;
  job->result_count = 0;
  job->studies = nullptr;
}

/* A demo's unknowns have coordinates, although its model has no grid. */
static vi_status copy_demo_coordinates(vi_context *cx, const vi_job *job) {
  for (size_t k = 0; k < job->result_count; k++) {
    const double *coordinates;
    VI_TRY(vi_result_vector(job->results[k], VI_PLACES, &coordinates, cx->error));
    vi_copy_matrix(vi_as_column(job->coordinates, job->unknown_count),
                   vi_as_column(coordinates, job->unknown_count));
  }
  return VI_OK;
}

static vi_status add_input_warnings(vi_context *cx, const vi_warning_list *warnings, vi_result *result) {
  vi_solution *solution = &result->solution;
  for (size_t k = 0; k < warnings->count; k++)
    vi_append_warning(solution->pool, &solution->fit.warnings, "%s", warnings->items[k]);
  return vi_check_allocation(cx, solution->pool);
}

static vi_status study_sets(vi_context *cx, vi_job *job, const vi_rivals *rivals) {
  if (job->problem->options.smooth_sets)
    return VI_INPUT_ERROR(cx, "--smooth-sets does not go with compare or sensitivity");
  job->studies = VI_NEW(&job->result_pool, vi_study *, job->set_count);
  VI_TRY(vi_check_allocation(cx, &job->result_pool));
  for (const vi_part *part = job->parts; part < job->parts + job->part_count; part++) {
    const size_t first_result = job->result_count;
    VI_TRY(vi_prefix_part_error(cx, study_part(cx, job, part, rivals), job, part));
    VI_TRY(add_input_warnings(cx, &part->warnings, job->results[first_result]));
  }
  return VI_OK;
}

/* Independent fits give the noise level and the signal, from which the weight of --smooth-sets is inferred.
 */
static vi_status solve_smoothed_sets(vi_context *cx, vi_job *job) {
  VI_TRY(vi_check_smoothable(cx, job));
  VI_TRY(vi_solve_job_sets(cx, job));
  VI_TRY(vi_smooth_job_sets(cx, job));
  clear_results(job);
  return vi_solve_job_sets(cx, job);
}

static vi_status solve_sets(vi_context *cx, vi_job *job) {
  VI_TRY(job->problem->options.smooth_sets ? solve_smoothed_sets(cx, job) : vi_solve_job_sets(cx, job));
  for (const vi_part *part = job->parts; part < job->parts + job->part_count; part++)
    VI_TRY(add_input_warnings(cx, &part->warnings, job->results[part->first_set]));
  return VI_OK;
}

static vi_status run_job(vi_context *cx, vi_job *job, vi_job_kind kind, const vi_rivals *rivals) {
  if (job->kind == VI_DIAGNOSING)
    return VI_INPUT_ERROR(cx, "the job holds draws, and no problem to solve");
  clear_results(job);
  if (job->measured_parts)
    memcpy(job->parts, job->measured_parts, job->part_count * sizeof *job->parts);
  job->set_weight = 0;
  job->kind = kind;
  vi_status status = kind == VI_SOLVING ? solve_sets(cx, job) : study_sets(cx, job, rivals);
  if (status == VI_OK && job->coordinates && !job->problem->options.grid)
    status = copy_demo_coordinates(cx, job);
  if (status == VI_OK)
    status = add_input_warnings(cx, &job->input_warnings, job->results[0]);
  if (status != VI_OK)
    clear_results(job);
  return status;
}

vi_status vi_job_solve(vi_job *job, vi_error *error) {
  return run_job(&(vi_context){.error = error}, job, VI_SOLVING, nullptr);
}

vi_status vi_job_sensitivity(vi_job *job, vi_error *error) {
  return run_job(&(vi_context){.error = error}, job, VI_TESTING_SENSITIVITY, nullptr);
}

vi_status vi_job_compare(vi_job *job, vi_rivals rivals, vi_error *error) {
  VI_SCRATCH(scratch);
  vi_context cx = {.error = error};
  const vi_string_list priors = rivals.priors && !rivals.prior_matrices
                                    ? vi_split_string(&scratch, rivals.priors, ',')
                                    : (vi_string_list){};
  vi_array *matrices = VI_NEW(&scratch, vi_array, priors.count);
  VI_TRY(vi_check_allocation(&cx, &scratch));
  for (size_t k = 0; k < priors.count; k++) {
    VI_TRY(vi_read_prior_matrix(&cx, job, priors.items[k], &matrices[k]));
    rivals.prior_matrices = matrices;
  }
  return run_job(&cx, job, VI_COMPARING, &rivals);
}

vi_result *vi_job_result(const vi_job *job, size_t index) {
  return index < job->result_count ? job->results[index] : nullptr;
}

void vi_job_focus(vi_job *job, size_t index) {
  job->selected_result = index < job->result_count ? &job->results[index] : nullptr;
}

const vi_study *vi_job_study(const vi_job *job, size_t set) {
  return job->studies && set < job->set_count ? job->studies[set] : nullptr;
}

bool vi_job_converged(const vi_job *job) {
  for (size_t k = 0; k < job->result_count; k++)
    if (!job->results[k]->info.converged)
      return false;
  return job->kind != VI_DIAGNOSING || vi_has_mixed(job->chains.info.worst);
}
