/* A pilot fit, under the model's single penalty and without bounds, gives the initial scales.
 * Draws of the adaptive posterior then replace it. */
#include "driver/adaptive_prior.h"

#include "driver/adaptive_bounds.h"
#include "driver/adaptive_noise.h"
#include "driver/penalty_choice.h"
#include "driver/sampling.h"
#include "infer/adaptive/compressed.h"
#include "infer/adaptive/sampler.h"

static constexpr size_t MIN_UNKNOWN_COUNT = 8;
static constexpr size_t MIN_ROW_COUNT = 4; /* beyond the extra columns */
static const char RANK_OBSTACLE[] = "a numerical rank above 400";

typedef struct {
  const vi_model *original;
  const vi_model *matern_model, *log_smooth_model; /* as the results describe them */
  const vi_settings *settings;
  vi_matrix data;
  vi_solution *const *solutions;
  const char **obstacles; /* of each data set; nullptr where it has the adaptive prior */
} adaptive_batch;

const char *vi_find_single_penalty_setting(const vi_settings *settings) {
  const struct {
    bool is_set;
    const char *name;
  } options[] = {
      {!isnan(settings->eta), "--eta"},
      {!isnan(settings->lambda), "--lambda"},
      {!isnan(settings->lambda_prior.shape), "--lambda-prior"},
      {!isnan(settings->tau_prior.shape), "--tau-prior"},
      {settings->preset != VI_PRESET_DEFAULT, "--preset"},
      {!isnan(settings->adapt), "--adapt"},
      {settings->profile_nu, "--profile-nu"},
      {vi_get_noise_family(settings) == VI_NOISE_POISSON, "--noise poisson"},
      {settings->method != VI_REFINED && settings->method != VI_MCMC, "a --method other than refined"}};
  for (size_t k = 0; k < VI_COUNT(options); k++)
    if (options[k].is_set)
      return options[k].name;
  return nullptr;
}

/* What the adaptive priors do not support in this model; or nullptr. */
static const char *find_model_obstacle(const vi_model *model) {
  const struct {
    bool applies;
    const char *name;
  } obstacles[] = {{model->nonlinear, "a nonlinear model"},
                   {model->grid.axis_count > 1, "a grid with several axes"},
                   {model->system, "the engines for large problems"},
                   {model->has_given_ends, "--ends"},
                   {model->prior_choice == VI_PRIOR_ADAPTIVE && model->bounds.low, "bounds"}};
  for (size_t k = 0; k < VI_COUNT(obstacles); k++)
    if (obstacles[k].applies)
      return obstacles[k].name;
  return nullptr;
}

static const char *get_prior_name(vi_prior_choice choice) {
  return choice == VI_PRIOR_LOG_SMOOTH ? "log-smooth" : "adaptive";
}

