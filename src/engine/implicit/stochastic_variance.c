/* Monte Carlo estimates of marginal variances by perturbation-optimisation sampling. With B the stacked
 * operators of all groups, and a probe z of independent random signs on their rows,
 *
 *   b = B' W^(1/2) z has the covariance A,   and   x = A^-1 b has the covariance A^-1.
 *
 * A row with the weight w, the value f = (B x)(i) and the leverage h has E[w f^2] = h and
 * E[(w^(1/2) f - z(i))^2] = 1 - h. Its cavity variance is therefore E[f^2] / E[(w^(1/2) f - z(i))^2], and
 * this ratio has the same relative error for every h between 0 and 1.
 *
 * The variances of the unknowns use u = M^-1 b as a control variate, where M^-1 is the preconditioner. The
 * covariance of x(i) and u(i) is the known diagonal entry of M^-1, so only the residual of the regression of
 * x(i) on u(i) has to be sampled. */
#include "engine/implicit/preconditioner.h"
#include "engine/implicit/tikhonov_terms.h"

#include "base/factorisation.h"
#include "base/simd.h"
#include "stats/random.h"
#include <math.h>

static constexpr int CHUNK_ROWS = 2048;

/* The solve tolerance for unit probes, whose results have no Monte Carlo error. */
static constexpr double EXACT_TOLERANCE = 1e-7;

/* With fewer probes, the regression does not give a usable error estimate. */
static constexpr int MIN_PROBES_FOR_ERROR = 4;

/* Sums over rows and probes. */
typedef struct {
  double leverage;   /* of w f^2 */
  double complement; /* of (w^(1/2) f - z)^2 */
} leverage_sums;

typedef struct {
  vi_system_solver *solver;
  vi_variance_query *query;
  size_t row_count;                   /* over all ranks and all groups with a nonzero weight */
  size_t group_offset[VI_ROW_GROUPS]; /* of each group among those rows */
  bool is_exact;                      /* the probes are the scaled unit vectors of those rows */
  vi_matrix x, u;                     /* for one block of probes */
  double *xu_sums, *uu_sums;          /* over probes, for each unknown */
  vi_matrix null_basis;               /* N, including the coefficients of the extra columns */
  vi_matrix null_cholesky;            /* the factor of N' A N */
  double energy_sum;                  /* of x' A x */
  leverage_sums sums;                 /* over this rank's data and identity rows */
  double null_leverage_sum;           /* the part of the global leverage sum that is due to N */
} probe_state;

/* Generates `count` entries of one probe, starting at local row `first` of the group. */
static void generate_probe(const probe_state *state, size_t probe, size_t group, size_t first, size_t count,
                           double *z) {
  const size_t global_first = state->solver->system->local_ranges[group].first + first;
  if (state->is_exact) {
    for (size_t i = 0; i < count; i++)
      z[i] = state->group_offset[group] + global_first + i == probe ? sqrt((double)state->row_count) : 0;
    return;
  }
  const vi_random random = {.seed = state->query->seed,
                            .family = VI_STREAM_PROBES,
                            .stream = (state->query->stream << 24) + probe * VI_ROW_GROUPS + group};
  vi_draw_rademacher(random, global_first, z, count);
}

/* Fills one chunk of `column` with the probe times the square roots of the per-row weights. */
VI_VECTORISED static void generate_weighted_chunk(const probe_state *state, size_t probe, size_t group,
                                                  size_t first, vi_matrix column) {
  const double *row_weights = state->solver->weights[group].each;
  const size_t count = vi_min(CHUNK_ROWS, column.rows - first);
  double *z = column.values + first;
  generate_probe(state, probe, group, first, count, z);
  for (size_t i = 0; row_weights && i < count; i++)
    z[i] *= sqrt(row_weights[first + i]);
}

/* b = B' W^(1/2) z, for b.cols consecutive probes. */
static vi_status compute_perturbed_rhs(vi_context *cx, const probe_state *state, size_t first_probe,
                                       vi_matrix b) {
  VI_FOR_EACH(i, b.rows * b.cols, b.values[i] = 0);
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    const double group_weight = state->solver->weights[group].all;
    if (group_weight == 0)
      continue;
    const vi_matrix z = vi_get_group_workspace(state->solver, group, b.cols);
    for (size_t j = 0; j < b.cols; j++)
      VI_PARALLEL_FOR(
          z.rows, first, z.rows, CHUNK_ROWS,
          generate_weighted_chunk(state, first_probe + j, group, first, vi_view_columns(z, j, 1)));
    VI_TRY(vi_add_group_adjoint_product(cx, state->solver, group, sqrt(group_weight), z, b));
  }
  return VI_OK;
}

