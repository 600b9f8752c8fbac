#include "base/pool.h"

#include <malloc.h>
#include <math.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static constexpr int ALIGNMENT = 64;
static constexpr int HUGE_PAGE_BYTES = 2 << 20;

/* Requests up to this size skip the system calls that find the memory limit. */
static constexpr int MAX_UNCHECKED_BYTES = 64 << 20;

/* Stored immediately before each allocation. */
typedef struct vi_allocation_header {
  struct vi_allocation_header *next;
  void *malloc_address;
  vi_pool *retained_pool; /* released with this allocation; or nullptr */
  void (*finalise)(void *memory);
  size_t bytes;
} vi_allocation_header;

static double read_cgroup_limit() {
  FILE *file = fopen("/sys/fs/cgroup/memory.max", "r");
  if (!file)
    return INFINITY;
  char text[32];
  const double limit = fgets(text, sizeof text, file) ? strtod(text, nullptr) : 0;
  fclose(file);
  return limit > 0 ? limit : INFINITY;
}

/* Returns the minimum of the physical memory, the cgroup limit and the address-space limit, in bytes. */
static double get_memory_limit() {
  const double physical_bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
  double limit = fmin(physical_bytes, read_cgroup_limit());
  struct rlimit address_space;
  if (getrlimit(RLIMIT_AS, &address_space) == 0 && address_space.rlim_cur != RLIM_INFINITY)
    limit = fmin(limit, (double)address_space.rlim_cur);
  return limit;
}

static bool fits_in_memory(double bytes) {
  return bytes <= MAX_UNCHECKED_BYTES || bytes <= get_memory_limit();
}

vi_status vi_require_memory(vi_context *cx, double double_count, const char *description) {
  const double bytes = double_count * sizeof(double);
  if (fits_in_memory(bytes))
    return VI_OK;
  return VI_FAIL(cx, VI_ERROR_TOO_LARGE, "%s needs %.1f GB of memory, and %.1f GB is available", description,
                 bytes / 1e9, get_memory_limit() / 1e9);
}

void vi_trim_heap(double double_count) {
#ifdef __GLIBC__
  if (double_count > 4e6)
    malloc_trim(0);
#endif
}

vi_status vi_report_allocation_failure(vi_context *cx, vi_pool *pool) {
  const double bytes = pool ? pool->failed_bytes : sizeof *pool;
  if (pool)
    pool->failed_bytes = 0;
  VI_TRY(vi_require_memory(cx, bytes / sizeof(double), "one of the problem's arrays"));
  return VI_FAIL(cx, VI_ERROR_MEMORY, "out of memory: %.0f more bytes could not be allocated", bytes);
}

/* Aligns an allocation to a transparent huge page, because 4 KB page faults cost as much as several passes
 * over the array. A small address-dependent offset (cache colouring) avoids set conflicts between arrays. */
