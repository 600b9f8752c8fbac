/* Rank 0 writes under temporary names. It preallocates each file, because a write that fails inside PETSc
 * leaves the other ranks blocked. */
#include "files.h"

#include "../collective_error.h"
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static constexpr int VECTOR_COUNT = 6;
static constexpr int FILE_COUNT = VECTOR_COUNT + 1;

static const char *const FILE_NAMES[FILE_COUNT] = {"mean.dat",   "sd.dat",       "lower.dat",   "upper.dat",
                                                   "fitted.dat", "outliers.dat", "summary.json"};

typedef struct {
  char path[PETSC_MAX_PATH_LEN], temporary_path[PETSC_MAX_PATH_LEN];
} output_file;

static vi_status check_errno(const char *path, int code, vi_error *error) {
  return code ? vi_set_petsc_error(error, VI_ERROR_SYSTEM, "cannot write %s: %s", path, strerror(code))
              : VI_OK;
}

static vi_status create_file(const output_file *file, size_t bytes, const char *text,
                             const char *const *inputs, vi_error *error) {
  struct stat existing, input;
  for (const bool exists = stat(file->path, &existing) == 0; exists && *inputs; inputs++)
    if (S_ISDIR(existing.st_mode) ||
        (stat(*inputs, &input) == 0 && input.st_dev == existing.st_dev && input.st_ino == existing.st_ino))
      return vi_set_petsc_error(error, VI_ERROR_INPUT,
                                "%s is an input or a directory; choose another path for the output",
                                file->path);
  const int descriptor = open(file->temporary_path, O_WRONLY | O_CREAT | O_TRUNC, 0666);
  if (descriptor < 0)
    return check_errno(file->path, errno, error);
  const bool succeeded =
      text ? write(descriptor, text, bytes) == (ssize_t)bytes
           : fallocate(descriptor, FALLOC_FL_KEEP_SIZE, 0, (off_t)bytes) == 0 || errno == EOPNOTSUPP;
  const int code = succeeded ? 0 : errno;
  return check_errno(file->path, close(descriptor) != 0 ? errno : code, error);
}

static PetscErrorCode write_vector(vi_error_scope *team, const char *path, Vec vector) {
  PetscViewer viewer;
  VI_TRY_COLLECTIVE(team, PetscViewerCreate(team->comm, &viewer));
  PetscCall(PetscViewerSetType(viewer, PETSCVIEWERBINARY));
  PetscCall(PetscViewerBinarySetSkipInfo(viewer, PETSC_TRUE));
  PetscCall(PetscViewerFileSetMode(viewer, FILE_MODE_APPEND));
  PetscCall(PetscViewerFileSetName(viewer, path));
  VI_TRY_COLLECTIVE(team, VecView(vector, viewer));
  VI_TRY_COLLECTIVE(team, PetscViewerDestroy(&viewer));
  return 0;
}

static vi_status write_temporary_files(vi_error_scope *team, const output_file *files,
                                       const vi_petsc_result *result, const char *json,
                                       const char *const *inputs, vi_error *error) {
  Vec vectors[VECTOR_COUNT] = {result->mean,  result->sd,     result->lower,
                               result->upper, result->fitted, result->outliers};
  for (size_t k = 0; k < FILE_COUNT && PetscGlobalRank == 0; k++) {
    const size_t length = k < 4 ? result->info.unknown_count : result->info.data_count;
    const size_t bytes = k == VECTOR_COUNT ? strlen(json) : 2 * sizeof(PetscInt) + sizeof(double) * length;
    VI_TRY(create_file(&files[k], bytes, k == VECTOR_COUNT ? json : nullptr, inputs, error));
  }
  for (size_t k = 0; k < VECTOR_COUNT; k++)
    if (write_vector(team, files[k].temporary_path, vectors[k]))
      return vi_set_petsc_error(error, VI_ERROR_SYSTEM, "cannot write %s", files[k].path);
  return VI_OK;
}

vi_status save_result(const char *directory, const vi_petsc_result *result, const char *json,
                      const char *const *inputs, vi_error *error) {
  output_file files[FILE_COUNT];
  vi_error_scope team;
  for (size_t k = 0; k < FILE_COUNT; k++) {
    snprintf(files[k].path, sizeof files[k].path, "%s/%s", directory, FILE_NAMES[k]);
    snprintf(files[k].temporary_path, sizeof files[k].temporary_path, "%s/.%s.part", directory,
             FILE_NAMES[k]);
  }
  vi_begin_error_scope(&team, PETSC_COMM_WORLD);
  vi_status status = PetscGlobalRank == 0 && mkdir(directory, 0777) != 0 && errno != EEXIST
                         ? check_errno(directory, errno, error)
                         : VI_OK;
  status = vi_end_error_scope(
      &team, status == VI_OK ? write_temporary_files(&team, files, result, json, inputs, error) : status,
      error);
  for (size_t k = 0; k < FILE_COUNT && PetscGlobalRank == 0; k++) {
    if (status == VI_OK && rename(files[k].temporary_path, files[k].path) != 0)
      status = check_errno(files[k].path, errno, error);
    unlink(files[k].temporary_path);
  }
  return vi_petsc_agree(PETSC_COMM_WORLD, status, error);
}
