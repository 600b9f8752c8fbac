/* The sweeps of the image solver: a Gaussian solve, the moments of each block, and new sites. */
#include "infer/image/state.h"

#include "stats/random.h"

/* The limits of a site precision over its cavity's, and of the cavity's share in a marginal precision. */
static constexpr double MIN_SITE_RATIO = 1e-3;
static constexpr double MAX_SITE_RATIO = 1e3;
static constexpr double MIN_CAVITY_FRACTION = 1e-3;

/* Outliers are classified at every third sweep up to this one, and then stay fixed. */
static constexpr size_t LAST_CLASSIFYING_SWEEP = 10;

/* The noise sd starts no lower than this. Its variance falls by the factor after each sweep that leaves the
 * exterior within the tolerance, in sds. */
static constexpr double INITIAL_NOISE_SD = 0.01;
static constexpr double ANNEALING_FACTOR = 0.6;
static constexpr double ANNEALING_TOLERANCE = 0.05;

/* The initial scale of a mixture, over the variance of a Gaussian prior; and the exponent of its updates. */
static constexpr double INITIAL_SCALE_RATIO = 0.2;
static constexpr double SCALE_STEP = 3;

static constexpr double DATA_DAMPING = 0.8;
static constexpr double PRIOR_DAMPING = 0.7;
static constexpr double STABLE_DAMPING = 2.5;

/* Convergence: the first two are in sds, and the last is relative. */
static constexpr double MISMATCH_TOLERANCE = 0.05;
static constexpr double EXTERIOR_TOLERANCE = 0.1;
static constexpr double LOO_TOLERANCE = 0.0017;

/* For `spikes`: the detection limit, and the site precision over that of the matched filter. */
static constexpr double SPIKE_Z_SCORE = 3;
static constexpr double SPIKE_PRECISION_RATIO = 0.3;
static constexpr size_t MIN_SPIKE_SWEEPS = 80;

/* With a `map`: the conjugate-gradient iterations of a sweep, and those of the probe at every few sweeps. */
static constexpr size_t MEAN_ITERATION_COUNT = 3;
static constexpr size_t PROBE_ITERATION_COUNT = 6;
static constexpr size_t PROBE_INTERVAL = 4;
static constexpr double MIN_SAMPLED_CAVITY_FRACTION = 0.03;

static void fill_prior_filter(const vi_image_state *state, float *filter) {
  const vi_lattice *lattice = &state->problem->lattice;
  const float *laplacian = lattice->laplacian;
  const float smoothing = (float)state->prior.smoothing;
  const bool is_second_order = state->prior.is_second_order;
  VI_FOR_EACH(k, lattice->fft.size / 2, {
    const float sharpening = 1 + smoothing * laplacian[k];
    filter[k] = is_second_order ? sqrtf(laplacian[k]) : sharpening;
  });
}

/* Stationary noise is white noise plus a latent Gaussian field, which the solve integrates out. */
static void fill_data_gain(const vi_image_state *state) {
  const vi_lattice *lattice = &state->problem->lattice;
  const vi_image_noise *noise = &state->problem->noise;
  const size_t width = lattice->fft.stride / 2;
  const double ratio = noise->colour * state->system.precision[VI_DATA_BLOCK];
  float *gain = state->data_gain;
  for (size_t k = 0; k < width; k++)
    gain[k] = (float)(ratio * exp(-noise->colour_decay * vi_square(vi_get_lattice_frequency(lattice, 2, k))));
  for (size_t line = lattice->fft.line_count; line-- > 0;) {
    const float factor = (float)exp(-noise->colour_decay * vi_get_squared_line_frequency(lattice, line));
    for (size_t k = 0; k < width; k++)
      gain[line * width + k] = 1 / (1 + factor * gain[k]);
  }
}

static double compute_typical_noise_precision(const vi_image_problem *problem) {
  const vi_image_noise *noise = &problem->noise;
  const size_t step = problem->data_size / 20'000 | 1;
  double sum = 0, count = 0;
  for (size_t i = 0; i < problem->data_size; i += count > 0 ? step : 1) {
    const double level =
        noise->has_counts ? fmax(problem->data[i] + noise->count_offset, noise->variance) : 1;
    sum += problem->weight[i] > 0 ? level / problem->weight[i] : 0;
    count += problem->weight[i] > 0;
  }
  return count / (sum * noise->variance);
}

