/* Minimises |(B x(theta) - b) / sigma|^2 + |sqrt(weight) D theta - e|^2 + sum_j ridge_j (theta_j - mean_j)^2
 * for a positive x(theta). The last two terms are a Gaussian prior, in which D takes differences. */
#ifndef VI_INFER_ADAPTIVE_GAUSS_NEWTON_H
#define VI_INFER_ADAPTIVE_GAUSS_NEWTON_H

#include "infer/adaptive/compressed.h"

/* One member of the model average. */
typedef struct {
  size_t size;       /* of theta */
  size_t peak_size;  /* parameters per peak; 0 if x = exp(theta) */
  vi_matrix stencil; /* row-major. Column i holds row i of D, from its diagonal on; empty for peaks */
  double weight;
  const double *mean, *ridge;
  double *mode;
  double log_prior; /* of the member, with the prior's normaliser */
  double sigma, dof, log_evidence;
} vi_positive_model;

typedef struct vi_gauss_newton vi_gauss_newton;

vi_status vi_create_gauss_newton(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                 vi_gauss_newton **solver);

/* Half the log determinant of the prior's precision. */
double vi_compute_prior_normaliser(vi_gauss_newton *solver, const vi_positive_model *model);

/* Moves the mode from its initial value, at the model's sigma, and sets the Laplace log evidence. */
void vi_find_positive_mode(vi_gauss_newton *solver, vi_positive_model *model);

/* Fills dx / db at the mode, sets dof, and returns the sigma that the residuals imply. */
double vi_compute_positive_gain(vi_gauss_newton *solver, vi_positive_model *model, vi_matrix gain);

/* x at the mode, and b - B x. */
void vi_evaluate_positive_mode(vi_gauss_newton *solver, const vi_positive_model *model, double *x,
                               double *residual);

/* Fills two columns with an antithetic pair of draws: modes for randomly perturbed data and prior means. */
void vi_draw_positive_pair(vi_gauss_newton *solver, const vi_positive_model *model, double sigma,
                           vi_random *random, vi_matrix pair);

/* A Hamiltonian trajectory under the model's exact posterior, with sigma integrated out. */
typedef struct {
  double step_size;
  int step_count;
  double acceptance; /* receives the Metropolis probability */
} vi_trajectory;

/* Makes the Hessian at the mode the solver's mass matrix. The solver then serves only these two functions. */
void vi_prepare_positive_metric(vi_gauss_newton *solver, const vi_positive_model *model);

/* Moves theta if the trajectory is accepted. It fills x, and returns the sum of squares of the data. */
double vi_run_positive_trajectory(vi_gauss_newton *solver, vi_trajectory *trajectory, vi_random *random,
                                  double *theta, double *x);

#endif
