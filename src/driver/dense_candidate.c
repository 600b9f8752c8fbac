#include "driver/dense_candidate.h"

#include "infer/initialisation.h"
#include "infer/site_iteration.h"
#include "model/factor/bound.h"

/* A basis is accurate down to the required eta over this, which covers the width of theta's posterior. */
static constexpr double ETA_MARGIN = 10;
static constexpr int MAX_BASIS_CHANGES = 20;

static void clear_solver(void *solver) { vi_clear_factorisation_cache(solver); }

/* Factors on the unknowns act in every direction, so the constrained stage needs a complete basis. */
static vi_status get_solver(vi_context *cx, vi_site_fit *fit, vi_factorisation_cache **solver) {
  vi_factorisation_cache *shared = &fit->batch->workspace->solver;
  if (fit->is_constrained && !fit->state) {
    vi_factorisation_cache *complete = vi_allocate_with_finaliser(fit->pool, sizeof *complete, clear_solver);
    VI_TRY(vi_check_allocation(cx, fit->pool));
    *complete = vi_create_factorisation_cache(shared->pool, shared->form, VI_ENGINE_DENSE);
    complete->needs_square_basis = true;
    fit->state = complete;
  }
  *solver = fit->is_constrained ? fit->state : shared;
  return VI_OK;
}

static vi_status add_constraint_rows(vi_context *cx, const vi_site_fit *fit, vi_site_model *site_model,
                                     vi_dense_operators *operators) {
  VI_SCRATCH(scratch);
  const vi_model *model = fit->solution->model;
  const vi_matrix basis = operators->basis->spectrum->basis;
  const vi_matrix unknown_rows = vi_allocate_matrix(&scratch, basis.rows, basis.cols);
  vi_bound_rows *bound_rows = VI_NEW(fit->pool, vi_bound_rows, 1);
  size_t *unknown_of_row = VI_NEW(fit->pool, size_t, basis.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, fit->pool));
  for (size_t j = 0; j < basis.rows; j++)
    if (vi_has_finite_bound(&model->bounds, j))
      unknown_of_row[operators->bound_count++] = j;
  *bound_rows = (vi_bound_rows){.bounds = &model->bounds, .unknown_of_row = unknown_of_row};
  if (operators->bound_count > 0)
    site_model->factors[VI_OWN_ROWS] = (vi_factor){.ops = &vi_bound_factor, .constants = bound_rows};
  operators->has_prior_block = model->prior.ops;
  const size_t prior_row_count = model->prior.ops ? model->prior.matrix.rows : 0;
  const vi_matrix rows = vi_allocate_matrix(fit->pool, operators->bound_count + prior_row_count, basis.cols);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  vi_gemm(-1, basis, operators->basis->rotation, 0, unknown_rows);
  for (size_t k = 0; k < operators->bound_count; k++)
    vi_copy_matrix(vi_view_rows(unknown_rows, unknown_of_row[k], 1), vi_view_rows(rows, k, 1));
  if (prior_row_count > 0)
    vi_apply_csr(&model->prior.matrix, unknown_rows,
                 vi_view_rows(rows, operators->bound_count, prior_row_count));
  operators->constraint_rows = rows;
  return VI_OK;
}

/* A Gaussian fit that only starts a skew-normal one must keep a site for each datum. */
static bool can_compress(const vi_site_fit *fit, const vi_site_model *model) {
  const vi_dense_operators *operators = model->operators;
  return model->noise.family == VI_NOISE_GAUSSIAN && !model->noise.correlated &&
         !vi_is_heteroscedastic(&model->groups) && !model->nonlinearity.target &&
         !vi_get_likelihood(fit->batch->plan.family)->symmetric_family &&
         operators->design.rows > operators->design.cols;
}

