/* Dense Cholesky factorisation of the precision A = H' W_d H + W_L + W_x = C C', with diagonal weights W.
 *
 *   log det A = 2 sum_j log C_jj,    (A^-1)_jj = |C^-1 e_j|^2,    h' A^-1 h = |C^-1 h|^2.
 *
 * Each eta costs 2 m^3 / 3 operations, all in level-3 BLAS. On a GPU the few values of eta that a narrow
 * posterior needs cost far less than one tridiagonalisation, half of which is level-2 BLAS. */
#include "engine/implicit/cholesky.h"

#include "base/policy.h"
#include "engine/implicit/tikhonov_terms.h"
#include <math.h>
#include <string.h>

static constexpr size_t PANEL_WIDTH = 2048;

/* The first eta, relative to the mean eigenvalue of H'H. A full-rank problem's lies far below that mean. */
static constexpr double INITIAL_ETA_FRACTION = 1e-3;
static constexpr int MAX_START_ITERATIONS = 6;

/* Shared by all solvers of a system, and never changed. */
typedef struct {
  vi_resident_matrix h;
  vi_matrix gram; /* the lower triangle of H'H; or without values */
  bool is_eta_fixed;
} shared_state;

typedef struct {
  const vi_backend *backend;
  vi_matrix h, factor, panel;
  vi_matrix weighted_gram; /* H' W_d H, allocated on first use */
  double *gram_weights;    /* the W_d of weighted_gram */
  double *diagonal;        /* of A */
  double *increments;      /* W_L + W_x in the factor */
  double *variances;
  const double *factored_gram; /* the Gram matrix in the factor; nullptr if the factor is out of date */
  bool has_variances;
} solver_state;

/* The Gram matrix, the factor, the panel, and as much again for the factorisation's workspace. */
double vi_count_cholesky_doubles(size_t col_count) {
  return 2 * (double)col_count * (double)(col_count + vi_min(PANEL_WIDTH, col_count));
}

static vi_status apply_h(vi_context *cx, const vi_operator *map, vi_matrix x, vi_matrix out, double *) {
  return vi_multiply_resident(cx, 1, *(const vi_resident_matrix *)map->state, x, 0, out);
}

static vi_status add_adjoint_product(vi_context *cx, const vi_operator *map, double factor, vi_matrix y,
                                     vi_matrix out, double *) {
  return vi_multiply_resident(cx, factor, vi_transpose_resident(*(const vi_resident_matrix *)map->state), y,
                              1, out);
}

/* Each panel's upload overlaps the previous panel's product. Without values, `host_matrix` is not uploaded,
 * and the Gram matrix is not formed. */
static vi_status upload_and_form_gram(vi_context *cx, vi_matrix host_matrix, const shared_state *shared) {
  const vi_backend *backend = shared->h.backend;
  const vi_matrix h = shared->h.matrix;
  for (size_t first = 0; first < h.rows; first += PANEL_WIDTH) {
    const size_t row_count = vi_min(PANEL_WIDTH, h.rows - first);
    const vi_matrix rows = vi_view_rows(h, first, row_count);
    VI_TRY(vi_report_progress(cx, "factoring", (double)first / (double)h.rows));
    if (host_matrix.values)
      VI_TRY(vi_upload_matrix(cx, backend, vi_view_rows(host_matrix, first, row_count), rows, first > 0));
    if (shared->gram.values)
      VI_TRY(backend->syrk(cx, rows, first > 0, shared->gram));
  }
  return VI_OK;
}

static vi_status prepare_solver(vi_context *cx, vi_system_solver *solver) {
  const shared_state *shared = solver->system->symbolic_analysis;
  const vi_backend *backend = shared->h.backend;
  const size_t size = shared->h.matrix.cols;
  solver_state *state = solver->state = VI_NEW(solver->pool, solver_state, 1);
  double *vectors = VI_NEW(solver->pool, double, 3 * size);
  VI_TRY(vi_check_allocation(cx, solver->pool));
  *state = (solver_state){.backend = backend,
                          .h = shared->h.matrix,
                          .diagonal = vectors,
                          .increments = vectors + size,
                          .variances = vectors + 2 * size};
  VI_TRY(vi_allocate_on_backend(cx, solver->pool, backend, size, size, &state->factor));
  return vi_allocate_on_backend(cx, solver->pool, backend, size, vi_min(PANEL_WIDTH, size), &state->panel);
}

