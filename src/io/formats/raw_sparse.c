/* Converts sparse matrices in compressed or coordinate form to tables. */
#include "io/formats/raw_array.h"

#include <limits.h>
#include <math.h>
#include <string.h>

/* The number of indices that are decoded at a time, on the stack. */
static constexpr size_t BLOCK_LENGTH = 256;
/* The number of dense items that one task fills. */
static constexpr size_t TASK_SIZE = 1 << 18;

static bool is_index(double value, double end) {
  return value >= 0 && value < end && value == (double)(int64_t)value;
}

static vi_status check_position(vi_context *cx, double row, double column, size_t row_count,
                                size_t column_count) {
  if (is_index(row, (double)row_count) && is_index(column, (double)column_count))
    return VI_OK;
  return VI_INPUT_ERROR(cx, "row %.15g, column %.15g lies outside the %zu by %zu matrix", row + 1, column + 1,
                        row_count, column_count);
}

static vi_status check_dimensions(vi_context *cx, double row_count, double column_count, double entry_count) {
  if (is_index(row_count, INT_MAX) && is_index(column_count, INT_MAX) && is_index(entry_count, 1e15))
    return VI_OK;
  return VI_INPUT_ERROR(cx, "a sparse matrix cannot be %g by %g with %g entries", row_count, column_count,
                        entry_count);
}

vi_status vi_allocate_entries(vi_context *cx, vi_pool *pool, double row_count, double column_count,
                              double capacity, bool is_complex, vi_table *table) {
  VI_TRY(check_dimensions(cx, row_count, column_count, capacity));
  const size_t length = (size_t)capacity;
  table->entries =
      (vi_coordinate_matrix){.rows = (size_t)row_count,
                             .cols = (size_t)column_count,
                             .row = vi_allocate(pool, length, sizeof(uint32_t)),
                             .column = vi_allocate(pool, length, sizeof(uint32_t)),
                             .real = vi_allocate_doubles(pool, length),
                             .imaginary = is_complex ? vi_allocate_doubles(pool, length) : nullptr};
  return vi_check_allocation(cx, pool);
}

vi_status vi_set_entry_position(vi_context *cx, const vi_coordinate_matrix *entries, size_t index, double row,
                                double column) {
  VI_TRY(check_position(cx, row, column, entries->rows, entries->cols));
  entries->row[index] = (uint32_t)row;
  entries->column[index] = (uint32_t)column;
  return VI_OK;
}

static void decode_range(const vi_raw_array *vector, size_t first, size_t count, double *out) {
  vi_decode_scalars(vector->type, vector->real + first * vector->strides[0], vector->strides[0], count, out);
}

typedef struct {
  const vi_raw_sparse *matrix;
  size_t line_count, line_length; /* the extents of the major and the minor axis */
  size_t entry_count;
  const double *offsets; /* of a compressed matrix: line_count + 1 values */
  size_t lines_per_task;
  double *dense; /* line by line */
} sparse_converter;

/* MATLAB's index and value arrays may be longer than the entry count, which the last offset gives. */
static vi_status decode_offsets(vi_context *cx, vi_pool *scratch, sparse_converter *converter) {
  const vi_raw_sparse *matrix = converter->matrix;
  const size_t line_count = converter->line_count;
  if (matrix->major.shape[0] != line_count + 1)
    return VI_INPUT_ERROR(cx, "the sparse matrix is damaged: it has %zu offsets, but %zu are expected",
                          matrix->major.shape[0], line_count + 1);
  double *offsets = vi_allocate_doubles(scratch, line_count + 1);
  VI_TRY(vi_check_allocation(cx, scratch));
  decode_range(&matrix->major, 0, line_count + 1, offsets);
  for (size_t line = 0; line <= line_count; line++) {
    const bool is_ordered = line == 0 ? offsets[0] == 0 : offsets[line] >= offsets[line - 1];
    if (!is_ordered || !is_index(offsets[line], (double)converter->entry_count + 1))
      return VI_INPUT_ERROR(cx, "the sparse matrix is damaged: offset %zu is %g, with %zu entries", line + 1,
                            offsets[line], converter->entry_count);
  }
  converter->offsets = offsets;
  converter->entry_count = (size_t)offsets[line_count];
  return VI_OK;
}

