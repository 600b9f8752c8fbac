/* Finds a table's columns by number or name, and evaluates formulas over them. */
#ifndef VI_IO_COLUMNS_H
#define VI_IO_COLUMNS_H

#include "io/table.h"

constexpr size_t VI_NO_COLUMN = SIZE_MAX;

/* Appends "1 x, 2 y and 30 more" to a message, with at most `max_count` columns. */
void vi_list_columns(const vi_table *table, size_t max_count, char *message, size_t message_size);

/* Fails with `problem`, `detail` and the first columns of the table. */
vi_status vi_report_column_error(vi_context *cx, const vi_table *table, const char *problem,
                                 const char *detail);

/* Tries the exact header name, the name in any letter case, c1, c2 and so on, and the name without its unit.
 * `column` is VI_NO_COLUMN if none matches. */
vi_status vi_find_column(vi_context *cx, const vi_table *table, const char *name, size_t *column);

/* As vi_find_column, but an integer is a column's number. Any other source is a formula. */
vi_status vi_resolve_column(vi_context *cx, const vi_table *table, const char *source, size_t *column);

/* Fails if the column has text and no number. Unless `allow_complex`, also if it is complex. */
vi_status vi_check_numeric_column(vi_context *cx, const vi_table *table, size_t column, bool allow_complex);

/* The values of a real column or of a formula. A text cell gives NaN, so the caller passes the rows that it
 * uses to vi_check_numeric_cells. Sets is_numeric[j] for each column that is read. */
vi_status vi_evaluate_column(vi_context *cx, const vi_table *table, const char *source, bool *is_numeric,
                             double *values);

/* Fails at a text cell in the given rows of the columns that `is_numeric` marks. */
vi_status vi_check_numeric_cells(vi_context *cx, const vi_table *table, const bool *is_numeric,
                                 vi_row_group rows);

#endif
