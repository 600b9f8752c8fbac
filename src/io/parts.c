#include "io/parts.h"

#include "io/selection.h"
#include <math.h>
#include <string.h>

/* The given rows of a matrix that has a row for each of the table's. Any other matrix is returned whole. */
static vi_matrix select_rows(const vi_part_source *source, vi_matrix matrix, vi_row_group rows) {
  if (!matrix.values || matrix.rows != source->table->values.rows || rows.count == matrix.rows)
    return matrix;
  const vi_matrix selected = vi_allocate_matrix(source->problem->pool, rows.count, matrix.cols);
  for (size_t j = 0; selected.values && j < matrix.cols; j++)
    for (size_t i = 0; i < rows.count; i++)
      VI_AT(selected, i, j) = VI_AT(matrix, rows.rows[i], j);
  return selected;
}

/* `top` above `bottom`, which is zeros if it has no values. */
static vi_matrix stack_matrices(vi_pool *pool, vi_matrix top, vi_matrix bottom) {
  const vi_matrix stacked = top.values ? vi_allocate_zero_matrix(pool, 2 * top.rows, top.cols) : top;
  if (stacked.values)
    vi_copy_matrix(top, vi_view_rows(stacked, 0, top.rows));
  if (stacked.values && bottom.values)
    vi_copy_matrix(bottom, vi_view_rows(stacked, top.rows, top.rows));
  return stacked;
}

static vi_matrix get_part_array(vi_pool *pool, const vi_part *part, vi_array_role role) {
  return part->arrays[role].values ? vi_borrow_matrix(pool, part->arrays[role]) : (vi_matrix){};
}

/* n complex data are 2n real ones, and the unknowns stay real. */
static vi_status stack_complex_part(vi_context *cx, const vi_part_source *source, vi_row_group rows,
                                    vi_part *part) {
  vi_pool *pool = source->problem->pool;
  vi_column_roles *columns = &part->columns;
  if (part->arrays[VI_COVARIANCE].values)
    return VI_INPUT_ERROR(
        cx, "a covariance does not go with complex data; stack the real and imaginary parts yourself");
  columns->data = stack_matrices(pool, columns->data, columns->imaginary);
  for (vi_role role = 0; role < VI_ROLE_COUNT; role++) {
    const vi_matrix column = vi_as_column(columns->role_values[role], rows.count);
    columns->role_values[role] = stack_matrices(pool, column, column).values;
  }
  const vi_matrix imaginary_matrix = select_rows(source, source->imaginary_matrix, rows);
  const vi_matrix variables = get_part_array(pool, part, VI_VARIABLES);
  part->arrays[VI_MATRIX] =
      vi_as_array(stack_matrices(pool, get_part_array(pool, part, VI_MATRIX), imaginary_matrix));
  part->arrays[VI_EXTRA] =
      vi_as_array(stack_matrices(pool, get_part_array(pool, part, VI_EXTRA), (vi_matrix){}));
  part->arrays[VI_VARIABLES] = vi_as_array(stack_matrices(pool, variables, variables));
  part->row_indices = VI_NEW(pool, size_t, 2 * rows.count);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < rows.count; i++)
    part->row_indices[i] = part->row_indices[rows.count + i] = vi_get_group_row(rows, i);
  part->is_stacked = true;
  return VI_OK;
}

/* The kernel may rotate complex data onto the real axis, or supply default sigmas. */
static vi_status preprocess_complex_part(vi_context *cx, const vi_part_source *source, vi_part *part) {
  vi_pool *pool = source->problem->pool;
  const vi_kernel *kernel = source->kernel;
  vi_column_roles *columns = &part->columns;
  if (!kernel->prepare_complex_data)
    return VI_INPUT_ERROR(cx, "the %s kernel is real, so it cannot use the data's imaginary part",
                          kernel->name);
  if (kernel->fill_imaginary_row && columns->data.cols > 1)
    return VI_INPUT_ERROR(
        cx, "with the %s kernel each data set has its own weights, so use --by in place of --each",
        kernel->name);
  double *sigmas = vi_allocate_doubles(pool, columns->data.rows);
  columns->data = vi_clone_matrix(pool, columns->data);
  columns->imaginary = vi_clone_matrix(pool, columns->imaginary);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_complex_data data = {};
  for (size_t set = 0; set < columns->data.cols; set++) {
    data = (vi_complex_data){.t = columns->role_values[VI_ROLE_T],
                             .real = vi_get_column(columns->data, set),
                             .imag = vi_get_column(columns->imaginary, set),
                             .count = columns->data.rows,
                             .phase = NAN,
                             .default_sigmas = sigmas};
    VI_TRY(kernel->prepare_complex_data(cx, &data));
  }
  part->phase = columns->data.cols == 1 ? data.phase : NAN;
  columns->has_relative_sigmas = data.has_default_sigmas && !columns->role_values[VI_ROLE_SIGMA];
  if (columns->has_relative_sigmas)
    columns->role_values[VI_ROLE_SIGMA] = sigmas;
  if (!data.imag)
    columns->imaginary = (vi_matrix){};
  return VI_OK;
}

