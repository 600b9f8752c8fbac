/* Converts dense arrays of any scalar type, byte order and strides to doubles. */
#include "io/formats/raw_array.h"

#include "base/simd.h"
#include <math.h>
#include <string.h>

/* The number of scalars that one thread converts at a time. */
static constexpr size_t BLOCK_LENGTH = 1 << 15;

vi_raw_array vi_make_raw_vector(vi_scalar_type type, const void *start, size_t count) {
  return (vi_raw_array){.type = type, .real = start, .rank = 1, .shape = {count}, .strides = {type.size}};
}

double vi_set_contiguous_strides(vi_raw_array *array, size_t item_size, bool is_column_major) {
  double byte_count = (double)item_size;
  size_t stride = item_size;
  for (size_t k = 0; k < array->rank; k++) {
    const size_t axis = is_column_major ? k : array->rank - 1 - k;
    array->strides[axis] = stride;
    stride *= array->shape[axis];
    byte_count *= (double)array->shape[axis];
  }
  return byte_count;
}

/* IEEE 754 binary16. Its exponent and fraction, moved to those of a float, give 2^-112 times the value. */
VI_INLINE double decode_half(uint16_t bits) {
  const uint32_t sign = (uint32_t)(bits & 0x8000) << 16;
  const uint32_t special_exponent = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  const uint32_t float_bits = sign | special_exponent | (uint32_t)(bits & 0x7fff) << 13;
  float scaled;
  memcpy(&scaled, &float_bits, sizeof scaled);
  return scaled * 0x1p112;
}

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DECODE_LOOP(bits_type, value_type, swap, convert)                                                    \
  _Pragma("omp simd") for (size_t i = 0; i < count; i++) {                                                   \
    bits_type bits;                                                                                          \
    value_type value;                                                                                        \
    memcpy(&bits, start + i * stride, sizeof bits);                                                          \
    bits = type.is_swapped ? swap(bits) : bits;                                                              \
    memcpy(&value, &bits, sizeof value);                                                                     \
    out[i] = convert(value);                                                                                 \
  }
/* NOLINTEND(bugprone-macro-parentheses) */

/* Defines the conversion of one scalar type. The contiguous native case has its own, vectorised, loop. */
#define DEFINE_DECODER(name, bits_type, value_type, swap, convert)                                           \
  VI_INLINE void name##_strided(vi_scalar_type type, const char *start, size_t stride, size_t count,         \
                                double *out){                                                                \
      DECODE_LOOP(bits_type, value_type, swap,                                                               \
                  convert)} VI_VECTORISED static void name(vi_scalar_type type, const char *start,           \
                                                           size_t stride, size_t count, double *out) {       \
    if (stride == sizeof(bits_type) && !type.is_swapped)                                                     \
      name##_strided((vi_scalar_type){}, start, sizeof(bits_type), count, out);                              \
    else                                                                                                     \
      name##_strided(type, start, stride, count, out);                                                       \
  }

DEFINE_DECODER(decode_u1, uint8_t, uint8_t, (uint8_t), (double))
DEFINE_DECODER(decode_i1, uint8_t, int8_t, (uint8_t), (double))
DEFINE_DECODER(decode_u2, uint16_t, uint16_t, __builtin_bswap16, (double))
DEFINE_DECODER(decode_i2, uint16_t, int16_t, __builtin_bswap16, (double))
DEFINE_DECODER(decode_f2, uint16_t, uint16_t, __builtin_bswap16, decode_half)
DEFINE_DECODER(decode_u4, uint32_t, uint32_t, __builtin_bswap32, (double))
DEFINE_DECODER(decode_i4, uint32_t, int32_t, __builtin_bswap32, (double))
DEFINE_DECODER(decode_f4, uint32_t, float, __builtin_bswap32, (double))
DEFINE_DECODER(decode_u8, uint64_t, uint64_t, __builtin_bswap64, (double))
DEFINE_DECODER(decode_i8, uint64_t, int64_t, __builtin_bswap64, (double))
DEFINE_DECODER(decode_f8, uint64_t, double, __builtin_bswap64, (double))

void vi_decode_scalars(vi_scalar_type type, const void *start, size_t stride, size_t count, double *out) {
  typedef void decoder(vi_scalar_type, const char *, size_t, size_t, double *);
  static decoder *const UNSIGNED[] = {[1] = decode_u1, [2] = decode_u2, [4] = decode_u4, [8] = decode_u8};
  static decoder *const SIGNED[] = {[1] = decode_i1, [2] = decode_i2, [4] = decode_i4, [8] = decode_i8};
  static decoder *const FLOATING[] = {[2] = decode_f2, [4] = decode_f4, [8] = decode_f8};
  decoder *const *by_size = type.kind == 'i' ? SIGNED : UNSIGNED;
  if (type.kind == 'f')
    by_size = FLOATING;
  by_size[type.size](type, start, stride, count, out);
}

