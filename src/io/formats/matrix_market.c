/* Matrix Market: a banner, comments, a line of sizes, and then one entry on each line. The entries are split
 * into chunks of whole lines, which are first counted and then parsed in parallel. */
#include "base/decimal.h"
#include "base/simd.h"
#include "base/text.h"
#include "io/formats/raw_array.h"
#include <stdio.h>
#include <string.h>

static constexpr size_t CHUNK_SIZE = 1 << 20;
static constexpr size_t MAX_LINE_NUMBERS = 4;

enum { REAL, DOUBLE, INTEGER, UNSIGNED, COMPLEX, PATTERN };
enum { GENERAL, SYMMETRIC, SKEW_SYMMETRIC, HERMITIAN };

/* A range of whole lines. */
typedef struct {
  const char *start, *end;
  size_t line_number; /* of the line before `start` */
  size_t entry_index; /* of the first entry */
} text_chunk;

typedef struct {
  char newline;
  bool is_coordinate;
  int field, symmetry;
  size_t entry_count; /* as the line of sizes declares it */
  text_chunk *chunks;
  vi_coordinate_matrix *entries; /* in coordinate layout */
  double *real, *imaginary;      /* the values in the file's order */
} mtx_parser;

static bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\r'; }

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

/* Advances past the next line that is neither blank nor a comment, and returns false if there is none. */
static bool take_data_line(const mtx_parser *parser, text_chunk *chunk, const char **start,
                           const char **end) {
  while (chunk->start < chunk->end) {
    const char *newline = memchr(chunk->start, parser->newline, (size_t)(chunk->end - chunk->start));
    *start = chunk->start;
    *end = newline ? newline : chunk->end;
    chunk->start = newline ? newline + 1 : chunk->end;
    chunk->line_number++;
    while (*start < *end && is_blank(**start))
      ++*start;
    if (*start < *end && (is_digit(**start) || !strchr("%#!;/", **start)))
      return true;
  }
  return false;
}

/* The slow path, for a leading plus, Fortran's exponent letter D, NaN, infinity and errors. */
static vi_status parse_unusual_number(vi_context *cx, const char **cursor, const char *end, double *value) {
  const char *start = *cursor;
  while (*cursor < end && !is_blank(**cursor) && **cursor != '#' && **cursor != '%')
    ++*cursor;
  const size_t length = (size_t)(*cursor - start);
  char token[128] = "";
  for (size_t k = 0; k < vi_min(length, sizeof token - 1); k++)
    token[k] = (char)(start[k] == 'D' || start[k] == 'd' ? 'e' : start[k]);
  if (length >= sizeof token ||
      vi_parse_decimal(token + (*token == '+'), token + length, value) != token + length ||
      strcmp(token, "+") == 0)
    return VI_INPUT_ERROR(cx, "'%.*s' is not a plain number with a decimal point", (int)vi_min(length, 40),
                          start);
  return VI_OK;
}

VI_INLINE vi_status parse_number(vi_context *cx, const char **cursor, const char *end, double *value) {
  const char *start = *cursor;
  const char *stop = start;
  int64_t integer = 0;
  while (is_digit(*stop) && stop - start < 15)
    integer = 10 * integer + (*stop++ - '0');
  *value = (double)integer;
  if (stop < end && !is_blank(*stop) && (is_digit(*start) || *start == '-'))
    stop = vi_parse_decimal(start, end, value);
  if (stop < end && !is_blank(*stop))
    return parse_unusual_number(cx, cursor, end, value);
  *cursor = stop;
  return VI_OK;
}

static vi_status parse_line(vi_context *cx, const char *cursor, const char *end, size_t expected_count,
                            double numbers[static MAX_LINE_NUMBERS + 1]) {
  size_t count = 0;
  while (cursor < end && *cursor != '#' && *cursor != '%') {
    VI_TRY(parse_number(cx, &cursor, end, &numbers[vi_min(count++, MAX_LINE_NUMBERS)]));
    while (cursor < end && is_blank(*cursor))
      cursor++;
  }
  if (count != expected_count)
    return VI_INPUT_ERROR(cx, "it has %zu numbers, but the banner requires %zu", count, expected_count);
  return VI_OK;
}

