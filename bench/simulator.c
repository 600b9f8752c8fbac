/* Exposes the flow demo's data and forward model to the reference sampler in nonlinear.py. */
#include "demos/demo.h"

#define EXPORTED __attribute__((visibility("default")))

static vi_pool pool;
static vi_demo_problem instance;

/* NOLINTBEGIN(misc-use-internal-linkage): Python calls these. */
/* Returns the data, or nullptr on an error. */
EXPORTED const double *create_flow_instance(double noise_level) {
  const vi_demo_settings settings = {.noise_level = noise_level, .seed = 1};
  const vi_status status =
      vi_generate_demo_problem(&(vi_context){}, &pool, &vi_flow_demo, &settings, &instance);
  return status == VI_OK ? instance.data : nullptr;
}

/* Returns 0 on success. */
EXPORTED int evaluate_flow_model(const double *x, double *water_cut) {
  return instance.forward.evaluate(instance.forward.user, 1, x, water_cut);
}
/* NOLINTEND(misc-use-internal-linkage) */
