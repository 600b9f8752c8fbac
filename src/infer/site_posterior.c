/* Each component is N(mean, root' root) on the leading coefficients of a rotated basis. The other
 * coefficients keep their prior, N(0, 1 / lambda). */
#include "infer/site_posterior.h"

#include "infer/site_updates.h"
#include "model/factor/bound.h"

typedef struct {
  const vi_reduced_basis *design;
  vi_site_component *components;
  vi_noise_groups groups;
} mixture;

vi_status vi_save_site_component(vi_context *cx, vi_pool *pool, const vi_approximation *q,
                                 vi_site_component *component) {
  const vi_dense_problem *problem = vi_get_dense(q);
  const vi_site_block bounds = q->problem->blocks[VI_OWN_ROWS];
  const size_t site_count = vi_has_exact_sites(q, VI_DATA_ROWS) ? 0 : problem->design.rows;
  const size_t size = problem->root.cols;
  vi_status status;
  vi_matrix root_and_mean, cavities, precision, shift;
#pragma omp critical(vi_site_component)
  {
    root_and_mean = vi_allocate_matrix(pool, size, size + 1);
    cavities = vi_allocate_matrix(pool, bounds.row_count, 2);
    precision = vi_clone_matrix(pool, vi_as_column(problem->sites.precision, site_count));
    shift = vi_clone_matrix(pool, vi_as_column(problem->sites.shift, site_count));
    status = vi_check_allocation(cx, pool);
  }
  VI_TRY(status);
  *component = (vi_site_component){.noise = {.values = q->parameters.values,
                                             .precision = site_count ? precision.values : nullptr,
                                             .shift = shift.values},
                                   .dof = vi_sum_leverages(q, VI_DATA_ROWS),
                                   .mean = vi_get_column(root_and_mean, size),
                                   .cavities = cavities,
                                   .root = vi_view_columns(root_and_mean, 0, size)};
  for (size_t k = 0; k < cavities.rows; k++) {
    const vi_cavity cavity = vi_compute_cavity(bounds.sites, k, 1);
    VI_AT(cavities, k, 0) = cavity.mean;
    VI_AT(cavities, k, 1) = cavity.variance;
  }
  vi_copy_matrix(problem->root, component->root);
  vi_copy_matrix(vi_get_coefficients(problem), vi_as_column(component->mean, size));
  return VI_OK;
}

typedef struct {
  const mixture *parts;
  vi_matrix rows;                /* on the design's columns */
  const double *dropped_squares; /* each row's squared norm on the other coefficients */
  vi_matrix mean, variance;
} marginal_job;

