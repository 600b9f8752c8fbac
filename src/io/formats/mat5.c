/* MAT-files of versions 5 to 7. After a 128-byte header, each variable is a data element: a type, a size
 * and a payload. A variable's payload is a sequence of elements, and may be compressed with zlib. */
#include "io/formats/inflate.h"
#include "io/formats/raw_array.h"
#include <string.h>
#include <zlib.h>

static constexpr size_t FILE_HEADER_SIZE = 128;
static constexpr size_t TAG_SIZE = 8;
/* Enough of a compressed variable for its flags, dimensions and name. */
static constexpr size_t PREFIX_SIZE = 1024;

enum { MATRIX_ELEMENT = 14, COMPRESSED_ELEMENT = 15 };
enum { SPARSE_CLASS = 5, UINT64_CLASS = 15, OPAQUE_CLASS = 17 };
enum { CLASS_MASK = 0xff, LOGICAL_FLAG = 0x200, COMPLEX_FLAG = 0x800 };

/* The payload of an element, or the part of it that has not been parsed. */
typedef struct {
  size_t type;
  const char *start;
  size_t size;
  bool is_swapped;
} data_element;

typedef struct {
  uint32_t flags;
  vi_raw_array dimensions;
  data_element name, data;
} matrix_header;

static vi_status report_damage(vi_context *cx, const char *part) {
  return VI_INPUT_ERROR(cx, "the MATLAB file is damaged or cut short in %s", part);
}

static uint32_t decode_word(const data_element *element, size_t offset) {
  return (uint32_t)vi_decode_scalar((vi_scalar_type){'u', 4, element->is_swapped}, element->start + offset);
}

/* Removes the first element from `sequence`. One of up to four bytes may share its tag's eight. */
static bool take_element(data_element *sequence, data_element *element) {
  if (sequence->size < TAG_SIZE)
    return false;
  const uint32_t first_word = decode_word(sequence, 0);
  const bool is_small = first_word >> 16;
  const size_t payload_offset = is_small ? TAG_SIZE / 2 : TAG_SIZE;
  *element = (data_element){.type = first_word & 0xffff,
                            .start = sequence->start + payload_offset,
                            .size = is_small ? first_word >> 16 : decode_word(sequence, 4),
                            .is_swapped = sequence->is_swapped};
  const size_t end = payload_offset + element->size;
  if (end > sequence->size)
    return false;
  const size_t padding = element->type == COMPRESSED_ELEMENT ? 0 : -end % TAG_SIZE;
  const size_t consumed_size = vi_min(end + padding, sequence->size);
  sequence->start += consumed_size;
  sequence->size -= consumed_size;
  return true;
}

static bool take_vector(data_element *sequence, vi_raw_array *vector) {
  static const vi_scalar_type TYPES[] = {[1] = {'i', 1},  [2] = {'u', 1}, [3] = {'i', 2}, [4] = {'u', 2},
                                         [5] = {'i', 4},  [6] = {'u', 4}, [7] = {'f', 4}, [9] = {'f', 8},
                                         [12] = {'i', 8}, [13] = {'u', 8}};
  data_element element;
  if (!take_element(sequence, &element) || element.type >= VI_COUNT(TYPES) || TYPES[element.type].size == 0)
    return false;
  vi_scalar_type type = TYPES[element.type];
  type.is_swapped = element.is_swapped;
  *vector = vi_make_raw_vector(type, element.start, element.size / type.size);
  return true;
}

/* An opaque object has no dimensions. */
static bool parse_matrix_header(data_element matrix, matrix_header *header) {
  data_element flags;
  if (matrix.type != MATRIX_ELEMENT || !take_element(&matrix, &flags) || flags.size < sizeof(uint32_t))
    return false;
  *header = (matrix_header){.flags = decode_word(&flags, 0)};
  const bool is_opaque = (header->flags & CLASS_MASK) == OPAQUE_CLASS;
  if ((!is_opaque && !take_vector(&matrix, &header->dimensions)) || !take_element(&matrix, &header->name))
    return false;
  header->data = matrix;
  return true;
}

/* Decompresses the start of a variable. `matrix` has the declared size, of which `prefix` holds the first
 * `available_size` bytes. */
