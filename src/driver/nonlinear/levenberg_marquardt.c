/* The Levenberg-Marquardt method with geodesic acceleration (Transtrum and Sethna). In scaled unknowns,
 *
 *   (J'J + damping I) v = J' r,   (J'J + damping I) a = J' r_vv,   step = v + a / 2,
 *
 * where r_vv is the residual's second directional derivative. A step with a large |a| / |v| is rejected,
 * which keeps a parameter from moving into a region where the model is insensitive to it.
 *
 * With a projector, the linear unknowns are solved exactly at each trial point, and only the others take
 * steps. */
#include "driver/nonlinear/levenberg_marquardt.h"

#include "infer/method.h"
#include "stats/order_statistics.h"

static constexpr double MAX_ACCELERATION_RATIO = 0.75;
static constexpr double DIFFERENCE_STEP = 0.1; /* the fraction of v that estimates r_vv */
static constexpr double CAUCHY_SCALE = 3.5;    /* in median absolute residuals */
static constexpr double MIN_DAMPING = 1e-18;
static constexpr double MAX_DAMPING = 1e16;
static constexpr int MAX_STALLED_STEPS = 12; /* more indicate a drift towards a minimum at infinity */

typedef struct {
  const vi_nonlinear_data_set *set;
  vi_least_squares_options options;
  vi_tangent current, trial;
  vi_linearised_problem *linear; /* the linearisation at `current`, which holds the prior */
  double eta, damping, trust_radius;
  double *sqrt_weight;  /* of each whitened row */
  double *column_scale; /* the largest norm that each Jacobian column has had */
  bool *is_fixed;       /* of each unknown, in this step */
  int stall_count;      /* consecutive steps that reduced the objective by less than the tolerance */
  /* The subproblem is min |design * step - residual|, with the data's rows above the prior's. */
  vi_matrix design, residual;
  vi_matrix r_factor, damped_r_factor; /* from the QR factorisation of the design, without and with damping */
  vi_matrix workspace;
} optimiser;

static size_t get_unknown_count(const optimiser *state) { return state->current.jacobian.cols; }

static size_t count_projected(const optimiser *state) {
  return state->options.projector ? state->options.projector->linear_count : 0;
}

vi_status vi_update_jacobian(vi_context *cx, const vi_nonlinear_data_set *set, const vi_tangent *tangent,
                             bool *is_finite) {
  VI_TRY(vi_compute_jacobian(cx, &set->evaluator, set->difference_scheme, tangent));
  *is_finite = vi_compute_max_abs(tangent->jacobian) < VI_MAX_MODEL_VALUE;
  return VI_OK;
}

static vi_status update_value(vi_context *cx, const vi_nonlinear_data_set *set, const vi_tangent *tangent,
                              bool *is_finite) {
  const vi_matrix x = vi_as_column(tangent->x, tangent->jacobian.cols);
  VI_TRY(vi_evaluate_model(cx, &set->evaluator, x, vi_as_column(tangent->value, set->evaluator.rows)));
  *is_finite = !vi_has_evaluation_failed(&set->evaluator, tangent->value);
  return VI_OK;
}

vi_status vi_update_tangent(vi_context *cx, const vi_nonlinear_data_set *set, const vi_tangent *tangent,
                            bool *is_finite) {
  VI_TRY(update_value(cx, set, tangent, is_finite));
  return *is_finite ? vi_update_jacobian(cx, set, tangent, is_finite) : VI_OK;
}

static void compute_data_residuals(const optimiser *state, const vi_tangent *point, double *residuals) {
  const vi_matrix values = vi_view_rows(state->workspace, 0, state->set->evaluator.rows);
  vi_copy_matrix(vi_as_column(point->value, values.rows), values);
  vi_compute_whitened_residuals(state->set, values, vi_as_column(residuals, state->set->whitening.rows));
}

