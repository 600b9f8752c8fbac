/* Runs a sampler's chains in parallel until they have mixed, and keeps their draws. */
#ifndef VI_INFER_CHAINS_H
#define VI_INFER_CHAINS_H

#include "infer/posterior/draws.h"

typedef struct {
  vi_chain_info info;
  vi_sample sample;   /* chain after chain */
  vi_matrix table;    /* the free hyperparameters, and then the sample's unknowns */
  const char **names; /* of the table's columns */
} vi_chains;

typedef struct {
  const vi_settings *settings;
  const double *offset; /* the prior mean, or nullptr */
  const vi_bounds *bounds;
  const char *const *names; /* of the unknowns, or nullptr */
  double seconds;           /* the most that all chains together may take, as the sampler predicts it */
} vi_chain_plan;

typedef struct {
  void *state;
  /* Gives the chain's hyperparameters and coefficients after one more sweep. It runs on any thread. */
  vi_status (*sweep)(vi_context *cx, void *state, size_t chain, bool tuning, vi_hyperparameter_values *values,
                     double *coefficients);
  const vi_bidiagonalisation
      *spectrum;      /* nullptr if the coefficients are the unknowns, less the prior mean */
  size_t extra_count; /* of those unknowns, if there is no spectrum */
  vi_matrix rotation; /* from the coefficients to the basis's; or without values */
  size_t size;        /* the coefficients past these keep their prior */
  const vi_reported_hyperparameters *hypers;
  size_t warm_up;
  /* Predicted from the sizes and the tuning, so that no answer depends on a clock. */
  double (*sweep_seconds)(const void *state);
} vi_sampler;

size_t vi_get_chain_count(const vi_settings *settings);

/* True if the plan leaves time for a first round of draws. */
bool vi_are_chains_within_budget(const vi_chain_plan *plan, double sweep_seconds);

vi_status vi_run_chains(vi_context *cx, vi_pool *pool, const vi_sampler *sampler, const vi_chain_plan *plan,
                        const vi_chains **chains);

#endif