static vi_status compute_component_marginals(vi_context *cx, void *state, size_t g) {
  VI_SCRATCH(scratch);
  const marginal_job *job = state;
  const vi_site_component *component = &job->parts->components[g];
  const vi_matrix moments = vi_allocate_matrix(&scratch, job->rows.rows, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_gemm(1, job->rows, vi_as_column(component->mean, job->rows.cols), 0, vi_view_columns(moments, 0, 1));
  VI_TRY(vi_compute_row_variances(cx, component->root, job->rows, vi_get_column(moments, 1)));
  for (size_t i = 0; i < moments.rows; i++) {
    VI_AT(job->mean, g, i) = VI_AT(moments, i, 0);
    VI_AT(job->variance, g, i) =
        VI_AT(moments, i, 1) + job->dropped_squares[i] / component->noise.values.lambda;
  }
  return VI_OK;
}

static vi_status compute_marginals(vi_context *cx, const vi_posterior *posterior, vi_matrix rows,
                                   vi_matrix mean, vi_matrix variance) {
  VI_SCRATCH(scratch);
  const mixture *parts = posterior->state;
  const size_t leading_count = parts->components->root.cols;
  const vi_matrix rotated = vi_allocate_matrix(&scratch, rows.rows, rows.cols);
  double *dropped_squares = VI_NEW(&scratch, double, rows.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_gemm(1, rows, parts->design->rotation, 0, rotated);
  vi_add_row_squares(vi_view_columns(rotated, leading_count, rows.cols - leading_count), 1, dropped_squares);
  vi_fill_matrix(mean, 0);
  vi_fill_matrix(variance, 0);
  return vi_run_parallel_tasks(
      cx, posterior->component_count, compute_component_marginals,
      &(marginal_job){parts, vi_view_columns(rotated, 0, leading_count), dropped_squares, mean, variance});
}

/* S is the rotation times root' on the design's columns, and times lambda^-1/2 on the others. */
static vi_status apply_covariance_root(vi_context *cx, const vi_posterior *posterior, size_t g,
                                       bool transpose, vi_matrix b) {
  VI_SCRATCH(scratch);
  const mixture *parts = posterior->state;
  const vi_site_component *component = &parts->components[g];
  const size_t leading_count = component->root.rows;
  const vi_matrix intermediate = vi_allocate_matrix(&scratch, b.rows, b.cols),
                  from = transpose ? intermediate : b, to = transpose ? b : intermediate;
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (transpose)
    vi_gemm(1, vi_view_transpose(parts->design->rotation), b, 0, intermediate);
  vi_copy_matrix(from, to);
  vi_scale_matrix(vi_view_rows(to, leading_count, b.rows - leading_count),
                  1 / sqrt(component->noise.values.lambda));
  vi_gemm(1, transpose ? component->root : vi_view_transpose(component->root),
          vi_view_rows(from, 0, leading_count), 0, vi_view_rows(to, 0, leading_count));
  if (!transpose)
    vi_gemm(1, parts->design->rotation, intermediate, 0, b);
  return VI_OK;
}

static vi_status apply_noise_precision(vi_context *cx, const vi_posterior *posterior, size_t g,
                                       vi_matrix image) {
  VI_SCRATCH(scratch);
  const mixture *parts = posterior->state;
  const vi_noise_component *noise = &posterior->noise_models[g];
  const vi_ar1_noise shape = vi_get_row_whitening(&parts->groups, &noise->values, 0);
  const vi_matrix unwhitened = vi_clone_matrix(&scratch, image);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_whiten_ar1(shape, unwhitened, image);
  for (size_t j = 0; j < image.cols; j++)
    for (size_t i = 0; i < image.rows; i++)
      VI_AT(image, i, j) *= noise->precision
                                ? noise->precision[i]
                                : 1 / vi_square(noise->values.sigma[vi_get_noise_group(&parts->groups, i)]);
  vi_whiten_ar1_adjoint(shape, image);
  return VI_OK;
}

static vi_status gather_cavities(vi_context *cx, const vi_approximation *q, const mixture *parts,
                                 vi_fit *fit) {
  vi_posterior *posterior = &fit->posterior;
  const vi_bound_rows *bound_rows = q->model->factors[VI_OWN_ROWS].constants;
  const size_t unknowns = posterior->spectrum->basis.rows;
  if (q->problem->blocks[VI_OWN_ROWS].row_count == 0)
    return VI_OK;
  posterior->cavities =
      (vi_component_marginals){vi_allocate_matrix(fit->pool, posterior->component_count, unknowns),
                               vi_allocate_matrix(fit->pool, posterior->component_count, unknowns)};
  VI_TRY(vi_check_allocation(cx, fit->pool));
  for (size_t g = 0; g < posterior->component_count; g++)
    for (size_t k = 0; k < q->problem->blocks[VI_OWN_ROWS].row_count; k++) {
      VI_AT(posterior->cavities.location, g, bound_rows->unknown_of_row[k]) =
          VI_AT(parts->components[g].cavities, k, 0);
      VI_AT(posterior->cavities.variance, g, bound_rows->unknown_of_row[k]) =
          VI_AT(parts->components[g].cavities, k, 1);
    }
  return VI_OK;
}

vi_status vi_set_site_posterior(vi_context *cx, const vi_approximation *mode,
                                const vi_site_component *components, const double *weight, size_t count,
                                vi_fit *fit) {
  static const vi_coefficient_ops OPS = {compute_marginals, apply_covariance_root, apply_noise_precision};
  const double negligible = 1e-4 / (double)count;
  const vi_reduced_basis *design = vi_get_basis(mode->model);
  mixture *parts = VI_NEW(fit->pool, mixture, 1);
  const mixture initial = {design, VI_NEW(fit->pool, vi_site_component, count), mode->model->groups};
  vi_noise_component *noises = VI_NEW(fit->pool, vi_noise_component, count);
  vi_posterior *posterior = &fit->posterior;
  *posterior = (vi_posterior){.ops = &vi_spectral_posterior_ops,
                              .spectrum = design->spectrum,
                              .coefficient_ops = &OPS,
                              .state = parts,
                              .noise_models = noises,
                              .student_dof = INFINITY};
  vi_retain_pool(fit->pool, design->pool);
  VI_TRY(vi_allocate_components(cx, fit->pool, count, posterior));
  *parts = initial;
  double total = 0;
  posterior->component_count = 0;
  for (size_t k = 0; k < count; k++) {
    if (!(weight[k] > negligible) || !components[k].mean)
      continue;
    const size_t g = posterior->component_count++;
    parts->components[g] = components[k];
    posterior->mixture_weight[g] = weight[k];
    total += weight[k];
    noises[g] = components[k].noise;
    posterior->eta[g] = noises[g].values.lambda;
    posterior->noise_variance[g] = 1;
    fit->dof += weight[k] * components[k].dof;
  }
  vi_scale_matrix(vi_as_column(posterior->mixture_weight, posterior->component_count), 1 / total);
  fit->dof /= total;
  fit->sigma = mode->parameters.values.typical_sigma;
  return gather_cavities(cx, mode, parts, fit);
}