/* Fills the weighted residual of the data's and the prior's rows, and returns the objective. */
static double evaluate_objective(const optimiser *state, const vi_tangent *point, vi_matrix residual) {
  const vi_model *model = &state->linear->model;
  const size_t row_count = state->set->whitening.rows;
  compute_data_residuals(state, point, residual.values);
  for (size_t i = 0; i < row_count; i++)
    residual.values[i] *= state->sqrt_weight[i];
  const vi_matrix deviation = vi_view_rows(state->workspace, 0, get_unknown_count(state));
  for (size_t j = 0; j < deviation.rows; j++) {
    const double prior_mean = model->prior_mean ? model->prior_mean[j] : 0;
    deviation.values[j] = sqrt(state->eta) * (prior_mean - point->x[j]);
  }
  if (residual.rows > row_count)
    vi_apply_csr(&model->prior.matrix, deviation,
                 vi_view_rows(residual, row_count, residual.rows - row_count));
  return vi_sum_squares(residual) -
         2 * state->eta *
             vi_compute_log_prior_remainder(&state->linear->linearisation.prior_approximation, point->x,
                                            nullptr);
}

/* Sets the row weights, and returns the Cauchy log likelihood. */
static double update_row_weights(const optimiser *state) {
  const size_t row_count = state->set->whitening.rows;
  double *residuals = state->sqrt_weight; /* Each is overwritten by its weight. */
  double *magnitudes = state->workspace.values;
  compute_data_residuals(state, &state->current, residuals);
  for (size_t i = 0; i < row_count; i++)
    magnitudes[i] = fabs(residuals[i]);
  /* The median of the residuals that remain after one for each unknown has been fitted exactly. */
  const size_t median_rank = vi_min((row_count + get_unknown_count(state)) / 2, row_count - 1);
  const double scale =
      fmax(CAUCHY_SCALE * vi_select_order_statistic(magnitudes, row_count, median_rank), 1e-100);
  double log_likelihood = 0;
  for (size_t i = 0; i < row_count; i++) {
    const double cauchy_weight = 1 / (1 + vi_square(residuals[i] / scale));
    const double fixed_weight = state->options.weights ? state->options.weights[i] : 1;
    log_likelihood += log(cauchy_weight / scale);
    state->sqrt_weight[i] = sqrt(state->options.is_robust ? cauchy_weight : fixed_weight);
  }
  return log_likelihood;
}

/* Sets eta to the method's choice for the linearised problem with white Gaussian noise. While the mean
 * squared residual exceeds that noise variance, eta is increased by their ratio. */
static vi_status update_eta(vi_context *cx, optimiser *state, double mean_squared_residual) {
  VI_SCRATCH(scratch);
  vi_model model = state->linear->model;
  vi_settings settings = *state->set->settings;
  vi_choose_family(&settings, VI_NOISE_GAUSSIAN);
  settings.correlation = VI_CORRELATION_NONE;
  if (vi_get_method(&settings)->sites) {
    settings.method = VI_REFINED;
    settings.start_eta = NAN;
  }
  if (model.prior.ops)
    settings.lambda = settings.eta = NAN;
  model.prior.ops = nullptr;
  model.bounds = (vi_bounds){};
  model.groups = (vi_noise_groups){1};
  settings.finish_seconds = 0;
  vi_solution solution;
  const vi_status status = vi_solve_linearised(cx, &scratch, state->linear, &model, &settings, &solution);
  if (status != VI_OK) /* Far from the minimum, the linearised problem may not determine eta. */
    return status == VI_ERROR_INPUT || status == VI_ERROR_NUMERIC ? VI_OK : status;
  const vi_posterior *posterior = &solution.fit.posterior;
  double mean_log_eta = 0;
  for (size_t g = 0; g < posterior->component_count; g++)
    mean_log_eta += posterior->mixture_weight[g] * log(posterior->eta[g]);
  state->eta = exp(mean_log_eta);
  if (isnan(settings.eta) && isnan(settings.sigma) && !settings.trust_sigma)
    state->eta *= fmax(1, mean_squared_residual / vi_square(solution.fit.sigma));
  return VI_OK;
}

