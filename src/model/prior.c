#include "model/prior.h"

#include "base/factorisation.h"
#include "base/policy.h"
#include "base/text.h"
#include "model/stencil.h"
#include "stats/random.h"
#include <math.h>

static const vi_named_prior PRIORS[] = {{"identity", 0},
                                        {"diff1", 1},
                                        {"diff2", 2},
                                        {"tv", 1, &vi_laplace_prior},
                                        {"sparse", 0, &vi_laplace_prior},
                                        {"none", -1}};

const vi_named_prior *vi_get_named_prior(size_t index) {
  return index < VI_COUNT(PRIORS) ? &PRIORS[index] : nullptr;
}

const vi_named_prior *vi_find_prior(const char *name) {
  for (size_t i = 0; i < VI_COUNT(PRIORS); i++)
    if (vi_equals_ignoring_case(PRIORS[i].name, name))
      return &PRIORS[i];
  return nullptr;
}

static vi_status build_operator(vi_context *cx, vi_pool *pool, vi_differences differences, vi_prior *prior) {
  vi_differences *stored = VI_NEW(pool, vi_differences, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *stored = differences;
  prior->differences = stored;
  prior->map = vi_make_identity_operator(stored->grid->size);
  if (stored->order == 0)
    return VI_OK;
  if (stored->grid->position)
    VI_TRY(vi_build_difference_matrix(cx, pool, stored, &prior->matrix));
  prior->map =
      stored->grid->position ? vi_make_sparse_operator(&prior->matrix) : vi_make_stencil_operator(stored);
  return vi_build_difference_null_space(cx, pool, stored, &prior->penalty);
}

static vi_status build_factor(vi_context *cx, vi_pool *pool, const vi_differences *differences,
                              bool needs_matrix, vi_prior *prior) {
  if (needs_matrix)
    VI_TRY(vi_build_difference_matrix(cx, pool, differences, &prior->matrix));
  if (differences->order == 0 && !vi_has_fixed_end(differences))
    return VI_OK;
  return vi_build_difference_penalty(cx, pool, differences, &prior->penalty);
}

vi_status vi_create_named_prior(vi_context *cx, vi_pool *pool, const vi_named_prior *entry,
                                vi_differences differences, vi_prior_form form, vi_prior *prior) {
  const size_t size = differences.grid->size;
  *prior =
      (vi_prior){.name = entry->name,
                 .penalty = entry->order == 0 ? vi_make_identity_penalty(size) : vi_make_zero_penalty(size)};
  if (entry->order < 0)
    return VI_OK;
  differences.order = (size_t)entry->order;
  differences.ignores_spacing = entry->ops == &vi_laplace_prior;
  if (form == VI_OPERATOR_ONLY)
    VI_TRY(build_operator(cx, pool, differences, prior));
  else
    VI_TRY(build_factor(cx, pool, &differences, form == VI_FACTOR_AND_MATRIX || entry->ops, prior));
  const bool has_rows = prior->penalty.rank > 0 || cx->allreduce;
  prior->ops = has_rows ? entry->ops : nullptr;
  return VI_OK;
}

vi_status vi_create_matrix_prior(vi_context *cx, vi_pool *pool, const vi_operator *map, vi_prior *prior) {
  VI_SCRATCH(scratch);
  prior->name = "matrix";
  if (map->ops->to_sparse) {
    VI_TRY(map->ops->to_sparse(cx, pool, map, &prior->matrix));
  } else {
    vi_matrix dense;
    VI_TRY(vi_convert_operator_to_dense(cx, &scratch, map, &dense));
    VI_TRY(vi_convert_dense_to_csr(cx, pool, dense, &prior->matrix));
  }
  return vi_create_penalty_of_unknown_rank(cx, pool, &prior->matrix, &prior->penalty);
}

/* A matrix with far fewer rows than columns has a null space that is itself expensive to find. */
double vi_estimate_penalty_factor_cost(const vi_csr_matrix *matrix) {
  double bandwidth = (double)matrix->cols - (double)matrix->rows;
  for (size_t i = 0; i < matrix->rows; i++)
    for (size_t entry = matrix->row_start[i]; entry < matrix->row_start[i + 1]; entry++)
      bandwidth = fmax(bandwidth, fabs((double)matrix->column[entry] - matrix->column[matrix->row_start[i]]));
  return (double)vi_max(matrix->rows, matrix->cols) * bandwidth * bandwidth;
}

static bool is_cheap_to_factor(const vi_csr_matrix *matrix) {
  return vi_estimate_penalty_factor_cost(matrix) < VI_MAX_PENALTY_FACTOR_COST &&
         matrix->rows + 50 > matrix->cols;
}

static vi_status compute_penalty(vi_context *cx, const vi_operator *map, vi_matrix x, double *penalty) {
  VI_SCRATCH(scratch);
  const vi_matrix image = vi_allocate_matrix(&scratch, map->rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_apply_operator(cx, map, x, image));
  *penalty = vi_allreduce_dot(cx, image.values, image.values, image.rows);
  return VI_OK;
}

vi_status vi_guess_null_space(vi_context *cx, vi_pool *pool, const vi_operator *map, size_t row_count,
                              vi_share unknowns, vi_penalty *penalty) {
  const vi_matrix x = vi_allocate_matrix(pool, map->cols, 1);
  double random_penalty, constant_penalty;
  VI_TRY(vi_check_allocation(cx, pool));
  vi_draw_rademacher((vi_random){.seed = 3, .family = VI_STREAM_SKETCH}, unknowns.first, x.values, x.rows);
  VI_TRY(compute_penalty(cx, map, x, &random_penalty));
  vi_fill_matrix(x, 1);
  VI_TRY(compute_penalty(cx, map, x, &constant_penalty));
  const size_t known_nullity = constant_penalty <= 1e-12 * random_penalty;
  const size_t rank = random_penalty > 0 ? vi_min(row_count, unknowns.all - known_nullity) : 0;
  *penalty = (vi_penalty){.size = unknowns.all,
                          .rank = rank,
                          .nullity = unknowns.all - rank,
                          .null_basis = vi_view_columns(x, 0, known_nullity),
                          .log_det = NAN};
  return VI_OK;
}

vi_status vi_create_implicit_prior(vi_context *cx, vi_pool *pool, const vi_operator *map, size_t row_count,
                                   vi_share unknowns, vi_prior *prior) {
  *prior = (vi_prior){.name = "matrix", .map = *map};
  if (map->ops->to_sparse) {
    VI_TRY(map->ops->to_sparse(cx, pool, map, &prior->matrix));
    if (is_cheap_to_factor(&prior->matrix))
      return vi_create_penalty_of_unknown_rank(cx, pool, &prior->matrix, &prior->penalty);
  }
  return vi_guess_null_space(cx, pool, map, row_count, unknowns, &prior->penalty);
}

vi_status vi_apply_cell_weights(vi_context *cx, vi_pool *pool, const double *weights, bool is_implicit,
                                vi_prior *prior) {
  const vi_prior original = *prior;
  if (original.penalty.rank == 0)
    return VI_INPUT_ERROR(cx, "--cell-weights needs a prior, but nothing is penalised");
  if (vi_has_several_weights(prior))
    return VI_INPUT_ERROR(cx, "--cell-weights does not go with several penalties; scale their matrices");
  for (size_t j = 0; original.penalty.is_fixed && j < original.penalty.size; j++)
    if (original.penalty.is_fixed[j])
      return VI_INPUT_ERROR(cx, "--cell-weights cannot hold an end of the grid at zero; give --ends free");
  if (is_implicit && !original.map.ops->to_sparse)
    return VI_INPUT_ERROR(cx, "--cell-weights needs the entries of L, which callbacks do not give");
  vi_csr_matrix *matrix = VI_NEW(pool, vi_csr_matrix, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *matrix = original.matrix;
  if (is_implicit)
    VI_TRY(original.map.ops->to_sparse(cx, pool, &original.map, matrix));
  const size_t entry_count = matrix->row_start[matrix->rows];
  matrix->value = vi_clone_matrix(pool, vi_as_column(matrix->value, entry_count)).values;
  const vi_matrix null_basis = vi_clone_matrix(pool, original.penalty.null_basis);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t entry = 0; entry < entry_count; entry++)
    matrix->value[entry] *= weights[matrix->column[entry]];
  prior->matrix = *matrix;
  prior->map = vi_make_sparse_operator(matrix);
  prior->differences = nullptr;
  if (!is_implicit)
    return vi_create_penalty_of_unknown_rank(cx, pool, matrix, &prior->penalty);
  for (size_t k = 0; k < null_basis.cols; k++)
    for (size_t j = 0; j < null_basis.rows; j++)
      VI_AT(null_basis, j, k) /= weights[j];
  prior->penalty = (vi_penalty){.size = matrix->cols,
                                .rank = original.penalty.rank,
                                .nullity = original.penalty.nullity,
                                .null_basis = null_basis,
                                .log_det = NAN};
  return vi_orthonormalise(cx, null_basis, (vi_matrix){});
}
