#include "io/formats/inflate.h"

#include "base/pool.h"
#include <libdeflate.h>

/* A match of 258 bytes takes at least two bits. */
static constexpr double MAX_COMPRESSION_RATIO = 1032;

vi_status vi_inflate(vi_context *cx, vi_deflate_wrapper wrapper, const void *input, size_t input_size,
                     void *output, size_t *output_size) {
  struct libdeflate_decompressor *decompressor = libdeflate_alloc_decompressor();
  if (!decompressor)
    return vi_check_allocation(cx, nullptr);
  auto const decompress =
      wrapper == VI_ZLIB_WRAPPER ? libdeflate_zlib_decompress : libdeflate_deflate_decompress;
  const enum libdeflate_result result =
      decompress(decompressor, input, input_size, output, *output_size, output_size);
  libdeflate_free_decompressor(decompressor);
  return result == LIBDEFLATE_SUCCESS ? VI_OK
                                      : VI_INPUT_ERROR(cx, "the compressed data are damaged or cut short");
}

vi_status vi_check_inflated_size(vi_context *cx, size_t input_size, double output_size) {
  if (output_size <= MAX_COMPRESSION_RATIO * (double)input_size)
    return VI_OK;
  return VI_INPUT_ERROR(cx, "the file is damaged or cut short: %zu compressed bytes cannot hold %.0f bytes",
                        input_size, output_size);
}
