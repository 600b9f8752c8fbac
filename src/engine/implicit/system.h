/* A problem whose precision matrix is never formed densely. The implicit engines solve weighted Gaussian
 * problems with the precision
 *
 *   A = [H E]' W_d [H E] + L' W_L L + W_x.
 *
 * E holds the unpenalised extra columns. Each W is diagonal, and weights one group of rows: the data rows,
 * the prior rows, and the identity rows of the unknowns themselves. */
#ifndef VI_ENGINE_IMPLICIT_SYSTEM_H
#define VI_ENGINE_IMPLICIT_SYSTEM_H

#include "base/policy.h"
#include "operator/linear_operator.h"
#include "operator/transform.h"
#include <math.h>
#include <varinv/ranks.h>

constexpr int VI_MAX_BLOCK_WIDTH = 64;

typedef struct {
  const struct vi_implicit_engine *engine;
  vi_operator
      operators[VI_ROW_GROUPS]; /* H and L act on x; the identity acts on x and the coefficients of E */
  vi_share local_ranges[VI_ROW_GROUPS]; /* this rank's first row, and the global row count */
  vi_matrix extra_columns;
  vi_matrix null_basis; /* of L, without the coefficients of E */
  size_t rank;          /* of L */
  double prior_log_det; /* as in vi_penalty; NaN if it is unknown */
  /* The transform that diagonalises the prior. If H is a convolution, its transform is used instead. */
  bool has_transform;
  vi_transform_kind transform_kind;
  vi_extents extents;
  bool has_fallback;       /* a dense engine takes over on failure, so iteration limits can be low */
  void *symbolic_analysis; /* used by the sparse engine */
  bool is_distributed;     /* over several MPI ranks */
  /* The consecutive row blocks of L that have their own weights, if there are several. The preconditioner
   * reads only their row counts and their optional diagonals in a transform. */
  const vi_operator *prior_terms;
  size_t prior_term_count;
  vi_preconditioner preconditioner; /* optional, from the caller */
} vi_implicit_system;

/* Returns the number of unknowns on this rank, including the coefficients of E. */
static inline size_t vi_get_system_size(const vi_implicit_system *system) {
  return system->operators[VI_OWN_ROWS].rows;
}

/* Returns the same count over all ranks. */
static inline size_t vi_get_global_system_size(const vi_implicit_system *system) {
  return system->local_ranges[VI_OWN_ROWS].all;
}

static inline size_t vi_get_system_nullity(const vi_implicit_system *system) {
  return vi_get_global_system_size(system) - system->rank;
}

static inline double vi_get_row_weight(vi_weights weights, size_t i) {
  return weights.each ? weights.all * weights.each[i] : weights.all;
}

/* Removes a row's own weight from its marginal variance. */
static inline double vi_get_cavity_variance(double variance, double weight) {
  return variance / fmax(1 - weight * variance, 1e-12);
}

/* The inverse of vi_get_cavity_variance. */
static inline double vi_get_marginal_variance(double cavity, double weight) {
  return cavity / (1 + weight * cavity);
}

/* A request for marginal variances under the covariance A^-1, and its results. The cavity variance of a row
 * is the variance of that row's value with its own weight removed. */
typedef struct {
  /* Output arrays, each of which may be nullptr. */
  double *variance; /* of the unknowns */
  double *cavity[VI_ROW_GROUPS];

  /* Settings for a stochastic engine. Between the two probe limits, it stops when the relative standard error
   * of the sds is below target_error. */
  size_t min_probes, max_probes;
  double target_error;
  double averaging_weight;    /* the weight of the previous cavity variances in a running average */
  bool skips_prior_averaging; /* the rows of L keep only the new probes */
  double tolerance;           /* the absolute tolerance of each probe's solve */
  double progress_fraction;   /* the fraction of the monitor's stage that this request covers */
  uint64_t seed, stream;
  float *one_minus_leverage[VI_ROW_GROUPS]; /* required with each cavity array; the engine maintains it
                                               between requests */

  /* Results. */
  double dof;                  /* the trace of the data and identity rows' leverages, minus the nullity */
  double log_det;              /* of A; NaN if the engine cannot compute it */
  double rms_error, max_error; /* the relative standard errors of the sds */
  size_t probe_count;          /* 0 if the results are exact */
} vi_variance_query;

