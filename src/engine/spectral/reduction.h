/* Bidiagonalisation of a tall or a wide matrix: through its Gram matrix, which is fast but squares the
 * condition number, or by orthogonal transformations. */
#ifndef VI_ENGINE_SPECTRAL_REDUCTION_H
#define VI_ENGINE_SPECTRAL_REDUCTION_H

#include "engine/spectral/bidiagonalisation.h"

/* M is `matrix` if that has values, and otherwise the standard form's A. Each fills the core B and the
 * square `rotation` W, so that M W = U B. */
vi_status vi_reduce_tall_gram(vi_context *cx, vi_bidiagonalisation *spectrum, vi_matrix matrix,
                              vi_matrix rotation);
vi_status vi_reduce_tall_orthogonal(vi_context *cx, vi_bidiagonalisation *spectrum, vi_matrix matrix,
                                    vi_matrix rotation, vi_matrix data, vi_projection *projection);

/* Each fills the core, and stores V in vi_view_right_vectors. */
vi_status vi_reduce_wide_gram(vi_context *cx, vi_bidiagonalisation *spectrum);
vi_status vi_reduce_wide_orthogonal(vi_context *cx, vi_bidiagonalisation *spectrum, vi_matrix data,
                                    vi_projection *projection);

/* Data in the coordinates of the null image's complement, for a wide form. */
vi_status vi_compute_complement_coordinates(vi_context *cx, const vi_standard_form *form, vi_matrix data,
                                            vi_matrix out);

#endif
