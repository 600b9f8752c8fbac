/* What the atomic writer and the output directory's manifest share. */
#ifndef VI_IO_ATOMIC_WRITE_H
#define VI_IO_ATOMIC_WRITE_H

#include "io/write.h"

/* An output that has been written under a temporary name. */
typedef struct {
  const char *name; /* relative to the directory */
  char *path, *temporary_path;
} vi_staged_file;

/* Reports errno as "cannot ACTION PATH". */
vi_status vi_report_system_error(vi_context *cx, const char *action, const char *path);

/* True if the job read the file at `path`, under any name. */
bool vi_is_job_input(const vi_job *job, const char *path);

/* Deletes the outputs of the previous run that `files` do not replace, backs up the files in their way that
 * varinv did not write, and records `files` in the directory's manifest. */
vi_status vi_update_manifest(vi_context *cx, const vi_job *job, const char *directory,
                             const vi_staged_file *files, size_t count);

#endif
