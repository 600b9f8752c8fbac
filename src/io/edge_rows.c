#include "io/edge_rows.h"

#include "base/text.h"
#include <math.h>
#include <string.h>

static constexpr int MAX_EDGE_ROWS = 200;
static constexpr int SAMPLED_ROWS = 100;
/* With fewer rows, or fewer columns, the pattern also occurs by chance. */
static constexpr int MIN_SUMMED_ROWS = 4;
static constexpr int MIN_DEFAULT_HEADER_WIDTH = 3;
static constexpr double SUM_TOLERANCE = 1e-5;

static const char TOTAL_WORDS[] = "total|totals|grand total|subtotal|sum|mean|average|avg";
/* These are also plausible as labels, so they count only in a column of numbers. */
static const char STATISTIC_WORDS[] = "sd|std|stdev|std dev|sem|median|min|max|minimum|maximum|count";

static bool is_mostly_numeric(const vi_table *table, size_t column) {
  return 2 * vi_count_numbers(table, column) > table->values.rows;
}

/* A word has no digits, so it is not a mistyped number or a spreadsheet's error value. */
static bool is_word_cell(const vi_table *table, size_t row, size_t column) {
  const char *text = vi_get_cell_text(table, row, column);
  return vi_is_text_cell(table, row, column) && !strpbrk(text, "0123456789#");
}

static bool is_unique_cell(const vi_table *table, size_t row, size_t column) {
  const char *text = vi_get_cell_text(table, row, column);
  for (size_t i = table->values.rows; i-- > 0;)
    if (i != row && strcmp(vi_get_cell_text(table, i, column), text) == 0)
      return false;
  return true;
}

size_t vi_count_leading_word_rows(const vi_table *table) {
  size_t count = 0;
  while (count < vi_min(table->values.rows, MAX_EDGE_ROWS) && is_word_cell(table, count, 0) &&
         is_unique_cell(table, count, 0))
    count++;
  return count > 0 && 2 * vi_count_numbers(table, 0) > table->values.rows - count ? count : 0;
}

/* True if the vector is first, first + 1, and so on. */
static bool is_sequence(vi_matrix vector, double first) {
  for (size_t i = 0; i < vector.rows; i++)
    if (VI_AT(vector, i, 0) != first + (double)i)
      return false;
  return true;
}

/* The first row has an empty first cell, as above the index that R and pandas write. */
static vi_first_row_kind classify_row_above_index(const vi_table *table) {
  const vi_matrix values = table->values;
  for (size_t i = 1; i < values.rows; i++)
    if (isnan(VI_AT(values, i, 0)) && !vi_is_text_cell(table, i, 0))
      return VI_FIRST_ROW_DATA;
  if (is_sequence(vi_view_rows(vi_view_transpose(values), 1, values.cols - 1), 0))
    return VI_FIRST_ROW_CERTAIN_HEADER;
  const vi_matrix index = vi_view_rows(values, 1, values.rows - 1);
  const bool is_index = is_sequence(index, 0) || is_sequence(index, 1) || vi_count_numbers(table, 0) == 0;
  return is_index ? VI_FIRST_ROW_LIKELY_HEADER : VI_FIRST_ROW_DATA;
}

enum { SYNTAX_INTEGER = 1, SYNTAX_FLOAT = 2 };

/* Sets the bits in syntax[j] for the numbers of column j in the reader's next records. */
static vi_status sample_syntax(vi_context *cx, vi_record_reader *reader, size_t record_count, size_t width,
                               unsigned *syntax) {
  for (size_t i = 0; i < record_count; i++) {
    VI_TRY(vi_read_record(cx, reader));
    for (size_t j = 0; j < vi_min(width, reader->record.cell_count); j++) {
      const vi_cell *cell = &reader->record.cells[j];
      if (cell->kind == VI_CELL_NUMBER)
        syntax[j] |= strspn(cell->text, "-0123456789") == cell->length ? SYNTAX_INTEGER : SYNTAX_FLOAT;
    }
  }
  return VI_OK;
}

/* pandas writes its default header as 0,1,2 and each float with a point or an exponent. So a column that has
 * both integers and floats below the first row was written by another program. */
