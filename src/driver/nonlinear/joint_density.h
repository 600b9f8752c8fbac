/* The exact posterior density of a parametric model's unknowns and hyperparameters, in coordinates
 *
 *   u = (z, phi, theta),   c = c_ls(phi) + sigma R(phi)^-1 z,
 *
 * where c_ls and R come from variable projection. The linear unknowns c are strongly curved functions of phi,
 * but z is nearly standard normal and independent of it. */
#ifndef VI_DRIVER_NONLINEAR_JOINT_DENSITY_H
#define VI_DRIVER_NONLINEAR_JOINT_DENSITY_H

#include "driver/nonlinear/profile.h"
#include "driver/nonlinear/separable.h"

/* A flat prior is multiplied by 1 / (1 + (distance / scale)^4), with the distance from the nearest mode. Each
 * matrix has a column for each mode. */
typedef struct {
  vi_matrix centres;
  vi_matrix scales; /* rows 2 j and 2 j + 1 apply below and above the centre; they may be infinite */
  const vi_profile_side *sides; /* whose barriers truncate the prior; or nullptr */
} vi_prior_taper;

/* It serves one thread. */
typedef struct {
  const vi_fit *fit;
  const vi_prior_taper *taper;
  vi_projector projector;
  vi_hyperparameter_list hyperparameters;
  vi_factor factor;
  vi_parameters parameters;
  size_t dimension;
  double *innovations;
} vi_joint_density;

/* `fit` gives the noise model. `sqrt_weights` may be nullptr, and affects only the coordinates. */
vi_status vi_create_joint_density(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                                  const vi_fit *fit, const double *sqrt_weights, const vi_prior_taper *taper,
                                  vi_joint_density **density);

vi_hyperparameter_values vi_decode_hyperparameters(const vi_joint_density *density, const double *u);

/* Gives the unknowns x at u, and the log density of u up to a constant. */
vi_status vi_evaluate_joint_density(vi_context *cx, vi_joint_density *density, const double *u, double *x,
                                    double *log_density);

/* Fills z and phi in u from the unknowns x. Its theta must be set. */
vi_status vi_encode_unknowns(vi_context *cx, const vi_joint_density *density, const double *x, double *u);

#endif
