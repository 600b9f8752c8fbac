/* The dense engine: the complete bidiagonalisation A V = U B, with min(rows, cols) directions. */
#include "engine/spectral/factorisation_cache.h"
#include "engine/spectral/reduction.h"

static vi_status factor_tall(vi_context *cx, vi_bidiagonalisation *spectrum, vi_factorisation_request request,
                             vi_projection *projection) {
  return vi_reduce_tall(cx, spectrum, vi_view_form_matrix(spectrum->form), vi_view_right_vectors(spectrum),
                        request, projection);
}

static vi_status factor_wide(vi_context *cx, vi_bidiagonalisation *spectrum, vi_factorisation_request request,
                             vi_projection *projection) {
  if (!request.needs_orthogonal)
    return vi_reduce_wide_gram(cx, spectrum);
  VI_TRY(vi_allocate_projection(cx, spectrum, projection));
  return vi_reduce_wide_orthogonal(cx, spectrum, request.data, projection);
}

/* With no penalised direction, the residual is all of the data. */
static vi_status project_on_empty_basis(vi_context *, const vi_bidiagonalisation *, vi_matrix data,
                                        vi_projection *out) {
  for (size_t c = 0; c < data.cols; c++)
    out->squared_residuals[c] = vi_sum_squares(vi_view_columns(data, c, 1));
  return VI_OK;
}

static vi_status factor_dense(vi_context *cx, vi_factorisation_cache *cache, vi_factorisation_request request,
                              vi_projection *projection, vi_bidiagonalisation **out) {
  const vi_standard_form *form = cache->form;
  const size_t size = cache->needs_square_basis ? form->cols : vi_min(vi_count_free_rows(form), form->cols);
  const double packed_doubles_per_column = size < form->cols ? (double)size / 2 : 0;
  vi_clear_factorisation_cache(cache);
  VI_TRY(vi_require_memory(cx,
                           (double)form->unknown_count * (double)form->rows +
                               (double)size * ((double)form->unknown_count + packed_doubles_per_column),
                           "the dense engine"));
  VI_TRY(vi_create_bidiagonalisation(cx, projection->pool, form, size, out));
  vi_bidiagonalisation *spectrum = *out;
  spectrum->image = form->whitened_matrix;
  spectrum->image_is_h = true;
  spectrum->coordinates = vi_view_rows(vi_view_penalised_basis(spectrum), 0, form->penalty->size);
  if (size == 0) {
    spectrum->project = project_on_empty_basis;
    spectrum->directions = vi_view_columns(vi_view_rows(spectrum->basis, 0, form->cols), 0, 0);
  } else if (size == form->cols) {
    VI_TRY(factor_tall(cx, spectrum, request, projection));
  } else {
    VI_TRY(factor_wide(cx, spectrum, request, projection));
  }
  VI_TRY(vi_finish_basis(cx, spectrum));
  return size > 0 ? vi_upload_basis(cx, spectrum) : VI_OK;
}

const vi_spectral_method vi_dense_method = {.name = "dense", .factor = factor_dense};