static void allocate_block(vi_pool *pool, vi_image_block block, vi_image_state *state) {
  const vi_lattice *lattice = &state->problem->lattice;
  const size_t size = block == VI_DATA_BLOCK ? state->problem->data_size : lattice->fft.size;
  state->mean[block] = VI_NEW(pool, float, size);
  for (size_t component = 0; component < (block == VI_GRADIENT_BLOCK ? lattice->axis_count : 1); component++)
    state->shift[block][component] = VI_NEW(pool, float, size);
}

static void initialise_sites(vi_image_state *state, double gradient_variance) {
  const vi_image_problem *problem = state->problem;
  double *precision = state->system.precision;
  const double noise_precision = compute_typical_noise_precision(problem);
  const bool is_annealed = problem->transfer && !state->data_gain && !problem->noise.has_counts &&
                           state->prior.shape != VI_MIXTURE_SPIKES;
  const double inflation = is_annealed ? fmax(noise_precision * vi_square(INITIAL_NOISE_SD), 1) : 1;
  state->noise_variance = inflation * problem->noise.variance;
  state->min_noise_variance =
      is_annealed ? noise_precision * vi_square(INITIAL_NOISE_SD) * problem->noise.variance : 0;
  precision[VI_DATA_BLOCK] = noise_precision / inflation;
  precision[state->prior.block] = state->prior.shape == VI_MIXTURE_SPIKES
                                      ? SPIKE_PRECISION_RATIO * vi_get_matched_precision(state)
                                      : 1 / gradient_variance;
  if (state->mean[VI_PIXEL_BLOCK] && state->prior.block != VI_PIXEL_BLOCK)
    precision[VI_PIXEL_BLOCK] = MIN_SITE_RATIO / fmax(gradient_variance, 1);
  state->scale = gradient_variance * (state->prior.shape == VI_MIXTURE_GAUSSIAN ? 1 : INITIAL_SCALE_RATIO);
  const float data_precision = (float)precision[VI_DATA_BLOCK];
  float *shift = state->shift[VI_DATA_BLOCK][0];
  VI_FOR_EACH(i, problem->data_size, shift[i] = data_precision * problem->data[i]);
  if (state->prior.block != VI_PIXEL_BLOCK)
    return;
  const bool starts_at_background = state->prior.shape == VI_MIXTURE_SPIKES && problem->transfer;
  state->centre = starts_at_background ? problem->median / problem->transfer[0]
                                       : -problem->units.offset / problem->units.scale;
  const vi_real_fft *fft = &problem->lattice.fft;
  for (size_t line = 0; line < fft->line_count; line++)
    for (size_t i = 0; i < fft->extents.length[2]; i++)
      state->shift[VI_PIXEL_BLOCK][0][line * fft->stride + i] =
          (float)(state->centre * precision[VI_PIXEL_BLOCK]);
}

vi_status vi_create_image_state(vi_context *cx, vi_pool *pool, const vi_image_problem *problem,
                                vi_image_prior prior, double gradient_variance, vi_image_state *state) {
  const vi_lattice *lattice = &problem->lattice;
  const bool has_filter = prior.smoothing > 0 || prior.is_second_order;
  *state = (vi_image_state){.problem = problem,
                            .prior = prior,
                            .spectrum = vi_allocate_field(pool, lattice),
                            .data_gain =
                                problem->noise.colour > 0 ? vi_allocate_multiplier(pool, lattice) : nullptr};
  state->velocity = VI_NEW(pool, float, problem->data_size);
  float *filter = has_filter ? vi_allocate_multiplier(pool, lattice) : nullptr;
  for (vi_image_block block = 0; block < VI_IMAGE_BLOCK_COUNT; block++)
    if (block == VI_DATA_BLOCK || block == prior.block || (block == VI_PIXEL_BLOCK && problem->lower))
      allocate_block(pool, block, state);
  VI_TRY(vi_create_image_system(cx, pool, problem, false, &state->system));
  initialise_sites(state, gradient_variance);
  if (filter)
    fill_prior_filter(state, filter);
  if (state->data_gain)
    fill_data_gain(state);
  state->system.filter[VI_GRADIENT_BLOCK] = filter;
  state->system.filter[VI_DATA_BLOCK] = state->data_gain;
  return VI_OK;
}

