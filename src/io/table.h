/* A table or array that was read from a file. */
#ifndef VI_IO_TABLE_H
#define VI_IO_TABLE_H

#include "api/options.h"
#include "base/matrix.h"
#include <stdint.h>

/* A TEXT column has at least one cell that is neither a number nor a missing marker. It may have numbers too.
 */
typedef enum { VI_EMPTY_COLUMN, VI_NUMBER_COLUMN, VI_TEXT_COLUMN } vi_column_kind;

typedef struct {
  size_t line;               /* from 1 */
  size_t blank_lines_before; /* since the previous row */
} vi_row_origin;

/* A sparse matrix in coordinate form. */
typedef struct {
  size_t rows, cols, count, capacity;
  uint32_t *row, *column;
  double *real, *imaginary; /* the second may be nullptr */
  bool is_dense;            /* the file lists every entry */
} vi_coordinate_matrix;

constexpr int VI_HEADER_LINES = 2;
constexpr size_t VI_NO_TEXT = SIZE_MAX;

typedef struct vi_table {
  const char *path;
  vi_matrix values;            /* NaN in each cell that is not a number */
  vi_matrix imaginary;         /* without values unless a number is complex */
  const vi_column_kind *kinds; /* nullptr if all columns are numbers */
  /* A row's cells as typed are consecutive strings at cell_text + text_offsets[row]. A row that has only
   * numbers may have the offset VI_NO_TEXT, and if all do, text_offsets may be nullptr. */
  const char *cell_text;
  const size_t *text_offsets;
  char **names[VI_HEADER_LINES];         /* the column names, then a second header line; nullptr if absent */
  const vi_row_origin *origins;          /* nullptr for a binary file */
  size_t block, block_count;             /* from 1 */
  size_t axis_count, shape[VI_MAX_AXES]; /* the axes after the first lie along a row, the last one fastest */
  vi_coordinate_matrix entries;          /* without rows unless the file is sparse */
  size_t file_size;
  char sha256[65];
  bool has_ambiguous_header;  /* the first row is "0" or "0,1": data, or the default header of pandas */
  bool is_raw_image;          /* the file is an image, or holds unsigned integers */
  bool has_usual_title;       /* the block was selected by a title that the kernel lists */
  const char *preamble;       /* for a data file, the text above its first table; or nullptr */
  struct vi_table *companion; /* the path, size and checksum of another file that was read; or nullptr */
  vi_warning_list warnings;   /* about the rows that were skipped */
} vi_table;

/* Lets a reader ask which of its candidate tables the job can use. */
typedef struct {
  /* Sets `is_usable`, and if that is true, is_numeric[j] for each column that the job reads as numbers. */
  vi_status (*match)(vi_context *cx, const void *user, const vi_table *table, bool *is_usable,
                     bool *is_numeric);
  /* Lists the identifiers that the job's formulas use as columns. */
  vi_status (*list_names)(vi_context *cx, const void *user, vi_pool *pool, const char ***names,
                          size_t *count);
  const void *user;
} vi_column_query;

typedef struct {
  vi_decimal_choice decimal;
  bool needs_several_columns;     /* the job needs more than one column, which determines how "1,5" is read */
  void (*preprocess)(char *text); /* unless nullptr, edits decoded text before it is parsed */
  bool keep_sparse;               /* a real sparse matrix gets only its entries, and no values */
  bool skip_checksum;
  bool allow_any_shape;         /* the array may be empty, or have three dimensions */
  bool keep_channels;           /* an image's channels become its last axis */
  bool keep_text;               /* numbers are also stored as typed, because a column holds labels */
  bool is_matrix;               /* every column with numbers is used */
  const char *block_titles;     /* the usual titles of the block, in a list that | separates; or nullptr */
  const vi_column_query *query; /* or nullptr */
} vi_read_hints;

/* A subset of a table's rows. */
typedef struct {
  const char *name;    /* nullptr without --by */
  size_t *rows, count; /* `rows` is nullptr for all rows of the table */
} vi_row_group;

static inline size_t vi_get_group_row(vi_row_group group, size_t k) { return group.rows ? group.rows[k] : k; }

/* `name` is a path, or a path and a block as in FILE:2 or FILE:ZCURVE. "-" is standard input. */
vi_status vi_read_table(vi_context *cx, vi_pool *pool, const char *name, vi_read_hints hints,
                        vi_table *table);

/* True if the name, with or without a block, is that of a file. */
bool vi_table_file_exists(const char *name);

static inline vi_column_kind vi_get_column_kind(const vi_table *table, size_t column) {
  return table->kinds ? table->kinds[column] : VI_NUMBER_COLUMN;
}

/* The column's name, or nullptr. */
static inline const char *vi_get_column_name(const vi_table *table, size_t column) {
  return table->names[0] && *table->names[0][column] ? table->names[0][column] : nullptr;
}

/* The cell as typed; "" if it is empty, or is a number whose text was not stored. */
const char *vi_get_cell_text(const vi_table *table, size_t row, size_t column);

/* True if the cell is neither a number nor a missing marker. */
bool vi_is_text_cell(const vi_table *table, size_t row, size_t column);

size_t vi_count_numbers(const vi_table *table, size_t column);

/* Fails at the first text cell in the given rows of a column. */
vi_status vi_require_numbers(vi_context *cx, const vi_table *table, size_t column, vi_row_group rows);

/* True if the first column is the unnamed row index that R and pandas write. */
bool vi_has_index_column(const vi_table *table);

/* Each narrows the table to a view of the same memory. */
vi_status vi_drop_index_column(vi_context *cx, vi_pool *pool, vi_table *table);
void vi_drop_first_row(vi_table *table);

/* Adds a warning if the table has an ambiguous header. */
void vi_report_ambiguous_header(vi_pool *pool, const vi_table *table, vi_warning_list *warnings);

/* Sets is_usable and is_numeric as vi_column_query does. `is_numeric` may be nullptr, and so may the query,
 * which then matches no table. */
vi_status vi_match_columns(vi_context *cx, const vi_column_query *query, const vi_table *table,
                           bool *is_usable, bool *is_numeric);

/* Prefixes a failed status's message with the file and the row's line. */
vi_status vi_prefix_row_error(vi_context *cx, vi_status status, const vi_table *table, size_t row);

/* The columns of numbers, without labels at either side. Fails for missing entries, for infinite ones unless
 * `allow_infinite`, and for complex ones if `imaginary` is nullptr. */
vi_status vi_get_numeric_matrix(vi_context *cx, const vi_table *table, bool allow_infinite, vi_matrix *matrix,
                                vi_matrix *imaginary);

#endif
