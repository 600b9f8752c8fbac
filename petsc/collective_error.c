#include "collective_error.h"

#include <stdarg.h>
#include <string.h>

/* A sum of up to this many values is sent inside the status check. That covers every sum of a
 * conjugate-gradient iteration. */
static constexpr int MAX_INLINE_VALUES = 5;

/* The layout of a status check. Ranks in different operations would deadlock, so each sends a tag that
 * identifies its operation, and the tag's square. The tags are all equal if and only if their variance is
 * zero. */
enum { FAILURE_COUNT, TAG_SUM, TAG_SQUARE_SUM, HEADER_SIZE };

/* The tag of a reduction is not negative. */
enum { END_TAG = -2, PETSC_CALL_TAG = -1 };

vi_status vi_set_petsc_error(vi_error *error, vi_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  error->status = status;
  return status;
}

/* Also sums `count` inline `values` over the ranks. Returns true if no rank has failed. */
static bool check_status(vi_error_scope *scope, bool has_failed, double operation_tag, double *values,
                         size_t count) {
  if (scope->aborted)
    return false;
  double message[HEADER_SIZE + MAX_INLINE_VALUES] = {[FAILURE_COUNT] = has_failed,
                                                     [TAG_SUM] = operation_tag,
                                                     [TAG_SQUARE_SUM] = operation_tag * operation_tag};
  for (size_t k = 0; k < count; k++)
    message[HEADER_SIZE + k] = values[k];
  MPI_Allreduce(MPI_IN_PLACE, message, HEADER_SIZE + MAX_INLINE_VALUES, MPI_DOUBLE, MPI_SUM, scope->comm);
  const bool any_failed = message[FAILURE_COUNT] > 0;
  const bool tags_differ = message[TAG_SUM] * message[TAG_SUM] != scope->rank_count * message[TAG_SQUARE_SUM];
  scope->tag_mismatch = tags_differ && !any_failed;
  scope->aborted = scope->tag_mismatch || (any_failed && !has_failed);
  if (scope->aborted)
    return false;
  for (size_t k = 0; k < count; k++)
    values[k] = message[HEADER_SIZE + k];
  return !has_failed;
}

bool vi_check_all_ranks(vi_error_scope *scope) {
  return check_status(scope, false, PETSC_CALL_TAG, nullptr, 0);
}

void vi_allreduce_checked(void *user, double *values, size_t count, bool is_max) {
  vi_error_scope *scope = user;
  const bool is_inline = count <= MAX_INLINE_VALUES && !is_max;
  const double operation_tag = (double)(2 * (count % 32) + is_max);
  if (check_status(scope, false, operation_tag, values, is_inline ? count : 0) && !is_inline)
    MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_DOUBLE, is_max ? MPI_MAX : MPI_SUM, scope->comm);
}

static PetscErrorCode record_petsc_error(MPI_Comm, int, const char *function, const char *,
                                         PetscErrorCode code, PetscErrorType type, const char *message,
                                         void *user) {
  vi_error_scope *scope = user;
  if (!*scope->petsc_message)
    snprintf(scope->petsc_message, sizeof scope->petsc_message, "%s (in %s)",
             type == PETSC_ERROR_INITIAL ? message : "a callback returned an error", function);
  return code;
}

void vi_begin_error_scope(vi_error_scope *scope, MPI_Comm comm) {
  *scope = (vi_error_scope){.comm = comm};
  MPI_Comm_size(comm, &scope->rank_count);
  PetscPushErrorHandler(record_petsc_error, scope);
}

vi_status vi_end_error_scope(vi_error_scope *scope, vi_status status, vi_error *error) {
  PetscPopErrorHandler();
  const bool has_failed = status != VI_OK && !scope->aborted; /* An aborted rank is not the error's source. */
  if (check_status(scope, has_failed, END_TAG, nullptr, 0))
    return VI_OK;
  if (scope->tag_mismatch)
    return vi_set_petsc_error(
        error, VI_ERROR_INPUT,
        "the ranks are out of step: they reached different collective operations; all ranks must "
        "give the same options and inputs");
  if (has_failed && *scope->petsc_message) {
    /* The library reports a failed callback as a cancellation. */
    const vi_error original = *error;
    vi_set_petsc_error(error, status == VI_CANCELLED ? VI_ERROR_INPUT : status, "%s: %s", original.message,
                       scope->petsc_message);
  }
  return vi_petsc_agree(scope->comm, has_failed ? error->status : VI_OK, error);
}

vi_status vi_petsc_agree(MPI_Comm comm, vi_status status, vi_error *error) {
  const bool has_failed = status != VI_OK;
  int rank, rank_count;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &rank_count);
  int minima[] = {has_failed ? rank : rank_count, has_failed};
  MPI_Allreduce(MPI_IN_PLACE, minima, 2, MPI_INT, MPI_MIN, comm);
  const int first_failed_rank = minima[0];
  const bool all_failed = minima[1];
  if (first_failed_rank == rank_count)
    return VI_OK;
  vi_error first_error = error && has_failed ? *error : (vi_error){};
  first_error.status = status;
  MPI_Bcast(&first_error, sizeof first_error, MPI_BYTE, first_failed_rank, comm);
  if (error && (all_failed || first_failed_rank == 0))
    *error = first_error;
  else if (error)
    vi_set_petsc_error(error, first_error.status, "on rank %d: %s", first_failed_rank, first_error.message);
  return first_error.status;
}
