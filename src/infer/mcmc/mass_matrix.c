#include "infer/mcmc/mass_matrix.h"

#include "infer/site_iteration.h"
#include "infer/site_updates.h"
#include "stats/order_statistics.h"

/* The change of the log of an sd between nodes. */
static constexpr double NODE_SPACING = 0.75;

/* The distance in sds from a datum's marginal to a limit of its support. It is infinite where the density
 * vanishes at the limit, since the gradient then keeps trajectories inside. */
static double measure_distance_to_limit(const vi_approximation *q, size_t i) {
  const vi_site_arrays sites = vi_get_data_block(q).sites;
  const vi_factor_rows row = vi_select_datum(q, i);
  const vi_interval support = row.factor->ops->get_support(row);
  const bool is_upper = support.high - sites.residual[i] < sites.residual[i] - support.low;
  const double limit = is_upper ? support.high : support.low;
  double log_density;
  row.factor->ops->compute_log_density(row, &limit, nullptr, &log_density);
  if (!isfinite(log_density) || !(sites.variance[i] > 0))
    return INFINITY;
  return fabs(limit - sites.residual[i]) / sqrt(sites.variance[i]);
}

/* A metric stores the products of all pairs of constraints, so only the nearest few for each coefficient are
 * taken. A trajectory that ends outside any other limit is rejected. */
static vi_status add_data_constraints(vi_context *cx, vi_metric_lattice *lattice) {
  VI_SCRATCH(scratch);
  const vi_approximation *q = lattice->reference;
  const size_t row_count = vi_get_data_block(q).row_count;
  const size_t max_count = vi_min(row_count, 256 + 2 * vi_get_dense(q)->root.cols);
  double *distances = vi_allocate_doubles(&scratch, row_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t i = 0; i < row_count; i++)
    distances[i] = measure_distance_to_limit(q, i);
  const double max_distance =
      fmin(vi_select_order_statistic(distances, row_count, max_count - 1), VI_REFLECTED_SUPPORT_SDS);
  for (size_t i = 0; i < row_count; i++)
    if (measure_distance_to_limit(q, i) <= max_distance)
      lattice->constraints[lattice->constraint_count++] = (vi_constraint){
          .row = i, .support = q->model->factors[VI_DATA_ROWS].ops->get_support(vi_select_datum(q, i))};
  return VI_OK;
}

vi_status vi_create_metric_lattice(vi_context *cx, vi_pool *pool, const vi_approximation *reference,
                                   vi_metric_lattice *lattice) {
  const vi_dense_problem *problem = vi_get_dense(reference);
  const vi_factor *bounds = &reference->model->factors[VI_OWN_ROWS];
  const size_t data_count = problem->design.rows;
  lattice->pool = pool;
  lattice->reference = reference;
  lattice->constraints = VI_NEW(pool, vi_constraint, vi_count_dense_rows(problem));
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t k = 0; k < problem->operators->bound_count; k++)
    lattice->constraints[lattice->constraint_count++] = (vi_constraint){
        .row = data_count + k, .support = bounds->ops->get_support(vi_select_row(bounds, nullptr, k))};
  if (reference->model->factors[VI_DATA_ROWS].ops->get_support)
    VI_TRY(add_data_constraints(cx, lattice));
  lattice->constraint_rows = vi_allocate_zero_matrix(pool, lattice->constraint_count, problem->root.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t k = 0; k < lattice->constraint_count; k++) {
    const size_t row = lattice->constraints[k].row;
    const vi_matrix source = row < data_count ? vi_view_rows(problem->design, row, 1)
                                              : vi_view_rows(problem->constraint_rows, row - data_count, 1);
    vi_copy_matrix(source, vi_view_columns(vi_view_rows(lattice->constraint_rows, k, 1), 0, source.cols));
  }
  return VI_OK;
}

/* Each site keeps its slope at the mean. */
static void make_sites_positive(const vi_dense_problem *problem) {
  const vi_site_arrays sites = problem->sites;
  for (size_t i = 0; i < vi_count_dense_rows(problem); i++) {
    const double precision = fmax(sites.precision[i], -0.1 * sites.precision[i]);
    sites.shift[i] += (precision - sites.precision[i]) * sites.residual[i];
    sites.precision[i] = precision;
  }
}

