/* Integrates out the parameters of a kernel's formula by the trapezoid rule on a lattice. Each node is a fit
 * of the linear problem, and is weighted by its evidence. A tangent would not do: a parameter such as a
 * blur's width is often determined by the evidence's volume term, which a tangent holds constant. */
#include "api/kernel_model.h"

#include "driver/sampling.h"
#include "stats/random.h"
#include <string.h>

static constexpr size_t MAX_NODES_PER_PARAMETER = 50;
static constexpr int MAX_LINE_ITERATIONS = 16;
static constexpr int MAX_SWEEP_COUNT = 4;
static constexpr int SCAN_RADIUS = 8;      /* in initial steps, which are a start value over this */
static constexpr size_t DRAW_COUNT = 1000; /* if the fits are not samples */

/* A step is accepted if the second difference of the log evidence is in this range: 1 to 3 sds. */
static constexpr double MIN_CURVATURE = 1;
static constexpr double MAX_CURVATURE = 9;

/* The lattice covers the nodes whose log evidence is within this range of the best, and their neighbours. */
static constexpr double EVIDENCE_RANGE = 4;

typedef struct {
  int index[VI_MAX_KERNEL_PARAMETERS];
  double log_evidence;
  bool is_expanded;
  vi_result *result; /* nullptr outside the bounds, and where the kernel is not finite */
} lattice_node;

typedef struct {
  vi_kernel_model model; /* its parameters' values are the origin, and their scales the steps */
  size_t parameter_count;
  double initial_step[VI_MAX_KERNEL_PARAMETERS];
  double roughness; /* the largest drop in log evidence between two modes of similar height */
  bool is_multimodal[VI_MAX_KERNEL_PARAMETERS];
  lattice_node nodes[VI_MAX_KERNEL_PARAMETERS * (MAX_NODES_PER_PARAMETER + 2)];
  size_t node_count, first_new_node;
} lattice;

static void clear_lattice(lattice *s) {
  for (size_t k = 0; k < s->node_count; k++)
    vi_result_free(s->nodes[k].result);
  s->node_count = s->first_new_node = 0;
}

static double get_node_value(const lattice *s, const lattice_node *node, size_t axis) {
  const vi_kernel_parameter *parameter = &s->model.spec.parameters[axis];
  return parameter->value + node->index[axis] * parameter->scale;
}

/* A failure at the origin is an error. Elsewhere, it excludes the node. */
static vi_status fit_node(vi_context *cx, void *state, size_t offset) {
  lattice *s = state;
  lattice_node *node = &s->nodes[s->first_new_node + offset];
  vi_kernel_model model = s->model;
  for (size_t axis = 0; axis < s->parameter_count; axis++) {
    vi_kernel_parameter *parameter = &model.spec.parameters[axis];
    parameter->value = get_node_value(s, node, axis);
    if (parameter->value < parameter->lower || parameter->value > parameter->upper)
      return VI_OK;
  }
  vi_context node_context = *cx;
  node_context.error = node == s->nodes ? cx->error : nullptr;
  const vi_status status = vi_fit_kernel_model(&node_context, &model, &node->result);
  if (status == VI_OK && isfinite(node->result->solution.fit.log_evidence))
    node->log_evidence = node->result->solution.fit.log_evidence;
  else if (status == VI_OK && node == s->nodes)
    return VI_INPUT_ERROR(cx, "the parameters of --start need the evidence, which this fit does not have");
  if (status == VI_OK || node == s->nodes)
    return status;
  return status == VI_ERROR_INPUT || status == VI_ERROR_NUMERIC
             ? VI_OK
             : VI_FAIL(cx, status, "a fit at another value of the kernel's parameters was interrupted");
}

/* Appends the node at `distance` steps from another along one axis, unless the lattice has it. */
static void add_neighbour(lattice *s, size_t from, size_t axis, int distance) {
  lattice_node node = {.log_evidence = -INFINITY};
  memcpy(node.index, s->nodes[from].index, sizeof node.index);
  node.index[axis] += distance;
  for (size_t k = 0; k < s->node_count; k++)
    if (memcmp(s->nodes[k].index, node.index, sizeof node.index) == 0)
      return;
  s->nodes[s->node_count++] = node;
}

