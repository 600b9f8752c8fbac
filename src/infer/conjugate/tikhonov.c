/* Tikhonov regularisation,
 *
 *   x(eta) = argmin |H x - d|^2 + eta |L x|^2,
 *
 * with eta from generalised cross-validation (GCV), the L-curve or the discrepancy principle; and least
 * squares, which has no penalty. Both estimate the noise variance as the misfit divided by the residual
 * degrees of freedom. */
#include "base/policy.h"
#include "infer/method.h"

#include <math.h>

static constexpr double SCAN_STEP = 0.2; /* in log eta */

static double compute_negative_log_gcv(const vi_conjugate_model *model, double,
                                       const vi_tikhonov_terms *terms) {
  return 2 * log(model->residual_dof - terms->dof) - log(terms->misfit);
}

static double compute_log_penalty(const vi_conjugate_model *, double, const vi_tikhonov_terms *terms) {
  return log(terms->penalty);
}

/* The curvature of (log |Hx - d|, log |Lx|). With g = eta penalty / misfit, the curve's slope is -1 / g. */
static double compute_lcurve_curvature(const vi_conjugate_model *model, double eta,
                                       const vi_tikhonov_terms *terms) {
  const double step = 0.01;
  const double log_eta[2] = {log(eta) - step, log(eta) + step};
  const double g = eta * terms->penalty / terms->misfit;
  const vi_terms_function function = {
      .model = model, .evaluate = compute_log_penalty, .needs_solution = true};
  double values[2];
  vi_wrap_terms_function(&function).evaluate(&function, log_eta, 2, values);
  const double decay_rate = (values[0] - values[1]) / (2 * step);
  return 2 * g * (1 - decay_rate - g * decay_rate) / (decay_rate * pow(1 + g * g, 1.5));
}

static double compute_discrepancy(const vi_conjugate_model *model, double, const vi_tikhonov_terms *terms) {
  return model->row_count / model->hyperpriors.tau - terms->misfit;
}

static vi_status choose_by_gcv(vi_context *cx, const vi_conjugate_model *model, vi_fit *fit,
                               double *log_eta) {
  VI_SCRATCH(scratch);
  const vi_terms_function criterion = {
      .model = model, .evaluate = compute_negative_log_gcv, .needs_solution = true};
  const double low = fmax(model->min_log_eta, log(model->spectrum->min_eigenvalue * 1e-12));
  vi_function_table table;
  VI_TRY(vi_tabulate_function(cx, &scratch, vi_wrap_terms_function(&criterion), low, model->max_log_eta,
                              SCAN_STEP, &table));
  const size_t argmax = vi_find_table_argmax(&table);
  *log_eta = table.node[argmax];
  if (argmax == 0 || argmax + 1 == table.count)
    vi_warn_of_conjugate_limit(model, argmax > 0, fit);
  else
    *log_eta =
        vi_find_argmax(vi_wrap_terms_function(&criterion), table.node[argmax - 1], table.node[argmax + 1]);
  return VI_OK;
}

/* The corner is the highest interior local maximum of positive curvature within the range of the singular
 * values. */
static vi_status choose_by_lcurve(vi_context *cx, const vi_conjugate_model *model, vi_fit *fit,
                                  double *log_eta) {
  VI_SCRATCH(scratch);
  const vi_bidiagonalisation *spectrum = model->spectrum;
  const vi_terms_function curvature = {
      .model = model, .evaluate = compute_lcurve_curvature, .needs_solution = true};
  const double low = fmax(model->min_log_eta + 0.1, log(spectrum->min_eigenvalue / 100));
  vi_function_table table;
  VI_TRY(vi_tabulate_function(cx, &scratch, vi_wrap_terms_function(&curvature), low,
                              log(100 * spectrum->max_eigenvalue), SCAN_STEP, &table));
  size_t argmax = 0;
  for (size_t i = 1; i + 1 < table.count; i++)
    if (table.value[i] > fmax(table.value[i - 1], table.value[i + 1]) &&
        table.value[i] > (argmax ? table.value[argmax] : 0))
      argmax = i;
  *log_eta = argmax ? vi_find_argmax(vi_wrap_terms_function(&curvature), table.node[argmax - 1],
                                     table.node[argmax + 1])
                    : model->max_log_eta;
  if (argmax == 0 && fit->min_required_eta >= spectrum->min_accurate_eta)
    return VI_INPUT_ERROR(cx, "the L-curve has no corner; use another rule, or the default method");
  return VI_OK;
}

