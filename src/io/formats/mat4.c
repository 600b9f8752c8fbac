/* MAT-files of version 4. Each variable has five 32-bit integers, its name, and a column-major matrix. */
#include "io/formats/raw_array.h"

#include <string.h>

enum { TYPE_CODE, ROW_COUNT, COLUMN_COUNT, IS_COMPLEX, NAME_LENGTH, HEADER_LENGTH };
enum { NUMERIC_MATRIX, TEXT_MATRIX, SPARSE_MATRIX };

typedef struct {
  const char *name;
  int matrix_type;
  vi_raw_array array;
} mat4_variable;

/* Parses the variable at `*offset`, and advances that. The decimal digits of the type code are the byte
 * order, 0, the scalar type and the matrix type. */
static vi_status parse_variable(vi_context *cx, vi_source source, size_t *offset, mat4_variable *variable) {
  static const vi_scalar_type TYPES[] = {{'f', 8}, {'f', 4}, {'i', 4}, {'i', 2}, {'u', 2}, {'u', 1}};
  const char *start = source.bytes + *offset;
  double header[HEADER_LENGTH] = {};
  const size_t header_size = HEADER_LENGTH * sizeof(int32_t);
  const bool is_big_endian = source.size - *offset >= header_size && !start[0] && !start[1] && start[2];
  const bool is_swapped = is_big_endian == VI_IS_LITTLE_ENDIAN;
  if (source.size - *offset >= header_size)
    vi_decode_scalars((vi_scalar_type){'u', 4, is_swapped}, start, 4, HEADER_LENGTH, header);
  const size_t code = (size_t)header[TYPE_CODE] - (is_big_endian ? 1000 : 0);
  if (code / 10 >= VI_COUNT(TYPES) || code % 10 > SPARSE_MATRIX || header[NAME_LENGTH] == 0)
    return VI_INPUT_ERROR(cx, "the MATLAB file is damaged or cut short: byte %zu starts no variable",
                          *offset);
  vi_raw_array array = {.type = TYPES[code / 10],
                        .rank = 2,
                        .shape = {(size_t)header[ROW_COUNT], (size_t)header[COLUMN_COUNT]}};
  array.type.is_swapped = is_swapped;
  const double part_size = vi_set_contiguous_strides(&array, array.type.size, true);
  const bool is_complex = header[IS_COMPLEX] != 0 && code % 10 != SPARSE_MATRIX;
  const double size = (double)header_size + header[NAME_LENGTH] + part_size * (is_complex ? 2 : 1);
  if (size > (double)(source.size - *offset) ||
      !memchr(start + header_size, '\0', (size_t)header[NAME_LENGTH]))
    return VI_INPUT_ERROR(
        cx, "the MATLAB file is damaged or cut short: the variable at byte %zu needs %.0f bytes", *offset,
        size);
  array.real = start + header_size + (size_t)header[NAME_LENGTH];
  array.imaginary = is_complex ? array.real + (size_t)part_size : nullptr;
  *variable = (mat4_variable){.name = start + header_size, .matrix_type = (int)(code % 10), .array = array};
  *offset += (size_t)size;
  return VI_OK;
}

/* A sparse matrix has a row (i, j, real[, imaginary]) for each entry, and a last row with its dimensions. */
static vi_status convert_sparse(vi_context *cx, vi_pool *pool, const vi_raw_array *triplets,
                                vi_read_hints hints, vi_table *table) {
  if (triplets->shape[0] == 0 || triplets->shape[1] < 3 || triplets->shape[1] > 4)
    return VI_INPUT_ERROR(cx, "the MATLAB file is damaged: a sparse matrix is stored as %zu by %zu numbers",
                          triplets->shape[0], triplets->shape[1]);
  const size_t count = triplets->shape[0] - 1;
  const size_t column_stride = triplets->strides[1];
  const char *last_row = triplets->real + count * triplets->strides[0];
  vi_raw_sparse matrix = {.row_count = vi_decode_scalar(triplets->type, last_row),
                          .column_count = vi_decode_scalar(triplets->type, last_row + column_stride),
                          .is_row_major = true,
                          .major = vi_make_raw_vector(triplets->type, triplets->real, count),
                          .minor = vi_make_raw_vector(triplets->type, triplets->real + column_stride, count),
                          .values =
                              vi_make_raw_vector(triplets->type, triplets->real + 2 * column_stride, count),
                          .index_base = 1};
  if (triplets->shape[1] == 4)
    matrix.values.imaginary = matrix.values.real + column_stride;
  return vi_convert_raw_sparse(cx, pool, &matrix, hints, table);
}

vi_status vi_read_mat4(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  VI_SCRATCH(scratch);
  mat4_variable *variables = nullptr;
  const char **names = nullptr;
  size_t count = 0;
  size_t offset = 0;
  do {
    variables = vi_reserve_capacity(&scratch, variables, count + 1, sizeof *variables);
    names = vi_reserve_capacity(&scratch, names, count + 1, sizeof *names);
    VI_TRY(vi_check_allocation(cx, &scratch));
    VI_TRY(parse_variable(cx, source, &offset, &variables[count]));
    names[count] = variables[count].name;
    count++;
  } while (offset < source.size);
  size_t index;
  VI_TRY(vi_choose_array(cx, names, count, source.block, table, &index));
  const mat4_variable *variable = &variables[index];
  if (variable->matrix_type == TEXT_MATRIX)
    return vi_reject_matlab_class(cx, variable->name, "char");
  if (variable->matrix_type == SPARSE_MATRIX)
    return convert_sparse(cx, pool, &variable->array, source.hints, table);
  return vi_convert_raw_array(cx, pool, &variable->array, nullptr, table);
}
