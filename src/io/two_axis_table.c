#include "io/two_axis_table.h"

#include "base/text.h"
#include "io/columns.h"
#include "io/formats/format.h"
#include "io/header_settings.h"
#include <math.h>
#include <string.h>

/* A table with more columns is a matrix. */
static constexpr size_t MAX_LONG_FORMAT_COLUMNS = 5;

typedef struct {
  const double *t, *t2; /* `t2` is nullptr if --t2 gives it */
  const char *t_name;
  size_t t2_count;
  vi_matrix real, imaginary; /* the second may be without values */
} data_matrix;

static vi_matrix view_alternate_columns(vi_matrix values, size_t first) {
  vi_matrix view = vi_view_columns(values, first, values.cols / 2);
  view.col_stride *= 2;
  return view;
}

/* With twice as many columns as values of t2, the real and imaginary parts alternate. */
static vi_status assign_values(vi_context *cx, const vi_table *table, size_t first_column,
                               data_matrix *matrix) {
  const size_t column_count = table->values.cols - first_column;
  matrix->real = vi_view_columns(table->values, first_column, column_count);
  if (table->imaginary.values)
    matrix->imaginary = vi_view_columns(table->imaginary, first_column, column_count);
  if (column_count == matrix->t2_count)
    return VI_OK;
  if (column_count != 2 * matrix->t2_count || table->imaginary.values)
    return VI_INPUT_ERROR(cx,
                          "it has %zu columns of data, but t2 has %zu values; the first column is t, and "
                          "each value of t2 has one column, or two for the real and imaginary parts",
                          column_count, matrix->t2_count);
  matrix->imaginary = view_alternate_columns(matrix->real, 1);
  matrix->real = view_alternate_columns(matrix->real, 0);
  return VI_OK;
}

static double get_parameter(const char *text, const char *name) {
  vi_header_entry entry;
  return vi_find_header_entry(text, name, &entry) ? entry.value : NAN;
}

/* Spinsolve saves the delays, in ms, and the echo time, in microseconds, in acqu.par. */
static vi_status read_spinsolve_axes(vi_context *cx, vi_pool *pool, const char *path, vi_table *table,
                                     data_matrix *matrix) {
  VI_SCRATCH(scratch);
  vi_source source = {.owner = &scratch};
  VI_TRY(vi_read_companion_file(cx, pool, path, &source, table));
  const double first = get_parameter(source.bytes, "minTau"), last = get_parameter(source.bytes, "maxTau");
  const double echo_time = get_parameter(source.bytes, "echoTime");
  const double echo_count = get_parameter(source.bytes, "nrEchoes");
  const size_t row_count = table->values.rows;
  if (!(first > 0 && last > first && echo_time > 0 && echo_count >= 1 &&
        echo_count <= (double)table->values.cols) ||
      get_parameter(source.bytes, "tauSteps") != (double)row_count)
    return VI_INPUT_ERROR(cx,
                          "minTau, maxTau, tauSteps, echoTime and nrEchoes in %s do not describe its %zu "
                          "rows of %zu columns; put t in the first column, and give --t2",
                          path, row_count, table->values.cols);
  vi_header_entry spacing;
  const bool is_logarithmic = vi_find_header_entry(source.bytes, "logspace", &spacing) &&
                              vi_equals_ignoring_case(spacing.text, "yes");
  vi_grid delays;
  VI_TRY(vi_create_uniform_grid(cx, pool, first, last, row_count, is_logarithmic, &delays));
  double *t2 = vi_allocate_doubles(pool, (size_t)echo_count);
  VI_TRY(vi_check_allocation(cx, pool));
  *matrix = (data_matrix){.t = delays.position, .t2 = t2, .t_name = "t (ms)", .t2_count = (size_t)echo_count};
  for (size_t j = 0; j < matrix->t2_count; j++)
    t2[j] = (double)(j + 1) * echo_time / 1000;
  return assign_values(cx, table, 0, matrix);
}

static vi_status read_header_axis(vi_context *cx, vi_pool *pool, vi_table *table, data_matrix *matrix) {
  matrix->t2_count = table->values.cols - 1;
  double *t2 = vi_allocate_doubles(pool, matrix->t2_count);
  VI_TRY(vi_check_allocation(cx, pool));
  matrix->t2 = t2;
  if (isnan(VI_AT(table->values, 0, 0)) && table->values.rows > 1) { /* The top left cell is empty. */
    for (size_t j = 0; j < matrix->t2_count; j++)
      t2[j] = VI_AT(table->values, 0, j + 1);
    vi_drop_first_row(table);
    return VI_OK;
  }
  for (size_t j = 0; j < matrix->t2_count; j++)
    if (!table->names[0] || !vi_parse_number(table->names[0][j + 1], &t2[j]))
      return VI_INPUT_ERROR(cx, "the second axis has no coordinates; give --t2, or a header row that has "
                                "a number above each column after the first");
  table->warnings = (vi_warning_list){};
  return VI_OK;
}

