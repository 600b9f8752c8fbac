#include "io/blocks.h"

#include <math.h>
#include <string.h>

static constexpr int MIN_TABLE_ROWS = 5;
/* After this many numeric lines, the size of the rest of the table is extrapolated from them. */
static constexpr int EXTRAPOLATION_ROWS = 64;

static vi_column_counts *get_counts(const vi_scan *scan, const vi_text_block *block) {
  return scan->counts + block->first_counts;
}

/* The kind of the majority of a column's cells. Columns beyond the block's width are empty. */
static vi_column_kind get_majority_kind(const vi_scan *scan, const vi_text_block *block, size_t column) {
  if (column >= block->column_count)
    return VI_EMPTY_COLUMN;
  const vi_column_counts counts = get_counts(scan, block)[column];
  if (counts.text_count > counts.number_count)
    return VI_TEXT_COLUMN;
  return counts.number_count > 0 ? VI_NUMBER_COLUMN : VI_EMPTY_COLUMN;
}

static size_t count_numeric_columns(const vi_scan *scan, const vi_text_block *block) {
  size_t count = 0;
  for (size_t j = 0; j < block->column_count; j++)
    count += get_majority_kind(scan, block, j) == VI_NUMBER_COLUMN;
  return count;
}

static bool is_text(const vi_cell *cell) { return cell->kind >= VI_CELL_MALFORMED; }

/* The first column whose kind differs between the record and the block, or SIZE_MAX. A cell that only one of
 * them has counts as text. */
static size_t find_mismatch(const vi_scan *scan, const vi_text_block *block, const vi_record *record) {
  for (size_t j = 0; j < vi_max(block->column_count, record->cell_count); j++) {
    const vi_column_kind expected =
        j < block->column_count ? get_majority_kind(scan, block, j) : VI_TEXT_COLUMN;
    const bool has_text = j >= record->cell_count || is_text(&record->cells[j]);
    const bool has_number = j < record->cell_count && record->cells[j].kind == VI_CELL_NUMBER;
    if ((expected == VI_NUMBER_COLUMN && has_text) || (expected == VI_TEXT_COLUMN && has_number))
      return j;
  }
  return SIZE_MAX;
}

/* Settings such as "Gain 40" have a name and one number. */
static bool is_settings_block(const vi_scan *scan, const vi_text_block *block) {
  return get_majority_kind(scan, block, 0) == VI_TEXT_COLUMN && count_numeric_columns(scan, block) == 1;
}

/* Several dashes above a block are units, not a row of missing values. */
static bool is_text_line(const vi_record *record) {
  const size_t *counts = record->kind_counts;
  if (counts[VI_CELL_NUMBER] > 0 || counts[VI_CELL_TEXT] > 0)
    return counts[VI_CELL_NUMBER] == 0;
  size_t first = 0;
  while (record->cells[first].kind == VI_CELL_EMPTY)
    first++;
  return record->cell_count > 1 && *record->cells[first].text == '-' && counts[VI_CELL_MALFORMED] == 0;
}

static bool repeats_previous_label(const vi_scan *scan, const vi_record *record) {
  const vi_row_text *last = scan->row_text_count ? &scan->row_texts[scan->row_text_count - 1] : nullptr;
  return last && last->row + 1 == scan->row_count && is_text(record->cells) &&
         strcmp(scan->cell_text + last->offset, record->cells->text) == 0;
}

static bool continues_block(const vi_scan *scan, const vi_text_block *block, const vi_record *record,
                            bool follows_blank_line) {
  const bool has_same_width = record->cell_count == block->column_count;
  if (find_mismatch(scan, block, record) == SIZE_MAX)
    return !is_text_line(record) || count_numeric_columns(scan, block) > 0;
  if (!has_same_width)
    return false;
  if (is_text_line(record))
    return repeats_previous_label(scan, record);
  /* A blank line separates settings from a table of the same width. */
  const vi_column_counts first_column = *get_counts(scan, block);
  const bool starts_settings = is_text(record->cells) && record->kind_counts[VI_CELL_NUMBER] == 1 &&
                               first_column.text_count == 0 &&
                               (block->row_count >= MIN_TABLE_ROWS || !block->has_header);
  const bool ends_settings = record->cells->kind == VI_CELL_NUMBER && first_column.number_count == 0 &&
                             !block->has_header && is_settings_block(scan, block);
  return !(follows_blank_line && (starts_settings || ends_settings));
}

