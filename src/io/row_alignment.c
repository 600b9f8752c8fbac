#include "io/row_alignment.h"

#include "base/text.h"
#include <math.h>
#include <string.h>

/* In a single column, a missing datum is a blank line. They count only if that gives `expected_rows`. */
static vi_status restore_blank_rows(vi_context *cx, vi_pool *pool, size_t expected_rows, vi_table *table) {
  size_t row_count = table->values.rows;
  for (size_t i = 1; table->origins && i < table->values.rows; i++)
    row_count += table->origins[i].blank_lines_before;
  if (row_count != expected_rows || row_count == table->values.rows || table->imaginary.values)
    return VI_OK;
  const vi_matrix values = vi_allocate_matrix(pool, row_count, table->values.cols);
  vi_row_origin *origins = VI_NEW(pool, vi_row_origin, row_count);
  size_t *text_offsets = VI_NEW(pool, size_t, row_count);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_fill_matrix(values, NAN);
  for (size_t i = 0, row = 0; i < table->values.rows; i++, row++) {
    for (size_t distance = i ? table->origins[i].blank_lines_before : 0; distance > 0; distance--, row++) {
      origins[row].line = table->origins[i].line - distance;
      text_offsets[row] = VI_NO_TEXT;
    }
    origins[row].line = table->origins[i].line;
    text_offsets[row] = table->text_offsets ? table->text_offsets[i] : VI_NO_TEXT;
    vi_copy_matrix(vi_view_rows(table->values, i, 1), vi_view_rows(values, row, 1));
  }
  table->values = values;
  table->origins = origins;
  table->text_offsets = text_offsets;
  return VI_OK;
}

static void transpose_single_row(vi_table *table) {
  for (size_t j = 0; j < table->values.cols; j++)
    if (vi_get_column_kind(table, j) == VI_TEXT_COLUMN)
      return;
  table->values = vi_view_transpose(table->values);
  table->imaginary = vi_view_transpose(table->imaginary);
  table->kinds = nullptr;
  table->origins = nullptr;
  table->text_offsets = nullptr;
  memset(table->names, 0, sizeof table->names);
}

/* The first warning about a file often explains why its rows are too few or too many. */
static vi_status report_row_mismatch(vi_context *cx, const vi_job *job, const vi_table *table,
                                     vi_array matrix) {
  const char *matrix_name = job->problem->options.matrix ? job->problem->options.matrix : "H";
  char hint[400] = "";
  if (matrix.cols == table->values.rows)
    vi_append_formatted(hint, sizeof hint, "; is it transposed?");
  else if (job->input_warnings.count > 0)
    vi_append_formatted(hint, sizeof hint, "; %s", job->input_warnings.items[0]);
  else if (table->values.rows + 1 == matrix.rows && table->names[0])
    vi_append_formatted(hint, sizeof hint, "; '%.40s' is not a number, so its line was read as the header",
                        table->names[0][0]);
  return VI_INPUT_ERROR(cx, "%s has %zu rows of data, but %s has %zu rows and %zu columns%s", table->path,
                        table->values.rows, matrix_name, matrix.rows, matrix.cols, hint);
}

vi_status vi_align_data_rows(vi_context *cx, vi_job *job, vi_table *table) {
  vi_pool *pool = job->problem->pool;
  const vi_options *options = &job->problem->options;
  vi_array matrix = {};
  if (vi_count_matrices(job->problem, VI_MATRIX, &matrix.rows, &matrix.cols) == 0) {
    vi_report_ambiguous_header(pool, table, &job->input_warnings);
    return vi_check_allocation(cx, pool);
  }
  if (table->values.rows == matrix.rows)
    return VI_OK;
  if (table->has_ambiguous_header && table->values.rows == matrix.rows + 1) {
    vi_append_warning(pool, &job->input_warnings,
                      "%s: line %zu was read as the default header of pandas, because H has %zu rows",
                      table->path, table->origins[0].line, matrix.rows);
    vi_drop_first_row(table);
    return vi_check_allocation(cx, pool);
  }
  if (table->values.rows == 1 && table->values.cols == matrix.rows && !options->columns)
    transpose_single_row(table);
  VI_TRY(restore_blank_rows(cx, pool, matrix.rows, table));
  const bool selects_rows = options->by || options->where; /* H may then have a row for each selected one. */
  return table->values.rows == matrix.rows || selects_rows ? VI_OK
                                                           : report_row_mismatch(cx, job, table, matrix);
}
