/* A segment is a strip or a tile. libtiff decompresses one at a time, and each task has its own handle. */
#include "io/formats/modules/tiff_page.h"

#include <omp.h>
#include <string.h>

/* Pages with fewer pixels are decoded on one thread. */
static constexpr size_t MIN_PARALLEL_PIXELS = 1 << 18;

static tmsize_t read_bytes(thandle_t handle, void *out, tmsize_t requested_count) {
  vi_tiff_file *file = handle;
  const size_t start = vi_min(file->position, file->source->size);
  const size_t count = vi_min((size_t)requested_count, file->source->size - start);
  memcpy(out, file->source->bytes + start, count);
  file->position += count;
  return (tmsize_t)count;
}

static toff_t seek_position(thandle_t handle, toff_t offset, int origin) {
  vi_tiff_file *file = handle;
  const size_t origins[] = {[SEEK_SET] = 0, [SEEK_CUR] = file->position, [SEEK_END] = file->source->size};
  file->position = origins[origin] + offset;
  return file->position;
}

static toff_t get_size(thandle_t handle) { return ((vi_tiff_file *)handle)->source->size; }

static tmsize_t reject_write(thandle_t, void *, tmsize_t) { return -1; }

static int ignore_close(thandle_t) { return 0; }

/* `handle` is nullptr for a warning. */
static int record_message(TIFF *, void *handle, const char *, const char *format, va_list arguments) {
  vi_tiff_file *file = handle;
  if (file && !*file->first_error)
    vsnprintf(file->first_error, sizeof file->first_error, format, arguments);
  return 1;
}

vi_status vi_report_tiff_error(vi_context *cx, const vi_tiff_file *file) {
  return VI_INPUT_ERROR(cx, "the image is damaged or cut short%s%s", *file->first_error ? ": " : "",
                        file->first_error);
}

vi_status vi_open_tiff(vi_context *cx, const vi_source *source, uint64_t directory_offset,
                       vi_tiff_file *file) {
  TIFFOpenOptions *options = TIFFOpenOptionsAlloc();
  if (!options)
    return vi_check_allocation(cx, nullptr);
  TIFFOpenOptionsSetErrorHandlerExtR(options, record_message, file);
  TIFFOpenOptionsSetWarningHandlerExtR(options, record_message, nullptr);
  file->source = source;
  /* c: do not split large strips. h: read only the header. */
  file->tiff = TIFFClientOpenExt("TIFF", directory_offset ? "rch" : "rc", file, read_bytes, reject_write,
                                 seek_position, ignore_close, get_size, nullptr, nullptr, options);
  TIFFOpenOptionsFree(options);
  if (!file->tiff || (directory_offset && !TIFFSetSubDirectory(file->tiff, directory_offset)))
    return vi_report_tiff_error(cx, file);
  return VI_OK;
}

void vi_close_tiff(const vi_tiff_file *file) {
  if (file->tiff)
    TIFFClose(file->tiff);
}

/* A directory is a count and then entries: tag, type, length, and the values or their offset. */
vi_raw_array vi_find_tiff_tag(const vi_tiff_file *file, uint16_t tag) {
  const vi_source *source = file->source;
  const bool is_swapped = TIFFIsByteSwapped(file->tiff);
  const vi_scalar_type short_type = {'u', 2, is_swapped};
  const vi_scalar_type offset_type = {'u', TIFFIsBigTIFF(file->tiff) ? 8 : 4, is_swapped};
  const vi_scalar_type count_type = TIFFIsBigTIFF(file->tiff) ? offset_type : short_type;
  const char *directory = source->bytes + TIFFCurrentDirOffset(file->tiff);
  const size_t entry_count = (size_t)vi_decode_scalar(count_type, directory);
  for (size_t k = 0; k < entry_count; k++) {
    const char *entry = directory + count_type.size + k * (4 + 2 * offset_type.size);
    if (vi_decode_scalar(short_type, entry) != tag)
      continue;
    const int item_size = TIFFDataWidth((TIFFDataType)vi_decode_scalar(short_type, entry + 2));
    const double length = vi_decode_scalar(offset_type, entry + 4);
    const char *field = entry + 4 + offset_type.size;
    const bool is_inline = length * item_size <= (double)offset_type.size;
    const double offset = is_inline ? (double)(field - source->bytes) : vi_decode_scalar(offset_type, field);
    if (item_size > 0 && offset + length * item_size <= (double)source->size)
      return vi_make_raw_vector((vi_scalar_type){'u', (size_t)item_size, is_swapped},
                                source->bytes + (size_t)offset, (size_t)length);
  }
  return vi_make_raw_vector(short_type, "", 0);
}

