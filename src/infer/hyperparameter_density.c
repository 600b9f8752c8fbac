/* log p(theta | d) = log evidence(theta) + log p(theta). The gradient is a central difference of
 * vi_evaluate_objective, which needs no new sweeps. */
#include "infer/hyperparameter_density.h"

#include "infer/hyperparameter_steps.h"
#include "infer/site_iteration.h"

static_assert(VI_MAX_HYPERPARAMETERS <= VI_MAX_DIMENSIONS);

/* Tolerances of expectation propagation, in sds. The evidence's error is of the order of their squares. */
static constexpr double PRECISE_TOLERANCE = 0.01;
static constexpr double COARSE_TOLERANCE = 0.06;

static constexpr double MIN_CURVATURE = 0.25;

vi_theta vi_make_theta(const vi_site_model *model, const double *coordinates) {
  vi_theta theta = {};
  for (size_t k = 0; k < model->hyperparameters.free_count; k++)
    theta.at[k] = coordinates[k];
  return theta;
}

vi_density_point vi_make_density_point(const vi_approximation *q) {
  vi_density_point point = {.value = q->value, .state = q};
  for (size_t k = 0; k < q->model->hyperparameters.free_count; k++)
    point.position[k] = q->parameters.theta.at[k];
  return point;
}

static vi_log_density make_limited_density(const vi_approximation *q) {
  vi_theta low, high;
  vi_get_theta_limits(q->model, &q->parameters.values, &low, &high);
  vi_log_density density = {.dimension = q->model->hyperparameters.free_count, .data = q};
  for (size_t k = 0; k < density.dimension; k++) {
    density.lower[k] = fmin(low.at[k], q->parameters.theta.at[k]);
    density.upper[k] = fmax(high.at[k], q->parameters.theta.at[k]);
  }
  return density;
}

/* The shape and the scales have the same objective, which shares its value at the centre. */
static vi_effect get_objective_kind(const vi_approximation *q, size_t coordinate) {
  const vi_effect effect = vi_get_free(&q->model->hyperparameters, coordinate)->effect;
  return effect == VI_NOISE_SHAPE ? VI_NOISE_SCALE : effect;
}

static vi_status differentiate(vi_context *cx, const vi_approximation *q, const vi_theta *theta,
                               double *gradient, double *curvature) {
  const double step = fmin(0.5 / sqrt(vi_count_data(q)), 0.03);
  vi_parameters trial = q->parameters;
  double centres[] = {[VI_PRIOR_WEIGHT] = NAN, [VI_NOISE_WHITENING] = NAN, [VI_NOISE_SCALE] = NAN};
  for (size_t k = q->model->hyperparameters.free_count; k-- > 0;) {
    const vi_effect kind = get_objective_kind(q, k);
    if (curvature && isnan(centres[kind]))
      VI_TRY(vi_evaluate_objective(cx, q, kind, theta, &trial, &centres[kind]));
    vi_theta moved = *theta;
    double below, above;
    moved.at[k] = theta->at[k] - step;
    VI_TRY(vi_evaluate_objective(cx, q, kind, &moved, &trial, &below));
    moved.at[k] = theta->at[k] + step;
    VI_TRY(vi_evaluate_objective(cx, q, kind, &moved, &trial, &above));
    gradient[k] = isfinite(above - below) ? (above - below) / (2 * step) : 0;
    if (curvature)
      curvature[k] = fmin(fmax((2 * centres[kind] - below - above) / (step * step), MIN_CURVATURE), 1e12);
  }
  return VI_OK;
}

static vi_status run_ep_at(vi_context *cx, vi_pool *pool, const vi_site_model *model,
                           const vi_approximation *source, const vi_theta *theta, double tolerance,
                           vi_approximation **q) {
  VI_TRY(vi_warm_start(cx, pool, model, source, theta, q));
  return vi_run_ep(cx, *q, tolerance);
}

/* Expectation propagation may fail in one corner of theta's posterior. Updates with half the power replace it
 * there, and their evidence is shifted to agree with the source's. */
