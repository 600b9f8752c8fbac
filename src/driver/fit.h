/* Runs a method on data sets, and refines the factorisation until it is accurate at the weights they need. */
#ifndef VI_DRIVER_FIT_H
#define VI_DRIVER_FIT_H

#include "engine/spectral/factorisation_cache.h"
#include "infer/fit.h"
#include "model/model.h"

/* What later data with the same missing rows can reuse. It starts as zeros. */
typedef struct {
  vi_pool owner;
  const vi_whitening *whitening;
  vi_factorisation_cache solver;
} vi_workspace;

/* A nonlinear model's values in some draws. */
typedef struct {
  const vi_hyperparameter_values *values;
  vi_matrix errors;  /* whitened, with a column for each draw */
  vi_matrix moments; /* the mean and the sd of each row's value */
} vi_fitted_draws;

typedef struct {
  vi_pool *pool; /* the caller's, who lends it, or one that that keeps; it keeps the model and the spectrum */
  const vi_model *model;
  const vi_whitening *whitening;
  const double *data; /* whitened, less the prior mean's */
  double background;  /* a known constant in the data, which `data` excludes */
  vi_noise_choice family;
  bool correlated, noise_free;
  vi_scale_choice scale_model;          /* fitted or smooth, if the model's sigmas were estimated */
  bool is_provisional;                  /* a Gaussian fit that `screens_scale` stopped at */
  bool has_working_weights;             /* Poisson noise, fitted by reweighted least squares */
  const double *log_likelihood_offsets; /* with them: each whitened row's Poisson less its Gaussian term */
  bool is_selected_by_tests;            /* a large problem's noise was chosen from its residuals */
  bool needs_dense;        /* its engine could not reach a low enough weight, or allow for correlated noise */
  const double *offset;    /* what is added to the posterior's unknowns: mostly the prior mean; or nullptr */
  const double *point;     /* a point method's solution within bounds; or nullptr */
  vi_warning_list reasons; /* for the automatic choices */
  vi_fit fit;
  const struct vi_compression *compression; /* the problem that an adaptive prior solved; or nullptr */
  size_t *missing, missing_count;           /* rows */

  /* For a nonlinear problem, whose model is the last tangent's. */
  const vi_fitted_draws *fitted; /* if the fit has a sample */
  const double *log_data;        /* with log errors; else nullptr */
  size_t forward_solves;
  double pareto_k;
  const vi_mode *modes;
  size_t mode_count;
  /* The lower and then the upper profile-likelihood limits, which extend the intervals. NaN leaves an end
   * unchanged, and so does nullptr. */
  const double *profile_limits;
} vi_solution;

void vi_clear_workspace(vi_workspace *workspace);

/* Makes the settings ask for the noise model that the solution has. */
void vi_fix_noise_model(const vi_solution *solution, vi_settings *settings);

/* Fills a solution, whose pool is set, for each column of data. */
vi_status vi_fit_data_sets(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                           const vi_settings *settings, vi_matrix data, vi_solution *const *solutions);

/* The same, with the model's sigmas whatever the scale model. */
vi_status vi_fit_with_given_sigmas(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                                   const vi_settings *settings, vi_matrix data,
                                   vi_solution *const *solutions);

/* The same, under model->prior whatever the prior_choice. */
vi_status vi_drive_single_penalty(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                                  const vi_settings *settings, vi_matrix data, vi_solution *const *solutions);

/* Its two ways. The first takes a nonlinear problem's tangent too, and the second one data set. */
vi_status vi_fit_linear_sets(vi_context *cx, vi_workspace *workspace, const vi_model *model,
                             const vi_settings *settings, vi_matrix data, vi_solution *const *solutions);
vi_status vi_fit_nonlinear_set(vi_context *outer, const vi_model *model, const vi_settings *settings,
                               vi_matrix data, vi_solution *solution);

/* Of sigmas that are misstated, and the model's own. It also lists the missing rows. */
vi_status vi_add_common_warnings(vi_context *cx, vi_matrix data, const vi_hyperpriors *hyper,
                                 vi_solution *solution);

/* The unknowns' means, within the bounds, and their sds. */
vi_status vi_compute_unknown_moments(vi_context *cx, const vi_solution *solution, double *mean, double *sd);

#endif
