/* The input file formats, and the helpers that their readers share. */
#ifndef VI_IO_FORMATS_FORMAT_H
#define VI_IO_FORMATS_FORMAT_H

#include "io/table.h"
#include <stdint.h>

/* A file's bytes, followed by a NUL. Unless `is_mapped`, a reader may retain them by keeping `holder`. */
typedef struct {
  vi_pool *owner;
  char *bytes;
  size_t size;
  const char *block; /* the text after the colon in FILE:BLOCK, or nullptr */
  vi_read_hints hints;
  bool is_mapped; /* the bytes are a mapping of the file, which may change after the read */
} vi_source;

typedef vi_status vi_reader(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table);

/* Detects the format from the leading bytes, and calls its reader. */
vi_reader vi_read_detected_format;

vi_reader vi_read_text, vi_read_npy, vi_read_matrix_market, vi_read_png, vi_read_mat4, vi_read_mat5;

/* The entry point of each module in modules/. Their libraries are slow to load, so they are opened on first
 * use. */
VI_API vi_reader vi_read_module_format;

/* Loads a large binary file with the fewest copies. Leaves `source->bytes` null for any other file. */
vi_status vi_load_binary_source(vi_context *cx, const char *path, vi_source *source);

/* Reads a file that belongs to the table's own into source->owner, and lists it among the table's companions.
 */
vi_status vi_read_companion_file(vi_context *cx, vi_pool *pool, const char *path, vi_source *source,
                                 vi_table *table);

/* Finds the index of the array `block` among `names`. If `block` is nullptr, `count` must be 1. */
vi_status vi_choose_array(vi_context *cx, const char *const *names, size_t count, const char *block,
                          vi_table *table, size_t *index);

/* Reports that the MATLAB variable `name`, of the class `class_name`, is not numeric. */
vi_status vi_reject_matlab_class(vi_context *cx, const char *name, const char *class_name);

#endif
