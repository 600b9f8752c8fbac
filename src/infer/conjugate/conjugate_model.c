#include "infer/conjugate/conjugate_model.h"

#include "base/simd.h"
#include "stats/distributions.h"
#include <float.h>
#include <math.h>

/* A flat prior on log eta is improper at both ends, so eta is limited to a range around the resolved squared
 * singular values. The range is widened to include what fixed values and informative hyperpriors imply. */
static void set_eta_limits(vi_conjugate_model *model) {
  const vi_bidiagonalisation *spectrum = model->spectrum;
  const vi_hyperpriors *hyper = &model->hyperpriors;
  /* Both are NaN if the hyperparameter is free with a flat prior; fmin and fmax then ignore them. */
  const double lambda =
      hyper->lambda_informed ? (hyper->lambda_prior.shape + 1) / hyper->lambda_prior.rate : hyper->lambda;
  const double noise_variance =
      hyper->tau_informed ? hyper->tau_prior.rate / (hyper->tau_prior.shape + 1) : 1 / hyper->tau;
  const double min_resolved_eta = fmax(spectrum->rounding_eta, 2 * (spectrum->core.shift + spectrum->ridge));
  model->is_exact_fit_at_min_eta = isnan(noise_variance) && spectrum->min_eigenvalue > 0 &&
                                   (double)spectrum->core.size == model->residual_dof;
  double min_eta = model->is_exact_fit_at_min_eta ? spectrum->min_eigenvalue / 100 : min_resolved_eta;
  if (spectrum->min_eigenvalue > 0) {
    const double min_variance = model->is_exact_fit_at_min_eta ? 1e-12 * model->squared_data_norm : 0;
    const double residual_variance = fmax(model->data.squared_residual / model->row_count, min_variance);
    min_eta = fmin(min_eta, 1e-4 * lambda * fmin(noise_variance, residual_variance));
    min_eta = fmin(min_eta, 1e-4 * noise_variance * spectrum->min_eigenvalue / model->squared_data_norm);
  }
  /* With a fixed lambda, H may be zero on the penalised subspace. */
  const double largest = fmax(spectrum->max_eigenvalue, 1e-30 * hyper->lambda * model->squared_data_norm);
  const double max_eta = fmax(largest, lambda * fmax(noise_variance, model->squared_data_norm));
  model->min_log_eta = log(fmax(min_eta, 1e-60 * largest));
  model->max_log_eta = log(1e4 * fmin(max_eta, 1e60 * largest));
}

void vi_set_conjugate_hyperpriors(vi_conjugate_model *model, const vi_hyperpriors *hyper) {
  const bool is_tau_free = isnan(hyper->tau);
  model->hyperpriors = *hyper;
  model->lambda_power = hyper->lambda_prior.shape + (hyper->lambda_count - model->rank) / 2;
  model->tau_power = hyper->tau_prior.shape + model->residual_dof / 2;
  model->log_gamma_shape = vi_log_gamma(model->lambda_power + model->tau_power);
  /* The flat prior has density 1 in log sigma, which is 1/2 in log tau. */
  const double tau_normaliser =
      hyper->tau_prior.shape > 0 ? vi_compute_gamma_log_normaliser(hyper->tau_prior) : -M_LN2;
  model->constant = model->log_scale - model->residual_dof / 2 * log(2 * M_PI) +
                    vi_compute_gamma_log_normaliser(hyper->lambda_prior) + (is_tau_free ? tau_normaliser : 0);
  if (!model->interpolant)
    set_eta_limits(model);
}

vi_status vi_create_conjugate_model(vi_context *cx, vi_pool *pool, const vi_projection *projection,
                                    size_t set, const vi_hyperpriors *hyper, double data_norm,
                                    double whitening_log_det, vi_conjugate_model *model) {
  const vi_bidiagonalisation *spectrum = projection->spectrum;
  const vi_standard_form *form = spectrum->form;
  *model =
      (vi_conjugate_model){.spectrum = spectrum,
                           .data = vi_get_reduced_problem(projection, set),
                           .row_count = (double)form->rows,
                           .residual_dof = (double)vi_count_free_rows(form),
                           .rank = (double)form->cols,
                           .squared_data_norm = fmax(data_norm, 1e-150),
                           .log_scale = whitening_log_det - form->null_log_det,
                           .work = vi_allocate_doubles(pool, vi_get_terms_workspace_size(&spectrum->core))};
  VI_TRY(vi_check_allocation(cx, pool));
  model->data.squared_residual =
      fmax(model->data.squared_residual, vi_square(DBL_EPSILON) * model->squared_data_norm);
  if (isnan(hyper->eta) && isnan(hyper->lambda) &&
      spectrum->max_eigenvalue <= 4 * (spectrum->rounding_eta + spectrum->core.shift + spectrum->ridge))
    return VI_INPUT_ERROR(
        cx, "the data say nothing of the directions that the prior penalises, so its weight cannot be "
            "inferred: H is zero there, or there are too few data; fix --lambda or --eta");
  vi_set_conjugate_hyperpriors(model, hyper);
  return VI_OK;
}

