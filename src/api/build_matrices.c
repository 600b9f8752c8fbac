/* The grid, H and the extra columns. */
#include "api/builder.h"

#include "api/build_image.h"
#include "api/device.h"
#include "base/formula.h"
#include <string.h>

static vi_status build_default_grid(vi_context *cx, const vi_builder *builder, vi_pilot_estimate extent) {
  if (!builder->choice.kernel->choose_default_grid)
    return VI_INPUT_ERROR(cx, "a kernel from a formula needs --grid");
  if (extent.size == 0)
    VI_TRY(builder->choice.kernel->choose_default_grid(cx, &builder->choice,
                                                       vi_scan_coordinates(builder->t, builder->rows),
                                                       &extent.first, &extent.last, &extent.size));
  return vi_create_uniform_grid(cx, builder->pool, extent.first, extent.last, extent.size,
                                builder->choice.kernel->has_log_grid, &builder->model->grid);
}

static vi_status build_grid(vi_context *cx, const vi_builder *builder, vi_pilot_estimate extent) {
  const vi_array positions = builder->problem->arrays[VI_GRID];
  const char *text = builder->options->grid;
  if (text && vi_is_grid_range(text))
    return vi_parse_grid(cx, builder->pool, text, &builder->model->grid);
  if (positions.values) {
    const double *position;
    VI_TRY(vi_copy_validated_vector(cx, builder->pool, positions, "the grid", 0, false, &position));
    return vi_create_grid_from_positions(cx, builder->pool, position, positions.rows * positions.cols,
                                         &builder->model->grid);
  }
  if (text)
    return vi_reject_unread_file(cx, "grid", text);
  size_t cols;
  vi_count_matrices(builder->problem, VI_MATRIX, nullptr, &cols);
  builder->model->grid = vi_make_index_grid(builder->model->nonlinear      ? builder->model->matrix.cols
                                            : builder->problem->psf.values ? builder->rows
                                                                           : cols);
  return builder->choice.kernel ? build_default_grid(cx, builder, extent) : VI_OK;
}

static vi_status build_matrix(vi_context *cx, vi_builder *builder, vi_pilot_estimate extent) {
  const vi_array given = builder->problem->arrays[VI_MATRIX];
  vi_model *model = builder->model;
  size_t cols;
  if (builder->options->psf && !builder->problem->psf.values)
    return vi_reject_unread_file(cx, "psf", builder->options->psf);
  if (vi_count_matrices(builder->problem, VI_MATRIX, nullptr, &cols) + (builder->options->kernel != nullptr) +
          (builder->problem->psf.values != nullptr) !=
      1)
    return VI_INPUT_ERROR(
        cx, "give either a matrix (--matrix) or a kernel (--kernel) or a point-spread function (--psf)");
  VI_TRY(build_grid(cx, builder, extent));
  if (builder->options->shape)
    VI_TRY(vi_reshape_grid(cx, builder->options->shape, &model->grid));
  if (builder->choice.kernel) {
    VI_TRY(vi_build_kernel_matrix(cx, builder->pool, &builder->choice,
                                  vi_scan_coordinates(builder->t, builder->rows), &model->grid,
                                  &model->matrix));
    return vi_check_entries(cx, model->matrix, "the kernel's matrix", false);
  }
  model->convolved = builder->problem->psf.values;
  cols = model->convolved ? builder->rows : cols;
  if (model->grid.size != cols)
    return VI_INPUT_ERROR(cx, "the grid has %zu points, but H has %zu columns", model->grid.size, cols);
  return given.values ? vi_validate_matrix(cx, builder->pool, given, "H", builder->rows, 0, &model->matrix)
                      : vi_build_operator(cx, builder);
}

static vi_status resolve_variable_t(vi_context *cx, const void *user, const char *name, const double **values,
                                    size_t *stride) {
  if (strcmp(name, "t") != 0)
    return VI_INPUT_ERROR(cx, "there is no such file, and a formula for an extra column knows t but not '%s'",
                          name);
  *values = user;
  *stride = 1;
  return user ? VI_OK : VI_INPUT_ERROR(cx, "the data have no column t; name one with --columns");
}

/* Returns true if the list held `keyword`, which may be nullptr. */
static bool remove_keyword(vi_string_list *words, const char *keyword) {
  const size_t count = words->count;
  words->count = 0;
  for (size_t i = 0; i < count; i++)
    if (!vi_equals_ignoring_case(words->items[i], keyword))
      words->items[words->count++] = words->items[i];
  return words->count < count;
}

