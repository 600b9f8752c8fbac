/* Row-by-row QR factorisation of a sparse banded matrix, A = Q R, in which Q is not stored.
 *
 * Narrow bands come from 1-D differences, whose inverses amplify rounding errors by size^1.5. They are
 * factorised by Givens rotations, and solved by Reinsch's recurrence or in extended precision. Wide bands are
 * well conditioned, and use blocked Householder QR and BLAS. */
#include "operator/banded_qr.h"

#include "base/factorisation.h"
#include "base/simd.h"
#include <math.h>

static constexpr int MAX_NARROW_BANDWIDTH = 4;
static constexpr int BLOCK_SIZE = 64;

/* The recurrence coefficients of row i: c[0] = 1 / R(i, i), c[k] = R(i, i + k) / R(i, i) for k from 1 to
 * MAX_NARROW_BANDWIDTH, and c[ROW_SUM_INDEX] = 1 + c[1] + c[2]. */
static constexpr int ROW_SUM_INDEX = MAX_NARROW_BANDWIDTH + 1;
static constexpr int COEFFICIENT_COUNT = ROW_SUM_INDEX + 1;

/* The rows of the input matrix, sorted by their first column. */
typedef struct {
  const vi_csr_matrix *matrix;
  const size_t *column_map;
  size_t *order;
  size_t *begin; /* the rows that start in column j are order[begin[j]] to order[begin[j + 1] - 1] */
} sorted_rows;

static double *get_coefficients(const vi_banded_qr *factor, size_t row) {
  return factor->recurrence + row * COEFFICIENT_COUNT;
}

/* Views the square block of R that starts at (first, first). */
static vi_matrix view_diagonal_block(const vi_banded_qr *factor, size_t first, size_t count) {
  return vi_view_rows(vi_view_columns(factor->entries, first, count), first, count);
}

/* Returns the first mapped column of row i, or `size` if it has none, and raises `bandwidth` to cover the
 * row. */
static size_t find_first_column(const sorted_rows *rows, size_t i, size_t size, size_t *bandwidth) {
  size_t first = size;
  size_t last = 0;
  for (size_t entry = rows->matrix->row_start[i]; entry < rows->matrix->row_start[i + 1]; entry++) {
    const size_t column = rows->column_map[rows->matrix->column[entry]];
    if (column == VI_OMITTED_COLUMN)
      continue;
    first = vi_min(first, column);
    last = vi_max(last, column);
  }
  if (first < size)
    *bandwidth = vi_max(*bandwidth, last - first);
  return first;
}

/* A counting sort, which also sets the bandwidth. */
static void sort_rows(sorted_rows *rows, vi_banded_qr *factor) {
  for (size_t i = 0; i < rows->matrix->rows; i++) {
    const size_t column = find_first_column(rows, i, factor->size, &factor->bandwidth);
    rows->begin[column + 2]++;
  }
  for (size_t j = 0; j <= factor->size; j++)
    rows->begin[j + 2] += rows->begin[j + 1];
  for (size_t i = 0; i < rows->matrix->rows; i++) {
    const size_t column = find_first_column(rows, i, factor->size, &factor->bandwidth);
    rows->order[rows->begin[column + 1]++] = i;
  }
}

/* Adds row order[sorted_index] to a dense row whose first element is in column `first_column`. */
static void scatter_row(const sorted_rows *rows, size_t sorted_index, size_t first_column, double *dense,
                        size_t stride) {
  const size_t i = rows->order[sorted_index];
  for (size_t entry = rows->matrix->row_start[i]; entry < rows->matrix->row_start[i + 1]; entry++) {
    const size_t column = rows->column_map[rows->matrix->column[entry]];
    if (column != VI_OMITTED_COLUMN)
      dense[(column - first_column) * stride] += rows->matrix->value[entry];
  }
}

