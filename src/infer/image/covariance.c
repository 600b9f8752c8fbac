#include "infer/image/covariance.h"

/* The limits of a tilted variance over its cavity's. */
static constexpr float MIN_TILTED_VARIANCE = 1e-3F;
static constexpr float MAX_TILTED_VARIANCE = 0.995F;

/* The data cannot rule out detail that the psf removes, so the error bars take a stronger smoothing only
 * halfway from this one, in the logarithm. */
static constexpr double TYPICAL_SMOOTHING = 0.25;

static constexpr vi_image_solve_limits DRAW_LIMITS = {.max_iterations = 500, .tolerance = 1e-4};
static constexpr vi_image_solve_limits PRODUCT_LIMITS = {.max_iterations = 500, .tolerance = 1e-6};

/* A Gaussian filter with this variance along each axis. */
static void smooth_field(const vi_image_system *system, float variance, float *field) {
  const vi_lattice *lattice = &system->problem->lattice;
  float *multiplier = system->product;
  VI_FOR_EACH(k, lattice->fft.size / 2, multiplier[k] = 1 / (1 + variance / 2 * lattice->laplacian[k]));
  vi_apply_real_fft(&lattice->fft, field);
  vi_multiply_spectrum(
      lattice, (vi_spectral_product){.in = field, .out = field, .multiplier = multiplier, .factor = 1});
  vi_apply_inverse_real_fft(&lattice->fft, field);
}

/* A point source is alone in its neighbourhood, so its variance is that of the matched filter. */
static double get_prior_cavity_variance(const vi_image_state *state) {
  const bool has_spikes = state->prior.shape == VI_MIXTURE_SPIKES;
  return has_spikes ? 1 / vi_get_matched_precision(state) : state->cavity_variance[state->prior.block];
}

static void match_prior_precisions(const vi_image_covariance *covariance, float *precision) {
  const vi_image_state *state = covariance->state;
  const vi_image_block block = state->prior.block;
  const float cavity_precision = (float)(1 / get_prior_cavity_variance(state));
  vi_get_tilted_moments(state, block, nullptr, precision);
  if (block == VI_GRADIENT_BLOCK)
    smooth_field(&covariance->system, 2, precision);
  /* The errors of tomography are not local, so a flat region gets at most half the shared precision. */
  const float shared = (float)state->system.precision[block] / 2;
  const bool is_local = state->problem->transfer || block == VI_PIXEL_BLOCK;
  const float min_variance = is_local ? MIN_TILTED_VARIANCE : cavity_precision / (cavity_precision + shared);
  VI_FOR_EACH(i, state->problem->lattice.fft.size, {
    const float variance = vi_minf(vi_maxf(precision[i], min_variance), MAX_TILTED_VARIANCE);
    precision[i] = cavity_precision * (1 / variance - 1);
  });
}

/* Stationary noise enters as a whitening filter. The bounds are left out, which overstates the variances. */
vi_status vi_create_image_covariance(vi_context *cx, vi_pool *pool, const vi_image_state *state,
                                     vi_image_covariance *covariance) {
  const vi_image_problem *problem = state->problem;
  const vi_lattice *lattice = &problem->lattice;
  *covariance = (vi_image_covariance){
      .state = state, .rhs = vi_allocate_field(pool, lattice), .solution = vi_allocate_field(pool, lattice)};
  vi_image_system *system = &covariance->system;
  float *data_precision = VI_NEW(pool, float, problem->data_size);
  float *prior_precision = vi_allocate_field(pool, lattice);
  float *whitening = state->data_gain ? vi_allocate_multiplier(pool, lattice) : nullptr;
  float *filter =
      state->prior.smoothing > TYPICAL_SMOOTHING ? vi_allocate_multiplier(pool, lattice) : nullptr;
  VI_TRY(vi_create_image_system(cx, pool, problem, true, system));
  vi_get_data_cavities(state, system->rows, data_precision);
  VI_FOR_EACH(i, problem->data_size, data_precision[i] = vi_maxf(data_precision[i], 0));
  match_prior_precisions(covariance, prior_precision);
  const float smoothing = (float)sqrt(TYPICAL_SMOOTHING * state->prior.smoothing);
  if (filter)
    VI_FOR_EACH(k, lattice->fft.size / 2, filter[k] = 1 + smoothing * lattice->laplacian[k]);
  if (whitening)
    VI_FOR_EACH(k, lattice->fft.size / 2, whitening[k] = sqrtf(state->data_gain[k]));
  system->filter[VI_DATA_BLOCK] = whitening;
  system->filter[VI_GRADIENT_BLOCK] = filter ? filter : state->system.filter[VI_GRADIENT_BLOCK];
  system->precision[VI_DATA_BLOCK] = state->system.precision[VI_DATA_BLOCK];
  system->precision[state->prior.block] = state->system.precision[state->prior.block];
  system->row_precision[VI_DATA_BLOCK] = data_precision;
  system->row_precision[state->prior.block] = prior_precision;
  vi_update_image_diagonal(system, state->data_gain);
  return VI_OK;
}

