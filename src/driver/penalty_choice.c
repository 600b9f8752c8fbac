/* The orders are compared by the evidence of their pilots. A null space gets a normal prior of the solution's
 * size, which makes those comparable. */
#include "driver/penalty_choice.h"

static const char *const PENALTY_NAMES[VI_PENALTY_ORDER_COUNT] = {"identity", "diff1", "diff2"};

vi_status vi_fit_pilots(vi_context *cx, vi_pool *pool, vi_workspace *workspace, const vi_model *model,
                        const vi_settings *settings, vi_matrix data, vi_solution *const *solutions) {
  vi_model *pilot = VI_NEW(pool, vi_model, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *pilot = *model;
  pilot->pool = pool;
  pilot->bounds = (vi_bounds){};
  pilot->is_distribution = false;
  pilot->is_min_norm = true;
  vi_settings pilot_settings = *settings;
  pilot_settings.method = VI_REFINED;
  pilot_settings.finish_seconds = 0;
  vi_choose_family(&pilot_settings, VI_NOISE_GAUSSIAN);
  pilot_settings.correlation = VI_CORRELATION_NONE;
  for (size_t set = 0; set < data.cols; set++)
    vi_retain_pool(solutions[set]->pool, pool);
  return vi_fit_linear_sets(cx, workspace, pilot, &pilot_settings, data, solutions);
}

void vi_clear_penalty_choice(vi_penalty_choice *choice) {
  for (size_t order = 0; order < VI_PENALTY_ORDER_COUNT; order++)
    vi_clear_workspace(&choice->workspaces[order]);
}

static vi_status prepare_model(vi_context *cx, vi_penalty_choice *choice, size_t order) {
  if (choice->models[order])
    return VI_OK;
  vi_model *model = VI_NEW(choice->pool, vi_model, 1);
  VI_TRY(vi_check_allocation(cx, choice->pool));
  *model = *choice->original;
  model->pool = choice->pool;
  choice->models[order] = model;
  return vi_create_named_prior(cx, choice->pool, vi_find_prior(PENALTY_NAMES[order]),
                               (vi_differences){.grid = &model->grid},
                               model->bounds.low ? VI_FACTOR_AND_MATRIX : VI_FACTOR_ONLY, &model->prior);
}

static double compute_proper_evidence(const vi_solution *pilot, double squared_norm) {
  const double nullity = (double)pilot->model->prior.penalty.nullity;
  return pilot->fit.log_evidence - nullity * (1 + log(2 * M_PI * squared_norm)) / 2;
}

static vi_status evaluate_order(vi_context *cx, vi_penalty_choice *choice, size_t order, vi_matrix data,
                                double squared_norm, double *log_evidence) {
  VI_SCRATCH(scratch);
  vi_solution pilot = {.pool = vi_create_pool(&scratch)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(prepare_model(cx, choice, order));
  VI_TRY(vi_fit_pilots(cx, choice->pool, &choice->workspaces[order], choice->models[order], choice->settings,
                       vi_view_columns(data, 0, 1), &(vi_solution *){&pilot}));
  const bool is_identified = choice->workspaces[order].solver.form->rank_deficiency == 0;
  *log_evidence = is_identified ? compute_proper_evidence(&pilot, squared_norm) : -INFINITY;
  return VI_OK;
}

/* False if no other order can be compared with the pilot's, or if its mean shows that none can win. */
static bool has_alternatives(const vi_model *model, const vi_solution *pilot, const double *mean) {
  const size_t size = model->matrix.cols;
  const vi_penalty *penalty = &model->prior.penalty;
  const bool has_fixed_end = penalty->is_fixed && (penalty->is_fixed[0] || penalty->is_fixed[size - 1]);
  if (has_fixed_end || pilot->noise_free || size <= VI_PENALTY_ORDER_COUNT ||
      pilot->whitening->rows < model->extra.cols + VI_MIN_SCREENED_ROWS)
    return false;
  const double correlation = vi_dot(mean, mean + 1, size - 1) / vi_dot(mean, mean, size);
  return penalty->nullity > 0 || correlation > VI_MIN_ORDERED_CORRELATION;
}

/* Steps from `*order` upwards, or else downwards, while the evidence rises. */
static vi_status select_order(vi_context *cx, vi_penalty_choice *choice, vi_matrix data,
                              const vi_solution *pilot, size_t *order) {
  VI_SCRATCH(scratch);
  const vi_model *model = choice->original;
  const size_t size = model->matrix.cols, original_order = *order;
  double *mean = vi_allocate_doubles(&scratch, size), *sd = vi_allocate_doubles(&scratch, size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_unknown_moments(cx, pilot, mean, sd));
  if (model->prior_mean)
    vi_axpy(-1, vi_as_column(model->prior_mean, size), vi_as_column(mean, size));
  if (!has_alternatives(model, pilot, mean))
    return VI_OK;
  const double squared_norm = vi_dot(mean, mean, size) + vi_dot(sd, sd, size);
  const double original_evidence = compute_proper_evidence(pilot, squared_norm);
  for (int step = 1; step >= -1 && *order == original_order; step -= 2) {
    double previous = original_evidence;
    for (size_t next = original_order + (size_t)step; next < VI_PENALTY_ORDER_COUNT; next += (size_t)step) {
      double log_evidence;
      VI_TRY(evaluate_order(cx, choice, next, data, squared_norm, &log_evidence));
      if (!(log_evidence > previous))
        break;
      previous = log_evidence;
      *order = log_evidence > original_evidence + VI_PENALTY_CHOICE_MARGIN ? next : *order;
    }
  }
  return VI_OK;
}

vi_status vi_fit_best_penalty(vi_context *cx, vi_penalty_choice *choice, vi_matrix data,
                              vi_solution *solution) {
  const size_t original_order =
      vi_find_name(PENALTY_NAMES, VI_PENALTY_ORDER_COUNT, choice->original->prior.name);
  size_t order = original_order;
  if (order < VI_PENALTY_ORDER_COUNT)
    VI_TRY(select_order(cx, choice, data, solution, &order));
  *solution = (vi_solution){.pool = solution->pool};
  if (order == original_order)
    return vi_fit_linear_sets(cx, choice->original_workspace, choice->original, choice->settings, data,
                              &solution);
  return vi_fit_linear_sets(cx, &choice->workspaces[order], choice->models[order], choice->settings, data,
                            &solution);
}
