/* Builds the parameters of a nonlinear model: their names, starting values, bounds and priors. */
#include "api/build_formulas.h"

#include "infer/method.h"
#include "model/nonlinear/fixed_parameters.h"
#include "model/nonlinear/jacobian_operator.h"
#include "operator/low_rank.h"
#include <string.h>

vi_status vi_split_assignment(vi_context *cx, vi_pool *pool, const char *option, const char *text,
                              const char **name, const char **value) {
  const char *equals_sign = strchr(text, '=');
  const vi_string_list fields = vi_split_string(pool, text, '=');
  VI_TRY(vi_check_allocation(cx, pool));
  if (!equals_sign || fields.count < 2 || !*fields.items[0] || !*fields.items[1])
    return VI_INPUT_ERROR(
        cx, "--%s takes NAME=VALUE, with commas between several and points in decimals, not '%s'", option,
        text);
  *name = fields.items[0];
  *value = equals_sign + 1 + strspn(equals_sign + 1, " ");
  return VI_OK;
}

typedef vi_status value_parser(vi_context *cx, const char *value, size_t parameter, void *output);

/* True for the unknown `name` itself, and for its copy in any set, name[SET]. */
static bool is_unknown_named(const char *unknown, const char *name) {
  const size_t length = strlen(name);
  return strncmp(unknown, name, length) == 0 && (unknown[length] == '\0' || unknown[length] == '[');
}

static bool is_fixed_by_option(const vi_builder *builder, const char *name) {
  const char *text = builder->options->fix;
  const vi_string_list assignments = text ? vi_split_string(builder->pool, text, ',') : (vi_string_list){};
  for (size_t k = 0; k < assignments.count; k++)
    if (strcspn(assignments.items[k], " =") == strlen(name) &&
        strncmp(assignments.items[k], name, strlen(name)) == 0)
      return true;
  return false;
}

/* Parses a list such as a=1,b=2, and calls `parse` with each value and the index of each unknown that it
 * names. An entry for a fixed parameter has no effect. */
static vi_status parse_assignments(vi_context *cx, const vi_builder *builder, const char *option,
                                   const char *text, value_parser *parse, void *output) {
  const size_t size = builder->model->matrix.cols;
  const vi_string_list assignments = text ? vi_split_string(builder->pool, text, ',') : (vi_string_list){};
  bool *seen = VI_NEW(builder->pool, bool, size);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  for (size_t k = 0; k < assignments.count; k++) {
    const char *name, *value;
    VI_TRY(vi_split_assignment(cx, builder->pool, option, assignments.items[k], &name, &value));
    bool is_known = is_fixed_by_option(builder, name);
    VI_TRY(vi_check_allocation(cx, builder->pool));
    for (size_t j = 0; j < size; j++) {
      if (!is_unknown_named(builder->model->nonlinear->names[j], name))
        continue;
      if (seen[j])
        return VI_INPUT_ERROR(cx, "--%s names %s twice", option, name);
      seen[j] = is_known = true;
      VI_TRY(vi_prefix_error(cx, parse(cx, value, j, output), "--%s %s", option, name));
    }
    if (!is_known)
      return VI_INPUT_ERROR(cx, "--%s names %s, which is not a parameter", option, name);
  }
  return VI_OK;
}

static vi_status parse_prior(vi_context *cx, const char *value, size_t j, void *priors) {
  return vi_parse_parameter_prior(cx, value, (vi_parameter_prior *)priors + j);
}

/* An empty or infinite bound leaves `*bound` unchanged. */
static bool parse_bound(const char *text, const char *unbounded_spellings, double *bound) {
  return vi_find_choice(unbounded_spellings, text) >= 0 || vi_parse_number(text, bound);
}

static vi_status parse_bounds(vi_context *cx, const char *value, size_t j, void *table) {
  VI_SCRATCH(scratch);
  const vi_string_list fields = vi_split_string(&scratch, value, ':');
  VI_TRY(vi_check_allocation(cx, &scratch));
  const vi_matrix bounds = *(vi_matrix *)table;
  if (fields.count != 2 || !parse_bound(fields.items[0], "|-inf", &VI_AT(bounds, j, 0)) ||
      !parse_bound(fields.items[1], "|inf|+inf", &VI_AT(bounds, j, 1)))
    return VI_INPUT_ERROR(cx, "bounds are LOW:HIGH, of which either may be left out, not '%s'", value);
  return VI_OK;
}

