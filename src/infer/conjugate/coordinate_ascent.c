#include "infer/conjugate/coordinate_ascent.h"

#include "stats/distributions.h"
#include <math.h>

double vi_get_lambda_shape(const vi_conjugate_model *model) { return model->lambda_power + model->rank / 2; }

double vi_get_tau_shape(const vi_conjugate_model *model) {
  const double tied_shape = isnan(model->hyperpriors.eta) ? 0 : vi_get_lambda_shape(model);
  return model->hyperpriors.tau_prior.shape + model->row_count / 2 + tied_shape;
}

double vi_compute_evidence_derivative(const vi_conjugate_model *model, double eta,
                                      const vi_tikhonov_terms *terms) {
  const vi_hyperpriors *hyper = &model->hyperpriors;
  const double tau = vi_compute_tau_conditional(model, eta, terms->objective).mean;
  if (!isnan(hyper->lambda))
    return terms->dof / 2 - model->tau_power + tau * (terms->misfit / 2 + hyper->tau_prior.rate);
  return terms->dof / 2 + model->lambda_power - eta * tau * (terms->penalty / 2 + hyper->lambda_prior.rate);
}

/* Returns eta with the conditional mean of tau. */
static vi_eta_tau make_point(const vi_conjugate_model *model, double eta) {
  const double objective = vi_compute_conjugate_terms(model, eta).objective;
  return (vi_eta_tau){.eta = eta, .tau = vi_compute_tau_conditional(model, eta, objective).mean};
}

vi_status vi_find_best_fixed_point(vi_context *cx, const vi_conjugate_model *model, vi_eta_tau *point) {
  double eta = model->hyperpriors.eta;
  if (isnan(eta)) {
    VI_SCRATCH(scratch);
    vi_function_table table;
    VI_TRY(vi_tabulate_evidence(cx, &scratch, model, &table));
    const size_t argmax = vi_find_table_argmax(&table);
    const double low = table.node[argmax ? argmax - 1 : 0];
    const double high = table.node[vi_min(argmax + 1, table.count - 1)];
    const vi_conjugate_model unconstrained = vi_copy_without_bounds(model);
    const vi_terms_function derivative = {
        .model = &unconstrained, .evaluate = vi_compute_evidence_derivative, .needs_solution = true};
    eta = exp(vi_find_zero_crossing(vi_wrap_terms_function(&derivative), low, high));
  }
  *point = make_point(model, eta);
  return VI_OK;
}

/* The contribution of a Gamma factor to the ELBO, beyond the log joint density at its mean. */
static double compute_gamma_elbo_term(double shape) { return vi_log_gamma(shape) + shape * (1 - log(shape)); }

/* The ELBO for vb, or minus the augmented Tikhonov functional for a point method. */
static double compute_objective(const vi_conjugate_model *model, vi_ascent_rule rule, vi_eta_tau point,
                                const vi_tikhonov_terms *terms) {
  const vi_hyperpriors *hyper = &model->hyperpriors;
  const bool is_tau_free = isnan(hyper->tau);
  const bool is_lambda_free = isnan(hyper->lambda) && isnan(hyper->eta);
  const double tau_shape = vi_get_tau_shape(model);
  const double lambda_shape = vi_get_lambda_shape(model);
  if (rule.includes_covariance) {
    const double tau_term = is_tau_free ? compute_gamma_elbo_term(tau_shape) : 0;
    const double lambda_term = is_lambda_free ? compute_gamma_elbo_term(lambda_shape) : 0;
    return vi_compute_conjugate_log_joint(model, point.eta, point.tau, terms) + tau_term + lambda_term;
  }
  const double lambda = point.eta * point.tau;
  const double lambda_term = is_lambda_free ? (lambda_shape - rule.shape_offset) * log(lambda) : 0;
  const double tau_term = is_tau_free ? (tau_shape - rule.shape_offset) * log(point.tau) : 0;
  return lambda_term + tau_term - hyper->lambda_prior.rate * lambda -
         point.tau * (terms->objective / 2 + hyper->tau_prior.rate);
}

