/* The sparse engine: CHOLMOD's supernodal Cholesky factorisation, and exact variances by selected inversion.
 * With B the stacked operators of all groups,
 *
 *   A = F F',   F = B' W^(1/2),   and row b of B has the variance b A^-1 b'. */
#include "engine/implicit/sparse_cholesky.h"

#include "base/simd.h"
#include "engine/implicit/selected_inversion.h"
#include "engine/implicit/tikhonov_terms.h"
#include <math.h>
#include <omp.h>
#include <stdlib.h>

static constexpr int TASK_ROWS = 1024;

/* CHOLMOD's objects, which a pool finaliser frees. In the system's symbolic analysis, `matrix` is the
 * unweighted B', and in a solver it is F. */
typedef struct {
  cholmod_common common;
  cholmod_sparse *matrix;
  cholmod_factor *factor;
} cholmod_objects;

typedef struct {
  cholmod_objects *cholmod;
  vi_selected_inverse inverse;
  bool is_inverted; /* the factor has been overwritten by the selected inverse */
} sparse_state;

static void free_cholmod_objects(void *memory) {
  cholmod_objects *cholmod = memory;
  cholmod_l_free_sparse(&cholmod->matrix, &cholmod->common);
  cholmod_l_free_factor(&cholmod->factor, &cholmod->common);
  cholmod_l_finish(&cholmod->common);
}

static vi_status create_cholmod_objects(vi_context *cx, vi_pool *pool, cholmod_objects **out) {
  cholmod_objects *cholmod = vi_allocate_with_finaliser(pool, sizeof *cholmod, free_cholmod_objects);
  if (cholmod) { /* The finaliser needs a started cholmod_common, even if an earlier allocation failed. */
    cholmod_l_start(&cholmod->common);
    cholmod->common.print = 0;
    /* By default CHOLMOD may also try METIS, which reseeds rand() and replaces the host's signal handlers. */
    cholmod->common.nmethods = 1;
    cholmod->common.method[0].ordering = CHOLMOD_AMD;
    cholmod->common.supernodal = CHOLMOD_SUPERNODAL;
    cholmod->common.quick_return_if_not_posdef = 1;
  }
  *out = cholmod;
  return vi_check_allocation(cx, cholmod ? pool : nullptr);
}

static vi_status check_cholmod_status(vi_context *cx, const cholmod_objects *cholmod) {
  const int status = cholmod->common.status;
  if (status >= CHOLMOD_OK)
    return VI_OK;
  if (status == CHOLMOD_OUT_OF_MEMORY || status == CHOLMOD_TOO_LARGE)
    return VI_FAIL(cx, VI_ERROR_MEMORY, "out of memory in the sparse factorisation; try --engine krylov");
  return VI_FAIL(cx, VI_ERROR_NUMERIC, "the sparse factorisation failed (CHOLMOD status %d)", status);
}

static const cholmod_sparse *get_unweighted_matrix(const vi_implicit_system *system) {
  const cholmod_objects *analysis = system->symbolic_analysis;
  return analysis->matrix;
}

static void append_triplet(cholmod_triplet *triplets, size_t unknown, size_t stacked_row, double value) {
  const size_t entry = triplets->nnz++;
  ((vi_cholmod_index *)triplets->i)[entry] = (vi_cholmod_index)unknown;
  ((vi_cholmod_index *)triplets->j)[entry] = (vi_cholmod_index)stacked_row;
  ((double *)triplets->x)[entry] = value;
}

