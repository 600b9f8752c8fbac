/* The lowrank engine: an adaptive randomised range finder. Products of A' with random probe vectors give an
 * orthonormal V with A = (A V) V' + E, and the narrow matrix A V is then bidiagonalised. Neglecting E moves
 * no linear functional by more than about |E|_F / sqrt(eta) posterior sds, so V grows until that is
 * negligible. */
#include "engine/spectral/factorisation_cache.h"
#include "stats/random.h"

#include <float.h>
#include <math.h>

static constexpr int INITIAL_BLOCK_SIZE = 32;
static constexpr int ERROR_PROBE_COUNT = 6;

/* The largest |E|_F^2 / eta: 0.003 standard deviations. */
static constexpr double MAX_SQUARED_ERROR_PER_ETA = 1e-5;

/* The largest |E|_F^2 / |A|_F^2 while eta is unknown. */
static constexpr double INITIAL_RELATIVE_SQUARED_ERROR = 1e-8;

typedef struct vi_sketch {
  vi_pool *pool;
  vi_matrix directions, image; /* V and A V, with capacity for the largest rank */
  size_t size, image_col_count;
  double squared_norm;    /* |A|_F^2, estimated */
  double *squared_errors; /* entry k estimates |E|_F^2 with k directions */
} vi_sketch;

static size_t get_max_rank(const vi_standard_form *form) {
  return vi_min(vi_count_free_rows(form), form->cols);
}

/* Beyond this rank the dense engine is as fast, and the sketch would exceed half of H's memory. */
static size_t get_capacity(const vi_factorisation_cache *cache) {
  const size_t max_rank = get_max_rank(cache->form);
  if (!cache->is_automatic)
    return max_rank;
  return max_rank >= (size_t)4 * INITIAL_BLOCK_SIZE ? vi_max(max_rank / 5, INITIAL_BLOCK_SIZE + 8) : 0;
}

