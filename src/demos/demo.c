/* The registry of demos, and the simulation of their data. */
#include "demos/demo.h"

#include "base/text.h"
#include "model/grid.h"
#include "stats/skew_t.h"
#include <math.h>

static const vi_demo *const DEMOS[] = {&vi_cauchy_demo,      &vi_cauchy_impulsive_demo,
                                       &vi_cauchy_skew_demo, &vi_heat_flux_demo,
                                       &vi_shaw_demo,        &vi_phillips_demo,
                                       &vi_gravity_demo,     &vi_heat_demo,
                                       &vi_deriv2_demo,      &vi_baart_demo,
                                       &vi_foxgood_demo,     &vi_robin_demo,
                                       &vi_flow_demo,        &vi_growth_demo,
                                       &vi_deblur_demo,      &vi_tomography_demo};

const vi_demo *vi_get_demo(size_t index) { return index < VI_COUNT(DEMOS) ? DEMOS[index] : nullptr; }

vi_status vi_find_demo(vi_context *cx, const char *name, const vi_demo **demo) {
  char names[300] = "";
  for (size_t i = 0; i < VI_COUNT(DEMOS); i++) {
    *demo = DEMOS[i];
    if (vi_equals_ignoring_case(name, DEMOS[i]->name))
      return VI_OK;
    vi_append_formatted(names, sizeof names, "%s%s", i ? ", " : "", DEMOS[i]->name);
  }
  return VI_INPUT_ERROR(cx, "there is no demo '%s'; the demos are %s", name, names);
}

/* Exactly round(fraction * rows) rows get an outlier, chosen uniformly by selection sampling. */
static void add_noise(const vi_demo *demo, const vi_demo_settings *settings, vi_demo_problem *instance) {
  vi_random noise_stream = {.seed = settings->seed, .family = VI_STREAM_NOISE, .stream = 0};
  vi_random outlier_stream = {.seed = noise_stream.seed, .family = VI_STREAM_NOISE, .stream = 1};
  vi_skew_t distribution = {};
  vi_set_skew_t_parameters(&distribution, demo->skewed ? 4 : INFINITY, demo->skewed ? 4 : 0);
  const size_t rows = instance->matrix.rows;
  double remaining_outliers = round(settings->outlier_fraction * (double)rows);
  for (size_t i = 0; i < rows; i++) {
    const double scale =
        settings->noise_level * (instance->t ? pow(instance->t[i], demo->scale_exponent) : 1);
    double noise = scale * (vi_draw_skew_t(&distribution, &noise_stream) - distribution.mode);
    if (vi_draw_uniform(&outlier_stream) * (double)(rows - i) < remaining_outliers) {
      noise += vi_draw_normal(&outlier_stream);
      remaining_outliers--;
    }
    noise *= instance->reference_scale;
    if (demo->log_errors)
      instance->data[i] *= exp(noise);
    else
      instance->data[i] += noise + settings->background;
  }
}

/* Counts the arrivals of a unit-rate process before `rate`. A gamma variable skips the first `batch` of them,
 * which are fewer than the expected number by at least 8 sds. */
static double draw_poisson(vi_random *random, double rate) {
  double count = 0;
  while (rate > 0) {
    const double batch = fmax(floor(rate - 8 * sqrt(rate)), 1);
    rate -= vi_draw_gamma(random, batch);
    count += rate > 0 ? batch : batch - 1;
  }
  return count;
}

static vi_status add_poisson_noise(vi_context *cx, const vi_demo *demo, const vi_demo_settings *settings,
                                   vi_demo_problem *instance) {
  vi_random random = {.seed = settings->seed, .family = VI_STREAM_NOISE};
  const double default_gain = vi_square(settings->noise_level) * instance->reference_scale;
  const double gain = instance->gain = isnan(settings->gain) ? default_gain : settings->gain;
  if (!(gain > 0))
    return VI_INPUT_ERROR(cx, "Poisson noise needs --gain, or a --noise-level above 0");
  for (size_t i = 0; i < instance->matrix.rows; i++) {
    const double expected = instance->data[i] + settings->background;
    if (expected < -1e-12 * instance->reference_scale)
      return VI_INPUT_ERROR(cx, "Poisson noise needs rates of at least 0, but row %zu of the %s demo is %g",
                            i + 1, demo->name, expected);
    instance->data[i] = gain * draw_poisson(&random, expected / gain);
    instance->data[i] += settings->read_noise * vi_draw_normal(&random);
  }
  return VI_OK;
}

static vi_status compute_exact_data(vi_context *cx, const vi_demo *demo, vi_demo_problem *instance) {
  const vi_matrix data = vi_as_column(instance->data, instance->matrix.rows);
  const vi_matrix truth = vi_as_column(instance->truth, instance->matrix.cols);
  if (demo->nonlinear)
    return vi_evaluate_model(cx, &(vi_evaluator){.forward = instance->forward, .rows = data.rows}, truth,
                             data);
  if (instance->forward_operator.ops)
    return vi_apply_operator(cx, &instance->forward_operator, truth, data);
  vi_gemm(1, instance->matrix, truth, 0, data);
  return VI_OK;
}

vi_status vi_generate_demo_problem(vi_context *cx, vi_pool *pool, const vi_demo *demo,
                                   const vi_demo_settings *settings, vi_demo_problem *instance) {
  size_t rows = demo->rows > 0 ? demo->rows : settings->shape[0];
  size_t cols = demo->rows > 0 ? demo->cols : settings->shape[1];
  VI_TRY(vi_require_memory(cx, (double)rows * (double)cols, "the demo's matrix"));
  *instance = (vi_demo_problem){.shape = {rows, cols}, .boundary = settings->boundary};
  const bool is_image = demo->count_image_data;
  if (is_image) { /* --size gave the image's dimensions, not the matrix's. */
    cols *= rows;
    rows = demo->count_image_data(instance->shape);
  } else {
    instance->coordinates = vi_allocate_doubles(pool, cols);
    instance->initial_values = vi_allocate_doubles(pool, cols);
    instance->t = vi_allocate_doubles(pool, rows);
  }
  if (demo->nonlinear || is_image)
    instance->matrix = (vi_matrix){.rows = rows, .cols = cols};
  else
    instance->matrix = vi_allocate_matrix(pool, rows, cols);
  instance->truth = vi_allocate_doubles(pool, cols);
  instance->data = vi_allocate_doubles(pool, rows);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(demo->build(cx, pool, demo, instance));
  VI_TRY(compute_exact_data(cx, demo, instance));
  if (instance->reference_scale == 0)
    instance->reference_scale = vi_compute_max_abs(vi_as_column(instance->data, rows));
  if (settings->has_counts)
    return add_poisson_noise(cx, demo, settings, instance);
  add_noise(demo, settings, instance);
  return VI_OK;
}
