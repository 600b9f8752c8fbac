/* The one loop over sites, for both methods on every engine. */
#ifndef VI_INFER_SITE_ITERATION_H
#define VI_INFER_SITE_ITERATION_H

#include "infer/approximation.h"
#include "infer/fit.h"

typedef enum { VI_VARIATIONAL_BAYES, VI_EXPECTATION_PROPAGATION } vi_site_rule;
typedef enum { VI_STEP_NOTHING, VI_STEP_NOISE, VI_STEP_ALL } vi_theta_steps;

typedef struct {
  vi_site_rule rule;    /* a factor that lacks it takes the other */
  vi_theta_steps steps; /* the hyperparameters that each sweep moves towards their mode */
  double tolerance;     /* in the units of the stopping rule; see convergence.h */
  size_t max_sweeps;
  vi_fit *history; /* receives each sweep of the variational bound; or nullptr */
} vi_iteration_plan;

/* Iterates from the current state. With VI_LOG_DETERMINANT it sets q->value, which is minus infinity if the
 * precision or a cavity stays improper, or if the sweeps at a fixed theta do not converge. */
vi_status vi_iterate_sites(vi_context *cx, vi_approximation *q, vi_iteration_plan plan, bool *converged);

/* Expectation propagation at a fixed theta, until no marginal moves by `tolerance` sds. */
vi_status vi_run_ep(vi_context *cx, vi_approximation *q, double tolerance);

/* Variational Bayes, until the state is near enough to a fixed point to serve as a start. */
vi_status vi_run_coarse_vb(vi_context *cx, vi_approximation *q);

/* For an engine without VI_LOG_DETERMINANT, whose search for theta's mode is this loop. */
vi_status vi_run_to_mode(vi_context *cx, vi_approximation *q, vi_site_rule rule, vi_theta_steps steps,
                         bool *converged);

#endif
