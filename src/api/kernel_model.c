/* Gauss-Newton steps on non-negative least squares locate the parameters. The model's tangent there is fitted
 * under the prior, and again at the posterior mean until the tangent agrees with the model. */
#include "api/kernel_model.h"

#include "api/fit_results.h"
#include "base/factorisation.h"
#include <string.h>

static constexpr size_t ROW_BLOCK_SIZE = 384;
static constexpr int MAX_PILOT_ITERATIONS = 20;
static constexpr double PILOT_TOLERANCE = 0.3; /* on the log likelihood */
static constexpr double MAX_PILOT_STEP = 5;    /* in units of a parameter's scale */
static constexpr int MAX_LINEARISATIONS = 4;

/* A tangent is accepted if it differs from the model by this sum of squares, in units of the noise variance,
 * and if the scale of x is right to this fraction. */
static constexpr double MAX_REMAINDER = 2;
static constexpr double MAX_SCALE_ERROR = 0.01;

vi_status vi_create_kernel_setup(vi_context *cx, vi_pool *owner, const vi_kernel_model *model,
                                 const vi_setup **setup) {
  vi_pilot_estimate estimate = model->estimate;
  estimate.spec = &model->spec;
  return vi_create_setup(cx, owner, &model->problem, model->data, estimate, setup);
}

vi_kernel_model vi_make_conjugate_variant(vi_kernel_model model) {
  const vi_problem source = model.problem;
  model.problem = (vi_problem){.pool = source.pool, .options = vi_default_options, .source = source.source};
  vi_options *options = &model.problem.options;
  options->kernel = source.options.kernel;
  options->grid = source.options.grid;
  options->extra = source.options.extra;
  options->prior = "diff2";
  options->no_nonneg = true;
  options->settings.noise = VI_NOISE_GAUSSIAN;
  options->settings.background = source.options.settings.background;
  const vi_array_role copied_roles[] = {VI_POINTS, VI_SIGMAS, VI_COVARIANCE, VI_EXTRA, VI_GRID};
  for (size_t k = 0; k < VI_COUNT(copied_roles); k++)
    model.problem.arrays[copied_roles[k]] = source.arrays[copied_roles[k]];
  return model;
}

vi_status vi_subtract_data_offset(vi_context *cx, vi_pool *pool, const vi_model *model, vi_matrix *data) {
  if (!model->data_offset)
    return VI_OK;
  *data = vi_clone_matrix(pool, *data);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_axpy(-1, vi_as_column(model->data_offset, data->rows), *data);
  return VI_OK;
}

vi_status vi_fit_kernel_setup(vi_context *cx, const vi_kernel_model *model, const vi_setup *setup,
                              vi_result **result) {
  vi_problem problem = model->problem;
  problem.setup = setup;
  problem.workspace = (vi_workspace){};
  vi_result_free(*result);
  VI_TRY(vi_create_result(cx, setup, &problem.options, result));
  const vi_status status = vi_fit_results(cx, &problem, model->data, result);
  vi_clear_workspace(&problem.workspace);
  return status;
}

vi_status vi_fit_kernel_model(vi_context *cx, const vi_kernel_model *model, vi_result **result) {
  VI_SCRATCH(scratch);
  const vi_setup *setup;
  VI_TRY(vi_create_kernel_setup(cx, &scratch, model, &setup));
  return vi_fit_kernel_setup(cx, model, setup, result);
}

vi_status vi_add_result_statistics(vi_context *cx, vi_result *result, const vi_statistic *statistics,
                                   size_t count) {
  vi_setup *setup = VI_NEW(result->pool, vi_setup, 1);
  VI_TRY(vi_check_allocation(cx, result->pool));
  const vi_quantity_list original = result->setup->quantities;
  *setup = *result->setup;
  setup->quantities.pool = result->pool;
  setup->quantities.statistics = nullptr;
  setup->quantities.statistic_count = 0;
  for (size_t k = 0; k < count + original.statistic_count; k++)
    VI_TRY(
        vi_add_statistic(cx, &setup->quantities, k < count ? statistics[k] : original.statistics[k - count]));
  result->setup = setup;
  return VI_OK;
}

