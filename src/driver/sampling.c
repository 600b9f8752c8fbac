#include "driver/sampling.h"

#include "driver/dense_candidate.h"
#include "infer/mcmc/sampler.h"
#include "stats/rhat_ess.h"
#include "stats/sample_statistics.h"

/* The chains' basis is accurate down to the typical eta over this. */
static constexpr double ETA_MARGIN = 100;
static constexpr int MAX_BASIS_CHANGES = 3;

vi_chain_plan vi_make_chain_plan(const vi_settings *settings, const vi_solution *solution) {
  const vi_model *model = solution->model;
  return (vi_chain_plan){.settings = settings,
                         .offset = model->prior_mean,
                         .bounds = &model->bounds,
                         .names = model->nonlinear ? model->nonlinear->names : nullptr,
                         .seconds = settings->method == VI_MCMC ? INFINITY : settings->finish_seconds};
}

vi_status vi_adopt_sample(vi_context *cx, vi_sample sample, double level, vi_fit *fit) {
  VI_SCRATCH(scratch);
  const vi_reported_hyperparameters hypers =
      vi_list_reported_hyperparameters(fit->pool, &fit->noise, fit->groups.names);
  const size_t count = sample.unknowns.rows;
  double *draws = vi_allocate_doubles(&scratch, count);
  vi_sample *stored = VI_NEW(fit->pool, vi_sample, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, fit->pool));
  *stored = sample;
  fit->sample = stored;
  fit->summarise_hyperparameters = nullptr;
  fit->hyper_count = 0;
  for (const vi_reported_hyperparameter *entry = hypers.items; entry < hypers.items + hypers.count; entry++) {
    vi_summary summary = vi_make_point_summary(entry->name, entry->fixed, true);
    for (size_t k = 0; k < count; k++)
      draws[k] = vi_get_reported_value(entry, &sample.values[k]);
    if (isnan(entry->fixed))
      VI_TRY(vi_summarise_draws(cx, draws, count, level, &summary));
    vi_append_hyperparameter_summary(fit, summary);
  }
  return vi_check_allocation(cx, fit->pool);
}

vi_status vi_adopt_chains(vi_context *cx, const vi_chains *chains, const vi_settings *settings, vi_fit *fit) {
  const vi_chain_info *info = &chains->info;
  VI_TRY(vi_adopt_sample(cx, chains->sample, settings->level, fit));
  fit->chains = chains;
  fit->iterations = info->warm_up + info->length * info->thinning;
  const bool mixed = vi_has_mixed(info->worst);
  const char *remedy =
      settings->method == VI_MCMC ? "raise --max-iter" : "--method mcmc runs them for longer";
  if (!isnan(settings->draws))
    remedy = "raise --draws, or leave it out";
  fit->converged = mixed || (settings->method != VI_MCMC && fit->converged);
  if (!mixed)
    vi_append_warning(
        fit->pool, &fit->warnings,
        "%s: the chains have an R-hat of %.3f and are worth %.0f independent draws, where below %g and at "
        "least %d are required; %s",
        fit->converged ? "the error bars are rough" : "not converged", info->worst.r_hat,
        vi_get_min_ess(info->worst), VI_MAX_R_HAT, VI_MIN_ESS, remedy);
  return vi_check_allocation(cx, fit->pool);
}

vi_status vi_sample_conjugate(vi_context *cx, const vi_settings *settings, vi_solution *solution) {
  vi_fit *fit = &solution->fit;
  const vi_reported_hyperparameters hypers =
      vi_list_reported_hyperparameters(fit->pool, &fit->noise, nullptr);
  const vi_chain_plan plan = vi_make_chain_plan(settings, solution);
  const vi_chains *chains;
  VI_TRY(vi_sample_conjugate_model(cx, fit->pool, fit->posterior.state, &hypers, &plan, &chains));
  return vi_adopt_chains(cx, chains, settings, fit);
}

/* A basis's error grows as 1 / eta. This is the mean of that over the chains, relative to the reference's. */
static double compute_error_ratio(const vi_approximation *reference, const vi_chains *chains) {
  const double reference_eta = vi_compute_gaussian_eta(reference->model, &reference->parameters.values);
  double sum = 0;
  for (size_t k = 0; k < chains->table.rows; k++)
    sum += reference_eta / vi_compute_gaussian_eta(reference->model, &chains->sample.values[k]);
  return sum / (double)chains->table.rows;
}

