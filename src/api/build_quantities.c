/* Builds the list of derived quantities: the kernel's, the areas, the extra coefficients and the
 * functionals. */
#include "api/builder.h"

#include <string.h>

static vi_status add_areas(vi_context *cx, const vi_builder *builder, vi_quantity_list *list) {
  const vi_grid *grid = &builder->model->grid;
  const vi_string_list ranges = vi_split_string(builder->pool, builder->options->area, ',');
  for (size_t k = 0; k < ranges.count; k++) {
    const vi_string_list limits = vi_split_string(builder->pool, ranges.items[k], ':');
    VI_TRY(vi_check_allocation(cx, builder->pool));
    double from, to;
    if (limits.count != 2 || !vi_parse_number(limits.items[0], &from) ||
        !vi_parse_number(limits.items[1], &to) || from > to)
      return VI_INPUT_ERROR(cx, "--area takes A:B with A below B, not '%s'", ranges.items[k]);
    if (to < vi_get_node_position(grid, 0) || from > vi_get_node_position(grid, grid->size - 1))
      return VI_INPUT_ERROR(cx, "--area %s lies outside the unknowns, which run from %g to %g",
                            ranges.items[k], vi_get_node_position(grid, 0),
                            vi_get_node_position(grid, grid->size - 1));
    double *weights;
    VI_TRY(vi_add_sum(cx, list, vi_format_string(builder->pool, "area(%s)", ranges.items[k]), &weights));
    vi_compute_area_weights(grid, from, to, weights);
  }
  return vi_check_allocation(cx, builder->pool);
}

static vi_status add_functionals(vi_context *cx, const vi_builder *builder, vi_quantity_list *list) {
  vi_array array = builder->problem->arrays[VI_FUNCTIONALS];
  const size_t size = builder->model->grid.size;
  if (!array.values)
    return builder->options->functional
               ? vi_reject_unread_file(cx, "functional", builder->options->functional)
               : VI_OK;
  if (array.cols != size && array.rows == size) /* Accept the transpose. */
    array = (vi_array){.values = array.values,
                       .rows = array.cols,
                       .cols = array.rows,
                       .row_stride = array.col_stride,
                       .col_stride = array.row_stride};
  vi_matrix functionals;
  VI_TRY(vi_validate_matrix(cx, builder->pool, array, "the matrix of functionals", 0, size, &functionals));
  for (size_t k = 0; k < functionals.rows; k++) {
    double *weights;
    VI_TRY(vi_add_sum(cx, list, vi_format_string(builder->pool, "functional%zu", k + 1), &weights));
    vi_copy_matrix(vi_view_transpose(vi_view_rows(functionals, k, 1)), vi_as_column(weights, size));
  }
  return VI_OK;
}

static bool is_nonnegative(const vi_model *model) {
  for (size_t j = 0; j < model->grid.size; j++)
    if (!model->bounds.low || model->bounds.low[j] < 0)
      return false;
  return true;
}

bool vi_has_peaks(const vi_builder *builder) {
  const vi_model *model = builder->model;
  const vi_kernel *kernel = builder->choice.kernel;
  return model->grid.position && model->grid.axis_count == 1 && !model->nonlinear &&
         (is_nonnegative(model) || (kernel && kernel->edge_sensitive_quantities));
}

static bool has_quantity(const vi_quantity_list *list, const char *name) {
  for (size_t k = 0; k < list->count; k++)
    if (strcmp(list->items[k].name, name) == 0)
      return true;
  return false;
}

/* Adds those that the kernel has not. */
static vi_status add_moments(vi_context *cx, const vi_builder *builder, vi_quantity_list *list) {
  const vi_grid *grid = &builder->model->grid;
  if (!has_quantity(list, "area"))
    VI_TRY(vi_add_area(cx, &builder->choice, grid, list));
  if (!is_nonnegative(builder->model))
    return VI_OK;
  if (!has_quantity(list, "mean"))
    VI_TRY(vi_add_mean(cx, grid, list));
  return vi_add_shape_statistics(cx, list);
}

static double evaluate_parameter(const vi_statistic *statistic, const vi_grid *, const double *unknowns) {
  return statistic->constant + unknowns[statistic->first];
}

static vi_status add_extra_coefficient(vi_context *cx, const vi_builder *builder, size_t column,
                                       vi_quantity_list *list) {
  const size_t index = builder->model->grid.size + column;
  const size_t first_parameter = vi_get_first_parameter_index(builder);
  const bool is_kernel_column = column < builder->kernel_extra_count;
  const char *name = is_kernel_column ? builder->kernel_extras[column]->name
                                      : vi_format_string(builder->pool, "extra%zu",
                                                         column + 1 - builder->kernel_extra_count);
  if (is_kernel_column && index >= first_parameter) {
    const double origin = vi_get_parameter_origin(&builder->choice.parameters[index - first_parameter]);
    return vi_add_statistic(
        cx, list,
        (vi_statistic){.name = name, .evaluate = evaluate_parameter, .first = index, .constant = origin});
  }
  double *weights;
  VI_TRY(vi_add_sum(cx, list, name, &weights));
  weights[index] = 1;
  return VI_OK;
}

vi_status vi_build_quantities(vi_context *cx, const vi_builder *builder, vi_quantity_list *list) {
  const vi_model *model = builder->model;
  *list = (vi_quantity_list){.pool = builder->pool, .unknown_count = model->grid.size + model->extra.cols};
  if (builder->choice.kernel)
    VI_TRY(builder->choice.kernel->add_quantities(cx, &builder->choice, &model->grid, list));
  if (vi_has_peaks(builder))
    VI_TRY(add_moments(cx, builder, list));
  if (builder->options->area)
    VI_TRY(add_areas(cx, builder, list));
  for (size_t k = 0; k < model->extra.cols; k++)
    VI_TRY(add_extra_coefficient(cx, builder, k, list));
  return add_functionals(cx, builder, list);
}