/* 0 if --t2 is not given. */
static size_t count_given_points(vi_pool *scratch, const vi_problem *problem) {
  const vi_array points = problem->arrays[VI_POINTS2];
  if (points.values || !problem->options.t2)
    return points.values ? points.rows * points.cols : 0;
  const vi_string_list fields = vi_split_string(scratch, problem->options.t2, ':');
  size_t count;
  return fields.count > 0 && vi_parse_count(fields.items[fields.count - 1], &count) ? count : 0;
}

static vi_status read_matrix(vi_context *cx, vi_pool *pool, vi_table *table, data_matrix *matrix) {
  const char *slash = strrchr(table->path, '/');
  const char *parameter_path =
      vi_format_string(pool, "%.*sacqu.par", slash ? (int)(slash + 1 - table->path) : 0, table->path);
  VI_TRY(vi_check_allocation(cx, pool));
  const bool is_bare_file = table->file_size > 0 && !table->names[0];
  if (matrix->t2_count == 0 && is_bare_file && vi_table_file_exists(parameter_path))
    return read_spinsolve_axes(cx, pool, parameter_path, table, matrix);
  if (matrix->t2_count == 0)
    VI_TRY(read_header_axis(cx, pool, table, matrix));
  matrix->t = vi_clone_matrix(pool, vi_view_columns(table->values, 0, 1)).values;
  VI_TRY(vi_check_allocation(cx, pool));
  return assign_values(cx, table, 1, matrix);
}

static vi_status replace_values(vi_context *cx, vi_pool *pool, const data_matrix *matrix, vi_table *table) {
  const vi_matrix real = matrix->real, imaginary = matrix->imaginary;
  const vi_matrix values = vi_allocate_matrix(pool, real.rows * real.cols, imaginary.values ? 3 : 2);
  const char **names = VI_NEW(pool, const char *, 3);
  VI_TRY(vi_check_allocation(cx, pool));
  memcpy(names, (const char *[]){matrix->t_name, "real", "imag"}, 3 * sizeof *names);
  for (size_t i = 0, row = 0; i < real.rows; i++)
    for (size_t j = 0; j < real.cols; j++, row++) {
      VI_AT(values, row, 0) = matrix->t[i];
      VI_AT(values, row, 1) = VI_AT(real, i, j);
      if (imaginary.values)
        VI_AT(values, row, 2) = VI_AT(imaginary, i, j);
    }
  table->values = values;
  table->imaginary = (vi_matrix){};
  table->kinds = nullptr;
  table->origins = nullptr;
  table->names[0] = (char **)names;
  table->names[1] = nullptr;
  return VI_OK;
}

/* In a table with a row for each datum, t2 is the column of that name, or else the second one. */
static vi_status extract_second_axis(vi_context *cx, vi_problem *problem, vi_table *table) {
  size_t column;
  VI_TRY(vi_find_column(cx, table, "t2", &column));
  column = column == VI_NO_COLUMN ? 1 : column;
  const vi_matrix t2 = vi_clone_matrix(problem->pool, vi_view_columns(table->values, column, 1));
  vi_column_kind *kinds = VI_NEW(problem->pool, vi_column_kind, table->values.cols);
  VI_TRY(vi_check_allocation(cx, problem->pool));
  VI_TRY(vi_require_numbers(cx, table, column, (vi_row_group){.count = table->values.rows}));
  for (size_t j = 0; j < table->values.cols; j++) /* An empty column gets no inferred role. */
    kinds[j] = j == column ? VI_EMPTY_COLUMN : vi_get_column_kind(table, j);
  table->kinds = kinds;
  return vi_set_array(problem, VI_POINTS2, vi_as_array(t2), cx->error);
}

vi_status vi_flatten_two_axis_table(vi_context *cx, vi_problem *problem, vi_table *table) {
  VI_SCRATCH(scratch);
  data_matrix matrix = {.t_name = "t", .t2_count = count_given_points(&scratch, problem)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (table->values.cols <= MAX_LONG_FORMAT_COLUMNS || problem->options.columns) {
    const bool needs_axis = matrix.t2_count == 0 && table->values.cols > 2;
    return needs_axis ? extract_second_axis(cx, problem, table) : VI_OK;
  }
  VI_TRY(read_matrix(cx, problem->pool, table, &matrix));
  for (size_t j = 0; j < table->values.cols; j++)
    VI_TRY(vi_require_numbers(cx, table, j, (vi_row_group){.count = table->values.rows}));
  VI_TRY(replace_values(cx, problem->pool, &matrix, table));
  return matrix.t2 ? vi_set_array(problem, VI_POINTS2, vi_vector(matrix.t2, matrix.t2_count), cx->error)
                   : VI_OK;
}
