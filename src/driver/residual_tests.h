/* What the settings leave open of the noise, and the cheap tests that decide which models are fitted at all.
 */
#ifndef VI_DRIVER_RESIDUAL_TESTS_H
#define VI_DRIVER_RESIDUAL_TESTS_H

#include "driver/fit.h"
#include "infer/approximation.h"

typedef enum { VI_WHITE, VI_AR1, VI_MAYBE_AR1 } vi_correlation_plan;

typedef struct {
  vi_noise_choice family; /* auto, if it is to be selected */
  vi_correlation_plan correlation;
} vi_noise_plan;

bool vi_has_fixed_sigma(const vi_settings *settings);

/* Rejects a noise model that the method or the problem does not take. */
vi_status vi_plan_noise(vi_context *cx, const vi_model *model, const vi_settings *settings,
                        vi_noise_plan *plan);

/* What the conjugate fit's residuals suggest. */
typedef struct {
  bool is_non_normal, is_correlated;
  double rho;
} vi_screen;

/* True unless the conjugate fit is the answer. */
bool vi_needs_sites(const vi_model *model, vi_noise_plan plan, vi_screen screen);

/* A lenient test, for an engine whose evidence then decides. `dof` is the conjugate fit's, or else infinite.
 */
vi_status vi_suspect_heavy_tails(vi_context *cx, const vi_residuals *residuals, double dof,
                                 bool *is_suspected);

/* The lag-1 autocorrelation of the z-scores, corrected for the negative one that a smoother with `dof`
 * degrees of freedom leaves in white noise. */
double vi_estimate_noise_correlation(const vi_context *cx, const vi_residuals *residuals, double dof);

/* Likelihood ratio tests, which replace the evidence on an engine that has none. */
bool vi_residuals_reject_gaussian(const vi_context *cx, const vi_settings *settings,
                                  const vi_residuals *residuals, bool allows_skewness);

typedef struct {
  bool is_significant;
  double alpha, sigma_ratio; /* of the skewed family, and its sigma over the symmetric one's */
} vi_skewness_test;

vi_status vi_test_skewness(vi_context *cx, const vi_settings *settings, const vi_approximation *symmetric,
                           vi_noise_choice skewed_family, vi_skewness_test *test);

#endif
