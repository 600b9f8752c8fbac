/* Jacobians by adaptive finite differences,
 *
 *   J_j = (K(x + h e_j) - K(x)) / h   or   (K(x + h e_j) - K(x - h e_j)) / (2 h).
 *
 * Each step h is chosen to change K by a fixed fraction of its norm, so it depends on neither the unit nor
 * the origin of the unknown. */
#include "model/nonlinear/jacobian_operator.h"

static constexpr int MAX_ATTEMPTS = 8;

/* The relative change in K that balances truncation and rounding, for one-sided and for central
 * differences. */
static constexpr double TARGET_CHANGE[] = {1e-7, 3e-6};

vi_status vi_create_tangent(vi_context *cx, vi_pool *pool, const vi_evaluator *evaluator,
                            vi_tangent *tangent) {
  const size_t size = evaluator->forward.unknown_count;
  *tangent = (vi_tangent){.x = vi_allocate_doubles(pool, size),
                          .value = vi_allocate_doubles(pool, evaluator->rows),
                          .jacobian = vi_allocate_matrix(pool, evaluator->rows, size),
                          .steps = VI_NEW(pool, double, size)};
  return vi_check_allocation(cx, pool);
}

void vi_copy_tangent(const vi_tangent *source, const vi_tangent *destination) {
  const size_t row_count = source->jacobian.rows;
  const size_t size = source->jacobian.cols;
  vi_copy_matrix(vi_as_column(source->x, size), vi_as_column(destination->x, size));
  vi_copy_matrix(vi_as_column(source->steps, size), vi_as_column(destination->steps, size));
  vi_copy_matrix(vi_as_column(source->value, row_count), vi_as_column(destination->value, row_count));
  vi_copy_matrix(source->jacobian, destination->jacobian);
}

static vi_status call_jacobian(vi_context *cx, const vi_evaluator *evaluator, const vi_tangent *tangent) {
  VI_SCRATCH(scratch);
  const vi_matrix row_major =
      vi_view_transpose(vi_allocate_matrix(&scratch, tangent->jacobian.cols, evaluator->rows));
  VI_TRY(vi_check_allocation(cx, &scratch));
  const int status = evaluator->forward.jacobian(evaluator->forward.user, tangent->x, row_major.values);
  if (status < VI_FORWARD_DONE)
    return VI_FAIL(cx, VI_CANCELLED, "the Jacobian's callback asked to stop");
  vi_copy_matrix(row_major, tangent->jacobian);
  for (size_t i = 0; i < evaluator->rows; i++) {
    const vi_matrix row = vi_view_rows(tangent->jacobian, i, 1);
    if (status != VI_FORWARD_DONE)
      vi_fill_matrix(row, NAN);
    else if (isnan(tangent->value[i]))
      vi_fill_matrix(row, 0);
    else if (evaluator->is_logarithmic)
      vi_scale_matrix(row, exp(-tangent->value[i]));
  }
  return VI_OK;
}

static vi_status assemble_jacobian(vi_context *cx, const vi_evaluator *evaluator, const vi_tangent *tangent) {
  VI_SCRATCH(scratch);
  vi_operator jacobian;
  vi_matrix dense;
  VI_TRY(vi_create_jacobian_operator(cx, &scratch, evaluator, tangent->x, tangent->value, &jacobian));
  VI_TRY(vi_assemble_operator(cx, &scratch, &jacobian, &dense));
  vi_copy_matrix(dense, tangent->jacobian);
  return VI_OK;
}

/* The two values of one unknown at which K is evaluated. Either may equal x. */
typedef struct {
  double point[2];
  const double *value[2];
} difference_stencil;

typedef struct {
  double first, second;
} difference_norms;

/* Fills `column` with the difference quotient. */
static difference_norms compute_differences(const vi_tangent *tangent, difference_stencil stencil,
                                            double *column) {
  const double inverse_width = 1 / (stencil.point[1] - stencil.point[0]);
  double first_squares = 0, second_squares = 0;
  for (size_t i = 0; i < tangent->jacobian.rows; i++) {
    const double first = stencil.value[1][i] - stencil.value[0][i];
    const double second = stencil.value[1][i] + stencil.value[0][i] - 2 * tangent->value[i];
    column[i] = isnan(second) ? 0 : first * inverse_width;
    first_squares += isnan(second) ? 0 : first * first;
    second_squares += isnan(second) ? 0 : second * second;
  }
  return (difference_norms){.first = sqrt(first_squares), .second = sqrt(second_squares)};
}

/* On the log scale, differences are already relative, so each defined row counts as 1. */
static double compute_value_norm(const vi_evaluator *evaluator, const double *values) {
  double square_sum = 0;
  for (size_t i = 0; i < evaluator->rows; i++) {
    const double square = evaluator->is_logarithmic ? 1 : vi_square(values[i]);
    square_sum += isnan(values[i]) ? 0 : square;
  }
  return sqrt(square_sum);
}

