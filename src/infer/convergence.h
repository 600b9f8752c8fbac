/* The stopping and damping rules of the loop over sites. */
#ifndef VI_INFER_CONVERGENCE_H
#define VI_INFER_CONVERGENCE_H

#include "infer/site_iteration.h"

/* Each is the most direct measure that the plan and the engine allow. */
typedef enum {
  VI_MARGINAL_CHANGE, /* theta is fixed: the largest change of a marginal, in sds */
  VI_BOUND_CHANGE,    /* theta moves, and the engine has a log determinant: the change of the bound */
  VI_THETA_DRIFT      /* otherwise: theta's drift and the mean's step, in multiples of their noise */
} vi_stopping_criterion;

constexpr int VI_DRIFT_WINDOW = 3;

typedef struct {
  vi_iteration_plan plan;
  vi_stopping_criterion criterion;
  size_t sweep;
  double damping, max_damping;
  double last_measure, checkpoint_measure;
  vi_site_arrays previous[VI_ROW_GROUPS];  /* before the last update, for VI_MARGINAL_CHANGE */
  vi_theta recent_thetas[VI_DRIFT_WINDOW]; /* a ring buffer, for VI_THETA_DRIFT */
} vi_convergence;

vi_status vi_start_convergence(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                               vi_iteration_plan plan, vi_convergence *convergence);

/* After a solve. It sets q->value where the criterion gives one, and clears `is_valid` if that is not finite.
 */
vi_status vi_test_convergence(vi_context *cx, vi_convergence *convergence, vi_approximation *q,
                              bool *is_valid, bool *converged);

/* After the hyperparameters' step. */
void vi_prepare_site_update(vi_convergence *convergence, const vi_approximation *q);

double vi_get_damping(const vi_convergence *convergence, const vi_approximation *q, size_t block);

#endif
