#include "io/records.h"

#include "base/decimal.h"
#include <string.h>

static constexpr int PARSER_BUFFER_INCREMENT = 1 << 14;

/* In the order in which they are tried. Only RFC 4180 quoting may span lines, so that a stray quote in a
 * title or a label cannot absorb the rows below it. */
typedef enum { QUOTING_STRICT, QUOTING_LENIENT, QUOTING_NONE } quoting_mode;

static bool is_space(char c) { return c == ' ' || c == '\t'; }

static const char *skip_spaces(const char *position) {
  while (is_space(*position))
    position++;
  return position;
}

void vi_close_record_reader(vi_record_reader *reader) {
  if (reader->parser.free_func)
    csv_free(&reader->parser);
  vi_clear_pool(&reader->pool);
}

static const char *skip_line_ending(const char *position) {
  position += position[0] == '\r' && position[1] == '\n';
  return position + (*position != '\0');
}

vi_span vi_take_line(const char **position) {
  const vi_span line = {*position, *position + strcspn(*position, "\r\n")};
  *position = skip_line_ending(line.end);
  return line;
}

vi_span vi_strip_comment_markers(vi_dialect dialect, vi_span line) {
  const char *markers = dialect.separator == ';' ? "#%!/" : "#%!/;";
  const char *start = skip_spaces(line.start);
  if (!strchr(markers, *start) || start == line.end || (*start == '/' && start[1] != '/') ||
      vi_is_spreadsheet_error(start))
    return line;
  return (vi_span){start + strspn(start, markers), line.end};
}

static bool is_separator(vi_dialect dialect, char c) {
  return dialect.separator == ' ' ? is_space(c) : c == dialect.separator;
}

bool vi_starts_with_numbered_label(vi_dialect dialect, const char *line) {
  line = skip_spaces(line);
  if (*line != '#' || !vi_is_digit(line[1]))
    return false;
  line += 1 + strspn(line + 1, "0123456789");
  line += (*line | 0x20) >= 'a' && (*line | 0x20) <= 'z';
  return is_separator(dialect, *line);
}

/* True if the text between the previous separator and `mark` is a number followed by spaces. */
static bool follows_number(vi_dialect dialect, const char *line_start, const char *mark) {
  const char *position = mark;
  while (position > line_start && position[-1] == ' ')
    position--;
  if (position == mark || position == line_start || !vi_is_digit(position[-1]))
    return false;
  while (position > line_start && position[-1] != dialect.separator &&
         strchr("0123456789+-.,eEdD ", position[-1]))
    position--;
  return position == line_start || position[-1] == dialect.separator;
}

static vi_span strip_trailing_comment(vi_dialect dialect, vi_span line) {
  if (!memchr(line.start, '#', (size_t)(line.end - line.start)))
    return line;
  const char *first_cell = skip_spaces(line.start);
  bool is_quoted = false;
  for (const char *c = first_cell; c < line.end; c++) {
    is_quoted ^= *c == '"';
    if (*c != '#' || is_quoted || c == first_cell)
      continue;
    const bool is_comment = dialect.separator == ' ' ? is_space(c[-1]) && !vi_is_spreadsheet_error(c)
                                                     : follows_number(dialect, line.start, c);
    if (is_comment)
      return (vi_span){line.start, c};
  }
  return line;
}

typedef struct {
  vi_record_reader *reader;
  vi_dialect dialect;
} parser_target;

static bool is_no_break_space(const char *text) { return text[0] == '\xc2' && text[1] == '\xa0'; }

/* libcsv keeps the padding inside quotes, and no-break spaces. */
static vi_span trim_padding(vi_span text) {
  while (text.start < text.end &&
         (is_space(*text.start) || (text.end - text.start > 1 && is_no_break_space(text.start))))
    text.start += is_space(*text.start) ? 1 : 2;
  while (text.start < text.end &&
         (is_space(text.end[-1]) || (text.end - text.start > 1 && is_no_break_space(text.end - 2))))
    text.end -= is_space(text.end[-1]) ? 1 : 2;
  return text;
}

/* libcsv passes nullptr for an empty cell without quotes. */
static void append_cell(void *text, size_t length, void *user) {
  const parser_target *target = user;
  vi_record_reader *reader = target->reader;
  if (!text && target->dialect.separator == ' ')
    return;
  const char *start = text ? text : "";
  const vi_span trimmed = trim_padding((vi_span){start, start + length});
  start = trimmed.start;
  length = (size_t)(trimmed.end - trimmed.start);
  char *cell_text =
      vi_reserve_capacity(&reader->pool, reader->cell_text, reader->cell_text_size + length + 1, 1);
  if (!cell_text)
    return;
  reader->cell_text = cell_text;
  vi_record *record = &reader->record;
  vi_cell *cells = vi_reserve_capacity(&reader->pool, record->cells, record->cell_count + 1, sizeof *cells);
  if (!cells)
    return;
  record->cells = cells;
  memcpy(cell_text + reader->cell_text_size, start, length);
  cell_text[reader->cell_text_size + length] = '\0';
  reader->cell_text_size += length + 1;
  cells[record->cell_count++].length = length;
}

static void end_record(int, void *user) { ((parser_target *)user)->reader->is_record_complete = true; }

