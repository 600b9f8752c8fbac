/* The options of a prior on a field: --points, --spacing, --cell-weights and --prior matern. */
#include "api/build_field.h"

#include "driver/field_prior.h"
#include "model/prior/matern.h"

static bool is_given_cell_weight_choice(const vi_builder *builder, const char *choice) {
  return !builder->problem->arrays[VI_CELL_WEIGHTS].values &&
         vi_equals_ignoring_case(builder->options->cell_weights, choice);
}

static bool has_points(const vi_builder *builder) {
  return builder->options->points || builder->problem->arrays[VI_NODES].values;
}

static bool is_uniform(const vi_grid *grid) {
  const double step = (grid->coordinate[grid->size - 1] - grid->coordinate[0]) / (double)(grid->size - 1);
  for (size_t j = 1; j < grid->size; j++)
    if (fabs(grid->coordinate[j] - grid->coordinate[j - 1] - step) > 1e-3 * step)
      return false;
  return true;
}

/* True if an option asks for the Matern prior, and not merely allows it. */
static bool is_field_requested(const vi_builder *builder) {
  return vi_equals_ignoring_case(builder->options->prior, "matern") || has_points(builder) ||
         is_given_cell_weight_choice(builder, "auto");
}

const char *vi_find_dense_field_feature(const vi_builder *builder) {
  const vi_grid *grid = &builder->model->grid;
  if (has_points(builder))
    return "--points";
  if (is_given_cell_weight_choice(builder, "auto"))
    return "--cell-weights auto";
  const bool has_field = is_field_requested(builder) || builder->model->cell_weights;
  return has_field && grid->position && !is_uniform(grid) ? "a Matern prior on an uneven grid" : nullptr;
}

static vi_status build_spacing(vi_context *cx, const vi_builder *builder) {
  vi_grid *grid = &builder->model->grid;
  const char *text = builder->options->spacing;
  if (grid->position || has_points(builder))
    return VI_INPUT_ERROR(cx,
                          "--spacing does not go with --points, --grid or a kernel, which give positions");
  const vi_string_list words = vi_split_string(builder->pool, text, 'x');
  VI_TRY(vi_check_allocation(cx, builder->pool));
  if (words.count != 1 && words.count != grid->axis_count)
    return VI_INPUT_ERROR(cx, "--spacing %s has %zu cell sizes, but the unknowns have %zu %s", text,
                          words.count, grid->axis_count,
                          grid->axis_count == 1 ? "axis; --shape gives them more" : "axes");
  for (size_t axis = 0; axis < grid->axis_count; axis++) {
    double *size = &grid->spacing[axis];
    if (!vi_parse_number(words.items[words.count == 1 ? 0 : axis], size) || *size < 1e-50 || *size > 1e50)
      return VI_INPUT_ERROR(cx, "--spacing takes cell sizes from 1e-50 to 1e50, as in 5x25, not '%s'", text);
    if (fabs(log10(*size / grid->spacing[0])) > 6)
      return VI_INPUT_ERROR(cx, "--spacing %s has cell sizes whose ratio is above 1e6", text);
  }
  return VI_OK;
}

static vi_status build_nodes(vi_context *cx, const vi_builder *builder) {
  vi_grid *grid = &builder->model->grid;
  const vi_array given = builder->problem->arrays[VI_NODES];
  if (!given.values)
    return vi_reject_unread_file(cx, "points", builder->options->points);
  if (grid->axis_count > 1 || grid->position || builder->model->convolved)
    return VI_INPUT_ERROR(cx, "--points does not go with --shape, --grid, --psf or a kernel");
  vi_matrix nodes;
  VI_TRY(vi_validate_matrix(cx, builder->pool, given, "the array of points", 0, 0, &nodes));
  if (nodes.rows == 1)
    nodes = vi_view_transpose(nodes);
  if (nodes.rows != grid->size || nodes.cols > VI_MAX_AXES)
    return VI_INPUT_ERROR(cx,
                          "--points has %zu rows and %zu columns, but needs a row of 1 to 3 coordinates for "
                          "each of the %zu unknowns",
                          given.rows, given.cols, grid->size);
  if (!(vi_compute_node_diameter(nodes) > 0))
    return VI_INPUT_ERROR(cx, "--points has only one distinct point, so no length can be inferred");
  grid->nodes = vi_clone_matrix(builder->pool, nodes);
  return vi_check_allocation(cx, builder->pool);
}

