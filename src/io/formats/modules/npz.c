/* NumPy's .npz: a zip archive of .npy files. SciPy saves a sparse matrix as such an archive. */
#include "base/text.h"
#include "io/formats/inflate.h"
#include "io/formats/raw_array.h"
#include <libdeflate.h>
#include <string.h>
#include <zip.h>

typedef struct {
  zip_t *zip;
  const char **names; /* of the members, without .npy */
  size_t count;
  vi_pool *owner; /* of the extracted members */
} npz_archive;

/* Reads `size` bytes and then the end of the member, at which libzip verifies the checksum. */
static vi_status read_member(vi_context *cx, zip_t *zip, zip_uint64_t index, zip_flags_t flags, char *buffer,
                             size_t size) {
  zip_file_t *file = zip_fopen_index(zip, index, flags);
  if (!file)
    return VI_INPUT_ERROR(cx, "%s", zip_strerror(zip));
  const bool is_complete =
      zip_fread(file, buffer, size) == (zip_int64_t)size && zip_fread(file, &(char){}, 1) == 0;
  const vi_status status =
      is_complete ? VI_OK : VI_INPUT_ERROR(cx, "it is damaged: %s", zip_file_strerror(file));
  zip_fclose(file);
  return status;
}

static vi_status inflate_member(vi_context *cx, zip_t *zip, const zip_stat_t *member, char *buffer) {
  VI_SCRATCH(scratch);
  char *compressed = vi_allocate(&scratch, member->comp_size, 1);
  size_t size = member->size;
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(read_member(cx, zip, member->index, ZIP_FL_COMPRESSED, compressed, member->comp_size));
  VI_TRY(vi_inflate(cx, VI_RAW_DEFLATE, compressed, member->comp_size, buffer, &size));
  if (size != member->size || libdeflate_crc32(0, buffer, size) != member->crc)
    return VI_INPUT_ERROR(cx, "it is damaged: CRC error");
  return VI_OK;
}

static vi_status extract_member(vi_context *cx, const npz_archive *archive, const char *name,
                                const char **bytes, size_t *size) {
  const char *file_name = vi_format_string(archive->owner, "%s.npy", name);
  VI_TRY(vi_check_allocation(cx, archive->owner));
  zip_stat_t member;
  if (zip_stat(archive->zip, file_name, 0, &member) != 0)
    return VI_INPUT_ERROR(cx, "%s: %s", file_name, zip_strerror(archive->zip));
  char *buffer = vi_allocate(archive->owner, member.size, 1);
  VI_TRY(vi_check_allocation(cx, archive->owner));
  *bytes = buffer;
  *size = member.size;
  const vi_status status = member.comp_method == ZIP_CM_DEFLATE
                               ? inflate_member(cx, archive->zip, &member, buffer)
                               : read_member(cx, archive->zip, member.index, 0, buffer, member.size);
  return vi_prefix_error(cx, status, "%s", file_name);
}

static vi_status load_array(vi_context *cx, const npz_archive *archive, const char *name,
                            vi_raw_array *array) {
  const char *bytes;
  size_t size;
  VI_TRY(extract_member(cx, archive, name, &bytes, &size));
  return vi_prefix_error(cx, vi_parse_npy(cx, bytes, size, array), "%s", name);
}

static vi_status load_vector(vi_context *cx, const npz_archive *archive, const char *name,
                             vi_raw_array *vector) {
  VI_TRY(load_array(cx, archive, name, vector));
  if (vector->rank != 1)
    return VI_INPUT_ERROR(cx, "the sparse matrix is damaged: '%s' has %zu dimensions", name, vector->rank);
  return VI_OK;
}

static bool has_array(const npz_archive *archive, const char *name) {
  return vi_find_name(archive->names, archive->count, name) < archive->count;
}

static vi_status read_sparse(vi_context *cx, vi_pool *pool, const npz_archive *archive, vi_read_hints hints,
                             vi_table *table) {
  const char *format;
  size_t size;
  VI_TRY(extract_member(cx, archive, "format", &format, &size));
  const bool is_csr = memmem(format, size, "\ncsr", 4);
  const bool is_csc = memmem(format, size, "\ncsc", 4);
  if (!is_csr && !is_csc && !has_array(archive, "row"))
    return VI_INPUT_ERROR(cx, "save the sparse matrix in SciPy's csr, csc or coo form");
  vi_raw_sparse matrix = {.is_row_major = !is_csc, .is_compressed = is_csr || is_csc};
  vi_raw_array shape;
  VI_TRY(load_vector(cx, archive, "shape", &shape));
  if (shape.shape[0] != 2)
    return VI_INPUT_ERROR(cx, "the sparse array has %zu dimensions, but a matrix has 2", shape.shape[0]);
  matrix.row_count = vi_decode_scalar(shape.type, shape.real);
  matrix.column_count = vi_decode_scalar(shape.type, shape.real + shape.strides[0]);
  VI_TRY(load_vector(cx, archive, "data", &matrix.values));
  VI_TRY(load_vector(cx, archive, matrix.is_compressed ? "indptr" : "row", &matrix.major));
  VI_TRY(load_vector(cx, archive, matrix.is_compressed ? "indices" : "col", &matrix.minor));
  return vi_convert_raw_sparse(cx, pool, &matrix, hints, table);
}

static vi_status read_archive(vi_context *cx, vi_pool *pool, zip_t *zip, vi_source source, vi_table *table) {
  VI_SCRATCH(scratch);
  const size_t member_count = (size_t)zip_get_num_entries(zip, 0);
  npz_archive archive = {
      .zip = zip, .names = VI_NEW(&scratch, const char *, member_count), .owner = vi_create_pool(&scratch)};
  for (size_t k = 0; archive.names && k < member_count; k++) {
    const char *name = zip_get_name(zip, k, 0);
    const char *suffix = name ? strrchr(name, '.') : nullptr;
    if (suffix && strcmp(suffix, ".npy") == 0)
      archive.names[archive.count++] = vi_format_string(&scratch, "%.*s", (int)(suffix - name), name);
  }
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (archive.count == 0)
    return VI_INPUT_ERROR(cx, "it is a zip archive without NumPy arrays; save a spreadsheet as .xlsx or CSV");
  if (!source.block && has_array(&archive, "format") && has_array(&archive, "shape") &&
      has_array(&archive, "data"))
    return read_sparse(cx, pool, &archive, source.hints, table);
  size_t index;
  vi_raw_array array;
  VI_TRY(vi_choose_array(cx, archive.names, archive.count, source.block, table, &index));
  VI_TRY(load_array(cx, &archive, archive.names[index], &array));
  return vi_convert_raw_array(cx, pool, &array, archive.owner, table);
}

vi_status vi_read_module_format(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  zip_error_t error;
  zip_error_init(&error);
  zip_source_t *buffer = zip_source_buffer_create(source.bytes, source.size, 0, &error);
  zip_t *zip = buffer ? zip_open_from_source(buffer, ZIP_RDONLY, &error) : nullptr;
  vi_status status;
  if (zip) {
    status = read_archive(cx, pool, zip, source, table);
    zip_discard(zip);
  } else {
    status = VI_INPUT_ERROR(cx, "the archive is damaged: %s", zip_error_strerror(&error));
    zip_source_free(buffer);
  }
  zip_error_fini(&error);
  return status;
}