vi_status vi_add_parameter_bounds(vi_context *cx, const vi_builder *builder, vi_matrix table) {
  const vi_nonlinear_model *nonlinear = builder->model->nonlinear;
  VI_TRY(parse_assignments(cx, builder, "bounds", builder->options->bounds, parse_bounds, &table));
  for (size_t j = 0; j < table.rows; j++) {
    const bool has_positive_support = nonlinear->priors && nonlinear->priors[j].family > VI_NORMAL;
    if (has_positive_support && !(nonlinear->start[j] > 0))
      return VI_INPUT_ERROR(cx, "%s starts at %g, but its prior is for positive values", nonlinear->names[j],
                            nonlinear->start[j]);
    if (has_positive_support)
      VI_AT(table, j, 0) = fmax(VI_AT(table, j, 0), 0);
  }
  return VI_OK;
}

/* Clips the starting values to the bounds. */
void vi_clip_start(const vi_builder *builder) {
  double *start = builder->model->nonlinear->start;
  for (size_t j = 0; j < builder->model->grid.size; j++)
    start[j] = vi_clip_to_bounds(&builder->model->bounds, j, start[j]);
}

/* A callback supplies the names of its parameters, or they default to x.1, x.2, ... */
static vi_status list_callback_parameters(vi_context *cx, const vi_builder *builder, vi_parameter_map *map) {
  const vi_forward *forward = &builder->problem->forward;
  map->count = forward->unknown_count;
  map->items = VI_NEW(builder->pool, vi_named_parameter, map->count);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  for (size_t k = 0; k < map->count; k++)
    map->items[k].name = forward->names ? vi_format_string(builder->pool, "%s", forward->names[k])
                                        : vi_format_string(builder->pool, "x.%zu", k + 1);
  return vi_check_allocation(cx, builder->pool);
}

/* Sets the values that --start or --fix lists. For a formula, a new name adds a parameter. */
static vi_status set_parameter_values(vi_context *cx, const vi_builder *builder, bool is_fixed,
                                      vi_parameter_map *map) {
  const char *option = is_fixed ? "fix" : "start";
  const char *text = is_fixed ? builder->options->fix : builder->options->start;
  const vi_string_list assignments = text ? vi_split_string(builder->pool, text, ',') : (vi_string_list){};
  const size_t capacity = map->count + assignments.count;
  bool *seen = VI_NEW(builder->pool, bool, capacity);
  map->items = vi_reserve_capacity(builder->pool, map->items, capacity, sizeof *map->items);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  for (size_t k = 0; k < assignments.count; k++) {
    const char *name, *value;
    VI_TRY(vi_split_assignment(cx, builder->pool, option, assignments.items[k], &name, &value));
    const size_t index = vi_find_parameter(map, name);
    if (index == map->count && !builder->options->model)
      return VI_INPUT_ERROR(cx, "--%s names %s, which is not a parameter", option, name);
    if (seen[index])
      return VI_INPUT_ERROR(cx, "--%s names %s twice", option, name);
    seen[index] = true;
    map->count = vi_max(map->count, index + 1);
    map->items[index] = (vi_named_parameter){.name = name, .is_fixed = is_fixed};
    if (!vi_parse_number(value, &map->items[index].start))
      return VI_INPUT_ERROR(cx, "--%s %s: '%s' is not a finite number", option, name, value);
  }
  return VI_OK;
}

static vi_status mark_shared_parameters(vi_context *cx, const vi_builder *builder, vi_parameter_map *map) {
  if (!builder->options->shared)
    return VI_OK;
  if (map->set_count == 1 || !builder->options->model)
    return VI_INPUT_ERROR(cx, "--shared needs a formula and several data sets, from --by or several files");
  const vi_string_list names = vi_split_string(builder->pool, builder->options->shared, ',');
  VI_TRY(vi_check_allocation(cx, builder->pool));
  for (size_t k = 0; k < names.count; k++) {
    const size_t index = vi_find_parameter(map, names.items[k]);
    if (index == map->count)
      return VI_INPUT_ERROR(cx, "--shared names %s, which is not a parameter", names.items[k]);
    map->items[index].is_shared = true;
  }
  return VI_OK;
}

