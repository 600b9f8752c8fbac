#include "io/decode.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <uchardet.h>
#include <uniconv.h>
#include <unistr.h>
#include <zlib.h>

static constexpr int CHUNK_BYTES = 1 << 16;
static const char BYTE_ORDER_MARK[] = "\xef\xbb\xbf";

static void close_inflater(z_stream *stream) { inflateEnd(stream); }

static bool has_gzip_signature(const char *bytes, size_t size) {
  return size >= 2 && memcmp(bytes, "\x1f\x8b", 2) == 0;
}

vi_status vi_decompress_source(vi_context *cx, vi_source *source) {
  if (!has_gzip_signature(source->bytes, source->size))
    return VI_OK;
  [[gnu::cleanup(close_inflater)]] z_stream stream = {.next_in = (Bytef *)source->bytes};
  int status = inflateInit2(&stream, MAX_WBITS + 16);
  const char *input_end = source->bytes + source->size;
  char *output = nullptr;
  size_t size = 0;
  while (status == Z_OK) {
    output = vi_reserve_capacity(source->owner, output, size + CHUNK_BYTES + 1, 1);
    VI_TRY(vi_check_allocation(cx, source->owner));
    stream.avail_in = (uInt)vi_min((size_t)(input_end - (char *)stream.next_in), UINT_MAX);
    stream.next_out = (Bytef *)output + size;
    stream.avail_out = CHUNK_BYTES;
    status = inflate(&stream, Z_NO_FLUSH);
    size += CHUNK_BYTES - stream.avail_out;
    output[size] = '\0';
    const char *remainder = (char *)stream.next_in;
    if (status == Z_STREAM_END && has_gzip_signature(remainder, (size_t)(input_end - remainder)))
      status = inflateReset(&stream); /* A file may have several members. */
  }
  if (status == Z_MEM_ERROR)
    return vi_check_allocation(cx, nullptr);
  if (status != Z_STREAM_END)
    return VI_INPUT_ERROR(cx, "the gzip data are corrupt: %s",
                          stream.msg ? stream.msg : "the file is truncated");
  source->bytes = output;
  source->size = size;
  source->is_mapped = false;
  return VI_OK;
}

/* The first byte that is not valid UTF-8, or nullptr. u8_check reads a byte at a time, so ASCII lines, which
 * a vectorised loop recognises, are not passed to it. */
static const char *find_invalid_utf8(const char *text, const char *end) {
  while (text < end) {
    size_t length = vi_min((size_t)(end - text), CHUNK_BYTES);
    while (text + length < end && (text[length] & 0xc0) == 0x80)
      length++;
    unsigned char all_bits = 0;
    for (size_t i = 0; i < length; i++)
      all_bits |= (unsigned char)text[i];
    const uint8_t *invalid = all_bits & 0x80 ? u8_check((const uint8_t *)text, length) : nullptr;
    if (invalid)
      return (const char *)invalid;
    text += length;
  }
  return nullptr;
}

static void close_detector(uchardet_t *detector) { uchardet_delete(*detector); }

static void free_text(uint8_t **text) { free(*text); }

/* The detector receives the chunk around `invalid`, because the rest of a large table is digits. */
static vi_status convert_to_utf8(vi_context *cx, vi_source *source, const char *invalid) {
  [[gnu::cleanup(close_detector)]] uchardet_t detector = uchardet_new();
  const size_t offset = (size_t)(invalid - source->bytes);
  const size_t start = offset - vi_min(offset, CHUNK_BYTES / 2);
  uchardet_handle_data(detector, source->bytes + start, vi_min(source->size - start, CHUNK_BYTES));
  uchardet_data_end(detector);
  const char *encoding = uchardet_get_charset(detector);
  if (!*encoding || strcmp(encoding, "ASCII") == 0) /* Undetermined. Latin-1 keeps all bytes distinct. */
    encoding = "ISO-8859-1";
  size_t size = 0;
  [[gnu::cleanup(free_text)]] uint8_t *text =
      u8_conv_from_encoding(encoding, iconveh_error, source->bytes, source->size, nullptr, nullptr, &size);
  if (!text && errno == ENOMEM)
    return vi_check_allocation(cx, nullptr);
  if (!text)
    return VI_INPUT_ERROR(cx, "byte %zu is not UTF-8, and the file is not valid %s either; save it as UTF-8",
                          offset + 1, encoding);
  char *copy = vi_allocate(source->owner, size + 1, 1);
  VI_TRY(vi_check_allocation(cx, source->owner));
  source->bytes = memcpy(copy, text, size);
  source->size = size;
  copy[size] = '\0';
  return VI_OK;
}

vi_status vi_decode_text(vi_context *cx, vi_source *source) {
  const char *invalid = find_invalid_utf8(source->bytes, source->bytes + source->size);
  if (invalid)
    VI_TRY(convert_to_utf8(cx, source, invalid));
  if (strlen(source->bytes) < source->size)
    return VI_INPUT_ERROR(
        cx, "it contains a NUL byte, so it is neither text nor an array or image that varinv reads; "
            "save a spreadsheet as .xlsx or CSV, and UTF-16 text with a byte-order mark");
  if (strncmp(source->bytes, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0) {
    source->bytes += strlen(BYTE_ORDER_MARK);
    source->size -= strlen(BYTE_ORDER_MARK);
  }
  return VI_OK;
}
