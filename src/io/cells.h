/* Classifies the text of one table cell, and parses its number. */
#ifndef VI_IO_CELLS_H
#define VI_IO_CELLS_H

#include <stddef.h>

typedef struct {
  char separator;    /* a space stands for any run of spaces and tabs */
  char decimal;      /* the decimal mark */
  bool is_worksheet; /* each record is one line, whatever line breaks its cells contain */
} vi_dialect;

/* A MALFORMED cell is text that consists mostly of digits, such as a mistyped number or a date. */
typedef enum {
  VI_CELL_EMPTY,
  VI_CELL_MISSING,
  VI_CELL_NUMBER,
  VI_CELL_MALFORMED,
  VI_CELL_TEXT,
  VI_CELL_KINDS
} vi_cell_kind;

typedef struct {
  const char *text; /* NUL-terminated, without padding or quotes */
  size_t length;
  vi_cell_kind kind;
  bool has_thousands_marks;
  double value, imaginary; /* NaN and 0 unless the cell is a number */
} vi_cell;

static inline bool vi_is_digit(char c) { return c >= '0' && c <= '9'; }

/* Sets all fields from `text` and `length`. The thread's locale must be C. */
void vi_parse_cell(vi_dialect dialect, vi_cell *cell);

/* True for "" and for markers such as NA and #N/A. */
bool vi_is_missing_marker(const char *text);

/* True if the text starts with a spreadsheet's error value, such as #N/A or #DIV/0!. */
bool vi_is_spreadsheet_error(const char *text);

#endif