/* The sites of a likelihood with a scale follow sigma closely enough. Any others are matched again. */
static vi_status approximate_at(vi_context *cx, const vi_metric_lattice *lattice, const vi_theta *theta,
                                bool is_off_centre, vi_approximation **q, bool *is_positive_definite) {
  const vi_approximation *reference = lattice->reference;
  const bool has_scale = vi_has_free_scale(vi_get_likelihood(reference->model->noise.family));
  VI_TRY(vi_warm_start(cx, lattice->pool, reference->model, reference, theta, q));
  if (is_off_centre && (vi_get_dense(reference)->constraint_rows.rows > 0 || !has_scale)) {
    VI_TRY(vi_run_ep(cx, *q, 0.1));
    if (!isfinite((*q)->value))
      VI_TRY(vi_warm_start(cx, lattice->pool, reference->model, reference, theta, q));
  }
  make_sites_positive(vi_get_dense(*q));
  return vi_solve_approximation(cx, *q, true, is_positive_definite);
}

static vi_status compute_metric(vi_context *cx, vi_metric_lattice *lattice, int lambda_node, int sigma_node,
                                vi_metric *metric) {
  const vi_site_model *model = lattice->reference->model;
  const bool is_off_centre = lambda_node != 0 || sigma_node != 0;
  vi_theta theta = lattice->reference->parameters.theta;
  for (size_t k = 0; k < model->hyperparameters.free_count; k++) {
    const vi_effect effect = vi_get_free(&model->hyperparameters, k)->effect;
    if (effect == VI_PRIOR_WEIGHT)
      theta.at[k] += lambda_node * NODE_SPACING * 2 / vi_get_precision_exponent(&model->noise.hyper);
    if (effect == VI_NOISE_SCALE)
      theta.at[k] += sigma_node * NODE_SPACING;
  }
  vi_approximation *q;
  bool is_positive_definite;
  VI_TRY(approximate_at(cx, lattice, &theta, is_off_centre, &q, &is_positive_definite));
  if (!is_positive_definite && is_off_centre)
    return compute_metric(cx, lattice, lambda_node / 2, sigma_node / 2, metric);
  if (!is_positive_definite)
    return VI_FAIL(cx, VI_ERROR_NUMERIC,
                   "the sampler's mass matrix is singular at sigma = %.3g, lambda = %.3g",
                   q->parameters.values.typical_sigma, q->parameters.values.lambda);
  const vi_matrix root = vi_get_dense(q)->root;
  const vi_matrix normals = vi_allocate_matrix(lattice->pool, root.rows, lattice->constraint_count);
  const vi_matrix products = vi_allocate_matrix(lattice->pool, normals.cols, normals.cols);
  VI_TRY(vi_check_allocation(cx, lattice->pool));
  vi_gemm(1, root, vi_view_transpose(lattice->constraint_rows), 0, normals);
  vi_syrk(1, normals, 0, products);
  vi_symmetrise_from_lower(products);
  *metric = (vi_metric){.q = q, .normals = normals, .normal_products = products};
  return VI_OK;
}

static int find_node(double log_sd_ratio, int node_count) {
  const int max_node = node_count / 2;
  return (int)fmax(-max_node, fmin(round(log_sd_ratio / NODE_SPACING), max_node));
}

vi_status vi_get_metric(vi_context *cx, vi_metric_lattice *lattice, const vi_hyperparameter_values *values,
                        const vi_metric **metric) {
  const vi_site_model *model = lattice->reference->model;
  const vi_hyperparameter_values *reference = &lattice->reference->parameters.values;
  const double log_precision_ratio =
      vi_get_precision_exponent(&model->noise.hyper) * log(values->lambda / reference->lambda);
  const bool has_free_weight = vi_count_free(&model->hyperparameters, VI_PRIOR_WEIGHT) > 0;
  const int lambda_node = has_free_weight ? find_node(log_precision_ratio / 2, VI_LAMBDA_NODES) : 0;
  const int sigma_node = find_node(log(values->typical_sigma / reference->typical_sigma), VI_SIGMA_NODES);
  vi_metric *node = &lattice->nodes[lambda_node + VI_LAMBDA_NODES / 2][sigma_node + VI_SIGMA_NODES / 2];
  vi_status status;
#pragma omp critical(vi_metric)
  status = node->q ? VI_OK : compute_metric(cx, lattice, lambda_node, sigma_node, node);
  *metric = node;
  return status;
}