vi_status vi_compute_coefficient_mean(vi_context *cx, vi_solution *solution, size_t index, double *mean) {
  VI_SCRATCH(scratch);
  const vi_model *model = solution->model;
  const vi_quantity quantity = {
      .name = "an extra coefficient",
      .weights = vi_allocate_zero_matrix(&scratch, model->matrix.cols + model->extra.cols, 1),
      .fallback = NAN};
  vi_quantile_table *quantiles = VI_NEW(&scratch, vi_quantile_table, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  quantity.weights.values[index] = 1;
  vi_init_quantile_table(&solution->fit.posterior, 0.5, quantiles);
  vi_summary summary;
  VI_TRY(vi_summarise_quantity(cx, solution, quantiles, &quantity, &summary));
  *mean = summary.mean;
  return VI_OK;
}

/* Fills `system` with the whitened H, E, `column` and data. */
static vi_status whiten_system(vi_context *cx, vi_pool *pool, const vi_kernel_model *source,
                               const vi_model *model, const double *column, vi_matrix *system) {
  vi_whitening whitening;
  vi_matrix data = vi_clone_matrix(pool, source->data);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < data.rows; i++)
    data.values[i] -= source->problem.options.settings.background;
  VI_TRY(vi_subtract_data_offset(cx, pool, model, &data));
  VI_TRY(vi_create_whitening(cx, pool, data, model->sigmas, model->covariance, &whitening));
  const vi_matrix blocks[] = {model->matrix, model->extra, vi_as_matrix(column, data.rows, column != nullptr),
                              data};
  *system = vi_allocate_matrix(pool, whitening.rows, blocks[0].cols + blocks[1].cols + blocks[2].cols + 1);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t k = 0, first = 0; k < VI_COUNT(blocks); first += blocks[k++].cols)
    if (blocks[k].cols > 0)
      vi_whiten(&whitening, blocks[k], 0, vi_view_columns(*system, first, blocks[k].cols));
  return VI_OK;
}

vi_status vi_create_bounded_pilot(vi_context *cx, vi_pool *pool, const vi_kernel_model *source,
                                  const vi_model *model, const double *column, vi_bounded_pilot *pilot) {
  static const vi_csr_matrix NO_PENALTY = {};
  VI_SCRATCH(scratch);
  vi_matrix system;
  VI_TRY(whiten_system(cx, &scratch, source, model, column, &system));
  const size_t size = system.cols - 1;
  *pilot = (vi_bounded_pilot){.problem = {.triangle = vi_allocate_zero_matrix(pool, system.cols, system.cols),
                                          .penalty = &NO_PENALTY},
                              .lower = vi_allocate_doubles(pool, size),
                              .upper = vi_allocate_doubles(pool, size),
                              .unknowns = vi_allocate_doubles(pool, size),
                              .row_count = (double)system.rows};
  VI_TRY(vi_check_allocation(cx, pool));
  pilot->problem.lower_bounds = pilot->lower;
  pilot->problem.upper_bounds = pilot->upper;
  for (size_t j = 0; j < size; j++) {
    const bool has_bound = model->bounds.low && j < model->matrix.cols + model->extra.cols;
    const double extra_lower = has_bound ? model->bounds.low[j] : -INFINITY;
    pilot->lower[j] = j < model->matrix.cols ? 0 : extra_lower;
    pilot->upper[j] = INFINITY;
  }
  for (size_t first = 0; first < system.rows; first += ROW_BLOCK_SIZE)
    VI_TRY(vi_append_qr_rows(cx, pilot->problem.triangle,
                             vi_view_rows(system, first, vi_min(ROW_BLOCK_SIZE, system.rows - first)),
                             (vi_matrix){}, (vi_matrix){}));
  return VI_OK;
}

vi_status vi_solve_bounded_pilot(vi_context *cx, const vi_bounded_pilot *pilot, double *misfit) {
  vi_bvls_result result;
  VI_TRY(vi_solve_bvls(cx, &pilot->problem, 0, pilot->unknowns, &result));
  *misfit = result.misfit;
  return VI_OK;
}

/* Moves the model's point of linearisation to `unknowns`, which it borrows, and which are those of `setup`.
 * They then describe the same point in the model's next setup. Returns the relative change in the scale of x.
 */
