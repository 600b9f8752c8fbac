#include "driver/nonlinear/linearisation.h"

#include "model/nonlinear/formula_model.h"

const double *vi_get_user_start(const vi_nonlinear_data_set *set) {
  const vi_nonlinear_model *nonlinear = set->model->nonlinear;
  return nonlinear->structure ? nonlinear->structure->start : nonlinear->start;
}

double vi_estimate_noise_sd(const vi_nonlinear_data_set *set, double misfit) {
  if (vi_is_sigma_known(set))
    return isnan(set->settings->sigma) ? 1 : set->settings->sigma;
  const double dof = (double)set->whitening.rows - (double)set->evaluator.forward.unknown_count;
  return sqrt((misfit + set->rounding_misfit) / fmax(dof, 1));
}

double vi_compute_profile_log_likelihood(const vi_nonlinear_data_set *set, double misfit) {
  if (vi_is_sigma_known(set))
    return -misfit / (2 * vi_square(vi_estimate_noise_sd(set, misfit)));
  return -(double)set->whitening.rows / 2 * log(misfit + set->rounding_misfit);
}

/* Replaces the parameter priors by their Gaussian approximation at the linearisation point. */
static vi_status approximate_priors(vi_context *cx, const vi_nonlinear_data_set *set,
                                    vi_linearised_problem *linear) {
  vi_model *model = &linear->model;
  const size_t size = model->grid.size;
  VI_TRY(vi_approximate_priors(cx, model->pool, set->model->nonlinear->priors,
                               linear->linearisation.tangent.x, size,
                               &linear->linearisation.prior_approximation, &model->prior));
  model->prior_mean = linear->linearisation.prior_approximation.mean;
  return model->bounds.low ? vi_shift_bounds(cx, model->pool, model->prior_mean, size, &model->bounds)
                           : VI_OK;
}

vi_status vi_create_linearised_problem(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                                       const double *offset, vi_linearised_problem **linear) {
  const size_t row_count = set->evaluator.rows;
  vi_linearised_problem *problem = *linear = VI_NEW(pool, vi_linearised_problem, 1);
  const vi_matrix data = vi_clone_matrix(pool, vi_as_column(set->evaluator.data, row_count));
  const double *sigmas =
      set->sigmas ? vi_clone_matrix(pool, vi_as_column(set->sigmas, row_count)).values : nullptr;
  vi_retain_pool(pool, set->model->pool);
  VI_TRY(vi_check_allocation(cx, pool));
  *problem = (vi_linearised_problem){
      .model = *set->model, .linearisation = {.evaluator = set->evaluator}, .data = data.values};
  vi_axpy(-1, vi_as_column(offset, row_count), data);
  problem->model.pool = pool;
  problem->model.sigmas = sigmas;
  problem->model.data_offset = offset;
  return VI_OK;
}

vi_status vi_linearise(vi_context *cx, vi_pool *owner, const vi_nonlinear_data_set *set,
                       const vi_tangent *tangent, vi_linearised_problem **linear) {
  vi_pool *pool = vi_create_pool(owner);
  const vi_matrix offset = vi_clone_matrix(pool, vi_as_column(tangent->value, set->evaluator.rows));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_gemm(-1, tangent->jacobian, vi_as_column(tangent->x, tangent->jacobian.cols), 1, offset);
  VI_TRY(vi_create_linearised_problem(cx, pool, set, offset.values, linear));
  vi_linearised_problem *problem = *linear;
  VI_TRY(vi_create_tangent(cx, pool, &set->evaluator, &problem->linearisation.tangent));
  vi_copy_tangent(tangent, &problem->linearisation.tangent);
  problem->model.matrix = problem->linearisation.tangent.jacobian;
  return set->model->nonlinear->priors ? approximate_priors(cx, set, problem) : VI_OK;
}

vi_status vi_solve_linearised(vi_context *cx, vi_pool *owner, const vi_linearised_problem *linear,
                              const vi_model *model, const vi_settings *settings, vi_solution *solution) {
  [[gnu::cleanup(vi_clear_workspace)]] vi_workspace workspace = {};
  *solution = (vi_solution){.pool = vi_create_pool(owner)};
  VI_TRY(vi_check_allocation(cx, owner));
  return vi_fit_linear_sets(cx, &workspace, model, settings, vi_as_column(linear->data, model->matrix.rows),
                            &solution);
}

void vi_compute_whitened_residuals(const vi_nonlinear_data_set *set, vi_matrix values, vi_matrix residuals) {
  for (size_t k = 0; k < values.cols; k++)
    for (size_t i = 0; i < values.rows; i++)
      VI_AT(values, i, k) = set->evaluator.data[i] - VI_AT(values, i, k);
  vi_whiten(&set->whitening, values, 0, residuals);
}
