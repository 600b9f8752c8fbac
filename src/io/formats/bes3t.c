#include "io/formats/bes3t.h"

#include "base/text.h"
#include "io/decode.h"
#include "io/formats/raw_array.h"
#include "io/records.h"
#include <ctype.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

typedef struct {
  char text[64];
} descriptor_value;

/* The value of a line such as XUNI 'ns', without its quotes; "" if the key is absent. */
static descriptor_value get_value(const char *descriptor, const char *key) {
  descriptor_value value = {};
  const size_t key_length = strlen(key);
  while (*descriptor) {
    const vi_span line = vi_take_line(&descriptor);
    if (strncmp(line.start, key, key_length) != 0 || !isblank((unsigned char)line.start[key_length]))
      continue;
    const char *start = line.start + key_length + strspn(line.start + key_length, " \t'");
    size_t length = vi_min(strcspn(start, "'\r\n"), sizeof value.text - 1);
    while (length > 0 && isblank((unsigned char)start[length - 1]))
      length--;
    memcpy(value.text, start, length);
    break;
  }
  return value;
}

static vi_status get_choice(vi_context *cx, const char *descriptor, const char *key, const char *choices,
                            int *index) {
  const descriptor_value value = get_value(descriptor, key);
  *index = vi_find_choice(choices, value.text);
  if (*index < 0)
    return VI_INPUT_ERROR(cx, "the descriptor's %s is '%s', but it must be one of %s", key, value.text,
                          choices);
  return VI_OK;
}

static vi_status get_scalar_type(vi_context *cx, const char *descriptor, const char *key,
                                 vi_scalar_type *type) {
  static const vi_scalar_type TYPES[] = {{'i', 1}, {'i', 2}, {'i', 4}, {'f', 4}, {'f', 8}};
  int format, byte_order;
  VI_TRY(get_choice(cx, descriptor, key, "C|S|I|F|D", &format));
  VI_TRY(get_choice(cx, descriptor, "BSEQ", "BIG|LIT", &byte_order));
  *type = TYPES[format];
  type->is_swapped = (byte_order == 0) == VI_IS_LITTLE_ENDIAN;
  return VI_OK;
}

/* An absent axis has one point. */
static vi_status get_point_count(vi_context *cx, const char *descriptor, const char *key, size_t *count) {
  const descriptor_value value = get_value(descriptor, key);
  *count = 1;
  if ((*value.text || *key == 'X') && !vi_parse_count(value.text, count))
    return VI_INPUT_ERROR(cx, "the descriptor's %s is '%s', but it must be a number of points", key,
                          value.text);
  return VI_OK;
}

static vi_status fill_axis(vi_context *cx, const char *descriptor, vi_source axis, size_t count,
                           double *coordinates) {
  int is_irregular;
  VI_TRY(get_choice(cx, descriptor, "XTYP", "IDX|IGD", &is_irregular));
  if (is_irregular) {
    vi_scalar_type type;
    VI_TRY(get_scalar_type(cx, descriptor, "XFMT", &type));
    if (axis.size != count * type.size)
      return VI_INPUT_ERROR(cx, "the .XGF file has %zu bytes, but the descriptor declares %zu", axis.size,
                            count * type.size);
    vi_decode_scalars(type, axis.bytes, type.size, count, coordinates);
    return VI_OK;
  }
  const descriptor_value minimum_text = get_value(descriptor, "XMIN");
  const descriptor_value width_text = get_value(descriptor, "XWID");
  double minimum, width;
  if (!vi_parse_number(minimum_text.text, &minimum) || !vi_parse_number(width_text.text, &width))
    return VI_INPUT_ERROR(cx, "the descriptor's XMIN and XWID must be numbers");
  for (size_t i = 0; i < count; i++)
    coordinates[i] = minimum + width * (double)i / (double)vi_max(count - 1, 1);
  return VI_OK;
}

