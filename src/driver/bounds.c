/* Each use minimises |W (H x - d)|^2 + eta |L x|^2 within the bounds, by an active-set method. */
#include "driver/bounds.h"

#include "engine/spectral/bvls.h"
#include "infer/method.h"
#include "infer/site_summary.h"

typedef struct {
  vi_context *cx;
  vi_status status; /* of the first solve that failed in a callback */
  vi_bvls_problem problem;
  double *x;
} bounded_solver;

static vi_status create_solver(vi_context *cx, vi_pool *pool, const vi_site_fit *fit,
                               const double *row_weights, bounded_solver *solver) {
  const vi_model *model = fit->solution->model;
  *solver = (bounded_solver){.cx = cx,
                             .problem = {.penalty = &model->prior.matrix,
                                         .lower_bounds = model->bounds.shifted_low,
                                         .upper_bounds = model->bounds.shifted_high},
                             .x = vi_allocate_doubles(pool, fit->form->unknown_count)};
  return vi_create_bvls_problem(cx, pool, fit->form, fit->solution->data, row_weights, &solver->problem);
}

bool vi_can_inflate_sigma(const vi_site_fit *fit) {
  const vi_model *model = fit->solution->model;
  const vi_hyperpriors *hyper = &fit->conjugate->hyperpriors;
  return model->bounds.low && isnan(hyper->tau) && !hyper->tau_informed &&
         !vi_is_heteroscedastic(&model->groups) && !model->nonlinear &&
         vi_has_free_scale(vi_get_likelihood(fit->batch->plan.family));
}

vi_status vi_compute_reference_sigma(vi_context *cx, const vi_site_fit *fit, const vi_residuals *residuals,
                                     double *sigma) {
  VI_SCRATCH(scratch);
  const vi_conjugate_model *conjugate = fit->conjugate;
  *sigma = NAN;
  if (!fit->form || !vi_can_inflate_sigma(fit))
    return VI_OK;
  double *row_weights = residuals ? vi_allocate_doubles(&scratch, residuals->count) : nullptr;
  VI_TRY(vi_check_allocation(cx, &scratch));
  double row_count = conjugate->row_count;
  const double threshold = vi_get_outlier_threshold((size_t)row_count);
  for (size_t i = 0; row_weights && i < residuals->count; i++) {
    row_weights[i] = fabs(residuals->z_score[i]) <= threshold;
    row_count -= 1 - row_weights[i];
  }
  bounded_solver solver;
  vi_bvls_result result;
  VI_TRY(create_solver(cx, &scratch, fit, row_weights, &solver));
  VI_TRY(vi_solve_bvls(cx, &solver.problem, 0, solver.x, &result));
  const double residual_dof = row_count - (double)result.free_count;
  if (residual_dof >= VI_MIN_REFERENCE_SIGMA_DOF)
    *sigma =
        sqrt(fmax(result.misfit / residual_dof, 1e-16 * conjugate->squared_data_norm / conjugate->row_count));
  return VI_OK;
}

vi_conjugate_model vi_fix_conjugate_sigma(const vi_conjugate_model *conjugate, double sigma) {
  vi_conjugate_model model = *conjugate;
  const vi_hyperpriors hyper = vi_fix_sigma(&conjugate->hyperpriors, sigma);
  vi_set_conjugate_hyperpriors(&model, &hyper);
  return model;
}

void vi_note_fixed_sigma(const vi_site_fit *fit) {
  vi_append_warning(fit->solution->pool, &fit->solution->fit.warnings,
                    "so many unknowns lie on their bounds that sigma would be inflated; it is held at %s",
                    fit->form ? "what bounded least squares leaves" : "its value without them");
}

/* An unknown on its bound uses no degree of freedom. */
static void constrain_terms(const vi_conjugate_model *model, double eta, vi_tikhonov_terms *terms) {
  bounded_solver *solver = model->constraint;
  vi_bvls_result result = {};
  if (solver->status == VI_OK)
    solver->status = vi_solve_bvls(solver->cx, &solver->problem, model->hyperpriors.has_weight ? eta : 0,
                                   solver->x, &result);
  terms->misfit = fmax(result.misfit, 1e-32 * model->squared_data_norm);
  terms->penalty = result.penalty;
  terms->objective = terms->misfit + eta * result.penalty;
  terms->dof = fmin(terms->dof, (double)result.free_count - (double)model->data.nullity);
}

/* The error bars are those of the problem without bounds, centred on the bounded solution. */
static vi_status recentre_posterior(vi_context *cx, const double *x, vi_solution *solution) {
  VI_SCRATCH(scratch);
  const vi_posterior *posterior = &solution->fit.posterior;
  const vi_matrix basis = posterior->spectrum->basis;
  const double *prior_mean = solution->model->prior_mean;
  double *offset = vi_allocate_doubles(solution->pool, basis.rows);
  double *point = vi_allocate_doubles(solution->pool, basis.rows);
  double *sd = vi_allocate_doubles(&scratch, basis.rows);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_mixture_moments(cx, posterior, (vi_functionals){.rows = basis}, offset, sd));
  for (size_t j = 0; j < basis.rows; j++) {
    point[j] = x[j] + (prior_mean ? prior_mean[j] : 0);
    offset[j] = point[j] - offset[j];
  }
  solution->offset = offset;
  solution->point = point;
  return VI_OK;
}

static vi_status run_point_method(vi_context *cx, const vi_site_fit *fit, vi_conjugate_model model,
                                  bounded_solver *solver) {
  model.constrain = constrain_terms;
  model.constraint = solver;
  fit->solution->fit = vi_init_fit(fit->solution->pool);
  const vi_status status = vi_fit_gaussian(cx, &model, fit->batch->settings, &fit->solution->fit);
  return solver->status != VI_OK ? solver->status : status;
}

vi_status vi_fit_bounded_point(vi_context *cx, const vi_site_fit *fit) {
  VI_SCRATCH(scratch);
  bounded_solver solver;
  double reference_sigma;
  VI_TRY(create_solver(cx, &scratch, fit, nullptr, &solver));
  VI_TRY(run_point_method(cx, fit, *fit->conjugate, &solver));
  VI_TRY(vi_compute_reference_sigma(cx, fit, nullptr, &reference_sigma));
  const bool is_inflated = fit->solution->fit.sigma > VI_MAX_SIGMA_INFLATION * reference_sigma;
  if (is_inflated && vi_get_method(fit->batch->settings)->bayesian) {
    VI_TRY(run_point_method(cx, fit, vi_fix_conjugate_sigma(fit->conjugate, reference_sigma), &solver));
    vi_note_fixed_sigma(fit);
  }
  return recentre_posterior(cx, solver.x, fit->solution); /* The method's last solve was at its final eta. */
}