/* For a problem with a `map`, whose variances come from a random probe u and the solution y of A y = u. */
typedef struct {
  float *probe, *probe_rows, *solution, *residual;
  double correction[VI_IMAGE_BLOCK_COUNT]; /* the sampled variance over the preconditioner's */
} map_solver;

static vi_status create_map_solver(vi_context *cx, vi_pool *pool, const vi_image_state *state,
                                   map_solver *solver) {
  const vi_image_problem *problem = state->problem;
  const vi_lattice *lattice = &problem->lattice;
  *solver = (map_solver){.probe = vi_allocate_field(pool, lattice),
                         .probe_rows = vi_allocate_field(pool, lattice),
                         .solution = vi_allocate_field(pool, lattice),
                         .residual = vi_allocate_field(pool, lattice)};
  VI_TRY(vi_check_allocation(cx, pool));
  const vi_matrix signs = state->system.map_workspace.unknowns;
  vi_draw_rademacher((vi_random){.family = VI_STREAM_PROBES, .stream = 1}, 0, signs.values, signs.rows);
  vi_embed_image(lattice, signs.values, (vi_units){.scale = 1}, 0, solver->probe);
  vi_apply_real_fft(&lattice->fft, solver->probe);
  return VI_OK;
}

/* The term B' W B of a block has trace(A^-1 B' W B) = E[u' B' W B y]. */
static vi_status update_corrections(vi_context *cx, const vi_image_state *state, map_solver *solver) {
  const vi_image_system *system = &state->system;
  const vi_lattice *lattice = &state->problem->lattice;
  const size_t bytes = lattice->fft.size * sizeof(float);
  memcpy(solver->residual, solver->probe, bytes);
  VI_TRY(vi_add_precision_product(cx, system, VI_DATA_BLOCK, -1, solver->solution, solver->residual));
  const vi_image_solve_limits limits = {.max_iterations = PROBE_ITERATION_COUNT};
  VI_TRY(vi_solve_image_system(cx, system, limits, solver->residual, solver->solution));
  const double pixel_count = (double)vi_count_elements(lattice->image);
  const double row_counts[] = {(double)state->problem->row_count, pixel_count * (double)lattice->axis_count,
                               pixel_count};
  double later_trace = 0;
  for (vi_image_block block = VI_IMAGE_BLOCK_COUNT; block-- > 0;) {
    memset(solver->residual, 0, bytes);
    VI_TRY(vi_add_precision_product(cx, system, block, 1, solver->solution, solver->residual));
    const double trace = vi_dot_spectra(lattice, solver->probe, solver->residual);
    const double expected = row_counts[block] * system->precision[block] * system->variance[block];
    solver->correction[block] = expected > 0 ? fmin(fmax((trace - later_trace) / expected, 0.05), 20) : 1;
    later_trace = trace;
  }
  return VI_OK;
}

/* Adds the spectrum of B' shift for each block B. With a `map` it is that of the residual at the last mean.
 */
static vi_status back_project_shifts(vi_context *cx, const vi_image_state *state, float *out) {
  const vi_image_problem *problem = state->problem;
  const float precision = problem->map.ops ? (float)state->system.precision[VI_DATA_BLOCK] : 0;
  for (vi_image_block block = 0; block < VI_IMAGE_BLOCK_COUNT; block++) {
    float *rows = state->mean[block];
    const float *shift = state->shift[block][0];
    if (!rows)
      continue;
    if (block == VI_DATA_BLOCK)
      VI_FOR_EACH(i, problem->data_size, rows[i] = precision > 0 ? shift[i] - precision * rows[i] : shift[i]);
    else if (block == VI_GRADIENT_BLOCK)
      vi_apply_gradient_adjoint(&problem->lattice, state->shift[block], rows);
    else
      VI_FOR_EACH(i, problem->lattice.fft.size, rows[i] = shift[i]);
    VI_TRY(vi_back_project_rows(cx, &state->system, block, rows, block != VI_DATA_BLOCK, out));
  }
  return VI_OK;
}

/* Turns the spectrum of the data's shifts into that of the mean of the latent noise field, less the part that
 * depends on x. Returns the variance of that field at a fixed x. */
