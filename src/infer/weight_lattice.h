/* A lattice over the prior's weights, for an engine that has the evidence's gradient but not its value. */
#ifndef VI_INFER_WEIGHT_LATTICE_H
#define VI_INFER_WEIGHT_LATTICE_H

#include "infer/approximation.h"

constexpr int VI_MAX_LATTICE_NODES = 384;

typedef struct {
  int index[VI_MAX_PENALTIES];
  vi_theta theta; /* with the noise at its mode for these weights */
  double gradient[VI_MAX_PENALTIES];
  double log_density;
  double dof; /* of the penalised directions */
} vi_lattice_node;

typedef struct {
  size_t dimensions, node_count, capacity;
  double sd[VI_MAX_PENALTIES], spacing[VI_MAX_PENALTIES]; /* the sd is from the curvature at the mode */
  vi_theta low, high;
  vi_lattice_node nodes[VI_MAX_LATTICE_NODES];
} vi_weight_lattice;

/* A lattice whose one node is the mode, at which q is solved. */
vi_status vi_start_weight_lattice(vi_context *cx, const vi_approximation *q, vi_weight_lattice *lattice);

/* Chooses the next node, and gives its index and theta; false when the density is covered. */
bool vi_propose_lattice_node(const vi_weight_lattice *lattice, vi_lattice_node *node);

/* Adds a proposed node, at whose weights q is solved. */
vi_status vi_add_lattice_node(vi_context *cx, const vi_approximation *q, vi_lattice_node node,
                              vi_weight_lattice *lattice);

/* The nodes' probabilities. */
void vi_normalise_lattice(const vi_weight_lattice *lattice, double *weights);

#endif
