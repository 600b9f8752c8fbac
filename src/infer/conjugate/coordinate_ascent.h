/* Coordinate ascent for vb, vb-point and map in the conjugate model. Each sweep solves for x at (lambda,
 * tau), and then sets
 *
 *   lambda = (a0 + r/2 - offset) / (E|Lx|^2 / 2 + b0),   tau = (a1 + n/2 - offset) / (E|Hx - d|^2 / 2 + b1),
 *
 * for the hyperpriors lambda ~ Gamma(a0, b0) and tau ~ Gamma(a1, b1), n data, and L of rank r. */
#ifndef VI_INFER_CONJUGATE_COORDINATE_ASCENT_H
#define VI_INFER_CONJUGATE_COORDINATE_ASCENT_H

#include "infer/conjugate/conjugate_model.h"

typedef struct {
  double eta, tau;
} vi_eta_tau;

typedef struct {
  bool includes_covariance; /* the expectations are over q(x); otherwise x is a point estimate */
  double shape_offset;      /* 0 sets lambda and tau to their means, 1 to their modes */
} vi_ascent_rule;

typedef enum { VI_ETA_INTERIOR, VI_ETA_AT_LOWER_LIMIT, VI_ETA_AT_UPPER_LIMIT } vi_eta_position;

/* The Gamma shapes a0 + r/2 and a1 + n/2. A fixed eta ties lambda to tau, whose shape is then their sum. */
double vi_get_lambda_shape(const vi_conjugate_model *model);
double vi_get_tau_shape(const vi_conjugate_model *model);

/* The derivative of the log marginal likelihood with respect to log eta. Its zeros are the fixed points of
 * vb. */
double vi_compute_evidence_derivative(const vi_conjugate_model *model, double eta,
                                      const vi_tikhonov_terms *terms);

/* Finds the fixed point of vb with the highest ELBO, or the limit of eta towards which the ELBO increases. */
vi_status vi_find_best_fixed_point(vi_context *cx, const vi_conjugate_model *model, vi_eta_tau *point);

/* Sweeps to convergence or to a limit of eta, and gives `fit` the conditional posterior at the last point. */
vi_status vi_run_coordinate_ascent(vi_context *cx, const vi_conjugate_model *model,
                                   const vi_settings *settings, vi_ascent_rule rule, vi_fit *fit,
                                   vi_eta_tau *point, vi_eta_position *position);

#endif
