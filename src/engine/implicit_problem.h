/* The weighted problem of the sparse and Krylov engines, in the unknowns themselves. Each solve starts from
 * the last mean, so there is one problem for a fit, and it is updated in place. */
#ifndef VI_ENGINE_IMPLICIT_PROBLEM_H
#define VI_ENGINE_IMPLICIT_PROBLEM_H

#include "engine/implicit/tikhonov_terms.h"
#include "engine/interface.h"
#include "operator/whitening.h"

typedef struct {
  const vi_implicit_system *system;
  const vi_whitening *whitening;
  const double *data; /* on all rows of H, and 0 in a missing one */
  uint64_t seed;
  vi_pool *result_pool; /* owns the arrays that a posterior may keep: the mean and the precisions */
} vi_implicit_operators;

typedef struct {
  vi_weighted_problem base;
  vi_implicit_operators operators;
  vi_pool *pool;
  vi_system_solver *solver;
  vi_matrix mean, step;
  size_t solve_count;
  /* On the rows of H, L and the identity; nullptr for an absent block. */
  double *weights[VI_ROW_GROUPS], *cavity_variances[VI_ROW_GROUPS];
  float *cavity_sums[VI_ROW_GROUPS];
} vi_implicit_problem;

constexpr unsigned VI_IMPLICIT_CAPABILITIES = VI_ROW_WEIGHTS;

extern const vi_solver_ops vi_implicit_solver;

/* Adds the block of the prior or the bounds, with equal sites. If the sites will be exact, the block gets
 * unbiased marginal variances in place of cavities. */
vi_status vi_add_implicit_block(vi_context *cx, vi_implicit_problem *problem, size_t block, double precision,
                                bool has_exact_sites);

/* A final solve, with the variances that `request` asks for. Unless `is_copied`, the results share the
 * problem's arrays, and the problem is then good only for reading the data's sites. */
vi_status vi_save_implicit_component(vi_context *cx, vi_implicit_problem *problem, vi_variance_query *request,
                                     bool is_copied, vi_implicit_tikhonov_moments *moments,
                                     vi_weights *weights);

#endif
