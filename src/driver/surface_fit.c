/* Each axis is compressed to the singular vectors of its kernel. The noise is estimated from the raw rows
 * outside that basis, so it does not depend on the prior. */
#include "driver/surface_fit.h"

#include "base/factorisation.h"
#include "driver/sampling.h"
#include "infer/posterior/interface.h"
#include "infer/surface/surface.h"
#include "stats/random.h"
#include "stats/sample_statistics.h"

static constexpr size_t DEFAULT_DRAW_COUNT = 128;
static constexpr double MIN_SINGULAR_VALUE = 1e-9; /* relative to the largest */
static constexpr double MIN_RELATIVE_SIGMA = 1e-7; /* to the data's rms */
static constexpr size_t MIN_NOISE_DOF = 10;

/* A singular vector is dropped if data of this norm would move it by less than this many sigmas. */
static constexpr double NEGLIGIBLE_SIGNAL = 0.05;

/* The normal prior on the inversion factor. */
static constexpr double C_MEAN = 1.7;
static constexpr double C_SD = 0.5;

static constexpr double MAX_MISFIT_FACTOR = 2;

typedef struct {
  vi_matrix vectors;
  double *values;
} axis_basis;

static vi_matrix truncate_basis(axis_basis basis, double relative_tolerance) {
  size_t rank = 1;
  while (rank < basis.vectors.cols && basis.values[rank] > relative_tolerance * basis.values[0])
    rank++;
  return vi_view_columns(basis.vectors, 0, rank);
}

/* The left singular vectors of the matrices side by side. The second may be without values. */
static vi_status compute_basis(vi_context *cx, vi_pool *pool, vi_matrix left, vi_matrix right,
                               axis_basis *basis) {
  const size_t cols = left.cols + right.cols, rank = vi_min(left.rows, cols);
  const bool is_tall = left.rows >= cols;
  const vi_matrix tall = vi_allocate_matrix(pool, vi_max(left.rows, cols), rank),
                  square = vi_allocate_matrix(pool, rank, rank);
  basis->values = vi_allocate_doubles(pool, rank);
  VI_TRY(vi_check_allocation(cx, pool));
  const vi_matrix joined = is_tall ? tall : vi_view_transpose(tall);
  vi_copy_matrix(left, vi_view_columns(joined, 0, left.cols));
  if (right.values)
    vi_copy_matrix(right, vi_view_columns(joined, left.cols, right.cols));
  VI_TRY(vi_compute_svd(cx, tall, basis->values, square));
  basis->vectors = is_tall ? tall : vi_clone_matrix(pool, vi_view_transpose(square));
  VI_TRY(vi_check_allocation(cx, pool));
  basis->vectors = truncate_basis(*basis, MIN_SINGULAR_VALUE);
  return VI_OK;
}

