#include "driver/nonlinear/direct_sampling.h"

#include "driver/nonlinear/identifiability.h"
#include "driver/nonlinear/particles.h"
#include "driver/nonlinear/start_points.h"
#include "driver/sampling.h"
#include "stats/psis.h"
#include "stats/sample_statistics.h"
#include <stdlib.h>

/* Particles give Monte Carlo errors of about 0.03 sd. That many cost as much as the rest of a small fit, so
 * only a larger one takes twice as many. */
static constexpr size_t PARTICLE_COUNT = 2000;
static constexpr size_t SMALL_FIT_ROWS = 100;

/* This fraction of the proposal is spread equally over the modes, in case their estimated weights are wrong.
 */
static constexpr double DEFENSIVE_FRACTION = 0.3;

static constexpr double MIN_WIDE_SD_RATIO = 3;

static constexpr size_t MOVES_PER_SWEEP = 4;
static constexpr size_t WARM_UP_SWEEPS = 50;

typedef struct {
  vi_sampling_request request;
  vi_pool *pool;
  vi_solution *solution;
  size_t mode_count;
  double *sqrt_weights;
  vi_prior_taper taper;
  vi_joint_density *density;
  vi_t_mixture proposal;
  vi_population population;
} sampler_state;

static const vi_tangent *get_mode(const vi_tangent *first, const vi_search_findings *findings, size_t index) {
  return index == 0 ? first : &findings->other_modes[index - 1];
}

/* Sets theta's part of the component to the pilot's means and sds. */
static vi_status describe_hyperparameters(vi_context *cx, const sampler_state *state,
                                          vi_t_component *component) {
  const vi_hyperparameter_list *list = &state->density->hyperparameters;
  const vi_sample pilot = state->request.pilot;
  const size_t size = state->request.mode->jacobian.cols;
  const vi_matrix draws = vi_allocate_matrix(state->pool, pilot.unknowns.rows, list->free_count);
  VI_TRY(vi_check_allocation(cx, state->pool));
  for (size_t i = 0; i < draws.rows; i++) {
    const vi_theta theta = vi_compute_theta(&state->solution->fit.noise, list, &pilot.values[i]);
    for (size_t k = 0; k < draws.cols; k++)
      VI_AT(draws, i, k) = theta.at[k];
  }
  for (size_t k = 0; k < draws.cols; k++) {
    double sd;
    vi_compute_mean_and_sd(vi_get_column(draws, k), draws.rows, &component->mean[size + k], &sd);
    sd = fmax(sd, 1 / sqrt(2 * (double)state->request.set->whitening.rows));
    VI_AT(component->root, size + k, size + k) = sd;
    VI_AT(component->inverse_root, size + k, size + k) = 1 / sd;
  }
  return VI_OK;
}

/* Weights that make the whitened rows' noise about equal, relative to the typical sigma. */
static vi_status set_row_weights(vi_context *cx, sampler_state *state,
                                 const vi_hyperparameter_values *values) {
  vi_joint_density *density = state->density;
  const vi_projector *projector = &density->projector;
  const double *latent_weights = state->solution->fit.residuals.latent_w;
  bool is_finite;
  vi_fill_matrix(vi_as_column(state->sqrt_weights, projector->whitened.rows), 1);
  VI_TRY(vi_factorise_linear_part(cx, projector, state->request.mode->x, &is_finite));
  vi_update_projected_residual(projector, state->request.mode->x);
  vi_set_likelihood_values(&density->factor, values, &density->parameters);
  for (size_t i = 0; is_finite && i < projector->whitened.rows; i++) {
    const vi_factor_rows row = vi_select_row(&density->factor, &density->parameters, i);
    const double weight = sqrt(latent_weights ? latent_weights[i] : 1) * values->typical_sigma /
                          density->factor.ops->get_scale(row, projector->residual[i]);
    state->sqrt_weights[i] = isfinite(weight) ? weight : 0;
  }
  return VI_OK;
}

/* The taper lies beyond a profile that falls. A plateau's taper must stay near the data's own limit, although
 * the local sd may be enormous there. `max_sd` receives the scale of the posterior that results. */
