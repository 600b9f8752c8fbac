/* Groups the records of a text file into blocks. A block is a run of rows with the same number of cells. A
 * line of text ends it; blank lines, comments, and text in some cells of a row do not. */
#ifndef VI_IO_BLOCKS_H
#define VI_IO_BLOCKS_H

#include "io/records.h"
#include "io/table.h"

typedef struct {
  size_t number_count, text_count, marker_count; /* the last counts missing markers such as NA */
} vi_column_counts;

typedef struct {
  const char *start, *end;
  size_t end_line; /* the number of the line at `end` */
  size_t row_count, column_count;
  size_t first_row, first_value, first_counts, first_row_text; /* offsets into the scan's arrays */
  bool is_adjacent; /* no line of text lies between it and the previous block */
  bool has_header;  /* a line of text with as many cells lies directly above it */
  bool is_table;    /* it holds data, not settings or a title with numbers */
} vi_text_block;

typedef struct {
  size_t row, offset;
} vi_row_text;

/* A comment line that has the form of a row. */
typedef struct {
  size_t line, cell_count;
  bool has_numbered_label;
} vi_commented_row;

typedef struct {
  vi_span text;
  vi_dialect dialect;
  bool keep_text;            /* as in vi_read_hints */
  size_t numbered_row_width; /* lines such as "#2,1,5" with this many cells are rows; 0 for none */

  vi_text_block *blocks;
  size_t block_count;
  vi_row_origin *origins;
  size_t row_count;
  double *values;    /* row after row */
  double *imaginary; /* parallel to `values`; nullptr until a number is complex */
  size_t value_count;
  vi_column_counts *counts; /* of each column of each block */
  size_t counts_size;
  char *cell_text;
  size_t cell_text_size;
  vi_row_text *row_texts; /* in ascending order, for the rows whose text is stored */
  size_t row_text_count;
  vi_commented_row *commented_rows;
  size_t commented_row_count;
} vi_scan;

/* Reads scan->text, as the first three fields say, and sets the others. */
vi_status vi_scan_blocks(vi_context *cx, vi_pool *pool, vi_scan *scan);

/* The text between the previous table, or the start of the file, and the block. `line` is its first line. */
vi_span vi_get_preamble(const vi_scan *scan, const vi_text_block *block, size_t *line);

/* True if the blocks have the same width, and numbers in the same columns. */
bool vi_have_same_layout(const vi_scan *scan, const vi_text_block *a, const vi_text_block *b);

/* Fails if a row next to the table differs from it only in its number of cells. */
vi_status vi_check_adjacent_rows(vi_context *cx, const vi_scan *scan, const vi_text_block *table);

#endif
