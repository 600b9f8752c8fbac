/* The data of a kernel with two axes. */
#ifndef VI_IO_TWO_AXIS_TABLE_H
#define VI_IO_TWO_AXIS_TABLE_H

#include "api/problem.h"
#include "io/table.h"

/* Converts a matrix, with a row for each t and a column for each t2, to a table with a row for each datum,
 * and sets the problem's VI_POINTS2. A table that already has such rows keeps them. */
vi_status vi_flatten_two_axis_table(vi_context *cx, vi_problem *problem, vi_table *table);

#endif
