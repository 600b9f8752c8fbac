/* PETSc reads on rank 0, and a bad file there leaves the other ranks blocked. So rank 0 validates it first.
 */
#include "files.h"

#include "../collective_error.h"
#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CLASS, ROWS, COLS, ENTRIES, CHUNK_LENGTH = 1 << 14 };

/* Adds the next `count` integers to `sum`. Returns false if one is outside 0 to `max_value`. */
static bool sum_integers(FILE *file, PetscInt count, PetscInt max_value, double *sum) {
  PetscInt values[CHUNK_LENGTH];
  for (PetscInt size; count > 0; count -= size) {
    size = PetscMin(count, CHUNK_LENGTH);
    if (PetscBinaryRead(fileno(file), values, size, nullptr, PETSC_INT))
      return false;
    for (PetscInt k = 0; k < size; k++) {
      if (values[k] < 0 || values[k] > max_value)
        return false;
      *sum += (double)values[k];
    }
  }
  return true;
}

static bool is_class_identifier(int64_t value) {
  return value >= PETSC_SMALLEST_CLASSID && value < PETSC_SMALLEST_CLASSID + 100;
}

/* Reads a big-endian integer of `size` bytes; -1 past the end of the file. */
static int64_t read_integer_at(FILE *file, double offset, size_t size) {
  unsigned char bytes[sizeof(int64_t)];
  uint64_t value = 0;
  if (pread(fileno(file), bytes, size, (off_t)offset) != (ssize_t)size)
    return -1;
  for (size_t k = 0; k < size; k++)
    value = value << 8 | bytes[k];
  return (int64_t)value;
}

/* The header does not record the scalar type. But an object is followed by another one, or by the end of the
 * file, so the size of its values reveals it. */
static const char *check_scalar_size(FILE *file, double file_size, double index_bytes, double value_count) {
  static const struct {
    double size;
    const char *fault;
  } TYPES[] = {{8, nullptr},
               {16, "its scalars are complex, or of quadruple precision; save real ones of double precision"},
               {4, "it has single-precision scalars, or is shorter than its header says"}};
  for (size_t k = 0; k < sizeof TYPES / sizeof *TYPES; k++) {
    const double end = index_bytes + TYPES[k].size * value_count;
    if (end == file_size ||
        (end < file_size && is_class_identifier(read_integer_at(file, end, sizeof(PetscInt)))))
      return TYPES[k].fault;
  }
  return index_bytes + sizeof(double) * value_count > file_size ? "it is shorter than its header says"
                                                                : "it is longer than its header says";
}

/* Returns nullptr for a valid file. */
static const char *find_fault(FILE *file, bool is_matrix, PetscInt *header) {
  const PetscInt header_length = is_matrix ? 4 : 2;
  const PetscInt class_identifier = is_matrix ? MAT_FILE_CLASSID : VEC_FILE_CLASSID;
  const bool has_wide_indices = sizeof(PetscInt) == sizeof(int64_t);
  if (read_integer_at(file, 0, has_wide_indices ? sizeof(int32_t) : sizeof(int64_t)) == class_identifier)
    return has_wide_indices ? "it has 32-bit indices, but this PETSc was built with 64-bit ones"
                            : "it has 64-bit indices, but this PETSc was built with 32-bit ones";
  struct stat status;
  if (fstat(fileno(file), &status) != 0 || !S_ISREG(status.st_mode) ||
      status.st_size < header_length * (long)sizeof *header ||
      PetscBinaryRead(fileno(file), header, header_length, nullptr, PETSC_INT) ||
      header[CLASS] != class_identifier)
    return is_matrix ? "it is not a matrix in PETSc's binary format"
                     : "it is not a vector in PETSc's binary format";
  const bool is_sparse = is_matrix && header[ENTRIES] != MATRIX_BINARY_FORMAT_DENSE;
  const double row_count = (double)header[ROWS];
  const double value_count = is_sparse ? (double)header[ENTRIES] : row_count * (double)header[COLS];
  if (row_count < 1 || header[COLS] < 1 || value_count < 0)
    return "it is empty, or its header is damaged";
  const double index_count = (double)header_length + (is_sparse ? row_count + value_count : 0);
  const char *fault =
      check_scalar_size(file, (double)status.st_size, index_count * sizeof *header, value_count);
  if (fault || !is_sparse)
    return fault;
  double sum = 0;
  if (!sum_integers(file, header[ROWS], header[COLS], &sum) || sum != value_count)
    return "the lengths of its rows do not add up to its entries";
  return sum_integers(file, header[ENTRIES], header[COLS] - 1, &sum) ? nullptr
                                                                     : "it has an entry outside its columns";
}

static vi_status validate_file(const char *path, bool is_matrix, PetscInt *header, vi_error *error) {
  const char *fault = nullptr;
  if (PetscGlobalRank == 0) {
    FILE *file = fopen(path, "rb");
    fault = file ? find_fault(file, is_matrix, header) : strerror(errno);
    if (file)
      fclose(file);
  }
  MPI_Bcast(header, 4, MPIU_INT, 0, PETSC_COMM_WORLD);
  return vi_petsc_agree(PETSC_COMM_WORLD,
                        fault ? vi_set_petsc_error(error, VI_ERROR_INPUT, "%s: %s", path, fault) : VI_OK,
                        error);
}

static PetscErrorCode read_object(vi_error_scope *team, const char *path, bool is_dense, Mat *matrix,
                                  Vec *vector, PetscViewer *viewer) {
  VI_TRY_COLLECTIVE(team, PetscViewerBinaryOpen(team->comm, path, FILE_MODE_READ, viewer));
  if (vector) {
    VI_TRY_COLLECTIVE(team, VecCreate(team->comm, vector));
    VI_TRY_COLLECTIVE(team, VecLoad(*vector, *viewer));
  }
  if (matrix) {
    VI_TRY_COLLECTIVE(team, MatCreate(team->comm, matrix));
    VI_TRY_COLLECTIVE(team, MatSetType(*matrix, is_dense ? MATDENSE : MATAIJ));
    VI_TRY_COLLECTIVE(team, MatLoad(*matrix, *viewer));
  }
  return 0;
}

static vi_status load_object(const char *path, Mat *matrix, Vec *vector, vi_error *error) {
  PetscInt header[4] = {[COLS] = 1};
  PetscViewer viewer = nullptr;
  vi_error_scope team;
  VI_TRY(validate_file(path, matrix, header, error));
  vi_begin_error_scope(&team, PETSC_COMM_WORLD);
  const PetscErrorCode code =
      read_object(&team, path, header[ENTRIES] == MATRIX_BINARY_FORMAT_DENSE, matrix, vector, &viewer);
  const vi_status status = vi_end_error_scope(&team, vi_convert_petsc_code(code, error), error);
  PetscViewerDestroy(&viewer);
  return status;
}

vi_status load_matrix(const char *path, Mat *matrix, vi_error *error) {
  return load_object(path, matrix, nullptr, error);
}

vi_status load_vector(const char *path, Vec *vector, vi_error *error) {
  return load_object(path, nullptr, vector, error);
}
