#include "model/nonlinear/jacobian_operator.h"

typedef struct {
  vi_forward forward;
  atomic_size_t *evaluation_count;
  const double *x;
  const double *row_scale; /* 0 in an undefined row, and 1 / K for a logarithm */
} product_state;

static vi_status check_outcome(vi_context *cx, int outcome, const char *name) {
  if (outcome < VI_FORWARD_DONE)
    return VI_FAIL(cx, VI_CANCELLED, "the callback %s asked to stop", name);
  if (outcome != VI_FORWARD_DONE)
    return VI_INPUT_ERROR(cx, "the callback %s failed at a point where the model succeeded", name);
  return VI_OK;
}

static void scale_rows(const double *row_scale, vi_matrix in, vi_matrix out) {
  for (size_t k = 0; k < in.cols; k++)
    for (size_t i = 0; i < in.rows; i++)
      VI_AT(out, i, k) = row_scale[i] == 0 ? 0 : row_scale[i] * VI_AT(in, i, k);
}

static vi_status check_product(vi_context *cx, const product_state *state, vi_matrix product,
                               const char *name) {
  if (state->evaluation_count)
    atomic_fetch_add_explicit(state->evaluation_count, product.cols, memory_order_relaxed);
  if (!(vi_compute_max_abs(product) < VI_MAX_MODEL_VALUE))
    return VI_INPUT_ERROR(cx, "the callback %s gave a value that is not finite", name);
  return VI_OK;
}

/* The callbacks take contiguous vectors, which the workspace holds. */
static vi_status apply(vi_context *cx, const vi_operator *op, vi_matrix v, vi_matrix out, double *workspace) {
  const product_state *state = op->state;
  const vi_matrix input = vi_as_matrix(workspace, op->cols, v.cols);
  const vi_matrix product = vi_as_matrix(workspace + op->cols * v.cols, op->rows, v.cols);
  vi_copy_matrix(v, input);
  VI_TRY(check_outcome(
      cx, state->forward.jvp(state->forward.user, state->x, v.cols, input.values, product.values), "jvp"));
  scale_rows(state->row_scale, product, out);
  return check_product(cx, state, out, "jvp");
}

static vi_status add_adjoint_product(vi_context *cx, const vi_operator *op, double factor, vi_matrix w,
                                     vi_matrix out, double *workspace) {
  const product_state *state = op->state;
  const vi_matrix product = vi_as_matrix(workspace, op->cols, w.cols);
  const vi_matrix input = vi_as_matrix(workspace + op->cols * w.cols, op->rows, w.cols);
  scale_rows(state->row_scale, w, input);
  VI_TRY(check_outcome(
      cx, state->forward.vjp(state->forward.user, state->x, w.cols, input.values, product.values), "vjp"));
  vi_axpy(factor, product, out);
  return check_product(cx, state, product, "vjp");
}

static vi_status copy_sparse_jacobian(vi_context *cx, vi_pool *pool, const product_state *state,
                                      size_t row_count, vi_csr_matrix *copy) {
  const size_t size = state->forward.unknown_count;
  vi_sparse_matrix given = {};
  VI_TRY(check_outcome(cx, state->forward.sparse_jacobian(state->forward.user, state->x, &given),
                       "sparse_jacobian"));
  if (given.rows != row_count || given.cols != size || !given.starts)
    return VI_INPUT_ERROR(cx, "the sparse Jacobian is %zu by %zu, where %zu by %zu is needed", given.rows,
                          given.cols, row_count, size);
  for (size_t i = 0; i < row_count; i++)
    if (given.starts[0] != 0 || given.starts[i + 1] < given.starts[i])
      return VI_INPUT_ERROR(
          cx, "the starts of the sparse Jacobian's rows must rise from 0, but fail at row %zu", i + 1);
  VI_TRY(vi_create_csr_matrix(cx, pool, row_count, size, (size_t)given.starts[row_count], copy));
  for (size_t i = 0; i < row_count; i++) {
    for (int entry = given.starts[i]; state->row_scale[i] != 0 && entry < given.starts[i + 1]; entry++) {
      if ((size_t)given.columns[entry] >= size || !(fabs(given.values[entry]) < VI_MAX_MODEL_VALUE))
        return VI_INPUT_ERROR(cx, "row %zu of the sparse Jacobian has an invalid column index or value",
                              i + 1);
      vi_append_csr_entry(copy, (size_t)given.columns[entry], state->row_scale[i] * given.values[entry]);
    }
    vi_finish_csr_row(copy);
  }
  return VI_OK;
}

vi_status vi_create_jacobian_operator(vi_context *cx, vi_pool *pool, const vi_evaluator *evaluator,
                                      const double *x, const double *value, vi_operator *jacobian) {
  static const vi_operator_ops OPS = {.apply = apply, .add_adjoint_product = add_adjoint_product};
  const size_t size = evaluator->forward.unknown_count;
  product_state *state = VI_NEW(pool, product_state, 1);
  vi_csr_matrix *sparse = VI_NEW(pool, vi_csr_matrix, 1);
  double *row_scale = vi_allocate_doubles(pool, evaluator->rows);
  const double *point = vi_clone_matrix(pool, vi_as_column(x, size)).values;
  VI_TRY(vi_check_allocation(cx, pool));
  *state = (product_state){.forward = evaluator->forward,
                           .evaluation_count = evaluator->evaluation_count,
                           .x = point,
                           .row_scale = row_scale};
  for (size_t i = 0; i < evaluator->rows; i++) {
    const double scale = evaluator->is_logarithmic ? exp(-value[i]) : 1;
    row_scale[i] = isnan(value[i]) ? 0 : scale;
  }
  *jacobian = (vi_operator){.ops = &OPS,
                            .rows = evaluator->rows,
                            .cols = size,
                            .workspace_size = evaluator->rows + size,
                            .state = state};
  if (!evaluator->forward.sparse_jacobian)
    return VI_OK;
  VI_TRY(copy_sparse_jacobian(cx, pool, state, evaluator->rows, sparse));
  *jacobian = vi_make_sparse_operator(sparse);
  return VI_OK;
}

vi_status vi_apply_adjoint(vi_context *cx, const vi_operator *op, vi_matrix y, vi_matrix out) {
  VI_SCRATCH(scratch);
  double *workspace = vi_allocate_doubles(&scratch, op->workspace_size * y.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_fill_matrix(out, 0);
  return op->ops->add_adjoint_product(cx, op, 1, y, out, workspace);
}

vi_status vi_assemble_operator(vi_context *cx, vi_pool *pool, const vi_operator *op, vi_matrix *dense) {
  VI_SCRATCH(scratch);
  if (op->cols <= op->rows || vi_get_sparse_matrix(op))
    return vi_convert_operator_to_dense(cx, pool, op, dense);
  const vi_matrix identity = vi_allocate_matrix(&scratch, op->rows, op->rows);
  const vi_matrix transposed = vi_allocate_matrix(pool, op->cols, op->rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_set_identity(identity);
  *dense = vi_view_transpose(transposed);
  return vi_apply_adjoint(cx, op, identity, transposed);
}
