/* The exact posterior of the conjugate model, by trapezoidal quadrature in log eta:
 *
 *   p(x | d) = sum over g of w_g t(x | eta_g, d),   w_g proportional to p(d, log eta_g). */
#include "base/policy.h"
#include "infer/method.h"
#include "stats/distributions.h"

#include <math.h>

/* The posterior of eta at the nodes, and the conditional mean of tau at each. A fixed eta is a single
 * node. */
typedef struct {
  vi_function_table table;
  double *eta, *weight, *tau;
  double tau_shape, dof, log_evidence;
} eta_quadrature;

/* The hyperparameter eta^eta_power tau^tau_power. */
typedef struct {
  const char *name;
  double fixed_value; /* NaN if it is free */
  double eta_power, tau_power;
} monomial;

static vi_status create_quadrature(vi_context *cx, vi_pool *pool, const vi_conjugate_model *model,
                                   vi_function_table table, eta_quadrature *quadrature) {
  const size_t count = table.count;
  double *memory = vi_allocate_doubles(pool, 3 * count);
  vi_tikhonov_terms *terms = vi_allocate(pool, count, sizeof *terms);
  VI_TRY(vi_check_allocation(cx, pool));
  *quadrature = (eta_quadrature){.table = table,
                                 .eta = memory,
                                 .weight = memory + count,
                                 .tau = memory + 2 * count,
                                 .dof = (double)model->data.nullity};
  for (size_t g = 0; g < count; g++)
    quadrature->eta[g] = count == 1 ? model->hyperpriors.eta : exp(table.node[g]);
  vi_compute_terms_batch(model, quadrature->eta, count, false, terms);
  if (count == 1) {
    quadrature->weight[0] = 1;
    quadrature->log_evidence = vi_compute_conjugate_log_marginal(model, quadrature->eta[0], terms);
  } else {
    quadrature->log_evidence = vi_compute_trapezoid_weights(&table, quadrature->weight);
  }
  for (size_t g = 0; g < count; g++) {
    const vi_tau_conditional tau = vi_compute_tau_conditional(model, quadrature->eta[g], terms[g].objective);
    quadrature->tau_shape = tau.shape;
    quadrature->tau[g] = tau.mean;
    quadrature->dof += quadrature->weight[g] * terms[g].dof;
  }
  return VI_OK;
}

/* Returns E[(value / scale)^order]. The scale prevents overflow. */
static double compute_moment(const eta_quadrature *quadrature, monomial value, double scale, int order) {
  double moment = 0;
  for (size_t g = 0; g < quadrature->table.count; g++) {
    const double at_node =
        pow(quadrature->eta[g], value.eta_power) * pow(quadrature->tau[g], value.tau_power);
    moment += quadrature->weight[g] * pow(at_node / scale, order);
  }
  const double shape = quadrature->tau_shape;
  if (isfinite(shape))
    moment *= vi_gamma_moment(order * value.tau_power, shape) / pow(shape, order * value.tau_power);
  return moment;
}

/* The quantile of a value that is an increasing function of eta alone. */
static double compute_eta_function_quantile(const vi_conjugate_model *model, const eta_quadrature *quadrature,
                                            monomial value, double probability) {
  double eta = quadrature->eta[0];
  if (quadrature->table.count > 1)
    eta = exp(vi_compute_table_quantile(&quadrature->table, quadrature->weight, probability));
  return pow(eta, value.eta_power) * pow(vi_compute_tau_conditional(model, eta, 1).mean, value.tau_power);
}

/* If the value depends on a random tau, its logarithm is a mixture of log-Gamma distributions. */
static vi_status summarise_monomial(vi_context *cx, const vi_conjugate_model *model,
                                    const eta_quadrature *quadrature, const vi_cdf_table *log_gamma_table,
                                    monomial value, double level, vi_summary *summary) {
  VI_SCRATCH(scratch);
  const size_t count = quadrature->table.count;
  const double shape = quadrature->tau_shape;
  double *location = vi_allocate_doubles(&scratch, count);
  double *scale = vi_allocate_doubles(&scratch, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t g = 0; g < count; g++) {
    const double eta_term =
        value.tau_power == 0 ? 0 : value.eta_power / value.tau_power * log(quadrature->eta[g]);
    location[g] = log(quadrature->tau[g]) + eta_term;
    scale[g] = 1 / sqrt(shape);
  }
  const vi_mixture mixture = {.table = log_gamma_table,
                              .count = count,
                              .weight = quadrature->weight,
                              .location = location,
                              .scale = scale};
  double *const quantiles[3] = {&summary->lower, &summary->median, &summary->upper};
  for (int k = 0; k < 3; k++) {
    if (value.tau_power != 0 && isfinite(shape)) {
      const double probability = 0.5 + (value.tau_power < 0 ? 1 - k : k - 1) * level / 2;
      const double standard_quantile = sqrt(shape) * log(vi_gamma_quantile(probability, shape) / shape);
      *quantiles[k] = exp(value.tau_power * vi_mixture_quantile(&mixture, probability, standard_quantile));
    } else {
      *quantiles[k] = compute_eta_function_quantile(model, quadrature, value, 0.5 + (k - 1) * level / 2);
    }
  }
  const double first_moment = compute_moment(quadrature, value, summary->median, 1);
  const double second_moment = compute_moment(quadrature, value, summary->median, 2);
  summary->mean = summary->median * first_moment;
  summary->sd = summary->median * sqrt(fmax(second_moment - vi_square(first_moment), 0));
  return VI_OK;
}

