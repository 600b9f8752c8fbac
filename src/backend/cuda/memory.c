/* Device memory, and transfers to and from pageable host memory. All threads copy a tile into a page-locked
 * buffer while the previous tile is on the bus, which is several times faster than the driver's own staging.
 */
#include "backend/cuda/session.h"

#include "base/simd.h"
#include <string.h>

/* Larger blocks bypass the stream-ordered pool, which is slow to grow. */
static constexpr size_t MAX_POOLED_BYTES = 64 << 20;

vi_status vi_get_cuda_free_bytes(vi_context *cx, double *byte_count) {
  VI_LOCK_CUDA_SESSION();
  size_t free_bytes, total_bytes;
  VI_TRY_CUDA(cx, cudaMemGetInfo, &free_bytes, &total_bytes);
  *byte_count = (double)free_bytes;
  return VI_OK;
}

vi_status vi_check_cuda_address(vi_context *cx, vi_matrix a) {
  VI_LOCK_CUDA_SESSION();
  struct cudaPointerAttributes attributes;
  VI_TRY_CUDA(cx, cudaPointerGetAttributes, &attributes, a.values);
  if (attributes.type != cudaMemoryTypeDevice && attributes.type != cudaMemoryTypeManaged)
    return VI_INPUT_ERROR(cx, "the address %p is not in GPU memory", (void *)a.values);
  if (attributes.device != vi_cuda.device_index)
    return VI_INPUT_ERROR(cx, "the matrix is on GPU %d, but this process solves on GPU %d", attributes.device,
                          vi_cuda.device_index);
  return VI_OK;
}

vi_status vi_allocate_cuda_memory(vi_context *cx, size_t byte_count, void **memory) {
  VI_LOCK_CUDA_SESSION();
  const cudaError_t status =
      byte_count > MAX_POOLED_BYTES
          ? cudaMalloc(memory, byte_count)
          : cudaMallocFromPoolAsync(memory, byte_count, vi_cuda.small_allocations, nullptr);
  if (status != cudaSuccess)
    *memory = nullptr;
  return vi_prefix_error(cx, vi_check_cuda(cx, status, "cudaMalloc"), "allocating %.3g GB of GPU memory",
                         (double)byte_count / 1e9);
}

void vi_release_cuda_memory(void *memory, size_t byte_count) {
  VI_LOCK_CUDA_SESSION();
  const cudaError_t status =
      byte_count > MAX_POOLED_BYTES ? cudaFree(memory) : cudaFreeAsync(memory, nullptr);
  vi_check_cuda(&(vi_context){}, status, "cudaFree"); /* It fails only after an error that was reported. */
}

/* The division of a column-major matrix into tiles that fit in a staging buffer. */
typedef struct {
  size_t tile_rows, tile_cols;
  size_t tiles_per_column, tile_count;
} tiling;

static tiling plan_tiles(vi_matrix a) {
  if (a.rows == 0 || a.cols == 0)
    return (tiling){};
  tiling plan = {.tile_rows = vi_min(a.rows, VI_STAGING_BUFFER_LENGTH)};
  plan.tile_cols = VI_STAGING_BUFFER_LENGTH / plan.tile_rows;
  plan.tiles_per_column = (a.rows + plan.tile_rows - 1) / plan.tile_rows;
  plan.tile_count = plan.tiles_per_column * ((a.cols + plan.tile_cols - 1) / plan.tile_cols);
  return plan;
}

static vi_matrix get_tile(vi_matrix a, tiling plan, size_t index) {
  const size_t first_row = index % plan.tiles_per_column * plan.tile_rows;
  const vi_matrix panel = vi_view_panel(a, index / plan.tiles_per_column * plan.tile_cols, plan.tile_cols);
  return vi_view_rows(panel, first_row, vi_min(plan.tile_rows, a.rows - first_row));
}

static vi_matrix get_staging_buffer(size_t buffer_index, vi_matrix tile) {
  return vi_as_matrix(vi_cuda.staging_memory + buffer_index * VI_STAGING_BUFFER_LENGTH, tile.rows, tile.cols);
}

/* Unlike vi_copy_matrix, this divides even a few long columns among all threads. */
static void copy_host_tile(vi_matrix source, vi_matrix destination) {
  VI_PARALLEL_FOR(
      source.rows * source.cols, j, source.cols, 1,
      memcpy(vi_get_column(destination, j), vi_get_column(source, j), source.rows * sizeof(double)));
}

static vi_status start_transfer(vi_context *cx, vi_matrix source, vi_matrix destination,
                                enum cudaMemcpyKind direction, cudaStream_t stream, size_t buffer_index) {
  VI_TRY_CUDA(cx, cudaMemcpy2DAsync, destination.values,
              (size_t)vi_get_leading_dimension(destination) * sizeof(double), source.values,
              (size_t)vi_get_leading_dimension(source) * sizeof(double), source.rows * sizeof(double),
              source.cols, direction, stream);
  VI_TRY_CUDA(cx, cudaEventRecord, vi_cuda.staging_events[buffer_index], stream);
  return VI_OK;
}

/* The other stream waits for each tile. So later computation sees it, and a later overlapping upload follows
 * the stream-ordered allocation of its destination. */
vi_status vi_upload_to_cuda(vi_context *cx, vi_matrix host_source, vi_matrix destination, bool overlap) {
  VI_LOCK_CUDA_SESSION();
  const tiling plan = plan_tiles(host_source);
  cudaStream_t stream = overlap ? vi_cuda.upload_stream : nullptr;
  cudaStream_t other_stream = overlap ? nullptr : vi_cuda.upload_stream;
  for (size_t index = 0; index < plan.tile_count; index++) {
    const size_t buffer_index = vi_cuda.next_staging_buffer++ % VI_STAGING_BUFFER_COUNT;
    const vi_matrix tile = get_tile(host_source, plan, index);
    const vi_matrix buffer = get_staging_buffer(buffer_index, tile);
    VI_TRY_CUDA(cx, cudaEventSynchronize, vi_cuda.staging_events[buffer_index]);
    copy_host_tile(tile, buffer);
    VI_TRY(start_transfer(cx, buffer, get_tile(destination, plan, index), cudaMemcpyHostToDevice, stream,
                          buffer_index));
    VI_TRY_CUDA(cx, cudaStreamWaitEvent, other_stream, vi_cuda.staging_events[buffer_index], 0);
  }
  return VI_OK;
}

/* Step k starts the transfer of tile k, and then copies tile k - 1 out of its buffer. */
vi_status vi_download_from_cuda(vi_context *cx, vi_matrix source, vi_matrix host_destination) {
  VI_LOCK_CUDA_SESSION();
  const tiling plan = plan_tiles(source);
  for (size_t step = 0; step <= plan.tile_count; step++) {
    if (step < plan.tile_count) {
      const vi_matrix tile = get_tile(source, plan, step);
      const size_t buffer_index = step % VI_STAGING_BUFFER_COUNT;
      VI_TRY(start_transfer(cx, tile, get_staging_buffer(buffer_index, tile), cudaMemcpyDeviceToHost, nullptr,
                            buffer_index));
    }
    if (step > 0) {
      const vi_matrix tile = get_tile(host_destination, plan, step - 1);
      const size_t buffer_index = (step - 1) % VI_STAGING_BUFFER_COUNT;
      VI_TRY_CUDA(cx, cudaEventSynchronize, vi_cuda.staging_events[buffer_index]);
      copy_host_tile(get_staging_buffer(buffer_index, tile), tile);
    }
  }
  return VI_OK;
}
