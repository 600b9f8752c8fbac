/* The rule that selects among fitted noise models, for every prior and engine. */
#ifndef VI_DRIVER_NOISE_RULE_H
#define VI_DRIVER_NOISE_RULE_H

#include "driver/fit.h"

typedef struct {
  vi_noise_choice family;
  bool correlated;
  double log_evidence;   /* NaN on an engine that has none */
  const char *objection; /* why it may not be selected; or nullptr */
} vi_noise_score;

/* Returns the index of the simplest model whose log evidence is within VI_NOISE_EVIDENCE_MARGIN of the best.
 * The first is never ruled out. Without evidences, tests have admitted each, so the last is selected. */
size_t vi_select_noise(const vi_noise_score *scores, size_t count);

/* The reason for that selection. `pool` owns it. */
const char *vi_explain_noise_selection(vi_pool *pool, const vi_noise_score *scores, size_t count,
                                       size_t selected);

/* The reason for Gaussian noise when no test of its residuals admits another model. */
const char *vi_explain_gaussian_noise(bool was_correlation_tested);

/* An objection to heavy tails, or nullptr. `errors` beyond `threshold` in magnitude are outliers. */
const char *vi_object_to_outliers(const double *errors, size_t count, double threshold);

/* For a solution whose correlation was selected, and not named. */
void vi_warn_of_selected_correlation(vi_solution *solution);

#endif
