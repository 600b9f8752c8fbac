/* With s = log eta, the terms satisfy
 *
 *   d objective / ds = eta penalty,   d log_det / ds = -dof.
 *
 * The evidence multiplies an error in the objective by n, so the objective and log_det are integrals of the
 * interpolated derivatives, and are not interpolated themselves. */
#include "infer/conjugate/evidence_interpolant.h"

#include "base/policy.h"
#include "infer/conjugate/coordinate_ascent.h"
#include "infer/method.h"
#include <float.h>
#include <math.h>

static constexpr int CENTRE_NODE = 200;
static constexpr int NODE_COUNT = 2 * CENTRE_NODE + 1;
static constexpr double NODE_SPACING = 0.4; /* in log eta */
static constexpr int STENCIL_SIZE = 6;
static constexpr int MAX_STEP_NODES = 8;

/* The quadrature covers log eta until the log evidence is this far below its maximum. */
static constexpr double LOG_EVIDENCE_DROP = 10;

enum { LOWER, UPPER };
enum { DOF, SCALED_PENALTY, MISFIT, QUANTITY_COUNT }; /* SCALED_PENALTY is eta times the penalty */

typedef struct {
  enum { NOT_EVALUATED, EVALUATED, FAILED } status;
  vi_tikhonov_terms terms;
  double log_values[QUANTITY_COUNT];
  double objective, log_det; /* integrated from the anchor */
} interpolation_node;

typedef struct {
  vi_terms_interpolant base; /* must be first: evaluate_terms casts it */
  double centre;             /* log eta at CENTRE_NODE */
  int end_nodes[2];          /* all nodes in this closed range are EVALUATED */
  int anchor;                /* the node at which the integrals start */
  interpolation_node nodes[NODE_COUNT];
} interpolant;

typedef struct {
  interpolant *table;
  vi_implicit_tikhonov *white;
  vi_conjugate_model *model;
  vi_bidiagonalisation *spectrum;
  double evaluation_count;
} eta_search;

static double get_log_eta(const interpolant *table, int node) {
  return table->centre + NODE_SPACING * (node - CENTRE_NODE);
}

static int get_direction(int end) { return end == UPPER ? 1 : -1; }

/* Returns the lower node of the cell that contains `log_eta`. */
static int find_cell(const interpolant *table, double log_eta) {
  const double cell = floor((log_eta - table->centre) / NODE_SPACING) + CENTRE_NODE;
  return (int)fmax(fmin(cell, table->end_nodes[UPPER] - 1), table->end_nodes[LOWER]);
}

/* Lagrange interpolation of the quantity's logarithm, on the nodes nearest to `cell`. */
static double interpolate_quantity(const interpolant *table, int cell, size_t quantity, double log_eta) {
  const int *ends = table->end_nodes;
  const int last = (int)fmin(fmax(cell + STENCIL_SIZE / 2.0, ends[LOWER] + STENCIL_SIZE - 1), ends[UPPER]);
  const int first = (int)fmax(last - STENCIL_SIZE + 1, ends[LOWER]);
  const double x = (log_eta - table->centre) / NODE_SPACING + CENTRE_NODE;
  double sum = 0;
  for (int k = first; k <= last; k++) {
    double numerator = table->nodes[k].log_values[quantity];
    double denominator = 1;
    for (int other = first; other <= last; other++) {
      numerator *= other == k ? 1 : x - other;
      denominator *= other == k ? 1 : k - other;
    }
    sum += numerator / denominator;
  }
  return exp(sum);
}

/* Two-point Gauss-Legendre quadrature from the cell's lower node to `log_eta`. */
static double integrate_quantity(const interpolant *table, int cell, size_t quantity, double log_eta) {
  const double half_width = (log_eta - get_log_eta(table, cell)) / 2;
  const double node_offset = half_width / sqrt(3);
  const double midpoint = log_eta - half_width;
  return half_width * (interpolate_quantity(table, cell, quantity, midpoint - node_offset) +
                       interpolate_quantity(table, cell, quantity, midpoint + node_offset));
}

