/* One chain of the general sampler, and its moves. Each move leaves the exact posterior invariant. */
#ifndef VI_INFER_MCMC_CHAIN_H
#define VI_INFER_MCMC_CHAIN_H

#include "infer/mcmc/mass_matrix.h"
#include "infer/site_updates.h"
#include "stats/metropolis.h"

/* Maximum HMC integration time, in whitened coordinates. A unit Gaussian has period 2 pi. */
constexpr double VI_MAX_INTEGRATION_TIME = 1.6;

/* Coordinates in which a nonlinear model's posterior is nearly normal; see transport_pcn.c. */
typedef struct {
  const vi_dense_problem *reference;
  vi_matrix projector; /* from a remainder to its part in the reference's whitened coordinates */
} vi_transport_map;

typedef struct {
  vi_metric_lattice metrics;
  double dof;
  size_t *switch_rows, switch_row_count; /* the data with wide cavities */
  vi_matrix basis; /* for a nonlinear model: the unknowns are this times the coefficients, plus the offset */
  const double *offset;
  vi_matrix skewness_response; /* see skewness_shift.c; it has no values unless alpha is free */
  vi_transport_map transport;  /* without a reference if the model is too expensive for it */
} vi_sampler_shared;

/* What a nonlinear model adds to the linearised one at a point. */
typedef struct {
  double *remainder;
  double log_prior; /* minus infinity where the model fails */
} vi_nonlinear_terms;

/* A point to return to without evaluating the model. */
typedef struct {
  double *coefficients;
  vi_nonlinear_terms nonlinear;
} vi_checkpoint;

typedef struct {
  vi_sampler_shared *shared;
  const vi_site_model *model;
  vi_random random;
  bool is_tuning;
  size_t sweep_count;

  /* The chain's state. Its mean holds the coefficients, and it has no variances. */
  vi_approximation *state;
  vi_nonlinear_terms nonlinear;
  vi_checkpoint start, end; /* of the current move */
  double *workspace;

  /* Given the latent variables, the model is the weighted problem `conditional`. */
  vi_approximation *conditional, *trial;
  vi_latent_arrays latents[VI_ROW_GROUPS];
  size_t next_switch_row;

  vi_adaptive_proposal conditional_proposers[VI_MAX_HYPERPARAMETERS],
      collapsed_proposers[VI_MAX_HYPERPARAMETERS];
  vi_adaptive_proposal scaling_proposer, skewness_proposer;
  double step_size, integration_time;
  const vi_remainder_model *gradient_model; /* of the current trajectory */

  /* The state's image under the transport map, if `is_mapped`; and the map's log determinant, which is NaN
   * where the map has no inverse. */
  bool is_mapped;
  double *mapped, log_determinant, angle;
} vi_chain;

static inline vi_dense_problem *vi_get_state(const vi_chain *chain) { return vi_get_dense(chain->state); }

/* The remainder of the model that is sampled; nullptr if that is linear. */
static inline const vi_remainder_model *vi_get_target_model(const vi_chain *chain) {
  return chain->model->nonlinearity.target;
}

/* ---- state.c ---- */

vi_status vi_allocate_state(vi_context *cx, vi_pool *pool, vi_chain *chain);

/* The log joint density of the state's coefficients and any parameters. It leaves out the bounds. */
double vi_compute_log_joint(const vi_context *cx, const vi_chain *chain, const vi_parameters *parameters);
bool vi_is_feasible(const vi_chain *chain);

/* Evaluates the nonlinear terms under a model, after the coefficients have changed. */
vi_status vi_update_nonlinear_terms(vi_context *cx, vi_chain *chain, const vi_remainder_model *model);
void vi_update_state_residuals(vi_chain *chain);

/* Both of the above. `model` is nullptr for a linear one. */
vi_status vi_update_state(vi_context *cx, vi_chain *chain, const vi_remainder_model *model);

void vi_save_checkpoint(const vi_chain *chain, vi_checkpoint *checkpoint);
void vi_restore_checkpoint(vi_chain *chain, const vi_checkpoint *checkpoint);

/* Applies the adjoint of the whitening to `weights`, which it overwrites. */
void vi_unwhiten_weights(const vi_approximation *q, vi_matrix weights, vi_matrix unwhitened);

/* Adds the gradient model's term, given the log density's derivative in each residual. */
vi_status vi_add_nonlinear_gradient(vi_context *cx, const vi_chain *chain, const double *derivatives,
                                    vi_matrix gradient);

/* A Metropolis-Hastings decision, from which the proposer learns during the warm-up. */
bool vi_accept_metropolis(vi_chain *chain, vi_adaptive_proposal *proposer, vi_proposal proposal,
                          double current, double log_ratio);

/* The same for a move with a step length, which is tuned to the target acceptance rate. */
bool vi_accept_and_tune(vi_chain *chain, double log_ratio, double target_rate, double max_length,
                        double *length);

/* ---- conditional.c: theta given the coefficients ---- */

vi_status vi_update_noise(vi_context *cx, vi_chain *chain);
vi_status vi_update_weights(vi_context *cx, vi_chain *chain);

/* ---- collapsed_gibbs.c ---- */

/* True if the block's factor, if it has one, is Gaussian given its latent variables. */
bool vi_is_conditionally_gaussian(const vi_site_model *model, size_t block);

/* Draws the latent variables, and solves `conditional`. */
vi_status vi_draw_latents(vi_context *cx, vi_chain *chain, bool *is_solved);

/* Moves theta with the coefficients integrated out, and then draws them. */
vi_status vi_run_collapsed_gibbs(vi_context *cx, vi_chain *chain);

/* ---- skewness_shift.c ---- */

vi_status vi_compute_skewness_response(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                                       vi_sampler_shared *shared);
double vi_get_bulk_offset(const vi_chain *chain, const vi_parameters *parameters);
vi_status vi_shift_skewness(vi_context *cx, vi_chain *chain);

/* ---- outlier_switch.c ---- */

vi_status vi_find_switch_rows(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                              vi_sampler_shared *shared);
vi_status vi_switch_outliers(vi_context *cx, vi_chain *chain);

/* ---- hmc.c ---- */

vi_status vi_run_hmc(vi_context *cx, vi_chain *chain);

/* An overdispersed start within the constraints. */
vi_status vi_initialise_coefficients(vi_context *cx, vi_chain *chain);

/* ---- transport_pcn.c ---- */

vi_status vi_create_transport_map(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                                  vi_transport_map *map);
vi_status vi_run_transport_pcn(vi_context *cx, vi_chain *chain);

#endif