static void set_taper(const sampler_state *state, size_t index, const double *sd, double *max_sd) {
  const vi_model *model = state->request.set->model;
  const vi_profile_side *sides = state->request.sides;
  const double *x = get_mode(state->request.mode, state->request.findings, index)->x;
  for (size_t j = 0; j < state->taper.centres.rows; j++) {
    VI_AT(state->taper.centres, j, index) = x[j];
    max_sd[j] =
        vi_clip_to_bounds(&model->bounds, j, INFINITY) - vi_clip_to_bounds(&model->bounds, j, -INFINITY);
    for (size_t side = 0; side < 2; side++) {
      double scale = fmax(VI_PRIOR_TAPER_SDS * sd[j], sides ? 2 * sides[2 * j + side].extent : 0);
      if (sides && sides[2 * j + side].is_plateau) {
        const double distance = fabs(sides[2 * j + 1 - side].limit - x[j]);
        scale = VI_PLATEAU_TAPER_SDS * fmin(sd[j], distance > 0 ? distance : INFINITY);
        max_sd[j] = fmin(max_sd[j], scale);
        if (isfinite(sides[2 * j + side].limit))
          scale = fmax(scale, 2 * fabs(sides[2 * j + side].limit - x[j]));
      }
      const bool is_bounded = isfinite(vi_clip_to_bounds(&model->bounds, j, side ? INFINITY : -INFINITY));
      VI_AT(state->taper.scales, 2 * j + side, index) =
          vi_has_flat_prior(model, j) && !is_bounded ? scale : INFINITY;
    }
  }
}

/* The Laplace approximation of phi, with a standard z. */
static vi_status describe_mode(vi_context *cx, sampler_state *state, size_t index) {
  const vi_projector *projector = &state->density->projector;
  const vi_tangent *mode = get_mode(state->request.mode, state->request.findings, index);
  const size_t size = mode->jacobian.cols;
  vi_t_component *component = &state->proposal.components[index];
  double *max_sd = vi_allocate_doubles(state->pool, size);
  VI_TRY(describe_hyperparameters(cx, state, component));
  const vi_hyperparameter_values values = vi_decode_hyperparameters(state->density, component->mean);
  if (index == 0 && state->sqrt_weights)
    VI_TRY(set_row_weights(cx, state, &values));
  vi_local_gaussian gaussian;
  VI_TRY(
      vi_compute_local_gaussian(cx, state->pool, projector, mode, values.typical_sigma, nullptr, &gaussian));
  set_taper(state, index, gaussian.sd, max_sd);
  VI_TRY(
      vi_compute_local_gaussian(cx, state->pool, projector, mode, values.typical_sigma, max_sd, &gaussian));
  for (size_t j = 0; j < size; j++)
    for (size_t i = 0; i <= j; i++) {
      const bool is_standard = i < projector->linear_count;
      VI_AT(component->root, i, j) = is_standard ? i == j : VI_AT(gaussian.covariance_root, i, j);
      VI_AT(component->inverse_root, i, j) = is_standard ? i == j : VI_AT(gaussian.precision_root, i, j);
    }
  vi_set_t_weight(component, 1);
  return vi_encode_unknowns(cx, state->density, mode->x, component->mean);
}

/* Tempering narrows a wide proposal well, but is slow to fill tails that the proposal lacks. So where the
 * profiles reach far beyond the Laplace approximation, half the proposal spans them. */
static void add_wide_component(sampler_state *state) {
  const vi_projector *projector = &state->density->projector;
  const vi_t_component *first = state->proposal.components;
  vi_t_component *wide = &state->proposal.components[state->mode_count];
  bool is_needed = false;
  for (size_t k = 0; k < state->proposal.dimension; k++) {
    const double local_sd = sqrt(vi_sum_squares(vi_view_rows(first->root, k, 1)));
    double sd = local_sd;
    for (size_t side = 0; side < 2 && k >= projector->linear_count && k < state->taper.centres.rows; side++) {
      const size_t index = 2 * projector->unknowns[k] + side;
      sd = fmax(sd, fmin(state->request.sides[index].extent / 4, state->taper.scales.values[index] / 2));
    }
    is_needed = is_needed || sd > MIN_WIDE_SD_RATIO * local_sd;
    wide->mean[k] = first->mean[k];
    VI_AT(wide->root, k, k) = sd;
    VI_AT(wide->inverse_root, k, k) = 1 / sd;
  }
  if (!is_needed)
    return;
  wide->weight = 1;
  state->proposal.count++;
  for (size_t k = 0; k < state->proposal.count; k++)
    vi_set_t_weight(&state->proposal.components[k], state->proposal.components[k].weight / 2);
}