static void evaluate_terms(const vi_terms_interpolant *base, double eta, vi_tikhonov_terms *terms) {
  const interpolant *table = (const interpolant *)base;
  const double low = get_log_eta(table, table->end_nodes[LOWER]);
  const double high = get_log_eta(table, table->end_nodes[UPPER]);
  const double log_eta = fmin(fmax(log(eta), low), high);
  const int cell = find_cell(table, log_eta);
  const double objective =
      table->nodes[cell].objective + integrate_quantity(table, cell, SCALED_PENALTY, log_eta);
  const double scaled_penalty = interpolate_quantity(table, cell, SCALED_PENALTY, log_eta);
  const bool avoids_cancellation = scaled_penalty < 0.9 * objective;
  *terms = (vi_tikhonov_terms){
      .log_det = table->nodes[cell].log_det - integrate_quantity(table, cell, DOF, log_eta),
      .objective = objective,
      .dof = interpolate_quantity(table, cell, DOF, log_eta),
      .misfit = avoids_cancellation ? objective - scaled_penalty
                                    : interpolate_quantity(table, cell, MISFIT, log_eta),
      .penalty = scaled_penalty / eta};
}

/* The searches stop at the ends of the table, so every index is valid. The analyser cannot follow that. */
static interpolation_node *get_node(const eta_search *search, int index) {
  return &search->table->nodes[index]; /* NOLINT(clang-analyzer-security.ArrayBound) */
}

/* True if sigma is free and the fit at this node interpolates the data. */
static bool is_exact_fit(const eta_search *search, int node) {
  const double residual_dof = search->model->residual_dof - get_node(search, node)->terms.dof;
  return residual_dof < VI_EXACT_FIT_RESIDUAL_DOF && isnan(search->model->hyperpriors.tau);
}

/* True if the range cannot be extended beyond `node` at this end. */
static bool is_limit(const eta_search *search, int node, int end) {
  const int next = node + get_direction(end);
  if (next < 0 || next == NODE_COUNT || get_node(search, next)->status == FAILED)
    return true;
  return end == UPPER ? get_node(search, node)->terms.dof < VI_NO_SIGNAL_DOF : is_exact_fit(search, node);
}

static void integrate_from_anchor(interpolant *table) {
  interpolation_node *anchor = &table->nodes[table->anchor];
  anchor->objective = anchor->terms.objective;
  anchor->log_det = isnan(anchor->terms.log_det) ? 0 : anchor->terms.log_det;
  const int *ends = table->end_nodes;
  for (int direction = -1; direction <= 1; direction += 2)
    for (int k = table->anchor + direction; k >= ends[LOWER] && k <= ends[UPPER]; k += direction) {
      const int cell = direction > 0 ? k - 1 : k;
      const double cell_end = get_log_eta(table, cell + 1);
      const interpolation_node *previous = &table->nodes[k - direction];
      interpolation_node *node = &table->nodes[k];
      node->log_det = previous->log_det - direction * integrate_quantity(table, cell, DOF, cell_end);
      node->objective =
          previous->objective + direction * integrate_quantity(table, cell, SCALED_PENALTY, cell_end);
      if (!(fabs(node->objective / node->terms.objective - 1) < 1e-2)) /* The integral has drifted. */
        node->objective = node->terms.objective;
    }
}

/* Updates the integrals and the model's limits after the range of nodes has changed. */
static void update_model(const eta_search *search) {
  interpolant *table = search->table;
  vi_terms_interpolant *base = &table->base;
  integrate_from_anchor(table);
  for (int end = LOWER; end <= UPPER; end++) {
    base->log_eta_range[end] = get_log_eta(table, table->end_nodes[end]);
    base->is_extensible[end] = !is_limit(search, table->end_nodes[end], end);
  }
  search->spectrum->max_eigenvalue = exp(base->log_eta_range[UPPER]) / 100;
  search->spectrum->min_accurate_eta = base->is_extensible[LOWER] ? INFINITY : 0;
  search->model->is_exact_fit_at_min_eta = is_exact_fit(search, table->end_nodes[LOWER]);
  search->model->min_log_eta = base->log_eta_range[LOWER];
  search->model->max_log_eta = base->log_eta_range[UPPER];
}

static vi_status evaluate_node(vi_context *cx, eta_search *search, int index) {
  interpolation_node *node = get_node(search, index);
  if (node->status != NOT_EVALUATED)
    return VI_OK;
  vi_tikhonov_terms *terms = &node->terms;
  const double eta = exp(get_log_eta(search->table, index));
  const double min_misfit = vi_square(DBL_EPSILON) * search->model->squared_data_norm;
  const double progress = search->evaluation_count / (search->evaluation_count + 3);
  VI_TRY(search->white->system->engine->tikhonov->compute_terms(cx, search->white, eta, progress, terms));
  search->evaluation_count++;
  terms->misfit = fmax(terms->misfit, min_misfit);
  terms->objective = terms->misfit + eta * terms->penalty;
  node->status = isfinite(terms->dof + terms->objective) ? EVALUATED : FAILED;
  node->log_values[DOF] = log(fmax(terms->dof, 1e-12));
  node->log_values[SCALED_PENALTY] = log(fmax(eta * terms->penalty, 1e-30 * min_misfit));
  node->log_values[MISFIT] = log(terms->misfit);
  return VI_OK;
}