static vi_status choose_by_discrepancy(vi_context *cx, const vi_conjugate_model *model, vi_fit *fit,
                                       double *log_eta) {
  if (isnan(model->hyperpriors.tau))
    return VI_INPUT_ERROR(
        cx, "--rule discrepancy needs the noise level: give --sigma, or sigmas with --trust-sigma");
  const vi_terms_function discrepancy = {
      .model = model, .evaluate = compute_discrepancy, .needs_solution = true};
  *log_eta =
      vi_find_zero_crossing(vi_wrap_terms_function(&discrepancy), model->min_log_eta, model->max_log_eta);
  if (*log_eta > model->max_log_eta - 1e-9)
    vi_warn_of_conjugate_limit(model, true, fit);
  if (*log_eta < model->min_log_eta + 1e-9 && exp(*log_eta) >= model->spectrum->min_accurate_eta)
    return VI_INPUT_ERROR(
        cx, "no eta fits the data to within that sigma: the closest fit has an rms residual of %g",
        sqrt(vi_compute_conjugate_terms(model, exp(*log_eta)).misfit / model->row_count));
  return VI_OK;
}

/* GCV and the L-curve can select a spurious optimum at a very small eta. */
static vi_status compare_with_evidence(vi_context *cx, const vi_conjugate_model *model, double log_eta,
                                       vi_fit *fit) {
  VI_SCRATCH(scratch);
  vi_function_table table;
  VI_TRY(vi_tabulate_evidence(cx, &scratch, model, &table));
  if (log_eta < table.node[0] - log(VI_SPURIOUS_ETA_FACTOR))
    vi_append_warning(
        fit->pool, &fit->warnings,
        "the rule chose eta = %.3g, but the evidence favours %.3g; the solution is likely to be mostly noise",
        exp(log_eta), exp(table.node[vi_find_table_argmax(&table)]));
  return VI_OK;
}

static vi_status choose_eta(vi_context *cx, const vi_conjugate_model *model, int rule, vi_fit *fit,
                            double *eta) {
  if (!isnan(model->hyperpriors.lambda))
    return VI_INPUT_ERROR(cx, "tikhonov takes its weight as --eta, or as --lambda together with --sigma");
  double log_eta;
  if (rule == VI_DISCREPANCY) {
    VI_TRY(choose_by_discrepancy(cx, model, fit, &log_eta));
  } else {
    fit->min_required_eta = 0; /* The optimum may be at any eta. */
    /* These rules assume a linear estimator. */
    const vi_conjugate_model unconstrained = vi_copy_without_bounds(model);
    if (rule == VI_LCURVE)
      VI_TRY(choose_by_lcurve(cx, &unconstrained, fit, &log_eta));
    else
      VI_TRY(choose_by_gcv(cx, &unconstrained, fit, &log_eta));
    VI_TRY(compare_with_evidence(cx, model, log_eta, fit));
  }
  *eta = exp(log_eta);
  return VI_OK;
}

vi_status vi_fit_tikhonov(vi_context *cx, const vi_conjugate_model *model, const vi_settings *settings,
                          vi_fit *fit) {
  double eta = model->hyperpriors.eta;
  if (isnan(eta))
    VI_TRY(choose_eta(cx, model, settings->rule, fit, &eta));
  const vi_tikhonov_terms terms = vi_compute_conjugate_terms(model, eta);
  /* The factorisation's error in the misfit is proportional to the penalty, so it must be accurate down to
   * their ratio. */
  if (!model->interpolant && (isnan(model->hyperpriors.eta) || isnan(model->hyperpriors.tau)))
    fit->min_required_eta = fmin(fit->min_required_eta, terms.misfit / terms.penalty);
  const double residual_dof = model->residual_dof - terms.dof;
  double tau = model->hyperpriors.tau;
  if (isnan(tau) && residual_dof > 1e-12)
    tau = residual_dof / terms.misfit;
  if (isnan(tau))
    vi_append_warning(fit->pool, &fit->warnings,
                      "the data are fitted exactly, so there are no error bars without --sigma");
  VI_TRY(vi_set_conditional_posterior(cx, model, eta, 1 / tau, fit));
  vi_append_point_summaries(fit, &model->hyperpriors, eta, tau);
  fit->iterations = 1;
  return VI_OK;
}

/* Reports classical standard errors and Student-t confidence intervals. */
vi_status vi_fit_lsq(vi_context *cx, const vi_conjugate_model *model, const vi_settings *settings,
                     vi_fit *fit) {
  VI_TRY(vi_fit_tikhonov(cx, model, settings, fit));
  if (isnan(model->hyperpriors.tau) && model->row_count > fit->dof) {
    fit->posterior.student_dof = model->row_count - fit->dof;
    fit->posterior.reports_standard_error = true;
  }
  return VI_OK;
}
