/* The noise takes safeguarded Newton steps, one coordinate at a time, with its latent variables optimised
 * out: their conjugate updates converge very slowly. A weight of the prior takes the Fellner-Schall (MacKay)
 * step,
 *
 *   lambda *= dof / energy,   dof = rank - lambda trace(L C L'),   energy = lambda |L mean|^2. */
#include "infer/hyperparameter_steps.h"

#include "infer/site_updates.h"

static constexpr double DIFFERENCE_STEP = 1e-3;

/* A reported curvature needs a longer step: the tabulated skew-t density has errors of 1e-7 in each row. */
static constexpr double CURVATURE_STEP = 0.03;

static vi_status compute_rewhitened_integral(vi_context *cx, const vi_approximation *q, const vi_theta *theta,
                                             double *log_integral) {
  VI_SCRATCH(scratch);
  vi_approximation *moved;
  bool is_positive_definite;
  VI_TRY(vi_warm_start(cx, &scratch, q->model, q, theta, &moved));
  VI_TRY(vi_solve_approximation(cx, moved, false, &is_positive_definite));
  *log_integral = is_positive_definite ? vi_compute_dense_log_integral(vi_get_dense(moved)) : -INFINITY;
  return VI_OK;
}

vi_status vi_evaluate_objective(vi_context *cx, const vi_approximation *q, vi_effect effect,
                                const vi_theta *theta, vi_parameters *trial, double *objective) {
  VI_TRY(vi_set_parameters(cx, q->model, theta, trial));
  *objective = 0;
  if (effect == VI_NOISE_WHITENING)
    VI_TRY(compute_rewhitened_integral(cx, q, theta, objective));
  const bool changes_likelihood = effect == VI_NOISE_SHAPE || effect == VI_NOISE_SCALE;
  if (changes_likelihood)
    *objective += vi_score_block(cx, q, VI_DATA_ROWS, trial);
  if (effect == VI_PRIOR_WEIGHT || (changes_likelihood && vi_is_lambda_tied(&q->model->noise)))
    *objective += vi_score_prior(cx, q, trial);
  *objective += vi_compute_log_hyperprior(&q->model->hyperparameters, &trial->values);
  return VI_OK;
}

static vi_status evaluate_coordinate(vi_context *cx, const vi_approximation *q, size_t coordinate,
                                     double position, vi_parameters *trial, double *objective) {
  vi_theta theta = q->parameters.theta;
  theta.at[coordinate] = position;
  const vi_effect effect = vi_get_free(&q->model->hyperparameters, coordinate)->effect;
  return vi_evaluate_objective(cx, q, effect, &theta, trial, objective);
}

typedef struct {
  double value, slope, curvature;
} local_quadratic;

static vi_status differentiate_coordinate(vi_context *cx, const vi_approximation *q, size_t coordinate,
                                          double step, vi_parameters *trial, local_quadratic *quadratic) {
  const double position = q->parameters.theta.at[coordinate];
  double centre, above, below;
  *trial = q->parameters;
  VI_TRY(evaluate_coordinate(cx, q, coordinate, position, trial, &centre));
  VI_TRY(evaluate_coordinate(cx, q, coordinate, position + step, trial, &above));
  VI_TRY(evaluate_coordinate(cx, q, coordinate, position - step, trial, &below));
  *quadratic = (local_quadratic){.value = centre,
                                 .slope = (above - below) / (2 * step),
                                 .curvature = (2 * centre - above - below) / vi_square(step)};
  return VI_OK;
}

vi_status vi_estimate_curvature(vi_context *cx, const vi_approximation *q, size_t coordinate,
                                double *curvature) {
  vi_parameters trial;
  local_quadratic quadratic;
  VI_TRY(differentiate_coordinate(cx, q, coordinate, CURVATURE_STEP, &trial, &quadratic));
  *curvature = quadratic.curvature;
  return VI_OK;
}

/* A coordinate that lies outside its limits may stay there. */
static double clamp_coordinate(const vi_approximation *q, size_t coordinate, double position) {
  const double current = q->parameters.theta.at[coordinate];
  vi_theta low, high;
  vi_get_theta_limits(q->model, &q->parameters.values, &low, &high);
  return fmin(fmax(position, fmin(low.at[coordinate], current)), fmax(high.at[coordinate], current));
}

