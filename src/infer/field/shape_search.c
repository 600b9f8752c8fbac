/* For each power, a lattice in the log lengths is climbed at each order, and then filled best first. The
 * members are a systematic resample of the nodes. */
#include "infer/field/shape_search.h"

#include "infer/field/focusing.h"
#include <stdlib.h>
#include <string.h>

static constexpr size_t MAX_NODE_COUNT = 256;

/* The lattice is filled down to this far below its highest log density, with this many nodes for each
 * member. */
static constexpr double MAX_LOG_DENSITY_DROP = 4;
static constexpr size_t NODES_PER_MEMBER = 16;

/* The hyperpriors are Student-t: on the mean log length, centred on this fraction of the domain's extent; and
 * on each axis's difference from that mean. */
static constexpr double CENTRAL_LENGTH_FRACTION = 0.15;
static constexpr double LOG_LENGTH_SCALE = 1.2;
static constexpr double LOG_ANISOTROPY_SCALE = 0.5;
static constexpr double HYPERPRIOR_DOF = 3;

/* The limits of a length: a fraction of a cell; and that at which the constant mode's sd is this many times
 * the next mode's. */
static constexpr double MIN_LENGTH_IN_CELLS = 0.3;
static constexpr double MAX_CONSTANT_SD_RATIO = 1e4;

/* The power 1 gives every cell the same effect on the data, as Li and Oldenburg's weights do in gravity. */
static const struct {
  double power, probability;
} POWERS[] = {{0, 0.4}, {0.5, 0.4}, {1, 0.2}};

/* The focused member starts from this entry of POWERS. Its length is the smaller of these fractions of the
 * domain's mean and least extents. */
static constexpr size_t FOCUSING_START = 1;
static constexpr double FOCUSED_LENGTH_FRACTIONS[] = {0.045, 0.08};

/* Truncation at the mean lifts a correlated field far above its bound, and makes the posterior mean follow
 * the envelope. So there the focused member has order 1, this fraction of the length, and this power of the
 * envelope. */
static constexpr double ONE_SIDED_LENGTH_FRACTION = 0.2;
static constexpr double ONE_SIDED_ENVELOPE_POWER = 4.0 / 3;

/* A power or the focused member is left out if its probability is below this over the number of members. */
static constexpr double MIN_PROBABILITY = 0.1;

typedef struct {
  int order, index[VI_MAX_AXES];
  bool is_expanded;
  double log_evidence, log_density;
} shape_node;

typedef struct {
  size_t axes[VI_MAX_AXES], axis_count; /* those with a length */
  double step, central_length, order_penalty;
  double min_lengths[VI_MAX_AXES], extents[VI_MAX_AXES];
  bool is_isotropic;
} lattice_layout;

typedef struct {
  const lattice_layout *layout;
  shape_node nodes[MAX_NODE_COUNT];
  size_t count;
  const double *cell_weights;
  double power, log_mass;
} shape_lattice;

static lattice_layout make_layout(const vi_shape_request *request) {
  const vi_grid *grid = request->grid;
  lattice_layout layout = {.is_isotropic = request->is_isotropic, .order_penalty = request->order_penalty};
  if (grid->nodes.values) {
    layout.axis_count = 1;
    layout.extents[0] = vi_compute_node_diameter(grid->nodes);
    /* Nodes may cluster, so they can resolve lengths far below their mean distance. */
    layout.min_lengths[0] = MIN_LENGTH_IN_CELLS * layout.extents[0] / (double)grid->size;
  }
  for (size_t axis = 0; !grid->nodes.values && axis < grid->axis_count; axis++) {
    if (grid->shape[axis] == 1 && (grid->size > 1 || axis > 0))
      continue;
    layout.min_lengths[layout.axis_count] = MIN_LENGTH_IN_CELLS * vi_get_cell_size(grid, axis);
    layout.extents[layout.axis_count] = (double)grid->shape[axis] * vi_get_cell_size(grid, axis);
    layout.axes[layout.axis_count++] = axis;
  }
  layout.is_isotropic = layout.is_isotropic || layout.axis_count == 1;
  layout.step = layout.is_isotropic ? M_LN2 / 2 : M_LN2;
  layout.central_length = CENTRAL_LENGTH_FRACTION;
  for (size_t k = 0; k < layout.axis_count; k++)
    layout.central_length *= pow(layout.extents[k], 1 / (double)layout.axis_count);
  return layout;
}

