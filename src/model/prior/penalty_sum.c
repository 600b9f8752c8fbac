/* p(x) ∝ pdet(S)^(1/2) exp(-x' S x / 2), with S = sum of lambda_k L_k' L_k and the pseudo-determinant pdet.
 *
 * The determinant is that of the sum, so it does not split over the terms. It comes from a banded QR
 * factorisation of the weighted rows; or, where S is a Kronecker sum, from the eigenvalues of each axis. */
#include "model/prior/penalty_sum.h"

#include "base/policy.h"
#include "base/simd.h"
#include "model/hyperpriors.h"
#include "model/stencil.h"

/* A built-in term on a uniform grid. */
typedef struct {
  vi_differences differences;
  size_t axis;
  double mean_square;
} stencil_term;

typedef struct {
  vi_penalty_term terms[VI_MAX_PENALTIES];
  size_t term_count;
  size_t row_ends[VI_MAX_PENALTIES];     /* in the stacked L */
  double mean_squares[VI_MAX_PENALTIES]; /* of the rows of L_k; a stacked row's precision is lambda_k times
                                            this */
  double conditions[VI_MAX_PENALTIES];   /* about the ratio of the extreme nonzero eigenvalues of L_k' L_k */
  bool is_kronecker;
  size_t shape[VI_MAX_AXES]; /* of a Kronecker sum */
  double *eigenvalues[VI_MAX_PENALTIES]
                     [VI_MAX_AXES]; /* of each term along each axis; zeros if it does not act there */
  size_t *column_of_unknown;        /* in the banded factor */
  double reference_log_det;         /* at precisions of 1 */
} penalty_sum;

static const penalty_sum *get_sum(const vi_prior *prior) { return prior->constants; }

static size_t find_term(const penalty_sum *sum, size_t row) {
  size_t term = 0;
  while (row >= sum->row_ends[term])
    term++;
  return term;
}

static double get_row_precision(vi_factor_rows rows, size_t i) {
  const penalty_sum *sum = rows.factor->constants;
  const size_t term = find_term(sum, rows.first + i);
  return rows.parameters->values.weights[term] * sum->mean_squares[term];
}

static void compute_log_density(vi_factor_rows rows, const double *residual, const double *variance,
                                double *log_density) {
  for (size_t i = 0; i < rows.count; i++)
    log_density[i] =
        -get_row_precision(rows, i) * (vi_square(residual[i]) + (variance ? variance[i] : 0)) / 2;
}

static void compute_gradient(vi_factor_rows rows, const double *residual, double *gradient) {
  for (size_t i = 0; i < rows.count; i++)
    gradient[i] = -get_row_precision(rows, i) * residual[i];
}

static void update_vb_sites(vi_factor_rows rows, vi_site_arrays sites) {
  for (size_t i = 0; i < rows.count; i++) {
    sites.precision[i] = get_row_precision(rows, i);
    sites.shift[i] = 0;
  }
}

/* ---- The normaliser ---- */

static bool acts_on_axis(const vi_penalty_term *term, size_t axis) {
  return term->order > 0 && (term->axis == axis || term->axis == VI_MAX_AXES);
}

/* Also counts the eigenvalues of S that are not zero. */
static vi_status compute_kronecker_log_det(vi_context *cx, const penalty_sum *sum, const double *weights,
                                           double *log_det, size_t *rank) {
  VI_SCRATCH(scratch);
  double *axis_sums[VI_MAX_AXES];
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    axis_sums[axis] = VI_NEW(&scratch, double, sum->shape[axis]);
    VI_TRY(vi_check_allocation(cx, &scratch));
    for (size_t term = 0; term < sum->term_count; term++)
      for (size_t i = 0; i < sum->shape[axis]; i++)
        axis_sums[axis][i] += weights[term] * sum->eigenvalues[term][axis][i];
  }
  *log_det = 0;
  *rank = 0;
  for (size_t i = 0; i < sum->shape[0]; i++)
    for (size_t j = 0; j < sum->shape[1]; j++)
      for (size_t k = 0; k < sum->shape[2]; k++) {
        const double eigenvalue = axis_sums[0][i] + axis_sums[1][j] + axis_sums[2][k];
        *log_det += eigenvalue > 0 ? log(eigenvalue) : 0;
        *rank += eigenvalue > 0;
      }
  return VI_OK;
}

