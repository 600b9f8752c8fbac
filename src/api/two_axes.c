#include "api/two_axes.h"

#include "assess/surface_peaks.h"
#include "driver/adaptive_prior.h"
#include "driver/surface_fit.h"

static constexpr size_t MIN_AXIS_SIZE = 8;

/* The first option or array that a kernel with two axes does not support; or nullptr. */
static const char *find_obstacle(const vi_problem *problem) {
  const vi_options *options = &problem->options;
  const vi_settings *settings = &options->settings;
  const vi_array *arrays = problem->arrays;
  const vi_prior_choice prior = vi_parse_prior_choice(options->prior);
  const struct {
    bool applies;
    const char *name;
  } obstacles[] = {
      {vi_count_matrices(problem, VI_MATRIX, nullptr, nullptr) > 0 || problem->psf.values,
       "a matrix or a psf"},
      {(prior != VI_PRIOR_AUTO && prior != VI_PRIOR_LOG_SMOOTH) || options->penalties.count ||
           options->ends || options->prior_mean || arrays[VI_PRIOR_MEAN].values ||
           vi_count_matrices(problem, VI_PRIOR_MATRIX, nullptr, nullptr) > 0,
       "a prior other than log-smooth"},
      {options->no_nonneg || options->lower || options->upper || arrays[VI_LOWER_BOUNDS].values ||
           arrays[VI_UPPER_BOUNDS].values,
       "other bounds"},
      {vi_get_noise_family(settings) > VI_NOISE_GAUSSIAN || settings->correlation == VI_CORRELATION_AR1 ||
           options->scale_model || arrays[VI_SIGMAS].values || arrays[VI_COVARIANCE].values ||
           arrays[VI_NOISE_GROUPS].values,
       "noise other than white Gaussian noise"},
      {options->extra || arrays[VI_EXTRA].values || settings->background != 0, "--extra or --background"},
      {options->functional || arrays[VI_FUNCTIONALS].values || options->shape, "--functional or --shape"},
      {settings->method == VI_MCMC || options->check || options->needs_scores, "chains or a comparison"},
      {settings->engine != VI_ENGINE_AUTO, "--engine"}};
  for (size_t k = 0; k < VI_COUNT(obstacles); k++)
    if (obstacles[k].applies)
      return obstacles[k].name;
  return vi_find_single_penalty_setting(settings);
}

/* Reads coordinates from a range or an array. It leaves `positions` without values if neither is given. */
static vi_status read_positions(vi_context *cx, const vi_builder *builder, const char *option,
                                const char *text, vi_array_role role, vi_grid *positions) {
  const vi_array array = builder->problem->arrays[role];
  *positions = (vi_grid){.size = array.rows * array.cols};
  if (text && vi_is_grid_range(text))
    return vi_prefix_error(cx, vi_parse_grid(cx, builder->pool, text, positions), "--%s", option);
  if (text && !array.values)
    return vi_reject_unread_file(cx, option, text);
  return vi_copy_validated_vector(cx, builder->pool, array, option, 0, false, &positions->position);
}

/* The data are a full matrix: t is constant over each run of rows, and t2 is the same in every run. */
static vi_status find_data_axes(vi_context *cx, const vi_builder *builder, vi_data_coordinates *points) {
  vi_grid second;
  VI_TRY(read_positions(cx, builder, "t2", builder->options->t2, VI_POINTS2, &second));
  if (!second.position)
    return VI_INPUT_ERROR(cx, "the %s kernel needs --t2, the data's coordinates along the second axis",
                          builder->choice.kernel->name);
  size_t length = second.size;
  if (second.size == builder->rows)
    for (length = 1; length < builder->rows && builder->t[length] == builder->t[0];)
      length++;
  if (builder->rows % length != 0)
    return VI_INPUT_ERROR(cx, "there are %zu data, which is not a multiple of the %zu values of t2",
                          builder->rows, length);
  double *first = vi_allocate_doubles(builder->pool, builder->rows / length);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  for (size_t i = 0; i < builder->rows; i++) {
    first[i / length] = builder->t[i - i % length];
    if (builder->t[i] != first[i / length] ||
        (i < second.size && second.position[i] != second.position[i % length]))
      return VI_INPUT_ERROR(cx,
                            "each t needs the same %zu values of t2 in consecutive rows, but row %zu differs",
                            length, i + 1);
  }
  points[0] = vi_scan_coordinates(first, builder->rows / length);
  points[1] = vi_scan_coordinates(second.position, length);
  return VI_OK;
}

