/* The implicit posterior of a large problem. Component g stores its mean, its marginal variances and the row
 * weights of its precision matrix
 *
 *   A_g = [H E]' W_d [H E] + L' W_L L + W_x.
 *
 * Anything else takes solves with A_g. Each call creates its own solver, so calls share no state. */
#include "base/simd.h"
#include "infer/large/row_variance.h"
#include "infer/posterior/implicit_components.h"
#include "infer/posterior/interface.h"
#include "infer/posterior/truncated_marginals.h"
#include "stats/random.h"
#include <math.h>

static constexpr int ROW_BLOCK_SIZE = 4096;

static vi_posterior_info get_info(const vi_posterior *posterior) {
  const vi_implicit_posterior *field = posterior->implicit;
  return (vi_posterior_info){.engine = field->system.engine->name,
                             .sd_error = field->sd_error,
                             .cost_per_entry = 100,
                             .conjugate_model =
                                 field->conjugate_fit ? field->conjugate_fit->posterior.state : nullptr};
}

/* Adds component g to running moments by West's weighted update. Until the last component, `sd` holds the
 * weighted sum of variances and squared deviations. */
static void accumulate_moments(const vi_posterior *posterior, size_t g, const double *component_mean,
                               vi_weights variance, size_t count, double *mean, double *sd) {
  double previous_weight = 0;
  for (size_t k = 0; k < g; k++)
    previous_weight += posterior->mixture_weight[k];
  const double weight = posterior->mixture_weight[g];
  const double fraction = weight / (previous_weight + weight);
  const double scale = weight * vi_get_variance_inflation(posterior) * posterior->noise_variance[g];
  const bool is_last = g + 1 == posterior->component_count;
  VI_FOR_EACH(i, count, {
    const double deviation = g ? component_mean[i] - mean[i] : 0;
    const double previous_sum = g ? sd[i] : 0;
    const double sum = previous_sum + previous_weight * fraction * deviation * deviation +
                       scale * vi_get_row_weight(variance, i);
    mean[i] = component_mean[i] - (1 - fraction) * deviation;
    sd[i] = is_last ? sqrt(sum) : sum;
  });
}

void vi_compute_implicit_moments(const vi_posterior *posterior, size_t count, double *mean, double *sd) {
  for (size_t g = 0; g < posterior->component_count; g++) {
    const vi_implicit_tikhonov_moments *moments = &posterior->implicit->components[g].moments;
    accumulate_moments(posterior, g, moments->mean, moments->variance, count, mean, sd);
  }
}

static vi_status compute_moments(vi_context *, const vi_posterior_view *view, double *mean, double *sd) {
  const size_t size = view->model->matrix.cols;
  vi_compute_implicit_moments(view->posterior, size, mean, sd);
  if (view->offset)
    vi_axpy(1, vi_as_column(view->offset, size), vi_as_column(mean, size));
  return VI_OK;
}

/* fitted = [H E] m_g. */
static vi_status compute_component_fitted(vi_context *cx, const vi_implicit_posterior *field, size_t g,
                                          double *fitted) {
  VI_SCRATCH(scratch);
  const vi_implicit_system *system = &field->system;
  const vi_operator *map = &system->operators[VI_DATA_ROWS];
  const vi_system_solver workspace = {
      .system = system, .operator_workspace = vi_allocate_doubles(&scratch, map->workspace_size)};
  const vi_matrix mean = vi_as_column(field->components[g].moments.mean, vi_get_system_size(system));
  VI_TRY(vi_check_allocation(cx, &scratch));
  return vi_apply_group(cx, &workspace, VI_DATA_ROWS, mean, vi_as_column(fitted, map->rows));
}

static vi_status compute_fitted(vi_context *cx, const vi_posterior_view *view, double *mean, double *sd) {
  VI_SCRATCH(scratch);
  const vi_posterior *posterior = view->posterior;
  const vi_operator *map = &posterior->implicit->system.operators[VI_DATA_ROWS];
  const vi_matrix fitted = vi_allocate_matrix(&scratch, map->rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t g = 0; g < posterior->component_count; g++) {
    vi_weights variance;
    VI_TRY(vi_get_row_variances(cx, &scratch, posterior->implicit, g, &variance));
    VI_TRY(compute_component_fitted(cx, posterior->implicit, g, fitted.values));
    accumulate_moments(posterior, g, fitted.values, variance, map->rows, mean, sd);
  }
  if (view->offset) {
    VI_TRY(vi_apply_operator(cx, map, vi_as_column(view->offset, map->cols), fitted));
    vi_axpy(1, fitted, vi_as_column(mean, map->rows));
  }
  return VI_OK;
}

