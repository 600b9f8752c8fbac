/* Passes the input to a reader after PREFIX, which selects the format, and uses it as each kind of file. */
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include <varinv/io.h>

#ifndef PREFIX
#define PREFIX ""
#endif

typedef enum { READ_CONTENTS, READ_DRAWS, READ_DATA } entry_point;

typedef struct {
  entry_point entry;
  const char *selector;      /* appended to the path */
  const char *options[4][2]; /* names and values; the value nullptr stands for the path */
} use_case;

static const use_case USE_CASES[] = {
    {READ_CONTENTS, ""},
    {READ_CONTENTS, ":2"},
    {READ_DRAWS, ""},
    {READ_DATA, "", {{"kernel", "decay"}}},
    {READ_DATA, ":a", {{"kernel", "drt"}}},
    {READ_DATA, "", {{"kernel", "saxs"}, {"each", "true"}}},
    {READ_DATA, "", {{"matrix"}}},
    {READ_DATA, "", {{"psf"}}},
    {READ_DATA, "", {{"model", "y~a*x"}, {"start", "a=1"}, {"by", "1"}}},
    {READ_DATA, "", {{"kernel", "abel"}, {"where", "c1!=a,c2>0"}, {"columns", "t=2,d=3,noise-group=1"}}},
    {READ_DATA, "", {{"kernel", "decay"}, {"by", "c1"}, {"decimal", "comma"}}},
};

static void run_use_case(const use_case *use, const char *path) {
  char name[60];
  snprintf(name, sizeof name, "%s%s", path, use->selector);
  vi_problem *problem = vi_problem_create();
  vi_job *job = nullptr;
  vi_error error;
  for (size_t k = 0; use->options[k][0]; k++)
    if (vi_set(problem, use->options[k][0], use->options[k][1] ? use->options[k][1] : path, &error) != VI_OK)
      abort();
  if (use->entry == READ_CONTENTS)
    vi_read_contents(problem, name, &(vi_contents){}, &error);
  else if (use->entry == READ_DRAWS)
    vi_job_diagnose(problem, (const char *[]){name, nullptr}, &job, &error);
  else
    vi_job_read(problem, name, &job, &error);
  vi_job_free(job);
  vi_problem_free(problem);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) { // NOLINT(misc-use-internal-linkage)
  char path[40];
  const int file = memfd_create("input", 0);
  if (write(file, PREFIX, sizeof PREFIX - 1) < 0 || write(file, bytes, size) < 0)
    abort();
  snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  run_use_case(&USE_CASES[size % (sizeof USE_CASES / sizeof *USE_CASES)], path);
  close(file);
  return 0;
}
