/* Turns the --penalty options into a prior. */
#include "api/builder.h"

#include "model/prior/penalty_sum.h"
#include <limits.h>
#include <stdio.h>
#include <string.h>

vi_status vi_add_penalty(vi_problem *problem, vi_array dense, vi_sparse_matrix sparse, vi_error *error) {
  vi_context cx = {.error = error};
  if (!dense.values == !sparse.starts)
    return VI_INPUT_ERROR(&cx, "vi_add_penalty takes exactly one of the matrices dense and sparse");
  if (dense.values)
    VI_TRY(vi_check_extent(&cx, dense, "the penalty's matrix"));
  else if (vi_min(sparse.rows, sparse.cols) == 0 || vi_max(sparse.rows, sparse.cols) > INT_MAX)
    return VI_INPUT_ERROR(&cx, "the penalty's matrix is %zu by %zu, but each extent must be from 1 to %d",
                          sparse.rows, sparse.cols, INT_MAX);
  vi_text_list *texts = &problem->options.penalties;
  const size_t index = texts->count;
  VI_TRY(vi_set(problem, "penalty", "matrix", error));
  texts->items[index] = nullptr;
  problem->penalty_matrices[index] = (vi_penalty_matrix){.dense = dense, .sparse = sparse};
  return VI_OK;
}

bool vi_is_built_in_penalty(const char *text) {
  char name[16];
  snprintf(name, sizeof name, "%.*s", (int)strcspn(text, ":"), text);
  return vi_find_choice(VI_PENALTY_NAMES, name) >= 0;
}

static vi_status parse_term(vi_context *cx, const vi_builder *builder, const char *text,
                            vi_penalty_term *term) {
  const vi_string_list words = vi_split_string(builder->pool, text, ':');
  VI_TRY(vi_check_allocation(cx, builder->pool));
  const int order = vi_find_choice(VI_PENALTY_NAMES, words.items[0]);
  if (order < 0 || words.count > (order > 0 ? 2 : 1))
    return VI_INPUT_ERROR(cx, "--penalty takes identity, diff1[:AXIS], diff2[:AXIS] or a matrix, not '%s'",
                          text);
  *term = (vi_penalty_term){.order = (size_t)order, .axis = VI_MAX_AXES};
  if (words.count == 1)
    return VI_OK;
  const size_t axis_count = builder->model->grid.axis_count;
  double axis;
  if (!vi_parse_number(words.items[1], &axis) || axis != floor(axis) || axis < 1 || axis > (double)axis_count)
    return VI_INPUT_ERROR(cx, "--penalty %s: axes count from 1, and the unknowns have %zu%s", text,
                          axis_count, axis_count == 1 ? "; --shape gives them more" : "");
  term->axis = (size_t)axis - 1;
  return VI_OK;
}

static vi_status take_matrix_term(vi_context *cx, const vi_builder *builder, size_t index,
                                  vi_penalty_term *term) {
  const vi_penalty_matrix *given = &builder->problem->penalty_matrices[index];
  const char *name = vi_format_string(builder->pool, "the matrix of penalty %zu", index + 1);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  const size_t column_count = given->dense.values ? given->dense.cols : given->sparse.cols;
  if (column_count != builder->model->grid.size)
    return VI_INPUT_ERROR(cx, "%s has %zu columns, but needs %zu", name, column_count,
                          builder->model->grid.size);
  *term = (vi_penalty_term){};
  if (given->dense.values) {
    vi_matrix dense;
    VI_TRY(vi_validate_matrix(cx, builder->pool, given->dense, name, 0, 0, &dense));
    return vi_convert_dense_to_csr(cx, builder->pool, dense, &term->matrix);
  }
  vi_operator map;
  VI_TRY(vi_wrap_sparse_matrix(cx, builder->pool, given->sparse, name, &map));
  term->matrix = *vi_get_sparse_matrix(&map);
  return VI_OK;
}

/* One penalty has one weight, so it is the conjugate prior of its matrix. */
static vi_status build_single_penalty(vi_context *cx, const vi_builder *builder, vi_differences differences,
                                      const vi_penalty_term *term, vi_prior_form form) {
  vi_prior *prior = &builder->model->prior;
  if (term->matrix.rows == 0 && (term->axis == VI_MAX_AXES || differences.grid->axis_count == 1)) {
    static const char *const NAMES[] = {"identity", "diff1", "diff2"};
    return vi_create_named_prior(cx, builder->pool, vi_find_prior(NAMES[term->order]), differences, form,
                                 prior);
  }
  vi_csr_matrix *matrix = VI_NEW(builder->pool, vi_csr_matrix, 1);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  *matrix = term->matrix;
  differences.order = term->order;
  if (matrix->rows == 0)
    VI_TRY(vi_build_axis_differences(cx, builder->pool, &differences, term->axis, matrix));
  const vi_operator map = vi_make_sparse_operator(matrix);
  if (form != VI_OPERATOR_ONLY)
    return vi_create_matrix_prior(cx, builder->pool, &map, prior);
  size_t max_rank = matrix->rows;
  if (term->matrix.rows == 0) { /* Periodic and reflected differences have more rows than their rank. */
    const size_t line_count = matrix->cols / differences.grid->shape[term->axis];
    max_rank = matrix->cols - line_count * vi_get_axis_nullity(&differences, term->axis);
  }
  return vi_create_implicit_prior(cx, builder->pool, &map, max_rank, (vi_share){.all = matrix->cols}, prior);
}

vi_status vi_build_penalties(vi_context *cx, const vi_builder *builder, vi_prior_form form) {
  const vi_text_list *texts = &builder->options->penalties;
  vi_penalty_term terms[VI_MAX_PENALTIES] = {};
  const vi_differences differences = builder->differences;
  for (size_t k = 0; k < texts->count; k++) {
    const vi_penalty_matrix *matrix = &builder->problem->penalty_matrices[k];
    VI_TRY(matrix->dense.values || matrix->sparse.starts
               ? take_matrix_term(cx, builder, k, &terms[k])
               : parse_term(cx, builder, texts->items[k], &terms[k]));
  }
  if (texts->count == 1)
    return build_single_penalty(cx, builder, differences, terms, form);
  if (builder->model->nonlinear && !builder->is_implicit)
    return VI_INPUT_ERROR(cx, "a nonlinear model takes one --penalty, not %zu", texts->count);
  if (vi_has_fixed_end(&differences))
    return VI_INPUT_ERROR(cx, "several penalties cannot hold an end of the grid at zero; give --ends free");
  return vi_create_penalty_sum(cx, builder->pool, differences, terms, texts->count, form == VI_OPERATOR_ONLY,
                               &builder->model->prior);
}
