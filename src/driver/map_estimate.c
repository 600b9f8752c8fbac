/* The mode is found in the unknowns of the posterior: the coefficients of a spectral basis, in which a
 * Gaussian prior with one weight is a ridge; or x and z less their offset, on an implicit engine. */
#include "driver/map_estimate.h"

#include "base/simd.h"
#include "driver/field_mixture.h"
#include "infer/mode/solvers.h"
#include "infer/posterior/implicit_components.h"

typedef struct {
  const vi_solution *solution;
  const double *mean, *sd;
  vi_pool *pool;
  vi_parameters parameters;
  vi_mode_problem problem;
} mode_builder;

/* The modal component's values replace those that have no summary. */
static vi_status get_median_values(vi_context *cx, const vi_fit *fit, vi_hyperparameter_values *values) {
  VI_SCRATCH(scratch);
  const vi_posterior *posterior = &fit->posterior;
  const size_t mode = vi_find_modal_component(posterior);
  *values = posterior->noise_models
                ? posterior->noise_models[mode].values
                : vi_make_conjugate_values(posterior->eta[mode], 1 / posterior->noise_variance[mode]);
  vi_fit copy = *fit;
  if (fit->summarise_hyperparameters && fit->hyper_count == 0) {
    copy.pool = &scratch;
    copy.hypers = nullptr;
    VI_TRY(fit->summarise_hyperparameters(cx, &copy, 0.5));
  }
  const vi_reported_hyperparameters list =
      vi_list_reported_hyperparameters(&scratch, &fit->noise, fit->groups.names);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (const vi_reported_hyperparameter *entry = list.items; entry < list.items + list.count; entry++)
    for (const vi_summary *summary = copy.hypers; summary < copy.hypers + copy.hyper_count; summary++)
      if (vi_equals_ignoring_case(summary->name, entry->name) && isfinite(summary->median))
        vi_write_slot(values, entry->slot, summary->median);
  if (fit->noise.group_count <= 1 && list.items->slot == VI_SLOT(typical_sigma))
    values->sigma[0] = values->typical_sigma;
  return VI_OK;
}

static vi_status compute_conditional_mean(vi_context *cx, const vi_solution *solution, double eta,
                                          double *mode) {
  VI_SCRATCH(scratch);
  vi_posterior conditional = solution->fit.posterior;
  const size_t size = solution->model->matrix.cols;
  double *sd = vi_allocate_doubles(&scratch, size);
  VI_TRY(vi_allocate_components(cx, &scratch, 1, &conditional));
  conditional.mixture_weight[0] = conditional.noise_variance[0] = 1;
  conditional.eta[0] = eta;
  const vi_functionals unknowns = {.rows = vi_view_rows(conditional.spectrum->basis, 0, size),
                                   .offset = solution->offset};
  return vi_compute_mixture_moments(cx, &conditional, unknowns, mode, sd);
}

/* ---- The blocks ---- */

static vi_status allocate_block(vi_context *cx, mode_builder *builder, size_t index, vi_mode_block_kind kind,
                                size_t row_count) {
  builder->problem.blocks[index] = (vi_mode_block){.kind = kind,
                                                   .row_count = row_count,
                                                   .weights = VI_NEW(builder->pool, double, row_count),
                                                   .targets = VI_NEW(builder->pool, double, row_count),
                                                   .split = VI_NEW(builder->pool, double, row_count)};
  return vi_check_allocation(cx, builder->pool);
}

/* Heavy tails start from the leave-one-out residuals, so that the mode has the posterior's outliers. */
static vi_status build_data_block(vi_context *cx, mode_builder *builder) {
  const vi_fit *fit = &builder->solution->fit;
  const size_t row_count = builder->solution->whitening->rows;
  const vi_factor factor = vi_make_likelihood_factor(&fit->noise, &fit->groups);
  vi_mode_block_kind kind = factor.ops->update_vb_sites ? VI_MAJORISED_BLOCK : VI_SMOOTH_BLOCK;
  if (factor.ops->traits & VI_EXACT_SITES)
    kind = VI_QUADRATIC_BLOCK;
  double *data = vi_allocate_doubles(builder->pool, row_count);
  double *residual = VI_NEW(builder->pool, double, row_count);
  VI_TRY(allocate_block(cx, builder, VI_DATA_ROWS, kind, row_count));
  vi_mode_block *block = &builder->problem.blocks[VI_DATA_ROWS];
  block->factor = factor;
  block->data = data;
  const vi_hyperparameter_values values = builder->parameters.values;
  vi_set_likelihood_values(&factor, &values, &builder->parameters);
  vi_decorrelate_rows(&fit->groups, &values, 0, row_count, builder->solution->data, data);
  for (size_t i = 0; i < vi_min(fit->residuals.count, row_count); i++)
    residual[i] = isfinite(fit->residuals.loo_residual[i]) ? fit->residuals.loo_residual[i] : 0;
  if (kind != VI_SMOOTH_BLOCK) {
    vi_majorise_block(&builder->parameters, block, residual);
    return VI_OK;
  }
  for (size_t i = 0; i < row_count; i++) {
    factor.ops->initialise_sites(vi_select_row(&factor, &builder->parameters, i),
                                 (vi_site_arrays){.precision = block->weights + i, .shift = residual + i});
    block->targets[i] = block->split[i] = data[i];
  }
  return VI_OK;
}