/* Eliminates a row that starts in column `first_column` into R, by Givens rotations. */
static void eliminate_row(const vi_banded_qr *factor, size_t first_column, double *row) {
  const size_t count = vi_min(factor->bandwidth + 1, factor->size - first_column);
  const vi_matrix block = view_diagonal_block(factor, first_column, count);
  for (size_t k = 0; k < count; k++) {
    if (row[k] == 0)
      continue;
    const double norm = sqrt(vi_square(VI_AT(block, k, k)) + vi_square(row[k]));
    const double cosine = VI_AT(block, k, k) / norm;
    const double sine = row[k] / norm;
    for (size_t j = k; j < count; j++) {
      const double old_entry = VI_AT(block, k, j);
      VI_AT(block, k, j) = cosine * old_entry + sine * row[j];
      row[j] = cosine * row[j] - sine * old_entry;
    }
  }
}

static void factorise_narrow_band(const sorted_rows *rows, const vi_banded_qr *factor) {
  for (size_t j = 0; j < factor->size; j++) {
    for (size_t sorted_index = rows->begin[j]; sorted_index < rows->begin[j + 1]; sorted_index++) {
      double row[MAX_NARROW_BANDWIDTH + 1] = {};
      scatter_row(rows, sorted_index, j, row, 1);
      eliminate_row(factor, j, row);
    }
    double *c = get_coefficients(factor, j);
    c[0] = 1 / VI_AT(factor->entries, j, j);
    for (size_t k = 1; k <= factor->bandwidth && j + k < factor->size; k++)
      c[k] = VI_AT(factor->entries, j, j + k) * c[0];
    c[ROW_SUM_INDEX] = (double)(1.0L + c[1] + c[2]);
  }
}

/* For each block of columns, updates R with the rows that start in that block. */
static vi_status factorise_wide_band(vi_context *cx, const sorted_rows *rows, const vi_banded_qr *factor) {
  for (size_t first_column = 0; first_column < factor->size; first_column += BLOCK_SIZE) {
    VI_SCRATCH(scratch);
    const size_t first_row = rows->begin[first_column];
    const size_t row_count = rows->begin[vi_min(first_column + BLOCK_SIZE, factor->size)] - first_row;
    const size_t column_count = vi_min(BLOCK_SIZE + factor->bandwidth, factor->size - first_column);
    const vi_matrix dense = vi_allocate_zero_matrix(&scratch, row_count, column_count);
    VI_TRY(vi_check_allocation(cx, &scratch));
    for (size_t i = 0; i < row_count; i++)
      scatter_row(rows, first_row + i, first_column, dense.values + i, dense.col_stride);
    const vi_matrix no_rhs = {};
    VI_TRY(vi_append_qr_rows(cx, view_diagonal_block(factor, first_column, column_count), dense, no_rhs,
                             no_rhs));
  }
  return VI_OK;
}

/* Band storage viewed with a column stride one less than its height, so that (i, j) addresses R(i, j) and its
 * blocks are ordinary views. A wide band is padded with BLOCK_SIZE diagonals of zeros. */
static vi_matrix allocate_band_storage(vi_pool *pool, size_t size, size_t bandwidth) {
  const size_t stride = bandwidth > MAX_NARROW_BANDWIDTH ? vi_min(bandwidth + BLOCK_SIZE, size) : bandwidth;
  return (vi_matrix){.values = vi_allocate_zeros(pool, size, (stride + 1) * sizeof(double)),
                     .rows = size,
                     .cols = size,
                     .row_stride = 1,
                     .col_stride = stride};
}

vi_status vi_factorise_banded_qr(vi_context *cx, vi_pool *pool, const vi_csr_matrix *a,
                                 const size_t *column_map, size_t size, double ridge, vi_banded_qr *factor) {
  VI_SCRATCH(scratch);
  sorted_rows rows = {.matrix = a,
                      .column_map = column_map,
                      .order = VI_NEW(&scratch, size_t, a->rows),
                      .begin = VI_NEW(&scratch, size_t, size + 3)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  *factor = (vi_banded_qr){.size = size};
  sort_rows(&rows, factor);
  factor->entries = allocate_band_storage(pool, size, factor->bandwidth);
  if (factor->bandwidth <= MAX_NARROW_BANDWIDTH)
    factor->recurrence = vi_allocate_zeros(pool, size * COEFFICIENT_COUNT, sizeof(double));
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t j = 0; j < size; j++)
    VI_AT(factor->entries, j, j) = ridge;
  if (!factor->recurrence)
    return factorise_wide_band(cx, &rows, factor);
  factorise_narrow_band(&rows, factor);
  return VI_OK;
}

