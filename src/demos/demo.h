/* Built-in test problems with a known solution. */
#ifndef VI_DEMOS_DEMO_H
#define VI_DEMOS_DEMO_H

#include "base/settings.h"
#include "model/nonlinear/forward.h"
#include "operator/linear_operator.h"
#include <stdint.h>

/* A demo at one size, with one realisation of the noise. */
typedef struct {
  vi_matrix matrix; /* only its dimensions are set in a nonlinear or image problem */
  vi_forward forward;
  double *truth, *coordinates,
      *initial_values;    /* of each unknown: true value, coordinate, and initial value if nonlinear */
  double *t, *data;       /* of each datum: coordinate and value */
  double reference_scale; /* the noise scale at --noise-level 1 */

  /* An image problem has no coordinates, and an operator in place of the matrix. */
  size_t shape[2];
  vi_boundary_choice boundary;
  vi_operator forward_operator;
  vi_matrix psf; /* `values` is nullptr unless the operator is a convolution */
  double gain;   /* of simulated counts */
} vi_demo_problem;

typedef struct vi_demo vi_demo;

struct vi_demo {
  const char *name, *description, *prior;
  size_t rows, cols; /* 0 if --size sets them */
  /* Fills the truth, the coordinates and the matrix. A nonlinear demo sets the initial values and `forward`
   * instead of the matrix, with the model's state in `pool`. `reference_scale` defaults to the largest
   * noise-free datum.
   */
  vi_status (*build)(vi_context *cx, vi_pool *pool, const vi_demo *demo, vi_demo_problem *instance);
  const void *user_data;   /* for `build` */
  double outlier_fraction; /* the default of --outlier-share */
  bool skewed;             /* the noise is skew-t, with alpha = nu = 4 and its mode at zero */
  bool nonlinear, log_errors;
  double noise_level;                              /* the default of --noise-level; 0 means 0.01 */
  double lambda;                                   /* the known prior precision; 0 if it is inferred */
  double scale_exponent;                           /* the noise scale is proportional to t^scale_exponent */
  size_t (*count_image_data)(const size_t *shape); /* nullptr unless the unknowns are an image */
};

extern const vi_demo vi_cauchy_demo, vi_cauchy_impulsive_demo, vi_cauchy_skew_demo, vi_heat_flux_demo,
    vi_shaw_demo, vi_phillips_demo, vi_gravity_demo, vi_heat_demo, vi_deriv2_demo, vi_baart_demo,
    vi_foxgood_demo, vi_robin_demo, vi_flow_demo, vi_growth_demo, vi_deblur_demo, vi_tomography_demo;

/* Returns nullptr if `index` is past the end of the registry. */
const vi_demo *vi_get_demo(size_t index);
vi_status vi_find_demo(vi_context *cx, const char *name, const vi_demo **demo);

typedef struct {
  size_t shape[2]; /* of H or of an image; a demo with one size ignores it */
  vi_boundary_choice boundary;
  double noise_level, outlier_fraction;
  uint64_t seed;
  bool has_counts; /* Poisson noise */
  double gain;     /* NaN gives the largest exact datum a relative sd of noise_level */
  double read_noise, background;
} vi_demo_settings;

/* Builds the problem, and simulates its data. */
vi_status vi_generate_demo_problem(vi_context *cx, vi_pool *pool, const vi_demo *demo,
                                   const vi_demo_settings *settings, vi_demo_problem *instance);

#endif
