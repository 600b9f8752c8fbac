/* The first stage is a Gauss-Newton method for white Gaussian noise and the quadratic form of the prior. Each
 * step estimates eta in a Krylov subspace, but lowers it only gradually, so that early steps are smooth and
 * cheap.
 *
 * The second stage solves the linearised problem with the user's noise, prior and bounds, and linearises
 * again at its mean if necessary. If the informative subspace is small, a low-rank Jacobian from it serves
 * these solves, which then cost no runs of the model. */
#include "driver/nonlinear/matrix_free.h"

#include "driver/nonlinear/data_subspace.h"
#include "model/nonlinear/jacobian_operator.h"

static constexpr int MAX_GAUSS_NEWTON_STEPS = 40;
static constexpr int MAX_LINEAR_SOLVES = 10;
static constexpr int MAX_HALVINGS = 12;

/* The first step has this rank beyond the prior's null space. Each later one divides eta by at most this
 * factor. */
static constexpr size_t INITIAL_RANK = 4;
static constexpr double MAX_ETA_REDUCTION = 30;

/* A linearisation is accurate at a mean if its squared remainder there is below this many noise variances for
 * each degree of freedom. That bounds the root-mean-square error of the informed directions by 0.3 sd. */
static constexpr double MAX_REMAINDER_PER_DOF = 0.1;

/* The signal-to-noise variance ratio below which directions are left out of a step, and of the error bars. */
static constexpr double MIN_STEP_SIGNAL = 1;
static constexpr double MIN_COMPRESSED_SIGNAL = 0.05;

/* A solution that uses more than this fraction of the subspace's rank may need directions outside it. */
static constexpr double MAX_DOF_FRACTION = 0.8;

typedef struct {
  const vi_nonlinear_data_set *set;
  vi_prior_covariance covariance;
  vi_matrix x, value;             /* the linearisation point */
  vi_matrix trial_x, trial_value; /* the end of a step */
  vi_matrix step, rows, whitened;
  double eta;        /* NaN before the first step */
  bool is_assembled; /* forming the dense Jacobian takes fewer products than the subspace did */
} fit_state;

static vi_status evaluate_trial(vi_context *cx, const fit_state *state, double step_length, bool *is_finite) {
  const vi_evaluator *evaluator = &state->set->evaluator;
  for (size_t j = 0; j < state->x.rows; j++)
    state->trial_x.values[j] =
        vi_clip_to_bounds(evaluator->bounds, j, state->x.values[j] + step_length * state->step.values[j]);
  VI_TRY(vi_report_progress(cx, "fitting the model", 0));
  VI_TRY(vi_evaluate_model(cx, evaluator, state->trial_x, state->trial_value));
  *is_finite = !vi_has_evaluation_failed(evaluator, state->trial_value.values);
  return VI_OK;
}

static void accept_trial(const fit_state *state) {
  vi_copy_matrix(state->trial_x, state->x);
  vi_copy_matrix(state->trial_value, state->value);
}

static void subtract_prior_mean(const fit_state *state, vi_matrix x, vi_matrix deviation) {
  const double *prior_mean = state->set->model->prior_mean;
  vi_copy_matrix(x, deviation);
  if (prior_mean)
    vi_axpy(-1, vi_as_column(prior_mean, x.rows), deviation);
}

/* Linearises at x, and starts the subspace from d - K(x) + J (x - prior mean). */
static vi_status start_subspace(vi_context *cx, vi_pool *pool, const fit_state *state,
                                vi_data_subspace *subspace) {
  const vi_nonlinear_data_set *set = state->set;
  vi_operator jacobian;
  VI_TRY(vi_create_jacobian_operator(cx, pool, &set->evaluator, state->x.values, state->value.values,
                                     &jacobian));
  subtract_prior_mean(state, state->x, state->step);
  VI_TRY(vi_apply_operator(cx, &jacobian, state->step, state->rows));
  vi_scale_matrix(state->rows, -1);
  vi_axpy(1, state->value, state->rows);
  vi_compute_whitened_residuals(set, state->rows, state->whitened);
  return vi_create_data_subspace(cx, pool, set, &state->covariance, jacobian, state->whitened, subspace);
}