/* Each unpenalised direction contributes exactly 1 to the leverage sum. Its sampled contribution is
 * subtracted, to reduce the variance of the dof, and that needs the factor of N' A N. */
static vi_status factorise_null_space_precision(vi_context *cx, vi_pool *pool, probe_state *state) {
  const vi_matrix prior_basis = state->solver->system->null_basis;
  const size_t extra_count = state->solver->system->extra_columns.cols;
  const vi_matrix product = vi_view_columns(state->x, 0, 1);
  const vi_matrix basis = extra_count > 0
                              ? vi_allocate_zero_matrix(pool, product.rows, prior_basis.cols + extra_count)
                              : prior_basis;
  state->null_basis = basis;
  state->null_cholesky = vi_allocate_zero_matrix(pool, basis.cols, basis.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  if (extra_count > 0) {
    const vi_matrix extra_rows = vi_view_rows(basis, basis.rows - extra_count, extra_count);
    vi_copy_matrix(prior_basis,
                   vi_view_columns(vi_view_rows(basis, 0, prior_basis.rows), 0, prior_basis.cols));
    vi_set_identity(vi_view_columns(extra_rows, prior_basis.cols, extra_count));
  }
  for (size_t k = 0; k < basis.cols; k++) {
    VI_TRY(vi_apply_system_precision(cx, state->solver, vi_view_columns(basis, k, 1), product));
    vi_gemm(1, vi_view_transpose(basis), product, 0, vi_view_columns(state->null_cholesky, k, 1));
  }
  vi_allreduce_sum(cx, state->null_cholesky.values, basis.cols * basis.cols);
  if (!state->solver->has_broken_down && basis.cols > 0)
    state->solver->has_broken_down = vi_factorise_cholesky(state->null_cholesky) != 0;
  return VI_OK;
}

/* Adds b' N (N' A N)^-1 N' b for each column of b. */
static vi_status accumulate_null_leverage(vi_context *cx, probe_state *state, vi_matrix b) {
  VI_SCRATCH(scratch);
  const vi_matrix coefficients = vi_allocate_zero_matrix(&scratch, state->null_basis.cols, b.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (coefficients.rows == 0)
    return VI_OK;
  vi_gemm(1, vi_view_transpose(state->null_basis), b, 0, coefficients);
  vi_allreduce_sum(cx, coefficients.values, coefficients.rows * coefficients.cols);
  vi_solve_triangular(state->null_cholesky, true, coefficients);
  state->null_leverage_sum += vi_sum_squares(coefficients);
  return VI_OK;
}

/* Accumulates one chunk of `column`, which holds a group's values f for one probe. The probe is regenerated,
 * because storing it would cost memory. */
VI_VECTORISED static leverage_sums accumulate_chunk(const probe_state *state, size_t probe, size_t group,
                                                    size_t first, vi_matrix column) {
  const vi_weights weights = state->solver->weights[group];
  const size_t count = vi_min(CHUNK_ROWS, column.rows - first);
  const double *f = column.values + first;
  const double root_group_weight = sqrt(weights.all);
  double *cavity = state->query->cavity[group];
  float *one_minus_leverage = state->query->one_minus_leverage[group];
  double z[CHUNK_ROWS];
  double *squared_residual = z;
  double leverage = 0, complement = 0;
  generate_probe(state, probe, group, first, count, z);
#pragma omp simd reduction(+ : leverage, complement)
  for (size_t i = 0; i < count; i++) {
    const double whitened = root_group_weight * (weights.each ? sqrt(weights.each[first + i]) : 1) * f[i];
    leverage += whitened * whitened;
    const double square = vi_square(whitened - z[i]);
    squared_residual[i] = square;
    complement += square;
  }
  for (size_t i = 0; cavity && i < count; i++) {
    cavity[first + i] += f[i] * f[i];
    one_minus_leverage[first + i] += (float)squared_residual[i];
  }
  return (leverage_sums){.leverage = leverage, .complement = complement};
}

/* The chunks are summed in order, so that the result does not depend on the thread count. */
static vi_status accumulate_group(vi_context *cx, probe_state *state, size_t first_probe, size_t group,
                                  vi_matrix x) {
  VI_SCRATCH(scratch);
  const vi_matrix f = vi_get_group_workspace(state->solver, group, x.cols);
  const size_t chunk_count = (f.rows + CHUNK_ROWS - 1) / CHUNK_ROWS;
  leverage_sums *chunks = vi_allocate(&scratch, chunk_count, sizeof *chunks);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_apply_group(cx, state->solver, group, x, f));
  for (size_t j = 0; j < x.cols; j++) {
    VI_PARALLEL_FOR(f.rows, k, chunk_count, 1,
                    chunks[k] = accumulate_chunk(state, first_probe + j, group, k * CHUNK_ROWS,
                                                 vi_view_columns(f, j, 1)));
    for (size_t k = 0; group != VI_PRIOR_ROWS && k < chunk_count; k++) {
      state->sums.leverage += chunks[k].leverage;
      state->sums.complement += chunks[k].complement;
    }
  }
  return VI_OK;
}

/* Solves for one block of probes, and accumulates the results. Until finalise_variances, the query's variance
 * array holds the sums of x^2. */
static vi_status process_probe_block(vi_context *cx, probe_state *state, size_t first_probe, size_t count) {
  vi_system_solver *solver = state->solver;
  const vi_matrix solutions = vi_view_columns(state->x, 0, count);
  double *xx_sums = state->query->variance;
  double *xu_sums = state->xu_sums;
  double *uu_sums = state->uu_sums;
  VI_TRY(compute_perturbed_rhs(cx, state, first_probe, solutions));
  VI_TRY(accumulate_null_leverage(cx, state, solutions));
  if (xx_sums)
    VI_TRY(vi_apply_preconditioner(cx, solver, solutions, vi_view_columns(state->u, 0, count)));
  const vi_pcg_tolerance tolerance = {.absolute =
                                          state->is_exact ? EXACT_TOLERANCE : state->query->tolerance};
  VI_TRY(vi_solve_pcg(cx, solver, solutions, tolerance));
  state->energy_sum += solver->energy;
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    const bool is_needed = group != VI_PRIOR_ROWS || state->query->cavity[group];
    if (is_needed && solver->weights[group].all > 0)
      VI_TRY(accumulate_group(cx, state, first_probe, group, solutions));
  }
  for (size_t j = 0; xx_sums && j < count; j++) {
    const double *x = vi_get_column(solutions, j);
    const double *u = vi_get_column(state->u, j);
    VI_FOR_EACH(i, solutions.rows, {
      xx_sums[i] += x[i] * x[i];
      xu_sums[i] += x[i] * u[i];
      uu_sums[i] += u[i] * u[i];
    });
  }
  return VI_OK;
}

