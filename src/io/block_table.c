#include "io/block_table.h"

#include "io/edge_rows.h"
#include <math.h>
#include <string.h>

typedef struct {
  vi_pool *pool;
  vi_read_hints hints;
  vi_header_search search;
  vi_table whole_block; /* all rows and columns, without names */
  size_t first_row, end_row;
  vi_table *table;
  vi_header *header;
} table_builder;

static vi_status view_whole_block(vi_context *cx, vi_pool *pool, const vi_scan *scan,
                                  const vi_text_block *block, vi_table *view) {
  const size_t width = block->column_count, end_row = block->first_row + block->row_count;
  *view = (vi_table){.values = {scan->values + block->first_value, block->row_count, width, width, 1},
                     .kinds = VI_NEW(pool, vi_column_kind, width),
                     .cell_text = scan->cell_text,
                     .origins = scan->origins + block->first_row};
  if (scan->imaginary) {
    view->imaginary = view->values;
    view->imaginary.values = scan->imaginary + block->first_value;
  }
  size_t k = block->first_row_text;
  if (k == scan->row_text_count || scan->row_texts[k].row >= end_row)
    return vi_check_allocation(cx, pool);
  size_t *offsets = vi_allocate(pool, block->row_count, sizeof *offsets);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < block->row_count; i++) {
    const bool is_stored = k < scan->row_text_count && scan->row_texts[k].row == block->first_row + i;
    offsets[i] = is_stored ? scan->row_texts[k++].offset : VI_NO_TEXT;
  }
  view->text_offsets = offsets;
  return VI_OK;
}

/* The block's counts of a column's cells, less those of the skipped rows. */
static vi_column_counts count_cells(const table_builder *builder, size_t column) {
  const vi_table *whole = &builder->whole_block;
  vi_column_counts counts = builder->search.scan->counts[builder->search.block->first_counts + column];
  const size_t skipped_count = whole->values.rows - (builder->end_row - builder->first_row);
  for (size_t k = 0; k < skipped_count; k++) {
    const size_t row = k < builder->first_row ? k : builder->end_row + k - builder->first_row;
    if (!isnan(VI_AT(whole->values, row, column)))
      counts.number_count--;
    else if (vi_is_text_cell(whole, row, column))
      counts.text_count--;
    else if (*vi_get_cell_text(whole, row, column))
      counts.marker_count--;
  }
  return counts;
}

static vi_status select_text(vi_context *cx, const table_builder *builder) {
  const vi_table *whole = &builder->whole_block;
  vi_table *table = builder->table;
  const size_t first_column = builder->search.first_column;
  table->cell_text = whole->cell_text;
  table->text_offsets = whole->text_offsets ? whole->text_offsets + builder->first_row : nullptr;
  if (!table->text_offsets || first_column == 0)
    return VI_OK;
  size_t *offsets = vi_allocate(builder->pool, table->values.rows, sizeof *offsets);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  /* Each empty cell is one NUL. */
  for (size_t i = 0; i < table->values.rows; i++)
    offsets[i] = table->text_offsets[i] == VI_NO_TEXT ? VI_NO_TEXT : table->text_offsets[i] + first_column;
  table->text_offsets = offsets;
  return VI_OK;
}

/* Sets the table to the builder's range of rows, without the empty columns at either side. */
static vi_status update_table(vi_context *cx, table_builder *builder) {
  const vi_table *whole = &builder->whole_block;
  vi_table *table = builder->table;
  vi_column_kind *kinds = VI_NEW(builder->pool, vi_column_kind, whole->values.cols);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  size_t first = SIZE_MAX, end = 0;
  for (size_t j = 0; j < whole->values.cols; j++) {
    const vi_column_counts counts = count_cells(builder, j);
    if (counts.text_count + counts.number_count > 0)
      kinds[j] = counts.text_count > 0 ? VI_TEXT_COLUMN : VI_NUMBER_COLUMN;
    if (counts.text_count + counts.number_count + counts.marker_count > 0) {
      first = vi_min(first, j);
      end = j + 1;
    }
  }
  const size_t row_count = builder->end_row - builder->first_row;
  table->values =
      vi_view_columns(vi_view_rows(whole->values, builder->first_row, row_count), first, end - first);
  table->imaginary = (vi_matrix){};
  if (whole->imaginary.values)
    table->imaginary =
        vi_view_columns(vi_view_rows(whole->imaginary, builder->first_row, row_count), first, end - first);
  if (table->imaginary.values && vi_compute_max_abs(table->imaginary) == 0)
    table->imaginary = (vi_matrix){};
  table->kinds = kinds + first;
  table->origins = whole->origins + builder->first_row;
  builder->search.first_column = first;
  VI_TRY(select_text(cx, builder));
  return vi_find_header(cx, builder->pool, builder->search, table, builder->header);
}

