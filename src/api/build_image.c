/* Decides whether the image solver takes a problem. */
#include "api/build_image.h"

#include "base/policy.h"
#include "operator/convolution.h"

/* Below this size, a bounded problem with a sparse or matrix-free H is cheap for the other engines. */
static constexpr size_t MIN_TOMOGRAPHY_UNKNOWNS = 1024;

static const char EXTEND_OPTION[] = "--boundary extend";

vi_status vi_describe_channels(vi_context *cx, const vi_builder *builder, vi_image_model *image) {
  const vi_grid *grid = &builder->model->grid;
  const double requested = builder->options->channel_axis, axis_count = (double)grid->axis_count;
  *image = (vi_image_model){
      .extents = vi_make_extents(grid->axis_count, grid->shape), .channel_count = 1, .channel_stride = 1};
  if (isnan(requested))
    return VI_OK;
  if (!builder->problem->psf.values || grid->axis_count == 1)
    return VI_INPUT_ERROR(cx, "--channel-axis is for --psf, with data that have two or three axes");
  if (requested >= axis_count || requested < -axis_count)
    return VI_INPUT_ERROR(cx, "--channel-axis is %g, but the data's axes are 0 to %g, or -1 for the last",
                          requested, axis_count - 1);
  const size_t channel_axis = (size_t)(requested < 0 ? requested + axis_count : requested);
  size_t shape[VI_MAX_AXES];
  for (size_t axis = 0; axis + 1 < grid->axis_count; axis++) {
    shape[axis] = grid->shape[axis + (axis >= channel_axis)];
    image->channel_stride *= axis >= channel_axis ? shape[axis] : 1;
  }
  image->extents = vi_make_extents(grid->axis_count - 1, shape);
  image->channel_count = grid->shape[channel_axis];
  return VI_OK;
}

const char *vi_find_image_option(const vi_options *options) {
  if (vi_equals_ignoring_case(options->prior, "edges"))
    return "--prior edges";
  if (vi_equals_ignoring_case(options->prior, "spikes"))
    return "--prior spikes";
  if (options->settings.correlation == VI_CORRELATION_STATIONARY)
    return "--correlation stationary";
  if (!isnan(options->channel_axis))
    return "--channel-axis";
  return options->boundary == VI_BOUNDARY_EXTEND ? EXTEND_OPTION : nullptr;
}

static bool extends_boundary(const vi_options *options) {
  return options->boundary == VI_UNSET || options->boundary == VI_BOUNDARY_EXTEND;
}

typedef struct {
  bool applies;
  const char *name;
} obstacle;

static const char *find_first_obstacle(const obstacle *obstacles, size_t count) {
  for (size_t k = 0; k < count; k++)
    if (obstacles[k].applies)
      return obstacles[k].name;
  return nullptr;
}

static const char *find_unsupported_setting(const vi_options *options) {
  const vi_settings *settings = &options->settings;
  const vi_noise_choice family = vi_get_noise_family(settings);
  const obstacle obstacles[] = {
      {settings->engine != VI_ENGINE_AUTO, "--engine"},
      {options->device == VI_DEVICE_CUDA, "--device cuda"},
      {settings->method != VI_REFINED, "a --method other than refined"},
      {options->check || !isnan(settings->chains), "--check or --chains"},
      {options->needs_scores, "a comparison"},
      {!isnan(settings->eta), "--eta"},
      {!isnan(settings->lambda) && !vi_find_image_option(options), "--lambda"},
      {!isnan(settings->lambda_prior.shape) || !isnan(settings->tau_prior.shape) || !isnan(settings->adapt) ||
           settings->preset != VI_PRESET_DEFAULT,
       "hyperpriors"},
      {settings->profile_nu, "--profile-nu"},
      {family > VI_NOISE_GAUSSIAN && family != VI_NOISE_POISSON, "t or skewed noise"},
      {settings->correlation == VI_CORRELATION_AR1, "--correlation ar1"},
      {settings->scale_model > VI_SCALE_NONE && settings->scale_model != VI_SCALE_DEFAULT, "--scale-model"},
      {options->ends, "--ends"},
      {options->points || options->spacing || options->cell_weights, "--points, --spacing or --cell-weights"},
      {options->penalties.count > 0, "--penalty"}};
  return find_first_obstacle(obstacles, VI_COUNT(obstacles));
}

