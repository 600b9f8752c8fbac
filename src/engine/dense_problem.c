/* Cholesky factorisation of the normal equations, (B' W B + ridge I) c = B' (W data - shift), where B stacks
 * the design and the constraint rows. */
#include "engine/dense_problem.h"

#include "base/factorisation.h"
#include "base/simd.h"
#include <math.h>
#include <omp.h>

static constexpr int PANEL_ROWS = 256;

static vi_site_block make_block(const vi_dense_problem *problem, size_t first, size_t row_count) {
  return (vi_site_block){.sites = vi_offset_sites(problem->sites, first), .row_count = row_count};
}

static vi_status create_problem(vi_context *cx, vi_pool *pool, const void *description,
                                vi_weighted_problem **created) {
  const vi_dense_operators *operators = description;
  const vi_matrix design = operators->design;
  const vi_matrix constraint_rows = operators->constraint_rows;
  const size_t row_count = design.rows + constraint_rows.rows;
  const size_t size = vi_max(design.cols, constraint_rows.cols);
  const vi_dense_problem initial = {
      .base.ops = &vi_dense_solver,
      .operators = operators,
      .whitening.rho = NAN,
      .design = operators->has_whitening ? vi_allocate_matrix(pool, design.rows, design.cols) : design,
      .constraint_rows = constraint_rows,
      .data = operators->has_whitening ? vi_allocate_doubles(pool, design.rows) : operators->data,
      .nullity = operators->has_prior_block ? size : operators->basis->nullity,
      .sites = {.precision = vi_allocate_doubles(pool, row_count),
                .shift = vi_allocate_doubles(pool, row_count),
                .residual = vi_allocate_doubles(pool, row_count),
                .variance = vi_allocate_doubles(pool, row_count)},
      .gram = vi_allocate_zero_matrix(pool, size, size),
      .rhs = vi_allocate_doubles(pool, size),
      .root = vi_allocate_matrix(pool, size, size),
      .mean = vi_allocate_doubles(pool, size),
      .constraint_root = vi_allocate_matrix(pool, constraint_rows.rows, size)};
  vi_dense_problem *problem = VI_NEW(pool, vi_dense_problem, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *problem = initial;
  const size_t first_prior_row = design.rows + operators->bound_count;
  problem->base.blocks[VI_DATA_ROWS] = make_block(problem, 0, design.rows);
  problem->base.blocks[VI_OWN_ROWS] = make_block(problem, design.rows, operators->bound_count);
  problem->base.blocks[VI_PRIOR_ROWS] = make_block(problem, first_prior_row, row_count - first_prior_row);
  problem->base.ridge_rank = (double)(size - problem->nullity);
  *created = &problem->base;
  return VI_OK;
}

static void set_whitening(vi_weighted_problem *base, vi_ar1_noise shape) {
  vi_dense_problem *problem = (vi_dense_problem *)base;
  const vi_dense_operators *operators = problem->operators;
  const size_t row_count = problem->design.rows;
  if (shape.rho == problem->whitening.rho && shape.gamma == problem->whitening.gamma)
    return;
  problem->whitening = shape;
  vi_whiten_ar1(shape, operators->design, problem->design);
  vi_whiten_ar1(shape, vi_as_column(operators->data, row_count), vi_as_column(problem->data, row_count));
  base->log_jacobian = vi_compute_ar1_log_det(shape, row_count);
}

/* BLAS parallelises a wide product well. A narrow one is partitioned here, by rows. */
static size_t count_partitions(vi_matrix rows) {
  const bool is_tall = rows.rows * rows.cols > VI_MIN_PARALLEL_WORK && rows.cols <= 256;
  return is_tall && !omp_in_parallel() ? (size_t)omp_get_max_threads() : 1;
}

/* Scales each row by the root of |precision|. A row of negative precision is appended to `negative`, and is
 * zero in `positive`. */
VI_VECTORISED static void scale_rows(vi_matrix rows, const double *precision, vi_matrix positive,
                                     vi_matrix *negative) {
  double scale[PANEL_ROWS];
  for (size_t i = 0; i < rows.rows; i++)
    scale[i] = sqrt(fabs(precision[i]));
  for (size_t i = 0; i < rows.rows; i++) {
    if (precision[i] >= 0)
      continue;
    for (size_t j = 0; j < rows.cols; j++)
      VI_AT(*negative, negative->rows, j) = scale[i] * VI_AT(rows, i, j);
    negative->rows++;
    scale[i] = 0;
  }
  for (size_t j = 0; j < rows.cols; j++)
#pragma omp simd
    for (size_t i = 0; i < rows.rows; i++)
      vi_get_column(positive, j)[i] = scale[i] * vi_get_column(rows, j)[i];
}

typedef struct {
  vi_matrix rows;
  const double *data; /* nullptr for zeros */
  vi_site_arrays sites;
  size_t partition_count;
  vi_matrix sums; /* for each partition, a Gram matrix and then a right-hand side */
} assembly;

static vi_status assemble_partition(vi_context *cx, void *state, size_t partition) {
  VI_SCRATCH(scratch);
  const assembly *job = state;
  const size_t size = job->rows.cols;
  const size_t begin = partition * job->rows.rows / job->partition_count;
  const size_t end = (partition + 1) * job->rows.rows / job->partition_count;
  const vi_matrix gram = vi_view_columns(job->sums, partition * (size + 1), size);
  const vi_matrix rhs = vi_view_columns(job->sums, partition * (size + 1) + size, 1);
  const vi_matrix positive = vi_allocate_matrix(&scratch, vi_min(PANEL_ROWS, end) + 8, size);
  const vi_matrix negative_storage = vi_allocate_matrix(&scratch, positive.rows, size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t first = begin; first < end; first += PANEL_ROWS) {
    const vi_matrix rows = vi_view_rows(job->rows, first, vi_min(PANEL_ROWS, end - first));
    const vi_site_arrays sites = vi_offset_sites(job->sites, first);
    vi_matrix negative = vi_view_rows(negative_storage, 0, 0);
    double weighted_data[PANEL_ROWS];
    for (size_t i = 0; i < rows.rows; i++)
      weighted_data[i] = (job->data ? sites.precision[i] * job->data[first + i] : 0) - sites.shift[i];
    scale_rows(rows, sites.precision, positive, &negative);
    vi_syrk(1, vi_view_rows(positive, 0, rows.rows), 1, gram);
    if (negative.rows)
      vi_syrk(-1, negative, 1, gram);
    vi_gemm(1, vi_view_transpose(rows), vi_as_column(weighted_data, rows.rows), 1, rhs);
  }
  return VI_OK;
}

static vi_status assemble_rows(vi_context *cx, vi_dense_problem *problem, vi_matrix rows, const double *data,
                               size_t first) {
  VI_SCRATCH(scratch);
  const size_t size = rows.cols;
  const size_t partition_count = count_partitions(rows);
  assembly job = {.rows = rows,
                  .data = data,
                  .sites = vi_offset_sites(problem->sites, first),
                  .partition_count = partition_count,
                  .sums = vi_allocate_zero_matrix(&scratch, size, partition_count * (size + 1))};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_run_parallel_tasks(cx, partition_count, assemble_partition, &job));
  for (size_t partition = 0; partition < partition_count; partition++) {
    const size_t column = partition * (size + 1);
    vi_axpy(1, vi_view_columns(job.sums, column, size), problem->gram);
    vi_axpy(1, vi_view_columns(job.sums, column + size, 1), vi_as_column(problem->rhs, size));
  }
  return VI_OK;
}

