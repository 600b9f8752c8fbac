/* Variational Bayes sets each site to the optimum of the bound on E[log t]. Expectation propagation sets it
 * so that cavity * site has the mean and the variance of cavity * t. For any mixture of the two,
 *
 *   log evidence = log integral of q + sum over rows of (log Z_row - log of the site at the mean),
 *
 * where Z_row is the tilted normaliser over the cavity's mean of the site, or its variational counterpart. */
#include "infer/site_updates.h"

#include "base/simd.h"

/* A log-concave factor's cavity is at worst flat. It keeps this fraction of the marginal's precision. */
static constexpr double MIN_CAVITY_FRACTION = 1e-9;

typedef struct {
  const vi_approximation *q;
  const vi_parameters *parameters;
  const vi_factor *factor;
  vi_site_block block;
  bool uses_variances;
  const vi_tilted_quadrature *rule;
  double power, damping; /* a damping of 0 leaves the sites as they are */
} block_pass;

typedef double batch_function(const block_pass *pass, vi_factor_rows rows, vi_site_arrays sites);

static block_pass start_pass(const vi_approximation *q, size_t block, const vi_parameters *parameters) {
  const vi_factor *factor = &q->model->factors[block];
  return (block_pass){.q = q,
                      .parameters = parameters,
                      .factor = factor,
                      .block = q->problem->blocks[block],
                      .uses_variances = true,
                      .power = factor->ops->traits & VI_LOG_CONCAVE ? 1 : q->model->power};
}

static double run_batch(const block_pass *pass, batch_function *function, size_t first) {
  const vi_factor_rows rows = vi_select_batch(pass->factor, pass->parameters, first, pass->block.row_count);
  vi_site_arrays sites = vi_offset_sites(pass->block.sites, first);
  double marginal_variance[VI_ROW_BATCH];
  if (pass->block.holds_cavity_variance) {
    for (size_t i = 0; i < rows.count; i++)
      marginal_variance[i] = sites.variance[i] / (1 + sites.precision[i] * sites.variance[i]);
    sites.variance = marginal_variance;
  }
  return function(pass, rows, sites);
}

/* The sum over this rank's rows. */
static double run_pass(const block_pass *pass, batch_function *function) {
  const size_t row_count = pass->block.row_count;
  double sum = 0;
  if (row_count <= (size_t)4 * VI_ROW_BATCH) {
    for (size_t first = 0; first < row_count; first += VI_ROW_BATCH)
      sum += run_batch(pass, function, first);
    return sum;
  }
#pragma omp parallel for reduction(+ : sum) schedule(static, 1)
  for (size_t first = 0; first < row_count; first += VI_ROW_BATCH)
    sum += run_batch(pass, function, first);
  return sum;
}

static double run_global_pass(const vi_context *cx, const block_pass *pass, batch_function *function) {
  double sum = run_pass(pass, function);
  vi_allreduce_sum(cx, &sum, 1);
  return sum;
}

void vi_copy_sites(vi_site_block source, vi_site_arrays target) {
  const size_t count = source.row_count;
  vi_copy_matrix(vi_as_column(source.sites.precision, count), vi_as_column(target.precision, count));
  vi_copy_matrix(vi_as_column(source.sites.shift, count), vi_as_column(target.shift, count));
  vi_copy_matrix(vi_as_column(source.sites.residual, count), vi_as_column(target.residual, count));
  vi_copy_matrix(vi_as_column(source.sites.variance, count), vi_as_column(target.variance, count));
}

/* ---- Variational sites ---- */

static double reset_batch(const block_pass *, vi_factor_rows rows, vi_site_arrays sites) {
  const vi_factor_ops *ops = rows.factor->ops;
  if (ops->update_vb_sites)
    ops->update_vb_sites(rows, sites);
  else if (ops->initialise_sites)
    ops->initialise_sites(rows, sites);
  return 0;
}

void vi_reset_sites(const vi_approximation *q, size_t block) {
  const block_pass pass = start_pass(q, block, &q->parameters);
  run_pass(&pass, reset_batch);
}

static double sum_batch_log_density(const block_pass *pass, vi_factor_rows rows, vi_site_arrays sites) {
  double log_density[VI_ROW_BATCH];
  double sum = 0;
  rows.factor->ops->compute_log_density(rows, sites.residual, pass->uses_variances ? sites.variance : nullptr,
                                        log_density);
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < rows.count; i++)
    sum += log_density[i];
  return sum;
}

/* ---- Moment matching ---- */

