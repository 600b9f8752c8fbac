/* A column or a formula as categorical labels. */
#ifndef VI_IO_LABELS_H
#define VI_IO_LABELS_H

#include "io/table.h"

constexpr size_t VI_NO_LABEL = SIZE_MAX;

/* Labels are equal if they are typed alike, after Unicode normalisation (NFC). */
typedef struct {
  size_t *row_labels; /* each row's label, numbered by first appearance; VI_NO_LABEL for an empty cell */
  size_t count;
  char *text;
  size_t *offsets; /* of each label in `text` */
} vi_labels;

static inline const char *vi_get_label(const vi_labels *labels, size_t label) {
  return labels->text + labels->offsets[label];
}

/* `source` is as for vi_evaluate_column, which sets `is_numeric` if it is a formula. */
vi_status vi_read_labels(vi_context *cx, vi_pool *pool, const vi_table *table, const char *source,
                         bool *is_numeric, vi_labels *labels);

/* Sets `label` to the one that equals `text`. If none does, to the only one that differs from it in spelling
 * alone: letter case, width, a final period, or the notation of a number. Otherwise to VI_NO_LABEL. */
vi_status vi_find_label(vi_context *cx, const vi_labels *labels, const char *text, size_t *label);

/* Adds a warning if two labels differ in spelling alone. */
vi_status vi_report_similar_labels(vi_context *cx, vi_pool *pool, const vi_labels *labels,
                                   vi_warning_list *warnings);

#endif
