/* CSR assembly, and the sparse matrix-vector products y = A x and x += A' y. */
#include "operator/csr_matrix.h"

#include "base/simd.h"
#include <omp.h>

static constexpr int TASK_ROWS = 128;
static constexpr int MAX_PARTITIONS = 8;

vi_status vi_create_csr_matrix(vi_context *cx, vi_pool *pool, size_t max_rows, size_t cols,
                               size_t max_entries, vi_csr_matrix *a) {
  if (max_entries > INT32_MAX)
    return VI_FAIL(cx, VI_ERROR_TOO_LARGE, "a sparse matrix may have at most %d entries, not %zu", INT32_MAX,
                   max_entries);
  *a = (vi_csr_matrix){.cols = cols,
                       .row_start = VI_NEW(pool, uint32_t, max_rows + 2),
                       .column = vi_allocate(pool, max_entries, sizeof(uint32_t)),
                       .value = vi_allocate_doubles(pool, max_entries)};
  return vi_check_allocation(cx, pool);
}

void vi_append_csr_entry(vi_csr_matrix *a, size_t column, double value) {
  const size_t entry = a->row_start[a->rows + 1]++;
  a->column[entry] = (uint32_t)column;
  a->value[entry] = value;
}

void vi_finish_csr_row(vi_csr_matrix *a) {
  a->rows++;
  a->row_start[a->rows + 1] = a->row_start[a->rows];
}

vi_status vi_convert_dense_to_csr(vi_context *cx, vi_pool *pool, vi_matrix dense, vi_csr_matrix *a) {
  size_t nonzero_count = 0;
  for (size_t i = 0; i < dense.rows; i++)
    for (size_t j = 0; j < dense.cols; j++)
      nonzero_count += VI_AT(dense, i, j) != 0;
  VI_TRY(vi_create_csr_matrix(cx, pool, dense.rows, dense.cols, nonzero_count, a));
  for (size_t i = 0; i < dense.rows; i++) {
    for (size_t j = 0; j < dense.cols; j++)
      if (VI_AT(dense, i, j) != 0)
        vi_append_csr_entry(a, j, VI_AT(dense, i, j));
    vi_finish_csr_row(a);
  }
  return VI_OK;
}

/* Computes at most TASK_ROWS rows of the product. Four accumulators hide the latency of the additions. */
static void multiply_row_block(const vi_csr_matrix *a, size_t first_row, vi_matrix x, vi_matrix out) {
  const uint32_t *column = a->column;
  const double *value = a->value;
  for (size_t j = 0; j < x.cols; j++)
    for (size_t i = first_row; i < vi_min(first_row + TASK_ROWS, a->rows); i++) {
      const double *in = vi_get_column(x, j);
      double sums[4] = {};
      size_t entry = a->row_start[i];
      for (; entry + 4 <= a->row_start[i + 1]; entry += 4)
        for (size_t k = 0; k < 4; k++)
          sums[k] += value[entry + k] * in[column[entry + k]];
      for (; entry < a->row_start[i + 1]; entry++)
        sums[0] += value[entry] * in[column[entry]];
      vi_get_column(out, j)[i] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
}

void vi_apply_csr(const vi_csr_matrix *a, vi_matrix x, vi_matrix out) {
  VI_PARALLEL_FOR(a->row_start[a->rows] * x.cols, first_row, a->rows, TASK_ROWS,
                  multiply_row_block(a, first_row, x, out));
}

/* In the adjoint product, each partition of the rows accumulates into a private vector. The count is limited
 * so that summing those vectors costs little compared with the product. */
static size_t get_max_partition_count(const vi_csr_matrix *a) {
  const size_t count = a->row_start[a->rows] / (2 * a->cols + VI_MIN_PARALLEL_WORK);
  return vi_min(vi_max(count, 1), MAX_PARTITIONS);
}

size_t vi_get_csr_workspace_size(const vi_csr_matrix *a) {
  return (get_max_partition_count(a) - 1) * a->cols;
}

/* Partition 0 adds to `out`, and each other partition overwrites its own vector in `workspace`. */
static void scatter_partition(const vi_csr_matrix *a, double factor, size_t partition, size_t partition_count,
                              const double *y, double *out, double *workspace) {
  const uint32_t *column = a->column;
  const double *value = a->value;
  if (partition > 0) {
    out = workspace + (partition - 1) * a->cols;
    vi_fill_matrix(vi_as_column(out, a->cols), 0);
  }
  const size_t end_row = (partition + 1) * a->rows / partition_count;
  for (size_t i = partition * a->rows / partition_count; i < end_row; i++) {
    const double multiplier = factor * y[i];
    const size_t end = a->row_start[i + 1];
    for (size_t entry = a->row_start[i]; entry < end; entry++)
      out[column[entry]] += value[entry] * multiplier;
  }
}

void vi_add_csr_adjoint_product(const vi_csr_matrix *a, double factor, vi_matrix y, vi_matrix out,
                                double *workspace) {
  const size_t partition_count = vi_min(get_max_partition_count(a), (size_t)omp_get_max_threads());
  for (size_t j = 0; j < y.cols; j++) {
    double *sum = vi_get_column(out, j);
    VI_PARALLEL_FOR(
        partition_count * VI_MIN_PARALLEL_WORK, partition, partition_count, 1,
        scatter_partition(a, factor, partition, partition_count, vi_get_column(y, j), sum, workspace));
    for (size_t partition = 1; partition < partition_count; partition++) {
      const double *partial = workspace + (partition - 1) * a->cols;
      VI_FOR_EACH(i, a->cols, sum[i] += partial[i]);
    }
  }
}
