/* The sigmas, the covariance and the noise groups. */
#include "api/builder.h"

#include "driver/counts.h"

/* Groups are numbered as they first appear. */
static vi_status build_groups(vi_context *cx, const vi_builder *builder) {
  const double *labels;
  VI_TRY(vi_copy_validated_vector(cx, builder->pool, builder->problem->arrays[VI_NOISE_GROUPS],
                                  "the noise groups", builder->rows, false, &labels));
  builder->model->groups.count = 1;
  if (!labels)
    return VI_OK;
  unsigned char *of_row = vi_allocate(builder->pool, builder->rows, 1);
  const char **names = VI_NEW(builder->pool, const char *, VI_MAX_GROUPS);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  double distinct_labels[VI_MAX_GROUPS];
  size_t count = 0;
  for (size_t i = 0; i < builder->rows; i++) {
    size_t g = 0;
    while (g < count && distinct_labels[g] != labels[i])
      g++;
    if (g == VI_MAX_GROUPS)
      return VI_INPUT_ERROR(cx, "there may be at most %d noise groups, but row %zu starts another",
                            VI_MAX_GROUPS, i + 1);
    if (g == count) {
      distinct_labels[count++] = labels[i];
      names[g] = builder->problem->source.group_labels
                     ? builder->problem->source.group_labels + (size_t)labels[i]
                     : vi_format_string(builder->pool, "%.15g", labels[i]);
    }
    of_row[i] = (unsigned char)g;
  }
  builder->model->groups = (vi_noise_groups){count, count > 1 ? of_row : nullptr, names};
  return VI_OK;
}

/* The variable is one that was named, or else t. */
static vi_status build_scale_model(vi_context *cx, const vi_builder *builder) {
  const vi_problem *problem = builder->problem;
  const vi_string_list words = vi_split_string(builder->pool, builder->options->scale_model, ':');
  double *covariate = vi_allocate_doubles(builder->pool, builder->rows);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  const int kind = vi_find_choice("exp|power", words.items[0]);
  if (kind < 0 || words.count != 2)
    return VI_INPUT_ERROR(
        cx, "--scale-model takes auto, none, fitted, smooth, power:COLUMN or exp:COLUMN, not '%s'",
        builder->options->scale_model);
  const vi_array variables = problem->arrays[VI_VARIABLES];
  const size_t column =
      vi_find_name(problem->variable_names, variables.values ? variables.cols : 0, words.items[1]);
  const bool is_named = variables.values && column < variables.cols && variables.rows == builder->rows;
  if (!is_named && !(builder->t && vi_equals_ignoring_case(words.items[1], "t")))
    return VI_INPUT_ERROR(cx, "--scale-model names %s, which the data do not have", words.items[1]);
  for (size_t i = 0; i < builder->rows; i++) {
    const double value = is_named ? VI_AT(variables, i, column) : builder->t[i];
    covariate[i] = kind ? log(value) : value;
  }
  builder->model->groups.covariate = covariate;
  return VI_OK;
}

/* The square root of a count of 0 is no sd, so such a row takes the sigma of one count. */
static vi_status build_sigmas(vi_context *cx, const vi_builder *builder, vi_matrix data) {
  const double *sigmas;
  VI_TRY(vi_copy_validated_vector(cx, builder->pool, builder->problem->arrays[VI_SIGMAS], "the sigmas",
                                  builder->rows, true, &sigmas));
  builder->model->sigmas = sigmas;
  if (vi_allreduce_max(cx, sigmas != nullptr) == 0 ||
      !vi_are_count_sigmas(cx, vi_view_columns(data, 0, 1), sigmas))
    return VI_OK;
  for (size_t i = 0; sigmas && i < builder->rows; i++)
    ((double *)sigmas)[i] = sigmas[i] == 0 ? 1 : sigmas[i];
  return VI_OK;
}

vi_status vi_build_noise(vi_context *cx, const vi_builder *builder, vi_matrix data) {
  const vi_array covariance = builder->problem->arrays[VI_COVARIANCE];
  const char *correlation = builder->options->correlation;
  VI_TRY(build_sigmas(cx, builder, data));
  VI_TRY(build_groups(cx, builder));
  if (builder->options->settings.scale_model == VI_SCALE_COLUMN)
    VI_TRY(build_scale_model(cx, builder));
  builder->model->row_number = builder->problem->source.row_number;
  builder->model->relative_sigmas = builder->problem->source.relative_sigmas;
  if (covariance.values && correlation && vi_is_correlation_model(correlation))
    return VI_INPUT_ERROR(cx, "--correlation %s does not go with a covariance", correlation);
  if (covariance.values)
    return vi_validate_matrix(cx, builder->pool, covariance, "the covariance", builder->rows, builder->rows,
                              &builder->model->covariance);
  return !correlation || vi_is_correlation_model(correlation)
             ? VI_OK
             : vi_reject_unread_file(cx, "correlation", correlation);
}
