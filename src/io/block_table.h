/* Makes a table of one block of text: types its columns, finds their names, and skips the rows that are not
 * data. */
#ifndef VI_IO_BLOCK_TABLE_H
#define VI_IO_BLOCK_TABLE_H

#include "io/header.h"

/* Sets the table's cells, names and warnings. It refers to the scan's arrays. */
vi_status vi_make_block_table(vi_context *cx, vi_pool *pool, const vi_scan *scan, const vi_text_block *block,
                              vi_read_hints hints, vi_table *table, vi_header *header);

#endif
