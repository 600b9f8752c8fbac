/* Rows whose data are not independent measurements with noise, and would drive a free sigma to zero. They are
 * left out of the fit, as missing data are. */
#ifndef VI_API_OMITTED_ROWS_H
#define VI_API_OMITTED_ROWS_H

#include "api/problem.h"
#include "stats/tied_runs.h"

/* For one data set. */
typedef struct {
  size_t zero_count;      /* the row of H and the datum are zero */
  size_t duplicate_count; /* they equal an earlier row and its datum */
  size_t tied_count;      /* they are clipped, or lie in a long run of rounded data */
  vi_tied_runs runs;
} vi_omitted_rows;

/* Replaces those data by NaN. `data` is column-major, and `omitted` has an entry for each column. */
vi_status vi_omit_rows(vi_context *cx, const vi_problem *problem, vi_matrix data, vi_omitted_rows *omitted);

/* Appends the notes on the rows that the solution lacks. `original` is its data set as it was given, and
 * `fitted` as vi_omit_rows left it. Sets `has_missing_rows` if it warns of missing data. */
vi_status vi_report_omitted_rows(vi_context *cx, vi_matrix original, const double *fitted,
                                 const vi_omitted_rows *omitted, vi_solution *solution,
                                 bool *has_missing_rows);

#endif
