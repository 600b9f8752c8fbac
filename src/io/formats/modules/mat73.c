/* MAT-files of version 7.3, which are HDF5 files. A dense variable is a dataset with its dimensions
 * reversed, and a sparse one is a group of compressed columns. The attribute MATLAB_class gives its class. */
#include "base/text.h"
#include "io/formats/raw_array.h"
#include <hdf5.h>
#include <pthread.h>
#include <string.h>

static constexpr vi_scalar_type NATIVE_DOUBLE = {.kind = 'f', .size = sizeof(double)};

/* HDF5 may be built without thread safety. */
static pthread_mutex_t hdf5_mutex = PTHREAD_MUTEX_INITIALIZER;

static void close_handle(const hid_t *handle) {
  if (*handle >= 0)
    H5Idec_ref(*handle);
}

/* Declares an identifier that is closed at the end of the enclosing block. HDF5's calls fail on a negative
 * one, so only the last call of a sequence needs a check. */
#define HANDLE [[gnu::cleanup(close_handle)]] const hid_t

static vi_status report_damage(vi_context *cx, const char *part) {
  return VI_INPUT_ERROR(cx, "the MATLAB file is damaged or cut short in %s", part);
}

static bool read_scalar_attribute(hid_t object, const char *name, hid_t memory_type, void *value) {
  HANDLE attribute = H5Aopen(object, name, H5P_DEFAULT);
  HANDLE space = H5Aget_space(attribute);
  return H5Sget_simple_extent_npoints(space) == 1 && H5Aread(attribute, memory_type, value) >= 0;
}

/* Writers differ in how they pad the string. HDF5 converts each to a NUL-terminated one. */
static void read_class_name(hid_t object, char *name, size_t size) {
  HANDLE type = H5Tcopy(H5T_C_S1);
  if (H5Tset_size(type, size) < 0 || !read_scalar_attribute(object, "MATLAB_class", type, name))
    *name = '\0';
}

/* Reads a dataset as doubles into a column-major `array`. Complex numbers are a compound of two fields. */
static vi_status read_dataset(vi_context *cx, vi_pool *owner, hid_t dataset, const char *name,
                              vi_raw_array *array) {
  HANDLE space = H5Dget_space(dataset);
  HANDLE file_type = H5Dget_type(dataset);
  hsize_t dimensions[H5S_MAX_RANK];
  const int rank = H5Sget_simple_extent_dims(space, dimensions, nullptr);
  if (rank < 0 || H5Sget_simple_extent_type(space) == H5S_NULL)
    return report_damage(cx, name);
  if (rank > VI_MAX_AXES)
    return VI_INPUT_ERROR(cx, "%s has more than three dimensions", name);
  const bool is_complex = H5Tget_class(file_type) == H5T_COMPOUND;
  if (is_complex &&
      (H5Tget_member_index(file_type, "real") < 0 || H5Tget_member_index(file_type, "imag") < 0))
    return vi_reject_matlab_class(cx, name, "struct");
  *array = (vi_raw_array){.type = NATIVE_DOUBLE, .rank = (size_t)rank};
  for (size_t axis = 0; axis < array->rank; axis++)
    array->shape[axis] = dimensions[array->rank - 1 - axis];
  const double size = vi_set_contiguous_strides(array, (is_complex ? 2 : 1) * sizeof(double), true);
  VI_TRY(vi_require_memory(cx, size / sizeof(double), name));
  char *values = vi_allocate(owner, (size_t)size, 1);
  VI_TRY(vi_check_allocation(cx, owner));
  array->real = values;
  array->imaginary = is_complex ? values + sizeof(double) : nullptr;
  HANDLE complex_type = H5Tcreate(H5T_COMPOUND, 2 * sizeof(double));
  H5Tinsert(complex_type, "real", 0, H5T_NATIVE_DOUBLE);
  H5Tinsert(complex_type, "imag", sizeof(double), H5T_NATIVE_DOUBLE);
  const hid_t memory_type = is_complex ? complex_type : H5T_NATIVE_DOUBLE;
  if (H5Dread(dataset, memory_type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values) < 0)
    return report_damage(cx, name);
  return VI_OK;
}

/* A matrix without entries has no `ir` and no `data`. */
static vi_status read_sparse_part(vi_context *cx, vi_pool *owner, hid_t group, const char *name,
                                  vi_raw_array *vector) {
  *vector = vi_make_raw_vector(NATIVE_DOUBLE, "", 0);
  if (H5Lexists(group, name, H5P_DEFAULT) <= 0)
    return VI_OK;
  HANDLE dataset = H5Dopen2(group, name, H5P_DEFAULT);
  VI_TRY(read_dataset(cx, owner, dataset, name, vector));
  for (; vector->rank > 1; vector->rank--)
    vector->shape[0] *= vector->shape[vector->rank - 1];
  return VI_OK;
}

static vi_status read_sparse(vi_context *cx, vi_pool *pool, hid_t group, double row_count,
                             vi_read_hints hints, vi_table *table) {
  VI_SCRATCH(scratch);
  vi_raw_sparse matrix = {.row_count = row_count, .is_compressed = true};
  VI_TRY(read_sparse_part(cx, &scratch, group, "jc", &matrix.major));
  VI_TRY(read_sparse_part(cx, &scratch, group, "ir", &matrix.minor));
  VI_TRY(read_sparse_part(cx, &scratch, group, "data", &matrix.values));
  matrix.column_count = (double)matrix.major.shape[0] - 1;
  return vi_convert_raw_sparse(cx, pool, &matrix, hints, table);
}