static bool feed_bytes(parser_target *target, const char *start, size_t size) {
  return csv_parse(&target->reader->parser, start, size, append_cell, end_record, target) == size;
}

/* libcsv has one separator, so between spaces a tab is passed as a space. False on a syntax error. */
static bool feed_line(parser_target *target, vi_span line) {
  const char *tab;
  while (target->dialect.separator == ' ' &&
         (tab = memchr(line.start, '\t', (size_t)(line.end - line.start)))) {
    if (!feed_bytes(target, line.start, (size_t)(tab - line.start)) || !feed_bytes(target, " ", 1))
      return false;
    line.start = tab + 1;
  }
  return feed_bytes(target, line.start, (size_t)(line.end - line.start)) && feed_bytes(target, "\n", 1);
}

static void reset_parser(vi_record_reader *reader, vi_dialect dialect, quoting_mode quoting) {
  struct csv_parser *parser = &reader->parser;
  if (!parser->free_func) {
    csv_init(parser, 0);
    csv_set_blk_size(parser, PARSER_BUFFER_INCREMENT);
  }
  csv_fini(parser, nullptr, nullptr, nullptr);
  csv_set_opts(parser, CSV_REPALL_NL | CSV_EMPTY_IS_NULL | (quoting == QUOTING_STRICT ? CSV_STRICT : 0));
  csv_set_delim(parser, (unsigned char)dialect.separator);
  csv_set_quote(parser, quoting == QUOTING_NONE ? '\0' : '"');
  reader->record.cell_count = 0;
  reader->cell_text_size = 0;
  reader->is_record_complete = false;
}

static void parse_cells(vi_record_reader *reader, vi_dialect dialect) {
  vi_record *record = &reader->record;
  memset(record->kind_counts, 0, sizeof record->kind_counts);
  const char *text = reader->cell_text;
  for (size_t j = 0; j < record->cell_count; j++) {
    vi_cell *cell = &record->cells[j];
    cell->text = text;
    text += cell->length + 1;
    vi_parse_cell(dialect, cell);
    record->kind_counts[cell->kind]++;
  }
}

/* Splits the record that starts with `line`. If `may_continue`, a quoted cell may extend over the lines at
 * the reader's position, which then advances. */
static vi_status split_record(vi_context *cx, vi_record_reader *reader, vi_dialect dialect, vi_span line,
                              bool may_continue) {
  parser_target target = {.reader = reader, .dialect = dialect};
  line = strip_trailing_comment(dialect, line);
  for (quoting_mode quoting = QUOTING_STRICT; quoting <= QUOTING_NONE; quoting++) {
    reset_parser(reader, dialect, quoting);
    const char *position = reader->position;
    size_t continuation_count = 0;
    bool is_valid = feed_line(&target, line);
    while (may_continue && quoting == QUOTING_STRICT && is_valid && !reader->is_record_complete &&
           *position) {
      is_valid = feed_line(&target, vi_take_line(&position));
      continuation_count++;
    }
    if (csv_error(&reader->parser) == CSV_ENOMEM)
      return vi_check_allocation(cx, nullptr);
    VI_TRY(vi_check_allocation(cx, &reader->pool));
    if (is_valid && reader->is_record_complete) {
      reader->position = position;
      reader->next_line += dialect.is_worksheet ? 0 : continuation_count;
      break;
    }
  }
  parse_cells(reader, dialect);
  return VI_OK;
}

vi_status vi_split_line(vi_context *cx, vi_record_reader *reader, vi_dialect dialect, vi_span line) {
  return split_record(cx, reader, dialect, line, false);
}

/* A quote that is the whole last cell is a ditto mark. As a quote, it would absorb the next row. */
static bool ends_with_ditto_mark(vi_dialect dialect, vi_span line) {
  return !dialect.is_worksheet && line.end - line.start > 1 && line.end[-1] == '"' &&
         is_separator(dialect, line.end[-2]);
}

vi_status vi_read_record(vi_context *cx, vi_record_reader *reader) {
  const vi_span line = vi_take_line(&reader->position);
  reader->record =
      (vi_record){.start = line.start, .line = reader->next_line++, .cells = reader->record.cells};
  reader->record.is_comment = vi_strip_comment_markers(reader->dialect, line).start != line.start;
  if (reader->record.is_comment)
    return VI_OK;
  return split_record(cx, reader, reader->dialect, line, !ends_with_ditto_mark(reader->dialect, line));
}

bool vi_read_numeric_line(vi_record_reader *reader, const char *text_end, size_t count, double *values) {
  const char separator = reader->dialect.separator;
  const char *position = reader->position;
  if (reader->dialect.decimal != '.')
    return false;
  for (size_t j = 0; j < count; j++) {
    if (j > 0 && !is_separator(reader->dialect, *position++))
      return false;
    while (*position == ' ' || (separator == ' ' && *position == '\t'))
      position++;
    if (!vi_is_digit(position[*position == '-']))
      return false;
    position = vi_parse_decimal(position, text_end, &values[j]);
  }
  if (separator == ' ')
    position = skip_spaces(position);
  if (*position != '\n' && *position != '\r' && *position != '\0')
    return false;
  reader->position = skip_line_ending(position);
  reader->next_line++;
  return true;
}
