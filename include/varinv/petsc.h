/* varinv-petsc: solves a problem whose matrices and vectors are spread over MPI ranks. docs/petsc.md is the
 * guide.
 *
 * Every call is collective on H's communicator. If one fails on any rank, all return the same status and
 * message. */
#ifndef VARINV_PETSC_H
#define VARINV_PETSC_H

#include <petscmat.h>
#include <varinv/varinv.h>

#ifdef __cplusplus
extern "C" {
#endif

/* All are borrowed for the call. A matrix is of any type that has MatMult and MatMultTranspose. */
typedef struct {
  Mat H;
  Vec d;      /* laid out as H's rows; NaN marks a missing datum */
  Mat L;      /* with H's layout of columns; or NULL, for the prior identity or sparse */
  Vec sigmas; /* of the data, known up to a common factor; or NULL */
} vi_petsc_inputs;

typedef struct {
  Vec mean, sd, lower, upper; /* laid out as H's columns */
  Vec fitted, outliers;       /* and as its rows. An outlier is 1, and any other datum 0 */
  /* The rest is the same on all ranks. */
  vi_info info;
  vi_summary sigma, lambda, eta, nu, alpha; /* one that the model lacks has no name */
  char warnings[4096], reasons[4096];       /* a line for each */
} vi_petsc_result;

/* The problem brings its options and its monitor. Unless they or OMP_NUM_THREADS say otherwise, a rank uses
 * one thread. */
VI_API vi_status vi_petsc_solve(vi_problem *problem, vi_petsc_inputs inputs, vi_petsc_result *result,
                                vi_error *error);

/* Destroys the vectors. After a failure there are none, and this does nothing. */
VI_API void vi_petsc_result_free(vi_petsc_result *result);

/* Assembles the L of the prior diff1, for unknowns that have this shape and the layout of H's columns. */
VI_API vi_status vi_petsc_differences(Mat H, size_t axes, const size_t *shape, Mat *L, vi_error *error);

/* For a program's own steps: gives every rank the status and the message of the first one that failed. */
VI_API vi_status vi_petsc_agree(MPI_Comm comm, vi_status status, vi_error *error);

#ifdef __cplusplus
}
#endif

#endif
