#include "io/header.h"

#include "base/text.h"
#include <string.h>

static constexpr int MAX_LINES_ABOVE = 200;
static const vi_dialect WORDS = {.separator = ' ', .decimal = '.'};

typedef struct {
  const char *start;
  size_t line, next_line;
} record_position;

typedef struct {
  vi_pool *pool;
  vi_header_search search;
  const vi_table *table;
  vi_record_reader *reader;
} header_finder;

/* The names for the table's columns, from the cell at `first_cell` on. If that is -1, the first is empty. */
static char **copy_names(const header_finder *finder, ptrdiff_t first_cell) {
  const vi_record *record = &finder->reader->record;
  char **names = VI_NEW(finder->pool, char *, finder->table->values.cols);
  for (size_t j = 0; names && j < finder->table->values.cols; j++) {
    const size_t cell = (size_t)(first_cell + (ptrdiff_t)j);
    names[j] =
        vi_format_string(finder->pool, "%s", cell < record->cell_count ? record->cells[cell].text : "");
    if (!names[j])
      return nullptr;
  }
  return names;
}

/* True if the record has the block's width, and a name for each column of numbers after the first. */
static bool names_numeric_columns(const header_finder *finder) {
  const vi_record *record = &finder->reader->record;
  if (record->cell_count != finder->search.block->column_count)
    return false;
  size_t name_count = 0;
  for (size_t j = 0; j < finder->table->values.cols; j++) {
    const bool is_named = record->cells[finder->search.first_column + j].kind != VI_CELL_EMPTY;
    if (!is_named && j > 0 && vi_get_column_kind(finder->table, j) == VI_NUMBER_COLUMN)
      return false;
    name_count += is_named && vi_get_column_kind(finder->table, j) == VI_NUMBER_COLUMN;
  }
  return name_count > 0;
}

/* R's write.table omits the cell above the row names. It quotes both, or with quote=FALSE starts with V1. */
static bool omits_index_name(const header_finder *finder, size_t name_count) {
  const vi_record *record = &finder->reader->record;
  const bool is_quoted = *record->start == '"' && *finder->search.data_start == '"';
  return name_count + 1 == finder->table->values.cols &&
         (is_quoted || strcmp(record->cells->text, "V1") == 0);
}

/* The names in the reader's record, if its cells line up with the table's columns; else nullptr. */
static char **match_names(const header_finder *finder) {
  const vi_record *record = &finder->reader->record;
  const size_t width = finder->table->values.cols, first_column = finder->search.first_column;
  if (record->kind_counts[VI_CELL_TEXT] == 0)
    return nullptr;
  if (names_numeric_columns(finder))
    return copy_names(finder, (ptrdiff_t)first_column);
  size_t first = 0, end = record->cell_count;
  while (record->cells[end - 1].kind == VI_CELL_EMPTY)
    end--;
  while (record->cells[first].kind == VI_CELL_EMPTY)
    first++;
  if (first == 0 && end == width + 1 && record->cells->text[record->cells->length - 1] == ':')
    first++; /* as in "Data: y x" */
  if (end == first_column + width || end - first == width)
    return copy_names(finder, (ptrdiff_t)(end - width));
  return first == 0 && omits_index_name(finder, end) ? copy_names(finder, -1) : nullptr;
}

/* Joins a unit in brackets to the preceding word, as in "time (s)". The cells' strings are consecutive. */
static void join_units(vi_record *record) {
  size_t count = 0;
  for (size_t j = 0; j < record->cell_count; j++) {
    const vi_cell cell = record->cells[j];
    if (count > 0 && (*cell.text == '(' || *cell.text == '[')) {
      ((char *)cell.text)[-1] = ' ';
      record->cells[count - 1].length += cell.length + 1;
      record->cells[count - 1].kind = VI_CELL_TEXT;
    } else {
      record->cells[count++] = cell;
    }
  }
  record->cell_count = count;
}

static vi_status match_line(vi_context *cx, const header_finder *finder, vi_dialect dialect, vi_span line,
                            char ***names) {
  VI_TRY(vi_split_line(cx, finder->reader, dialect, line));
  *names = match_names(finder);
  if (!*names && dialect.separator == ' ') {
    join_units(&finder->reader->record);
    *names = match_names(finder);
  }
  return VI_OK;
}

static vi_status read_record_at(vi_context *cx, vi_record_reader *reader, const char *start) {
  reader->position = start;
  return vi_read_record(cx, reader);
}

/* Sets `names` if the record at `start` is a header in the file's dialect, or a commented or quoted header.
 */
static vi_status match_record(vi_context *cx, const header_finder *finder, const char *start, char ***names) {
  const vi_dialect dialect = finder->reader->dialect;
  const vi_record *record = &finder->reader->record;
  VI_TRY(read_record_at(cx, finder->reader, start));
  const vi_span line = vi_take_line(&start);
  if (record->is_comment) {
    const vi_span content = vi_strip_comment_markers(dialect, line);
    VI_TRY(match_line(cx, finder, dialect, content, names));
    if (!*names && dialect.separator != ' ')
      VI_TRY(match_line(cx, finder, dialect, line, names)); /* as in "#,x,y" */
    return *names ? VI_OK : match_line(cx, finder, WORDS, content, names);
  }
  *names = match_names(finder);
  if (*names)
    return VI_OK;
  const bool is_quoted =
      record->cell_count == 1 && line.end - line.start > 2 && *line.start == '"' && line.end[-1] == '"';
  if (is_quoted && finder->table->values.cols > 2)
    return match_line(cx, finder, WORDS, (vi_span){line.start + 1, line.end - 1}, names);
  return dialect.separator == ' ' ? match_line(cx, finder, dialect, line, names) : VI_OK;
}