typedef struct {
  const vi_implicit_system *system;
  vi_pool *pool;
  vi_weights weights[VI_ROW_GROUPS];
  size_t block_width;         /* the maximum number of right-hand sides in one solve */
  double *row_workspace;      /* for one block of any group's rows */
  double *operator_workspace; /* for one block in any group's operator */
  double *pcg_workspace;      /* for three blocks of unknowns */
  void *state;                /* defined by the engine */
  bool has_broken_down;       /* A is not numerically positive definite, or a solve did not converge */
  size_t iteration_count;     /* over all solves */
  size_t max_iterations;      /* for one solve */
  double energy;              /* x' A x, summed over the columns of the last solve */
  double error_amplification; /* an estimate of the maximum of e' A e / r' M^-1 r, for the error e and
                                 residual r; or 0 */
  const char *stage;          /* for the monitor */
  double progress;            /* the completed fraction of that stage */
} vi_system_solver;

typedef struct vi_implicit_engine {
  const char *name;
  bool is_exact; /* the preconditioner is the exact inverse of A */
  vi_status (*prepare)(vi_context *cx, vi_system_solver *solver);
  vi_status (*update)(vi_context *cx, vi_system_solver *solver); /* after the weights have changed */
  vi_status (*precondition)(vi_context *cx, vi_system_solver *solver, vi_matrix in, vi_matrix out);
  vi_status (*compute_variances)(vi_context *cx, vi_system_solver *solver, vi_variance_query *query);
  const struct vi_implicit_tikhonov_ops *tikhonov; /* for white Gaussian noise and a Gaussian prior */
  bool defers_row_variances;                       /* they are expensive, so the Tikhonov moments omit them */
} vi_implicit_engine;

extern const vi_implicit_engine vi_fourier_engine, vi_sparse_engine, vi_krylov_engine;

vi_status vi_create_system_solver(vi_context *cx, vi_pool *pool, const vi_implicit_system *system,
                                  vi_system_solver **solver);

/* `weights` has one element for each group. Their arrays are borrowed. */
vi_status vi_set_solver_weights(vi_context *cx, vi_system_solver *solver, const vi_weights *weights);

/* Views the solver's row workspace as `cols` vectors of one group's rows. All groups share that workspace. */
vi_matrix vi_get_group_workspace(const vi_system_solver *solver, size_t group, size_t cols);

/* out = B x, where B is the group's operator: [H E], L or the identity. */
vi_status vi_apply_group(vi_context *cx, const vi_system_solver *solver, size_t group, vi_matrix x,
                         vi_matrix out);

/* out += factor B' y. */
vi_status vi_add_group_adjoint_product(vi_context *cx, const vi_system_solver *solver, size_t group,
                                       double factor, vi_matrix y, vi_matrix out);

/* out += B' W B x. */
vi_status vi_add_group_precision_product(vi_context *cx, const vi_system_solver *solver, size_t group,
                                         vi_matrix x, vi_matrix out);

/* out = A x, for a contiguous `out`. */
vi_status vi_apply_system_precision(vi_context *cx, const vi_system_solver *solver, vi_matrix x,
                                    vi_matrix out);

/* Returns the mean of a group's weights over all ranks. */
double vi_compute_mean_weight(const vi_context *cx, const vi_system_solver *solver, size_t group);

/* Limits on the squared energy norm e' A e of a solve's error e. Each applies if it is positive:
 *
 *   absolute + objective_fraction * (objective - x' A x),   and   relative * x' A x.
 *
 * If A is the posterior precision, sqrt(e' A e) bounds the error of any linear functional of x, in its sds.
 */
typedef struct {
  double absolute, objective_fraction, objective, relative;
} vi_pcg_tolerance;

/* b = A^-1 b by preconditioned conjugate gradients, for at most block_width columns. A failure to converge
 * sets the solver's has_broken_down, and is not an error. */
vi_status vi_solve_pcg(vi_context *cx, vi_system_solver *solver, vi_matrix b, vi_pcg_tolerance tolerance);

/* Returns the input error that explains a solver's breakdown. */
vi_status vi_report_solver_breakdown(vi_context *cx, const vi_implicit_system *system);

#endif
