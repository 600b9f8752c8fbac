#include "driver/nonlinear/data_subspace.h"

#include "model/nonlinear/jacobian_operator.h"
#include "stats/random.h"

/* The precision of the null space, relative to the mean diagonal of L'L. */
static constexpr double NULL_SPACE_PRECISION = 1e-9;

/* C only steers the subspace, so an unconverged solve does no harm. */
static constexpr size_t MAX_PRIOR_ITERATIONS = 300;

/* The rank is limited by the cost of orthogonalisation, and by the number of stored values (400 MB). */
static constexpr size_t MAX_RANK = 600;
static constexpr size_t MAX_STORED_VALUES = 50000000;

/* This many consecutive uninformative directions end the process. */
static constexpr size_t UNINFORMATIVE_COUNT = 3;

static constexpr double LOG_ETA_STEP = 0.1;

vi_status vi_create_prior_covariance(vi_context *cx, vi_pool *pool, const vi_model *model,
                                     vi_prior_covariance *covariance) {
  VI_SCRATCH(scratch);
  const vi_implicit_system *system = model->system;
  *covariance = (vi_prior_covariance){
      .penalty = system ? system->operators[VI_PRIOR_ROWS] : vi_make_sparse_operator(&model->prior.matrix),
      .factor = system ? nullptr : &model->prior.penalty,
      .no_data = {.left.rows = model->matrix.rows, .right.rows = model->matrix.cols}};
  const vi_operator *penalty = &covariance->penalty;
  const vi_matrix probe = vi_allocate_matrix(&scratch, penalty->cols, 1);
  const vi_matrix product = vi_allocate_matrix(&scratch, penalty->rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_draw_rademacher((vi_random){.family = VI_STREAM_SKETCH}, 0, probe.values, probe.rows);
  VI_TRY(vi_apply_operator(cx, penalty, probe, product));
  covariance->null_precision = NULL_SPACE_PRECISION * vi_sum_squares(product) / (double)probe.rows;
  if (!system)
    return VI_OK;
  covariance->system = *system;
  covariance->system.operators[VI_DATA_ROWS] = vi_make_low_rank_operator(&covariance->no_data);
  VI_TRY(vi_create_system_solver(cx, pool, &covariance->system, &covariance->solver));
  covariance->solver->max_iterations = MAX_PRIOR_ITERATIONS;
  covariance->solver->stage = "fitting the model";
  const vi_weights weights[VI_ROW_GROUPS] = {[VI_PRIOR_ROWS].all = 1,
                                             [VI_OWN_ROWS].all = covariance->null_precision};
  return vi_set_solver_weights(cx, covariance->solver, weights);
}

/* C = T T' + N N' / null_precision, for the factor's generalised inverse T and null basis N. */
static vi_status apply_factored_covariance(vi_context *cx, const vi_prior_covariance *covariance,
                                           vi_matrix vector) {
  VI_SCRATCH(scratch);
  const vi_penalty *factor = covariance->factor;
  const vi_matrix standard = vi_allocate_matrix(&scratch, factor->rank, 1);
  const vi_matrix null_part = vi_allocate_matrix(&scratch, factor->nullity, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (factor->nullity > 0)
    vi_gemm(1 / covariance->null_precision, vi_view_transpose(factor->null_basis), vector, 0, null_part);
  vi_apply_penalty_inverse_adjoint(factor, vector, standard);
  vi_apply_penalty_inverse(factor, standard, vector);
  if (factor->nullity > 0)
    vi_gemm(1, factor->null_basis, null_part, 1, vector);
  return VI_OK;
}

static vi_status apply_covariance(vi_context *cx, const vi_prior_covariance *covariance, vi_matrix vector) {
  if (covariance->factor)
    return apply_factored_covariance(cx, covariance, vector);
  covariance->solver->has_broken_down = false;
  return vi_solve_pcg(cx, covariance->solver, vector, (vi_pcg_tolerance){.relative = 1e-16});
}

vi_status vi_create_data_subspace(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                                  const vi_prior_covariance *covariance, vi_operator jacobian, vi_matrix data,
                                  vi_data_subspace *subspace) {
  const size_t memory_limit = vi_max(MAX_STORED_VALUES / (2 * jacobian.rows + jacobian.cols), 20);
  const size_t max_rank = vi_min(vi_min(data.rows, jacobian.cols + 1), vi_min(MAX_RANK, memory_limit));
  *subspace =
      (vi_data_subspace){.pool = pool,
                         .set = set,
                         .covariance = covariance,
                         .jacobian = jacobian,
                         .basis = vi_view_columns(vi_allocate_matrix(pool, data.rows, max_rank), 0, 0),
                         .image = vi_view_columns(vi_allocate_matrix(pool, jacobian.cols, max_rank), 0, 0),
                         .diagonal = vi_allocate_doubles(pool, max_rank),
                         .off_diagonal = vi_allocate_doubles(pool, max_rank),
                         .workspace = vi_allocate_doubles(pool, 2 * max_rank),
                         .next = vi_clone_matrix(pool, data),
                         .data_norm = sqrt(vi_sum_squares(data)),
                         .max_rank = max_rank};
  return vi_check_allocation(cx, pool);
}

bool vi_is_subspace_full(const vi_data_subspace *subspace) {
  return subspace->basis.cols == subspace->max_rank || vi_sum_squares(subspace->next) == 0;
}

bool vi_is_subspace_sufficient(const vi_data_subspace *subspace, double threshold) {
  const size_t rank = subspace->basis.cols;
  if (rank == subspace->basis.rows || rank > subspace->image.rows)
    return true;
  if (rank < UNINFORMATIVE_COUNT)
    return false;
  const vi_matrix newest = vi_as_column(subspace->diagonal + rank - UNINFORMATIVE_COUNT, UNINFORMATIVE_COUNT);
  return vi_compute_max_abs(newest) < threshold;
}

vi_status vi_extend_subspace(vi_context *cx, vi_data_subspace *subspace) {
  VI_SCRATCH(scratch);
  const vi_whitening *whitening = &subspace->set->whitening;
  const size_t k = subspace->basis.cols++;
  subspace->image.cols++;
  const vi_matrix direction = vi_view_columns(subspace->basis, k, 1);
  const vi_matrix image = vi_view_columns(subspace->image, k, 1);
  const vi_matrix rows = vi_allocate_matrix(&scratch, subspace->jacobian.rows, 1);
  const vi_matrix smoothed = vi_allocate_matrix(&scratch, image.rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_copy_matrix(subspace->next, direction);
  vi_scale_matrix(direction, 1 / sqrt(vi_sum_squares(direction)));
  vi_whiten_adjoint(whitening, direction, rows);
  VI_TRY(vi_apply_adjoint(cx, &subspace->jacobian, rows, image));
  vi_copy_matrix(image, smoothed);
  VI_TRY(apply_covariance(cx, subspace->covariance, smoothed));
  VI_TRY(vi_apply_operator(cx, &subspace->jacobian, smoothed, rows));
  vi_whiten(whitening, rows, 0, subspace->next);
  subspace->diagonal[k] = vi_dot(image.values, smoothed.values, image.rows);
  for (int pass = 0; pass < 2; pass++)
    vi_project_out(subspace->basis, subspace->next, vi_as_column(subspace->workspace, k + 1));
  subspace->off_diagonal[k] = sqrt(vi_sum_squares(subspace->next));
  return VI_OK;
}

/* Factorises T + eta I from its last row upwards, into the workspace. The first pivot is then the inverse of
 * the first entry of its inverse. Returns false if rounding makes a pivot non-positive. */
static bool compute_pivots(const vi_data_subspace *subspace, double eta) {
  const size_t rank = subspace->basis.cols;
  double *pivots = subspace->workspace;
  for (size_t k = rank; k-- > 0;) {
    pivots[k] = subspace->diagonal[k] + eta -
                (k + 1 < rank ? vi_square(subspace->off_diagonal[k]) / pivots[k + 1] : 0);
    if (!(pivots[k] > 0))
      return false;
  }
  return true;
}

/* Up to a constant, -2 log evidence = log det(I + T / eta) + q / sigma^2 + 2 n log sigma, where
 * q = eta |d|^2 e1' (T + eta I)^-1 e1. */
double vi_estimate_subspace_eta(const vi_data_subspace *subspace, double min_eta, double *sigma) {
  const size_t rank = subspace->basis.cols;
  const double row_count = (double)subspace->basis.rows;
  const double max_eta = fmax(10 * vi_compute_max_abs(vi_as_column(subspace->diagonal, rank)), 1e-200);
  const double log_range = log(max_eta / fmin(fmax(min_eta, 1e-20 * max_eta), max_eta));
  double best_eta = max_eta, min_cost = INFINITY;
  *sigma = subspace->data_norm / sqrt(row_count);
  for (int step = 0; rank > 0 && step * LOG_ETA_STEP <= log_range; step++) {
    const double eta = max_eta * exp(-step * LOG_ETA_STEP);
    if (!compute_pivots(subspace, eta))
      break;
    const double misfit = eta * vi_square(subspace->data_norm) / subspace->workspace[0];
    double cost = -2 * vi_compute_profile_log_likelihood(subspace->set, misfit);
    for (size_t k = 0; k < rank; k++)
      cost += log(subspace->workspace[k] / eta);
    if (cost < min_cost) {
      min_cost = cost;
      best_eta = eta;
      *sigma = vi_is_sigma_known(subspace->set) ? vi_estimate_noise_sd(subspace->set, 0)
                                                : sqrt(misfit / row_count);
    }
  }
  return best_eta;
}

vi_status vi_solve_in_subspace(vi_context *cx, const vi_data_subspace *subspace, double eta,
                               vi_matrix solution) {
  const size_t rank = subspace->basis.cols;
  const double *pivots = subspace->workspace;
  double *coefficients = subspace->workspace + subspace->max_rank;
  vi_fill_matrix(solution, 0);
  if (rank == 0 || !compute_pivots(subspace, eta))
    return VI_OK;
  for (size_t k = 0; k < rank; k++)
    coefficients[k] =
        (k > 0 ? -subspace->off_diagonal[k - 1] * coefficients[k - 1] : subspace->data_norm) / pivots[k];
  vi_gemm(1, subspace->image, vi_as_column(coefficients, rank), 0, solution);
  return apply_covariance(cx, subspace->covariance, solution);
}

vi_status vi_compress_jacobian(vi_context *cx, const vi_data_subspace *subspace, vi_operator *jacobian) {
  const vi_whitening *whitening = &subspace->set->whitening;
  vi_low_rank_matrix *matrix = VI_NEW(subspace->pool, vi_low_rank_matrix, 1);
  const vi_matrix left =
      vi_allocate_zero_matrix(subspace->pool, whitening->source_rows, subspace->basis.cols);
  VI_TRY(vi_check_allocation(cx, subspace->pool));
  for (size_t k = 0; k < left.cols; k++)
    for (size_t i = 0; i < whitening->rows; i++)
      VI_AT(left, vi_get_source_row(whitening, i), k) =
          VI_AT(subspace->basis, i, k) / (whitening->scale ? whitening->scale[i] : 1);
  *matrix = (vi_low_rank_matrix){.left = left, .right = subspace->image};
  *jacobian = vi_make_low_rank_operator(matrix);
  return VI_OK;
}
