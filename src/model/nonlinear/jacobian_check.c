/* Compares a model's Jacobian callback with central differences. The error of column j is
 *
 *   |J_j - D_j| / max(|J_j|, |D_j|, rounding error of D_j).
 *
 * A large model is compared along a few random directions instead. */
#include "base/policy.h"
#include "model/nonlinear/jacobian_operator.h"
#include "stats/random.h"

static constexpr uint64_t DIRECTION_COUNT = 3;

/* The dot-product test admits iterative solvers and single precision. */
static constexpr double MAX_ADJOINT_ERROR = 1e-3;

/* Relative changes of K. A later one is tried only if the earlier fail, as they do for a noisy simulator. */
static constexpr double RELATIVE_CHANGES[] = {1e-7, 1e-5, 1e-3};

/* Omits the rows where K is undefined. */
static double compute_squared_value_norm(const vi_tangent *tangent) {
  double sum = 0;
  for (size_t i = 0; i < tangent->jacobian.rows; i++)
    sum += isnan(tangent->value[i]) ? 0 : vi_square(tangent->value[i]);
  return sum;
}

static double compute_column_error(const vi_tangent *analytic, const vi_tangent *numeric, size_t j) {
  double squared_error = 0, analytic_squares = 0, numeric_squares = 0;
  for (size_t i = 0; i < analytic->jacobian.rows; i++) {
    squared_error += vi_square(VI_AT(analytic->jacobian, i, j) - VI_AT(numeric->jacobian, i, j));
    analytic_squares += vi_square(VI_AT(analytic->jacobian, i, j));
    numeric_squares += vi_square(VI_AT(numeric->jacobian, i, j));
  }
  if (squared_error == 0)
    return 0;
  const double step = numeric->steps[j];
  const double rounding_squares =
      step != 0 ? 1e-20 * compute_squared_value_norm(analytic) / vi_square(step) : 0;
  return sqrt(squared_error / fmax(fmax(analytic_squares, numeric_squares), rounding_squares));
}

/* Stops at the first column whose error is NaN. */
static vi_status find_worst_column(vi_context *cx, const vi_evaluator *evaluator, const vi_tangent *analytic,
                                   double *max_error, size_t *column) {
  VI_SCRATCH(scratch);
  vi_evaluator without_jacobian = *evaluator;
  without_jacobian.forward.jacobian = nullptr;
  without_jacobian.forward.jvp = nullptr;
  without_jacobian.forward.sparse_jacobian = nullptr;
  vi_tangent numeric;
  VI_TRY(vi_create_tangent(cx, &scratch, evaluator, &numeric));
  vi_copy_tangent(analytic, &numeric);
  VI_TRY(vi_compute_jacobian(cx, &without_jacobian, VI_CENTRAL, &numeric));
  *max_error = 0;
  *column = 0;
  for (size_t j = 0; j < numeric.jacobian.cols && !isnan(*max_error); j++) {
    const double error = compute_column_error(analytic, &numeric, j);
    if (!(error <= *max_error)) {
      *max_error = error;
      *column = j;
    }
  }
  return VI_OK;
}

/* Draws random signs, except that an unknown next to a bound moves away from it. */
static void draw_direction(const vi_bounds *bounds, const double *x, uint64_t stream, vi_matrix direction) {
  vi_draw_rademacher((vi_random){.family = VI_STREAM_SKETCH, .stream = stream}, 0, direction.values,
                     direction.rows);
  for (size_t j = 0; bounds->low && j < direction.rows; j++) {
    const double margin = 1e-2 * fmin(fabs(x[j]), bounds->high[j] - bounds->low[j]);
    const bool is_near_lower = x[j] - bounds->low[j] <= margin,
               is_near_upper = bounds->high[j] - x[j] <= margin;
    if (is_near_lower || is_near_upper)
      direction.values[j] = is_near_lower - is_near_upper;
  }
}