vi_status vi_check_residual_dof(vi_context *cx, const vi_conjugate_model *model) {
  if (!isnan(model->hyperpriors.tau) || model->residual_dof > 0 || model->hyperpriors.tau_informed)
    return VI_OK;
  return VI_INPUT_ERROR(
      cx, "the %.0f data are fitted exactly without the prior, so sigma cannot be inferred; fix --sigma",
      model->row_count);
}

void vi_compute_terms_batch(const vi_conjugate_model *model, const double *eta, size_t count,
                            bool needs_solution, vi_tikhonov_terms *terms) {
  if (!model->interpolant) {
    vi_compute_reduced_terms(&model->data, eta, count, needs_solution ? model->work : nullptr, terms);
    return;
  }
  for (size_t k = 0; k < count; k++)
    model->interpolant->evaluate(model->interpolant, eta[k], &terms[k]);
}

vi_tikhonov_terms vi_compute_conjugate_terms(const vi_conjugate_model *model, double eta) {
  vi_tikhonov_terms terms = {};
  vi_compute_terms_batch(model, &eta, 1, true, &terms);
  if (model->constrain)
    model->constrain(model, eta, &terms);
  return terms;
}

static double compute_tau_rate(const vi_conjugate_model *model, double eta, double objective) {
  return objective / 2 + model->hyperpriors.tau_prior.rate + model->hyperpriors.lambda_prior.rate * eta;
}

vi_tau_conditional vi_compute_tau_conditional(const vi_conjugate_model *model, double eta, double objective) {
  const vi_hyperpriors *hyper = &model->hyperpriors;
  if (!isnan(hyper->tau))
    return (vi_tau_conditional){.shape = INFINITY, .mean = hyper->tau};
  if (!isnan(hyper->lambda))
    return (vi_tau_conditional){.shape = INFINITY, .mean = hyper->lambda / eta};
  const double shape = model->lambda_power + model->tau_power;
  return (vi_tau_conditional){.shape = shape, .mean = shape / compute_tau_rate(model, eta, objective)};
}

double vi_compute_conjugate_log_joint(const vi_conjugate_model *model, double eta, double tau,
                                      const vi_tikhonov_terms *terms) {
  const double eta_term = model->lambda_power == 0 ? 0 : model->lambda_power * log(eta);
  return model->constant + eta_term + (model->lambda_power + model->tau_power) * log(tau) -
         tau * compute_tau_rate(model, eta, terms->objective) - terms->log_det / 2;
}

/* For the shape a, the integral over log tau is the joint density at its mode times Gamma(a) e^a / a^a. */
double vi_compute_conjugate_log_marginal(const vi_conjugate_model *model, double eta,
                                         const vi_tikhonov_terms *terms) {
  const vi_tau_conditional tau = vi_compute_tau_conditional(model, eta, terms->objective);
  const double at_mode = vi_compute_conjugate_log_joint(model, eta, tau.mean, terms);
  return isinf(tau.shape) ? at_mode : at_mode + model->log_gamma_shape + tau.shape * (1 - log(tau.shape));
}

static void evaluate_function(const void *state, const double *log_eta, size_t count, double *values) {
  const vi_terms_function *function = state;
  for (size_t first = 0; first < count; first += VI_LANES) {
    const size_t lane_count = vi_min(VI_LANES, count - first);
    double eta[VI_LANES];
    vi_tikhonov_terms terms[VI_LANES];
    for (size_t lane = 0; lane < lane_count; lane++)
      eta[lane] = exp(log_eta[first + lane]);
    vi_compute_terms_batch(function->model, eta, lane_count, function->needs_solution, terms);
    for (size_t lane = 0; function->needs_solution && function->model->constrain && lane < lane_count; lane++)
      function->model->constrain(function->model, eta[lane], &terms[lane]);
    for (size_t lane = 0; lane < lane_count; lane++)
      values[first + lane] = function->evaluate(function->model, eta[lane], &terms[lane]);
  }
}

vi_scalar_function vi_wrap_terms_function(const vi_terms_function *function) {
  return (vi_scalar_function){evaluate_function, function};
}