/* If the regression leaves the fraction s of a variance unexplained, the estimate of that variance has the
 * squared relative error s (1 + s) / probe_count. The relative error of the sd is half that of the variance.
 */
static void estimate_sd_errors(const vi_context *cx, const probe_state *state, size_t probe_count) {
  const double *xx_sums = state->query->variance;
  const double *xu_sums = state->xu_sums;
  const double *uu_sums = state->uu_sums;
  const size_t size = state->x.rows;
  double sum = 0, maximum = 0;
#pragma omp parallel for reduction(+ : sum) reduction(max : maximum) if (size > VI_MIN_PARALLEL_WORK)
  for (size_t i = 0; i < size; i++) {
    const double unexplained = fmax(1 - xu_sums[i] / uu_sums[i] * xu_sums[i] / xx_sums[i], 0);
    const double squared_error = unexplained * (1 + unexplained);
    sum += squared_error;
    maximum = squared_error > maximum ? squared_error : maximum;
  }
  vi_allreduce_sum(cx, &sum, 1);
  const size_t global_size = vi_get_global_system_size(state->solver->system);
  state->query->rms_error = sqrt(sum / (double)(global_size * probe_count)) / 2;
  state->query->max_error = sqrt(vi_allreduce_max(cx, maximum) / (double)probe_count) / 2;
}

/* variance = slope cov(x, u) + the residual variance of the regression of x on u. */
static vi_status finalise_variances(vi_context *cx, const probe_state *state, size_t probe_count) {
  double *variance = state->query->variance;
  const double n = (double)probe_count;
  if (state->is_exact) {
    vi_scale_matrix(vi_as_column(variance, state->x.rows), 1 / n);
    return VI_OK;
  }
  const double *xu_sums = state->xu_sums;
  const double *uu_sums = state->uu_sums;
  double *xu_covariance = state->u.values;
  VI_TRY(vi_compute_preconditioner_diagonal(cx, state->solver, xu_covariance));
  VI_FOR_EACH(i, state->x.rows, {
    const double slope = xu_sums[i] / uu_sums[i];
    const double explained = slope > 0 ? slope * xu_covariance[i] : 0;
    variance[i] = explained + fmax(variance[i] - slope * xu_sums[i], 0) / (n - 1);
  });
  return VI_OK;
}

