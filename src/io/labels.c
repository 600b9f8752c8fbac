#include "io/labels.h"

#include "base/decimal.h"
#include "base/text.h"
#include "io/columns.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unicase.h>
#include <uninorm.h>
#include <unistr.h>

/* A growing list of strings. */
typedef struct {
  vi_pool *pool;
  char *text;
  size_t *offsets;
  size_t count, size;
} string_list;

static const char *get_string(const string_list *list, size_t index) {
  return list->text + list->offsets[index];
}

static vi_status append_string(vi_context *cx, string_list *list, const char *text, size_t length) {
  list->text = vi_reserve_capacity(list->pool, list->text, list->size + length + 1, 1);
  list->offsets = vi_reserve_capacity(list->pool, list->offsets, list->count + 1, sizeof *list->offsets);
  VI_TRY(vi_check_allocation(cx, list->pool));
  list->offsets[list->count++] = list->size;
  memcpy(list->text + list->size, text, length);
  list->text[list->size + length] = '\0';
  list->size += length + 1;
  return VI_OK;
}

/* Appends the text in NFC, or if `folds_case` in case-folded NFKC. Invalid UTF-8 is appended unchanged. */
static vi_status append_normalised(vi_context *cx, string_list *list, const char *text, bool folds_case) {
  const uint8_t *bytes = (const uint8_t *)text;
  const size_t length = strlen(text);
  if (length == 0 || u8_check(bytes, length))
    return append_string(cx, list, text, length);
  uint8_t buffer[128];
  size_t size = sizeof buffer;
  uint8_t *normalised = folds_case ? u8_casefold(bytes, length, nullptr, UNINORM_NFKC, buffer, &size)
                                   : u8_normalize(UNINORM_NFC, bytes, length, buffer, &size);
  if (!normalised)
    return vi_check_allocation(cx, nullptr);
  const vi_status status = append_string(cx, list, (char *)normalised, size);
  if (normalised != buffer)
    free(normalised);
  return status;
}

static const char *format_number(double value, char buffer[static VI_MAX_DECIMAL_LENGTH + 1]) {
  *vi_format_decimal(buffer, value + 0.0) = '\0'; /* The addition turns -0 into 0. */
  return buffer;
}

/* Labels that differ in spelling alone have the same key. */
static vi_status append_spelling_key(vi_context *cx, string_list *keys, const char *label) {
  char buffer[VI_MAX_DECIMAL_LENGTH + 1];
  double number;
  if (strlen(label) <= 15 && vi_parse_number(label, &number))
    label = format_number(number, buffer);
  VI_TRY(append_normalised(cx, keys, label, true));
  if (strlen(get_string(keys, keys->count - 1)) > 1 && keys->text[keys->size - 2] == '.')
    keys->text[keys->size - 2] = '\0';
  return VI_OK;
}

static int compare_strings(const void *a, const void *b, void *list) {
  const size_t index_a = *(const size_t *)a, index_b = *(const size_t *)b;
  const int order = strcmp(get_string(list, index_a), get_string(list, index_b));
  return order ? order : (index_a > index_b) - (index_a < index_b);
}

/* For each string, the index of the first that equals it. nullptr if memory fails. */
static size_t *find_first_occurrences(vi_pool *pool, string_list *list) {
  size_t *order = vi_allocate(pool, list->count, sizeof *order),
         *first = vi_allocate(pool, list->count, sizeof *first);
  if (!order || !first)
    return nullptr;
  for (size_t k = 0; k < list->count; k++)
    order[k] = k;
  qsort_r(order, list->count, sizeof *order, compare_strings, list);
  for (size_t k = 0; k < list->count; k++) {
    const bool repeats = k > 0 && strcmp(get_string(list, order[k]), get_string(list, order[k - 1])) == 0;
    first[order[k]] = repeats ? first[order[k - 1]] : order[k];
  }
  return first;
}

/* A number is written in its shortest form if it has no stored text, or has that of printf's %e. */
static const char *get_label_text(const char *typed, double value,
                                  char buffer[static VI_MAX_DECIMAL_LENGTH + 1]) {
  const bool is_printf_output = strchr(typed, '.') && (strstr(typed, "e+") || strstr(typed, "e-"));
  return !isnan(value) && (!*typed || is_printf_output) ? format_number(value, buffer) : typed;
}

