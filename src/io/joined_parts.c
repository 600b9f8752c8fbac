/* The joined part has the rows of each set in turn. With complex data, all real parts come first. */
#include "io/joined_parts.h"

static vi_status check_joinable(vi_context *cx, const vi_part *first, const vi_part *part) {
  if (part->failure)
    return VI_INPUT_ERROR(cx, "%s", part->failure);
  if (part->arrays[VI_COVARIANCE].values)
    return VI_INPUT_ERROR(cx, "--shared does not go with a covariance");
  if (part->table != first->table && part->columns.group_labels)
    return VI_INPUT_ERROR(cx, "with --shared and several files, the noise groups must be numbers");
  bool has_same_roles = part->is_stacked == first->is_stacked &&
                        part->arrays[VI_VARIABLES].cols == first->arrays[VI_VARIABLES].cols;
  for (vi_role role = 0; role < VI_ROLE_COUNT; role++)
    has_same_roles &= !part->columns.role_values[role] == !first->columns.role_values[role];
  if (!has_same_roles)
    return VI_INPUT_ERROR(cx, "--shared needs the same columns in %s as in %s", part->table->path,
                          first->table->path);
  return VI_OK;
}

typedef struct {
  vi_part part;
  vi_matrix variables;
  size_t *set_starts;
  const char **set_names;
  size_t row_offset; /* the rows of the earlier files, after which a file's rows are numbered */
} joined_part;

static void append_set(const vi_part *source, size_t column, joined_part *joined) {
  vi_part *part = &joined->part;
  const size_t half_count = part->is_stacked ? 2 : 1;
  const size_t count = source->columns.data.rows / half_count;
  const size_t start = joined->set_starts[part->joined_set_count];
  for (size_t index = 0; index < half_count * count; index++) {
    const size_t row = index / count * (part->columns.data.rows / half_count) + start + index % count;
    part->columns.data.values[row] = VI_AT(source->columns.data, index, column);
    part->row_indices[row] = joined->row_offset + (source->row_indices ? source->row_indices[index] : index);
    for (vi_role role = 0; role < VI_ROLE_COUNT; role++)
      if (part->columns.role_values[role])
        part->columns.role_values[role][row] = source->columns.role_values[role][index];
    for (size_t v = 0; v < joined->variables.cols; v++)
      VI_AT(joined->variables, row, v) = VI_AT(source->arrays[VI_VARIABLES], index, v);
  }
  joined->set_names[part->joined_set_count++] = source->columns.set_names[column];
  joined->set_starts[part->joined_set_count] = start + count;
}

static vi_status allocate_joined_part(vi_context *cx, vi_pool *pool, const vi_part *first, size_t set_count,
                                      size_t row_count, joined_part *joined) {
  *joined = (joined_part){.part = *first,
                          .variables = vi_allocate_matrix(pool, row_count, first->arrays[VI_VARIABLES].cols),
                          .set_starts = VI_NEW(pool, size_t, set_count + 1),
                          .set_names = VI_NEW(pool, const char *, set_count)};
  vi_part *part = &joined->part;
  part->joined_set_names = joined->set_names;
  part->joined_set_starts = joined->set_starts;
  part->row_indices = VI_NEW(pool, size_t, row_count);
  part->warnings = (vi_warning_list){};
  part->columns.set_names = nullptr;
  part->columns.imaginary = (vi_matrix){};
  part->columns.data = vi_allocate_matrix(pool, row_count, 1);
  if (joined->variables.cols > 0)
    part->arrays[VI_VARIABLES] = vi_as_array(joined->variables);
  const vi_array_role array_roles[] = {
      [VI_ROLE_T] = VI_POINTS, [VI_ROLE_SIGMA] = VI_SIGMAS, [VI_ROLE_NOISE_GROUP] = VI_NOISE_GROUPS};
  for (vi_role role = 0; role < VI_ROLE_COUNT; role++) {
    const bool has_array =
        role != VI_ROLE_D && role < VI_COUNT(array_roles) && first->columns.role_values[role];
    part->columns.role_values[role] = has_array ? vi_allocate_doubles(pool, row_count) : nullptr;
    if (has_array)
      part->arrays[array_roles[role]] = vi_vector(part->columns.role_values[role], row_count);
  }
  return vi_check_allocation(cx, pool);
}

vi_status vi_join_parts(vi_context *cx, vi_job *job) {
  const vi_part *const end = job->parts + job->part_count;
  size_t set_count = 0, row_count = 0;
  for (const vi_part *part = job->parts; part < end; part++) {
    VI_TRY(check_joinable(cx, job->parts, part));
    set_count += part->columns.data.cols;
    row_count += part->columns.data.cols * part->columns.data.rows;
  }
  if (set_count < 2)
    return VI_OK;
  joined_part joined;
  VI_TRY(allocate_joined_part(cx, job->problem->pool, job->parts, set_count, row_count, &joined));
  for (const vi_part *part = job->parts; part < end; part++) {
    if (part > job->parts && part->table != part[-1].table)
      joined.row_offset += part[-1].table->values.rows;
    for (size_t column = 0; column < part->columns.data.cols; column++)
      append_set(part, column, &joined);
    for (size_t k = 0; k < part->warnings.count; k++)
      vi_append_warning(job->pool, &job->input_warnings, "%s: %s", part->table->path,
                        part->warnings.items[k]);
  }
  job->parts[0] = joined.part;
  job->part_count = 1;
  return vi_check_allocation(cx, job->pool);
}