static vi_status build_parameter_map(vi_context *cx, const vi_builder *builder, vi_parameter_map *map) {
  const vi_options *options = builder->options;
  *map = (vi_parameter_map){.set_count = vi_max(builder->problem->source.set_count, 1)};
  if (options->model && !options->start)
    return VI_INPUT_ERROR(cx, "a formula needs --start, which names its parameters, as in --start a=1,b=0.5");
  if (!options->model) {
    const double *start;
    VI_TRY(list_callback_parameters(cx, builder, map));
    VI_TRY(vi_copy_validated_vector(cx, builder->pool, builder->problem->arrays[VI_START], "the start",
                                    map->count, false, &start));
    for (size_t k = 0; start && k < map->count; k++)
      map->items[k].start = start[k];
  }
  VI_TRY(set_parameter_values(cx, builder, false, map));
  VI_TRY(set_parameter_values(cx, builder, true, map));
  VI_TRY(mark_shared_parameters(cx, builder, map));
  for (size_t k = 0; k < map->count; k++) {
    map->items[k].first_unknown = map->unknown_count;
    map->unknown_count += vi_count_parameter_unknowns(map, &map->items[k]);
  }
  return map->unknown_count > 0 ? VI_OK : VI_INPUT_ERROR(cx, "the model has no unknowns");
}

static vi_status list_unknowns(vi_context *cx, const vi_builder *builder, const vi_parameter_map *map,
                               vi_nonlinear_model *nonlinear) {
  const char **names = VI_NEW(builder->pool, const char *, map->unknown_count);
  nonlinear->names = names;
  nonlinear->start = vi_allocate_doubles(builder->pool, map->unknown_count);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  for (const vi_named_parameter *item = map->items; item < map->items + map->count; item++) {
    const size_t count = vi_count_parameter_unknowns(map, item);
    for (size_t set = 0; set < count; set++) {
      names[item->first_unknown + set] =
          count > 1 ? vi_format_set_quantity(builder, item->name, set) : item->name;
      nonlinear->start[item->first_unknown + set] = item->start;
    }
  }
  return vi_check_allocation(cx, builder->pool);
}

/* The cost is never measured, because the answer would then depend on the machine and its load. */
static vi_status adopt_callbacks(vi_context *cx, const vi_builder *builder, const vi_parameter_map *map,
                                 vi_forward *forward) {
  *forward = builder->problem->forward;
  if (!forward->jvp != !forward->vjp)
    return VI_INPUT_ERROR(cx, "a model needs both jvp and vjp, or neither");
  if (!!forward->jacobian + !!forward->jvp + !!forward->sparse_jacobian > 1)
    return VI_INPUT_ERROR(cx, "give one form of the Jacobian: dense, sparse, or jvp with vjp");
  if (!(forward->seconds > 0))
    forward->seconds = map->unknown_count <= VI_MAX_CURVE_PARAMETERS ? VI_ASSUMED_CURVE_SECONDS
                                                                     : VI_ASSUMED_SIMULATOR_SECONDS;
  return builder->options->fix ? vi_fix_callback_parameters(cx, builder->pool, map, builder->rows, forward)
                               : VI_OK;
}

