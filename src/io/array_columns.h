/* Makes a table of the vectors in a .mat or .npz file that a job names as its columns. */
#ifndef VI_IO_ARRAY_COLUMNS_H
#define VI_IO_ARRAY_COLUMNS_H

#include "io/formats/format.h"

bool vi_is_array_archive(const char *path);

/* Call it after the file could not be read as one array. If source.hints.query names no columns, that error
 * stands. A scalar is repeated in every row. */
vi_status vi_read_array_columns(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table);

#endif