static void report_skipped_lines(const table_builder *builder, size_t first_line, size_t last_line,
                                 const char *reason) {
  vi_warning_list *warnings = &builder->table->warnings;
  if (first_line == last_line)
    vi_append_warning(builder->pool, warnings, "line %zu was not read as data: %s", first_line, reason);
  else
    vi_append_warning(builder->pool, warnings, "lines %zu to %zu were not read as data: %s", first_line,
                      last_line, reason);
}

static vi_status skip_first_rows(vi_context *cx, table_builder *builder, size_t count) {
  VI_RECORD_READER(reader, builder->search.scan->dialect, builder->search.data_start);
  reader.next_line = builder->table->origins[0].line;
  while (reader.next_line < builder->table->origins[count].line)
    VI_TRY(vi_read_record(cx, &reader));
  builder->search.data_start = reader.position;
  builder->first_row += count;
  return update_table(cx, builder);
}

/* A word in the first column excludes its row only if the job needs a number there. */
static vi_status needs_first_column(vi_context *cx, const table_builder *builder, bool *is_needed) {
  VI_SCRATCH(scratch);
  *is_needed = builder->hints.is_matrix;
  if (!builder->hints.query || vi_get_column_kind(builder->table, 0) != VI_TEXT_COLUMN)
    return VI_OK;
  bool is_usable, *is_numeric = VI_NEW(&scratch, bool, builder->table->values.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_match_columns(cx, builder->hints.query, builder->table, &is_usable, is_numeric));
  *is_needed = !is_usable || is_numeric[0];
  return VI_OK;
}

static vi_status skip_leading_word_rows(vi_context *cx, table_builder *builder) {
  const vi_table *table = builder->table;
  const size_t count = vi_count_leading_word_rows(table);
  bool is_skipped = !table->names[0];
  if (count > 0 && !is_skipped)
    VI_TRY(needs_first_column(cx, builder, &is_skipped));
  if (count == 0 || !is_skipped)
    return VI_OK;
  const char *reason =
      vi_format_string(builder->pool, "'%.40s' is not a number", vi_get_cell_text(table, 0, 0));
  VI_TRY(vi_check_allocation(cx, builder->pool));
  report_skipped_lines(builder, table->origins[0].line, table->origins[count - 1].line, reason);
  return skip_first_rows(cx, builder, count);
}

static vi_status skip_numeric_header(vi_context *cx, table_builder *builder) {
  vi_table *table = builder->table;
  if (table->names[0])
    return VI_OK;
  VI_RECORD_READER(reader, builder->search.scan->dialect, builder->search.data_start);
  vi_first_row_kind kind;
  VI_TRY(vi_classify_first_row(cx, &reader, table, &kind));
  table->has_ambiguous_header = kind == VI_FIRST_ROW_AMBIGUOUS;
  if (kind == VI_FIRST_ROW_DATA || kind == VI_FIRST_ROW_AMBIGUOUS)
    return VI_OK;
  if (kind == VI_FIRST_ROW_LIKELY_HEADER)
    report_skipped_lines(builder, table->origins[0].line, table->origins[0].line,
                         "it is a header of numbers, as pandas writes by default");
  builder->search.has_numeric_header = true;
  return skip_first_rows(cx, builder, 1);
}

static vi_status skip_footer_rows(vi_context *cx, table_builder *builder) {
  const vi_table *table = builder->table;
  size_t count = vi_count_footer_rows(table, true);
  if (count == 0)
    return VI_OK;
  bool includes_word_rows;
  VI_TRY(needs_first_column(cx, builder, &includes_word_rows));
  count = vi_count_footer_rows(table, includes_word_rows);
  if (count == 0)
    return VI_OK;
  const size_t row_count = table->values.rows;
  report_skipped_lines(builder, table->origins[row_count - count].line, table->origins[row_count - 1].line,
                       "a total or a footnote below the table");
  builder->end_row -= count;
  return update_table(cx, builder);
}

static void report_skipped_block(const table_builder *builder, const vi_text_block *block,
                                 const char *reason) {
  const vi_row_origin *origins = builder->search.scan->origins + block->first_row;
  report_skipped_lines(builder, origins[0].line, origins[block->row_count - 1].line, reason);
}

