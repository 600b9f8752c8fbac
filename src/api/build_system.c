/* Selects the engine, and builds the system of an implicit one. */
#include "api/build_image.h"

#include "api/build_field.h"
#include "api/build_formulas.h"
#include "api/device.h"
#include "engine/implicit/sparse_cholesky.h"
#include "engine/registry.h"
#include "infer/method.h"
#include "model/stencil.h"
#include "operator/convolution.h"
#include <math.h>

static bool is_fourier_model(const vi_builder *builder) {
  return vi_get_noise_family(&builder->options->settings) <= VI_NOISE_GAUSSIAN &&
         !vi_has_prior_factors(builder->model) && !builder->model->groups.group_of_row;
}

/* `has_prior` is false if nothing is penalised. */
static vi_status list_requirements(vi_context *cx, const vi_builder *builder, bool has_prior,
                                   vi_requirements *list) {
  const vi_options *options = builder->options;
  const vi_settings *settings = &options->settings;
  const bool is_nonlinear = builder->model->nonlinear;
  *list = (vi_requirements){};
  vi_require_capability(list, is_nonlinear && !builder->map.ops, VI_RELINEARISATION, "a nonlinear model");
  vi_require_capability(list, settings->method == VI_MCMC || options->check, VI_COVARIANCE_FACTOR,
                        "sampling by chains");
  vi_require_capability(list, options->needs_scores, VI_COVARIANCE_FACTOR, "a comparison");
  vi_require_capability(list, builder->problem->arrays[VI_COVARIANCE].values, VI_ROW_WHITENING,
                        "a covariance");
  vi_require_capability(list, settings->correlation == VI_CORRELATION_AR1, VI_ROW_WHITENING,
                        "correlated noise");
  vi_require_capability(list, settings->scale_model == VI_SCALE_COLUMN, VI_ROW_WHITENING, "--scale-model");
  vi_require_capability(list, settings->profile_nu, VI_LOG_DETERMINANT, "--profile-nu");
  vi_require_capability(list, !isnan(settings->chains), VI_COVARIANCE_FACTOR, "--chains");
  const bool is_laplace = options->prior && vi_find_choice("tv|sparse", options->prior) >= 0;
  const bool has_sites = vi_get_method(settings)->sites || (is_laplace && settings->method == VI_MAP);
  vi_require_capability(list, !is_nonlinear && vi_has_bounds(builder) && !has_sites, VI_ACTIVE_SET,
                        "this method within bounds");
  vi_require_capability(list, vi_has_fixed_end(&builder->differences), VI_ACTIVE_SET,
                        "a grid's end that is held at zero");
  const char *field_feature = vi_find_dense_field_feature(builder);
  vi_require_capability(list, field_feature, VI_COVARIANCE_FACTOR, field_feature);
  vi_require_capability(list, !has_prior, VI_RANK_TEST, "a problem without a prior");
  vi_require_capability(list, cx->allreduce, VI_DISTRIBUTED, "several ranks");
  return VI_OK;
}

static vi_problem_structure describe_matrix(const vi_builder *builder) {
  const vi_csr_matrix *entries = vi_get_sparse_matrix(&builder->map);
  return (vi_problem_structure){.row_count = (double)builder->model->matrix.rows,
                                .unknown_count = (double)builder->model->matrix.cols,
                                .is_dense = !builder->map.ops,
                                .entry_count = entries ? entries->row_start[entries->rows] : 0,
                                .factor_cost = entries ? 0 : INFINITY};
}

