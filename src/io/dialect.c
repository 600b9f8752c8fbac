/* Each candidate dialect parses a sample of the records. The one that parses the most bytes as numbers is
 * selected. */
#include "io/dialect.h"

#include <math.h>
#include <string.h>

static constexpr int WINDOW_BYTES = 4096;
static constexpr int MIN_WINDOW_RECORDS = 3;
static constexpr int MAX_QUOTED_LENGTH = 40;

static const char THOUSANDS_AMBIGUITY[] = "may have a decimal mark or a thousands mark";

/* In order of preference. */
static const vi_dialect DIALECTS[] = {{';', '.'}, {';', ','}, {'\t', '.'}, {'\t', ','}, {'|', '.'},
                                      {'|', ','}, {' ', '.'}, {',', '.'},  {' ', ','},  {',', ','}};

typedef struct {
  vi_dialect dialect;
  double score;              /* bytes in numbers, plus one for each number; -1 if the dialect is excluded */
  size_t width_changes;      /* changes in the number of cells between consecutive rows */
  size_t max_width;          /* of a record with numbers */
  size_t header_width;       /* of the last text record above the first numbers */
  size_t integer_count;      /* numbers without any mark */
  bool has_both_marks;       /* a number has thousands marks and a decimal mark */
  bool has_split_fraction;   /* a later cell has a leading zero, or a first cell is -0 */
  const char *first_row;     /* the first record with numbers */
  const char *thousands_row; /* the first record with thousands marks; or nullptr */
  char thousands_example[MAX_QUOTED_LENGTH + 1];
} dialect_score;

static void score_record(dialect_score *score, const vi_record *record, size_t *previous_width) {
  if (record->kind_counts[VI_CELL_NUMBER] == 0) {
    if (!score->first_row && record->kind_counts[VI_CELL_TEXT] > 0)
      score->header_width = record->cell_count;
    return;
  }
  if (!score->first_row)
    score->first_row = record->start;
  score->width_changes += *previous_width > 0 && record->cell_count != *previous_width;
  *previous_width = record->cell_count;
  score->max_width = vi_max(score->max_width, record->cell_count);
  for (size_t j = 0; j < record->cell_count; j++) {
    const vi_cell *cell = &record->cells[j];
    if (cell->kind != VI_CELL_NUMBER)
      continue;
    score->score += (double)cell->length + 1;
    if (cell->has_thousands_marks && !score->thousands_row) {
      score->thousands_row = record->start;
      memcpy(score->thousands_example, cell->text, vi_min(cell->length, MAX_QUOTED_LENGTH));
    }
    score->has_both_marks |= cell->has_thousands_marks && strchr(cell->text, score->dialect.decimal);
    score->integer_count += strspn(cell->text, "+-0123456789") == cell->length;
    if (j == 0)
      score->has_split_fraction |= cell->value == 0 && signbit(cell->value);
    else
      score->has_split_fraction |= cell->length > 1 && *cell->text == '0';
  }
}

/* Samples a window at the start, the middle and the end. */
static vi_status score_dialect(vi_context *cx, vi_span text, dialect_score *score) {
  VI_RECORD_READER(reader, score->dialect, text.start);
  const size_t size = (size_t)(text.end - text.start);
  for (size_t window = 0; window < 3; window++) {
    const size_t offset = window * (size - vi_min(size, WINDOW_BYTES)) / 2;
    if (text.start + offset > reader.position) {
      reader.position = text.start + offset;
      vi_take_line(&reader.position);
    }
    const char *window_end = text.start + vi_min(size, offset + WINDOW_BYTES);
    size_t previous_width = 0, record_count = 0;
    while (*reader.position && (reader.position < window_end || record_count < MIN_WINDOW_RECORDS)) {
      if (vi_starts_with_numbered_label(score->dialect, reader.position))
        reader.position = strchr(reader.position, '#') + 1;
      VI_TRY(vi_read_record(cx, &reader));
      score_record(score, &reader.record, &previous_width);
      record_count += !vi_is_blank_record(&reader.record);
    }
  }
  return VI_OK;
}

static vi_status report_ambiguity(vi_context *cx, vi_span text, const char *record, const char *example,
                                  const char *alternatives) {
  size_t line = 0;
  for (const char *position = text.start; position <= record; line++)
    vi_take_line(&position);
  return VI_INPUT_ERROR(cx, "line %zu: '%.*s' %s; give --decimal point or --decimal comma", line,
                        (int)vi_min(strcspn(example, "\r\n"), MAX_QUOTED_LENGTH), example, alternatives);
}

/* "1,5" on every line is two columns, or one column with a decimal comma. */
static vi_status resolve_commas(vi_context *cx, vi_span text, vi_read_hints hints,
                                const dialect_score *two_columns, bool *is_single_column) {
  *is_single_column = false;
  if (two_columns->header_width == 2)
    return VI_OK;
  const bool has_single_layout = two_columns->width_changes > 0 || two_columns->header_width == 1;
  *is_single_column = two_columns->has_split_fraction || (has_single_layout && !hints.needs_several_columns);
  if (*is_single_column || hints.needs_several_columns)
    return VI_OK;
  return report_ambiguity(cx, text, two_columns->first_row, two_columns->first_row,
                          "may be two columns, or one with a decimal comma");
}

