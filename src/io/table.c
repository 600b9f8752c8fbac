/* Opens a file, and passes its bytes to the reader of its format. */
#include "io/table.h"

#include "base/text.h"
#include "io/array_columns.h"
#include "io/decode.h"
#include <errno.h>
#include <limits.h>
#include <nettle/sha2.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static constexpr int INITIAL_PIPE_CAPACITY = 4096;

static bool prefix_exists(const char *name, size_t length) {
  char path[PATH_MAX] = "";
  vi_append_formatted(path, sizeof path, "%.*s", (int)length, name);
  return access(path, F_OK) == 0;
}

/* The length of the path in FILE, FILE:BLOCK or FILE:SHEET:BLOCK: the longest prefix that names a file. If
 * there is none, the last colon of the base name ends the path. */
static size_t get_path_length(const char *name) {
  const char *end = name + strlen(name);
  for (const char *colon = end; colon; colon = memrchr(name, ':', (size_t)(colon - name)))
    if (prefix_exists(name, (size_t)(colon - name)))
      return (size_t)(colon - name);
  const char *last_colon = strrchr(name, ':');
  return (size_t)((last_colon && !strchr(last_colon, '/') ? last_colon : end) - name);
}

bool vi_table_file_exists(const char *name) { return prefix_exists(name, get_path_length(name)); }

static void close_file(FILE **file) {
  if (*file && *file != stdin)
    fclose(*file);
}

/* The analyser sees neither the cleanup nor that only a short read ends the file.
 * NOLINTBEGIN(clang-analyzer-unix.Stream, clang-analyzer-security.ArrayBound) */
static vi_status read_bytes(vi_context *cx, const char *path, vi_source *source) {
  [[gnu::cleanup(close_file)]] FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
  struct stat status;
  if (!file || fstat(fileno(file), &status) != 0)
    return VI_INPUT_ERROR(cx, "%s: %s", path, strerror(errno));
  size_t capacity = S_ISREG(status.st_mode) ? (size_t)status.st_size + 1 : INITIAL_PIPE_CAPACITY;
  VI_TRY(
      vi_prefix_error(cx, vi_require_memory(cx, (double)capacity / sizeof(double), "the file"), "%s", path));
  source->bytes = vi_allocate(source->owner, capacity, 1);
  for (;; capacity *= 2) {
    source->bytes = vi_reserve_capacity(source->owner, source->bytes, capacity, 1);
    VI_TRY(vi_check_allocation(cx, source->owner));
    source->size += fread(source->bytes + source->size, 1, capacity - source->size, file);
    if (source->size < capacity)
      break;
  }
  source->bytes[source->size] = '\0';
  return ferror(file) ? VI_INPUT_ERROR(cx, "%s: %s", path, strerror(errno)) : VI_OK;
}
/* NOLINTEND(clang-analyzer-unix.Stream, clang-analyzer-security.ArrayBound) */

static void compute_checksum(vi_source source, vi_table *table) {
  struct sha256_ctx state;
  uint8_t digest[SHA256_DIGEST_SIZE];
  sha256_init(&state);
  sha256_update(&state, source.size, (const uint8_t *)source.bytes);
  sha256_digest(&state, sizeof digest, digest);
  for (size_t i = 0; i < sizeof digest; i++)
    vi_append_formatted(table->sha256, sizeof table->sha256, "%02x", digest[i]);
}

vi_status vi_read_companion_file(vi_context *cx, vi_pool *pool, const char *path, vi_source *source,
                                 vi_table *table) {
  vi_table *companion = VI_NEW(pool, vi_table, 1);
  const char *path_copy = vi_format_string(pool, "%s", path);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(read_bytes(cx, path, source));
  *companion = (vi_table){.path = path_copy, .file_size = source->size, .companion = table->companion};
  compute_checksum(*source, companion);
  table->companion = companion;
  return VI_OK;
}

static vi_matrix densify_entries(vi_pool *pool, const vi_coordinate_matrix *entries, const double *values) {
  const vi_matrix dense =
      values ? vi_allocate_zero_matrix(pool, entries->rows, entries->cols) : (vi_matrix){};
  for (size_t k = 0; dense.values && k < entries->count; k++)
    VI_AT(dense, entries->row[k], entries->column[k]) += values[k];
  return dense;
}

static vi_status complete_shape(vi_context *cx, vi_pool *pool, vi_read_hints hints, vi_table *table) {
  if (table->entries.row && hints.keep_sparse && !table->entries.is_dense && !table->entries.imaginary)
    return VI_OK;
  if (table->entries.row) {
    table->values = densify_entries(pool, &table->entries, table->entries.real);
    table->imaginary = densify_entries(pool, &table->entries, table->entries.imaginary);
  }
  if (table->axis_count == 0) {
    table->axis_count = table->origins && table->values.cols == 1 ? 1 : 2;
    memcpy(table->shape, (size_t[]){table->values.rows, table->values.cols, 1}, sizeof table->shape);
  }
  VI_TRY(vi_check_allocation(cx, pool));
  if (!hints.allow_any_shape && table->axis_count > 2)
    return VI_INPUT_ERROR(cx, "the array has more than two dimensions");
  if (!hints.allow_any_shape && table->values.rows * table->values.cols == 0)
    return VI_INPUT_ERROR(cx, "the array is empty");
  return VI_OK;
}

static vi_status parse_source(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  VI_TRY(vi_decompress_source(cx, &source));
  const vi_table initial = *table;
  const vi_status status = vi_read_detected_format(cx, pool, source, table);
  if (status != VI_ERROR_INPUT || source.block || !source.hints.query || !vi_is_array_archive(table->path))
    return status;
  *table = initial;
  return vi_read_array_columns(cx, pool, source, table);
}

vi_status vi_read_table(vi_context *cx, vi_pool *pool, const char *name, vi_read_hints hints,
                        vi_table *table) {
  VI_SCRATCH(scratch);
  VI_USE_C_LOCALE();
  const size_t path_length = get_path_length(name);
  vi_source source = {.owner = vi_create_pool(&scratch),
                      .block = name[path_length] ? name + path_length + 1 : nullptr,
                      .hints = hints};
  *table = (vi_table){
      .path = vi_format_string(pool, "%.*s", (int)path_length, name), .block = 1, .block_count = 1};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_load_binary_source(cx, table->path, &source));
  if (!source.bytes)
    VI_TRY(read_bytes(cx, table->path, &source));
  table->file_size = source.size;
  if (!hints.skip_checksum)
    compute_checksum(source, table);
  VI_TRY(vi_prefix_error(cx, parse_source(cx, pool, source, table), "%s", table->path));
  return vi_prefix_error(cx, complete_shape(cx, pool, hints, table), "%s", name);
}
