/* The noise model of a fit, with the hyperpriors: all that determines the list of hyperparameters. */
#ifndef VI_MODEL_NOISE_H
#define VI_MODEL_NOISE_H

#include "base/policy.h"
#include "model/factor/likelihood.h"
#include "model/hyperpriors.h"

/* How the noise differs between rows. The last three fields are set once the rows are the whitened ones. */
typedef struct {
  size_t count;
  const unsigned char *group_of_row; /* nullptr for one group */
  const char *const *names;
  const double *covariate; /* in which the log scale has a trend; or nullptr */
  double covariate_sd;
  const size_t *source; /* each row's index among all rows, so that AR(1) skips a missing one; or nullptr */
  const double *variations; /* of each group's data, relative to which the scales are pooled; or nullptr */
} vi_noise_groups;

static inline bool vi_is_heteroscedastic(const vi_noise_groups *groups) {
  return groups->group_of_row || groups->covariate;
}

static inline size_t vi_get_noise_group(const vi_noise_groups *groups, size_t row) {
  return groups->group_of_row ? groups->group_of_row[row] : 0;
}

/* The AR(1) correlation and the trend, for the rows from `first` on. */
static inline vi_ar1_noise vi_get_row_whitening(const vi_noise_groups *groups,
                                                const vi_hyperparameter_values *values, size_t first) {
  return (vi_ar1_noise){.rho = values->rho,
                        .source_row = groups->source ? groups->source + first : nullptr,
                        .gamma = values->trend,
                        .covariate = groups->covariate ? groups->covariate + first : nullptr};
}

typedef struct {
  vi_noise_choice family; /* never auto */
  bool correlated;        /* AR(1) */
  vi_shape_settings shape;
  const void *constants; /* of the likelihood's factor */
  vi_hyperpriors hyper;
  size_t group_count;
  const double *group_variations;
  double covariate_sd;       /* 0 without a trend */
  double extra_lambda_power; /* in the density of log lambda, beyond the prior's normaliser */
} vi_noise;

vi_noise vi_make_noise_model(const vi_settings *settings, const vi_hyperpriors *hyper, size_t rank,
                             const vi_noise_groups *groups, vi_noise_choice family, bool correlated);

static inline bool vi_has_row_whitening(const vi_noise *noise) {
  return noise->correlated || noise->covariate_sd > 0;
}

/* True if a fixed eta makes lambda a function of sigma. */
static inline bool vi_is_lambda_tied(const vi_noise *noise) {
  return noise->hyper.has_weight && isnan(noise->hyper.lambda) && !isnan(noise->hyper.eta);
}

vi_factor vi_make_likelihood_factor(const vi_noise *noise, const vi_noise_groups *groups);

/* Gives the factor's cache these values, outside a fit. */
void vi_set_likelihood_values(const vi_factor *factor, const vi_hyperparameter_values *values,
                              vi_parameters *parameters);

/* For the rows from `first` on: the errors without their AR(1) correlation and trend. */
static inline void vi_decorrelate_rows(const vi_noise_groups *groups, const vi_hyperparameter_values *values,
                                       size_t first, size_t count, const double *errors, double *residual) {
  vi_whiten_ar1(vi_get_row_whitening(groups, values, first), vi_as_column(errors, count),
                vi_as_column(residual, count));
}

/* In the order of theta: the prior's weights, the likelihood's shape, rho, the trend and the scales. */
void vi_list_hyperparameters(const vi_noise *noise, vi_hyperparameter_list *list);

/* As vi_decode_theta and vi_encode_theta, with the values that depend on others. Encoding gives each of
 * several penalties the precision `lambda`. */
vi_hyperparameter_values vi_compute_values(const vi_noise *noise, const vi_hyperparameter_list *list,
                                           const vi_theta *theta);
vi_theta vi_compute_theta(const vi_noise *noise, const vi_hyperparameter_list *list,
                          const vi_hyperparameter_values *values);

/* Of white Gaussian noise. */
vi_hyperparameter_values vi_make_conjugate_values(double eta, double tau);

/* A hyperparameter that a result reports, which may be a function of the others. */
typedef struct {
  const char *name;
  size_t slot;
  double fixed; /* NaN if it varies */
  const vi_bijection *bijection;
} vi_reported_hyperparameter;

typedef struct {
  vi_reported_hyperparameter items[VI_MAX_HYPERPARAMETERS + 2];
  size_t count;
} vi_reported_hyperparameters;

/* Sigma comes first, then the weights and eta. The pool owns the names of the groups' scales. */
vi_reported_hyperparameters vi_list_reported_hyperparameters(vi_pool *pool, const vi_noise *noise,
                                                             const char *const *group_names);

static inline double vi_get_reported_value(const vi_reported_hyperparameter *entry,
                                           const vi_hyperparameter_values *values) {
  return vi_read_slot(values, entry->slot);
}

static inline const char *vi_get_noise_name(vi_noise_choice family) {
  return vi_get_likelihood(family)->name;
}

/* The family that the settings name, or imply by fixing nu or alpha; otherwise VI_NOISE_AUTO. */
vi_noise_choice vi_get_noise_family(const vi_settings *settings);

/* Names a family in the settings, and clears those that it has no use for. */
void vi_choose_family(vi_settings *settings, vi_noise_choice family);

/* Rejects noise settings that do not go together. */
vi_status vi_check_noise_settings(vi_context *cx, const vi_settings *settings);

#endif
