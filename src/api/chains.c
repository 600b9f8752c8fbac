/* The public API for MCMC: draws, convergence diagnostics, and the check of an approximation against the
 * sampler. */
#include "api/kernel_model.h"
#include "base/policy.h"
#include "stats/convergence_tests.h"

vi_status vi_diagnose(vi_array draws, vi_diagnosis *diagnosis, vi_chain_tests *tests, vi_error *error) {
  VI_SCRATCH(scratch);
  vi_context cx = {.error = error};
  vi_rank_normaliser ranking;
  if (!draws.values || draws.cols == 0)
    return VI_INPUT_ERROR(&cx, "the array of draws is empty");
  VI_TRY(vi_create_rank_normaliser(&cx, &scratch, draws.rows, draws.cols, &ranking));
  const vi_matrix chains = vi_clone_matrix(&scratch, vi_borrow_matrix(&scratch, draws));
  VI_TRY(vi_check_allocation(&cx, &scratch));
  if (isnan(vi_compute_max_abs(chains)))
    return VI_INPUT_ERROR(&cx, "the draws are not all finite");
  *diagnosis = (vi_diagnosis){};
  return vi_diagnose_variable(&cx, &ranking, chains.values, diagnosis, tests);
}

const vi_chain_info *vi_result_chains(const vi_result *result) {
  return result->solution.fit.chains ? &result->solution.fit.chains->info : nullptr;
}

vi_array vi_result_chain(const vi_result *result, size_t chain) {
  const vi_chains *chains = result->solution.fit.chains;
  if (!chains || chain >= chains->info.count)
    return (vi_array){};
  return vi_as_array(vi_view_rows(chains->table, chain * chains->info.length, chains->info.length));
}

vi_status vi_result_diagnoses(vi_result *result, const vi_diagnosis **list, size_t *count, vi_error *error) {
  vi_context cx = {.error = error};
  VI_USE_RESULT_THREADS(result);
  const vi_chains *chains = result->solution.fit.chains;
  if (chains && !result->diagnoses)
    VI_TRY(vi_diagnose_variables(&cx, result->solution.pool, chains->table, chains->info.count, chains->names,
                                 &result->diagnoses));
  *list = result->diagnoses;
  *count = chains ? chains->table.cols : 0;
  return VI_OK;
}

const vi_check *vi_result_check(const vi_result *result) {
  return result->check.sampled ? &result->check : nullptr;
}

/* Warns if the discrepancy exceeds the limits by more than the chains' Monte Carlo error explains. */
static void warn_of_discrepancy(vi_result *result) {
  vi_fit *fit = &result->solution.fit;
  const vi_gaps *discrepancy = &result->check.gaps;
  const vi_result *sampled = result->check.sampled;
  const double margin = VI_CHECK_Z_SCORE / sqrt(vi_get_min_ess(vi_result_chains(sampled)->worst));
  const double max_sd_ratio = fmax(discrepancy->most_sd_ratio, 1 / discrepancy->least_sd_ratio);
  if (!sampled->info.converged)
    vi_append_warning(fit->pool, &fit->warnings,
                      "the check's chains did not converge, so its gaps are not reliable");
  else if (discrepancy->mean > VI_MAX_CHECK_MEAN_ERROR + margin ||
           max_sd_ratio > VI_MAX_CHECK_SD_RATIO + margin)
    vi_append_warning(
        fit->pool, &fit->warnings,
        "the sampler disagrees: the means differ by up to %.2f sds, and the sds here are %.2f to %.2f times "
        "its own; use --method mcmc",
        discrepancy->mean, discrepancy->least_sd_ratio, discrepancy->most_sd_ratio);
}

/* The seed is incremented, so that these chains are independent of any that produced the result. */
vi_status vi_run_mcmc_check(vi_context *cx, vi_problem *problem, vi_matrix data, vi_result *result) {
  VI_SCRATCH(scratch);
  VI_TRY(vi_subtract_data_offset(cx, &scratch, &result->setup->model, &data));
  [[gnu::cleanup(vi_clear_workspace)]] vi_workspace own_workspace = {};
  vi_workspace *workspace = result->setup == problem->setup ? &problem->workspace : &own_workspace;
  VI_USE_THREADS(1);
  vi_options options = result->options;
  options.settings.method = VI_MCMC;
  options.settings.start_eta = NAN;
  options.settings.profile_nu = false;
  options.settings.seed++;
  vi_fix_noise_model(&result->solution, &options.settings);
  vi_result *sampled = nullptr;
  const vi_status create_status = vi_create_result(cx, result->setup, &options, &sampled);
  if (!sampled)
    return create_status;
  vi_adopt_pool(result->solution.pool, sampled->pool);
  VI_TRY(create_status);
  VI_TRY(vi_check_allocation(cx, result->solution.pool));
  vi_solution *solution = &sampled->solution;
  const vi_status status =
      vi_fit_data_sets(cx, workspace, &result->setup->model, &options.settings, data, &solution);
  VI_TRY(vi_prefix_error(cx, status, "--check"));
  VI_TRY(vi_finalise_result(cx, sampled));
  VI_TRY(vi_compare_results(cx, sampled, result, &result->check.gaps));
  result->check.sampled = sampled;
  warn_of_discrepancy(result);
  return vi_check_allocation(cx, result->solution.pool);
}
