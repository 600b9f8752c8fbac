#include "io/cells.h"

#include "base/decimal.h"
#include "base/text.h"
#include <math.h>
#include <string.h>

static const char MISSING_MARKERS[] = "nan|-nan|+nan|na|n/a|#n/a|#na|<na>|null|none|missing|-|--|?|.";
static const char INFINITIES[] = "inf|+inf|-inf|infinity|+infinity|-infinity";
static constexpr int MAX_MARKER_LENGTH = 9;
static constexpr int MAX_NUMBER_LENGTH = 400;

/* Rewrites a number in the syntax of C: no thousands marks, a decimal point, and the exponent letter e. */
typedef struct {
  const char *input, *input_end;
  char *output;
} number_scanner;

static bool has_prefix(const number_scanner *scanner, const char *prefix) {
  const size_t length = strlen(prefix);
  return (size_t)(scanner->input_end - scanner->input) >= length &&
         memcmp(scanner->input, prefix, length) == 0;
}

/* Copies `replacement` to the output if the input starts with `prefix`. */
static bool accept_prefix(number_scanner *scanner, const char *prefix, char replacement) {
  if (!has_prefix(scanner, prefix))
    return false;
  scanner->input += strlen(prefix);
  *scanner->output++ = replacement;
  return true;
}

static bool copy_sign(number_scanner *scanner) {
  return accept_prefix(scanner, "-", '-') || accept_prefix(scanner, "+", '+') ||
         accept_prefix(scanner, "\u2212", '-');
}

static size_t copy_digits(number_scanner *scanner) {
  size_t count = 0;
  while (scanner->input + count < scanner->input_end && vi_is_digit(scanner->input[count]))
    count++;
  scanner->output = mempcpy(scanner->output, scanner->input, count);
  scanner->input += count;
  return count;
}

/* Copies the three digits after a thousands mark. False if the input does not start with such a group. */
static bool copy_digit_group(number_scanner *scanner, vi_dialect dialect) {
  const char *marks[5] = {"'", "\u00a0", "\u202f"};
  size_t mark_count = 3;
  if (dialect.separator != ' ')
    marks[mark_count++] = dialect.decimal == '.' ? "," : ".";
  if (dialect.separator == ';')
    marks[mark_count++] = " ";
  for (size_t k = 0; k < mark_count; k++) {
    if (!has_prefix(scanner, marks[k]))
      continue;
    number_scanner trial = *scanner;
    trial.input += strlen(marks[k]);
    if (copy_digits(&trial) != 3)
      return false;
    *scanner = trial;
    return true;
  }
  return false;
}

static bool parse_real(vi_dialect dialect, const char *start, const char *end, vi_cell *cell) {
  if (end - start > MAX_NUMBER_LENGTH)
    return false;
  char buffer[MAX_NUMBER_LENGTH + 1];
  number_scanner scanner = {.input = start, .input_end = end, .output = buffer};
  copy_sign(&scanner);
  const bool has_leading_zero = *scanner.input == '0';
  size_t digit_count = copy_digits(&scanner);
  bool has_thousands_marks = false;
  if (digit_count >= 1 && digit_count <= 3 && !has_leading_zero)
    while (*scanner.input != dialect.decimal && copy_digit_group(&scanner, dialect))
      has_thousands_marks = true;
  if (dialect.decimal == '.' && accept_prefix(&scanner, ".", '.'))
    digit_count += copy_digits(&scanner);
  else if (dialect.decimal == ',' && accept_prefix(&scanner, ",", '.'))
    digit_count = copy_digits(&scanner); /* "1," is a number and a separator. */
  if (digit_count > 0 && scanner.input < end && strchr("eEdD", *scanner.input)) {
    scanner.input++;
    *scanner.output++ = 'e';
    copy_sign(&scanner);
    digit_count = copy_digits(&scanner);
  }
  if (digit_count == 0 || scanner.input != end)
    return false;
  *scanner.output = '\0';
  vi_parse_decimal(buffer + (*buffer == '+'), scanner.output, &cell->value);
  cell->has_thousands_marks = has_thousands_marks;
  return true;
}

/* 1+2i, 3j or (1-2j). The imaginary part starts at the last sign that is not in an exponent. */
static bool parse_complex(vi_dialect dialect, vi_cell *cell) {
  const char *start = cell->text, *end = start + cell->length;
  if (*start == '(' && end[-1] == ')') {
    start++;
    end--;
  }
  if (end - start < 2 || !strchr("ij", end[-1]))
    return false;
  end--;
  const char *sign = end - 1;
  while (sign > start && !(strchr("+-", *sign) && !strchr("eEdD", sign[-1])))
    sign--;
  vi_cell real = {}, imaginary = {};
  if (!parse_real(dialect, sign, end, &imaginary) ||
      (sign > start && !parse_real(dialect, start, sign, &real)))
    return false;
  cell->value = real.value;
  cell->imaginary = imaginary.value;
  return true;
}

