/* A truncated SVD of the bidiagonal factor, B = U S V'. The reduced matrix is the image of V's leading
 * columns. */
#include "engine/spectral/reduced_basis.h"

#include <math.h>

/* The largest squared norm of the dropped columns, over eta: it moves no mean by more than about 0.04 sd. */
static constexpr double MAX_DROPPED_NORM_PER_ETA = 2e-3;

vi_status vi_create_reduced_basis(vi_context *cx, vi_pool *owner, const vi_bidiagonalisation *spectrum,
                                  double eta, const vi_reduced_basis **design) {
  VI_SCRATCH(scratch);
  const size_t nullity = spectrum->form->null_image.cols, size = spectrum->core.size;
  vi_pool *pool = vi_create_pool(owner);
  vi_reduced_basis *result = VI_NEW(pool, vi_reduced_basis, 1);
  const vi_matrix rotation = vi_allocate_matrix(pool, nullity + size, nullity + size);
  double *singular = vi_allocate_doubles(&scratch, size), dropped = 0;
  vi_retain_pool(pool, spectrum->pool);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_set_identity(rotation);
  VI_TRY(vi_compute_bidiagonal_svd(cx, spectrum->core.diagonal, spectrum->core.superdiagonal, singular,
                                   vi_view_rows(vi_view_columns(rotation, nullity, size), nullity, size)));
  size_t column_count = size;
  while (column_count > 1 && dropped + vi_square(singular[column_count - 1]) - spectrum->core.shift <=
                                 MAX_DROPPED_NORM_PER_ETA * eta)
    dropped += fmax(vi_square(singular[--column_count]) - spectrum->core.shift, 0);
  *result = (vi_reduced_basis){
      .pool = pool,
      .spectrum = spectrum,
      .rotation = rotation,
      .matrix = vi_allocate_matrix(pool, spectrum->form->rows, nullity + column_count),
      .nullity = nullity,
      .min_accurate_eta = fmax(spectrum->min_accurate_eta, dropped / MAX_DROPPED_NORM_PER_ETA)};
  VI_TRY(vi_check_allocation(cx, pool));
  *design = result;
  return vi_compute_basis_image(cx, spectrum,
                                vi_view_rows(vi_view_columns(rotation, nullity, column_count), nullity, size),
                                result->matrix);
}