static vi_status build_proposal(vi_context *cx, sampler_state *state) {
  const vi_nonlinear_data_set *set = state->request.set;
  const vi_fit *fit = &state->solution->fit;
  const size_t size = state->request.mode->jacobian.cols;
  const bool is_uniform = state->solution->family == VI_NOISE_GAUSSIAN && !fit->groups.group_of_row;
  double *x = vi_allocate_doubles(state->pool, size);
  state->sqrt_weights = is_uniform ? nullptr : vi_allocate_doubles(state->pool, set->whitening.rows);
  state->taper = (vi_prior_taper){.centres = vi_allocate_matrix(state->pool, size, state->mode_count),
                                  .scales = vi_allocate_matrix(state->pool, 2 * size, state->mode_count),
                                  .sides = state->request.sides};
  VI_TRY(vi_create_joint_density(cx, state->pool, set, fit, state->sqrt_weights, &state->taper,
                                 &state->density));
  VI_TRY(vi_create_t_mixture(cx, state->pool, state->density->dimension, state->mode_count + 1,
                             &state->proposal));
  for (; state->proposal.count < state->mode_count; state->proposal.count++)
    VI_TRY(describe_mode(cx, state, state->proposal.count));
  double weights[VI_MAX_MODES];
  for (size_t k = 0; k < state->mode_count; k++) {
    const vi_t_component *component = &state->proposal.components[k];
    VI_TRY(vi_evaluate_joint_density(cx, state->density, component->mean, x, &weights[k]));
    weights[k] = fmax(weights[k] - component->log_normaliser, -1e10);
  }
  vi_normalise_log_weights(weights, state->mode_count);
  for (size_t k = 0; k < state->mode_count; k++)
    vi_set_t_weight(&state->proposal.components[k],
                    (1 - DEFENSIVE_FRACTION) * weights[k] + DEFENSIVE_FRACTION / (double)state->mode_count);
  if (state->request.sides)
    add_wide_component(state);
  return VI_OK;
}

/* ---- The modes ---- */

static int compare_modes(const void *a, const void *b) {
  const double difference = ((const vi_mode *)b)->weight - ((const vi_mode *)a)->weight;
  return (difference > 0) - (difference < 0);
}

static vi_status estimate_mode_weights(vi_context *cx, const vi_nonlinear_data_set *set,
                                       const vi_tangent *first, const vi_search_findings *findings,
                                       double *weights) {
  VI_SCRATCH(scratch);
  const size_t size = first->jacobian.cols;
  vi_projector projector;
  VI_TRY(vi_create_projector(cx, &scratch, set, nullptr, &projector));
  for (size_t k = 0; k <= findings->other_mode_count; k++) {
    const vi_tangent *mode = get_mode(first, findings, k);
    const vi_matrix x = vi_clone_matrix(&scratch, vi_as_column(mode->x, size));
    VI_TRY(vi_check_allocation(cx, &scratch));
    double misfit;
    vi_local_gaussian gaussian;
    VI_TRY(vi_project_linear_unknowns(cx, &projector, x.values, &misfit));
    VI_TRY(vi_compute_local_gaussian(cx, &scratch, &projector, mode, vi_estimate_noise_sd(set, misfit),
                                     nullptr, &gaussian));
    weights[k] = -vi_compute_search_cost(set, x.values, misfit);
    for (size_t j = 0; j < size; j++)
      weights[k] += log(fabs(VI_AT(gaussian.covariance_root, j, j)));
    weights[k] = fmax(weights[k], -1e100);
  }
  vi_normalise_log_weights(weights, findings->other_mode_count + 1);
  return VI_OK;
}