/* On entry the residuals' arrays hold each row's fitted value and leverage. */
VI_VECTORISED static void compute_residual_block(vi_residuals residuals, const double *data, double sigma,
                                                 size_t first) {
  const size_t end = vi_min(first + ROW_BLOCK_SIZE, residuals.count);
#pragma omp simd
  for (size_t i = first; i < end; i++) {
    const double residual = data[i] - residuals.loo_residual[i];
    const double one_minus_leverage =
        vi_set_loo_residual(&residuals, i, residual, residuals.prediction_variance[i], sigma);
    residuals.z_score[i] *= sqrt(one_minus_leverage);
  }
}

/* Uses the most probable component alone, so that residuals and leverages are consistent. */
static vi_status compute_residuals(vi_context *cx, vi_pool *pool, const vi_posterior_view *view,
                                   const double *data, vi_residuals *residuals) {
  VI_SCRATCH(scratch);
  const vi_whitening *whitening = view->whitening;
  const vi_posterior *posterior = view->posterior;
  const size_t mode = vi_find_modal_component(posterior);
  vi_weights variance;
  VI_TRY(vi_get_row_variances(cx, &scratch, posterior->implicit, mode, &variance));
  VI_TRY(vi_allocate_residuals(cx, pool, whitening->rows, false, residuals));
  double *fitted =
      whitening->source_row ? vi_allocate_doubles(&scratch, whitening->source_rows) : residuals->loo_residual;
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(compute_component_fitted(cx, posterior->implicit, mode, fitted));
  VI_FOR_EACH(i, residuals->count, {
    const size_t row = vi_get_source_row(whitening, i);
    const double scale = whitening->scale ? whitening->scale[i] : 1;
    residuals->loo_residual[i] = scale * fitted[row];
    residuals->prediction_variance[i] = scale * scale * vi_get_row_weight(variance, row);
  });
  residuals->inlier_variance[0] = 1;
  residuals->inlier_variance[1] = 1;
  const double sigma = sqrt(posterior->noise_variance[mode]);
  VI_PARALLEL_FOR(residuals->count, first, residuals->count, ROW_BLOCK_SIZE,
                  compute_residual_block(*residuals, data, sigma, first));
  return VI_OK;
}

/* A solver for the components' precision matrices, and a block of right-hand sides. */
typedef struct {
  const vi_posterior *posterior;
  vi_system_solver *solver;
  vi_matrix rhs;
} solve_workspace;

static vi_status create_workspace(vi_context *cx, vi_pool *pool, const vi_posterior *posterior,
                                  solve_workspace *workspace) {
  const vi_implicit_system *system = &posterior->implicit->system;
  workspace->posterior = posterior;
  if (system->is_distributed)
    return VI_INPUT_ERROR(cx, "a result on several ranks has no covariance, resolution or draws");
  VI_TRY(vi_create_system_solver(cx, pool, system, &workspace->solver));
  workspace->rhs = vi_allocate_matrix(pool, vi_get_system_size(system), workspace->solver->block_width);
  return vi_check_allocation(cx, pool);
}

static vi_status select_component(vi_context *cx, const solve_workspace *workspace, size_t g) {
  return vi_set_solver_weights(cx, workspace->solver, workspace->posterior->implicit->components[g].weights);
}

/* b = A^-1 b. `tolerance` bounds the squared relative error of each column in the norm of A. */
static vi_status solve_in_place(vi_context *cx, const solve_workspace *workspace, vi_matrix b,
                                double tolerance) {
  VI_TRY(vi_solve_pcg(cx, workspace->solver, b, (vi_pcg_tolerance){.relative = tolerance}));
  return workspace->solver->has_broken_down ? vi_report_solver_breakdown(cx, workspace->solver->system)
                                            : VI_OK;
}

