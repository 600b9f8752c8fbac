/* The steps of a linear fit that depend on whether the engine factors a dense H. fit.c and
 * model_selection.c run them in one sequence. */
#ifndef VI_DRIVER_STEPS_H
#define VI_DRIVER_STEPS_H

#include "driver/residual_tests.h"
#include "infer/conjugate/conjugate_model.h"
#include "infer/hyperparameter_integration.h"

typedef struct vi_fit_steps vi_fit_steps;

/* Data sets that share one factorisation. */
typedef struct {
  const vi_fit_steps *steps;
  const vi_model *model;
  const vi_settings *settings;
  vi_workspace *workspace;
  vi_hyperpriors hyper;
  vi_noise_plan plan;
  vi_pool *pool;      /* lasts as long as the batch */
  vi_matrix observed; /* a column for each set, as the user gave it, less the background */
  vi_solution **solutions;
  vi_screen *screens;
  void *state; /* the steps' own */
} vi_batch;

/* One data set that needs sites. */
typedef struct {
  const vi_batch *batch;
  vi_pool *pool; /* owns the candidates */
  vi_solution *solution;
  vi_matrix observed;
  const vi_conjugate_model *conjugate; /* white Gaussian noise, and a Gaussian prior without bounds */
  vi_conjugate_mode conjugate_mode;
  const vi_standard_form *form; /* for least squares within bounds; or nullptr */

  /* Of the current stage. The first leaves out the bounds, and approximates the prior by a Gaussian. */
  bool is_constrained;
  vi_hyperpriors hyper;
  double reference_sigma; /* below which no start need lie; 0 or NaN if there is none */
  vi_site_model shared;   /* all but the operators and the noise */
  void *state;            /* the steps' own */
} vi_site_fit;

typedef struct {
  vi_noise_choice family;
  double rho;                  /* a start for AR(1) noise; NaN for white noise */
  vi_conjugate_mode gaussian;  /* a Gaussian fit with that rho */
  vi_approximation *symmetric; /* for a skewed family, a fit of its symmetric one; or nullptr */
  bool needs_mode;
} vi_candidate_request;

struct vi_fit_steps {
  const vi_solver_ops *solver;

  /* Optional. The first makes the workspace suit a data set. The second tells if another can join its batch.
   */
  vi_status (*prepare)(vi_context *cx, const vi_batch *batch, vi_matrix observed);
  bool (*can_share)(const vi_batch *batch, vi_matrix observed);

  /* Gives each solution its conjugate fit, and then tests its residuals. */
  vi_status (*fit_conjugate)(vi_context *cx, vi_batch *batch);
  vi_status (*screen_residuals)(vi_context *cx, vi_batch *batch);

  /* Sets `conjugate` and `form`. */
  vi_status (*start_site_fit)(vi_context *cx, size_t set, vi_site_fit *fit);
  /* Without VI_LOG_DETERMINANT there is one state, so each candidate replaces the last. */
  vi_status (*fit_candidate)(vi_context *cx, vi_site_fit *fit, vi_candidate_request request,
                             vi_mode_search *search);

  /* Reports what is particular to the engine. */
  vi_status (*finish)(vi_context *cx, const vi_batch *batch, size_t set);
};

extern const vi_fit_steps vi_spectral_steps, vi_implicit_steps;

static inline bool vi_steps_have(const vi_batch *batch, vi_capability capability) {
  return batch->steps->solver->capabilities & capability;
}

/* Resets a solution, whose pool is set, for a conjugate fit that `fit_pool` owns. */
void vi_start_solution(const vi_batch *batch, const vi_whitening *whitening, const double *data,
                       vi_pool *fit_pool, vi_solution *solution);

/* After the conjugate fit: sets the noise model, and detects data without noise. */
void vi_finish_conjugate_fit(const vi_batch *batch, const vi_conjugate_model *conjugate, bool fits_null_space,
                             vi_solution *solution);

/* The site model of a candidate, without operators. */
vi_status vi_make_site_model(vi_context *cx, const vi_site_fit *fit, vi_noise_choice family, bool correlated,
                             vi_site_model *model);

/* image = H x + E z, for random normal x and z. */
vi_status vi_compute_random_image(vi_context *cx, const vi_model *model, vi_matrix image);

/* Sets `shared` and `conjugate_mode` for the current stage. */
vi_status vi_prepare_stage(vi_context *cx, vi_site_fit *fit);

/* Sets the limits of a prior with several weights. */
vi_status vi_limit_weights(vi_context *cx, const vi_site_fit *fit, vi_hyperpriors *hyper);

#endif