void vi_update_residuals(vi_dense_problem *problem) {
  const vi_matrix mean = vi_get_coefficients(problem);
  const vi_matrix residuals = vi_as_column(problem->sites.residual, vi_count_dense_rows(problem));
  const vi_matrix data_residuals = vi_view_rows(residuals, 0, problem->design.rows);
  const vi_matrix constraint_residuals =
      vi_as_column(residuals.values + problem->design.rows, problem->constraint_rows.rows);
  vi_copy_matrix(vi_as_column(problem->data, problem->design.rows), data_residuals);
  vi_gemm(-1, problem->design, vi_view_rows(mean, 0, problem->design.cols), 1, data_residuals);
  vi_gemm(-1, problem->constraint_rows, mean, 0, constraint_residuals);
  problem->base.penalty = vi_sum_squares(vi_view_rows(mean, problem->nullity, mean.rows - problem->nullity));
}

static bool factor_and_solve(vi_weighted_problem *base) {
  vi_dense_problem *problem = (vi_dense_problem *)base;
  const vi_matrix root = problem->root;
  const vi_matrix mean = vi_get_coefficients(problem);
  const size_t rank = root.rows - problem->nullity;
  vi_copy_matrix(problem->gram, root);
  for (size_t j = problem->nullity; j < root.rows; j++)
    VI_AT(root, j, j) += base->ridge;
  if (vi_factorise_cholesky(root) != 0)
    return false;
  double half_log_det = 0;
  for (size_t j = 0; j < root.rows; j++)
    half_log_det += log(VI_AT(root, j, j));
  vi_copy_matrix(vi_as_column(problem->rhs, root.rows), mean);
  vi_solve_triangular(root, true, mean);
  vi_solve_triangular(vi_view_transpose(root), false, mean);
  if (!vi_invert_triangular(root, true))
    return false;
  vi_update_residuals(problem);
  base->covariance_trace = vi_sum_squares(vi_view_columns(root, problem->nullity, rank));
  base->penalised_dof = (double)rank - base->ridge * base->covariance_trace;
  const double log_prior = (double)rank * log(base->ridge) - base->ridge * base->penalty;
  base->log_integral = (log_prior + (double)problem->nullity * log(2 * M_PI)) / 2 - half_log_det;
  return isfinite(base->log_integral);
}

