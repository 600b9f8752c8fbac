/* The von Bertalanffy growth curve, length = Linf (1 - exp(-K (age - t0))), with multiplicative errors whose
 * scale decreases with age. */
#include "demos/demo.h"

#include <math.h>

static constexpr int DATA_COUNT = 300;
enum { ASYMPTOTIC_LENGTH, GROWTH_RATE, AGE_OFFSET, PARAMETER_COUNT };

static int evaluate_batch(void *user, size_t count, const double *points, double *lengths) {
  const double *ages = user;
  for (size_t k = 0; k < count; k++) {
    const double *x = points + k * PARAMETER_COUNT;
    for (size_t i = 0; i < DATA_COUNT; i++)
      lengths[k * DATA_COUNT + i] =
          -x[ASYMPTOTIC_LENGTH] * expm1(-x[GROWTH_RATE] * (ages[i] - x[AGE_OFFSET]));
  }
  return VI_FORWARD_DONE;
}

static vi_status build_instance(vi_context *, vi_pool *, const vi_demo *, vi_demo_problem *instance) {
  static const char *const NAMES[] = {"Linf", "K", "t0"};
  static const double TRUTH[] = {350, 0.3, -0.8};
  static const double START[] = {400, 0.2, -1};
  for (size_t k = 0; k < PARAMETER_COUNT; k++) {
    instance->coordinates[k] = (double)k + 1;
    instance->truth[k] = TRUTH[k];
    instance->initial_values[k] = START[k];
  }
  for (size_t i = 0; i < DATA_COUNT; i++) /* The exponent makes high ages less frequent. */
    instance->t[i] = 0.5 + 11.5 * pow((double)i / (DATA_COUNT - 1), 1.5);
  instance->forward = (vi_forward){.unknown_count = PARAMETER_COUNT,
                                   .evaluate = evaluate_batch,
                                   .user = instance->t,
                                   .thread_safe = true,
                                   .seconds = 3e-6,
                                   .names = NAMES};
  instance->reference_scale = 1;
  return VI_OK;
}

const vi_demo vi_growth_demo = {.name = "growth",
                                .description = "A growth curve with log-skew-t errors; nonlinear",
                                .prior = "none",
                                .rows = DATA_COUNT,
                                .cols = PARAMETER_COUNT,
                                .build = build_instance,
                                .skewed = true,
                                .nonlinear = true,
                                .noise_level = 0.1,
                                .log_errors = true,
                                .scale_exponent = -0.3};
