/* A sparse matrix in compressed sparse row (CSR) format, assembled one row at a time. */
#ifndef VI_OPERATOR_CSR_MATRIX_H
#define VI_OPERATOR_CSR_MATRIX_H

#include "base/matrix.h"
#include <stdint.h>

/* Row i has the entries row_start[i] to row_start[i + 1] - 1. Duplicate entries are summed. */
typedef struct {
  size_t rows, cols;
  uint32_t *row_start;
  uint32_t *column;
  double *value;
} vi_csr_matrix;

/* Creates a matrix with no rows, and with capacity for `max_rows` rows and `max_entries` entries. */
vi_status vi_create_csr_matrix(vi_context *cx, vi_pool *pool, size_t max_rows, size_t cols,
                               size_t max_entries, vi_csr_matrix *a);

/* Appends an entry to the current row. */
void vi_append_csr_entry(vi_csr_matrix *a, size_t column, double value);

/* Completes the current row, and starts the next. */
void vi_finish_csr_row(vi_csr_matrix *a);

vi_status vi_convert_dense_to_csr(vi_context *cx, vi_pool *pool, vi_matrix dense, vi_csr_matrix *a);

/* out = a x, for column-major x and out. */
void vi_apply_csr(const vi_csr_matrix *a, vi_matrix x, vi_matrix out);

/* out += factor a' y. `workspace` holds vi_get_csr_workspace_size(a) doubles. */
void vi_add_csr_adjoint_product(const vi_csr_matrix *a, double factor, vi_matrix y, vi_matrix out,
                                double *workspace);
size_t vi_get_csr_workspace_size(const vi_csr_matrix *a);

#endif
