#include "assess/pushforward.h"

#include "assess/derived.h"
#include "assess/prediction_noise.h"
#include "infer/method.h"
#include "infer/posterior/draws.h"
#include "stats/sample_statistics.h"

static constexpr int DRAW_COUNT = 4000;

static vi_status get_draws(vi_context *cx, vi_pool *pool, const vi_solution *s, const vi_settings *settings,
                           size_t max_count, vi_sample *sample) {
  return s->fit.sample
             ? vi_thin_sample(cx, pool, *s->fit.sample, max_count, nullptr, sample)
             : vi_draw_sample(cx, pool, &s->fit.posterior, &s->model->bounds, s->offset,
                              (uint64_t)settings->seed, vi_min(max_count, DRAW_COUNT), sample, nullptr);
}

static vi_status summarise_finite(vi_context *cx, vi_matrix draws, double level, vi_summary *summary) {
  *summary = (vi_summary){summary->name, NAN, NAN, NAN, NAN, NAN};
  return isnan(vi_compute_max_abs(draws)) ? VI_OK
                                          : vi_summarise_draws(cx, draws.values, draws.rows, level, summary);
}

static vi_status propagate_draws(vi_context *cx, const vi_solution *solution, const vi_settings *settings,
                                 const vi_evaluator *function, vi_summary *summaries,
                                 vi_summary *observations) {
  VI_SCRATCH(scratch);
  vi_sample sample;
  VI_TRY(get_draws(cx, &scratch, solution, settings, vi_max(DRAW_COUNT / 4, 10000000 / function->rows),
                   &sample));
  const vi_matrix x = vi_clone_matrix(&scratch, vi_view_transpose(sample.unknowns)),
                  values = vi_allocate_matrix(&scratch, function->rows, x.cols),
                  row_values = vi_allocate_matrix(&scratch, x.cols, 1);
  double *errors = vi_allocate_doubles(&scratch, x.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_evaluate_model(cx, function, x, values));
  vi_prediction_noise noise;
  if (observations) {
    VI_TRY(vi_create_prediction_noise(cx, &scratch, solution, settings, &noise));
    vi_draw_standard_errors(&noise, sample, errors);
  }
  for (size_t i = 0; i < values.rows; i++) {
    vi_copy_matrix(vi_view_transpose(vi_view_rows(values, i, 1)), row_values);
    VI_TRY(summarise_finite(cx, row_values, settings->level, &summaries[i]));
    if (!observations)
      continue;
    vi_add_prediction_noise(&noise, sample, errors, summaries[i].mean, row_values.values);
    VI_TRY(summarise_finite(cx, row_values, settings->level, &observations[i]));
  }
  return VI_OK;
}

static vi_status apply_delta_method(vi_context *cx, vi_solution *solution, const vi_settings *settings,
                                    const double *mean, const vi_evaluator *function, vi_summary *summaries) {
  VI_SCRATCH(scratch);
  vi_tangent t;
  vi_quantile_table quantiles;
  VI_TRY(vi_create_tangent(cx, &scratch, function, &t));
  const vi_matrix x = vi_as_column(t.x, t.jacobian.cols), weights = vi_allocate_matrix(&scratch, x.rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_copy_matrix(vi_as_column(mean, x.rows), x);
  VI_TRY(vi_evaluate_model(cx, function, x, vi_as_column(t.value, function->rows)));
  VI_TRY(vi_compute_jacobian(cx, function, VI_CENTRAL, &t));
  vi_init_quantile_table(&solution->fit.posterior, settings->level, &quantiles);
  for (size_t i = 0; i < function->rows; i++) {
    vi_summary *s = &summaries[i];
    vi_copy_matrix(vi_view_transpose(vi_view_rows(t.jacobian, i, 1)), weights);
    *s = vi_make_point_summary(s->name, t.value[i], false);
    if (isnan(t.value[i] + vi_compute_max_abs(weights)))
      continue;
    VI_TRY(
        vi_summarise_quantity(cx, solution, &quantiles, &(vi_quantity){s->name, weights, nullptr, NAN}, s));
    const double shift = t.value[i] - s->mean;
    *s = (vi_summary){s->name, t.value[i], s->sd, s->lower + shift, t.value[i], s->upper + shift};
  }
  return VI_OK;
}

vi_status vi_push_forward(vi_context *cx, vi_solution *solution, const vi_settings *settings,
                          const double *mean, const vi_evaluator *function, vi_summary *summaries,
                          vi_summary *observations) {
  VI_SCRATCH(scratch);
  if (vi_get_method(settings)->sites)
    return propagate_draws(cx, solution, settings, function, summaries, observations);
  VI_TRY(apply_delta_method(cx, solution, settings, mean, function, summaries));
  if (!observations)
    return VI_OK;
  vi_prediction_noise noise;
  VI_TRY(vi_create_prediction_noise(cx, &scratch, solution, settings, &noise));
  for (size_t i = 0; i < function->rows; i++)
    observations[i] = vi_widen_prediction(&noise, summaries[i]);
  return VI_OK;
}

vi_status vi_summarise_noise_offsets(vi_context *cx, const vi_solution *solution, const vi_settings *settings,
                                     vi_summary *offsets) {
  VI_SCRATCH(scratch);
  vi_sample sample;
  VI_TRY(get_draws(cx, &scratch, solution, settings, DRAW_COUNT / 4, &sample));
  const vi_matrix table = vi_allocate_matrix(&scratch, sample.unknowns.rows, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_skew_t distribution = {};
  for (size_t k = 0; k < table.rows; k++) {
    const vi_hyperparameter_values *v = &sample.values[k];
    vi_set_skew_t_parameters(&distribution, v->nu, v->alpha);
    VI_AT(table, k, 0) =
        0 - v->typical_sigma * vi_compute_noise_centre(solution->fit.noise.shape.centre, &distribution);
    VI_AT(table, k, 1) = VI_AT(table, k, 0) + v->typical_sigma * vi_skew_t_mean(&distribution);
  }
  offsets[0].name = "location_offset";
  offsets[1].name = "mean_offset";
  VI_TRY(summarise_finite(cx, vi_view_columns(table, 0, 1), settings->level, &offsets[0]));
  return summarise_finite(cx, vi_view_columns(table, 1, 1), settings->level, &offsets[1]);
}
