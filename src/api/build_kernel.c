/* A kernel's spec from the options, and the tangent of its model.
 *
 * About an estimate (x0, z0, theta0), the model F = g(H(theta) x) + E(theta) z is replaced by
 *
 *   offset + g'(H x0) H x + E z + J (theta - origin),   J = dF / dtheta.
 *
 * Each parameter is thus the coefficient of an extra column, and every prior integrates it out with the
 * others. */
#include "api/builder.h"

#include <string.h>

static constexpr double DIFFERENCE_STEP = 1e-4; /* in units of a parameter's scale */

/* An empty field leaves `*bound` unchanged. */
static bool parse_bound(const char *text, double *bound) {
  return vi_find_choice("|inf|-inf|+inf", text) >= 0 || vi_parse_number(text, bound);
}

static vi_kernel_parameter *find_parameter(vi_kernel_spec *spec, const char *name) {
  for (size_t k = 0; k < VI_MAX_KERNEL_PARAMETERS; k++)
    if (spec->parameters[k].name && strcmp(spec->parameters[k].name, name) == 0)
      return &spec->parameters[k];
  return nullptr;
}

static bool contains_word(const char *formula, const char *name) {
  static const char WORD_CHARACTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  for (const char *word = formula; *word;) {
    const size_t length = strspn(word, WORD_CHARACTERS);
    if (length == strlen(name) && strncmp(word, name, length) == 0)
      return true;
    word += vi_max(length, 1);
  }
  return false;
}

static vi_status parse_starts(vi_context *cx, vi_pool *pool, const char *text, vi_kernel_spec *spec) {
  const vi_string_list assignments = vi_split_string(pool, text, ',');
  if (assignments.count > VI_MAX_KERNEL_PARAMETERS)
    return VI_INPUT_ERROR(cx, "a kernel may have %d parameters, but --start names %zu",
                          VI_MAX_KERNEL_PARAMETERS, assignments.count);
  for (size_t k = 0; k < assignments.count; k++) {
    const char *name, *number;
    double value;
    VI_TRY(vi_split_assignment(cx, pool, "start", assignments.items[k], &name, &number));
    if (!vi_parse_number(number, &value))
      return VI_INPUT_ERROR(cx, "--start %s: '%s' is not a finite number", name, number);
    if (find_parameter(spec, name) || vi_find_choice("t|x", name) >= 0)
      return VI_INPUT_ERROR(cx, "--start names %s, which is already a parameter or a variable", name);
    if (!contains_word(spec->formula, name))
      return VI_INPUT_ERROR(cx, "--start names %s, which the kernel does not use", name);
    spec->parameters[k] =
        (vi_kernel_parameter){.name = name, .value = value, .lower = -INFINITY, .upper = INFINITY};
  }
  return vi_check_allocation(cx, pool);
}

static vi_status parse_bounds(vi_context *cx, vi_pool *pool, const char *text, vi_kernel_spec *spec) {
  const vi_string_list assignments = vi_split_string(pool, text, ',');
  for (size_t k = 0; k < assignments.count; k++) {
    const char *name, *range;
    VI_TRY(vi_split_assignment(cx, pool, "bounds", assignments.items[k], &name, &range));
    vi_kernel_parameter *parameter = find_parameter(spec, name);
    if (!parameter)
      return VI_INPUT_ERROR(cx, "--bounds names %s, which --start does not", name);
    const vi_string_list fields = vi_split_string(pool, range, ':');
    VI_TRY(vi_check_allocation(cx, pool));
    if (fields.count != 2 || !parse_bound(fields.items[0], &parameter->lower) ||
        !parse_bound(fields.items[1], &parameter->upper) || !(parameter->lower < parameter->upper))
      return VI_INPUT_ERROR(cx, "--bounds %s takes LOW:HIGH with LOW below HIGH, not '%s'", name, range);
    parameter->value = fmin(fmax(parameter->value, parameter->lower), parameter->upper);
  }
  return vi_check_allocation(cx, pool);
}