/* Copies as many rows of H as fit, from `first` on, into the panel's columns, each times its factor. */
static vi_status load_rows(vi_context *cx, const solver_state *state, size_t first, const double *factors,
                           vi_matrix *columns) {
  *columns = vi_view_panel(state->panel, 0, state->h.rows - first);
  return state->backend->scale_columns(cx, vi_view_transpose(vi_view_rows(state->h, first, columns->cols)),
                                       factors, *columns);
}

static vi_status form_weighted_gram(vi_context *cx, const vi_system_solver *solver) {
  const solver_state *state = solver->state;
  double weight_roots[PANEL_WIDTH];
  for (size_t first = 0; first < state->h.rows; first += state->panel.cols) {
    VI_TRY(vi_report_progress(cx, solver->stage, solver->progress));
    for (size_t i = first; i < vi_min(first + state->panel.cols, state->h.rows); i++)
      weight_roots[i - first] = sqrt(state->gram_weights[i]);
    vi_matrix columns;
    VI_TRY(load_rows(cx, state, first, weight_roots, &columns));
    VI_TRY(state->backend->syrk(cx, vi_view_transpose(columns), first > 0, state->weighted_gram));
  }
  return VI_OK;
}

/* H' W_d H, which is formed again only when the weights have changed. */
static vi_status get_gram(vi_context *cx, vi_system_solver *solver, vi_matrix *gram) {
  solver_state *state = solver->state;
  const vi_weights weights = solver->weights[VI_DATA_ROWS];
  *gram = ((const shared_state *)solver->system->symbolic_analysis)->gram;
  if (gram->values && weights.all == 1 && !weights.each)
    return VI_OK;
  bool is_stale = !state->gram_weights;
  if (is_stale) {
    state->gram_weights = VI_NEW(solver->pool, double, state->h.rows);
    VI_TRY(vi_allocate_on_backend(cx, solver->pool, state->backend, state->h.cols, state->h.cols,
                                  &state->weighted_gram));
    VI_TRY(state->backend->set_zero(cx, state->weighted_gram));
  }
  for (size_t i = 0; i < state->h.rows; i++) {
    is_stale = is_stale || state->gram_weights[i] != vi_get_row_weight(weights, i);
    state->gram_weights[i] = vi_get_row_weight(weights, i);
  }
  *gram = state->weighted_gram;
  if (is_stale)
    state->factored_gram = nullptr;
  return is_stale ? form_weighted_gram(cx, solver) : VI_OK;
}

static vi_status download_diagonal(vi_context *cx, const vi_backend *backend, vi_matrix a, double *diagonal) {
  const vi_matrix row = {
      .values = a.values, .rows = 1, .cols = a.cols, .row_stride = 1, .col_stride = a.col_stride + 1};
  return backend->download(cx, row, vi_as_matrix(diagonal, 1, a.cols));
}

static vi_status factor_precision(vi_context *cx, vi_system_solver *solver) {
  solver_state *state = solver->state;
  const vi_backend *backend = state->backend;
  vi_matrix gram;
  VI_TRY(vi_report_progress(cx, solver->stage, solver->progress));
  VI_TRY(get_gram(cx, solver, &gram));
  bool is_current = state->factored_gram == gram.values;
  for (size_t j = 0; j < gram.cols; j++) {
    const double increment = vi_get_row_weight(solver->weights[VI_PRIOR_ROWS], j) +
                             vi_get_row_weight(solver->weights[VI_OWN_ROWS], j);
    is_current = is_current && increment == state->increments[j];
    state->increments[j] = increment;
  }
  if (is_current)
    return VI_OK;
  state->factored_gram = nullptr;
  state->has_variances = false;
  VI_TRY(backend->copy(cx, gram, state->factor));
  VI_TRY(backend->add_to_diagonal(cx, state->increments, state->factor));
  VI_TRY(download_diagonal(cx, backend, state->factor, state->diagonal));
  bool is_positive_definite;
  VI_TRY(backend->factor_cholesky(cx, state->factor, &is_positive_definite));
  solver->has_broken_down = !is_positive_definite;
  if (is_positive_definite)
    state->factored_gram = gram.values;
  return VI_OK;
}