static vi_status build_priors(vi_context *cx, const vi_builder *builder, vi_nonlinear_model *nonlinear) {
  const vi_options *options = builder->options;
  if (!options->param_prior)
    return VI_OK;
  if ((options->prior && !vi_equals_ignoring_case(options->prior, "none")) || options->penalties.count ||
      vi_count_matrices(builder->problem, VI_PRIOR_MATRIX, nullptr, nullptr) || options->prior_mean ||
      !isnan(fmax(options->settings.eta, options->settings.lambda)) ||
      options->settings.method == VI_TIKHONOV)
    return VI_INPUT_ERROR(cx, "--param-prior has no weight, so it does not go with --prior, --penalty, "
                              "--prior-mean, --eta, --lambda or tikhonov");
  vi_parameter_prior *priors = VI_NEW(builder->pool, vi_parameter_prior, builder->model->matrix.cols);
  VI_TRY(parse_assignments(cx, builder, "param-prior", options->param_prior, parse_prior, priors));
  if (options->settings.method == VI_LSQ)
    vi_append_warning(builder->pool, &builder->model->notes,
                      "lsq uses no prior, so --param-prior has no effect");
  else
    nonlinear->priors = priors;
  return VI_OK;
}

/* True if the krylov engine may take the model. It needs a prior with a weight, and cannot serve --derive. */
static bool may_be_matrix_free(const vi_builder *builder) {
  const vi_options *options = builder->options;
  const bool has_prior = options->prior || options->shape || options->grid || options->penalties.count ||
                         builder->problem->arrays[VI_GRID].values ||
                         vi_count_matrices(builder->problem, VI_PRIOR_MATRIX, nullptr, nullptr);
  const bool allows_krylov =
      options->settings.engine == VI_ENGINE_AUTO || options->settings.engine == VI_ENGINE_KRYLOV;
  return vi_has_jacobian_operator(&builder->model->nonlinear->forward) && has_prior && allows_krylov &&
         !options->param_prior && !options->derive;
}

/* The dense engines' cost is cubic in the number of data, but with factors on the unknowns in their number.
 */
bool vi_prefers_dense_jacobian(const vi_builder *builder) {
  const vi_options *options = builder->options;
  const bool is_laplace = options->prior && vi_find_choice("tv|sparse", options->prior) >= 0;
  return builder->model->nonlinear && (double)builder->rows <= VI_DENSE_BREAK_EVEN_UNKNOWNS && !is_laplace &&
         options->penalties.count < 2 && !vi_has_bounds(builder);
}

/* The zero operator holds the Jacobian's position in the system until the first linearisation. */
static vi_status reserve_jacobian_operator(vi_context *cx, vi_builder *builder) {
  vi_low_rank_matrix *zero = VI_NEW(builder->pool, vi_low_rank_matrix, 1);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  zero->left.rows = builder->rows;
  zero->right.rows = builder->model->matrix.cols;
  builder->map = vi_make_low_rank_operator(zero);
  return VI_OK;
}

vi_status vi_build_forward(vi_context *cx, vi_builder *builder) {
  const vi_problem *problem = builder->problem;
  if (problem->arrays[VI_MATRIX].values || vi_is_structured(problem) || builder->options->kernel ||
      (builder->options->model && problem->forward.evaluate))
    return VI_INPUT_ERROR(cx, "give one model: a matrix, a kernel, a formula or a callback");
  if (problem->source.stacked && (!builder->options->model || builder->options->settings.log_errors))
    return VI_INPUT_ERROR(cx, "complex data need a formula, and do not go with --log-errors");
  if (builder->options->extra || problem->arrays[VI_EXTRA].values)
    return VI_INPUT_ERROR(cx, "a nonlinear model takes no extra columns; add their terms to it");
  vi_nonlinear_model *nonlinear = VI_NEW(builder->pool, vi_nonlinear_model, 1);
  vi_parameter_map *map = VI_NEW(builder->pool, vi_parameter_map, 1);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  builder->model->nonlinear = nonlinear;
  builder->model->stacked = problem->source.stacked;
  VI_TRY(build_parameter_map(cx, builder, map));
  builder->model->matrix = (vi_matrix){.rows = builder->rows, .cols = map->unknown_count};
  VI_TRY(list_unknowns(cx, builder, map, nonlinear));
  if (!builder->options->model)
    VI_TRY(adopt_callbacks(cx, builder, map, &nonlinear->forward));
  if (may_be_matrix_free(builder))
    VI_TRY(reserve_jacobian_operator(cx, builder));
  VI_TRY(build_priors(cx, builder, nonlinear));
  return vi_build_formulas(cx, builder, map, nonlinear);
}
