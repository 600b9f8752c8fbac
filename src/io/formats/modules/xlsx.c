/* Excel's .xlsx (Office Open XML): a zip archive of XML parts, read with libzip and Expat. A worksheet is
 * converted to CSV with one record for each row, and read as a text table. */
#include "io/formats/format.h"

#include "base/text.h"
#include "io/text.h"
#include <expat.h>
#include <stdlib.h>
#include <string.h>
#include <zip.h>

static constexpr int CHUNK_BYTES = 1 << 16;
static constexpr int MAX_ROWS = 1 << 20;
static constexpr int MAX_COLUMNS = 1 << 14;
static const vi_dialect WORKSHEET_DIALECT = {.separator = ',', .decimal = '.', .is_worksheet = true};

/* A growing, NUL-terminated buffer. After a failed allocation, the pool has the error. */
typedef struct {
  vi_pool *pool;
  char *bytes;
  size_t size;
} text_buffer;

static char *extend_buffer(text_buffer *buffer, size_t size) {
  char *bytes = vi_reserve_capacity(buffer->pool, buffer->bytes, buffer->size + size + 1, 1);
  if (!bytes)
    return nullptr;
  buffer->bytes = bytes;
  buffer->size += size;
  bytes[buffer->size] = '\0';
  return bytes + buffer->size - size;
}

static void append_bytes(text_buffer *buffer, const char *bytes, size_t size) {
  char *end = extend_buffer(buffer, size);
  if (end && size > 0)
    memcpy(end, bytes, size);
}

static void append_repeated(text_buffer *buffer, char byte, size_t count) {
  char *end = extend_buffer(buffer, count);
  if (end)
    memset(end, byte, count);
}

typedef struct {
  const char *name, *relationship, *part;
  bool is_hidden;
} worksheet;

typedef enum { CELL_NUMBER, CELL_SHARED_STRING, CELL_BOOLEAN, CELL_STRING } cell_type;

typedef struct {
  size_t end, width; /* in the CSV text, and in cells */
} row_extent;

typedef struct {
  vi_pool *pool;
  zip_t *zip;
  worksheet *sheets;
  size_t sheet_count;
  const char *strings_part;
  text_buffer strings; /* the shared strings, each NUL-terminated */
  size_t *string_offsets, string_count;

  /* The state of the part that is being parsed. */
  const char *defect;
  text_buffer value;
  bool is_in_value, is_in_phonetic, has_formula;
  cell_type type;
  size_t column; /* of the current cell, from 1 */
  text_buffer csv;
  row_extent *rows;
  size_t row_count;
} workbook;

/* Without its namespace prefix. */
static bool has_name(const char *qualified_name, const char *name) {
  const char *colon = strchr(qualified_name, ':');
  return strcmp(colon ? colon + 1 : qualified_name, name) == 0;
}

/* "" if the attribute is absent. */
static const char *get_attribute(const char **attributes, const char *name) {
  for (; *attributes; attributes += 2)
    if (has_name(attributes[0], name))
      return attributes[1];
  return "";
}

static void handle_text(void *user, const char *text, int length) {
  workbook *book = user;
  if (book->is_in_value && !book->is_in_phonetic)
    append_bytes(&book->value, text, (size_t)length);
}

static void close_part(zip_file_t **file) {
  if (*file)
    zip_fclose(*file);
}

static void free_parser(XML_Parser *parser) { XML_ParserFree(*parser); }

static vi_status parse_part(vi_context *cx, workbook *book, const char *part, XML_StartElementHandler start,
                            XML_EndElementHandler end) {
  [[gnu::cleanup(close_part)]] zip_file_t *file = zip_fopen(book->zip, part, ZIP_FL_NOCASE);
  if (!file)
    return VI_INPUT_ERROR(cx, "the workbook is corrupt: %s: %s", part, zip_strerror(book->zip));
  [[gnu::cleanup(free_parser)]] XML_Parser parser = XML_ParserCreate(nullptr);
  if (!parser)
    return vi_check_allocation(cx, nullptr);
  XML_SetUserData(parser, book);
  XML_SetElementHandler(parser, start, end);
  XML_SetCharacterDataHandler(parser, handle_text);
  for (zip_int64_t size = 1; size > 0 && !book->defect;) {
    void *buffer = XML_GetBuffer(parser, CHUNK_BYTES);
    if (!buffer)
      return vi_check_allocation(cx, nullptr);
    size = zip_fread(file, buffer, CHUNK_BYTES);
    if (size < 0)
      return VI_INPUT_ERROR(cx, "the workbook is corrupt: %s: %s", part, zip_file_strerror(file));
    if (XML_ParseBuffer(parser, (int)size, size == 0) != XML_STATUS_OK)
      book->defect = XML_ErrorString(XML_GetErrorCode(parser));
    VI_TRY(vi_check_allocation(cx, book->pool));
  }
  return book->defect ? VI_INPUT_ERROR(cx, "the workbook is corrupt: %s: %s", part, book->defect) : VI_OK;
}

