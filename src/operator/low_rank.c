#include "operator/low_rank.h"

/* out = factor * outer * inner' * x + beta * out. */
static void multiply(vi_matrix outer, vi_matrix inner, double factor, vi_matrix x, double beta, vi_matrix out,
                     double *workspace) {
  const vi_matrix coefficients = vi_as_matrix(workspace, inner.cols, x.cols);
  if (inner.cols > 0) {
    vi_gemm(1, vi_view_transpose(inner), x, 0, coefficients);
    vi_gemm(factor, outer, coefficients, beta, out);
  } else if (beta == 0) {
    vi_fill_matrix(out, 0);
  }
}

static vi_status apply(vi_context *, const vi_operator *op, vi_matrix x, vi_matrix out, double *workspace) {
  const vi_low_rank_matrix *matrix = op->state;
  multiply(matrix->left, matrix->right, 1, x, 0, out, workspace);
  return VI_OK;
}

static vi_status add_adjoint_product(vi_context *, const vi_operator *op, double factor, vi_matrix y,
                                     vi_matrix out, double *workspace) {
  const vi_low_rank_matrix *matrix = op->state;
  multiply(matrix->right, matrix->left, factor, y, 1, out, workspace);
  return VI_OK;
}

vi_operator vi_make_low_rank_operator(const vi_low_rank_matrix *matrix) {
  static const vi_operator_ops OPS = {.apply = apply, .add_adjoint_product = add_adjoint_product};
  return (vi_operator){.ops = &OPS,
                       .rows = matrix->left.rows,
                       .cols = matrix->right.rows,
                       .workspace_size = matrix->left.cols,
                       .state = matrix};
}
