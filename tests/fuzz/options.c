/* Parses lines of NAME VALUE as options, and builds the model of a small table from them. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <varinv/io.h>

static bool cancel_immediately(void *, const char *, double) { return false; }

/* Values may name files, so paths outside the working directory are rejected. */
static bool set_options(vi_problem *problem, char *text) {
  if (strstr(text, "..") || strstr(text, " /"))
    return false;
  for (char *line; (line = strsep(&text, "\n"));) {
    const char *name = strsep(&line, " ");
    if (strcmp(name, "threads") != 0)
      vi_set(problem, name, line ? line : "true", nullptr);
  }
  return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) { // NOLINT(misc-use-internal-linkage)
  static const double VALUES[] = {1, 9.1, 1, 2, 6.2, 1, 3, 4.4, 1, 4, 2.8, 2, 5, 2.1, 2, 6, 1.3, 2};
  static const char *const NAMES[] = {"t", "y", "g"};
  const vi_contents table = {
      .values = vi_row_major(VALUES, 6, 3), .names = NAMES, .axes = 2, .shape = {6, 3}};
  char *text = strndup((const char *)bytes, size);
  vi_problem *problem = vi_problem_create();
  vi_job *job = nullptr;
  vi_set_monitor(problem, cancel_immediately, nullptr);
  if (set_options(problem, text) && vi_job_create(problem, &table, (vi_array){}, &job, nullptr) == VI_OK)
    vi_job_solve(job, nullptr);
  vi_job_free(job);
  vi_problem_free(problem);
  free(text);
  return 0;
}
