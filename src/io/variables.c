#include "io/variables.h"

#include "base/formula.h"
#include "base/text.h"
#include "io/selection.h"
#include <string.h>

typedef struct {
  vi_pool *pool;
  const vi_options *options; /* whose --start and --fix name the parameters; or nullptr */
  const vi_table *table;     /* whose columns hide the constants pi and j; or nullptr */
  const char **names;
  size_t count;
} name_collector;

/* True if a list such as a=1,b=2 assigns to the name. */
static bool is_assigned_in(vi_pool *pool, const char *list, const char *name) {
  const vi_string_list assignments = list ? vi_split_string(pool, list, ',') : (vi_string_list){};
  for (size_t k = 0; k < assignments.count; k++) {
    const vi_string_list sides = vi_split_string(pool, assignments.items[k], '=');
    if (sides.count > 0 && strcmp(sides.items[0], name) == 0)
      return true;
  }
  return false;
}

static vi_status add_name(vi_context *cx, name_collector *collector, const char *name) {
  if (vi_find_name(collector->names, collector->count, name) < collector->count)
    return VI_OK;
  collector->names =
      vi_reserve_capacity(collector->pool, collector->names, collector->count + 1, sizeof *collector->names);
  const char *copy = vi_format_string(collector->pool, "%s", name);
  VI_TRY(vi_check_allocation(cx, collector->pool));
  collector->names[collector->count++] = copy;
  return VI_OK;
}

static vi_status collect_name(vi_context *cx, const void *user, const char *name, const double **values,
                              size_t *stride) {
  name_collector *collector = (name_collector *)user;
  *values = nullptr;
  *stride = 0;
  const vi_options *options = collector->options;
  if (options && (is_assigned_in(collector->pool, options->start, name) ||
                  is_assigned_in(collector->pool, options->fix, name)))
    return VI_OK;
  size_t column = VI_NO_COLUMN;
  if (vi_is_formula_constant(name) && collector->table)
    VI_TRY(vi_find_column(cx, collector->table, name, &column));
  return vi_is_formula_constant(name) && column == VI_NO_COLUMN ? VI_ERROR_INPUT
                                                                : add_name(cx, collector, name);
}

/* Adds the formula's identifiers that are not parameters. */
static vi_status collect_formula_names(vi_context *cx, name_collector *collector, const char *text) {
  VI_SCRATCH(scratch);
  vi_formula *parts[2];
  return vi_compile_complex_formula(cx, &scratch, text + strspn(text, " "), collect_name, collector, parts);
}

/* True for a formula such as re + j*im. Other text, which may be any column's name, is not parsed again. */
static vi_status is_complex_formula(vi_context *cx, const vi_table *table, const char *text,
                                    bool *is_complex) {
  VI_SCRATCH(scratch);
  vi_formula *parts[2];
  const vi_status status =
      vi_compile_complex_formula(&(vi_context){}, &scratch, text, collect_name,
                                 &(name_collector){.pool = &scratch, .table = table}, parts);
  *is_complex = status == VI_OK && parts[1];
  return status == VI_OK || status == VI_ERROR_INPUT ? VI_OK : vi_check_allocation(cx, nullptr);
}

/* `roles` receives the value of --columns, with the left side of --model as d. */
static vi_status parse_model(vi_context *cx, const vi_options *options, name_collector *collector,
                             const char **roles) {
  *roles = options->columns;
  if (!options->model)
    return VI_OK;
  const char *tilde = strchr(options->model, '~');
  if (!tilde || !options->start)
    return VI_INPUT_ERROR(
        cx, "fit needs a model and its parameters, as in --model 'y ~ a*exp(-b*t)' --start a=1,b=0.5");
  VI_TRY(vi_prefix_error(cx, collect_formula_names(cx, collector, tilde + 1), "--model"));
  const char *data = vi_format_string(collector->pool, "%.*s", (int)(tilde - options->model), options->model);
  VI_TRY(vi_check_allocation(cx, collector->pool));
  bool is_complex;
  VI_TRY(is_complex_formula(cx, collector->table, data, &is_complex));
  if (is_complex)
    data = vi_format_string(collector->pool, "real(%s),imag=imag(%s)", data, data);
  VI_TRY(vi_check_allocation(cx, collector->pool));
  *roles = vi_format_string(collector->pool, "d=%s%s%s", data, options->columns ? "," : "",
                            options->columns ? options->columns : "");
  return vi_check_allocation(cx, collector->pool);
}

/* The name after the colon in --scale-model, or nullptr. */
static const char *get_scale_variable(const vi_options *options) {
  const char *colon = options->scale_model ? strchr(options->scale_model, ':') : nullptr;
  return colon ? colon + 1 : nullptr;
}

