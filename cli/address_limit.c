/* OpenBLAS maps 128 MiB for each thread when it is loaded, and retries for ever if `ulimit -v` prevents that.
 * This runs before any library's constructor, and restarts the command with as many threads as fit. */
#include "arguments.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* As in the library: two buffers for each thread, in at most half of the limit. */
static constexpr size_t BYTES_PER_THREAD = 2 * (size_t)(128 << 20);
static constexpr size_t MIN_WORKING_BYTES = 16 << 20;
static const char THREAD_VARIABLE[] = "OMP_NUM_THREADS=";

static rlim_t get_address_limit() {
  struct rlimit address_space = {RLIM_INFINITY}, data = {RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &address_space);
  getrlimit(RLIMIT_DATA, &data);
  return address_space.rlim_cur < data.rlim_cur ? address_space.rlim_cur : data.rlim_cur;
}

static void require_one_thread(rlim_t limit) {
  const size_t size = BYTES_PER_THREAD + MIN_WORKING_BYTES;
  void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory != MAP_FAILED && munmap(memory, size) == 0)
    return;
  dprintf(STDERR_FILENO,
          "varinv: the memory limit of %zu MiB (ulimit -v or -d) leaves less than the %zu MiB that OpenBLAS "
          "needs\n",
          (size_t)limit >> 20, size >> 20);
  _exit(EXIT_BAD_INPUT);
}

/* The C library has not yet set `environ`. */
static void limit_thread_count(int, char **argv, char **environment) {
  const rlim_t limit = get_address_limit();
  if (limit == RLIM_INFINITY)
    return;
  require_one_thread(limit);
  const long max_count = limit < 2 * BYTES_PER_THREAD ? 1 : (long)(limit / (2 * BYTES_PER_THREAD));
  size_t variable_count = 0;
  long count = 0;
  for (; environment[variable_count]; variable_count++)
    if (count == 0 && strncmp(environment[variable_count], THREAD_VARIABLE, strlen(THREAD_VARIABLE)) == 0)
      count = strtol(environment[variable_count] + strlen(THREAD_VARIABLE), nullptr, 10);
  if ((count > 0 ? count : sysconf(_SC_NPROCESSORS_CONF)) <= max_count)
    return;
  char setting[64];
  char **new_environment = calloc(variable_count + 2, sizeof(char *));
  if (!new_environment)
    return;
  cpu_set_t processors;
  if (count <= 0 && sched_getaffinity(0, sizeof processors, &processors) == 0)
    count = CPU_COUNT(&processors);
  snprintf(setting, sizeof setting, "%s%ld", THREAD_VARIABLE,
           count > 0 && count < max_count ? count : max_count);
  new_environment[0] = setting; /* The first of two settings counts. */
  memcpy(new_environment + 1, environment, variable_count * sizeof(char *));
  execve("/proc/self/exe", argv, new_environment);
  free(new_environment);
}

[[gnu::used,
  gnu::section(".preinit_array")]] static void (*const PREINIT_FUNCTION)(int, char **,
                                                                         char **) = limit_thread_count;
