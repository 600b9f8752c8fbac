/* Reads one block of a text file as a table. */
#ifndef VI_IO_TEXT_H
#define VI_IO_TEXT_H

#include "io/records.h"
#include "io/table.h"

/* `text` is UTF-8 and NUL-terminated. `selector` is a block's number or title, or nullptr. If the text has no
 * table, the call fails and table->block_count is 0. */
vi_status vi_read_delimited(vi_context *cx, vi_pool *pool, vi_span text, vi_dialect dialect,
                            const char *selector, vi_read_hints hints, vi_table *table);

#endif