static void start_workbook_element(void *user, const char *element, const char **attributes) {
  workbook *book = user;
  if (!has_name(element, "sheet"))
    return;
  worksheet *sheets = vi_reserve_capacity(book->pool, book->sheets, book->sheet_count + 1, sizeof *sheets);
  if (!sheets)
    return;
  book->sheets = sheets;
  sheets[book->sheet_count++] =
      (worksheet){.name = vi_format_string(book->pool, "%s", get_attribute(attributes, "name")),
                  .relationship = vi_format_string(book->pool, "%s", get_attribute(attributes, "id")),
                  .is_hidden = strcasestr(get_attribute(attributes, "state"), "hidden")};
}

static void start_relationship_element(void *user, const char *element, const char **attributes) {
  workbook *book = user;
  if (!has_name(element, "Relationship"))
    return;
  const char *target = get_attribute(attributes, "Target");
  const char *part = *target == '/' ? vi_format_string(book->pool, "%s", target + 1)
                                    : vi_format_string(book->pool, "xl/%s", target);
  if (strstr(get_attribute(attributes, "Type"), "/sharedStrings"))
    book->strings_part = part;
  for (size_t k = 0; k < book->sheet_count; k++)
    if (strcmp(book->sheets[k].relationship, get_attribute(attributes, "Id")) == 0)
      book->sheets[k].part = part;
}

/* A string's text is in t elements, one for each formatted run. Those in rPh are a pronunciation guide. */
static void track_text_element(workbook *book, const char *element, bool is_start) {
  if (has_name(element, "t") || has_name(element, "v"))
    book->is_in_value = is_start;
  else if (has_name(element, "rPh"))
    book->is_in_phonetic = is_start;
}

static void start_string_element(void *user, const char *element, const char **) {
  track_text_element(user, element, true);
}

static void end_string_element(void *user, const char *element) {
  workbook *book = user;
  track_text_element(book, element, false);
  if (!has_name(element, "si"))
    return;
  size_t *offsets =
      vi_reserve_capacity(book->pool, book->string_offsets, book->string_count + 1, sizeof *offsets);
  if (!offsets)
    return;
  book->string_offsets = offsets;
  offsets[book->string_count++] = book->strings.size;
  append_bytes(&book->strings, book->value.bytes, book->value.size);
  append_repeated(&book->strings, '\0', 1);
  book->value.size = 0;
}

/* Rows that the file omits are empty. */
static void start_row(workbook *book, const char *reference) {
  const size_t number = *reference ? strtoul(reference, nullptr, 10) : book->row_count + 1;
  if (number <= book->row_count || number > MAX_ROWS) {
    book->defect = "a row number is out of order or out of range";
    return;
  }
  row_extent *rows = vi_reserve_capacity(book->pool, book->rows, number, sizeof *rows);
  if (!rows)
    return;
  book->rows = rows;
  while (book->row_count < number)
    rows[book->row_count++] = (row_extent){.end = book->csv.size};
  book->column = 0;
}

static void start_cell(workbook *book, const char **attributes) {
  size_t column = 0;
  for (const char *c = get_attribute(attributes, "r"); *c >= 'A' && *c <= 'Z' && column <= MAX_COLUMNS; c++)
    column = 26 * column + (size_t)(*c - 'A' + 1);
  if (column == 0)
    column = book->column + 1;
  if (book->row_count == 0 || column <= book->column || column > MAX_COLUMNS)
    book->defect = "a cell reference is out of order or out of range";
  const char *type = get_attribute(attributes, "t");
  const int choice = *type ? vi_find_choice("n|s|b", type) : CELL_NUMBER;
  book->type = choice < 0 ? CELL_STRING : (cell_type)choice;
  book->column = column;
  book->has_formula = false;
  book->value.size = 0;
}