static vi_matern_shape get_shape(const lattice_layout *layout, const shape_node *node) {
  vi_matern_shape shape = {.order = (size_t)node->order};
  for (size_t k = 0; k < layout->axis_count; k++)
    shape.length[layout->axes[k]] = layout->central_length * exp(layout->step * node->index[k]);
  return shape;
}

/* A node is outside if its lengths are all too long or all too short. The central length is never outside. */
static bool is_within_limits(const lattice_layout *layout, const shape_node *node) {
  const vi_matern_shape shape = get_shape(layout, node);
  bool has_lower_axis = false, has_upper_axis = false;
  for (size_t k = 0; k < layout->axis_count; k++) {
    const double length = shape.length[layout->axes[k]];
    const double max_length = layout->extents[k] / M_PI * pow(MAX_CONSTANT_SD_RATIO, 1.0 / node->order);
    const bool is_short = node->index[k] < 0 && length < layout->min_lengths[k];
    const bool is_long = node->index[k] > 0 && length > max_length;
    if (!layout->is_isotropic && (is_short || is_long))
      return false;
    has_lower_axis = has_lower_axis || !is_long;
    has_upper_axis = has_upper_axis || !is_short;
  }
  return has_lower_axis && has_upper_axis;
}

static double compute_log_kernel(double score) {
  return -(HYPERPRIOR_DOF + 1) / 2 * log1p(score * score / HYPERPRIOR_DOF);
}

static double compute_log_hyperprior(const lattice_layout *layout, const shape_node *node) {
  double mean = 0;
  for (size_t k = 0; k < layout->axis_count; k++)
    mean += layout->step * node->index[k] / (double)layout->axis_count;
  double log_density = compute_log_kernel(mean / LOG_LENGTH_SCALE) - layout->order_penalty * node->order;
  for (size_t k = 0; k < layout->axis_count; k++)
    log_density += compute_log_kernel((layout->step * node->index[k] - mean) / LOG_ANISOTROPY_SCALE) *
                   (1 - 1 / (double)layout->axis_count);
  return log_density;
}

/* Does nothing if the node is known, outside the limits, or beyond the capacity. */
static vi_status add_node(vi_context *cx, const vi_shape_evidence *evidence, shape_node node,
                          shape_lattice *lattice) {
  for (const shape_node *other = lattice->nodes; other < lattice->nodes + lattice->count; other++)
    if (other->order == node.order && memcmp(other->index, node.index, sizeof node.index) == 0)
      return VI_OK;
  if (lattice->count == MAX_NODE_COUNT || !is_within_limits(lattice->layout, &node))
    return VI_OK;
  const vi_matern_shape shape = get_shape(lattice->layout, &node);
  VI_TRY(vi_evaluate_shape_evidence(cx, evidence, &shape, &node.log_evidence));
  node.log_density = node.log_evidence + compute_log_hyperprior(lattice->layout, &node);
  node.is_expanded = false;
  lattice->nodes[lattice->count++] = node;
  return vi_report_progress(cx, "choosing the prior", (double)lattice->count / MAX_NODE_COUNT);
}

