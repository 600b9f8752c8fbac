#include "base/matrix.h"

#include "base/narrow_gemm.h"
#include "base/simd.h"
#include <cblas.h>
#include <limits.h>
#include <math.h>
#include <string.h>

/* The side of a cache tile in a transposing copy. */
static constexpr int TILE_SIZE = 16;

/* The number of contiguous entries in one task of a parallel reduction. */
static constexpr size_t CHUNK_SIZE = 1 << 14;

vi_array vi_row_major(const double *values, size_t rows, size_t cols) {
  return (vi_array){.values = values, .rows = rows, .cols = cols, .row_stride = cols, .col_stride = 1};
}

vi_array vi_column_major(const double *values, size_t rows, size_t cols) {
  return vi_as_array(vi_as_matrix(values, rows, cols));
}

vi_array vi_vector(const double *values, size_t size) { return vi_column_major(values, size, 1); }

vi_matrix vi_allocate_matrix(vi_pool *pool, size_t rows, size_t cols) {
  return vi_as_matrix(vi_allocate(pool, rows, cols * sizeof(double)), rows, cols);
}

vi_matrix vi_allocate_zero_matrix(vi_pool *pool, size_t rows, size_t cols) {
  return vi_as_matrix(vi_allocate_zeros(pool, rows, cols * sizeof(double)), rows, cols);
}

vi_matrix vi_clone_matrix(vi_pool *pool, vi_matrix a) {
  const vi_matrix copy = vi_allocate_matrix(pool, a.rows, a.cols);
  if (copy.values)
    vi_copy_matrix(a, copy);
  return copy;
}

static bool is_column_major(vi_matrix a) {
  return a.row_stride == 1 && (a.cols <= 1 || a.col_stride >= a.rows);
}

/* Returns `a` if it is column-major, and otherwise its transpose. */
static vi_matrix view_in_storage_order(vi_matrix a) { return is_column_major(a) ? a : vi_view_transpose(a); }

vi_matrix vi_borrow_matrix(vi_pool *pool, vi_array array) {
  const vi_matrix view = {.values = (double *)array.values,
                          .rows = array.rows,
                          .cols = array.cols,
                          .row_stride = array.row_stride,
                          .col_stride = array.col_stride};
  return is_column_major(view_in_storage_order(view)) ? view : vi_clone_matrix(pool, view);
}

static void copy_panel(vi_matrix source, vi_matrix destination) {
  if (source.row_stride == 1 && destination.row_stride == 1) {
    for (size_t j = 0; j < destination.cols; j++)
      memcpy(vi_get_column(destination, j), vi_get_column(source, j), destination.rows * sizeof(double));
    return;
  }
  for (size_t first_row = 0; first_row < destination.rows; first_row += TILE_SIZE)
    for (size_t j = 0; j < destination.cols; j++)
      for (size_t i = first_row; i < vi_min(first_row + TILE_SIZE, destination.rows); i++)
        VI_AT(destination, i, j) = VI_AT(source, i, j);
}

void vi_copy_matrix(vi_matrix source, vi_matrix destination) {
  if (!is_column_major(destination)) {
    source = vi_view_transpose(source);
    destination = vi_view_transpose(destination);
  }
  if (source.values == destination.values || destination.rows == 0)
    return;
  VI_PARALLEL_FOR(destination.rows * destination.cols, j, destination.cols, TILE_SIZE,
                  copy_panel(vi_view_panel(source, j, TILE_SIZE), vi_view_panel(destination, j, TILE_SIZE)));
}

void vi_fill_matrix(vi_matrix a, double value) {
  a = view_in_storage_order(a);
  for (size_t j = 0; j < a.cols; j++)
    for (size_t i = 0; i < a.rows; i++)
      vi_get_column(a, j)[i] = value;
}

void vi_set_identity(vi_matrix a) {
  vi_fill_matrix(a, 0);
  for (size_t i = 0; i < vi_min(a.rows, a.cols); i++)
    VI_AT(a, i, i) = 1;
}

void vi_scale_matrix(vi_matrix a, double factor) {
  a = view_in_storage_order(a);
  for (size_t j = 0; j < a.cols; j++)
    for (size_t i = 0; i < a.rows; i++)
      vi_get_column(a, j)[i] *= factor;
}

void vi_axpy(double factor, vi_matrix a, vi_matrix b) {
  for (size_t j = 0; j < a.cols; j++)
    for (size_t i = 0; i < a.rows; i++)
      vi_get_column(b, j)[i] += factor * vi_get_column(a, j)[i];
}

void vi_symmetrise_from_lower(vi_matrix a) {
  for (size_t first = 0; first < a.cols; first += TILE_SIZE)
    for (size_t i = first; i < a.rows; i++)
      for (size_t j = first; j < vi_min(first + TILE_SIZE, i); j++)
        VI_AT(a, j, i) = VI_AT(a, i, j);
}

double vi_dot(const double *a, const double *b, size_t count) { return cblas_ddot((int)count, a, 1, b, 1); }

double vi_sum_squares(vi_matrix a) {
  a = view_in_storage_order(a);
  double sum = 0;
  for (size_t j = 0; j < a.cols; j++)
    sum += vi_dot(vi_get_column(a, j), vi_get_column(a, j), a.rows);
  return sum;
}

VI_VECTORISED void vi_add_row_squares(vi_matrix a, double factor, double *sums) {
  for (size_t j = 0; j < a.cols; j++) {
    const double *column = vi_get_column(a, j);
#pragma omp simd
    for (size_t i = 0; i < a.rows; i++)
      sums[i] += factor * column[i] * column[i];
  }
}

