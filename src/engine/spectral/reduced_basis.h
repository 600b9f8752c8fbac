/* A reduced basis of a factorised H, for methods that reweight the rows.
 * Its columns are orthogonal, so a weighted Gram matrix loses no digits however small the noise is. */
#ifndef VI_ENGINE_SPECTRAL_REDUCED_BASIS_H
#define VI_ENGINE_SPECTRAL_REDUCED_BASIS_H

#include "engine/spectral/bidiagonalisation.h"

typedef struct {
  vi_pool *pool; /* keeps the spectrum */
  const vi_bidiagonalisation *spectrum;
  vi_matrix rotation;      /* from the reduced coefficients to the factorisation's; square and orthogonal */
  vi_matrix matrix;        /* the whitened image of the leading coefficients; the others keep their prior */
  size_t nullity;          /* the first columns are unpenalised */
  double min_accurate_eta; /* the minimum of lambda over the mean row weight at which it is accurate */
} vi_reduced_basis;

/* Keeps the columns that matter at `eta`. `owner` retains the result. */
vi_status vi_create_reduced_basis(vi_context *cx, vi_pool *owner, const vi_bidiagonalisation *spectrum,
                                  double eta, const vi_reduced_basis **design);

#endif