static vi_status move_coordinate(vi_context *cx, vi_approximation *q, size_t coordinate, double position) {
  vi_theta theta = q->parameters.theta;
  theta.at[coordinate] = position;
  return vi_set_theta(cx, q, &theta);
}

/* The step is at most 1, and is shortened until the objective rises. */
static vi_status take_newton_step(vi_context *cx, vi_approximation *q, size_t coordinate) {
  vi_parameters trial;
  local_quadratic quadratic;
  VI_TRY(differentiate_coordinate(cx, q, coordinate, DIFFERENCE_STEP, &trial, &quadratic));
  double step = quadratic.slope / fmax(quadratic.curvature, fabs(quadratic.slope));
  for (int attempt = 0; attempt < 4 && isfinite(step); attempt++) {
    const double position = clamp_coordinate(q, coordinate, q->parameters.theta.at[coordinate] + step);
    double objective;
    VI_TRY(evaluate_coordinate(cx, q, coordinate, position, &trial, &objective));
    if (objective > quadratic.value) {
      q->parameters = trial;
      return vi_set_theta(cx, q, &trial.theta);
    }
    step /= 3;
  }
  return VI_OK;
}

/* The part of the prior's rank that belongs to one weight is twice the log normaliser's slope in it. */
static vi_status compute_weight_rank(vi_context *cx, const vi_approximation *q, size_t weight, double *rank) {
  const vi_prior *prior = q->model->noise.hyper.prior;
  vi_hyperparameter_values values = q->parameters.values;
  double above, below;
  values.weights[weight] *= exp(DIFFERENCE_STEP);
  VI_TRY(prior->ops->compute_log_normaliser(cx, prior, &values, &above));
  values.weights[weight] *= exp(-2 * DIFFERENCE_STEP);
  VI_TRY(prior->ops->compute_log_normaliser(cx, prior, &values, &below));
  *rank = (above - below) / DIFFERENCE_STEP;
  return VI_OK;
}

static double sum_site_energy(const vi_context *cx, vi_site_arrays sites, size_t row_count) {
  double energy = 0;
  for (size_t i = 0; i < row_count; i++)
    energy += sites.residual[i] * (sites.precision[i] * sites.residual[i] - sites.shift[i]);
  vi_allreduce_sum(cx, &energy, 1);
  return energy;
}

vi_status vi_compute_weight_equation(vi_context *cx, const vi_approximation *q, size_t weight,
                                     vi_weight_equation *equation) {
  const vi_noise *noise = &q->model->noise;
  const vi_prior *prior = noise->hyper.prior;
  const vi_site_block block = q->problem->blocks[VI_PRIOR_ROWS];
  const double lambda =
      vi_read_slot(&q->parameters.values, vi_get_free(&q->model->hyperparameters, weight)->slot);
  *equation = (vi_weight_equation){.dof = q->problem->penalised_dof,
                                   .energy = lambda * q->problem->penalty,
                                   .scale = vi_get_precision_exponent(&noise->hyper) / 2};
  if (vi_has_several_weights(prior)) {
    const size_t first = weight == 0 ? 0 : prior->ops->get_row_end(prior, weight - 1);
    const size_t row_count = prior->ops->get_row_end(prior, weight) - first;
    const vi_site_arrays sites = vi_offset_sites(block.sites, first);
    VI_TRY(compute_weight_rank(cx, q, weight, &equation->dof));
    equation->dof -= vi_dot(sites.precision, sites.variance, row_count);
    equation->energy = sum_site_energy(cx, sites, row_count);
  } else if (prior) {
    equation->energy = sum_site_energy(cx, block.sites, block.row_count);
  }
  equation->dof += noise->extra_lambda_power / equation->scale;
  equation->energy += noise->hyper.lambda_prior.rate * lambda / equation->scale;
  return VI_OK;
}

/* One of several weights can lose all its degrees of freedom to the others, where the ratio is noise. Adding
 * to both of its terms keeps the fixed point. Steps from sampled variances shrink as they are averaged. */
