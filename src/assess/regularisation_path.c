#include "assess/regularisation_path.h"

#include "driver/solution.h"
#include "infer/conjugate/conjugate_model.h"
#include <math.h>
#include <string.h>

static constexpr int PATH_LENGTH = 240;

/* The path covers [eta / ETA_RANGE, eta * ETA_RANGE], as far as the factorisation is accurate. */
static constexpr double ETA_RANGE = 1e6;

/* Returns whitened data whose residuals are multiplied by the square roots of their latent weights. */
static vi_status shrink_outliers(vi_context *cx, const vi_solution *solution, vi_matrix data,
                                 const double *fitted, vi_matrix cleaned) {
  VI_SCRATCH(scratch);
  const bool has_weights = solution->fit.residuals.is_heavy_tailed && !solution->log_data;
  const double *weight = has_weights ? solution->fit.residuals.latent_w : nullptr;
  const vi_matrix residuals = vi_clone_matrix(&scratch, data);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_axpy(-1, vi_as_column(fitted, data.rows), residuals);
  vi_whiten(solution->whitening, residuals, 0, cleaned);
  for (size_t i = 0; i < cleaned.rows; i++) {
    const double shrinkage = weight ? (1 - sqrt(fmin(weight[i], 1))) * cleaned.values[i] : 0;
    cleaned.values[i] = solution->data[i] - shrinkage;
  }
  return VI_OK;
}

/* A dense factorisation is reused. A low-rank one is cheap, so it is recomputed for the lower end of the
 * path. */
static vi_status project_data(vi_context *cx, vi_pool *pool, const vi_bidiagonalisation *spectrum, double eta,
                              vi_matrix data, vi_projection *projection) {
  const bool is_dense = strcmp(spectrum->engine_name, vi_dense_method.name) == 0;
  vi_factorisation_cache solver = vi_create_factorisation_cache(vi_create_pool(pool), spectrum->form,
                                                                is_dense ? VI_ENGINE_DENSE : VI_ENGINE_AUTO);
  VI_TRY(vi_check_allocation(cx, pool));
  const bool is_reused = is_dense || eta < 10 * spectrum->min_gram_eta;
  const double min_eta =
      is_reused ? spectrum->min_accurate_eta : fmax(eta / ETA_RANGE, spectrum->min_gram_eta);
  solver.spectrum = is_reused ? spectrum : nullptr;
  const vi_status status = vi_project_data(cx, pool, &solver, min_eta, data, projection);
  vi_clear_factorisation_cache(&solver);
  return status;
}

static vi_status tabulate_path(vi_context *cx, vi_pool *pool, const vi_conjugate_model *model, double eta,
                               vi_regularisation_path *path) {
  const double min_accurate_eta = model->interpolant ? 0 : fmin(model->spectrum->min_accurate_eta, eta / 30);
  const double low = fmax(log(fmax(eta / ETA_RANGE, min_accurate_eta)), model->min_log_eta);
  const double high = fmin(log(eta * ETA_RANGE), model->max_log_eta);
  const vi_matrix table = vi_allocate_matrix(pool, low < high ? PATH_LENGTH : 0, 4);
  VI_TRY(vi_check_allocation(cx, pool));
  *path = (vi_regularisation_path){.count = table.rows,
                                   .eta = vi_get_column(table, 0),
                                   .log_evidence = vi_get_column(table, 1),
                                   .misfit = vi_get_column(table, 2),
                                   .penalty = vi_get_column(table, 3)};
  double max_log_evidence = -INFINITY;
  for (size_t k = 0; k < path->count; k++) {
    path->eta[k] = exp(low + (high - low) * (double)k / (PATH_LENGTH - 1));
    const vi_tikhonov_terms terms = vi_compute_conjugate_terms(model, path->eta[k]);
    path->log_evidence[k] = vi_compute_conjugate_log_marginal(model, path->eta[k], &terms);
    path->misfit[k] = sqrt(terms.misfit);
    path->penalty[k] = sqrt(terms.penalty);
    max_log_evidence = fmax(max_log_evidence, path->log_evidence[k]);
  }
  for (size_t k = 0; k < path->count; k++)
    path->log_evidence[k] -= max_log_evidence;
  return VI_OK;
}

/* The squared singular values of the bidiagonal core include the diagonal shift that stabilised its Gram
 * matrix. */
static vi_status compute_picard_plot(vi_context *cx, vi_pool *pool, const vi_conjugate_model *model,
                                     vi_regularisation_path *path) {
  const vi_bidiagonalisation *spectrum = model->spectrum;
  const vi_bidiagonal *core = &spectrum->core;
  const double shift = core->shift + spectrum->ridge;
  const double min_square = 10 * fmax(shift, spectrum->rounding_eta);
  double *singular = vi_clone_matrix(pool, vi_as_column(core->diagonal, core->size)).values;
  double *coefficient = vi_clone_matrix(pool, vi_as_column(model->data.rotated_data, core->size)).values;
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_apply_bidiagonal_svd(cx, singular, core->superdiagonal, vi_as_column(coefficient, core->size)));
  path->singular_values = singular;
  path->picard_coefficients = coefficient;
  for (size_t k = 0; k < core->size && vi_square(singular[k]) > min_square; k++) {
    singular[k] = sqrt(vi_square(singular[k]) - shift);
    coefficient[k] = fabs(coefficient[k]) * sqrt(1 + core->shift / vi_square(singular[k]));
    path->rank++;
  }
  return VI_OK;
}

vi_status vi_compute_regularisation_path(vi_context *cx, vi_pool *pool, const vi_solution *solution,
                                         vi_matrix data, const double *fitted, double eta,
                                         vi_regularisation_path *path) {
  VI_SCRATCH(scratch);
  const vi_posterior_info info = vi_get_posterior_info(solution);
  const vi_bidiagonalisation *spectrum = info.spectrum;
  *path = (vi_regularisation_path){};
  if (info.conjugate_model)
    return tabulate_path(cx, pool, info.conjugate_model, eta, path);
  if (!spectrum || spectrum->core.size == 0 || !(spectrum->max_eigenvalue > 0) || solution->noise_free)
    return VI_OK;
  const vi_matrix cleaned = vi_allocate_matrix(&scratch, spectrum->form->rows, 1);
  vi_hyperpriors hyper = solution->fit.noise.hyper;
  vi_projection projection;
  vi_conjugate_model model;
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(shrink_outliers(cx, solution, data, fitted, cleaned));
  VI_TRY(project_data(cx, &scratch, spectrum, eta, cleaned, &projection));
  hyper.eta = eta;
  VI_TRY(vi_create_conjugate_model(cx, &scratch, &projection, 0, &hyper, vi_sum_squares(cleaned), 0, &model));
  VI_TRY(tabulate_path(cx, pool, &model, eta, path));
  return compute_picard_plot(cx, pool, &model, path);
}