/* The dataset of an empty array holds its dimensions. */
static vi_status make_empty(vi_context *cx, const char *name, vi_raw_array *array) {
  const size_t rank = array->shape[0];
  const double *dimensions = (const double *)array->real;
  if (rank > VI_MAX_AXES)
    return VI_INPUT_ERROR(cx, "%s has more than three dimensions", name);
  if (array->rank != 1 || array->imaginary)
    return report_damage(cx, name);
  array->rank = rank;
  for (size_t axis = 0; axis < rank; axis++)
    array->shape[axis] = dimensions[axis] > 0 && dimensions[axis] <= INT32_MAX ? (size_t)dimensions[axis] : 0;
  return vi_set_contiguous_strides(array, sizeof(double), true) == 0 ? VI_OK : report_damage(cx, name);
}

static vi_status read_variable(vi_context *cx, vi_pool *pool, hid_t file, const char *name,
                               vi_read_hints hints, vi_table *table) {
  static const char NUMERIC_CLASSES[] =
      "double|single|logical|int8|int16|int32|int64|uint8|uint16|uint32|uint64";
  VI_SCRATCH(scratch);
  HANDLE object = H5Oopen(file, name, H5P_DEFAULT);
  if (object < 0)
    return report_damage(cx, name);
  char class_name[64];
  read_class_name(object, class_name, sizeof class_name);
  const bool is_dataset = H5Iget_type(object) == H5I_DATASET;
  if (*class_name ? vi_find_choice(NUMERIC_CLASSES, class_name) < 0 : !is_dataset)
    return vi_reject_matlab_class(cx, name, *class_name ? class_name : "struct");
  double attribute;
  if (read_scalar_attribute(object, "MATLAB_sparse", H5T_NATIVE_DOUBLE, &attribute))
    return read_sparse(cx, pool, object, attribute, hints, table);
  vi_pool *owner = vi_create_pool(&scratch);
  vi_raw_array array;
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(read_dataset(cx, owner, object, name, &array));
  if (read_scalar_attribute(object, "MATLAB_empty", H5T_NATIVE_DOUBLE, &attribute) && attribute != 0)
    VI_TRY(make_empty(cx, name, &array));
  return vi_convert_raw_array(cx, pool, &array, owner, table);
}

typedef struct {
  vi_pool *pool;
  vi_warning_list names;
} name_list;

/* #refs# and #subsystem# hold the contents of cells and objects. */
static herr_t collect_name(hid_t, const char *name, const H5L_info_t *link, void *state) {
  name_list *list = state;
  if (*name != '#' && link->type == H5L_TYPE_HARD)
    vi_append_warning(list->pool, &list->names, "%s", name);
  return 0;
}

/* These callbacks make HDF5 use the source's bytes, which it would otherwise copy. */
static void *borrow_image(size_t, H5FD_file_image_op_t, void *bytes) { return bytes; }
static void *skip_copy(void *target, const void *, size_t, H5FD_file_image_op_t, void *) { return target; }
static herr_t skip_free(void *, H5FD_file_image_op_t, void *) { return 0; }
static void *share_state(void *bytes) { return bytes; }
static herr_t release_state(void *) { return 0; }

/* HDF5 requires a name that is not that of an existing file. */
static hid_t open_file_image(vi_source source) {
  H5FD_file_image_callbacks_t callbacks = {.image_malloc = borrow_image,
                                           .image_memcpy = skip_copy,
                                           .image_free = skip_free,
                                           .udata_copy = share_state,
                                           .udata_free = release_state,
                                           .udata = source.bytes};
  HANDLE access = H5Pcreate(H5P_FILE_ACCESS);
  if (H5Pset_fapl_core(access, 1 << 16, false) < 0 || H5Pset_file_image_callbacks(access, &callbacks) < 0 ||
      H5Pset_file_image(access, source.bytes, source.size) < 0)
    return H5I_INVALID_HID;
  return H5Fopen("/dev/null/image.mat", H5F_ACC_RDONLY, access);
}

static vi_status read_file(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  VI_SCRATCH(scratch);
  HANDLE file = open_file_image(source);
  name_list list = {.pool = &scratch};
  if (H5Literate(file, H5_INDEX_NAME, H5_ITER_INC, nullptr, collect_name, &list) < 0)
    return report_damage(cx, "its list of variables");
  VI_TRY(vi_check_allocation(cx, &scratch));
  size_t index;
  VI_TRY(vi_choose_array(cx, list.names.items, list.names.count, source.block, table, &index));
  return read_variable(cx, pool, file, list.names.items[index], source.hints, table);
}

vi_status vi_read_module_format(vi_context *cx, vi_pool *pool, vi_source source, vi_table *table) {
  vi_status status;
  pthread_mutex_lock(&hdf5_mutex);
  H5E_BEGIN_TRY { status = read_file(cx, pool, source, table); }
  H5E_END_TRY;
  pthread_mutex_unlock(&hdf5_mutex);
  return status;
}
