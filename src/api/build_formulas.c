#include "api/build_formulas.h"

#include <string.h>

static constexpr int MAX_PREDICTION_POINTS = 100000;

/* The names that a formula may use: the parameters, and the variables in `columns`. */
typedef struct {
  const vi_parameter_map *map;
  const char *const *names; /* of the columns */
  vi_matrix columns;
  const char *hint; /* appended to the error for an undefined name */
  bool *used;       /* for each parameter, and then for each column */
} formula_scope;

size_t vi_find_parameter(const vi_parameter_map *map, const char *name) {
  size_t k = 0;
  while (k < map->count && strcmp(map->items[k].name, name) != 0)
    k++;
  return k;
}

const char *vi_format_set_quantity(const vi_builder *builder, const char *name, size_t set) {
  return vi_format_string(builder->pool, "%s[%s]", name, builder->problem->source.set_names[set]);
}

static vi_status resolve_name(vi_context *cx, const void *user, const char *name, const double **values,
                              size_t *stride) {
  const formula_scope *scope = user;
  const size_t parameter = vi_find_parameter(scope->map, name);
  if (parameter < scope->map->count) { /* With null values, the stride is a parameter index. */
    *values = nullptr;
    *stride = parameter;
    scope->used[parameter] = true;
    return VI_OK;
  }
  const size_t column = vi_find_name(scope->names, scope->columns.cols, name);
  if (column == scope->columns.cols)
    return VI_INPUT_ERROR(cx, "%s is not a parameter%s", name, scope->hint);
  *values = vi_get_column(scope->columns, column);
  *stride = scope->columns.row_stride;
  scope->used[scope->map->count + column] = true;
  return VI_OK;
}

static vi_status reset_used_names(vi_context *cx, vi_pool *pool, formula_scope *scope) {
  scope->used = VI_NEW(pool, bool, scope->map->count + scope->columns.cols);
  return vi_check_allocation(cx, pool);
}

/* The model's outputs are the real parts of all sets, and then for complex data their imaginary parts. Set k
 * starts at row set_starts[k] of each half; without that array, the sets have equal sizes. */
static vi_status compile_model(vi_context *cx, const vi_builder *builder, const char *text,
                               const size_t *set_starts, formula_scope *scope, vi_forward *forward) {
  const size_t set_count = scope->map->set_count;
  const size_t part_count = builder->model->stacked ? 2 : 1;
  const size_t part_rows = scope->columns.rows / part_count;
  vi_formula_segment *segments = VI_NEW(builder->pool, vi_formula_segment, part_count * set_count);
  vi_formula *parts[2];
  VI_TRY(reset_used_names(cx, builder->pool, scope));
  VI_TRY(vi_compile_complex_formula(cx, builder->pool, text, resolve_name, scope, parts));
  if (parts[1] && part_count == 1)
    return VI_INPUT_ERROR(cx, "j makes the formula complex, but the data are real; name both parts, as in "
                              "'re + j*im ~ ...', or take the formula's real, imag, abs or arg");
  if (!parts[1] && part_count == 2)
    return VI_INPUT_ERROR(cx, "the formula is real, but the data are complex; j is the imaginary unit");
  for (size_t k = 0; k < part_count * set_count; k++) {
    const size_t set = k % set_count;
    const size_t start = set_starts ? set_starts[set] : set * (part_rows / set_count);
    const size_t first_row = k / set_count * part_rows + start;
    segments[k] =
        (vi_formula_segment){.formula = parts[k / set_count],
                             .set = set,
                             .first_row = first_row,
                             .count = set_starts ? set_starts[set + 1] - start : part_rows / set_count,
                             .first_output = first_row};
  }
  return vi_create_formula_forward(cx, builder->pool, scope->map, segments, part_count * set_count, forward);
}

/* Up to one step in 20 may be a tie. */
static bool is_monotone(vi_matrix column) {
  size_t increase_count = 0, decrease_count = 0;
  for (size_t i = 1; i < column.rows; i++) {
    increase_count += !(VI_AT(column, i, 0) <= VI_AT(column, i - 1, 0));
    decrease_count += !(VI_AT(column, i, 0) >= VI_AT(column, i - 1, 0));
  }
  const size_t step_count = vi_max(increase_count, decrease_count);
  return step_count + 1 == column.rows ||
         (vi_min(increase_count, decrease_count) == 0 && 20 * (step_count + 1) >= 19 * column.rows);
}

/* The rows are ordered if some variable is monotone. The model is undefined in a row with a missing
 * variable, so that row's datum counts as missing. */
