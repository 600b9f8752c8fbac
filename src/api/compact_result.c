#include "api/compact_result.h"

#include <math.h>
#include <string.h>

/* Copies many small arrays into one allocation. A first pass, without memory, measures its size. */
typedef struct {
  char *memory;
  size_t size;
} packer;

static void *pack_bytes(packer *target, const void *bytes, size_t size, size_t alignment) {
  if (!bytes)
    return nullptr;
  const size_t offset = (target->size + alignment - 1) / alignment * alignment;
  target->size = offset + size;
  return target->memory ? memcpy(target->memory + offset, bytes, size) : nullptr;
}

#define PACK(target, items, count) pack_bytes(target, items, (count) * sizeof *(items), alignof(double))

static const char *pack_string(packer *target, const char *text) {
  return text ? pack_bytes(target, text, strlen(text) + 1, 1) : nullptr;
}

static const char **pack_strings(packer *target, const char **items, size_t count) {
  const char **copies = PACK(target, items, count);
  for (size_t k = 0; k < count; k++) {
    const char *copy = pack_string(target, items[k]);
    if (copies)
      copies[k] = copy;
  }
  return copies;
}

/* A name that equals the reference's at the same index is shared. */
static vi_summary *pack_summaries(packer *target, const vi_summary *items, size_t count,
                                  const vi_summary *reference, size_t reference_count) {
  vi_summary *copies = PACK(target, items, count);
  for (size_t k = 0; k < count; k++) {
    const bool is_shared = k < reference_count && strcmp(items[k].name, reference[k].name) == 0;
    const char *name = is_shared ? reference[k].name : pack_string(target, items[k].name);
    if (copies)
      copies[k].name = name;
  }
  return copies;
}

/* Compares bit patterns, so that NaN equals NaN. False if either is nullptr. */
static bool are_equal(const double *a, const double *b, size_t count) {
  return a && b && memcmp((const char *)a, (const char *)b, count * sizeof *a) == 0;
}

static void pack_vectors(packer *target, const vi_result *full, const vi_result *reference,
                         vi_result *compact) {
  for (vi_result_role role = 0; role < VI_RESULT_VECTORS; role++) {
    const size_t length = vi_get_role_length(&full->info, role);
    const double *values = full->vectors[role];
    const bool is_shared = role > VI_UPPER && length == vi_get_role_length(&reference->info, role) &&
                           are_equal(values, reference->vectors[role], length);
    compact->vectors[role] = is_shared ? reference->vectors[role] : PACK(target, values, length);
  }
  compact->second_positions = PACK(target, full->second_positions, full->info.unknown_count);
  const bool is_mode_mean = are_equal(full->map_estimate, full->vectors[VI_MEAN], full->info.unknown_count);
  compact->map_estimate =
      is_mode_mean ? compact->vectors[VI_MEAN] : PACK(target, full->map_estimate, full->info.unknown_count);
  compact->rows = (vi_row_report){.loo_residual = compact->vectors[VI_LOO_RESIDUAL],
                                  .latent_w = compact->vectors[VI_LATENT_W],
                                  .latent_z = compact->vectors[VI_LATENT_Z],
                                  .outliers = PACK(target, full->rows.outliers, full->rows.outlier_count),
                                  .outlier_count = full->rows.outlier_count};
}

static const vi_chains *pack_chains(packer *target, const vi_chains *chains) {
  if (!chains)
    return nullptr;
  const vi_matrix table = chains->table;
  const vi_chains copy = {
      .info = chains->info,
      .table = vi_as_matrix(PACK(target, table.values, table.rows * table.cols), table.rows, table.cols),
      .names = pack_strings(target, chains->names, table.cols)};
  return PACK(target, &copy, 1);
}

static vi_fit pack_fit(packer *target, const vi_fit *fit, const vi_fit *reference) {
  return (vi_fit){.chains = pack_chains(target, fit->chains),
                  .hypers = pack_summaries(target, fit->hypers, fit->hyper_count, reference->hypers,
                                           reference->hyper_count),
                  .hyper_count = fit->hyper_count,
                  .sigma = fit->sigma,
                  .converged = fit->converged,
                  .iterations = fit->iterations,
                  .history = PACK(target, fit->history, fit->iterations),
                  .profile = PACK(target, fit->profile, fit->profile_count),
                  .profile_count = fit->profile_count};
}

