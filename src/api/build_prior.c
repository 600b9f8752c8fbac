/* The prior, its mean and the bounds. */
#include "api/builder.h"

#include "api/build_field.h"
#include "driver/field_prior.h"
#include "infer/method.h"

bool vi_is_nonneg_by_default(const vi_problem *problem, const vi_kernel *kernel) {
  return kernel && kernel->edge_sensitive_quantities && !problem->options.no_nonneg &&
         !problem->options.lower && !problem->arrays[VI_LOWER_BOUNDS].values;
}

static bool is_nonneg(const vi_builder *builder) {
  return builder->options->nonneg || vi_is_nonneg_by_default(builder->problem, builder->choice.kernel);
}

bool vi_has_bounds(const vi_builder *builder) {
  const vi_array *arrays = builder->problem->arrays;
  const vi_nonlinear_model *nonlinear = builder->model->nonlinear;
  for (size_t j = 0; nonlinear && j < nonlinear->forward.unknown_count; j++)
    if ((nonlinear->priors && nonlinear->priors[j].family > VI_NORMAL) ||
        (builder->model->prior.penalty.is_fixed && builder->model->prior.penalty.is_fixed[j]))
      return true;
  return is_nonneg(builder) || builder->options->bounds || builder->options->lower ||
         builder->options->upper || arrays[VI_LOWER_BOUNDS].values || arrays[VI_UPPER_BOUNDS].values;
}

const char *vi_get_default_prior(const vi_builder *builder) {
  if (builder->options->param_prior)
    return "none";
  if (builder->problem->default_prior)
    return builder->problem->default_prior;
  return builder->model->grid.position                          ? "diff2"
         : builder->options->shape || builder->model->convolved ? "diff1"
         : builder->model->nonlinear                            ? "none"
                                                                : "identity";
}

static const char *get_ends_text(const vi_builder *builder) {
  static const char *const BOUNDARIES[] = {"reflect", "periodic", "zero"};
  return builder->options->ends      ? builder->options->ends
         : builder->model->convolved ? BOUNDARIES[vi_get_boundary(builder->options)]
         : builder->choice.kernel && builder->choice.kernel->default_ends
             ? builder->choice.kernel->default_ends
             : "free";
}

vi_status vi_parse_differences(vi_context *cx, vi_builder *builder) {
  vi_differences *differences = &builder->differences;
  const char *text = get_ends_text(builder);
  const vi_string_list words = vi_split_string(builder->pool, text, ',');
  VI_TRY(vi_check_allocation(cx, builder->pool));
  *differences = (vi_differences){.grid = &builder->model->grid};
  for (size_t side = 0; side < 2; side++) {
    const int choice = vi_find_choice("free|zero|periodic|reflect", words.items[side ? words.count - 1 : 0]);
    if (choice < 0 || words.count > 2)
      return VI_INPUT_ERROR(
          cx, "--ends takes free, zero, periodic, reflect or a pair such as free,zero, not '%s'", text);
    differences->boundary_conditions[side] = (vi_boundary_condition)choice;
  }
  if ((differences->boundary_conditions[0] == VI_PERIODIC) !=
      (differences->boundary_conditions[1] == VI_PERIODIC))
    return VI_INPUT_ERROR(cx, "--ends %s: one end cannot be periodic alone", text);
  return VI_OK;
}

static vi_status build_given_penalty(vi_context *cx, const vi_builder *builder) {
  static const char NAME[] = "the prior's matrix L";
  const vi_problem *problem = builder->problem;
  const vi_share *shares = problem->ranks.shares;
  vi_matrix *dense = VI_NEW(builder->pool, vi_matrix, 1);
  vi_operator map;
  size_t rows, cols;
  VI_TRY(vi_check_allocation(cx, builder->pool));
  if (builder->options->ends)
    return VI_INPUT_ERROR(
        cx, "--ends is for the built-in priors; a matrix L holds its own conditions at the ends");
  if (vi_count_matrices(problem, VI_PRIOR_MATRIX, &rows, &cols) > 1)
    return VI_INPUT_ERROR(cx, "%s is given in two ways", NAME);
  if (cols != builder->model->grid.size)
    return VI_INPUT_ERROR(cx, "%s has %zu columns, but needs %zu", NAME, cols, builder->model->grid.size);
  if (problem->sparse[1].starts) {
    VI_TRY(vi_wrap_sparse_matrix(cx, builder->pool, problem->sparse[1], NAME, &map));
  } else if (problem->callbacks[1].apply) {
    VI_TRY(vi_wrap_callback_operator(cx, builder->pool, problem->callbacks[1], shares + VI_PRIOR_ROWS, NAME,
                                     &map));
  } else {
    VI_TRY(vi_validate_matrix(cx, builder->pool, problem->arrays[VI_PRIOR_MATRIX], NAME, 0, 0, dense));
    map = vi_make_dense_operator(dense);
  }
  return builder->is_implicit
             ? vi_create_implicit_prior(
                   cx, builder->pool, &map, cx->allreduce ? shares[VI_PRIOR_ROWS].all : rows,
                   cx->allreduce ? shares[VI_OWN_ROWS] : (vi_share){0, cols}, &builder->model->prior)
             : vi_create_matrix_prior(cx, builder->pool, &map, &builder->model->prior);
}