/* "1,234" is a fraction or an integer. It is a fraction where that is usual for the separator. */
static vi_status check_thousands_marks(vi_context *cx, vi_span text, const dialect_score *alternative) {
  const bool has_semicolons = alternative->dialect.separator == ';';
  const bool is_mark_comma = alternative->dialect.decimal == '.';
  const bool is_fraction =
      is_mark_comma ? has_semicolons : !has_semicolons || alternative->integer_count == 0;
  if (is_fraction)
    return VI_OK;
  return report_ambiguity(cx, text, alternative->thousands_row, alternative->thousands_example,
                          THOUSANDS_AMBIGUITY);
}

/* A few labels such as 1.10 must not decide that every "1,234" has a thousands mark. */
static bool is_close_without_thousands(const dialect_score *alternative, const dialect_score *best) {
  return best->thousands_row && !best->has_both_marks && !alternative->thousands_row &&
         alternative->dialect.separator == best->dialect.separator &&
         alternative->score > 0.8 * best->score && alternative->dialect.decimal != best->dialect.decimal &&
         strpbrk(best->thousands_example, ".,");
}

/* Rows such as "1,2 V" also parse as a decimal comma and a word. A header such as "t,d" excludes that. */
static bool has_comma_header(const dialect_score *commas, const dialect_score *spaces) {
  return commas->dialect.separator == ',' && commas->dialect.decimal == '.' &&
         spaces->dialect.separator == ' ' && commas->width_changes == 0 &&
         commas->header_width == commas->max_width && commas->max_width > 1 && spaces->header_width == 1 &&
         spaces->max_width > 1;
}

static bool is_better_score(const dialect_score *candidate, const dialect_score *best) {
  if (has_comma_header(best, candidate) || has_comma_header(candidate, best))
    return candidate->dialect.separator == ',';
  /* Spaces also find numbers inside titles and labels, so their lead over ; | or tab may be a tie. */
  const bool is_space_leading = candidate->dialect.separator == ' ' &&
                                strchr(";\t|", best->dialect.separator) && candidate->score > best->score;
  const double tie_ratio = candidate->width_changes > best->width_changes ? 0.5 : 0.75;
  const bool is_tie = is_space_leading && best->score > tie_ratio * candidate->score;
  if (candidate->score != best->score && !is_tie)
    return candidate->score > best->score;
  if (candidate->width_changes != best->width_changes)
    return candidate->width_changes < best->width_changes;
  return best->thousands_row && !candidate->thousands_row;
}

static bool is_possible_dialect(vi_dialect dialect, vi_span text, vi_decimal_choice decimal) {
  const size_t size = (size_t)(text.end - text.start);
  if (decimal != VI_DECIMAL_AUTO && (dialect.decimal == ',') != (decimal == VI_DECIMAL_COMMA))
    return false;
  if (dialect.separator == ' ')
    return true;
  /* Only the first and the last megabyte are searched. */
  const int required = dialect.decimal == dialect.separator ? '"' : dialect.separator;
  const size_t length = vi_min(size, 256 * (size_t)WINDOW_BYTES);
  return memchr(text.start, required, length) || memchr(text.end - length, required, length);
}

vi_status vi_detect_dialect(vi_context *cx, vi_span text, vi_read_hints hints, vi_dialect *dialect) {
  dialect_score scores[VI_COUNT(DIALECTS)];
  const dialect_score *best = scores;
  for (size_t k = 0; k < VI_COUNT(DIALECTS); k++) {
    const bool is_possible = is_possible_dialect(DIALECTS[k], text, hints.decimal);
    scores[k] = (dialect_score){.dialect = DIALECTS[k], .score = is_possible ? 0 : -1};
    if (is_possible)
      VI_TRY(score_dialect(cx, text, &scores[k]));
    if (is_better_score(&scores[k], best))
      best = &scores[k];
  }
  const dialect_score *single_column = nullptr, *two_columns = nullptr;
  for (const dialect_score *tie = scores; tie < scores + VI_COUNT(DIALECTS); tie++) {
    if (is_close_without_thousands(tie, best))
      return report_ambiguity(cx, text, best->thousands_row, best->thousands_example, THOUSANDS_AMBIGUITY);
    if (tie->score < best->score || best->score <= 0)
      continue;
    if (tie->dialect.decimal == ',' && tie->max_width == 1)
      single_column = tie;
    if (tie->dialect.separator == ',' && tie->dialect.decimal == '.' && tie->max_width == 2)
      two_columns = tie;
    if (tie->thousands_row && !best->thousands_row && tie->dialect.separator == best->dialect.separator)
      VI_TRY(check_thousands_marks(cx, text, tie));
  }
  if (single_column && two_columns) {
    bool is_single_column;
    VI_TRY(resolve_commas(cx, text, hints, two_columns, &is_single_column));
    best = is_single_column ? single_column : two_columns;
  }
  *dialect = best->dialect;
  return VI_OK;
}
