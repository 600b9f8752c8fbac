/* Aligns the rows of the data table with those of H. */
#ifndef VI_IO_ROW_ALIGNMENT_H
#define VI_IO_ROW_ALIGNMENT_H

#include "io/job.h"

/* Resolves what the file alone leaves ambiguous: data on one line, blank lines as missing data, and a first
 * row that may be a header. Fails if the numbers of rows still differ. */
vi_status vi_align_data_rows(vi_context *cx, vi_job *job, vi_table *table);

#endif
