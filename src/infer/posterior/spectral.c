/* The spectral posterior: a mixture in the basis V of a factorisation. In component g,
 *
 *   x = offset + V y + complement,   Cov(y) = noise_variance[g] C_g,
 *
 * where the complement lies in the directions that the data do not inform, and keeps its prior. */
#include "infer/posterior/interface.h"

#include <math.h>

static constexpr int ROW_BLOCK_SIZE = 1024;

static vi_posterior_info get_info(const vi_posterior *posterior) {
  return (vi_posterior_info){
      .engine = posterior->spectrum->engine_name, .cost_per_entry = 100, .spectrum = posterior->spectrum};
}

static vi_functionals get_unknowns(const vi_posterior_view *view) {
  const vi_bidiagonalisation *spectrum = view->posterior->spectrum;
  return (vi_functionals){.rows = vi_view_rows(spectrum->basis, 0, view->model->matrix.cols),
                          .complement_variance = spectrum->complement_variance,
                          .offset = view->offset};
}

static vi_status create_functionals(vi_context *cx, vi_pool *pool, const vi_posterior *posterior,
                                    vi_matrix weights, vi_functionals *functionals) {
  const vi_matrix rows = vi_allocate_matrix(pool, weights.cols, posterior->spectrum->basis.cols);
  double *complement_variance = vi_allocate_doubles(pool, weights.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  *functionals = (vi_functionals){.rows = rows, .complement_variance = complement_variance};
  return vi_transform_functionals(cx, posterior->spectrum, weights, rows, complement_variance);
}

static vi_status compute_unit_marginals(vi_context *cx, const vi_posterior *posterior,
                                        vi_functionals functionals, vi_component_marginals marginals) {
  return posterior->coefficient_ops->compute_marginals(cx, posterior, functionals.rows, marginals.location,
                                                       marginals.variance);
}

static vi_status compute_moments(vi_context *cx, const vi_posterior_view *view, double *mean, double *sd) {
  return vi_compute_mixture_moments(cx, view->posterior, get_unknowns(view), mean, sd);
}

/* Observed rows have no complement variance, because the basis spans their row space. */
static vi_status compute_observed_rows(vi_context *cx, const vi_posterior_view *view, size_t first,
                                       size_t count, double *mean, double *sd) {
  VI_SCRATCH(scratch);
  const vi_matrix basis = view->posterior->spectrum->basis;
  const vi_matrix matrix = vi_view_rows(view->model->matrix, first, count);
  const vi_matrix extra = vi_view_rows(view->model->extra, first, count);
  const vi_matrix rows = vi_allocate_matrix(&scratch, count, basis.cols);
  const vi_matrix offset = vi_allocate_zero_matrix(&scratch, count, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_multiply_by_basis(cx, view->posterior->spectrum, matrix, rows));
  if (extra.cols)
    vi_gemm(1, extra, vi_view_rows(basis, matrix.cols, extra.cols), 1, rows);
  if (view->offset) {
    vi_gemm(1, matrix, vi_as_column(view->offset, matrix.cols), 0, offset);
    vi_gemm(1, extra, vi_as_column(view->offset + matrix.cols, extra.cols), 1, offset);
  }
  const vi_functionals functionals = {.rows = rows, .offset = offset.values};
  return vi_compute_mixture_moments(cx, view->posterior, functionals, mean + first, sd + first);
}

static vi_status compute_missing_rows(vi_context *cx, const vi_posterior_view *view, size_t first,
                                      size_t count, double *mean, double *sd) {
  VI_SCRATCH(scratch);
  const vi_model *model = view->model;
  const size_t *rows = view->missing_rows + first;
  const size_t size = model->matrix.cols;
  const vi_matrix weights = vi_allocate_matrix(&scratch, size + model->extra.cols, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t k = 0; k < count; k++)
    for (size_t j = 0; j < weights.rows; j++)
      VI_AT(weights, j, k) =
          j < size ? VI_AT(model->matrix, rows[k], j) : VI_AT(model->extra, rows[k], j - size);
  vi_functionals functionals;
  double block_mean[ROW_BLOCK_SIZE], block_sd[ROW_BLOCK_SIZE];
  VI_TRY(vi_create_functionals(cx, &scratch, view, weights, &functionals));
  VI_TRY(vi_compute_mixture_moments(cx, view->posterior, functionals, block_mean, block_sd));
  for (size_t k = 0; k < count; k++) {
    mean[rows[k]] = block_mean[k];
    sd[rows[k]] = block_sd[k];
  }
  return VI_OK;
}

static vi_status compute_fitted(vi_context *cx, const vi_posterior_view *view, double *mean, double *sd) {
  const size_t row_count = view->model->matrix.rows;
  for (size_t first = 0; first < row_count; first += ROW_BLOCK_SIZE)
    VI_TRY(compute_observed_rows(cx, view, first, vi_min(ROW_BLOCK_SIZE, row_count - first), mean, sd));
  for (size_t first = 0; first < view->missing_count; first += ROW_BLOCK_SIZE)
    VI_TRY(
        compute_missing_rows(cx, view, first, vi_min(ROW_BLOCK_SIZE, view->missing_count - first), mean, sd));
  return VI_OK;
}

/* b = C_g b. */
static vi_status apply_covariance(vi_context *cx, const vi_posterior *posterior, size_t g, vi_matrix b) {
  VI_TRY(posterior->coefficient_ops->apply_covariance_root(cx, posterior, g, true, b));
  return posterior->coefficient_ops->apply_covariance_root(cx, posterior, g, false, b);
}

/* average = sum of weight[g] scale[g] C_g. A null `scale` means 1. */
static vi_status average_covariances(vi_context *cx, const vi_posterior *posterior, const double *scale,
                                     vi_matrix average) {
  VI_SCRATCH(scratch);
  const vi_matrix covariance = vi_allocate_matrix(&scratch, average.rows, average.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_fill_matrix(average, 0);
  for (size_t g = 0; g < posterior->component_count; g++) {
    vi_set_identity(covariance);
    VI_TRY(apply_covariance(cx, posterior, g, covariance));
    vi_axpy(posterior->mixture_weight[g] * (scale ? scale[g] : 1), covariance, average);
  }
  return VI_OK;
}

/* Afterwards means' means is the covariance between the components. */
static void centre_and_scale_means(const vi_posterior *posterior, vi_matrix means) {
  for (size_t j = 0; j < means.cols; j++) {
    const double mean = vi_dot(posterior->mixture_weight, vi_get_column(means, j), means.rows);
    for (size_t g = 0; g < means.rows; g++)
      VI_AT(means, g, j) = sqrt(posterior->mixture_weight[g]) * (VI_AT(means, g, j) - mean);
  }
}

static vi_status compute_covariance(vi_context *cx, const vi_posterior_view *view, vi_matrix covariance) {
  VI_SCRATCH(scratch);
  const vi_posterior *posterior = view->posterior;
  const vi_matrix basis = vi_view_rows(posterior->spectrum->basis, 0, covariance.rows);
  const vi_matrix coefficient_covariance = vi_allocate_matrix(&scratch, basis.cols, basis.cols);
  const vi_matrix left_product = vi_allocate_matrix(&scratch, basis.rows, basis.cols);
  const double inflation = vi_get_variance_inflation(posterior);
  vi_matrix means;
  VI_TRY(vi_compute_coefficient_means(cx, &scratch, posterior, &means));
  VI_TRY(average_covariances(cx, posterior, posterior->noise_variance, coefficient_covariance));
  centre_and_scale_means(posterior, means);
  vi_gemm(1, vi_view_transpose(means), means, inflation, coefficient_covariance);
  vi_gemm(1, basis, coefficient_covariance, 0, left_product);
  vi_gemm(1, left_product, vi_view_transpose(basis), 0, covariance);
  double prior_variance = 0;
  for (size_t g = 0; g < posterior->component_count; g++)
    prior_variance += posterior->mixture_weight[g] * posterior->noise_variance[g] / posterior->eta[g];
  if (posterior->spectrum->complement_variance)
    VI_TRY(vi_add_complement_covariance(cx, posterior->spectrum, inflation * prior_variance, covariance));
  vi_symmetrise_from_lower(covariance);
  return VI_OK;
}

/* The resolution matrix is V C D' W R H, where R whitens, D = R H V, and W is the noise precision. */
static vi_status compute_resolution(vi_context *cx, const vi_posterior *posterior, vi_matrix resolution) {
  VI_SCRATCH(scratch);
  const vi_bidiagonalisation *spectrum = posterior->spectrum;
  const vi_matrix basis = vi_view_rows(spectrum->basis, 0, resolution.rows);
  const vi_matrix coefficient_covariance = vi_allocate_matrix(&scratch, basis.cols, basis.cols);
  const vi_matrix left_product = vi_allocate_matrix(&scratch, basis.rows, basis.cols);
  const vi_matrix image = vi_allocate_matrix(&scratch, spectrum->form->rows, basis.cols);
  const vi_matrix adjoint_product = vi_allocate_matrix(&scratch, basis.rows, basis.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_basis_image(cx, spectrum, (vi_matrix){}, image));
  if (posterior->coefficient_ops->apply_noise_precision) {
    /* C and W must belong to the same component. */
    const size_t mode = vi_find_modal_component(posterior);
    vi_set_identity(coefficient_covariance);
    VI_TRY(apply_covariance(cx, posterior, mode, coefficient_covariance));
    VI_TRY(posterior->coefficient_ops->apply_noise_precision(cx, posterior, mode, image));
  } else {
    VI_TRY(average_covariances(cx, posterior, nullptr, coefficient_covariance));
  }
  VI_TRY(vi_apply_whitened_adjoint(cx, &spectrum->form->whitened_matrix, image, adjoint_product));
  vi_gemm(1, basis, coefficient_covariance, 0, left_product);
  vi_gemm(1, left_product, vi_view_transpose(adjoint_product), 0, resolution);
  return VI_OK;
}

static vi_status apply_resolution(vi_context *cx, const vi_posterior *posterior, vi_matrix x) {
  VI_SCRATCH(scratch);
  const vi_bidiagonalisation *spectrum = posterior->spectrum;
  const vi_standard_form *form = spectrum->form;
  const size_t mode = vi_find_modal_component(posterior);
  const vi_matrix data = vi_allocate_matrix(&scratch, form->rows, x.cols);
  const vi_matrix rhs = vi_allocate_matrix(&scratch, form->unknown_count, x.cols);
  const vi_matrix coefficients = vi_allocate_matrix(&scratch, spectrum->basis.cols, x.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_apply_whitened_matrix(cx, &form->whitened_matrix, x, data));
  if (posterior->coefficient_ops->apply_noise_precision)
    VI_TRY(posterior->coefficient_ops->apply_noise_precision(cx, posterior, mode, data));
  VI_TRY(vi_apply_whitened_adjoint(cx, &form->whitened_matrix, data, vi_view_rows(rhs, 0, x.rows)));
  vi_gemm(1, vi_view_transpose(form->extra), data, 0, vi_view_rows(rhs, x.rows, form->extra.cols));
  vi_gemm(1, vi_view_transpose(spectrum->basis), rhs, 0, coefficients);
  VI_TRY(apply_covariance(cx, posterior, mode, coefficients));
  vi_gemm(1, vi_view_rows(spectrum->basis, 0, x.rows), coefficients, 0, x);
  return VI_OK;
}

static vi_status draw_unknowns(vi_context *cx, const vi_posterior_view *view, uint64_t seed,
                               vi_matrix draws) {
  VI_TRY(vi_draw_spectral(cx, view->posterior, &view->model->bounds, seed, draws, nullptr));
  vi_shift_and_clip_draws(view->offset, &view->model->bounds, draws);
  return VI_OK;
}

static vi_status compute_residuals(vi_context *cx, vi_pool *pool, const vi_posterior_view *view,
                                   const double *data, vi_residuals *residuals) {
  return vi_compute_gaussian_residuals(cx, pool, view->posterior, (vi_matrix){}, data, residuals, nullptr);
}

static const vi_mixture_ops MIXTURE_OPS = {.get_unknowns = get_unknowns,
                                           .create_functionals = create_functionals,
                                           .compute_unit_marginals = compute_unit_marginals};

const vi_posterior_ops vi_spectral_posterior_ops = {.get_info = get_info,
                                                    .compute_moments = compute_moments,
                                                    .compute_intervals = vi_compute_mixture_intervals,
                                                    .compute_fitted = compute_fitted,
                                                    .compute_covariance = compute_covariance,
                                                    .summarise_quantity = vi_summarise_mixture_quantity,
                                                    .draw = draw_unknowns,
                                                    .compute_resolution = compute_resolution,
                                                    .apply_resolution = apply_resolution,
                                                    .compute_residuals = compute_residuals,
                                                    .mixture = &MIXTURE_OPS};