static vi_status name_columns(vi_context *cx, vi_pool *pool, const char *descriptor, size_t trace_count,
                              vi_table *table) {
  const descriptor_value name = get_value(descriptor, "XNAM"), unit = get_value(descriptor, "XUNI");
  char **names = VI_NEW(pool, char *, table->values.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  names[0] = vi_format_string(pool, *unit.text ? "%s (%s)" : "%s", *name.text ? name.text : "x", unit.text);
  for (size_t j = 1; j < table->values.cols; j++)
    names[j] = trace_count > 1 ? vi_format_string(pool, "trace%zu", j)
                               : vi_format_string(pool, j == 1 ? "Real" : "Imaginary");
  table->names[0] = names;
  return vi_check_allocation(cx, pool);
}

/* One complex trace becomes two real columns, and several become a complex column each. */
vi_status vi_parse_bes3t(vi_context *cx, vi_pool *pool, const char *descriptor, vi_source data,
                         vi_source axis, vi_table *table) {
  size_t row_count, y_count, z_count;
  vi_scalar_type type;
  int is_complex;
  VI_TRY(get_choice(cx, descriptor, "IKKF", "REAL|CPLX", &is_complex));
  VI_TRY(get_scalar_type(cx, descriptor, "IRFMT", &type));
  VI_TRY(get_point_count(cx, descriptor, "XPTS", &row_count));
  VI_TRY(get_point_count(cx, descriptor, "YPTS", &y_count));
  VI_TRY(get_point_count(cx, descriptor, "ZPTS", &z_count));
  const size_t trace_count = y_count * z_count, item_size = type.size * (is_complex ? 2 : 1);
  const double expected_size = (double)row_count * (double)trace_count * (double)item_size;
  if (expected_size != (double)data.size)
    return VI_INPUT_ERROR(cx, "the .DTA file has %zu bytes, but the descriptor declares %.0f", data.size,
                          expected_size);
  const bool has_imaginary_column = is_complex && trace_count == 1;
  table->values = vi_allocate_matrix(pool, row_count, 1 + trace_count + has_imaginary_column);
  if (is_complex && !has_imaginary_column)
    table->imaginary = vi_allocate_zero_matrix(pool, row_count, 1 + trace_count);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(fill_axis(cx, descriptor, axis, row_count, table->values.values));
  vi_decode_scalars(type, data.bytes, item_size, row_count * trace_count, vi_get_column(table->values, 1));
  if (is_complex)
    vi_decode_scalars(type, data.bytes + type.size, item_size, row_count * trace_count,
                      has_imaginary_column ? vi_get_column(table->values, 2)
                                           : vi_get_column(table->imaginary, 1));
  return name_columns(cx, pool, descriptor, trace_count, table);
}

/* Replaces the path's suffix by `suffix`, in lower case if the path's own is. */
static void replace_suffix(const char *path, const char *suffix, char result[static PATH_MAX]) {
  const char *dot = strrchr(path, '.');
  const size_t stem_length = dot ? (size_t)(dot - path) : strlen(path);
  *result = '\0';
  vi_append_formatted(result, PATH_MAX, "%.*s.", (int)stem_length, path);
  for (const char *c = suffix; *c; c++)
    vi_append_formatted(result, PATH_MAX, "%c", dot && islower((unsigned char)dot[1]) ? tolower(*c) : *c);
}

static bool is_descriptor(vi_source source) { return strncmp(source.bytes, "#DESC", strlen("#DESC")) == 0; }

bool vi_is_bes3t(vi_source source, const char *path) {
  if (!vi_equals_ignoring_case(strrchr(path, '.'), ".DTA"))
    return is_descriptor(source);
  char descriptor_path[PATH_MAX];
  replace_suffix(path, "DSC", descriptor_path);
  return access(descriptor_path, F_OK) == 0;
}

static vi_status read_sibling(vi_context *cx, vi_pool *pool, const char *suffix, vi_source *source,
                              vi_table *table) {
  char path[PATH_MAX];
  replace_suffix(table->path, suffix, path);
  *source = (vi_source){.owner = source->owner, .hints = source->hints};
  return vi_read_companion_file(cx, pool, path, source, table);
}

vi_status vi_read_bes3t(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  vi_source descriptor = source, data = source, axis = source;
  if (is_descriptor(source))
    VI_TRY(read_sibling(cx, pool, "DTA", &data, table));
  else
    VI_TRY(read_sibling(cx, pool, "DSC", &descriptor, table));
  VI_TRY(vi_decode_text(cx, &descriptor));
  const descriptor_value axis_type = get_value(descriptor.bytes, "XTYP");
  if (vi_equals_ignoring_case(axis_type.text, "IGD"))
    VI_TRY(read_sibling(cx, pool, "XGF", &axis, table));
  return vi_parse_bes3t(cx, pool, descriptor.bytes, data, axis, table);
}