vi_status vi_report_modes(vi_context *cx, const vi_nonlinear_data_set *set, const vi_tangent *mode,
                          const vi_search_findings *findings, const double *weights, vi_solution *solution) {
  const size_t size = mode->jacobian.cols;
  double estimated_weights[VI_MAX_MODES] = {};
  if (findings->other_mode_count == 0)
    return VI_OK;
  if (!weights)
    VI_TRY(estimate_mode_weights(cx, set, mode, findings, estimated_weights));
  vi_mode *modes = VI_NEW(solution->pool, vi_mode, VI_MAX_MODES);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  size_t count = 0;
  for (size_t k = 0; k <= findings->other_mode_count; k++) {
    modes[count].weight = (weights ? weights : estimated_weights)[k];
    modes[count].x =
        vi_clone_matrix(solution->pool, vi_as_column(get_mode(mode, findings, k)->x, size)).values;
    count += modes[count].weight >= VI_MIN_MODE_WEIGHT || (k == 0 && !weights);
  }
  VI_TRY(vi_check_allocation(cx, solution->pool));
  if (count < 2)
    return VI_OK;
  qsort(modes, count, sizeof *modes, compare_modes);
  solution->modes = modes;
  solution->mode_count = count;
  char list[600] = "";
  for (size_t k = 0; k < count; k++) {
    vi_append_formatted(list, sizeof list, "%s%.1f%% at", k ? "; " : "", 100 * modes[k].weight);
    for (size_t j = 0; j < vi_min(size, 6); j++)
      vi_append_formatted(list, sizeof list, " %s=%.6g", set->model->nonlinear->names[j], modes[k].x[j]);
  }
  vi_append_warning(solution->pool, &solution->fit.warnings,
                    "the posterior has %zu modes, and the summaries %s: %s", count,
                    weights ? "average over them" : "describe only one", list);
  return vi_check_allocation(cx, solution->pool);
}

static vi_status report_sampled_modes(vi_context *cx, const sampler_state *state) {
  const vi_matrix points = vi_view_coordinates(&state->population, state->population.particles);
  double weights[VI_MAX_MODES] = {};
  vi_t_mixture modes = state->proposal;
  modes.count = state->mode_count;
  for (size_t k = 0; state->mode_count > 1 && k < points.cols; k++) {
    size_t nearest;
    vi_compute_t_mixture_log_density(&modes, vi_get_column(points, k), &nearest);
    weights[nearest] += 1 / (double)points.cols;
  }
  return vi_report_modes(cx, state->request.set, state->request.mode, state->request.findings, weights,
                         state->solution);
}

/* ---- Chains, whose proposals come from the tempered particles ---- */

typedef struct {
  vi_joint_density *density;
  vi_random random;
  vi_matrix particles; /* the state, and a trial */
} chain_state;

typedef struct {
  const vi_population *population;
  chain_state *chains;
} chain_set;

static double estimate_move_seconds(const vi_joint_density *density) {
  const bool rebuilds_tables =
      vi_is_free(&density->hyperparameters, VI_SLOT(alpha)) ||
      (density->fit->noise.shape.alpha != 0 && vi_is_free(&density->hyperparameters, VI_SLOT(nu)));
  return vi_estimate_projection_seconds(&density->projector) + (rebuilds_tables ? 4e-5 : 1e-6) +
         1e-8 * (double)density->projector.whitened.rows;
}

static double estimate_sweep_seconds(const void *state) {
  return MOVES_PER_SWEEP * estimate_move_seconds(((const chain_set *)state)->population->density);
}

static vi_status run_sweep(vi_context *cx, void *state, size_t index, bool, vi_hyperparameter_values *values,
                           double *unknowns) {
  const chain_set *set = state;
  chain_state *chain = &set->chains[index];
  const vi_matrix current = vi_view_columns(chain->particles, 0, 1);
  for (size_t move = 0; move < MOVES_PER_SWEEP; move++)
    VI_TRY(vi_move_particle(cx, set->population, chain->density, &chain->random, current.values,
                            vi_get_column(chain->particles, 1), &(bool){}));
  const vi_matrix x = vi_view_unknowns(set->population, current);
  vi_copy_matrix(x, vi_as_column(unknowns, x.rows));
  *values = vi_decode_hyperparameters(chain->density, current.values + VI_FIRST_COORDINATE);
  return VI_OK;
}

