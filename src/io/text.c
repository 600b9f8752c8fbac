#include "io/text.h"

#include "base/text.h"
#include "io/block_table.h"
#include "io/columns.h"
#include "io/decode.h"
#include "io/dialect.h"
#include <string.h>
#include <strings.h>

static constexpr int MAX_LISTED_BLOCKS = 6;
static constexpr int MAX_LISTED_NAMES = 4;
static constexpr int MAX_TITLE_LENGTH = 30;
static constexpr size_t MAX_PREAMBLE_LENGTH = 1 << 16;

typedef struct {
  const vi_scan *scan;
  vi_read_hints hints;
  const char *path;
  const vi_text_block **tables;
  size_t table_count;
} block_selector;

/* True if a line above the block starts with the title, as in ZCURVE or [Data]. */
static bool has_title(const vi_scan *scan, const vi_text_block *block, const char *title) {
  const vi_span preamble = vi_get_preamble(scan, block, &(size_t){});
  for (const char *position = preamble.start; position < preamble.end;) {
    const char *word = vi_take_line(&position).start;
    word += strspn(word, " \t#%!;[\"");
    if (strncasecmp(word, title, strlen(title)) == 0 && strchr(" \t\r\n,;:]\"", word[strlen(title)]))
      return true;
  }
  return false;
}

static vi_status describe_block(vi_context *cx, const block_selector *selector, size_t index, char *list,
                                size_t list_size) {
  VI_SCRATCH(scratch);
  vi_table table = {.path = selector->path};
  vi_header header;
  VI_TRY(vi_make_block_table(cx, &scratch, selector->scan, selector->tables[index], selector->hints, &table,
                             &header));
  const size_t row_count = table.values.rows;
  vi_append_formatted(list, list_size, "\n  %zu: lines %zu to %zu, %zu rows of %zu cells", index + 1,
                      table.origins[0].line, table.origins[row_count - 1].line, row_count, table.values.cols);
  const char *title = header.title.start + strspn(header.title.start, " \t#%!;[\"");
  const size_t title_length = strcspn(title, "\t\r\n,;]\"");
  if (title < header.title.end && title_length > 0)
    vi_append_formatted(list, list_size, ", title '%.*s'", (int)vi_min(title_length, MAX_TITLE_LENGTH),
                        title);
  if (table.names[0]) {
    vi_append_formatted(list, list_size, "; columns ");
    vi_list_columns(&table, MAX_LISTED_NAMES, list, list_size);
  }
  return VI_OK;
}

/* True if one line of text separates the table from the next, which has its layout. That line may be a row
 * whose numbers are all mistyped. */
static bool is_split_by_one_line(const block_selector *selector, size_t index) {
  if (index + 1 >= selector->table_count)
    return false;
  const vi_text_block *block = selector->tables[index], *next = selector->tables[index + 1];
  return selector->scan->origins[next->first_row].line == block->end_line + 1 &&
         vi_have_same_layout(selector->scan, block, next);
}

static vi_status report_block_choice(vi_context *cx, const block_selector *selector, const char *requested) {
  char list[850] = "";
  const size_t count = selector->table_count;
  for (size_t k = 0; k < vi_min(count, MAX_LISTED_BLOCKS); k++)
    VI_TRY(describe_block(cx, selector, k, list, sizeof list));
  if (count > MAX_LISTED_BLOCKS)
    vi_append_formatted(list, sizeof list, "\n  and %zu more", count - MAX_LISTED_BLOCKS);
  if (is_split_by_one_line(selector, 0))
    vi_append_formatted(list, sizeof list,
                        "\n  Line %zu has no numbers, so it ends block 1; correct it if it is a row",
                        selector->tables[0]->end_line);
  if (requested)
    return VI_INPUT_ERROR(cx, "there is no block '%s'; the blocks are:%s", requested, list);
  return VI_INPUT_ERROR(cx, "it holds %zu blocks of numbers; choose one by number or title, as in %s:%zu%s",
                        count, selector->path, count, list);
}

static size_t find_requested_block(const block_selector *selector, const char *requested) {
  size_t number;
  if (vi_parse_count(requested, &number))
    return number <= selector->table_count ? number - 1 : SIZE_MAX;
  for (size_t k = 0; k < selector->table_count; k++)
    if (has_title(selector->scan, selector->tables[k], requested))
      return k;
  return SIZE_MAX;
}

/* The only table that has one of the titles, in their order of preference; or SIZE_MAX. */
static size_t find_titled_block(const block_selector *selector, const char *titles) {
  while (titles && *titles) {
    char title[MAX_TITLE_LENGTH + 1] = "";
    const size_t length = strcspn(titles, "|");
    vi_append_formatted(title, sizeof title, "%.*s", (int)length, titles);
    size_t match_count = 0;
    for (size_t k = 0; k < selector->table_count; k++)
      match_count += has_title(selector->scan, selector->tables[k], title);
    if (match_count == 1)
      return find_requested_block(selector, title);
    titles += length + (titles[length] == '|');
  }
  return SIZE_MAX;
}

/* Sets `index` to the only table that has the job's columns, or to SIZE_MAX. A table without names may
 * continue the previous one after a stray line, so it counts as usable if that one is. */
