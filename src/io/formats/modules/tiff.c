/* TIFF, with the sample values as stored. A stack of pages, or a page with a depth, is a 3-D array. */
#include "io/formats/channels.h"
#include "io/formats/modules/tiff_page.h"
#include "io/formats/modules/tiff_stack.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

static constexpr uint16_t GDAL_NODATA_TAG = 42113;
/* Writers round the largest float, a common no-data value, to as few as six digits. */
static constexpr double NEAR_LARGEST_FLOAT = 3.4028e38;

typedef struct {
  const vi_source *source;
  const char *path;
  uint64_t *page_offsets; /* of the directories of the full-size images */
  size_t page_count;
  uint64_t mask_offset; /* of a full-size transparency mask; or 0 */
  double no_data;       /* NaN if there is none */
  vi_stack stack;
  vi_plane_selection selection;
  vi_tiff_page first_page; /* of the selection */
  size_t pixel_count;      /* in one page */
  size_t kept_count;       /* of the samples of a pixel */
  double *out;
} tiff_reader;

/* Thumbnails and the reduced levels of a pyramid are skipped. */
static vi_status list_pages(vi_context *cx, vi_pool *scratch, tiff_reader *reader) {
  VI_TIFF_FILE(file);
  VI_TRY(vi_open_tiff(cx, reader->source, 0, &file));
  do {
    uint32_t type = 0;
    TIFFGetField(file.tiff, TIFFTAG_SUBFILETYPE, &type);
    if (type & FILETYPE_REDUCEDIMAGE)
      continue;
    if (type & FILETYPE_MASK) {
      reader->mask_offset = TIFFCurrentDirOffset(file.tiff);
      continue;
    }
    reader->page_offsets =
        vi_reserve_capacity(scratch, reader->page_offsets, reader->page_count + 1, sizeof(uint64_t));
    VI_TRY(vi_check_allocation(cx, scratch));
    reader->page_offsets[reader->page_count++] = TIFFCurrentDirOffset(file.tiff);
  } while (TIFFReadDirectory(file.tiff));
  if (*file.first_error)
    return vi_report_tiff_error(cx, &file);
  return reader->page_count > 0 ? VI_OK : VI_INPUT_ERROR(cx, "it holds only thumbnails and masks");
}

static const char *copy_text_tag(vi_pool *pool, const vi_tiff_file *file, uint16_t tag) {
  const vi_raw_array text = vi_find_tiff_tag(file, tag);
  return vi_format_string(pool, "%.*s", (int)vi_min(text.shape[0], INT32_MAX - 1), text.real);
}

static size_t count_pixels(const vi_tiff_page *page) {
  return page->shape[0] * page->shape[1] * page->shape[2];
}

static size_t get_raw_size(const vi_tiff_page *page) {
  return count_pixels(page) * page->sample_count * page->type.size;
}

/* Reads the metadata of the first page, which describe the whole file. */
static vi_status select_planes(vi_context *cx, vi_pool *scratch, tiff_reader *reader) {
  VI_TIFF_FILE(file);
  vi_tiff_page page;
  VI_TRY(vi_open_tiff(cx, reader->source, reader->page_offsets[0], &file));
  VI_TRY(vi_describe_tiff_page(cx, &file, &page));
  vi_stack_request request = {.path = reader->path,
                              .block = reader->source->block,
                              .description = copy_text_tag(scratch, &file, TIFFTAG_IMAGEDESCRIPTION),
                              .page_count = reader->page_count,
                              .is_volumetric = page.shape[0] > 1,
                              .page_item_count = count_pixels(&page) * page.sample_count};
  const char *no_data = copy_text_tag(scratch, &file, GDAL_NODATA_TAG);
  VI_TRY(vi_check_allocation(cx, scratch));
  char *end;
  const double value = strtod(no_data, &end);
  reader->no_data = end == no_data ? NAN : value;
  const size_t data_offset = TIFFGetStrileOffset(file.tiff, 0);
  if (reader->page_count == 1 && page.is_raw && !page.is_tiled && page.bit_count % 8 == 0 &&
      data_offset < reader->source->size)
    request.contiguous_capacity = (reader->source->size - data_offset) / vi_max(get_raw_size(&page), 1);
  return vi_select_planes(cx, scratch, &request, &reader->stack, &reader->selection);
}

static vi_status describe_directory(vi_context *cx, const vi_source *source, uint64_t offset,
                                    vi_tiff_page *page) {
  VI_TIFF_FILE(file);
  VI_TRY(vi_open_tiff(cx, source, offset, &file));
  return vi_describe_tiff_page(cx, &file, page);
}

/* `index` counts the selected planes. */
static vi_status describe_plane(vi_context *cx, const tiff_reader *reader, size_t index, vi_tiff_page *page) {
  const size_t plane = reader->selection.first + index * reader->selection.stride;
  const bool is_contiguous = reader->page_count == 1;
  const size_t page_number = reader->stack.page_numbers ? reader->stack.page_numbers[plane] : plane + 1;
  if (!is_contiguous && (page_number == 0 || page_number > reader->page_count))
    return VI_INPUT_ERROR(cx, "plane %zu of its OME stack is missing, or in another file", plane + 1);
  VI_TRY(describe_directory(cx, reader->source, reader->page_offsets[is_contiguous ? 0 : page_number - 1],
                            page));
  page->data_shift = is_contiguous ? plane * get_raw_size(page) : 0;
  page->empty_value = isnan(reader->no_data) ? 0 : NAN;
  return VI_OK;
}

