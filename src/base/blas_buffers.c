/* OpenBLAS never unmaps a buffer that is freed, but keeps it for the next request. */
#include "base/blas_buffers.h"

#include "base/context.h"
#include <cblas.h>
#include <omp.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* OpenBLAS exports these without declaring them in its headers. */
void *blas_memory_alloc(int position);
void blas_memory_free(void *buffer);

static constexpr size_t BUFFER_SIZE = (128 << 20) + 4096;
static constexpr size_t MAX_BUFFER_COUNT = 256;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t key_once = PTHREAD_ONCE_INIT;
static pthread_key_t exit_key;
static size_t mapped_count;      /* a lower bound on OpenBLAS's buffers */
static size_t max_granted_count; /* OpenBLAS's own threads hold at most this many buffers */
static size_t total_granted_count;
static thread_local rlim_t limit; /* cached, because the system call is too slow for inner loops; or 0 */
static thread_local size_t granted_count; /* the threads that this host thread may use */

static rlim_t get_address_limit() {
  struct rlimit address_space = {RLIM_INFINITY}, data = {RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &address_space);
  getrlimit(RLIMIT_DATA, &data);
  return address_space.rlim_cur < data.rlim_cur ? address_space.rlim_cur : data.rlim_cur;
}

static bool can_map_buffer() {
  void *buffer = mmap(nullptr, BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return buffer != MAP_FAILED && munmap(buffer, BUFFER_SIZE) == 0;
}

/* Holds buffers until `target_count` are in use at once. Each of OpenBLAS's own threads holds one already. */
static void map_buffers(size_t target_count) {
  void *buffers[MAX_BUFFER_COUNT];
  const size_t worker_count = (size_t)openblas_get_num_threads();
  size_t held_count = 0;
  mapped_count = vi_max(mapped_count, worker_count);
  if (target_count <= mapped_count)
    return;
  /* If other host threads have been granted buffers, those may be in use, and any request may map one. */
  const size_t unused_count = total_granted_count == granted_count ? mapped_count - worker_count : 0;
  while (worker_count + held_count < target_count && held_count < MAX_BUFFER_COUNT &&
         (held_count < unused_count || can_map_buffer()))
    buffers[held_count++] = blas_memory_alloc(0);
  mapped_count = vi_max(mapped_count, worker_count + held_count);
  while (held_count > 0)
    blas_memory_free(buffers[--held_count]);
}

static void release_grant(void *) {
  pthread_mutex_lock(&mutex);
  total_granted_count -= granted_count;
  pthread_mutex_unlock(&mutex);
}

static void create_exit_key() { pthread_key_create(&exit_key, release_grant); }

static size_t count_required_buffers(size_t thread_count) {
  return vi_max(max_granted_count, thread_count) + total_granted_count - granted_count + thread_count;
}

size_t vi_reserve_blas_buffers(size_t thread_count) {
  if (limit == RLIM_INFINITY || thread_count <= granted_count || omp_in_parallel())
    return thread_count;
  if (limit == 0) {
    limit = get_address_limit();
    if (limit == RLIM_INFINITY)
      return thread_count;
  }
  /* Two buffers for each thread take at most half of the limit. */
  size_t count = vi_min(thread_count, vi_max(limit / (4 * BUFFER_SIZE), 1));
  if (count <= granted_count)
    return granted_count;
  pthread_once(&key_once, create_exit_key);
  pthread_setspecific(exit_key, &granted_count);
  pthread_mutex_lock(&mutex);
  map_buffers(count_required_buffers(count));
  while (count > granted_count && count_required_buffers(count) > mapped_count)
    count--;
  total_granted_count += count - granted_count;
  max_granted_count = vi_max(max_granted_count, count);
  granted_count = count;
  pthread_mutex_unlock(&mutex);
  return count;
}

bool vi_prepare_blas() {
  limit = 0;
  return vi_reserve_blas_buffers(1) > 0;
}
