/* Splits text into records and cells, with libcsv. A record is a line, or several if a quoted cell has a line
 * break. */
#ifndef VI_IO_RECORDS_H
#define VI_IO_RECORDS_H

#include "base/pool.h"
#include "io/cells.h"
#include <csv.h>

typedef struct {
  const char *start, *end;
} vi_span;

typedef struct {
  const char *start;
  size_t line;     /* from 1 */
  bool is_comment; /* then it has no cells */
  vi_cell *cells;
  size_t cell_count, kind_counts[VI_CELL_KINDS];
} vi_record;

typedef struct {
  vi_dialect dialect;
  const char *position; /* of the next record, in NUL-terminated text */
  size_t next_line;
  vi_record record; /* the last one read; valid until the next call */

  vi_pool pool;
  struct csv_parser parser;
  char *cell_text;
  size_t cell_text_size;
  bool is_record_complete;
} vi_record_reader;

/* Declares a reader that lasts to the end of the enclosing block. */
#define VI_RECORD_READER(name, text_dialect, text)                                                           \
  [[gnu::cleanup(vi_close_record_reader)]] vi_record_reader name = {                                         \
      .dialect = (text_dialect), .position = (text), .next_line = 1}

void vi_close_record_reader(vi_record_reader *reader);

/* Returns the line at `*position`, and advances past its line ending: LF, CRLF or CR. */
vi_span vi_take_line(const char **position);

/* Reads the record at the reader's position, and advances past it. */
vi_status vi_read_record(vi_context *cx, vi_record_reader *reader);

/* Replaces the reader's record with the cells of one line, even if that is a comment. */
vi_status vi_split_line(vi_context *cx, vi_record_reader *reader, vi_dialect dialect, vi_span line);

/* The line without its leading comment markers. */
vi_span vi_strip_comment_markers(vi_dialect dialect, vi_span line);

/* True if the first cell is like #2 or #12b: either a label, or a number in a row that is commented out. */
bool vi_starts_with_numbered_label(vi_dialect dialect, const char *line);

/* The fast path: parses a line of exactly `count` numbers in C syntax into `values`, and advances past it.
 * For any other line it returns false and leaves the position unchanged. */
bool vi_read_numeric_line(vi_record_reader *reader, const char *text_end, size_t count, double *values);

static inline bool vi_is_blank_record(const vi_record *record) {
  return record->kind_counts[VI_CELL_EMPTY] == record->cell_count;
}

#endif
