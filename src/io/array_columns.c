#include "io/array_columns.h"

#include "base/text.h"
#include <string.h>

bool vi_is_array_archive(const char *path) {
  const char *suffix = strrchr(path, '.');
  return suffix && vi_find_choice(".mat|.npz", suffix) >= 0;
}

static vi_status read_vector(vi_context *cx, vi_pool *pool, vi_source source, const char *path,
                             vi_table *array) {
  *array = (vi_table){.path = path};
  VI_TRY(vi_read_detected_format(cx, pool, source, array));
  if (array->entries.row)
    return VI_INPUT_ERROR(cx, "%s is a sparse matrix, but a column must be a dense vector", source.block);
  if (array->values.rows == 1) {
    array->values = vi_view_transpose(array->values);
    array->imaginary = vi_view_transpose(array->imaginary);
  }
  if (array->values.cols != 1 || array->values.rows == 0)
    return VI_INPUT_ERROR(cx, "%s is %zu by %zu, but a column must be a vector", source.block,
                          array->values.rows, array->values.cols);
  return VI_OK;
}

static void copy_vector(vi_matrix vector, vi_matrix column) {
  if (vector.rows == 1)
    vi_fill_matrix(column, *vector.values);
  else
    vi_copy_matrix(vector, column);
}

vi_status vi_read_array_columns(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  VI_SCRATCH(scratch);
  const char **names = nullptr;
  size_t count = 0, longest = 0;
  VI_TRY(source.hints.query->list_names(cx, source.hints.query->user, pool, &names, &count));
  if (count == 0)
    return VI_ERROR_INPUT;
  vi_table *arrays = VI_NEW(&scratch, vi_table, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  bool is_complex = false;
  for (size_t j = 0; j < count; j++) {
    source.block = names[j];
    VI_TRY(read_vector(cx, &scratch, source, table->path, &arrays[j]));
    is_complex |= arrays[j].imaginary.values != nullptr;
    longest = arrays[j].values.rows > arrays[longest].values.rows ? j : longest;
  }
  const size_t row_count = arrays[longest].values.rows;
  table->values = vi_allocate_matrix(pool, row_count, count);
  table->imaginary = is_complex ? vi_allocate_zero_matrix(pool, row_count, count) : (vi_matrix){};
  table->names[0] = (char **)names;
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t j = 0; j < count; j++) {
    if (arrays[j].values.rows != row_count && arrays[j].values.rows != 1)
      return VI_INPUT_ERROR(cx, "%s has %zu values, but %s has %zu", names[j], arrays[j].values.rows,
                            names[longest], row_count);
    copy_vector(arrays[j].values, vi_view_columns(table->values, j, 1));
    if (arrays[j].imaginary.values)
      copy_vector(arrays[j].imaginary, vi_view_columns(table->imaginary, j, 1));
  }
  return VI_OK;
}