/* Returns the bit pattern of max |values[i]|. Without the sign bit, IEEE doubles have the order of their bit
 * patterns, with infinity and NaN above all finite values. */
VI_VECTORISED static long long find_max_abs_bits(const double *values, size_t count) {
  long long max_bits = 0;
  for (size_t i = 0; i < count; i++) {
    long long bits;
    memcpy(&bits, &values[i], sizeof bits);
    bits &= LLONG_MAX;
    max_bits = bits > max_bits ? bits : max_bits;
  }
  return max_bits;
}

double vi_compute_max_abs(vi_matrix a) {
  a = view_in_storage_order(a);
  const bool is_contiguous = a.col_stride == a.rows;
  const size_t entry_count = a.rows * a.cols;
  const size_t chunk_size = is_contiguous ? CHUNK_SIZE : vi_max(a.rows, 1);
  long long max_bits = 0;
#pragma omp parallel for reduction(max : max_bits) if (entry_count > VI_MIN_PARALLEL_WORK)
  for (size_t first = 0; first < entry_count; first += chunk_size) {
    const double *chunk = is_contiguous ? a.values + first : vi_get_column(a, first / chunk_size);
    const long long bits = find_max_abs_bits(chunk, vi_min(chunk_size, entry_count - first));
    max_bits = bits > max_bits ? bits : max_bits;
  }
  double max_abs;
  memcpy(&max_abs, &max_bits, sizeof max_abs);
  return isfinite(max_abs) ? max_abs : NAN;
}

static CBLAS_TRANSPOSE get_transpose_flag(vi_matrix a) {
  return is_column_major(a) ? CblasNoTrans : CblasTrans;
}

static int get_blas_stride(vi_matrix a) { return vi_get_leading_dimension(view_in_storage_order(a)); }

static bool is_narrow_product(vi_matrix a, vi_matrix b) {
  const bool is_b_narrow = b.cols > 1 && b.cols <= VI_MAX_NARROW_COLUMNS && is_column_major(b);
  const bool is_a_large = a.rows * a.cols > 10 * (size_t)VI_MIN_PARALLEL_WORK && vi_min(a.rows, a.cols) >= 32;
  return is_b_narrow && is_a_large;
}

void vi_scale_rows(vi_matrix a, const double *scale) {
  for (size_t j = 0; scale && j < a.cols; j++)
    for (size_t i = 0; i < a.rows; i++)
      VI_AT(a, i, j) *= scale[i];
}

void vi_gemm(double alpha, vi_matrix a, vi_matrix b, double beta, vi_matrix c) {
  if (c.rows == 0 || c.cols == 0 || (a.cols == 0 && beta == 1))
    return;
  if (!is_column_major(c)) {
    vi_gemm(alpha, vi_view_transpose(b), vi_view_transpose(a), beta, vi_view_transpose(c));
  } else if (a.cols == 0 || is_narrow_product(a, b)) {
    if (beta == 0)
      vi_fill_matrix(c, 0);
    else
      vi_scale_matrix(c, beta);
    if (a.cols > 0)
      vi_gemm_narrow(alpha, a, b, c);
  } else if (c.cols == 1) {
    const vi_matrix stored = view_in_storage_order(a);
    cblas_dgemv(CblasColMajor, get_transpose_flag(a), (int)stored.rows, (int)stored.cols, alpha, a.values,
                get_blas_stride(a), b.values, (int)vi_max(b.row_stride, 1), beta, c.values, 1);
  } else {
    cblas_dgemm(CblasColMajor, get_transpose_flag(a), get_transpose_flag(b), (int)c.rows, (int)c.cols,
                (int)a.cols, alpha, a.values, get_blas_stride(a), b.values, get_blas_stride(b), beta,
                c.values, vi_get_leading_dimension(c));
  }
}

void vi_syrk(double alpha, vi_matrix a, double beta, vi_matrix gram) {
  if (gram.rows == 0)
    return;
  const CBLAS_TRANSPOSE transpose_flag = is_column_major(a) ? CblasTrans : CblasNoTrans;
  cblas_dsyrk(CblasColMajor, CblasLower, transpose_flag, (int)a.cols, (int)a.rows, alpha, a.values,
              get_blas_stride(a), beta, gram.values, vi_get_leading_dimension(gram));
}

/* dtrmm skips the zeros of the triangle, but is faster than dgemm only if the triangle is large. */
void vi_multiply_by_lower_transposed(vi_matrix a, vi_matrix lower, vi_matrix out) {
  constexpr int MIN_TRMM_SIZE = 100;
  if (lower.rows < MIN_TRMM_SIZE || lower.cols < lower.rows) {
    vi_gemm(1, a, vi_view_transpose(lower), 0, out);
    return;
  }
  vi_copy_matrix(a, out);
  cblas_dtrmm(CblasColMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, (int)out.rows, (int)out.cols,
              1, lower.values, vi_get_leading_dimension(lower), out.values, vi_get_leading_dimension(out));
}

void vi_solve_triangular(vi_matrix triangle, bool is_lower, vi_matrix b) {
  if (b.rows == 0 || b.cols == 0)
    return;
  const CBLAS_UPLO stored_half = is_lower == is_column_major(triangle) ? CblasLower : CblasUpper;
  cblas_dtrsm(CblasColMajor, CblasLeft, stored_half, get_transpose_flag(triangle), CblasNonUnit, (int)b.rows,
              (int)b.cols, 1, triangle.values, get_blas_stride(triangle), b.values,
              vi_get_leading_dimension(b));
}

void vi_project_out(vi_matrix basis, vi_matrix b, vi_matrix coefficients) {
  vi_gemm(1, vi_view_transpose(basis), b, 0, coefficients);
  vi_gemm(-1, basis, coefficients, 1, b);
}