/* The data's precision near each pixel is H' W H 1, if that is not negative. It is scaled to equal W where W
 * is uniform, or for a `map` to have the mean of the shared precision. */
static vi_status compute_local_data_precision(vi_context *cx, const vi_image_covariance *covariance,
                                              float *precision) {
  const vi_image_problem *problem = covariance->state->problem;
  const vi_lattice *lattice = &problem->lattice;
  vi_image_system system = covariance->system;
  const float shared = (float)system.precision[VI_DATA_BLOCK];
  system.precision[VI_GRADIENT_BLOCK] = system.precision[VI_PIXEL_BLOCK] = 0;
  system.filter[VI_DATA_BLOCK] = nullptr;
  memset(covariance->solution, 0, lattice->fft.size * sizeof(float));
  memset(precision, 0, lattice->fft.size * sizeof(float));
  covariance->solution[0] = (float)vi_count_elements(lattice->fft.extents);
  VI_TRY(vi_add_precision_product(cx, &system, VI_DATA_BLOCK, 1, covariance->solution, precision));
  const float mean = precision[0] / (float)vi_count_elements(lattice->image);
  vi_apply_inverse_real_fft(&lattice->fft, precision);
  size_t negative_count = 0;
  VI_PARALLEL_SUM(i, lattice->fft.size, negative_count += precision[i] < -0.05F * mean, negative_count);
  const bool is_valid = mean > 0 && negative_count == 0 && problem->power[0] > 0.25F;
  const float factor = problem->transfer ? 1 / problem->power[0] : shared / mean;
  VI_FOR_EACH(i, lattice->fft.size,
              precision[i] = is_valid ? vi_maxf(factor * precision[i], 1e-5F * shared) : shared);
  return VI_OK;
}

/* The nodes of the variance table are the ratios t = 2^(node / 2 - 40) of the data's precision to the
 * gradient's. */
static constexpr int NODE_COUNT = 160;

static float convert_to_node(float ratio) {
  return vi_minf(vi_maxf(2 * (logf(ratio) * (float)M_LOG2E + 40), 0), NODE_COUNT - 1.01F);
}

/* Tabulates the log of the mean over all frequencies of 1 / (t power + roughness). The frequencies are binned
 * by the exponent of power / roughness. */