/* Rejects options that would otherwise be ignored. */
static vi_status check_options(vi_context *cx, const vi_builder *builder) {
  const vi_options *options = builder->options;
  const vi_kernel *kernel = builder->choice.kernel;
  if ((options->start || options->bounds) && !builder->choice.formula)
    return VI_INPUT_ERROR(
        cx, "--start and --bounds are for nonlinear models, and for a kernel that is a formula");
  if ((options->irf || builder->problem->arrays[VI_IRF].values) && kernel != &vi_decay_kernel)
    return VI_INPUT_ERROR(cx, "--irf is for --kernel decay");
  if (options->irf && !builder->problem->arrays[VI_IRF].values)
    return vi_reject_unread_file(cx, "irf", options->irf);
  const vi_array *arrays = builder->problem->arrays;
  if ((options->t2 || options->grid2 || arrays[VI_POINTS2].values || arrays[VI_GRID2].values) &&
      !(kernel && kernel->has_two_axes))
    return VI_INPUT_ERROR(cx, "--t2 and --grid2 are for the kernels t1t2, t2t2 and dt2");
  const double optics[] = {options->temperature, options->viscosity, options->refractive_index,
                           options->wavelength, options->angle};
  for (size_t k = 0; k < VI_COUNT(optics); k++)
    if (!isnan(optics[k]) && kernel != &vi_dls_kernel)
      return VI_INPUT_ERROR(
          cx,
          "--temperature, --viscosity, --refractive-index, --wavelength and --angle are for --kernel dls");
  if (kernel && !builder->t)
    return VI_INPUT_ERROR(cx, "a kernel needs the coordinates t of the data");
  return VI_OK;
}

vi_status vi_build_kernel_spec(vi_context *cx, vi_builder *builder) {
  const vi_options *options = builder->options;
  vi_kernel_spec *spec = &builder->choice;
  if (options->kernel)
    VI_TRY(vi_parse_kernel(cx, options->kernel, spec));
  VI_TRY(check_options(cx, builder));
  if (!spec->kernel)
    return VI_OK;
  const int unit_index = options->t_unit ? vi_find_choice("s|ms|us|ns", options->t_unit) : 0;
  if (unit_index < 0)
    return VI_INPUT_ERROR(cx, "--t-unit takes s|ms|us|ns, not '%s'", options->t_unit);
  spec->instrument = (vi_instrument){.temperature = options->temperature,
                                     .viscosity = options->viscosity,
                                     .refractive_index = options->refractive_index,
                                     .wavelength = options->wavelength,
                                     .angle = options->angle,
                                     .t_unit = options->t_unit ? pow(1e-3, unit_index) : NAN};
  VI_TRY(vi_copy_validated_vector(cx, builder->pool, builder->problem->arrays[VI_IRF],
                                  "the instrument response", builder->rows, false, &spec->instrument.irf));
  if (options->start)
    VI_TRY(parse_starts(cx, builder->pool, options->start, spec));
  if (options->bounds)
    VI_TRY(parse_bounds(cx, builder->pool, options->bounds, spec));
  if (!spec->kernel->prepare)
    return VI_OK;
  return spec->kernel->prepare(cx, builder->pool, vi_scan_coordinates(builder->t, builder->rows), spec);
}

/* Fills the kernel's own extra columns. */
static void fill_extra_columns(const vi_builder *builder, const vi_kernel_spec *spec, vi_matrix extra) {
  const size_t real_rows = builder->model->stacked ? builder->rows / 2 : builder->rows;
  for (size_t k = 0; k < extra.cols; k++)
    for (size_t i = 0; i < builder->rows; i++)
      VI_AT(extra, i, k) = builder->kernel_extras[k]->evaluate(spec, builder->t[i], i >= real_rows);
}

