/* A sketch of the data gives the posterior of the prior's shape, as a few members. Each member is a Gaussian
 * prior with one weight, and takes the ordinary fit, with any noise, bounds, engine and method. */
#include "driver/field_prior.h"

#include "driver/adaptive_prior.h"
#include "driver/field_mixture.h"
#include "engine/implicit/sparse_cholesky.h"
#include "infer/posterior/implicit_components.h"
#include "stats/order_statistics.h"

/* The sketch has a direction for this many unknowns, within these limits and a limit on its entries. */
static constexpr size_t UNKNOWNS_PER_DIRECTION = 5;
static constexpr double MIN_DIRECTION_COUNT = 64;
static constexpr double MAX_DIRECTION_COUNT = 128;
static constexpr double MAX_SKETCH_ENTRIES = 2e7;
static constexpr double MIN_LARGE_DIRECTION_COUNT = 32;

/* A lower limit on the entries with depth weighting, which passes over them many times. Its H has a low rank.
 */
static constexpr double MAX_WEIGHTED_SKETCH_ENTRIES = 1.5e6;

/* The operations that all members together may take, and their largest number; for auto and for matern. */
static const struct {
  double cost, member_count;
} BUDGETS[2] = {{.cost = 1e7, .member_count = 6}, {.cost = 3e9, .member_count = 24}};

/* A single member is not fitted again for a smaller change of its lengths. */
static constexpr double MAX_KEPT_LENGTH_RATIO = 2.1;

/* About the number of Cholesky factorisations that a fit takes with sites. */
static constexpr double SITE_FACTORISATION_COUNT = 100;

typedef struct {
  const vi_model *model;
  const vi_settings *settings;
  vi_shape_request request;
  vi_matrix data;
  vi_solution *const *solutions;
} field_batch;

const char *vi_find_field_obstacle(const vi_settings *settings) {
  vi_settings gaussian = *settings;
  vi_choose_family(&gaussian, VI_NOISE_GAUSSIAN);
  gaussian.profile_nu = settings->profile_nu;
  return vi_find_single_penalty_setting(&gaussian);
}

/* ---- The request ---- */

/* Leaves the request unchanged if the sensitivity is nearly uniform, or if H does not see some cells at all,
 * as where it samples x. */
static vi_status infer_cell_weights(vi_context *cx, vi_pool *pool, vi_matrix matrix,
                                    vi_shape_request *request) {
  const vi_matrix norms = vi_allocate_matrix(pool, matrix.cols, 2);
  VI_TRY(vi_check_allocation(cx, pool));
  double *weights = vi_get_column(norms, 0), *sorted = vi_get_column(norms, 1);
  vi_fill_matrix(norms, 0);
  if (matrix.col_stride == 1)
    vi_add_row_squares(vi_view_transpose(matrix), 1, weights);
  for (size_t j = 0; j < matrix.cols; j++) {
    const double square = matrix.col_stride == 1 ? weights[j] : vi_sum_squares(vi_view_columns(matrix, j, 1));
    weights[j] = sorted[j] = sqrt(square);
  }
  const double min_norm = vi_compute_quantile(sorted, matrix.cols, 0);
  const double max_norm = vi_compute_quantile(sorted, matrix.cols, 1);
  const double median = vi_compute_quantile(sorted, matrix.cols, 0.5);
  const double low = vi_compute_quantile(sorted, matrix.cols, 0.1);
  if (!(min_norm > 0 && vi_compute_quantile(sorted, matrix.cols, 0.9) > VI_MIN_SENSITIVITY_RATIO * low))
    return VI_OK;
  const double floor = VI_MIN_RELATIVE_SENSITIVITY * max_norm;
  for (size_t j = 0; j < matrix.cols; j++)
    weights[j] = fmax(weights[j], floor) / fmax(median, floor);
  request->cell_weights = weights;
  request->infers_power = true;
  return VI_OK;
}

static bool is_one_sided(const vi_model *model) {
  size_t count = 0;
  for (size_t j = 0; model->bounds.low && j < model->matrix.cols; j++)
    count += model->bounds.shifted_low[j] >= 0 || model->bounds.shifted_high[j] <= 0;
  return 2 * count > model->matrix.cols;
}

