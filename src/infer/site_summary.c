#include "infer/site_summary.h"

#include "infer/hyperparameter_density.h"
#include "infer/site_updates.h"
#include "stats/sample_statistics.h"

/* As with Gaussian noise, vb reports E[tau]^-1/2 and E[lambda] / E[tau] as the means of sigma and eta. */
static void use_mean_precision(const vi_reported_hyperparameters *list, const vi_cubature *cubature,
                               const double *log_sigma, vi_summary *summaries) {
  double tau = 0;
  for (size_t k = 0; k < cubature->points.cols; k++)
    tau += cubature->point_weight[k] * exp(-2 * log_sigma[k]);
  if (summaries[0].sd > 0)
    summaries[0].mean = 1 / sqrt(tau);
  for (size_t j = 1; j < list->count; j++)
    if (list->items[j].slot == VI_SLOT(eta) && summaries[j].sd > 0)
      summaries[j].mean = summaries[j - 1].mean / tau;
}

vi_status vi_summarise_hyperparameters(vi_context *cx, const vi_site_model *model,
                                       const vi_cubature *cubature, double level, bool is_matched,
                                       vi_fit *fit) {
  const vi_reported_hyperparameters list =
      vi_list_reported_hyperparameters(fit->pool, &model->noise, model->groups.names);
  const vi_matrix table = vi_allocate_matrix(fit->pool, cubature->points.cols, list.count);
  const vi_matrix weights = vi_clone_matrix(fit->pool, vi_as_column(cubature->point_weight, table.rows));
  VI_TRY(vi_check_allocation(cx, fit->pool));
  fit->hyper_sample = (vi_hyper_sample){.values = table, .weights = weights.values};
  for (size_t k = 0; k < table.rows; k++) {
    const vi_theta theta = vi_make_theta(model, vi_get_column(cubature->points, k));
    const vi_hyperparameter_values values = vi_compute_values(&model->noise, &model->hyperparameters, &theta);
    for (size_t j = 0; j < table.cols; j++)
      VI_AT(table, k, j) =
          list.items[j].bijection->to_unconstrained(vi_get_reported_value(&list.items[j], &values));
  }
  for (size_t j = 0; j < table.cols; j++) {
    vi_summary summary = vi_make_point_summary(list.items[j].name, list.items[j].fixed, true);
    if (isnan(summary.mean))
      VI_TRY(vi_summarise_weighted_sample(cx, vi_get_column(table, j), cubature->point_weight, table.rows,
                                          list.items[j].bijection->from_unconstrained, level, &summary));
    vi_append_hyperparameter_summary(fit, summary);
  }
  VI_TRY(vi_check_allocation(cx, fit->pool));
  if (!is_matched)
    use_mean_precision(&list, cubature, table.values, fit->hypers);
  for (size_t j = 0; j < table.cols; j++)
    for (size_t k = 0; k < table.rows; k++)
      VI_AT(table, k, j) = list.items[j].bijection->from_unconstrained(VI_AT(table, k, j));
  return VI_OK;
}

/* After moment matching, the latent means are averaged over the marginal by the 3-point Gauss-Hermite rule.
 */
static vi_latent_moments compute_latent_means(vi_factor_rows row, double residual, double variance,
                                              bool is_matched) {
  const vi_latent_ops *mixture = row.factor->ops->mixture;
  if (!mixture)
    return (vi_latent_moments){.w = 1};
  if (!is_matched)
    return mixture->compute_latent_means(row, residual, variance);
  vi_latent_moments mean = {};
  for (int node = -1; node <= 1; node++) {
    const double weight = node == 0 ? 2.0 / 3 : 1.0 / 6;
    const vi_latent_moments latent =
        mixture->compute_latent_means(row, residual + node * sqrt(3 * variance), 0);
    mean.w += weight * latent.w;
    mean.z += weight * latent.z;
  }
  return mean;
}

/* Where negative sites leave the cavity improper, the other data predict nothing, and the marginal replaces
 * it. So it does for a row that a heavy-tailed fit interpolates: an outlier would lie off the fit. */