static vi_status solve_with_factor(vi_context *cx, vi_system_solver *solver, vi_matrix rhs, vi_matrix out) {
  VI_SCRATCH(scratch);
  const solver_state *state = solver->state;
  vi_matrix columns;
  VI_TRY(vi_allocate_mirror(cx, &scratch, state->backend, out, &columns));
  VI_TRY(vi_upload_matrix(cx, state->backend, rhs, columns, false));
  VI_TRY(state->backend->trsm(cx, state->factor, true, columns));
  VI_TRY(state->backend->trsm(cx, vi_view_transpose(state->factor), false, columns));
  return vi_download_matrix(cx, state->backend, columns, out);
}

/* Column j of C^-1 is zero above row j, so each panel needs only a trailing block of C. */
static vi_status compute_variances(vi_context *cx, const vi_system_solver *solver, double *variances) {
  const solver_state *state = solver->state;
  const vi_backend *backend = state->backend;
  const size_t size = state->factor.cols;
  vi_fill_matrix(vi_as_column(variances, size), 1);
  for (size_t first = 0; first < size; first += state->panel.cols) {
    const size_t remaining = size - first;
    const vi_matrix block = vi_view_rows(vi_view_columns(state->factor, first, remaining), first, remaining);
    const vi_matrix columns = vi_view_rows(vi_view_panel(state->panel, 0, remaining), 0, remaining);
    VI_TRY(vi_report_progress(cx, solver->stage, solver->progress));
    VI_TRY(backend->set_zero(cx, columns));
    VI_TRY(backend->add_to_diagonal(cx, variances + first, columns));
    VI_TRY(backend->trsm(cx, block, true, columns));
    VI_TRY(backend->sum_column_squares(cx, columns, variances + first));
  }
  return VI_OK;
}

static vi_status compute_row_variances(vi_context *cx, const vi_system_solver *solver, double *variances) {
  const solver_state *state = solver->state;
  for (size_t first = 0; first < state->h.rows; first += state->panel.cols) {
    vi_matrix columns;
    VI_TRY(vi_report_progress(cx, solver->stage, solver->progress));
    VI_TRY(load_rows(cx, state, first, nullptr, &columns));
    VI_TRY(state->backend->trsm(cx, state->factor, true, columns));
    VI_TRY(state->backend->sum_column_squares(cx, columns, variances + first));
  }
  return VI_OK;
}

/* dof = trace(A^-1 (A - W_L)) = m - sum_j (W_L)_jj (A^-1)_jj. */
static vi_status compute_marginals(vi_context *cx, vi_system_solver *solver, vi_variance_query *out) {
  solver_state *state = solver->state;
  const size_t size = state->factor.cols;
  double *variances = state->variances, *factor_diagonal = solver->pcg_workspace;
  out->dof = 0;
  if (solver->has_broken_down)
    return VI_OK;
  VI_TRY(download_diagonal(cx, state->backend, state->factor, factor_diagonal));
  if (!state->has_variances)
    VI_TRY(compute_variances(cx, solver, variances));
  state->has_variances = true;
  out->log_det = 0;
  for (size_t j = 0; j < size; j++) {
    out->log_det += 2 * log(factor_diagonal[j]);
    out->dof += 1 - vi_get_row_weight(solver->weights[VI_PRIOR_ROWS], j) * variances[j];
    solver->has_broken_down =
        solver->has_broken_down || !(variances[j] * state->diagonal[j] < VI_MAX_CHOLESKY_CONDITION);
  }
  if (out->variance)
    memcpy(out->variance, variances, size * sizeof *variances);
  if (out->cavity[VI_DATA_ROWS])
    VI_TRY(compute_row_variances(cx, solver, out->cavity[VI_DATA_ROWS]));
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    double *cavity = out->cavity[group];
    const double *row_variances = group == VI_DATA_ROWS ? cavity : variances;
    for (size_t i = 0; cavity && i < solver->system->operators[group].rows; i++)
      cavity[i] = vi_get_cavity_variance(row_variances[i], vi_get_row_weight(solver->weights[group], i));
  }
  solver->progress += out->progress_fraction;
  return VI_OK;
}

