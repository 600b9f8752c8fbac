/* PETSc's binary files. Every call is collective, and all ranks return the same status. */
#ifndef VI_PETSC_COMMAND_FILES_H
#define VI_PETSC_COMMAND_FILES_H

#include <varinv/petsc.h>

vi_status load_matrix(const char *path, Mat *matrix, vi_error *error);
vi_status load_vector(const char *path, Vec *vector, vi_error *error);

/* Writes the vectors, and summary.json with the text `json`, atomically. `inputs` ends with nullptr.
 */
vi_status save_result(const char *directory, const vi_petsc_result *result, const char *json,
                      const char *const *inputs, vi_error *error);

#endif
