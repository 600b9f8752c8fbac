/* Tikhonov regularisation by spectral filtering (the Wiener filter). One transform T diagonalises both H'H
 * and L'L, with the eigenvalues h and l, so each coefficient of the solution is independent:
 *
 *   (T x)(k) = (T H' d)(k) / (h(k) + eta l(k)). */
#include "engine/implicit/tikhonov_terms.h"

#include "base/simd.h"
#include "operator/convolution.h"
#include <math.h>

static constexpr int CHUNK_SIZE = 4096;

/* The number of factors that are multiplied before one logarithm is taken. */
static constexpr int LOG_BATCH_SIZE = 8;

/* An eigenvalue below this fraction of the others is indistinguishable from rounding error. */
static constexpr double NEGLIGIBLE_EIGENVALUE_RATIO = 1e-24;

typedef struct {
  const vi_convolution *convolution;
  double *data_eigenvalues;  /* h */
  double *prior_eigenvalues; /* l */
  double *coefficients;      /* T d */
} spectral_state;

static vi_status prepare_spectra(vi_context *cx, vi_implicit_tikhonov *problem) {
  const vi_operator *prior = &problem->system->operators[VI_PRIOR_ROWS];
  const vi_convolution *convolution = vi_get_convolution(&problem->system->operators[VI_DATA_ROWS]);
  const vi_transform *transform = &convolution->transform;
  const size_t size = transform->size;
  spectral_state *state = VI_NEW(problem->pool, spectral_state, 1);
  double *h = vi_allocate_doubles(problem->pool, 3 * size);
  VI_TRY(vi_check_allocation(cx, problem->pool));
  double *l = h + size;
  *state = (spectral_state){
      .convolution = convolution, .data_eigenvalues = h, .prior_eigenvalues = l, .coefficients = l + size};
  problem->state = state;
  vi_square_transfer_function(transform, convolution->transfer_function, h);
  VI_TRY(prior->ops->compute_gram_eigenvalues(cx, prior, transform, l));
  double data_trace = 0, prior_trace = 0;
  VI_PARALLEL_SUM(k, size, data_trace += h[k]; prior_trace += l[k], data_trace, prior_trace);
  problem->typical_eta = data_trace / prior_trace;
  if (l[0] == 0 && !(h[0] > NEGLIGIBLE_EIGENVALUE_RATIO * data_trace))
    return VI_INPUT_ERROR(
        cx,
        "the psf sums to zero, so neither the data nor the prior determine the mean; try --prior identity");
  return vi_apply_transform(cx, transform, false, problem->data, state->coefficients);
}

/* Computes the terms of at most CHUNK_SIZE coefficients, starting at `first`. Only coefficient 0 can be
 * unpenalised. Logarithms are taken of products, because one for each coefficient would dominate the cost. */
VI_VECTORISED static void compute_chunk_terms(const spectral_state *state, double eta, size_t first,
                                              vi_tikhonov_terms *out) {
  const size_t end = vi_min(first + CHUNK_SIZE, state->convolution->transform.size);
  const double *restrict h = state->data_eigenvalues;
  const double *restrict l = state->prior_eigenvalues;
  const double *restrict coefficients = state->coefficients;
  double residual_factors[CHUNK_SIZE + LOG_BATCH_SIZE];
  double dof = 0, misfit = 0, weighted_penalty = 0, log_det = 0;
  if (l[first] == 0) {
    log_det = log(h[first]);
    first++;
  }
#pragma omp simd reduction(+ : dof, misfit, weighted_penalty)
  for (size_t k = first; k < end; k++) {
    const double variance = 1 / (h[k] + eta * l[k]);
    const double filter_factor = h[k] * variance;
    const double residual_factor = eta * l[k] * variance; /* 1 - filter_factor */
    residual_factors[k - first] = residual_factor;
    dof += filter_factor;
    misfit += coefficients[k] * coefficients[k] * residual_factor * residual_factor;
    weighted_penalty += coefficients[k] * coefficients[k] * residual_factor * filter_factor;
  }
  for (size_t k = 0; k < LOG_BATCH_SIZE; k++)
    residual_factors[end - first + k] = 1;
  for (size_t k = 0; k < end - first; k += LOG_BATCH_SIZE) {
    const double *f = residual_factors + k;
    log_det -= log(((f[0] * f[1]) * (f[2] * f[3])) * ((f[4] * f[5]) * (f[6] * f[7])));
  }
  *out = (vi_tikhonov_terms){.log_det = log_det,
                             .objective = misfit + weighted_penalty,
                             .dof = dof,
                             .misfit = misfit,
                             .penalty = weighted_penalty / eta};
}