/* Fills column j if possible, and returns the factor by which to change its step, or 1 to accept it. */
static double assess_step(const vi_evaluator *evaluator, const vi_tangent *tangent, size_t j,
                          difference_stencil stencil, bool is_central) {
  bool is_two_sided = stencil.point[0] != tangent->x[j] && stencil.point[1] != tangent->x[j];
  for (int end = 0; end < 2; end++)
    if (vi_has_evaluation_failed(evaluator, stencil.value[end])) {
      stencil.point[end] = tangent->x[j];
      stencil.value[end] = tangent->value;
      is_two_sided = false;
    }
  if (stencil.point[0] == stencil.point[1])
    return is_central ? 0.01 : -0.1;
  const difference_norms norms = compute_differences(tangent, stencil, vi_get_column(tangent->jacobian, j));
  const double value_norm = compute_value_norm(evaluator, tangent->value);
  const double change_ratio = norms.first / (TARGET_CHANGE[is_central] * value_norm);
  const double relative_step = fabs(tangent->steps[j] / tangent->x[j]);
  const bool can_shrink = relative_step > 1e-12;
  if (change_ratio > 30 && value_norm > 0 && can_shrink)
    return fmax(1 / change_ratio, fmax(1e-6, 1e-13 / relative_step));
  if (is_two_sided && norms.second > 1e-3 * norms.first && norms.second > 1e-13 * value_norm && can_shrink)
    return 0.1;
  /* The step may exceed 1e-3 |x| only if K is known to be linear over it. */
  const bool is_linear = isinf(relative_step) || (is_two_sided && norms.first > 0 &&
                                                  norms.second < 1e-13 * value_norm + 1e-7 * norms.first);
  const bool is_curved = is_two_sided && norms.second > 1e-13 * value_norm + 1e-5 * norms.first;
  const double growth = fmin(fmin(1 / change_ratio, 1e3), is_linear ? INFINITY : 1e-3 / relative_step);
  return change_ratio < 0.01 && growth > 3 && !is_curved ? growth : 1;
}

/* A one-sided step that would cross a bound also gets a point in the opposite direction. */
static difference_stencil make_stencil(const vi_evaluator *evaluator, const vi_tangent *tangent, size_t j,
                                       bool is_central) {
  const double x = tangent->x[j];
  const double step = tangent->steps[j];
  const bool crosses_bound = vi_has_finite_bound(evaluator->bounds, j) &&
                             vi_clip_to_bounds(evaluator->bounds, j, x + step) != x + step;
  difference_stencil stencil = {.point = {is_central || crosses_bound ? x - step : x, x + step},
                                .value = {tangent->value, tangent->value}};
  for (int end = 0; end < 2 && vi_has_finite_bound(evaluator->bounds, j); end++)
    stencil.point[end] = vi_clip_to_bounds(evaluator->bounds, j, stencil.point[end]);
  return stencil;
}

/* Evaluates the stencils of the `*count` unknowns in `pending`, and leaves there those whose step has
 * changed. */
static vi_status evaluate_pending_steps(vi_context *cx, const vi_evaluator *evaluator,
                                        const vi_tangent *tangent, bool is_central, size_t *pending,
                                        size_t *count) {
  VI_SCRATCH(scratch);
  const size_t size = tangent->jacobian.cols;
  const size_t stencil_count = *count;
  const vi_matrix x = vi_allocate_matrix(&scratch, size, 2 * stencil_count);
  const vi_matrix values = vi_allocate_matrix(&scratch, evaluator->rows, 2 * stencil_count);
  difference_stencil *stencils = VI_NEW(&scratch, difference_stencil, stencil_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  size_t point_count = 0;
  for (size_t n = 0; n < stencil_count; n++) {
    stencils[n] = make_stencil(evaluator, tangent, pending[n], is_central);
    for (int end = 0; end < 2; end++) {
      if (stencils[n].point[end] == tangent->x[pending[n]])
        continue;
      vi_copy_matrix(vi_as_column(tangent->x, size), vi_view_columns(x, point_count, 1));
      VI_AT(x, pending[n], point_count) = stencils[n].point[end];
      stencils[n].value[end] = vi_get_column(values, point_count++);
    }
  }
  VI_TRY(vi_evaluate_model(cx, evaluator, vi_view_columns(x, 0, point_count),
                           vi_view_columns(values, 0, point_count)));
  *count = 0;
  for (size_t n = 0; n < stencil_count; n++) {
    const double factor = assess_step(evaluator, tangent, pending[n], stencils[n], is_central);
    tangent->steps[pending[n]] *= factor;
    if (factor != 1)
      pending[(*count)++] = pending[n];
  }
  return VI_OK;
}

vi_status vi_compute_jacobian(vi_context *cx, const vi_evaluator *evaluator, vi_difference_scheme scheme,
                              const vi_tangent *tangent) {
  VI_SCRATCH(scratch);
  const bool is_central = scheme == VI_CENTRAL;
  if (evaluator->forward.jacobian)
    return call_jacobian(cx, evaluator, tangent);
  if (vi_has_jacobian_operator(&evaluator->forward))
    return assemble_jacobian(cx, evaluator, tangent);
  size_t count = tangent->jacobian.cols;
  size_t *pending = VI_NEW(&scratch, size_t, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_fill_matrix(tangent->jacobian, NAN);
  for (size_t j = 0; j < count; j++) {
    pending[j] = j;
    if (tangent->steps[j] == 0 || fabs(tangent->steps[j]) < 1e-13 * fabs(tangent->x[j]))
      tangent->steps[j] = 3 * TARGET_CHANGE[is_central] * (tangent->x[j] != 0 ? fabs(tangent->x[j]) : 1);
  }
  const int max_attempts = scheme == VI_ONE_SIDED_FIXED_STEP ? 1 : MAX_ATTEMPTS;
  for (int attempt = 0; attempt < max_attempts && count > 0; attempt++)
    VI_TRY(evaluate_pending_steps(cx, evaluator, tangent, is_central, pending, &count));
  for (size_t n = 0; n < count;
       n++) /* An unfinished search restarts from the default step in the next call. */
    tangent->steps[pending[n]] = 0;
  return VI_OK;
}