/* The first feature that the image solver does not support; or nullptr. */
static const char *find_obstacle(const vi_context *cx, const vi_builder *builder,
                                 const vi_image_model *image) {
  const vi_options *options = builder->options;
  const vi_problem *problem = builder->problem;
  const vi_array *arrays = problem->arrays;
  const vi_filter_sums psf = vi_sum_filter(image->psf);
  const bool is_stationary = options->settings.correlation == VI_CORRELATION_STATIONARY;
  const bool has_counts = options->settings.noise == VI_NOISE_POISSON;
  const bool is_diagonalised = image->psf.taps && (image->is_periodic || extends_boundary(options));
  const obstacle obstacles[] = {
      {builder->model->nonlinear, "a nonlinear model"},
      {options->kernel || builder->model->grid.position, "--kernel or --grid"},
      {cx->allreduce, "several ranks"},
      {problem->source.stacked, "complex data"},
      {!builder->model->matrix.values && !builder->map.ops && !image->psf.taps, "an H in GPU memory"},
      {options->prior && vi_find_choice(VI_IMAGE_PRIOR_NAMES, options->prior) < 0, "this --prior"},
      {vi_count_matrices(problem, VI_PRIOR_MATRIX, nullptr, nullptr) > 0, "a matrix L"},
      {options->prior_mean || arrays[VI_PRIOR_MEAN].values, "--prior-mean"},
      {options->extra || arrays[VI_EXTRA].values, "--extra"},
      {arrays[VI_NODES].values || arrays[VI_CELL_WEIGHTS].values, "--points or --cell-weights"},
      {arrays[VI_COVARIANCE].values, "a covariance"},
      {arrays[VI_NOISE_GROUPS].values, "noise groups"},
      {(has_counts || is_stationary) && arrays[VI_SIGMAS].values, "a sigma column with this noise"},
      {is_stationary && (has_counts || !isnan(options->settings.sigma)), "--noise poisson or --sigma"},
      {is_stationary && !is_diagonalised, "an H other than --psf with an extended or periodic boundary"},
      {fabs(psf.sum) < 1e-3 * psf.mass, "a psf that sums to zero"},
      {vi_count_elements(image->extents) < 4, "fewer than 4 unknowns"}};
  const char *name = find_unsupported_setting(options);
  return name ? name : find_first_obstacle(obstacles, VI_COUNT(obstacles));
}

/* A Gaussian or sparse prior with a named boundary stays with the other engines, which are exact for some. */
static bool is_preferred(const vi_builder *builder, const vi_image_model *image) {
  const vi_grid *grid = &builder->model->grid;
  if (grid->axis_count == 1)
    return false;
  if (image->psf.taps)
    return image->prior <= VI_IMAGE_TV || extends_boundary(builder->options);
  const bool needs_sites =
      image->prior == VI_IMAGE_TV || (image->prior == VI_IMAGE_AUTO && vi_has_bounds(builder));
  return builder->map.ops && needs_sites && grid->size >= MIN_TOMOGRAPHY_UNKNOWNS;
}

vi_status vi_choose_image_solver(vi_context *cx, vi_builder *builder, vi_image_model image) {
  const vi_options *options = builder->options;
  vi_model *model = builder->model;
  const char *option = vi_find_image_option(options);
  image.prior = options->prior ? (vi_image_prior_choice)vi_find_choice(VI_IMAGE_PRIOR_NAMES, options->prior)
                               : VI_IMAGE_AUTO;
  image.is_periodic = options->boundary == VI_BOUNDARY_PERIODIC;
  const char *obstacle_name = find_obstacle(cx, builder, &image);
  const bool is_short = (double)model->grid.size <= VI_DENSE_BREAK_EVEN_UNKNOWNS;
  if (option == EXTEND_OPTION && model->grid.axis_count == 1 && (is_short || obstacle_name))
    return VI_OK; /* vi_append_exterior_columns provides the boundary. */
  if (option && obstacle_name)
    return VI_INPUT_ERROR(cx, "%s does not go with %s", option, obstacle_name);
  if (obstacle_name || !(option || is_preferred(builder, &image)))
    return VI_OK;
  if (image.psf.taps && !image.is_periodic && !extends_boundary(options))
    VI_TRY(vi_create_convolution(cx, builder->pool, image.psf, image.extents, vi_get_boundary(options),
                                 &image.map));
  if (!image.psf.taps)
    image.map = builder->map = builder->map.ops ? builder->map : vi_make_dense_operator(&model->matrix);
  vi_image_model *copy = VI_NEW(builder->pool, vi_image_model, 1);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  *copy = image;
  model->image = copy;
  model->unordered = model->grid.axis_count > 1;
  builder->is_implicit = true;
  return vi_require_memory(cx, 12 * (double)vi_max(model->grid.size, builder->rows), "the image solver");
}