/* Substitution for a bandwidth of at most 2, in Reinsch's form: the state is the last value and the last
 * difference, which avoids the cancellation between two nearly equal values. Each SIMD lane solves one column
 * of b, and unused lanes repeat the last column. */
VI_VECTORISED static void substitute_reinsch(const vi_banded_qr *factor, bool transpose, vi_matrix b) {
  double *column[VI_LANES];
  for (size_t lane = 0; lane < VI_LANES; lane++)
    column[lane] = vi_get_column(b, vi_min(lane, b.cols - 1));
  vi_lanes value = {}, difference = {};
  for (size_t step = 0; step < factor->size; step++) {
    const size_t i = transpose ? step : factor->size - 1 - step;
    const double *c = get_coefficients(factor, i);
    const double inverse_pivot = c[0];
    const double difference_factor = c[2];
    const double row_sum = c[ROW_SUM_INDEX];
    vi_lanes entry = {column[0][i], column[1][i], column[2][i], column[3][i],
                      column[4][i], column[5][i], column[6][i], column[7][i]};
    if (transpose)
      VI_EACH_LANE(k) {
        value[k] += entry[k];
        difference[k] += value[k];
        entry[k] = inverse_pivot * difference[k];
        value[k] -= row_sum * difference[k];
        difference[k] *= difference_factor;
      }
    else
      VI_EACH_LANE(k) {
        difference[k] = difference_factor * difference[k] + inverse_pivot * entry[k] - row_sum * value[k];
        value[k] += difference[k];
        entry[k] = value[k];
      }
#pragma GCC unroll 8
    for (size_t lane = 0; lane < VI_LANES; lane++)
      column[lane][i] = entry[lane];
  }
}

/* b = R'^-1 b. */
static void substitute_forward_extended(const vi_banded_qr *factor, double *b) {
  long double update[MAX_NARROW_BANDWIDTH + 1] = {}; /* the contribution of earlier rows to row i + k */
  for (size_t i = 0; i < factor->size; i++) {
    const double *c = get_coefficients(factor, i);
    const long double value = b[i] + update[0];
    for (size_t k = 1; k <= MAX_NARROW_BANDWIDTH; k++)
      update[k - 1] = update[k] - value * c[k];
    b[i] = (double)(value * c[0]);
  }
}

/* b = R^-1 b. */
static void substitute_backward_extended(const vi_banded_qr *factor, double *b) {
  long double solution[MAX_NARROW_BANDWIDTH + 1] = {}; /* at row i + k */
  for (size_t i = factor->size; i-- > 0;) {
    const double *c = get_coefficients(factor, i);
    long double value = (long double)b[i] * c[0];
    for (size_t k = MAX_NARROW_BANDWIDTH; k >= 1; k--) {
      value -= solution[k] * c[k];
      solution[k] = k > 1 ? solution[k - 1] : value;
    }
    b[i] = (double)value;
  }
}

static void solve_narrow_band(const vi_banded_qr *factor, bool transpose, vi_matrix b) {
  const size_t work = 2 * b.rows * b.cols;
  if (factor->bandwidth <= 2)
    VI_PARALLEL_FOR(work, j, b.cols, VI_LANES,
                    substitute_reinsch(factor, transpose, vi_view_panel(b, j, VI_LANES)));
  else if (transpose)
    VI_PARALLEL_FOR(4 * work, j, b.cols, 1, substitute_forward_extended(factor, vi_get_column(b, j)));
  else
    VI_PARALLEL_FOR(4 * work, j, b.cols, 1, substitute_backward_extended(factor, vi_get_column(b, j)));
}