/* The model that a result describes: it has the prior's name, and for log-smooth that prior's bounds. */
static vi_status create_result_model(vi_context *cx, vi_pool *pool, const vi_model *original,
                                     vi_prior_choice choice, const vi_model **result) {
  vi_model *model = VI_NEW(pool, vi_model, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *model = *original;
  model->prior.name = get_prior_name(choice);
  model->prior.fixed = true;
  model->prior_choice = choice;
  *result = model;
  return choice == VI_PRIOR_LOG_SMOOTH ? vi_create_log_smooth_bounds(cx, pool, original, &model->bounds)
                                       : VI_OK;
}

static vi_status whiten_columns(vi_context *cx, vi_pool *pool, const vi_whitening *whitening, vi_matrix a,
                                vi_matrix *out) {
  const bool is_identity = vi_is_identity_whitening(whitening) && a.cols > 0;
  *out = is_identity ? a : vi_allocate_matrix(pool, whitening->rows, a.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  if (!is_identity)
    vi_whiten(whitening, a, 0, *out);
  return VI_OK;
}

/* `mean` is the pilot's. */
static vi_status create_problem(vi_context *cx, vi_pool *pool, const adaptive_batch *batch,
                                const vi_solution *pilot, const double *mean, vi_adaptive_problem *problem) {
  const vi_model *model = batch->original;
  const size_t size = model->matrix.cols;
  double squared_norm = 0;
  for (size_t j = 0; j < size; j++)
    squared_norm += vi_square(mean[j] - (model->prior_mean ? model->prior_mean[j] : 0));
  const bool sets_draw_count = batch->settings->method != VI_MCMC && !isnan(batch->settings->draws);
  const bool limits_rank = batch->original->prior_choice == VI_PRIOR_AUTO;
  *problem = (vi_adaptive_problem){.extra_lower = model->bounds.low ? model->bounds.low + size : nullptr,
                                   .data = pilot->data,
                                   .coordinate = model->grid.coordinate,
                                   .solution_norm = sqrt(squared_norm),
                                   .max_rank = limits_rank ? VI_MAX_AUTO_RANK : SIZE_MAX,
                                   .is_trial = batch->settings->is_trial,
                                   .min_draw_count = sets_draw_count ? (size_t)batch->settings->draws : 0,
                                   .seed = (uint64_t)batch->settings->seed};
  VI_TRY(whiten_columns(cx, pool, pilot->whitening, model->matrix, &problem->design));
  return whiten_columns(cx, pool, pilot->whitening, model->extra, &problem->extra);
}

/* The hyperparameters that EM estimated have no posterior spread to report. */
static void mark_point_estimates(const vi_adaptive_fit *adaptive, vi_fit *fit) {
  const vi_reported_hyperparameters list =
      vi_list_reported_hyperparameters(fit->pool, &fit->noise, fit->groups.names);
  for (size_t k = 0; k < vi_min(list.count, fit->hyper_count); k++) {
    const vi_reported_hyperparameter *entry = &list.items[k];
    const bool is_sampled = k == 0 && adaptive->integrates_sigma;
    if (isnan(entry->fixed) && !is_sampled)
      fit->hypers[k] =
          vi_make_point_summary(entry->name, vi_get_reported_value(entry, &adaptive->values), false);
  }
}

static vi_status adopt_draws(vi_context *cx, const vi_adaptive_fit *adaptive, double level,
                             vi_solution *solution) {
  const vi_matrix draws = adaptive->posterior.draws;
  vi_hyperparameter_values *values = VI_NEW(solution->pool, vi_hyperparameter_values, draws.rows);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  for (size_t draw = 0; draw < draws.rows; draw++) {
    const double factor = adaptive->posterior.sigma[draw] / adaptive->values.typical_sigma;
    values[draw] = adaptive->values;
    values[draw].typical_sigma *= factor;
    vi_scale_matrix(vi_as_column(values[draw].sigma, solution->fit.groups.count), factor);
  }
  vi_shift_and_clip_draws(solution->model->prior_mean, &solution->model->bounds, vi_view_transpose(draws));
  vi_shift_and_clip_draws(solution->model->prior_mean, &solution->model->bounds,
                          vi_as_column(adaptive->posterior.mode, solution->model->matrix.cols));
  solution->fit.mode = adaptive->posterior.mode;
  VI_TRY(vi_adopt_sample(cx, (vi_sample){.unknowns = draws, .values = values}, level, &solution->fit));
  mark_point_estimates(adaptive, &solution->fit);
  return VI_OK;
}

/* The pilot's posterior stays for its standard form, through which the residuals of draws are computed. */
static vi_status replace_pilot(vi_context *cx, const adaptive_batch *batch, const vi_adaptive_fit *adaptive,
                               size_t set) {
  vi_solution *solution = batch->solutions[set];
  solution->compression = adaptive->posterior.compression;
  vi_fit fit = vi_init_fit(solution->pool);
  fit.posterior = solution->fit.posterior;
  fit.groups = solution->fit.groups;
  fit.noise = adaptive->noise;
  fit.sigma = adaptive->values.typical_sigma;
  fit.dof = adaptive->posterior.dof;
  fit.log_evidence = adaptive->log_evidence;
  fit.residuals = adaptive->residuals;
  solution->fit = fit;
  solution->model = solution->compression->log_smooth ? batch->log_smooth_model : batch->matern_model;
  solution->family = fit.noise.family;
  solution->correlated = fit.noise.correlated;
  solution->is_provisional = adaptive->is_provisional;
  solution->reasons = (vi_warning_list){};
  solution->missing_count = 0;
  VI_TRY(adopt_draws(cx, adaptive, batch->settings->level, solution));
  if (adaptive->reason)
    vi_append_warning(solution->pool, &solution->reasons, "%s", adaptive->reason);
  vi_append_warning(solution->pool, &solution->reasons, "the prior %s: %s", solution->model->prior.name,
                    adaptive->posterior.description);
  return vi_add_common_warnings(cx, vi_view_columns(batch->data, set, 1), &fit.noise.hyper, solution);
}

static const char *find_data_obstacle(const adaptive_batch *batch, const vi_solution *pilot) {
  if (batch->original->matrix.cols < MIN_UNKNOWN_COUNT)
    return "fewer than 8 unknowns";
  if (pilot->whitening->rows < batch->original->extra.cols + MIN_ROW_COUNT)
    return "fewer than 4 data beyond the extra columns";
  if (pilot->noise_free && isnan(pilot->fit.noise.hyper.tau))
    return "data without noise, unless --sigma is given";
  if (batch->original->prior_choice == VI_PRIOR_AUTO &&
      pilot->fit.dof > (double)(VI_MAX_AUTO_RANK + batch->original->extra.cols))
    return RANK_OBSTACLE;
  return nullptr;
}

/* Replaces the solution's draws by chains. */
static vi_status sample_posterior(vi_context *cx, const vi_settings *settings,
                                  const vi_adaptive_problem *problem, const vi_adaptive_fit *adaptive,
                                  vi_solution *solution) {
  vi_fit *fit = &solution->fit;
  const vi_exact_model model = {.problem = problem,
                                .surrogate = &adaptive->posterior,
                                .noise = &fit->noise,
                                .groups = &fit->groups,
                                .start = adaptive->values};
  const vi_chain_plan plan = vi_make_chain_plan(settings, solution);
  const vi_chains *chains;
  VI_TRY(vi_sample_adaptive_posterior(cx, fit->pool, &model, &plan, &chains));
  return vi_adopt_chains(cx, chains, settings, fit);
}

typedef struct {
  vi_adaptive_problem problem;
  vi_adaptive_fit fit; /* without draws if there is none */
} prior_candidate;

static vi_status fit_candidate(vi_context *cx, const adaptive_batch *batch, size_t set,
                               prior_candidate *candidate) {
  const vi_solution *pilot = batch->solutions[set];
  vi_settings settings = *batch->settings;
  settings.method = VI_REFINED;
  return vi_fit_adaptive_noise(cx, pilot->pool, &settings, pilot, vi_view_columns(batch->data, set, 1),
                               &candidate->problem, &candidate->fit);
}

static bool has_draws(const prior_candidate *candidate) { return candidate->fit.posterior.draws.values; }

/* Within bounds, auto takes the prior adaptive if its draws satisfy them, or if its evidence is
 * higher, as for a few steps. `chosen` holds the problem on entry, and `mean` is the pilot's. */
static vi_status select_and_fit_prior(vi_context *cx, vi_pool *pool, const adaptive_batch *batch, size_t set,
                                      const double *mean, prior_candidate *chosen) {
  const vi_model *model = batch->original;
  prior_candidate matern = *chosen;
  VI_TRY(vi_hold_fixed_unknowns(cx, pool, model, &matern.problem));
  if (!model->bounds.low && model->prior_choice != VI_PRIOR_LOG_SMOOTH) {
    *chosen = matern;
    return fit_candidate(cx, batch, set, chosen);
  }
  const bool allows_matern = model->prior_choice == VI_PRIOR_AUTO && !model->is_distribution;
  const vi_matrix pilot_row = vi_view_transpose(vi_as_column(mean, model->matrix.cols));
  const bool is_pilot_feasible = vi_compute_feasible_fraction(model, pilot_row, nullptr) > 0;
  if (allows_matern && is_pilot_feasible)
    VI_TRY(fit_candidate(cx, batch, set, &matern));
  if (has_draws(&matern) && vi_compute_feasible_fraction(model, matern.fit.posterior.draws,
                                                         model->prior_mean) >= VI_MIN_FEASIBLE_FRACTION) {
    *chosen = matern;
    return VI_OK;
  }
  bool is_supported;
  chosen->problem.log_smooth = true;
  VI_TRY(vi_map_bounds(cx, pool, batch->log_smooth_model, mean, &chosen->problem, &is_supported));
  if (!is_supported) {
    batch->obstacles[set] = "bounds of which neither is the same for all unknowns";
    return VI_OK;
  }
  VI_TRY(fit_candidate(cx, batch, set, chosen));
  if (!has_draws(chosen) || !allows_matern)
    return VI_OK;
  if (!is_pilot_feasible && chosen->fit.posterior.peak_weight < VI_MAX_CONTESTED_PEAK_WEIGHT)
    VI_TRY(fit_candidate(cx, batch, set, &matern));
  if (has_draws(&matern) && matern.fit.log_evidence > chosen->fit.log_evidence)
    *chosen = matern;
  return VI_OK;
}

static vi_status fit_data_set(vi_context *cx, void *state, size_t set) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(1);
  VI_USE_C_LOCALE();
  const adaptive_batch *batch = state;
  vi_solution *solution = batch->solutions[set];
  batch->obstacles[set] = find_data_obstacle(batch, solution);
  if (batch->obstacles[set])
    return VI_OK;
  const size_t size = batch->original->matrix.cols;
  double *mean = vi_allocate_doubles(&scratch, size), *sd = vi_allocate_doubles(&scratch, size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_unknown_moments(cx, solution, mean, sd));
  prior_candidate chosen = {};
  VI_TRY(create_problem(cx, &scratch, batch, solution, mean, &chosen.problem));
  VI_TRY(select_and_fit_prior(cx, &scratch, batch, set, mean, &chosen));
  if (!batch->obstacles[set] && !has_draws(&chosen))
    batch->obstacles[set] = RANK_OBSTACLE;
  if (batch->obstacles[set])
    return VI_OK;
  VI_TRY(replace_pilot(cx, batch, &chosen.fit, set));
  if (batch->settings->method != VI_MCMC || chosen.fit.is_provisional)
    return VI_OK;
  return sample_posterior(cx, batch->settings, &chosen.problem, &chosen.fit, solution);
}

static vi_status refuse_obstacle(vi_context *cx, const vi_model *model, const char *obstacle) {
  return VI_INPUT_ERROR(cx, "--prior %s does not support %s", get_prior_name(model->prior_choice), obstacle);
}

static vi_status note_single_penalty(vi_context *cx, const char *obstacle, vi_solution *solution) {
  vi_append_warning(solution->pool, &solution->reasons,
                    "the prior %s: --prior auto keeps a single penalty with %s", solution->model->prior.name,
                    obstacle);
  return vi_check_allocation(cx, solution->pool);
}

static vi_status fall_back(vi_context *cx, vi_penalty_choice *choice, const adaptive_batch *batch,
                           size_t set) {
  if (batch->original->prior_choice != VI_PRIOR_AUTO)
    return refuse_obstacle(cx, batch->original, batch->obstacles[set]);
  VI_TRY(vi_fit_best_penalty(cx, choice, vi_view_columns(batch->data, set, 1), batch->solutions[set]));
  return note_single_penalty(cx, batch->obstacles[set], batch->solutions[set]);
}

static vi_status fit_batch(vi_context *cx, vi_workspace *workspace, adaptive_batch *batch) {
  VI_SCRATCH(scratch);
  const vi_model *model = batch->original;
  vi_pool *pool = vi_create_pool(&scratch);
  batch->obstacles = VI_NEW(&scratch, const char *, batch->data.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_retain_pool(pool, model->pool);
  VI_TRY(create_result_model(cx, pool, model, VI_PRIOR_ADAPTIVE, &batch->matern_model));
  if (model->matrix.cols >= MIN_UNKNOWN_COUNT)
    VI_TRY(create_result_model(cx, pool, model, VI_PRIOR_LOG_SMOOTH, &batch->log_smooth_model));
  VI_TRY(vi_fit_pilots(cx, pool, workspace, model, batch->settings, batch->data, batch->solutions));
  VI_TRY(vi_run_parallel_tasks(cx, batch->data.cols, fit_data_set, batch));
  [[gnu::cleanup(vi_clear_penalty_choice)]] vi_penalty_choice choice = {
      .pool = pool, .original = model, .settings = batch->settings, .original_workspace = workspace};
  for (size_t set = 0; set < batch->data.cols; set++)
    if (batch->obstacles[set]) {
      const vi_status status = fall_back(cx, &choice, batch, set);
      VI_TRY(batch->data.cols > 1 ? vi_prefix_error(cx, status, "data set %zu", set + 1) : status);
    }
  return VI_OK;
}

vi_status vi_fit_adaptive_priors(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                                 const vi_settings *settings, vi_matrix data, vi_solution *const *solutions) {
  const char *obstacle = vi_find_single_penalty_setting(settings);
  obstacle = obstacle ? obstacle : find_model_obstacle(model);
  if (!obstacle) {
    adaptive_batch batch = {.original = model, .settings = settings, .data = data, .solutions = solutions};
    return fit_batch(cx, workspace, &batch);
  }
  if (model->prior_choice != VI_PRIOR_AUTO)
    return refuse_obstacle(cx, model, obstacle);
  VI_TRY(vi_drive_single_penalty(cx, workspace, model, settings, data, solutions));
  for (size_t set = 0; set < data.cols; set++)
    VI_TRY(note_single_penalty(cx, obstacle, solutions[set]));
  return VI_OK;
}