/* Assembles B'. CHOLMOD sums duplicate entries. */
static vi_status assemble_stacked_matrix(vi_context *cx, const vi_implicit_system *system,
                                         const vi_csr_matrix *groups, cholmod_objects *cholmod) {
  size_t row_count = 0;
  size_t entry_count = system->extra_columns.rows * system->extra_columns.cols;
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    row_count += groups[group].rows;
    if (groups[group].rows > 0)
      entry_count += groups[group].row_start[groups[group].rows];
  }
  VI_TRY(vi_require_memory(cx, 8 * (double)entry_count, "the sparse engine's copy of H"));
  cholmod_triplet *triplets = cholmod_l_allocate_triplet(vi_get_system_size(system), row_count, entry_count,
                                                         0, CHOLMOD_REAL, &cholmod->common);
  if (!triplets)
    return check_cholmod_status(cx, cholmod);
  size_t stacked_row = 0;
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    const vi_csr_matrix *matrix = &groups[group];
    const size_t extra_count = group == VI_DATA_ROWS ? system->extra_columns.cols : 0;
    for (size_t i = 0; i < matrix->rows; i++, stacked_row++) {
      for (size_t entry = matrix->row_start[i]; entry < matrix->row_start[i + 1]; entry++)
        append_triplet(triplets, matrix->column[entry], stacked_row, matrix->value[entry]);
      for (size_t k = 0; k < extra_count; k++)
        append_triplet(triplets, matrix->cols + k, stacked_row, VI_AT(system->extra_columns, i, k));
    }
  }
  cholmod->matrix = cholmod_l_triplet_to_sparse(triplets, 0, &cholmod->common);
  const vi_status status = check_cholmod_status(cx, cholmod);
  cholmod_l_free_triplet(&triplets, &cholmod->common);
  return status;
}

vi_status vi_analyse_sparse_cholesky(vi_context *cx, vi_pool *pool, vi_implicit_system *system,
                                     double max_operations, double *operation_count) {
  VI_SCRATCH(scratch);
  vi_csr_matrix groups[VI_ROW_GROUPS] = {};
  *operation_count = 0;
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    const vi_operator *op = &system->operators[group];
    vi_csr_matrix *matrix = &groups[group];
    if (op->ops)
      VI_TRY(op->ops->to_sparse(cx, &scratch, op, matrix));
    for (size_t i = 0; i < matrix->rows; i++)
      *operation_count +=
          VI_SPARSE_ENTRY_PAIR_COST * vi_square(matrix->row_start[i + 1] - matrix->row_start[i]);
  }
  if (*operation_count > max_operations)
    return VI_OK;
  vi_pool *analysis_pool = vi_create_pool(&scratch);
  cholmod_objects *cholmod;
  VI_TRY(create_cholmod_objects(cx, analysis_pool, &cholmod));
  VI_TRY(assemble_stacked_matrix(cx, system, groups, cholmod));
  cholmod->factor = cholmod_l_analyze(cholmod->matrix, &cholmod->common);
  VI_TRY(check_cholmod_status(cx, cholmod));
  *operation_count += cholmod->common.fl;
  if (*operation_count > max_operations)
    return VI_OK;
  cholmod_l_free_work(&cholmod->common);
  vi_retain_pool(pool, analysis_pool);
  system->symbolic_analysis = cholmod;
  VI_TRY(vi_require_memory(cx, 1.5 * (double)cholmod->factor->xsize, "the sparse engine's factor"));
  return vi_check_allocation(cx, pool);
}

static vi_status copy_symbolic_analysis(vi_context *cx, vi_system_solver *solver) {
  const cholmod_objects *analysis = solver->system->symbolic_analysis;
  sparse_state *state = VI_NEW(solver->pool, sparse_state, 1);
  VI_TRY(vi_check_allocation(cx, solver->pool));
  solver->state = state;
  VI_TRY(create_cholmod_objects(cx, solver->pool, &state->cholmod));
  cholmod_objects *cholmod = state->cholmod;
  cholmod->matrix = cholmod_l_copy_sparse(analysis->matrix, &cholmod->common);
  VI_TRY(check_cholmod_status(cx, cholmod));
  cholmod->factor = cholmod_l_copy_factor(analysis->factor, &cholmod->common);
  VI_TRY(check_cholmod_status(cx, cholmod));
  return vi_create_selected_inverse(cx, solver->pool, cholmod->factor, &state->inverse);
}

/* CHOLMOD requests four OpenMP threads for each of its short loops, regardless of the core count. That
 * overhead exceeds the gain from multithreaded BLAS, so all parallel regions are disabled. */
