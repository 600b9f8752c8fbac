/* The cells, columns and rows of a table. */
#include "io/table.h"

#include "base/text.h"
#include "io/cells.h"
#include <math.h>
#include <string.h>

const char *vi_get_cell_text(const vi_table *table, size_t row, size_t column) {
  if (!table->kinds || !table->text_offsets || table->text_offsets[row] == VI_NO_TEXT)
    return "";
  const char *text = table->cell_text + table->text_offsets[row];
  for (size_t j = 0; j < column; j++)
    text += strlen(text) + 1;
  return text;
}

bool vi_is_text_cell(const vi_table *table, size_t row, size_t column) {
  return isnan(VI_AT(table->values, row, column)) &&
         !vi_is_missing_marker(vi_get_cell_text(table, row, column));
}

size_t vi_count_numbers(const vi_table *table, size_t column) {
  size_t count = 0;
  for (size_t i = 0; i < table->values.rows; i++)
    count += isnan(VI_AT(table->values, i, column)) ? 0 : 1;
  return count;
}

vi_status vi_require_numbers(vi_context *cx, const vi_table *table, size_t column, vi_row_group rows) {
  for (size_t k = 0; vi_get_column_kind(table, column) == VI_TEXT_COLUMN && k < rows.count; k++) {
    const size_t row = vi_get_group_row(rows, k);
    if (vi_is_text_cell(table, row, column))
      return VI_INPUT_ERROR(cx, "%s %zu, column %zu: '%.40s' is not a number",
                            table->origins ? "line" : "row",
                            table->origins ? table->origins[row].line : row + 1, column + 1,
                            vi_get_cell_text(table, row, column));
  }
  return VI_OK;
}

/* pandas calls the column "Unnamed: 0" when it reads such a file back, and readr calls it "...1". */
bool vi_has_index_column(const vi_table *table) {
  if (!table->names[0] || table->values.cols < 2 || !vi_get_column_name(table, 1))
    return false;
  const char *name = vi_get_column_name(table, 0);
  return !name || vi_find_choice("Unnamed: 0|...1", name) >= 0;
}

vi_status vi_drop_index_column(vi_context *cx, vi_pool *pool, vi_table *table) {
  if (!vi_has_index_column(table))
    return VI_OK;
  const size_t row_count = table->values.rows, column_count = table->values.cols - 1;
  if (table->text_offsets) {
    size_t *offsets = vi_allocate(pool, row_count, sizeof *offsets);
    VI_TRY(vi_check_allocation(cx, pool));
    for (size_t i = 0; i < row_count; i++) {
      const size_t offset = table->text_offsets[i];
      offsets[i] = offset == VI_NO_TEXT ? offset : offset + strlen(table->cell_text + offset) + 1;
    }
    table->text_offsets = offsets;
  }
  table->values = vi_view_columns(table->values, 1, column_count);
  if (table->imaginary.values)
    table->imaginary = vi_view_columns(table->imaginary, 1, column_count);
  if (table->kinds)
    table->kinds++;
  for (size_t k = 0; k < VI_HEADER_LINES && table->names[k]; k++)
    table->names[k]++;
  table->axis_count = column_count == 1 ? 1 : 2;
  table->shape[1] = column_count;
  return VI_OK;
}

void vi_drop_first_row(vi_table *table) {
  const size_t row_count = table->values.rows - 1;
  table->values = vi_view_rows(table->values, 1, row_count);
  if (table->imaginary.values)
    table->imaginary = vi_view_rows(table->imaginary, 1, row_count);
  if (table->text_offsets)
    table->text_offsets++;
  if (table->origins)
    table->origins++;
  table->shape[0] = row_count;
}

void vi_report_ambiguous_header(vi_pool *pool, const vi_table *table, vi_warning_list *warnings) {
  if (table->has_ambiguous_header)
    vi_append_warning(
        pool, warnings,
        "the first row of %s was read as data, but it may be the default header of pandas; if it is, save "
        "the file with header=False",
        table->path);
}

vi_status vi_match_columns(vi_context *cx, const vi_column_query *query, const vi_table *table,
                           bool *is_usable, bool *is_numeric) {
  VI_SCRATCH(scratch);
  *is_usable = false;
  if (!query)
    return VI_OK;
  if (!is_numeric)
    is_numeric = VI_NEW(&scratch, bool, table->values.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  return query->match(cx, query->user, table, is_usable, is_numeric);
}

vi_status vi_prefix_row_error(vi_context *cx, vi_status status, const vi_table *table, size_t row) {
  return vi_prefix_error(cx, status, "%s: %s %zu", table->path, table->origins ? "line" : "row",
                         table->origins ? table->origins[row].line : row + 1);
}

static vi_status require_finite(vi_context *cx, const vi_table *table, size_t first_column, size_t end_column,
                                bool allow_infinite) {
  for (size_t i = 0; i < table->values.rows; i++)
    for (size_t j = first_column; j < end_column; j++) {
      const double entry = VI_AT(table->values, i, j);
      if (isfinite(entry) || (allow_infinite && isinf(entry)))
        continue;
      const char *defect = isnan(entry) ? "missing or NaN" : "infinite";
      return vi_prefix_row_error(cx, VI_INPUT_ERROR(cx, "column %zu is %s", j + 1, defect), table, i);
    }
  return VI_OK;
}

static bool is_label_column(const vi_table *table, size_t column) {
  return vi_get_column_kind(table, column) == VI_TEXT_COLUMN && vi_count_numbers(table, column) == 0;
}

/* Only outer columns are skipped. Skipping an inner one would silently renumber the unknowns. */
vi_status vi_get_numeric_matrix(vi_context *cx, const vi_table *table, bool allow_infinite, vi_matrix *matrix,
                                vi_matrix *imaginary) {
  if (table->imaginary.values && !imaginary)
    return VI_INPUT_ERROR(cx, "%s holds complex numbers, but only H and the data may", table->path);
  size_t first = 0, end = table->values.cols;
  while (first + 1 < end && is_label_column(table, first))
    first++;
  while (end > first + 1 && is_label_column(table, end - 1))
    end--;
  const vi_row_group all_rows = {.count = table->values.rows};
  for (size_t j = first; j < end; j++)
    VI_TRY(vi_prefix_error(cx, vi_require_numbers(cx, table, j, all_rows), "%s", table->path));
  *matrix = vi_view_columns(table->values, first, end - first);
  if (table->imaginary.values)
    *imaginary = vi_view_columns(table->imaginary, first, end - first);
  return isnan(vi_compute_max_abs(*matrix)) ? require_finite(cx, table, first, end, allow_infinite) : VI_OK;
}