/* The prior is not built yet, because its form depends on the answer. */
static vi_status select_engine_family(vi_context *cx, vi_builder *builder) {
  const vi_options *options = builder->options;
  vi_model *model = builder->model;
  const bool has_prior =
      !vi_is_unpenalised(&options->settings) && !vi_equals_ignoring_case(options->prior, "none");
  const vi_convolution *convolution = vi_get_convolution(&builder->map);
  vi_problem_structure structure = describe_matrix(builder);
  structure.is_implicit = cx->allreduce;
  structure.is_diagonalised = convolution && convolution->is_diagonalised;
  structure.is_conjugate = options->settings.noise == VI_NOISE_GAUSSIAN && !vi_has_bounds(builder) &&
                           !options->prior && !options->penalties.count && model->grid.axis_count > 1;
  vi_engine_choice requested = (vi_engine_choice)options->settings.engine;
  const bool prefers_dense =
      (builder->problem->forces_dense || !has_prior || vi_prefers_dense_jacobian(builder)) && !cx->allreduce;
  if (requested == VI_ENGINE_AUTO && prefers_dense && vi_fits_dense_engine(&structure))
    requested = VI_ENGINE_DENSE;
  vi_requirements requirements;
  const vi_engine_entry *engine;
  VI_TRY(list_requirements(cx, builder, has_prior, &requirements));
  VI_TRY(vi_select_engine(cx, requested, &structure, &requirements, &engine));
  builder->is_implicit = engine->implicit;
  if (!builder->is_implicit)
    return builder->map.ops && !model->nonlinear
               ? vi_convert_operator_to_dense(cx, builder->pool, &builder->map, &model->matrix)
               : VI_OK;
  if (!builder->map.ops)
    builder->map = vi_make_dense_operator(&model->matrix);
  return vi_require_memory(cx, 12 * fmax(structure.unknown_count, structure.row_count), "the engine");
}

vi_status vi_select_engine_family(vi_context *cx, vi_builder *builder) {
  const bool may_be_implicit = (builder->map.ops && !vi_get_device_matrix(builder->problem)) ||
                               builder->options->settings.engine >= VI_ENGINE_FOURIER;
  if (!builder->model->convolved && (may_be_implicit || vi_find_image_option(builder->options))) {
    vi_image_model image;
    VI_TRY(vi_describe_channels(cx, builder, &image));
    VI_TRY(vi_choose_image_solver(cx, builder, image));
  }
  return may_be_implicit && !builder->model->image ? select_engine_family(cx, builder) : VI_OK;
}

/* nullptr if one transform diagonalises H and L. */
static const char *explain_missing_transform(const vi_builder *builder) {
  const vi_convolution *convolution = vi_get_convolution(&builder->map);
  const vi_differences *differences = builder->model->prior.differences;
  if (!convolution)
    return "takes only --psf";
  if (!convolution->is_diagonalised)
    return "needs periodic boundaries, or reflecting ones and a symmetric psf";
  if (!differences || !vi_is_stencil_diagonal(differences, &convolution->transform))
    return "needs a built-in prior with the psf's own boundaries";
  return builder->model->extra.cols > 0 ? "takes no extra columns" : nullptr;
}

static vi_status check_requested_engine(vi_context *cx, const vi_builder *builder, bool has_entries) {
  const int requested = builder->options->settings.engine;
  const char *reason = explain_missing_transform(builder);
  if (!reason && !is_fourier_model(builder))
    reason = "takes only a Gaussian prior and noise, without bounds";
  if (requested == VI_ENGINE_FOURIER && reason)
    return VI_INPUT_ERROR(cx, "the fourier engine %s; use --engine krylov", reason);
  if (requested == VI_ENGINE_SPARSE && !has_entries)
    return VI_INPUT_ERROR(
        cx, "the sparse engine needs entries, which callbacks do not give; use --engine krylov");
  return VI_OK;
}

