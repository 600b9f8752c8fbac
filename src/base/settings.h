/* The typed settings of a fit. api/ derives them from the options; no layer below it sees an option's text.
 */
#ifndef VI_BASE_SETTINGS_H
#define VI_BASE_SETTINGS_H

#include "base/pool.h"
#include <math.h>

/* Each enumeration is in the order of its option's choices. */
typedef enum { VI_REFINED, VI_VB, VI_VB_POINT, VI_MAP, VI_TIKHONOV, VI_LSQ, VI_MCMC } vi_method_choice;
typedef enum { VI_GCV, VI_LCURVE, VI_DISCREPANCY } vi_rule_choice;
typedef enum {
  VI_ENGINE_AUTO,
  VI_ENGINE_LOWRANK,
  VI_ENGINE_DENSE,
  VI_ENGINE_FOURIER,
  VI_ENGINE_SPARSE,
  VI_ENGINE_KRYLOV,
  VI_ENGINE_CHOLESKY
} vi_engine_choice;
typedef enum {
  VI_NOISE_AUTO,
  VI_NOISE_GAUSSIAN,
  VI_NOISE_T,
  VI_NOISE_SKEW_NORMAL,
  VI_NOISE_SKEW_T,
  VI_NOISE_POISSON
} vi_noise_choice;
typedef enum {
  VI_CORRELATION_AUTO,
  VI_CORRELATION_NONE,
  VI_CORRELATION_AR1,
  VI_CORRELATION_STATIONARY,
  VI_CORRELATION_DEFAULT /* auto or none, as the noise family and the data allow */
} vi_correlation_choice;
typedef enum {
  VI_SCALE_AUTO,
  VI_SCALE_NONE,
  VI_SCALE_FITTED,
  VI_SCALE_SMOOTH,
  VI_SCALE_COLUMN, /* power:COLUMN or exp:COLUMN */
  VI_SCALE_DEFAULT /* auto or none, as the noise family and the data allow */
} vi_scale_choice;
typedef enum { VI_CENTRE_MODE, VI_CENTRE_LOCATION, VI_CENTRE_MEAN } vi_centre_choice;
typedef enum { VI_PRESET_DEFAULT, VI_PRESET_PUBLISHED } vi_preset_choice;
typedef enum {
  VI_BOUNDARY_REFLECT,
  VI_BOUNDARY_PERIODIC,
  VI_BOUNDARY_ZERO,
  VI_BOUNDARY_EXTEND
} vi_boundary_choice;
constexpr int VI_UNSET = -1;
constexpr int VI_MAX_CHAINS = 1024;
constexpr int VI_MAX_PENALTIES = 4;

typedef struct {
  double shape, rate;
} vi_gamma;

/* A setting without a value is NaN or VI_UNSET. */
typedef struct {
  int method, rule, engine, noise, correlation, centre, preset;
  bool trust_sigma, profile_nu, log_errors;
  double sigma, eta, lambda, adapt, start_eta, tol, level;
  double nu, alpha, nu_min, nu_rate;
  double gain, read_noise, background;  /* in the units of the data */
  double max_iter, seed, draws, chains; /* integers */
  vi_gamma lambda_prior, tau_prior;
  double finish_seconds; /* the budget of `refined` for MCMC, in predicted seconds of one core */
  int scale_model;
  /* Set by the selection of the scale model, for its own fits. */
  bool screens_scale; /* stop at a provisional Gaussian fit if its residuals suggest a varying scale */
  bool is_trial;      /* only the residuals are used, so a nonlinear fit needs no correction */
} vi_settings;

/* An initialiser, so that the table of options can embed it in a constant. */
#define VI_DEFAULT_SETTINGS                                                                                  \
  {.rule = VI_UNSET,                                                                                         \
   .correlation = VI_CORRELATION_DEFAULT,                                                                    \
   .scale_model = VI_SCALE_DEFAULT,                                                                          \
   .centre = VI_UNSET,                                                                                       \
   .sigma = NAN,                                                                                             \
   .eta = NAN,                                                                                               \
   .lambda = NAN,                                                                                            \
   .adapt = NAN,                                                                                             \
   .start_eta = NAN,                                                                                         \
   .tol = 1e-9,                                                                                              \
   .level = 0.95,                                                                                            \
   .nu = NAN,                                                                                                \
   .alpha = NAN,                                                                                             \
   .nu_min = NAN,                                                                                            \
   .nu_rate = NAN,                                                                                           \
   .gain = NAN,                                                                                              \
   .max_iter = 10000,                                                                                        \
   .seed = 1,                                                                                                \
   .draws = NAN,                                                                                             \
   .chains = NAN,                                                                                            \
   .lambda_prior = {NAN, NAN},                                                                               \
   .tau_prior = {NAN, NAN},                                                                                  \
   .finish_seconds = 4}

#endif