static vi_status classify_counting_row(vi_context *cx, vi_record_reader *reader, const vi_table *table,
                                       vi_first_row_kind *kind) {
  VI_SCRATCH(scratch);
  const size_t width = table->values.cols;
  unsigned *first_syntax = VI_NEW(&scratch, unsigned, width), *syntax = VI_NEW(&scratch, unsigned, width);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(sample_syntax(cx, reader, 1, width, first_syntax));
  VI_TRY(sample_syntax(cx, reader, vi_min(table->values.rows - 1, SAMPLED_ROWS), width, syntax));
  size_t float_column_count = 0;
  for (size_t j = 0; j < width; j++) {
    if (first_syntax[j] != SYNTAX_INTEGER || syntax[j] == (SYNTAX_INTEGER | SYNTAX_FLOAT))
      return VI_OK;
    float_column_count += syntax[j] == SYNTAX_FLOAT;
  }
  if (width >= MIN_DEFAULT_HEADER_WIDTH)
    *kind = float_column_count > 0 ? VI_FIRST_ROW_LIKELY_HEADER : VI_FIRST_ROW_AMBIGUOUS;
  else if (float_column_count == width)
    *kind = VI_FIRST_ROW_AMBIGUOUS;
  return VI_OK;
}

vi_status vi_classify_first_row(vi_context *cx, vi_record_reader *reader, const vi_table *table,
                                vi_first_row_kind *kind) {
  *kind = VI_FIRST_ROW_DATA;
  if (table->values.rows < 2)
    return VI_OK;
  if (is_sequence(vi_view_transpose(table->values), 0))
    return classify_counting_row(cx, reader, table, kind);
  if (table->values.cols > 1 && isnan(VI_AT(table->values, 0, 0)) && !*vi_get_cell_text(table, 0, 0))
    *kind = classify_row_above_index(table);
  return VI_OK;
}

/* True if each number in the row is the sum of its column's numbers above, and not all are zero. */
static bool is_sum_row(const vi_table *table, size_t row) {
  bool has_nonzero_sum = false;
  for (size_t j = 0; row >= MIN_SUMMED_ROWS && j < table->values.cols; j++) {
    const double total = VI_AT(table->values, row, j);
    if (isnan(total))
      continue;
    double sum = 0;
    for (size_t i = 0; i < row; i++)
      sum += isnan(VI_AT(table->values, i, j)) ? 0 : VI_AT(table->values, i, j);
    if (!(fabs(sum - total) <= SUM_TOLERANCE * fabs(total)))
      return false;
    has_nonzero_sum |= total != 0;
  }
  return has_nonzero_sum;
}

static bool is_summary_label(const vi_table *table, size_t row, size_t column) {
  const char *text = vi_get_cell_text(table, row, column);
  char word[20] = "";
  vi_append_formatted(word, sizeof word, "%.*s", (int)strcspn(text, ":."), text);
  return vi_find_choice(TOTAL_WORDS, word) >= 0 ||
         (vi_find_choice(STATISTIC_WORDS, word) >= 0 && is_mostly_numeric(table, column));
}

static bool is_footer_row(const vi_table *table, size_t row, bool includes_word_rows) {
  size_t label_column = SIZE_MAX, empty_count = 0;
  for (size_t j = table->values.cols; j-- > 0;) {
    if (!isnan(VI_AT(table->values, row, j)))
      continue;
    empty_count += !*vi_get_cell_text(table, row, j);
    if (!vi_is_text_cell(table, row, j))
      continue;
    if (is_summary_label(table, row, j) && is_unique_cell(table, row, j))
      return true;
    label_column = j;
  }
  if (label_column == SIZE_MAX)
    return empty_count > 0 && is_sum_row(table, row);
  const bool is_footnote = label_column == 0 && empty_count >= 2 && empty_count + 1 == table->values.cols;
  const bool is_word_row = includes_word_rows && is_word_cell(table, row, 0) && is_mostly_numeric(table, 0);
  return (is_footnote || is_word_row || is_sum_row(table, row)) && is_unique_cell(table, row, label_column);
}

size_t vi_count_footer_rows(const vi_table *table, bool includes_word_rows) {
  const size_t max_count = vi_min(table->values.rows - 1, MAX_EDGE_ROWS);
  size_t count = 0;
  while (count < max_count && is_footer_row(table, table->values.rows - 1 - count, includes_word_rows))
    count++;
  return count;
}