/* The neighbours differ in all lengths together, or in one. */
static vi_status expand_node(vi_context *cx, const vi_shape_evidence *evidence, shape_node *node,
                             shape_lattice *lattice) {
  const lattice_layout *layout = lattice->layout;
  node->is_expanded = true;
  for (size_t move = layout->is_isotropic ? layout->axis_count : 0; move <= layout->axis_count; move++)
    for (int direction = -1; direction <= 1; direction += 2) {
      shape_node neighbour = *node;
      for (size_t k = 0; k < layout->axis_count; k++)
        neighbour.index[k] += move == k || move == layout->axis_count ? direction : 0;
      VI_TRY(add_node(cx, evidence, neighbour, lattice));
    }
  return VI_OK;
}

/* The most probable node from index `first` on; or nullptr. */
static shape_node *find_best_node(shape_lattice *lattice, size_t first, bool skips_expanded) {
  shape_node *best = nullptr;
  for (shape_node *node = lattice->nodes + first; node < lattice->nodes + lattice->count; node++)
    if (!(skips_expanded && node->is_expanded) && (!best || node->log_density > best->log_density))
      best = node;
  return best;
}

/* Each order starts from the centre, or from the best lengths of the previous order if those are better. */
static vi_status explore_lattice(vi_context *cx, const vi_shape_request *request,
                                 const vi_shape_evidence *evidence, shape_lattice *lattice) {
  shape_node start = {};
  for (int order = (int)request->max_order; order > 0; order--) {
    const size_t first = lattice->count;
    start.order = order;
    VI_TRY(add_node(cx, evidence, start, lattice));
    VI_TRY(add_node(cx, evidence, (shape_node){.order = order}, lattice));
    for (shape_node *best; (best = find_best_node(lattice, first, false)) && !best->is_expanded;) {
      start = *best;
      VI_TRY(expand_node(cx, evidence, best, lattice));
    }
  }
  while (lattice->count < NODES_PER_MEMBER * request->member_count) {
    shape_node *next = find_best_node(lattice, 0, true);
    if (!next || next->log_density < find_best_node(lattice, 0, false)->log_density - MAX_LOG_DENSITY_DROP)
      break;
    VI_TRY(expand_node(cx, evidence, next, lattice));
  }
  const double max_log_density = find_best_node(lattice, 0, false)->log_density;
  double sum = 0;
  for (size_t n = 0; n < lattice->count; n++)
    sum += exp(lattice->nodes[n].log_density - max_log_density);
  lattice->log_mass = max_log_density + log(sum);
  return VI_OK;
}

static int compare_nodes(const void *first, const void *second) {
  const shape_node *a = first, *b = second;
  int difference = a->order - b->order;
  for (size_t k = 0; difference == 0 && k < VI_MAX_AXES; k++)
    difference = a->index[k] - b->index[k];
  return difference;
}

/* Splits the sorted nodes into at most `count` strata of about equal mass. The node nearest to a stratum's
 * median represents it; or, for one stratum, the mode. */
static void append_members(shape_lattice *lattice, size_t count, double probability,
                           vi_field_members *members) {
  qsort(lattice->nodes, lattice->count, sizeof *lattice->nodes, compare_nodes);
  const shape_node *mode = find_best_node(lattice, 0, false);
  const size_t first = members->count;
  double cumulative = 0;
  for (const shape_node *node = lattice->nodes; node < lattice->nodes + lattice->count; node++) {
    const double mass = exp(node->log_density - lattice->log_mass);
    const double scale = (double)count;
    const double hits = floor(scale * (cumulative + mass) + 0.5) - floor(scale * cumulative + 0.5);
    cumulative += mass;
    if (count == 1 ? node != mode : hits == 0 || members->count == first + count)
      continue;
    members->items[members->count++] =
        (vi_field_member){.shape = get_shape(lattice->layout, node),
                          .cell_weights = lattice->cell_weights,
                          .power = lattice->power,
                          .weight = probability * (count == 1 ? 1 : hits / scale),
                          .log_evidence = node->log_evidence};
  }
}