static const char *get_cell_text(workbook *book) {
  if (book->value.size == 0) /* Programs that do not calculate save a formula without its result. */
    return book->has_formula && book->type == CELL_NUMBER ? "=formula without a saved value" : "";
  if (book->type == CELL_BOOLEAN)
    return *book->value.bytes == '0' ? "FALSE" : "TRUE";
  if (book->type != CELL_SHARED_STRING)
    return book->value.bytes;
  const size_t index = strtoul(book->value.bytes, nullptr, 10);
  if (index < book->string_count)
    return book->strings.bytes + book->string_offsets[index];
  book->defect = "a shared string is missing";
  return "";
}

static void end_cell(workbook *book) {
  const char *text = book->row_count > 0 && !book->defect ? get_cell_text(book) : "";
  if (!*text || book->column <= book->rows[book->row_count - 1].width)
    return;
  row_extent *row = &book->rows[book->row_count - 1];
  append_repeated(&book->csv, ',', book->column - vi_max(row->width, 1));
  const size_t length = strlen(text);
  if (book->type == CELL_NUMBER && !text[strspn(text, "0123456789+-.eE")]) {
    append_bytes(&book->csv, text, length);
  } else {
    const size_t size = csv_write(nullptr, 0, text, length);
    char *quoted = extend_buffer(&book->csv, size);
    if (quoted)
      csv_write(quoted, size, text, length);
  }
  *row = (row_extent){.end = book->csv.size, .width = book->column};
}

static void start_sheet_element(void *user, const char *element, const char **attributes) {
  workbook *book = user;
  if (has_name(element, "c"))
    start_cell(book, attributes);
  else if (has_name(element, "row"))
    start_row(book, get_attribute(attributes, "r"));
  else if (has_name(element, "f"))
    book->has_formula = true;
  else
    track_text_element(book, element, true);
}

static void end_sheet_element(void *user, const char *element) {
  if (has_name(element, "c"))
    end_cell(user);
  else
    track_text_element(user, element, false);
}

/* Ends each row with a line break, and pads those that have cells to the same width. */
static void join_rows(const workbook *book, text_buffer *text) {
  size_t width = 0, start = 0;
  for (size_t i = 0; i < book->row_count; i++)
    width = vi_max(width, book->rows[i].width);
  append_repeated(text, '\n', 0);
  for (size_t i = 0; i < book->row_count && text->pool->failed_bytes == 0; i++) {
    const row_extent row = book->rows[i];
    if (row.width > 0) {
      append_bytes(text, book->csv.bytes + start, row.end - start);
      append_repeated(text, ',', width - row.width);
    }
    append_repeated(text, '\n', 1);
    start = row.end;
  }
}

static vi_status read_sheet(vi_context *cx, vi_pool *pool, workbook *book, const worksheet *sheet,
                            const char *block, vi_read_hints hints, vi_table *table) {
  VI_SCRATCH(scratch);
  if (!sheet->part)
    return VI_INPUT_ERROR(cx, "the workbook is corrupt: sheet '%s' has no part", sheet->name);
  book->csv.size = book->row_count = 0;
  VI_TRY(parse_part(cx, book, sheet->part, start_sheet_element, end_sheet_element));
  text_buffer text = {.pool = &scratch};
  join_rows(book, &text);
  const char *path = table->path;
  const char *sheet_path = vi_format_string(&scratch, "%s:%s", path, sheet->name);
  VI_TRY(vi_check_allocation(cx, &scratch));
  table->path = sheet_path; /* for the example in the message that lists the blocks */
  const vi_span span = {text.bytes, text.bytes + text.size};
  const vi_status status = vi_read_delimited(cx, pool, span, WORKSHEET_DIALECT, block, hints, table);
  table->path = path;
  return vi_prefix_error(cx, status, "sheet '%s'", sheet->name);
}

static vi_status report_sheet_choice(vi_context *cx, const workbook *book, const char *problem) {
  char list[600] = "";
  for (size_t k = 0; k < book->sheet_count; k++)
    vi_append_formatted(list, sizeof list, "%s%zu '%s'", k ? ", " : "", k + 1, book->sheets[k].name);
  return VI_INPUT_ERROR(cx, "%s; the sheets are: %s", problem, list);
}