/* The factor omits one unknown for each null vector, which changes the log by a constant. */
static vi_status compute_banded_log_det(vi_context *cx, const vi_prior *prior, const double *weights,
                                        double *log_det) {
  VI_SCRATCH(scratch);
  const penalty_sum *sum = get_sum(prior);
  vi_csr_matrix weighted = prior->matrix;
  weighted.value = vi_allocate_doubles(&scratch, weighted.row_start[weighted.rows]);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t row = 0; row < weighted.rows; row++) {
    const size_t term = find_term(sum, row);
    const double scale = sqrt(weights[term] * sum->mean_squares[term]);
    for (size_t entry = weighted.row_start[row]; entry < weighted.row_start[row + 1]; entry++)
      weighted.value[entry] = scale * prior->matrix.value[entry];
  }
  vi_banded_qr factor;
  VI_TRY(vi_factorise_banded_qr(cx, &scratch, &weighted, sum->column_of_unknown, prior->penalty.rank, 0,
                                &factor));
  *log_det = 0;
  for (size_t k = 0; k < prior->penalty.rank; k++)
    *log_det += 2 * log(fabs(VI_AT(factor.entries, k, k)));
  return VI_OK;
}

static vi_status compute_log_det(vi_context *cx, const vi_prior *prior, const double *weights,
                                 double *log_det) {
  if (get_sum(prior)->is_kronecker)
    return compute_kronecker_log_det(cx, get_sum(prior), weights, log_det, &(size_t){});
  return compute_banded_log_det(cx, prior, weights, log_det);
}

static vi_status compute_log_normaliser(vi_context *cx, const vi_prior *prior,
                                        const vi_hyperparameter_values *values, double *log_normaliser) {
  double log_det;
  VI_TRY(compute_log_det(cx, prior, values->weights, &log_det));
  *log_normaliser =
      (log_det - get_sum(prior)->reference_log_det - (double)prior->penalty.rank * log(2 * M_PI)) / 2;
  return VI_OK;
}

/* ---- The weights ---- */

static void add_weights(const vi_prior *prior, vi_interval precision_limits, vi_hyperparameter weight,
                        vi_hyperparameter_list *list) {
  static const char *const NAMES[VI_MAX_PENALTIES] = {"lambda(1)", "lambda(2)", "lambda(3)", "lambda(4)"};
  const penalty_sum *sum = get_sum(prior);
  for (size_t k = 0; k < sum->term_count; k++) {
    weight.name = NAMES[k];
    weight.slot = VI_SLOT(weights) + k * sizeof(double);
    weight.scale = 1 / sum->mean_squares[k];
    weight.min_start = weight.low = log(precision_limits.low);
    weight.max_start = weight.high = log(precision_limits.high * sum->conditions[k]);
    vi_add_hyperparameter(list, weight);
  }
}

static double get_typical_precision(const vi_prior *prior, const vi_hyperparameter_values *values) {
  const penalty_sum *sum = get_sum(prior);
  double log_sum = 0;
  for (size_t k = 0; k < sum->term_count; k++)
    log_sum += log(values->weights[k] * sum->mean_squares[k]);
  return exp(log_sum / (double)sum->term_count);
}

static double get_min_precision(const vi_prior *prior, const vi_hyperparameter_values *values) {
  const penalty_sum *sum = get_sum(prior);
  double min_precision = INFINITY;
  for (size_t k = 0; k < sum->term_count; k++)
    min_precision = fmin(min_precision, values->weights[k] * sum->mean_squares[k]);
  return min_precision;
}

static size_t get_row_end(const vi_prior *prior, size_t weight) { return get_sum(prior)->row_ends[weight]; }

static const vi_factor_ops FACTOR = {.traits = VI_EXACT_SITES | VI_LOG_CONCAVE,
                                     .compute_log_density = compute_log_density,
                                     .compute_gradient = compute_gradient,
                                     .update_vb_sites = update_vb_sites};

static const vi_prior_ops PRIOR = {.factor = &FACTOR,
                                   .precision_coefficient = 1,
                                   .precision_exponent = 1,
                                   .compute_log_normaliser = compute_log_normaliser,
                                   .get_min_precision = get_min_precision,
                                   .add_weights = add_weights,
                                   .get_typical_precision = get_typical_precision,
                                   .get_row_end = get_row_end};

/* ---- Construction ---- */

/* The spectrum of differences of order p along n points spans about (n / 1.5)^(2 p). */
static double estimate_condition(const vi_grid *grid, const vi_penalty_term *term, bool is_built_in) {
  double length = is_built_in ? 1 : (double)grid->size;
  for (size_t axis = 0; axis < grid->axis_count; axis++)
    if (acts_on_axis(term, axis))
      length = fmax(length, (double)grid->shape[axis]);
  const double order = is_built_in ? (double)term->order : 2;
  return fmin(fmax(pow(length / 1.5, 2 * order), 1), 1e10);
}

