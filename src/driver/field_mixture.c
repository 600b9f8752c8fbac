#include "driver/field_mixture.h"

#include "base/text.h"
#include "driver/sampling.h"
#include "driver/solution.h"
#include "infer/posterior/ensemble.h"
#include "stats/distributions.h"
#include "stats/rhat_ess.h"

static_assert(VI_MAX_FIELD_MEMBERS <= VI_MAX_ENSEMBLE_SIZE);

typedef struct {
  vi_ensemble ensemble; /* first, so that a fit's pointer to it leads here */
  vi_field_members members;
  vi_solution *fits;
  bool is_isotropic;
  double level; /* of the fits' own summaries */
} field_mixture;

/* The members are a sample from the sketch's posterior, so the ratios of their evidences to the sketch's are
 * importance weights. A truncated prior has no normaliser, and so no comparable evidence. */
static void set_weights(field_mixture *mixture) {
  const vi_field_members *members = &mixture->members;
  double log_ratios[VI_MAX_FIELD_MEMBERS] = {};
  double max_log_ratio = -INFINITY, sum = 0;
  bool has_evidence = !mixture->fits->model->bounds.low;
  for (size_t g = 0; g < members->count; g++) {
    log_ratios[g] = mixture->fits[g].fit.log_evidence - members->items[g].log_evidence;
    has_evidence = has_evidence && isfinite(log_ratios[g]);
    max_log_ratio = fmax(max_log_ratio, log_ratios[g]);
  }
  double *weights = mixture->ensemble.weights;
  for (size_t g = 0; g < members->count; g++) {
    weights[g] = members->items[g].weight * (has_evidence ? exp(log_ratios[g] - max_log_ratio) : 1);
    sum += weights[g];
  }
  vi_scale_matrix(vi_as_column(weights, members->count), 1 / sum);
}

/* ---- The hyperparameters ---- */

static vi_summary make_lognormal_summary(const char *name, double median, double log_sd, double level) {
  const double factor = exp(log_sd * vi_student_quantile((1 + level) / 2, INFINITY));
  const double mean = median * exp(vi_square(log_sd) / 2);
  return (vi_summary){.name = name,
                      .mean = mean,
                      .sd = mean * sqrt(expm1(vi_square(log_sd))),
                      .lower = median / factor,
                      .median = median,
                      .upper = median * factor};
}

/* The amplitude is lambda^-1/2. Its quantiles are exact, and its moments are a lognormal's. */
static vi_summary convert_to_amplitude(vi_summary lambda, double level) {
  const double log_sd = log(lambda.upper / lambda.lower) / 4 / vi_student_quantile((1 + level) / 2, INFINITY);
  vi_summary amplitude = make_lognormal_summary("amplitude", 1 / sqrt(lambda.median), log_sd, level);
  amplitude.mean = isnan(log_sd) ? amplitude.median : amplitude.mean;
  amplitude.lower = 1 / sqrt(lambda.upper);
  amplitude.upper = 1 / sqrt(lambda.lower);
  return amplitude;
}

static void append_shape_summaries(const field_mixture *mixture, const vi_fit *copies, double level,
                                   vi_fit *fit) {
  static const char *const NAMES[VI_MAX_AXES] = {"length(1)", "length(2)", "length(3)"};
  const vi_field_members *members = &mixture->members;
  vi_summary summaries[VI_MAX_FIELD_MEMBERS];
  for (size_t k = 0; k < copies->hyper_count; k++) {
    if (!vi_equals_ignoring_case(copies->hypers[k].name, "lambda"))
      continue;
    for (size_t g = 0; g < members->count; g++)
      summaries[g] = convert_to_amplitude(copies[g].hypers[k], level);
    vi_append_hyperparameter_summary(
        fit, vi_mix_summaries(summaries, mixture->ensemble.weights, members->count, level));
  }
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    if (members->items->shape.length[axis] == 0)
      continue;
    for (size_t g = 0; g < members->count; g++)
      summaries[g] =
          make_lognormal_summary(mixture->is_isotropic ? "length" : NAMES[axis],
                                 members->items[g].shape.length[axis], members->log_length_sds[axis], level);
    vi_append_hyperparameter_summary(
        fit, vi_mix_summaries(summaries, mixture->ensemble.weights, members->count, level));
    if (mixture->is_isotropic)
      break;
  }
}

