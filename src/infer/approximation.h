/* The Gaussian approximation at one theta. Each factor is replaced by a Gaussian site, which leaves one
 * weighted problem for an engine. Variational Bayes and expectation propagation both update this state. */
#ifndef VI_INFER_APPROXIMATION_H
#define VI_INFER_APPROXIMATION_H

#include "engine/dense_problem.h"
#include "model/noise.h"
#include "model/nonlinear/nonlinear_model.h"

/* What is constant during a fit. */
typedef struct vi_site_model {
  const vi_solver_ops *solver;
  const void *operators; /* the solver's */
  vi_factor factors[VI_ROW_GROUPS];
  vi_noise noise;
  vi_hyperparameter_list hyperparameters;
  vi_noise_groups groups; /* of the whitened rows */
  /* For the sampler only. */
  vi_sampler_remainders nonlinearity;
  const vi_bounds *bounds;

  /* If the data's rows are compressed: the model with all of them, and what the compression discards. */
  const struct vi_site_model *uncompressed;
  double discarded_rows, discarded_squares;

  double log_scale; /* the log determinants that do not depend on theta */
  double data_magnitude, min_sigma;
  double min_eta, max_eta;
  double power; /* of the likelihood in moment matching: 1, or less for fractional updates */
  size_t max_sweeps;
} vi_site_model;

/* Also sets the likelihood's factor and the list of hyperparameters. */
void vi_set_noise(vi_site_model *model, vi_noise noise);

typedef struct {
  const vi_site_model *model;
  vi_parameters parameters;
  vi_weighted_problem *problem;
  bool is_matched[VI_ROW_GROUPS]; /* the block's sites match moments; otherwise they are variational */
  double value;                   /* the log evidence or its lower bound, plus theta's log prior */
  bool is_truncated;              /* --max-iter stopped the sweeps that led here */
  size_t sweep_count;
  /* From the last step of the prior's weights. */
  double weight_dof[VI_MAX_PENALTIES];
  bool has_no_signal;
} vi_approximation;

static inline vi_site_block vi_get_data_block(const vi_approximation *q) {
  return q->problem->blocks[VI_DATA_ROWS];
}

/* On this rank, with the rows that a compression discards. */
static inline double vi_count_data(const vi_approximation *q) {
  return (double)vi_get_data_block(q).row_count + q->model->discarded_rows;
}

/* For a model whose solver is vi_dense_solver. */
static inline vi_dense_problem *vi_get_dense(const vi_approximation *q) {
  return (vi_dense_problem *)q->problem;
}

static inline const vi_reduced_basis *vi_get_basis(const vi_site_model *model) {
  return ((const vi_dense_operators *)model->operators)->basis;
}

static inline vi_factor_rows vi_select_datum(const vi_approximation *q, size_t row) {
  return vi_select_row(&q->model->factors[VI_DATA_ROWS], &q->parameters, row);
}

static inline double vi_get_row_sigma(const vi_approximation *q, size_t row) {
  return q->parameters.values.sigma[vi_get_noise_group(&q->model->groups, row)];
}

/* True if the cavity of a datum has an sd above this many sigmas. */
static inline bool vi_has_wide_cavity(const vi_approximation *q, size_t row, double sigmas) {
  const vi_site_arrays sites = vi_get_data_block(q).sites;
  const double one_minus_leverage = 1 - sites.precision[row] * sites.variance[row];
  return sites.variance[row] > one_minus_leverage * vi_square(sigmas * vi_get_row_sigma(q, row));
}

/* The eta of the Gaussian prior with the same variance. */
static inline double vi_compute_gaussian_eta(const vi_site_model *model,
                                             const vi_hyperparameter_values *values) {
  return vi_convert_to_precision(&model->noise.hyper, values->lambda) * vi_square(values->typical_sigma);
}

vi_status vi_set_parameters(vi_context *cx, const vi_site_model *model, const vi_theta *theta,
                            vi_parameters *parameters);

/* Moves to theta, and leaves the sites as they are. */
vi_status vi_set_theta(vi_context *cx, vi_approximation *q, const vi_theta *theta);

/* Its sites are not yet set. */
vi_status vi_create_approximation(vi_context *cx, vi_pool *pool, const vi_site_model *model,
                                  const vi_theta *theta, vi_approximation **created);

/* Starts from another's sites and residuals, which are scaled with sigma about the likelihood's mode. The two
 * may differ in basis and in family. A nullptr theta keeps the source's. */
vi_status vi_warm_start(vi_context *cx, vi_pool *pool, const vi_site_model *model,
                        const vi_approximation *source, const vi_theta *theta, vi_approximation **created);

/* q itself; or if its rows are compressed, a solved copy with a site for each datum. */
vi_status vi_uncompress(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                        const vi_approximation **uncompressed);

vi_status vi_solve_approximation(vi_context *cx, vi_approximation *q, bool needs_variances,
                                 bool *is_positive_definite);

/* The smallest ratio of the prior's precision to the data's that the state needs of a dense engine. */
double vi_compute_required_eta(const vi_approximation *q);

/* The sum of precision * variance over a block, on this rank. For the data it is the degrees of freedom. */
double vi_sum_leverages(const vi_approximation *q, size_t block);

/* The limits of theta, some of which depend on the values. */
void vi_get_theta_limits(const vi_site_model *model, const vi_hyperparameter_values *values, vi_theta *low,
                         vi_theta *high);
bool vi_is_theta_allowed(const vi_site_model *model, const vi_theta *theta);

#endif