/* The chunks are summed in order, so that the result does not depend on the thread count. */
static vi_status compute_terms(vi_context *cx, vi_implicit_tikhonov *problem, double eta, double progress,
                               vi_tikhonov_terms *out) {
  VI_SCRATCH(scratch);
  const spectral_state *state = problem->state;
  const size_t size = state->convolution->transform.size;
  const size_t chunk_count = (size + CHUNK_SIZE - 1) / CHUNK_SIZE;
  vi_tikhonov_terms *chunks = vi_allocate(&scratch, chunk_count, sizeof *chunks);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_PARALLEL_FOR(size, k, chunk_count, 1, compute_chunk_terms(state, eta, k * CHUNK_SIZE, &chunks[k]));
  *out = (vi_tikhonov_terms){};
  for (size_t k = 0; k < chunk_count; k++) {
    out->log_det += chunks[k].log_det;
    out->objective += chunks[k].objective;
    out->dof += chunks[k].dof;
    out->misfit += chunks[k].misfit;
    out->penalty += chunks[k].penalty;
  }
  if (eta < NEGLIGIBLE_EIGENVALUE_RATIO * problem->typical_eta)
    out->dof = NAN;
  return vi_report_progress(cx, "choosing the weight", progress);
}

/* Computes the variances of the unknowns, the diagonal of T' diag(1 / (h + eta l)) T; or, with an extra
 * factor h, those of the fitted values. For a periodic transform the diagonal is constant. */
static vi_status compute_variances(vi_context *cx, vi_pool *pool, const spectral_state *state, double eta,
                                   bool of_fitted_values, vi_weights *out) {
  const vi_transform *transform = &state->convolution->transform;
  const double *h = state->data_eigenvalues;
  const double *l = state->prior_eigenvalues;
  if (vi_is_periodic_transform(transform)) {
    double trace = 0;
    VI_PARALLEL_SUM(k, transform->size, trace += (of_fitted_values ? h[k] : 1) / (h[k] + eta * l[k]), trace);
    *out = (vi_weights){.all = trace / (double)transform->size};
    return VI_OK;
  }
  double *variances = vi_allocate_doubles(pool, transform->size);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_FOR_EACH(k, transform->size, variances[k] = (of_fitted_values ? h[k] : 1) / (h[k] + eta * l[k]));
  *out = (vi_weights){.all = 1, .each = variances};
  return vi_convert_eigenvalues_to_diagonal(cx, transform, variances);
}

static vi_status compute_moments(vi_context *cx, vi_pool *pool, vi_implicit_tikhonov *problem, double eta,
                                 vi_variance_query *, vi_implicit_tikhonov_moments *out) {
  const spectral_state *state = problem->state;
  const vi_transform *transform = &state->convolution->transform;
  const double *h = state->data_eigenvalues;
  const double *l = state->prior_eigenvalues;
  const double *coefficients = state->coefficients;
  double *mean = vi_allocate_doubles(pool, transform->size);
  VI_TRY(vi_check_allocation(cx, pool));
  out->mean = mean;
  VI_FOR_EACH(k, transform->size, mean[k] = coefficients[k] / (h[k] + eta * l[k]));
  vi_apply_transfer_function(transform, state->convolution->transfer_function, true, mean);
  VI_TRY(vi_apply_transform(cx, transform, true, mean, mean));
  VI_TRY(compute_variances(cx, pool, state, eta, false, &out->variance));
  return compute_variances(cx, pool, state, eta, true, &out->row_variance);
}

const vi_implicit_tikhonov_ops vi_fourier_tikhonov_ops = {
    .prepare = prepare_spectra, .compute_terms = compute_terms, .compute_moments = compute_moments};