/* Moves the limits of a summary to another level, as for a two-piece normal or lognormal. */
static vi_summary change_level(vi_summary summary, double from, double to) {
  const double ratio =
      vi_student_quantile((1 + to) / 2, INFINITY) / vi_student_quantile((1 + from) / 2, INFINITY);
  double *const limits[] = {&summary.lower, &summary.upper};
  const bool is_positive = summary.lower > 0;
  for (size_t k = 0; ratio != 1 && k < 2; k++)
    *limits[k] = is_positive ? summary.median * pow(*limits[k] / summary.median, ratio)
                             : summary.median + ratio * (*limits[k] - summary.median);
  return summary;
}

static vi_status summarise_member(vi_context *cx, const field_mixture *mixture, const vi_fit *source,
                                  double level, vi_fit *copy) {
  copy->hypers = nullptr;
  copy->hyper_count = 0;
  if (source->summarise_hyperparameters)
    return source->summarise_hyperparameters(cx, copy, level);
  for (size_t k = 0; k < source->hyper_count; k++)
    vi_append_hyperparameter_summary(copy, change_level(source->hypers[k], mixture->level, level));
  return vi_check_allocation(cx, copy->pool);
}

static vi_status summarise_hyperparameters(vi_context *cx, vi_fit *fit, double level) {
  VI_SCRATCH(scratch);
  const field_mixture *mixture = (const field_mixture *)fit->ensemble;
  const size_t count = mixture->members.count;
  vi_fit *copies = VI_NEW(&scratch, vi_fit, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t g = 0; g < count; g++) {
    copies[g] = mixture->fits[g].fit;
    copies[g].pool = &scratch;
    VI_TRY(summarise_member(cx, mixture, &mixture->fits[g].fit, level, &copies[g]));
    if (copies[g].hyper_count != copies->hyper_count)
      copies[g] = *copies;
  }
  for (size_t k = 0; k < copies->hyper_count; k++) {
    vi_summary summaries[VI_MAX_FIELD_MEMBERS];
    for (size_t g = 0; g < count; g++)
      summaries[g] = copies[g].hypers[k];
    vi_summary mixed = vi_mix_summaries(summaries, mixture->ensemble.weights, count, level);
    mixed.name = vi_format_string(fit->pool, "%s", mixed.name);
    vi_append_hyperparameter_summary(fit, mixed);
  }
  append_shape_summaries(mixture, copies, level, fit);
  return vi_check_allocation(cx, fit->pool);
}

/* ---- Chains ---- */

static bool have_same_chains(const field_mixture *mixture) {
  const vi_chains *first = mixture->fits->fit.chains;
  for (size_t g = 0; g < mixture->members.count; g++) {
    const vi_chains *chains = mixture->fits[g].fit.chains;
    if (!chains || chains->table.cols != first->table.cols)
      return false;
  }
  return true;
}

/* Each draw of a chain is that of the same chain of a random member, and the chains are as long as the
 * shortest. Their mixing is reported as the worst of the members'. */
static vi_status interleave_chains(vi_context *cx, const vi_settings *settings, const field_mixture *mixture,
                                   vi_fit *fit) {
  vi_chains merged = *fit->chains;
  for (size_t g = 1; g < mixture->members.count; g++) {
    const vi_chain_info *info = &mixture->fits[g].fit.chains->info;
    merged.info.length = vi_min(merged.info.length, info->length);
    vi_accumulate_worst_mixing(&merged.info.worst, info->worst);
  }
  const size_t length = merged.info.length, unknown_count = merged.sample.unknowns.cols;
  merged.table = vi_allocate_matrix(fit->pool, merged.info.count * length, merged.table.cols);
  vi_hyperparameter_values *values = VI_NEW(fit->pool, vi_hyperparameter_values, merged.table.rows);
  vi_chains *stored = VI_NEW(fit->pool, vi_chains, 1);
  VI_TRY(vi_check_allocation(cx, fit->pool));
  const vi_posterior weights = {.component_count = mixture->members.count,
                                .mixture_weight = (double *)mixture->ensemble.weights};
  vi_random random = {.seed = (uint64_t)settings->seed, .family = VI_STREAM_DRAWS};
  for (size_t row = 0; row < merged.table.rows; row++) {
    const vi_chains *source = mixture->fits[vi_draw_component(&weights, &random)].fit.chains;
    const size_t source_row = row * source->info.length / length;
    vi_copy_matrix(vi_view_rows(source->table, source_row, 1), vi_view_rows(merged.table, row, 1));
    values[row] = source->sample.values[source_row];
  }
  merged.sample =
      (vi_sample){.unknowns = vi_view_columns(merged.table, merged.table.cols - unknown_count, unknown_count),
                  .values = values};
  *stored = merged;
  fit->chains = stored;
  return vi_adopt_sample(cx, merged.sample, settings->level, fit);
}