static vi_status build_model(vi_context *cx, const vi_builder *builder, const char *text,
                             const vi_parameter_map *map, vi_nonlinear_model *nonlinear) {
  formula_scope scope = {.map = map,
                         .names = builder->problem->variable_names,
                         .columns = {.rows = builder->rows},
                         .hint = " or a variable"};
  const vi_array variables = builder->problem->arrays[VI_VARIABLES];
  if (variables.values && variables.rows != builder->rows)
    return VI_INPUT_ERROR(cx, "the variables have %zu rows, but there are %zu data", variables.rows,
                          builder->rows);
  if (variables.values)
    scope.columns = vi_borrow_matrix(builder->pool, variables);
  bool *undefined = VI_NEW(builder->pool, bool, builder->rows);
  VI_TRY(compile_model(cx, builder, text, builder->problem->source.set_starts, &scope, &nonlinear->forward));
  for (size_t k = 0; k < map->count; k++)
    if (!scope.used[k])
      return VI_INPUT_ERROR(cx, "--%s names %s, which the model does not use",
                            map->items[k].is_fixed ? "fix" : "start", map->items[k].name);
  for (size_t v = 0; v < scope.columns.cols; v++)
    for (size_t i = 0; scope.used[map->count + v] && i < builder->rows; i++) {
      if (isinf(VI_AT(scope.columns, i, v)))
        return VI_INPUT_ERROR(cx, "%s is infinite in row %zu", scope.names[v],
                              vi_get_row_number(builder->model, i));
      undefined[i] = undefined[i] || isnan(VI_AT(scope.columns, i, v));
    }
  nonlinear->is_row_undefined = undefined;
  builder->model->unordered = true;
  const vi_matrix real_rows =
      vi_view_rows(scope.columns, 0, builder->rows / (builder->model->stacked ? 2 : 1));
  for (size_t v = 0; v < scope.columns.cols; v++)
    if (is_monotone(vi_view_columns(real_rows, v, 1)))
      builder->model->unordered = false;
  return vi_analyse_formula_forward(cx, builder->pool, nonlinear);
}

typedef struct {
  vi_formula_segment *segments;
  const char **names;
  size_t count;
} derived_list;

/* A quantity has a value for each set, unless all its parameters are shared or fixed. */
static vi_status add_derived(vi_context *cx, const vi_builder *builder, const vi_parameter_map *map,
                             const char *name, const char *text, derived_list *list) {
  formula_scope scope = {.map = map, .columns = {.rows = 1}, .hint = ""};
  vi_formula *formula;
  VI_TRY(reset_used_names(cx, builder->pool, &scope));
  VI_TRY(vi_compile_formula(cx, builder->pool, text, resolve_name, &scope, &formula));
  size_t set_count = 1;
  for (size_t k = 0; k < map->count; k++)
    if (scope.used[k])
      set_count = vi_max(set_count, vi_count_parameter_unknowns(map, &map->items[k]));
  for (size_t set = 0; set < set_count; set++) {
    const char *full_name = set_count > 1 ? vi_format_set_quantity(builder, name, set) : name;
    VI_TRY(vi_check_allocation(cx, builder->pool));
    if (set == 0 && vi_find_name(list->names, list->count, full_name) < list->count)
      return VI_INPUT_ERROR(cx, "it names %s twice", name);
    list->names[list->count] = full_name;
    list->segments[list->count] =
        (vi_formula_segment){.formula = formula, .set = set, .count = 1, .first_output = list->count};
    list->count++;
  }
  return VI_OK;
}

static vi_status build_derived(vi_context *cx, const vi_builder *builder, const vi_parameter_map *map,
                               vi_nonlinear_model *nonlinear) {
  const vi_string_list assignments = vi_split_string(builder->pool, builder->options->derive, ',');
  const size_t capacity = assignments.count * map->set_count;
  derived_list list = {.segments = VI_NEW(builder->pool, vi_formula_segment, capacity),
                       .names = VI_NEW(builder->pool, const char *, capacity)};
  VI_TRY(vi_check_allocation(cx, builder->pool));
  for (size_t k = 0; k < assignments.count; k++) {
    const char *name, *text;
    VI_TRY(vi_split_assignment(cx, builder->pool, "derive", assignments.items[k], &name, &text));
    VI_TRY(vi_prefix_error(cx, add_derived(cx, builder, map, name, text, &list), "--derive"));
  }
  nonlinear->derived = (vi_evaluator){.rows = list.count, .bounds = &builder->model->bounds};
  nonlinear->derived_names = list.names;
  return vi_create_formula_forward(cx, builder->pool, map, list.segments, list.count,
                                   &nonlinear->derived.forward);
}