static void pack_result(packer *target, const vi_result *full, const vi_result *reference,
                        vi_result *compact) {
  const vi_solution *solution = &full->solution;
  compact->solution =
      (vi_solution){.pool = compact->pool,
                    .model = reference->solution.model,
                    .family = solution->family,
                    .correlated = solution->correlated,
                    .reasons = {pack_strings(target, solution->reasons.items, solution->reasons.count),
                                solution->reasons.count},
                    .fit = pack_fit(target, &solution->fit, &reference->solution.fit),
                    .missing = PACK(target, solution->missing, solution->missing_count),
                    .missing_count = solution->missing_count};
  compact->solution.fit.pool = compact->pool;
  compact->info = full->info;
  compact->info.names = reference->info.names;
  compact->info.prior = pack_string(target, full->info.prior);
  compact->derived = pack_summaries(target, full->derived, full->derived_count, reference->derived,
                                    reference->derived_count);
  compact->derived_count = full->derived_count;
  vi_mode *modes = PACK(target, solution->modes, solution->mode_count);
  for (size_t k = 0; k < solution->mode_count; k++) {
    const double *x = PACK(target, solution->modes[k].x, full->info.unknown_count);
    if (modes)
      modes[k].x = x;
  }
  compact->solution.modes = modes;
  compact->solution.mode_count = solution->mode_count;
  compact->prediction = reference->prediction;
  compact->prediction.values = PACK(target, full->prediction.values, full->prediction.points.rows);
  compact->prediction.observations =
      PACK(target, full->prediction.observations, full->prediction.points.rows);
  compact->parameter_correlation =
      PACK(target, full->parameter_correlation, full->info.unknown_count * full->info.unknown_count);
  compact->has_missing_rows = full->has_missing_rows;
  compact->verdict = full->verdict;
  compact->verdict.checks = PACK(target, full->verdict.checks, full->verdict.check_count);
  pack_vectors(target, full, reference, compact);
}

vi_status vi_compute_result_values(vi_context *cx, vi_result *result) {
  size_t count;
  for (vi_result_role role = 0; role < VI_RESULT_VECTORS; role++)
    VI_TRY(vi_result_vector(result, role, &(const double *){}, cx->error));
  VI_TRY(vi_result_hypers(result, &(const vi_summary *){}, &count, cx->error));
  return vi_result_verdict(result, &(const vi_verdict *){}, cx->error);
}

static vi_status create_empty_result(vi_context *cx, vi_pool *owner, vi_result **result) {
  vi_pool *pool = vi_create_pool(owner);
  *result = VI_NEW(pool, vi_result, 1);
  VI_TRY(vi_check_allocation(cx, owner));
  VI_TRY(vi_check_allocation(cx, pool));
  **result = (vi_result){.pool = pool, .has_hyperparameter_summaries = true};
  return VI_OK;
}

/* Makes the caller an owner of the result, beside the scratch pool that held it during its construction. */
static vi_result *retain_result(vi_result *result) {
  result->pool->reference_count++;
  return result;
}

vi_status vi_compact_result(vi_context *cx, const vi_result *reference, const vi_result_source *source,
                            size_t set, vi_result **result) {
  VI_SCRATCH(scratch);
  vi_result *full = *result, *compact;
  VI_TRY(vi_compute_result_values(cx, full));
  if (!full->solution.fit.posterior.noise_models) /* Without sites the mode takes no iterations. */
    VI_TRY(vi_result_map_estimate(full, &(const double *){}, cx->error));
  VI_TRY(create_empty_result(cx, &scratch, &compact));
  compact->setup = reference->setup;
  compact->options = full->options;
  compact->source = source;
  compact->set = set;
  packer measure = {};
  pack_result(&measure, full, reference, compact);
  packer target = {.memory = vi_allocate(compact->pool, measure.size, 1)};
  VI_TRY(vi_check_allocation(cx, compact->pool));
  pack_result(&target, full, reference, compact);
  const vi_warning_list *warnings = &full->solution.fit.warnings; /* This list may still grow. */
  for (size_t k = 0; k < warnings->count; k++)
    vi_append_warning(compact->pool, &compact->solution.fit.warnings, "%s", warnings->items[k]);
  VI_TRY(vi_check_allocation(cx, compact->pool));
  vi_result_free(full);
  *result = retain_result(compact);
  return VI_OK;
}