/* The symbolic analysis gives the cost of a sparse factor, and is kept only if that engine can win. */
static vi_status select_implicit_engine(vi_context *cx, const vi_builder *builder,
                                        vi_implicit_system *system) {
  const vi_engine_choice requested = (vi_engine_choice)builder->options->settings.engine;
  const bool has_entries =
      builder->map.ops->to_sparse && (system->rank == 0 || system->operators[VI_PRIOR_ROWS].ops->to_sparse);
  VI_TRY(check_requested_engine(cx, builder, has_entries));
  vi_problem_structure structure = describe_matrix(builder);
  const bool needs_factor = requested == VI_ENGINE_SPARSE || system->rank == 0;
  if (requested == VI_ENGINE_SPARSE ||
      (requested == VI_ENGINE_AUTO && structure.entry_count > 0 && has_entries))
    VI_TRY(vi_analyse_sparse_cholesky(cx, builder->pool, system,
                                      needs_factor ? INFINITY : vi_get_max_factor_cost(&structure),
                                      &structure.factor_cost));
  if (system->rank == 0 && !system->symbolic_analysis)
    return VI_INPUT_ERROR(cx, "the prior penalises nothing, which only the sparse and dense engines take");
  structure.is_implicit = true;
  structure.is_diagonalised = !explain_missing_transform(builder);
  if (!system->symbolic_analysis)
    structure.factor_cost = INFINITY;
  vi_requirements requirements;
  const vi_engine_entry *engine;
  VI_TRY(list_requirements(cx, builder, system->rank > 0, &requirements));
  VI_TRY(vi_select_engine(cx, requested, &structure, &requirements, &engine));
  system->engine = engine->implicit;
  const vi_differences *differences = builder->model->prior.differences;
  if (system->symbolic_analysis && isnan(system->prior_log_det) && differences)
    return vi_compute_stencil_log_det(cx, differences, &system->prior_log_det);
  return VI_OK;
}

vi_status vi_build_system(vi_context *cx, const vi_builder *builder) {
  const vi_model *model = builder->model;
  const vi_prior *prior = &model->prior;
  const vi_ranks *ranks = &builder->problem->ranks;
  vi_implicit_system *system = VI_NEW(builder->pool, vi_implicit_system, 1);
  VI_TRY(vi_check_allocation(cx, builder->pool));
  builder->model->system = system;
  system->operators[VI_DATA_ROWS] = builder->map;
  if (model->image)
    return VI_OK;
  const vi_differences differences = builder->differences;
  const bool has_stencil = prior->differences ? prior->differences->order > 0 : vi_has_several_weights(prior);
  /* On several ranks the only built-in L is the identity. */
  const size_t rank =
      cx->allreduce && prior->differences ? ranks->shares[VI_OWN_ROWS].all : prior->penalty.rank;
  const vi_problem_structure structure = describe_matrix(builder);
  *system = (vi_implicit_system){
      .operators = {builder->map, rank > 0 ? prior->map : (vi_operator){},
                    vi_make_identity_operator(model->matrix.cols + model->extra.cols)},
      .extra_columns = model->extra,
      prior->penalty.null_basis,
      rank,
      prior->penalty.log_det,
      has_stencil,
      (prior->differences || has_stencil) && differences.boundary_conditions[0] == VI_PERIODIC
          ? VI_TRANSFORM_SEPARABLE_HARTLEY
          : VI_TRANSFORM_COSINE,
      vi_make_extents(model->grid.axis_count, model->grid.shape),
      .has_fallback = builder->options->settings.engine == VI_ENGINE_AUTO && !model->nonlinear &&
                      vi_fits_dense_engine(&structure) && !cx->allreduce,
      .prior_terms = prior->terms,
      .prior_term_count = prior->term_count,
      .is_distributed = cx->allreduce,
      .preconditioner = ranks->preconditioner};
  for (size_t block = 0; block < VI_ROW_GROUPS; block++)
    system->local_ranges[block] =
        ranks->reduce ? ranks->shares[block] : (vi_share){.all = system->operators[block].rows};
  builder->model->first_row = system->local_ranges[VI_DATA_ROWS].first;
  builder->model->prior.penalty.rank = rank;
  return builder->uses_cholesky ? vi_build_cholesky_engine(cx, builder, system)
                                : select_implicit_engine(cx, builder, system);
}
