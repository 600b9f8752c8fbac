/* Strided views of dense matrices, and BLAS operations on them. A view passed to BLAS has one unit stride. */
#ifndef VI_BASE_MATRIX_H
#define VI_BASE_MATRIX_H

#include "base/pool.h"

typedef struct {
  double *values;
  size_t rows, cols;
  size_t row_stride, col_stride;
} vi_matrix;

#define VI_AT(a, i, j) ((a).values[(i) * (a).row_stride + (j) * (a).col_stride])

/* Each allocates a contiguous column-major matrix. */
vi_matrix vi_allocate_matrix(vi_pool *pool, size_t rows, size_t cols);
vi_matrix vi_allocate_zero_matrix(vi_pool *pool, size_t rows, size_t cols);
vi_matrix vi_clone_matrix(vi_pool *pool, vi_matrix a);

/* Returns a view of the caller's array, or a copy if its strides do not suit BLAS. */
vi_matrix vi_borrow_matrix(vi_pool *pool, vi_array array);

static inline vi_array vi_as_array(vi_matrix a) {
  return (vi_array){.values = a.values,
                    .rows = a.rows,
                    .cols = a.cols,
                    .row_stride = a.row_stride,
                    .col_stride = a.col_stride};
}

/* Views `values` as a contiguous column-major matrix. */
static inline vi_matrix vi_as_matrix(const double *values, size_t rows, size_t cols) {
  return (vi_matrix){
      .values = (double *)values, .rows = rows, .cols = cols, .row_stride = 1, .col_stride = rows};
}

static inline vi_matrix vi_as_column(const double *values, size_t size) {
  return vi_as_matrix(values, size, 1);
}

static inline vi_matrix vi_view_transpose(vi_matrix a) {
  return (vi_matrix){.values = a.values,
                     .rows = a.cols,
                     .cols = a.rows,
                     .row_stride = a.col_stride,
                     .col_stride = a.row_stride};
}

static inline vi_matrix vi_view_rows(vi_matrix a, size_t first, size_t count) {
  if (count > 0)
    a.values = &VI_AT(a, first, 0);
  a.rows = count;
  return a;
}

static inline vi_matrix vi_view_columns(vi_matrix a, size_t first, size_t count) {
  return vi_view_transpose(vi_view_rows(vi_view_transpose(a), first, count));
}

/* Views at most `width` columns, starting at `first`: one panel of a blocked loop. */
static inline vi_matrix vi_view_panel(vi_matrix a, size_t first, size_t width) {
  return vi_view_columns(a, first, vi_min(width, a.cols - first));
}

static inline double *vi_get_column(vi_matrix a, size_t j) { return a.values + j * a.col_stride; }

/* Returns the LAPACK leading dimension of a column-major view. */
static inline int vi_get_leading_dimension(vi_matrix a) {
  return (int)vi_max(a.cols > 1 ? a.col_stride : a.rows, 1);
}

void vi_copy_matrix(vi_matrix source, vi_matrix destination);
void vi_fill_matrix(vi_matrix a, double value);
void vi_set_identity(vi_matrix a);
void vi_scale_matrix(vi_matrix a, double factor);

/* Multiplies row i by scale[i]. A null `scale` changes nothing. */
void vi_scale_rows(vi_matrix a, const double *scale);

/* b += factor * a, for column-major a and b. */
void vi_axpy(double factor, vi_matrix a, vi_matrix b);

/* Copies the lower triangle to the upper triangle. */
void vi_symmetrise_from_lower(vi_matrix a);

double vi_dot(const double *a, const double *b, size_t count);

/* Returns the squared Frobenius norm. */
double vi_sum_squares(vi_matrix a);

/* sums[i] += factor * |row i of a|^2, for a column-major a. */
void vi_add_row_squares(vi_matrix a, double factor, double *sums);

/* Returns max |a(i, j)|, or NaN if any entry is not finite. */
double vi_compute_max_abs(vi_matrix a);

/* c = alpha a b + beta c. */
void vi_gemm(double alpha, vi_matrix a, vi_matrix b, double beta, vi_matrix c);

/* gram = alpha a'a + beta gram, on the lower triangle of a column-major gram. */
void vi_syrk(double alpha, vi_matrix a, double beta, vi_matrix gram);

/* out = a lower', for a column-major out. `lower` must store zeros above its diagonal. */
void vi_multiply_by_lower_transposed(vi_matrix a, vi_matrix lower, vi_matrix out);

/* b = triangle^-1 b, for a column-major b. */
void vi_solve_triangular(vi_matrix triangle, bool is_lower, vi_matrix b);

/* One classical Gram-Schmidt step against an orthonormal basis: coefficients = basis' b, and then
 * b -= basis coefficients. */
void vi_project_out(vi_matrix basis, vi_matrix b, vi_matrix coefficients);

#endif