static double condition_latent_noise(const vi_image_state *state) {
  const vi_lattice *lattice = &state->problem->lattice;
  const size_t width = lattice->fft.stride / 2;
  const float white_variance = (float)(1 / state->system.precision[VI_DATA_BLOCK]);
  double variance = 0;
  for (size_t line = 0; line < lattice->fft.line_count; line++) {
    float *spectrum = state->mean[VI_DATA_BLOCK] + line * lattice->fft.stride;
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t k = 0; k < width; k++) {
      const float factor = white_variance * (1 - state->data_gain[line * width + k]);
      spectrum[2 * k] *= factor;
      spectrum[2 * k + 1] *= factor;
      sum += lattice->multiplicity[k] * factor;
    }
    variance += sum;
  }
  return variance;
}

static vi_status solve_gaussian(vi_context *cx, vi_image_state *state, map_solver *solver) {
  vi_image_system *system = &state->system;
  const vi_lattice *lattice = &state->problem->lattice;
  vi_update_image_diagonal(system, state->data_gain);
  if (solver) {
    if (state->sweep_count % PROBE_INTERVAL == 0)
      VI_TRY(update_corrections(cx, state, solver));
    VI_TRY(back_project_shifts(cx, state, solver->residual));
    VI_TRY(vi_add_precision_product(cx, system, VI_GRADIENT_BLOCK, -1, state->spectrum, solver->residual));
    const vi_image_solve_limits limits = {.max_iterations = state->sweep_count ? MEAN_ITERATION_COUNT : 10};
    VI_TRY(vi_solve_image_system(cx, system, limits, solver->residual, state->spectrum));
  } else {
    VI_TRY(back_project_shifts(cx, state, state->spectrum));
    vi_multiply_spectrum(lattice, (vi_spectral_product){.in = state->spectrum,
                                                        .out = state->spectrum,
                                                        .multiplier = system->inverse_diagonal,
                                                        .factor = 1});
  }
  if (state->data_gain)
    system->variance[VI_DATA_BLOCK] += condition_latent_noise(state);
  for (vi_image_block block = 0; block < VI_IMAGE_BLOCK_COUNT; block++) {
    if (!state->mean[block])
      continue;
    const bool is_added = block == VI_DATA_BLOCK && state->data_gain;
    VI_TRY(vi_project_spectrum(cx, system, block, state->spectrum, is_added, state->mean[block]));
    system->variance[block] *= solver ? solver->correction[block] : 1;
    const double cavity_fraction = 1 - system->precision[block] * system->variance[block];
    state->cavity_variance[block] =
        system->variance[block] /
        fmax(cavity_fraction, solver ? MIN_SAMPLED_CAVITY_FRACTION : MIN_CAVITY_FRACTION);
  }
  if (state->prior.shape == VI_MIXTURE_SPIKES)
    state->cavity_variance[VI_PIXEL_BLOCK] = 1 / system->precision[VI_PIXEL_BLOCK];
  return VI_OK;
}

static double clamp(double value, double low, double high) { return fmin(fmax(value, low), high); }

static bool is_bound_block(const vi_image_state *state, vi_image_block block) {
  return block == VI_PIXEL_BLOCK && state->prior.block != block;
}

static bool is_threshold_block(const vi_image_state *state, vi_image_block block) {
  return block == VI_PIXEL_BLOCK && state->prior.shape == VI_MIXTURE_SPIKES;
}

/* The progress of the sweeps. */
typedef struct {
  vi_block_statistics blocks[VI_IMAGE_BLOCK_COUNT];
  double mismatch; /* the largest rms difference of a block's tilted and marginal means, in sds */
  double loo_change, scale_change; /* relative */
  double min_mismatch, damping_factor;
  bool is_annealing;
} sweep_progress;

/* A source is kept if its matched filter exceeds SPIKE_Z_SCORE sds of the noise. */
static void tabulate_prior(vi_image_state *state) {
  const vi_image_block block = state->prior.block;
  const size_t component_count = block == VI_GRADIENT_BLOCK ? state->problem->lattice.axis_count : 1;
  if (is_threshold_block(state, block))
    vi_tabulate_garrote(vi_square(SPIKE_Z_SCORE) * state->cavity_variance[block] *
                            vi_get_matched_precision(state),
                        &state->table);
  else
    vi_tabulate_scale_mixture(state->prior.shape, component_count,
                              state->scale / state->cavity_variance[block], &state->table);
}