static vi_status fit_new_nodes(vi_context *cx, lattice *s) {
  const vi_status status = vi_run_parallel_tasks(cx, s->node_count - s->first_new_node, fit_node, s);
  s->first_new_node = s->node_count;
  return status;
}

/* Makes a node the origin, and removes the others. */
static void move_origin(lattice *s, size_t index) {
  const lattice_node origin = {.log_evidence = s->nodes[index].log_evidence,
                               .result = s->nodes[index].result};
  for (size_t axis = 0; axis < s->parameter_count; axis++)
    s->model.spec.parameters[axis].value = get_node_value(s, &s->nodes[index], axis);
  s->nodes[index].result = nullptr;
  clear_lattice(s);
  s->nodes[0] = origin;
  s->node_count = s->first_new_node = 1;
}

/* Moves the origin to the maximum along one axis, and adapts that step to the curvature there. */
static vi_status search_line(vi_context *cx, lattice *s, size_t axis, bool *has_moved) {
  vi_kernel_parameter *parameter = &s->model.spec.parameters[axis];
  bool has_shrunk = false;
  for (int iteration = 0; iteration < MAX_LINE_ITERATIONS; iteration++) {
    add_neighbour(s, 0, axis, -1);
    add_neighbour(s, 0, axis, 1);
    VI_TRY(fit_new_nodes(cx, s));
    const double left = s->nodes[1].log_evidence - s->nodes[0].log_evidence;
    const double right = s->nodes[2].log_evidence - s->nodes[0].log_evidence;
    const double best = fmax(left, right);
    const double curvature = isfinite(left + right) ? -left - right : -2 * best;
    if (best > MIN_CURVATURE) {
      move_origin(s, left > right ? 1 : 2);
      parameter->scale *= has_shrunk ? 1 : 1.5;
      *has_moved = true;
      continue;
    }
    move_origin(s, 0);
    if (curvature <= MAX_CURVATURE && (curvature >= MIN_CURVATURE || has_shrunk || iteration >= 3))
      break;
    has_shrunk = curvature > MAX_CURVATURE;
    parameter->scale *= has_shrunk ? fmax(2 / sqrt(curvature), 0.25) : 2;
  }
  return VI_OK;
}

static size_t find_best_node(const lattice *s, bool skips_expanded) {
  size_t best = SIZE_MAX;
  for (size_t k = 0; k < s->node_count; k++)
    if (!(skips_expanded && s->nodes[k].is_expanded) &&
        (best == SIZE_MAX || s->nodes[k].log_evidence > s->nodes[best].log_evidence))
      best = k;
  return best;
}

/* Tempers the evidence so that its roughness amounts to at most 1. The lattice samples a rough evidence too
 * sparsely to rank its modes. */
static double compute_log_weight(const lattice *s, size_t index) {
  return (s->nodes[index].log_evidence - s->nodes[find_best_node(s, false)].log_evidence) /
         fmax(s->roughness, 1);
}

/* A best-first flood fill. `is_complete` is cleared if it reaches the limit on nodes. */
static vi_status fill_lattice(vi_context *cx, lattice *s, bool *is_complete) {
  for (;;) {
    const size_t next = find_best_node(s, true);
    *is_complete = next == SIZE_MAX || compute_log_weight(s, next) < -EVIDENCE_RANGE;
    if (*is_complete || s->node_count >= MAX_NODES_PER_PARAMETER * s->parameter_count)
      return VI_OK;
    s->nodes[next].is_expanded = true;
    for (size_t axis = 0; axis < s->parameter_count; axis++) {
      add_neighbour(s, next, axis, -1);
      add_neighbour(s, next, axis, 1);
    }
    VI_TRY(fit_new_nodes(cx, s));
  }
}

static vi_status restart_lattice(vi_context *cx, lattice *s) {
  clear_lattice(s);
  s->nodes[s->node_count++] = (lattice_node){.log_evidence = -INFINITY};
  return fit_new_nodes(cx, s);
}