/* Block substitution with the trailing submatrix of R that starts at (offset, offset). */
static void solve_wide_band(const vi_banded_qr *factor, bool transpose, size_t offset, vi_matrix b) {
  const size_t block_count = (b.rows + BLOCK_SIZE - 1) / BLOCK_SIZE;
  for (size_t step = 0; step < block_count; step++) {
    const size_t first = (transpose ? step : block_count - 1 - step) * BLOCK_SIZE;
    const size_t count = vi_min(BLOCK_SIZE, b.rows - first);
    const size_t coupled_count = vi_min(factor->bandwidth, b.rows - first - count);
    const vi_matrix block_row = vi_view_rows(factor->entries, offset + first, count);
    const vi_matrix r11 = vi_view_columns(block_row, offset + first, count);
    const vi_matrix r12 = vi_view_columns(block_row, offset + first + count, coupled_count);
    const vi_matrix b1 = vi_view_rows(b, first, count);
    const vi_matrix b2 = vi_view_rows(b, first + count, coupled_count);
    if (transpose) {
      vi_solve_triangular(vi_view_transpose(r11), true, b1);
      vi_gemm(-1, vi_view_transpose(r12), b1, 1, b2);
    } else {
      vi_gemm(-1, r12, b2, 1, b1);
      vi_solve_triangular(r11, false, b1);
    }
  }
}

void vi_solve_banded_triangular(const vi_banded_qr *factor, bool transpose, vi_matrix b) {
  if (factor->recurrence)
    solve_narrow_band(factor, transpose, b);
  else
    solve_wide_band(factor, transpose, 0, b);
}

/* Restores the lower triangular form of `count` rows of count + 1 entries, after a new first row was
 * inserted, by Givens rotations of the columns. */
static void restore_triangular_form(long double rows[MAX_NARROW_BANDWIDTH + 1][MAX_NARROW_BANDWIDTH + 1],
                                    size_t count) {
  for (size_t j = count; j >= 1; j--) {
    const long double left = rows[0][j - 1];
    const long double right = rows[0][j];
    const long double norm = sqrtl(left * left + right * right);
    if (norm == 0)
      continue;
    const long double cosine = left / norm;
    const long double sine = right / norm;
    for (size_t i = 0; i < count; i++) {
      const long double old_entry = rows[i][j - 1];
      rows[i][j - 1] = cosine * old_entry + sine * rows[i][j];
      rows[i][j] = cosine * rows[i][j] - sine * old_entry;
    }
  }
}

/* The variances of x = R^-1 (white noise), by a square-root covariance recursion over the last `bandwidth`
 * elements of x. Propagating the covariance itself would lose twice as many digits. */
static void compute_narrow_inverse_diagonal(const vi_banded_qr *factor, double *diagonal) {
  const size_t bandwidth = factor->bandwidth;
  long double root[MAX_NARROW_BANDWIDTH + 1][MAX_NARROW_BANDWIDTH + 1] = {};
  for (size_t i = factor->size; i-- > 0;) {
    const double *c = get_coefficients(factor, i);
    for (size_t j = 0; j <= bandwidth; j++) {
      long double entry = j == bandwidth ? c[0] : 0;
      for (size_t k = bandwidth; k >= 1; k--) {
        root[k][j] = j == bandwidth ? 0 : root[k - 1][j];
        entry -= root[k][j] * c[k];
      }
      root[0][j] = entry;
    }
    restore_triangular_form(root, bandwidth);
    diagonal[i] = (double)(root[0][0] * root[0][0]);
  }
}

/* For a wide band, entry j is |R'^-1 e_j|^2. */
vi_status vi_compute_banded_inverse_diagonal(vi_context *cx, const vi_banded_qr *factor, double *diagonal) {
  constexpr int PANEL_WIDTH = 256;
  if (factor->recurrence) {
    compute_narrow_inverse_diagonal(factor, diagonal);
    return VI_OK;
  }
  VI_SCRATCH(scratch);
  const vi_matrix workspace = vi_allocate_matrix(&scratch, factor->size, vi_min(PANEL_WIDTH, factor->size));
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t first = 0; first < factor->size; first += PANEL_WIDTH) {
    const size_t remaining = factor->size - first;
    const vi_matrix panel = vi_view_panel(vi_view_rows(workspace, 0, remaining), 0, remaining);
    vi_set_identity(panel);
    solve_wide_band(factor, true, first, panel);
    for (size_t j = 0; j < panel.cols; j++)
      diagonal[first + j] = vi_sum_squares(vi_view_columns(panel, j, 1));
  }
  return VI_OK;
}