/* `name` is a sheet's name, in any letter case, or its number. */
static vi_status find_named_sheet(vi_context *cx, const workbook *book, const char *name, size_t *index) {
  for (*index = 0; *index < book->sheet_count; ++*index)
    if (vi_equals_ignoring_case(book->sheets[*index].name, name))
      return VI_OK;
  if (vi_parse_count(name, index) && --*index < book->sheet_count)
    return VI_OK;
  char problem[100] = "";
  vi_append_formatted(problem, sizeof problem, "there is no sheet '%.60s'", name);
  return report_sheet_choice(cx, book, problem);
}

/* The only visible sheet that has a table, or else the only one that has the job's columns. */
static vi_status find_usable_sheet(vi_context *cx, workbook *book, vi_read_hints hints, const char *path,
                                   size_t *index) {
  size_t table_count = 0, usable_count = 0, table_index = 0;
  for (size_t k = 0; k < book->sheet_count; k++) {
    VI_SCRATCH(scratch);
    if (book->sheets[k].is_hidden)
      continue;
    vi_table table = {.path = path, .block_count = 1};
    const vi_status status = read_sheet(cx, &scratch, book, &book->sheets[k], nullptr, hints, &table);
    if (status != VI_OK && (status != VI_ERROR_INPUT || book->defect))
      return status;
    bool is_usable = table.block_count > 0; /* A sheet with an error may be the intended one. */
    if (status == VI_OK)
      VI_TRY(vi_match_columns(cx, hints.query, &table, &is_usable, nullptr));
    table_count += table.block_count > 0;
    table_index = table.block_count > 0 ? k : table_index;
    usable_count += is_usable;
    *index = is_usable ? k : *index;
  }
  if (table_count <= 1)
    *index = table_index;
  if (table_count <= 1 || usable_count == 1)
    return VI_OK;
  char problem[400] = "";
  vi_append_formatted(problem, sizeof problem, "%zu sheets hold numbers; choose one, as in '%s:%s'",
                      table_count, path, book->sheets[table_index].name);
  return report_sheet_choice(cx, book, problem);
}

static vi_status read_workbook(vi_context *cx, vi_pool *pool, zip_t *zip, vi_source source, vi_table *table) {
  VI_SCRATCH(scratch);
  workbook book = {
      .pool = &scratch, .zip = zip, .strings = {&scratch}, .value = {&scratch}, .csv = {&scratch}};
  VI_TRY(parse_part(cx, &book, "xl/workbook.xml", start_workbook_element, nullptr));
  VI_TRY(parse_part(cx, &book, "xl/_rels/workbook.xml.rels", start_relationship_element, nullptr));
  if (book.strings_part)
    VI_TRY(parse_part(cx, &book, book.strings_part, start_string_element, end_string_element));
  if (book.sheet_count == 0)
    return VI_INPUT_ERROR(cx, "the workbook has no sheets");
  size_t index = 0;
  const char *colon = source.block ? strchrnul(source.block, ':') : "";
  const char *sheet_name =
      source.block ? vi_format_string(&scratch, "%.*s", (int)(colon - source.block), source.block) : "";
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (source.block)
    VI_TRY(find_named_sheet(cx, &book, sheet_name, &index));
  else if (book.sheet_count > 1)
    VI_TRY(find_usable_sheet(cx, &book, source.hints, table->path, &index));
  VI_TRY(read_sheet(cx, pool, &book, &book.sheets[index], *colon ? colon + 1 : nullptr, source.hints, table));
  if (table->block_count == 1) {
    table->block = index + 1;
    table->block_count = book.sheet_count;
  }
  return VI_OK;
}

vi_status vi_read_module_format(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  [[gnu::cleanup(zip_error_fini)]] zip_error_t error;
  zip_error_init(&error);
  zip_source_t *buffer = zip_source_buffer_create(source.bytes, source.size, 0, &error);
  zip_t *zip = buffer ? zip_open_from_source(buffer, ZIP_RDONLY, &error) : nullptr;
  if (!zip) {
    zip_source_free(buffer);
    return VI_INPUT_ERROR(cx, "the workbook is corrupt: %s", zip_error_strerror(&error));
  }
  const vi_status status = read_workbook(cx, pool, zip, source, table);
  zip_discard(zip);
  return status;
}