static void measure_blocks(vi_image_state *state, sweep_progress *progress) {
  vi_block_statistics *blocks = progress->blocks;
  tabulate_prior(state);
  progress->mismatch = 0;
  for (vi_image_block block = 0; block < VI_IMAGE_BLOCK_COUNT; block++) {
    if (!state->mean[block])
      continue;
    blocks[block] =
        block == VI_DATA_BLOCK ? vi_measure_data_block(state) : vi_measure_prior_block(state, block);
    const double variance_ratio = state->system.variance[block] / state->cavity_variance[block];
    progress->mismatch = fmax(progress->mismatch, sqrt(blocks[block].mismatch / variance_ratio));
  }
  const bool counts_sources = is_threshold_block(state, VI_PIXEL_BLOCK) && state->problem->transfer;
  const double leverage =
      counts_sources ? blocks[VI_PIXEL_BLOCK].tilted_variance : blocks[VI_DATA_BLOCK].leverage;
  const double loo_error = blocks[VI_DATA_BLOCK].misfit / vi_square(fmax(1 - leverage, MIN_CAVITY_FRACTION));
  progress->loo_change = fabs(loo_error - state->loo_error) / (loo_error + VI_MIN_IMAGE_VARIANCE);
  state->loo_error = loo_error;
  state->leverage = leverage;
}

/* Nesterov's schedule. Rows whose precision differs from the shared one make the steps oscillate, and then
 * allow less. */
static double choose_momentum(const vi_image_state *state, const sweep_progress *progress) {
  const vi_image_problem *problem = state->problem;
  const double observed_fraction = (double)problem->observed_count / (double)problem->row_count;
  const bool is_uniform = !problem->noise.has_counts && !problem->noise.has_outliers && !problem->has_sigmas;
  const double limit = is_uniform && (progress->is_annealing || state->sweep_count < 30) ? 0.9 : 0.7;
  const double sweep = (double)state->sweep_count;
  return clamp(sweep / (sweep + 3), 0.7, limit) * vi_square(observed_fraction);
}

/* A site's step is stable up to a damping of about 2 / (1 + r), where r is the larger ratio of the site's
 * precision and the cavity's. A projection or a mode has the same fixed point for any cavity variance, so
 * those blocks use r = 1, which is ADMM. */
static vi_site_step choose_step(vi_image_state *state, vi_image_block block, const sweep_progress *progress) {
  const double precision = state->system.precision[block];
  const double ratio = clamp(1 / progress->blocks[block].tilted_variance - 1, MIN_SITE_RATIO, MAX_SITE_RATIO);
  vi_site_step step = {.precision = ratio / state->cavity_variance[block], .damping = PRIOR_DAMPING};
  if (block == VI_DATA_BLOCK) {
    step.precision = state->data_gain ? precision : step.precision;
    step.damping = DATA_DAMPING;
    step.momentum = choose_momentum(state, progress) * progress->damping_factor;
  } else if (is_threshold_block(state, block)) {
    /* The threshold is not convex, so the damping must fall to end a limit cycle. */
    step.precision = SPIKE_PRECISION_RATIO * vi_get_matched_precision(state);
    step.damping *= pow(0.9, fmax((double)state->sweep_count - (double)MIN_SPIKE_SWEEPS, 0));
  } else if (is_bound_block(state, block)) {
    step.precision = clamp(ratio, 0.05, 0.5) / state->cavity_variance[block];
    state->cavity_variance[block] = 1 / fmax(precision, step.precision);
  } else if (state->prior.shape != VI_MIXTURE_GAUSSIAN) {
    step.damping = fmin(step.damping, STABLE_DAMPING / (1 + fmax(ratio, 1 / ratio)));
  }
  step.damping *= progress->damping_factor;
  return step;
}

static void update_sites(vi_image_state *state, const sweep_progress *progress) {
  for (vi_image_block block = 0; block < VI_IMAGE_BLOCK_COUNT; block++) {
    if (!state->mean[block])
      continue;
    const vi_site_step step = choose_step(state, block, progress);
    if (block == VI_DATA_BLOCK)
      vi_update_data_sites(state, step);
    else
      vi_update_prior_sites(state, block, step);
    state->system.precision[block] += step.damping * (step.precision - state->system.precision[block]);
    if (block == state->prior.block)
      state->prior_damping = step.damping;
  }
}