static vi_status scatter_line(vi_context *cx, const sparse_converter *converter, size_t line) {
  const vi_raw_sparse *matrix = converter->matrix;
  const size_t end = (size_t)converter->offsets[line + 1];
  double *out = converter->dense + line * converter->line_length;
  memset(out, 0, converter->line_length * sizeof *out);
  for (size_t first = (size_t)converter->offsets[line]; first < end; first += BLOCK_LENGTH) {
    double indices[BLOCK_LENGTH], values[BLOCK_LENGTH];
    const size_t count = vi_min(BLOCK_LENGTH, end - first);
    decode_range(&matrix->minor, first, count, indices);
    decode_range(&matrix->values, first, count, values);
    for (size_t k = 0; k < count; k++) {
      const double position[] = {(double)line, indices[k] - matrix->index_base};
      if (!is_index(position[1], (double)converter->line_length))
        return check_position(cx, position[!matrix->is_row_major], position[matrix->is_row_major],
                              (size_t)matrix->row_count, (size_t)matrix->column_count);
      out[(size_t)position[1]] += values[k];
    }
  }
  return VI_OK;
}

static vi_status scatter_lines(vi_context *cx, void *state, size_t task) {
  const sparse_converter *converter = state;
  const size_t end = vi_min((task + 1) * converter->lines_per_task, converter->line_count);
  for (size_t line = task * converter->lines_per_task; line < end; line++)
    VI_TRY(scatter_line(cx, converter, line));
  return VI_OK;
}

/* Expands a real compressed matrix without an intermediate coordinate list. */
static vi_status convert_to_dense(vi_context *cx, vi_pool *pool, sparse_converter *converter,
                                  vi_table *table) {
  const vi_matrix lines = vi_allocate_matrix(pool, converter->line_length, converter->line_count);
  VI_TRY(vi_check_allocation(cx, pool));
  table->values = converter->matrix->is_row_major ? vi_view_transpose(lines) : lines;
  converter->dense = lines.values;
  converter->lines_per_task = 1 + TASK_SIZE / vi_max(converter->line_length, 1);
  return vi_run_parallel_tasks(cx, 1 + converter->line_count / converter->lines_per_task, scatter_lines,
                               converter);
}

static vi_status convert_to_entries(vi_context *cx, vi_pool *pool, const sparse_converter *converter,
                                    vi_table *table) {
  const vi_raw_sparse *matrix = converter->matrix;
  const size_t entry_count = converter->entry_count;
  vi_coordinate_matrix *entries = &table->entries;
  VI_TRY(vi_allocate_entries(cx, pool, matrix->row_count, matrix->column_count, (double)entry_count,
                             matrix->values.imaginary, table));
  entries->count = entry_count;
  for (size_t first = 0, line = 0; first < entry_count; first += BLOCK_LENGTH) {
    double major[BLOCK_LENGTH], minor[BLOCK_LENGTH];
    const double *rows = matrix->is_row_major ? major : minor;
    const double *columns = matrix->is_row_major ? minor : major;
    const size_t count = vi_min(BLOCK_LENGTH, entry_count - first);
    decode_range(&matrix->minor, first, count, minor);
    decode_range(&matrix->values, first, count, entries->real + first);
    if (!converter->offsets)
      decode_range(&matrix->major, first, count, major);
    for (size_t k = 0; converter->offsets && k < count; k++) {
      while (converter->offsets[line + 1] <= (double)(first + k))
        line++;
      major[k] = (double)line + matrix->index_base;
    }
    for (size_t k = 0; k < count; k++)
      VI_TRY(vi_set_entry_position(cx, entries, first + k, rows[k] - matrix->index_base,
                                   columns[k] - matrix->index_base));
  }
  if (entries->imaginary)
    vi_decode_scalars(matrix->values.type, matrix->values.imaginary, matrix->values.strides[0], entry_count,
                      entries->imaginary);
  return VI_OK;
}

vi_status vi_convert_raw_sparse(vi_context *cx, vi_pool *pool, const vi_raw_sparse *matrix,
                                vi_read_hints hints, vi_table *table) {
  VI_SCRATCH(scratch);
  const size_t value_count = matrix->values.shape[0];
  VI_TRY(check_dimensions(cx, matrix->row_count, matrix->column_count, (double)value_count));
  sparse_converter converter = {
      .matrix = matrix,
      .line_count = (size_t)(matrix->is_row_major ? matrix->row_count : matrix->column_count),
      .line_length = (size_t)(matrix->is_row_major ? matrix->column_count : matrix->row_count),
      .entry_count = vi_min(value_count, matrix->minor.shape[0])};
  if (matrix->is_compressed)
    VI_TRY(decode_offsets(cx, &scratch, &converter));
  else if (matrix->major.shape[0] != value_count || matrix->minor.shape[0] != value_count)
    return VI_INPUT_ERROR(cx, "the sparse matrix is damaged: it has %zu values, but %zu and %zu indices",
                          value_count, matrix->major.shape[0], matrix->minor.shape[0]);
  if (matrix->is_compressed && !hints.keep_sparse && !matrix->values.imaginary)
    return convert_to_dense(cx, pool, &converter, table);
  return convert_to_entries(cx, pool, &converter, table);
}
