/* Decompression of a whole DEFLATE stream in memory. libdeflate is two to three times as fast as zlib. */
#ifndef VI_IO_FORMATS_INFLATE_H
#define VI_IO_FORMATS_INFLATE_H

#include "base/context.h"

typedef enum { VI_RAW_DEFLATE, VI_ZLIB_WRAPPER } vi_deflate_wrapper;

/* `*output_size` is the capacity of `output` on entry, and the decompressed size on return. */
vi_status vi_inflate(vi_context *cx, vi_deflate_wrapper wrapper, const void *input, size_t input_size,
                     void *output, size_t *output_size);

/* Rejects a declared `output_size` that `input_size` bytes cannot give, before memory is allocated for it. */
vi_status vi_check_inflated_size(vi_context *cx, size_t input_size, double output_size);

#endif