static void select_part_rows(const vi_part_source *source, vi_row_group rows, vi_part *part) {
  vi_pool *pool = source->problem->pool;
  const size_t row_count = source->table->values.rows;
  *part = (vi_part){.columns = *source->columns,
                    .row_indices = rows.count < row_count ? rows.rows : nullptr,
                    .phase = NAN,
                    .table = source->table};
  memcpy(part->arrays, source->problem->arrays, sizeof part->arrays);
  vi_column_roles *columns = &part->columns;
  columns->data = select_rows(source, columns->data, rows);
  columns->imaginary = select_rows(source, columns->imaginary, rows);
  for (vi_role role = 0; role < VI_ROLE_COUNT; role++)
    columns->role_values[role] =
        select_rows(source, vi_as_column(columns->role_values[role], row_count), rows).values;
  const vi_array_role row_wise_roles[] = {VI_MATRIX, VI_EXTRA, VI_VARIABLES, VI_IRF, VI_POINTS2};
  for (size_t k = 0; k < VI_COUNT(row_wise_roles); k++) {
    const vi_array_role role = row_wise_roles[k];
    part->arrays[role] = vi_as_array(select_rows(source, get_part_array(pool, part, role), rows));
  }
  const vi_matrix covariance_rows = select_rows(source, get_part_array(pool, part, VI_COVARIANCE), rows);
  part->arrays[VI_COVARIANCE] = vi_as_array(select_rows(source, vi_view_transpose(covariance_rows), rows));
}

/* True if vi_check_row passes for every row, by a test that is vectorised. */
static bool has_only_finite_data(const vi_column_roles *columns) {
  const double *t = columns->role_values[VI_ROLE_T];
  if (columns->role_values[VI_ROLE_SIGMA] || columns->role_values[VI_ROLE_NOISE_GROUP] ||
      columns->imaginary.values)
    return false;
  return !isnan(vi_compute_max_abs(columns->data)) &&
         !(t && isnan(vi_compute_max_abs(vi_as_column(t, columns->data.rows))));
}

static vi_status check_rows(vi_context *cx, const vi_part_source *source, vi_row_group rows) {
  const vi_table *table = source->table;
  VI_TRY(vi_prefix_error(cx, vi_check_numeric_cells(cx, table, source->columns->is_numeric, rows), "%s",
                         table->path));
  if (!rows.rows && has_only_finite_data(source->columns))
    return VI_OK;
  for (size_t k = 0; k < rows.count; k++) {
    const size_t row = vi_get_group_row(rows, k);
    VI_TRY(vi_prefix_row_error(cx, vi_check_row(cx, source->columns, row), table, row));
  }
  return VI_OK;
}

static vi_status make_part(vi_context *cx, const vi_part_source *source, vi_row_group rows, vi_part *part) {
  const vi_kernel *kernel = source->kernel;
  vi_column_roles *columns = &part->columns;
  VI_TRY(check_rows(cx, source, rows));
  select_part_rows(source, rows, part);
  if (rows.name)
    columns->set_names = VI_NEW(source->problem->pool, const char *, 1);
  VI_TRY(vi_check_allocation(cx, source->problem->pool));
  if (rows.name)
    columns->set_names[0] = rows.name;
  if (kernel && kernel->fill_imaginary_row && !columns->imaginary.values)
    return VI_INPUT_ERROR(cx, "the %s kernel needs complex data, as in --columns t=1,d=2,imag=3",
                          kernel->name);
  if (kernel && columns->imaginary.values)
    VI_TRY(preprocess_complex_part(cx, source, part));
  if (columns->imaginary.values || source->imaginary_matrix.values)
    VI_TRY(stack_complex_part(cx, source, rows, part));
  const vi_array_role array_roles[] = {
      [VI_ROLE_T] = VI_POINTS, [VI_ROLE_SIGMA] = VI_SIGMAS, [VI_ROLE_NOISE_GROUP] = VI_NOISE_GROUPS};
  for (vi_role role = 0; role < VI_COUNT(array_roles); role++)
    if (role != VI_ROLE_D && columns->role_values[role])
      part->arrays[array_roles[role]] = vi_vector(columns->role_values[role], columns->data.rows);
  return VI_OK;
}

vi_status vi_split_parts(vi_context *cx, vi_pool *scratch, const vi_part_source *source, vi_part **parts,
                         size_t *count, vi_warning_list *warnings) {
  vi_pool *pool = source->problem->pool;
  vi_row_group *groups;
  const vi_status status =
      vi_select_rows(cx, pool, source->table, &source->problem->options, &groups, count, warnings);
  VI_TRY(vi_prefix_error(cx, status, "%s", source->table->path));
  *parts = VI_NEW(scratch, vi_part, *count);
  VI_TRY(vi_check_allocation(cx, scratch));
  for (size_t k = 0; k < *count; k++)
    VI_TRY(make_part(cx, source, groups[k], &(*parts)[k]));
  return VI_OK;
}