static vi_status build_penalty(vi_context *cx, const vi_builder *builder) {
  const vi_options *options = builder->options;
  vi_model *model = builder->model;
  const bool unpenalised = vi_is_unpenalised(&options->settings),
             given = vi_count_matrices(builder->problem, VI_PRIOR_MATRIX, nullptr, nullptr) > 0;
  if (model->image) {
    model->prior = (vi_prior){.name = "edges", .penalty.rank = model->grid.size};
    return VI_OK;
  }
  model->is_min_norm = !vi_get_method(&options->settings)->bayesian && unpenalised;
  if (options->settings.method == VI_LSQ &&
      (given || options->penalties.count ||
       (options->prior && !vi_equals_ignoring_case(options->prior, "none"))))
    vi_append_warning(builder->pool, &model->notes,
                      "lsq uses no prior, so the one that was given has no effect");
  if (options->penalties.count && (given || options->prior))
    return VI_INPUT_ERROR(cx, "give --prior or --penalty, not both");
  VI_TRY(vi_build_field_prior(cx, builder));
  if (vi_has_field_prior(model))
    return VI_OK;
  if (given && !unpenalised)
    return build_given_penalty(cx, builder);
  vi_prior_form form = model->nonlinear || vi_has_bounds(builder) || model->cell_weights
                           ? VI_FACTOR_AND_MATRIX
                           : VI_FACTOR_ONLY;
  if (builder->is_implicit)
    form = VI_OPERATOR_ONLY;
  if (options->penalties.count && !unpenalised)
    return vi_build_penalties(cx, builder, form);
  model->prior_choice = vi_parse_prior_choice(options->prior);
  model->has_given_ends = options->ends != nullptr;
  const bool is_named = options->prior && model->prior_choice == VI_PRIOR_SINGLE_PENALTY;
  const char *name = is_named ? options->prior : vi_get_default_prior(builder);
  const vi_named_prior *entry = vi_find_prior(unpenalised ? "none" : name);
  if (!entry)
    return VI_INPUT_ERROR(
        cx,
        "--prior takes auto, adaptive, log-smooth, matern, edges, spikes, identity, diff1, diff2, tv, "
        "sparse, none or a matrix, not '%s'",
        name);
  return vi_create_named_prior(cx, builder->pool, entry, builder->differences, form, &model->prior);
}

static vi_status build_prior_mean(vi_context *cx, const vi_builder *builder) {
  const char *text = builder->options->prior_mean;
  const size_t size = builder->model->grid.size;
  const double *given;
  double constant = 0;
  VI_TRY(vi_copy_validated_vector(cx, builder->pool, builder->problem->arrays[VI_PRIOR_MEAN],
                                  "the prior mean", size, false, &given));
  if (!given && !text)
    return VI_OK;
  if (!given && !vi_parse_number(text, &constant))
    return vi_reject_unread_file(cx, "prior-mean", text);
  double *mean = VI_NEW(builder->pool, double, size + builder->model->extra.cols);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  for (size_t j = 0; j < size; j++)
    mean[j] = given ? given[j] : constant;
  vi_zero_fixed_unknowns(&builder->model->prior.penalty, mean);
  builder->model->prior_mean = mean;
  return vi_check_entries(cx, vi_as_column(mean, size), "the prior mean", false);
}

/* The lower or the upper bounds on x, from an array or a number. */
static vi_status take_bounds(vi_context *cx, const vi_builder *builder, vi_array_role role,
                             const char *option, const char *text, vi_matrix out) {
  const vi_array given = builder->problem->arrays[role];
  double constant;
  if (!given.values && !text)
    return VI_OK;
  if (!given.values && !vi_parse_number(text, &constant))
    return vi_reject_unread_file(cx, option, text);
  if (given.values && (given.rows * given.cols != out.rows || vi_min(given.rows, given.cols) > 1))
    return VI_INPUT_ERROR(cx, "the %s bounds are %zu by %zu, but there are %zu unknowns", option, given.rows,
                          given.cols, out.rows);
  for (size_t j = 0; j < out.rows; j++)
    out.values[j] =
        given.values ? given.values[j * (given.rows > 1 ? given.row_stride : given.col_stride)] : constant;
  return VI_OK;
}