static double get_group_pseudo_count(const probe_state *state, size_t group, double pseudo_count) {
  return group == VI_PRIOR_ROWS && state->query->skips_prior_averaging ? 0 : pseudo_count;
}

/* While probes are processed, the cavity arrays hold the sums of f^2, and one_minus_leverage holds the sums
 * of (w^(1/2) f - z)^2. The previous estimates enter those sums as `pseudo_count` probes. */
static void initialise_cavity_sums(const probe_state *state, double pseudo_count) {
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    double *cavity = state->query->cavity[group];
    float *one_minus_leverage = state->query->one_minus_leverage[group];
    if (!cavity)
      continue;
    const double count = get_group_pseudo_count(state, group, pseudo_count);
    VI_FOR_EACH(i, state->solver->system->operators[group].rows, {
      one_minus_leverage[i] = count > 0 ? one_minus_leverage[i] * (float)count : 0;
      cavity[i] = count > 0 ? cavity[i] * one_minus_leverage[i] : 0;
    });
  }
}

static void finalise_cavities(const probe_state *state, double pseudo_count, size_t probe_count) {
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    double *cavity = state->query->cavity[group];
    float *one_minus_leverage = state->query->one_minus_leverage[group];
    if (!cavity)
      continue;
    const double total_count = get_group_pseudo_count(state, group, pseudo_count) + (double)probe_count;
    VI_FOR_EACH(i, state->solver->system->operators[group].rows, {
      cavity[i] /= one_minus_leverage[i] + 1e-30F;
      one_minus_leverage[i] /= (float)total_count;
    });
  }
}

/* A ratio estimator: the leverages and their complements add up to the number of rows. */
static double estimate_dof(const vi_context *cx, const probe_state *state) {
  const vi_implicit_system *system = state->solver->system;
  double sums[] = {state->sums.leverage, state->sums.complement};
  vi_allreduce_sum(cx, sums, VI_COUNT(sums));
  const double leverage = sums[0] - state->null_leverage_sum;
  const double row_count =
      (double)(state->row_count - system->local_ranges[VI_PRIOR_ROWS].all - state->null_basis.cols);
  const double remaining_nullity = (double)(vi_get_system_nullity(system) - state->null_basis.cols);
  return row_count * leverage / (leverage + sums[1]) - remaining_nullity;
}

/* E[x' A x] is the number of unknowns, and solves that stop early underestimate it. */
static bool is_energy_too_low(const probe_state *state, size_t probe_count) {
  const double size = (double)vi_get_global_system_size(state->solver->system);
  const double n = (double)probe_count;
  const double solve_margin = 10 * state->query->tolerance;
  const double sampling_margin = state->is_exact ? 0 : VI_MAX_PROBE_ENERGY_Z_SCORE * sqrt(2 * size / n);
  return state->energy_sum / n < VI_MIN_PROBE_ENERGY_FRACTION * size - solve_margin - sampling_margin;
}

/* Returns a factor from 1 to 2 that relaxes the target error if a block of probes is expensive. */
static double compute_error_relaxation(const vi_implicit_system *system, size_t iteration_count) {
  const double cost = (double)iteration_count * (double)vi_get_global_system_size(system);
  return fmin(fmax(sqrt(cost / 2e6), 1), 2);
}

/* Processes at least `min_probes` probes, and continues up to `max_probes` until the target error is met. */
static vi_status run_probes(vi_context *cx, probe_state *state, size_t min_probes, size_t max_probes,
                            size_t *probe_count) {
  vi_system_solver *solver = state->solver;
  vi_variance_query *query = state->query;
  const bool targets_max_error =
      vi_get_global_system_size(solver->system) <= VI_MAX_SIZE_FOR_MAX_ERROR_TARGET;
  const double initial_progress = solver->progress;
  double error = 0, target_error = 0;
  size_t count = 0;
  while (!solver->has_broken_down && (count < min_probes || (count < max_probes && error > target_error))) {
    const size_t limit = count < min_probes ? min_probes : max_probes;
    const size_t block_width = vi_min(solver->block_width, limit - count);
    const size_t initial_iterations = solver->iteration_count;
    VI_TRY(process_probe_block(cx, state, count, block_width));
    count += block_width;
    if (!query->variance)
      continue;
    if (!state->is_exact && count >= MIN_PROBES_FOR_ERROR)
      estimate_sd_errors(cx, state, count);
    error = targets_max_error ? query->max_error : query->rms_error;
    target_error = query->target_error *
                   compute_error_relaxation(solver->system, solver->iteration_count - initial_iterations);

    const double predicted_count = (double)count * vi_square(error / target_error);
    const double clamped_count = fmin(fmax(predicted_count, (double)min_probes), (double)max_probes);
    const double progress = query->progress_fraction * (double)count / fmax(clamped_count, (double)count);
    solver->progress = fmax(solver->progress, initial_progress + progress);
  }
  *probe_count = count;
  return VI_OK;
}