static void fill_row_residual(const vi_approximation *q, size_t i, bool is_matched, vi_residuals *residuals) {
  const vi_site_arrays sites = vi_get_data_block(q).sites;
  const vi_factor_rows row = vi_select_datum(q, i);
  const double *covariate = q->model->groups.covariate;
  const double marginal_variance = fmax(sites.variance[i], 0);
  const double one_minus_leverage = 1 - sites.precision[i] * marginal_variance;
  const bool is_proper = one_minus_leverage > 1e-9;
  const double cavity_variance = is_proper ? marginal_variance / one_minus_leverage : 0;
  const double site_slope = sites.shift[i] - sites.precision[i] * sites.residual[i];
  const double cavity_mean = sites.residual[i] - site_slope * cavity_variance;
  const double trend_scale = covariate ? exp(q->parameters.values.trend * covariate[i]) : 1;
  const bool is_interpolated = residuals->is_heavy_tailed && one_minus_leverage < VI_INTERPOLATED_ROW_MARGIN;
  const double scale = row.factor->ops->get_scale(row, sites.residual[i]);
  const vi_latent_moments latent =
      compute_latent_means(row, sites.residual[i], marginal_variance, is_matched);
  residuals->loo_residual[i] = is_proper ? cavity_mean * trend_scale : NAN;
  residuals->z_score[i] =
      (is_interpolated ? sites.residual[i] : cavity_mean) / scale - vi_get_mode(row.factor, row.parameters);
  residuals->prediction_variance[i] =
      (is_interpolated ? marginal_variance : cavity_variance) / (scale * scale);
  residuals->latent_w[i] = latent.w;
  residuals->latent_z[i] = residuals->is_skewed ? latent.z : NAN;
}

vi_status vi_compute_site_residuals(vi_context *cx, vi_pool *pool, const vi_approximation *q, bool is_matched,
                                    vi_residuals *residuals) {
  VI_SCRATCH(scratch);
  VI_TRY(vi_uncompress(cx, &scratch, q, &q));
  VI_TRY(vi_allocate_residuals(cx, pool, vi_get_data_block(q).row_count, true, residuals));
  residuals->is_skewed = q->parameters.values.alpha != 0;
  residuals->is_heavy_tailed = isfinite(q->parameters.values.nu);
  for (size_t i = 0; i < residuals->count; i++)
    fill_row_residual(q, i, is_matched, residuals);
  vi_standardise_residuals(cx, residuals);
  return VI_OK;
}

bool vi_is_sigma_at_floor(const vi_approximation *q) {
  const vi_hyperparameter_list *list = &q->model->hyperparameters;
  for (size_t k = 0; k < list->free_count; k++)
    if (vi_get_free(list, k)->effect == VI_NOISE_SCALE &&
        q->parameters.theta.at[k] < log(q->model->min_sigma) + VI_SIGMA_FLOOR_MARGIN)
      return true;
  return false;
}

vi_status vi_summarise_state(vi_context *cx, const vi_approximation *q, bool is_matched, vi_fit *fit) {
  const vi_site_model *model = q->model;
  const vi_hyperpriors *hyper = &model->noise.hyper;
  const double eta = vi_compute_gaussian_eta(model, &q->parameters.values);
  fit->noise = model->noise;
  fit->groups = model->groups;
  if (vi_is_sigma_at_floor(q))
    vi_append_warning(fit->pool, &fit->warnings,
                      "many data are fitted exactly, or to their resolution, so sigma is held at its floor; "
                      "the error bars mean little, and --sigma sets a better value");
  if (vi_is_free(&model->hyperparameters, VI_SLOT(lambda)) && eta > model->max_eta / VI_UPPER_ETA_MARGIN)
    vi_warn_of_eta_limit(fit, VI_LIMIT_NO_SIGNAL);
  if (hyper->has_weight && isnan(hyper->eta) && eta < VI_LOWER_ETA_MARGIN * model->min_eta)
    vi_warn_of_eta_limit(fit, VI_LIMIT_EXACT_FIT);
  return vi_compute_site_residuals(cx, fit->pool, q, is_matched, &fit->residuals);
}

vi_status vi_summarise_sites(vi_context *cx, const vi_approximation *q, const vi_cubature *cubature,
                             double level, bool is_matched, vi_fit *fit) {
  VI_TRY(vi_summarise_state(cx, q, is_matched, fit));
  return vi_summarise_hyperparameters(cx, q->model, cubature, level, is_matched, fit);
}