/* Copies `source`, padded with rows of zeros, to the first right-hand sides, and returns them. */
static vi_matrix load_rhs(const solve_workspace *workspace, vi_matrix source) {
  const vi_matrix rhs = vi_view_columns(workspace->rhs, 0, source.cols);
  vi_fill_matrix(rhs, 0);
  vi_copy_matrix(source, vi_view_rows(rhs, 0, source.rows));
  return rhs;
}

static vi_functionals get_unknowns(const vi_posterior_view *view) {
  return (vi_functionals){.rows = {.rows = view->model->matrix.cols}, .offset = view->offset};
}

static vi_status create_functionals(vi_context *, vi_pool *, const vi_posterior *, vi_matrix weights,
                                    vi_functionals *functionals) {
  *functionals = (vi_functionals){.rows = vi_view_transpose(weights)};
  return VI_OK;
}

static void copy_stored_marginals(const vi_posterior *posterior, vi_functionals unknowns,
                                  vi_component_marginals marginals) {
  for (size_t g = 0; g < posterior->component_count; g++) {
    const vi_implicit_tikhonov_moments *moments = &posterior->implicit->components[g].moments;
    for (size_t k = 0; k < unknowns.rows.rows; k++) {
      VI_AT(marginals.location, g, k) = moments->mean[unknowns.first_unknown + k];
      VI_AT(marginals.variance, g, k) = vi_get_row_weight(moments->variance, unknowns.first_unknown + k);
    }
  }
}

static vi_status compute_unit_marginals(vi_context *cx, const vi_posterior *posterior,
                                        vi_functionals functionals, vi_component_marginals marginals) {
  VI_SCRATCH(scratch);
  vi_fill_matrix(marginals.location, 0);
  vi_fill_matrix(marginals.variance, 0);
  if (!functionals.rows.values) {
    copy_stored_marginals(posterior, functionals, marginals);
    return VI_OK;
  }
  const vi_matrix weights = vi_view_transpose(functionals.rows);
  solve_workspace workspace;
  VI_TRY(create_workspace(cx, &scratch, posterior, &workspace));
  for (size_t g = 0; g < posterior->component_count; g++) {
    const double *mean = posterior->implicit->components[g].moments.mean;
    VI_TRY(select_component(cx, &workspace, g));
    for (size_t k = 0; k < weights.cols; k++) {
      const vi_matrix solution = load_rhs(&workspace, vi_view_columns(weights, k, 1));
      VI_TRY(solve_in_place(cx, &workspace, solution, 1e-8));
      VI_AT(marginals.location, g, k) = vi_dot(vi_get_column(weights, k), mean, solution.rows);
      VI_AT(marginals.variance, g, k) = vi_dot(vi_get_column(weights, k), solution.values, solution.rows);
    }
  }
  return VI_OK;
}

static vi_status compute_covariance(vi_context *cx, const vi_posterior_view *view, vi_matrix covariance) {
  VI_SCRATCH(scratch);
  const vi_posterior *posterior = view->posterior;
  const size_t size = covariance.rows;
  const vi_matrix mean = vi_allocate_matrix(&scratch, size, 1);
  const vi_matrix deviation = vi_allocate_matrix(&scratch, size, 1);
  solve_workspace workspace;
  VI_TRY(create_workspace(cx, &scratch, posterior, &workspace));
  vi_compute_implicit_moments(posterior, size, mean.values, deviation.values); /* The sds are discarded. */
  vi_fill_matrix(covariance, 0);
  for (size_t g = 0; g < posterior->component_count; g++) {
    const double scale =
        posterior->mixture_weight[g] * vi_get_variance_inflation(posterior) * posterior->noise_variance[g];
    VI_TRY(select_component(cx, &workspace, g));
    for (size_t first = 0; first < size; first += workspace.rhs.cols) {
      const vi_matrix panel = vi_view_panel(covariance, first, workspace.rhs.cols);
      const vi_matrix rhs = vi_view_columns(workspace.rhs, 0, panel.cols);
      vi_fill_matrix(rhs, 0);
      vi_set_identity(vi_view_rows(rhs, first, rhs.cols));
      VI_TRY(solve_in_place(cx, &workspace, rhs, 1e-10));
      vi_axpy(scale, vi_view_rows(rhs, 0, size), panel);
    }
    vi_copy_matrix(vi_as_column(posterior->implicit->components[g].moments.mean, size), deviation);
    vi_axpy(-1, mean, deviation);
    vi_syrk(posterior->mixture_weight[g], vi_view_transpose(deviation), 1, covariance);
  }
  vi_symmetrise_from_lower(covariance);
  return VI_OK;
}

