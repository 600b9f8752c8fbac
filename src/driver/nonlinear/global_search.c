/* A multistart search under variable projection. Scans along each nonlinear unknown give starting points for
 * the optimiser, and are repeated while they find a better minimum. After a bad fit the scans are denser, and
 * random points are added. The budget is a predicted time, so the result does not depend on the clock. */
#include "driver/nonlinear/global_search.h"

#include "driver/nonlinear/identifiability.h"
#include "driver/nonlinear/jumps.h"
#include "driver/nonlinear/start_points.h"
#include "infer/method.h"
#include "stats/residual_checks.h"

static constexpr int MAX_ROUNDS = 8;
static constexpr size_t MAX_STARTS = 16;
static constexpr size_t MAX_STEPS_PER_START = 100;
static constexpr size_t MIN_SCAN_SIZE = 16;

typedef struct {
  vi_tangent tangent;
  double *residual; /* whitened */
  double misfit, cost;
  bool converged, is_identified, has_jumps;
} minimum;

typedef struct {
  const vi_nonlinear_data_set *set;
  vi_pool *pool;
  vi_projector projector;
  minimum
      minima[VI_MAX_MODES + 1]; /* the first is the one from the user's start, and the next free is a trial */
  size_t count;
  double step_seconds, remaining_seconds;
} search_state;

static size_t get_size(const search_state *search) { return search->set->evaluator.forward.unknown_count; }

static vi_status allocate_trial(vi_context *cx, search_state *search) {
  minimum *trial = &search->minima[search->count];
  if (trial->residual)
    return VI_OK;
  trial->residual = vi_allocate_doubles(search->pool, search->set->whitening.rows);
  return vi_create_tangent(cx, search->pool, &search->set->evaluator, &trial->tangent);
}

static void measure_minimum(const search_state *search, minimum *entry) {
  const vi_nonlinear_data_set *set = search->set;
  const vi_matrix values = vi_view_columns(search->projector.basis, 0, 1);
  vi_copy_matrix(vi_as_column(entry->tangent.value, values.rows), values);
  vi_compute_whitened_residuals(set, values, vi_as_column(entry->residual, set->whitening.rows));
  entry->misfit = vi_dot(entry->residual, entry->residual, set->whitening.rows);
  entry->cost = vi_compute_search_cost(set, entry->tangent.x, entry->misfit);
}

/* The entry's Jacobian gets its secant columns. */
static vi_status test_identified(vi_context *cx, const search_state *search, minimum *entry) {
  VI_SCRATCH(scratch);
  bool *is_unidentified = VI_NEW(&scratch, bool, get_size(search));
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_replace_jump_columns(cx, search->set, &entry->tangent, &entry->has_jumps));
  VI_TRY(vi_find_unidentified(cx, search->set, &entry->tangent, is_unidentified));
  entry->is_identified = true;
  for (size_t j = 0; j < get_size(search); j++)
    entry->is_identified = entry->is_identified && !is_unidentified[j];
  return VI_OK;
}

static bool is_regular(const minimum *entry) { return entry->converged && entry->is_identified; }

/* The user's start leads to the selected minimum, unless another is decisively better, or is better and the
 * only regular one of the two. */
static size_t select_minimum(const search_state *search) {
  const minimum *first = search->minima;
  size_t selected = 0;
  const bool is_drifting = !first->converged && !vi_get_method(search->set->settings)->sites;
  double threshold = first->cost - (first->is_identified && !is_drifting ? VI_DECISIVE_LOG_EVIDENCE : -1e-3);
  for (size_t k = 1; k < search->count; k++)
    if (search->minima[k].is_identified && search->minima[k].cost < threshold) {
      selected = k;
      threshold = search->minima[k].cost;
    }
  return selected;
}

/* True if the two fit the same values, as after an exchange of labels, a change of sign, or aliasing. */
static bool are_equivalent(const search_state *search, const minimum *a, const minimum *b) {
  double squared_distance = 0;
  for (size_t i = 0; i < search->set->whitening.rows; i++)
    squared_distance += vi_square(a->residual[i] - b->residual[i]);
  const double sigma = vi_estimate_noise_sd(search->set, fmin(a->misfit, b->misfit));
  return squared_distance < VI_EQUIVALENT_FIT_VARIANCES * vi_square(sigma) && fabs(a->cost - b->cost) < 1;
}

