#include "io/draws.h"

#include "base/text.h"
#include "io/columns.h"
#include "io/labels.h"
#include "stats/convergence_tests.h"
#include <math.h>
#include <string.h>

static const char CHAIN_COLUMN_NAMES[] = "chain|.chain|chain__";

static char *skip_line(char *line) {
  line += strcspn(line, "\n");
  return line + (*line != '\0');
}

static char *skip_comments(char *line) {
  while (*line == '#')
    line = skip_line(line);
  return line;
}

/* The header moves down to the line above the first draw that is kept. */
void vi_erase_stan_warm_up(char *text) {
  char *marker = strstr(text, "\n# Adaptation terminated"), *header = skip_comments(text);
  if (!marker || header > marker)
    return;
  char *first_draw = skip_comments(marker + 1);
  const size_t header_length = (size_t)(skip_line(header) - header);
  size_t line_count = 0;
  for (const char *c = header + header_length; c < first_draw; c++)
    line_count += *c == '\n';
  char *moved_header = memmove(first_draw - header_length, header, header_length);
  memset(header, ' ', (size_t)(moved_header - header));
  memset(moved_header - line_count, '\n', line_count);
}

typedef struct {
  const vi_table *table;
  size_t *rows, length;
} chain;

typedef struct {
  vi_pool *pool;
  vi_warning_list *warnings;
  chain *chains;
  size_t count;
  size_t length; /* of the shortest */
} chain_list;

/* Without a column of chains, there is one label and `row_labels` is nullptr. */
static vi_status read_chain_labels(vi_context *cx, vi_pool *pool, const vi_table *table, vi_labels *labels) {
  *labels = (vi_labels){.count = 1};
  for (size_t j = 0; table->names[0] && j < table->values.cols; j++) {
    if (vi_find_choice(CHAIN_COLUMN_NAMES, table->names[0][j]) < 0)
      continue;
    const char *number = vi_format_string(pool, "%zu", j + 1);
    VI_TRY(vi_check_allocation(cx, pool));
    return vi_read_labels(cx, pool, table, number, nullptr, labels);
  }
  return VI_OK;
}

static vi_status add_chains(vi_context *cx, vi_pool *scratch, const vi_table *table, chain_list *list) {
  if (table->imaginary.values)
    return VI_INPUT_ERROR(cx, "%s holds complex numbers, but draws must be real", table->path);
  vi_labels labels;
  VI_TRY(read_chain_labels(cx, scratch, table, &labels));
  if (labels.count > VI_MAX_CHAINS)
    return VI_INPUT_ERROR(cx, "%s has %zu chains, but a file may hold at most %d", table->path, labels.count,
                          VI_MAX_CHAINS);
  list->chains = vi_reserve_capacity(scratch, list->chains, list->count + labels.count, sizeof *list->chains);
  VI_TRY(vi_check_allocation(cx, scratch));
  chain *chains = list->chains + list->count;
  list->count += labels.count;
  for (size_t k = 0; k < labels.count; k++)
    chains[k] = (chain){.table = table};
  for (size_t i = 0; i < table->values.rows; i++) {
    const size_t label = labels.row_labels ? labels.row_labels[i] : 0;
    if (label == VI_NO_LABEL)
      return vi_prefix_row_error(cx, VI_INPUT_ERROR(cx, "the chain is missing"), table, i);
    chains[label].rows =
        vi_reserve_capacity(scratch, chains[label].rows, chains[label].length + 1, sizeof(size_t));
    VI_TRY(vi_check_allocation(cx, scratch));
    chains[label].rows[chains[label].length++] = i;
  }
  return VI_OK;
}

static vi_status set_common_length(vi_context *cx, chain_list *list) {
  const chain *shortest = list->chains;
  size_t max_length = 0;
  for (size_t k = 0; k < list->count; k++) {
    if (list->chains[k].length < shortest->length)
      shortest = &list->chains[k];
    max_length = vi_max(max_length, list->chains[k].length);
  }
  list->length = shortest->length;
  if (list->length < VI_MIN_CHAIN_LENGTH)
    return VI_INPUT_ERROR(cx, "%s has a chain of %zu draws, but the tests need %d, with a row for each draw",
                          shortest->table->path, list->length, VI_MIN_CHAIN_LENGTH);
  if (max_length > list->length)
    vi_append_warning(list->pool, list->warnings,
                      "the chains differ in length, so only the last %zu draws of each were tested",
                      list->length);
  return VI_OK;
}

/* The column of `table` that has the name of `column` in `reference`. The exact name has priority over one in
 * another letter case. */
