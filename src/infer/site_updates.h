/* Updates and scores the sites of one block, for any factor on any engine. */
#ifndef VI_INFER_SITE_UPDATES_H
#define VI_INFER_SITE_UPDATES_H

#include "infer/approximation.h"

static inline bool vi_has_block(const vi_approximation *q, size_t block) {
  return q->model->factors[block].ops;
}

static inline bool vi_has_exact_sites(const vi_approximation *q, size_t block) {
  return vi_has_block(q, block) && (q->model->factors[block].ops->traits & VI_EXACT_SITES);
}

/* True if the block's sites are matched one after another, each seeing the changes before it. */
static inline bool vi_is_sequential(const vi_approximation *q, size_t block) {
  return block != VI_DATA_ROWS && q->problem->ops->compute_row_covariance;
}

void vi_copy_sites(vi_site_block source, vi_site_arrays target);

/* The marginal without the row's site, raised to `power`. It must be proper, or else flat. */
vi_cavity vi_compute_cavity(vi_site_arrays sites, size_t row, double power);

/* Sets the variational sites at the current marginals, or else the factor's initial ones, if it has either.
 */
void vi_reset_sites(const vi_approximation *q, size_t block);

/* Moves the sites a fraction `damping` of the way to those that match the tilted moments. `is_finite` is
 * cleared if a tilted distribution has no finite normaliser. */
vi_status vi_match_moments(vi_context *cx, const vi_approximation *q, size_t block, double damping,
                           bool *is_finite);

/* The part of the log evidence that a block's factor changes: at the current cavities if the block is
 * matched, and otherwise the variational bound at the current marginals. */
double vi_score_block(const vi_context *cx, const vi_approximation *q, size_t block,
                      const vi_parameters *parameters);

/* The sum of log t at the residuals themselves. */
double vi_sum_log_density(const vi_context *cx, const vi_approximation *q, size_t block,
                          const vi_parameters *parameters);

/* The log likelihood of the rows that a compression discards. */
double vi_score_discarded_rows(const vi_site_model *model, const vi_hyperparameter_values *values);

/* The expected log prior of x, as far as it depends on the parameters. */
double vi_score_prior(const vi_context *cx, const vi_approximation *q, const vi_parameters *parameters);

/* vi_approximation's `value`, after a solve with variances. It needs VI_LOG_DETERMINANT. */
double vi_compute_value(const vi_context *cx, const vi_approximation *q);

#endif
