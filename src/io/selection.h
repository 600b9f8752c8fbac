/* --where and --by. */
#ifndef VI_IO_SELECTION_H
#define VI_IO_SELECTION_H

#include "io/table.h"

/* The rows that --where keeps: in one group, or in one for each label of --by, in order of first appearance.
 */
vi_status vi_select_rows(vi_context *cx, vi_pool *pool, const vi_table *table, const vi_options *options,
                         vi_row_group **groups, size_t *group_count, vi_warning_list *warnings);

/* The condition as a formula, in which a single = compares. nullptr if memory fails. */
const char *vi_make_condition_formula(vi_pool *pool, const char *condition);

#endif