static bool inflate_prefix(data_element compressed, char prefix[static PREFIX_SIZE], data_element *matrix,
                           size_t *available_size) {
  uLongf size = PREFIX_SIZE;
  const int code = uncompress((Bytef *)prefix, &size, (const Bytef *)compressed.start, compressed.size);
  if ((code != Z_OK && code != Z_BUF_ERROR) || size < TAG_SIZE)
    return false;
  const data_element tag = {.start = prefix, .is_swapped = compressed.is_swapped};
  *matrix = (data_element){.type = decode_word(&tag, 0),
                           .start = prefix + TAG_SIZE,
                           .size = decode_word(&tag, 4),
                           .is_swapped = compressed.is_swapped};
  *available_size = vi_min(size - TAG_SIZE, matrix->size);
  return true;
}

static vi_status read_name(vi_context *cx, vi_pool *pool, data_element variable, const char **name) {
  char prefix[PREFIX_SIZE];
  matrix_header header;
  data_element matrix = variable;
  size_t available_size = variable.size;
  if (variable.type == COMPRESSED_ELEMENT && !inflate_prefix(variable, prefix, &matrix, &available_size))
    return report_damage(cx, "a compressed variable");
  matrix.size = available_size;
  if (!parse_matrix_header(matrix, &header))
    return report_damage(cx, "a variable's header");
  *name = vi_format_string(pool, "%.*s", (int)vi_min(header.name.size, PREFIX_SIZE), header.name.start);
  return vi_check_allocation(cx, pool);
}

/* Replaces a compressed variable with its matrix element, whose memory `owner` holds. */
static vi_status inflate_variable(vi_context *cx, vi_pool *owner, data_element *variable) {
  char prefix[PREFIX_SIZE];
  data_element matrix;
  size_t size;
  if (!inflate_prefix(*variable, prefix, &matrix, &size))
    return report_damage(cx, "a compressed variable");
  size = 2 * TAG_SIZE + matrix.size; /* with the tag and any padding */
  VI_TRY(vi_check_inflated_size(cx, variable->size, (double)size));
  char *buffer = vi_allocate(owner, size, 1);
  VI_TRY(vi_check_allocation(cx, owner));
  VI_TRY(vi_inflate(cx, VI_ZLIB_WRAPPER, variable->start, variable->size, buffer, &size));
  *variable = matrix;
  variable->start = buffer + TAG_SIZE;
  variable->size = vi_min(size - TAG_SIZE, matrix.size);
  return VI_OK;
}

/* MATLAB stores each part in the narrowest type that holds it. This converts both to doubles. */
static vi_status take_imaginary_part(vi_context *cx, vi_pool *scratch, data_element *data,
                                     vi_raw_array *values) {
  vi_raw_array imaginary;
  const size_t count = values->shape[0];
  if (!take_vector(data, &imaginary) || imaginary.shape[0] != count)
    return report_damage(cx, "the imaginary part");
  if (imaginary.type.kind != values->type.kind || imaginary.type.size != values->type.size) {
    double *parts = vi_allocate_doubles(scratch, 2 * count);
    VI_TRY(vi_check_allocation(cx, scratch));
    vi_decode_raw_array(values, parts);
    vi_decode_raw_array(&imaginary, parts + count);
    *values = vi_make_raw_vector((vi_scalar_type){'f', sizeof(double)}, parts, count);
    imaginary.real = (const char *)(parts + count);
  }
  values->imaginary = imaginary.real;
  return VI_OK;
}

static vi_status convert_sparse(vi_context *cx, vi_pool *pool, matrix_header header, const double *shape,
                                vi_read_hints hints, vi_table *table) {
  VI_SCRATCH(scratch);
  vi_raw_sparse matrix = {.row_count = shape[0], .column_count = shape[1], .is_compressed = true};
  data_element values;
  if (!take_vector(&header.data, &matrix.minor) || !take_vector(&header.data, &matrix.major))
    return report_damage(cx, "the indices of a sparse matrix");
  data_element remainder = header.data;
  if (!take_element(&remainder, &values) || !take_vector(&header.data, &matrix.values))
    return report_damage(cx, "the values of a sparse matrix");
  /* MATLAB writes a logical sparse matrix with one byte for each value, under the type tag of double. */
  if (header.flags & LOGICAL_FLAG && values.size <= matrix.minor.shape[0])
    matrix.values = vi_make_raw_vector((vi_scalar_type){'u', 1}, values.start, values.size);
  if (header.flags & COMPLEX_FLAG)
    VI_TRY(take_imaginary_part(cx, &scratch, &header.data, &matrix.values));
  return vi_convert_raw_sparse(cx, pool, &matrix, hints, table);
}