/* The second axis of every kernel is that of t2t2. */
static vi_status build_axis(vi_context *cx, const vi_builder *builder, size_t axis,
                            vi_data_coordinates points, vi_grid *grid, vi_matrix *matrix) {
  vi_kernel_spec spec = builder->choice;
  spec.kernel = axis == 0 ? spec.kernel : &vi_t2t2_kernel;
  const char *option = axis == 0 ? "grid" : "grid2";
  VI_TRY(read_positions(cx, builder, option, axis == 0 ? builder->options->grid : builder->options->grid2,
                        axis == 0 ? VI_GRID : VI_GRID2, grid));
  if (!grid->position) {
    double first, last;
    size_t size;
    VI_TRY(spec.kernel->choose_default_grid(cx, &spec, points, &first, &last, &size));
    VI_TRY(vi_create_uniform_grid(cx, builder->pool, first, last, size, true, grid));
  } else if (!grid->width) {
    VI_TRY(vi_create_grid_from_positions(cx, builder->pool, grid->position, grid->size, grid));
  }
  if (grid->size < MIN_AXIS_SIZE || grid->position[0] <= 0)
    return VI_INPUT_ERROR(cx, "--%s needs at least %zu positive points, but has %zu from %g on", option,
                          MIN_AXIS_SIZE, grid->size, grid->position[0]);
  return vi_build_kernel_matrix(cx, builder->pool, &spec, points, grid, matrix);
}

/* Parses A:BxC:D into the product of the two axes' quadrature weights. */
static vi_status add_region(vi_context *cx, const vi_grid *axes, const char *text, vi_quantity_list *list) {
  const vi_string_list ranges = vi_split_string(list->pool, text, 'x');
  const vi_matrix factors = vi_allocate_zero_matrix(list->pool, vi_max(axes[0].size, axes[1].size), 2);
  for (size_t axis = 0; axis < 2; axis++) {
    const vi_string_list limits =
        vi_split_string(list->pool, ranges.count == 2 ? ranges.items[axis] : "", ':');
    VI_TRY(vi_check_allocation(cx, list->pool));
    double from, to;
    if (limits.count != 2 || !vi_parse_number(limits.items[0], &from) ||
        !vi_parse_number(limits.items[1], &to) || from > to)
      return VI_INPUT_ERROR(cx, "with two axes, --area takes A:BxC:D with A below B and C below D, not '%s'",
                            text);
    vi_compute_area_weights(&axes[axis], from, to, vi_get_column(factors, axis));
  }
  double *weights;
  VI_TRY(vi_add_sum(cx, list, vi_format_string(list->pool, "area(%s)", text), &weights));
  for (size_t j = 0; j < list->unknown_count; j++)
    weights[j] = VI_AT(factors, j / axes[1].size, 0) * VI_AT(factors, j % axes[1].size, 1);
  return VI_OK;
}

static vi_status build_quantities(vi_context *cx, const vi_builder *builder, vi_setup *setup) {
  vi_quantity_list *list = &setup->quantities;
  *list = (vi_quantity_list){.pool = builder->pool, .unknown_count = setup->model.grid.size};
  VI_TRY(vi_add_region_quantities(cx, setup->axes, setup->model.grid.width,
                                  (const char *[]){"area", "log_mean", "log_mean2"}, list));
  const vi_string_list regions = builder->options->area
                                     ? vi_split_string(builder->pool, builder->options->area, ',')
                                     : (vi_string_list){};
  for (size_t k = 0; k < regions.count; k++)
    VI_TRY(add_region(cx, setup->axes, regions.items[k], list));
  return vi_check_allocation(cx, builder->pool);
}