/* The chains start at evenly spaced particles, and so in different modes. */
static vi_status run_chains(vi_context *cx, const sampler_state *state) {
  const vi_settings *settings = state->request.set->settings;
  const vi_matrix particles = state->population.frozen;
  const size_t count = vi_get_chain_count(settings);
  vi_fit *fit = &state->solution->fit;
  chain_set set = {.population = &state->population, .chains = VI_NEW(state->pool, chain_state, count)};
  VI_TRY(vi_check_allocation(cx, state->pool));
  for (size_t k = 0; k < count; k++) {
    chain_state *chain = &set.chains[k];
    chain->random = (vi_random){.seed = (uint64_t)settings->seed, .family = VI_STREAM_CHAINS, .stream = k};
    chain->particles = vi_allocate_matrix(state->pool, particles.rows, 2);
    VI_TRY(vi_create_joint_density(cx, state->pool, state->request.set, fit, state->sqrt_weights,
                                   &state->taper, &chain->density));
    vi_copy_matrix(vi_view_columns(particles, (2 * k + 1) * particles.cols / (2 * count), 1),
                   vi_view_columns(chain->particles, 0, 1));
  }
  const vi_reported_hyperparameters hypers =
      vi_list_reported_hyperparameters(fit->pool, &fit->noise, fit->groups.names);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  const vi_sampler sampler = {.state = &set,
                              .sweep = run_sweep,
                              .size = state->taper.centres.rows,
                              .hypers = &hypers,
                              .warm_up = WARM_UP_SWEEPS,
                              .sweep_seconds = estimate_sweep_seconds};
  vi_chain_plan plan = vi_make_chain_plan(settings, state->solution);
  plan.offset = nullptr;
  const vi_chains *chains;
  VI_TRY(vi_run_chains(cx, fit->pool, &sampler, &plan, &chains));
  return vi_adopt_chains(cx, chains, settings, fit);
}

/* ---- The result ---- */

static vi_status adopt_particles(vi_context *cx, const sampler_state *state) {
  const vi_population *population = &state->population;
  vi_solution *solution = state->solution;
  const vi_matrix particles = population->particles;
  vi_hyperparameter_values *values = vi_allocate(solution->pool, particles.cols, sizeof *values);
  const vi_sample sample = {
      .unknowns = vi_clone_matrix(solution->pool, vi_view_transpose(vi_view_unknowns(population, particles))),
      .values = values};
  VI_TRY(vi_check_allocation(cx, solution->pool));
  for (size_t k = 0; k < particles.cols; k++)
    values[k] = vi_decode_hyperparameters(state->density, &VI_AT(particles, VI_FIRST_COORDINATE, k));
  solution->fit.converged = true;
  if (!state->request.may_temper)
    vi_append_warning(
        solution->pool, &solution->reasons,
        "the draws were reweighted against the true model: Pareto k %.2f, effective sample size %.0f",
        population->pareto_k, population->efficiency * (double)particles.cols);
  else
    vi_append_warning(
        solution->pool, &solution->reasons,
        "the model is far from linear across the posterior, so it was sampled by tempering, in %zu stage%s",
        population->stage_count, population->stage_count > 1 ? "s" : "");
  if (state->request.may_temper && population->is_truncated)
    vi_append_warning(
        solution->pool, &solution->fit.warnings,
        "the error bars are rough: the sampler reached its budget; --method mcmc runs for longer");
  return vi_adopt_sample(cx, sample, state->request.set->settings->level, &solution->fit);
}

vi_status vi_sample_directly(vi_context *cx, vi_sampling_request request, vi_solution *solution,
                             bool *is_sampled) {
  VI_SCRATCH(scratch);
  const vi_settings *settings = request.set->settings;
  sampler_state state = {.request = request,
                         .pool = &scratch,
                         .solution = solution,
                         .mode_count = 1 + request.findings->other_mode_count};
  vi_population *population = &state.population;
  VI_TRY(build_proposal(cx, &state));
  const double max_evaluations = (settings->method == VI_MCMC ? 10 : 1) * settings->finish_seconds /
                                 estimate_move_seconds(state.density);
  const bool takes_more =
      request.set->whitening.rows >= SMALL_FIT_ROWS && max_evaluations > 200 * PARTICLE_COUNT;
  VI_TRY(vi_create_population(cx, &scratch, state.density, &state.proposal,
                              (takes_more ? 2 : 1) * PARTICLE_COUNT, (uint64_t)settings->seed, population));
  const bool has_reliable_weights = population->beta == 1 && population->pareto_k < VI_MAX_PARETO_K &&
                                    population->efficiency > VI_MIN_IMPORTANCE_EFFICIENCY;
  *is_sampled = request.may_temper ? population->beta > 0 : has_reliable_weights;
  if (!*is_sampled)
    return VI_OK;
  solution->pareto_k = population->pareto_k;
  if (request.may_temper)
    VI_TRY(vi_temper_population(cx, population, max_evaluations));
  VI_TRY(report_sampled_modes(cx, &state));
  return settings->method == VI_MCMC ? run_chains(cx, &state) : adopt_particles(cx, &state);
}
