/* Decompression and character decoding of a file's bytes. Each function replaces the source's buffer if it
 * has to convert it. */
#ifndef VI_IO_DECODE_H
#define VI_IO_DECODE_H

#include "io/formats/format.h"

/* Inflates gzip data with zlib. Other data are left unchanged. */
vi_status vi_decompress_source(vi_context *cx, vi_source *source);

/* Converts text to UTF-8 without a byte-order mark. Fails for binary data. */
vi_status vi_decode_text(vi_context *cx, vi_source *source);

#endif