static void factorise_serially(cholmod_objects *cholmod) {
  VI_USE_THREADS(1);
  const int saved_levels = omp_get_max_active_levels();
  omp_set_max_active_levels(0);
  cholmod_l_factorize(cholmod->matrix, cholmod->factor, &cholmod->common);
  omp_set_max_active_levels(saved_levels);
}

static vi_status factorise_precision(vi_context *cx, vi_system_solver *solver) {
  sparse_state *state = solver->state;
  const cholmod_sparse *unweighted = get_unweighted_matrix(solver->system);
  const vi_cholmod_index *start = unweighted->p;
  const double *unweighted_values = unweighted->x;
  double *values = state->cholmod->matrix->x;
  VI_TRY(vi_report_progress(cx, solver->stage, solver->progress));
  size_t stacked_row = 0;
  for (size_t group = 0; group < VI_ROW_GROUPS; group++)
    for (size_t i = 0; i < solver->system->operators[group].rows; i++, stacked_row++) {
      const double root_weight = sqrt(vi_get_row_weight(solver->weights[group], i));
      for (vi_cholmod_index entry = start[stacked_row]; entry < start[stacked_row + 1]; entry++)
        values[entry] = root_weight * unweighted_values[entry];
    }
  factorise_serially(state->cholmod);
  state->is_inverted = false;
  solver->has_broken_down = state->cholmod->common.status == CHOLMOD_NOT_POSDEF;
  return check_cholmod_status(cx, state->cholmod);
}

static vi_status solve_with_factor(vi_context *cx, vi_system_solver *solver, vi_matrix in, vi_matrix out) {
  const sparse_state *state = solver->state;
  if (state->is_inverted)
    VI_TRY(factorise_precision(cx, solver));
  VI_USE_THREADS(1);
  cholmod_dense b = {.nrow = in.rows,
                     .ncol = in.cols,
                     .nzmax = in.rows * in.cols,
                     .d = in.rows,
                     .x = in.values,
                     .xtype = CHOLMOD_REAL,
                     .dtype = CHOLMOD_DOUBLE};
  cholmod_dense *x = cholmod_l_solve(CHOLMOD_A, state->cholmod->factor, &b, &state->cholmod->common);
  VI_TRY(check_cholmod_status(cx, state->cholmod));
  vi_copy_matrix(vi_as_matrix(x->x, in.rows, in.cols), out);
  cholmod_l_free_dense(&x, &state->cholmod->common);
  return VI_OK;
}

typedef struct {
  vi_cholmod_index permuted_index;
  double value;
} row_entry;

static int compare_row_entries(const void *a, const void *b) {
  const vi_cholmod_index i = ((const row_entry *)a)->permuted_index;
  const vi_cholmod_index j = ((const row_entry *)b)->permuted_index;
  return (i > j) - (i < j);
}

typedef struct {
  const vi_selected_inverse *inverse;
  const cholmod_sparse *unweighted;
  size_t first_row, row_count; /* of one group, among the stacked rows */
  double *variance;
} row_variance_task;

/* Computes b A^-1 b' for one block of at most TASK_ROWS rows b. */
static vi_status compute_row_variances(vi_context *cx, void *user, size_t block) {
  VI_SCRATCH(scratch);
  const row_variance_task *task = user;
  const vi_cholmod_index *start = (const vi_cholmod_index *)task->unweighted->p + task->first_row;
  const size_t end = vi_min((block + 1) * TASK_ROWS, task->row_count);
  size_t max_entry_count = 0;
  for (size_t i = block * TASK_ROWS; i < end; i++)
    max_entry_count = vi_max(max_entry_count, (size_t)(start[i + 1] - start[i]));
  row_entry *entries = vi_allocate(&scratch, max_entry_count, sizeof *entries);
  vi_cholmod_index *indices = vi_allocate(&scratch, max_entry_count, sizeof *indices);
  double *covariance = vi_allocate_doubles(&scratch, max_entry_count * max_entry_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t i = block * TASK_ROWS; i < end; i++) {
    const size_t count = (size_t)(start[i + 1] - start[i]);
    const vi_cholmod_index *unknowns = (const vi_cholmod_index *)task->unweighted->i + start[i];
    const double *values = (const double *)task->unweighted->x + start[i];
    for (size_t k = 0; k < count; k++)
      entries[k] =
          (row_entry){.permuted_index = task->inverse->permuted_index[unknowns[k]], .value = values[k]};
    if (count > 1)
      qsort(entries, count, sizeof *entries, compare_row_entries);
    for (size_t k = 0; k < count; k++)
      indices[k] = entries[k].permuted_index;
    vi_gather_inverse_entries(task->inverse, indices, vi_as_matrix(covariance, count, count));
    double sum = 0;
    for (size_t j = 0; j < count; j++)
      for (size_t k = j; k < count; k++)
        sum += (k > j ? 2 : 1) * entries[j].value * entries[k].value * covariance[k + j * count];
    task->variance[i] = fmax(sum, 0);
  }
  return VI_OK;
}

