#include "io/columns.h"

#include "base/formula.h"
#include "base/text.h"
#include <string.h>
#include <strings.h>

static constexpr int MAX_LISTED_COLUMNS = 16;

void vi_list_columns(const vi_table *table, size_t max_count, char *message, size_t message_size) {
  const size_t count = table->values.cols;
  if (!table->names[0] && count > 3) {
    vi_append_formatted(message, message_size, "1 to %zu, without names", count);
    return;
  }
  for (size_t j = 0; j < vi_min(count, max_count); j++) {
    const char *name = vi_get_column_name(table, j);
    vi_append_formatted(message, message_size, "%s%zu", j ? ", " : "", j + 1);
    if (name)
      vi_append_formatted(message, message_size, " %.*s", (int)vi_min(strcspn(name, "\r\n"), 30), name);
  }
  if (count > max_count)
    vi_append_formatted(message, message_size, " and %zu more", count - max_count);
}

vi_status vi_report_column_error(vi_context *cx, const vi_table *table, const char *problem,
                                 const char *detail) {
  char list[700] = "";
  vi_list_columns(table, MAX_LISTED_COLUMNS, list, sizeof list);
  return VI_INPUT_ERROR(cx, "%s%s; the columns are: %s", problem, detail, list);
}

typedef bool name_comparison(const char *header, const char *name);

static bool is_identical(const char *header, const char *name) { return strcmp(header, name) == 0; }

/* As in "Time (s)", "time [ms]" and "time/s". */
static bool is_name_with_unit(const char *header, const char *name) {
  const size_t length = strlen(name);
  if (strncasecmp(header, name, length) != 0)
    return false;
  const char *unit = header + length + strspn(header + length, " \r\n");
  return *unit && strchr("([/", *unit);
}

/* Does nothing if `column` is already set. */
static vi_status search_headers(vi_context *cx, const vi_table *table, const char *name,
                                name_comparison *matches, size_t *column) {
  for (size_t line = 0; line < VI_HEADER_LINES && table->names[line] && *column == VI_NO_COLUMN; line++)
    for (size_t j = 0; j < table->values.cols; j++) {
      if (!matches(table->names[line][j], name))
        continue;
      if (*column != VI_NO_COLUMN)
        return vi_report_column_error(cx, table, "more than one column is named ", name);
      *column = j;
    }
  return VI_OK;
}

static size_t parse_column_number(const vi_table *table, const char *text) {
  size_t number;
  const bool is_valid = !text[strspn(text, "0123456789")] && vi_parse_count(text, &number);
  return is_valid && number <= table->values.cols ? number - 1 : VI_NO_COLUMN;
}

vi_status vi_find_column(vi_context *cx, const vi_table *table, const char *name, size_t *column) {
  *column = VI_NO_COLUMN;
  if (!*name)
    return VI_OK;
  VI_TRY(search_headers(cx, table, name, is_identical, column));
  VI_TRY(search_headers(cx, table, name, vi_equals_ignoring_case, column));
  if (*column == VI_NO_COLUMN && *name == 'c')
    *column = parse_column_number(table, name + 1);
  return search_headers(cx, table, name, is_name_with_unit, column);
}

vi_status vi_resolve_column(vi_context *cx, const vi_table *table, const char *source, size_t *column) {
  *column = parse_column_number(table, source);
  if (*column == VI_NO_COLUMN)
    VI_TRY(vi_find_column(cx, table, source, column));
  if (*column == VI_NO_COLUMN && !source[strspn(source, "0123456789")])
    return vi_report_column_error(cx, table, "there is no column ", source);
  return VI_OK;
}

vi_status vi_check_numeric_column(vi_context *cx, const vi_table *table, size_t column, bool allow_complex) {
  if (!allow_complex && table->imaginary.values &&
      vi_sum_squares(vi_view_columns(table->imaginary, column, 1)) != 0)
    return VI_INPUT_ERROR(cx, "column %zu is complex, so it can only be d, without a formula", column + 1);
  if (vi_get_column_kind(table, column) != VI_TEXT_COLUMN || vi_count_numbers(table, column) > 0)
    return VI_OK;
  return vi_require_numbers(cx, table, column, (vi_row_group){.count = table->values.rows});
}

typedef struct {
  const vi_table *table;
  bool *is_numeric;
} formula_scope;

static vi_status look_up_column(vi_context *cx, const void *user, const char *name, const double **values,
                                size_t *stride) {
  const formula_scope *scope = user;
  size_t column;
  VI_TRY(vi_find_column(cx, scope->table, name, &column));
  if (column == VI_NO_COLUMN)
    return vi_report_column_error(cx, scope->table, "there is no column ", name);
  scope->is_numeric[column] = true;
  *values = vi_get_column(scope->table->values, column);
  *stride = scope->table->values.row_stride;
  return vi_check_numeric_column(cx, scope->table, column, false);
}

vi_status vi_evaluate_column(vi_context *cx, const vi_table *table, const char *source, bool *is_numeric,
                             double *values) {
  size_t column;
  VI_TRY(vi_resolve_column(cx, table, source, &column));
  const formula_scope scope = {.table = table, .is_numeric = is_numeric};
  if (column == VI_NO_COLUMN)
    return vi_evaluate_formula_text(cx, source, look_up_column, &scope, table->values.rows, values);
  is_numeric[column] = true;
  vi_copy_matrix(vi_view_columns(table->values, column, 1), vi_as_column(values, table->values.rows));
  return vi_check_numeric_column(cx, table, column, false);
}

vi_status vi_check_numeric_cells(vi_context *cx, const vi_table *table, const bool *is_numeric,
                                 vi_row_group rows) {
  for (size_t j = 0; table->kinds && j < table->values.cols; j++)
    if (is_numeric[j])
      VI_TRY(vi_require_numbers(cx, table, j, rows));
  return VI_OK;
}