static vi_status start_block(vi_context *cx, vi_pool *pool, vi_scan *scan, const vi_record *record,
                             bool is_adjacent, size_t header_width) {
  scan->blocks = vi_reserve_capacity(pool, scan->blocks, scan->block_count + 1, sizeof *scan->blocks);
  scan->counts =
      vi_reserve_capacity(pool, scan->counts, scan->counts_size + record->cell_count, sizeof *scan->counts);
  VI_TRY(vi_check_allocation(cx, pool));
  scan->blocks[scan->block_count++] =
      (vi_text_block){.start = record->start,
                      .column_count = record->cell_count,
                      .first_row = scan->row_count,
                      .first_value = scan->value_count,
                      .first_counts = scan->counts_size,
                      .first_row_text = scan->row_text_count,
                      .is_adjacent = is_adjacent,
                      .has_header = header_width == record->cell_count ||
                                    header_width == record->cell_count - record->kind_counts[VI_CELL_EMPTY]};
  memset(scan->counts + scan->counts_size, 0, record->cell_count * sizeof *scan->counts);
  scan->counts_size += record->cell_count;
  return VI_OK;
}

static vi_status reserve_rows(vi_context *cx, vi_pool *pool, vi_scan *scan, size_t row_count, size_t width) {
  scan->origins =
      vi_reserve_capacity(pool, scan->origins, scan->row_count + row_count, sizeof *scan->origins);
  scan->values =
      vi_reserve_capacity(pool, scan->values, scan->value_count + row_count * width, sizeof(double));
  return vi_check_allocation(cx, pool);
}

static vi_status store_imaginary_parts(vi_context *cx, vi_pool *pool, vi_scan *scan, const vi_record *record,
                                       size_t width) {
  bool is_complex = scan->imaginary;
  for (size_t j = 0; j < record->cell_count; j++)
    is_complex |= record->cells[j].imaginary != 0;
  if (!is_complex)
    return VI_OK;
  const size_t stored_count = scan->imaginary ? scan->value_count : 0;
  scan->imaginary = vi_reserve_capacity(pool, scan->imaginary, scan->value_count + width, sizeof(double));
  VI_TRY(vi_check_allocation(cx, pool));
  memset(scan->imaginary + stored_count, 0, (scan->value_count + width - stored_count) * sizeof(double));
  for (size_t j = 0; j < vi_min(width, record->cell_count); j++)
    scan->imaginary[scan->value_count + j] = record->cells[j].imaginary;
  return VI_OK;
}

/* Stores exactly `width` strings. */
static vi_status store_row_text(vi_context *cx, vi_pool *pool, vi_scan *scan, const vi_record *record,
                                size_t width) {
  const size_t cell_count = vi_min(width, record->cell_count);
  const vi_cell *last = &record->cells[cell_count - 1];
  const size_t size = (size_t)(last->text - record->cells->text) + last->length + 1;
  const size_t padding = width - cell_count;
  scan->cell_text = vi_reserve_capacity(pool, scan->cell_text, scan->cell_text_size + size + padding, 1);
  scan->row_texts =
      vi_reserve_capacity(pool, scan->row_texts, scan->row_text_count + 1, sizeof *scan->row_texts);
  VI_TRY(vi_check_allocation(cx, pool));
  scan->row_texts[scan->row_text_count++] =
      (vi_row_text){.row = scan->row_count, .offset = scan->cell_text_size};
  memset(mempcpy(scan->cell_text + scan->cell_text_size, record->cells->text, size), 0, padding);
  scan->cell_text_size += size + padding;
  return VI_OK;
}