static vi_status build_bounds(vi_context *cx, const vi_builder *builder) {
  vi_model *model = builder->model;
  const size_t size = model->grid.size;
  const vi_matrix table = vi_allocate_matrix(builder->pool, size + model->extra.cols, 2);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  double *low = vi_get_column(table, 0), *high = vi_get_column(table, 1);
  vi_fill_matrix(vi_view_columns(table, 0, 1), -INFINITY);
  vi_fill_matrix(vi_view_columns(table, 1, 1), INFINITY);
  VI_TRY(
      take_bounds(cx, builder, VI_LOWER_BOUNDS, "lower", builder->options->lower, vi_as_column(low, size)));
  VI_TRY(
      take_bounds(cx, builder, VI_UPPER_BOUNDS, "upper", builder->options->upper, vi_as_column(high, size)));
  if (model->nonlinear)
    VI_TRY(vi_add_parameter_bounds(cx, builder, table));
  for (size_t j = 0; j < table.rows; j++) {
    const bool follows_nonneg = j < size || (j - size < builder->kernel_extra_count &&
                                             builder->kernel_extras[j - size]->is_nonnegative);
    const bool is_fixed = j < size && model->prior.penalty.is_fixed && model->prior.penalty.is_fixed[j];
    low[j] = follows_nonneg && is_nonneg(builder) && low[j] < 0 ? 0 : low[j];
    if (is_fixed ? !(low[j] <= 0 && high[j] >= 0) : !(low[j] < high[j]))
      return VI_INPUT_ERROR(cx, "unknown %zu has the bounds %g and %g, %s",
                            builder->problem->ranks.shares[VI_OWN_ROWS].first + j + 1, low[j], high[j],
                            is_fixed ? "but --ends holds it at 0" : "but the lower must be below the upper");
    low[j] = is_fixed ? 0 : low[j];
    high[j] = is_fixed ? 0 : high[j];
  }
  model->bounds = (vi_bounds){low, high};
  model->is_distribution = builder->choice.kernel && builder->choice.kernel->edge_sensitive_quantities;
  if (model->nonlinear)
    vi_clip_start(builder);
  return vi_shift_bounds(cx, builder->pool, model->prior_mean, table.rows, &model->bounds);
}

static void warn_of_unused_options(const vi_builder *builder) {
  const vi_options *options = builder->options;
  vi_model *model = builder->model;
  const bool has_ends =
      model->grid.position || vi_find_choice("diff1|diff2|tv|penalties", model->prior.name) >= 0;
  if ((options->settings.eta > 0 || options->settings.lambda > 0) &&
      vi_equals_ignoring_case(model->prior.name, "none"))
    vi_append_warning(builder->pool, &model->notes,
                      "there is no prior, so --eta and --lambda have no effect");
  if (options->ends && !has_ends)
    vi_append_warning(builder->pool, &model->notes, "the prior %s has no ends, so --ends has no effect",
                      model->prior.name);
  if (options->settings.preset == VI_PRESET_PUBLISHED && !vi_get_method(&options->settings)->bayesian)
    vi_append_warning(builder->pool, &model->notes, "%s has no hyperpriors, so --preset has no effect",
                      vi_get_method(&options->settings)->name);
}

vi_status vi_build_prior(vi_context *cx, const vi_builder *builder) {
  if (builder->options->nonneg && builder->options->no_nonneg)
    return VI_INPUT_ERROR(cx, "give --nonneg or --no-nonneg, not both");
  if (builder->model->nonlinear)
    VI_TRY(vi_build_field_options(cx, builder));
  VI_TRY(build_penalty(cx, builder));
  if (builder->model->cell_weights && !vi_has_field_prior(builder->model))
    VI_TRY(vi_apply_cell_weights(cx, builder->pool, builder->model->cell_weights, builder->is_implicit,
                                 &builder->model->prior));
  if (!builder->is_implicit && (builder->model->prior.ops || vi_has_bounds(builder)))
    VI_TRY(vi_require_memory(cx, 2 * vi_square((double)builder->model->grid.size),
                             "a dense fit with bounds, tv or sparse"));
  warn_of_unused_options(builder);
  VI_TRY(build_prior_mean(cx, builder));
  return vi_has_bounds(builder) ? build_bounds(cx, builder) : VI_OK;
}