static vi_status find_mode(vi_context *cx, lattice *s) {
  VI_TRY(restart_lattice(cx, s));
  for (int sweep = 0; sweep < (s->parameter_count > 1 ? MAX_SWEEP_COUNT : 1); sweep++) {
    bool has_moved = false;
    for (size_t axis = 0; axis < s->parameter_count; axis++)
      VI_TRY(search_line(cx, s, axis, &has_moved));
    if (!has_moved)
      break;
  }
  return VI_OK;
}

/* Appends the nodes along one axis through the origin, as far as the parameter keeps its sign. */
static void add_scan(lattice *s, size_t axis) {
  const vi_kernel_parameter *parameter = &s->model.spec.parameters[axis];
  for (int distance = -SCAN_RADIUS; distance <= SCAN_RADIUS; distance++)
    if (parameter->value == 0 || distance * parameter->scale / parameter->value > -0.99)
      add_neighbour(s, 0, axis, distance);
}

/* Walks the scan away from its best node. A later node counts as a second mode if it is nearer in height to
 * the best than to the valley between them. Returns the greatest rise to such a node. */
static double measure_roughness(const lattice *s, size_t axis) {
  double profile[2 * SCAN_RADIUS + 1], roughness = 0;
  vi_fill_matrix(vi_as_column(profile, VI_COUNT(profile)), NAN);
  for (const lattice_node *node = s->nodes; node < s->nodes + s->node_count; node++)
    profile[SCAN_RADIUS + node->index[axis]] = isfinite(node->log_evidence) ? node->log_evidence : NAN;
  const int best = SCAN_RADIUS + s->nodes[find_best_node(s, false)].index[axis];
  for (int direction = -1; direction <= 1; direction += 2) {
    double valley = profile[best];
    for (int k = best; k >= 0 && k <= 2 * SCAN_RADIUS; k += direction) {
      valley = fmin(valley, profile[k]);
      if (profile[k] - valley > profile[best] - profile[k])
        roughness = fmax(roughness, profile[k] - valley);
    }
  }
  return roughness;
}

/* Looks for other modes along one axis, with the initial step, and keeps that step if one competes with the
 * origin. A prior with many members can explain the same data at several values, and then has a rough
 * evidence. */
static vi_status scan_axis(vi_context *cx, lattice *s, size_t axis, bool *has_moved) {
  vi_kernel_parameter *parameter = &s->model.spec.parameters[axis];
  const double fine_step = parameter->scale;
  parameter->scale = fmax(fine_step, s->initial_step[axis]);
  add_scan(s, axis);
  VI_TRY(fit_new_nodes(cx, s));
  const double roughness = measure_roughness(s, axis);
  s->roughness = fmax(s->roughness, roughness);
  s->nodes[0].is_expanded = true;
  const size_t rival = find_best_node(s, true);
  const double gain = s->nodes[rival].log_evidence - s->nodes[0].log_evidence;
  move_origin(s, gain > 0 ? rival : 0);
  *has_moved = *has_moved || gain > EVIDENCE_RANGE;
  s->is_multimodal[axis] = gain > -EVIDENCE_RANGE || roughness > EVIDENCE_RANGE;
  if (!s->is_multimodal[axis])
    parameter->scale = fine_step;
  return VI_OK;
}

static vi_status find_global_mode(vi_context *cx, lattice *s) {
  bool has_moved = true;
  for (int round = 0; round < MAX_SWEEP_COUNT && has_moved; round++) {
    has_moved = false;
    VI_TRY(find_mode(cx, s));
    for (size_t axis = 0; axis < s->parameter_count; axis++)
      VI_TRY(scan_axis(cx, s, axis, &has_moved));
  }
  return VI_OK;
}

/* The mixture over the nodes. */
typedef struct {
  vi_matrix unknowns, parameters; /* a row for each draw */
  vi_matrix fitted;               /* the mean of each row's value, and its second moment about `centre` */
  const double *centre;
} pooled_draws;