static double move_model(const vi_setup *setup, double *unknowns, vi_kernel_model *model) {
  vi_kernel_spec *spec = &model->spec;
  const vi_grid *grid = &setup->model.grid;
  for (size_t k = 0; k < setup->spec->parameter_count; k++) {
    vi_kernel_parameter *parameter = &spec->parameters[k];
    double *coefficient = &unknowns[setup->first_parameter_index + k];
    parameter->value = fmax(vi_get_parameter_origin(parameter) + *coefficient, parameter->lower);
    *coefficient = parameter->value - vi_get_parameter_origin(parameter);
  }
  const double factor = spec->kernel->rescale ? spec->kernel->rescale(grid, unknowns, spec) : 1;
  vi_scale_matrix(vi_as_column(unknowns, grid->size), factor);
  if (spec->kernel->has_area_offset && factor != 1)
    unknowns[grid->size] = 0;
  model->estimate.unknowns = unknowns;
  model->estimate.first = grid->position[0];
  model->estimate.last = grid->position[grid->size - 1];
  model->estimate.size = grid->size;
  return fabs(factor - 1);
}

/* Solves with each parameter within `radius` of its value, in units of its scale. */
static vi_status solve_within_radius(vi_context *cx, const vi_setup *setup, const vi_bounded_pilot *pilot,
                                     double radius, double *misfit) {
  for (size_t k = 0; k < setup->spec->parameter_count; k++) {
    const vi_kernel_parameter *parameter = &setup->spec->parameters[k];
    const double origin = vi_get_parameter_origin(parameter);
    pilot->lower[setup->first_parameter_index + k] =
        fmax(parameter->value - radius * parameter->scale, parameter->lower) - origin;
    pilot->upper[setup->first_parameter_index + k] = parameter->value + radius * parameter->scale - origin;
  }
  return vi_solve_bounded_pilot(cx, pilot, misfit);
}

typedef struct {
  vi_kernel_model best; /* of the lowest misfit so far */
  double misfit, radius;
  bool has_converged;
} pilot_state;

/* One step of a trust-region method. The first has no derivatives yet, and only estimates x. */
static vi_status take_pilot_step(vi_context *cx, vi_pool *pool, pilot_state *state, vi_kernel_model *model) {
  VI_SCRATCH(scratch);
  const vi_setup *setup;
  vi_bounded_pilot pilot;
  VI_TRY(vi_create_kernel_setup(cx, &scratch, model, &setup));
  VI_TRY(vi_create_bounded_pilot(cx, &scratch, model, &setup->model, nullptr, &pilot));
  pilot.unknowns = vi_allocate_doubles(pool, setup->quantities.unknown_count);
  VI_TRY(vi_check_allocation(cx, pool));
  double misfit;
  VI_TRY(solve_within_radius(cx, setup, &pilot, 0, &misfit));
  if (model->estimate.unknowns && model->spec.parameter_count > 0) {
    if (misfit > state->misfit) {
      *model = state->best;
      state->misfit = INFINITY;
      state->radius /= 4;
      return VI_OK;
    }
    state->best = *model;
    state->misfit = misfit;
    VI_TRY(solve_within_radius(cx, setup, &pilot, state->radius, &misfit));
    state->has_converged = !(vi_compute_misfit_gain(&pilot, state->misfit, misfit) > PILOT_TOLERANCE);
  } else if (model->spec.parameter_count == 0) {
    state->has_converged = fabs(vi_compute_misfit_gain(&pilot, state->misfit, misfit)) < PILOT_TOLERANCE;
    state->misfit = misfit;
  }
  move_model(setup, pilot.unknowns, model);
  return VI_OK;
}

/* values += sign * (offset + H x + E z). */
static void add_prediction(const vi_model *model, const double *unknowns, double sign, vi_matrix values) {
  vi_gemm(sign, model->matrix, vi_as_column(unknowns, model->matrix.cols), 1, values);
  if (model->extra.cols > 0)
    vi_gemm(sign, model->extra, vi_as_column(unknowns + model->matrix.cols, model->extra.cols), 1, values);
  if (model->data_offset)
    vi_axpy(sign, vi_as_column(model->data_offset, values.rows), values);
}