/* The evidence is scanned in short steps from typical_eta, at one factorisation each. So that is first moved
 * near the optimum, by MacKay's fixed-point iteration. It is only a starting value, and decides nothing. */
static vi_status prepare_search(vi_context *cx, vi_implicit_tikhonov *white) {
  VI_TRY(vi_iterative_tikhonov_ops.prepare(cx, white));
  if (((const shared_state *)white->system->symbolic_analysis)->is_eta_fixed || !isnormal(white->typical_eta))
    return VI_OK;
  double eta = INITIAL_ETA_FRACTION * white->typical_eta;
  for (int iteration = 0; iteration < MAX_START_ITERATIONS; iteration++) {
    vi_tikhonov_terms terms;
    const double rounded_eta = exp(log(eta)); /* as the scan computes it, so that it reuses this factor */
    VI_TRY(vi_iterative_tikhonov_ops.compute_terms(cx, white, rounded_eta, 0, &terms));
    if (!isfinite(terms.dof))
      break;
    white->typical_eta = eta;
    const double next_eta = terms.dof * terms.misfit / ((white->row_count - terms.dof) * terms.penalty);
    const double log_step = log(next_eta / eta);
    if (!(fabs(log_step) > 0.2) || !isfinite(log_step))
      break;
    eta *= exp(fmax(fmin(log_step, 7), -7));
  }
  return VI_OK;
}

static vi_status compute_terms(vi_context *cx, vi_implicit_tikhonov *white, double eta, double done,
                               vi_tikhonov_terms *terms) {
  return vi_iterative_tikhonov_ops.compute_terms(cx, white, eta, done, terms);
}

static vi_status compute_moments(vi_context *cx, vi_pool *pool, vi_implicit_tikhonov *white, double eta,
                                 vi_variance_query *effort, vi_implicit_tikhonov_moments *out) {
  return vi_iterative_tikhonov_ops.compute_moments(cx, pool, white, eta, effort, out);
}

static const vi_implicit_tikhonov_ops CONJUGATE_OPS = {prepare_search, compute_terms, compute_moments};

const vi_implicit_engine vi_cholesky_engine = {.name = "cholesky",
                                               .is_exact = true,
                                               .prepare = prepare_solver,
                                               .update = factor_precision,
                                               .precondition = solve_with_factor,
                                               .compute_variances = compute_marginals,
                                               .tikhonov = &CONJUGATE_OPS,
                                               .defers_row_variances = true};

vi_status vi_attach_cholesky_engine(vi_context *cx, vi_pool *pool, vi_cholesky_settings settings,
                                    vi_implicit_system *system) {
  static const vi_operator_ops MAP_OPS = {apply_h, add_adjoint_product};
  const vi_backend *backend = settings.matrix.backend;
  const vi_matrix host_matrix = settings.host_matrix;
  shared_state *shared = VI_NEW(pool, shared_state, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *shared = (shared_state){.h = settings.matrix, .is_eta_fixed = settings.is_eta_fixed};
  if (host_matrix.values)
    VI_TRY(vi_allocate_mirror(cx, pool, backend, host_matrix, &shared->h.matrix));
  const vi_matrix h = shared->h.matrix;
  if (!settings.expects_row_weights) {
    VI_TRY(vi_allocate_on_backend(cx, pool, backend, h.cols, h.cols, &shared->gram));
    VI_TRY(backend->set_zero(cx, shared->gram));
  }
  system->engine = &vi_cholesky_engine;
  system->symbolic_analysis = shared;
  system->operators[VI_DATA_ROWS] =
      (vi_operator){.ops = &MAP_OPS, .rows = h.rows, .cols = h.cols, .state = &shared->h};
  return upload_and_form_gram(cx, host_matrix, shared);
}