static vi_status match_column(vi_context *cx, const vi_table *reference, size_t column, const vi_table *table,
                              size_t *found) {
  if (table->values.cols != reference->values.cols || !reference->names[0] != !table->names[0])
    return VI_INPUT_ERROR(cx, "%s and %s do not have the same columns", reference->path, table->path);
  *found = column;
  const char *name = reference->names[0] ? reference->names[0][column] : nullptr;
  if (!name || strcmp(name, table->names[0][column]) == 0)
    return VI_OK;
  VI_TRY(vi_prefix_error(cx, vi_find_column(cx, table, name, found), "%s", table->path));
  if (*found == VI_NO_COLUMN)
    return VI_INPUT_ERROR(cx, "%s has no column '%.100s', which %s has", table->path, name, reference->path);
  return VI_OK;
}

/* A cell that is not a number gives NaN. */
static vi_status gather_draws(vi_context *cx, const chain_list *list, size_t column, double *draws) {
  for (const chain *current = list->chains; current < list->chains + list->count; current++) {
    size_t source_column;
    VI_TRY(match_column(cx, list->chains->table, column, current->table, &source_column));
    for (size_t i = current->length - list->length; i < current->length; i++)
      *draws++ = VI_AT(current->table->values, current->rows[i], source_column);
  }
  return VI_OK;
}

static bool is_iteration_counter(const double *draws, size_t length) {
  const double step = draws[1] - draws[0];
  for (size_t i = 1; i < length; i++)
    if (draws[i] - draws[i - 1] != step)
      return false;
  return step >= 1 && draws[0] == floor(draws[0]);
}

/* The names of Stan's sampler statistics end in two underscores. */
static bool is_sampler_statistic(const char *name) {
  const size_t length = strlen(name);
  return length > 2 && strcmp(name + length - 2, "__") == 0 && strcmp(name, "lp__") != 0;
}

/* Also adds the warnings about the column. */
static bool is_model_variable(const chain_list *list, const char *name, vi_matrix draws) {
  const double divergence_count = strcmp(name, "divergent__") == 0 ? vi_sum_squares(draws) : 0;
  if (divergence_count > 0)
    vi_append_warning(list->pool, list->warnings,
                      "%.0f of the transitions diverged, so the draws may be biased", divergence_count);
  if (is_sampler_statistic(name) || vi_find_choice(CHAIN_COLUMN_NAMES, name) >= 0 ||
      is_iteration_counter(draws.values, list->length))
    return false;
  const bool is_finite = !isnan(vi_compute_max_abs(draws));
  if (!is_finite)
    vi_append_warning(list->pool, list->warnings,
                      "'%.100s' was left out: not all of its cells are finite numbers", name);
  return is_finite;
}

vi_status vi_diagnose_tables(vi_context *cx, vi_pool *pool, const vi_table *const *tables, size_t table_count,
                             vi_chain_report *report, vi_warning_list *warnings) {
  VI_SCRATCH(scratch);
  chain_list list = {.pool = pool, .warnings = warnings};
  for (size_t k = 0; k < table_count; k++)
    VI_TRY(add_chains(cx, &scratch, tables[k], &list));
  if (list.count == 0)
    return VI_INPUT_ERROR(cx, "name the files of draws, one for each chain");
  VI_TRY(set_common_length(cx, &list));
  const vi_matrix draws = vi_allocate_matrix(pool, list.count * list.length, tables[0]->values.cols);
  const char **names = VI_NEW(&scratch, const char *, draws.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  size_t variable_count = 0;
  for (size_t j = 0; j < draws.cols; j++) {
    const char *name = vi_get_column_name(tables[0], j);
    names[variable_count] = name ? name : vi_format_string(pool, "c%zu", j + 1);
    VI_TRY(vi_check_allocation(cx, pool));
    VI_TRY(gather_draws(cx, &list, j, vi_get_column(draws, variable_count)));
    variable_count +=
        is_model_variable(&list, names[variable_count], vi_view_columns(draws, variable_count, 1));
  }
  if (variable_count == 0)
    return VI_INPUT_ERROR(cx, "%s has no column of draws in which every cell is a finite number",
                          tables[0]->path);
  report->draws = draws;
  VI_TRY(vi_diagnose_variables(cx, pool, vi_view_columns(draws, 0, variable_count), list.count, names,
                               &report->diagnoses));
  report->info = (vi_chain_info){list.count, list.length, 0, 1, variable_count, report->diagnoses->mixing};
  for (size_t j = 1; j < variable_count; j++)
    vi_accumulate_worst_mixing(&report->info.worst, report->diagnoses[j].mixing);
  return vi_check_allocation(cx, pool);
}