/* What the members' own spread leaves of the posterior variance of each log length. */
static void set_length_sds(const shape_lattice *lattices, const double *probabilities, size_t lattice_count,
                           vi_field_members *members) {
  const lattice_layout *layout = lattices->layout;
  for (size_t k = 0; k < layout->axis_count; k++) {
    double node_moments[2] = {}, member_moments[2] = {};
    for (size_t p = 0; p < lattice_count; p++)
      for (const shape_node *node = lattices[p].nodes; node < lattices[p].nodes + lattices[p].count; node++) {
        const double mass = probabilities[p] * exp(node->log_density - lattices[p].log_mass);
        node_moments[0] += mass * layout->step * node->index[k];
        node_moments[1] += mass * vi_square(layout->step * node->index[k]);
      }
    for (const vi_field_member *member = members->items; member < members->items + members->count; member++) {
      if (isnan(member->power))
        continue;
      const double log_length = log(member->shape.length[layout->axes[k]] / layout->central_length);
      member_moments[0] += member->weight * log_length;
      member_moments[1] += member->weight * vi_square(log_length);
    }
    const double excess =
        node_moments[1] - vi_square(node_moments[0]) - member_moments[1] + vi_square(member_moments[0]);
    members->log_length_sds[layout->axes[k]] = sqrt(fmax(excess, 0) + vi_square(layout->step) / 12);
  }
}

static void move_heaviest_first(vi_field_members *members) {
  for (size_t k = 1; k < members->count; k++)
    if (members->items[k].weight > members->items[0].weight) {
      const vi_field_member previous = members->items[0];
      members->items[0] = members->items[k];
      members->items[k] = previous;
    }
}

static void normalise_probabilities(double *probabilities, size_t count) {
  double sum = 0;
  for (size_t p = 0; p < count; p++)
    sum += probabilities[p];
  vi_scale_matrix(vi_as_column(probabilities, count), 1 / sum);
}

/* The entry after those of the powers is that of the focused member. */
static void compute_probabilities(const shape_lattice *lattices, size_t power_count,
                                  double focused_probability, size_t member_count, double *probabilities) {
  double max_log_mass = -INFINITY;
  for (size_t p = 0; p < power_count; p++)
    max_log_mass = fmax(max_log_mass, lattices[p].log_mass);
  for (size_t p = 0; p < power_count; p++)
    probabilities[p] = POWERS[p].probability * exp(lattices[p].log_mass - max_log_mass);
  normalise_probabilities(probabilities, power_count);
  vi_scale_matrix(vi_as_column(probabilities, power_count), 1 - focused_probability);
  probabilities[power_count] = focused_probability;
  for (size_t p = 0; p <= power_count; p++)
    probabilities[p] = probabilities[p] < MIN_PROBABILITY / (double)member_count ? 0 : probabilities[p];
  normalise_probabilities(probabilities, power_count + 1);
}

static vi_status explore_power(vi_context *cx, vi_pool *pool, const vi_shape_request *request,
                               vi_field_sketch sketch, shape_lattice *lattice) {
  VI_SCRATCH(scratch);
  if (request->cell_weights && lattice->power > 0) {
    double *weights = vi_allocate_doubles(pool, request->grid->size);
    VI_TRY(vi_check_allocation(cx, pool));
    for (size_t j = 0; j < request->grid->size; j++)
      weights[j] = pow(request->cell_weights[j], lattice->power);
    lattice->cell_weights = weights;
  }
  vi_shape_evidence evidence;
  VI_TRY(vi_create_shape_evidence(cx, &scratch, request->grid, sketch, lattice->cell_weights, request->sigma,
                                  &evidence));
  VI_TRY(explore_lattice(cx, request, &evidence, lattice));
  if (!isfinite(lattice->log_mass))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the evidence of the Matern prior overflowed; check the units");
  return VI_OK;
}