static vi_status run_fractional_ep(vi_context *cx, vi_pool *pool, const vi_approximation *source,
                                   const vi_theta *theta, vi_approximation **q) {
  vi_site_model *model = VI_NEW(pool, vi_site_model, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *model = *source->model;
  model->power /= 2;
  vi_approximation *reference;
  VI_TRY(run_ep_at(cx, pool, model, source, nullptr, COARSE_TOLERANCE, &reference));
  if (!isfinite(reference->value))
    return VI_OK;
  VI_TRY(run_ep_at(cx, pool, model, reference, theta, COARSE_TOLERANCE, q));
  (*q)->value += source->value - reference->value;
  return VI_OK;
}

static vi_status evaluate_ep_density(vi_context *cx, vi_pool *pool, const vi_log_density *,
                                     const vi_density_point *start, bool is_precise,
                                     vi_density_point *point) {
  const vi_approximation *source = start->state;
  const vi_theta theta = vi_make_theta(source->model, point->position);
  vi_approximation *q;
  VI_TRY(run_ep_at(cx, pool, source->model, source, &theta, is_precise ? PRECISE_TOLERANCE : COARSE_TOLERANCE,
                   &q));
  if (!is_precise && !isfinite(q->value))
    VI_TRY(run_fractional_ep(cx, pool, source, &theta, &q));
  point->value = q->value;
  point->state = q;
  return VI_OK;
}

/* At fixed marginals a weight looks as well determined as if the data fixed every coefficient, so its
 * curvature is limited by the degrees of freedom. */
static vi_status differentiate_ep_density(vi_context *cx, const vi_log_density *,
                                          const vi_density_point *point, double *gradient,
                                          double *curvature) {
  const vi_approximation *q = point->state;
  const size_t weight_count = vi_count_free(&q->model->hyperparameters, VI_PRIOR_WEIGHT);
  VI_TRY(differentiate(cx, q, &q->parameters.theta, gradient, curvature));
  for (size_t k = 0; curvature && k < weight_count; k++) {
    vi_weight_equation equation = {.dof = vi_sum_leverages(q, VI_DATA_ROWS) +
                                          2 * q->model->noise.hyper.lambda_prior.shape};
    if (weight_count > 1)
      VI_TRY(vi_compute_weight_equation(cx, q, k, &equation));
    curvature[k] = fmax(fmin(curvature[k], equation.dof / 2), MIN_CURVATURE);
  }
  return VI_OK;
}

vi_log_density vi_make_ep_density(const vi_approximation *q) {
  vi_log_density density = make_limited_density(q);
  density.evaluate = evaluate_ep_density;
  density.compute_gradient = differentiate_ep_density;
  return density;
}

/* The bound is a sum of one term for each kind of objective. */
static vi_status evaluate_vb_density(vi_context *cx, vi_pool *, const vi_log_density *density,
                                     const vi_density_point *, bool, vi_density_point *point) {
  static const vi_effect KINDS[] = {VI_PRIOR_WEIGHT, VI_NOISE_WHITENING, VI_NOISE_SCALE};
  const vi_approximation *q = density->data;
  vi_parameters trial = q->parameters;
  point->state = q;
  point->value = q->value;
  for (const vi_effect *kind = KINDS; kind < KINDS + VI_COUNT(KINDS); kind++) {
    vi_theta theta = q->parameters.theta;
    bool is_used = false;
    for (size_t k = 0; k < density->dimension; k++)
      if (get_objective_kind(q, k) == *kind) {
        theta.at[k] = point->position[k];
        is_used = true;
      }
    if (!is_used)
      continue;
    double centre, moved;
    VI_TRY(vi_evaluate_objective(cx, q, *kind, &q->parameters.theta, &trial, &centre));
    VI_TRY(vi_evaluate_objective(cx, q, *kind, &theta, &trial, &moved));
    point->value += moved - centre;
  }
  return VI_OK;
}

static vi_status differentiate_vb_density(vi_context *cx, const vi_log_density *density,
                                          const vi_density_point *point, double *gradient,
                                          double *curvature) {
  const vi_approximation *q = density->data;
  const vi_theta theta = vi_make_theta(q->model, point->position);
  return differentiate(cx, q, &theta, gradient, curvature);
}

vi_log_density vi_make_vb_density(const vi_approximation *q) {
  vi_log_density density = make_limited_density(q);
  density.evaluate = evaluate_vb_density;
  density.compute_gradient = differentiate_vb_density;
  return density;
}
