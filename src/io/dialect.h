/* Detects a text table's separator and decimal mark. */
#ifndef VI_IO_DIALECT_H
#define VI_IO_DIALECT_H

#include "io/records.h"
#include "io/table.h"

/* Fails if two dialects give different numbers and neither is more plausible. */
vi_status vi_detect_dialect(vi_context *cx, vi_span text, vi_read_hints hints, vi_dialect *dialect);

#endif