static double measure_distance_to_start(const search_state *search, const minimum *entry) {
  const double *start = vi_get_user_start(search->set);
  double distance = 0;
  for (size_t j = 0; j < get_size(search); j++) {
    const double scale = start[j] != 0 ? fabs(start[j]) : 1;
    distance += log1p(fabs(entry->tangent.x[j] - start[j]) / scale);
  }
  return distance;
}

static void swap_minima(minimum *a, minimum *b) {
  const minimum saved = *a;
  *a = *b;
  *b = saved;
}

/* Of two equivalent minima, the regular one is kept; and then the one nearer to the user's start. */
static vi_status record_trial(vi_context *cx, search_state *search) {
  minimum *trial = &search->minima[search->count];
  minimum *worst = trial;
  measure_minimum(search, trial);
  for (minimum *entry = search->minima; entry < trial; entry++) {
    if (entry > search->minima && entry->cost > worst->cost)
      worst = entry;
    if (!are_equivalent(search, entry, trial))
      continue;
    const bool is_nearer = entry > search->minima && measure_distance_to_start(search, trial) <
                                                         measure_distance_to_start(search, entry);
    if (is_regular(entry) && !is_nearer)
      return VI_OK;
    VI_TRY(test_identified(cx, search, trial));
    if (is_regular(trial))
      swap_minima(entry, trial);
    return VI_OK;
  }
  if (!(trial->cost < search->minima[select_minimum(search)].cost + VI_MAX_MODE_DEPTH))
    return VI_OK;
  VI_TRY(test_identified(cx, search, trial));
  if (trial->is_identified && search->count < VI_MAX_MODES)
    search->count++;
  else if (trial->is_identified)
    swap_minima(worst, trial);
  return VI_OK;
}

static vi_status optimise_from(vi_context *cx, search_state *search, const double *start) {
  VI_TRY(allocate_trial(cx, search));
  minimum *trial = &search->minima[search->count];
  const size_t size = get_size(search);
  double misfit;
  bool is_finite;
  vi_copy_matrix(vi_as_column(start, size), vi_as_column(trial->tangent.x, size));
  vi_fill_matrix(vi_as_column(trial->tangent.steps, size), 0);
  if (search->projector.linear_count > 0)
    VI_TRY(vi_project_linear_unknowns(cx, &search->projector, trial->tangent.x, &misfit));
  VI_TRY(vi_update_tangent(cx, search->set, &trial->tangent, &is_finite));
  if (!is_finite)
    return VI_OK;
  const vi_least_squares_options options = {
      .bounds = search->set->evaluator.bounds,
      .projector = &search->projector,
      .tolerance = 1e-3,
      .max_steps = (size_t)fmin(search->set->settings->max_iter, MAX_STEPS_PER_START)};
  vi_least_squares_result result;
  VI_TRY(vi_run_levenberg_marquardt(cx, search->set, options, &trial->tangent, &result));
  search->remaining_seconds -= search->step_seconds * (double)(result.step_count + 1);
  trial->converged = result.converged;
  return record_trial(cx, search);
}

static bool is_bad_fit(const search_state *search, const minimum *entry) {
  const vi_nonlinear_data_set *set = search->set;
  const size_t row_count = set->whitening.rows;
  double *data = search->projector.residual;
  double *constant = search->projector.orthogonal.values;
  const vi_matrix ones = vi_view_columns(search->projector.basis, 0, 1);
  vi_fill_matrix(ones, 1);
  vi_whiten(&set->whitening, ones, 0, vi_as_column(constant, row_count));
  vi_whiten(&set->whitening, vi_as_column(set->evaluator.data, ones.rows), 0, vi_as_column(data, row_count));
  const double mean = vi_dot(data, constant, row_count) / vi_dot(constant, constant, row_count);
  double total_squares = 0;
  for (size_t i = 0; i < row_count; i++) {
    total_squares += vi_square(data[i] - mean * constant[i]);
    data[i] = entry->tangent.value[vi_get_source_row(&set->whitening, i)];
  }
  return !is_regular(entry) || entry->misfit > (1 - VI_MIN_EXPLAINED_VARIANCE) * total_squares ||
         (entry->misfit > set->rounding_misfit && vi_has_systematic_misfit(entry->residual, data, row_count));
}