static vi_status stack_terms(vi_context *cx, vi_pool *pool, vi_differences differences, penalty_sum *sum,
                             vi_csr_matrix *stack) {
  VI_SCRATCH(scratch);
  vi_csr_matrix matrices[VI_MAX_PENALTIES];
  const size_t term_count = sum->term_count;
  size_t row_count = 0, entry_count = 0;
  for (size_t k = 0; k < term_count; k++) {
    const vi_penalty_term *term = &sum->terms[k];
    matrices[k] = term->matrix;
    differences.order = term->order;
    if (term->matrix.rows == 0)
      VI_TRY(vi_build_axis_differences(cx, &scratch, &differences, term->axis, &matrices[k]));
    const size_t size = matrices[k].row_start[matrices[k].rows];
    sum->mean_squares[k] = vi_dot(matrices[k].value, matrices[k].value, size) / (double)matrices[k].rows;
    if (!(sum->mean_squares[k] > 0))
      return VI_INPUT_ERROR(cx, "penalty %zu is zero on this grid, so its weight cannot be inferred", k + 1);
    sum->conditions[k] = estimate_condition(differences.grid, term, term->matrix.rows == 0);
    row_count += matrices[k].rows;
    entry_count += size;
    sum->row_ends[k] = row_count;
  }
  VI_TRY(vi_create_csr_matrix(cx, pool, row_count, differences.grid->size, entry_count, stack));
  for (size_t k = 0; k < term_count; k++)
    for (size_t row = 0; row < matrices[k].rows; row++) {
      for (size_t entry = matrices[k].row_start[row]; entry < matrices[k].row_start[row + 1]; entry++)
        vi_append_csr_entry(stack, matrices[k].column[entry],
                            matrices[k].value[entry] / sqrt(sum->mean_squares[k]));
      vi_finish_csr_row(stack);
    }
  return VI_OK;
}

/* True if the terms have common eigenvectors along each axis. First and second differences do unless an end
 * is free. One long line without Fourier modes is cheaper to factorise. */
static bool is_kronecker_sum(const penalty_sum *sum, vi_differences differences) {
  const vi_grid *grid = differences.grid;
  const bool has_free_end =
      differences.boundary_conditions[0] == VI_FREE || differences.boundary_conditions[1] == VI_FREE;
  size_t orders[VI_MAX_AXES] = {};
  for (const vi_penalty_term *term = sum->terms; term < sum->terms + sum->term_count; term++) {
    if (term->matrix.rows > 0 || grid->position)
      return false;
    differences.order = term->order;
    for (size_t axis = 0; axis < grid->axis_count; axis++) {
      if (!acts_on_axis(term, axis) || grid->shape[axis] == 1)
        continue;
      if (has_free_end && orders[axis] != 0 && orders[axis] != term->order)
        return false;
      if (grid->shape[axis] == grid->size && !vi_has_fourier_modes(&differences))
        return false;
      orders[axis] = term->order;
    }
  }
  return true;
}

/* The identity is assigned to the first axis. */
static vi_status prepare_kronecker_sum(vi_context *cx, vi_pool *pool, vi_differences differences,
                                       penalty_sum *sum) {
  const vi_grid *grid = differences.grid;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const size_t length = sum->shape[axis] = axis < grid->axis_count ? grid->shape[axis] : 1;
    for (size_t k = 0; k < sum->term_count; k++) {
      double *eigenvalues = sum->eigenvalues[k][axis] = VI_NEW(pool, double, length);
      VI_TRY(vi_check_allocation(cx, pool));
      differences.order = sum->terms[k].order;
      if (differences.order == 0 && axis == 0)
        vi_fill_matrix(vi_as_column(eigenvalues, length), 1);
      else if (acts_on_axis(&sum->terms[k], axis) && length > 1)
        VI_TRY(vi_compute_line_eigenvalues(cx, &differences, length, eigenvalues));
      const double squared_scale = vi_square(vi_get_axis_scale(&differences, axis));
      for (size_t i = 0; i < length; i++) /* Rounding can negate the smallest of a very long line. */
        eigenvalues[i] = squared_scale * fabs(eigenvalues[i]);
    }
  }
  return VI_OK;
}

