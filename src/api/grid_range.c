/* The evidence for each last point is that of Gaussian noise, and of second differences of an x that
 * continues as zero past both ends. A non-negative x has that evidence times exp(-cost), where the cost is
 * what the bound adds to the penalised misfit. */
#include "api/grid_range.h"

#include "base/factorisation.h"
#include "base/policy.h"
#include "driver/adaptive_prior.h"
#include "stats/distributions.h"
#include "stats/scalar_function.h"

static constexpr size_t CANDIDATE_COUNT = 14; /* in one scan */
static constexpr int MAX_SCAN_COUNT = 3;
static constexpr size_t MIN_SCAN_SIZE = 41; /* of a candidate's grid */

/* The weight of the differences is summed over a geometric sequence, whose maximum is relative to the squared
 * norm of H. */
static constexpr int WEIGHT_COUNT = 26;
static constexpr double WEIGHT_RATIO = 4;
static constexpr double MAX_RELATIVE_WEIGHT = 1e4;

static constexpr double MAX_LOG_EVIDENCE = 1e9; /* for data that are fitted exactly */

/* The posterior of the last point is tempered by this power, because a tail that approaches zero gently is
 * indistinguishable from one that ends early. */
static constexpr double EVIDENCE_POWER = 0.5;
static constexpr double GRID_LEVEL =
    0.7; /* of the interval at whose upper limit the grid of a signed x ends */

/* A background has a Cauchy prior, whose scale is this fraction of the largest datum. */
static constexpr double BACKGROUND_SCALE = 0.02;
static constexpr double BACKGROUND_LOG_ODDS = -1;

typedef struct {
  double log_end[CANDIDATE_COUNT];
  double log_evidence[2][CANDIDATE_COUNT]; /* of a signed x, and of a non-negative one */
  size_t count;
  double step, min_sigma;
} extent_scan;

static bool is_selected_by_evidence(const vi_options *options) {
  return options->settings.method == VI_REFINED && isnan(options->settings.eta) &&
         isnan(options->settings.lambda) && options->settings.engine < VI_ENGINE_FOURIER &&
         !options->needs_scores;
}

bool vi_selects_background(const vi_kernel_model *model) {
  const vi_options *options = &model->problem.options;
  return vi_equals_ignoring_case(model->spec.kernel->extra_columns[0].keyword, "background") &&
         is_selected_by_evidence(options) && !options->extra && !model->problem.arrays[VI_EXTRA].values &&
         options->settings.background == 0;
}

bool vi_selects_sign(const vi_kernel_model *model) {
  const vi_options *options = &model->problem.options;
  const vi_array *arrays = model->problem.arrays;
  const bool has_bounds = options->nonneg || options->no_nonneg || options->lower || options->upper ||
                          arrays[VI_LOWER_BOUNDS].values || arrays[VI_UPPER_BOUNDS].values;
  const bool has_prior = vi_parse_prior_choice(options->prior) != VI_PRIOR_AUTO || options->ends ||
                         options->penalties.count || options->prior_mean || arrays[VI_PRIOR_MEAN].values ||
                         vi_count_matrices(&model->problem, VI_PRIOR_MATRIX, nullptr, nullptr) > 0;
  return is_selected_by_evidence(options) && !has_bounds && !has_prior &&
         !vi_find_single_penalty_setting(&options->settings);
}

double vi_compute_background_log_prior(vi_matrix data, double background) {
  double scale = 0;
  for (size_t i = 0; i < data.rows; i++)
    scale = fmax(scale, BACKGROUND_SCALE * fabs(data.values[i]));
  return BACKGROUND_LOG_ODDS - log(M_PI * scale) - log1p(vi_square(background / scale));
}

/* Rows of second differences of (0, 0, x_1, ..., x_{m-2}, 0, 0), and of the identity at the two ends. */
static void fill_differences(size_t size, double factor, vi_matrix rows) {
  vi_fill_matrix(rows, 0);
  VI_AT(rows, size, 0) = VI_AT(rows, size + 1, size - 1) = factor;
  for (size_t j = 1; j + 1 < size; j++) {
    VI_AT(rows, j - 1, j) = factor;
    VI_AT(rows, j, j) = -2 * factor;
    VI_AT(rows, j + 1, j) = factor;
  }
}

