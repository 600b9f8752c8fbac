#include "driver/nonlinear/profile.h"

#include "driver/nonlinear/identifiability.h"
#include "driver/nonlinear/levenberg_marquardt.h"
#include "stats/distributions.h"

static constexpr int BISECTION_COUNT = 8;

/* A profile is level where a doubling of the distance multiplies its fall by less than this. */
static constexpr double MAX_LEVEL_GROWTH = 1.25;

/* Opposite a plateau, at most this many steps approach zero geometrically, by this factor. */
static constexpr int MAX_CONTRACTIONS = 60;
static constexpr double CONTRACTION_FACTOR = 0.4;

typedef struct {
  const vi_nonlinear_data_set *set;
  vi_tangent mode;
  vi_least_squares_options options;
  double max_log_likelihood;
  double limit_drop; /* the fall of the log likelihood at an end of the interval */
  const double *sd;
  vi_profile_side *sides;
} profile_search;

typedef struct {
  const profile_search *search;
  size_t unknown;
  double *low, *high;
  vi_tangent point;  /* the last point of the profile */
  vi_tangent inside; /* the last one within the interval */
} profile_trace;

/* Minimises over the other unknowns, from the trace's point. `drop` is infinite if the model fails. */
static vi_status evaluate_profile(vi_context *cx, const profile_trace *trace, double value, double *drop) {
  const profile_search *search = trace->search;
  trace->point.x[trace->unknown] = trace->low[trace->unknown] = trace->high[trace->unknown] = value;
  bool is_finite;
  VI_TRY(vi_update_tangent(cx, search->set, &trace->point, &is_finite));
  *drop = INFINITY;
  if (!is_finite)
    return VI_OK;
  vi_least_squares_options options = search->options;
  options.bounds = &(vi_bounds){.low = trace->low, .high = trace->high};
  vi_least_squares_result result;
  VI_TRY(vi_run_levenberg_marquardt(cx, search->set, options, &trace->point, &result));
  *drop = search->max_log_likelihood - vi_compute_profile_log_likelihood(search->set, result.objective);
  return VI_OK;
}

static vi_status bisect_limit(vi_context *cx, const profile_trace *trace, double *outer) {
  for (int bisection = 0; bisection < BISECTION_COUNT; bisection++) {
    const double middle = (trace->inside.x[trace->unknown] + *outer) / 2;
    double drop;
    vi_copy_tangent(&trace->inside, &trace->point);
    VI_TRY(evaluate_profile(cx, trace, middle, &drop));
    if (drop < trace->search->limit_drop)
      vi_copy_tangent(&trace->point, &trace->inside);
    else
      *outer = middle;
  }
  return VI_OK;
}

/* Follows the profile at doubling distances from the mode. An unknown that is unbounded in one direction is
 * typically a scale, whose sd may far exceed its value; so in the other direction, steps do not jump over 0.
 */
static vi_status trace_side(vi_context *cx, const profile_trace *trace, bool is_increasing,
                            bool is_opposite_plateau, vi_profile_side *side) {
  const profile_search *search = trace->search;
  const size_t j = trace->unknown;
  const vi_bounds *bounds = &search->set->model->bounds;
  const double infinity = is_increasing ? INFINITY : -INFINITY;
  const bool is_bounded = isfinite(vi_clip_to_bounds(bounds, j, infinity));
  *side = (vi_profile_side){.limit = is_bounded ? NAN : infinity, .barrier = infinity};
  if (is_bounded && !is_opposite_plateau)
    return VI_OK;
  vi_copy_tangent(&search->mode, &trace->point);
  vi_copy_tangent(&search->mode, &trace->inside);
  const double distance = copysign(VI_PROFILE_FIRST_STEP * search->sd[j], infinity);
  double drop = 0;
  bool is_level = false; /* at the last point before the fall, which may then be an overflow of the model */
  for (int doubling = 0, contraction = 0; doubling < VI_PROFILE_STEP_COUNT && drop < VI_MAX_PLATEAU_DEPTH;) {
    const double contracted = CONTRACTION_FACTOR * trace->point.x[j];
    double value = search->mode.x[j] + ldexp(distance, doubling);
    if (is_opposite_plateau && value / contracted < 1 && contraction++ < MAX_CONTRACTIONS)
      value = contracted;
    else
      doubling++;
    const double previous_drop = drop;
    VI_TRY(evaluate_profile(cx, trace, vi_clip_to_bounds(bounds, j, value), &drop));
    if (drop < VI_MAX_PLATEAU_DEPTH)
      is_level = doubling > 2 && drop < MAX_LEVEL_GROWTH * previous_drop;
    if (!isfinite(side->limit) && drop < search->limit_drop)
      vi_copy_tangent(&trace->point, &trace->inside);
    else if (!isfinite(side->limit))
      side->limit = trace->point.x[j];
  }
  side->extent = fabs(trace->point.x[j] - search->mode.x[j]);
  side->is_plateau = !is_bounded && (drop < VI_MAX_PLATEAU_DEPTH || is_level);
  if (!(drop < VI_MAX_PLATEAU_DEPTH) && !side->is_plateau)
    side->barrier = trace->point.x[j];
  return isfinite(side->limit) && (side->is_plateau || is_opposite_plateau)
             ? bisect_limit(cx, trace, &side->limit)
             : VI_OK;
}

