/* OpenBLAS maps a buffer of 128 MiB for each of its threads and for each concurrent caller, and retries for
 * ever if that fails. So under `ulimit -v` or `ulimit -d` the buffers are mapped before they are needed. */
#ifndef VI_BASE_BLAS_BUFFERS_H
#define VI_BASE_BLAS_BUFFERS_H

#include <stddef.h>

/* Returns how many threads the calling thread may use for BLAS: `thread_count`, or fewer under a limit. It is
 * 0 if there is no address space for one. */
size_t vi_reserve_blas_buffers(size_t thread_count);

/* Reads the limit again, and returns true if the calling thread may use BLAS at all. */
bool vi_prepare_blas();

#endif