static vi_status prepare_banded_factor(vi_context *cx, vi_pool *pool, bool is_implicit, vi_prior *prior,
                                       penalty_sum *sum) {
  const double cost = vi_estimate_penalty_factor_cost(&prior->matrix);
  if (is_implicit && cost > VI_MAX_PENALTY_SUM_FACTOR_COST)
    return VI_FAIL(cx, VI_ERROR_TOO_LARGE,
                   "these penalties on %zu unknowns need a banded factor of %.2g operations in each step, "
                   "above the limit of %.2g; use built-in --penalty terms, with --ends reflect if they mix "
                   "diff1 and diff2 on an axis",
                   prior->matrix.cols, cost, VI_MAX_PENALTY_SUM_FACTOR_COST);
  VI_TRY(vi_create_penalty_of_unknown_rank(cx, pool, &prior->matrix, &prior->penalty));
  const vi_penalty *penalty = &prior->penalty;
  sum->column_of_unknown = VI_NEW(pool, size_t, penalty->size);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t j = 0; j < penalty->size; j++)
    sum->column_of_unknown[j] = VI_OMITTED_COLUMN;
  for (size_t k = 0; k < penalty->rank; k++)
    sum->column_of_unknown[penalty->unknown_index[k]] = k;
  return VI_OK;
}

static vi_status compute_term_diagonal(vi_context *cx, const vi_operator *map, const vi_transform *basis,
                                       double *diagonal) {
  const stencil_term *term = map->state;
  if (term->differences.order == 0)
    vi_fill_matrix(vi_as_column(diagonal, basis->size), 1);
  else
    VI_TRY(vi_compute_stencil_diagonal(cx, &term->differences, term->axis, basis, diagonal));
  vi_scale_matrix(vi_as_column(diagonal, basis->size), 1 / term->mean_square);
  return VI_OK;
}

/* Describes the row blocks of the stacked L to the Krylov engine's preconditioner. */
static vi_status describe_terms(vi_context *cx, vi_pool *pool, vi_differences differences, vi_prior *prior) {
  static const vi_operator_ops STENCIL_OPS = {.compute_gram_eigenvalues = compute_term_diagonal};
  const penalty_sum *sum = get_sum(prior);
  vi_operator *maps = VI_NEW(pool, vi_operator, sum->term_count);
  stencil_term *stencils = VI_NEW(pool, stencil_term, sum->term_count);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t k = 0; k < sum->term_count; k++) {
    const vi_penalty_term *term = &sum->terms[k];
    const bool is_stencil = term->matrix.rows == 0 && !differences.grid->position;
    differences.order = term->order;
    stencils[k] =
        (stencil_term){.differences = differences, .axis = term->axis, .mean_square = sum->mean_squares[k]};
    maps[k] = (vi_operator){.ops = is_stencil ? &STENCIL_OPS : nullptr,
                            .rows = sum->row_ends[k] - (k > 0 ? sum->row_ends[k - 1] : 0),
                            .cols = prior->matrix.cols,
                            .state = &stencils[k]};
  }
  prior->terms = maps;
  prior->term_count = sum->term_count;
  return VI_OK;
}

vi_status vi_create_penalty_sum(vi_context *cx, vi_pool *pool, vi_differences differences,
                                const vi_penalty_term *terms, size_t term_count, bool is_implicit,
                                vi_prior *prior) {
  penalty_sum *sum = VI_NEW(pool, penalty_sum, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  for (; sum->term_count < term_count; sum->term_count++)
    sum->terms[sum->term_count] = terms[sum->term_count];
  *prior = (vi_prior){.name = "penalties", .ops = &PRIOR, .constants = sum};
  VI_TRY(stack_terms(cx, pool, differences, sum, &prior->matrix));
  prior->map = vi_make_sparse_operator(&prior->matrix);
  VI_TRY(describe_terms(cx, pool, differences, prior));
  double reference_weights[VI_MAX_PENALTIES] = {};
  for (size_t k = 0; k < term_count; k++)
    reference_weights[k] = 1 / sum->mean_squares[k];
  sum->is_kronecker = is_kronecker_sum(sum, differences);
  if (!sum->is_kronecker) {
    VI_TRY(prepare_banded_factor(cx, pool, is_implicit, prior, sum));
    return compute_banded_log_det(cx, prior, reference_weights, &sum->reference_log_det);
  }
  size_t rank;
  VI_TRY(prepare_kronecker_sum(cx, pool, differences, sum));
  VI_TRY(compute_kronecker_log_det(cx, sum, reference_weights, &sum->reference_log_det, &rank));
  if (!is_implicit)
    return vi_create_penalty_of_unknown_rank(cx, pool, &prior->matrix, &prior->penalty);
  return vi_guess_null_space(cx, pool, &prior->map, rank, (vi_share){.all = differences.grid->size},
                             &prior->penalty);
}
