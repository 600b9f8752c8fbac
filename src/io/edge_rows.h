/* Recognises rows at the top and bottom of a block that are not data: headers with numbers, settings, totals
 * and footnotes. */
#ifndef VI_IO_EDGE_ROWS_H
#define VI_IO_EDGE_ROWS_H

#include "io/records.h"
#include "io/table.h"

typedef enum {
  VI_FIRST_ROW_DATA,
  VI_FIRST_ROW_AMBIGUOUS,      /* data, or the default header of pandas */
  VI_FIRST_ROW_LIKELY_HEADER,  /* is skipped, with a warning */
  VI_FIRST_ROW_CERTAIN_HEADER, /* is skipped */
} vi_first_row_kind;

/* For a table without names. The reader is at its first row. */
vi_status vi_classify_first_row(vi_context *cx, vi_record_reader *reader, const vi_table *table,
                                vi_first_row_kind *kind);

/* The number of first rows that have distinct words in a first column of numbers. */
size_t vi_count_leading_word_rows(const vi_table *table);

/* The number of last rows that are totals or footnotes. If `includes_word_rows`, so is any row with a unique
 * word in a first column of numbers. */
size_t vi_count_footer_rows(const vi_table *table, bool includes_word_rows);

#endif
