#include "operators.h"

#include <string.h>

static_assert(_Generic((PetscScalar)0, double: 1, default: 0), "PETSc must be built for real doubles");

/* Makes the two vectors use the caller's arrays, without copying. */
static PetscErrorCode wrap_arrays(Vec input, const double *input_values, Vec output, double *output_values) {
  const PetscErrorCode code = VecPlaceArray(input, input_values);
  return code ? code : VecPlaceArray(output, output_values);
}

static void unwrap_arrays(Vec input, Vec output) {
  VecResetArray(input);
  VecResetArray(output);
}

static PetscErrorCode multiply_vectors(vi_petsc_operator *op, bool is_adjoint, size_t count,
                                       const double *input_values, double *output_values) {
  Vec input = is_adjoint ? op->y : op->x;
  Vec output = is_adjoint ? op->x : op->y;
  const size_t input_size = is_adjoint ? op->callbacks.rows : op->callbacks.cols;
  const size_t output_size = is_adjoint ? op->callbacks.cols : op->callbacks.rows;
  auto multiply = is_adjoint ? MatMultTranspose : MatMult;
  for (size_t k = 0; k < count; k++) {
    PetscCall(wrap_arrays(input, input_values + k * input_size, output, output_values + k * output_size));
    const PetscErrorCode code =
        vi_check_all_ranks(op->scope) ? multiply(op->matrix, input, output) : PETSC_ERR_MPI;
    unwrap_arrays(input, output);
    PetscCall(code);
  }
  return 0;
}

static int apply_operator(void *op, size_t count, const double *x, double *y) {
  return multiply_vectors(op, false, count, x, y);
}

static int apply_adjoint(void *op, size_t count, const double *y, double *x) {
  return multiply_vectors(op, true, count, y, x);
}

static PetscErrorCode get_layout(Vec vector, vi_share *layout, size_t *local_size) {
  PetscInt first, end, global_size;
  PetscCall(VecGetOwnershipRange(vector, &first, &end));
  PetscCall(VecGetSize(vector, &global_size));
  *layout = (vi_share){.first = (size_t)first, .all = (size_t)global_size};
  *local_size = (size_t)(end - first);
  return 0;
}

PetscErrorCode vi_init_petsc_operator(vi_error_scope *scope, Mat matrix, vi_petsc_operator *op) {
  if (!matrix)
    return 0;
  *op = (vi_petsc_operator){.scope = scope,
                            .matrix = matrix,
                            .callbacks = {.apply = apply_operator, .adjoint = apply_adjoint, .user = op}};
  VI_TRY_COLLECTIVE(scope, MatCreateVecs(matrix, &op->x, &op->y));
  PetscCall(get_layout(op->x, &op->cols, &op->callbacks.cols));
  return get_layout(op->y, &op->rows, &op->callbacks.rows);
}

void vi_destroy_petsc_operator(vi_petsc_operator *op) {
  VecDestroy(&op->x);
  VecDestroy(&op->y);
}

PetscErrorCode vi_set_local_values(Vec vector, const double *values) {
  PetscInt local_size;
  double *entries;
  PetscCall(VecGetLocalSize(vector, &local_size));
  PetscCall(VecGetArrayWrite(vector, &entries));
  if (local_size > 0)
    memcpy(entries, values, (size_t)local_size * sizeof *entries);
  return VecRestoreArrayWrite(vector, &entries);
}

/* The temporaries of one A' W A. The caller destroys them, so that an early return leaks nothing. */
typedef struct {
  Mat weighted, product;
} normal_workspace;

/* sum += A' W A, for the operator's matrix A and the diagonal W of `weights`. */
static PetscErrorCode add_normal_matrix(const vi_petsc_operator *op, vi_weights weights,
                                        normal_workspace *workspace, Mat sum) {
  PetscCall(weights.each ? vi_set_local_values(op->y, weights.each) : VecSet(op->y, 1));
  VI_TRY_COLLECTIVE(op->scope, MatConvert(op->matrix, MATAIJ, MAT_INITIAL_MATRIX, &workspace->weighted));
  VI_TRY_COLLECTIVE(op->scope, MatDiagonalScale(workspace->weighted, op->y, nullptr));
  VI_TRY_COLLECTIVE(op->scope, MatTransposeMatMult(op->matrix, workspace->weighted, MAT_INITIAL_MATRIX,
                                                   PETSC_DEFAULT, &workspace->product));
  VI_TRY_COLLECTIVE(op->scope, MatAXPY(sum, weights.all, workspace->product, DIFFERENT_NONZERO_PATTERN));
  return 0;
}

static bool is_aij(Mat matrix) {
  PetscBool matches = PETSC_FALSE;
  return matrix && !PetscObjectTypeCompareAny((PetscObject)matrix, &matches, MATSEQAIJ, MATMPIAIJ, "") &&
         matches;
}

static double get_row_weight(vi_weights weights, PetscInt row) {
  return weights.all * (weights.each ? weights.each[row] : 1);
}

/* Assembles an approximation of H' W H + L' W L + W, and sets the PC up on it. The prior's term is exact. The
 * other two are exact with -varinv_pc_exact, and are otherwise replaced by `diagonal`. */