static size_t get_short_tag(TIFF *tiff, uint32_t tag, uint16_t default_value) {
  uint16_t value = default_value;
  TIFFGetField(tiff, tag, &value);
  return value;
}

static size_t get_long_tag(TIFF *tiff, uint32_t tag, size_t default_value) {
  uint32_t value;
  return TIFFGetField(tiff, tag, &value) ? value : default_value;
}

static vi_status describe_samples(vi_context *cx, TIFF *tiff, vi_tiff_page *page) {
  const size_t photometric = get_short_tag(tiff, TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK);
  const size_t format = get_short_tag(tiff, TIFFTAG_SAMPLEFORMAT, SAMPLEFORMAT_UINT);
  const size_t bit_count = get_short_tag(tiff, TIFFTAG_BITSPERSAMPLE, 1);
  if (photometric > PHOTOMETRIC_MASK)
    return VI_INPUT_ERROR(
        cx, "the image is in colour (photometric interpretation %zu); save it as greyscale or RGB",
        photometric);
  const bool is_whole_word = bit_count == 16 || bit_count == 32 || bit_count == 64;
  const bool is_valid =
      (format == SAMPLEFORMAT_UINT && (is_whole_word || (bit_count > 0 && bit_count < 16))) ||
      (format == SAMPLEFORMAT_INT && (is_whole_word || bit_count == 8)) ||
      (format == SAMPLEFORMAT_IEEEFP && is_whole_word);
  if (!is_valid)
    return VI_INPUT_ERROR(
        cx, "its samples have %zu bits in sample format %zu; save real ones of 8, 16, 32 or 64 bits",
        bit_count, format);
  page->type = (vi_scalar_type){.kind = " uif"[format], .size = (bit_count + 7) / 8};
  page->bit_count = bit_count;
  page->sample_count = get_short_tag(tiff, TIFFTAG_SAMPLESPERPIXEL, 1);
  page->is_rgb = photometric == PHOTOMETRIC_RGB;
  uint16_t extra_count = 0;
  const uint16_t *extra_types = nullptr;
  TIFFGetField(tiff, TIFFTAG_EXTRASAMPLES, &extra_count, &extra_types);
  for (size_t k = extra_count; k-- > 0;)
    if (extra_types[k] != EXTRASAMPLE_UNSPECIFIED && extra_count < page->sample_count)
      page->alpha_number = page->sample_count - extra_count + k + 1;
  return VI_OK;
}

vi_status vi_describe_tiff_page(vi_context *cx, const vi_tiff_file *file, vi_tiff_page *page) {
  TIFF *tiff = file->tiff;
  const size_t height = get_long_tag(tiff, TIFFTAG_IMAGELENGTH, 0);
  const size_t width = get_long_tag(tiff, TIFFTAG_IMAGEWIDTH, 0);
  *page = (vi_tiff_page){
      .source = file->source,
      .directory_offset = TIFFCurrentDirOffset(tiff),
      .shape = {get_long_tag(tiff, TIFFTAG_IMAGEDEPTH, 1), height, width},
      .is_planar = get_short_tag(tiff, TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG) == PLANARCONFIG_SEPARATE,
      .is_tiled = TIFFIsTiled(tiff),
      .is_raw = get_short_tag(tiff, TIFFTAG_COMPRESSION, COMPRESSION_NONE) == COMPRESSION_NONE &&
                get_short_tag(tiff, TIFFTAG_FILLORDER, FILLORDER_MSB2LSB) == FILLORDER_MSB2LSB,
      .segment_shape = {1, vi_min(get_long_tag(tiff, TIFFTAG_ROWSPERSTRIP, height), height), width}};
  if (page->is_tiled) {
    page->segment_shape[0] = get_long_tag(tiff, TIFFTAG_TILEDEPTH, 1);
    page->segment_shape[1] = get_long_tag(tiff, TIFFTAG_TILELENGTH, 0);
    page->segment_shape[2] = get_long_tag(tiff, TIFFTAG_TILEWIDTH, 0);
  }
  VI_TRY(describe_samples(cx, tiff, page));
  double segment_size = (double)page->sample_count;
  for (size_t axis = 0; axis < 3; axis++) {
    if (page->shape[axis] == 0 || page->segment_shape[axis] == 0)
      return VI_INPUT_ERROR(cx, "the image is damaged: it, or a strip or tile of it, has an extent of 0");
    segment_size *= (double)page->segment_shape[axis];
  }
  return vi_require_memory(cx, segment_size, "one strip or tile of the image");
}