static vi_status read_variables(vi_context *cx, const vi_table *table, const vi_options *options,
                                name_collector *collector, bool *is_numeric, vi_variables *variables) {
  const size_t model_count = collector->count;
  const char *scale_variable = get_scale_variable(options);
  size_t column = VI_NO_COLUMN;
  if (scale_variable)
    VI_TRY(vi_find_column(cx, table, scale_variable, &column));
  if (scale_variable && (column != VI_NO_COLUMN || strcmp(scale_variable, "t") != 0))
    VI_TRY(add_name(cx, collector, scale_variable));
  *variables = (vi_variables){.names = collector->names};
  if (collector->count > 0)
    variables->values = vi_allocate_matrix(collector->pool, table->values.rows, collector->count);
  VI_TRY(vi_check_allocation(cx, collector->pool));
  for (size_t v = 0; v < collector->count; v++) {
    const char *name = collector->names[v];
    const vi_status status =
        vi_evaluate_column(cx, table, name, is_numeric, vi_get_column(variables->values, v));
    VI_TRY(v < model_count ? vi_prefix_error(cx, status, "--model names %s, which is not in --start", name)
                           : vi_prefix_error(cx, status, "--scale-model"));
  }
  return VI_OK;
}

vi_status vi_read_job_columns(vi_context *cx, vi_pool *pool, const vi_table *table, vi_column_request request,
                              vi_variables *variables, vi_column_roles *columns, vi_warning_list *warnings) {
  const vi_options *options = request.options;
  name_collector collector = {.pool = pool, .options = options, .table = table};
  vi_role_request roles = {.by = options->by, .each = options->each, .kernel = request.kernel};
  *columns = (vi_column_roles){.is_numeric = VI_NEW(pool, bool, table->values.cols)};
  bool *is_variable = VI_NEW(pool, bool, table->values.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(parse_model(cx, options, &collector, &roles.roles));
  VI_TRY(read_variables(cx, table, options, &collector, is_variable, variables));
  VI_TRY(vi_assign_roles(cx, pool, table, roles, columns, warnings));
  for (size_t j = 0; j < table->values.cols; j++)
    columns->is_numeric[j] |= is_variable[j];
  return VI_OK;
}

/* A table is usable if the options, or its header, name all the columns that the job needs. */
static vi_status match_table(vi_context *cx, const void *user, const vi_table *table, bool *is_usable,
                             bool *is_numeric) {
  VI_SCRATCH(scratch);
  vi_variables variables;
  vi_column_roles columns;
  vi_error error;
  vi_context trial = {.error = &error};
  const vi_status status = vi_read_job_columns(&trial, &scratch, table, *(const vi_column_request *)user,
                                               &variables, &columns, &(vi_warning_list){});
  if (status != VI_OK && status != VI_ERROR_INPUT)
    return VI_FAIL(cx, status, "%s", error.message);
  *is_usable = status == VI_OK && !columns.is_positional;
  if (*is_usable)
    memcpy(is_numeric, columns.is_numeric, table->values.cols * sizeof *is_numeric);
  return VI_OK;
}

static vi_status list_column_names(vi_context *cx, const void *user, vi_pool *pool, const char ***names,
                                   size_t *count) {
  const vi_options *options = ((const vi_column_request *)user)->options;
  name_collector collector = {.pool = pool, .options = options};
  const char *roles;
  VI_TRY(parse_model(cx, options, &collector, &roles));
  if (!roles)
    return VI_OK;
  collector.options = nullptr;
  const vi_string_list entries = vi_split_string(pool, roles, ',');
  for (size_t k = 0; k < entries.count; k++)
    if (strchr(entries.items[k], '='))
      VI_TRY(collect_formula_names(cx, &collector, strchr(entries.items[k], '=') + 1));
  const vi_string_list conditions =
      options->where && collector.count ? vi_split_string(pool, options->where, ',') : (vi_string_list){};
  for (size_t k = 0; k < conditions.count; k++) {
    const char *formula = vi_make_condition_formula(pool, conditions.items[k]);
    VI_TRY(vi_check_allocation(cx, pool));
    VI_TRY(collect_formula_names(cx, &collector, formula));
  }
  if (options->by && collector.count > 0)
    VI_TRY(collect_formula_names(cx, &collector, options->by));
  const char *scale_variable = get_scale_variable(options);
  if (scale_variable && strcmp(scale_variable, "t") != 0)
    VI_TRY(add_name(cx, &collector, scale_variable));
  *names = collector.names;
  *count = collector.count;
  return vi_check_allocation(cx, pool);
}

vi_column_query vi_make_column_query(const vi_column_request *request) {
  return (vi_column_query){.match = match_table, .list_names = list_column_names, .user = request};
}
