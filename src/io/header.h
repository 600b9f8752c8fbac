/* Finds a block's column names and title in the lines above it. */
#ifndef VI_IO_HEADER_H
#define VI_IO_HEADER_H

#include "io/blocks.h"

typedef struct {
  const vi_scan *scan;
  const vi_text_block *block;
  const char *data_start;  /* of the table's first row, which may lie inside the block */
  size_t first_column;     /* of the table in the block */
  bool has_numeric_header; /* the record above data_start is the header, although it has only numbers */
} vi_header_search;

typedef struct {
  vi_span title;         /* the nearest line of text above the names; empty if there is none */
  size_t line;           /* of the names nearest to the data; 0 if there are none */
  size_t empty_row_line; /* of a row below the names that has a label and no numbers; or 0 */
} vi_header;

/* Sets table->names, for the table's columns and kinds. */
vi_status vi_find_header(vi_context *cx, vi_pool *pool, vi_header_search search, vi_table *table,
                         vi_header *header);

#endif