static vi_status take_fellner_schall_steps(vi_context *cx, vi_approximation *q, size_t weight_count) {
  const vi_weighted_problem *problem = q->problem;
  const double regulariser = weight_count > 1 ? 0.5 : 0;
  const double gain = problem->probe_count ? 6 / fmax(problem->stationary_sweeps, 6) : 1;
  vi_theta theta = q->parameters.theta;
  for (size_t k = 0; k < weight_count; k++) {
    vi_weight_equation equation;
    VI_TRY(vi_compute_weight_equation(cx, q, k, &equation));
    q->weight_dof[k] = fmax(equation.dof, 0);
    q->has_no_signal =
        weight_count == 1 && problem->penalised_dof < VI_SITE_NO_SIGNAL_DOF && equation.dof > equation.energy;
    const double ratio = fmax(equation.dof + regulariser, 1e-9) / fmax(equation.energy + regulariser, 1e-9);
    const double step = gain * fmin(fmax(log(ratio), -1), 1) / (2 * equation.scale);
    if (!q->has_no_signal)
      theta.at[k] = clamp_coordinate(q, k, theta.at[k] + step);
  }
  return vi_set_theta(cx, q, &theta);
}

vi_status vi_step_hyperparameters(vi_context *cx, vi_approximation *q, bool steps_weights) {
  const vi_hyperparameter_list *list = &q->model->hyperparameters;
  const size_t weight_count = vi_count_free(list, VI_PRIOR_WEIGHT);
  for (size_t k = list->free_count; k-- > weight_count;)
    if (vi_get_free(list, k)->effect != VI_NOISE_WHITENING)
      VI_TRY(take_newton_step(cx, q, k));
  if (!steps_weights || weight_count == 0)
    return VI_OK;
  if (weight_count > 1 || !vi_has_capability(q->problem, VI_LOG_DETERMINANT))
    return take_fellner_schall_steps(cx, q, weight_count);
  return vi_has_block(q, VI_PRIOR_ROWS) ? take_newton_step(cx, q, 0) : VI_OK;
}

static double compute_collapsed_objective(const vi_approximation *q) {
  return vi_compute_dense_log_integral(vi_get_dense(q)) +
         vi_compute_log_hyperprior(&q->model->hyperparameters, &q->parameters.values);
}

/* If the Fellner-Schall step lowers the objective, the EM step, which cannot, replaces it. */
static vi_status step_ridge(vi_context *cx, vi_approximation *q, bool *is_positive_definite) {
  const vi_noise *noise = &q->model->noise;
  vi_weighted_problem *problem = q->problem;
  const double previous_objective = compute_collapsed_objective(q);
  const double shape = problem->ridge_rank / 2 + noise->extra_lambda_power;
  const double rate = problem->penalty / 2 + noise->hyper.lambda_prior.rate;
  const double fixed_point = log(fmax(shape - problem->ridge * problem->covariance_trace / 2, 1e-300) / rate);
  const double fast_position = clamp_coordinate(q, 0, fmin(fixed_point, log(problem->ridge) + 3));
  const double em_position = clamp_coordinate(q, 0, log(shape / (rate + problem->covariance_trace / 2)));
  VI_TRY(move_coordinate(cx, q, 0, fast_position));
  if (problem->ops->change_ridge(problem) && compute_collapsed_objective(q) >= previous_objective)
    return VI_OK;
  VI_TRY(move_coordinate(cx, q, 0, em_position));
  *is_positive_definite = problem->ops->change_ridge(problem);
  return VI_OK;
}

vi_status vi_solve_with_collapsed_steps(vi_context *cx, vi_approximation *q, bool *is_positive_definite) {
  const vi_hyperparameter_list *list = &q->model->hyperparameters;
  for (size_t k = 0; k < list->free_count; k++)
    if (vi_get_free(list, k)->effect == VI_NOISE_WHITENING)
      VI_TRY(take_newton_step(cx, q, k));
  VI_TRY(vi_solve_approximation(cx, q, false, is_positive_definite));
  if (*is_positive_definite && !vi_has_block(q, VI_PRIOR_ROWS) && vi_is_free(list, VI_SLOT(lambda)))
    VI_TRY(step_ridge(cx, q, is_positive_definite));
  return *is_positive_definite ? q->problem->ops->compute_variances(cx, q->problem) : VI_OK;
}