static vi_status estimate_variances(vi_context *cx, vi_system_solver *solver, vi_variance_query *query) {
  VI_SCRATCH(scratch);
  const size_t size = vi_get_system_size(solver->system);
  const size_t variance_count = query->variance ? size : 0;
  probe_state state = {.solver = solver,
                       .query = query,
                       .x = vi_allocate_matrix(&scratch, size, solver->block_width),
                       .u = vi_allocate_matrix(&scratch, variance_count, solver->block_width),
                       .xu_sums = VI_NEW(&scratch, double, variance_count),
                       .uu_sums = VI_NEW(&scratch, double, variance_count)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    state.group_offset[group] = state.row_count;
    if (solver->weights[group].all > 0)
      state.row_count += solver->system->local_ranges[group].all;
  }
  state.is_exact = state.row_count <= VI_MAX_EXACT_PROBE_ROWS;
  const size_t min_probes = state.is_exact ? state.row_count : query->min_probes;
  const size_t max_probes = state.is_exact ? min_probes : vi_max(query->max_probes, min_probes);
  const double pseudo_count =
      state.is_exact ? 0 : (double)min_probes * query->averaging_weight / (1 - query->averaging_weight);
  VI_TRY(factorise_null_space_precision(cx, &scratch, &state));
  initialise_cavity_sums(&state, pseudo_count);
  vi_fill_matrix(vi_as_column(query->variance, variance_count), 0);
  query->rms_error = 0;
  query->max_error = 0;

  size_t probe_count;
  VI_TRY(run_probes(cx, &state, min_probes, max_probes, &probe_count));
  solver->has_broken_down = solver->has_broken_down || is_energy_too_low(&state, probe_count);
  finalise_cavities(&state, pseudo_count, probe_count);
  query->dof = estimate_dof(cx, &state);
  query->log_det = NAN;
  query->probe_count = state.is_exact ? 0 : probe_count;
  return query->variance && !solver->has_broken_down ? finalise_variances(cx, &state, probe_count) : VI_OK;
}

/* The built-in preconditioner is updated even if the caller supplies one, because it is the control variate.
 */
static vi_status update_preconditioners(vi_context *cx, vi_system_solver *solver) {
  const vi_preconditioner *external = &solver->system->preconditioner;
  VI_TRY(vi_update_preconditioner(cx, solver));
  if (!external->update)
    return VI_OK;
  vi_estimate_data_diagonal(cx, solver, solver->pcg_workspace);
  if (external->update(external->user, solver->weights, solver->pcg_workspace) != 0)
    return VI_FAIL(cx, VI_CANCELLED, "the preconditioner's update callback failed");
  return VI_OK;
}

static vi_status apply_selected_preconditioner(vi_context *cx, vi_system_solver *solver, vi_matrix in,
                                               vi_matrix out) {
  const vi_preconditioner *external = &solver->system->preconditioner;
  if (!external->apply)
    return vi_apply_preconditioner(cx, solver, in, out);
  for (size_t j = 0; j < in.cols; j++)
    if (external->apply(external->user, vi_get_column(in, j), vi_get_column(out, j)) != 0)
      return VI_FAIL(cx, VI_CANCELLED, "the preconditioner's apply callback failed");
  return VI_OK;
}

const vi_implicit_engine vi_krylov_engine = {.name = "krylov",
                                             .is_exact = false,
                                             .prepare = vi_prepare_preconditioner,
                                             .update = update_preconditioners,
                                             .precondition = apply_selected_preconditioner,
                                             .compute_variances = estimate_variances,
                                             .tikhonov = &vi_iterative_tikhonov_ops};

/* For the problems that this engine accepts, the preconditioner is the exact inverse. */
const vi_implicit_engine vi_fourier_engine = {.name = "fourier",
                                              .is_exact = true,
                                              .prepare = vi_prepare_preconditioner,
                                              .update = update_preconditioners,
                                              .precondition = apply_selected_preconditioner,
                                              .compute_variances = estimate_variances,
                                              .tikhonov = &vi_fourier_tikhonov_ops};
