#include "io/json_build.h"

#include "base/decimal.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

static constexpr int FORMAT_VERSION = 1;

json_t *vi_build_json_number(double value) { return isfinite(value) ? json_real(value) : json_null(); }

/* JSON requires UTF-8. In other text, each byte outside ASCII becomes '?'. */
json_t *vi_build_json_string(const char *bytes) {
  json_t *string = json_string(bytes);
  char *ascii = string ? nullptr : strdup(bytes);
  for (char *cursor = ascii; cursor && *cursor; cursor++)
    *cursor = (char)(*cursor & 0x80 ? '?' : *cursor);
  string = ascii ? json_string(ascii) : string;
  free(ascii);
  return string;
}

static json_t *release_on_failure(json_t *container, int error_code) {
  if (error_code)
    json_decref(container);
  return error_code ? nullptr : container;
}

json_t *vi_append_json_item(json_t *list, json_t *item) {
  return release_on_failure(list, json_array_append_new(list, item));
}

json_t *vi_set_json_member(json_t *object, const char *key, json_t *value) {
  json_t *name = vi_build_json_string(key);
  object = release_on_failure(object, json_object_set_new(object, json_string_value(name), value));
  json_decref(name);
  return object;
}

json_t *vi_build_json_strings(const char *const *items, size_t count) {
  json_t *list = json_array();
  for (size_t k = 0; k < count; k++)
    list = vi_append_json_item(list, vi_build_json_string(items[k]));
  return list;
}

/* A JSON node for each of millions of numbers would be slow. So an array of numbers is stored as a string
 * that holds this reference. Its first byte is NUL, which distinguishes it from text. */
typedef struct {
  size_t zero, count;
  const double *values;
} number_array_reference;

json_t *vi_build_json_numbers(const double *values, size_t count) {
  return json_stringn_nocheck((const char *)&(number_array_reference){0, count, values},
                              sizeof(number_array_reference));
}

static void write_numbers(const char *bytes, FILE *stream) {
  number_array_reference list;
  memcpy(&list, bytes, sizeof list);
  for (size_t k = 0; k < list.count; k++) {
    char text[VI_MAX_DECIMAL_LENGTH + 8] = ", null";
    char *end = text + strlen(", null");
    if (isfinite(list.values[k])) {
      end = vi_format_decimal(text + strlen(", "), list.values[k]);
      *end = '\0';
      end = strpbrk(text, ".e") ? end : stpcpy(end, ".0");
    }
    const char *start = k == 0 ? text + strlen(", ") : text;
    fwrite_unlocked(start, 1, (size_t)(end - start), stream);
  }
}

/* Returns false if allocation failed. vi_flush_stream reports the stream's errors. */
static bool write_node(json_t *node, FILE *stream) {
  const bool is_number_array = json_string_length(node) > 0 && *json_string_value(node) == '\0';
  bool succeeded = node;
  if (!is_number_array && !json_is_array(node) && !json_is_object(node))
    return succeeded && (json_dumpf(node, stream, JSON_ENCODE_ANY) == 0 || ferror(stream));
  fputc(json_is_object(node) ? '{' : '[', stream);
  if (is_number_array)
    write_numbers(json_string_value(node), stream);
  for (size_t k = 0; k < json_array_size(node); k++) {
    fputs(k ? ", " : "", stream);
    succeeded = succeeded && write_node(json_array_get(node, k), stream);
  }
  for (void *cursor = json_object_iter(node); cursor; cursor = json_object_iter_next(node, cursor)) {
    json_t *key = json_string(json_object_iter_key(cursor));
    fputs(cursor == json_object_iter(node) ? "" : ", ", stream);
    succeeded = succeeded && write_node(key, stream);
    fputs(": ", stream);
    succeeded = succeeded && write_node(json_object_iter_value(cursor), stream);
    json_decref(key);
  }
  fputc(json_is_object(node) ? '}' : ']', stream);
  return succeeded;
}

/* Appends the table's file and its companions. */
static json_t *append_input(json_t *inputs, const char *role, const vi_table *table) {
  for (; table && *table->sha256; table = table->companion)
    inputs = vi_append_json_item(inputs, json_pack("{ss so sI ss}", "role", role, "path",
                                                   vi_build_json_string(table->path), "bytes",
                                                   (json_int_t)table->file_size, "sha256", table->sha256));
  return inputs;
}

/* With several data files an object lists only its own, and only the first has the command. The file's size
 * would otherwise be quadratic in their number. */
static json_t *add_provenance(json_t *object, const vi_output *output, size_t index) {
  const vi_job *job = output->job;
  const bool has_several_files = job->file_count > 1;
  json_t *command = json_array(), *inputs = json_array();
  const char *const *argument = has_several_files && index > 0 ? nullptr : output->command;
  for (; argument && *argument; argument++)
    command = vi_append_json_item(command, vi_build_json_string(*argument));
  if (has_several_files)
    inputs = append_input(inputs, "data", vi_get_set_part(job, output->reports->set + index)->table);
  for (const vi_input *input = job->inputs; input; input = input->next)
    if (!has_several_files || strcmp(input->role, "data") != 0)
      inputs = append_input(inputs, input->role, &input->table);
  object = vi_set_json_member(object, "version", json_string(vi_version()));
  object = vi_set_json_member(object, "command", command);
  return vi_set_json_member(object, "inputs", inputs);
}

/* A list is written one object at a time. */
vi_status vi_write_json_objects(vi_context *cx, const vi_output *output, vi_json_builder *describe,
                                size_t count, bool is_list, FILE *stream) {
  for (size_t index = 0; index < count; index++) {
    json_t *object = json_pack("{si}", "format", FORMAT_VERSION);
    object = release_on_failure(object, json_object_update_new(object, describe(output, index)));
    object = output->file ? add_provenance(object, output, index) : object;
    if (is_list)
      fputs(index == 0 ? "[" : ",\n", stream);
    const bool succeeded = write_node(object, stream);
    json_decref(object);
    if (!succeeded)
      return VI_FAIL(cx, VI_ERROR_MEMORY, "out of memory while writing JSON");
  }
  fputs(is_list ? "]\n" : "\n", stream);
  return VI_OK;
}