/* Parses one variable's values: a number, or a range in the syntax of --grid. */
static vi_status parse_axis(vi_context *cx, vi_pool *pool, const char *text, vi_grid *axis) {
  double *value = vi_allocate_doubles(pool, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *axis = (vi_grid){.size = 1, .position = value};
  if (vi_parse_number(text, value))
    return VI_OK;
  return vi_is_grid_range(text) ? vi_parse_grid(cx, pool, text, axis)
                                : VI_INPUT_ERROR(cx, "a variable takes a number or A:B:N, not '%s'", text);
}

typedef struct {
  const char **names;
  vi_grid *axes;
  size_t count;
} axis_list;

/* The leading axes are `imaginary`, which is 0 or 1, for complex data; and `set`, from 1, for joined sets. */
static vi_status list_axes(vi_context *cx, const vi_builder *builder, size_t set_count,
                           vi_string_list assignments, axis_list *list) {
  *list = (axis_list){.names = VI_NEW(builder->pool, const char *, assignments.count + 2),
                      .axes = VI_NEW(builder->pool, vi_grid, assignments.count + 2)};
  VI_TRY(vi_check_allocation(cx, builder->pool));
  if (builder->model->stacked) {
    list->names[list->count] = "imaginary";
    VI_TRY(vi_create_uniform_grid(cx, builder->pool, 0, 1, 2, false, &list->axes[list->count++]));
  }
  if (set_count > 1) {
    list->names[list->count] = "set";
    VI_TRY(vi_create_uniform_grid(cx, builder->pool, 1, (double)set_count, set_count, false,
                                  &list->axes[list->count++]));
  }
  for (size_t v = 0; v < assignments.count; v++) {
    const char *value;
    VI_TRY(vi_split_assignment(cx, builder->pool, "predict", assignments.items[v], &list->names[list->count],
                               &value));
    VI_TRY(parse_axis(cx, builder->pool, value, &list->axes[list->count++]));
  }
  return VI_OK;
}

/* The points are the Cartesian product of the variables' values. The last variable varies fastest. */
static vi_status build_prediction(vi_context *cx, const vi_builder *builder, const char *text,
                                  const vi_parameter_map *map, vi_nonlinear_model *nonlinear) {
  const vi_string_list assignments = vi_split_string(builder->pool, builder->options->predict, ',');
  axis_list list;
  VI_TRY(list_axes(cx, builder, map->set_count, assignments, &list));
  size_t count = 1;
  for (size_t v = 0; v < list.count; v++) {
    count *= list.axes[v].size;
    if (count > MAX_PREDICTION_POINTS)
      return VI_INPUT_ERROR(cx, "there may be at most %d points", MAX_PREDICTION_POINTS);
  }
  const size_t first_variable = list.count - assignments.count;
  const vi_matrix points = vi_allocate_matrix(builder->pool, count, list.count);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  formula_scope scope = {.map = map,
                         .names = list.names + first_variable,
                         .columns = vi_view_columns(points, first_variable, assignments.count),
                         .hint = ", so it needs values"};
  nonlinear->predicted = (vi_evaluator){.rows = count, .bounds = &builder->model->bounds};
  VI_TRY(compile_model(cx, builder, text, nullptr, &scope, &nonlinear->predicted.forward));
  size_t stride = 1;
  for (size_t v = list.count; v-- > 0;) {
    if (v >= first_variable && !scope.used[map->count + v - first_variable])
      return VI_INPUT_ERROR(cx, "%s is not one of the model's variables, or is named twice", list.names[v]);
    for (size_t i = 0; i < count; i++)
      VI_AT(points, i, v) = list.axes[v].position[i / stride % list.axes[v].size];
    stride *= list.axes[v].size;
  }
  nonlinear->prediction = (vi_prediction){.names = list.names, .points = vi_as_array(points)};
  return VI_OK;
}

vi_status vi_build_formulas(vi_context *cx, const vi_builder *builder, const vi_parameter_map *map,
                            vi_nonlinear_model *nonlinear) {
  const char *model = builder->options->model;
  const char *tilde = model ? strchr(model, '~') : nullptr;
  if (tilde)
    model = tilde + 1 + strspn(tilde + 1, " ");
  if (model)
    VI_TRY(vi_prefix_error(cx, build_model(cx, builder, model, map, nonlinear), "--model"));
  if (builder->options->derive)
    VI_TRY(build_derived(cx, builder, map, nonlinear));
  if (!builder->options->predict)
    return VI_OK;
  if (!model)
    return VI_INPUT_ERROR(cx, "--predict needs a model that is a formula");
  return vi_prefix_error(cx, build_prediction(cx, builder, model, map, nonlinear), "--predict");
}