static vi_status build_model(vi_context *cx, const vi_builder *builder, const vi_grid *axes,
                             vi_model *model) {
  const size_t size = axes[0].size * axes[1].size;
  const vi_matrix table = vi_allocate_zero_matrix(builder->pool, size, 3);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  for (size_t j = 0; j < size; j++) {
    VI_AT(table, j, 1) = INFINITY;
    VI_AT(table, j, 2) = axes[0].width[j / axes[1].size] * axes[1].width[j % axes[1].size];
  }
  model->matrix = (vi_matrix){.rows = builder->rows, .cols = size};
  model->extra = (vi_matrix){.rows = builder->rows};
  model->grid = (vi_grid){
      .size = size, .axis_count = 2, .shape = {axes[0].size, axes[1].size}, .width = vi_get_column(table, 2)};
  model->prior = (vi_prior){.name = "log-smooth", .fixed = true};
  model->prior_choice = VI_PRIOR_LOG_SMOOTH;
  model->groups.count = 1;
  model->is_distribution = true;
  model->bounds = (vi_bounds){.low = vi_get_column(table, 0), .high = vi_get_column(table, 1)};
  return vi_shift_bounds(cx, builder->pool, nullptr, size, &model->bounds);
}

vi_status vi_build_two_axis_setup(vi_context *cx, const vi_builder *builder, vi_setup *setup) {
  const vi_kernel *kernel = builder->choice.kernel;
  const char *obstacle = find_obstacle(builder->problem);
  if (obstacle)
    return VI_INPUT_ERROR(cx, "--kernel %s does not support %s", kernel->name, obstacle);
  vi_data_coordinates points[2];
  vi_kronecker_model *factors = VI_NEW(builder->pool, vi_kronecker_model, 1);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  VI_TRY(find_data_axes(cx, builder, points));
  VI_TRY(
      build_axis(cx, builder, 0, points[0], &setup->axes[0], &factors->first[kernel->has_inversion_factor]));
  VI_TRY(build_axis(cx, builder, 1, points[1], &setup->axes[1], &factors->second));
  if (kernel->has_inversion_factor) {
    factors->first[0] = vi_allocate_matrix(builder->pool, points[0].count, setup->axes[0].size);
    VI_TRY(vi_check_allocation(cx, builder->pool));
    for (size_t j = 0; j < setup->axes[0].size; j++)
      vi_fill_matrix(vi_view_columns(factors->first[0], j, 1), setup->axes[0].width[j]);
  }
  factors->axes = setup->axes;
  setup->factors = factors;
  VI_TRY(build_model(cx, builder, setup->axes, &setup->model));
  return build_quantities(cx, builder, setup);
}

vi_status vi_fit_two_axes(vi_context *cx, const vi_problem *problem, vi_matrix data, vi_result **result) {
  const vi_setup *setup = problem->setup;
  for (size_t i = 0; i < data.rows; i++)
    if (isnan(VI_AT(data, i, 0)))
      return VI_INPUT_ERROR(cx, "--kernel %s needs a full matrix, but datum %zu is missing",
                            setup->kernel->name, i + 1);
  VI_TRY(vi_create_result(cx, setup, &problem->options, result));
  (*result)->observed = vi_clone_matrix((*result)->pool, data).values;
  VI_TRY(vi_check_allocation(cx, (*result)->pool));
  vi_statistic inversion_factor = {.name = "c"};
  VI_TRY(vi_fit_surface(cx, &setup->model, setup->factors, &problem->options.settings, (*result)->observed,
                        &(*result)->solution, &inversion_factor.draws));
  return setup->kernel->has_inversion_factor ? vi_add_result_statistics(cx, *result, &inversion_factor, 1)
                                             : VI_OK;
}