static vi_status create_sketch(vi_context *cx, vi_pool *owner, const vi_factorisation_cache *cache,
                               vi_sketch **sketch) {
  vi_pool *pool = vi_create_pool(owner);
  const size_t capacity = get_capacity(cache);
  const vi_sketch initial = {.pool = pool,
                             .directions = vi_allocate_matrix(pool, cache->form->cols, capacity),
                             .image = vi_allocate_matrix(pool, cache->form->rows, capacity),
                             .squared_errors = vi_allocate_doubles(pool, capacity + 1)};
  *sketch = VI_NEW(pool, vi_sketch, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  **sketch = initial;
  return VI_OK;
}

/* The last probes of a block are independent of the directions before them, so each one's squared residual
 * is an unbiased estimate of |E|_F^2. Their mean is stored for every rank that the block covers. */
static void estimate_error(vi_sketch *sketch, vi_matrix triangle) {
  const size_t probe_count = vi_min(ERROR_PROBE_COUNT, triangle.cols), first = triangle.cols - probe_count;
  const vi_matrix last = vi_view_columns(triangle, first, probe_count);
  double remaining = vi_sum_squares(vi_view_rows(last, first, probe_count)) / (double)probe_count;
  for (size_t k = triangle.cols + 1; k-- > 0;) {
    remaining += k < first ? vi_sum_squares(vi_view_rows(last, k, 1)) / (double)probe_count : 0;
    sketch->squared_errors[sketch->size + k] = remaining;
  }
  sketch->squared_norm = sketch->squared_errors[0];
}

static vi_status add_block(vi_context *cx, const vi_standard_form *form, vi_sketch *sketch, size_t count) {
  VI_SCRATCH(scratch);
  const vi_matrix previous = vi_view_columns(sketch->directions, 0, sketch->size);
  const vi_matrix block = vi_view_columns(sketch->directions, sketch->size, count);
  const vi_matrix probes = vi_view_columns(sketch->image, sketch->size, count); /* free until A V is formed */
  const vi_matrix coefficients = vi_allocate_matrix(&scratch, previous.cols, count),
                  triangle = vi_allocate_matrix(&scratch, count, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_draw_probe_vectors(VI_STREAM_SKETCH, sketch->size, probes);
  VI_TRY(vi_apply_form_adjoint(cx, form, probes, block));
  vi_project_out(previous, block, coefficients);
  vi_project_out(previous, block, coefficients);
  VI_TRY(vi_orthonormalise(cx, block, triangle));
  estimate_error(sketch, triangle);
  sketch->size += count;
  /* A block that was mostly rounding error is not yet orthogonal to the old directions. */
  for (int pass = 0; pass < 3 && previous.cols > 0; pass++) {
    vi_project_out(previous, block, coefficients);
    if (vi_sum_squares(coefficients) < 1e-17)
      break;
    VI_TRY(vi_orthonormalise(cx, block, (vi_matrix){}));
  }
  return VI_OK;
}

/* |E|_F^2, or 0 where it is no more than rounding. */
static double get_squared_error(const vi_standard_form *form, const vi_sketch *sketch) {
  const double rounding = vi_square(DBL_EPSILON) * (sketch->squared_norm + vi_sum_squares(form->coupling));
  const double squared_error = sketch->squared_errors[sketch->size];
  const bool has_stalled =
      sketch->size > INITIAL_BLOCK_SIZE && squared_error > sketch->squared_errors[sketch->size - 16] / 4;
  const double rounding_limit = (has_stalled ? 1e5 : 1e3) * rounding;
  return sketch->size == get_max_rank(form) || squared_error <= rounding_limit ? 0 : squared_error;
}

/* Extrapolates the rank at which |E|_F^2 reaches `target` from the last two doublings of the rank. Equal
 * log reductions mean a power law. Increasing ones are extrapolated as a Gaussian decay, like a blur's. */
static double predict_size(const vi_sketch *sketch, double target) {
  const size_t size = sketch->size - vi_min(ERROR_PROBE_COUNT, sketch->size - 1);
  const double *errors = sketch->squared_errors, required_log_reduction = log(errors[size] / target);
  const double last_log_reduction = log(errors[size / 2] / errors[size]),
               earlier_log_reduction = log(errors[size / 4] / errors[size / 2]);
  const double gaussian_part = fmax(last_log_reduction - earlier_log_reduction, 0) * 16 / 9;
  return (double)size * fmin(exp2(required_log_reduction / last_log_reduction),
                             sqrt(1 + required_log_reduction / gaussian_part));
}

/* Leaves *is_converged false if the required rank exceeds the capacity. */
static vi_status grow_sketch(vi_context *cx, const vi_factorisation_cache *cache, vi_sketch *sketch,
                             double eta, bool *is_converged) {
  const vi_standard_form *form = cache->form;
  const size_t capacity = sketch->directions.cols;
  if (sketch->size == 0)
    VI_TRY(add_block(cx, form, sketch, vi_min(INITIAL_BLOCK_SIZE, capacity)));
  /* The factor of 4 avoids another factorisation when eta decreases slightly. */
  const double target = isfinite(eta) ? MAX_SQUARED_ERROR_PER_ETA * eta / 4
                                      : INITIAL_RELATIVE_SQUARED_ERROR * sketch->squared_norm;
  while (get_squared_error(form, sketch) > target) {
    const double predicted =
        predict_size(sketch, fmax(target, 1e3 * vi_square(DBL_EPSILON) * sketch->squared_norm));
    /* At low rank a smoothness prior's power law dominates the kernel's decay, so a small error continues. */
    const bool may_converge =
        predicted <= (double)capacity ||
        (4 * sketch->size < capacity && get_squared_error(form, sketch) < 0.01 * sketch->squared_norm);
    if (sketch->size == capacity || (cache->is_automatic && !may_converge))
      return VI_OK;
    const double step = fmin(predicted + 2 * ERROR_PROBE_COUNT - (double)sketch->size, (double)sketch->size);
    const size_t block_size = step > 16 ? ((size_t)step + 7) / 8 * 8 : 16;
    VI_TRY(add_block(cx, form, sketch, vi_min(block_size, capacity - sketch->size)));
    VI_TRY(vi_report_progress(cx, "compressing", fmin((double)sketch->size / predicted, 1)));
  }
  *is_converged = true;
  return VI_OK;
}

static vi_status reduce_sketch(vi_context *cx, vi_sketch *sketch, vi_bidiagonalisation *spectrum,
                               vi_factorisation_request request, vi_projection *projection) {
  const vi_matrix directions = vi_view_columns(sketch->directions, 0, sketch->size);
  const vi_matrix image = vi_view_columns(sketch->image, 0, sketch->size);
  const vi_matrix rotation = vi_allocate_matrix(spectrum->pool, sketch->size, sketch->size);
  vi_retain_pool(spectrum->pool, sketch->pool);
  VI_TRY(vi_check_allocation(cx, spectrum->pool));
  if (sketch->image_col_count < sketch->size)
    VI_TRY(vi_apply_form(cx, spectrum->form, vi_view_panel(directions, sketch->image_col_count, sketch->size),
                         vi_view_panel(image, sketch->image_col_count, sketch->size)));
  sketch->image_col_count = sketch->size;
  spectrum->directions = directions;
  spectrum->image = vi_wrap_unwhitened_matrix(image);
  spectrum->coordinates = rotation;
  VI_TRY(vi_reduce_tall(cx, spectrum, image, rotation, request, projection));
  spectrum->min_accurate_eta =
      fmax(spectrum->min_accurate_eta, get_squared_error(spectrum->form, sketch) / MAX_SQUARED_ERROR_PER_ETA);
  vi_gemm(1, directions, rotation, 0, vi_view_right_vectors(spectrum));
  return vi_finish_basis(cx, spectrum);
}

static vi_status factor_lowrank(vi_context *cx, vi_factorisation_cache *cache,
                                vi_factorisation_request request, vi_projection *projection,
                                vi_bidiagonalisation **spectrum) {
  if (get_capacity(cache) == 0)
    return VI_OK;
  VI_SCRATCH(sketch_owner);
  vi_sketch *sketch = cache->sketch;
  if (sketch)
    vi_retain_pool(&sketch_owner, sketch->pool);
  else
    VI_TRY(create_sketch(cx, &sketch_owner, cache, &sketch));
  VI_TRY(vi_check_allocation(cx, &sketch_owner));
  vi_clear_factorisation_cache(cache);
  bool is_converged = false;
  VI_TRY(grow_sketch(cx, cache, sketch, request.eta, &is_converged));
  if (!is_converged)
    return VI_OK;
  VI_TRY(vi_create_bidiagonalisation(cx, projection->pool, cache->form, sketch->size, spectrum));
  cache->sketch = sketch;
  return reduce_sketch(cx, sketch, *spectrum, request, projection);
}

const vi_spectral_method vi_lowrank_method = {.name = "lowrank", .factor = factor_lowrank};
