/* The Markov chain over the atoms and the hyperparameters, with g, the atoms' coefficients and sigma
 * integrated out. */
#ifndef VI_INFER_ADAPTIVE_ATOM_CHAIN_H
#define VI_INFER_ADAPTIVE_ATOM_CHAIN_H

#include "infer/adaptive/dictionary.h"
#include "infer/adaptive/process.h"

constexpr size_t VI_MAX_ATOM_COUNT = 48;

typedef struct {
  size_t member, amplitude; /* indices */
  double atom_variance;     /* of each coefficient, over sigma^2 */
  size_t atom_count;
  size_t atoms[VI_MAX_ATOM_COUNT];   /* entries of the dictionary */
  vi_atom shapes[VI_MAX_ATOM_COUNT]; /* of a recorded state: what those entries held */
} vi_atom_state;

/* The Gaussian posterior of a state's coefficients, which has the precision R R' / sigma^2. */
typedef struct {
  vi_matrix rotated;  /* the active atoms' images times W, a row each; and then the target */
  vi_matrix whitened; /* those rows times L^-T */
  vi_matrix root;     /* R */
  double *scores;     /* R' times the mean */
  double misfit;
  double log_density; /* of the data and the member */
} vi_atom_conditional;

vi_status vi_allocate_conditional(vi_context *cx, vi_pool *pool, size_t rank,
                                  vi_atom_conditional *conditional);

/* The state's member must be prepared. */
void vi_condition_on_state(const vi_process_lattice *lattice, const vi_dictionary *dictionary,
                           const vi_atom_state *state, vi_atom_conditional *conditional);

typedef struct vi_atom_chain vi_atom_chain;

/* `start` has no atoms, and its atom_variance is the largest square of its posterior mean over sigma^2. The
 * chain begins at the best of several forward selections from it. */
vi_status vi_create_atom_chain(vi_context *cx, vi_pool *pool, vi_process_lattice *lattice,
                               const vi_dictionary *dictionary, vi_atom_state start, vi_random random,
                               vi_atom_chain **chain);

typedef enum { VI_MOVE_ATOMS, VI_MOVE_PARAMETERS, VI_MOVE_MEMBER, VI_MOVE_COUNT } vi_atom_move;

/* Each move is reversible under the posterior of the states. */
vi_status vi_move_atom_chain(vi_context *cx, vi_atom_chain *chain, vi_atom_move move);
vi_atom_state vi_get_atom_state(const vi_atom_chain *chain);
void vi_set_atom_state(vi_atom_chain *chain, const vi_atom_state *state);

/* The warm-up. It clears `has_atoms` if the posterior probability of any atom is negligible. From here on the
 * chain prepares at most `new_member_count` more members. */
vi_status vi_run_atom_pilot(vi_context *cx, vi_atom_chain *chain, size_t new_member_count, bool *has_atoms);

constexpr int VI_STATES_PER_ROUND = 2;

typedef struct {
  vi_atom_state *states;
  size_t count;
  vi_atom_state best;
  double max_log_density; /* of its atoms, its member and the data: a lower bound on the log evidence */
} vi_atom_sample;

/* Appends the states of more rounds, for which the sample must have capacity. */
vi_status vi_extend_atom_sample(vi_context *cx, vi_atom_chain *chain, size_t round_count,
                                vi_atom_sample *sample);

#endif