static PetscErrorCode set_up_preconditioner(const vi_petsc_preconditioner *preconditioner,
                                            const vi_weights *weights, const double *diagonal,
                                            normal_workspace *workspaces, Mat *matrix) {
  const vi_petsc_operator *h = preconditioner->h, *l = preconditioner->l;
  vi_error_scope *scope = h->scope;
  const PetscInt local_size = (PetscInt)h->callbacks.cols;
  double *entries;
  PetscCall(VecGetArrayWrite(preconditioner->output, &entries));
  for (PetscInt j = 0; j < local_size; j++) {
    entries[j] = preconditioner->is_exact ? get_row_weight(weights[VI_OWN_ROWS], j) : diagonal[j];
    if (!l->matrix) /* L is the identity. */
      entries[j] += get_row_weight(weights[VI_PRIOR_ROWS], j);
  }
  PetscCall(VecRestoreArrayWrite(preconditioner->output, &entries));
  VI_TRY_COLLECTIVE(scope, MatCreateAIJ(scope->comm, local_size, local_size, PETSC_DETERMINE, PETSC_DETERMINE,
                                        1, nullptr, 0, nullptr, matrix));
  VI_TRY_COLLECTIVE(scope, MatDiagonalSet(*matrix, preconditioner->output, INSERT_VALUES));
  if (l->matrix)
    PetscCall(add_normal_matrix(l, weights[VI_PRIOR_ROWS], &workspaces[0], *matrix));
  if (preconditioner->is_exact)
    PetscCall(add_normal_matrix(h, weights[VI_DATA_ROWS], &workspaces[1], *matrix));
  PetscCall(MatSetOption(*matrix, MAT_SYMMETRIC, PETSC_TRUE));
  VI_TRY_COLLECTIVE(scope, PCReset(preconditioner->pc));
  VI_TRY_COLLECTIVE(scope, PCSetOperators(preconditioner->pc, *matrix, *matrix));
  VI_TRY_COLLECTIVE(scope, PCSetFromOptions(preconditioner->pc));
  VI_TRY_COLLECTIVE(scope, PCSetUp(preconditioner->pc));
  return 0;
}

static int update_preconditioner(void *user, const vi_weights *weights, const double *diagonal) {
  Mat matrix = nullptr;
  normal_workspace workspaces[2] = {};
  const PetscErrorCode code = set_up_preconditioner(user, weights, diagonal, workspaces, &matrix);
  MatDestroy(&matrix); /* The PC holds its own reference. */
  for (size_t k = 0; k < 2; k++) {
    MatDestroy(&workspaces[k].weighted);
    MatDestroy(&workspaces[k].product);
  }
  return code;
}

static int apply_preconditioner(void *user, const double *input_values, double *output_values) {
  const vi_petsc_preconditioner *preconditioner = user;
  Vec input = preconditioner->h->x, output = preconditioner->output;
  PetscCall(wrap_arrays(input, input_values, output, output_values));
  const PetscErrorCode code = vi_check_all_ranks(preconditioner->h->scope)
                                  ? PCApply(preconditioner->pc, input, output)
                                  : PETSC_ERR_MPI;
  unwrap_arrays(input, output);
  return code;
}

PetscErrorCode vi_init_petsc_preconditioner(vi_petsc_operator *h, vi_petsc_operator *l,
                                            vi_petsc_preconditioner *preconditioner) {
  PetscBool has_type;
  *preconditioner = (vi_petsc_preconditioner){.h = h, .l = l};
  PetscCall(PetscOptionsHasName(nullptr, "varinv_", "-pc_type", &has_type));
  PetscCall(PetscOptionsGetBool(nullptr, "varinv_", "-pc_exact", &preconditioner->is_exact, nullptr));
  PetscCheck(has_type || !preconditioner->is_exact, PETSC_COMM_SELF, PETSC_ERR_ARG_WRONG,
             "-varinv_pc_exact needs -varinv_pc_type");
  if (!has_type)
    return 0;
  PetscCheck(!l->matrix || is_aij(l->matrix), PETSC_COMM_SELF, PETSC_ERR_ARG_WRONG,
             "-varinv_pc_type needs L as an AIJ matrix");
  PetscCheck(!preconditioner->is_exact || is_aij(h->matrix), PETSC_COMM_SELF, PETSC_ERR_ARG_WRONG,
             "-varinv_pc_exact needs H as an AIJ matrix");
  VI_TRY_COLLECTIVE(h->scope, VecDuplicate(h->x, &preconditioner->output));
  VI_TRY_COLLECTIVE(h->scope, PCCreate(h->scope->comm, &preconditioner->pc));
  preconditioner->callbacks = (vi_preconditioner){
      .update = update_preconditioner, .apply = apply_preconditioner, .user = preconditioner};
  return PCSetOptionsPrefix(preconditioner->pc, "varinv_");
}

void vi_destroy_petsc_preconditioner(vi_petsc_preconditioner *preconditioner) {
  PCDestroy(&preconditioner->pc);
  VecDestroy(&preconditioner->output);
}