/* Gives the squared whitened norms of the model's change from x to the trial point, and of its remainder. */
static vi_status measure_step(vi_context *cx, const fit_state *state, const vi_operator *jacobian,
                              double *change, double *remainder) {
  VI_SCRATCH(scratch);
  const vi_matrix displacement = vi_clone_matrix(&scratch, state->trial_x);
  const vi_matrix difference = vi_clone_matrix(&scratch, state->trial_value);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_axpy(-1, state->x, displacement);
  vi_axpy(-1, state->value, difference);
  vi_whiten(&state->set->whitening, difference, 0, state->whitened);
  *change = vi_sum_squares(state->whitened);
  VI_TRY(vi_apply_operator(cx, jacobian, displacement, state->rows));
  vi_axpy(-1, state->rows, difference);
  vi_whiten(&state->set->whitening, difference, 0, state->whitened);
  *remainder = vi_sum_squares(state->whitened);
  return VI_OK;
}

/* ---- The Gauss-Newton stage ---- */

static vi_status evaluate_objective(vi_context *cx, const fit_state *state, vi_matrix x, vi_matrix value,
                                    double *objective) {
  VI_SCRATCH(scratch);
  const vi_operator *penalty = &state->covariance.penalty;
  const vi_matrix deviation = vi_allocate_matrix(&scratch, x.rows, 1);
  const vi_matrix differences = vi_allocate_matrix(&scratch, penalty->rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  subtract_prior_mean(state, x, deviation);
  VI_TRY(vi_apply_operator(cx, penalty, deviation, differences));
  vi_copy_matrix(value, state->rows);
  vi_compute_whitened_residuals(state->set, state->rows, state->whitened);
  *objective = vi_sum_squares(state->whitened) + state->eta * vi_sum_squares(differences);
  return VI_OK;
}

/* Grows the subspace until it suffices for its own estimate of eta. `is_final` is false if eta was limited.
 */
static vi_status choose_eta(vi_context *cx, fit_state *state, vi_data_subspace *subspace, double *sigma,
                            bool *is_final) {
  const vi_model *model = state->set->model;
  const double fixed_eta = model->prior.ops ? NAN : state->set->settings->eta;
  double min_eta = state->eta / MAX_ETA_REDUCTION;
  if (isnan(state->eta)) {
    const size_t rank =
        INITIAL_RANK +
        vi_min(state->x.rows - vi_min(model->prior.penalty.rank, state->x.rows), 2 * INITIAL_RANK);
    while (subspace->basis.cols < rank && !vi_is_subspace_full(subspace))
      VI_TRY(vi_extend_subspace(cx, subspace));
    min_eta = subspace->basis.cols > 0 ? 10 * subspace->diagonal[subspace->basis.cols - 1] : 1;
  }
  for (;;) {
    const double estimate = vi_estimate_subspace_eta(subspace, min_eta, sigma);
    state->eta = isnan(fixed_eta) ? estimate : fmax(fixed_eta, min_eta);
    *is_final = state->eta > 1.2 * min_eta || state->eta == fixed_eta;
    if (vi_is_subspace_sufficient(subspace, MIN_STEP_SIGNAL * state->eta) || vi_is_subspace_full(subspace))
      return VI_OK;
    VI_TRY(vi_extend_subspace(cx, subspace));
  }
}

static vi_status take_gauss_newton_step(vi_context *cx, fit_state *state, bool *is_done) {
  VI_SCRATCH(scratch);
  vi_data_subspace subspace;
  double sigma, objective, trial_objective = INFINITY;
  bool is_final;
  VI_TRY(start_subspace(cx, &scratch, state, &subspace));
  VI_TRY(choose_eta(cx, state, &subspace, &sigma, &is_final));
  VI_TRY(vi_solve_in_subspace(cx, &subspace, state->eta, state->trial_x));
  subtract_prior_mean(state, state->x, state->step);
  vi_scale_matrix(state->step, -1);
  vi_axpy(1, state->trial_x, state->step);
  VI_TRY(evaluate_objective(cx, state, state->x, state->value, &objective));
  int halving = 0;
  for (; halving < MAX_HALVINGS && !(trial_objective < objective); halving++) {
    bool is_finite;
    VI_TRY(evaluate_trial(cx, state, ldexp(1, -halving), &is_finite));
    if (is_finite)
      VI_TRY(evaluate_objective(cx, state, state->trial_x, state->trial_value, &trial_objective));
  }
  *is_done = is_final;
  if (!(trial_objective < objective))
    return VI_OK;
  /* The second stage linearises again, and its step is much shorter than this one. */
  const double rank = (double)subspace.basis.cols;
  double change, remainder;
  VI_TRY(measure_step(cx, state, &subspace.jacobian, &change, &remainder));
  *is_done = is_final &&
             (halving == 1 ? remainder < rank * sigma * sigma : objective - trial_objective < sigma * sigma);
  const size_t assembly_cost = vi_min(state->value.rows, state->x.rows);
  state->is_assembled = !state->set->model->system && 2 * subspace.basis.cols > assembly_cost;
  *is_done = *is_done || (state->is_assembled && halving == 1);
  if (halving > 1 && !is_final) /* Eta stays where it is until the steps are full again. */
    state->eta *= MAX_ETA_REDUCTION;
  accept_trial(state);
  return VI_OK;
}

/* ---- The second stage ---- */

/* A sparse Jacobian is cheap, and is never compressed. `rank` is that of a compressed one, or else 0. */
static vi_status choose_operator(vi_context *cx, vi_pool *pool, const fit_state *state, vi_operator *jacobian,
                                 size_t *rank) {
  VI_SCRATCH(owner);
  vi_pool *subspace_pool = vi_create_pool(&owner);
  VI_TRY(vi_check_allocation(cx, &owner));
  vi_data_subspace subspace = {};
  const double threshold = MIN_COMPRESSED_SIGNAL * state->eta;
  const vi_evaluator *evaluator = &state->set->evaluator;
  const bool may_compress = evaluator->forward.jvp && !state->is_assembled;
  if (may_compress)
    VI_TRY(start_subspace(cx, subspace_pool, state, &subspace));
  while (may_compress && !vi_is_subspace_sufficient(&subspace, threshold) && !vi_is_subspace_full(&subspace))
    VI_TRY(vi_extend_subspace(cx, &subspace));
  *rank = 0;
  if (!may_compress || !vi_is_subspace_sufficient(&subspace, threshold))
    return vi_create_jacobian_operator(cx, pool, evaluator, state->x.values, state->value.values, jacobian);
  *rank = subspace.basis.cols;
  vi_retain_pool(pool, subspace_pool);
  VI_TRY(vi_check_allocation(cx, pool));
  return vi_compress_jacobian(cx, &subspace, jacobian);
}

static vi_status linearise(vi_context *cx, vi_pool *owner, const fit_state *state,
                           vi_linearised_problem **linear, vi_operator *jacobian, size_t *rank) {
  const vi_nonlinear_data_set *set = state->set;
  vi_pool *pool = vi_create_pool(owner);
  vi_implicit_system *system = VI_NEW(pool, vi_implicit_system, 1);
  const vi_matrix offset = vi_allocate_matrix(pool, set->evaluator.rows, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(choose_operator(cx, pool, state, jacobian, rank));
  VI_TRY(vi_apply_operator(cx, jacobian, state->x, offset));
  vi_scale_matrix(offset, -1);
  vi_axpy(1, state->value, offset);
  VI_TRY(vi_create_linearised_problem(cx, pool, set, offset.values, linear));
  if (!set->model->system)
    return vi_assemble_operator(cx, pool, jacobian, &(*linear)->model.matrix);
  *system = *set->model->system;
  system->operators[VI_DATA_ROWS] = *jacobian;
  (*linear)->model.system = system;
  return VI_OK;
}

/* Moves towards the solution's mean, as far as the remainder stays below half the change in the model. */
static vi_status move_to_mean(vi_context *cx, const fit_state *state, const vi_operator *jacobian,
                              const vi_solution *solution, bool *converged) {
  const double variance = vi_square(solution->fit.sigma);
  VI_TRY(vi_compute_unknown_moments(cx, solution, state->step.values, state->trial_x.values));
  vi_axpy(-1, state->x, state->step);
  *converged = false;
  for (int halving = 0; halving < MAX_HALVINGS; halving++) {
    bool is_finite;
    double change = 0, remainder = INFINITY;
    VI_TRY(evaluate_trial(cx, state, ldexp(1, -halving), &is_finite));
    if (is_finite)
      VI_TRY(measure_step(cx, state, jacobian, &change, &remainder));
    const double tolerance =
        variance * fmax(MAX_REMAINDER_PER_DOF * solution->fit.dof, 1) + state->set->rounding_misfit;
    *converged = halving == 0 && remainder < tolerance;
    if (remainder < change / 4 + tolerance) {
      accept_trial(state);
      break;
    }
  }
  return VI_OK;
}

static vi_status iterate_linear_solves(vi_context *cx, vi_pool *owner, fit_state *state,
                                       vi_linearised_problem **linear, vi_solution *solution,
                                       bool *converged) {
  vi_settings settings = *state->set->settings;
  settings.finish_seconds = 0;
  for (int iteration = 1;; iteration++) {
    VI_SCRATCH(iteration_pool);
    vi_operator jacobian;
    size_t rank;
    VI_TRY(linearise(cx, &iteration_pool, state, linear, &jacobian, &rank));
    VI_TRY(vi_solve_linearised(cx, &iteration_pool, *linear, &(*linear)->model, &settings, solution));
    VI_TRY(move_to_mean(cx, state, &jacobian, solution, converged));
    const bool is_truncated = rank > 0 && rank < vi_min(state->whitened.rows, state->x.rows);
    if (is_truncated && solution->fit.dof > MAX_DOF_FRACTION * (double)rank) {
      state->eta /= MAX_ETA_REDUCTION;
      *converged = false;
    }
    if (iteration == VI_NOISE_SELECTION_LINEARISATIONS)
      vi_fix_noise_model(solution, &settings);
    if (!*converged && iteration < fmin(MAX_LINEAR_SOLVES, settings.max_iter))
      continue;
    solution->needs_dense = false;
    vi_append_warning(solution->pool, &solution->reasons,
                      "the error bars are those of the model linearised at the mean");
    if (rank > 0)
      vi_append_warning(solution->pool, &solution->reasons,
                        "the Jacobian was compressed to the %zu directions that the data inform", rank);
    vi_retain_pool(solution->pool, (*linear)->model.pool);
    vi_retain_pool(owner, solution->pool);
    VI_TRY(vi_check_allocation(cx, solution->pool));
    return vi_check_allocation(cx, owner);
  }
}

static vi_status evaluate_start(vi_context *cx, const fit_state *state) {
  VI_SCRATCH(scratch);
  const vi_evaluator *evaluator = &state->set->evaluator;
  vi_operator jacobian;
  VI_TRY(vi_evaluate_model(cx, evaluator, state->x, state->value));
  if (vi_has_evaluation_failed(evaluator, state->value.values))
    return VI_INPUT_ERROR(
        cx, "at the start, the model fails or gives a value that is not finite; start elsewhere");
  VI_TRY(
      vi_create_jacobian_operator(cx, &scratch, evaluator, state->x.values, state->value.values, &jacobian));
  return vi_verify_jacobian_operator(cx, evaluator, state->x.values, state->value.values, &jacobian);
}

bool vi_is_matrix_free(const vi_nonlinear_data_set *set) {
  const vi_model *model = set->model;
  return model->system || (vi_has_jacobian_operator(&set->evaluator.forward) && !vi_is_parametric(set) &&
                           model->matrix.cols > VI_MAX_CORRECTED_UNKNOWNS &&
                           set->settings->method != VI_MCMC && !model->covariance.values);
}

vi_status vi_fit_matrix_free(vi_context *cx, vi_pool *owner, const vi_nonlinear_data_set *set,
                             vi_linearised_problem **linear, vi_solution *solution, bool *converged) {
  VI_SCRATCH(scratch);
  const size_t size = set->evaluator.forward.unknown_count;
  const size_t rows = set->evaluator.rows;
  fit_state state = {.set = set,
                     .x = vi_clone_matrix(&scratch, vi_as_column(set->model->nonlinear->start, size)),
                     .value = vi_allocate_matrix(&scratch, rows, 1),
                     .trial_x = vi_allocate_matrix(&scratch, size, 1),
                     .trial_value = vi_allocate_matrix(&scratch, rows, 1),
                     .step = vi_allocate_matrix(&scratch, size, 1),
                     .rows = vi_allocate_matrix(&scratch, rows, 1),
                     .whitened = vi_allocate_matrix(&scratch, set->whitening.rows, 1),
                     .eta = NAN};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(evaluate_start(cx, &state));
  VI_TRY(vi_create_prior_covariance(cx, &scratch, set->model, &state.covariance));
  bool is_done = false;
  for (int step = 0; !is_done && step < fmin(MAX_GAUSS_NEWTON_STEPS, set->settings->max_iter); step++)
    VI_TRY(take_gauss_newton_step(cx, &state, &is_done));
  return iterate_linear_solves(cx, owner, &state, linear, solution, converged);
}