static void tabulate_log_variance(const vi_image_covariance *covariance, float *table) {
  constexpr int BIN_COUNT = 100;
  const vi_image_state *state = covariance->state;
  const vi_lattice *lattice = &state->problem->lattice;
  const float *filter = covariance->system.filter[VI_GRADIENT_BLOCK];
  const size_t width = lattice->fft.stride / 2, step = (lattice->fft.size / 100'000) | 1;
  double weight[BIN_COUNT] = {}, weighted_ratio[BIN_COUNT] = {};
  for (size_t line = 0; line < lattice->fft.line_count; line++)
    for (size_t k = line ? line % step : step; k < width; k += step) {
      const size_t index = line * width + k;
      const double roughness = lattice->laplacian[index] * (filter ? vi_square(filter[index]) : 1);
      const double ratio =
          state->problem->power[index] * (state->data_gain ? state->data_gain[index] : 1) / roughness;
      const int bin = ilogb(fmin(fmax(ratio, 0x1p-60), 0x1p39)) + 60;
      weight[bin] += (double)step * lattice->multiplicity[k] / roughness;
      weighted_ratio[bin] += (double)step * lattice->multiplicity[k] / roughness * ratio;
    }
  for (int node = 0; node < NODE_COUNT; node++) {
    const double t = exp2(node / 2.0 - 40);
    double variance = lattice->multiplicity[0] / (t * state->problem->power[0] + 1e-30);
    for (int bin = 0; bin < BIN_COUNT; bin++)
      variance += weight[bin] * weight[bin] / (weight[bin] + t * weighted_ratio[bin] + 1e-300);
    table[node] = (float)log(variance);
  }
}

/* Replaces the data's precision by the sd. */
VI_VECTORISED static void look_up_sds(const float *table, const float *prior_precision, size_t count,
                                      float *values) {
#pragma omp simd
  for (size_t i = 0; i < count; i++) {
    const float position = convert_to_node(values[i] / prior_precision[i]);
    const int node = (int)position;
    const float log_variance = table[node] + (position - (float)node) * (table[node + 1] - table[node]);
    values[i] = sqrtf(expf(log_variance) / prior_precision[i]);
  }
}

/* Under a prior on the pixels the tilted distributions are the marginals, but for the local noise level. */
vi_status vi_approximate_image_sds(vi_context *cx, const vi_image_covariance *covariance, double *sd) {
  const vi_image_state *state = covariance->state;
  const vi_lattice *lattice = &state->problem->lattice;
  const size_t stride = lattice->fft.stride;
  float *values = covariance->rhs;
  VI_TRY(compute_local_data_precision(cx, covariance, values));
  if (state->prior.block == VI_GRADIENT_BLOCK) {
    const float *prior_precision = covariance->system.row_precision[VI_GRADIENT_BLOCK];
    float table[NODE_COUNT];
    tabulate_log_variance(covariance, table);
    VI_PARALLEL_FOR(lattice->fft.size, first, lattice->fft.size, stride,
                    look_up_sds(table, prior_precision + first, stride, values + first));
  } else {
    float *tilted = covariance->solution;
    const float cavity_variance = (float)get_prior_cavity_variance(state);
    const float shared = (float)state->system.precision[VI_DATA_BLOCK];
    vi_get_tilted_moments(state, VI_PIXEL_BLOCK, nullptr, tilted);
    VI_FOR_EACH(i, lattice->fft.size, {
      const float inflation = 1 + vi_minf(tilted[i], 1) * vi_maxf(shared / values[i] - 1, 0);
      values[i] = sqrtf(vi_maxf(tilted[i], MIN_TILTED_VARIANCE) * cavity_variance * inflation);
    });
  }
  vi_extract_image(lattice, values, (vi_units){.scale = state->problem->units.scale}, sd);
  return VI_OK;
}

/* out = scale A^-1 rhs. */
static vi_status solve_for_image(vi_context *cx, const vi_image_covariance *covariance,
                                 vi_image_solve_limits limits, double scale, double *out) {
  const vi_lattice *lattice = &covariance->state->problem->lattice;
  memset(covariance->solution, 0, lattice->fft.size * sizeof(float));
  VI_TRY(vi_solve_image_system(cx, &covariance->system, limits, covariance->rhs, covariance->solution));
  vi_apply_inverse_real_fft(&lattice->fft, covariance->solution);
  vi_extract_image(lattice, covariance->solution, (vi_units){.scale = scale}, out);
  return VI_OK;
}

/* Returns the factor by which the values were divided. */
static double load_spectrum(const vi_lattice *lattice, const double *values, float *spectrum) {
  const double scale =
      fmax(vi_compute_max_abs(vi_as_column(values, vi_count_elements(lattice->image))), 1e-300);
  vi_embed_image(lattice, values, (vi_units){.scale = scale}, 0, spectrum);
  vi_apply_real_fft(&lattice->fft, spectrum);
  return scale;
}

vi_status vi_apply_image_covariance(vi_context *cx, const vi_image_covariance *covariance, double *values) {
  const vi_image_problem *problem = covariance->state->problem;
  const double scale = load_spectrum(&problem->lattice, values, covariance->rhs);
  return solve_for_image(cx, covariance, PRODUCT_LIMITS, scale * vi_square(problem->units.scale), values);
}

vi_status vi_apply_image_resolution(vi_context *cx, const vi_image_covariance *covariance, double *values) {
  const vi_lattice *lattice = &covariance->state->problem->lattice;
  const double scale = load_spectrum(lattice, values, covariance->solution);
  vi_image_system data_term = covariance->system;
  data_term.precision[VI_GRADIENT_BLOCK] = data_term.precision[VI_PIXEL_BLOCK] = 0;
  memset(covariance->rhs, 0, lattice->fft.size * sizeof(float));
  VI_TRY(vi_add_precision_product(cx, &data_term, VI_DATA_BLOCK, 1, covariance->solution, covariance->rhs));
  return solve_for_image(cx, covariance, PRODUCT_LIMITS, scale, values);
}

/* rows = W^(1/2) e, for white e. */
static void draw_weighted_noise(vi_random *random, const float *precision, size_t size, float *rows) {
  double normals[VI_CHUNK_SIZE];
  for (size_t first = 0; first < size; first += VI_CHUNK_SIZE) {
    const size_t count = vi_min(VI_CHUNK_SIZE, size - first);
    vi_draw_normals(random, normals, count);
    for (size_t i = 0; i < count; i++)
      rows[first + i] = sqrtf(precision[first + i]) * (float)normals[i];
  }
}

/* Perturbation-optimisation sampling: with A = sum B' W B, solve A x = sum B' W^(1/2) e. */
vi_status vi_draw_image_deviation(vi_context *cx, const vi_image_covariance *covariance, vi_random *random,
                                  double *deviation) {
  const vi_image_system *system = &covariance->system;
  const vi_image_problem *problem = system->problem;
  const vi_lattice *lattice = &problem->lattice;
  const vi_image_block block = covariance->state->prior.block;
  draw_weighted_noise(random, system->row_precision[VI_DATA_BLOCK], problem->data_size, system->rows);
  VI_TRY(vi_back_project_rows(cx, system, VI_DATA_BLOCK, system->rows, false, covariance->rhs));
  if (block == VI_GRADIENT_BLOCK) {
    for (size_t component = 0; component < lattice->axis_count; component++)
      draw_weighted_noise(random, system->row_precision[block], lattice->fft.size,
                          system->gradient[component]);
    vi_apply_gradient_adjoint(lattice, system->gradient, system->rows);
  } else {
    draw_weighted_noise(random, system->row_precision[block], lattice->fft.size, system->rows);
  }
  VI_TRY(vi_back_project_rows(cx, system, block, system->rows, true, covariance->rhs));
  return solve_for_image(cx, covariance, DRAW_LIMITS, problem->units.scale, deviation);
}
