#include "driver/nonlinear/identifiability.h"

#include "base/factorisation.h"
#include "base/text.h"
#include "model/nonlinear/jacobian_operator.h"

bool vi_has_flat_prior(const vi_model *model, size_t j) {
  const vi_parameter_prior *priors = model->nonlinear->priors;
  return priors ? priors[j].family == VI_FLAT : model->prior.penalty.rank == 0;
}

/* Returns the whitened Jacobian columns of the parameters with flat priors, normalised, and padded with zero
 * rows to be at least square. A finite-difference column at the level of rounding is zero. */
static vi_status collect_flat_columns(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                                      const vi_tangent *tangent, size_t *parameter_index,
                                      vi_matrix *columns) {
  const vi_matrix jacobian = tangent->jacobian;
  double max_value = 0;
  for (size_t i = 0; i < jacobian.rows; i++)
    max_value = fmax(max_value, set->evaluator.is_logarithmic ? 1 : fabs(tangent->value[i]));
  *columns = vi_allocate_zero_matrix(pool, vi_max(set->whitening.rows, jacobian.cols), jacobian.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  columns->cols = 0;
  for (size_t j = 0; j < jacobian.cols; j++) {
    if (!vi_has_flat_prior(set->model, j))
      continue;
    const vi_matrix derivative = vi_view_columns(jacobian, j, 1);
    const vi_matrix column =
        vi_view_rows(vi_view_columns(*columns, columns->cols, 1), 0, set->whitening.rows);
    vi_whiten(&set->whitening, derivative, 0, column);
    const double parameter_scale = fmax(fabs(tangent->x[j]), 1e3 * fabs(tangent->steps[j]));
    const double sensitivity = vi_compute_max_abs(derivative) * parameter_scale;
    const bool is_inactive = sensitivity < 1e-10 * max_value && !vi_has_jacobian(&set->evaluator.forward);
    vi_scale_matrix(column, is_inactive ? 0 : 1 / fmax(sqrt(vi_sum_squares(column)), 1e-100));
    parameter_index[columns->cols++] = j;
  }
  return VI_OK;
}

/* Singular values below the Jacobian's own error count as zero. */
static double get_rank_tolerance(const vi_nonlinear_data_set *set) {
  if (vi_has_jacobian(&set->evaluator.forward))
    return set->model->nonlinear->structure ? 3e-14 : 1e-11;
  return set->difference_scheme == VI_CENTRAL ? 1e-8 : 1e-6;
}

vi_status vi_find_unidentified(vi_context *cx, const vi_nonlinear_data_set *set, const vi_tangent *tangent,
                               bool *is_unidentified) {
  VI_SCRATCH(scratch);
  const size_t size = tangent->jacobian.cols;
  size_t *parameter_index = VI_NEW(&scratch, size_t, size);
  double *singular_values = vi_allocate_doubles(&scratch, size);
  const vi_matrix storage = vi_allocate_matrix(&scratch, size, size);
  vi_matrix columns;
  VI_TRY(collect_flat_columns(cx, &scratch, set, tangent, parameter_index, &columns));
  const vi_matrix right_vectors = vi_as_matrix(storage.values, columns.cols, columns.cols);
  if (columns.cols > 0)
    VI_TRY(vi_compute_svd(cx, columns, singular_values, right_vectors));
  const double tolerance = get_rank_tolerance(set);
  for (size_t j = 0; j < size; j++)
    is_unidentified[j] = false;
  for (size_t k = 0; k < columns.cols; k++) {
    double null_fraction = 0; /* The squared norm of the parameter's projection on the null space. */
    for (size_t direction = 0; direction < columns.cols; direction++)
      if (singular_values[direction] < tolerance)
        null_fraction += vi_square(VI_AT(right_vectors, direction, k));
    is_unidentified[parameter_index[k]] = null_fraction > 1e-4;
  }
  return VI_OK;
}

vi_status vi_check_identifiability(vi_context *cx, const vi_nonlinear_data_set *set,
                                   const vi_tangent *tangent) {
  VI_SCRATCH(scratch);
  if (!vi_is_parametric(set))
    return VI_OK;
  bool *is_unidentified = VI_NEW(&scratch, bool, tangent->jacobian.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_find_unidentified(cx, set, tangent, is_unidentified));
  char names[400] = "";
  size_t count = 0;
  for (size_t j = 0; j < tangent->jacobian.cols; j++)
    if (is_unidentified[j])
      vi_append_formatted(names, sizeof names, "%s%s = %.3g", count++ ? ", " : "",
                          set->model->nonlinear->names[j], tangent->x[j]);
  if (count == 0)
    return VI_OK;
  return VI_INPUT_ERROR(cx,
                        "the data do not identify %s: there, %s without changing the model. Simplify the "
                        "model, start elsewhere, or give a prior",
                        names, count > 1 ? "they can change together" : "it can change");
}