double vi_decode_scalar(vi_scalar_type type, const void *start) {
  double value;
  vi_decode_scalars(type, start, type.size, 1, &value);
  return value;
}

static size_t get_extent(const vi_raw_array *array, size_t axis) {
  return axis < array->rank ? array->shape[axis] : 1;
}

/* The same items with rank 3, in which contiguous axes are merged into the last one. */
static vi_raw_array merge_axes(const vi_raw_array *array) {
  vi_raw_array merged = {.type = array->type, .real = array->real, .rank = 3, .shape = {1, 1, 1}};
  size_t target = 2;
  for (size_t axis = array->rank; axis-- > 0;) {
    if (array->shape[axis] == 1)
      continue;
    if (merged.shape[target] != 1 && array->strides[axis] != merged.shape[target] * merged.strides[target])
      target--;
    if (merged.shape[target] == 1)
      merged.strides[target] = array->strides[axis];
    merged.shape[target] *= array->shape[axis];
  }
  return merged;
}

/* Converts the items from the flat index `first` on, for an array of rank 3. */
static void decode_block(const vi_raw_array *array, size_t first, size_t total_count, double *out) {
  const size_t end = vi_min(first + BLOCK_LENGTH, total_count);
  for (size_t index = first; index < end;) {
    const size_t line = index / array->shape[2];
    const size_t column = index % array->shape[2];
    const size_t count = vi_min(array->shape[2] - column, end - index);
    const size_t offset = line / array->shape[1] * array->strides[0] +
                          line % array->shape[1] * array->strides[1] + column * array->strides[2];
    vi_decode_scalars(array->type, array->real + offset, array->strides[2], count, out + index);
    index += count;
  }
}

void vi_decode_raw_array(const vi_raw_array *array, double *out) {
  const size_t count = get_extent(array, 0) * get_extent(array, 1) * get_extent(array, 2);
  if (count == 0)
    return;
  const vi_raw_array merged = merge_axes(array);
  VI_PARALLEL_FOR(count / 8, first, count, BLOCK_LENGTH, decode_block(&merged, first, count, out));
}

/* The matrix is column-major if the array's first axis is its fastest, so the file is read in order. */
static vi_matrix decode_matrix(vi_pool *pool, const vi_raw_array *array, const char *start) {
  const size_t row_count = get_extent(array, 0);
  const size_t column_count = get_extent(array, 1) * get_extent(array, 2);
  const bool is_column_major = array->rank > 1 && array->strides[0] < array->strides[array->rank - 1];
  vi_raw_array ordered = *array;
  ordered.real = start;
  for (size_t axis = 0; is_column_major && axis < array->rank; axis++) {
    ordered.shape[axis] = array->shape[(axis + 1) % array->rank];
    ordered.strides[axis] = array->strides[(axis + 1) % array->rank];
  }
  const vi_matrix matrix = is_column_major
                               ? vi_allocate_matrix(pool, row_count, column_count)
                               : vi_view_transpose(vi_allocate_matrix(pool, column_count, row_count));
  if (matrix.values)
    vi_decode_raw_array(&ordered, matrix.values);
  return matrix;
}

static bool is_native_matrix(const vi_raw_array *array) {
  const bool is_native = array->type.kind == 'f' && array->type.size == sizeof(double) &&
                         !array->type.is_swapped && (uintptr_t)array->real % alignof(double) == 0;
  return is_native && !array->imaginary && array->rank > 0 &&
         (array->rank < 3 || array->strides[1] == array->shape[2] * array->strides[2]);
}

vi_status vi_convert_raw_array(vi_context *cx, vi_pool *pool, const vi_raw_array *array, vi_pool *owner,
                               vi_table *table) {
  table->axis_count = vi_max(array->rank, 1);
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++)
    table->shape[axis] = get_extent(array, axis);
  if (owner && is_native_matrix(array)) {
    const size_t last_stride = array->strides[array->rank - 1] / sizeof(double);
    vi_retain_pool(pool, owner);
    table->values = (vi_matrix){.values = (double *)array->real,
                                .rows = table->shape[0],
                                .cols = table->shape[1] * table->shape[2],
                                .row_stride = array->strides[0] / sizeof(double),
                                .col_stride = array->rank > 1 ? last_stride : table->shape[0]};
    return vi_check_allocation(cx, pool);
  }
  table->values = decode_matrix(pool, array, array->real);
  if (array->imaginary)
    table->imaginary = decode_matrix(pool, array, array->imaginary);
  return vi_check_allocation(cx, pool);
}
