/* The distributed first-difference matrix: a row x[j + stride] - x[j] for each unknown j and each axis. A
 * rank owns the rows of its own unknowns j. */
#include "collective_error.h"

/* Counts this rank's rows, which is for the unknowns in [first, end). Unless L is nullptr it also inserts
 * them, from row `*row` on. `*row` advances by their number. */
static PetscErrorCode visit_rows(PetscInt first, PetscInt end, size_t axes, const size_t *shape, Mat L,
                                 PetscInt *row) {
  static const double STENCIL[] = {-1, 1};
  for (PetscInt j = first; j < end; j++)
    for (size_t axis = axes, stride = 1; axis-- > 0; stride *= shape[axis]) {
      const size_t index_on_axis = (size_t)j / stride % shape[axis];
      if (index_on_axis + 1 == shape[axis])
        continue;
      const PetscInt columns[] = {j, j + (PetscInt)stride};
      if (L)
        PetscCall(MatSetValues(L, 1, row, 2, columns, STENCIL, INSERT_VALUES));
      ++*row;
    }
  return 0;
}

static PetscErrorCode assemble_differences(vi_error_scope *scope, Mat H, size_t axes, const size_t *shape,
                                           Mat *L) {
  PetscInt first, end, row, local_row_count = 0;
  PetscCall(MatGetOwnershipRangeColumn(H, &first, &end));
  PetscCall(visit_rows(first, end, axes, shape, nullptr, &local_row_count));
  VI_TRY_COLLECTIVE(scope, MatCreateAIJ(scope->comm, local_row_count, end - first, PETSC_DETERMINE,
                                        PETSC_DETERMINE, 2, nullptr, 1, nullptr, L));
  PetscCall(MatGetOwnershipRange(*L, &row, nullptr));
  PetscCall(visit_rows(first, end, axes, shape, *L, &row));
  VI_TRY_COLLECTIVE(scope, MatAssemblyBegin(*L, MAT_FINAL_ASSEMBLY));
  return MatAssemblyEnd(*L, MAT_FINAL_ASSEMBLY);
}

vi_status vi_petsc_differences(Mat H, size_t axes, const size_t *shape, Mat *L, vi_error *error) {
  vi_error ignored_error;
  if (!error)
    error = &ignored_error;
  *L = nullptr;
  double point_count = 1;
  for (size_t axis = 0; axis < axes; axis++)
    point_count *= (double)shape[axis];
  PetscInt cols = 0;
  MatGetSize(H, nullptr, &cols);
  if (point_count != (double)cols)
    return vi_set_petsc_error(error, VI_ERROR_INPUT,
                              "the shape has %.0f points, but H has %" PetscInt_FMT " columns", point_count,
                              cols);
  vi_error_scope scope;
  vi_begin_error_scope(&scope, PetscObjectComm((PetscObject)H));
  const PetscErrorCode code = assemble_differences(&scope, H, axes, shape, L);
  const vi_status status = vi_end_error_scope(&scope, vi_convert_petsc_code(code, error), error);
  if (status != VI_OK)
    MatDestroy(L);
  return status;
}
