/* The identity, dense, sparse and callback implementations of the linear operator interface. */
#include "operator/linear_operator.h"

#include "base/simd.h"

static vi_status apply_identity(vi_context *, const vi_operator *, vi_matrix x, vi_matrix out, double *) {
  vi_copy_matrix(x, out);
  return VI_OK;
}

static vi_status add_identity_adjoint(vi_context *, const vi_operator *, double factor, vi_matrix y,
                                      vi_matrix out, double *) {
  for (size_t j = 0; j < y.cols; j++) {
    const double *source = vi_get_column(y, j);
    double *destination = vi_get_column(out, j);
    VI_FOR_EACH(i, y.rows, destination[i] += factor * source[i]);
  }
  return VI_OK;
}

static vi_status convert_identity_to_csr(vi_context *cx, vi_pool *pool, const vi_operator *op,
                                         vi_csr_matrix *matrix) {
  VI_TRY(vi_create_csr_matrix(cx, pool, op->rows, op->cols, op->rows, matrix));
  for (size_t i = 0; i < op->rows; i++) {
    vi_append_csr_entry(matrix, i, 1);
    vi_finish_csr_row(matrix);
  }
  return VI_OK;
}

static vi_status compute_identity_eigenvalues(vi_context *, const vi_operator *,
                                              const vi_transform *transform, double *eigenvalues) {
  vi_fill_matrix(vi_as_column(eigenvalues, transform->size), 1);
  return VI_OK;
}

vi_operator vi_make_identity_operator(size_t size) {
  static const vi_operator_ops OPS = {.apply = apply_identity,
                                      .add_adjoint_product = add_identity_adjoint,
                                      .to_sparse = convert_identity_to_csr,
                                      .compute_gram_eigenvalues = compute_identity_eigenvalues};
  return (vi_operator){.ops = &OPS, .rows = size, .cols = size};
}

static vi_status apply_dense(vi_context *, const vi_operator *op, vi_matrix x, vi_matrix out, double *) {
  vi_gemm(1, *(const vi_matrix *)op->state, x, 0, out);
  return VI_OK;
}

static vi_status add_dense_adjoint(vi_context *, const vi_operator *op, double factor, vi_matrix y,
                                   vi_matrix out, double *) {
  vi_gemm(factor, vi_view_transpose(*(const vi_matrix *)op->state), y, 1, out);
  return VI_OK;
}

static vi_status convert_dense_to_csr(vi_context *cx, vi_pool *pool, const vi_operator *op,
                                      vi_csr_matrix *matrix) {
  return vi_convert_dense_to_csr(cx, pool, *(const vi_matrix *)op->state, matrix);
}

vi_operator vi_make_dense_operator(const vi_matrix *matrix) {
  static const vi_operator_ops OPS = {
      .apply = apply_dense, .add_adjoint_product = add_dense_adjoint, .to_sparse = convert_dense_to_csr};
  return (vi_operator){.ops = &OPS, .rows = matrix->rows, .cols = matrix->cols, .state = matrix};
}

static vi_status apply_sparse(vi_context *, const vi_operator *op, vi_matrix x, vi_matrix out, double *) {
  vi_apply_csr(op->state, x, out);
  return VI_OK;
}

static vi_status add_sparse_adjoint(vi_context *, const vi_operator *op, double factor, vi_matrix y,
                                    vi_matrix out, double *workspace) {
  vi_add_csr_adjoint_product(op->state, factor, y, out, workspace);
  return VI_OK;
}

static vi_status view_sparse_as_csr(vi_context *, vi_pool *, const vi_operator *op, vi_csr_matrix *matrix) {
  *matrix = *(const vi_csr_matrix *)op->state;
  return VI_OK;
}

static const vi_operator_ops SPARSE_OPS = {
    .apply = apply_sparse, .add_adjoint_product = add_sparse_adjoint, .to_sparse = view_sparse_as_csr};

vi_operator vi_make_sparse_operator(const vi_csr_matrix *matrix) {
  return (vi_operator){.ops = &SPARSE_OPS,
                       .rows = matrix->rows,
                       .cols = matrix->cols,
                       .workspace_size = vi_get_csr_workspace_size(matrix),
                       .state = matrix};
}

