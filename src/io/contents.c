/* Tables to and from the caller's memory. */
#include "io/contents.h"

#include "api/problem.h"
#include "base/text.h"
#include <math.h>
#include <string.h>

/* A column that is mostly numbers was probably meant to be numeric. */
static void report_mixed_column(vi_pool *pool, vi_table *table, size_t column) {
  vi_error error;
  const vi_row_group all_rows = {.count = table->values.rows};
  if (2 * vi_count_numbers(table, column) > table->values.rows &&
      vi_require_numbers(&(vi_context){.error = &error}, table, column, all_rows) != VI_OK)
    vi_append_warning(pool, &table->warnings, "%s, so the column was read as text", error.message);
}

/* Returns the column's cells as typed, and sets its values to NaN. */
static const char *const *extract_text_column(vi_pool *pool, vi_table *table, size_t column) {
  report_mixed_column(pool, table, column);
  const char **texts = VI_NEW(pool, const char *, table->values.rows);
  for (size_t i = 0; texts && i < table->values.rows; i++) {
    texts[i] = vi_get_cell_text(table, i, column);
    VI_AT(table->values, i, column) = NAN;
  }
  return texts;
}

vi_status vi_read_contents_with_warnings(vi_problem *problem, const char *name, vi_contents *contents,
                                         const char *const **warnings, vi_error *error) {
  vi_context cx = {.error = error};
  vi_pool *pool = problem->pool;
  const vi_read_hints hints = {
      .decimal = (vi_decimal_choice)problem->options.decimal, .skip_checksum = true, .allow_any_shape = true};
  vi_table table;
  VI_TRY(vi_read_table(&cx, pool, name, hints, &table));
  const char *const **texts = table.kinds ? VI_NEW(pool, const char *const *, table.values.cols) : nullptr;
  for (size_t j = 0; texts && j < table.values.cols; j++)
    if (table.kinds[j] == VI_TEXT_COLUMN)
      texts[j] = extract_text_column(pool, &table, j);
  if (table.values.cols > 1)
    vi_report_ambiguous_header(pool, &table, &table.warnings);
  *contents = (vi_contents){.values = vi_as_array(table.values),
                            .imaginary = vi_as_array(table.imaginary),
                            .names = (const char *const *)table.names[0],
                            .texts = texts,
                            .axes = table.axis_count};
  memcpy(contents->shape, table.shape, sizeof table.shape);
  const char **terminated = VI_NEW(pool, const char *, table.warnings.count + 1);
  for (size_t k = 0; terminated && k < table.warnings.count; k++)
    terminated[k] = table.warnings.items[k];
  *warnings = terminated;
  return vi_check_allocation(&cx, pool);
}

vi_status vi_read_contents(vi_problem *problem, const char *name, vi_contents *contents, vi_error *error) {
  return vi_read_contents_with_warnings(problem, name, contents, &(const char *const *){}, error);
}

static vi_status copy_text_columns(vi_context *cx, vi_pool *pool, const vi_contents *contents,
                                   vi_table *table) {
  const vi_matrix values = table->values;
  size_t size = values.rows * values.cols;
  for (size_t j = 0; j < values.cols; j++)
    for (size_t i = 0; contents->texts[j] && i < values.rows; i++)
      size += strlen(contents->texts[j][i]);
  vi_column_kind *kinds = VI_NEW(pool, vi_column_kind, values.cols);
  size_t *offsets = vi_allocate(pool, values.rows, sizeof *offsets);
  char *text = vi_allocate(pool, size, 1), *end = text;
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < values.rows; i++) {
    offsets[i] = (size_t)(end - text);
    for (size_t j = 0; j < values.cols; j++) {
      const char *cell = contents->texts[j] ? contents->texts[j][i] : "";
      end = stpcpy(end, cell) + 1;
      if (!contents->texts[j])
        kinds[j] = VI_NUMBER_COLUMN;
      else if (*cell)
        kinds[j] = VI_TEXT_COLUMN;
      if (contents->texts[j] && !vi_parse_number(cell, &VI_AT(values, i, j)))
        VI_AT(values, i, j) = NAN;
    }
  }
  table->kinds = kinds;
  table->cell_text = text;
  table->text_offsets = offsets;
  return VI_OK;
}

static vi_matrix copy_array(vi_pool *pool, vi_array array) {
  const vi_matrix view = {(double *)array.values, array.rows, array.cols, array.row_stride, array.col_stride};
  return array.values ? vi_clone_matrix(pool, view) : (vi_matrix){};
}

vi_status vi_copy_contents_to_table(vi_context *cx, vi_pool *pool, const vi_contents *contents,
                                    vi_table *table) {
  const vi_array values = contents->values, imaginary = contents->imaginary;
  if (!values.values || values.rows == 0 || values.cols == 0)
    return VI_INPUT_ERROR(cx, "the array of data is empty");
  if (imaginary.values && (imaginary.rows != values.rows || imaginary.cols != values.cols))
    return VI_INPUT_ERROR(cx, "the data's real and imaginary parts differ in size");
  *table = (vi_table){.path = "the data",
                      .values = copy_array(pool, values),
                      .imaginary = copy_array(pool, imaginary),
                      .block = 1,
                      .block_count = 1,
                      .axis_count = 2,
                      .shape = {values.rows, values.cols, 1}};
  if (contents->axes) {
    table->axis_count = contents->axes;
    memcpy(table->shape, contents->shape, sizeof table->shape);
  }
  table->names[0] = contents->names ? VI_NEW(pool, char *, values.cols) : nullptr;
  for (size_t j = 0; table->names[0] && j < values.cols; j++)
    table->names[0][j] = vi_format_string(pool, "%s", contents->names[j]);
  VI_TRY(vi_check_allocation(cx, pool));
  return contents->texts ? copy_text_columns(cx, pool, contents, table) : VI_OK;
}