vi_status vi_tabulate_evidence(vi_context *cx, vi_pool *pool, const vi_conjugate_model *model,
                               vi_function_table *table) {
  const vi_terms_function density = {.model = model, .evaluate = vi_compute_conjugate_log_marginal};
  return vi_tabulate_log_density(cx, pool, vi_wrap_terms_function(&density), model->min_log_eta,
                                 model->max_log_eta, table);
}

vi_status vi_tabulate_evidence_finely(vi_context *cx, vi_pool *pool, const vi_conjugate_model *model,
                                      double low, double high, size_t node_count, vi_function_table *table) {
  const vi_terms_function density = {.model = model, .evaluate = vi_compute_conjugate_log_marginal};
  const double step = (high - low) / (double)vi_max(511, 4 * node_count);
  return vi_tabulate_function(cx, pool, vi_wrap_terms_function(&density), low, high, step, table);
}

vi_status vi_find_conjugate_mode(vi_context *cx, const vi_conjugate_model *model, vi_conjugate_mode *mode) {
  VI_SCRATCH(scratch);
  vi_function_table table = {};
  if (isnan(model->hyperpriors.eta))
    VI_TRY(vi_tabulate_evidence(cx, &scratch, model, &table));
  double *weight = vi_allocate_doubles(&scratch, table.count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  mode->eta = table.node ? exp(table.node[vi_find_table_argmax(&table)]) : model->hyperpriors.eta;
  const vi_tikhonov_terms terms = vi_compute_conjugate_terms(model, mode->eta);
  mode->sigma = 1 / sqrt(vi_compute_tau_conditional(model, mode->eta, terms.objective).mean);
  mode->log_evidence = table.node ? vi_compute_trapezoid_weights(&table, weight)
                                  : vi_compute_conjugate_log_marginal(model, mode->eta, &terms);
  return VI_OK;
}

static vi_status compute_marginals(vi_context *cx, const vi_posterior *posterior, vi_matrix rows,
                                   vi_matrix mean, vi_matrix variance) {
  const vi_conjugate_model *model = posterior->state;
  return vi_compute_reduced_marginals(cx, &model->data, posterior->eta, posterior->component_count, rows,
                                      mean, variance);
}

static vi_status apply_covariance_root(vi_context *cx, const vi_posterior *posterior, size_t component,
                                       bool transpose, vi_matrix b) {
  const vi_conjugate_model *model = posterior->state;
  return vi_apply_reduced_covariance_root(cx, &model->data, posterior->eta[component], transpose, b);
}

vi_status vi_create_conjugate_posterior(vi_context *cx, const vi_conjugate_model *model, size_t count,
                                        vi_fit *fit) {
  static const vi_coefficient_ops OPS = {.compute_marginals = compute_marginals,
                                         .apply_covariance_root = apply_covariance_root};
  vi_conjugate_model *stored_model = VI_NEW(fit->pool, vi_conjugate_model, 1);
  fit->posterior = (vi_posterior){.ops = &vi_spectral_posterior_ops,
                                  .spectrum = model->spectrum,
                                  .coefficient_ops = &OPS,
                                  .state = stored_model,
                                  .student_dof = INFINITY};
  VI_TRY(vi_allocate_components(cx, fit->pool, count, &fit->posterior));
  *stored_model = *model;
  stored_model->work = nullptr;
  stored_model->constrain = nullptr;
  return VI_OK;
}

vi_status vi_set_conditional_posterior(vi_context *cx, const vi_conjugate_model *model, double eta,
                                       double noise_variance, vi_fit *fit) {
  VI_TRY(vi_create_conjugate_posterior(cx, model, 1, fit));
  fit->posterior.mixture_weight[0] = 1;
  fit->posterior.eta[0] = eta;
  fit->posterior.noise_variance[0] = noise_variance;
  fit->sigma = sqrt(noise_variance);
  fit->dof = (double)model->data.nullity + vi_compute_conjugate_terms(model, eta).dof;
  fit->min_required_eta = model->hyperpriors.has_weight ? fmin(fit->min_required_eta, eta) : INFINITY;
  return VI_OK;
}

void vi_warn_of_conjugate_limit(const vi_conjugate_model *model, bool is_upper, vi_fit *fit) {
  vi_eta_limit limit = VI_LIMIT_ROUNDING;
  if (is_upper)
    limit = VI_LIMIT_NO_SIGNAL;
  else if (model->is_exact_fit_at_min_eta)
    limit = VI_LIMIT_EXACT_FIT;
  else if (model->interpolant && model->interpolant->is_iterative)
    limit = VI_LIMIT_SOLVER;
  vi_warn_of_eta_limit(fit, limit);
}