static vi_status compress_model(vi_context *cx, vi_pool *pool, const vi_site_model **model) {
  vi_site_model *compressed = VI_NEW(pool, vi_site_model, 1);
  vi_dense_operators *operators = VI_NEW(pool, vi_dense_operators, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *compressed = **model;
  *operators = *(const vi_dense_operators *)compressed->operators;
  compressed->operators = operators;
  compressed->uncompressed = *model;
  compressed->discarded_rows = (double)(operators->design.rows - operators->design.cols);
  *model = compressed;
  return vi_compress_rows(cx, pool, operators, &compressed->discarded_squares);
}

/* A copy of the model, with operators in a basis for `eta`. */
static vi_status attach_operators(vi_context *cx, vi_site_fit *fit, const vi_site_model *source, double eta,
                                  const vi_site_model **attached) {
  vi_factorisation_cache *solver;
  VI_TRY(get_solver(cx, fit, &solver));
  while (!solver->spectrum || eta < solver->spectrum->min_accurate_eta) {
    VI_SCRATCH(scratch);
    VI_TRY(vi_project_data(cx, &scratch, solver, eta, vi_as_column(fit->solution->data, solver->form->rows),
                           &(vi_projection){}));
  }
  vi_site_model *model = VI_NEW(fit->pool, vi_site_model, 1);
  vi_dense_operators *operators = VI_NEW(fit->pool, vi_dense_operators, 1);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  *model = source->uncompressed ? *source->uncompressed : *source;
  model->operators = operators;
  model->max_eta = fmax(model->max_eta, 1e4 * solver->spectrum->max_eigenvalue);
  VI_TRY(vi_create_reduced_basis(cx, fit->pool, solver->spectrum, eta, &operators->basis));
  operators->design = operators->basis->matrix;
  operators->data = fit->solution->data;
  operators->has_whitening = vi_has_row_whitening(&model->noise);
  if (fit->is_constrained)
    VI_TRY(add_constraint_rows(cx, fit, model, operators));
  *attached = model;
  return can_compress(fit, model) ? compress_model(cx, fit->pool, attached) : VI_OK;
}

vi_status vi_change_basis(vi_context *cx, vi_site_fit *fit, const vi_approximation *source, double eta,
                          vi_approximation **moved) {
  const vi_site_model *model;
  VI_TRY(attach_operators(cx, fit, source->model, eta, &model));
  return vi_warm_start(cx, fit->pool, model, source, nullptr, moved);
}

/* The first change is unconditional: the starts' basis is far wider than the fit needs. */
static vi_status iterate_basis(vi_context *cx, vi_site_fit *fit, vi_approximation **q) {
  for (int round = 0; round < MAX_BASIS_CHANGES; round++) {
    const double eta = vi_compute_required_eta(*q);
    if (round > 0 && eta >= 2 * vi_get_basis((*q)->model)->min_accurate_eta)
      break;
    vi_approximation *moved;
    VI_TRY(vi_change_basis(cx, fit, *q, eta / ETA_MARGIN, &moved));
    VI_TRY(vi_run_coarse_vb(cx, moved));
    if (!isfinite(moved->value))
      break;
    *q = moved;
  }
  return VI_OK;
}

/* Outliers inflate the reference sigma, so heavy tails take it only if it is far above the Gaussian fit's. */
static vi_hyperparameter_values choose_start_values(const vi_site_fit *fit, const vi_site_model *model,
                                                    vi_candidate_request request) {
  const vi_conjugate_mode gaussian = request.gaussian;
  const bool has_heavy_tails = vi_get_likelihood(model->noise.family)->has_heavy_tails;
  double sigma = fmax(gaussian.sigma, model->min_sigma);
  if (!has_heavy_tails || fit->reference_sigma > 1e3 * gaussian.sigma)
    sigma = fmax(sigma, fit->reference_sigma);
  const bool has_scale = vi_has_free_scale(vi_get_likelihood(model->noise.family));
  vi_hyperparameter_values values = {.lambda = gaussian.eta / vi_square(has_scale ? gaussian.sigma : sigma),
                                     .rho = isnan(request.rho) ? 0 : request.rho};
  for (size_t group = 0; group < model->groups.count; group++)
    values.sigma[group] = sigma;
  return values;
}

static vi_status start_symmetric(vi_context *cx, vi_site_fit *fit, vi_noise_choice family,
                                 vi_candidate_request request, vi_approximation **start) {
  vi_site_model detached;
  VI_TRY(vi_make_site_model(cx, fit, family, !isnan(request.rho), &detached));
  double eta = detached.noise.hyper.has_weight ? request.gaussian.eta / ETA_MARGIN : INFINITY;
  if (detached.noise.hyper.has_weight && vi_get_likelihood(family)->has_heavy_tails)
    eta = fmin(eta, VI_MIN_START_ETA_FRACTION * fit->conjugate->spectrum->max_eigenvalue);
  const vi_site_model *model;
  VI_TRY(attach_operators(cx, fit, &detached, eta, &model));
  const vi_hyperparameter_values values = choose_start_values(fit, model, request);
  VI_TRY(vi_find_best_start(cx, fit->pool, model, &values, start));
  if (!*start)
    return VI_FAIL(
        cx, VI_ERROR_NUMERIC,
        "the precision matrix is singular, or the likelihood zero, at every start (sigma = %.3g, lambda = "
        "%.3g); check the sizes of the fixed values, the bounds and the hyperpriors",
        values.sigma[0], values.lambda);
  return iterate_basis(cx, fit, start);
}

static vi_status start_candidate(vi_context *cx, vi_site_fit *fit, vi_candidate_request request,
                                 vi_approximation **start) {
  const vi_likelihood *likelihood = vi_get_likelihood(request.family);
  if (!likelihood->is_skewed)
    return start_symmetric(cx, fit, request.family, request, start);
  vi_approximation *symmetric = request.symmetric;
  if (!symmetric)
    VI_TRY(start_symmetric(cx, fit, likelihood->symmetric_family, request, &symmetric));
  vi_site_model *model = VI_NEW(fit->pool, vi_site_model, 1);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  VI_TRY(vi_make_site_model(cx, fit, request.family, !isnan(request.rho), model));
  model->operators = symmetric->model->operators;
  model->factors[VI_OWN_ROWS] = symmetric->model->factors[VI_OWN_ROWS];
  return vi_start_skewed(cx, fit->pool, model, symmetric, start);
}

vi_status vi_fit_dense_candidate(vi_context *cx, vi_site_fit *fit, vi_candidate_request request,
                                 vi_mode_search *search) {
  *search = (vi_mode_search){};
  VI_TRY(start_candidate(cx, fit, request, &search->start));
  if (!request.needs_mode)
    return VI_OK;
  VI_TRY(vi_find_mode(cx, fit->pool, search->start, search));
  for (int round = 0; round < MAX_BASIS_CHANGES / 2 && search->mode; round++) {
    const double eta = vi_compute_required_eta(search->mode);
    if (eta >= vi_get_basis(search->mode->model)->min_accurate_eta)
      break;
    vi_approximation *moved;
    VI_TRY(vi_change_basis(cx, fit, search->mode, eta / ETA_MARGIN, &moved));
    VI_TRY(vi_find_mode(cx, fit->pool, moved, search));
  }
  return VI_OK;
}