/* Gives the relative error of `slope`, the Jacobian's product with `direction`. */
static vi_status measure_slope_error(vi_context *cx, const vi_evaluator *evaluator, const vi_tangent *tangent,
                                     vi_matrix direction, vi_matrix slope, double *error) {
  VI_SCRATCH(scratch);
  const vi_matrix point = vi_allocate_matrix(&scratch, direction.rows, 1);
  const vi_matrix values = vi_allocate_matrix(&scratch, slope.rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const double value_norm = sqrt(compute_squared_value_norm(tangent));
  const double slope_norm = sqrt(vi_sum_squares(slope));
  *error = INFINITY;
  for (size_t k = 0; k < VI_COUNT(RELATIVE_CHANGES) && *error > VI_MAX_JACOBIAN_ERROR; k++) {
    const double step =
        RELATIVE_CHANGES[k] * (value_norm > 0 && slope_norm > 0 ? value_norm / slope_norm : 1);
    for (size_t j = 0; j < point.rows; j++)
      point.values[j] = vi_clip_to_bounds(evaluator->bounds, j, tangent->x[j] + step * direction.values[j]);
    VI_TRY(vi_evaluate_model(cx, evaluator, point, values));
    double squared_error = 0, squared_change = 0;
    for (size_t i = 0; i < slope.rows; i++) {
      const double change = isnan(tangent->value[i]) ? 0 : (values.values[i] - tangent->value[i]) / step;
      squared_error += vi_square(change - slope.values[i]);
      squared_change += vi_square(change);
    }
    *error = fmin(*error,
                  squared_error == 0 ? 0 : sqrt(squared_error / fmax(squared_change, vi_square(slope_norm))));
  }
  return VI_OK;
}

/* `scales`, unless nullptr, multiply the directions. The tangent's Jacobian is not read. */
static vi_status measure_directional_error(vi_context *cx, const vi_evaluator *evaluator,
                                           const vi_tangent *tangent, const vi_operator *jacobian,
                                           const double *scales, double *max_error) {
  VI_SCRATCH(scratch);
  const vi_matrix direction = vi_allocate_matrix(&scratch, jacobian->cols, 1);
  const vi_matrix slope = vi_allocate_matrix(&scratch, jacobian->rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  *max_error = 0;
  for (uint64_t k = 0; k < DIRECTION_COUNT; k++) {
    double error;
    draw_direction(evaluator->bounds, tangent->x, k, direction);
    for (size_t j = 0; scales && j < direction.rows; j++)
      direction.values[j] *= scales[j];
    VI_TRY(vi_apply_operator(cx, jacobian, direction, slope));
    VI_TRY(measure_slope_error(cx, evaluator, tangent, direction, slope, &error));
    *max_error = isinf(error) ? *max_error : fmax(*max_error, error); /* The model may fail on that side. */
  }
  return VI_OK;
}

/* The dot-product test w' (J v) = (J' w)' v, with w = J v. */
static vi_status verify_adjoint(vi_context *cx, const vi_operator *jacobian) {
  VI_SCRATCH(scratch);
  const vi_matrix vectors = vi_allocate_matrix(&scratch, jacobian->cols, 2);
  const vi_matrix product = vi_allocate_matrix(&scratch, jacobian->rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_draw_rademacher((vi_random){.family = VI_STREAM_SKETCH, .stream = DIRECTION_COUNT}, 0, vectors.values,
                     vectors.rows);
  VI_TRY(vi_apply_operator(cx, jacobian, vi_view_columns(vectors, 0, 1), product));
  VI_TRY(vi_apply_adjoint(cx, jacobian, product, vi_view_columns(vectors, 1, 1)));
  const double expected = vi_sum_squares(product);
  const double error = fabs(vi_dot(vectors.values, vi_get_column(vectors, 1), vectors.rows) - expected);
  if (error > MAX_ADJOINT_ERROR * expected)
    return VI_INPUT_ERROR(cx, "vjp is not the transpose of jvp: on a random vector the two differ by %.2g%%",
                          100 * error / expected);
  return VI_OK;
}

vi_status vi_verify_jacobian_operator(vi_context *cx, const vi_evaluator *evaluator, const double *x,
                                      const double *value, const vi_operator *jacobian) {
  const vi_tangent tangent = {.x = (double *)x, .value = (double *)value, .jacobian.rows = evaluator->rows};
  double error;
  VI_TRY(measure_directional_error(cx, evaluator, &tangent, jacobian, nullptr, &error));
  if (error > VI_MAX_JACOBIAN_ERROR)
    return VI_INPUT_ERROR(
        cx, "at the start, the Jacobian differs from finite differences by %.0f%% in a random direction",
        100 * error);
  return evaluator->forward.jvp ? verify_adjoint(cx, jacobian) : VI_OK;
}

/* Each unknown contributes about equally to the change in K. One with a tiny column contributes less, because
 * the model would not be linear over its step. */
static vi_status test_random_directions(vi_context *cx, const vi_evaluator *evaluator,
                                        const vi_tangent *tangent, bool *is_consistent) {
  VI_SCRATCH(scratch);
  const size_t size = tangent->jacobian.cols;
  double *scales = vi_allocate_doubles(&scratch, size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const double min_norm = fmax(0.1 * sqrt(vi_sum_squares(tangent->jacobian) / (double)size), 1e-100);
  for (size_t j = 0; j < size; j++)
    scales[j] = min_norm / fmax(sqrt(vi_sum_squares(vi_view_columns(tangent->jacobian, j, 1))), min_norm);
  const vi_operator jacobian = vi_make_dense_operator(&tangent->jacobian);
  double error;
  VI_TRY(measure_directional_error(cx, evaluator, tangent, &jacobian, scales, &error));
  *is_consistent = error <= VI_MAX_JACOBIAN_ERROR;
  return VI_OK;
}

vi_status vi_verify_jacobian(vi_context *cx, const vi_evaluator *evaluator, const vi_tangent *tangent) {
  bool is_consistent = false;
  if (tangent->jacobian.cols > VI_MAX_FULL_JACOBIAN_CHECK)
    VI_TRY(test_random_directions(cx, evaluator, tangent, &is_consistent));
  if (is_consistent)
    return VI_OK;
  double max_error;
  size_t column;
  VI_TRY(find_worst_column(cx, evaluator, tangent, &max_error, &column));
  if (max_error > VI_MAX_JACOBIAN_ERROR)
    return VI_INPUT_ERROR(cx,
                          "at the start, the Jacobian's column %zu differs from finite differences by %.0f%%",
                          column + 1, 100 * max_error);
  return VI_OK;
}

vi_status vi_check_jacobian(vi_forward forward, size_t data_count, const double *x, double *gap,
                            size_t *unknown, vi_error *error) {
  VI_SCRATCH(scratch);
  vi_context cx = {.error = error};
  if (!forward.evaluate || !vi_has_jacobian(&forward) || forward.unknown_count == 0 || data_count == 0)
    return VI_INPUT_ERROR(&cx, "the check needs a model with unknowns, data and a Jacobian");
  const vi_evaluator evaluator = {.forward = forward, .rows = data_count, .bounds = &(vi_bounds){}};
  vi_tangent tangent;
  VI_TRY(vi_create_tangent(&cx, &scratch, &evaluator, &tangent));
  const vi_matrix point = vi_as_column(tangent.x, forward.unknown_count);
  vi_copy_matrix(vi_as_column(x, forward.unknown_count), point);
  VI_TRY(vi_evaluate_model(&cx, &evaluator, point, vi_as_column(tangent.value, data_count)));
  if (vi_has_evaluation_failed(&evaluator, tangent.value))
    return VI_INPUT_ERROR(&cx, "the model fails at this point");
  VI_TRY(vi_compute_jacobian(&cx, &evaluator, VI_CENTRAL, &tangent));
  return find_worst_column(&cx, &evaluator, &tangent, gap, unknown);
}