/* Reports the rows directly below the table, and those directly above it that have its width or lie below its
 * header. */
static void report_adjacent_blocks(const table_builder *builder) {
  const vi_scan *scan = builder->search.scan;
  const vi_text_block *block = builder->search.block;
  const size_t header_line = builder->header->line;
  const bool follows_rows = block->is_adjacent && !block[-1].is_table;
  if (follows_rows && (block[-1].column_count == block->column_count ||
                       (header_line > 0 && scan->origins[block[-1].first_row].line > header_line)))
    report_skipped_block(builder, block - 1, "the cells do not match the table's columns");
  for (block++; block < scan->blocks + scan->block_count && block->is_adjacent && !block->is_table; block++)
    report_skipped_block(builder, block, "the cells do not match the table's columns");
}

/* Reports a line of text with the table's width that ends the last block. */
static vi_status report_final_text_line(vi_context *cx, const table_builder *builder) {
  const vi_scan *scan = builder->search.scan;
  const vi_text_block *block = builder->search.block;
  if (block + 1 < scan->blocks + scan->block_count)
    return VI_OK;
  VI_RECORD_READER(reader, scan->dialect, block->end);
  VI_TRY(vi_read_record(cx, &reader));
  if (reader.record.cell_count == block->column_count && !vi_is_blank_record(&reader.record))
    report_skipped_lines(builder, block->end_line, block->end_line, "it has no numbers");
  return VI_OK;
}

/* Where the first column holds labels, a comment marker may have been the start of one. */
static void report_commented_rows(const table_builder *builder) {
  const vi_scan *scan = builder->search.scan;
  const vi_text_block *block = builder->search.block;
  const size_t start_line =
      builder->header->line ? builder->header->line + 1 : builder->table->origins[0].line;
  const bool has_labels = vi_get_column_kind(builder->table, 0) == VI_TEXT_COLUMN;
  const bool is_last_block = block + 1 == scan->blocks + scan->block_count;
  size_t count = 0, first_line = 0;
  for (size_t k = 0; k < scan->commented_row_count; k++) {
    const vi_commented_row *row = &scan->commented_rows[k];
    const bool is_inside = row->line >= start_line && (is_last_block || row->line <= block->end_line);
    const bool may_be_label = has_labels || (row->has_numbered_label && builder->hints.keep_text);
    if (is_inside && may_be_label && row->cell_count == block->column_count && count++ == 0)
      first_line = row->line;
  }
  if (count > 0)
    vi_append_warning(
        builder->pool, &builder->table->warnings,
        "%zu row%s skipped as commented out, from line %zu on; quote a label that starts with #, %% or !",
        count, count == 1 ? " was" : "s were", first_line);
}

/* In a matrix, an empty outer column may be an unknown without values. Margins are usual in a worksheet. */
static void report_empty_edge_columns(const table_builder *builder) {
  const size_t count = builder->table->values.cols, dropped_count = builder->whole_block.values.cols - count;
  if (dropped_count > 0 && builder->hints.is_matrix && builder->hints.needs_several_columns &&
      !builder->search.scan->dialect.is_worksheet)
    vi_append_warning(builder->pool, &builder->table->warnings,
                      "%zu empty column%s at the edge of the matrix %s dropped, which leaves %zu",
                      dropped_count, dropped_count > 1 ? "s" : "", dropped_count > 1 ? "were" : "was", count);
}

vi_status vi_make_block_table(vi_context *cx, vi_pool *pool, const vi_scan *scan, const vi_text_block *block,
                              vi_read_hints hints, vi_table *table, vi_header *header) {
  table_builder builder = {.pool = pool,
                           .hints = hints,
                           .search = {.scan = scan, .block = block, .data_start = block->start},
                           .end_row = block->row_count,
                           .table = table,
                           .header = header};
  table->warnings = (vi_warning_list){};
  table->has_ambiguous_header = false;
  VI_TRY(view_whole_block(cx, pool, scan, block, &builder.whole_block));
  VI_TRY(update_table(cx, &builder));
  VI_TRY(skip_leading_word_rows(cx, &builder));
  VI_TRY(skip_numeric_header(cx, &builder));
  VI_TRY(skip_footer_rows(cx, &builder));
  if (header->empty_row_line)
    report_skipped_lines(&builder, header->empty_row_line, header->empty_row_line, "it has no numbers");
  report_empty_edge_columns(&builder);
  report_adjacent_blocks(&builder);
  report_commented_rows(&builder);
  VI_TRY(report_final_text_line(cx, &builder));
  return vi_check_allocation(cx, pool);
}
