/* PNG, with the sample values as stored: no gamma is applied, and samples of 1, 2 and 4 bits are not scaled.
 *
 * Most of libpng's time goes into zlib. So the image data are first inflated with libdeflate, and libpng
 * receives an equivalent file whose DEFLATE blocks are uncompressed. */
#include "base/text.h"
#include "io/formats/channels.h"
#include "io/formats/inflate.h"
#include "io/formats/raw_array.h"
#include <libdeflate.h>
#include <png.h>
#include <string.h>

static constexpr size_t SIGNATURE_SIZE = 8;
/* A chunk is its length, its type, its data and a CRC. */
static constexpr size_t CHUNK_HEADER_SIZE = 8;
static constexpr size_t CHUNK_OVERHEAD = 12;
static constexpr size_t MAX_STORED_BLOCK_SIZE = 65535;

typedef struct {
  png_byte *start;
  size_t size;
} byte_buffer;

typedef struct {
  vi_context *cx;
  vi_pool *scratch;
  png_structp png;
  png_infop info;
  byte_buffer input;    /* what libpng has yet to read */
  byte_buffer inflated; /* the filtered rows that have not been passed to `input` */
  png_byte *chunk;      /* the storage of `input` after the file's leading chunks */
  vi_raw_array pixels;  /* rows, columns and channels */
} png_decoder;

[[noreturn]] static void handle_error(png_structp png, png_const_charp message) {
  const png_decoder *decoder = png_get_error_ptr(png);
  vi_record_error(decoder->cx, VI_ERROR_INPUT, "the image is damaged: %s", message);
  png_longjmp(png, 1);
}

static void ignore_warning(png_structp, png_const_charp) {}

static void append_bytes(byte_buffer *buffer, const void *bytes, size_t size) {
  memcpy(buffer->start + buffer->size, bytes, size);
  buffer->size += size;
}

/* Verifies the chunks' CRCs, and concatenates the IDAT chunks. `prefix_size` is the offset of the first. */
static vi_status collect_image_data(vi_context *cx, vi_source source, byte_buffer *compressed,
                                    size_t *prefix_size) {
  const png_byte *file = (const png_byte *)source.bytes;
  for (size_t offset = SIGNATURE_SIZE; offset + CHUNK_OVERHEAD <= source.size;) {
    const size_t length = png_get_uint_32(file + offset);
    const png_byte *type = file + offset + 4;
    const bool is_image_data = memcmp(type, "IDAT", 4) == 0;
    if (*prefix_size && !is_image_data)
      break;
    if (length > source.size - offset - CHUNK_OVERHEAD)
      return VI_INPUT_ERROR(cx, "the image is cut short in the chunk at byte %zu", offset);
    const bool is_ancillary = *type & 0x20 && memcmp(type, "tRNS", 4) != 0;
    if (!is_ancillary && libdeflate_crc32(0, type, 4 + length) != png_get_uint_32(type + 4 + length))
      return VI_INPUT_ERROR(cx, "the image is damaged: the chunk at byte %zu has a wrong CRC", offset);
    if (is_image_data) {
      *prefix_size = *prefix_size ? *prefix_size : offset;
      append_bytes(compressed, type + 4, length);
    }
    offset += CHUNK_OVERHEAD + length;
  }
  return *prefix_size ? VI_OK : VI_INPUT_ERROR(cx, "the image is cut short before its pixels");
}

/* Makes `input` an IDAT chunk. The first holds the zlib header, and each other one an uncompressed block.
 * The checksums are zero, and libpng does not verify them. */
static void make_next_chunk(png_decoder *decoder) {
  byte_buffer chunk = {.start = decoder->chunk};
  append_bytes(&chunk, "\0\0\0\0IDAT", CHUNK_HEADER_SIZE);
  if (!decoder->inflated.start) {
    append_bytes(&chunk, "\x78\x01", 2);
  } else {
    const size_t size = vi_min(decoder->inflated.size, MAX_STORED_BLOCK_SIZE);
    const bool is_final = size == decoder->inflated.size;
    const png_byte header[] = {is_final, (png_byte)size, (png_byte)(size >> 8), (png_byte)~size,
                               (png_byte)(~size >> 8)};
    append_bytes(&chunk, header, sizeof header);
    append_bytes(&chunk, decoder->inflated.start, size);
    append_bytes(&chunk, "\0\0\0", is_final ? 4 : 0);
    decoder->inflated.start += size;
    decoder->inflated.size -= size;
  }
  png_save_uint_32(chunk.start, (png_uint_32)(chunk.size - CHUNK_HEADER_SIZE));
  append_bytes(&chunk, "\0\0\0", 4);
  decoder->input = chunk;
}

static void read_input(png_structp png, png_bytep out, size_t count) {
  png_decoder *decoder = png_get_io_ptr(png);
  if (decoder->input.size == 0 && (!decoder->inflated.start || decoder->inflated.size > 0))
    make_next_chunk(decoder);
  if (count > decoder->input.size)
    png_error(png, "it is cut short");
  memcpy(out, decoder->input.start, count);
  decoder->input.start += count;
  decoder->input.size -= count;
}