vi_status vi_create_failed_result(vi_context *cx, const char *reason, vi_result **result) {
  VI_SCRATCH(scratch);
  vi_result *failed;
  VI_TRY(create_empty_result(cx, &scratch, &failed));
  failed->solution =
      (vi_solution){.pool = failed->pool, .family = VI_NOISE_GAUSSIAN, .fit.pool = failed->pool};
  failed->failure = vi_format_string(failed->pool, "%s", reason);
  vi_append_warning(failed->pool, &failed->solution.fit.warnings, "the data set failed: %s", reason);
  VI_TRY(vi_check_allocation(cx, failed->pool));
  *result = retain_result(failed);
  return VI_OK;
}

static vi_summary *create_null_summaries(vi_pool *pool, const vi_summary *reference, size_t count) {
  vi_summary *summaries = VI_NEW(pool, vi_summary, count);
  for (size_t k = 0; summaries && k < count; k++)
    summaries[k] = (vi_summary){reference[k].name, NAN, NAN, NAN, NAN, NAN};
  return summaries;
}

vi_status vi_fill_failed_result(vi_context *cx, const vi_result *reference, size_t data_count,
                                vi_result *result) {
  vi_pool *pool = result->pool;
  const vi_info *info = &reference->info;
  const vi_fit *fit = &reference->solution.fit;
  result->setup = reference->setup;
  result->options = reference->options;
  result->info = *info;
  result->info.data_count = data_count;
  result->info.method = result->info.noise = result->info.prior = result->info.engine = "none";
  result->info.converged = result->info.correlated = false;
  result->info.iterations = result->info.forward_solves = 0;
  result->info.dof = result->info.log_evidence = result->info.pareto_k = result->info.sd_error = NAN;
  result->solution.model = reference->solution.model;
  result->solution.fit.hypers = create_null_summaries(pool, fit->hypers, fit->hyper_count);
  result->solution.fit.hyper_count = fit->hyper_count;
  result->derived = create_null_summaries(pool, reference->derived, reference->derived_count);
  result->derived_count = reference->derived_count;
  result->prediction = reference->prediction;
  if (reference->prediction.values)
    result->prediction.values =
        create_null_summaries(pool, reference->prediction.values, reference->prediction.points.rows);
  result->prediction.observations = result->prediction.values;
  const vi_matrix null_values = vi_allocate_matrix(pool, vi_max(data_count, info->unknown_count), 1);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_fill_matrix(null_values, NAN);
  result->second_positions = reference->second_positions;
  result->map_estimate = null_values.values;
  for (vi_result_role role = 0; role < VI_RESULT_VECTORS; role++) {
    const bool describes_grid = role == VI_PLACES || role == VI_CELL_WIDTHS;
    result->vectors[role] = describes_grid ? reference->vectors[role] : null_values.values;
  }
  return VI_OK;
}

vi_status vi_get_full_result(vi_context *cx, vi_pool *pool, vi_result **result) {
  const vi_result *compact = *result;
  if (compact->failure)
    return VI_INPUT_ERROR(cx, "the data set failed, so it has no posterior: %s", compact->failure);
  if (!compact->source)
    return VI_OK;
  vi_result *full;
  VI_TRY(compact->source->solve(cx, compact->source->user, compact->set, &full));
  vi_adopt_pool(pool, full->pool);
  VI_TRY(vi_check_allocation(cx, pool));
  *result = full;
  return VI_OK;
}

const char *vi_result_failure(const vi_result *result) { return result->failure; }
