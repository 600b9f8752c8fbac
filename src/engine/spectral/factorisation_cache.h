/* A spectral method bidiagonalises a standard form, accurately down to a given eta. The factorisation cache
 * holds the latest result, and factors again only when a smaller eta is requested. */
#ifndef VI_ENGINE_SPECTRAL_FACTORISATION_CACHE_H
#define VI_ENGINE_SPECTRAL_FACTORISATION_CACHE_H

#include "base/settings.h"
#include "engine/spectral/bidiagonalisation.h"

typedef struct vi_factorisation_cache vi_factorisation_cache;

typedef struct {
  double eta;            /* the smallest eta at which it must be accurate; infinite while unknown */
  bool needs_orthogonal; /* a Gram matrix is not accurate enough */
  vi_matrix data;        /* orthogonal to the null image */
} vi_factorisation_request;

typedef struct {
  const char *name;
  /* Creates a bidiagonalisation that projection->pool keeps. It fills the projection, unless the result has a
   * `project` function. A method that was selected automatically may leave *spectrum nullptr. */
  vi_status (*factor)(vi_context *cx, vi_factorisation_cache *cache, vi_factorisation_request request,
                      vi_projection *projection, vi_bidiagonalisation **spectrum);
} vi_spectral_method;

extern const vi_spectral_method vi_lowrank_method, vi_dense_method;

struct vi_factorisation_cache {
  vi_pool *pool; /* owns the form; every bidiagonalisation keeps it */
  const vi_standard_form *form;
  const vi_spectral_method *method;
  bool is_automatic;
  bool needs_square_basis; /* V must be square, with no orthogonal complement; for the dense method */
  vi_pool cache;           /* keeps the bidiagonalisation and the sketch */
  const vi_bidiagonalisation *spectrum;
  struct vi_sketch *sketch;
};

vi_factorisation_cache vi_create_factorisation_cache(vi_pool *pool, const vi_standard_form *form,
                                                     vi_engine_choice choice);
void vi_clear_factorisation_cache(vi_factorisation_cache *cache);

/* Projects whitened data on a bidiagonalisation that is accurate down to `eta`. `owner` keeps the result. */
vi_status vi_project_data(vi_context *cx, vi_pool *owner, vi_factorisation_cache *cache, double eta,
                          vi_matrix data, vi_projection *projection);

/* The doubles of accelerator memory that a reduction to a core of `size` needs beside H. */
double vi_count_reduction_doubles(size_t col_count, size_t size);

/* Bidiagonalises a tall matrix, through its Gram matrix unless request.needs_orthogonal is set. */
vi_status vi_reduce_tall(vi_context *cx, vi_bidiagonalisation *spectrum, vi_matrix matrix, vi_matrix rotation,
                         vi_factorisation_request request, vi_projection *projection);

#endif
