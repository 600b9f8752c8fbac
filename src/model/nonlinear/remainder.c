#include "model/nonlinear/remainder.h"

#include "base/simd.h"

static inline void add_scaled_column(double factor, const double *column, size_t count, double *sum) {
#pragma omp simd
  for (size_t i = 0; i < count; i++)
    sum[i] += factor * column[i];
}

/* Forming x - x0 before the product avoids cancellation. */
VI_VECTORISED void vi_add_linearised_values(const vi_linearisation *linearisation, double factor, vi_matrix x,
                                            vi_matrix values) {
  const vi_tangent *tangent = &linearisation->tangent;
  for (size_t k = 0; k < x.cols; k++) {
    double *sum = vi_get_column(values, k);
    add_scaled_column(factor, tangent->value, values.rows, sum);
    for (size_t j = 0; j < x.rows; j++)
      add_scaled_column(factor * (VI_AT(x, j, k) - tangent->x[j]), vi_get_column(tangent->jacobian, j),
                        values.rows, sum);
  }
}

static vi_status evaluate_surrogate(vi_context *cx, const vi_quadratic_model *quadratic, vi_matrix x,
                                    vi_matrix remainders) {
  VI_SCRATCH(scratch);
  if (!quadratic) {
    vi_fill_matrix(remainders, 0);
    return VI_OK;
  }
  double *work = vi_allocate_doubles(&scratch, 2 * quadratic->coefficients.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t k = 0; k < x.cols; k++)
    vi_evaluate_quadratic(quadratic, vi_get_column(x, k), work, vi_get_column(remainders, k));
  return VI_OK;
}

vi_status vi_evaluate_remainders(vi_context *cx, const vi_remainder_model *model, vi_matrix x,
                                 vi_matrix remainders) {
  if (!model->is_exact)
    return evaluate_surrogate(cx, model->quadratic, x, remainders);
  VI_TRY(vi_evaluate_model(cx, &model->linearisation->evaluator, x, remainders));
  for (size_t k = 0; k < x.cols; k++) {
    double *remainder = vi_get_column(remainders, k);
    if (vi_has_evaluation_failed(&model->linearisation->evaluator, remainder))
      continue;
    vi_add_linearised_values(model->linearisation, -1, vi_view_columns(x, k, 1),
                             vi_view_columns(remainders, k, 1));
    for (size_t i = 0; i < remainders.rows; i++)
      remainder[i] = isnan(remainder[i]) ? 0 : remainder[i];
  }
  return VI_OK;
}

vi_status vi_add_remainder_gradient(vi_context *cx, const vi_remainder_model *model, const double *x,
                                    const double *remainder, const double *weights, double *gradient) {
  VI_SCRATCH(scratch);
  if (model->quadratic) {
    double *work = vi_allocate_doubles(&scratch, 2 * model->quadratic->coefficients.cols);
    VI_TRY(vi_check_allocation(cx, &scratch));
    vi_add_quadratic_gradient(model->quadratic, x, weights, work, gradient);
  }
  if (!model->is_exact)
    return VI_OK;
  /* The Jacobian of R is J(x) - J(x0). */
  const vi_tangent *origin = &model->linearisation->tangent;
  const size_t row_count = origin->jacobian.rows;
  const size_t size = origin->jacobian.cols;
  vi_tangent current;
  VI_TRY(vi_create_tangent(cx, &scratch, &model->linearisation->evaluator, &current));
  vi_copy_matrix(vi_as_column(x, size), vi_as_column(current.x, size));
  vi_copy_matrix(vi_as_column(origin->steps, size), vi_as_column(current.steps, size));
  vi_copy_matrix(vi_as_column(remainder, row_count), vi_as_column(current.value, row_count));
  vi_add_linearised_values(model->linearisation, 1, vi_as_column(x, size),
                           vi_as_column(current.value, row_count));
  VI_TRY(vi_compute_jacobian(cx, &model->linearisation->evaluator, VI_ONE_SIDED_FIXED_STEP, &current));
  vi_axpy(-1, origin->jacobian, current.jacobian);
  vi_gemm(1, vi_view_transpose(current.jacobian), vi_as_column(weights, row_count), 1,
          vi_as_column(gradient, size));
  return VI_OK;
}

double vi_estimate_remainder_seconds(const vi_remainder_model *model, bool is_gradient) {
  const vi_evaluator *evaluator = &model->linearisation->evaluator;
  const double row_count = (double)evaluator->rows;
  if (!model->is_exact)
    return 1e-7 + 2e-10 * row_count * (double)(model->quadratic ? model->quadratic->coefficients.cols : 1);
  const double seconds = evaluator->forward.seconds + 5e-9 * row_count;
  if (!is_gradient)
    return seconds;
  return seconds * (evaluator->forward.jacobian ? 3 : (double)evaluator->forward.unknown_count);
}