/* x = A^-1 H' W_d H x. */
static vi_status apply_resolution(vi_context *cx, const vi_posterior *posterior, vi_matrix x) {
  VI_SCRATCH(scratch);
  solve_workspace workspace;
  VI_TRY(create_workspace(cx, &scratch, posterior, &workspace));
  const vi_matrix products = vi_allocate_matrix(&scratch, workspace.rhs.rows, workspace.rhs.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(select_component(cx, &workspace, vi_find_modal_component(posterior)));
  for (size_t first = 0; first < x.cols; first += products.cols) {
    const vi_matrix panel = vi_view_panel(x, first, products.cols);
    const vi_matrix rhs = vi_view_columns(products, 0, panel.cols);
    vi_fill_matrix(rhs, 0);
    VI_TRY(
        vi_add_group_precision_product(cx, workspace.solver, VI_DATA_ROWS, load_rhs(&workspace, panel), rhs));
    VI_TRY(solve_in_place(cx, &workspace, rhs, 1e-10));
    vi_copy_matrix(vi_view_rows(rhs, 0, x.rows), panel);
  }
  return VI_OK;
}

static vi_status compute_resolution(vi_context *cx, const vi_posterior *posterior, vi_matrix resolution) {
  vi_set_identity(resolution);
  return apply_resolution(cx, posterior, resolution);
}

/* Perturbation-optimisation sampling: with A = sum B' W B, solve A (x - m) = sum B' W^(1/2) e for white e. */
static vi_status draw_from_component(vi_context *cx, const solve_workspace *workspace, size_t g,
                                     vi_random random, vi_matrix draw) {
  const vi_posterior *posterior = workspace->posterior;
  const vi_matrix rhs = vi_view_columns(workspace->rhs, 0, 1);
  const double sigma = sqrt(vi_draw_noise_variance(posterior, g, &random));
  vi_fill_matrix(rhs, 0);
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    const vi_weights precision = workspace->solver->weights[group];
    const vi_matrix noise = vi_get_group_workspace(workspace->solver, group, 1);
    if (precision.all == 0)
      continue;
    vi_draw_normals(&random, noise.values, noise.rows);
    VI_FOR_EACH(i, noise.rows, noise.values[i] *= sqrt(vi_get_row_weight(precision, i)));
    VI_TRY(vi_add_group_adjoint_product(cx, workspace->solver, group, sigma, noise, rhs));
  }
  VI_TRY(solve_in_place(cx, workspace, rhs, 0.01 / (double)rhs.rows));
  vi_copy_matrix(vi_as_column(posterior->implicit->components[g].moments.mean, draw.rows), draw);
  vi_axpy(1, vi_view_rows(rhs, 0, draw.rows), draw);
  return VI_OK;
}

/* The outer loop is over components, so that each precision matrix is factorised once. */
static vi_status draw_unknowns(vi_context *cx, const vi_posterior_view *view, uint64_t seed,
                               vi_matrix draws) {
  VI_SCRATCH(scratch);
  const vi_posterior *posterior = view->posterior;
  solve_workspace workspace;
  VI_TRY(create_workspace(cx, &scratch, posterior, &workspace));
  for (size_t g = 0; g < posterior->component_count; g++) {
    VI_TRY(select_component(cx, &workspace, g));
    for (size_t k = 0; k < draws.cols; k++) {
      vi_random random = {.seed = seed, .family = VI_STREAM_DRAWS, .stream = k};
      if (vi_draw_component(posterior, &random) != g)
        continue;
      VI_TRY(draw_from_component(cx, &workspace, g, random, vi_view_columns(draws, k, 1)));
      vi_truncate_draw(posterior, &view->model->bounds, g, vi_view_columns(draws, k, 1));
    }
  }
  vi_shift_and_clip_draws(view->offset, &view->model->bounds, draws);
  return VI_OK;
}

static const vi_mixture_ops MIXTURE_OPS = {.get_unknowns = get_unknowns,
                                           .create_functionals = create_functionals,
                                           .compute_unit_marginals = compute_unit_marginals};

const vi_posterior_ops vi_implicit_posterior_ops = {.get_info = get_info,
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
