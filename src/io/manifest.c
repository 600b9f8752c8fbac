/* An output directory's manifest lists the files that varinv wrote there, in the format of sha256sum. Only a
 * file that still has its listed checksum is ever deleted or overwritten. */
#include "base/text.h"
#include "io/atomic_write.h"
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <nettle/sha2.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char MANIFEST_NAME[] = ".varinv.sha256";
static constexpr size_t CHECKSUM_LENGTH = 2 * (size_t)SHA256_DIGEST_SIZE;

/* The outputs of version 0.1.0, which kept no manifest. It wrote only the figures after report.html. */
static const char LEGACY_PATTERN[] = "{summary.json,report.html,figures/"
                                     "*.svg,draws-[1-9]*.csv,{solution,fit,prediction,comparison,sensitivity,"
                                     "diagnostics}.csv,{mean,sd,lower,upper,x,fitted,fitted_sd}.npy}";
static constexpr time_t LEGACY_FIGURE_SECONDS = 10;

typedef struct {
  vi_pool *pool;
  const char *directory;
  vi_warning_list paths;    /* of the previous run's outputs */
  bool is_verified;         /* by their checksums */
  vi_warning_list manifest; /* the lines of the new one */
} directory_state;

/* Leaves `checksum` empty unless `path` is a readable regular file. */
static void compute_checksum(const char *path, char checksum[static CHECKSUM_LENGTH + 1]) {
  struct stat status;
  *checksum = '\0';
  const int descriptor =
      lstat(path, &status) == 0 && S_ISREG(status.st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  if (descriptor < 0)
    return;
  struct sha256_ctx state;
  uint8_t buffer[1 << 15];
  ssize_t count;
  sha256_init(&state);
  while ((count = read(descriptor, buffer, sizeof buffer)) > 0)
    sha256_update(&state, (size_t)count, buffer);
  close(descriptor);
  sha256_digest(&state, SHA256_DIGEST_SIZE, buffer);
  for (size_t k = 0; count == 0 && k < SHA256_DIGEST_SIZE; k++)
    vi_append_formatted(checksum, CHECKSUM_LENGTH + 1, "%02x", buffer[k]);
}

static const char *join_path(directory_state *state, const char *name) {
  const char *path = vi_format_string(state->pool, "%s/%s", state->directory, name);
  return path ? path : "";
}

static void list_verified_outputs(FILE *manifest, directory_state *state) {
  state->is_verified = true;
  for (char line[512]; fgets(line, sizeof line, manifest);) {
    *strchrnul(line, '\n') = '\0';
    if (strlen(line) <= CHECKSUM_LENGTH + 2 || strstr(line, ".."))
      continue;
    char checksum[CHECKSUM_LENGTH + 1];
    const char *path = join_path(state, line + CHECKSUM_LENGTH + 2);
    compute_checksum(path, checksum);
    if (strncmp(line, checksum, CHECKSUM_LENGTH) == 0)
      vi_append_warning(state->pool, &state->paths, "%s", path);
  }
}

static bool has_legacy_summary(directory_state *state) {
  char start[32] = "";
  FILE *summary = fopen(join_path(state, "summary.json"), "re");
  const bool is_summary = summary && fgets(start, sizeof start, summary) && strstr(start, "{\"format\": 1, ");
  if (summary)
    fclose(summary);
  return is_summary;
}

static void list_legacy_outputs(directory_state *state) {
  struct stat report, file;
  if (!has_legacy_summary(state) || stat(join_path(state, "report.html"), &report) != 0)
    return;
  char *pattern = vi_allocate(state->pool, 2 * strlen(state->directory) + 1 + sizeof LEGACY_PATTERN, 1);
  if (!pattern)
    return;
  char *end = pattern;
  for (const char *c = state->directory; *c; *end++ = *c++)
    if (strchr("\\*?[]{},", *c))
      *end++ = '\\';
  *end++ = '/';
  memcpy(end, LEGACY_PATTERN, sizeof LEGACY_PATTERN);
  glob_t matches = {};
  glob(pattern, GLOB_BRACE, nullptr, &matches);
  for (size_t k = 0; k < matches.gl_pathc; k++)
    if (lstat(matches.gl_pathv[k], &file) == 0 && S_ISREG(file.st_mode) &&
        file.st_mtime <= report.st_mtime + LEGACY_FIGURE_SECONDS)
      vi_append_warning(state->pool, &state->paths, "%s", matches.gl_pathv[k]);
  globfree(&matches);
}

/* Renames an existing file to the first unused name of PATH.old, PATH.old2 and so on. */
static vi_status back_up_file(vi_context *cx, const char *path) {
  struct stat status;
  if (lstat(path, &status) != 0)
    return VI_OK;
  char backup_path[PATH_MAX + 32];
  size_t number = 1;
  do
    snprintf(backup_path, sizeof backup_path, number == 1 ? "%s.old" : "%s.old%zu", path, number);
  while (number++, lstat(backup_path, &status) == 0);
  return rename(path, backup_path) == 0 ? VI_OK : vi_report_system_error(cx, "back up", path);
}

static void add_to_manifest(directory_state *state, const char *name, const char *path) {
  char checksum[CHECKSUM_LENGTH + 1];
  compute_checksum(path, checksum);
  vi_append_warning(state->pool, &state->manifest, "%s  %s\n", checksum, name);
}

static vi_status write_lines(vi_context *cx, const char *path, vi_warning_list lines) {
  FILE *stream = fopen(path, "we");
  if (!stream)
    return vi_report_system_error(cx, "create", path);
  for (size_t k = 0; k < lines.count; k++)
    fputs(lines.items[k], stream);
  const bool has_stream_error = ferror(stream);
  return fclose(stream) != 0 || has_stream_error ? vi_report_system_error(cx, "write", path) : VI_OK;
}

static bool is_staged(const vi_staged_file *files, size_t count, const char *path) {
  for (size_t k = 0; k < count; k++)
    if (strcmp(files[k].path, path) == 0)
      return true;
  return false;
}

/* A legacy output cannot be verified, so it is backed up and not deleted. */
static vi_status clear_directory(vi_context *cx, const vi_job *job, const directory_state *state,
                                 const vi_staged_file *files, size_t count) {
  for (size_t k = 0; k < count; k++)
    if (vi_find_name(state->paths.items, state->paths.count, files[k].path) == state->paths.count)
      VI_TRY(back_up_file(cx, files[k].path));
  for (size_t k = 0; k < state->paths.count; k++) {
    const char *path = state->paths.items[k];
    if (is_staged(files, count, path) || vi_is_job_input(job, path))
      continue;
    if (!state->is_verified)
      VI_TRY(back_up_file(cx, path));
    else if (unlink(path) != 0 && errno != ENOENT)
      return vi_report_system_error(cx, "delete", path);
  }
  return VI_OK;
}

vi_status vi_update_manifest(vi_context *cx, const vi_job *job, const char *directory,
                             const vi_staged_file *files, size_t count) {
  VI_SCRATCH(scratch);
  directory_state state = {.pool = &scratch, .directory = directory};
  const char *path = join_path(&state, MANIFEST_NAME);
  const char *temporary_path = vi_format_string(&scratch, "%s.%ld.part", path, (long)gettid());
  FILE *manifest = fopen(path, "re");
  if (manifest) {
    list_verified_outputs(manifest, &state);
    fclose(manifest);
  } else {
    list_legacy_outputs(&state);
  }
  for (size_t k = 0; k < count; k++)
    add_to_manifest(&state, files[k].name, files[k].temporary_path);
  /* An earlier output that this job reads stays, and a later run deletes it. */
  for (size_t k = 0; state.is_verified && k < state.paths.count; k++)
    if (vi_is_job_input(job, state.paths.items[k]))
      add_to_manifest(&state, state.paths.items[k] + strlen(directory) + 1, state.paths.items[k]);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_status status = write_lines(cx, temporary_path, state.manifest);
  if (status == VI_OK)
    status = clear_directory(cx, job, &state, files, count);
  if (status == VI_OK && rename(temporary_path, path) != 0)
    status = vi_report_system_error(cx, "replace", path);
  unlink(temporary_path);
  return status;
}