static vi_status parse_banner(vi_context *cx, const char *text, mtx_parser *parser) {
  char banner[120] = "";
  char words[4][20] = {""};
  vi_append_formatted(banner, sizeof banner, "%.*s", (int)vi_min(strcspn(text, "\r\n"), sizeof banner), text);
  sscanf(banner, "%*s %19s %19s %19s %19s", words[0], words[1], words[2], words[3]);
  const int layout = vi_find_choice("array|coordinate", words[1]);
  parser->is_coordinate = layout == 1;
  parser->field = vi_find_choice("real|double|integer|unsigned-integer|complex|pattern", words[2]);
  parser->symmetry = vi_find_choice("general|symmetric|skew-symmetric|hermitian", words[3]);
  if (!vi_equals_ignoring_case(words[0], "matrix") || layout < 0 || parser->field < 0 ||
      parser->symmetry < 0 || (parser->field == PATTERN && !parser->is_coordinate))
    return VI_INPUT_ERROR(cx,
                          "the banner should read like '%%%%MatrixMarket matrix coordinate real general'");
  return VI_OK;
}

/* Parses the line of sizes, and allocates the destination of the entries. */
static vi_status parse_sizes(vi_context *cx, vi_pool *pool, mtx_parser *parser, text_chunk *body,
                             vi_table *table) {
  const char *start, *end;
  double sizes[MAX_LINE_NUMBERS + 1];
  if (!take_data_line(parser, body, &start, &end))
    return VI_INPUT_ERROR(cx, "the file ends before its line of sizes");
  VI_TRY(parse_line(cx, start, end, parser->is_coordinate ? 3 : 2, sizes));
  const bool is_general = parser->symmetry == GENERAL;
  const bool is_complex = parser->field == COMPLEX;
  const double triangle_count = sizes[0] * (sizes[0] + (parser->symmetry == SKEW_SYMMETRIC ? -1 : 1)) / 2;
  const double array_count = is_general ? sizes[0] * sizes[1] : triangle_count;
  const double count = parser->is_coordinate ? sizes[2] : array_count;
  if (!is_general && sizes[0] != sizes[1])
    return VI_INPUT_ERROR(cx, "a symmetric matrix cannot be %g by %g", sizes[0], sizes[1]);
  if (count > (double)(body->end - body->start) + 1000)
    return VI_INPUT_ERROR(cx, "the file is too short for its %g entries", count);
  /* A general array needs no indices, so its list only validates the dimensions. */
  const bool is_dense = is_general && !parser->is_coordinate;
  const double capacity = is_general ? count : 2 * count;
  VI_TRY(vi_allocate_entries(cx, pool, sizes[0], sizes[1], is_dense ? 0 : capacity, is_complex, table));
  parser->entry_count = (size_t)count;
  parser->entries = &table->entries;
  parser->real = table->entries.real;
  parser->imaginary = table->entries.imaginary;
  if (is_dense) {
    table->values = vi_allocate_matrix(pool, table->entries.rows, table->entries.cols);
    table->imaginary =
        is_complex ? vi_allocate_matrix(pool, table->values.rows, table->values.cols) : (vi_matrix){};
    table->entries = (vi_coordinate_matrix){};
    parser->real = table->values.values;
    parser->imaginary = table->imaginary.values;
  }
  return vi_check_allocation(cx, pool);
}

/* Leaves the chunk's numbers of lines and of entries in `line_number` and `entry_index`. */
static vi_status count_entries(vi_context *, void *state, size_t index) {
  const mtx_parser *parser = state;
  text_chunk remainder = parser->chunks[index];
  const char *start, *end;
  while (take_data_line(parser, &remainder, &start, &end))
    remainder.entry_index++;
  parser->chunks[index].line_number = remainder.line_number;
  parser->chunks[index].entry_index = remainder.entry_index;
  return VI_OK;
}

static vi_status parse_entry(vi_context *cx, const mtx_parser *parser, const char *start, const char *end,
                             size_t index) {
  const size_t index_count = parser->is_coordinate ? 2 : 0;
  const size_t value_count = (size_t)(parser->field != PATTERN) + (parser->field == COMPLEX);
  double numbers[MAX_LINE_NUMBERS + 1] = {};
  VI_TRY(parse_line(cx, start, end, index_count + value_count, numbers));
  if (index >= parser->entry_count)
    return VI_INPUT_ERROR(cx, "there are more than the %zu entries declared", parser->entry_count);
  parser->real[index] = parser->field == PATTERN ? 1 : numbers[index_count];
  if (parser->imaginary)
    parser->imaginary[index] = numbers[index_count + 1];
  if (!parser->is_coordinate)
    return VI_OK;
  return vi_set_entry_position(cx, parser->entries, index, numbers[0] - 1, numbers[1] - 1);
}

