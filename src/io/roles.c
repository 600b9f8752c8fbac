#include "io/roles.h"

#include "base/text.h"
#include "io/labels.h"
#include "io/names.h"
#include <math.h>
#include <string.h>

static const char ROLE_NAMES[] = "t|d|sigma|noise-group|imag";

typedef struct {
  vi_pool *pool;
  const vi_table *table;
  vi_role_request request;
  bool *is_label; /* for each column: --by or noise-group uses it */
  char description[400];
  vi_column_roles *columns;
  vi_warning_list *warnings;
} role_assigner;

static vi_status assign_noise_groups(vi_context *cx, const role_assigner *assigner, const char *source,
                                     double *values) {
  vi_labels labels;
  VI_TRY(vi_read_labels(cx, assigner->pool, assigner->table, source, assigner->columns->is_numeric, &labels));
  for (size_t i = 0; i < assigner->table->values.rows; i++)
    values[i] = labels.row_labels[i] == VI_NO_LABEL ? NAN : (double)labels.offsets[labels.row_labels[i]];
  assigner->columns->group_labels = labels.text;
  return vi_report_similar_labels(cx, assigner->pool, &labels, assigner->warnings);
}

/* A real column does not become complex because another column of the table is. */
static bool is_complex_column(const vi_table *table, size_t column) {
  return table->imaginary.values && (vi_compute_max_abs(vi_view_columns(table->imaginary, column, 1)) != 0 ||
                                     vi_compute_max_abs(table->imaginary) == 0);
}

static vi_status assign_role(vi_context *cx, const role_assigner *assigner, vi_role role,
                             const char *source) {
  const vi_table *table = assigner->table;
  vi_column_roles *columns = assigner->columns;
  size_t column;
  VI_TRY(vi_resolve_column(cx, table, source, &column));
  const bool is_formula = column == VI_NO_COLUMN;
  const bool is_contiguous = !is_formula && role != VI_ROLE_NOISE_GROUP && table->values.row_stride == 1;
  double *values = is_contiguous ? vi_get_column(table->values, column)
                                 : vi_allocate_doubles(assigner->pool, table->values.rows);
  VI_TRY(vi_check_allocation(cx, assigner->pool));
  columns->role_values[role] = values;
  columns->role_names[role] = is_formula ? nullptr : vi_get_column_name(table, column);
  columns->role_units[role] = is_formula ? nullptr : vi_get_column_unit(assigner->pool, table, column);
  if (role == VI_ROLE_NOISE_GROUP) {
    if (!is_formula)
      assigner->is_label[column] = true;
    return assign_noise_groups(cx, assigner, source, values);
  }
  if (is_formula)
    return vi_evaluate_column(cx, table, source, columns->is_numeric, values);
  columns->is_numeric[column] = true;
  if (!is_contiguous)
    vi_copy_matrix(vi_view_columns(table->values, column, 1), vi_as_column(values, table->values.rows));
  if (role == VI_ROLE_D && is_complex_column(table, column))
    columns->imaginary = vi_view_columns(table->imaginary, column, 1);
  return vi_check_numeric_column(cx, table, column, role == VI_ROLE_D);
}

static void append_description(role_assigner *assigner, const char *text) {
  vi_append_formatted(assigner->description, sizeof assigner->description, "%s%s",
                      *assigner->description ? ", " : "", text);
}

static vi_status assign_listed_roles(vi_context *cx, role_assigner *assigner, const char *roles) {
  const vi_string_list entries = vi_split_string(assigner->pool, roles, ',');
  for (size_t k = 0; k < entries.count; k++) {
    const char *entry = entries.items[k];
    const vi_string_list sides = vi_split_string(assigner->pool, entry, '=');
    VI_TRY(vi_check_allocation(cx, assigner->pool));
    const int role = vi_find_choice(ROLE_NAMES, sides.items[0]);
    if (role < 0 || sides.count < 2 || assigner->columns->role_values[role])
      return VI_INPUT_ERROR(cx, "--columns takes each of %s once, as in t=1,d=signal, not '%s'", ROLE_NAMES,
                            entry);
    const char *source = strchr(entry, '=') + 1;
    VI_TRY(assign_role(cx, assigner, (vi_role)role, source + strspn(source, " ")));
    append_description(assigner, entry);
  }
  return vi_check_allocation(cx, assigner->pool);
}

/* A column with both numbers and text counts, so that a mistyped number is reported and does not hide it. */
static bool has_numbers(const vi_table *table, size_t column) {
  if (vi_get_column_kind(table, column) != VI_TEXT_COLUMN)
    return vi_get_column_kind(table, column) == VI_NUMBER_COLUMN;
  bool has_text = false;
  for (size_t i = 0; i < table->values.rows && !has_text; i++)
    has_text = vi_is_text_cell(table, i, column);
  return has_text && vi_count_numbers(table, column) > 0;
}

/* The columns with numbers that have no role yet. */
static size_t list_unassigned_columns(const role_assigner *assigner, size_t *unassigned) {
  size_t count = 0;
  for (size_t j = 0; j < assigner->table->values.cols; j++)
    if (!assigner->columns->is_numeric[j] && !assigner->is_label[j] && has_numbers(assigner->table, j))
      unassigned[count++] = j;
  return count;
}

