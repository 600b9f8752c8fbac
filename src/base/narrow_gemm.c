/* C += alpha A B for a narrow B: register-blocked matrix-vector kernels that read A once. */
#include "base/narrow_gemm.h"

#include "base/simd.h"
#include <omp.h>

/* The number of rows or columns of A that a kernel processes together. */
static constexpr int UNROLL = 4;

/* A column-major A with at most this many rows is partitioned among threads by columns instead of rows. */
static constexpr int MAX_SPLIT_K_ROWS = 2048;

static constexpr int MAX_TASK_ROWS = 1024;

/* The dot-product kernel, for a row-major `a` with at most UNROLL rows. */
VI_VECTORISED static void add_row_major_product(double alpha, vi_matrix a, vi_matrix b, vi_matrix c) {
  const double *row[UNROLL];
  for (size_t i = 0; i < UNROLL; i++)
    row[i] = &VI_AT(a, vi_min(i, a.rows - 1), 0);
  for (size_t j = 0; j < c.cols; j++) {
    const double *x = vi_get_column(b, j);
    vi_lanes lane_sums[UNROLL] = {};
    size_t k = 0;
    for (; k + VI_LANES <= a.cols; k += VI_LANES)
#pragma GCC unroll 4
      for (size_t i = 0; i < UNROLL; i++)
        VI_EACH_LANE(lane)
          lane_sums[i][lane] += row[i][k + lane] * x[k + lane];
    for (size_t i = 0; i < a.rows; i++) {
      double sum = vi_sum_lanes(lane_sums[i]);
      for (size_t tail = k; tail < a.cols; tail++)
        sum += row[i][tail] * x[tail];
      VI_AT(c, i, j) += alpha * sum;
    }
  }
}

/* The axpy kernel, for a column-major `a`. */
VI_VECTORISED static void add_column_major_product(double alpha, vi_matrix a, vi_matrix b, vi_matrix c) {
  for (size_t first = 0; first < a.cols; first += UNROLL)
    for (size_t j = 0; j < c.cols; j++) {
      const double *column[UNROLL];
      double factor[UNROLL];
      double *out = vi_get_column(c, j);
      for (size_t k = 0; k < UNROLL; k++) {
        column[k] = vi_get_column(a, vi_min(first + k, a.cols - 1));
        factor[k] = first + k < a.cols ? alpha * VI_AT(b, first + k, j) : 0;
      }
#pragma omp simd
      for (size_t i = 0; i < a.rows; i++)
        out[i] += factor[0] * column[0][i] + factor[1] * column[1][i] + factor[2] * column[2][i] +
                  factor[3] * column[3][i];
    }
}

/* Partitions the inner dimension (split-K). The number of partitions is fixed and their partial products are
 * added in order, so the result does not depend on the thread count. */
static void add_split_k_product(double alpha, vi_matrix a, vi_matrix b, vi_matrix c) {
  constexpr int PARTITION_COUNT = 16;
#pragma omp parallel for ordered schedule(static, 1)
  for (size_t partition = 0; partition < PARTITION_COUNT; partition++) {
    const size_t first = partition * a.cols / PARTITION_COUNT;
    const size_t count = (partition + 1) * a.cols / PARTITION_COUNT - first;
    alignas(64) double buffer[MAX_SPLIT_K_ROWS * VI_MAX_NARROW_COLUMNS] = {};
    const vi_matrix partial = vi_view_rows(vi_as_matrix(buffer, MAX_SPLIT_K_ROWS, c.cols), 0, c.rows);
    add_column_major_product(alpha, vi_view_columns(a, first, count), vi_view_rows(b, first, count), partial);
#pragma omp ordered
    vi_axpy(1, partial, c);
  }
}

void vi_gemm_narrow(double alpha, vi_matrix a, vi_matrix b, vi_matrix c) {
  const bool is_row_major = a.col_stride == 1;
  if (!is_row_major && a.rows <= MAX_SPLIT_K_ROWS) {
    add_split_k_product(alpha, a, b, c);
    return;
  }
  const size_t thread_count = (size_t)omp_get_max_threads();
  const size_t rows_per_thread = (a.rows + thread_count - 1) / thread_count;
  const size_t task_rows = is_row_major ? UNROLL : vi_min(rows_per_thread, MAX_TASK_ROWS);
#pragma omp parallel for
  for (size_t first = 0; first < a.rows; first += task_rows) {
    const size_t count = vi_min(task_rows, a.rows - first);
    if (is_row_major)
      add_row_major_product(alpha, vi_view_rows(a, first, count), b, vi_view_rows(c, first, count));
    else
      add_column_major_product(alpha, vi_view_rows(a, first, count), b, vi_view_rows(c, first, count));
  }
}
