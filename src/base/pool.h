/* Region-based memory management. A pool frees all its allocations at once, so objects need no destructors
 * and an early return does not leak. An allocation failure is recorded in the pool: make several allocations,
 * and then call vi_check_allocation once. */
#ifndef VI_BASE_POOL_H
#define VI_BASE_POOL_H

#include "base/context.h"
#include <stdarg.h>
#include <stdatomic.h>

typedef struct vi_pool {
  struct vi_allocation_header *allocations;
  double failed_bytes; /* the size of the last failed request; 0 if none has failed */
  /* A retained pool whose list node could not be allocated. It must stay valid until the failure is checked.
   */
  struct vi_pool *unlinked_reference;
  atomic_size_t reference_count;
} vi_pool;

/* Declares a pool that is cleared at the end of the enclosing block. */
#define VI_SCRATCH(name) [[gnu::cleanup(vi_clear_pool)]] vi_pool name = {}

/* Creates a reference-counted pool. `owner` holds the first reference, or the caller does if it is nullptr.
 */
vi_pool *vi_create_pool(vi_pool *owner);

/* Adds a reference to `shared`, which is released when `owner` is cleared. */
void vi_retain_pool(vi_pool *owner, vi_pool *shared);

/* Transfers the caller's reference to `owner`. On failure, `shared` may have been freed. */
void vi_adopt_pool(vi_pool *owner, vi_pool *shared);

/* Drops a reference, and frees the pool if that was the last one. */
void vi_release_pool(vi_pool *shared);

/* Frees all allocations and drops all references that the pool holds. The pool can be used again. */
void vi_clear_pool(vi_pool *pool);

/* Each returns memory aligned for any SIMD instruction, or nullptr. Only vi_allocate_zeros and VI_NEW
 * initialise it.
 */
void *vi_allocate(vi_pool *pool, size_t count, size_t size);
void *vi_allocate_zeros(vi_pool *pool, size_t count, size_t size);
double *vi_allocate_doubles(vi_pool *pool, size_t count);
#define VI_NEW(pool, type, count) ((type *)vi_allocate_zeros(pool, count, sizeof(type)))

/* Allocates zeroed memory for another library's resource. `finalise` is called before the memory is freed. */
void *vi_allocate_with_finaliser(vi_pool *pool, size_t size, void (*finalise)(void *memory));

/* Ensures that a dynamic array, initially nullptr, has capacity for `count` items of `size` bytes. Returns
 * the array, which may have moved, or nullptr on failure. */
void *vi_reserve_capacity(vi_pool *pool, void *items, size_t count, size_t size);

/* sprintf and vsprintf into pool memory, in the C locale. */
char *vi_format_string(vi_pool *pool, const char *format, ...) VI_PRINTF(2);
char *vi_vformat_string(vi_pool *pool, const char *format, va_list arguments);

/* Records the pool's allocation failure in the context, and resets the pool's failure state. */
vi_status vi_report_allocation_failure(vi_context *cx, vi_pool *pool);

/* Returns an error if `pool` is nullptr or one of its allocations has failed since the last check. */
static inline vi_status vi_check_allocation(vi_context *cx, vi_pool *pool) {
  if (pool && pool->failed_bytes == 0)
    return VI_OK;
  return vi_report_allocation_failure(cx, pool) == VI_ERROR_TOO_LARGE ? VI_ERROR_TOO_LARGE : VI_ERROR_MEMORY;
}

/* Returns VI_ERROR_TOO_LARGE if `double_count` doubles exceed the process's memory limit. `description` is
 * the subject of the message. */
vi_status vi_require_memory(vi_context *cx, double double_count, const char *description);

/* Returns freed heap memory to the system if the next computation, on `double_count` doubles, is large. That
 * lowers the peak resident size. */
void vi_trim_heap(double double_count);

typedef struct {
  const char **items;
  size_t count;
} vi_warning_list;

void vi_append_warning(vi_pool *pool, vi_warning_list *warnings, const char *format, ...) VI_PRINTF(3);

#endif