/* ---- The solution ---- */

static size_t find_modal_member(const vi_ensemble *ensemble) {
  return vi_find_modal_component(
      &(vi_posterior){.component_count = ensemble->count, .mixture_weight = (double *)ensemble->weights});
}

vi_solution *vi_get_modal_member(const vi_solution *solution) {
  const field_mixture *mixture = (const field_mixture *)solution->fit.ensemble;
  return &mixture->fits[find_modal_member(&mixture->ensemble)];
}

static void explain_mixture(const field_mixture *mixture, vi_solution *solution) {
  const vi_field_members *members = &mixture->members;
  const vi_field_member *mode = &members->items[find_modal_member(&mixture->ensemble)];
  char text[300] = "";
  size_t length_count = 0;
  for (size_t axis = 0; axis < VI_MAX_AXES && !(mixture->is_isotropic && length_count > 0); axis++)
    if (mode->shape.length[axis] > 0)
      vi_append_formatted(text, sizeof text, "%s%.3g", length_count++ ? " x " : "", mode->shape.length[axis]);
  if (members->count > 1)
    vi_append_formatted(text, sizeof text, ", the most probable of the %zu that are mixed", members->count);
  vi_append_warning(solution->pool, &solution->reasons, "the prior matern: order %zu and length %s",
                    mode->shape.order, text);
}

static void explain_depth_weighting(const field_mixture *mixture, vi_solution *solution) {
  const vi_field_members *members = &mixture->members;
  char text[300] = "";
  for (size_t g = 0; g < members->count; g++) {
    const vi_field_member *member = &members->items[g];
    double probability = 0;
    bool is_first = true;
    for (size_t other = 0; other < members->count; other++)
      if (members->items[other].cell_weights == member->cell_weights) {
        probability += mixture->ensemble.weights[other];
        is_first = is_first && other >= g;
      }
    if (is_first && isnan(member->power))
      vi_append_formatted(text, sizeof text, ", %.0f%% focused on compact sources", 100 * probability);
    else if (is_first)
      vi_append_formatted(text, sizeof text, ", %.0f%% with the column norms to the power %g",
                          100 * probability, member->power);
  }
  vi_append_warning(solution->pool, &solution->reasons, "depth weighting:%s", text + 1);
}

vi_status vi_mix_field_members(vi_context *cx, const vi_settings *settings, const vi_shape_request *request,
                               const vi_field_members *members, vi_solution *fits, vi_solution *solution) {
  vi_pool *pool = solution->pool;
  field_mixture *mixture = VI_NEW(pool, field_mixture, 1);
  const vi_matrix moments = vi_allocate_matrix(pool, request->grid->size, 2 * members->count);
  VI_TRY(vi_check_allocation(cx, pool));
  *mixture = (field_mixture){.ensemble = {.count = members->count,
                                          .means = vi_view_columns(moments, 0, members->count),
                                          .sds = vi_view_columns(moments, members->count, members->count)},
                             .members = *members,
                             .fits = fits,
                             .is_isotropic = request->is_isotropic,
                             .level = settings->level};
  vi_ensemble *ensemble = &mixture->ensemble;
  set_weights(mixture);
  *solution = *fits;
  vi_fit *fit = &solution->fit;
  fit->dof = 0;
  for (size_t g = 0; g < members->count; g++) {
    ensemble->views[g] = vi_get_posterior(&fits[g]);
    VI_TRY(vi_compute_unknown_moments(cx, &fits[g], vi_get_column(ensemble->means, g),
                                      vi_get_column(ensemble->sds, g)));
    fit->dof += ensemble->weights[g] * fits[g].fit.dof;
    fit->converged = fit->converged && fits[g].fit.converged;
  }
  if (fits->fit.converged && !fit->converged)
    vi_append_warning(fit->pool, &fit->warnings,
                      "not converged under one of the Matern priors that are mixed; raise --max-iter");
  fit->hypers = nullptr;
  fit->hyper_count = 0;
  fit->hyper_sample = (vi_hyper_sample){};
  if (have_same_chains(mixture))
    VI_TRY(interleave_chains(cx, settings, mixture, fit));
  else
    fit->chains = nullptr;
  fit->hyper_count = 0;
  fit->ensemble = ensemble;
  fit->summarise_hyperparameters = summarise_hyperparameters;
  explain_mixture(mixture, solution);
  if (request->infers_power)
    explain_depth_weighting(mixture, solution);
  return vi_check_allocation(cx, pool);
}
