/* Variable projection. If K(x) = K0(phi) + A(phi) c is affine in some unknowns c, then for each value of the
 * others, phi, linear least squares gives c. A model without such unknowns has an A without columns. */
#ifndef VI_DRIVER_NONLINEAR_SEPARABLE_H
#define VI_DRIVER_NONLINEAR_SEPARABLE_H

#include "driver/nonlinear/linearisation.h"

/* A projector serves one thread. Its matrices describe the last point that was factorised. */
typedef struct {
  const vi_nonlinear_data_set *set;
  const double *sqrt_weights; /* of the whitened rows; or nullptr */
  const size_t *unknowns;     /* c, and then phi */
  size_t linear_count;
  vi_matrix basis, whitened; /* [d - K0, A], before and after whitening */
  vi_matrix orthogonal;      /* the workspace of the QR factorisation */
  vi_matrix triangle;        /* R. A column that depends on the earlier ones has a zero diagonal */
  double *coefficients;      /* the least-squares c, which ignores the bounds */
  double *residual;          /* d - K(x), whitened but not weighted */
  double *point;
} vi_projector;

vi_status vi_create_projector(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                              const double *sqrt_weights, vi_projector *projector);

/* Evaluates the model and solves for c, at the phi of x. `is_finite` is false if the model fails there. */
vi_status vi_factorise_linear_part(vi_context *cx, const vi_projector *projector, const double *x,
                                   bool *is_finite);

/* Fills the residual for the c of x, after a factorisation at its phi. */
void vi_update_projected_residual(const vi_projector *projector, const double *x);

/* Both of the above, with the c of x set to the solution, clipped to the bounds. `misfit` is the unweighted
 * sum of squared residuals, or infinite if the model fails. */
vi_status vi_project_linear_unknowns(vi_context *cx, const vi_projector *projector, double *x,
                                     double *misfit);

/* Turns the whitened Jacobian at x into Kaufman's Jacobian of the projected residual: the columns of phi lose
 * their part in the span of A, and those of c become zero. */
vi_status vi_project_jacobian(vi_context *cx, const vi_projector *projector, const double *x,
                              vi_matrix jacobian);

/* Returns the approximate time of one projection. */
double vi_estimate_projection_seconds(const vi_projector *projector);

/* The Laplace approximation at a tangent's point, in the order of the projector's unknowns. */
typedef struct {
  vi_matrix precision_root, covariance_root; /* upper triangles, each the inverse of the other */
  double *sd;                                /* of each unknown, in the model's order */
} vi_local_gaussian;

/* The noise has the sd `sigma` after whitening and weighting. An sd is at most max_sd[j], unless that array
 * is nullptr, and is NaN if the precision is singular. */
vi_status vi_compute_local_gaussian(vi_context *cx, vi_pool *pool, const vi_projector *projector,
                                    const vi_tangent *tangent, double sigma, const double *max_sd,
                                    vi_local_gaussian *gaussian);

#endif
