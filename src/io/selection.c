#include "io/selection.h"

#include "base/text.h"
#include "io/cells.h"
#include "io/columns.h"
#include "io/labels.h"
#include <math.h>
#include <string.h>

typedef struct {
  vi_pool *pool;
  const vi_table *table;
  vi_warning_list *warnings;
  vi_row_group kept;
} row_selector;

/* A condition of the form NAME=VALUE, NAME==VALUE or NAME!=VALUE. */
typedef struct {
  char *name, *value;
  bool is_negated, is_quoted;
} equality;

static char *trim_quotes(char *text, bool *is_quoted) {
  text += strspn(text, " ");
  size_t length = strlen(text);
  while (length > 0 && text[length - 1] == ' ')
    length--;
  *is_quoted = length >= 2 && strchr("'\"", *text) && text[length - 1] == *text;
  text[length - *is_quoted] = '\0';
  return text + *is_quoted;
}

/* Splits `condition` in place. False if its first operator is not an equality. */
static bool parse_equality(char *condition, equality *parsed) {
  char *sign = strchr(condition, '=');
  if (!sign || sign == condition || strchr("<>", sign[-1]))
    return false;
  parsed->is_negated = sign[-1] == '!';
  parsed->value = trim_quotes(sign + 1 + (sign[1] == '='), &parsed->is_quoted);
  sign[parsed->is_negated ? -1 : 0] = '\0';
  parsed->name = trim_quotes(condition, &(bool){});
  return true;
}

const char *vi_make_condition_formula(vi_pool *pool, const char *condition) {
  const char *sign = strchr(condition, '=');
  const bool is_single = sign && sign > condition && sign[1] != '=' && !strchr("<>!", sign[-1]);
  return is_single ? vi_format_string(pool, "%.*s=%s", (int)(sign - condition), condition, sign) : condition;
}

static vi_status is_label_comparison(vi_context *cx, const vi_table *table, const equality *parsed,
                                     bool *result) {
  size_t column, value_column;
  *result = false;
  VI_TRY(vi_find_column(cx, table, parsed->name, &column));
  if (column == VI_NO_COLUMN)
    return VI_OK;
  *result = vi_get_column_kind(table, column) == VI_TEXT_COLUMN || parsed->is_quoted;
  if (*result || !vi_is_missing_marker(parsed->value))
    return VI_OK;
  VI_TRY(vi_find_column(cx, table, parsed->value, &value_column));
  *result = value_column == VI_NO_COLUMN;
  return VI_OK;
}

static vi_status compare_labels(vi_context *cx, vi_pool *scratch, const row_selector *selector,
                                const equality *parsed, double *results) {
  vi_labels labels;
  size_t label = VI_NO_LABEL; /* An empty value selects the empty cells. */
  VI_TRY(vi_read_labels(cx, scratch, selector->table, parsed->name, nullptr, &labels));
  if (*parsed->value)
    VI_TRY(vi_find_label(cx, &labels, parsed->value, &label));
  const bool is_absent = *parsed->value && label == VI_NO_LABEL;
  if (is_absent && parsed->is_negated)
    vi_append_warning(selector->pool, selector->warnings, "--where drops no row: %.40s is never '%.40s'",
                      parsed->name, parsed->value);
  for (size_t i = 0; i < selector->table->values.rows; i++)
    results[i] = (!is_absent && labels.row_labels[i] == label) != parsed->is_negated;
  return vi_check_allocation(cx, selector->pool);
}

