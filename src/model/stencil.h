/* The finite-difference matrix L of a uniform grid, as a matrix-free operator. */
#ifndef VI_MODEL_STENCIL_H
#define VI_MODEL_STENCIL_H

#include "model/differences.h"
#include "operator/linear_operator.h"
#include "operator/transfer_function.h"

/* The operator borrows `differences`, whose order must be 1 or 2. */
vi_operator vi_make_stencil_operator(const vi_differences *differences);

/* Returns true if the transform `basis` diagonalises L'L. */
bool vi_is_stencil_diagonal(const vi_differences *differences, const vi_transform *basis);

/* The diagonal of L'L in the basis, for the rows of L along one axis of the grid; VI_MAX_AXES selects all. */
vi_status vi_compute_stencil_diagonal(vi_context *cx, const vi_differences *differences, size_t selected_axis,
                                      const vi_transform *basis, double *diagonal);

/* Returns true if the eigenvectors of L'L along a line are the modes of a Fourier or cosine transform. */
bool vi_has_fourier_modes(const vi_differences *differences);

/* Computes the eigenvalues of L'L along a line of `length` nodes, in order of frequency. Without Fourier
 * modes, the time is quadratic in `length`. */
vi_status vi_compute_line_eigenvalues(vi_context *cx, const vi_differences *differences, size_t length,
                                      double *values);

/* Half the log pseudo-determinant of L'L, as in vi_penalty. */
vi_status vi_compute_stencil_log_det(vi_context *cx, const vi_differences *differences, double *log_det);

#endif
