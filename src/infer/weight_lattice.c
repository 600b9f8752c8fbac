/* The lattice grows from the mode, in order of predicted density. A node's log density is the mean, over its
 * neighbours, of theirs plus the trapezoid rule's integral of the gradient along the edge. */
#include "infer/weight_lattice.h"

#include "infer/hyperparameter_steps.h"
#include <stdlib.h>

/* The rectangle rule integrates a normal density well at this spacing, in sds. The limit is in log precision,
 * and keeps the trapezoid rule accurate where the density is flat. */
static constexpr double SPACING_SDS = 1.3;
static constexpr double MAX_SPACING = 1.5;

/* The capacity where each node costs sampled variances. */
static constexpr int SAMPLED_CAPACITY = 192;

/* Nodes that are predicted this far below the highest priority, the log of density times importance, are left
 * out. */
static constexpr double MAX_LOG_DENSITY_DROP = 4;
static constexpr double MIN_IMPORTANT_DOF = 1e-3;

vi_status vi_start_weight_lattice(vi_context *cx, const vi_approximation *q, vi_weight_lattice *lattice) {
  lattice->dimensions = vi_count_free(&q->model->hyperparameters, VI_PRIOR_WEIGHT);
  lattice->node_count = 0;
  lattice->capacity = q->problem->probe_count == 0 ? VI_MAX_LATTICE_NODES : SAMPLED_CAPACITY;
  vi_get_theta_limits(q->model, &q->parameters.values, &lattice->low, &lattice->high);
  for (size_t k = 0; k < lattice->dimensions; k++) {
    vi_weight_equation equation;
    VI_TRY(vi_compute_weight_equation(cx, q, k, &equation));
    /* A Gaussian prior's curvature is a little below dof / 2, and a Laplace prior's about dof. */
    const double curvature = equation.dof * (equation.scale > 0.5 ? 1 : 0.4);
    lattice->sd[k] = 1 / sqrt(fmax(curvature, 0.25));
    lattice->spacing[k] = fmin(SPACING_SDS * lattice->sd[k], MAX_SPACING / (2 * equation.scale));
  }
  return vi_add_lattice_node(cx, q, (vi_lattice_node){}, lattice);
}

static int compute_distance(const vi_lattice_node *a, const vi_lattice_node *b) {
  int distance = 0;
  for (size_t k = 0; k < VI_MAX_PENALTIES; k++)
    distance += abs(a->index[k] - b->index[k]);
  return distance;
}

static bool contains_node(const vi_weight_lattice *lattice, const vi_lattice_node *node) {
  for (size_t n = 0; n < lattice->node_count; n++)
    if (compute_distance(&lattice->nodes[n], node) == 0)
      return true;
  return false;
}

/* Where no signal is found, the posterior variance is proportional to the degrees of freedom, and comes from
 * improbable nodes at the edge of a plateau. */
static double compute_log_importance(const vi_lattice_node *node) {
  return log(fmin(fmax(node->dof, MIN_IMPORTANT_DOF), 1));
}

static double find_max_log_density(const vi_weight_lattice *lattice) {
  double max_log_density = -INFINITY;
  for (size_t n = 0; n < lattice->node_count; n++)
    max_log_density = fmax(max_log_density, lattice->nodes[n].log_density);
  return max_log_density;
}

bool vi_propose_lattice_node(const vi_weight_lattice *lattice, vi_lattice_node *node) {
  double max_priority = -INFINITY;
  for (const vi_lattice_node *other = lattice->nodes; other < lattice->nodes + lattice->node_count; other++)
    max_priority = fmax(max_priority, other->log_density + compute_log_importance(other));
  const double threshold = max_priority - MAX_LOG_DENSITY_DROP;
  const double max_log_density = find_max_log_density(lattice);
  double best_priority = threshold;
  for (size_t n = 0; n < lattice->node_count && lattice->node_count < lattice->capacity; n++)
    for (size_t edge = 0; edge < 2 * lattice->dimensions; edge++) {
      const size_t k = edge / 2;
      const int direction = edge % 2 ? 1 : -1;
      vi_lattice_node neighbour = lattice->nodes[n];
      const double log_importance = compute_log_importance(&neighbour);
      neighbour.index[k] += direction;
      neighbour.theta.at[k] += direction * lattice->spacing[k];
      neighbour.log_density += direction * lattice->spacing[k] * neighbour.gradient[k];
      const bool is_within_limits =
          neighbour.theta.at[k] >= lattice->low.at[k] && neighbour.theta.at[k] <= lattice->high.at[k];
      /* The plateau counts by its mass, however few degrees of freedom it has. */
      const double priority = neighbour.log_density + fmax(log_importance, max_priority - max_log_density);
      if (priority > best_priority && is_within_limits && !contains_node(lattice, &neighbour)) {
        *node = neighbour;
        best_priority = priority;
      }
    }
  return best_priority > threshold;
}

vi_status vi_add_lattice_node(vi_context *cx, const vi_approximation *q, vi_lattice_node node,
                              vi_weight_lattice *lattice) {
  node.theta = q->parameters.theta;
  node.dof = 0;
  for (size_t k = 0; k < lattice->dimensions; k++) {
    vi_weight_equation equation;
    VI_TRY(vi_compute_weight_equation(cx, q, k, &equation));
    node.gradient[k] = (equation.dof - equation.energy) * equation.scale;
    node.dof += equation.dof;
  }
  double sum = 0, neighbour_count = 0;
  for (const vi_lattice_node *other = lattice->nodes; other < lattice->nodes + lattice->node_count; other++) {
    if (compute_distance(other, &node) != 1)
      continue;
    neighbour_count++;
    sum += other->log_density;
    for (size_t k = 0; k < lattice->dimensions; k++)
      sum += (node.theta.at[k] - other->theta.at[k]) * (node.gradient[k] + other->gradient[k]) / 2;
  }
  node.log_density = sum / fmax(neighbour_count, 1);
  lattice->nodes[lattice->node_count++] = node;
  return VI_OK;
}

void vi_normalise_lattice(const vi_weight_lattice *lattice, double *weights) {
  const double max_log_density = find_max_log_density(lattice);
  double total = 0;
  for (size_t n = 0; n < lattice->node_count; n++) {
    weights[n] = exp(lattice->nodes[n].log_density - max_log_density);
    total += weights[n];
  }
  vi_scale_matrix(vi_as_column(weights, lattice->node_count), 1 / total);
}