/* `data` is the transpose of D. `coefficients` receives U1' D U2. */
static vi_status project_data(vi_context *cx, vi_pool *pool, const axis_basis *bases, vi_matrix data,
                              vi_matrix *coefficients, double *residual_squares) {
  VI_SCRATCH(scratch);
  const vi_matrix first = bases[0].vectors, second = bases[1].vectors;
  const vi_matrix product = vi_allocate_matrix(&scratch, data.cols, second.cols),
                  residual = vi_clone_matrix(&scratch, data);
  *coefficients = vi_allocate_matrix(pool, first.cols, second.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_gemm(1, vi_view_transpose(data), second, 0, product);
  vi_gemm(1, vi_view_transpose(first), product, 0, *coefficients);
  vi_gemm(1, first, *coefficients, 0, product);
  vi_gemm(-1, second, vi_view_transpose(product), 1, residual);
  *residual_squares = vi_sum_squares(residual);
  return VI_OK;
}

typedef struct {
  axis_basis bases[2];
  vi_surface_problem problem;
  double sigma, noise_dof, residual_squares;
} compressed_surface;

/* Drops the second kernel's weakest singular vectors if the basis would leave too few rows to the noise. */
static vi_status estimate_sigma(vi_context *cx, vi_pool *pool, vi_matrix data, double given_sigma,
                                compressed_surface *s) {
  const size_t count = data.rows * data.cols;
  const size_t max_rank =
      (count - vi_min(count, vi_max(MIN_NOISE_DOF, count / 4))) / s->bases[0].vectors.cols;
  if (max_rank < 2)
    return VI_INPUT_ERROR(cx, "%zu by %zu data are too few for a kernel with two axes", data.cols, data.rows);
  s->bases[1].vectors.cols = vi_min(s->bases[1].vectors.cols, max_rank);
  vi_matrix coefficients;
  VI_TRY(project_data(cx, pool, s->bases, data, &coefficients, &s->residual_squares));
  const double mean_square = vi_sum_squares(data) / (double)count;
  if (!(mean_square > 0))
    return VI_INPUT_ERROR(cx, "the data are all zero");
  s->noise_dof = (double)(count - coefficients.rows * coefficients.cols);
  s->sigma = isnan(given_sigma)
                 ? fmax(sqrt(s->residual_squares / s->noise_dof), MIN_RELATIVE_SIGMA * sqrt(mean_square))
                 : given_sigma;
  return VI_OK;
}

static vi_status compress_surface(vi_context *cx, vi_pool *pool, const vi_kronecker_model *factors,
                                  vi_matrix data, double given_sigma, compressed_surface *s) {
  VI_USE_THREADS(1);
  VI_TRY(compute_basis(cx, pool, factors->first[0], factors->first[1], &s->bases[0]));
  VI_TRY(compute_basis(cx, pool, factors->second, (vi_matrix){}, &s->bases[1]));
  VI_TRY(estimate_sigma(cx, pool, data, given_sigma, s));
  for (size_t axis = 0; axis < 2; axis++)
    s->bases[axis].vectors =
        truncate_basis(s->bases[axis], NEGLIGIBLE_SIGNAL * s->sigma / sqrt(vi_sum_squares(data)));
  vi_surface_problem *problem = &s->problem;
  VI_TRY(project_data(cx, pool, s->bases, data, &problem->target, &s->residual_squares));
  vi_scale_matrix(problem->target, 1 / s->sigma);
  problem->second = vi_allocate_matrix(pool, factors->second.cols, problem->target.cols);
  for (size_t k = 0; k < 2; k++) {
    problem->first[k] = vi_allocate_zero_matrix(pool, problem->target.rows, factors->first[0].cols);
    VI_TRY(vi_check_allocation(cx, pool));
    if (factors->first[k].values)
      vi_gemm(1, vi_view_transpose(s->bases[0].vectors), factors->first[k], 0, problem->first[k]);
  }
  vi_gemm(1, vi_view_transpose(factors->second), s->bases[1].vectors, 0, problem->second);
  return VI_OK;
}

/* Fills the mean and the sd of the fitted values in the rows of one t. */
static vi_status expand_fitted_row(vi_context *cx, const compressed_surface *s, vi_matrix fitted, size_t row,
                                   vi_matrix moments) {
  VI_SCRATCH(scratch);
  const vi_matrix first = s->bases[0].vectors, second = s->bases[1].vectors;
  const vi_matrix draws = vi_allocate_matrix(&scratch, fitted.cols, second.cols);
  const vi_matrix mean = vi_allocate_matrix(&scratch, second.cols, 1),
                  covariance = vi_allocate_matrix(&scratch, second.cols, second.cols);
  const vi_matrix product = vi_allocate_matrix(&scratch, second.rows, second.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t j = 0; j < second.cols; j++) {
    vi_gemm(s->sigma, vi_view_transpose(vi_view_rows(fitted, j * first.cols, first.cols)),
            vi_view_transpose(vi_view_rows(first, row, 1)), 0, vi_view_columns(draws, j, 1));
    mean.values[j] = vi_subtract_mean(vi_get_column(draws, j), draws.rows);
  }
  vi_gemm(1 / (double)(draws.rows - 1), vi_view_transpose(draws), draws, 0, covariance);
  vi_gemm(1, second, mean, 0, vi_view_columns(moments, 0, 1));
  vi_gemm(1, second, covariance, 0, product);
  double *sd = vi_get_column(moments, 1);
  vi_fill_matrix(vi_view_columns(moments, 1, 1), 0);
  for (size_t j = 0; j < second.cols; j++)
    for (size_t i = 0; i < second.rows; i++)
      sd[i] += vi_get_column(product, j)[i] * vi_get_column(second, j)[i];
  for (size_t i = 0; i < second.rows; i++)
    sd[i] = sd[i] > 0 ? sqrt(sd[i]) : 0;
  return VI_OK;
}

/* A row's leverage is the variance of its fitted value, in units of the noise variance. */
static vi_status set_fitted_values(vi_context *cx, const compressed_surface *s,
                                   const vi_surface_posterior *posterior, vi_solution *solution) {
  VI_USE_THREADS(1);
  const size_t count = solution->model->matrix.rows, row_length = s->bases[1].vectors.rows;
  vi_fitted_draws *fitted = VI_NEW(solution->pool, vi_fitted_draws, 1);
  const vi_matrix moments = vi_allocate_matrix(solution->pool, count, 2);
  vi_residuals *residuals = &solution->fit.residuals;
  VI_TRY(vi_allocate_residuals(cx, solution->pool, count, false, residuals));
  for (size_t row = 0; row * row_length < count; row++)
    VI_TRY(expand_fitted_row(cx, s, posterior->fitted, row,
                             vi_view_rows(moments, row * row_length, row_length)));
  for (size_t i = 0; i < count; i++) {
    const double leverage = fmin(vi_square(VI_AT(moments, i, 1) / s->sigma) / posterior->misfit_factor, 0.9);
    vi_set_loo_residual(residuals, i, (solution->data[i] - VI_AT(moments, i, 0)) / s->sigma, leverage, 1);
    residuals->loo_residual[i] *= s->sigma;
  }
  vi_standardise_residuals(cx, residuals);
  fitted->moments = moments;
  solution->fitted = fitted;
  return VI_OK;
}

static vi_posterior_info get_info(const vi_posterior *) { return (vi_posterior_info){.engine = "kronecker"}; }

static vi_status reject_resolution(vi_context *cx, const vi_posterior *, vi_matrix) {
  return VI_INPUT_ERROR(cx, "a kernel with two axes has no resolution matrix");
}

/* The sample answers every other query. */
static const vi_posterior_ops SURFACE_POSTERIOR_OPS = {
    .get_info = get_info, .compute_resolution = reject_resolution, .apply_resolution = reject_resolution};

static vi_status adopt_draws(vi_context *cx, const vi_settings *settings, const compressed_surface *s,
                             vi_matrix draws, vi_solution *solution) {
  vi_fit *fit = &solution->fit;
  vi_hyperparameter_values *values = VI_NEW(solution->pool, vi_hyperparameter_values, draws.rows);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  vi_hyperpriors hyper;
  VI_TRY(vi_resolve_hyperpriors(cx, settings, &solution->model->prior, &hyper));
  hyper.shows_weight = false;
  hyper.lambda = 1;
  fit->groups.count = 1;
  fit->noise = vi_make_noise_model(settings, &hyper, 0, &fit->groups, VI_NOISE_GAUSSIAN, false);
  fit->sigma = s->sigma;
  fit->posterior = (vi_posterior){.ops = &SURFACE_POSTERIOR_OPS, .student_dof = INFINITY};
  vi_random random = {.seed = (uint64_t)settings->seed, .family = VI_STREAM_NOISE};
  for (size_t k = 0; k < draws.rows; k++) {
    const double factor =
        isnan(settings->sigma) ? vi_draw_gamma(&random, s->noise_dof / 2) / (s->noise_dof / 2) : 1;
    values[k] = vi_make_conjugate_values(vi_square(s->sigma), factor / vi_square(s->sigma));
  }
  vi_scale_matrix(draws, s->sigma);
  return vi_adopt_sample(cx, (vi_sample){.unknowns = draws, .values = values}, settings->level, fit);
}

vi_status vi_fit_surface(vi_context *cx, const vi_model *model, const vi_kronecker_model *factors,
                         const vi_settings *settings, const double *data, vi_solution *solution,
                         const double **c) {
  VI_SCRATCH(scratch);
  vi_pool *pool = solution->pool;
  const size_t count = model->matrix.rows;
  vi_whitening *whitening = VI_NEW(pool, vi_whitening, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *whitening = (vi_whitening){.rows = count, .source_rows = count};
  *solution = (vi_solution){.pool = pool,
                            .model = model,
                            .whitening = whitening,
                            .data = data,
                            .family = VI_NOISE_GAUSSIAN,
                            .fit = vi_init_fit(pool),
                            .pareto_k = NAN};
  const size_t draw_count = isnan(settings->draws) ? DEFAULT_DRAW_COUNT : (size_t)settings->draws;
  compressed_surface s = {.problem = {.axes = factors->axes,
                                      .c_mean = C_MEAN,
                                      .c_sd = C_SD,
                                      .draw_count = (draw_count + 1) / 2 * 2,
                                      .seed = (uint64_t)settings->seed}};
  vi_surface_posterior posterior;
  VI_TRY(compress_surface(cx, &scratch, factors,
                          vi_as_matrix(data, factors->second.rows, factors->first[0].rows), settings->sigma,
                          &s));
  VI_TRY(vi_sample_surface(cx, pool, &s.problem, &posterior));
  VI_TRY(set_fitted_values(cx, &s, &posterior, solution));
  VI_TRY(adopt_draws(cx, settings, &s, posterior.draws, solution));
  *c = posterior.c;
  solution->fit.dof = posterior.dof;
  solution->fit.log_evidence =
      posterior.log_evidence -
      (s.residual_squares / vi_square(s.sigma) + (double)count * log(2 * M_PI * vi_square(s.sigma))) / 2;
  vi_append_warning(
      pool, &solution->reasons,
      "the prior log-smooth: %.1f Gaussian peaks on average, fitted to %zu by %zu singular vectors",
      posterior.peak_count, s.problem.target.rows, s.problem.target.cols);
  if (posterior.misfit_factor > MAX_MISFIT_FACTOR)
    vi_append_warning(pool, &solution->fit.warnings,
                      "the compressed residuals are %.1f times the noise, and the error bars are widened by "
                      "that factor; the grids may be too narrow, or the first echoes distorted",
                      sqrt(posterior.misfit_factor));
  return vi_check_allocation(cx, pool);
}