/* triangle = the triangular factor of `source` stacked on the differences with the weight eta. */
static vi_status append_differences(vi_context *cx, vi_matrix source, size_t size, double eta,
                                    vi_matrix triangle) {
  VI_SCRATCH(scratch);
  const vi_matrix rows = vi_allocate_matrix(&scratch, size + 2, triangle.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_copy_matrix(source, triangle);
  fill_differences(size, sqrt(eta), rows);
  return vi_append_qr_rows(cx, triangle, rows, (vi_matrix){}, (vi_matrix){});
}

static double sum_log_diagonal(vi_matrix triangle, size_t count) {
  double sum = 0;
  for (size_t j = 0; j < count; j++)
    sum += log(fabs(VI_AT(triangle, j, j)));
  return sum;
}

/* One last point. The last two columns of each triangle are the constant and the data. */
typedef struct {
  vi_bounded_pilot pilot; /* whose triangle is the workspace */
  vi_matrix data_triangle;
  size_t size;           /* of x */
  double log_normaliser; /* of the differences at unit weight */
} extent_candidate;

/* The penalised misfit without bounds, from the pilot's triangle. */
static double get_misfit(const extent_candidate *candidate, bool has_background) {
  const vi_matrix triangle = candidate->pilot.problem.triangle;
  const size_t last = triangle.cols - 1;
  return vi_square(VI_AT(triangle, last, last)) +
         (has_background ? 0 : vi_square(VI_AT(triangle, last - 1, last)));
}

/* With a flat prior on log sigma, and on the extra coefficients. */
static double compute_log_evidence(const extent_candidate *candidate, double eta, bool has_background) {
  const vi_matrix triangle = candidate->pilot.problem.triangle;
  const size_t count = triangle.cols - 2 + has_background;
  const double half_dof = fmax(candidate->pilot.row_count - (double)(count - candidate->size), 1) / 2;
  return candidate->log_normaliser + (double)candidate->size / 2 * log(eta) -
         sum_log_diagonal(triangle, count) + vi_log_gamma(half_dof) -
         half_dof * log(M_PI * get_misfit(candidate, has_background));
}

static vi_status create_candidate(vi_context *cx, vi_pool *pool, const vi_kernel_model *model,
                                  extent_candidate *candidate) {
  const vi_setup *setup;
  const vi_matrix ones = vi_allocate_matrix(pool, model->data.rows, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_fill_matrix(ones, 1);
  VI_TRY(vi_create_kernel_setup(cx, pool, model, &setup));
  VI_TRY(vi_create_bounded_pilot(cx, pool, model, &setup->model, ones.values, &candidate->pilot));
  const vi_matrix triangle = candidate->pilot.problem.triangle;
  const size_t size = candidate->size = setup->model.grid.size;
  candidate->data_triangle = vi_clone_matrix(pool, triangle);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_fill_matrix(vi_view_columns(candidate->data_triangle, 0, 1), 0);
  vi_fill_matrix(vi_view_columns(candidate->data_triangle, size - 1, 1), 0);
  vi_fill_matrix(triangle, 0);
  VI_TRY(append_differences(cx, triangle, size, 1, triangle));
  candidate->log_normaliser = sum_log_diagonal(triangle, size);
  return VI_OK;
}

/* Completes the scan's entry, whose signed evidence is set, at the most probable weight. */
static vi_status apply_bounds(vi_context *cx, const vi_kernel_model *model, const extent_candidate *candidate,
                              double eta, bool has_background, extent_scan *scan) {
  const vi_bounded_pilot *pilot = &candidate->pilot;
  const vi_matrix triangle = pilot->problem.triangle;
  const size_t constant = triangle.cols - 2;
  double misfit;
  VI_TRY(append_differences(cx, candidate->data_triangle, candidate->size, eta, triangle));
  pilot->lower[constant] = has_background ? -INFINITY : 0;
  pilot->upper[constant] = has_background ? INFINITY : 0;
  VI_TRY(vi_solve_bounded_pilot(cx, pilot, &misfit));
  double *log_evidence = &scan->log_evidence[0][scan->count];
  if (has_background) {
    const double background = VI_AT(triangle, constant, constant + 1) / VI_AT(triangle, constant, constant);
    *log_evidence += vi_compute_background_log_prior(model->data, background) +
                     (background > 0 ? VI_EXTENT_BACKGROUND_MARGIN : 0);
  }
  scan->log_evidence[1][scan->count] =
      *log_evidence - fmax(vi_compute_misfit_gain(pilot, misfit, get_misfit(candidate, has_background)), 0);
  scan->min_sigma = fmin(scan->min_sigma, sqrt(get_misfit(candidate, has_background) / pilot->row_count));
  scan->count++;
  return VI_OK;
}

/* Appends the model's grid to the scan without a background, and to the one with it if `scan_count` is 2. */
static vi_status evaluate_candidate(vi_context *cx, const vi_kernel_model *model, size_t scan_count,
                                    extent_scan *scans) {
  VI_SCRATCH(scratch);
  extent_candidate candidate;
  VI_TRY(create_candidate(cx, &scratch, model, &candidate));
  double etas[WEIGHT_COUNT], values[2][WEIGHT_COUNT], weights[WEIGHT_COUNT];
  const double max_eta =
      MAX_RELATIVE_WEIGHT * vi_sum_squares(vi_view_columns(candidate.data_triangle, 0, candidate.size));
  for (int k = 0; k < WEIGHT_COUNT; k++) {
    etas[k] = max_eta * pow(WEIGHT_RATIO, -k);
    VI_TRY(append_differences(cx, candidate.data_triangle, candidate.size, etas[k],
                              candidate.pilot.problem.triangle));
    for (size_t has_background = 0; has_background < scan_count; has_background++)
      values[has_background][k] =
          fmin(compute_log_evidence(&candidate, etas[k], has_background), MAX_LOG_EVIDENCE);
  }
  for (size_t has_background = 0; has_background < scan_count; has_background++) {
    extent_scan *scan = &scans[has_background];
    const vi_function_table table = {
        .count = WEIGHT_COUNT, .step = 1, .node = etas, .value = values[has_background]};
    scan->log_end[scan->count] = log(model->estimate.last);
    scan->log_evidence[0][scan->count] = vi_compute_trapezoid_weights(&table, weights);
    VI_TRY(apply_bounds(cx, model, &candidate, etas[vi_find_table_argmax(&table)], has_background, scan));
  }
  return VI_OK;
}

/* The grid that ends at `last`, with enough nodes to resolve the kernel's fastest oscillation. */
static void set_extent(vi_data_coordinates points, double last, size_t min_size, vi_kernel_model *model) {
  model->estimate.last = last;
  model->estimate.size = vi_max(min_size, (size_t)(last * points.max));
}

static vi_function_table get_table(extent_scan *scan, bool is_nonneg) {
  return (vi_function_table){.count = scan->count,
                             .step = scan->step,
                             .node = scan->log_end,
                             .value = scan->log_evidence[is_nonneg]};
}

static double get_max_log_evidence(extent_scan *scan, bool is_nonneg) {
  const vi_function_table table = get_table(scan, is_nonneg);
  return table.value[vi_find_table_argmax(&table)];
}

/* Evaluates `count` candidates from `low` to `high`. Long grids are expensive, and are skipped if a shorter
 * one fits the declared sigmas and the evidence is already decreasing. */
static vi_status scan_candidates(vi_context *cx, vi_kernel_model model, vi_data_coordinates points,
                                 double low, double high, size_t count, size_t scan_count,
                                 extent_scan *scans) {
  VI_TRY(vi_report_progress(cx, "inferring the grid", 0));
  scans[0] = scans[1] =
      (extent_scan){.step = (high - low) / (double)vi_max(count - 1, 1), .min_sigma = INFINITY};
  extent_scan *widest = &scans[scan_count - 1];
  for (size_t index = 0; index < count; index++) {
    set_extent(points, exp(low + widest->step * (double)index), MIN_SCAN_SIZE, &model);
    VI_TRY(evaluate_candidate(cx, &model, scan_count, scans));
    if (model.estimate.size > MIN_SCAN_SIZE && model.problem.arrays[VI_SIGMAS].values &&
        widest->min_sigma < VI_EXTENT_MAX_SIGMA_FACTOR &&
        widest->log_evidence[0][index] <
            get_max_log_evidence(widest, false) - VI_EXTENT_STOP_EVIDENCE_DROP / EVIDENCE_POWER)
      break;
  }
  return VI_OK;
}

/* Scans the range that holds the posterior again, until several candidates lie within it. */
static vi_status refine_scan(vi_context *cx, const vi_kernel_model *model, vi_data_coordinates points,
                             bool is_nonneg, bool has_background, extent_scan *scans) {
  extent_scan *scan = &scans[has_background];
  for (int iteration = 1; iteration < MAX_SCAN_COUNT; iteration++) {
    const vi_function_table table = get_table(scan, is_nonneg);
    size_t first = vi_find_table_argmax(&table), last = first;
    const double threshold = table.value[first] - VI_EXTENT_STOP_EVIDENCE_DROP / EVIDENCE_POWER;
    while (first > 0 && table.value[first] > threshold)
      first--;
    while (last + 1 < table.count && table.value[last] > threshold)
      last++;
    if (iteration > 1 && last - first >= CANDIDATE_COUNT / 2)
      break;
    VI_TRY(scan_candidates(cx, *model, points, table.node[first], table.node[last], CANDIDATE_COUNT,
                           1 + has_background, scans));
  }
  return VI_OK;
}

/* The prior is uniform in the last point. */
static vi_summary summarise_extent(extent_scan scan, bool is_nonneg, double level) {
  const vi_function_table table = get_table(&scan, is_nonneg);
  for (size_t k = 0; k < table.count; k++)
    table.value[k] = EVIDENCE_POWER * table.value[k] + table.node[k];
  double weights[CANDIDATE_COUNT], squares = 0;
  vi_compute_trapezoid_weights(&table, weights);
  vi_summary summary = {.name = "dmax",
                        .lower = exp(vi_compute_table_quantile(&table, weights, (1 - level) / 2)),
                        .median = exp(vi_compute_table_quantile(&table, weights, 0.5)),
                        .upper = exp(vi_compute_table_quantile(&table, weights, (1 + level) / 2))};
  for (size_t k = 0; k < table.count; k++) {
    summary.mean += weights[k] * exp(table.node[k]);
    squares += weights[k] * exp(2 * table.node[k]);
  }
  summary.sd = sqrt(fmax(squares - vi_square(summary.mean), 0));
  return summary;
}

/* Sets the model's background and sign. */
static void select_variant(extent_scan *scans, size_t scan_count, vi_kernel_model *model) {
  vi_options *options = &model->problem.options;
  const bool selects_sign = vi_selects_sign(model), is_given_nonneg = options->nonneg;
  double max_log_odds = -INFINITY;
  for (size_t has_background = 0; has_background < scan_count; has_background++)
    for (int is_nonneg = 0; is_nonneg <= 1; is_nonneg++) {
      const double log_odds =
          get_max_log_evidence(&scans[has_background], is_nonneg) + (is_nonneg ? 0 : VI_SIGNED_LOG_PRIOR);
      if ((selects_sign || is_nonneg == is_given_nonneg) && log_odds > max_log_odds) {
        max_log_odds = log_odds;
        model->estimate.has_background = has_background;
        options->nonneg = is_nonneg;
      }
    }
}

static vi_status explain_variant(vi_context *cx, const vi_kernel_model *model, bool selects_sign,
                                 vi_solution *solution) {
  if (model->estimate.has_background)
    vi_append_warning(solution->pool, &solution->reasons,
                      "a constant background is included: the evidence does not reject it");
  if (selects_sign)
    vi_append_warning(solution->pool, &solution->reasons,
                      model->problem.options.nonneg
                          ? "the solution is non-negative: the evidence does not reject that"
                          : "the solution may be negative: the evidence rejects a non-negative one");
  return vi_check_allocation(cx, solution->pool);
}

vi_status vi_fit_with_inferred_extent(vi_context *cx, vi_kernel_model model, vi_result **result) {
  VI_SCRATCH(scratch);
  const vi_options *options = &model.problem.options;
  const vi_kernel *kernel = model.spec.kernel;
  const bool has_grid = options->grid || model.problem.arrays[VI_GRID].values,
             selects_sign = vi_selects_sign(&model);
  const double *t;
  VI_TRY(vi_copy_validated_vector(cx, &scratch, model.problem.arrays[VI_POINTS], "t", model.data.rows, false,
                                  &t));
  const vi_data_coordinates points = vi_scan_coordinates(t, model.data.rows);
  double max_last = 1;
  size_t size = 0;
  if (!has_grid)
    VI_TRY(kernel->choose_default_grid(cx, &model.spec, points, &model.estimate.first, &max_last, &size));
  const vi_kernel_model conjugate = vi_make_conjugate_variant(model);
  extent_scan scans[2];
  const size_t scan_count = 1 + vi_selects_background(&model);
  const double low = has_grid ? 0 : log(kernel->compute_min_extent(points));
  VI_TRY(scan_candidates(cx, conjugate, points, low, log(max_last), has_grid ? 1 : CANDIDATE_COUNT,
                         scan_count, scans));
  select_variant(scans, scan_count, &model);
  const extent_scan *scan = &scans[model.estimate.has_background];
  if (!has_grid) {
    VI_TRY(refine_scan(cx, &conjugate, points, options->nonneg, model.estimate.has_background, scans));
    /* Under x >= 0, every node beyond the true end adds a positive bias. A signed x needs the whole interval
     * instead, so that its error bars include the uncertainty of the range. */
    const vi_summary last = summarise_extent(*scan, options->nonneg, GRID_LEVEL);
    set_extent(points, options->nonneg ? last.median : last.upper, size, &model);
  }
  if (selects_sign) /* A pair-distance distribution is not a sum of peaks. */
    model.problem.options.prior = "diff2";
  VI_TRY(vi_fit_kernel_model(cx, &model, result));
  VI_TRY(explain_variant(cx, &model, selects_sign, &(*result)->solution));
  if (has_grid)
    return VI_OK;
  const vi_statistic dmax = {.summary = summarise_extent(*scan, options->nonneg, options->settings.level)};
  return vi_add_result_statistics(cx, *result, &dmax, 1);
}

/* Under log-smooth a tail may extend past the data's range. The grid is logarithmic if it has tail points. */
vi_status vi_infer_extent(vi_context *cx, const vi_problem *problem, size_t row_count,
                          vi_pilot_estimate *extent) {
  VI_SCRATCH(scratch);
  const vi_options *options = &problem->options;
  *extent = (vi_pilot_estimate){};
  if (!options->kernel || options->grid || problem->arrays[VI_GRID].values)
    return VI_OK;
  vi_kernel_spec spec;
  const double *t;
  VI_TRY(vi_parse_kernel(cx, options->kernel, &spec));
  VI_TRY(vi_copy_validated_vector(cx, &scratch, problem->arrays[VI_POINTS], "t", row_count, false, &t));
  const size_t count = spec.kernel->tail_point_count;
  const bool is_log_smooth = vi_is_nonneg_by_default(problem, spec.kernel) &&
                             vi_parse_prior_choice(options->prior) != VI_PRIOR_SINGLE_PENALTY &&
                             !options->ends && !vi_find_single_penalty_setting(&options->settings);
  if (!t || count == 0 || !is_log_smooth)
    return VI_OK;
  VI_TRY(spec.kernel->choose_default_grid(cx, &spec, vi_scan_coordinates(t, row_count), &extent->first,
                                          &extent->last, &extent->size));
  extent->first *= pow(extent->first / extent->last, (double)count / (double)(extent->size - 1));
  extent->size += count;
  return VI_OK;
}
