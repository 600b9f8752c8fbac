/* Evaluates a nonlinear forward model K and its Jacobian: in parallel if K is thread-safe, and with failures
 * as NaN. */
#ifndef VI_MODEL_NONLINEAR_FORWARD_H
#define VI_MODEL_NONLINEAR_FORWARD_H

#include "base/matrix.h"
#include "model/bounds.h"

/* A value or a derivative of this magnitude counts as a failure, so that sums of squares cannot overflow. */
constexpr double VI_MAX_MODEL_VALUE = 1e100;

typedef struct {
  vi_forward forward;
  size_t rows;
  bool is_logarithmic; /* the evaluator returns log K */
  const double *data;  /* K may be undefined in rows where this is NaN, and in all rows if it is nullptr */
  const vi_bounds *bounds;
  atomic_size_t *evaluation_count; /* counts the evaluations; or nullptr */
} vi_evaluator;

/* Evaluates each column of x. Both matrices are contiguous. A column where K fails is all NaN. */
vi_status vi_evaluate_model(vi_context *cx, const vi_evaluator *evaluator, vi_matrix x, vi_matrix values);
bool vi_has_evaluation_failed(const vi_evaluator *evaluator, const double *values);

/* The value and the Jacobian of K at x. */
typedef struct {
  double *x, *value;
  vi_matrix jacobian; /* zero in a row where K is undefined */
  double *steps;      /* adaptive finite-difference steps; 0 before the first use */
} vi_tangent;

vi_status vi_create_tangent(vi_context *cx, vi_pool *pool, const vi_evaluator *evaluator,
                            vi_tangent *tangent);
void vi_copy_tangent(const vi_tangent *source, const vi_tangent *destination);

/* Finite-difference schemes: one-sided without a step search, one-sided, and central, which costs twice as
 * much. */
typedef enum { VI_ONE_SIDED_FIXED_STEP, VI_ONE_SIDED, VI_CENTRAL } vi_difference_scheme;

/* Fills the Jacobian at a point whose value is set: from the model's callback, or else by finite differences
 * within the bounds. A column that cannot be computed is NaN. */
vi_status vi_compute_jacobian(vi_context *cx, const vi_evaluator *evaluator, vi_difference_scheme scheme,
                              const vi_tangent *tangent);

/* Fails if tangent->jacobian, from the model's callback, disagrees with finite differences. */
vi_status vi_verify_jacobian(vi_context *cx, const vi_evaluator *evaluator, const vi_tangent *tangent);

/* Adapts a callback for a single point to the columns of x. */
int vi_evaluate_each_point(int (*evaluate)(void *user, const double *x, double *values), void *user,
                           vi_matrix x, vi_matrix values);

#endif
