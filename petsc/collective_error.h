/* Collective error handling: a failure on one rank must not leave the others blocked in a collective call.
 *
 * Before each collective call, all ranks take part in a status check, which is an MPI_Allreduce of fixed
 * length. A rank that has failed joins exactly one more check, in which it reports the failure. The others
 * receive that at whichever check they have reached, and skip all further communication. */
#ifndef VI_PETSC_COLLECTIVE_ERROR_H
#define VI_PETSC_COLLECTIVE_ERROR_H

#include <varinv/petsc.h>

typedef struct {
  MPI_Comm comm;
  int rank_count;
  bool tag_mismatch;       /* the ranks reached a check from different operations */
  bool aborted;            /* another rank has failed, or the tags differed */
  char petsc_message[400]; /* of the first PETSc error on this rank */
} vi_error_scope;

/* Between these two calls, PETSc's errors are recorded and not printed. The second takes this rank's status,
 * and returns the same status and message on all ranks. */
void vi_begin_error_scope(vi_error_scope *scope, MPI_Comm comm);
vi_status vi_end_error_scope(vi_error_scope *scope, vi_status status, vi_error *error);

/* The status check. Returns true if no rank has failed. */
bool vi_check_all_ranks(vi_error_scope *scope);

/* The `reduce` callback of vi_ranks, with a status check. `user` is the scope. */
void vi_allreduce_checked(void *user, double *values, size_t count, bool is_max);

/* Sets `error`, and returns `status`. */
[[gnu::format(printf, 3, 4)]] vi_status vi_set_petsc_error(vi_error *error, vi_status status,
                                                           const char *format, ...);

#define VI_TRY(call)                                                                                         \
  do {                                                                                                       \
    const vi_status status_ = (call);                                                                        \
    if (status_ != VI_OK)                                                                                    \
      return status_;                                                                                        \
  } while (0)

/* Makes a collective PETSc call after a status check, and returns from the enclosing function on an error. */
#define VI_TRY_COLLECTIVE(scope, call)                                                                       \
  do {                                                                                                       \
    const PetscErrorCode code_ = vi_check_all_ranks(scope) ? (call) : PETSC_ERR_MPI;                         \
    if (code_)                                                                                               \
      return code_;                                                                                          \
  } while (0)

/* Converts a PETSc error code to a status. vi_end_error_scope appends PETSc's message. */
static inline vi_status vi_convert_petsc_code(PetscErrorCode code, vi_error *error) {
  if (!code)
    return VI_OK;
  return vi_set_petsc_error(error, code == PETSC_ERR_MEM ? VI_ERROR_MEMORY : VI_ERROR_INPUT, "PETSc failed");
}

#endif
