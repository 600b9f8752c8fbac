/* Pilot draws from the linearised posterior q give the log importance ratios
 *
 *   log w = log p(d, x | true model) - log q(d, x),
 *
 * whose sd selects the correction: none, Pareto-smoothed importance resampling, MCMC on the true model if
 * that is cheap, or MCMC on a quadratic surrogate if it is expensive. A cheap model with few parameters is
 * sampled directly if its noise is Gaussian, or if its posterior has several modes, jumps or a plateau. */
#include "driver/nonlinear/correction.h"

#include "base/policy.h"
#include "driver/nonlinear/direct_sampling.h"
#include "driver/nonlinear/statistical_linearisation.h"
#include "driver/sampling.h"
#include "infer/posterior/draws.h"
#include "stats/psis.h"
#include "stats/rhat_ess.h"

typedef struct {
  vi_pool *owner;
  const vi_linearised_problem *linear;
  vi_evaluated_draws trials;
  vi_settings settings; /* with the solution's noise model fixed */
  vi_solution *solution;
} correction_state;

static size_t choose_draw_count(const vi_nonlinear_data_set *set) {
  const double target_count =
      vi_is_model_cheap(set) ? VI_CHEAP_IMPORTANCE_DRAWS : VI_EXPENSIVE_IMPORTANCE_DRAWS;
  const double memory_limit = VI_MAX_STORED_MODEL_VALUES / (double)set->evaluator.rows;
  return (size_t)fmax(fmin(target_count, memory_limit), VI_MIN_IMPORTANCE_DRAWS);
}

/* Draws from the linearised posterior. The ratios compare the true model with `surrogate`, or with the
 * linearised model if that is nullptr. */
static vi_status check_linearised_draws(vi_context *cx, correction_state *state,
                                        const vi_remainder_model *surrogate, size_t count,
                                        vi_importance_check *check) {
  const vi_solution *solution = state->solution;
  const uint64_t seed = (uint64_t)state->settings.seed + state->trials.x.cols;
  vi_sample sample;
  VI_TRY(vi_draw_sample(cx, state->trials.pool, &solution->fit.posterior, &solution->model->bounds,
                        solution->offset, seed, count, &sample, nullptr));
  return vi_compute_importance_check(cx, &state->trials, sample, surrogate, check);
}

/* Solves the linearised problem again with MCMC. `target` is the remainder in the acceptance test and
 * `proposal` that in the trajectories; both may be nullptr. */
static vi_status run_chains(vi_context *cx, const correction_state *state, vi_pool *owner,
                            const vi_settings *settings, const vi_remainder_model *target,
                            const vi_remainder_model *proposal, vi_solution *sampled) {
  vi_model *model = VI_NEW(owner, vi_model, 1);
  VI_TRY(vi_check_allocation(cx, owner));
  *model = state->linear->model;
  model->nonlinearity = (vi_sampler_remainders){.target = target, .proposal = proposal};
  VI_TRY(vi_solve_linearised(cx, owner, state->linear, model, settings, sampled));
  sampled->pareto_k = state->solution->pareto_k;
  return VI_OK;
}

/* Runs short chains on the posterior with `surrogate` as the remainder, and checks `count` of their draws. */
static vi_status check_surrogate_draws(vi_context *cx, correction_state *state,
                                       const vi_remainder_model *surrogate, size_t count,
                                       vi_importance_check *check) {
  vi_settings settings = state->settings;
  settings.method = VI_MCMC;
  settings.draws = NAN;
  settings.chains = NAN;
  settings.max_iter = 200;
  vi_solution sampled;
  vi_sample thinned;
  VI_TRY(run_chains(cx, state, state->trials.pool, &settings, surrogate, surrogate, &sampled));
  VI_TRY(vi_thin_sample(cx, state->trials.pool, sampled.fit.chains->sample, count, nullptr, &thinned));
  VI_TRY(vi_compute_importance_check(cx, &state->trials, thinned, surrogate, check));
  state->solution->pareto_k = check->pareto_k;
  return VI_OK;
}

static vi_status set_fitted_values(vi_context *cx, const correction_state *state, vi_sample sample,
                                   const vi_remainder_model *remainder_model) {
  VI_SCRATCH(scratch);
  vi_sample thinned;
  VI_TRY(vi_thin_sample(
      cx, state->solution->pool, sample,
      vi_min(choose_draw_count(state->trials.set), vi_max(sample.unknowns.rows / 2, VI_MIN_ESS)), nullptr,
      &thinned));
  const vi_matrix x = vi_clone_matrix(&scratch, vi_view_transpose(thinned.unknowns));
  const vi_matrix remainders = vi_allocate_matrix(&scratch, state->trials.set->evaluator.rows, x.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_evaluate_remainders(cx, remainder_model, x, remainders));
  return vi_set_fitted(cx, &state->trials, thinned, remainders, state->solution);
}