static inline double compute_cavity_fraction(double precision, double variance, double power) {
  const double fraction = 1 - power * precision * variance;
  return fraction > MIN_CAVITY_FRACTION ? fraction : MIN_CAVITY_FRACTION;
}

static inline double compute_site_slope(vi_site_arrays sites, size_t row) {
  return sites.shift[row] - sites.precision[row] * sites.residual[row];
}

static inline vi_cavity compute_cavity(vi_site_arrays sites, size_t row, double power) {
  const double variance =
      sites.variance[row] / compute_cavity_fraction(sites.precision[row], sites.variance[row], power);
  return (vi_cavity){.mean = sites.residual[row] - power * compute_site_slope(sites, row) * variance,
                     .variance = variance,
                     .approximate_mean = sites.residual[row],
                     .approximate_variance = sites.variance[row]};
}

vi_cavity vi_compute_cavity(vi_site_arrays sites, size_t row, double power) {
  return compute_cavity(sites, row, power);
}

static inline void move_site(vi_site_arrays sites, size_t row, double precision, double shift,
                             double damping) {
  sites.precision[row] += damping * (precision - sites.precision[row]);
  sites.shift[row] += damping * (shift - sites.shift[row]);
}

/* A clipped site has no precision, and keeps its slope at the mean. */
static void move_batch_sites(const block_pass *pass, const vi_matched_site *tilts, size_t count,
                             vi_site_arrays sites) {
  const double min_precision = vi_has_capability(pass->q->problem, VI_NEGATIVE_SITES) ? -INFINITY : 0;
  const double inverse_power = 1 / pass->power;
  for (size_t i = 0; i < count; i++) {
    const double matched = tilts[i].precision * inverse_power;
    const double precision = matched < min_precision ? min_precision : matched;
    const double shift = tilts[i].shift * inverse_power + precision * sites.residual[i];
    move_site(sites, i, precision, shift, pass->damping);
  }
}

/* The cavity fractions are multiplied, since a log for each row would cost as much as its tilt. */
static double tilt_batch(const block_pass *pass, vi_factor_rows rows, vi_site_arrays sites) {
  vi_cavity cavities[VI_ROW_BATCH];
  vi_matched_site tilts[VI_ROW_BATCH];
  double sum = 0, product = 1;
  if (rows.count == 0)
    return 0;
  for (size_t i = 0; i < rows.count; i++)
    cavities[i] = compute_cavity(sites, i, pass->power);
  rows.factor->ops->tilt(rows, pass->rule, cavities, tilts);
  for (size_t i = 0; i < rows.count; i++) {
    sum += tilts[i].log_normaliser +
           vi_square(pass->power * compute_site_slope(sites, i)) * cavities[i].variance / 2;
    product *= compute_cavity_fraction(sites.precision[i], sites.variance[i], pass->power);
    if (product < 1e-200 || product > 1e200) {
      sum -= log(product) / 2;
      product = 1;
    }
  }
  if (pass->damping > 0)
    move_batch_sites(pass, tilts, rows.count, sites);
  return (sum - log(product) / 2) / pass->power;
}

static double tilt_block(const vi_context *cx, block_pass pass) {
  vi_tilted_quadrature rule;
  if (pass.factor->ops->prepare_tilt_rule) {
    pass.factor->ops->prepare_tilt_rule(pass.parameters, pass.power, &rule);
    pass.rule = &rule;
  }
  return run_global_pass(cx, &pass, tilt_batch);
}

/* Neighbouring sites nearly repeat each other, and would overshoot if all moved at once. Each site's change
 * is a rank-one update of the covariance, which is applied to a column just before that is needed. */