static vi_status build_subproblem(vi_context *cx, vi_pool *pool, optimiser *state,
                                  vi_least_squares_result *result) {
  const size_t row_count = state->set->whitening.rows;
  const size_t size = get_unknown_count(state);
  VI_TRY(vi_linearise(cx, pool, state->set, &state->current, &state->linear));
  const vi_prior *prior = &state->linear->model.prior;
  const size_t prior_rows = prior->penalty.rank ? prior->matrix.rows : 0;
  state->design = vi_allocate_matrix(pool, row_count + prior_rows, size);
  state->residual = vi_allocate_matrix(pool, state->design.rows, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  result->cauchy_log_likelihood = update_row_weights(state);
  if (prior->penalty.rank) {
    double *residuals = state->residual.values;
    compute_data_residuals(state, &state->current, residuals);
    VI_TRY(update_eta(cx, state, vi_dot(residuals, residuals, row_count) / (double)row_count));
    const vi_matrix scaled_identity = state->damped_r_factor; /* It is free until the next solve. */
    vi_set_identity(scaled_identity);
    vi_scale_matrix(scaled_identity, sqrt(state->eta));
    vi_apply_csr(&prior->matrix, scaled_identity, vi_view_rows(state->design, row_count, prior_rows));
  }
  result->objective = evaluate_objective(state, &state->current, state->residual);
  vi_whiten(&state->set->whitening, state->current.jacobian, 0, vi_view_rows(state->design, 0, row_count));
  for (size_t j = 0; j < size; j++)
    for (size_t i = 0; i < row_count; i++)
      VI_AT(state->design, i, j) *= state->sqrt_weight[i];
  return VI_OK;
}

/* Scales the columns, zeroes those of unknowns at active bounds, and computes the QR factorisation. */
static vi_status factorise_design(vi_context *cx, optimiser *state) {
  VI_SCRATCH(scratch);
  const vi_bounds *bounds = state->options.bounds;
  if (count_projected(state) > 0)
    VI_TRY(vi_project_jacobian(cx, state->options.projector, state->current.x, state->design));
  for (size_t j = 0; j < get_unknown_count(state); j++) {
    const vi_matrix column = vi_view_columns(state->design, j, 1);
    const double descent = vi_dot(column.values, state->residual.values, column.rows);
    const double *facing_bound = descent > 0 ? bounds->high : bounds->low;
    state->column_scale[j] = fmax(state->column_scale[j], sqrt(vi_sum_squares(column)));
    state->is_fixed[j] =
        state->column_scale[j] == 0 || (bounds->low && state->current.x[j] == facing_bound[j]);
    vi_scale_matrix(column, state->is_fixed[j] ? 0 : 1 / state->column_scale[j]);
  }
  const vi_matrix copy = vi_clone_matrix(&scratch, state->design);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_fill_matrix(state->r_factor, 0);
  return vi_append_qr_rows(cx, state->r_factor, copy, (vi_matrix){}, (vi_matrix){});
}

/* step = (J'J + damping I)^-1 J' rhs, in scaled unknowns. */
static vi_status solve_damped(vi_context *cx, const optimiser *state, double damping, vi_matrix rhs,
                              vi_matrix step) {
  VI_SCRATCH(scratch);
  const vi_matrix ridge = vi_allocate_matrix(&scratch, step.rows, step.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_set_identity(ridge);
  vi_scale_matrix(ridge, sqrt(damping));
  vi_copy_matrix(state->r_factor, state->damped_r_factor);
  VI_TRY(vi_append_qr_rows(cx, state->damped_r_factor, ridge, (vi_matrix){}, (vi_matrix){}));
  vi_gemm(1, vi_view_transpose(vi_view_rows(state->design, 0, rhs.rows)), rhs, 0, step);
  vi_solve_triangular(vi_view_transpose(state->damped_r_factor), true, step);
  vi_solve_triangular(state->damped_r_factor, false, step);
  return VI_OK;
}

/* Evaluates the trial point current + step_length * step. `objective` is NaN if the model fails there. */
static vi_status evaluate_trial(vi_context *cx, const optimiser *state, const double *step,
                                double step_length, vi_matrix residual, double *objective) {
  for (size_t j = 0; j < get_unknown_count(state); j++) {
    const double change = state->is_fixed[j] ? 0 : step_length * step[j] / state->column_scale[j];
    state->trial.x[j] = vi_clip_to_bounds(state->options.bounds, j, state->current.x[j] + change);
  }
  if (count_projected(state) > 0)
    VI_TRY(vi_project_linear_unknowns(cx, state->options.projector, state->trial.x, &(double){}));
  bool is_finite;
  VI_TRY(update_value(cx, state->set, &state->trial, &is_finite));
  *objective = is_finite ? evaluate_objective(state, &state->trial, residual) : NAN;
  return VI_OK;
}

/* Adds a / 2 to the step, and returns 2 |a| / |v| in `ratio`. A very small step is left unchanged, because
 * rounding dominates its second difference. */
static vi_status add_geodesic_acceleration(vi_context *cx, const optimiser *state, vi_matrix step,
                                           vi_matrix acceleration, vi_matrix work, double *ratio) {
  double objective;
  VI_TRY(evaluate_trial(cx, state, step.values, DIFFERENCE_STEP, work, &objective));
  *ratio = isnan(objective) ? INFINITY : 0;
  const vi_matrix displacement = acceleration; /* It shares storage until the solve. */
  for (size_t j = 0; j < step.rows; j++)
    displacement.values[j] = (state->trial.x[j] - state->current.x[j]) * state->column_scale[j];
  vi_axpy(-1, state->residual, work);
  const double squared_change = vi_sum_squares(work);
  vi_gemm(1, state->design, displacement, 1, work);
  if (isnan(objective) || squared_change < 1e-6 * vi_sum_squares(state->residual) / (double)work.rows)
    return VI_OK;
  VI_TRY(solve_damped(cx, state, state->damping, work, acceleration));
  const double squared_length = DIFFERENCE_STEP * DIFFERENCE_STEP;
  *ratio = 4 / squared_length * sqrt(vi_sum_squares(acceleration) / vi_sum_squares(step));
  vi_axpy(1 / squared_length, acceleration, step);
  return VI_OK;
}

/* Returns the reduction of the objective that the linear model predicts. */
static double predict_reduction(const optimiser *state, vi_matrix step, vi_matrix work) {
  vi_gemm(1, state->design, step, 0, work);
  return 2 * vi_dot(work.values, state->residual.values, work.rows) - vi_sum_squares(work);
}

/* Moves to the trial point, with Nielsen's update of the damping. */
static void accept_trial(optimiser *state, double reduction, double predicted_reduction, double step_norm,
                         double min_reduction) {
  const double factor = fmax(0.2, 1 - pow(2 * reduction / predicted_reduction - 1, 3));
  state->damping = fmax(state->damping * factor, MIN_DAMPING);
  state->trust_radius = fmax(state->trust_radius, 3 * step_norm);
  state->stall_count = reduction < min_reduction ? state->stall_count + 1 : 0;
  vi_copy_tangent(&state->trial, &state->current);
}

/* Increases the damping until a step reduces the objective. */
static vi_status take_step(vi_context *cx, optimiser *state, vi_least_squares_result *result,
                           bool *is_accepted) {
  VI_SCRATCH(scratch);
  const vi_matrix step = vi_allocate_matrix(&scratch, get_unknown_count(state), 1);
  const vi_matrix acceleration = vi_allocate_matrix(&scratch, step.rows, 1);
  const vi_matrix work = vi_allocate_matrix(&scratch, state->design.rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(solve_damped(cx, state, MIN_DAMPING, state->residual, step));
  const double variance = vi_sum_squares(state->residual) / (double)state->set->whitening.rows;
  const double min_reduction = state->options.tolerance * variance;
  const double max_reduction = predict_reduction(state, step, work);
  /* A simulator's derivatives are often too inaccurate to achieve the predicted reduction. */
  const bool has_stalled = state->stall_count >= 2 && state->options.tolerance >= 1;
  result->converged = !(max_reduction > min_reduction) || has_stalled;
  double damping_growth = 2;
  while (!result->converged && state->damping < MAX_DAMPING && state->stall_count < MAX_STALLED_STEPS) {
    VI_TRY(solve_damped(cx, state, state->damping, state->residual, step));
    const double predicted_reduction = predict_reduction(state, step, work);
    const double step_norm = sqrt(vi_sum_squares(step));
    if (step_norm > state->trust_radius) {
      state->damping *= 2;
      damping_growth = 2;
      continue;
    }
    double acceleration_ratio, objective = NAN;
    VI_TRY(add_geodesic_acceleration(cx, state, step, acceleration, work, &acceleration_ratio));
    if (acceleration_ratio < MAX_ACCELERATION_RATIO)
      VI_TRY(evaluate_trial(cx, state, step.values, 1, work, &objective));
    vi_copy_matrix(vi_as_column(state->current.steps, step.rows),
                   vi_as_column(state->trial.steps, step.rows));
    if (objective < result->objective)
      VI_TRY(vi_update_jacobian(cx, state->set, &state->trial, is_accepted));
    if (*is_accepted) {
      accept_trial(state, result->objective - objective, predicted_reduction, step_norm, min_reduction);
      return VI_OK;
    }
    state->damping *= damping_growth;
    damping_growth *= 1.5;
  }
  /* No step reduces the objective. That is convergence if the remaining reduction is negligible. */
  if (max_reduction < 1e-3 * variance + state->set->rounding_misfit)
    result->converged = true;
  return VI_OK;
}

/* The first step is limited to the scaled norm of x, unless x is zero. */
static double compute_initial_radius(const optimiser *state) {
  double square_sum = 0;
  for (size_t j = 0; j < get_unknown_count(state); j++)
    square_sum += vi_square(state->current.x[j] * state->column_scale[j]);
  return square_sum > 0 ? fmax(sqrt(square_sum), 1e-3 * sqrt(vi_sum_squares(state->residual))) : INFINITY;
}

vi_status vi_run_levenberg_marquardt(vi_context *cx, const vi_nonlinear_data_set *set,
                                     vi_least_squares_options options, const vi_tangent *tangent,
                                     vi_least_squares_result *result) {
  VI_SCRATCH(scratch);
  const size_t size = tangent->jacobian.cols;
  optimiser state = {.set = set,
                     .options = options,
                     .current = *tangent,
                     .damping = 1e-2,
                     .sqrt_weight = vi_allocate_doubles(&scratch, set->whitening.rows),
                     .column_scale = VI_NEW(&scratch, double, size),
                     .is_fixed = VI_NEW(&scratch, bool, size),
                     .r_factor = vi_allocate_matrix(&scratch, size, size),
                     .damped_r_factor = vi_allocate_matrix(&scratch, size, size),
                     .workspace = vi_allocate_matrix(&scratch, vi_max(set->evaluator.rows, size), 1)};
  VI_TRY(vi_create_tangent(cx, &scratch, &set->evaluator, &state.trial));
  *result = (vi_least_squares_result){};
  for (;; result->step_count++) {
    VI_SCRATCH(step_pool);
    VI_TRY(vi_report_progress(cx, "fitting the model", 0));
    VI_TRY(build_subproblem(cx, &step_pool, &state, result));
    VI_TRY(factorise_design(cx, &state));
    if (result->step_count == 0)
      state.trust_radius = compute_initial_radius(&state);
    bool is_accepted = false;
    if (result->step_count < options.max_steps)
      VI_TRY(take_step(cx, &state, result, &is_accepted));
    if (!is_accepted)
      return VI_OK;
  }
}