/* Each row has a filter byte. Interlacing adds fewer than two rows for each, with a partial byte each. */
static vi_status inflate_image_data(png_decoder *decoder, byte_buffer compressed) {
  const size_t row_count = png_get_image_height(decoder->png, decoder->info);
  const size_t row_size = png_get_rowbytes(decoder->png, decoder->info);
  VI_TRY(vi_check_inflated_size(decoder->cx, compressed.size, (double)(row_count * row_size)));
  decoder->inflated.size = row_count * (row_size + 4) + 16;
  decoder->inflated.start = vi_allocate(decoder->scratch, decoder->inflated.size, 1);
  VI_TRY(vi_check_allocation(decoder->cx, decoder->scratch));
  return vi_inflate(decoder->cx, VI_ZLIB_WRAPPER, compressed.start, compressed.size, decoder->inflated.start,
                    &decoder->inflated.size);
}

static vi_status decode_pixels(png_decoder *decoder, byte_buffer compressed) {
  png_structp png = decoder->png;
  png_infop info = decoder->info;
  if (setjmp(png_jmpbuf(png)))
    return VI_ERROR_INPUT;
  png_set_read_fn(png, decoder, read_input);
  png_set_crc_action(png, PNG_CRC_QUIET_USE, PNG_CRC_QUIET_USE);
  png_set_option(png, PNG_IGNORE_ADLER32, PNG_OPTION_ON);
  png_read_info(png, info);
  VI_TRY(inflate_image_data(decoder, compressed));
  if (png_get_color_type(png, info) == PNG_COLOR_TYPE_GRAY)
    png_set_packing(png);
  else
    png_set_expand(png);
  const int pass_count = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  vi_raw_array *pixels = &decoder->pixels;
  *pixels = (vi_raw_array){
      .type = {.kind = 'u', .size = png_get_bit_depth(png, info) / 8U, .is_swapped = VI_IS_LITTLE_ENDIAN},
      .rank = 3,
      .shape = {png_get_image_height(png, info), png_get_image_width(png, info),
                png_get_channels(png, info)}};
  pixels->type.is_swapped &= pixels->type.size > 1;
  vi_set_contiguous_strides(pixels, pixels->type.size, false);
  png_bytep memory = vi_allocate(decoder->scratch, pixels->shape[0], pixels->strides[0]);
  VI_TRY(vi_check_allocation(decoder->cx, decoder->scratch));
  for (int pass = 0; pass < pass_count; pass++)
    for (size_t row = 0; row < pixels->shape[0]; row++)
      png_read_row(png, memory + row * pixels->strides[0], nullptr);
  pixels->real = (const char *)memory;
  return VI_OK;
}

static vi_status read_channel(vi_context *, const void *pixels, size_t channel, double *out) {
  vi_raw_array plane = *(const vi_raw_array *)pixels;
  plane.rank = 2;
  plane.real += channel * plane.type.size;
  vi_decode_raw_array(&plane, out);
  return VI_OK;
}

static vi_status read_image(png_decoder *decoder, vi_pool *pool, vi_source source, vi_table *table) {
  vi_context *cx = decoder->cx;
  vi_channels channels = {.read_channel = read_channel, .image = &decoder->pixels, .path = table->path};
  const size_t prefix_length = source.block && strncmp(source.block, "c=", 2) == 0 ? 2 : 0;
  if (source.block && !vi_parse_count(source.block + prefix_length, &channels.selected_number))
    return VI_INPUT_ERROR(cx, "'%s' is not the number of a channel", source.block);
  byte_buffer compressed = {.start = vi_allocate(decoder->scratch, source.size, 1)};
  decoder->chunk = vi_allocate(decoder->scratch, MAX_STORED_BLOCK_SIZE + 2 * CHUNK_OVERHEAD, 1);
  VI_TRY(vi_check_allocation(cx, decoder->scratch));
  VI_TRY(collect_image_data(cx, source, &compressed, &decoder->input.size));
  VI_TRY(decode_pixels(decoder, compressed));

  const size_t *shape = decoder->pixels.shape;
  channels.pixel_count = shape[0] * shape[1];
  channels.channel_count = shape[2];
  channels.is_rgb = shape[2] >= 3;
  channels.alpha_number = shape[2] % 2 == 0 ? shape[2] : 0;
  const size_t kept_count = vi_count_kept_channels(&channels, source.hints.keep_channels);
  table->values = vi_view_transpose(vi_allocate_matrix(pool, shape[1] * kept_count, shape[0]));
  table->is_raw_image = true;
  table->axis_count = kept_count > 1 ? 3 : 2;
  memcpy(table->shape, (size_t[]){shape[0], shape[1], kept_count}, sizeof table->shape);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_interleave_channels(cx, &channels, kept_count, table->values.values));
  png_color_16p transparent;
  if (shape[2] == 1 && png_get_tRNS(decoder->png, decoder->info, nullptr, nullptr, &transparent))
    vi_mark_missing_values(transparent->gray, transparent->gray, channels.pixel_count, table->values.values);
  return VI_OK;
}

vi_status vi_read_png(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  VI_SCRATCH(scratch);
  png_decoder decoder = {.cx = cx, .scratch = &scratch, .input.start = (png_byte *)source.bytes};
  decoder.png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &decoder, handle_error, ignore_warning);
  decoder.info = png_create_info_struct(decoder.png);
  const vi_status status =
      decoder.info ? read_image(&decoder, pool, source, table) : vi_check_allocation(cx, nullptr);
  png_destroy_read_struct(&decoder.png, &decoder.info, nullptr);
  return status;
}