/* The sd of log lambda given eta is below the quadrature's step, so the summaries use a finer table. */
static vi_status summarise_hyperparameters(vi_context *cx, vi_fit *fit, double level) {
  VI_SCRATCH(scratch);
  const vi_posterior *posterior = &fit->posterior;
  const vi_conjugate_model *model = posterior->state;
  const vi_hyperpriors *hyper = &model->hyperpriors;
  const double low = log(posterior->eta[0]);
  const double high = log(posterior->eta[posterior->component_count - 1]);
  vi_function_table table = {.count = 1};
  if (isnan(hyper->eta))
    VI_TRY(vi_tabulate_evidence_finely(cx, &scratch, model, low, high, posterior->component_count, &table));
  eta_quadrature quadrature;
  VI_TRY(create_quadrature(cx, &scratch, model, table, &quadrature));
  vi_cdf_table log_gamma_table;
  if (isfinite(quadrature.tau_shape))
    vi_tabulate_log_gamma_cdf(&log_gamma_table, quadrature.tau_shape);
  const monomial values[] = {{.name = "sigma", .fixed_value = 1 / sqrt(hyper->tau), .tau_power = -0.5},
                             {.name = "lambda", .fixed_value = hyper->lambda, .eta_power = 1, .tau_power = 1},
                             {.name = "eta", .fixed_value = hyper->eta, .eta_power = 1}};
  const size_t count = hyper->shows_weight ? VI_COUNT(values) : 1;
  for (size_t k = 0; k < count; k++) {
    vi_summary summary = vi_make_point_summary(values[k].name, values[k].fixed_value, true);
    if (isnan(values[k].fixed_value))
      VI_TRY(summarise_monomial(cx, model, &quadrature, &log_gamma_table, values[k], level, &summary));
    vi_append_hyperparameter_summary(fit, summary);
  }
  return vi_check_allocation(cx, fit->pool);
}

/* Sets the eta down to which the factorisation must be accurate, and warns of posterior mass at a limit. The
 * error of a factorisation grows as 1 / eta, so that eta is the harmonic mean, or the lower limit if it
 * truncates. */
static void check_eta_limits(const vi_conjugate_model *model, const eta_quadrature *quadrature, vi_fit *fit) {
  const double *log_eta = quadrature->table.node;
  double mean_inverse_eta = 0, upper_mass = 0, lower_mass = 0;
  for (size_t g = 0; g < quadrature->table.count; g++) {
    mean_inverse_eta += quadrature->weight[g] / quadrature->eta[g];
    if (log_eta[g] > model->max_log_eta - log(VI_UPPER_ETA_MARGIN))
      upper_mass += quadrature->weight[g];
    if (log_eta[g] < model->min_log_eta + log(VI_LOWER_ETA_MARGIN))
      lower_mass += quadrature->weight[g];
  }
  const bool is_truncated = log_eta[0] <= model->min_log_eta && quadrature->weight[0] > 1e-6;
  fit->min_required_eta =
      fmin(fit->min_required_eta, is_truncated ? quadrature->eta[0] : 1 / mean_inverse_eta);
  if (upper_mass > VI_MAX_MASS_AT_ETA_LIMIT && !(model->interpolant && model->interpolant->is_extensible[1]))
    vi_warn_of_conjugate_limit(model, true, fit);
  if (lower_mass > VI_MAX_MASS_AT_ETA_LIMIT && !(model->interpolant && model->interpolant->is_extensible[0]))
    vi_warn_of_conjugate_limit(model, false, fit);
}

vi_status vi_fit_refined(vi_context *cx, const vi_conjugate_model *model, const vi_settings *, vi_fit *fit) {
  VI_SCRATCH(scratch);
  vi_function_table table = {.count = 1};
  if (isnan(model->hyperpriors.eta))
    VI_TRY(vi_tabulate_evidence(cx, &scratch, model, &table));
  eta_quadrature quadrature;
  VI_TRY(create_quadrature(cx, &scratch, model, table, &quadrature));
  VI_TRY(vi_create_conjugate_posterior(cx, model, table.count, fit));
  vi_posterior *posterior = &fit->posterior;
  posterior->student_dof = 2 * quadrature.tau_shape;
  fit->sigma = 0;
  for (size_t g = 0; g < table.count; g++) {
    posterior->mixture_weight[g] = quadrature.weight[g];
    posterior->eta[g] = quadrature.eta[g];
    posterior->noise_variance[g] = 1 / quadrature.tau[g];
    fit->sigma += quadrature.weight[g] / sqrt(quadrature.tau[g]);
  }
  fit->dof = quadrature.dof;
  fit->log_evidence = quadrature.log_evidence;
  fit->iterations = 1;
  fit->summarise_hyperparameters = summarise_hyperparameters;
  if (table.node)
    check_eta_limits(model, &quadrature, fit);
  if (posterior->student_dof <= 2)
    vi_append_warning(
        fit->pool, &fit->warnings,
        "so few data remain to estimate sigma that the sds are infinite; the intervals hold. Give "
        "--sigma if it is known");
  return VI_OK;
}