/* Creates the tangent at the posterior mean, and compares the two tangents there. */
static vi_status relinearise(vi_context *cx, vi_pool *pool, vi_result *result, vi_kernel_model *model,
                             const vi_setup **setup, bool *has_converged) {
  vi_solution *solution = &result->solution;
  const size_t size = solution->model->matrix.cols, count = result->setup->quantities.unknown_count;
  double *unknowns = VI_NEW(pool, double, count + VI_MAX_KERNEL_PARAMETERS),
         *sd = vi_allocate_doubles(pool, size);
  const vi_matrix remainder = vi_allocate_zero_matrix(pool, model->data.rows, 1);
  const vi_matrix whitened = vi_allocate_matrix(pool, solution->whitening->rows, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_compute_unknown_moments(cx, solution, unknowns, sd));
  for (size_t j = size; j < count; j++)
    VI_TRY(vi_compute_coefficient_mean(cx, solution, j, &unknowns[j]));
  add_prediction(&result->setup->model, unknowns, 1, remainder);
  const double scale_error = move_model(result->setup, unknowns, model);
  VI_TRY(vi_create_kernel_setup(cx, pool, model, setup));
  *has_converged = false;
  if ((*setup)->quantities.unknown_count != count)
    return VI_OK;
  add_prediction(&(*setup)->model, unknowns, -1, remainder);
  vi_whiten(solution->whitening, remainder, 0, whitened);
  *has_converged = scale_error < MAX_SCALE_ERROR &&
                   !(vi_sum_squares(whitened) > MAX_REMAINDER * vi_square(solution->fit.sigma));
  return VI_OK;
}

static vi_status check_derivatives(vi_context *cx, const vi_setup *setup) {
  const vi_model *model = &setup->model;
  for (size_t k = 0; k < setup->spec->parameter_count; k++)
    if (vi_compute_max_abs(
            vi_view_columns(model->extra, setup->first_parameter_index - model->grid.size + k, 1)) == 0)
      return VI_INPUT_ERROR(cx, "the data have no signal of the %s kernel, so they do not determine %s",
                            setup->kernel->name, setup->spec->parameters[k].name);
  return VI_OK;
}

/* The derivatives need an estimate of x. If the bounded pilot has given none, a conjugate fit does. */
static vi_status create_first_tangent(vi_context *cx, vi_pool *pool, vi_kernel_model *model,
                                      const vi_setup **setup) {
  if (model->estimate.unknowns || model->spec.parameter_count == 0)
    return vi_create_kernel_setup(cx, pool, model, setup);
  VI_SCOPED_RESULT(result);
  vi_kernel_model conjugate = vi_make_conjugate_variant(*model);
  conjugate.spec.parameter_count = 0;
  VI_TRY(vi_fit_kernel_model(cx, &conjugate, &result));
  return relinearise(cx, pool, result, model, setup, &(bool){});
}

vi_status vi_fit_linearised_kernel(vi_context *cx, vi_kernel_model model, vi_result **result) {
  VI_SCRATCH(scratch);
  const vi_kernel *kernel = model.spec.kernel;
  const bool is_nonlinear = model.spec.parameter_count > 0 || kernel->is_squared;
  if (!is_nonlinear && !kernel->rescale)
    return vi_fit_kernel_model(cx, &model, result);
  vi_settings *settings = &model.problem.options.settings;
  const int method = settings->method;
  settings->method = method == VI_MCMC ? VI_REFINED : method; /* Only the last tangent needs chains. */
  pilot_state state = {.misfit = INFINITY,
                       .radius = MAX_PILOT_STEP,
                       .has_converged = !is_nonlinear || !kernel->edge_sensitive_quantities};
  for (int iteration = 0; iteration < MAX_PILOT_ITERATIONS && !state.has_converged; iteration++)
    VI_TRY(take_pilot_step(cx, &scratch, &state, &model));
  const vi_setup *setup;
  VI_TRY(create_first_tangent(cx, &scratch, &model, &setup));
  bool has_converged = false;
  for (int iteration = 0; iteration < MAX_LINEARISATIONS && !has_converged; iteration++) {
    VI_TRY(check_derivatives(cx, setup));
    VI_TRY(vi_fit_kernel_setup(cx, &model, setup, result));
    VI_TRY(relinearise(cx, &scratch, *result, &model, &setup, &has_converged));
  }
  if (method == VI_MCMC) {
    settings->method = method;
    VI_TRY(vi_fit_kernel_setup(cx, &model, setup, result));
  }
  vi_solution *solution = &(*result)->solution;
  if (!has_converged && is_nonlinear)
    vi_append_warning(
        solution->pool, &solution->fit.warnings,
        "the %s kernel is far from linear over the posterior, so the error bars are approximate",
        kernel->name);
  return vi_check_allocation(cx, solution->pool);
}
