/* Dense and sparse arrays in a file's own binary representation, and their conversion to tables. */
#ifndef VI_IO_FORMATS_RAW_ARRAY_H
#define VI_IO_FORMATS_RAW_ARRAY_H

#include "io/formats/format.h"

constexpr bool VI_IS_LITTLE_ENDIAN = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;

typedef struct {
  char kind;       /* 'f' for floating point, 'i' for signed and 'u' for unsigned integers */
  size_t size;     /* in bytes: 1, 2, 4 or 8 */
  bool is_swapped; /* the byte order is not the host's */
} vi_scalar_type;

/* A strided view, with any alignment. */
typedef struct {
  vi_scalar_type type;
  const char *real, *imaginary; /* `imaginary` may be nullptr */
  size_t rank, shape[VI_MAX_AXES];
  size_t strides[VI_MAX_AXES]; /* in bytes */
} vi_raw_array;

/* A sparse matrix in compressed or in coordinate form. The major axis is the rows if `is_row_major`, and
 * otherwise the columns. All the arrays have rank 1. */
typedef struct {
  double row_count, column_count;
  bool is_row_major, is_compressed;
  vi_raw_array major; /* if compressed, the offset of each line and the end; else each entry's index */
  vi_raw_array minor, values;
  double index_base; /* 0 or 1 */
} vi_raw_sparse;

vi_raw_array vi_make_raw_vector(vi_scalar_type type, const void *start, size_t count);

/* Sets the strides of contiguous items of `item_size` bytes. Returns the total size, which may exceed
 * SIZE_MAX. */
double vi_set_contiguous_strides(vi_raw_array *array, size_t item_size, bool is_column_major);

/* Converts `count` scalars that lie `stride` bytes apart. */
void vi_decode_scalars(vi_scalar_type type, const void *start, size_t stride, size_t count, double *out);
double vi_decode_scalar(vi_scalar_type type, const void *start);

/* Converts the array's items to `out`, in row-major order. Ignores the imaginary part. */
void vi_decode_raw_array(const vi_raw_array *array, double *out);

/* Aligned native doubles are not copied if `owner`, the pool that holds them, is not nullptr. */
vi_status vi_convert_raw_array(vi_context *cx, vi_pool *pool, const vi_raw_array *array, vi_pool *owner,
                               vi_table *table);

/* Validates every index. The entries may come in any order, and duplicates are summed. */
vi_status vi_convert_raw_sparse(vi_context *cx, vi_pool *pool, const vi_raw_sparse *matrix,
                                vi_read_hints hints, vi_table *table);

/* Gives the table an empty coordinate list with space for `capacity` entries. */
vi_status vi_allocate_entries(vi_context *cx, vi_pool *pool, double row_count, double column_count,
                              double capacity, bool is_complex, vi_table *table);

/* Stores the zero-based position of the entry at `index`, if it lies inside the matrix. */
vi_status vi_set_entry_position(vi_context *cx, const vi_coordinate_matrix *entries, size_t index, double row,
                                double column);

/* Parses the bytes of a .npy file. `array` points into them. */
vi_status vi_parse_npy(vi_context *cx, const char *bytes, size_t size, vi_raw_array *array);

#endif