static vi_status build_cell_weights(vi_context *cx, const vi_builder *builder) {
  const char *text = builder->options->cell_weights;
  const size_t size = builder->model->grid.size;
  const double *weights;
  VI_TRY(vi_copy_validated_vector(cx, builder->pool, builder->problem->arrays[VI_CELL_WEIGHTS],
                                  "the array of cell weights", size, false, &weights));
  if (!weights && text && vi_find_choice("auto|none", text) < 0)
    return vi_reject_unread_file(cx, "cell-weights", text);
  const double max_weight = weights ? vi_compute_max_abs(vi_as_column(weights, size)) : 0;
  for (size_t j = 0; weights && j < size; j++)
    if (!(weights[j] > 1e-12 * max_weight))
      return VI_INPUT_ERROR(
          cx, "cell weight %zu is %g, but each must be positive, and above 1e-12 of the largest", j + 1,
          weights[j]);
  builder->model->cell_weights = weights;
  return VI_OK;
}

vi_status vi_build_field_options(vi_context *cx, const vi_builder *builder) {
  const vi_options *options = builder->options;
  const bool has_weights = (options->cell_weights && !is_given_cell_weight_choice(builder, "none")) ||
                           builder->problem->arrays[VI_CELL_WEIGHTS].values;
  if ((cx->allreduce || builder->model->nonlinear) && (has_weights || is_field_requested(builder)))
    return VI_INPUT_ERROR(cx, "%s does not take --prior matern, --points or --cell-weights",
                          cx->allreduce ? "a problem on several ranks" : "a nonlinear model");
  if (options->spacing)
    VI_TRY(build_spacing(cx, builder));
  if (has_points(builder))
    VI_TRY(build_nodes(cx, builder));
  return build_cell_weights(cx, builder);
}

/* What keeps the Matern prior from this problem; or nullptr. */
static const char *find_obstacle(const vi_builder *builder) {
  const vi_options *options = builder->options;
  const bool is_other_prior = options->prior && vi_find_choice("auto|matern", options->prior) < 0;
  if (is_other_prior || vi_count_matrices(builder->problem, VI_PRIOR_MATRIX, nullptr, nullptr) > 0)
    return "a --prior other than auto and matern";
  if (options->penalties.count)
    return "--penalty";
  return options->ends ? "--ends" : vi_find_field_obstacle(&options->settings);
}

static bool is_field_by_default(const vi_context *cx, const vi_builder *builder) {
  const vi_model *model = builder->model;
  size_t long_axis_count = 0;
  for (size_t axis = 0; axis < model->grid.axis_count; axis++)
    long_axis_count += model->grid.shape[axis] > 1;
  const bool is_plain = !model->convolved && !builder->choice.kernel && !model->nonlinear && !cx->allreduce;
  return (long_axis_count > 1 && is_plain) || model->cell_weights;
}

vi_status vi_build_field_prior(vi_context *cx, const vi_builder *builder) {
  vi_model *model = builder->model;
  vi_grid *grid = &model->grid;
  const char *obstacle = find_obstacle(builder);
  model->is_matern = vi_equals_ignoring_case(builder->options->prior, "matern");
  if (obstacle && is_field_requested(builder)) {
    const char *option = has_points(builder) ? "--points" : "--cell-weights auto";
    return VI_INPUT_ERROR(cx, "%s does not go with %s", model->is_matern ? "--prior matern" : option,
                          obstacle);
  }
  if (obstacle || !(is_field_requested(builder) || is_field_by_default(cx, builder)))
    return VI_OK;
  if (grid->position && is_uniform(grid))
    grid->spacing[0] = (grid->coordinate[grid->size - 1] - grid->coordinate[0]) / (double)(grid->size - 1);
  else if (grid->position)
    grid->nodes = vi_as_column(grid->coordinate, grid->size);
  if (grid->nodes.values)
    VI_TRY(vi_require_memory(cx, 3 * vi_square((double)grid->size), "a Matern prior on scattered points"));
  const bool is_default = !builder->options->cell_weights && !model->cell_weights && !model->is_matern;
  model->infers_cell_weights =
      (is_default || is_given_cell_weight_choice(builder, "auto")) && !builder->is_implicit;
  model->prior_choice = VI_PRIOR_AUTO;
  model->prior = (vi_prior){.name = "matern", .penalty = vi_make_identity_penalty(grid->size)};
  if (!builder->is_implicit)
    return VI_OK;
  /* Its pattern gives the cost of the sparse engine. */
  const vi_matern_shape shape = {.order = 1, .length = {1, 1, 1}};
  return vi_create_matern_prior(cx, builder->pool, grid, &shape, nullptr, VI_OPERATOR_ONLY, &model->prior);
}