static void evaluate_model(const vi_kernel *kernel, vi_matrix matrix, vi_matrix extra, const double *unknowns,
                           vi_matrix values) {
  vi_gemm(1, matrix, vi_as_column(unknowns, matrix.cols), 0, values);
  for (size_t i = 0; kernel->is_squared && i < values.rows; i++)
    values.values[i] = vi_square(values.values[i]);
  if (extra.cols > 0)
    vi_gemm(1, extra, vi_as_column(unknowns + matrix.cols, extra.cols), 1, values);
}

/* A forward difference. `values` holds the model at the builder's spec. */
static vi_status differentiate_model(vi_context *cx, const vi_builder *builder, size_t parameter,
                                     const double *unknowns, vi_matrix values, vi_matrix derivative) {
  VI_SCRATCH(scratch);
  vi_kernel_spec spec = builder->choice;
  const double step = DIFFERENCE_STEP * spec.parameters[parameter].scale;
  spec.parameters[parameter].value += step;
  vi_matrix matrix;
  const vi_matrix extra =
      vi_allocate_matrix(&scratch, builder->rows, builder->kernel_extra_count - spec.parameter_count);
  VI_TRY(vi_build_kernel_matrix(cx, &scratch, &spec, vi_scan_coordinates(builder->t, builder->rows),
                                &builder->model->grid, &matrix));
  fill_extra_columns(builder, &spec, extra);
  evaluate_model(spec.kernel, matrix, extra, unknowns, derivative);
  vi_axpy(-1, values, derivative);
  vi_scale_matrix(derivative, 1 / step);
  return VI_OK;
}

/* u^2 has the tangent 2 u0 u - u0^2. Without an estimate, u0^2 is the data less their minimum. */
static void linearise_square(vi_matrix matrix, vi_matrix data, const double *unknowns, double *offset) {
  double min_datum = INFINITY;
  for (size_t i = 0; i < data.rows; i++)
    min_datum = fmin(min_datum, VI_AT(data, i, 0));
  for (size_t i = 0; i < matrix.rows; i++) {
    const vi_matrix row = vi_view_columns(vi_view_transpose(matrix), i, 1);
    const double root =
        unknowns ? vi_dot(row.values, unknowns, row.rows) : sqrt(fmax(VI_AT(data, i, 0) - min_datum, 0));
    vi_scale_matrix(row, 2 * root);
    offset[i] -= root * root;
  }
}

vi_status vi_linearise_kernel(vi_context *cx, const vi_builder *builder, vi_matrix data,
                              const double *unknowns) {
  VI_SCRATCH(scratch);
  const vi_kernel_spec *spec = &builder->choice;
  vi_model *model = builder->model;
  const vi_matrix extra =
      vi_view_columns(model->extra, 0, builder->kernel_extra_count - spec->parameter_count);
  fill_extra_columns(builder, spec, extra);
  if (spec->parameter_count == 0 && !spec->kernel->is_squared)
    return VI_OK;
  const vi_matrix offset = vi_allocate_zero_matrix(builder->pool, builder->rows, 1);
  const vi_matrix values = vi_allocate_matrix(&scratch, builder->rows, 1);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (unknowns)
    evaluate_model(spec->kernel, model->matrix, extra, unknowns, values);
  for (size_t k = 0; unknowns && k < spec->parameter_count; k++) {
    const vi_matrix derivative = vi_view_columns(model->extra, extra.cols + k, 1);
    VI_TRY(differentiate_model(cx, builder, k, unknowns, values, derivative));
    vi_axpy(vi_get_parameter_origin(&spec->parameters[k]) - spec->parameters[k].value, derivative, offset);
  }
  if (spec->kernel->is_squared)
    linearise_square(model->matrix, data, unknowns, offset.values);
  model->data_offset = vi_compute_max_abs(offset) == 0 ? nullptr : offset.values;
  return VI_OK;
}