const vi_csr_matrix *vi_get_sparse_matrix(const vi_operator *op) {
  return op->ops == &SPARSE_OPS ? op->state : nullptr;
}

/* A callback takes contiguous columns, so strided matrices are passed one column at a time. */
static vi_status invoke_callback(vi_context *cx, const vi_operator *op, bool is_adjoint, vi_matrix in,
                                 vi_matrix out) {
  const vi_linear_operator *callbacks = op->state;
  auto const callback = is_adjoint ? callbacks->adjoint : callbacks->apply;
  const bool is_contiguous = in.col_stride == in.rows && out.col_stride == out.rows;
  const size_t column_count = is_contiguous ? in.cols : 1;
  for (size_t j = 0; j < in.cols; j += column_count)
    if (callback(callbacks->user, column_count, vi_get_column(in, j), vi_get_column(out, j)) != 0)
      return VI_FAIL(cx, VI_CANCELLED, "the operator's %s callback failed",
                     is_adjoint ? "adjoint" : "forward");
  return VI_OK;
}

static vi_status apply_callback(vi_context *cx, const vi_operator *op, vi_matrix x, vi_matrix out, double *) {
  return invoke_callback(cx, op, false, x, out);
}

static vi_status add_callback_adjoint(vi_context *cx, const vi_operator *op, double factor, vi_matrix y,
                                      vi_matrix out, double *workspace) {
  const vi_matrix product = vi_as_matrix(workspace, op->cols, y.cols);
  VI_TRY(invoke_callback(cx, op, true, y, product));
  return add_identity_adjoint(cx, op, factor, product, out, nullptr);
}

vi_operator vi_make_callback_operator(const vi_linear_operator *callbacks) {
  static const vi_operator_ops OPS = {.apply = apply_callback, .add_adjoint_product = add_callback_adjoint};
  return (vi_operator){.ops = &OPS,
                       .rows = callbacks->rows,
                       .cols = callbacks->cols,
                       .workspace_size = callbacks->cols,
                       .state = callbacks};
}

vi_status vi_apply_operator(vi_context *cx, const vi_operator *op, vi_matrix x, vi_matrix out) {
  VI_SCRATCH(scratch);
  double *workspace = vi_allocate_doubles(&scratch, op->workspace_size * x.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  return op->ops->apply(cx, op, x, out, workspace);
}

/* Unless the operator is a sparse matrix, it is applied to panels of the identity. */
vi_status vi_convert_operator_to_dense(vi_context *cx, vi_pool *pool, const vi_operator *op,
                                       vi_matrix *dense) {
  constexpr int PANEL_WIDTH = 32;
  VI_SCRATCH(scratch);
  VI_TRY(vi_require_memory(cx, (double)op->rows * (double)op->cols, "H as a dense matrix"));
  *dense = vi_allocate_zero_matrix(pool, op->rows, op->cols);
  VI_TRY(vi_check_allocation(cx, pool));
  const vi_csr_matrix *sparse = vi_get_sparse_matrix(op);
  if (sparse) {
    for (size_t i = 0; i < op->rows; i++)
      for (size_t entry = sparse->row_start[i]; entry < sparse->row_start[i + 1]; entry++)
        VI_AT(*dense, i, sparse->column[entry]) += sparse->value[entry];
    return VI_OK;
  }
  const vi_matrix unit_vectors = vi_allocate_matrix(&scratch, op->cols, vi_min(op->cols, PANEL_WIDTH));
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t first = 0; first < op->cols; first += unit_vectors.cols) {
    const vi_matrix panel = vi_view_panel(*dense, first, unit_vectors.cols);
    vi_fill_matrix(unit_vectors, 0);
    vi_set_identity(vi_view_rows(unit_vectors, first, panel.cols));
    VI_TRY(vi_apply_operator(cx, op, vi_view_columns(unit_vectors, 0, panel.cols), panel));
  }
  return VI_OK;
}
