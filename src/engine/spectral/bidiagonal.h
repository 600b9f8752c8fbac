/* Tikhonov regularisation with an upper bidiagonal matrix B, the core of a bidiagonalisation:
 *
 *   minimise |B y - c|^2 + (eta - shift) |y|^2.
 *
 * An L D L' recurrence costs O(size) for each eta, and solves VI_LANES values of eta at once. */
#ifndef VI_ENGINE_SPECTRAL_BIDIAGONAL_H
#define VI_ENGINE_SPECTRAL_BIDIAGONAL_H

#include "base/matrix.h"

typedef struct {
  size_t size;
  double *diagonal, *superdiagonal; /* `size` entries each; the last superdiagonal entry is 0 */
  double shift;                     /* B'B is the Gram matrix plus this; no eta may be smaller */
} vi_bidiagonal;

/* One data set in the coordinates of a bidiagonalisation. */
typedef struct {
  const vi_bidiagonal *core;
  size_t nullity;
  const double *null_coefficients; /* coefficients of the unpenalised directions */
  const double *rotated_data;      /* c = U' data */
  double squared_residual;         /* the squared norm of the data outside the range of U */
} vi_reduced_problem;

typedef struct {
  double log_det;   /* of I + Gram / eta */
  double objective; /* misfit + eta * penalty */
  double dof;       /* of the penalised directions */
  double misfit, penalty;
} vi_tikhonov_terms;

/* The extreme eigenvalues of B'B, to six digits. */
void vi_compute_extreme_eigenvalues(const vi_bidiagonal *core, double *smallest, double *largest);

/* b = B^-1 b or B'^-1 b. */
void vi_solve_bidiagonal(const vi_bidiagonal *core, bool transpose, vi_matrix b);

/* Fills log_det, objective and dof. With `work` of vi_get_terms_workspace_size doubles, also misfit and
 * penalty. */
void vi_compute_reduced_terms(const vi_reduced_problem *data, const double *eta, size_t count, double *work,
                              vi_tikhonov_terms *terms);
size_t vi_get_terms_workspace_size(const vi_bidiagonal *core);

/* The two steps of a posterior draw at one eta. The first factors into `work`, and returns the objective.
 * The second maps standard normal `coefficients` to the null-space and the penalised coefficients. */
double vi_factor_reduced_problem(const vi_reduced_problem *data, double eta, double *work);
void vi_draw_reduced_coefficients(const vi_reduced_problem *data, const double *work, double sigma,
                                  double *coefficients);

/* Posterior moments of linear functionals, at a noise variance of 1. Row i of `rows` holds a functional's
 * weights on all coefficients. Column i of `mean` and `variance` receives its moments at each eta; their row
 * count must be a multiple of VI_LANES. */
vi_status vi_compute_reduced_marginals(vi_context *cx, const vi_reduced_problem *data, const double *eta,
                                       size_t count, vi_matrix rows, vi_matrix mean, vi_matrix variance);

/* b = S b or S' b, where S S' is the covariance of all coefficients for unit noise. */
vi_status vi_apply_reduced_covariance_root(vi_context *cx, const vi_reduced_problem *data, double eta,
                                           bool transpose, vi_matrix b);

#endif