/* True if the record has a label, and missing values in all of the table's columns of numbers. */
static bool is_row_without_numbers(const header_finder *finder) {
  const vi_record *record = &finder->reader->record;
  if (record->cell_count != finder->search.block->column_count || record->kind_counts[VI_CELL_TEXT] == 0)
    return false;
  for (size_t j = 0; j < finder->table->values.cols; j++) {
    const vi_cell *cell = &record->cells[finder->search.first_column + j];
    const bool is_missing = cell->kind <= VI_CELL_MISSING && *cell->text != '-';
    if (vi_get_column_kind(finder->table, j) != VI_TEXT_COLUMN && !is_missing)
      return false;
  }
  return true;
}

/* The records that are not blank, from the previous table to the data. */
static vi_status list_records(vi_context *cx, vi_pool *pool, const header_finder *finder,
                              record_position **positions, size_t *count) {
  vi_record_reader *reader = finder->reader;
  reader->position = vi_get_preamble(finder->search.scan, finder->search.block, &reader->next_line).start;
  while (reader->position < finder->search.data_start) {
    VI_TRY(vi_read_record(cx, reader));
    if (!reader->record.is_comment && vi_is_blank_record(&reader->record))
      continue;
    *positions = vi_reserve_capacity(pool, *positions, *count + 1, sizeof **positions);
    VI_TRY(vi_check_allocation(cx, pool));
    (*positions)[(*count)++] = (record_position){
        .start = reader->record.start, .line = reader->record.line, .next_line = reader->next_line};
  }
  return VI_OK;
}

static size_t count_distinct_neighbours(char *const *names, size_t count) {
  size_t distinct_count = 0;
  for (size_t j = 0; j < count; j++)
    distinct_count += *names[j] && (j == 0 || strcmp(names[j], names[j - 1]) != 0);
  return distinct_count;
}

/* Of two header lines, the lower one usually holds units. The upper one holds group names or a title instead
 * if it has fewer distinct cells, or if it alone is a comment. */
static vi_status add_upper_line(vi_context *cx, const header_finder *finder, const record_position *lower,
                                vi_table *table) {
  VI_TRY(read_record_at(cx, finder->reader, lower->start));
  const bool is_lower_comment = finder->reader->record.is_comment;
  if (finder->reader->record.cell_count > 0 && finder->reader->record.kind_counts[VI_CELL_TEXT] == 0)
    return VI_OK;
  char **upper_names = nullptr;
  VI_TRY(match_record(cx, finder, lower[-1].start, &upper_names));
  if (!upper_names)
    return VI_OK;
  const size_t width = table->values.cols;
  const bool is_title =
      (finder->reader->record.is_comment && !is_lower_comment) ||
      count_distinct_neighbours(upper_names, width) < count_distinct_neighbours(table->names[0], width);
  table->names[1] = is_title ? upper_names : table->names[0];
  table->names[0] = is_title ? table->names[0] : upper_names;
  return VI_OK;
}

/* Sets table->names[0] from the nearest record that fits, and `index` to that record, or to `count`. */
static vi_status find_nearest_names(vi_context *cx, const header_finder *finder,
                                    const record_position *positions, size_t count, vi_table *table,
                                    vi_header *header, size_t *index) {
  const vi_record *record = &finder->reader->record;
  *index = count - 1;
  VI_TRY(read_record_at(cx, finder->reader, positions[*index].start));
  if (finder->search.has_numeric_header) {
    table->names[0] = copy_names(finder, (ptrdiff_t)finder->search.first_column);
    return VI_OK;
  }
  const bool is_empty_row = count > 1 && positions[count - 2].next_line == positions[count - 1].line &&
                            is_row_without_numbers(finder);
  for (*index = count - is_empty_row; !table->names[0] && *index > 0 && count - *index < MAX_LINES_ABOVE;)
    VI_TRY(match_record(cx, finder, positions[--*index].start, &table->names[0]));
  if (table->names[0]) {
    header->empty_row_line = is_empty_row ? positions[count - 1].line : 0;
    return VI_OK;
  }
  /* The header may name further columns that the rows omit. */
  VI_TRY(read_record_at(cx, finder->reader, positions[count - 1].start));
  const bool is_wider = finder->reader->dialect.separator != ' ' &&
                        record->kind_counts[VI_CELL_TEXT] >= finder->search.block->column_count;
  if (is_wider)
    table->names[0] = copy_names(finder, (ptrdiff_t)finder->search.first_column);
  *index = is_wider ? count - 1 : count;
  return VI_OK;
}

vi_status vi_find_header(vi_context *cx, vi_pool *pool, vi_header_search search, vi_table *table,
                         vi_header *header) {
  VI_SCRATCH(scratch);
  VI_RECORD_READER(reader, search.scan->dialect, nullptr);
  const header_finder finder = {.pool = pool, .search = search, .table = table, .reader = &reader};
  *header = (vi_header){.title = {search.data_start, search.data_start}};
  memset(table->names, 0, sizeof table->names);
  record_position *positions = nullptr;
  size_t count = 0, index;
  VI_TRY(list_records(cx, &scratch, &finder, &positions, &count));
  if (count == 0)
    return VI_OK;
  VI_TRY(find_nearest_names(cx, &finder, positions, count, table, header, &index));
  if (table->names[0]) {
    header->line = positions[index].line;
    if (index > 0 && positions[index - 1].next_line == header->line)
      VI_TRY(add_upper_line(cx, &finder, &positions[index], table));
    index -= table->names[1] != nullptr;
  }
  if (index > 0)
    header->title = vi_take_line(&positions[index - 1].start);
  return vi_check_allocation(cx, pool);
}
