/* A fast-transform preconditioner. The data and prior weights are replaced by their means, and H'H and L'L by
 * their diagonals h and l in a transform T:
 *
 *   C = T' diag(1 / (mean(W_d) h + mean(W_L) l)) T.
 *
 * The weights W_x of the unknowns vary too much to be averaged. With v the mean diagonal entry of C, they
 * enter as
 *
 *   M^-1 = S C S + v S (I - S),   S = (I + v W_x)^-1,
 *
 * which is exact if C = v I. The coefficients of the extra columns, and all unknowns if there is no
 * transform, use the Jacobi preconditioner. */
#include "engine/implicit/preconditioner.h"

#include "base/simd.h"
#include "operator/convolution.h"
#include "stats/random.h"
#include <math.h>

static constexpr int PROBE_COUNT = 16;

/* M overestimates the precision of a direction that only the prior constrains, so the preconditioned residual
 * understates the error there. The solver's error_amplification is this factor times the ratio of the
 * weighted traces of the data and the prior. At ordinary noise levels it causes no extra iterations. */
static constexpr double ERROR_AMPLIFICATION_FACTOR = 1e-3;

typedef struct {
  vi_transform transform; /* acts on the first transform.size unknowns; that is 0 if there is no transform */
  /* h and l, for weights with mean 1, and their sums over all ranks. */
  double *data_diagonal, *prior_diagonal;
  double data_trace, prior_trace;
  vi_matrix term_diagonals; /* with several prior terms, a column for each; l is their weighted sum */
  bool has_diagonals;
  double *inverse_eigenvalues;
  double mean_variance; /* v */
} preconditioner_state;

vi_status vi_prepare_preconditioner(vi_context *cx, vi_system_solver *solver) {
  const vi_implicit_system *system = solver->system;
  const vi_convolution *convolution = vi_get_convolution(&system->operators[VI_DATA_ROWS]);
  const size_t size = vi_get_system_size(system);
  preconditioner_state *state = VI_NEW(solver->pool, preconditioner_state, 1);
  double *memory = VI_NEW(solver->pool, double, 3 * size);
  const vi_matrix term_diagonals = vi_allocate_zero_matrix(solver->pool, size, system->prior_term_count);
  VI_TRY(vi_check_allocation(cx, solver->pool));
  *state = (preconditioner_state){.data_diagonal = memory,
                                  .prior_diagonal = memory + size,
                                  .inverse_eigenvalues = memory + 2 * size,
                                  .term_diagonals = term_diagonals};
  solver->state = state;
  if (convolution)
    return vi_compute_power_spectrum(cx, solver->pool, convolution, &state->transform, state->data_diagonal);
  if (system->has_transform)
    return vi_create_transform(cx, solver->pool, system->transform_kind, system->extents, &state->transform);
  return VI_OK;
}

/* A three-point moving average along one axis. It reduces the Monte Carlo error, because neighbouring
 * frequencies have similar eigenvalues. */
static void smooth_spectrum(vi_axis_view view, double *spectrum, double *workspace) {
  if (view.length <= 1)
    return;
  const size_t slab_size = view.length * view.stride;
  for (double *slab = spectrum; slab < spectrum + view.slab_count * slab_size; slab += slab_size) {
    for (size_t i = 0; i < slab_size; i++) {
      const size_t previous = i < view.stride ? i : i - view.stride;
      const size_t next = i + view.stride < slab_size ? i + view.stride : i;
      workspace[i] = (slab[previous] + slab[i] + slab[next]) / 3;
    }
    vi_copy_matrix(vi_as_column(workspace, slab_size), vi_as_column(slab, slab_size));
  }
}

/* Estimates the diagonal of T B' W B T' for one group, with W scaled to mean 1, as the mean of (T B' W^(1/2)
 * z)^2 over random sign vectors z. `diagonal` must start as zeros. */
static vi_status estimate_group_diagonal(vi_context *cx, vi_system_solver *solver, size_t group,
                                         vi_weights weights, double mean_weight, double *diagonal) {
  const preconditioner_state *state = solver->state;
  const bool has_transform = state->transform.size > 0;
  const size_t size = vi_get_system_size(solver->system);
  const vi_matrix probe = vi_get_group_workspace(solver, group, 1);
  const vi_matrix product = vi_as_column(solver->pcg_workspace, size);
  for (size_t k = 0; k < PROBE_COUNT && mean_weight > 0; k++) {
    const vi_random random = {.family = VI_STREAM_SKETCH, .stream = k * VI_ROW_GROUPS + group};
    vi_draw_rademacher(random, solver->system->local_ranges[group].first, probe.values, probe.rows);
    VI_FOR_EACH(i, probe.rows, probe.values[i] *= sqrt(vi_get_row_weight(weights, i) / mean_weight));
    vi_fill_matrix(product, 0);
    VI_TRY(vi_add_group_adjoint_product(cx, solver, group, 1, probe, product));
    if (has_transform)
      VI_TRY(vi_apply_transform(cx, &state->transform, false, product.values, product.values));
    VI_FOR_EACH(i, size, diagonal[i] += vi_square(product.values[i]) / PROBE_COUNT);
  }
  for (size_t axis = 0; has_transform && axis < VI_MAX_AXES; axis++)
    smooth_spectrum(vi_view_along_axis(state->transform.extents, axis), diagonal, product.values);
  return VI_OK;
}

