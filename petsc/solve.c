/* vi_petsc_solve: passes this rank's part of a problem to the library, and copies the result into PETSc
 * vectors. */
#include "operators.h"

#include <omp.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  vi_error_scope scope;
  vi_petsc_operator h, l;
  vi_petsc_preconditioner preconditioner;
  const double *data, *sigmas; /* from VecGetArrayRead; nullptr if there is nothing to restore */
  vi_result *result;
} solve_state;

static PetscErrorCode init_state(solve_state *state, vi_petsc_inputs inputs, vi_petsc_result *out) {
  PetscCall(vi_init_petsc_operator(&state->scope, inputs.H, &state->h));
  PetscCall(vi_init_petsc_operator(&state->scope, inputs.L, &state->l));
  VI_TRY_COLLECTIVE(&state->scope, VecDuplicate(state->h.x, &out->mean));
  VI_TRY_COLLECTIVE(&state->scope, VecDuplicate(state->h.x, &out->sd));
  VI_TRY_COLLECTIVE(&state->scope, VecDuplicate(state->h.x, &out->lower));
  VI_TRY_COLLECTIVE(&state->scope, VecDuplicate(state->h.x, &out->upper));
  VI_TRY_COLLECTIVE(&state->scope, VecDuplicate(state->h.y, &out->fitted));
  VI_TRY_COLLECTIVE(&state->scope, VecDuplicate(state->h.y, &out->outliers));
  return vi_init_petsc_preconditioner(&state->h, &state->l, &state->preconditioner);
}

/* Checks that `vector` has the layout of H's rows, and sets `array` to a view of its local part. `entries`
 * receives the pointer that VecRestoreArrayRead needs. */
static vi_status view_row_vector(const vi_petsc_operator *h, Vec vector, const char *name,
                                 const double **entries, vi_array *array, vi_error *error) {
  /* PETSc gives an empty local part a null pointer, which to the library means that the array is absent. */
  static const double EMPTY_ARRAY = 0;
  PetscInt local_size = 0, global_size = 0;
  VI_TRY(vi_convert_petsc_code(VecGetLocalSize(vector, &local_size), error));
  VI_TRY(vi_convert_petsc_code(VecGetSize(vector, &global_size), error));
  if ((size_t)global_size != h->rows.all || (size_t)local_size != h->callbacks.rows)
    return vi_set_petsc_error(error, VI_ERROR_INPUT,
                              "H has %zu rows, with %zu on this rank, but %s has %zu values, with %zu here",
                              h->rows.all, h->callbacks.rows, name, (size_t)global_size, (size_t)local_size);
  if (local_size > 0)
    VI_TRY(vi_convert_petsc_code(VecGetArrayRead(vector, entries), error));
  *array = vi_vector(local_size > 0 ? *entries : &EMPTY_ARRAY, (size_t)local_size);
  return VI_OK;
}

static vi_status solve_distributed(solve_state *state, vi_problem *problem, vi_petsc_inputs inputs,
                                   vi_error *error) {
  const vi_petsc_operator *h = &state->h, *l = &state->l;
  vi_array data = {}, sigmas = {};
  VI_TRY(view_row_vector(h, inputs.d, "d", &state->data, &data, error));
  if (inputs.sigmas)
    VI_TRY(view_row_vector(h, inputs.sigmas, "sigmas", &state->sigmas, &sigmas, error));
  if (inputs.L && (l->cols.all != h->cols.all || l->callbacks.cols != h->callbacks.cols))
    return vi_set_petsc_error(error, VI_ERROR_INPUT,
                              "H has %zu columns, with %zu on this rank, but L has %zu, with %zu here",
                              h->cols.all, h->callbacks.cols, l->cols.all, l->callbacks.cols);
  const vi_ranks ranks = {.reduce = vi_allreduce_checked,
                          .user = &state->scope,
                          .shares = {[VI_DATA_ROWS] = h->rows,
                                     [VI_PRIOR_ROWS] = inputs.L ? l->rows : h->cols,
                                     [VI_OWN_ROWS] = h->cols},
                          .preconditioner = state->preconditioner.callbacks};
  vi_set_ranks(problem, ranks);
  VI_TRY(vi_set_operator(problem, VI_MATRIX, h->callbacks, error));
  VI_TRY(vi_set_operator(problem, VI_PRIOR_MATRIX, l->callbacks, error));
  VI_TRY(vi_set_array(problem, VI_SIGMAS, sigmas, error));
  return vi_solve(problem, data, &state->result, error);
}

static vi_status copy_vector(vi_result *result, vi_result_role role, Vec vector, vi_error *error) {
  const double *values;
  VI_TRY(vi_result_vector(result, role, &values, error));
  return vi_convert_petsc_code(vi_set_local_values(vector, values), error);
}

static vi_status copy_vectors(vi_result *result, const vi_petsc_result *out, vi_error *error) {
  VI_TRY(copy_vector(result, VI_MEAN, out->mean, error));
  VI_TRY(copy_vector(result, VI_SD, out->sd, error));
  VI_TRY(copy_vector(result, VI_LOWER, out->lower, error));
  VI_TRY(copy_vector(result, VI_UPPER, out->upper, error));
  VI_TRY(copy_vector(result, VI_FITTED, out->fitted, error));
  const size_t *outlier_rows;
  size_t outlier_count;
  double *flags;
  VI_TRY(vi_result_outliers(result, &outlier_rows, &outlier_count, error));
  VI_TRY(vi_convert_petsc_code(VecSet(out->outliers, 0), error));
  VI_TRY(vi_convert_petsc_code(VecGetArray(out->outliers, &flags), error));
  for (size_t k = 0; k < outlier_count; k++)
    flags[outlier_rows[k]] = 1;
  return vi_convert_petsc_code(VecRestoreArray(out->outliers, &flags), error);
}

