/* Spreads one problem over the ranks of a parallel job, without naming any MPI type. petsc.h is built on
 * this, and is the easier way.
 *
 * Each rank holds a run of the data, of the unknowns and of the rows of L, any of which may be empty. It
 * gives H and L as operators on those runs, and they exchange what they need. All ranks set the same options,
 * and call vi_solve together. A result's vectors and outliers are the rank's own. Its covariance, resolution
 * and draws are refused. */
#ifndef VARINV_RANKS_H
#define VARINV_RANKS_H

#include <varinv/varinv.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The engine solves systems with the matrix H' W H + L' W L + W. Each W is diagonal, on a group of rows. */
typedef enum { VI_DATA_ROWS, VI_PRIOR_ROWS, VI_OWN_ROWS, VI_ROW_GROUPS } vi_row_group_kind;

/* Where this rank's run starts among all the rows of a group. */
typedef struct {
  size_t first, all;
} vi_share;

/* Row i weighs all * each[i], or just `all` if `each` is NULL. */
typedef struct {
  double all;
  const double *each;
} vi_weights;

/* A fixed, symmetric and positive definite stand-in for the inverse of that matrix. Each returns 0, or else
 * cancels. */
typedef struct {
  /* Takes each group's new weights, and an estimate of the diagonal of H' W H + W. */
  int (*update)(void *user, const vi_weights *weights, const double *diagonal);
  int (*apply)(void *user, const double *in, double *out);
  void *user;
} vi_preconditioner;

typedef struct {
  /* Adds `values` over all ranks in place, or takes their largest. Every rank must get the same bits. */
  void (*reduce)(void *user, double *values, size_t count, bool largest);
  void *user;
  vi_share shares[VI_ROW_GROUPS];   /* without an L, the prior's are the unknowns' own */
  vi_preconditioner preconditioner; /* all zeros leaves the engine's own, which is diagonal */
} vi_ranks;

/* All zeros makes the problem a whole one again. */
VI_API void vi_set_ranks(vi_problem *problem, vi_ranks ranks);

#ifdef __cplusplus
}
#endif

#endif