/* Importance resampling of the checked draws. */
static vi_status adopt_resampled_draws(vi_context *cx, const correction_state *state,
                                       const vi_importance_check *check) {
  VI_SCRATCH(scratch);
  vi_solution *solution = state->solution;
  const size_t count = check->remainders.cols;
  size_t *indices = VI_NEW(&scratch, size_t, count);
  const vi_matrix remainders = vi_allocate_matrix(&scratch, check->remainders.rows, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_resample_systematic(check->weight, count, count, indices);
  vi_sample sample;
  VI_TRY(vi_thin_sample(cx, solution->pool, check->sample, count, indices, &sample));
  for (size_t k = 0; k < count; k++)
    vi_copy_matrix(vi_view_columns(check->remainders, indices[k], 1), vi_view_columns(remainders, k, 1));
  VI_TRY(vi_adopt_sample(cx, sample, state->settings.level, &solution->fit));
  vi_append_warning(
      solution->pool, &solution->reasons,
      "the draws were reweighted against the true model: Pareto k %.2f, effective sample size %.0f",
      check->pareto_k, check->effective_size);
  return vi_set_fitted(cx, &state->trials, sample, remainders, solution);
}

static bool has_reliable_weights(const vi_importance_check *check) {
  const double min_ess = fmax(VI_MIN_ESS, VI_MIN_IMPORTANCE_EFFICIENCY * (double)check->remainders.cols);
  return check->pareto_k < VI_MAX_PARETO_K && check->effective_size > min_ess;
}

/* Fits a quadratic to the remainder. The surrogate stays zero if the quadratic would be too large. */
static vi_status fit_surrogate(vi_context *cx, correction_state *state, vi_remainder_model *surrogate) {
  const size_t term_count = vi_count_quadratic_terms(state->trials.x.rows);
  const size_t required_draws = term_count * 5 / 4 + VI_PILOT_DRAWS;
  const double value_count = (double)required_draws * (double)state->trials.remainders.rows;
  *surrogate = (vi_remainder_model){.linearisation = &state->linear->linearisation};
  if (term_count > VI_MAX_SURROGATE_TERMS || value_count > VI_MAX_STORED_MODEL_VALUES)
    return VI_OK;
  if (state->trials.x.cols < required_draws) {
    const size_t count = vi_max(required_draws - state->trials.x.cols, VI_PILOT_DRAWS);
    vi_importance_check check;
    VI_TRY(check_linearised_draws(cx, state, nullptr, count, &check));
  }
  return vi_fit_quadratic_remainder(cx, &state->trials, surrogate);
}

static void replace_solution(correction_state *state, vi_solution *replacement) {
  for (size_t k = 0; k < state->solution->reasons.count; k++)
    vi_append_warning(replacement->pool, &replacement->reasons, "%s", state->solution->reasons.items[k]);
  *state->solution = *replacement;
}

/* The trajectories use the surrogate if it is accurate, or if the model's own gradients are expensive. */
static vi_status sample_true_model(vi_context *cx, correction_state *state, vi_remainder_model surrogate) {
  const vi_nonlinear_data_set *set = state->trials.set;
  const vi_remainder_model exact = {.linearisation = &state->linear->linearisation, .is_exact = true};
  vi_importance_check check = {.log_weight_sd = INFINITY};
  if (surrogate.quadratic && vi_is_model_cheap(set)) {
    VI_TRY(check_linearised_draws(cx, state, &surrogate, VI_PILOT_DRAWS, &check));
  } else if (surrogate.quadratic) {
    VI_TRY(check_surrogate_draws(cx, state, &surrogate, 2 * state->trials.x.cols, &check));
    VI_TRY(vi_fit_quadratic_remainder(cx, &state->trials, &surrogate));
  }
  const double gradient_cost =
      set->evaluator.forward.jacobian
          ? 1
          : vi_square((double)state->trials.x.rows / VI_SURROGATE_PROPOSAL_DIMENSION);
  const bool uses_surrogate =
      check.log_weight_sd < VI_MAX_RESAMPLING_SD * fmax(1, gradient_cost) || !vi_is_model_cheap(set);
  vi_solution sampled;
  VI_TRY(run_chains(cx, state, state->owner, &state->settings, &exact, uses_surrogate ? &surrogate : &exact,
                    &sampled));
  replace_solution(state, &sampled);
  const vi_sample *sample = state->solution->fit.sample;
  return sample ? set_fitted_values(cx, state, *sample, &exact) : VI_OK;
}

/* Ensemble draws leave the manifold on which the data are fitted, so the fitted values come from the
 * surrogate. */
static vi_status adopt_approximate_draws(vi_context *cx, correction_state *state,
                                         const vi_remainder_model *surrogate,
                                         const vi_importance_check *check) {
  vi_solution *solution = state->solution;
  vi_sample sample = check->sample;
  const char *source = surrogate->quadratic ? "a quadratic fit to it" : "its tangent";
  VI_TRY(set_fitted_values(cx, state, sample, surrogate));
  if (check->log_weight_sd > VI_MIN_ENSEMBLE_SD && state->trials.set->whitening.rows <= VI_ENSEMBLE_ROWS) {
    VI_TRY(vi_run_statistical_linearisation(cx, &state->trials, state->linear, check->sample, &sample));
    source = "a regression on an ensemble";
  }
  vi_sample copy;
  VI_TRY(vi_thin_sample(cx, solution->pool, sample, sample.unknowns.rows, nullptr, &copy));
  vi_append_warning(
      solution->pool, &solution->fit.warnings,
      "the model is far from linear across the posterior, and too slow to sample, so the means and sds "
      "are rough: they come from %s; --method mcmc samples the exact posterior",
      source);
  return vi_adopt_sample(cx, copy, state->settings.level, &solution->fit);
}

/* The draws that check the surrogate are also used to refit it. */
static vi_status sample_surrogate(vi_context *cx, correction_state *state, vi_remainder_model surrogate) {
  vi_importance_check check;
  const size_t count = vi_max(VI_MIN_ESS, 3 * state->trials.x.rows);
  if (surrogate.quadratic)
    VI_TRY(check_surrogate_draws(cx, state, &surrogate, count, &check));
  else
    VI_TRY(check_linearised_draws(cx, state, nullptr, count, &check));
  if (surrogate.quadratic && check.log_weight_sd < VI_MAX_SURROGATE_REFIT_SD) {
    VI_TRY(vi_fit_quadratic_remainder(cx, &state->trials, &surrogate));
    VI_TRY(check_surrogate_draws(cx, state, &surrogate, choose_draw_count(state->trials.set), &check));
    if (has_reliable_weights(&check))
      return adopt_resampled_draws(cx, state, &check);
  }
  state->solution->pareto_k = check.pareto_k;
  return adopt_approximate_draws(cx, state, &surrogate, &check);
}

bool vi_can_sample_directly(const vi_nonlinear_data_set *set) {
  return vi_is_parametric(set) && vi_is_model_cheap(set) &&
         set->evaluator.forward.unknown_count <= VI_MAX_CURVE_PARAMETERS;
}

bool vi_has_plain_noise(const vi_solution *solution) {
  return solution->family == VI_NOISE_GAUSSIAN && !solution->correlated &&
         !vi_is_heteroscedastic(&solution->model->groups);
}

/* Draws of a mixture come in blocks from one component, so more of them are needed to show its spread. */
static vi_status sample_directly(vi_context *cx, correction_state *state, vi_sampling_request request,
                                 bool *is_sampled) {
  vi_solution *solution = state->solution;
  if (solution->fit.posterior.noise_models)
    VI_TRY(vi_draw_sample(cx, state->trials.pool, &solution->fit.posterior, &solution->model->bounds,
                          solution->offset, (uint64_t)state->settings.seed,
                          VI_PILOT_DRAWS * VI_DRAWS_PER_COMPONENT / 2, &request.pilot, nullptr));
  VI_TRY(vi_sample_directly(cx, request, solution, is_sampled));
  const vi_remainder_model exact = {.linearisation = &state->linear->linearisation, .is_exact = true};
  return *is_sampled ? set_fitted_values(cx, state, *solution->fit.sample, &exact) : VI_OK;
}

/* Profiles are traced only if importance resampling fails, because that would reveal a plateau. Without a
 * sample, a plateau leaves the linearised posterior, whose intervals the profiles extend. */
static vi_status correct_parametric_model(vi_context *cx, correction_state *state,
                                          vi_sampling_request request, bool *is_done) {
  vi_solution *solution = state->solution;
  const bool is_eligible = vi_can_sample_directly(request.set);
  const bool is_preferred = solution->family == VI_NOISE_GAUSSIAN && state->settings.method != VI_MCMC;
  if (is_eligible && is_preferred)
    VI_TRY(sample_directly(cx, state, request, is_done));
  if (*is_done)
    return VI_OK;
  if (vi_is_model_cheap(request.set) && !request.findings->has_jumps)
    VI_TRY(vi_trace_profiles(cx, state->trials.pool, request.set, request.mode, solution, &request.sides));
  const bool has_plateau = vi_has_plateau(request.sides, request.mode->jacobian.cols);
  const bool is_required =
      has_plateau || request.findings->has_jumps || request.findings->other_mode_count > 0;
  request.may_temper = true;
  if (is_eligible && (is_preferred || is_required))
    VI_TRY(sample_directly(cx, state, request, is_done));
  if (!has_plateau)
    return VI_OK;
  if (!*is_done && state->settings.method == VI_MCMC)
    return VI_INPUT_ERROR(cx, "flat priors leave the posterior improper; give priors or bounds");
  *is_done = true;
  return vi_report_profiles(cx, request.sides, solution);
}

/* The linearised problem was solved without the MCMC fallback, which runs now if the fit needs it. */
static vi_status accept_linearisation(vi_context *cx, correction_state *state) {
  if (state->solution->fit.approximation_warning) {
    vi_solution sampled;
    VI_TRY(run_chains(cx, state, state->owner, &state->settings, nullptr, nullptr, &sampled));
    replace_solution(state, &sampled);
  }
  vi_append_warning(state->solution->pool, &state->solution->reasons,
                    "the model is linear enough across the posterior");
  return VI_OK;
}

static vi_status correct_by_chains(vi_context *cx, correction_state *state, vi_importance_check check) {
  const vi_nonlinear_data_set *set = state->trials.set;
  const bool is_mcmc_requested = state->settings.method == VI_MCMC;
  /* With sites the proposal itself needs MCMC, which for a cheap model costs as much as MCMC on the true
   * model. */
  const bool is_resampling_cheaper = !state->solution->fit.posterior.noise_models || !vi_is_model_cheap(set);
  if (!is_mcmc_requested && check.log_weight_sd < VI_MAX_RESAMPLING_SD && is_resampling_cheaper) {
    VI_TRY(check_surrogate_draws(cx, state, nullptr, choose_draw_count(set), &check));
    if (has_reliable_weights(&check))
      return adopt_resampled_draws(cx, state, &check);
  }
  vi_remainder_model surrogate;
  VI_TRY(fit_surrogate(cx, state, &surrogate));
  if (is_mcmc_requested || vi_is_model_cheap(set))
    return sample_true_model(cx, state, surrogate);
  return sample_surrogate(cx, state, surrogate);
}

vi_status vi_correct_linearisation(vi_context *cx, vi_pool *owner, const vi_nonlinear_data_set *set,
                                   const vi_linearised_problem *linear, const vi_search_findings *findings,
                                   vi_solution *solution) {
  VI_SCRATCH(scratch);
  correction_state state = {
      .owner = owner,
      .linear = linear,
      .trials = {.pool = &scratch, .set = set, .line = &linear->linearisation, .solution = solution},
      .settings = *set->settings,
      .solution = solution};
  vi_fix_noise_model(solution, &state.settings);
  vi_importance_check check;
  VI_TRY(check_linearised_draws(cx, &state, nullptr, VI_PILOT_DRAWS, &check));
  const vi_sampling_request request = {
      .set = set, .mode = &linear->linearisation.tangent, .findings = findings, .pilot = check.sample};
  const bool is_regular = !findings->has_jumps && findings->other_mode_count == 0;
  const bool is_linear =
      (check.log_weight_sd < VI_MAX_LINEARISATION_SD && is_regular) || solution->noise_free;
  bool is_done = is_linear && state.settings.method != VI_MCMC;
  if (is_done)
    VI_TRY(accept_linearisation(cx, &state));
  else if (vi_is_parametric(set))
    VI_TRY(correct_parametric_model(cx, &state, request, &is_done));
  if (is_done && solution->fit.sample)
    return VI_OK;
  if (!is_done)
    VI_TRY(correct_by_chains(cx, &state, check));
  return vi_report_modes(cx, set, request.mode, findings, nullptr, solution);
}