static vi_status build_prior_block(vi_context *cx, mode_builder *builder, size_t row_count) {
  const vi_prior *prior = &builder->solution->model->prior;
  const bool is_laplace = prior->ops == &vi_laplace_prior;
  const double lambda = builder->parameters.values.lambda;
  VI_TRY(allocate_block(cx, builder, VI_PRIOR_ROWS, is_laplace ? VI_ABSOLUTE_BLOCK : VI_QUADRATIC_BLOCK,
                        row_count));
  vi_mode_block *block = &builder->problem.blocks[VI_PRIOR_ROWS];
  vi_fill_matrix(vi_as_column(block->weights, row_count), is_laplace ? vi_square(lambda) : lambda);
  if (vi_has_several_weights(prior)) {
    block->factor = (vi_factor){.ops = prior->ops->factor, .constants = prior->constants};
    vi_majorise_block(&builder->parameters, block, block->split);
  }
  return VI_OK;
}

/* The weight of a bounded unknown is its posterior precision, or for z the data's. */
static vi_status build_bound_block(vi_context *cx, mode_builder *builder) {
  const vi_solution *solution = builder->solution;
  const vi_model *model = solution->model;
  const size_t size = model->matrix.cols, count = size + model->extra.cols;
  double *low = vi_allocate_doubles(builder->pool, count), *high = vi_allocate_doubles(builder->pool, count);
  const vi_matrix extra = vi_allocate_matrix(builder->pool, solution->whitening->rows, model->extra.cols);
  VI_TRY(allocate_block(cx, builder, VI_OWN_ROWS, VI_BOUND_BLOCK, count));
  vi_mode_block *block = &builder->problem.blocks[VI_OWN_ROWS];
  block->low = low;
  block->high = high;
  vi_whiten(solution->whitening, model->extra, 0, extra);
  for (size_t j = 0; j < count; j++) {
    const double offset = solution->offset ? solution->offset[j] : 0;
    low[j] = model->bounds.low[j] - offset;
    high[j] = model->bounds.high[j] - offset;
    const double weight = j < size ? 1 / vi_square(builder->sd[j])
                                   : vi_sum_squares(vi_view_columns(extra, j - size, 1)) /
                                         vi_square(builder->parameters.values.typical_sigma);
    block->weights[j] = vi_has_finite_bound(&model->bounds, j) && isfinite(weight) ? weight : 0;
    block->targets[j] = block->split[j] =
        j < size ? builder->mean[j] - offset : fmin(fmax(0, low[j]), high[j]);
  }
  return VI_OK;
}

/* ---- The solvers ---- */

static vi_status prepare_dense_solver(vi_context *cx, mode_builder *builder) {
  const vi_fit *fit = &builder->solution->fit;
  const vi_prior *prior = &builder->solution->model->prior;
  const vi_bidiagonalisation *spectrum = fit->posterior.spectrum;
  const vi_matrix basis = spectrum->basis;
  const size_t penalised_count = vi_view_penalised_basis(spectrum).cols;
  const vi_matrix image = vi_allocate_matrix(builder->pool, spectrum->form->rows, basis.cols);
  const vi_matrix matrices[VI_ROW_GROUPS] = {
      [VI_DATA_ROWS] = vi_allocate_matrix(builder->pool, image.rows, basis.cols),
      [VI_PRIOR_ROWS] = vi_allocate_zero_matrix(
          builder->pool, prior->ops ? prior->matrix.rows : penalised_count, basis.cols),
      [VI_OWN_ROWS] = basis};
  VI_TRY(build_prior_block(cx, builder, matrices[VI_PRIOR_ROWS].rows));
  VI_TRY(vi_compute_basis_image(cx, spectrum, (vi_matrix){}, image));
  vi_whiten_ar1(vi_get_row_whitening(&fit->groups, &builder->parameters.values, 0), image,
                matrices[VI_DATA_ROWS]);
  if (prior->ops)
    vi_apply_csr(&prior->matrix, basis, matrices[VI_PRIOR_ROWS]);
  for (size_t k = 0; !prior->ops && k < penalised_count; k++)
    VI_AT(matrices[VI_PRIOR_ROWS], k, basis.cols - penalised_count + k) = 1;
  return vi_use_dense_mode_solver(cx, builder->pool, matrices, &builder->problem);
}

