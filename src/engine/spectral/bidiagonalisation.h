/* The bidiagonalisation A V = U B of a standard form, which serves every eta and every data set.
 *
 * All unknowns are basis * (null-space coefficients, y), plus a part in the orthogonal complement of V. The
 * data do not depend on that part, so it keeps its prior distribution. */
#ifndef VI_ENGINE_SPECTRAL_BIDIAGONALISATION_H
#define VI_ENGINE_SPECTRAL_BIDIAGONALISATION_H

#include "engine/spectral/bidiagonal.h"
#include "engine/spectral/standard_form.h"

typedef struct vi_bidiagonalisation vi_bidiagonalisation;

/* Data sets in the coordinates of a bidiagonalisation, one in each column. */
typedef struct {
  vi_pool *pool; /* owns the arrays, and keeps the bidiagonalisation */
  const vi_bidiagonalisation *spectrum;
  vi_matrix null_coefficients, rotated_data;
  double *squared_residuals;
} vi_projection;

struct vi_bidiagonalisation {
  vi_pool *pool;
  const vi_standard_form *form;
  const char *engine_name;
  vi_bidiagonal core;
  vi_matrix basis;
  vi_resident_matrix resident_basis; /* a copy on the accelerator; or without values */
  double *complement_variance; /* each unknown's variance in the complement at lambda = 1; nullptr if V is
                                  square */
  double min_eigenvalue,
      max_eigenvalue;      /* the extreme eigenvalues of B'B; the smallest is 0 if it is not resolved */
  double rounding_eta;     /* below this, eta is lost in rounding */
  double min_gram_eta;     /* below this, a Gram matrix is not accurate enough */
  double min_accurate_eta; /* below this, a more accurate factorisation is needed */

  /* Projects data that are orthogonal to the null image on U. nullptr if U was not stored. */
  vi_status (*project)(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix data,
                       vi_projection *out);

  /* Each method sets those that it has. */
  vi_matrix directions;     /* an orthonormal basis of V's span, if it is stored */
  vi_whitened_matrix image; /* A V = image * coordinates, up to a part in the null image */
  vi_matrix coordinates;
  bool image_is_h; /* the coordinates are the basis itself, whose extra coefficients add to the image */
  const double *packed_u; /* U as reflectors */
  double ridge;           /* B B' = U' A A' U + ridge */
};

/* A bidiagonalisation with `size` directions, in a new pool that `owner` keeps. */
vi_status vi_create_bidiagonalisation(vi_context *cx, vi_pool *owner, const vi_standard_form *form,
                                      size_t size, vi_bidiagonalisation **spectrum);

/* The columns of the basis that multiply y; and the part of them that holds V until vi_finish_basis. */
vi_matrix vi_view_penalised_basis(const vi_bidiagonalisation *spectrum);
vi_matrix vi_view_right_vectors(const vi_bidiagonalisation *spectrum);

/* Sets the extreme eigenvalues and rounding_eta from the core. */
void vi_set_eigenvalue_range(vi_bidiagonalisation *spectrum);

/* Back-transforms V into the basis, and computes the complement's variances. */
vi_status vi_finish_basis(vi_context *cx, vi_bidiagonalisation *spectrum);

/* Keeps a copy of the finished basis on the form's accelerator, if there is one with enough free memory. */
vi_status vi_upload_basis(vi_context *cx, vi_bidiagonalisation *spectrum);

/* out = `rows` times the first rows.cols rows of the basis. */
vi_status vi_multiply_by_basis(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix rows,
                               vi_matrix out);

vi_status vi_allocate_projection(vi_context *cx, const vi_bidiagonalisation *spectrum,
                                 vi_projection *projection);
vi_reduced_problem vi_get_reduced_problem(const vi_projection *projection, size_t set);

/* The whitened image of the basis, [R H, R E] * basis. The first gives its rows from `first` on. The second
 * gives all rows, with the penalised columns times `rotation` if that has values. */
vi_status vi_compute_basis_image_rows(vi_context *cx, const vi_bidiagonalisation *spectrum, size_t first,
                                      vi_matrix rows);
vi_status vi_compute_basis_image(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix rotation,
                                 vi_matrix image);

/* For each column of `weights`, a functional of all unknowns: its weights on the coefficients, as a row of
 * `rows`, and its variance in the complement. */
vi_status vi_transform_functionals(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix weights,
                                   vi_matrix rows, double *complement_variances);

/* Draws of the complement's part at lambda = 1. `noise` has form.cols + core.size rows of standard normal
 * values, and is overwritten. */
vi_status vi_draw_complement(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix noise,
                             vi_matrix x);

/* covariance += factor * the complement's covariance at lambda = 1, in the lower triangle. */
vi_status vi_add_complement_covariance(vi_context *cx, const vi_bidiagonalisation *spectrum, double factor,
                                       vi_matrix covariance);

#endif
