/* The priors of the image solver, and the choice among them by generalised cross-validation. */
#include "infer/image/channel_fit.h"

static const vi_image_prior NAMED_PRIORS[] = {
    [VI_IMAGE_SPIKES] = {.name = "spikes", .block = VI_PIXEL_BLOCK, .shape = VI_MIXTURE_SPIKES},
    [VI_IMAGE_TV] = {.name = "tv", .block = VI_GRADIENT_BLOCK, .shape = VI_MIXTURE_LAPLACE},
    [VI_IMAGE_SPARSE] = {.name = "sparse", .block = VI_PIXEL_BLOCK, .shape = VI_MIXTURE_LAPLACE},
    [VI_IMAGE_IDENTITY] = {.name = "identity", .block = VI_PIXEL_BLOCK},
    [VI_IMAGE_DIFF1] = {.name = "diff1", .block = VI_GRADIENT_BLOCK},
    [VI_IMAGE_DIFF2] = {.name = "diff2", .block = VI_GRADIENT_BLOCK, .is_second_order = true}};

/* The smoothings of `edges`. A blurred scene starts at the second, which suits sampled photographs. */
static constexpr double SMOOTHINGS[] = {0, 0.25, 1.2, 5};

static constexpr size_t MIN_SWEEP_COUNT = 8;
static constexpr size_t TRIAL_SWEEP_COUNT = 12;

/* The relative gain in the leave-one-out error that a candidate needs. A sharper prior that is wrong costs
 * much more in the solution than in the fit. */
static constexpr double MIN_SMOOTHER_GAIN = 0.003;
static constexpr double MIN_SHARPER_GAIN = 0.01;
static constexpr double MIN_SPIKES_GAIN = 0.05;
static constexpr double MIN_CLEAR_GAIN = 0.2;

/* Above this leverage, a sharper prior takes noise for detail. */
static constexpr double MAX_SHARPER_LEVERAGE = 0.4;

/* The largest median of a field of point sources, for data from -1 to 1. */
static constexpr double MAX_SPIKES_MEDIAN = -0.4;

typedef struct {
  const vi_image_problem *problem;
  double gradient_variance;
  vi_pool pools[2];
  size_t best_pool;
  vi_image_state best;
  size_t count;
} prior_search;

static void clear_search(prior_search *search) {
  vi_clear_pool(&search->pools[0]);
  vi_clear_pool(&search->pools[1]);
}

static vi_image_prior make_edges_prior(size_t level) {
  return (vi_image_prior){
      .name = "edges", .block = VI_GRADIENT_BLOCK, .shape = VI_MIXTURE_EDGES, .smoothing = SMOOTHINGS[level]};
}

static vi_status try_prior(vi_context *cx, prior_search *search, vi_image_prior prior, double min_gain,
                           bool *is_better) {
  const size_t spare = 1 - search->best_pool;
  vi_image_state state;
  vi_clear_pool(&search->pools[spare]);
  VI_TRY(vi_create_image_state(cx, &search->pools[spare], search->problem, prior, search->gradient_variance,
                               &state));
  VI_TRY(vi_run_image_sweeps(cx, &state, TRIAL_SWEEP_COUNT, TRIAL_SWEEP_COUNT));
  *is_better = search->count++ == 0 || state.loo_error < (1 - min_gain) * search->best.loo_error;
  if (*is_better) {
    search->best = state;
    search->best_pool = spare;
  }
  return VI_OK;
}

/* True if the median is near the least datum and 10 sds below the largest, and hardly any pixel is 4 sds
 * below it. */
static bool has_flat_dark_background(const vi_image_problem *problem) {
  const vi_image_noise *noise = &problem->noise;
  const double level = noise->has_counts ? fmax(problem->median + noise->count_offset, noise->variance) : 1;
  size_t dark_count = 0;
  for (size_t i = 0; i < problem->data_size; i++) {
    const double depth = problem->median - problem->data[i];
    dark_count += depth > 0 && depth * depth * problem->weight[i] > 16 * level * noise->variance;
  }
  const bool has_bright_peak =
      problem->has_sigmas || vi_square(1 - problem->median) > 100 * level * noise->variance;
  return problem->median < MAX_SPIKES_MEDIAN && has_bright_peak && 500 * dark_count < problem->observed_count;
}

/* Moves to smoother priors while they improve. */
static vi_status search_priors(vi_context *cx, bool is_automatic, prior_search *search) {
  const vi_image_problem *problem = search->problem;
  const size_t start = problem->transfer ? 1 : 0;
  bool is_better = true;
  size_t level = start;
  for (; level < VI_COUNT(SMOOTHINGS) && is_better; level++)
    VI_TRY(try_prior(cx, search, make_edges_prior(level), MIN_SMOOTHER_GAIN, &is_better));
  if (is_automatic && is_better)
    VI_TRY(try_prior(cx, search, NAMED_PRIORS[VI_IMAGE_DIFF2], MIN_SMOOTHER_GAIN, &is_better));
  /* A trial that is still lowering its noise variance favours any prior that fits more closely. */
  const bool is_annealing = search->best.noise_variance <= search->best.min_noise_variance;
  if (start == 1 && search->best.prior.smoothing == SMOOTHINGS[1] &&
      search->best.leverage < MAX_SHARPER_LEVERAGE)
    VI_TRY(try_prior(cx, search, make_edges_prior(0), is_annealing ? MIN_CLEAR_GAIN : MIN_SHARPER_GAIN,
                     &is_better));
  if (start == 1 && is_automatic && has_flat_dark_background(problem))
    VI_TRY(try_prior(cx, search, NAMED_PRIORS[VI_IMAGE_SPIKES], MIN_SPIKES_GAIN, &is_better));
  return VI_OK;
}

static vi_status choose_prior(vi_context *cx, const vi_image_model *model, vi_channel_fit *fit,
                              vi_image_prior *prior) {
  VI_SCRATCH(scratch);
  vi_image_problem patch;
  VI_TRY(vi_crop_detailed_patch(cx, &scratch, &fit->problem, &patch));
  [[gnu::cleanup(clear_search)]] prior_search search = {.problem = &patch,
                                                        .gradient_variance = fit->gradient_variance};
  VI_TRY(search_priors(cx, model->prior == VI_IMAGE_AUTO, &search));
  *prior = search.best.prior;
  fit->candidate_count = search.count;
  return VI_OK;
}

vi_status vi_fit_image_prior(vi_context *cx, vi_pool *pool, const vi_image_model *model, double lambda,
                             size_t max_sweeps, vi_channel_fit *fit) {
  vi_image_prior prior = NAMED_PRIORS[model->prior];
  /* The latent field of stationary noise fits the data under any prior, so it hides their differences. */
  if (!prior.name && fit->problem.noise.colour > 0)
    prior = make_edges_prior(1);
  if (!prior.name)
    VI_TRY(choose_prior(cx, model, fit, &prior));
  const double precision = prior.shape == VI_MIXTURE_GAUSSIAN ? lambda : lambda * lambda;
  prior.fixed_scale = lambda > 0 ? 1 / (precision * vi_square(fit->problem.units.scale)) : 0;
  VI_TRY(vi_create_image_state(cx, pool, &fit->problem, prior, fit->gradient_variance, &fit->state));
  return vi_run_image_sweeps(cx, &fit->state, MIN_SWEEP_COUNT, max_sweeps);
}