typedef struct {
  const vi_tiff_page *page;
  size_t channel;
  size_t grid[3]; /* the number of segments along each axis */
  size_t task_count;
  double *out;
} channel_decoder;

/* One segment, clipped to the image. */
typedef struct {
  size_t index;
  size_t shape[3];
  size_t row_size, size; /* in bytes, as stored after decompression */
  double *out;           /* its first pixel */
} segment;

static segment locate_segment(const channel_decoder *decoder, size_t number) {
  const vi_tiff_page *page = decoder->page;
  const size_t *grid = decoder->grid;
  const size_t position[] = {number / grid[2] / grid[1], number / grid[2] % grid[1], number % grid[2]};
  segment located = {.index =
                         number + (page->is_planar ? decoder->channel : 0) * grid[0] * grid[1] * grid[2]};
  size_t first_pixel = 0;
  for (size_t axis = 0; axis < 3; axis++) {
    const size_t start = position[axis] * page->segment_shape[axis];
    located.shape[axis] = vi_min(page->segment_shape[axis], page->shape[axis] - start);
    first_pixel = first_pixel * page->shape[axis] + start;
  }
  const size_t samples_per_row = page->segment_shape[2] * (page->is_planar ? 1 : page->sample_count);
  located.row_size = (samples_per_row * page->bit_count + 7) / 8;
  located.size = located.row_size *
                 (page->is_tiled ? page->segment_shape[0] * page->segment_shape[1] : located.shape[1]);
  located.out = decoder->out + first_pixel;
  return located;
}

/* libtiff ignores ImageDepth when it counts strips, and drops the offsets of all but the first slice's. */
static void find_segment_bytes(const vi_tiff_file *file, const vi_tiff_page *page, size_t index,
                               double range[2]) {
  if (page->is_tiled || page->shape[0] == 1) {
    range[0] = (double)TIFFGetStrileOffset(file->tiff, (uint32_t)index);
    range[1] = (double)TIFFGetStrileByteCount(file->tiff, (uint32_t)index);
    return;
  }
  for (size_t k = 0; k < 2; k++) {
    const vi_raw_array list = vi_find_tiff_tag(file, k ? TIFFTAG_STRIPBYTECOUNTS : TIFFTAG_STRIPOFFSETS);
    range[k] = index < list.shape[0] ? vi_decode_scalar(list.type, list.real + index * list.type.size) : 1e30;
  }
}

/* Samples that are not whole bytes are packed with the most significant bit first. */
static void unpack_bits(const unsigned char *row, size_t bit_count, size_t first, size_t step, size_t count,
                        double *out) {
  for (size_t i = 0; i < count; i++) {
    const size_t first_bit = (first + i * step) * bit_count;
    const size_t end_bit = first_bit + bit_count;
    uint32_t window = 0;
    for (size_t byte = first_bit / 8; byte < (end_bit + 7) / 8; byte++)
      window = window << 8 | row[byte];
    out[i] = window >> (-end_bit % 8) & ((1U << bit_count) - 1);
  }
}