static vi_status apply_condition(vi_context *cx, row_selector *selector, const char *condition) {
  VI_SCRATCH(scratch);
  const vi_table *table = selector->table;
  if (!strpbrk(condition, "<>="))
    return VI_INPUT_ERROR(cx, "--where takes comparisons, such as c1>0.01 or sex=F, not '%s'", condition);
  double *results = vi_allocate_doubles(&scratch, table->values.rows);
  bool *is_numeric = VI_NEW(&scratch, bool, table->values.cols), compares_labels = false;
  char *copy = vi_format_string(&scratch, "%s", condition);
  const char *formula = vi_make_condition_formula(&scratch, condition);
  VI_TRY(vi_check_allocation(cx, &scratch));
  equality parsed;
  if (parse_equality(copy, &parsed))
    VI_TRY(is_label_comparison(cx, table, &parsed, &compares_labels));
  if (compares_labels)
    VI_TRY(compare_labels(cx, &scratch, selector, &parsed, results));
  else
    VI_TRY(vi_evaluate_column(cx, table, formula, is_numeric, results));
  VI_TRY(vi_check_numeric_cells(cx, table, is_numeric, selector->kept));
  vi_row_group *kept = &selector->kept;
  size_t count = 0;
  for (size_t k = 0; k < kept->count; k++)
    if (fabs(results[kept->rows[k]]) > 0)
      kept->rows[count++] = kept->rows[k];
  kept->count = count;
  return VI_OK;
}

static vi_status filter_rows(vi_context *cx, row_selector *selector, const char *where) {
  VI_SCRATCH(scratch);
  const vi_string_list conditions = vi_split_string(&scratch, where, ',');
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t k = 0; k < conditions.count; k++)
    VI_TRY(apply_condition(cx, selector, conditions.items[k]));
  return selector->kept.count ? VI_OK : VI_INPUT_ERROR(cx, "no row meets --where '%s'", where);
}

static vi_status group_rows(vi_context *cx, const row_selector *selector, const char *by,
                            vi_row_group **groups, size_t *group_count) {
  VI_SCRATCH(scratch);
  const vi_row_group kept = selector->kept;
  bool *is_numeric = VI_NEW(&scratch, bool, selector->table->values.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_labels labels;
  VI_TRY(vi_read_labels(cx, selector->pool, selector->table, by, is_numeric, &labels));
  VI_TRY(vi_check_numeric_cells(cx, selector->table, is_numeric, kept));
  size_t *label_sizes = VI_NEW(&scratch, size_t, labels.count);
  vi_row_group **label_groups = VI_NEW(&scratch, vi_row_group *, labels.count);
  size_t *unused_rows = vi_allocate(selector->pool, kept.count, sizeof *unused_rows);
  *groups = VI_NEW(selector->pool, vi_row_group, labels.count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, selector->pool));
  for (size_t k = 0; k < kept.count; k++) {
    if (labels.row_labels[kept.rows[k]] == VI_NO_LABEL)
      return VI_INPUT_ERROR(cx, "row %zu has no value for --by; leave it out with --where \"%s!=''\"",
                            kept.rows[k] + 1, by);
    label_sizes[labels.row_labels[kept.rows[k]]]++;
  }
  *group_count = 0;
  for (size_t k = 0; k < kept.count; k++) {
    const size_t label = labels.row_labels[kept.rows[k]];
    if (!label_groups[label]) {
      label_groups[label] = &(*groups)[(*group_count)++];
      *label_groups[label] = (vi_row_group){.name = vi_get_label(&labels, label), .rows = unused_rows};
      unused_rows += label_sizes[label];
    }
    label_groups[label]->rows[label_groups[label]->count++] = kept.rows[k];
  }
  return vi_report_similar_labels(cx, selector->pool, &labels, selector->warnings);
}

vi_status vi_select_rows(vi_context *cx, vi_pool *pool, const vi_table *table, const vi_options *options,
                         vi_row_group **groups, size_t *group_count, vi_warning_list *warnings) {
  if (options->by && options->each)
    return VI_INPUT_ERROR(cx, "--by and --each are two ways to hold several data sets; give one");
  const size_t row_count = table->values.rows;
  row_selector selector = {.pool = pool, .table = table, .warnings = warnings, .kept = {.count = row_count}};
  *groups = VI_NEW(pool, vi_row_group, 1);
  *group_count = 1;
  VI_TRY(vi_check_allocation(cx, pool));
  **groups = selector.kept;
  if (!options->where && !options->by)
    return VI_OK;
  selector.kept.rows = vi_allocate(pool, row_count, sizeof(size_t));
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < row_count; i++)
    selector.kept.rows[i] = i;
  if (options->where)
    VI_TRY(filter_rows(cx, &selector, options->where));
  **groups = selector.kept;
  return options->by ? group_rows(cx, &selector, options->by, groups, group_count) : VI_OK;
}