static vi_status prepare_implicit_solver(vi_context *cx, mode_builder *builder) {
  const vi_posterior *posterior = &builder->solution->fit.posterior;
  const vi_implicit_posterior *field = posterior->implicit;
  VI_TRY(build_prior_block(cx, builder, field->system.operators[VI_PRIOR_ROWS].rows));
  return vi_use_implicit_mode_solver(cx, builder->pool, &field->system, builder->solution->whitening,
                                     field->components[vi_find_modal_component(posterior)].moments.mean,
                                     &builder->problem);
}

static vi_status optimise_mode(vi_context *cx, mode_builder *builder, double *mode) {
  const vi_solution *solution = builder->solution;
  const vi_model *model = solution->model;
  const vi_mode_problem *problem = &builder->problem;
  const size_t size = model->matrix.cols;
  double *unknowns = vi_allocate_doubles(builder->pool, size + model->extra.cols);
  VI_TRY(build_data_block(cx, builder));
  if (model->bounds.low)
    VI_TRY(build_bound_block(cx, builder));
  VI_TRY(solution->fit.posterior.implicit ? prepare_implicit_solver(cx, builder)
                                          : prepare_dense_solver(cx, builder));
  VI_TRY(vi_find_posterior_mode(cx, problem));
  VI_TRY(problem->apply(cx, problem, VI_OWN_ROWS, unknowns));
  const vi_mode_block *prior = &problem->blocks[VI_PRIOR_ROWS], *bounds = &problem->blocks[VI_OWN_ROWS];
  const bool is_sparse = vi_equals_ignoring_case(model->prior.name, "sparse") && prior->row_count == size;
  for (size_t j = 0; j < size; j++) {
    const double deviation = is_sparse && prior->split[j] == 0 ? 0 : unknowns[j];
    mode[j] = vi_clip_to_bounds(&model->bounds, j, deviation + (solution->offset ? solution->offset[j] : 0));
    if (!bounds->low || !model->bounds.low)
      continue;
    if (bounds->split[j] == bounds->low[j])
      mode[j] = model->bounds.low[j];
    if (bounds->split[j] == bounds->high[j])
      mode[j] = model->bounds.high[j];
  }
  return VI_OK;
}

/* True if the mean is the mode, or if the representation has no other. On an implicit engine, the mean of a
 * Gaussian model differs from it by a small fraction of an sd, and another solve would be expensive. */
static bool has_only_mean(const vi_context *cx, const vi_solution *solution) {
  const vi_model *model = solution->model;
  const vi_posterior *posterior = &solution->fit.posterior;
  if (solution->point || vi_has_adaptive_prior(model) || !(posterior->spectrum || posterior->implicit))
    return true;
  const bool is_gaussian =
      solution->family == VI_NOISE_GAUSSIAN && !model->bounds.low && model->prior.ops != &vi_laplace_prior;
  if (posterior->implicit)
    return is_gaussian || !posterior->noise_models || cx->allreduce ||
           posterior->implicit->system.is_distributed;
  return !posterior->noise_models &&
         (model->bounds.low || (posterior->component_count == 1 && !solution->fit.sample));
}

vi_status vi_compute_map_estimate(vi_context *cx, const vi_solution *solution, const double *mean,
                                  const double *sd, double *mode) {
  VI_SCRATCH(scratch);
  const size_t size = solution->model->matrix.cols;
  const double *known = solution->mode_count > 0 ? solution->modes->x : solution->fit.mode;
  if (known || has_only_mean(cx, solution)) {
    vi_copy_matrix(vi_as_column(known ? known : mean, size), vi_as_column(mode, size));
    return VI_OK;
  }
  mode_builder *builder = VI_NEW(&scratch, mode_builder, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  builder->solution = solution->fit.ensemble ? vi_get_modal_member(solution) : solution;
  builder->mean = mean;
  builder->sd = sd;
  builder->pool = &scratch;
  builder->problem.parameters = &builder->parameters;
  const vi_fit *fit = &builder->solution->fit;
  VI_TRY(get_median_values(cx, fit, &builder->parameters.values));
  if (!fit->posterior.noise_models)
    return compute_conditional_mean(cx, builder->solution, builder->parameters.values.eta, mode);
  return optimise_mode(cx, builder, mode);
}
