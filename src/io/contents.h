/* A table from the caller's memory. */
#ifndef VI_IO_CONTENTS_H
#define VI_IO_CONTENTS_H

#include "io/table.h"
#include <varinv/io.h>

/* Copies all of the contents. */
vi_status vi_copy_contents_to_table(vi_context *cx, vi_pool *pool, const vi_contents *contents,
                                    vi_table *table);

#endif
