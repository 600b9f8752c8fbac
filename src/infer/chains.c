/* Each chain has a private stream of random numbers and runs on one thread, so no draw depends on how many
 * threads there are. */
#include "infer/chains.h"

#include "base/text.h"
#include "stats/rhat_ess.h"
#include <string.h>

static constexpr int DEFAULT_CHAIN_COUNT = 4;
static constexpr int INITIAL_DRAW_COUNT = 1000;
static constexpr int MAX_STORED_DRAWS = 4000;
static constexpr int SWEEPS_PER_ITERATION = 10;
static constexpr int PANEL_DRAWS = 256;
static constexpr double SECONDS_BETWEEN_REPORTS = 0.1;

typedef struct {
  const vi_sampler *sampler;
  const vi_chain_plan *plan;
  size_t count, capacity; /* chains, and the draws that each can hold */
  vi_matrix coefficients; /* a column for each of those */
  vi_hyperparameter_values *values;
  size_t thinning, sweep_count, end_sweep; /* in sweeps, with the warm-up */
  vi_chains *chains;
} chain_runner;

size_t vi_get_chain_count(const vi_settings *settings) {
  return isnan(settings->chains) ? DEFAULT_CHAIN_COUNT : (size_t)settings->chains;
}

static double count_budgeted_sweeps(const vi_chain_plan *plan, double sweep_seconds) {
  return plan->seconds / (sweep_seconds * (double)vi_get_chain_count(plan->settings));
}

bool vi_are_chains_within_budget(const vi_chain_plan *plan, double sweep_seconds) {
  return count_budgeted_sweeps(plan, sweep_seconds) >= INITIAL_DRAW_COUNT;
}

/* Each sweep overwrites its draw's slot, which thins the chain. */
static vi_status advance_chain(vi_context *cx, void *state, size_t chain) {
  VI_USE_THREADS(1);
  const chain_runner *run = state;
  const vi_sampler *sampler = run->sampler;
  for (size_t sweep = run->sweep_count; sweep < run->end_sweep; sweep++) {
    const size_t slot =
        chain * run->capacity + (sweep < sampler->warm_up ? 0 : (sweep - sampler->warm_up) / run->thinning);
    VI_TRY(sampler->sweep(cx, sampler->state, chain, sweep < sampler->warm_up, &run->values[slot],
                          vi_get_column(run->coefficients, slot)));
  }
  return VI_OK;
}

static vi_status advance_chains(vi_context *cx, chain_runner *run, size_t length) {
  const size_t end = run->sampler->warm_up + length * run->thinning,
               stride =
                   1 + (size_t)(SECONDS_BETWEEN_REPORTS / run->sampler->sweep_seconds(run->sampler->state));
  for (; run->sweep_count < end; run->sweep_count = run->end_sweep) {
    VI_TRY(vi_report_progress(cx, "sampling", (double)run->sweep_count / (double)end));
    run->end_sweep = vi_min(run->sweep_count + stride, end);
    VI_TRY(vi_run_parallel_tasks(cx, run->count, advance_chain, run));
  }
  return VI_OK;
}

static void double_thinning(chain_runner *run) {
  run->thinning *= 2;
  for (size_t first = 0; first < run->count * run->capacity; first += run->capacity)
    for (size_t k = 0; 2 * k + 1 < run->capacity; k++) {
      run->values[first + k] = run->values[first + 2 * k + 1];
      vi_copy_matrix(vi_view_columns(run->coefficients, first + 2 * k + 1, 1),
                     vi_view_columns(run->coefficients, first + k, 1));
    }
}