/* Low noise amplifies the errors of the exterior, so the variance falls only as fast as that converges. */
static void update_noise_variance(vi_image_state *state, sweep_progress *progress) {
  const vi_block_statistics *data = &progress->blocks[VI_DATA_BLOCK];
  const vi_image_noise *noise = &state->problem->noise;
  const bool is_fixed =
      noise->is_fixed || (is_threshold_block(state, VI_PIXEL_BLOCK) && state->problem->transfer);
  if (data->free_mismatch < vi_square(ANNEALING_TOLERANCE))
    state->min_noise_variance *= ANNEALING_FACTOR;
  const double estimate = is_fixed ? noise->variance : state->noise_variance * clamp(data->energy, 0.3, 3);
  state->noise_variance = fmax(estimate, fmax(state->min_noise_variance, noise->min_variance));
  progress->is_annealing = state->noise_variance == state->min_noise_variance;
}

/* The prior's normaliser scales with the number of unknowns that no bound holds. */
static void update_prior(vi_image_state *state, sweep_progress *progress) {
  const vi_block_statistics *prior = &progress->blocks[state->prior.block];
  const vi_image_system *system = &state->system;
  const double pixel_leverage = system->precision[VI_PIXEL_BLOCK] * system->variance[VI_PIXEL_BLOCK];
  if (is_threshold_block(state, state->prior.block))
    return;
  const double free_fraction = is_bound_block(state, VI_PIXEL_BLOCK) ? fmax(1 - pixel_leverage, 0.1) : 1;
  const double factor = clamp(pow(prior->energy / free_fraction, SCALE_STEP * state->prior_damping), 0.2, 5);
  const double min_scale = 1e-3 * state->cavity_variance[state->prior.block];
  const double scale =
      state->prior.fixed_scale > 0 ? state->prior.fixed_scale : fmax(state->scale * factor, min_scale);
  progress->scale_change = fabs(log(scale / state->scale));
  state->scale = scale;
}

/* A mismatch that has grown well beyond its least value indicates an oscillation. */
static void adapt_damping(sweep_progress *progress) {
  if (progress->mismatch > fmax(3 * progress->min_mismatch, 0.5)) {
    progress->damping_factor = fmax(0.7 * progress->damping_factor, 0.1);
    progress->min_mismatch = progress->mismatch / 2;
  }
  progress->min_mismatch = fmin(progress->min_mismatch, progress->mismatch);
}

/* The brightest point sources keep exchanging flux between adjacent pixels long after the fit is final. */
static bool has_converged(const vi_image_state *state, const sweep_progress *progress) {
  if (is_threshold_block(state, VI_PIXEL_BLOCK))
    return state->sweep_count >= MIN_SPIKE_SWEEPS && progress->loo_change < LOO_TOLERANCE;
  return progress->mismatch < MISMATCH_TOLERANCE && progress->loo_change < LOO_TOLERANCE &&
         progress->scale_change < 0.1 &&
         progress->blocks[VI_DATA_BLOCK].free_mismatch < vi_square(EXTERIOR_TOLERANCE) &&
         !progress->is_annealing;
}

vi_status vi_run_image_sweeps(vi_context *cx, vi_image_state *state, size_t min_sweeps, size_t max_sweeps) {
  VI_SCRATCH(scratch);
  map_solver solver;
  const bool has_map = state->problem->map.ops, has_outliers = state->problem->noise.has_outliers;
  if (has_map)
    VI_TRY(create_map_solver(cx, &scratch, state, &solver));
  sweep_progress progress = {.min_mismatch = INFINITY, .damping_factor = 1};
  while (true) {
    VI_TRY(vi_report_progress(cx, "sweeping", (double)state->sweep_count / (double)max_sweeps));
    VI_TRY(solve_gaussian(cx, state, has_map ? &solver : nullptr));
    const bool is_classifying = has_outliers && state->sweep_count < LAST_CLASSIFYING_SWEEP;
    if (is_classifying && state->sweep_count % 3 == 0)
      vi_classify_outliers(state);
    measure_blocks(state, &progress);
    if (!isfinite(state->loo_error))
      return VI_FAIL(cx, VI_ERROR_NUMERIC, "the image solver diverged at sweep %zu", state->sweep_count + 1);
    state->sweep_count++;
    state->converged = !is_classifying && state->sweep_count >= min_sweeps && has_converged(state, &progress);
    if (state->converged || state->sweep_count >= max_sweeps)
      return VI_OK;
    adapt_damping(&progress);
    if (is_threshold_block(state, VI_PIXEL_BLOCK))
      state->centre += progress.blocks[VI_PIXEL_BLOCK].mean_shift;
    update_sites(state, &progress);
    update_noise_variance(state, &progress);
    update_prior(state, &progress);
  }
}