static vi_status append_row(vi_context *cx, vi_pool *pool, vi_scan *scan, const vi_record_reader *reader,
                            size_t blank_line_count) {
  const vi_record *record = &reader->record;
  vi_text_block *block = &scan->blocks[scan->block_count - 1];
  const size_t width = block->column_count;
  VI_TRY(reserve_rows(cx, pool, scan, 1, width));
  VI_TRY(store_imaginary_parts(cx, pool, scan, record, width));
  if (scan->keep_text ||
      record->kind_counts[VI_CELL_NUMBER] + record->kind_counts[VI_CELL_EMPTY] < record->cell_count)
    VI_TRY(store_row_text(cx, pool, scan, record, width));
  vi_column_counts *counts = get_counts(scan, block);
  for (size_t j = 0; j < width; j++) {
    const vi_cell *cell = j < record->cell_count ? &record->cells[j] : &(vi_cell){.value = NAN};
    scan->values[scan->value_count++] = cell->value;
    counts[j].number_count += cell->kind == VI_CELL_NUMBER;
    counts[j].marker_count += cell->kind == VI_CELL_MISSING;
    counts[j].text_count += is_text(cell);
  }
  scan->origins[scan->row_count++] =
      (vi_row_origin){.line = record->line, .blank_lines_before = blank_line_count};
  block->row_count++;
  block->end = reader->position;
  block->end_line = reader->next_line;
  return VI_OK;
}

/* Appends the consecutive lines that hold only numbers in C syntax, without splitting them into cells. */
static vi_status append_numeric_lines(vi_context *cx, vi_pool *pool, vi_scan *scan,
                                      vi_record_reader *reader) {
  vi_text_block *block = &scan->blocks[scan->block_count - 1];
  const size_t width = block->column_count;
  const char *start = reader->position;
  size_t row_count = 0;
  for (size_t capacity = 0;; capacity--, row_count++) {
    if (capacity == 0) {
      capacity = row_count == 0 ? 1 : EXTRAPOLATION_ROWS;
      /* vi_reserve_capacity doubles its request, so this reserves 1.25 times the estimate and the rows are
       * not copied. */
      const size_t row_bytes = (size_t)(reader->position - start) / vi_max(row_count, 1);
      const bool extrapolates = row_count == EXTRAPOLATION_ROWS + 1;
      const size_t estimate =
          extrapolates ? (size_t)(scan->text.end - reader->position) / row_bytes / 8 * 5 : 0;
      VI_TRY(reserve_rows(cx, pool, scan, vi_max(capacity, estimate), width));
    }
    const size_t line = reader->next_line;
    if (!vi_read_numeric_line(reader, scan->text.end, width, scan->values + scan->value_count))
      break;
    scan->value_count += width;
    scan->origins[scan->row_count++] = (vi_row_origin){.line = line};
  }
  for (size_t j = 0; j < width; j++)
    get_counts(scan, block)[j].number_count += row_count;
  block->row_count += row_count;
  block->end = reader->position;
  block->end_line = reader->next_line;
  return VI_OK;
}

/* A marker that no space follows may be part of a label. The record stays a comment unless its label is like
 * #2 and it has scan->numbered_row_width cells. */
static vi_status inspect_comment(vi_context *cx, vi_pool *pool, vi_scan *scan, vi_record_reader *reader) {
  vi_record *record = &reader->record;
  const char *position = record->start;
  const vi_span line = vi_take_line(&position);
  if (strchr(" \t\r\n", *vi_strip_comment_markers(scan->dialect, line).start))
    return VI_OK;
  VI_TRY(vi_split_line(cx, reader, scan->dialect, line));
  if (record->kind_counts[VI_CELL_NUMBER] == 0)
    return VI_OK;
  const bool has_numbered_label = vi_starts_with_numbered_label(scan->dialect, line.start);
  if (has_numbered_label && record->cell_count == scan->numbered_row_width) {
    record->is_comment = false;
    return VI_OK;
  }
  const size_t count = scan->commented_row_count + 1;
  scan->commented_rows = vi_reserve_capacity(pool, scan->commented_rows, count, sizeof *scan->commented_rows);
  VI_TRY(vi_check_allocation(cx, pool));
  scan->commented_rows[scan->commented_row_count++] = (vi_commented_row){
      .line = record->line, .cell_count = record->cell_count, .has_numbered_label = has_numbered_label};
  return VI_OK;
}

