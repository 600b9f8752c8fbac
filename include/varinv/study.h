/* Studies solve one data set under several models: to rank them, or to see how far the answer moves. */
#ifndef VARINV_STUDY_H
#define VARINV_STUDY_H

#include <varinv/varinv.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct vi_study vi_study;

/* Lists with commas between the values of an option. Every combination is fitted. NULL keeps the problem's
 * own value; if all are NULL, the four noise families are compared. */
typedef struct {
  const char *noises, *priors, *correlations;
  const vi_array *prior_matrices; /* NULL, or for each prior its matrix L, without values if it is built in */
} vi_rivals;

/* An estimate of the log predictive density of new data. Higher is better; -2 times it is a deviance. */
typedef struct {
  double value, error;   /* and its standard error */
  double parameters;     /* the effective number */
  double gap, gap_error; /* below the best model's */
  size_t rank;           /* from 1 */
} vi_criterion;

typedef struct {
  const char *label;
  vi_result *result; /* owned by the study */

  /* In a comparison. */
  vi_criterion waic, loo;
  size_t doubtful_count; /* of the data whose Pareto k is above 0.7 */
  double evidence_gap;   /* below the best; NaN where the evidences cannot be compared */

  /* In a sensitivity study, from the first variant. */
  vi_gaps gaps;
  const char *derived_name; /* the derived quantity whose mean shifts most; or NULL */
  double derived_gap;
} vi_variant;

typedef struct {
  const vi_variant *variants; /* by WAIC, best first; or the problem as it is set, and then the others */
  size_t count;
  size_t choice; /* the simplest model that WAIC does not reject; or the variant that moves the mean most */
  const char *const *warnings;
  size_t warning_count;
} vi_study_info;

/* Each takes one data set, and leaves the problem as it was. The study may outlive it. */
VI_API vi_status vi_compare(const vi_problem *problem, vi_array data, vi_rivals rivals, vi_study **study,
                            vi_error *error);
VI_API vi_status vi_sensitivity(const vi_problem *problem, vi_array data, vi_study **study, vi_error *error);

VI_API const vi_study_info *vi_study_findings(const vi_study *study);
VI_API void vi_study_free(vi_study *study);

/* One for each row of the data, with NaN in a missing one. The result must be from refined or mcmc. */
VI_API vi_status vi_result_scores(vi_result *result, const vi_datum_score **scores, vi_error *error);

/* From anyone's draws of one datum's log likelihood. */
VI_API vi_status vi_score_draws(vi_array log_likelihood, vi_datum_score *score, vi_error *error);

#ifdef __cplusplus
}
#endif
#endif
