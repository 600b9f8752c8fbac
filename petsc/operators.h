/* Adapters from PETSc's matrices and preconditioners to the library's callbacks. */
#ifndef VI_PETSC_OPERATORS_H
#define VI_PETSC_OPERATORS_H

#include "collective_error.h"
#include <petscpc.h>
#include <varinv/ranks.h>

typedef struct {
  vi_error_scope *scope;
  Mat matrix;
  Vec x, y;                     /* for y = matrix x; they wrap the library's arrays during a product */
  vi_linear_operator callbacks; /* all zeros without a matrix */
  vi_share rows, cols;
} vi_petsc_operator;

typedef struct {
  vi_petsc_operator *h, *l;
  PC pc; /* nullptr without the option -varinv_pc_type */
  Vec output;
  PetscBool is_exact; /* the option -varinv_pc_exact */
  vi_preconditioner callbacks;
} vi_petsc_preconditioner;

/* Each struct must be zero-initialised, and must not be moved afterwards, because its callbacks point to it.
 * Destroy it even if its initialisation failed. `matrix` may be nullptr. */
PetscErrorCode vi_init_petsc_operator(vi_error_scope *scope, Mat matrix, vi_petsc_operator *op);
PetscErrorCode vi_init_petsc_preconditioner(vi_petsc_operator *h, vi_petsc_operator *l,
                                            vi_petsc_preconditioner *preconditioner);
void vi_destroy_petsc_operator(vi_petsc_operator *op);
void vi_destroy_petsc_preconditioner(vi_petsc_preconditioner *preconditioner);

/* Copies `values` into this rank's part of `vector`. */
PetscErrorCode vi_set_local_values(Vec vector, const double *values);

#endif