static vi_status scan_records(vi_context *cx, vi_pool *pool, vi_scan *scan) {
  VI_RECORD_READER(reader, scan->dialect, scan->text.start);
  const vi_record *record = &reader.record;
  bool is_block_open = false;
  size_t blank_line_count = 0, header_width = 0;
  while (*reader.position) {
    VI_TRY(vi_read_record(cx, &reader));
    if (record->is_comment)
      VI_TRY(inspect_comment(cx, pool, scan, &reader));
    if (record->is_comment)
      continue;
    if (vi_is_blank_record(record)) {
      blank_line_count += is_block_open;
      continue;
    }
    const bool continues = is_block_open && continues_block(scan, &scan->blocks[scan->block_count - 1],
                                                            record, blank_line_count > 0);
    const bool is_row = continues || !is_text_line(record);
    if (is_row && !continues)
      VI_TRY(start_block(cx, pool, scan, record, is_block_open, header_width));
    if (is_row)
      VI_TRY(append_row(cx, pool, scan, &reader, blank_line_count));
    if (is_row && !scan->keep_text && !scan->imaginary)
      VI_TRY(append_numeric_lines(cx, pool, scan, &reader));
    is_block_open = is_row;
    header_width = is_row ? 0 : record->cell_count;
    blank_line_count = 0;
  }
  return VI_OK;
}

vi_span vi_get_preamble(const vi_scan *scan, const vi_text_block *block, size_t *line) {
  const vi_text_block *first = block;
  while (first > scan->blocks && !first[-1].is_table)
    first--;
  const bool is_first_table = first == scan->blocks;
  *line = is_first_table ? 1 : first[-1].end_line;
  return (vi_span){is_first_table ? scan->text.start : first[-1].end, block->start};
}

bool vi_have_same_layout(const vi_scan *scan, const vi_text_block *a, const vi_text_block *b) {
  if (a->column_count != b->column_count)
    return false;
  size_t shared_count = 0;
  for (size_t j = 0; j < a->column_count; j++) {
    const vi_column_kind kind_a = get_majority_kind(scan, a, j), kind_b = get_majority_kind(scan, b, j);
    if (kind_a != kind_b && kind_a != VI_EMPTY_COLUMN && kind_b != VI_EMPTY_COLUMN)
      return false;
    shared_count += kind_a == VI_NUMBER_COLUMN && kind_b == VI_NUMBER_COLUMN;
  }
  return 2 * shared_count > vi_max(count_numeric_columns(scan, a), count_numeric_columns(scan, b));
}

/* The block with the most numbers, with a handicap for settings; nullptr if no block has any. */
static const vi_text_block *find_largest_block(const vi_scan *scan) {
  const vi_text_block *largest = nullptr;
  double max_size = 0;
  for (size_t k = 0; k < scan->block_count; k++) {
    const vi_text_block *block = &scan->blocks[k];
    double size = 0;
    for (size_t j = 0; j < block->column_count; j++)
      size += (double)get_counts(scan, block)[j].number_count;
    size *= is_settings_block(scan, block) ? 0.9 : 1;
    if (size > max_size) {
      max_size = size;
      largest = block;
    }
  }
  return largest;
}

/* The tables are the largest block, the others with its layout, and those with at least MIN_TABLE_ROWS rows.
 */