/* East Asian input methods type U+FF01 to U+FF3F for ASCII 0x21 to 0x5F. In UTF-8 they are EF BC 81 to BF. */
static bool parse_full_width(vi_dialect dialect, vi_cell *cell) {
  char ascii[MAX_NUMBER_LENGTH + 1];
  size_t length = 0;
  if (cell->length > MAX_NUMBER_LENGTH || !memchr(cell->text, 0xef, cell->length))
    return false;
  for (const char *c = cell->text; *c; c++) {
    const bool is_full_width = c[0] == '\xef' && c[1] == '\xbc' && c[2] != '\0';
    c += is_full_width ? 2 : 0;
    ascii[length++] = (char)(is_full_width ? (unsigned char)*c - 0x60 : *c);
  }
  ascii[length] = '\0';
  return parse_real(dialect, ascii, ascii + length, cell);
}

/* A worksheet has no decimal mark of its own, so a number that is stored as text may have either. It is
 * accepted if only one gives a number, which excludes "1,234". */
static bool parse_worksheet_comma(vi_cell *cell) {
  const char *end = cell->text + cell->length;
  vi_cell with_point = *cell, with_comma = *cell;
  const bool has_point =
      parse_real((vi_dialect){.separator = ';', .decimal = '.'}, cell->text, end, &with_point);
  const bool has_comma =
      parse_real((vi_dialect){.separator = ';', .decimal = ','}, cell->text, end, &with_comma);
  if (has_point != has_comma)
    *cell = has_point ? with_point : with_comma;
  return has_point != has_comma;
}

/* Accounting formats write a negative number as (1.5) or 1.5-. An integer in parentheses may number a column
 * or a footnote, and stays text. */
static bool parse_accounting_negative(vi_dialect dialect, vi_cell *cell) {
  const char *start = cell->text, *last = start + cell->length - 1;
  const bool has_parentheses = *start == '(' && *last == ')' && strpbrk(start, ".,");
  start += has_parentheses;
  if (!(has_parentheses || *last == '-') || !vi_is_digit(*start) || !parse_real(dialect, start, last, cell))
    return false;
  cell->value = -cell->value;
  return true;
}

static bool parse_number(vi_dialect dialect, vi_cell *cell) {
  if (dialect.is_worksheet && strchr(cell->text, ','))
    return parse_worksheet_comma(cell);
  return parse_real(dialect, cell->text, cell->text + cell->length, cell) || parse_complex(dialect, cell) ||
         parse_full_width(dialect, cell) || parse_accounting_negative(dialect, cell);
}

bool vi_is_missing_marker(const char *text) {
  const size_t length = strnlen(text, MAX_MARKER_LENGTH + 1);
  if (length > MAX_MARKER_LENGTH || strcmp(text, "Na") == 0) /* sodium */
    return false;
  return length == 0 || vi_find_choice(MISSING_MARKERS, text) >= 0;
}

bool vi_is_spreadsheet_error(const char *text) {
  if (*text != '#')
    return false;
  const size_t length = strspn(text + 1, "ABCDEFGHIJKLMNOPQRSTUVWXYZ/0");
  return strncmp(text, "#N/A", 4) == 0 ||
         (length >= 3 && (text[length + 1] == '!' || text[length + 1] == '?'));
}

static vi_cell_kind classify_cell(vi_dialect dialect, vi_cell *cell) {
  if (cell->length == 0)
    return VI_CELL_EMPTY;
  if (parse_number(dialect, cell))
    return VI_CELL_NUMBER;
  if (vi_is_missing_marker(cell->text))
    return VI_CELL_MISSING;
  if (strchr("+-iI", *cell->text) && vi_find_choice(INFINITIES, cell->text) >= 0) {
    cell->value = *cell->text == '-' ? -INFINITY : INFINITY;
    return VI_CELL_NUMBER;
  }
  size_t numeral_count = 0;
  for (const char *c = cell->text; *c; c++)
    numeral_count += vi_is_digit(*c) || *c == '.' || *c == ',';
  const bool is_malformed = 2 * numeral_count > cell->length || vi_is_spreadsheet_error(cell->text);
  return is_malformed ? VI_CELL_MALFORMED : VI_CELL_TEXT;
}

void vi_parse_cell(vi_dialect dialect, vi_cell *cell) {
  *cell = (vi_cell){.text = cell->text, .length = cell->length, .value = NAN};
  cell->kind = classify_cell(dialect, cell);
}