static vi_status assign_data_sets(vi_context *cx, role_assigner *assigner, size_t *unassigned) {
  const vi_table *table = assigner->table;
  vi_column_roles *columns = assigner->columns;
  assigner->is_label[0] |= vi_has_index_column(table);
  const size_t count = list_unassigned_columns(assigner, unassigned), row_count = table->values.rows;
  if (columns->role_values[VI_ROLE_D] || count == 0)
    return VI_INPUT_ERROR(cx,
                          "with --each, the data are the columns that --columns leaves without a role; name "
                          "no d, and leave at least one");
  const bool is_contiguous = unassigned[count - 1] - unassigned[0] + 1 == count;
  columns->data = is_contiguous ? vi_view_columns(table->values, unassigned[0], count)
                                : vi_allocate_matrix(assigner->pool, row_count, count);
  if (table->imaginary.values)
    columns->imaginary = vi_allocate_matrix(assigner->pool, row_count, count);
  columns->set_names = VI_NEW(assigner->pool, const char *, count);
  VI_TRY(vi_check_allocation(cx, assigner->pool));
  for (size_t k = 0; k < count; k++) {
    const size_t column = unassigned[k];
    const char *name = vi_get_column_name(table, column);
    columns->is_numeric[column] = true;
    if (!is_contiguous)
      vi_copy_matrix(vi_view_columns(table->values, column, 1), vi_view_columns(columns->data, k, 1));
    if (table->imaginary.values)
      vi_copy_matrix(vi_view_columns(table->imaginary, column, 1), vi_view_columns(columns->imaginary, k, 1));
    columns->set_names[k] = name ? name : vi_format_string(assigner->pool, "c%zu", column + 1);
  }
  char text[40] = "";
  vi_append_formatted(text, sizeof text, "%zu data sets", count);
  append_description(assigner, text);
  return VI_OK;
}

static vi_status reserve_by_columns(vi_context *cx, const role_assigner *assigner) {
  VI_SCRATCH(scratch);
  size_t column;
  VI_TRY(vi_resolve_column(cx, assigner->table, assigner->request.by, &column));
  if (column != VI_NO_COLUMN) {
    assigner->is_label[column] = true;
    return VI_OK;
  }
  double *values = vi_allocate_doubles(&scratch, assigner->table->values.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  return vi_evaluate_column(cx, assigner->table, assigner->request.by, assigner->columns->is_numeric, values);
}

static vi_status check_required_roles(vi_context *cx, const role_assigner *assigner) {
  const vi_column_roles *columns = assigner->columns;
  if (!columns->data.values)
    return vi_report_column_error(cx, assigner->table, "--columns must name ", "d");
  if (assigner->request.kernel && !columns->role_values[VI_ROLE_T])
    return vi_report_column_error(cx, assigner->table, "--columns must name ", "t for a kernel");
  if (columns->role_values[VI_ROLE_IMAG] && (assigner->request.each || columns->imaginary.values))
    return VI_INPUT_ERROR(cx, "imag goes with one real column d, and not with --each or complex numbers");
  return VI_OK;
}

vi_status vi_assign_roles(vi_context *cx, vi_pool *pool, const vi_table *table, vi_role_request request,
                          vi_column_roles *columns, vi_warning_list *warnings) {
  VI_SCRATCH(scratch);
  role_assigner assigner = {.pool = pool,
                            .table = table,
                            .request = request,
                            .is_label = VI_NEW(&scratch, bool, table->values.cols),
                            .columns = columns,
                            .warnings = warnings};
  size_t *unassigned = VI_NEW(&scratch, size_t, table->values.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (request.by)
    VI_TRY(reserve_by_columns(cx, &assigner));
  const char *roles = request.roles;
  if (!roles) {
    const size_t count = list_unassigned_columns(&assigner, unassigned);
    VI_TRY(vi_infer_roles(cx, pool, table, request, unassigned, count, &roles, &columns->is_positional,
                          warnings));
  }
  if (request.roles || *roles)
    VI_TRY(assign_listed_roles(cx, &assigner, roles));
  if (request.each)
    VI_TRY(assign_data_sets(cx, &assigner, unassigned));
  else
    columns->data = vi_as_column(columns->role_values[VI_ROLE_D], table->values.rows);
  VI_TRY(check_required_roles(cx, &assigner));
  if (columns->role_values[VI_ROLE_IMAG])
    columns->imaginary = vi_as_column(columns->role_values[VI_ROLE_IMAG], table->values.rows);
  columns->description = vi_format_string(pool, "%s", assigner.description);
  return vi_check_allocation(cx, pool);
}

vi_status vi_check_row(vi_context *cx, const vi_column_roles *columns, size_t row) {
  const double *t = columns->role_values[VI_ROLE_T], *sigma = columns->role_values[VI_ROLE_SIGMA];
  const double *noise_group = columns->role_values[VI_ROLE_NOISE_GROUP];
  bool is_observed = false;
  for (size_t set = 0; set < columns->data.cols; set++) {
    const double imaginary = columns->imaginary.values ? VI_AT(columns->imaginary, row, set) : 0;
    if (isinf(VI_AT(columns->data, row, set)) || isinf(imaginary))
      return VI_INPUT_ERROR(cx, "a datum is infinite");
    is_observed |= !isnan(VI_AT(columns->data, row, set));
  }
  if (t && !isfinite(t[row]))
    return VI_INPUT_ERROR(cx, "t is %s", isnan(t[row]) ? "missing" : "infinite");
  if (noise_group && isnan(noise_group[row]))
    return VI_INPUT_ERROR(cx, "the noise group is missing");
  const bool is_empty_bin = sigma && sigma[row] == 0 && is_observed && VI_AT(columns->data, row, 0) == 0;
  if (sigma && is_observed && !is_empty_bin && !(sigma[row] > 0 && isfinite(sigma[row])))
    return VI_INPUT_ERROR(cx, "the sigma of row %zu is %g, but it must be a positive number", row + 1,
                          sigma[row]);
  return VI_OK;
}