static void adapt_to_truncation(const double *initial, size_t size, double *weights, vi_matern_shape *shape) {
  shape->order = 1;
  vi_scale_matrix(vi_as_column(shape->length, VI_MAX_AXES), ONE_SIDED_LENGTH_FRACTION);
  for (size_t j = 0; j < size; j++)
    weights[j] = initial[j] * pow(weights[j] / initial[j], ONE_SIDED_ENVELOPE_POWER);
}

/* Its weight is its probability against all the powers together. */
static vi_status create_focused_member(vi_context *cx, vi_pool *pool, const vi_shape_request *request,
                                       vi_field_sketch sketch, shape_lattice *lattices,
                                       vi_field_member *member) {
  const lattice_layout *layout = lattices->layout;
  double length = FOCUSED_LENGTH_FRACTIONS[0] * layout->central_length / CENTRAL_LENGTH_FRACTION;
  for (size_t k = 0; k < layout->axis_count; k++)
    length = fmin(length, FOCUSED_LENGTH_FRACTIONS[1] * layout->extents[k]);
  vi_matern_shape shape = {.order = 2};
  for (size_t k = 0; k < layout->axis_count; k++)
    shape.length[layout->axes[k]] = length;
  vi_focused_prior focused;
  VI_TRY(vi_focus_prior(cx, pool, request->grid, sketch, &shape, lattices[FOCUSING_START].cell_weights,
                        request->sigma, &focused));
  double stationary_log_evidence = -INFINITY;
  for (size_t p = 0; p < VI_COUNT(POWERS); p++)
    stationary_log_evidence =
        fmax(stationary_log_evidence, find_best_node(&lattices[p], 0, false)->log_evidence);
  const double log_odds =
      focused.fit.log_evidence - VI_FOCUSING_PENALTY * focused.fit.dof - stationary_log_evidence;
  *member = (vi_field_member){.shape = shape,
                              .cell_weights = focused.weights,
                              .power = NAN,
                              .weight = isfinite(log_odds) ? 1 / (1 + exp(-log_odds / 2)) : 0,
                              .log_evidence = focused.fit.log_evidence};
  if (request->is_one_sided)
    adapt_to_truncation(lattices[FOCUSING_START].cell_weights, request->grid->size, focused.weights,
                        &member->shape);
  return VI_OK;
}

vi_status vi_search_field_shapes(vi_context *cx, vi_pool *pool, const vi_shape_request *request,
                                 vi_field_sketch sketch, vi_field_members *members) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(request->grid->size < 1000 ? 1 : 0);
  const lattice_layout layout = make_layout(request);
  const size_t power_count = request->infers_power ? VI_COUNT(POWERS) : 1;
  shape_lattice *lattices = VI_NEW(&scratch, shape_lattice, power_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t p = 0; p < power_count; p++) {
    lattices[p].layout = &layout;
    lattices[p].power = request->infers_power ? POWERS[p].power : 1;
    VI_TRY(explore_power(cx, pool, request, sketch, &lattices[p]));
  }
  vi_field_member focused = {};
  if (request->infers_power && sketch.adjoint.cols > 0)
    VI_TRY(create_focused_member(cx, pool, request, sketch, lattices, &focused));
  const size_t member_count = vi_min(request->member_count, VI_MAX_FIELD_MEMBERS - power_count - 1);
  double probabilities[VI_COUNT(POWERS) + 1];
  compute_probabilities(lattices, power_count, focused.weight, member_count, probabilities);
  *members = (vi_field_members){};
  for (size_t p = 0; p < power_count; p++) {
    const size_t count = vi_max((size_t)(probabilities[p] * (double)member_count + 0.5), 1);
    if (probabilities[p] > 0)
      append_members(&lattices[p], count, probabilities[p], members);
  }
  focused.weight = probabilities[power_count];
  if (focused.weight > 0)
    members->items[members->count++] = focused;
  set_length_sds(lattices, probabilities, power_count, members);
  move_heaviest_first(members);
  return VI_OK;
}
