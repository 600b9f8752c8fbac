/* Allocation failure injection and concurrent solves. The sanitized build also detects leaks on these paths.
 */
#include "support.h"

#include <dirent.h>
#include <execinfo.h>
#include <jansson.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <varinv/io.h>

static constexpr int BACKTRACE_DEPTH = 9;
static constexpr int HASH_TABLE_SIZE = 1 << 20;
static constexpr int MAX_CALL_SITES = 20000;

static thread_local long allocation_count;
static thread_local long failing_allocation; /* 1-based index, or 0 for none */

/* While is_recording is set, call_sites collects the index of the first allocation from each distinct
 * backtrace. */
static thread_local bool is_recording;
static long call_sites[MAX_CALL_SITES];
static size_t call_site_count;

static bool should_fail_allocation() {
  static bool seen[HASH_TABLE_SIZE];
  void *callers[BACKTRACE_DEPTH];
  uint64_t hash = 0;
  for (int k = is_recording ? backtrace(callers, BACKTRACE_DEPTH) : 0; k-- > 0;)
    hash = (hash ^ ((uintptr_t)callers[k] - (uintptr_t)should_fail_allocation)) * 0x9e3779b97f4a7c15;
  allocation_count++;
  if (is_recording && !seen[hash >> 44] && call_site_count < MAX_CALL_SITES) {
    seen[hash >> 44] = true;
    call_sites[call_site_count++] = allocation_count;
  }
  return allocation_count == failing_allocation;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, misc-use-internal-linkage): the linker's names */
void *__real_malloc(size_t bytes), *__real_calloc(size_t items, size_t size);
void *__wrap_malloc(size_t bytes) { return should_fail_allocation() ? nullptr : __real_malloc(bytes); }
void *__wrap_calloc(size_t items, size_t size) {
  return should_fail_allocation() ? nullptr : __real_calloc(items, size);
}
/* NOLINTEND(bugprone-reserved-identifier, misc-use-internal-linkage) */

/* Each job is a command, its data file or demo name, and NAME=VALUE options. A job is repeated for each of
 * its call sites, several hundred times, so its size and iteration limits should be as small as possible. The
 * first job takes the call sites that all share. */
static const char *const JOBS[] = {
    "solve table.csv columns=t=t,d=y kernel=blur:1 grid=0:20:8 prior=diff2 noise=gaussian extra=t area=1:4",
    "solve table.csv columns=t=t,d=y kernel=blur:1 grid=0:20:8 extra=t where=t>0",
    "solve table.csv columns=d=y matrix=H.mtx shape=2x3",
    "solve table.csv columns=t=t,d=y kernel=decay",
    "solve table.csv columns=t=t,d=y kernel=recovery grid=log:1:30:8 area=1:4",
    ("solve table.csv columns=t=t,d=y,noise-group=g kernel=blur:1 grid=0:20:8 noise=skew-t correlation=ar1 "
     "method=vb tol=1e-2"),
    "solve table.csv columns=t=t,d=y,sigma=t kernel=saxs prior=tv method=vb tol=1e-2",
    "solve table.csv columns=t=t,d=y kernel=abel grid=0:30:8 by=g method=tikhonov nonneg=true",
    "solve table.csv columns=d=y matrix=H.mtx noise=t check=true draws=10 chains=2 max-iter=20",
    "solve table.csv columns=d=y matrix=H.mtx engine=sparse prior=tv nonneg=true",
    "solve table.csv model=y~a*exp(-b*t) start=a=1,b=0.1 derive=c=a/b predict=t=0:9:4 noise=gaussian",
    "series table.csv model=y~a*exp(-b*t) start=a=1,b=0.1 method=lsq smooth-sets=true",
    "compare table.csv columns=d=y matrix=H.mtx prior=identity nu=4",
    "sensitivity table.csv columns=d=y matrix=H.mtx prior=identity noise=gaussian max-iter=10",
    "diagnose table.csv",
    "demo gravity size=12x8 prior=identity engine=cholesky noise=gaussian",
    "demo shaw size=300x160",
    "demo deblur size=12x12 engine=fourier",
    "demo deblur size=16x16 outlier-share=0.05 nonneg=true prior=tv max-iter=2 area=1:9",
    "demo deblur size=5x5 engine=krylov boundary=zero noise=t eta=0.01 max-iter=3",
};

static vi_status execute_command(const char *command, const char *source, vi_problem *problem, vi_job **job,
                                 vi_error *error) {
  if (strcmp(command, "diagnose") == 0)
    return vi_job_diagnose(problem, (const char *[]){source, nullptr}, job, error);
  if (strcmp(command, "series") == 0) { /* Enough files for compact results, and several that fail. */
    const char *paths[] = {"H.mtx", "H.mtx", "H.mtx", source,  source,
                           source,  source,  source,  "H.mtx", nullptr};
    const vi_status status = vi_job_read_files(problem, paths, job, error);
    return status == VI_OK ? vi_job_solve(*job, error) : status;
  }
  const vi_status status = strcmp(command, "demo") == 0 ? vi_job_demo(problem, source, job, error)
                                                        : vi_job_read(problem, source, job, error);
  if (status != VI_OK)
    return status;
  if (strcmp(command, "compare") == 0)
    return vi_job_compare(*job, (vi_rivals){"gaussian,t"}, error);
  if (strcmp(command, "sensitivity") == 0)
    return vi_job_sensitivity(*job, error);
  return vi_job_solve(*job, error);
}