/* The log ratio of the two sides of the vb fixed-point equation. It is nearly linear in log eta, and positive
 * where the evidence increases. */
static double compute_fixed_point_residual(const eta_search *search, int node) {
  const vi_tikhonov_terms *terms = &get_node(search, node)->terms;
  const double eta = exp(get_log_eta(search->table, node));
  const double derivative = vi_compute_evidence_derivative(search->model, eta, terms);
  const double half_dof = fmax(terms->dof / 2, 1e-6);
  return derivative > 0 ? -log(fmax(1 - derivative / half_dof, 0.02)) : -log1p(-derivative / half_dof);
}

/* The distance in nodes to the estimated root: by regula falsi within a bracket, or else by extrapolation. */
static double estimate_root_distance(const eta_search *search, int node, const int *bracket) {
  const double residual = compute_fixed_point_residual(search, node);
  if (bracket[LOWER] < 0 || bracket[UPPER] == NODE_COUNT)
    return 1.5 * fabs(residual) / NODE_SPACING + 0.5;
  const double change = compute_fixed_point_residual(search, bracket[LOWER]) -
                        compute_fixed_point_residual(search, bracket[UPPER]);
  return (bracket[UPPER] - bracket[LOWER]) * fabs(residual / change);
}

/* Moves the anchor next to the maximum of the evidence, or to the limit towards which the evidence
 * increases. */
static vi_status bracket_maximum(vi_context *cx, eta_search *search, int node) {
  int bracket[2] = {-1, NODE_COUNT};
  int max_step = MAX_STEP_NODES;
  for (;;) {
    const int ascent_end = compute_fixed_point_residual(search, node) > 0 ? UPPER : LOWER;
    bracket[ascent_end == UPPER ? LOWER : UPPER] = node;
    search->table->anchor = node;
    const int width = bracket[UPPER] - bracket[LOWER];
    if (width == 1 || is_limit(search, node, ascent_end))
      return VI_OK;
    const double distance = round(estimate_root_distance(search, node, bracket));
    const int step = (int)fmax(fmin(fmin(distance, max_step), width - 1), 1);
    const int next = node + get_direction(ascent_end) * step;
    VI_TRY(evaluate_node(cx, search, next));
    if (get_node(search, next)->status == EVALUATED)
      node = next;
    else
      max_step = step > 1 ? step / 2 : 1;
  }
}

/* Adds up to `count` nodes at one end. */
static vi_status extend_range(vi_context *cx, eta_search *search, int end, int count) {
  int *end_node = &search->table->end_nodes[end];
  for (int k = 0; k < count && !is_limit(search, *end_node, end); k++) {
    const int next = *end_node + get_direction(end);
    VI_TRY(evaluate_node(cx, search, next));
    if (get_node(search, next)->status == EVALUATED)
      *end_node = next;
  }
  update_model(search);
  return VI_OK;
}

/* Extends the range until the evidence is negligible at both ends. Variances grow as 1 / eta, so the evidence
 * at the lower end is weighted by that factor. */
static vi_status cover_posterior(vi_context *cx, eta_search *search) {
  const vi_terms_function density = {.model = search->model, .evaluate = vi_compute_conjugate_log_marginal};
  const vi_scalar_function log_evidence = vi_wrap_terms_function(&density);
  const interpolant *table = search->table;
  const double *ends = table->base.log_eta_range;
  VI_TRY(
      extend_range(cx, search, compute_fixed_point_residual(search, table->anchor) > 0 ? UPPER : LOWER, 1));
  for (bool was_extended = true; was_extended;) {
    const double anchor = get_log_eta(table, table->anchor);
    const double mode = vi_find_argmax(log_evidence, fmax(anchor - NODE_SPACING, ends[LOWER]),
                                       fmin(anchor + NODE_SPACING, ends[UPPER]));
    const double points[] = {ends[LOWER], ends[UPPER], mode};
    double values[3];
    log_evidence.evaluate(log_evidence.state, points, 3, values);
    values[LOWER] += fmin(mode - points[LOWER], LOG_EVIDENCE_DROP);
    was_extended = false;
    for (int end = LOWER; end <= UPPER; end++)
      if (table->base.is_extensible[end] && values[end] > values[2] - LOG_EVIDENCE_DROP) {
        VI_TRY(extend_range(cx, search, end, 1));
        was_extended = true;
      }
  }
  return VI_OK;
}