/* Selects the kernel's extra columns, and removes the words that request them from the list. */
static vi_status select_kernel_extras(vi_context *cx, vi_builder *builder, bool has_background,
                                      vi_string_list *words) {
  const vi_kernel_spec *spec = &builder->choice;
  remove_keyword(words, "none");
  if (!spec->kernel)
    return VI_OK;
  for (size_t k = 0; k < VI_MAX_KERNEL_EXTRA_COLUMNS; k++) {
    const vi_extra_column *extra = &spec->kernel->extra_columns[k];
    const bool is_requested = remove_keyword(words, extra->keyword) || !extra->keyword ||
                              (has_background && vi_equals_ignoring_case(extra->keyword, "background"));
    if (extra->name && is_requested &&
        (!extra->is_needed || extra->is_needed(spec, vi_scan_coordinates(builder->t, builder->rows))))
      builder->kernel_extras[builder->kernel_extra_count++] = extra;
  }
  vi_extra_column *columns = VI_NEW(builder->pool, vi_extra_column, spec->parameter_count);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  for (size_t k = 0; k < spec->parameter_count; k++) {
    columns[k] =
        (vi_extra_column){.name = spec->parameters[k].name, .is_nonnegative = spec->parameters[k].lower == 0};
    builder->kernel_extras[builder->kernel_extra_count++] = &columns[k];
  }
  return VI_OK;
}

static vi_status build_extra(vi_context *cx, vi_builder *builder, vi_matrix data, vi_pilot_estimate extent) {
  const vi_array given = builder->problem->arrays[VI_EXTRA];
  vi_matrix from_file = {.rows = builder->rows};
  vi_string_list formulas = builder->options->extra && !given.values
                                ? vi_split_string(builder->pool, builder->options->extra, ',')
                                : (vi_string_list){};
  if (given.values)
    VI_TRY(vi_validate_matrix(cx, builder->pool, given, "the matrix of extra columns", builder->rows, 0,
                              &from_file));
  VI_TRY(select_kernel_extras(cx, builder, extent.has_background, &formulas));
  builder->model->stacked = builder->problem->source.stacked ||
                            (builder->choice.kernel && builder->choice.kernel->fill_imaginary_row);
  const size_t kernel_count = builder->kernel_extra_count,
               real_rows = builder->model->stacked ? builder->rows / 2 : builder->rows;
  const vi_matrix extra = builder->model->extra =
      vi_allocate_zero_matrix(builder->pool, builder->rows, kernel_count + formulas.count + from_file.cols);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  if (builder->choice.kernel)
    VI_TRY(vi_linearise_kernel(cx, builder, data, extent.unknowns));
  for (size_t k = 0; k < formulas.count; k++)
    VI_TRY(vi_prefix_error(cx,
                           vi_evaluate_formula_text(cx, formulas.items[k], resolve_variable_t, builder->t,
                                                    real_rows, vi_get_column(extra, kernel_count + k)),
                           "--extra"));
  vi_copy_matrix(from_file, vi_view_columns(extra, kernel_count, from_file.cols));
  VI_TRY(vi_check_entries(cx, extra, "the extra columns", false));
  return vi_append_exterior_columns(cx, builder);
}

vi_status vi_build_matrices(vi_context *cx, vi_builder *builder, vi_matrix data, vi_pilot_estimate extent) {
  builder->model->extra = (vi_matrix){.rows = builder->rows};
  VI_TRY(vi_is_nonlinear(builder->problem) ? vi_build_forward(cx, builder)
                                           : build_matrix(cx, builder, extent));
  VI_TRY(vi_parse_differences(cx, builder));
  if (!builder->model->nonlinear)
    VI_TRY(vi_build_field_options(cx, builder));
  VI_TRY(vi_select_engine_family(cx, builder));
  if (!builder->model->nonlinear)
    return build_extra(cx, builder, data, extent);
  VI_TRY(build_grid(cx, builder, extent));
  if (builder->model->grid.size != builder->model->matrix.cols)
    return VI_INPUT_ERROR(cx, "the grid has %zu points, but the model has %zu unknowns",
                          builder->model->grid.size, builder->model->matrix.cols);
  return builder->options->shape ? vi_reshape_grid(cx, builder->options->shape, &builder->model->grid)
                                 : VI_OK;
}