/* Fills `count` rows from `first` on. A parameter is uniform over its node's cell. */
static vi_status draw_from_node(vi_context *cx, const lattice *s, size_t index, size_t first, size_t count,
                                pooled_draws *pooled) {
  VI_SCRATCH(scratch);
  const vi_solution *solution = &s->nodes[index].result->solution;
  const vi_posterior_view view = vi_get_posterior(solution);
  const vi_matrix draws = vi_allocate_matrix(&scratch, pooled->unknowns.cols, count);
  const vi_matrix fitted = vi_allocate_matrix(&scratch, pooled->fitted.rows, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_random random = {
      .seed = (uint64_t)s->model.problem.options.settings.seed, .family = VI_STREAM_PROBES, .stream = index};
  VI_TRY(view.ops->draw(cx, &view, random.seed + index, draws));
  vi_copy_matrix(vi_view_transpose(draws), vi_view_rows(pooled->unknowns, first, count));
  for (size_t axis = 0; axis < s->parameter_count; axis++) {
    const vi_kernel_parameter *parameter = &s->model.spec.parameters[axis];
    const double value = get_node_value(s, &s->nodes[index], axis);
    const double low = fmax(value - parameter->scale / 2, parameter->lower),
                 high = fmin(value + parameter->scale / 2, parameter->upper);
    for (size_t k = first; k < first + count; k++)
      VI_AT(pooled->parameters, k, axis) = low + (high - low) * vi_draw_uniform(&random);
  }
  VI_TRY(vi_compute_fitted_moments(cx, solution, fitted));
  const double weight = (double)count / (double)pooled->unknowns.rows;
  for (size_t i = 0; i < fitted.rows; i++) {
    VI_AT(pooled->fitted, i, 0) += weight * VI_AT(fitted, i, 0);
    VI_AT(pooled->fitted, i, 1) +=
        weight * (vi_square(VI_AT(fitted, i, 1)) + vi_square(VI_AT(fitted, i, 0) - pooled->centre[i]));
  }
  return VI_OK;
}

/* Systematic resampling allots the draws to the nodes. */
static vi_status draw_from_nodes(vi_context *cx, const lattice *s, pooled_draws *pooled) {
  double total = 0, cumulative = 0;
  for (size_t k = 0; k < s->node_count; k++)
    total += exp(compute_log_weight(s, k));
  for (size_t k = 0, first = 0; k < s->node_count; k++) {
    cumulative += exp(compute_log_weight(s, k));
    const size_t end = (size_t)round(cumulative / total * (double)pooled->unknowns.rows);
    if (end > first)
      VI_TRY(draw_from_node(cx, s, k, first, end - first, pooled));
    first = end;
  }
  for (size_t i = 0; i < pooled->fitted.rows; i++)
    VI_AT(pooled->fitted, i, 1) = sqrt(
        fmax(VI_AT(pooled->fitted, i, 1) - vi_square(VI_AT(pooled->fitted, i, 0) - pooled->centre[i]), 0));
  return VI_OK;
}

/* The best node's result keeps its hyperparameters and residuals, and takes the unknowns of the mixture. */
static vi_status pool_nodes(vi_context *cx, const lattice *s, vi_result *result) {
  vi_solution *solution = &result->solution;
  vi_sample *sample = VI_NEW(result->pool, vi_sample, 1);
  const vi_matrix best_fitted = vi_allocate_matrix(result->pool, s->model.data.rows, 2);
  VI_TRY(vi_check_allocation(cx, result->pool));
  if (solution->fit.sample)
    *sample = *solution->fit.sample;
  else
    VI_TRY(vi_draw_sample(cx, result->pool, &solution->fit.posterior, &solution->model->bounds,
                          solution->offset, 0, DRAW_COUNT, sample, nullptr));
  VI_TRY(vi_compute_fitted_moments(cx, solution, best_fitted));
  pooled_draws pooled = {
      .unknowns = vi_allocate_matrix(result->pool, sample->unknowns.rows, sample->unknowns.cols),
      .parameters = vi_allocate_matrix(result->pool, sample->unknowns.rows, s->parameter_count),
      .fitted = vi_allocate_zero_matrix(result->pool, best_fitted.rows, 2),
      .centre = best_fitted.values};
  VI_TRY(vi_check_allocation(cx, result->pool));
  VI_TRY(draw_from_nodes(cx, s, &pooled));
  sample->unknowns = pooled.unknowns;
  solution->fit.sample = sample;
  result->vectors[VI_FITTED] = vi_get_column(pooled.fitted, 0);
  result->vectors[VI_FITTED_SD] = vi_get_column(pooled.fitted, 1);
  vi_statistic statistics[VI_MAX_KERNEL_PARAMETERS];
  for (size_t axis = 0; axis < s->parameter_count; axis++)
    statistics[axis] =
        (vi_statistic){.name = vi_format_string(result->pool, "%s", s->model.spec.parameters[axis].name),
                       .draws = vi_get_column(pooled.parameters, axis)};
  return vi_add_result_statistics(cx, result, statistics, s->parameter_count);
}

/* Far from the mode, a misfit would pass for outliers or correlation. So the mode is first found with
 * Gaussian noise, and the noise model is selected there. */
static vi_status explore_lattice(vi_context *cx, lattice *s, bool *is_complete) {
  vi_settings *settings = &s->model.problem.options.settings;
  const vi_settings given = *settings;
  if (vi_get_noise_family(settings) == VI_NOISE_AUTO)
    settings->noise = VI_NOISE_GAUSSIAN;
  VI_TRY(find_global_mode(cx, s));
  if (settings->noise != given.noise) {
    settings->noise = given.noise;
    VI_TRY(restart_lattice(cx, s));
    const vi_solution *solution = &s->nodes[0].result->solution;
    if (solution->family == VI_NOISE_GAUSSIAN && !solution->correlated &&
        solution->model->sigmas == s->nodes[0].result->setup->model.sigmas)
      settings->noise = VI_NOISE_GAUSSIAN;
    else
      VI_TRY(find_global_mode(cx, s));
  }
  for (size_t axis = 0; axis < s->parameter_count; axis++)
    if (s->is_multimodal[axis])
      add_scan(s, axis);
  VI_TRY(fit_new_nodes(cx, s));
  return fill_lattice(cx, s, is_complete);
}

vi_status vi_integrate_formula_parameters(vi_context *cx, vi_kernel_model model, vi_result **result) {
  const vi_options *options = &model.problem.options;
  if (options->settings.method != VI_REFINED || options->check ||
      options->settings.engine >= VI_ENGINE_FOURIER || options->needs_scores)
    return VI_INPUT_ERROR(cx, "a kernel with the parameters of --start does not support --method, --check, a "
                              "comparison, or the engines for large problems");
  [[gnu::cleanup(clear_lattice)]] lattice s = {.model = model};
  for (; s.parameter_count < VI_MAX_KERNEL_PARAMETERS && model.spec.parameters[s.parameter_count].name;
       s.parameter_count++) {
    vi_kernel_parameter *parameter = &s.model.spec.parameters[s.parameter_count];
    const double range = parameter->upper - parameter->lower;
    const double magnitude = parameter->value != 0 ? fabs(parameter->value) : range;
    parameter->scale = isfinite(magnitude) ? fmin(magnitude, range) / SCAN_RADIUS : 0.1;
    s.initial_step[s.parameter_count] = parameter->scale;
  }
  bool is_complete;
  VI_TRY(explore_lattice(cx, &s, &is_complete));
  lattice_node *best = &s.nodes[find_best_node(&s, false)];
  VI_TRY(pool_nodes(cx, &s, best->result));
  vi_swap_results(&best->result, result);
  vi_solution *solution = &(*result)->solution;
  vi_append_warning(solution->pool, &solution->reasons,
                    "the kernel's parameters are integrated out over %zu fits", s.node_count);
  if (!is_complete)
    vi_append_warning(solution->pool, &solution->fit.warnings,
                      "the posterior of the kernel's parameters extends beyond the %zu fits, so their "
                      "intervals are too narrow; restrict them with --bounds",
                      s.node_count);
  return vi_check_allocation(cx, solution->pool);
}