/* Turns draws of the sampled coefficients into draws of all unknowns. */
static vi_status lift_panel(vi_context *cx, const chain_runner *run, size_t chain, size_t first,
                            vi_matrix out) {
  VI_SCRATCH(scratch);
  const vi_sampler *sampler = run->sampler;
  const size_t size = sampler->spectrum->basis.cols, from = chain * run->capacity + first;
  const vi_matrix coefficients = vi_allocate_matrix(&scratch, size, out.rows),
                  rotated =
                      sampler->rotation.values ? vi_allocate_matrix(&scratch, size, out.rows) : coefficients,
                  x = vi_allocate_matrix(&scratch, out.cols, out.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_random random = {(uint64_t)run->plan->settings->seed, VI_STREAM_COMPLEMENT,
                      ((uint64_t)chain << 32) + first, 0};
  double prior_sd[PANEL_DRAWS];
  vi_copy_matrix(vi_view_columns(run->coefficients, from, out.rows),
                 vi_view_rows(coefficients, 0, sampler->size));
  for (size_t k = 0; k < out.rows; k++) {
    const vi_matrix trailing =
        vi_view_rows(vi_view_columns(coefficients, k, 1), sampler->size, size - sampler->size);
    prior_sd[k] = 1 / sqrt(run->values[from + k].lambda);
    vi_draw_normals(&(vi_random){random.seed, random.family, random.stream + k, UINT32_MAX}, trailing.values,
                    trailing.rows);
    vi_scale_matrix(trailing, prior_sd[k]);
  }
  if (sampler->rotation.values)
    vi_gemm(1, sampler->rotation, coefficients, 0, rotated);
  VI_TRY(vi_expand_coefficient_draws(cx, sampler->spectrum, rotated, prior_sd, random, x));
  vi_shift_and_clip_draws(run->plan->offset, run->plan->bounds, x);
  vi_copy_matrix(vi_view_transpose(x), out);
  return VI_OK;
}

static void copy_chain(const chain_runner *run, size_t chain, vi_matrix out) {
  vi_copy_matrix(vi_view_columns(run->coefficients, chain * run->capacity, out.rows), vi_view_transpose(out));
  vi_shift_and_clip_draws(run->plan->offset, run->plan->bounds, vi_view_transpose(out));
}

static size_t count_unknowns(const vi_sampler *sampler) {
  return sampler->spectrum ? sampler->spectrum->basis.rows : sampler->size;
}

static vi_status tabulate_chain(vi_context *cx, void *state, size_t chain) {
  VI_USE_THREADS(1);
  const chain_runner *run = state;
  const vi_chains *chains = run->chains;
  const vi_reported_hyperparameters *hypers = run->sampler->hypers;
  const size_t length = chains->info.length, first_row = chain * length;
  const vi_hyperparameter_values *values = run->values + chain * run->capacity;
  memcpy((vi_hyperparameter_values *)chains->sample.values + first_row, values, length * sizeof *values);
  for (size_t k = 0, j = 0; k < hypers->count; j += isnan(hypers->items[k++].fixed) != 0)
    for (size_t i = 0; isnan(hypers->items[k].fixed) && i < length; i++)
      VI_AT(chains->table, first_row + i, j) = vi_get_reported_value(&hypers->items[k], &values[i]);
  if (!run->sampler->spectrum)
    copy_chain(run, chain, vi_view_rows(chains->sample.unknowns, first_row, length));
  for (size_t first = 0; run->sampler->spectrum && first < length; first += PANEL_DRAWS)
    VI_TRY(lift_panel(
        cx, run, chain, first,
        vi_view_rows(chains->sample.unknowns, first_row + first, vi_min(PANEL_DRAWS, length - first))));
  return VI_OK;
}

typedef struct {
  vi_rank_normaliser ranking;
  vi_matrix table;
  vi_mixing *mixing;
} mixing_job;

static vi_status measure_column_mixing(vi_context *cx, void *state, size_t j) {
  const mixing_job *job = state;
  return vi_compute_rhat_and_ess(cx, &job->ranking, vi_get_column(job->table, j), &job->mixing[j]);
}

static vi_status measure_mixing(vi_context *cx, vi_chains *chains) {
  VI_SCRATCH(scratch);
  mixing_job job = {.table = chains->table, .mixing = VI_NEW(&scratch, vi_mixing, chains->table.cols)};
  VI_TRY(vi_create_rank_normaliser(cx, &scratch, chains->info.length, chains->info.count, &job.ranking));
  if (isnan(vi_compute_max_abs(chains->table)))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the draws overflowed; check the units and the fixed values");
  VI_TRY(vi_run_parallel_tasks(cx, chains->table.cols, measure_column_mixing, &job));
  chains->info.worst = job.mixing[0];
  for (size_t j = 1; j < chains->table.cols; j++)
    vi_accumulate_worst_mixing(&chains->info.worst, job.mixing[j]);
  return VI_OK;
}

/* A hyperparameter gets a prefix if an unknown has its name. */
static const char **name_columns(vi_pool *pool, const vi_sampler *sampler, const char *const *unknown_names,
                                 size_t *count) {
  const size_t unknown_count = count_unknowns(sampler);
  const size_t size =
      unknown_count - (sampler->spectrum ? sampler->spectrum->form->extra.cols : sampler->extra_count);
  const char **names = VI_NEW(pool, const char *, sampler->hypers->count + unknown_count);
  *count = 0;
  for (size_t k = 0; names && k < sampler->hypers->count; k++)
    if (isnan(sampler->hypers->items[k].fixed))
      names[(*count)++] = vi_format_string(
          pool, "%s%s",
          unknown_names && vi_find_name(unknown_names, size, sampler->hypers->items[k].name) < size ? "hyper_"
                                                                                                    : "",
          sampler->hypers->items[k].name);
  for (size_t j = 0; names && j < unknown_count; j++)
    names[(*count)++] = unknown_names ? unknown_names[j]
                        : j < size    ? vi_format_string(pool, "x.%zu", j + 1)
                                      : vi_format_string(pool, "extra.%zu", j - size + 1);
  return names;
}

static vi_status assemble_chains(vi_context *cx, vi_pool *pool, chain_runner *run, size_t length) {
  const size_t rows = run->count * length, unknowns = count_unknowns(run->sampler);
  size_t columns;
  const char **names = name_columns(pool, run->sampler, run->plan->names, &columns);
  const vi_matrix table = vi_allocate_matrix(pool, rows, columns);
  const vi_hyperparameter_values *values = vi_allocate(pool, rows, sizeof *values);
  run->chains = VI_NEW(pool, vi_chains, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *run->chains = (vi_chains){.info = {run->count, length, run->sampler->warm_up, run->thinning, columns},
                             .sample = {vi_view_columns(table, columns - unknowns, unknowns), values},
                             .table = table,
                             .names = names};
  VI_TRY(vi_run_parallel_tasks(cx, run->count, tabulate_chain, run));
  return measure_mixing(cx, run->chains);
}

/* Unless their length is given, the chains double until they have mixed. */
vi_status vi_run_chains(vi_context *cx, vi_pool *pool, const vi_sampler *sampler, const vi_chain_plan *plan,
                        const vi_chains **chains) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(cx->max_threads);
  const vi_settings *settings = plan->settings;
  const bool has_fixed_length = !isnan(settings->draws);
  size_t max_sweeps =
      (size_t)(has_fixed_length ? settings->draws : SWEEPS_PER_ITERATION * settings->max_iter);
  chain_runner run = {sampler, plan, vi_get_chain_count(settings),
                      has_fixed_length ? max_sweeps : vi_min(max_sweeps, MAX_STORED_DRAWS), .thinning = 1};
  const double doubles = (double)(sampler->size + count_unknowns(sampler)) + 2 * VI_MAX_HYPERPARAMETERS;
  VI_TRY(vi_require_memory(cx, (double)run.count * (double)run.capacity * doubles, "keeping the draws"));
  run.coefficients = vi_allocate_matrix(&scratch, sampler->size, run.count * run.capacity);
  run.values = vi_allocate(&scratch, run.count * run.capacity, sizeof *run.values);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(advance_chains(cx, &run, 0));
  if (!has_fixed_length)
    max_sweeps = (size_t)fmin(
        (double)max_sweeps,
        fmax(count_budgeted_sweeps(plan, sampler->sweep_seconds(sampler->state)), INITIAL_DRAW_COUNT / 4.0));
  for (size_t sweeps = has_fixed_length ? max_sweeps : vi_min(max_sweeps, INITIAL_DRAW_COUNT);;
       sweeps = vi_min(2 * sweeps, max_sweeps)) {
    VI_SCRATCH(round_owner);
    vi_pool *round_pool = vi_create_pool(&round_owner);
    VI_TRY(vi_check_allocation(cx, &round_owner));
    if (sweeps / run.thinning > run.capacity)
      double_thinning(&run);
    VI_TRY(advance_chains(cx, &run, sweeps / run.thinning));
    VI_TRY(assemble_chains(cx, round_pool, &run, sweeps / run.thinning));
    if (sweeps < max_sweeps && !vi_has_mixed(run.chains->info.worst))
      continue;
    *chains = run.chains;
    vi_retain_pool(pool, round_pool);
    return vi_check_allocation(cx, pool);
  }
}
