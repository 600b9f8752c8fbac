/* The definition of the public result handle, for api/, io/ and report/. */
#ifndef VI_API_RESULT_H
#define VI_API_RESULT_H

#include "api/omitted_rows.h"
#include "assess/residual_diagnostics.h"

struct vi_result {
  vi_pool *pool; /* owns the result */
  vi_solution solution;
  const vi_setup *setup;
  vi_options options;
  vi_info info;
  bool has_hyperparameter_summaries; /* the hyperparameter summaries have been computed */
  const double *observed; /* the data that were fitted; nullptr for the reference of an MCMC check */
  vi_omitted_rows omitted;
  vi_basis_image_cache *image_cache; /* of a batch; or nullptr */
  bool has_missing_rows;             /* their warning does not lower the verdict */
  bool reports_mode;                 /* in place of the mean; its options then have the method refined */
  /* Computed on first use; nullptr until then. */
  double *vectors[VI_RESULT_VECTORS];
  const double *map_estimate;
  const double *second_positions; /* with VI_PLACES, for a kernel with two axes */
  const vi_quantile_table *quantiles;
  vi_summary *derived;
  size_t derived_count;
  vi_row_report rows;
  vi_verdict verdict;
  const vi_diagnosis *diagnoses;
  const vi_datum_score *scores;
  vi_prediction prediction;
  const double *parameter_correlation; /* m x m, for a parametric nonlinear model; or nullptr */
  vi_check check;                      /* its result is nullptr unless the MCMC check was requested */
  /* Either is set in a result that has no posterior: see compact_result.h. */
  const struct vi_result_source *source;
  const char *failure;
  size_t set;
};

static inline bool vi_has_posterior(const vi_result *result) { return !result->source && !result->failure; }

static inline size_t vi_get_role_length(const vi_info *info, vi_result_role role) {
  return role >= VI_FITTED ? info->data_count : info->unknown_count;
}

#define VI_USE_RESULT_THREADS(result)                                                                        \
  VI_USE_THREADS(vi_get_thread_count(                                                                        \
      &(result)->options,                                                                                    \
      (double)((result)->info.data_count * (result)->info.unknown_count) *                                   \
          (vi_has_posterior(result) ? vi_get_posterior_info(&(result)->solution).cost_per_entry : 0)))

vi_status vi_create_result(vi_context *cx, const vi_setup *setup, const vi_options *options,
                           vi_result **result);

/* Fills the info, the mean and the sd, after the solution is complete. */
vi_status vi_finalise_result(vi_context *cx, vi_result *result);

/* Measures the discrepancy between the marginals of two results, in sds of `reference`. */
vi_status vi_compare_results(vi_context *cx, vi_result *reference, vi_result *other, vi_gaps *gaps);

/* Runs MCMC on the same model, and compares the two posteriors. */
vi_status vi_run_mcmc_check(vi_context *cx, vi_problem *problem, vi_matrix data, vi_result *result);

/* Fills a summary for each of the setup's sums and ratios. The result must have its quantile table. */
vi_status vi_summarise_declared_quantities(vi_context *cx, vi_result *result, vi_summary *summaries);

/* Extends result->derived by the statistics, the peaks, the kernel's own values and --derive of a linear
 * model. */
vi_status vi_append_linear_summaries(vi_context *cx, vi_result *result);

#endif