static vi_status trace_unknown(vi_context *cx, void *state, size_t j) {
  VI_SCRATCH(scratch);
  const profile_search *search = state;
  const vi_nonlinear_data_set *set = search->set;
  const size_t size = search->mode.jacobian.cols;
  profile_trace trace = {.search = search,
                         .unknown = j,
                         .low = vi_allocate_doubles(&scratch, size),
                         .high = vi_allocate_doubles(&scratch, size)};
  VI_TRY(vi_create_tangent(cx, &scratch, &set->evaluator, &trace.point));
  VI_TRY(vi_create_tangent(cx, &scratch, &set->evaluator, &trace.inside));
  for (size_t k = 0; k < size; k++) {
    trace.low[k] = vi_clip_to_bounds(&set->model->bounds, k, -INFINITY);
    trace.high[k] = vi_clip_to_bounds(&set->model->bounds, k, INFINITY);
  }
  const bool is_positive = search->mode.x[j] > 0;
  vi_profile_side *outward = &search->sides[2 * j + is_positive],
                  *inward = &search->sides[2 * j + !is_positive];
  if (vi_has_flat_prior(set->model, j) && search->sd[j] > 0) {
    VI_TRY(trace_side(cx, &trace, is_positive, false, outward));
    VI_TRY(trace_side(cx, &trace, !is_positive, outward->is_plateau, inward));
  }
  if (inward->is_plateau && !outward->is_plateau)
    VI_TRY(trace_side(cx, &trace, is_positive, true, outward));
  if (!inward->is_plateau && !outward->is_plateau) {
    inward->limit = outward->limit = NAN;
    search->sides[2 * j].barrier = -INFINITY;
    search->sides[2 * j + 1].barrier = INFINITY;
  }
  return VI_OK;
}

/* With a free sigma, the signed root of the deviance follows Student's distribution in a linear model. */
static double compute_limit_drop(const vi_nonlinear_data_set *set) {
  const double probability = (1 + set->settings->level) / 2;
  if (vi_is_sigma_known(set))
    return vi_square(vi_student_quantile(probability, INFINITY)) / 2;
  const double row_count = (double)set->whitening.rows;
  const double dof = fmax(row_count - (double)set->evaluator.forward.unknown_count, 1);
  return row_count / 2 * log1p(vi_square(vi_student_quantile(probability, dof)) / dof);
}

vi_status vi_trace_profiles(vi_context *cx, vi_pool *pool, const vi_nonlinear_data_set *set,
                            const vi_tangent *tangent, const vi_solution *solution,
                            const vi_profile_side **sides) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(cx->max_threads);
  const size_t size = tangent->jacobian.cols;
  double *mean = vi_allocate_doubles(&scratch, size);
  double *sd = vi_allocate_doubles(&scratch, size);
  profile_search search = {.set = set,
                           .options = {.bounds = &set->model->bounds,
                                       .weights = solution->fit.residuals.latent_w,
                                       .tolerance = 0.01,
                                       .max_steps = 100},
                           .limit_drop = compute_limit_drop(set),
                           .sd = sd,
                           .sides = VI_NEW(pool, vi_profile_side, 2 * size)};
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_create_tangent(cx, &scratch, &set->evaluator, &search.mode));
  VI_TRY(vi_compute_unknown_moments(cx, solution, mean, sd));
  vi_copy_tangent(tangent, &search.mode);
  vi_least_squares_result minimum;
  VI_TRY(vi_run_levenberg_marquardt(cx, set, search.options, &search.mode, &minimum));
  search.max_log_likelihood = vi_compute_profile_log_likelihood(set, minimum.objective);
  VI_TRY(vi_run_parallel_tasks(cx, size, trace_unknown, &search));
  *sides = search.sides;
  return VI_OK;
}

bool vi_has_plateau(const vi_profile_side *sides, size_t size) {
  for (size_t index = 0; sides && index < 2 * size; index++)
    if (sides[index].is_plateau)
      return true;
  return false;
}

vi_status vi_report_profiles(vi_context *cx, const vi_profile_side *sides, vi_solution *solution) {
  const size_t size = solution->model->matrix.cols;
  double *limits = vi_allocate_doubles(solution->pool, 2 * size);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  solution->profile_limits = limits;
  for (size_t j = 0; j < size; j++) {
    const char *name = solution->model->nonlinear->names[j];
    const double lower = limits[j] = sides[2 * j].limit;
    const double upper = limits[size + j] = sides[2 * j + 1].limit;
    const char *open_end = isinf(lower) ? "lower" : "upper";
    if (isinf(lower) || isinf(upper))
      vi_append_warning(
          solution->pool, &solution->fit.warnings,
          "the data set no %s limit on %s, so its interval is open, and its mean and sd reflect a "
          "weak default prior; give it a prior or bounds",
          isinf(lower) && isinf(upper) ? "lower or upper" : open_end, name);
    else if (sides[2 * j].is_plateau || sides[2 * j + 1].is_plateau)
      vi_append_warning(
          solution->pool, &solution->reasons,
          "%s is weakly identified: its likelihood levels off, so it has a weak default prior, and "
          "its interval includes the profile-likelihood one",
          name);
  }
  return vi_check_allocation(cx, solution->pool);
}