/* `bytes` is nullptr for a segment that the file omits. */
static void convert_segment(const channel_decoder *decoder, const segment *located, vi_scalar_type type,
                            const char *bytes) {
  const vi_tiff_page *page = decoder->page;
  const size_t first_sample = page->is_planar ? 0 : decoder->channel;
  const size_t step = page->is_planar ? 1 : page->sample_count;
  if (bytes && !page->is_tiled && page->bit_count % 8 == 0) {
    const vi_raw_array strip = {.type = type,
                                .real = bytes + first_sample * type.size,
                                .rank = 1,
                                .shape = {located->shape[1] * located->shape[2]},
                                .strides = {step * type.size}};
    vi_decode_raw_array(&strip, located->out);
    return;
  }
  for (size_t z = 0; z < located->shape[0]; z++)
    for (size_t y = 0; y < located->shape[1]; y++) {
      const size_t offset = (z * page->segment_shape[1] + y) * located->row_size;
      double *out = located->out + (z * page->shape[1] + y) * page->shape[2];
      if (!bytes)
        vi_fill_matrix(vi_as_column(out, located->shape[2]), page->empty_value);
      else if (page->bit_count % 8)
        unpack_bits((const unsigned char *)bytes + offset, page->bit_count, first_sample, step,
                    located->shape[2], out);
      else
        vi_decode_scalars(type, bytes + offset + first_sample * type.size, step * type.size,
                          located->shape[2], out);
    }
}

static vi_status decode_segment(vi_context *cx, const channel_decoder *decoder, const vi_tiff_file *file,
                                const segment *located, char *buffer) {
  const vi_tiff_page *page = decoder->page;
  vi_scalar_type type = page->type;
  double range[2];
  find_segment_bytes(file, page, located->index, range);
  if (range[0] == 0 && range[1] == 0) {
    convert_segment(decoder, located, type, nullptr);
    return VI_OK;
  }
  const double offset = range[0] + (double)page->data_shift;
  if (offset == 0 || offset + (page->is_raw ? (double)located->size : range[1]) > (double)page->source->size)
    return VI_INPUT_ERROR(cx, "the image is damaged or cut short in strip or tile %zu", located->index + 1);
  char *stored = page->source->bytes + (size_t)offset;
  const size_t libtiff_index = page->is_tiled ? located->index : located->index % decoder->grid[1];
  if (page->is_raw)
    type.is_swapped = TIFFIsByteSwapped(file->tiff) && type.size > 1;
  else if (!TIFFReadFromUserBuffer(file->tiff, (uint32_t)libtiff_index, stored, (tmsize_t)range[1], buffer,
                                   (tmsize_t)located->size) ||
           *file->first_error)
    return vi_report_tiff_error(cx, file);
  convert_segment(decoder, located, type, page->is_raw ? stored : buffer);
  return VI_OK;
}

static vi_status decode_segments(vi_context *cx, void *state, size_t task) {
  const channel_decoder *decoder = state;
  const size_t segment_count = decoder->grid[0] * decoder->grid[1] * decoder->grid[2];
  VI_SCRATCH(scratch);
  VI_TIFF_FILE(file);
  VI_TRY(vi_open_tiff(cx, decoder->page->source, decoder->page->directory_offset, &file));
  char *buffer = vi_allocate_zeros(&scratch, decoder->page->is_raw ? 0 : locate_segment(decoder, 0).size, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const size_t end = segment_count * (task + 1) / decoder->task_count;
  for (size_t number = segment_count * task / decoder->task_count; number < end; number++) {
    const segment located = locate_segment(decoder, number);
    VI_TRY(decode_segment(cx, decoder, &file, &located, buffer));
  }
  return VI_OK;
}

vi_status vi_read_tiff_channel(vi_context *cx, const void *image, size_t channel, double *out) {
  const vi_tiff_page *page = image;
  channel_decoder decoder = {.page = page, .channel = channel, .task_count = 1, .out = out};
  size_t segment_count = 1;
  for (size_t axis = 0; axis < 3; axis++) {
    decoder.grid[axis] = (page->shape[axis] + page->segment_shape[axis] - 1) / page->segment_shape[axis];
    segment_count *= decoder.grid[axis];
  }
  if (page->shape[0] * page->shape[1] * page->shape[2] >= MIN_PARALLEL_PIXELS && !omp_in_parallel())
    decoder.task_count = vi_min(segment_count, (size_t)omp_get_max_threads());
  return vi_run_parallel_tasks(cx, decoder.task_count, decode_segments, &decoder);
}