static void mark_no_data(double no_data, vi_scalar_type type, size_t count, double *values) {
  const bool is_float = type.kind == 'f' && type.size == sizeof(float);
  if (is_float && fabs(no_data) >= NEAR_LARGEST_FLOAT) {
    const double near = copysign(NEAR_LARGEST_FLOAT, no_data);
    const double far = copysign(INFINITY, no_data);
    vi_mark_missing_values(fmin(near, far), fmax(near, far), count, values);
  } else if (!isnan(no_data)) {
    const double stored = is_float ? (float)no_data : no_data;
    vi_mark_missing_values(stored, stored, count, values);
  }
}

static vi_channels describe_channels(const tiff_reader *reader, const vi_tiff_page *page) {
  return (vi_channels){.read_channel = vi_read_tiff_channel,
                       .image = page,
                       .path = reader->path,
                       .pixel_count = reader->pixel_count,
                       .channel_count = page->sample_count,
                       .is_rgb = page->is_rgb,
                       .alpha_number = page->alpha_number,
                       .selected_number = reader->selection.sample_number};
}

static vi_status read_plane(vi_context *cx, void *state, size_t index) {
  const tiff_reader *reader = state;
  const vi_tiff_page *first = &reader->first_page;
  vi_tiff_page page;
  VI_TRY(describe_plane(cx, reader, index, &page));
  if (memcmp(page.shape, first->shape, sizeof page.shape) != 0 || page.sample_count != first->sample_count ||
      page.type.kind != first->type.kind || page.bit_count != first->bit_count)
    return VI_INPUT_ERROR(cx, "page %zu differs from the first in size or type; choose one, as in %s:z=1",
                          index + 1, reader->path);
  double *out = reader->out + index * reader->pixel_count;
  const vi_channels channels = describe_channels(reader, &page);
  VI_TRY(vi_interleave_channels(cx, &channels, reader->kept_count, out));
  mark_no_data(reader->no_data, page.type, reader->pixel_count * reader->kept_count, out);
  return VI_OK;
}

/* GDAL may mark an image's missing pixels with zeros in a second page. */
static vi_status apply_mask_page(vi_context *cx, const tiff_reader *reader) {
  VI_SCRATCH(scratch);
  vi_tiff_page mask;
  VI_TRY(describe_directory(cx, reader->source, reader->mask_offset, &mask));
  if (memcmp(mask.shape, reader->first_page.shape, sizeof mask.shape) != 0)
    return VI_OK;
  double *opacity = vi_allocate_doubles(&scratch, reader->pixel_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_read_tiff_channel(cx, &mask, 0, opacity));
  for (size_t i = 0; i < reader->pixel_count * reader->kept_count; i++)
    reader->out[i] = opacity[i / reader->kept_count] == 0 ? NAN : reader->out[i];
  return VI_OK;
}

vi_status vi_read_module_format(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  VI_SCRATCH(scratch);
  tiff_reader reader = {.source = &source, .path = table->path};
  VI_TRY(list_pages(cx, &scratch, &reader));
  VI_TRY(select_planes(cx, &scratch, &reader));
  VI_TRY(describe_plane(cx, &reader, 0, &reader.first_page));
  const size_t *shape = reader.first_page.shape;
  const size_t plane_count = reader.selection.count;
  if (shape[0] > 1 && plane_count > 1)
    return VI_INPUT_ERROR(cx, "it holds %zu volumes; choose one, as in %s:%c=1", plane_count, table->path,
                          reader.stack.axes[0].name);
  const size_t depth = shape[0] * plane_count;
  VI_TRY(vi_require_memory(cx, (double)depth * (double)shape[1] * (double)shape[2], "the image"));
  reader.pixel_count = count_pixels(&reader.first_page);
  const vi_channels channels = describe_channels(&reader, &reader.first_page);
  reader.kept_count = vi_count_kept_channels(&channels, source.hints.keep_channels && depth == 1);
  reader.out = vi_allocate_doubles(pool, plane_count * reader.pixel_count * reader.kept_count);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_run_parallel_tasks(cx, plane_count, read_plane, &reader));
  if (reader.mask_offset && reader.stack.plane_count == 1)
    VI_TRY(apply_mask_page(cx, &reader));
  const size_t extents[] = {depth, shape[1], shape[2], reader.kept_count};
  table->is_raw_image = true;
  table->axis_count = depth > 1 || reader.kept_count > 1 ? 3 : 2;
  memcpy(table->shape, depth > 1 ? extents : extents + 1, sizeof table->shape);
  table->values =
      vi_view_transpose(vi_as_matrix(reader.out, table->shape[1] * table->shape[2], table->shape[0]));
  return VI_OK;
}
