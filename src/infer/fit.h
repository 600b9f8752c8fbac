/* The output of an inference method. */
#ifndef VI_INFER_FIT_H
#define VI_INFER_FIT_H

#include "infer/chains.h"
#include "infer/posterior/loo_residuals.h"

typedef struct vi_fit vi_fit;

/* A weighted sample with a column for each hyperparameter. A null `weights` means equal weights. */
typedef struct {
  vi_matrix values;
  const double *weights;
} vi_hyper_sample;

struct vi_fit {
  vi_pool *pool;
  vi_posterior posterior;
  const vi_sample *sample;            /* draws that supersede `posterior`; or nullptr */
  const struct vi_ensemble *ensemble; /* a mixture of fits that supersedes `posterior`; or nullptr */
  const double *mode;                 /* of x, if the method found it; or nullptr */
  const vi_chains *chains;            /* if the sample is from MCMC on the true model; else nullptr */
  const char *approximation_warning;  /* why moment matching cannot be trusted here; or nullptr */
  vi_noise noise;
  vi_noise_groups groups; /* of the whitened rows */
  /* The list of hyperparameters, which each part of the model adds to. */
  vi_summary *hypers;
  size_t hyper_count;
  /* Fills that list, where it costs too much to do at once. */
  vi_status (*summarise_hyperparameters)(vi_context *cx, vi_fit *fit, double level);
  vi_hyper_sample hyper_sample; /* the points that integrated them, if there are any */

  double sigma;            /* a typical value */
  double min_required_eta; /* the factorisation must be accurate down to this eta */
  double dof, log_evidence;
  bool converged;
  bool has_no_signal; /* eta is at its upper limit */
  size_t iterations;
  vi_sweep *history; /* of `iterations` sweeps, or nullptr */
  vi_profile_point *profile;
  size_t profile_count;
  vi_residuals residuals;
  vi_warning_list warnings;
};

vi_fit vi_init_fit(vi_pool *pool);
void vi_append_hyperparameter_summary(vi_fit *fit, vi_summary summary);

/* Returns the summary of a fixed value, whose sd is 0, or of a point estimate, whose sd and interval are
 * NaN. */
vi_summary vi_make_point_summary(const char *name, double value, bool is_fixed);

/* Appends point values of sigma and, if there is a penalty, of lambda and eta. */
void vi_append_point_summaries(vi_fit *fit, const vi_hyperpriors *hyper, double eta, double tau);

/* The reasons for eta to be at a limit, and the function that appends the matching warning. */
typedef enum { VI_LIMIT_NO_SIGNAL, VI_LIMIT_EXACT_FIT, VI_LIMIT_ROUNDING, VI_LIMIT_SOLVER } vi_eta_limit;
void vi_warn_of_eta_limit(vi_fit *fit, vi_eta_limit limit);

void vi_record_sweep(vi_fit *fit, vi_sweep sweep);

#endif