static vi_eta_tau update_point(const vi_conjugate_model *model, vi_ascent_rule rule, vi_eta_tau point,
                               const vi_tikhonov_terms *terms) {
  const vi_hyperpriors *hyper = &model->hyperpriors;
  double penalty = terms->penalty;
  double misfit = terms->misfit;
  if (rule.includes_covariance) {
    penalty += (model->rank - terms->dof) / (point.eta * point.tau);
    misfit += ((double)model->data.nullity + terms->dof) / point.tau;
  }
  if (!isnan(hyper->eta))
    misfit += hyper->eta * penalty;
  double tau = hyper->tau;
  if (isnan(tau))
    tau = (vi_get_tau_shape(model) - rule.shape_offset) / (misfit / 2 + hyper->tau_prior.rate);
  double lambda = hyper->lambda;
  if (isnan(lambda))
    lambda = (vi_get_lambda_shape(model) - rule.shape_offset) / (penalty / 2 + hyper->lambda_prior.rate);
  return (vi_eta_tau){.eta = isnan(hyper->eta) ? lambda / tau : hyper->eta, .tau = tau};
}

/* A NaN eta counts as the lower limit. */
static vi_eta_position classify_step(const vi_conjugate_model *model, vi_eta_tau from, vi_eta_tau to) {
  if (!isnan(model->hyperpriors.eta))
    return VI_ETA_INTERIOR;
  if (to.eta > from.eta && log(to.eta) > model->max_log_eta - 1e-9)
    return VI_ETA_AT_UPPER_LIMIT;
  if (to.eta >= from.eta || log(to.eta) > model->min_log_eta + 1e-9)
    return VI_ETA_INTERIOR;
  return VI_ETA_AT_LOWER_LIMIT;
}

vi_status vi_run_coordinate_ascent(vi_context *cx, const vi_conjugate_model *model,
                                   const vi_settings *settings, vi_ascent_rule rule, vi_fit *fit,
                                   vi_eta_tau *point, vi_eta_position *position) {
  const bool is_eta_free = isnan(model->hyperpriors.eta);
  if ((isnan(model->hyperpriors.tau) && vi_get_tau_shape(model) <= rule.shape_offset) ||
      (is_eta_free && isnan(model->hyperpriors.lambda) && vi_get_lambda_shape(model) <= rule.shape_offset))
    return VI_INPUT_ERROR(cx,
                          "map needs more than two data and a prior of rank above two, or Gamma hyperpriors");
  if (is_eta_free && !isnan(settings->start_eta))
    *point = make_point(model, fmax(settings->start_eta, exp(model->min_log_eta)));
  else
    VI_TRY(vi_find_best_fixed_point(cx, model, point));
  fit->min_required_eta =
      fmin(fit->min_required_eta, fmin(point->eta, is_eta_free ? settings->start_eta : NAN));
  fit->converged = false;
  *position = VI_ETA_INTERIOR;
  /* With bounds, changes of the active set make the iteration discontinuous. */
  const double tolerance = fmax(settings->tol, model->constrain ? 1e-6 : 0);
  while (!fit->converged && *position == VI_ETA_INTERIOR && (double)fit->iterations < settings->max_iter) {
    const vi_tikhonov_terms terms = vi_compute_conjugate_terms(model, point->eta);
    const double objective = compute_objective(model, rule, *point, &terms);
    vi_record_sweep(fit,
                    (vi_sweep){.eta = point->eta, .sigma = 1 / sqrt(point->tau), .objective = objective});
    VI_TRY(vi_check_allocation(cx, fit->pool));
    const vi_eta_tau next = update_point(model, rule, *point, &terms);
    *position = classify_step(model, *point, next);
    fit->converged =
        fabs(next.eta / point->eta - 1) < tolerance && fabs(next.tau / point->tau - 1) < tolerance;
    if (*position == VI_ETA_INTERIOR)
      *point = next;
    else
      *point = make_point(model,
                          exp(*position == VI_ETA_AT_UPPER_LIMIT ? model->max_log_eta : model->min_log_eta));
  }
  if (!fit->converged && *position == VI_ETA_INTERIOR)
    vi_append_warning(fit->pool, &fit->warnings, "not converged after %zu sweeps; raise --max-iter",
                      fit->iterations);
  return vi_set_conditional_posterior(cx, model, point->eta, 1 / point->tau, fit);
}