static vi_status run_job(const char *specification, const char *report_path, char **json, vi_error *error) {
  char copy[200], *rest = strcpy(copy, specification); // NOLINT(clang-analyzer-security.insecureAPI.strcpy)
  const char *command = strsep(&rest, " ");
  const char *source = strsep(&rest, " ");
  const char *text = nullptr;
  vi_problem *problem = vi_problem_create();
  vi_job *job = nullptr;
  vi_status status = problem ? vi_set(problem, "threads", "1", error)
                             : (*error = (vi_error){VI_ERROR_MEMORY, "no memory"}).status;
  for (char *value; status == VI_OK && (value = strsep(&rest, " "));) {
    const char *name = strsep(&value, "=");
    status = vi_set(problem, name, value, error);
  }
  if (status == VI_OK)
    status = execute_command(command, source, problem, &job, error);
  if (status == VI_OK)
    status = vi_job_text(job, VI_PRINT_JSON, &text, error);
  if (status == VI_OK && report_path)
    status = vi_job_report(job, report_path, error);
  *json = status == VI_OK ? strdup(text) : nullptr;
  vi_job_free(job);
  vi_problem_free(problem);
  return status;
}

static size_t count_files() {
  DIR *directory = opendir(".");
  size_t file_count = 0;
  while (directory && readdir(directory))
    file_count++;
  assert_true(directory && closedir(directory) == 0);
  return file_count;
}

static void test_allocation_failures_are_handled(void **) {
  for (size_t k = 0; k < VI_COUNT(JOBS); k++) {
    char *expected, *actual;
    allocation_count = failing_allocation = 0;
    call_site_count = 0;
    is_recording = true;
    assert_ok(run_job(JOBS[k], "page.html", &expected, &test_error));
    is_recording = false;
    const size_t file_count = count_files();
    assert_true(call_site_count > 0);
    for (const long *call_site = call_sites; call_site < call_sites + call_site_count; call_site++) {
      allocation_count = 0;
      failing_allocation = *call_site;
      const vi_status status = run_job(JOBS[k], "page.html", &actual, &test_error);
      const bool is_unaffected = status == VI_OK && strcmp(actual, expected) == 0;
      const bool is_reported = status == VI_ERROR_MEMORY && strstr(test_error.message, "memory");
      if (!is_unaffected && !is_reported)
        fail_msg("%s: allocation %ld: %s", JOBS[k], failing_allocation,
                 status == VI_OK ? "the output differs" : test_error.message);
      assert_int_equal(count_files(), file_count);
      free(actual);
    }
    free(expected);
  }
  failing_allocation = 0;
}

static void *run_all_jobs(void *outputs) {
  for (size_t k = 0; k < VI_COUNT(JOBS); k++)
    run_job(JOBS[k], nullptr, (char **)outputs + k, &(vi_error){});
  return nullptr;
}

static void test_concurrent_solves_match_serial(void **) {
  char *outputs[4][VI_COUNT(JOBS)];
  pthread_t threads[3];
  run_all_jobs(outputs[3]);
  for (size_t t = 0; t < 3; t++)
    assert_int_equal(pthread_create(&threads[t], nullptr, run_all_jobs, outputs[t]), 0);
  for (size_t t = 0; t < 3; t++)
    assert_int_equal(pthread_join(threads[t], nullptr), 0);
  for (size_t t = 0; t < 4; t++)
    for (size_t k = 0; k < VI_COUNT(JOBS); k++) {
      assert_non_null(outputs[t][k]);
      assert_string_equal(outputs[t][k], outputs[3][k]);
      free(outputs[t][k]);
    }
}

static int write_files(void **state) {
  static char directory[] = "failures-XXXXXX";
  *state = directory;
  if (!mkdtemp(directory) || chdir(directory) != 0)
    return 1;
  FILE *table = fopen("table.csv", "w"), *matrix = fopen("H.mtx", "w");
  if (!table || !matrix)
    abort();
  fputs("t,y,g\n", table);
  fputs("%%MatrixMarket matrix coordinate real general\n24 6 48\n", matrix);
  for (int i = 0; i < 24; i++) {
    fprintf(table, "%g,%g,%d\n", 0.5 + i, exp(-i / 8.0) + 0.02 * sin(i * i), i % 2);
    fprintf(matrix, "%d %d 0.6\n%d %d 0.3\n", i + 1, i / 5 + 1, i + 1, i / 5 + 2);
  }
  return fclose(table) | fclose(matrix);
}

static int remove_files(void **state) {
  return unlink("table.csv") | unlink("H.mtx") | unlink("page.html") | chdir("..") | rmdir(*state);
}

/* An optional argument is a pattern of the test names to run. */
int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(test_allocation_failures_are_handled),
                                     cmocka_unit_test(test_concurrent_solves_match_serial)};
  if (argc > 1)
    cmocka_set_test_filter(argv[1]);
  json_set_alloc_funcs(__wrap_malloc, free);
  return cmocka_run_group_tests(tests, write_files, remove_files);
}
