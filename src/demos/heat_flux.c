/* The inverse heat conduction problem: u_t = u_xx on 0 < x < 1, with u = 0 at t = 0 and an insulated end at x
 * = 1. The unknown is the piecewise constant flux into x = 0, and the data are u(1, t). By Duhamel's
 * principle each entry of H is a difference of two step responses. */
#include "demos/demo.h"

#include <math.h>

static constexpr double FLUX_DURATION = 2;
static constexpr double DATA_DURATION = 2.4;
static constexpr int IMAGE_COUNT = 12;

/* Returns u(1, time) for a unit flux from time 0 on, by the method of images. */
static double compute_step_response(double time) {
  if (time <= 0)
    return 0;
  double sum = 0;
  for (int image = 0; image < IMAGE_COUNT; image++) {
    const double z = (2 * image + 1) / (2 * sqrt(time));
    sum += 4 * sqrt(time) * (exp(-z * z) / sqrt(M_PI) - z * erfc(z));
  }
  return sum;
}

static vi_status build_instance(vi_context *, vi_pool *, const vi_demo *, vi_demo_problem *instance) {
  const vi_matrix matrix = instance->matrix;
  const double time_step = FLUX_DURATION / (double)matrix.cols;
  for (size_t i = 0; i < matrix.rows; i++)
    instance->t[i] = DATA_DURATION * (double)(i + 1) / (double)matrix.rows;
#pragma omp parallel for
  for (size_t j = 0; j < matrix.cols; j++) {
    const double start = time_step * (double)j;
    const double midpoint = start + time_step / 2;
    instance->coordinates[j] = midpoint;
    instance->truth[j] =
        exp(-vi_square((midpoint - 0.6) / 0.25)) + 0.5 * exp(-vi_square((midpoint - 1.4) / 0.25));
    for (size_t i = 0; i < matrix.rows; i++) {
      const double elapsed = instance->t[i] - start;
      VI_AT(matrix, i, j) = compute_step_response(elapsed) - compute_step_response(elapsed - time_step);
    }
  }
  return VI_OK;
}

const vi_demo vi_heat_flux_demo = {.name = "heat-flux",
                                   .description = "A heat flux from distant temperatures, with outliers",
                                   .prior = "diff2",
                                   .build = build_instance,
                                   .outlier_fraction = 0.1};
