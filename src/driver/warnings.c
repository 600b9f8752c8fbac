/* Warnings that apply to the solution of any engine. */
#include "driver/fit.h"

#include "base/policy.h"
#include <math.h>

/* Stores the indices of the `count` rows whose datum is NaN. */
static vi_status record_missing_rows(vi_context *cx, vi_matrix data, size_t count, vi_solution *solution) {
  solution->missing = VI_NEW(solution->pool, size_t, count);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  for (size_t i = 0; solution->missing_count < count; i++)
    if (isnan(VI_AT(data, i, 0)))
      solution->missing[solution->missing_count++] = i;
  return VI_OK;
}

/* With declared sigmas, the fitted sigma is a scale factor on them, and should be near 1. */
static void check_declared_sigmas(const vi_hyperpriors *hyperpriors, vi_solution *solution) {
  const vi_model *model = solution->model;
  const vi_residuals *residuals = &solution->fit.residuals;
  const bool is_declared = (model->sigmas && !model->relative_sigmas) || model->covariance.values;
  if (!is_declared || !isnan(hyperpriors->tau) || residuals->is_heavy_tailed || residuals->is_skewed)
    return;
  const double factor = solution->fit.sigma;
  const double residual_dof = fmax((double)solution->whitening->rows - solution->fit.dof, 1);
  if (fabs(log(factor)) > log(VI_MAX_SIGMA_RATIO) + VI_SIGMA_RATIO_Z_SCORE / sqrt(2 * residual_dof))
    vi_append_warning(
        solution->pool, &solution->fit.warnings,
        "the declared sigmas are too %s, or the model does not suit the data: the residuals are %.3g times "
        "their size. The error bars follow the residuals",
        factor > 1 ? "small" : "large", factor);
}

vi_status vi_add_common_warnings(vi_context *cx, vi_matrix data, const vi_hyperpriors *hyperpriors,
                                 vi_solution *solution) {
  VI_TRY(record_missing_rows(cx, data, data.rows - solution->whitening->rows, solution));
  check_declared_sigmas(hyperpriors, solution);
  for (size_t k = 0; k < solution->model->notes.count; k++)
    vi_append_warning(solution->pool, &solution->fit.warnings, "%s", solution->model->notes.items[k]);
  return vi_check_allocation(cx, solution->pool);
}