static vi_status solve_problem(vi_context *cx, vi_weighted_problem *base, bool *is_positive_definite) {
  vi_dense_problem *problem = (vi_dense_problem *)base;
  vi_fill_matrix(problem->gram, 0);
  vi_fill_matrix(vi_as_column(problem->rhs, problem->gram.rows), 0);
  VI_TRY(assemble_rows(cx, problem, problem->design, problem->data, 0));
  if (problem->constraint_rows.rows)
    VI_TRY(assemble_rows(cx, problem, problem->constraint_rows, nullptr, problem->design.rows));
  *is_positive_definite = factor_and_solve(base);
  return VI_OK;
}

typedef struct {
  vi_matrix root, rows;
  size_t partition_count;
  double *variances;
} variance_job;

static vi_status compute_partition_variances(vi_context *cx, void *state, size_t partition) {
  VI_SCRATCH(scratch);
  const variance_job *job = state;
  const size_t begin = partition * job->rows.rows / job->partition_count;
  const size_t end = (partition + 1) * job->rows.rows / job->partition_count;
  const vi_matrix workspace = vi_allocate_matrix(&scratch, vi_min(PANEL_ROWS, end) + 8, job->root.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t first = begin; first < end; first += PANEL_ROWS) {
    const vi_matrix product = vi_view_rows(workspace, 0, vi_min(PANEL_ROWS, end - first));
    vi_multiply_by_lower_transposed(vi_view_rows(job->rows, first, product.rows), job->root, product);
    vi_fill_matrix(vi_as_column(job->variances + first, product.rows), 0);
    vi_add_row_squares(product, 1, job->variances + first);
  }
  return VI_OK;
}

vi_status vi_compute_row_variances(vi_context *cx, vi_matrix root, vi_matrix rows, double *variances) {
  variance_job job = {.root = vi_view_columns(root, 0, rows.cols),
                      .rows = rows,
                      .partition_count = count_partitions(rows),
                      .variances = variances};
  return vi_run_parallel_tasks(cx, job.partition_count, compute_partition_variances, &job);
}

static vi_status compute_variances(vi_context *cx, vi_weighted_problem *base) {
  const vi_dense_problem *problem = (vi_dense_problem *)base;
  if (problem->constraint_rows.rows) {
    double *variance = problem->sites.variance + problem->design.rows;
    vi_multiply_by_lower_transposed(problem->constraint_rows, problem->root, problem->constraint_root);
    vi_fill_matrix(vi_as_column(variance, problem->constraint_rows.rows), 0);
    vi_add_row_squares(problem->constraint_root, 1, variance);
  }
  return vi_compute_row_variances(cx, problem->root, problem->design, problem->sites.variance);
}

static void compute_row_covariance(const vi_weighted_problem *base, size_t block, size_t first,
                                   vi_matrix covariance) {
  const vi_dense_problem *problem = (const vi_dense_problem *)base;
  const size_t offset = block == VI_PRIOR_ROWS ? problem->operators->bound_count : 0;
  const vi_matrix rows = vi_view_rows(problem->constraint_root, offset + first, covariance.rows);
  vi_syrk(1, vi_view_transpose(rows), 0, covariance);
}

VI_VECTORISED double vi_compute_dense_log_integral(const vi_dense_problem *problem) {
  const vi_site_arrays sites = problem->sites;
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < vi_count_dense_rows(problem); i++)
    sum += sites.residual[i] * (sites.shift[i] - sites.precision[i] * sites.residual[i] / 2);
  return sum + problem->base.log_integral + problem->base.log_jacobian;
}

vi_status vi_compress_rows(vi_context *cx, vi_pool *pool, vi_dense_operators *operators,
                           double *discarded_squares) {
  VI_SCRATCH(scratch);
  const size_t size = operators->design.cols;
  const vi_matrix augmented = vi_allocate_matrix(&scratch, operators->design.rows, size + 1);
  const vi_matrix triangle = vi_allocate_zero_matrix(pool, size + 1, size + 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_copy_matrix(operators->design, vi_view_columns(augmented, 0, size));
  vi_copy_matrix(vi_as_column(operators->data, augmented.rows), vi_view_columns(augmented, size, 1));
  VI_TRY(vi_append_qr_rows(cx, triangle, augmented, (vi_matrix){}, (vi_matrix){}));
  operators->design = vi_view_rows(vi_view_columns(triangle, 0, size), 0, size);
  operators->data = vi_get_column(triangle, size);
  *discarded_squares = vi_square(VI_AT(triangle, size, size));
  return VI_OK;
}

const vi_solver_ops vi_dense_solver = {.capabilities = VI_DENSE_CAPABILITIES,
                                       .create = create_problem,
                                       .solve = solve_problem,
                                       .compute_variances = compute_variances,
                                       .change_ridge = factor_and_solve,
                                       .set_whitening = set_whitening,
                                       .compute_row_covariance = compute_row_covariance};