/* Appends one string for each run of rows with the same label, and sets row_runs to its index. */
static vi_status list_runs(vi_context *cx, const vi_table *table, size_t column, vi_matrix values,
                           string_list *runs, size_t *row_runs) {
  for (size_t i = 0; i < values.rows; i++) {
    char buffer[VI_MAX_DECIMAL_LENGTH + 1];
    const char *typed = column == VI_NO_COLUMN ? "" : vi_get_cell_text(table, i, column);
    const char *text = get_label_text(typed, VI_AT(values, i, 0), buffer);
    if (*text && (runs->count == 0 || strcmp(text, get_string(runs, runs->count - 1)) != 0))
      VI_TRY(append_normalised(cx, runs, text, false));
    row_runs[i] = *text ? runs->count - 1 : VI_NO_LABEL;
  }
  return VI_OK;
}

vi_status vi_read_labels(vi_context *cx, vi_pool *pool, const vi_table *table, const char *source,
                         bool *is_numeric, vi_labels *labels) {
  VI_SCRATCH(scratch);
  const size_t row_count = table->values.rows;
  size_t column;
  VI_TRY(vi_resolve_column(cx, table, source, &column));
  const bool is_formula = column == VI_NO_COLUMN;
  const vi_matrix values =
      is_formula ? vi_allocate_matrix(&scratch, row_count, 1) : vi_view_columns(table->values, column, 1);
  size_t *row_labels = vi_allocate(pool, row_count, sizeof *row_labels);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  if (is_formula)
    VI_TRY(vi_evaluate_column(cx, table, source, is_numeric, values.values));
  string_list runs = {.pool = &scratch}, distinct = {.pool = pool};
  VI_TRY(list_runs(cx, table, column, values, &runs, row_labels));
  size_t *run_labels = find_first_occurrences(&scratch, &runs);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t k = 0; k < runs.count; k++) {
    const bool is_new = run_labels[k] == k;
    run_labels[k] = is_new ? distinct.count : run_labels[run_labels[k]];
    if (is_new)
      VI_TRY(append_string(cx, &distinct, get_string(&runs, k), strlen(get_string(&runs, k))));
  }
  for (size_t i = 0; i < row_count; i++)
    if (row_labels[i] != VI_NO_LABEL)
      row_labels[i] = run_labels[row_labels[i]];
  *labels = (vi_labels){
      .row_labels = row_labels, .count = distinct.count, .text = distinct.text, .offsets = distinct.offsets};
  return VI_OK;
}

static vi_status list_spelling_keys(vi_context *cx, const vi_labels *labels, string_list *keys) {
  for (size_t k = 0; k < labels->count; k++)
    VI_TRY(append_spelling_key(cx, keys, vi_get_label(labels, k)));
  return VI_OK;
}

vi_status vi_find_label(vi_context *cx, const vi_labels *labels, const char *text, size_t *label) {
  VI_SCRATCH(scratch);
  string_list requested = {.pool = &scratch}, keys = {.pool = &scratch};
  VI_TRY(append_normalised(cx, &requested, text, false));
  for (*label = 0; *label < labels->count; ++*label)
    if (strcmp(vi_get_label(labels, *label), get_string(&requested, 0)) == 0)
      return VI_OK;
  VI_TRY(append_spelling_key(cx, &requested, text));
  VI_TRY(list_spelling_keys(cx, labels, &keys));
  size_t match_count = 0;
  for (size_t k = 0; k < keys.count; k++)
    if (strcmp(get_string(&keys, k), get_string(&requested, 1)) == 0 && match_count++ == 0)
      *label = k;
  if (match_count != 1)
    *label = VI_NO_LABEL;
  return VI_OK;
}

vi_status vi_report_similar_labels(vi_context *cx, vi_pool *pool, const vi_labels *labels,
                                   vi_warning_list *warnings) {
  VI_SCRATCH(scratch);
  string_list keys = {.pool = &scratch};
  VI_TRY(list_spelling_keys(cx, labels, &keys));
  const size_t *first = find_first_occurrences(&scratch, &keys);
  VI_TRY(vi_check_allocation(cx, &scratch));
  size_t k = 0;
  while (k < keys.count && first[k] == k)
    k++;
  if (k < keys.count)
    vi_append_warning(
        pool, warnings,
        "the labels '%.40s' and '%.40s' are separate groups, because labels are compared as typed",
        vi_get_label(labels, first[k]), vi_get_label(labels, k));
  return vi_check_allocation(cx, pool);
}