/* Appends each message to `text` as a line, as far as `capacity` allows. */
static void join_messages(const vi_result *result, const char *(*get_message)(const vi_result *, size_t),
                          char *text, size_t capacity) {
  for (size_t k = 0; get_message(result, k); k++) {
    const size_t length = strlen(text);
    snprintf(text + length, capacity - length, "%s\n", get_message(result, k));
  }
}

static vi_status copy_summaries(const solve_state *state, vi_petsc_result *out, vi_error *error) {
  const struct {
    const char *name;
    vi_summary *summary;
  } targets[] = {{"sigma", &out->sigma},
                 {"lambda", &out->lambda},
                 {"eta", &out->eta},
                 {"nu", &out->nu},
                 {"alpha", &out->alpha}};
  const vi_summary *summaries;
  size_t count;
  VI_TRY(vi_result_hypers(state->result, &summaries, &count, error));
  for (size_t i = 0; i < count; i++)
    for (size_t k = 0; k < sizeof targets / sizeof *targets; k++)
      if (strcmp(summaries[i].name, targets[k].name) == 0) {
        *targets[k].summary = summaries[i];
        targets[k].summary->name = targets[k].name; /* The literal outlives the library's result. */
      }
  out->info = *vi_result_info(state->result);
  out->info.data_count = state->h.rows.all;
  out->info.unknown_count = state->h.cols.all;
  out->info.shape[0] = state->h.cols.all;
  join_messages(state->result, vi_result_warning, out->warnings, sizeof out->warnings);
  join_messages(state->result, vi_result_reason, out->reasons, sizeof out->reasons);
  return VI_OK;
}

static vi_status compute_result(solve_state *state, vi_problem *problem, vi_petsc_inputs inputs,
                                vi_petsc_result *out, vi_error *error) {
  if (!inputs.d)
    return vi_set_petsc_error(error, VI_ERROR_INPUT, "the data d are missing");
  VI_TRY(vi_convert_petsc_code(init_state(state, inputs, out), error));
  VI_TRY(solve_distributed(state, problem, inputs, error));
  VI_TRY(copy_vectors(state->result, out, error));
  return copy_summaries(state, out, error);
}

/* Some warnings refer to local rows, so they differ between ranks. All ranks receive the longest text. */
static void broadcast_warnings(MPI_Comm comm, vi_petsc_result *result) {
  struct {
    int length, rank;
  } longest = {.length = (int)strlen(result->warnings)};
  MPI_Comm_rank(comm, &longest.rank);
  MPI_Allreduce(MPI_IN_PLACE, &longest, 1, MPI_2INT, MPI_MAXLOC, comm);
  MPI_Bcast(result->warnings, sizeof result->warnings, MPI_CHAR, longest.rank, comm);
}

/* Also removes from `problem` every pointer into `state`. */
static void destroy_state(solve_state *state, vi_problem *problem, vi_petsc_inputs inputs) {
  vi_result_free(state->result);
  vi_set_ranks(problem, (vi_ranks){});
  vi_set_operator(problem, VI_MATRIX, (vi_linear_operator){}, nullptr);
  vi_set_operator(problem, VI_PRIOR_MATRIX, (vi_linear_operator){}, nullptr);
  vi_set_array(problem, VI_SIGMAS, (vi_array){}, nullptr);
  if (state->data)
    VecRestoreArrayRead(inputs.d, &state->data);
  if (state->sigmas)
    VecRestoreArrayRead(inputs.sigmas, &state->sigmas);
  vi_destroy_petsc_preconditioner(&state->preconditioner);
  vi_destroy_petsc_operator(&state->h);
  vi_destroy_petsc_operator(&state->l);
}

vi_status vi_petsc_solve(vi_problem *problem, vi_petsc_inputs inputs, vi_petsc_result *result,
                         vi_error *error) {
  vi_error ignored_error;
  if (!error)
    error = &ignored_error;
  *result = (vi_petsc_result){};
  if (!inputs.H)
    return vi_set_petsc_error(error, VI_ERROR_INPUT, "the matrix H is missing");
  const int saved_thread_count = omp_get_max_threads();
  if (!getenv("OMP_NUM_THREADS"))
    omp_set_num_threads(1);
  solve_state state = {};
  vi_begin_error_scope(&state.scope, PetscObjectComm((PetscObject)inputs.H));
  const vi_status local_status = compute_result(&state, problem, inputs, result, error);
  const vi_status status = vi_end_error_scope(&state.scope, local_status, error);
  omp_set_num_threads(saved_thread_count);
  destroy_state(&state, problem, inputs);
  if (status == VI_OK)
    broadcast_warnings(state.scope.comm, result);
  else
    vi_petsc_result_free(result);
  return status;
}

void vi_petsc_result_free(vi_petsc_result *result) {
  VecDestroy(&result->mean);
  VecDestroy(&result->sd);
  VecDestroy(&result->lower);
  VecDestroy(&result->upper);
  VecDestroy(&result->fitted);
  VecDestroy(&result->outliers);
}
