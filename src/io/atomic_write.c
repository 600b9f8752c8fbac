/* Atomic output: files are written under temporary names, and renamed only when all are complete. */
#include "io/atomic_write.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

vi_status vi_report_system_error(vi_context *cx, const char *action, const char *path) {
  return VI_FAIL(cx, VI_ERROR_SYSTEM, "cannot %s %s: %s", action, path, strerror(errno));
}

vi_status vi_flush_stream(vi_context *cx, FILE *stream) {
  return fflush(stream) != 0 || ferror(stream) ? vi_report_system_error(cx, "write", "the output") : VI_OK;
}

static vi_status create_parent_directories(vi_context *cx, char *path) {
  for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    if (mkdir(path, 0777) != 0 && errno != EEXIST)
      return vi_report_system_error(cx, "create", path);
    *slash = '/';
  }
  return VI_OK;
}

bool vi_is_job_input(const vi_job *job, const char *path) {
  struct stat file, input_file;
  if (stat(path, &file) != 0)
    return false;
  for (const vi_input *input = job->inputs; input; input = input->next)
    if (*input->table.sha256 && stat(input->table.path, &input_file) == 0 &&
        input_file.st_dev == file.st_dev && input_file.st_ino == file.st_ino)
      return true;
  return false;
}

static vi_status check_output_path(vi_context *cx, const vi_job *job, const char *path) {
  struct stat file;
  if (stat(path, &file) == 0 && S_ISDIR(file.st_mode))
    return VI_INPUT_ERROR(cx, "%s is a directory; choose another path for the output", path);
  if (vi_is_job_input(job, path))
    return VI_INPUT_ERROR(cx, "%s is one of the inputs; choose another path for the output", path);
  return VI_OK;
}

static vi_status write_temporary_file(vi_context *cx, const vi_staged_file *staged,
                                      const vi_output_file *file, const vi_output *output) {
  VI_TRY(check_output_path(cx, output->job, staged->path));
  VI_TRY(create_parent_directories(cx, staged->temporary_path));
  FILE *stream = fopen(staged->temporary_path, "w");
  if (!stream)
    return vi_report_system_error(cx, "create", staged->path);
  vi_output file_output = *output;
  file_output.file = file;
  const vi_status status = file->write(cx, &file_output, stream);
  const bool has_stream_error = ferror(stream);
  if ((fclose(stream) != 0 || has_stream_error) && status == VI_OK)
    return vi_report_system_error(cx, "write", staged->path);
  return status == VI_OK ? vi_report_progress(cx, "writing", 1) : status;
}

static vi_status make_paths(vi_context *cx, vi_pool *pool, const char *directory, const char *name,
                            vi_staged_file *staged) {
  staged->name = name;
  staged->path =
      directory ? vi_format_string(pool, "%s/%s", directory, name) : vi_format_string(pool, "%s", name);
  VI_TRY(vi_check_allocation(cx, pool));
  const char *slash = strrchr(staged->path, '/');
  const char *base_name = slash ? slash + 1 : staged->path;
  staged->temporary_path = vi_format_string(pool, "%.*s.%s.%ld.part", (int)(base_name - staged->path),
                                            staged->path, base_name, (long)gettid());
  return vi_check_allocation(cx, pool);
}

vi_status vi_write_files(vi_context *cx, vi_destination destination, const vi_output_file *files,
                         size_t count, const vi_output *output) {
  VI_SCRATCH(scratch);
  VI_USE_C_LOCALE();
  if (destination.directory && !*destination.directory)
    return VI_INPUT_ERROR(cx, "the output directory has no name");
  vi_staged_file *staged = VI_NEW(&scratch, vi_staged_file, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t k = 0; k < count; k++)
    VI_TRY(make_paths(cx, &scratch, destination.directory, files[k].name, &staged[k]));
  vi_status status = VI_OK;
  for (size_t k = 0; k < count && status == VI_OK; k++)
    status = write_temporary_file(cx, &staged[k], &files[k], output);
  if (status == VI_OK && destination.has_manifest)
    status = vi_update_manifest(cx, output->job, destination.directory, staged, count);
  for (size_t k = 0; k < count; k++) {
    if (status == VI_OK && rename(staged[k].temporary_path, staged[k].path) != 0)
      status = vi_report_system_error(cx, "replace", staged[k].path);
    unlink(staged[k].temporary_path);
  }
  return status;
}