static size_t choose_member_count(const vi_model *model, const vi_settings *settings, bool has_sites) {
  if (model->system)
    return 1;
  const double row_count = (double)model->matrix.rows, size = (double)model->matrix.cols;
  const double rank = model->bounds.low ? size : fmin(row_count, size);
  double cost = row_count * size * fmin(row_count, size) + (model->grid.nodes.values ? pow(size, 3) / 3 : 0);
  if (has_sites || model->bounds.low || vi_get_noise_family(settings) > VI_NOISE_GAUSSIAN)
    cost += SITE_FACTORISATION_COUNT * fmax(row_count, rank) * rank * rank;
  return (size_t)fmax(fmin(BUDGETS[model->is_matern].cost / cost, BUDGETS[model->is_matern].member_count), 1);
}

static size_t choose_direction_count(const vi_model *model, bool infers_power) {
  const double size = (double)model->matrix.cols;
  double count = model->is_matern ? MAX_DIRECTION_COUNT : size / UNKNOWNS_PER_DIRECTION;
  if (infers_power)
    count = MAX_WEIGHTED_SKETCH_ENTRIES / size;
  count = fmin(fmax(count, MIN_DIRECTION_COUNT), MAX_DIRECTION_COUNT);
  count = fmin(count, MAX_SKETCH_ENTRIES / fmax((double)model->matrix.rows, size));
  return (size_t)fmax(count, MIN_LARGE_DIRECTION_COUNT);
}

/* ---- The search ---- */

/* With white Gaussian noise. The problem borrows `matrix`. */
static vi_status create_problem(vi_context *cx, vi_pool *pool, const field_batch *batch, vi_matrix observed,
                                vi_whitened_matrix *matrix, vi_field_problem *problem) {
  const vi_model *model = batch->model;
  vi_whitening whitening;
  VI_TRY(vi_create_whitening(cx, pool, observed, model->sigmas, model->covariance, &whitening));
  const vi_matrix shifted = vi_allocate_zero_matrix(pool, observed.rows, 1);
  const vi_matrix data = vi_allocate_matrix(pool, whitening.rows, 1);
  const vi_matrix extra = vi_allocate_matrix(pool, whitening.rows, model->extra.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  const vi_operator map =
      model->system ? model->system->operators[VI_DATA_ROWS] : vi_make_dense_operator(&model->matrix);
  if (model->prior_mean)
    VI_TRY(vi_apply_operator(cx, &map, vi_as_column(model->prior_mean, map.cols), shifted));
  for (size_t i = 0; i < observed.rows; i++)
    shifted.values[i] = VI_AT(observed, i, 0) - batch->settings->background - shifted.values[i];
  vi_whiten(&whitening, shifted, 0, data);
  vi_whiten(&whitening, model->extra, 0, extra);
  *problem = (vi_field_problem){
      .grid = &model->grid, .map = map, .whitening = whitening, .extra = extra, .data = data.values};
  if (!whitening.cholesky.values)
    return VI_OK;
  VI_TRY(vi_create_whitened_matrix(cx, pool, model->matrix, &whitening, matrix));
  problem->map = vi_make_dense_operator(&matrix->matrix);
  problem->whitening = matrix->whitening;
  return VI_OK;
}

/* Replaces the noise by the Gaussian sites of a fit. A site of negative precision drops its row. */
static vi_status adopt_sites(vi_context *cx, vi_pool *pool, const vi_fit *pilot, vi_field_problem *problem) {
  const size_t mode = vi_find_modal_component(&pilot->posterior);
  const vi_noise_component *noise = &pilot->posterior.noise_models[mode];
  const vi_whitening *whitening = &problem->whitening;
  const size_t row_count = problem->whitening.rows;
  double *scale = vi_allocate_doubles(pool, row_count), *shift = VI_NEW(pool, double, row_count);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < row_count; i++) {
    const double sigma = noise->values.sigma[vi_get_noise_group(&pilot->groups, i)];
    scale[i] = noise->precision ? sqrt(fmax(noise->precision[i], 0)) : 1 / sigma;
    if (pilot->posterior.implicit) {
      const vi_weights weights = pilot->posterior.implicit->components[mode].weights[VI_DATA_ROWS];
      scale[i] = sqrt(vi_get_row_weight(weights, vi_get_source_row(whitening, i))) /
                 (whitening->scale ? whitening->scale[i] : 1);
    }
    /* A nearly flat site is far from Gaussian, so its slope is limited. */
    if (noise->precision && noise->shift && scale[i] > 0)
      shift[i] = copysign(fmin(fabs(noise->shift[i]) / scale[i], 1e6), noise->shift[i]);
  }
  problem->correlation = vi_get_row_whitening(&pilot->groups, &noise->values, 0);
  problem->row_scale = scale;
  problem->row_shift = shift;
  return VI_OK;
}

