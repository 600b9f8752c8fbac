/* The directions of the whitened data that inform a large linearised problem. With the prior covariance
 * C = (L'L)^-1 and the whitened Jacobian J, the Lanczos process on J C J' gives
 *
 *   U' J C J' U = T,   G = J' U,
 *
 * for an orthonormal U and a tridiagonal T. Each column costs one product with J and one with J'. U G' then
 * replaces J, and for every eta the regularised solution is C G (T + eta I)^-1 U' d. */
#ifndef VI_DRIVER_NONLINEAR_DATA_SUBSPACE_H
#define VI_DRIVER_NONLINEAR_DATA_SUBSPACE_H

#include "driver/nonlinear/linearisation.h"
#include "operator/low_rank.h"

/* Applies C, in which the null space of L has a large but finite variance. */
typedef struct {
  vi_operator penalty; /* L */
  double null_precision;
  const vi_penalty *factor; /* of L, on a dense engine; otherwise the rest solves by conjugate gradients */
  vi_implicit_system system;
  vi_low_rank_matrix no_data;
  vi_system_solver *solver;
} vi_prior_covariance;

vi_status vi_create_prior_covariance(vi_context *cx, vi_pool *pool, const vi_model *model,
                                     vi_prior_covariance *covariance);

typedef struct {
  vi_pool *pool;
  const vi_nonlinear_data_set *set;
  const vi_prior_covariance *covariance;
  vi_operator jacobian;   /* before whitening */
  vi_matrix basis, image; /* U and G */
  double *diagonal, *off_diagonal, *workspace;
  vi_matrix next; /* the next column of U, before its normalisation */
  double data_norm;
  size_t max_rank;
} vi_data_subspace;

/* The process starts from the whitened `data`, less the prior mean's image. */
vi_status vi_create_data_subspace(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                                  const vi_prior_covariance *covariance, vi_operator jacobian, vi_matrix data,
                                  vi_data_subspace *subspace);

/* True if the subspace cannot grow: it is invariant, or has reached the limit on its rank. */
bool vi_is_subspace_full(const vi_data_subspace *subspace);

/* True if the newest directions have a signal variance below this multiple of the noise's, and so presumably
 * all that are missing. `threshold` is that multiple times eta. */
bool vi_is_subspace_sufficient(const vi_data_subspace *subspace, double threshold);

vi_status vi_extend_subspace(vi_context *cx, vi_data_subspace *subspace);

/* Returns the eta between the limits that maximises the evidence for white Gaussian noise, and its sigma. */
double vi_estimate_subspace_eta(const vi_data_subspace *subspace, double min_eta, double *sigma);

/* Fills the regularised solution, less the prior mean. */
vi_status vi_solve_in_subspace(vi_context *cx, const vi_data_subspace *subspace, double eta,
                               vi_matrix solution);

/* Gives the approximation of the Jacobian before whitening. It borrows G from the subspace's pool. */
vi_status vi_compress_jacobian(vi_context *cx, const vi_data_subspace *subspace, vi_operator *jacobian);

#endif