static char *align_to_huge_page(char *address, size_t bytes) {
  char *page = address + -(uintptr_t)address % HUGE_PAGE_BYTES;
#ifdef MADV_HUGEPAGE
  const size_t page_count = (bytes + HUGE_PAGE_BYTES / 2) / HUGE_PAGE_BYTES;
  madvise(page, page_count * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
#endif
  const uintptr_t colour = (uintptr_t)page / HUGE_PAGE_BYTES % 13;
  return page + colour * 5 * ALIGNMENT;
}

void *vi_allocate(vi_pool *pool, size_t count, size_t size) {
  if (!pool)
    return nullptr;
  const double requested_bytes = (double)count * (double)size; /* cannot overflow */
  const size_t bytes = count * size;
  const bool uses_huge_pages = bytes >= HUGE_PAGE_BYTES / 2;
  const size_t padding =
      (uses_huge_pages ? HUGE_PAGE_BYTES * 3 / 2 : 0) + sizeof(vi_allocation_header) + ALIGNMENT;
  char *address = fits_in_memory(requested_bytes) ? malloc(bytes + padding) : nullptr;
  if (!address) {
    pool->failed_bytes = fmax(requested_bytes, 1);
    return nullptr;
  }
  char *memory = uses_huge_pages ? align_to_huge_page(address, bytes) : address;
  memory += sizeof(vi_allocation_header);
  memory += -(uintptr_t)memory % ALIGNMENT;
  vi_allocation_header *header = (vi_allocation_header *)memory - 1;
  *header = (vi_allocation_header){.next = pool->allocations, .malloc_address = address, .bytes = bytes};
  pool->allocations = header;
  return memory;
}

void *vi_allocate_zeros(vi_pool *pool, size_t count, size_t size) {
  void *memory = vi_allocate(pool, count, size);
  return memory ? memset(memory, 0, count * size) : nullptr;
}

void *vi_allocate_with_finaliser(vi_pool *pool, size_t size, void (*finalise)(void *memory)) {
  void *memory = vi_allocate_zeros(pool, 1, size);
  if (memory)
    pool->allocations->finalise = finalise;
  return memory;
}

double *vi_allocate_doubles(vi_pool *pool, size_t count) { return vi_allocate(pool, count, sizeof(double)); }

static void free_allocation(vi_pool *pool, vi_allocation_header *header) {
  vi_allocation_header **link = &pool->allocations;
  while (*link != header)
    link = &(*link)->next;
  *link = header->next;
  free(header->malloc_address);
}

void *vi_reserve_capacity(vi_pool *pool, void *items, size_t count, size_t size) {
  vi_allocation_header *old_header = items ? (vi_allocation_header *)items - 1 : nullptr;
  if (old_header && old_header->bytes >= count * size)
    return items;
  void *new_items = vi_allocate(pool, 2 * count + 6, size);
  if (new_items && old_header) {
    memcpy(new_items, items, old_header->bytes);
    free_allocation(pool, old_header);
  }
  return new_items;
}

void vi_clear_pool(vi_pool *pool) {
  while (pool->allocations) {
    vi_allocation_header *header = pool->allocations;
    if (header->finalise)
      header->finalise(header + 1);
    vi_release_pool(header->retained_pool);
    free_allocation(pool, header);
  }
  vi_release_pool(pool->unlinked_reference);
  pool->unlinked_reference = nullptr;
}

/* Stores a reference to `shared` in the header of an empty allocation. Returns false if that fails. */
static bool link_reference(vi_pool *owner, vi_pool *shared) {
  if (!vi_allocate(owner, 0, 1))
    return false;
  owner->allocations->retained_pool = shared;
  return true;
}

vi_pool *vi_create_pool(vi_pool *owner) {
  vi_pool *pool = calloc(1, sizeof *pool);
  if (pool)
    atomic_init(&pool->reference_count, 1);
  if (!owner || (pool && link_reference(owner, pool)))
    return pool;
  free(pool);
  owner->failed_bytes = sizeof *pool;
  return nullptr;
}

void vi_retain_pool(vi_pool *owner, vi_pool *shared) {
  if (!shared || !owner)
    return;
  if (!link_reference(owner, shared))
    owner->unlinked_reference = shared;
  atomic_fetch_add(&shared->reference_count, 1);
}

void vi_adopt_pool(vi_pool *owner, vi_pool *shared) {
  vi_retain_pool(owner, shared);
  vi_release_pool(shared);
}

void vi_release_pool(vi_pool *shared) {
  if (!shared || atomic_fetch_sub(&shared->reference_count, 1) > 1)
    return;
  vi_clear_pool(shared);
  free(shared);
}

char *vi_vformat_string(vi_pool *pool, const char *format, va_list arguments) {
  VI_USE_C_LOCALE();
  va_list arguments_copy;
  va_copy(arguments_copy, arguments);
  const size_t size = (size_t)vsnprintf(nullptr, 0, format, arguments_copy) + 1;
  va_end(arguments_copy);
  char *text = vi_allocate(pool, size, 1);
  if (text)
    vsnprintf(text, size, format, arguments);
  return text;
}

char *vi_format_string(vi_pool *pool, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char *text = vi_vformat_string(pool, format, arguments);
  va_end(arguments);
  return text;
}

void vi_append_warning(vi_pool *pool, vi_warning_list *warnings, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const char *text = vi_vformat_string(pool, format, arguments);
  va_end(arguments);
  if (!text)
    return;
  const char **items = vi_reserve_capacity(pool, warnings->items, warnings->count + 1, sizeof *items);
  if (!items)
    return;
  warnings->items = items;
  items[warnings->count++] = text;
}
