/* Detects a file's format from its leading bytes, and dispatches to its reader. */
#include "io/formats/format.h"

#include "base/module.h"
#include "base/text.h"
#include "io/formats/bes3t.h"
#include <string.h>
#include <strings.h>

typedef struct {
  const char *magic;
  size_t magic_length;
  vi_reader *read;
  const char *module; /* the module that exports the reader, if `read` is nullptr */
  bool has_blocks;
} file_format;

static vi_status reject_petsc_file(vi_context *cx, vi_pool *, vi_source, vi_table *) {
  return VI_INPUT_ERROR(cx, "it is in PETSc's binary format; use varinv-mpi, or convert it to Matrix Market");
}

/* The first match counts. */
static const file_format BINARY_FORMATS[] = {
    {"\x93NUMPY", 6, .read = vi_read_npy},
    {"\x89PNG", 4, .read = vi_read_png, .has_blocks = true},
    {"PK", 2, .module = "npz", .has_blocks = true},
    {"II*", 4, .module = "tiff", .has_blocks = true},
    {"MM\0*", 4, .module = "tiff", .has_blocks = true},
    {"II+", 4, .module = "tiff", .has_blocks = true},
    {"MM\0+", 4, .module = "tiff", .has_blocks = true},
    /* The class identifiers of Vec and Mat, as 32-bit and as 64-bit integers. */
    {"\0\x12\x7b\x4e", 4, .read = reject_petsc_file},
    {"\0\x12\x7b\x50", 4, .read = reject_petsc_file},
    {"\0\0\0\0\0\x12\x7b\x4e", 8, .read = reject_petsc_file},
    {"\0\0\0\0\0\x12\x7b\x50", 8, .read = reject_petsc_file},
};

/* From version 5 on, 124 bytes of text precede the version number and a byte-order mark. */
static file_format detect_mat_version(vi_source source) {
  const bool is_hdf5 = source.size >= 128 && (memcmp(source.bytes + 124, "\0\2IM", 4) == 0 ||
                                              memcmp(source.bytes + 124, "\2\0MI", 4) == 0);
  if (is_hdf5)
    return (file_format){.module = "mat73", .has_blocks = true};
  const bool is_version_4 = memchr(source.bytes, '\0', vi_min(source.size, 4));
  return (file_format){.read = is_version_4 ? vi_read_mat4 : vi_read_mat5, .has_blocks = true};
}

static file_format detect_format(vi_source source, const char *path) {
  if (vi_is_bes3t(source, path))
    return (file_format){.read = vi_read_bes3t};
  const bool is_binary = memchr(source.bytes, '\0', vi_min(source.size, 256));
  const size_t tail_size = vi_min(source.size, 1 << 18); /* A zip archive lists its members at its end. */
  if (is_binary && *source.bytes == 'P' &&
      memmem(source.bytes + source.size - tail_size, tail_size, "xl/workbook.xml", 15))
    return (file_format){.module = "xlsx", .has_blocks = true};
  for (size_t k = 0; k < VI_COUNT(BINARY_FORMATS); k++) {
    const file_format *format = &BINARY_FORMATS[k];
    const bool may_match = (is_binary || *format->magic & 0x80) && source.size >= format->magic_length;
    if (may_match && memcmp(source.bytes, format->magic, format->magic_length) == 0)
      return *format;
  }
  /* MAT version 4 has no signature, so only the file's name identifies it. */
  const char *suffix = strrchr(path, '.');
  const bool has_mat_suffix = suffix && vi_equals_ignoring_case(suffix, ".mat");
  const bool has_mat_signature = strncmp(source.bytes, "MATLAB", strlen("MATLAB")) == 0;
  if (is_binary + has_mat_suffix + has_mat_signature >= 2)
    return detect_mat_version(source);
  const char *text = source.bytes + strspn(source.bytes, "\xef\xbb\xbf \t\r\n");
  if (*text == '%' && strncasecmp(text + strspn(text, "%"), "MatrixMarket", strlen("MatrixMarket")) == 0)
    return (file_format){.read = vi_read_matrix_market};
  return (file_format){.read = vi_read_text, .has_blocks = true};
}

vi_status vi_read_detected_format(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  file_format format = detect_format(source, table->path);
  if (source.block && !format.has_blocks)
    return VI_INPUT_ERROR(cx, "it holds one array, and no block '%s'", source.block);
  if (!format.read)
    VI_TRY(vi_load_module_symbol(cx, format.module, "vi_read_module_format", "the reader of this format",
                                 (void **)&format.read));
  return format.read(cx, pool, source, table);
}