/* The number of distinct minima grows with the number of rows, and so does the effort. The scans take at most
 * a quarter of the remaining time. */
static vi_status run_round(vi_context *cx, search_state *search, bool is_extended, bool draws_points) {
  VI_SCRATCH(scratch);
  const size_t row_count = search->set->whitening.rows;
  const size_t nonlinear_count = get_size(search) - search->projector.linear_count;
  const double seconds = vi_estimate_projection_seconds(&search->projector) * (double)nonlinear_count;
  const size_t target_size =
      is_extended ? vi_min(200 + 16 * row_count, 8192) : vi_min(24 + 2 * row_count, 512);
  const size_t scan_size =
      (size_t)fmin((double)target_size, fmax(search->remaining_seconds, 0) / 4 / seconds);
  if (scan_size < MIN_SCAN_SIZE)
    return VI_OK;
  const size_t start_count = vi_min(is_extended ? 6 + row_count / 8 : 2 + row_count / 32, MAX_STARTS);
  vi_start_list lists[2];
  for (size_t k = 0; k < 2; k++)
    lists[k] = (vi_start_list){.x = vi_allocate_matrix(&scratch, get_size(search), start_count),
                               .costs = vi_allocate_doubles(&scratch, start_count)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  const vi_tangent *centre = &search->minima[select_minimum(search)].tangent;
  VI_TRY(vi_scan_unknowns(cx, &search->projector, centre, scan_size, &lists[0]));
  if (draws_points && nonlinear_count > 1)
    VI_TRY(vi_draw_start_points(cx, &search->projector, centre, scan_size * nonlinear_count, &lists[1]));
  search->remaining_seconds -= (draws_points ? 2 : 1) * seconds * (double)scan_size;
  for (const vi_start_list *list = lists; list < lists + 2; list++)
    for (size_t k = 0; k < list->count && search->remaining_seconds > 0; k++)
      VI_TRY(optimise_from(cx, search, vi_get_column(list->x, k)));
  return VI_OK;
}

static vi_status run_rounds(vi_context *cx, search_state *search) {
  const bool is_bad = is_bad_fit(search, search->minima);
  if (!is_bad && !vi_is_model_cheap(search->set))
    return VI_OK;
  search->remaining_seconds = is_bad ? VI_EXTENDED_SEARCH_SECONDS : VI_ROUTINE_SEARCH_SECONDS;
  if (search->projector.linear_count > 0 && is_bad)
    VI_TRY(optimise_from(cx, search, vi_get_user_start(search->set)));
  if (search->projector.linear_count > 0) /* It leaves a curved valley in which the plain optimiser stalls. */
    VI_TRY(optimise_from(cx, search, search->minima->tangent.x));
  if (search->projector.linear_count == get_size(search))
    return VI_OK;
  for (int round = 0; round < MAX_ROUNDS; round++) {
    const minimum *selected = &search->minima[select_minimum(search)];
    const double previous_cost = selected->cost;
    const bool is_extended = is_bad_fit(search, selected);
    VI_TRY(run_round(cx, search, is_extended, is_extended && round < 2));
    if (search->minima[select_minimum(search)].cost > previous_cost - 1)
      break;
  }
  return VI_OK;
}

/* A point on a plateau is not a mode: the cost must rise on both sides along each unknown's profile. */
static vi_status test_curvature(vi_context *cx, const search_state *search, const minimum *entry,
                                double *point, bool *is_curved) {
  VI_SCRATCH(scratch);
  const vi_projector *projector = &search->projector;
  const size_t size = get_size(search);
  vi_local_gaussian gaussian;
  VI_TRY(vi_compute_local_gaussian(cx, &scratch, projector, &entry->tangent,
                                   vi_estimate_noise_sd(search->set, entry->misfit), nullptr, &gaussian));
  *is_curved = true;
  for (size_t probe = 2 * projector->linear_count; probe < 2 * size && *is_curved; probe++) {
    const double scale = (probe % 2 ? 2.5 : -2.5) / gaussian.sd[projector->unknowns[probe / 2]];
    for (size_t k = 0; k < size; k++) {
      double covariance = 0;
      for (size_t n = 0; n < size; n++)
        covariance += VI_AT(gaussian.covariance_root, k, n) * VI_AT(gaussian.covariance_root, probe / 2, n);
      const size_t j = projector->unknowns[k];
      point[j] =
          vi_clip_to_bounds(search->set->evaluator.bounds, j, entry->tangent.x[j] + scale * covariance);
    }
    double cost = -INFINITY;
    if (isfinite(scale))
      VI_TRY(vi_evaluate_search_cost(cx, projector, point, &cost));
    *is_curved = cost > entry->cost + 0.5;
  }
  return VI_OK;
}

/* Moves the other modes to the positions after the first, and drops the remaining minima. */
static vi_status keep_distinct_modes(vi_context *cx, search_state *search) {
  double *point = vi_allocate_doubles(search->pool, get_size(search));
  VI_TRY(vi_check_allocation(cx, search->pool));
  size_t kept_count = 1;
  for (minimum *entry = search->minima + 1; entry < search->minima + search->count; entry++) {
    bool is_mode = is_regular(entry) && entry->cost < search->minima->cost + VI_MAX_MODE_DEPTH;
    for (const minimum *kept = search->minima; is_mode && kept < search->minima + kept_count; kept++) {
      double cost;
      for (size_t j = 0; j < get_size(search); j++)
        point[j] = (entry->tangent.x[j] + kept->tangent.x[j]) / 2;
      VI_TRY(vi_evaluate_search_cost(cx, &search->projector, point, &cost));
      is_mode = cost > fmax(entry->cost, kept->cost) + VI_MIN_MODE_BARRIER;
    }
    if (is_mode)
      VI_TRY(test_curvature(cx, search, entry, point, &is_mode));
    if (is_mode)
      swap_minima(entry, &search->minima[kept_count++]);
  }
  search->count = kept_count;
  return VI_OK;
}

/* Runs the caller's optimiser from the selected minimum, which was found to a loose tolerance. */
static vi_status polish_minimum(vi_context *cx, const vi_nonlinear_data_set *set,
                                vi_least_squares_options options, const vi_tangent *tangent,
                                vi_least_squares_result *result) {
  bool is_finite;
  VI_TRY(vi_update_tangent(cx, set, tangent, &is_finite));
  if (!is_finite)
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the model fails at a point where it succeeded before");
  return vi_run_levenberg_marquardt(cx, set, options, tangent, result);
}

vi_status vi_search_globally(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                             vi_least_squares_options options, const vi_tangent *tangent,
                             vi_least_squares_result *result, vi_search_findings *findings) {
  search_state search = {.set = set, .pool = pool};
  VI_TRY(vi_create_projector(cx, pool, set, nullptr, &search.projector));
  const double size = (double)get_size(&search);
  const double evaluations_per_step = set->evaluator.forward.jacobian ? 5 : 2 + 2 * size;
  search.step_seconds = evaluations_per_step * vi_estimate_projection_seconds(&search.projector) + 1e-5 +
                        1e-9 * (double)set->whitening.rows * size * (size + 10);
  VI_TRY(allocate_trial(cx, &search));
  minimum *first = &search.minima[search.count++];
  const double *original_storage = first->tangent.x;
  vi_copy_tangent(tangent, &first->tangent);
  first->converged = result->converged;
  measure_minimum(&search, first);
  VI_TRY(test_identified(cx, &search, first));
  const double original_cost = first->cost;
  VI_TRY(run_rounds(cx, &search));
  swap_minima(first, &search.minima[select_minimum(&search)]);
  VI_TRY(keep_distinct_modes(cx, &search));
  for (size_t k = 1; k < search.count; k++)
    findings->other_modes[findings->other_mode_count++] = search.minima[k].tangent;
  if (first->tangent.x == original_storage && first->cost == original_cost)
    return VI_OK;
  vi_copy_tangent(&first->tangent, tangent);
  return polish_minimum(cx, set, options, tangent, result);
}