/* `pilot` gives the noise, or is nullptr for white Gaussian noise. */
static vi_status search_shapes(vi_context *cx, const field_batch *batch, size_t set, const vi_fit *pilot,
                               vi_field_members *members) {
  VI_SCRATCH(scratch);
  vi_whitened_matrix matrix;
  vi_field_problem problem;
  vi_field_sketch sketch;
  vi_shape_request request = batch->request;
  request.member_count = choose_member_count(batch->model, batch->settings, pilot);
  VI_TRY(create_problem(cx, &scratch, batch, vi_view_columns(batch->data, set, 1), &matrix, &problem));
  if (pilot) {
    VI_TRY(adopt_sites(cx, &scratch, pilot, &problem));
    request.sigma = NAN;
  }
  VI_TRY(vi_create_field_sketch(cx, &scratch, &problem,
                                choose_direction_count(batch->model, request.infers_power), &sketch));
  return vi_search_field_shapes(cx, batch->solutions[set]->pool, &request, sketch, members);
}

/* ---- The members ---- */

static vi_status replace_system_prior(vi_context *cx, vi_model *model) {
  vi_implicit_system *system = VI_NEW(model->pool, vi_implicit_system, 1);
  VI_TRY(vi_check_allocation(cx, model->pool));
  *system = *model->system;
  system->operators[VI_PRIOR_ROWS] = model->prior.map;
  system->local_ranges[VI_PRIOR_ROWS] = (vi_share){.all = model->prior.map.rows};
  system->prior_log_det = model->prior.penalty.log_det;
  system->has_transform = true;
  model->system = system;
  if (system->engine != &vi_sparse_engine)
    return VI_OK;
  return vi_analyse_sparse_cholesky(cx, model->pool, system, INFINITY, &(double){});
}

/* The solution's pool is set, and keeps the member's model. */
static vi_status fit_member(vi_context *cx, const field_batch *batch, const vi_settings *settings, size_t set,
                            const vi_field_member *member, vi_solution *solution) {
  [[gnu::cleanup(vi_clear_workspace)]] vi_workspace workspace = {};
  vi_pool *pool = vi_create_pool(solution->pool);
  vi_model *model = VI_NEW(pool, vi_model, 1);
  vi_retain_pool(pool, batch->model->pool);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_check_allocation(cx, solution->pool));
  *model = *batch->model;
  model->pool = pool;
  model->prior_choice = VI_PRIOR_SINGLE_PENALTY;
  vi_prior_form form = model->bounds.low ? VI_FACTOR_AND_MATRIX : VI_FACTOR_ONLY;
  if (model->system)
    form = VI_OPERATOR_ONLY;
  VI_TRY(vi_create_matern_prior(cx, pool, &model->grid, &member->shape, member->cell_weights, form,
                                &model->prior));
  if (model->system)
    VI_TRY(replace_system_prior(cx, model));
  return vi_fit_linear_sets(cx, &workspace, model, settings, vi_view_columns(batch->data, set, 1), &solution);
}

static bool has_white_gaussian_noise(const vi_solution *solution) {
  return !solution->fit.posterior.noise_models ||
         (solution->family == VI_NOISE_GAUSSIAN && !solution->correlated &&
          !vi_is_heteroscedastic(&solution->fit.groups));
}