static vi_status estimate_weighted_diagonal(vi_context *cx, vi_system_solver *solver, size_t group,
                                            double *diagonal) {
  return estimate_group_diagonal(cx, solver, group, solver->weights[group],
                                 vi_compute_mean_weight(cx, solver, group), diagonal);
}

/* A term without a known diagonal is probed with the weight 1 on its rows and 0 on all others. */
static vi_status compute_term_diagonals(vi_context *cx, vi_system_solver *solver) {
  VI_SCRATCH(scratch);
  const preconditioner_state *state = solver->state;
  const vi_matrix indicator = vi_allocate_matrix(&scratch, solver->system->operators[VI_PRIOR_ROWS].rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  size_t first_row = 0;
  for (size_t k = 0; k < state->term_diagonals.cols; k++) {
    const vi_operator *term = &solver->system->prior_terms[k];
    double *diagonal = vi_get_column(state->term_diagonals, k);
    if (state->transform.size > 0 && term->ops) {
      VI_TRY(term->ops->compute_gram_eigenvalues(cx, term, &state->transform, diagonal));
    } else {
      vi_fill_matrix(indicator, 0);
      vi_fill_matrix(vi_view_rows(indicator, first_row, term->rows), 1);
      VI_TRY(estimate_group_diagonal(cx, solver, VI_PRIOR_ROWS,
                                     (vi_weights){.all = 1, .each = indicator.values}, 1, diagonal));
    }
    first_row += term->rows;
  }
  return VI_OK;
}

/* The rows of one term share a weight, but the terms' weights can differ by many orders of magnitude. */
static void combine_term_diagonals(const vi_system_solver *solver, double mean_weight) {
  preconditioner_state *state = solver->state;
  const vi_matrix diagonal = vi_as_column(state->prior_diagonal, state->term_diagonals.rows);
  vi_fill_matrix(diagonal, 0);
  size_t first_row = 0;
  for (size_t k = 0; k < state->term_diagonals.cols; k++) {
    const double weight = vi_get_row_weight(solver->weights[VI_PRIOR_ROWS], first_row);
    vi_axpy(weight / mean_weight, vi_view_columns(state->term_diagonals, k, 1), diagonal);
    first_row += solver->system->prior_terms[k].rows;
  }
}

/* Computes h and l once: from the operators where they provide them, and otherwise by probing. */
static vi_status compute_group_diagonals(vi_context *cx, vi_system_solver *solver) {
  preconditioner_state *state = solver->state;
  const vi_implicit_system *system = solver->system;
  const vi_operator *forward = &system->operators[VI_DATA_ROWS];
  const vi_operator *prior = &system->operators[VI_PRIOR_ROWS];
  double *h = state->data_diagonal;
  double *l = state->prior_diagonal;
  state->has_diagonals = true;
  if (!vi_get_convolution(forward))
    VI_TRY(estimate_weighted_diagonal(cx, solver, VI_DATA_ROWS, h));
  for (size_t k = 0; k < system->extra_columns.cols; k++)
    h[forward->cols + k] = vi_sum_squares(vi_view_columns(system->extra_columns, k, 1));
  if (system->prior_term_count > 0) {
    VI_TRY(compute_term_diagonals(cx, solver));
    combine_term_diagonals(solver, vi_compute_mean_weight(cx, solver, VI_PRIOR_ROWS));
  } else if (state->transform.size > 0 && prior->ops->compute_gram_eigenvalues) {
    VI_TRY(prior->ops->compute_gram_eigenvalues(cx, prior, &state->transform, l));
  } else {
    VI_TRY(estimate_weighted_diagonal(cx, solver, VI_PRIOR_ROWS, l));
  }
  double data_trace = 0, prior_trace = 0;
  VI_PARALLEL_SUM(i, forward->cols, data_trace += h[i]; prior_trace += l[i], data_trace, prior_trace);
  double traces[] = {data_trace, prior_trace};
  vi_allreduce_sum(cx, traces, VI_COUNT(traces));
  state->data_trace = traces[0];
  state->prior_trace = traces[1];
  return VI_OK;
}

vi_status vi_update_preconditioner(vi_context *cx, vi_system_solver *solver) {
  preconditioner_state *state = solver->state;
  if (!state->has_diagonals)
    VI_TRY(compute_group_diagonals(cx, solver));
  const double data_weight = vi_compute_mean_weight(cx, solver, VI_DATA_ROWS);
  const double prior_weight = vi_compute_mean_weight(cx, solver, VI_PRIOR_ROWS);
  if (state->term_diagonals.cols > 0)
    combine_term_diagonals(solver, prior_weight);
  const vi_weights identity_weights = solver->weights[VI_OWN_ROWS];
  const double *h = state->data_diagonal;
  const double *l = state->prior_diagonal;
  const size_t size = vi_get_system_size(solver->system);
  const size_t transform_size = state->transform.size;
  double *values = state->inverse_eigenvalues;
  VI_FOR_EACH(i, size,
              values[i] = data_weight * h[i] + prior_weight * l[i] +
                          (i < transform_size ? 0 : vi_get_row_weight(identity_weights, i)));
  VI_FOR_EACH(i, size, values[i] = values[i] > 0 ? 1 / values[i] : 1 / (data_weight + prior_weight));
  double trace = 0;
  VI_PARALLEL_SUM(i, transform_size, trace += values[i], trace);
  state->mean_variance = trace / (double)vi_max(transform_size, 1);

  const bool is_shift_invariant =
      vi_get_convolution(&solver->system->operators[VI_DATA_ROWS]) && !solver->weights[VI_DATA_ROWS].each;
  const double weighted_prior_trace = prior_weight * state->prior_trace;
  solver->error_amplification = 0;
  if (!is_shift_invariant && weighted_prior_trace > 0)
    solver->error_amplification =
        ERROR_AMPLIFICATION_FACTOR * data_weight * state->data_trace / weighted_prior_trace;
  return VI_OK;
}

/* Returns S(i, i): the factor by which the weight of unknown i reduces its variance. */
static inline double compute_shrinkage(const preconditioner_state *state, vi_weights identity_weights,
                                       size_t i) {
  return 1 / (1 + vi_get_row_weight(identity_weights, i) * state->mean_variance);
}

vi_status vi_apply_preconditioner(vi_context *cx, vi_system_solver *solver, vi_matrix in, vi_matrix out) {
  const preconditioner_state *state = solver->state;
  const vi_weights identity_weights = solver->weights[VI_OWN_ROWS];
  const bool has_shrinkage = identity_weights.all > 0;
  const size_t transform_size = state->transform.size;
  for (size_t j = 0; j < in.cols; j++) {
    const double *r = vi_get_column(in, j);
    double *z = vi_get_column(out, j);
    VI_FOR_EACH(i, in.rows - transform_size,
                z[transform_size + i] =
                    state->inverse_eigenvalues[transform_size + i] * r[transform_size + i]);
    if (transform_size == 0)
      continue;
    if (has_shrinkage)
      VI_FOR_EACH(i, transform_size, z[i] = compute_shrinkage(state, identity_weights, i) * r[i]);
    VI_TRY(vi_apply_spectral_multiplier(cx, &state->transform, state->inverse_eigenvalues,
                                        has_shrinkage ? z : r, z));
    if (has_shrinkage)
      VI_FOR_EACH(i, transform_size, {
        const double shrinkage = compute_shrinkage(state, identity_weights, i);
        z[i] = shrinkage * (z[i] + (1 - shrinkage) * state->mean_variance * r[i]);
      });
  }
  return VI_OK;
}

vi_status vi_compute_preconditioner_diagonal(vi_context *cx, const vi_system_solver *solver,
                                             double *diagonal) {
  const preconditioner_state *state = solver->state;
  const vi_weights identity_weights = solver->weights[VI_OWN_ROWS];
  const size_t size = vi_get_system_size(solver->system);
  const size_t transform_size = state->transform.size;
  vi_copy_matrix(vi_as_column(state->inverse_eigenvalues, size), vi_as_column(diagonal, size));
  if (transform_size == 0)
    return VI_OK;
  if (vi_is_periodic_transform(&state->transform))
    vi_fill_matrix(vi_as_column(diagonal, transform_size), state->mean_variance);
  else
    VI_TRY(vi_convert_eigenvalues_to_diagonal(cx, &state->transform, diagonal));
  VI_FOR_EACH(i, transform_size, {
    const double shrinkage = compute_shrinkage(state, identity_weights, i);
    diagonal[i] = shrinkage * (shrinkage * diagonal[i] + (1 - shrinkage) * state->mean_variance);
  });
  return VI_OK;
}

void vi_estimate_data_diagonal(const vi_context *cx, const vi_system_solver *solver, double *diagonal) {
  const preconditioner_state *state = solver->state;
  const double data_weight = vi_compute_mean_weight(cx, solver, VI_DATA_ROWS);
  const double *h = state->data_diagonal;
  VI_FOR_EACH(i, vi_get_system_size(solver->system),
              diagonal[i] = data_weight * h[i] + vi_get_row_weight(solver->weights[VI_OWN_ROWS], i));
}