static vi_status parse_chunk(vi_context *cx, void *state, size_t index) {
  const mtx_parser *parser = state;
  text_chunk chunk = parser->chunks[index];
  const char *start, *end;
  while (take_data_line(parser, &chunk, &start, &end)) {
    const vi_status status = parse_entry(cx, parser, start, end, chunk.entry_index++);
    if (status != VI_OK)
      return vi_prefix_error(cx, status, "line %zu", chunk.line_number);
  }
  return VI_OK;
}

static vi_status parse_entries(vi_context *cx, mtx_parser *parser, text_chunk body) {
  VI_SCRATCH(scratch);
  parser->chunks = VI_NEW(&scratch, text_chunk, 1 + (size_t)(body.end - body.start) / CHUNK_SIZE);
  VI_TRY(vi_check_allocation(cx, &scratch));
  size_t chunk_count = 0;
  while (body.start < body.end) {
    const char *split = body.start + vi_min(CHUNK_SIZE, (size_t)(body.end - body.start));
    const char *newline = memchr(split, parser->newline, (size_t)(body.end - split));
    parser->chunks[chunk_count] = (text_chunk){.start = body.start, .end = newline ? newline + 1 : body.end};
    body.start = parser->chunks[chunk_count++].end;
  }
  VI_TRY(vi_run_parallel_tasks(cx, chunk_count, count_entries, parser));
  for (size_t k = 0; k < chunk_count; k++) {
    const text_chunk counts = parser->chunks[k];
    parser->chunks[k].line_number = body.line_number;
    parser->chunks[k].entry_index = body.entry_index;
    body.line_number += counts.line_number;
    body.entry_index += counts.entry_index;
  }
  VI_TRY(vi_run_parallel_tasks(cx, chunk_count, parse_chunk, parser));
  if (body.entry_index < parser->entry_count)
    return VI_INPUT_ERROR(cx, "line %zu: the file ends after %zu of its %zu entries", body.line_number,
                          body.entry_index, parser->entry_count);
  return VI_OK;
}

/* A symmetric array lists its lower triangle by columns; a skew-symmetric one, without the diagonal. */
static void set_triangle_positions(const mtx_parser *parser, vi_coordinate_matrix *entries) {
  size_t index = 0;
  for (size_t column = 0; column < entries->cols; column++)
    for (size_t row = column + (parser->symmetry == SKEW_SYMMETRIC); row < entries->rows; row++) {
      entries->row[index] = (uint32_t)row;
      entries->column[index++] = (uint32_t)column;
    }
  entries->is_dense = true;
}

/* Inserts the transpose of each off-diagonal entry after it, working backwards in place. */
static void mirror_entries(const mtx_parser *parser, vi_coordinate_matrix *entries) {
  const double real_signs[] = {1, parser->symmetry == SKEW_SYMMETRIC ? -1 : 1};
  const double imaginary_signs[] = {1, parser->symmetry == SYMMETRIC ? 1 : -1};
  for (size_t k = 0; k < parser->entry_count; k++)
    entries->count += entries->row[k] != entries->column[k];
  size_t target = entries->count;
  for (size_t k = parser->entry_count; k-- > 0;) {
    const uint32_t position[] = {entries->row[k], entries->column[k]};
    for (size_t copy = position[0] != position[1] ? 2 : 1; copy-- > 0;) {
      entries->row[--target] = position[copy];
      entries->column[target] = position[1 - copy];
      entries->real[target] = real_signs[copy] * entries->real[k];
      if (entries->imaginary)
        entries->imaginary[target] = imaginary_signs[copy] * entries->imaginary[k];
    }
  }
}

vi_status vi_read_matrix_market(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  const char *banner = strchr(source.bytes, '%');
  mtx_parser parser = {.newline = memchr(source.bytes, '\n', source.size) ? '\n' : '\r'};
  text_chunk body = {.start = banner, .end = banner + strlen(banner)};
  for (const char *cursor = source.bytes; cursor < banner; cursor++)
    body.line_number += *cursor == parser.newline;
  VI_TRY(vi_prefix_error(cx, parse_banner(cx, banner, &parser), "line %zu", body.line_number + 1));
  const vi_status status = parse_sizes(cx, pool, &parser, &body, table);
  VI_TRY(vi_prefix_error(cx, status, "line %zu", body.line_number));
  VI_TRY(parse_entries(cx, &parser, body));
  if (table->values.values)
    return VI_OK;
  table->entries.count = parser.entry_count;
  if (!parser.is_coordinate)
    set_triangle_positions(&parser, &table->entries);
  if (parser.symmetry != GENERAL)
    mirror_entries(&parser, &table->entries);
  return VI_OK;
}