static bool are_members_close(const vi_field_member *a, const vi_field_member *b, double max_length_ratio) {
  bool is_close = a->power == b->power && a->shape.order == b->shape.order;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++)
    is_close = is_close && a->shape.length[axis] <= max_length_ratio * b->shape.length[axis] &&
               b->shape.length[axis] <= max_length_ratio * a->shape.length[axis];
  return is_close;
}

/* Fits the first member, which chooses the noise. Outliers, correlation and unequal scales mislead the
 * search, so it is then repeated under that noise. Only a fit that is kept may go on to the sampler. */
static vi_status fit_first_member(vi_context *cx, const field_batch *batch, size_t set,
                                  vi_field_members *members, vi_solution *fit) {
  vi_settings pilot_settings = *batch->settings;
  pilot_settings.finish_seconds = 0;
  VI_TRY(search_shapes(cx, batch, set, nullptr, members));
  const vi_field_member initial = *members->items;
  VI_TRY(fit_member(cx, batch, &pilot_settings, set, &initial, fit));
  bool keeps_pilot = has_white_gaussian_noise(fit);
  if (!keeps_pilot) {
    VI_TRY(search_shapes(cx, batch, set, &fit->fit, members));
    keeps_pilot =
        are_members_close(&initial, members->items, members->count == 1 ? MAX_KEPT_LENGTH_RATIO : 1);
  }
  if (keeps_pilot && (!fit->fit.approximation_warning || fit->fit.chains)) {
    members->items->shape = initial.shape;
    return VI_OK;
  }
  *fit = (vi_solution){.pool = fit->pool};
  return fit_member(cx, batch, batch->settings, set, members->items, fit);
}

static vi_status fit_mixture(vi_context *cx, const field_batch *batch, size_t set) {
  VI_USE_C_LOCALE();
  vi_solution *solution = batch->solutions[set];
  vi_field_members members;
  vi_solution first = {.pool = solution->pool};
  VI_TRY(fit_first_member(cx, batch, set, &members, &first));
  vi_solution *fits = VI_NEW(solution->pool, vi_solution, members.count);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  vi_settings settings = *batch->settings;
  vi_fix_noise_model(&first, &settings);
  fits[0] = first;
  for (size_t g = 1; g < members.count; g++) {
    fits[g].pool = solution->pool;
    settings.finish_seconds = batch->settings->finish_seconds * members.items[g].weight;
    VI_TRY(fit_member(cx, batch, &settings, set, &members.items[g], &fits[g]));
  }
  return vi_mix_field_members(cx, &settings, &batch->request, &members, fits, solution);
}

static vi_status fit_data_set(vi_context *cx, void *state, size_t set) {
  const field_batch *batch = state;
  const vi_status status = fit_mixture(cx, batch, set);
  return batch->data.cols > 1 ? vi_prefix_error(cx, status, "data set %zu", set + 1) : status;
}

vi_status vi_fit_field_priors(vi_context *cx, const vi_model *model, const vi_settings *settings,
                              vi_matrix data, vi_solution *const *solutions) {
  VI_SCRATCH(scratch);
  field_batch batch = {.model = model,
                       .settings = settings,
                       .request = {.grid = &model->grid,
                                   .is_isotropic = model->is_matern || model->grid.axis_count == 1,
                                   /* The order 3 is too ill-conditioned for normal equations. */
                                   .max_order = model->system ? 2 : VI_MAX_MATERN_ORDER,
                                   .order_penalty = model->is_matern ? 0 : VI_ORDER_PENALTY,
                                   .cell_weights = model->cell_weights,
                                   .is_one_sided = is_one_sided(model),
                                   .sigma = settings->trust_sigma ? 1 : settings->sigma},
                       .data = data,
                       .solutions = solutions};
  if (model->infers_cell_weights)
    VI_TRY(infer_cell_weights(cx, &scratch, model->matrix, &batch.request));
  /* Callbacks and a GPU stay on the calling thread, and chains have their own threads. */
  if (!model->system && !model->device.accelerator && settings->method != VI_MCMC)
    return vi_run_parallel_tasks(cx, data.cols, fit_data_set, &batch);
  for (size_t set = 0; set < data.cols; set++)
    VI_TRY(fit_data_set(cx, &batch, set));
  return VI_OK;
}