static vi_status convert_dense(vi_context *cx, vi_pool *pool, matrix_header header, const double *shape,
                               vi_pool *owner, vi_table *table) {
  VI_SCRATCH(scratch);
  vi_raw_array array;
  if (!take_vector(&header.data, &array))
    return report_damage(cx, "the values of an array");
  if (header.flags & COMPLEX_FLAG)
    VI_TRY(take_imaginary_part(cx, &scratch, &header.data, &array));
  const size_t stored_size = array.shape[0] * array.type.size;
  array.rank = header.dimensions.shape[0];
  for (size_t axis = 0; axis < array.rank; axis++) {
    if (!(shape[axis] >= 0 && shape[axis] <= INT32_MAX))
      return report_damage(cx, "the dimensions of an array");
    array.shape[axis] = (size_t)shape[axis];
  }
  if (vi_set_contiguous_strides(&array, array.type.size, true) != (double)stored_size)
    return report_damage(cx, "the values of an array");
  return vi_convert_raw_array(cx, pool, &array, owner, table);
}

static vi_status read_variable(vi_context *cx, vi_pool *pool, data_element variable, const char *name,
                               vi_read_hints hints, vi_table *table) {
  static const char *const CLASS_NAMES[] = {"", "cell", "struct", "object", "char"};
  VI_SCRATCH(scratch);
  vi_pool *owner = nullptr;
  if (variable.type == COMPRESSED_ELEMENT) {
    owner = vi_create_pool(&scratch);
    VI_TRY(vi_check_allocation(cx, &scratch));
    VI_TRY(inflate_variable(cx, owner, &variable));
  }
  matrix_header header;
  if (!parse_matrix_header(variable, &header))
    return report_damage(cx, "a variable's header");
  const uint32_t class = header.flags & CLASS_MASK;
  if (class < SPARSE_CLASS || class > UINT64_CLASS)
    return vi_reject_matlab_class(cx, name, class < SPARSE_CLASS ? CLASS_NAMES[class] : "object");
  if (header.dimensions.shape[0] > VI_MAX_AXES)
    return VI_INPUT_ERROR(cx, "%s has more than three dimensions", name);
  double shape[VI_MAX_AXES] = {};
  vi_decode_raw_array(&header.dimensions, shape);
  if (class == SPARSE_CLASS)
    return convert_sparse(cx, pool, header, shape, hints, table);
  return convert_dense(cx, pool, header, shape, owner, table);
}

vi_status vi_read_mat5(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  VI_SCRATCH(scratch);
  const char *byte_order_mark = source.size < FILE_HEADER_SIZE ? "--" : source.bytes + FILE_HEADER_SIZE - 2;
  if (memcmp(byte_order_mark, "IM", 2) != 0 && memcmp(byte_order_mark, "MI", 2) != 0)
    return report_damage(cx, "its header");
  data_element remainder = {.start = source.bytes + FILE_HEADER_SIZE,
                            .size = source.size - FILE_HEADER_SIZE,
                            .is_swapped = (*byte_order_mark == 'I') != VI_IS_LITTLE_ENDIAN};
  data_element *variables = nullptr;
  const char **names = nullptr;
  size_t count = 0;
  while (remainder.size >= TAG_SIZE) {
    variables = vi_reserve_capacity(&scratch, variables, count + 1, sizeof *variables);
    names = vi_reserve_capacity(&scratch, names, count + 1, sizeof *names);
    VI_TRY(vi_check_allocation(cx, &scratch));
    if (!take_element(&remainder, &variables[count]))
      return report_damage(cx, "its last variable");
    VI_TRY(read_name(cx, &scratch, variables[count], &names[count]));
    count += *names[count] != '\0'; /* The workspace of objects is a variable without a name. */
  }
  if (count == 0)
    return VI_INPUT_ERROR(cx, "it holds no arrays");
  size_t index;
  VI_TRY(vi_choose_array(cx, names, count, source.block, table, &index));
  return read_variable(cx, pool, variables[index], names[index], source.hints, table);
}