static void mark_tables(vi_scan *scan, const vi_text_block *largest) {
  for (size_t k = 0; largest && k < scan->block_count; k++) {
    vi_text_block *block = &scan->blocks[k];
    const bool is_long = block->row_count >= MIN_TABLE_ROWS;
    const bool is_settings = is_settings_block(scan, block);
    const bool is_preamble = is_settings && !is_long && block < largest;
    block->is_table = block == largest || (!is_preamble && vi_have_same_layout(scan, block, largest)) ||
                      (is_long && !is_settings && count_numeric_columns(scan, block) > 0);
  }
}

/* Lines such as "#2,1,5" are rows if the table's first column holds text, or if they are the table. Returns
 * their number of cells, or 0 if they are comments. */
static size_t find_numbered_row_width(const vi_scan *scan, const vi_text_block *largest) {
  size_t count = 0, width = 0;
  for (size_t k = 0; k < scan->commented_row_count; k++) {
    const vi_commented_row *row = &scan->commented_rows[k];
    if (!row->has_numbered_label)
      continue;
    if (largest && row->cell_count == largest->column_count)
      return get_majority_kind(scan, largest, 0) == VI_NUMBER_COLUMN ? 0 : row->cell_count;
    width = row->cell_count;
    count++;
  }
  return !largest || count > largest->row_count ? width : 0;
}

vi_status vi_scan_blocks(vi_context *cx, vi_pool *pool, vi_scan *scan) {
  const vi_scan empty = {.text = scan->text, .dialect = scan->dialect, .keep_text = scan->keep_text};
  *scan = empty;
  VI_TRY(scan_records(cx, pool, scan));
  const size_t numbered_row_width = find_numbered_row_width(scan, find_largest_block(scan));
  if (numbered_row_width > 0) {
    *scan = empty;
    scan->numbered_row_width = numbered_row_width;
    VI_TRY(scan_records(cx, pool, scan));
  }
  mark_tables(scan, find_largest_block(scan));
  return VI_OK;
}

/* Some formats put the number of rows on the line above the table. */
static bool is_size_line(const vi_record *record, const vi_text_block *table) {
  return record->cell_count <= 2 && record->cells[0].value == (double)table->row_count &&
         table->row_count >= MIN_TABLE_ROWS;
}

/* `is_interior` means that the table continues after the neighbour, which then cannot be a title or a total.
 */
static vi_status check_adjacent_block(vi_context *cx, const vi_scan *scan, const vi_text_block *table,
                                      const vi_text_block *neighbour, bool is_interior) {
  if (neighbour->is_table)
    return VI_OK;
  VI_RECORD_READER(reader, scan->dialect, neighbour->start);
  VI_TRY(vi_read_record(cx, &reader));
  const vi_record *record = &reader.record;
  if (record->is_comment || record->cell_count == table->column_count ||
      (neighbour < table && is_size_line(record, table)))
    return VI_OK;
  const size_t shared_width = vi_min(record->cell_count, table->column_count);
  const size_t mismatch = find_mismatch(scan, table, record);
  const bool starts_like_row = mismatch >= shared_width && record->kind_counts[VI_CELL_NUMBER] > 0;
  if (!is_interior && !starts_like_row)
    return VI_OK;
  return VI_INPUT_ERROR(cx, "line %zu, column %zu: the row has %zu cell%s, but the adjacent rows have %zu",
                        scan->origins[neighbour->first_row].line, shared_width + 1, record->cell_count,
                        record->cell_count == 1 ? "" : "s", table->column_count);
}

vi_status vi_check_adjacent_rows(vi_context *cx, const vi_scan *scan, const vi_text_block *table) {
  if (table->is_adjacent)
    VI_TRY(check_adjacent_block(cx, scan, table, table - 1, false));
  const size_t following_count = scan->block_count - (size_t)(table - scan->blocks) - 1;
  if (following_count == 0 || !table[1].is_adjacent)
    return VI_OK;
  const bool is_interior =
      following_count > 1 && table[2].is_adjacent && vi_have_same_layout(scan, table, table + 2);
  return check_adjacent_block(cx, scan, table, table + 1, is_interior);
}
