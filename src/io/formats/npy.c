/* NumPy's .npy: a header that is a Python dictionary literal, followed by the array's memory. */
#include "io/formats/raw_array.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

static const char *find_value(const char *header, const char *key) {
  const char *found = strstr(header, key);
  const char *colon = found ? strchr(found, ':') : nullptr;
  return colon ? colon + 1 + strspn(colon + 1, " ") : "";
}

/* `descriptor` is a quoted dtype string, such as '<f8'. A complex type gives the type of its parts. */
static vi_status parse_dtype(vi_context *cx, const char *descriptor, vi_scalar_type *type, bool *is_complex) {
  if (strlen(descriptor) < 4 || descriptor[0] != '\'')
    return VI_INPUT_ERROR(
        cx, "it holds a structured array, or its header is damaged; save a plain array of numbers");
  const size_t size = strtoul(descriptor + 3, nullptr, 10);
  *is_complex = descriptor[2] == 'c' && (size == 8 || size == 16);
  *type = (vi_scalar_type){.kind = (char)(*is_complex ? 'f' : descriptor[2]),
                           .size = *is_complex ? size / 2 : size,
                           .is_swapped = descriptor[1] == (VI_IS_LITTLE_ENDIAN ? '>' : '<')};
  const bool has_valid_size =
      type->size == 2 || type->size == 4 || type->size == 8 || (type->size == 1 && type->kind != 'f');
  if (!strchr("fiub", type->kind) || !has_valid_size)
    return VI_INPUT_ERROR(cx, "it holds data of type %.*s; save integers, or floats of up to 64 bits",
                          (int)strcspn(descriptor + 1, "'") + 2, descriptor);
  return VI_OK;
}

static vi_status parse_shape(vi_context *cx, const char *tuple, vi_raw_array *array) {
  if (*tuple != '(')
    return VI_INPUT_ERROR(cx, "its header is damaged: it gives no shape");
  for (const char *cursor = tuple + 1; *cursor != ')'; cursor += strspn(cursor, ",L ")) {
    char *end;
    const size_t extent = strtoul(cursor, &end, 10);
    if (end == cursor || extent > INT_MAX)
      return VI_INPUT_ERROR(cx, "its header is damaged: the shape cannot be read");
    if (array->rank == VI_MAX_AXES)
      return VI_INPUT_ERROR(cx, "the array has more than three dimensions");
    array->shape[array->rank++] = extent;
    cursor = end;
  }
  return VI_OK;
}

vi_status vi_parse_npy(vi_context *cx, const char *bytes, size_t size, vi_raw_array *array) {
  VI_SCRATCH(scratch);
  /* The magic string and the version precede the header's length, which has 4 bytes from version 2 on. */
  const vi_scalar_type length_type = {'u', size >= 12 && bytes[6] > 1 ? 4 : 2, !VI_IS_LITTLE_ENDIAN};
  const size_t header_offset = 8 + length_type.size;
  const size_t header_length = size < header_offset ? 0 : (size_t)vi_decode_scalar(length_type, bytes + 8);
  const size_t data_offset = header_offset + header_length;
  if (header_length == 0 || data_offset > size)
    return VI_INPUT_ERROR(cx, "the file ends inside its header");
  const char *header =
      vi_format_string(&scratch, "%.*s", (int)vi_min(header_length, 1 << 16), bytes + header_offset);
  VI_TRY(vi_check_allocation(cx, &scratch));
  bool is_complex;
  *array = (vi_raw_array){.real = bytes + data_offset};
  VI_TRY(parse_dtype(cx, find_value(header, "'descr'"), &array->type, &is_complex));
  VI_TRY(parse_shape(cx, find_value(header, "'shape'"), array));
  const bool is_column_major = *find_value(header, "'fortran_order'") == 'T';
  const size_t item_size = array->type.size * (is_complex ? 2 : 1);
  const double expected_size = vi_set_contiguous_strides(array, item_size, is_column_major);
  if (expected_size > (double)(size - data_offset))
    return VI_INPUT_ERROR(cx, "the file is cut short: its header declares %.0f bytes of data, and %zu follow",
                          expected_size, size - data_offset);
  array->imaginary = is_complex ? array->real + array->type.size : nullptr;
  return VI_OK;
}

vi_status vi_read_npy(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  vi_raw_array array;
  VI_TRY(vi_parse_npy(cx, source.bytes, source.size, &array));
  table->is_raw_image = array.type.kind == 'u';
  return vi_convert_raw_array(cx, pool, &array, source.is_mapped ? nullptr : source.owner, table);
}
