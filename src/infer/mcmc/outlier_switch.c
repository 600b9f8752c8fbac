/* A row with a wide cavity has a bimodal posterior, as an outlier or as signal, between whose modes Gibbs
 * sampling mixes slowly. This Metropolis-Hastings step moves the coefficients along C d, where d is the row
 * of the design. With the row's latent variables integrated out, the density of its residual on that line is
 * cavity * likelihood, and the proposal is an equal mixture of the two. */
#include "infer/mcmc/chain.h"

vi_status vi_find_switch_rows(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                              vi_sampler_shared *shared) {
  const bool has_heavy_tails = vi_get_likelihood(q->model->noise.family)->has_heavy_tails;
  const size_t row_count = has_heavy_tails ? vi_get_data_block(q).row_count : 0;
  shared->switch_rows = vi_allocate(pool, row_count, sizeof *shared->switch_rows);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < row_count; i++)
    if (vi_has_wide_cavity(q, i, VI_SWITCH_CANDIDATE_SIGMAS))
      shared->switch_rows[shared->switch_row_count++] = i;
  return VI_OK;
}

/* The log of the density on the line over that of the proposal. */
static double compute_log_importance(vi_factor_rows row, vi_cavity cavity, double residual) {
  const double log_cavity =
      -(vi_square(residual - cavity.mean) / cavity.variance + log(2 * M_PI * cavity.variance)) / 2;
  double log_likelihood;
  row.factor->ops->compute_log_density(row, &residual, nullptr, &log_likelihood);
  return fmin(log_cavity, log_likelihood) - log1p(exp(-fabs(log_cavity - log_likelihood)));
}

/* Replaces the bounds' sites by the bounds themselves, for a move of `distance` along the direction. */
static double correct_for_bounds(const vi_chain *chain, vi_matrix direction, double distance) {
  const vi_site_block bounds = chain->conditional->problem->blocks[VI_OWN_ROWS];
  const vi_site_arrays workspace = vi_get_dense(chain->trial)->sites;
  const vi_matrix rows = vi_view_rows(vi_get_state(chain)->constraint_rows, 0, bounds.row_count);
  const vi_matrix residuals = vi_as_column(workspace.residual, rows.rows);
  const vi_matrix changes = vi_as_column(workspace.variance, rows.rows);
  if (rows.rows == 0)
    return 0;
  vi_gemm(-1, rows, vi_get_coefficients(vi_get_state(chain)), 0, residuals);
  vi_gemm(-distance, rows, direction, 0, changes);
  double sum = 0;
  for (size_t k = 0; k < rows.rows; k++) {
    const double change = changes.values[k];
    if (!vi_satisfies(chain->shared->metrics.constraints[k], residuals.values[k] + change))
      return -INFINITY;
    sum -= change * (bounds.sites.shift[k] - bounds.sites.precision[k] * (residuals.values[k] + change / 2));
  }
  return sum;
}

/* Draws the row's latent variables at its new residual, and updates the conditional mean and covariance by
 * the Sherman-Morrison formula. `site` holds the row's conditional marginal. */
static void redraw_latents(vi_chain *chain, vi_factor_rows row, double residual, vi_site_arrays site,
                           vi_matrix direction, vi_matrix covariance) {
  const vi_latent_ops *mixture = row.factor->ops->mixture;
  const vi_latent_arrays latents = {.w = chain->latents[VI_DATA_ROWS].w + row.first,
                                    .z = chain->latents[VI_DATA_ROWS].z + row.first};
  const double old_precision = *site.precision;
  const double old_shift = *site.shift;
  mixture->draw_latents(row, &residual, &chain->random, latents, &(double){});
  mixture->set_conditional_sites(row, latents, site);
  const double precision_change = *site.precision - old_precision;
  const double shrinkage = 1 / (1 + precision_change * *site.variance);
  vi_axpy(shrinkage * (precision_change * *site.residual - *site.shift + old_shift), direction,
          vi_get_coefficients(vi_get_dense(chain->conditional)));
  vi_gemm(-precision_change * shrinkage, direction, vi_view_transpose(direction), 1, covariance);
}

static void switch_row(vi_chain *chain, size_t index, vi_matrix covariance, vi_matrix workspace) {
  const vi_dense_problem *conditional = vi_get_dense(chain->conditional);
  const vi_factor_rows row = vi_select_datum(chain->conditional, index);
  const vi_matrix coefficients = vi_get_coefficients(vi_get_state(chain));
  const size_t size = conditional->design.cols;
  const vi_matrix design_row = vi_view_rows(vi_view_columns(workspace, 0, 1), 0, size);
  const vi_matrix direction = vi_view_columns(workspace, 1, 1);
  vi_copy_matrix(vi_view_transpose(vi_view_rows(conditional->design, index, 1)), design_row);
  vi_gemm(1, vi_view_columns(covariance, 0, size), design_row, 0, direction);
  double variance = vi_dot(design_row.values, direction.values, size);
  const double one_minus_leverage = 1 - conditional->sites.precision[index] * variance;
  const double min_cavity_sd = VI_SWITCH_SIGMAS * vi_get_row_sigma(chain->conditional, index);
  if (!(one_minus_leverage > 1e-8 && variance > one_minus_leverage * vi_square(min_cavity_sd)))
    return;
  double mean_residual = conditional->data[index] - vi_dot(design_row.values, conditional->mean, size);
  vi_site_arrays site = vi_offset_sites(conditional->sites, index);
  site.residual = &mean_residual;
  site.variance = &variance;
  const vi_cavity cavity = vi_compute_cavity(site, 0, 1);
  const double current = conditional->data[index] - vi_dot(design_row.values, coefficients.values, size);
  const double proposed = vi_draw_uniform(&chain->random) < 0.5
                              ? cavity.mean + sqrt(cavity.variance) * vi_draw_normal(&chain->random)
                              : row.factor->ops->mixture->draw_residual(row, &chain->random);
  const double distance = (current - proposed) / variance;
  const double log_ratio = compute_log_importance(row, cavity, proposed) -
                           compute_log_importance(row, cavity, current) +
                           correct_for_bounds(chain, direction, distance);
  if (!(vi_draw_uniform(&chain->random) < vi_compute_acceptance_probability(log_ratio)))
    return;
  vi_axpy(distance, direction, coefficients);
  redraw_latents(chain, row, proposed, site, direction, covariance);
}

vi_status vi_switch_outliers(vi_context *cx, vi_chain *chain) {
  VI_SCRATCH(scratch);
  const vi_sampler_shared *shared = chain->shared;
  const vi_matrix root = vi_get_dense(chain->conditional)->root;
  const vi_matrix covariance = vi_allocate_matrix(&scratch, root.rows, root.rows);
  const vi_matrix workspace = vi_allocate_matrix(&scratch, root.rows, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_syrk(1, root, 0, covariance);
  vi_symmetrise_from_lower(covariance);
  const size_t move_count = vi_min(shared->switch_row_count, 16 + shared->switch_row_count / 16);
  for (size_t move = 0; move < move_count; move++)
    switch_row(chain, shared->switch_rows[chain->next_switch_row++ % shared->switch_row_count], covariance,
               workspace);
  vi_update_residuals(vi_get_state(chain));
  return VI_OK;
}
