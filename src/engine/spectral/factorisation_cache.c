#include "engine/spectral/factorisation_cache.h"

#include "engine/spectral/reduction.h"

/* In the order of the engine option's choices, and of preference. */
static const vi_spectral_method *const METHODS[] = {&vi_lowrank_method, &vi_dense_method};

vi_factorisation_cache vi_create_factorisation_cache(vi_pool *pool, const vi_standard_form *form,
                                                     vi_engine_choice choice) {
  const bool is_automatic = choice == VI_ENGINE_AUTO;
  return (vi_factorisation_cache){.pool = pool,
                                  .form = form,
                                  .method = METHODS[is_automatic ? 0 : choice - 1],
                                  .is_automatic = is_automatic};
}

void vi_clear_factorisation_cache(vi_factorisation_cache *cache) {
  vi_clear_pool(&cache->cache);
  cache->spectrum = nullptr;
  cache->sketch = nullptr;
}

vi_status vi_reduce_tall(vi_context *cx, vi_bidiagonalisation *spectrum, vi_matrix matrix, vi_matrix rotation,
                         vi_factorisation_request request, vi_projection *projection) {
  if (!request.needs_orthogonal)
    return vi_reduce_tall_gram(cx, spectrum, matrix, rotation);
  VI_TRY(vi_allocate_projection(cx, spectrum, projection));
  return vi_reduce_tall_orthogonal(cx, spectrum, matrix, rotation, request.data, projection);
}

/* Each method releases the cached factorisation first, so that two are never in memory at once. */
static vi_status refactor(vi_context *cx, vi_factorisation_cache *cache, vi_factorisation_request request,
                          vi_projection *projection) {
  vi_bidiagonalisation *spectrum = nullptr;
  VI_TRY(cache->method->factor(cx, cache, request, projection, &spectrum));
  if (!spectrum) {
    vi_trim_heap((double)cache->form->rows * (double)cache->form->cols);
    cache->method = &vi_dense_method;
    VI_TRY(cache->method->factor(cx, cache, request, projection, &spectrum));
  }
  spectrum->engine_name = cache->method->name;
  vi_retain_pool(spectrum->pool, cache->pool);
  vi_retain_pool(&cache->cache, spectrum->pool);
  VI_TRY(vi_check_allocation(cx, spectrum->pool));
  VI_TRY(vi_check_allocation(cx, &cache->cache));
  cache->spectrum = spectrum;
  return VI_OK;
}

static vi_status project_with_cache(vi_context *cx, vi_factorisation_cache *cache,
                                    vi_factorisation_request request, vi_projection *projection) {
  const vi_bidiagonalisation *cached = cache->spectrum;
  if (cached && cached->project && request.eta >= cached->min_accurate_eta) {
    vi_retain_pool(projection->pool, cached->pool);
  } else {
    request.needs_orthogonal = cached && (!cached->project || request.eta < cached->min_gram_eta);
    VI_TRY(refactor(cx, cache, request, projection));
  }
  if (!cache->spectrum->project)
    return VI_OK;
  VI_TRY(vi_allocate_projection(cx, cache->spectrum, projection));
  return cache->spectrum->project(cx, cache->spectrum, request.data, projection);
}

vi_status vi_project_data(vi_context *cx, vi_pool *owner, vi_factorisation_cache *cache, double eta,
                          vi_matrix data, vi_projection *projection) {
  VI_SCRATCH(scratch);
  const vi_matrix null_image = cache->form->null_image;
  const vi_matrix remainder = null_image.cols ? vi_clone_matrix(&scratch, data) : data;
  const vi_matrix correction = vi_allocate_matrix(&scratch, null_image.cols, data.cols);
  vi_pool *pool = vi_create_pool(owner);
  *projection = (vi_projection){.pool = pool,
                                .null_coefficients = vi_allocate_matrix(pool, null_image.cols, data.cols)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  vi_project_out(null_image, remainder, projection->null_coefficients);
  vi_project_out(null_image, remainder,
                 correction); /* A second pass removes the rounding error of the first. */
  vi_axpy(1, correction, projection->null_coefficients);
  const vi_status status =
      project_with_cache(cx, cache, (vi_factorisation_request){.eta = eta, .data = remainder}, projection);
  if (status != VI_OK)
    vi_clear_factorisation_cache(cache);
  return status;
}