static vi_status build_interpolant(vi_context *cx, eta_search *search) {
  interpolant *table = search->table;
  const vi_implicit_tikhonov *white = search->white;
  const bool is_eta_free = isnan(search->model->hyperpriors.eta);
  if (!(white->typical_eta > 0) || !isfinite(white->typical_eta))
    return VI_INPUT_ERROR(cx, "H is zero, or gives values that are not finite");
  table->centre = log(is_eta_free ? white->typical_eta : search->model->hyperpriors.eta);
  VI_TRY(evaluate_node(cx, search, CENTRE_NODE));
  if (table->nodes[CENTRE_NODE].status != EVALUATED)
    return vi_report_solver_breakdown(cx, white->system);
  table->anchor = CENTRE_NODE;
  if (is_eta_free)
    VI_TRY(bracket_maximum(cx, search, CENTRE_NODE));
  table->end_nodes[LOWER] = table->anchor;
  table->end_nodes[UPPER] = table->anchor;
  update_model(search);
  if (!is_eta_free)
    return VI_OK;
  VI_TRY(cover_posterior(cx, search));
  return table->end_nodes[LOWER] < table->end_nodes[UPPER] ? VI_OK
                                                           : vi_report_solver_breakdown(cx, white->system);
}

static bool reaches_open_end(const vi_terms_interpolant *base, const vi_posterior *posterior) {
  return (base->is_extensible[LOWER] && log(posterior->eta[0]) < base->log_eta_range[LOWER] + 1e-3) ||
         (base->is_extensible[UPPER] &&
          log(posterior->eta[posterior->component_count - 1]) > base->log_eta_range[UPPER] - 1e-3);
}

/* A point method or an adapted prior can put eta far from the evidence's mode, so the range follows it. */
static vi_status run_method(vi_context *cx, eta_search *search, const vi_settings *settings, vi_fit *fit) {
  const bool is_eta_free = isnan(search->model->hyperpriors.eta);
  const bool is_covered = !is_eta_free || (settings->method == VI_REFINED && isnan(settings->adapt));
  int added_nodes = settings->method == VI_TIKHONOV && is_eta_free ? 12 : 0;
  do {
    VI_TRY(extend_range(cx, search, LOWER, added_nodes));
    VI_TRY(extend_range(cx, search, UPPER, added_nodes));
    *fit = vi_init_fit(fit->pool);
    VI_TRY(vi_fit_gaussian(cx, search->model, settings, fit));
    added_nodes = 6;
  } while (!is_covered && reaches_open_end(&search->table->base, &fit->posterior));
  return VI_OK;
}

vi_status vi_fit_interpolated_evidence(vi_context *cx, vi_implicit_tikhonov *white,
                                       const vi_hyperpriors *hyper, double log_scale,
                                       const vi_settings *settings, const vi_conjugate_model **model,
                                       vi_fit *fit) {
  const size_t nullity = vi_get_system_nullity(white->system);
  interpolant *table = VI_NEW(fit->pool, interpolant, 1);
  eta_search search = {.table = table,
                       .white = white,
                       .model = VI_NEW(fit->pool, vi_conjugate_model, 1),
                       .spectrum = VI_NEW(fit->pool, vi_bidiagonalisation, 1)};
  VI_TRY(vi_check_allocation(cx, fit->pool));
  if ((double)nullity > white->row_count)
    return vi_report_solver_breakdown(cx, white->system);
  table->base =
      (vi_terms_interpolant){.evaluate = evaluate_terms, .is_iterative = !white->system->engine->is_exact};
  *search.model = (vi_conjugate_model){.spectrum = search.spectrum,
                                       .data = {.nullity = nullity},
                                       .row_count = white->row_count,
                                       .residual_dof = white->row_count - (double)nullity,
                                       .rank = (double)white->system->rank,
                                       .squared_data_norm = fmax(white->data_sum_of_squares, 1e-150),
                                       .log_scale = log_scale,
                                       .interpolant = &table->base};
  *model = search.model;
  vi_set_conjugate_hyperpriors(search.model, hyper);
  VI_TRY(white->system->engine->tikhonov->prepare(cx, white));
  VI_TRY(build_interpolant(cx, &search));
  VI_TRY(run_method(cx, &search, settings, fit));
  if (isnan(table->nodes[table->anchor].terms.log_det))
    fit->log_evidence = NAN;
  return VI_OK;
}