/* Runs the chains again if they reach an eta at which their basis is not accurate. */
static vi_status run_chains(vi_context *cx, vi_site_fit *site_fit, const vi_mode_search *search,
                            const vi_chain_plan *plan, const vi_chains **chains, vi_pool **owner) {
  vi_fit *fit = &site_fit->solution->fit;
  vi_approximation *reference = vi_get_best_state(search);
  const vi_reported_hyperparameters hypers =
      vi_list_reported_hyperparameters(fit->pool, &reference->model->noise, reference->model->groups.names);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  const double typical_eta = vi_compute_required_eta(reference);
  double eta = typical_eta;
  for (int round = 0; round < MAX_BASIS_CHANGES; round++) {
    VI_TRY(vi_change_basis(cx, site_fit, reference, eta / ETA_MARGIN, &reference));
    *owner = vi_create_pool(site_fit->pool);
    VI_TRY(vi_check_allocation(cx, site_fit->pool));
    VI_TRY(vi_sample_sites(cx, *owner, reference, search->mode ? &search->laplace : nullptr, &hypers, plan,
                           chains));
    eta = typical_eta / compute_error_ratio(reference, *chains);
    if (!(eta < vi_get_basis(reference->model)->min_accurate_eta))
      break;
  }
  return VI_OK;
}

/* Counts the data whose site has some leverage, and whose marginal is near the upper end of the support. */
static double count_truncated_rows(const vi_context *cx, const vi_approximation *q) {
  const vi_site_block data = vi_get_data_block(q);
  double count = 0;
  for (size_t i = 0; i < data.row_count; i++) {
    const vi_factor_rows row = vi_select_datum(q, i);
    const double distance = row.factor->ops->get_support(row).high - data.sites.residual[i];
    const double precision = data.sites.precision[i];
    double variance = data.sites.variance[i];
    if (data.holds_cavity_variance)
      variance /= 1 + precision * variance;
    const bool is_active = precision * variance > VI_MIN_TRUNCATED_ROW_LEVERAGE;
    count += is_active && distance < VI_TRUNCATED_ROW_SDS * sqrt(variance);
  }
  vi_allreduce_sum(cx, &count, 1);
  return count;
}

/* The truncations are most redundant where rows outnumber unknowns. Only a dense H can continue with the
 * sampler.
 */
static void check_truncated_rows(const vi_context *cx, const vi_approximation *q, vi_solution *solution) {
  vi_fit *fit = &solution->fit;
  if (fit->approximation_warning || !q->model->factors[VI_DATA_ROWS].ops->get_support)
    return;
  double excess_rows = (double)solution->whitening->rows - (double)solution->model->matrix.cols;
  vi_allreduce_sum(cx, &excess_rows, 1);
  if ((solution->model->system && excess_rows <= 0) || count_truncated_rows(cx, q) < VI_MIN_TRUNCATED_ROWS)
    return;
  const char *caveat = "many fitted rates are near 0, where moment matching underestimates the sds";
  if (solution->model->system)
    vi_append_warning(fit->pool, &fit->warnings, "%s", caveat);
  else
    fit->approximation_warning = caveat;
}

vi_status vi_sample_if_needed(vi_context *cx, vi_site_fit *site_fit, const vi_mode_search *search) {
  const vi_settings *settings = site_fit->batch->settings;
  vi_solution *solution = site_fit->solution;
  vi_fit *fit = &solution->fit;
  const vi_chain_plan plan = vi_make_chain_plan(settings, solution);
  const bool is_requested = settings->method == VI_MCMC;
  const bool is_nonlinear = search->start->model->nonlinearity.target;
  if (is_nonlinear)
    fit->approximation_warning =
        "the model is far from linear across the posterior, so the means and sds are rough";
  if (settings->method == VI_REFINED)
    check_truncated_rows(cx, vi_get_best_state(search), solution);
  if (!is_requested && (!fit->approximation_warning || plan.seconds == 0))
    return VI_OK;
  const vi_chains *chains = nullptr;
  vi_pool *owner = nullptr;
  if (is_requested || (!search->start->is_truncated &&
                       vi_are_chains_within_budget(&plan, vi_predict_sweep_seconds(search->start))))
    VI_TRY(run_chains(cx, site_fit, search, &plan, &chains, &owner));
  const double max_r_hat = is_nonlinear ? VI_USABLE_NONLINEAR_R_HAT : VI_USABLE_R_HAT;
  if (!chains || (!is_requested && !(chains->info.worst.r_hat < max_r_hat))) {
    vi_append_warning(fit->pool, &fit->warnings, "%s; --method mcmc samples the exact posterior",
                      fit->approximation_warning);
    return VI_OK;
  }
  vi_retain_pool(fit->pool, owner);
  if (!is_requested)
    vi_append_warning(solution->pool, &solution->reasons,
                      "%s cannot be trusted here, so the sampler finished the fit",
                      is_nonlinear ? "the model's tangent" : "moment matching");
  return vi_adopt_chains(cx, chains, settings, fit);
}