static void match_sequentially(const block_pass *pass, size_t first, vi_matrix covariance) {
  const vi_site_arrays sites = vi_offset_sites(pass->block.sites, first);
  double mean_change[VI_ROW_BATCH] = {}, update_weight[VI_ROW_BATCH], coefficients[VI_ROW_BATCH];
  for (size_t k = 0; k < covariance.rows; k++) {
    const vi_matrix remaining = vi_view_rows(covariance, k, covariance.rows - k);
    const vi_matrix column = vi_view_columns(remaining, k, 1);
    for (size_t j = 0; j < k; j++)
      coefficients[j] = update_weight[j] * VI_AT(covariance, k, j);
    vi_gemm(-1, vi_view_columns(remaining, 0, k), vi_as_column(coefficients, k), 1, column);
    update_weight[k] = 0;
    double mean = sites.residual[k] + mean_change[k];
    double variance = column.values[0];
    if (!(variance > 1e-13 * sites.variance[k]))
      continue;
    const vi_site_arrays row = {
        .precision = sites.precision + k, .shift = sites.shift + k, .residual = &mean, .variance = &variance};
    const vi_cavity cavity = compute_cavity(row, 0, 1);
    vi_matched_site tilt;
    pass->factor->ops->tilt(vi_select_row(pass->factor, pass->parameters, first + k), nullptr, &cavity,
                            &tilt);
    const double tilted_variance = 1 / (1 / cavity.variance + tilt.precision);
    const double mean_step = tilted_variance * (tilt.shift + (cavity.mean - mean) / cavity.variance);
    update_weight[k] = (1 - tilted_variance / variance) / variance;
    vi_axpy(mean_step / variance, column, vi_as_column(mean_change + k, column.rows));
    move_site(row, 0, tilt.precision, tilt.shift + tilt.precision * mean, pass->damping);
  }
}

vi_status vi_match_moments(vi_context *cx, const vi_approximation *q, size_t block, double damping,
                           bool *is_finite) {
  VI_SCRATCH(scratch);
  block_pass pass = start_pass(q, block, &q->parameters);
  pass.damping = damping;
  if (!vi_is_sequential(q, block)) {
    if (!isfinite(tilt_block(cx, pass)))
      *is_finite = false;
    return VI_OK;
  }
  const size_t batch_size = vi_min(pass.block.row_count, VI_ROW_BATCH);
  const vi_matrix workspace = vi_allocate_matrix(&scratch, batch_size, batch_size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t first = 0; first < pass.block.row_count; first += batch_size) {
    const size_t count = vi_min(batch_size, pass.block.row_count - first);
    const vi_matrix covariance = vi_view_columns(vi_view_rows(workspace, 0, count), 0, count);
    q->problem->ops->compute_row_covariance(q->problem, block, first, covariance);
    match_sequentially(&pass, first, covariance);
  }
  return VI_OK;
}

/* ---- Scores ---- */

double vi_score_discarded_rows(const vi_site_model *model, const vi_hyperparameter_values *values) {
  if (!model->uncompressed)
    return 0;
  const double variance = vi_square(values->sigma[0]);
  return -(model->discarded_rows * log(2 * M_PI * variance) + model->discarded_squares / variance) / 2;
}

static double score_rows(const vi_context *cx, const vi_approximation *q, size_t block,
                         const vi_parameters *parameters, bool uses_variances) {
  if (!vi_has_block(q, block))
    return 0;
  block_pass pass = start_pass(q, block, parameters);
  pass.uses_variances = uses_variances;
  if (uses_variances && q->is_matched[block])
    return tilt_block(cx, pass);
  const double discarded = block == VI_DATA_ROWS ? vi_score_discarded_rows(q->model, &parameters->values) : 0;
  return run_global_pass(cx, &pass, sum_batch_log_density) + discarded;
}

double vi_score_block(const vi_context *cx, const vi_approximation *q, size_t block,
                      const vi_parameters *parameters) {
  return score_rows(cx, q, block, parameters, true);
}

double vi_sum_log_density(const vi_context *cx, const vi_approximation *q, size_t block,
                          const vi_parameters *parameters) {
  return score_rows(cx, q, block, parameters, false);
}

double vi_score_prior(const vi_context *cx, const vi_approximation *q, const vi_parameters *parameters) {
  const vi_weighted_problem *problem = q->problem;
  const double lambda = parameters->values.lambda;
  if (vi_has_block(q, VI_PRIOR_ROWS))
    return parameters->prior_log_normaliser + vi_score_block(cx, q, VI_PRIOR_ROWS, parameters);
  return (problem->ridge_rank * log(lambda) - lambda * (problem->penalty + problem->covariance_trace)) / 2;
}

double vi_compute_value(const vi_context *cx, const vi_approximation *q) {
  const vi_site_model *model = q->model;
  double value = q->problem->log_integral + q->problem->log_jacobian + model->log_scale +
                 q->parameters.prior_log_normaliser +
                 vi_compute_log_hyperprior(&model->hyperparameters, &q->parameters.values);
  for (size_t block = 0; block < VI_ROW_GROUPS; block++) {
    value += vi_score_block(cx, q, block, &q->parameters);
    if (!q->is_matched[block])
      value += vi_sum_leverages(q, block) / 2;
  }
  return isfinite(value) ? value : -INFINITY;
}
