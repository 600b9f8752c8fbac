/* Ancestral sampling of a spectral posterior: a component g, a noise variance s^2 within it, and then
 *
 *   y = m_g + s S_g e,   x = V y + complement,   e ~ N(0, I),   S_g S_g' = C_g. */
#include "infer/posterior/draws.h"

#include "base/simd.h"
#include "infer/posterior/truncated_marginals.h"
#include "stats/random.h"
#include <math.h>

static constexpr int BATCH_SIZE = 256;

vi_status vi_compute_coefficient_means(vi_context *cx, vi_pool *pool, const vi_posterior *posterior,
                                       vi_matrix *means) {
  VI_SCRATCH(scratch);
  const size_t size = posterior->spectrum->basis.cols;
  const vi_matrix identity = vi_allocate_matrix(&scratch, size, size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_set_identity(identity);
  vi_component_marginals marginals;
  VI_TRY(vi_compute_component_marginals(cx, pool, posterior, (vi_functionals){.rows = identity}, &marginals));
  *means = vi_view_rows(marginals.location, 0, posterior->component_count);
  return VI_OK;
}

static void fill_normal_column(vi_random random, size_t k, double sd, vi_matrix noise) {
  random.stream += k;
  vi_draw_normals(&random, vi_get_column(noise, k), noise.rows);
  vi_scale_matrix(vi_view_columns(noise, k, 1), sd);
}

vi_status vi_expand_coefficient_draws(vi_context *cx, const vi_bidiagonalisation *spectrum,
                                      vi_matrix coefficients, const double *prior_sd, vi_random first_stream,
                                      vi_matrix x) {
  VI_SCRATCH(scratch);
  if (spectrum->complement_variance) {
    const vi_matrix noise = vi_allocate_matrix(&scratch, spectrum->form->cols + spectrum->core.size, x.cols);
    VI_TRY(vi_check_allocation(cx, &scratch));
    VI_PARALLEL_FOR(10 * noise.rows * noise.cols, k, x.cols, 1,
                    fill_normal_column(first_stream, k, prior_sd[k], noise));
    VI_TRY(vi_draw_complement(cx, spectrum, noise, x));
  }
  vi_gemm(1, spectrum->basis, coefficients, spectrum->complement_variance ? 1 : 0, x);
  return VI_OK;
}

void vi_shift_and_clip_draws(const double *offset, const vi_bounds *bounds, vi_matrix draws) {
  if (!offset && !bounds->low)
    return;
  for (size_t k = 0; k < draws.cols; k++)
    for (size_t j = 0; j < draws.rows; j++)
      VI_AT(draws, j, k) = vi_clip_to_bounds(bounds, j, VI_AT(draws, j, k) + (offset ? offset[j] : 0));
}

typedef struct {
  const vi_posterior *posterior;
  vi_matrix means, coefficients;
  vi_random first_stream;
  vi_noise_component *noises;
  size_t component[BATCH_SIZE];
  double prior_sd[BATCH_SIZE];
} draw_batch;

/* Selects the component of draw k, and fills its coefficients. */
static vi_status draw_coefficients(vi_context *cx, void *state, size_t k) {
  draw_batch *batch = state;
  const vi_posterior *posterior = batch->posterior;
  const vi_matrix coefficients = vi_view_columns(batch->coefficients, k, 1);
  vi_random random = batch->first_stream;
  random.stream += k;
  vi_random component_random = random;
  if (batch->noises && posterior->noise_models)
    component_random.stream -= component_random.stream % VI_DRAWS_PER_COMPONENT;
  random.counter++;
  const size_t g = vi_draw_component(posterior, &component_random);
  const double variance = vi_draw_noise_variance(posterior, g, &random);
  batch->component[k] = g;
  batch->prior_sd[k] = sqrt(variance / posterior->eta[g]);
  if (batch->noises)
    batch->noises[k] = posterior->noise_models
                           ? posterior->noise_models[g]
                           : (vi_noise_component){vi_make_conjugate_values(posterior->eta[g], 1 / variance)};
  vi_draw_normals(&random, coefficients.values, coefficients.rows);
  VI_TRY(posterior->coefficient_ops->apply_covariance_root(cx, posterior, g, false, coefficients));
  for (size_t j = 0; j < coefficients.rows; j++)
    coefficients.values[j] = VI_AT(batch->means, g, j) + sqrt(variance) * coefficients.values[j];
  return VI_OK;
}

static vi_status fill_batch(vi_context *cx, draw_batch *batch, const vi_bounds *bounds, vi_matrix draws) {
  VI_SCRATCH(scratch);
  const vi_bidiagonalisation *spectrum = batch->posterior->spectrum;
  const vi_matrix all_unknowns = vi_allocate_matrix(&scratch, spectrum->basis.rows, draws.cols);
  batch->coefficients = vi_allocate_matrix(&scratch, spectrum->basis.cols, draws.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_run_parallel_tasks(cx, draws.cols, draw_coefficients, batch));
  vi_random complement_stream = batch->first_stream;
  complement_stream.family = VI_STREAM_COMPLEMENT;
  VI_TRY(vi_expand_coefficient_draws(cx, spectrum, batch->coefficients, batch->prior_sd, complement_stream,
                                     all_unknowns));
  vi_copy_matrix(vi_view_rows(all_unknowns, 0, draws.rows), draws);
  VI_PARALLEL_FOR(
      100 * draws.rows * draws.cols, k, draws.cols, 1,
      vi_truncate_draw(batch->posterior, bounds, batch->component[k], vi_view_columns(draws, k, 1)));
  return VI_OK;
}

vi_status vi_draw_spectral(vi_context *cx, const vi_posterior *posterior, const vi_bounds *bounds,
                           uint64_t seed, vi_matrix draws, vi_noise_component *noises) {
  VI_SCRATCH(scratch);
  draw_batch batch = {.posterior = posterior};
  VI_TRY(vi_compute_coefficient_means(cx, &scratch, posterior, &batch.means));
  for (size_t first = 0; first < draws.cols; first += BATCH_SIZE) {
    batch.first_stream = (vi_random){.seed = seed, .family = VI_STREAM_DRAWS, .stream = first};
    batch.noises = noises ? noises + first : nullptr;
    VI_TRY(fill_batch(cx, &batch, bounds, vi_view_panel(draws, first, BATCH_SIZE)));
  }
  return VI_OK;
}

vi_status vi_draw_sample(vi_context *cx, vi_pool *pool, const vi_posterior *posterior,
                         const vi_bounds *bounds, const double *offset, uint64_t seed, size_t count,
                         vi_sample *sample, const vi_noise_component **noises) {
  const vi_matrix draws = vi_allocate_matrix(pool, posterior->spectrum->basis.rows, count);
  vi_hyperparameter_values *values = VI_NEW(pool, vi_hyperparameter_values, count);
  vi_noise_component *drawn_noises = VI_NEW(pool, vi_noise_component, count);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_draw_spectral(cx, posterior, bounds, seed, draws, drawn_noises));
  vi_shift_and_clip_draws(offset, bounds, draws);
  for (size_t k = 0; k < count; k++)
    values[k] = drawn_noises[k].values;
  *sample = (vi_sample){vi_view_transpose(draws), values};
  if (noises)
    *noises = drawn_noises;
  return VI_OK;
}

vi_status vi_thin_sample(vi_context *cx, vi_pool *pool, vi_sample source, size_t count, const size_t *indices,
                         vi_sample *subset) {
  const vi_matrix unknowns =
      vi_allocate_matrix(pool, vi_min(source.unknowns.rows, count), source.unknowns.cols);
  vi_hyperparameter_values *values = VI_NEW(pool, vi_hyperparameter_values, unknowns.rows);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t k = 0; k < unknowns.rows; k++) {
    const size_t draw = indices ? indices[k] : k * source.unknowns.rows / unknowns.rows;
    values[k] = source.values[draw];
    vi_copy_matrix(vi_view_rows(source.unknowns, draw, 1), vi_view_rows(unknowns, k, 1));
  }
  *subset = (vi_sample){unknowns, values};
  return VI_OK;
}