static vi_status find_usable_block(vi_context *cx, const block_selector *selector, size_t *index) {
  *index = SIZE_MAX;
  for (size_t k = 0; selector->hints.query && k < selector->table_count; k++) {
    VI_SCRATCH(scratch);
    const vi_text_block *block = selector->tables[k];
    vi_table table = {.path = selector->path};
    vi_header header;
    bool is_usable;
    VI_TRY(vi_make_block_table(cx, &scratch, selector->scan, block, selector->hints, &table, &header));
    VI_TRY(vi_match_columns(cx, selector->hints.query, &table, &is_usable, nullptr));
    const bool may_continue =
        *index != SIZE_MAX && *index + 1 == k && !table.names[0] &&
        (block->is_adjacent || block->column_count == selector->tables[*index]->column_count);
    if (may_continue || (is_usable && *index != SIZE_MAX)) {
      *index = SIZE_MAX;
      return VI_OK;
    }
    if (is_usable)
      *index = k;
  }
  return VI_OK;
}

static vi_status select_block(vi_context *cx, const block_selector *selector, const char *requested,
                              size_t *index) {
  if (selector->table_count == 0)
    return VI_INPUT_ERROR(cx, "it holds no rows of numbers");
  *index = 0;
  if (requested)
    *index = find_requested_block(selector, requested);
  else if (selector->table_count > 1)
    VI_TRY(find_usable_block(cx, selector, index));
  if (*index == SIZE_MAX && !requested)
    *index = find_titled_block(selector, selector->hints.block_titles);
  if (*index != SIZE_MAX)
    return vi_check_adjacent_rows(cx, selector->scan, selector->tables[*index]);
  /* A malformed row splits a table in two, and is then the cause to report. */
  for (size_t k = 0; !requested && k < selector->table_count; k++)
    VI_TRY(vi_check_adjacent_rows(cx, selector->scan, selector->tables[k]));
  return report_block_choice(cx, selector, requested);
}

static void report_split_block(vi_pool *pool, const block_selector *selector, size_t index, vi_table *table) {
  if (!is_split_by_one_line(selector, index))
    return;
  const vi_text_block *block = selector->tables[index], *next = selector->tables[index + 1];
  const vi_row_origin *origins = selector->scan->origins + next->first_row;

  vi_append_warning(pool, &table->warnings,
                    "lines %zu to %zu were not read as data: line %zu has no numbers, so it starts block %zu",
                    origins[0].line, origins[next->row_count - 1].line, block->end_line, index + 2);
}

static bool has_mixed_column(const vi_table *table) {
  for (size_t j = 0; j < table->values.cols; j++)
    if (vi_get_column_kind(table, j) == VI_TEXT_COLUMN && vi_count_numbers(table, j) > 0)
      return true;
  return false;
}

static vi_status read_selected_block(vi_context *cx, vi_pool *pool, vi_scan *scan, const char *requested,
                                     vi_read_hints hints, vi_table *table) {
  VI_SCRATCH(scratch);
  VI_TRY(vi_scan_blocks(cx, pool, scan));
  block_selector selector = {.scan = scan,
                             .hints = hints,
                             .path = table->path,
                             .tables = VI_NEW(&scratch, const vi_text_block *, scan->block_count)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t k = 0; k < scan->block_count; k++)
    if (scan->blocks[k].is_table)
      selector.tables[selector.table_count++] = &scan->blocks[k];
  table->block_count = selector.table_count;
  size_t index;
  VI_TRY(select_block(cx, &selector, requested, &index));
  table->block = index + 1;
  table->has_usual_title = index == find_titled_block(&selector, hints.block_titles);
  const size_t preamble_length =
      vi_min((size_t)(selector.tables[0]->start - scan->text.start), MAX_PREAMBLE_LENGTH);
  if (hints.query)
    table->preamble = vi_format_string(pool, "%.*s", (int)preamble_length, scan->text.start);
  VI_TRY(vi_make_block_table(cx, pool, scan, selector.tables[index], hints, table, &(vi_header){}));
  if (!requested)
    report_split_block(pool, &selector, index, table);
  return vi_check_allocation(cx, pool);
}

vi_status vi_read_delimited(vi_context *cx, vi_pool *pool, vi_span text, vi_dialect dialect,
                            const char *selector, vi_read_hints hints, vi_table *table) {
  vi_scan scan = {.text = text, .dialect = dialect, .keep_text = hints.keep_text};
  VI_TRY(read_selected_block(cx, pool, &scan, selector, hints, table));
  if (scan.keep_text || !has_mixed_column(table))
    return VI_OK;
  /* The numbers in a column of text are labels too, so their text is needed. */
  scan.keep_text = true;
  return read_selected_block(cx, pool, &scan, selector, hints, table);
}

vi_status vi_read_text(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  VI_TRY(vi_decode_text(cx, &source));
  if (source.hints.preprocess)
    source.hints.preprocess(source.bytes);
  const vi_span text = {source.bytes, source.bytes + source.size};
  vi_dialect dialect;
  VI_TRY(vi_detect_dialect(cx, text, source.hints, &dialect));
  return vi_read_delimited(cx, pool, text, dialect, source.block, source.hints, table);
}
