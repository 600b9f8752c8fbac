/* The model x = g + sum_j beta_j a_j, for a Matern process g and atoms a_j, and its Gaussian posterior given
 * the hyperparameters and the atoms. */
#ifndef VI_INFER_ADAPTIVE_MATERN_MODEL_H
#define VI_INFER_ADAPTIVE_MATERN_MODEL_H

#include "infer/adaptive/atom_chain.h"

/* Each workspace has a column for the conditional mean, and one for each deviation from it. */
typedef struct {
  vi_process_lattice lattice;
  vi_dictionary dictionary;
  vi_atom_state start; /* the most probable state without atoms */
  vi_atom_conditional conditional;
  vi_matrix coefficients; /* of the atoms */
  vi_matrix spectral, spectral_update;
  vi_matrix residual, rotated;
  vi_matrix x, atoms;
  double *pivots;
} vi_matern_model;

/* The model must not be moved afterwards. */
vi_status vi_create_matern_model(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                 vi_matern_model *model);
vi_status vi_allocate_deviations(vi_context *cx, vi_pool *pool, size_t deviation_count,
                                 vi_matern_model *model);

/* Fills the probability without atoms of each amplitude (a row) of each prepared member (a column). Returns
 * the log evidence of those states. */
double vi_tabulate_states(const vi_matern_model *model, vi_matrix weights);

/* An estimate for one round of the atom chain. */
double vi_count_round_operations(const vi_matern_model *model);

/* The standard normal variates behind deviations: drawn from `random`, or else those in `values`, which
 * give one deviation. */
typedef struct {
  vi_random *random;
  const double *values;
} vi_deviate_source;

size_t vi_count_deviates(const vi_matern_model *model);

/* Fills model->x with the state's mean, and with deviations from it at sigma = 1. */
void vi_draw_conditional(vi_matern_model *model, const vi_atom_state *state, vi_deviate_source source);

/* The derivative of the state's mean with respect to the target. It replaces the workspaces. */
vi_status vi_compute_matern_gain(vi_context *cx, vi_pool *pool, vi_matern_model *model,
                                 const vi_atom_state *state, vi_matrix *gain);

#endif