/* Tests the variance inflation factors (A^-1)_jj A_jj. `diagonal` is workspace for the diagonal of A = F F'.
 */
static bool is_ill_conditioned(const cholmod_sparse *f, const double *variance, double *diagonal) {
  const vi_cholmod_index entry_count = ((const vi_cholmod_index *)f->p)[f->ncol];
  const vi_cholmod_index *unknowns = f->i;
  const double *values = f->x;
  vi_fill_matrix(vi_as_column(diagonal, f->nrow), 0);
  for (vi_cholmod_index entry = 0; entry < entry_count; entry++)
    diagonal[unknowns[entry]] += vi_square(values[entry]);
  for (size_t j = 0; j < f->nrow; j++)
    if (!(variance[j] * diagonal[j] < VI_MAX_VARIANCE_INFLATION))
      return true;
  return false;
}

static vi_status compute_variances(vi_context *cx, vi_system_solver *solver, vi_variance_query *query) {
  sparse_state *state = solver->state;
  const vi_implicit_system *system = solver->system;
  double *variance = solver->row_workspace;
  query->dof = -(double)vi_get_system_nullity(system);
  if (state->is_inverted)
    VI_TRY(factorise_precision(cx, solver));
  if (solver->has_broken_down)
    return VI_OK;
  query->log_det = vi_compute_supernodal_log_det(state->cholmod->factor);
  state->is_inverted = true;
  VI_TRY(vi_compute_selected_inverse(cx, &state->inverse));
  row_variance_task task = {
      .inverse = &state->inverse, .unweighted = get_unweighted_matrix(system), .variance = variance};
  for (size_t group = 0; group < VI_ROW_GROUPS; group++) {
    const bool is_needed = group != VI_PRIOR_ROWS || query->cavity[group];
    task.row_count = is_needed ? system->operators[group].rows : 0;
    VI_TRY(vi_run_parallel_tasks(cx, (task.row_count + TASK_ROWS - 1) / TASK_ROWS, compute_row_variances,
                                 &task));
    for (size_t i = 0; i < task.row_count; i++) {
      const double weight = vi_get_row_weight(solver->weights[group], i);
      query->dof += group == VI_PRIOR_ROWS ? 0 : weight * variance[i];
      if (query->cavity[group])
        query->cavity[group][i] = vi_get_cavity_variance(variance[i], weight);
    }
    task.first_row += system->operators[group].rows;
  }
  /* The last group is the identity, so `variance` now holds the variances of the unknowns. */
  if (query->variance)
    vi_copy_matrix(vi_as_column(variance, vi_get_system_size(system)),
                   vi_as_column(query->variance, vi_get_system_size(system)));
  solver->has_broken_down = is_ill_conditioned(state->cholmod->matrix, variance, solver->pcg_workspace);
  solver->progress += query->progress_fraction;
  return VI_OK;
}

const vi_implicit_engine vi_sparse_engine = {.name = "sparse",
                                             .is_exact = true,
                                             .prepare = copy_symbolic_analysis,
                                             .update = factorise_precision,
                                             .precondition = solve_with_factor,
                                             .compute_variances = compute_variances,
                                             .tikhonov = &vi_iterative_tikhonov_ops};
