/* The density of a weight that the data hardly need has a plateau, along which the other weights shift. No
 * normal proposal covers that, so this importance sampler's proposal is
 *
 *   q(theta) = (a piecewise constant density on the cells of a lattice over the weights)
 *            * (the Laplace approximation's marginal of the other coordinates).
 *
 * Cells are chosen by systematic resampling, and the offsets come from a Kronecker sequence. */
#include "infer/lattice_cubature.h"

#include "base/factorisation.h"
#include "infer/hyperparameter_steps.h"
#include "infer/weight_lattice.h"
#include "stats/distributions.h"
#include "stats/psis.h"

/* Both make the proposal wider than the density. */
static constexpr double TEMPERING = 0.8;
static constexpr double NOISE_SD_INFLATION = 1.15;

static constexpr size_t MIN_POINT_COUNT = 16;

/* With fewer degrees of freedom than this, the variance has a heavy tail, which takes more points. */
static constexpr double MAX_NO_SIGNAL_DOF = 2;
static constexpr size_t NO_SIGNAL_POINT_FACTOR = 8;

typedef struct {
  const vi_mode_search *search;
  const vi_point_observer *observer;
  vi_weight_lattice lattice;
  vi_matrix noise_root; /* lower triangular, with R R' = the proposal's covariance */
  vi_cubature *out;     /* whose weights hold -log q, and then the log importance ratios */
} lattice_sampler;

static vi_status evaluate_node(vi_context *cx, lattice_sampler *sampler, vi_lattice_node node) {
  VI_SCRATCH(scratch);
  const vi_log_density *density = &sampler->search->density;
  const vi_density_point *mode = &sampler->search->laplace.mode;
  vi_weight_lattice *lattice = &sampler->lattice;
  vi_density_point point = *mode;
  for (size_t k = 0; k < lattice->dimensions; k++)
    point.position[k] = node.theta.at[k];
  VI_TRY(density->evaluate(cx, &scratch, density, mode, false, &point));
  if (isfinite(point.value))
    VI_TRY(vi_add_lattice_node(cx, point.state, node, lattice));
  else
    lattice->nodes[lattice->node_count++] = node;
  lattice->nodes[lattice->node_count - 1].log_density = TEMPERING * (point.value - mode->value);
  return VI_OK;
}

/* The square roots of primes are independent over the rationals. */
static double get_kronecker_point(size_t index, size_t coordinate) {
  static const double PRIMES[] = {2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43};
  const size_t cycle = coordinate / VI_COUNT(PRIMES);
  const double step = pow(PRIMES[coordinate % VI_COUNT(PRIMES)], 1 / (double)(2 + cycle));
  return fmin(fmax(fmod(((double)index + 0.5) * step, 1), 1e-3), 1 - 1e-3);
}

/* Returns the log of the proposal's density, given the cell. */
static double generate_point(const lattice_sampler *sampler, const vi_lattice_node *node, size_t index,
                             double *theta) {
  const size_t weight_count = sampler->lattice.dimensions;
  const vi_matrix root = sampler->noise_root;
  double log_density = 0;
  for (size_t k = 0; k < weight_count; k++) {
    theta[k] = node->theta.at[k] + (get_kronecker_point(index, k) - 0.5) * sampler->lattice.spacing[k];
    log_density -= log(sampler->lattice.spacing[k]);
  }
  double normals[VI_MAX_HYPERPARAMETERS];
  for (size_t k = 0; k < root.rows; k++) {
    normals[k] = vi_student_quantile(get_kronecker_point(index, weight_count + k), INFINITY);
    theta[weight_count + k] = sampler->search->laplace.mode.position[weight_count + k];
    for (size_t j = 0; j <= k; j++)
      theta[weight_count + k] += VI_AT(root, k, j) * normals[j];
    log_density -= (vi_square(normals[k]) + log(2 * M_PI)) / 2 + log(VI_AT(root, k, k));
  }
  return log_density;
}

/* Half of the proposal is weighted by the degrees of freedom, as the variance is where no signal is found. */
static void generate_points(const lattice_sampler *sampler, size_t *cells) {
  const vi_cubature *out = sampler->out;
  double probabilities[VI_MAX_LATTICE_NODES];
  vi_normalise_lattice(&sampler->lattice, probabilities);
  const vi_weight_lattice *lattice = &sampler->lattice;
  double mean_dof = 0;
  for (size_t n = 0; n < lattice->node_count; n++)
    mean_dof += probabilities[n] * fmax(lattice->nodes[n].dof, 0);
  for (size_t n = 0; n < lattice->node_count && mean_dof > 0; n++)
    probabilities[n] *= (1 + fmax(lattice->nodes[n].dof, 0) / mean_dof) / 2;
  vi_resample_systematic(probabilities, lattice->node_count, out->count, cells);
  for (size_t i = 0; i < out->count; i++)
    out->weight[i] = -log(probabilities[cells[i]]) -
                     generate_point(sampler, &lattice->nodes[cells[i]], i, vi_get_column(out->points, i));
}

static vi_status evaluate_point(vi_context *cx, void *user, size_t index) {
  VI_SCRATCH(scratch);
  const lattice_sampler *sampler = user;
  const vi_log_density *density = &sampler->search->density;
  const vi_density_point *mode = &sampler->search->laplace.mode;
  vi_density_point point = {.value = -INFINITY};
  bool is_inside = true;
  for (size_t k = 0; k < density->dimension; k++) {
    point.position[k] = VI_AT(sampler->out->points, k, index);
    is_inside = is_inside && point.position[k] >= density->lower[k] && point.position[k] <= density->upper[k];
  }
  if (is_inside)
    VI_TRY(density->evaluate(cx, &scratch, density, mode, false, &point));
  const double log_ratio = sampler->out->weight[index] + point.value - mode->value;
  sampler->out->weight[index] = isfinite(log_ratio) ? exp(log_ratio) : 0;
  if (sampler->out->weight[index] == 0)
    return VI_OK;
  return sampler->observer->observe(cx, sampler->observer->user, index, &point);
}

vi_status vi_adjust_lattice_point_count(vi_context *cx, const vi_approximation *mode, size_t *point_count) {
  double dof = 0;
  for (size_t k = 0; k < vi_count_free(&mode->model->hyperparameters, VI_PRIOR_WEIGHT); k++) {
    vi_weight_equation equation;
    VI_TRY(vi_compute_weight_equation(cx, mode, k, &equation));
    dof += equation.dof;
  }
  *point_count =
      vi_max(*point_count * (dof < MAX_NO_SIGNAL_DOF ? NO_SIGNAL_POINT_FACTOR : 1), MIN_POINT_COUNT);
  return VI_OK;
}

vi_status vi_integrate_on_lattice(vi_context *cx, vi_pool *pool, const vi_mode_search *search,
                                  size_t point_count, const vi_point_observer *observer, vi_cubature *out) {
  lattice_sampler *sampler = VI_NEW(pool, lattice_sampler, 1);
  size_t *cells = VI_NEW(pool, size_t, point_count);
  *out = (vi_cubature){.count = point_count,
                       .weight = vi_allocate_doubles(pool, point_count),
                       .points = vi_allocate_matrix(pool, search->density.dimension, point_count)};
  VI_TRY(vi_check_allocation(cx, pool));
  *sampler = (lattice_sampler){.search = search, .observer = observer, .out = out};
  VI_TRY(vi_start_weight_lattice(cx, search->mode, &sampler->lattice));
  vi_lattice_node node;
  while (vi_propose_lattice_node(&sampler->lattice, &node))
    VI_TRY(evaluate_node(cx, sampler, node));

  const size_t weight_count = sampler->lattice.dimensions;
  const vi_matrix noise_axes =
      vi_view_rows(search->laplace.covariance_root, weight_count, search->density.dimension - weight_count);
  sampler->noise_root = vi_allocate_zero_matrix(pool, noise_axes.rows, noise_axes.rows);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_gemm(vi_square(NOISE_SD_INFLATION), noise_axes, vi_view_transpose(noise_axes), 0, sampler->noise_root);
  const bool has_proposal = vi_factorise_cholesky(sampler->noise_root) == 0;
  double sum = 0;
  if (has_proposal) {
    generate_points(sampler, cells);
    VI_TRY(vi_run_parallel_tasks(cx, point_count, evaluate_point, sampler));
    for (size_t i = 0; i < point_count; i++)
      sum += out->weight[i];
  }
  if (!(sum > 0 && isfinite(sum)))
    return vi_integrate_density(cx, pool, &search->density, &search->laplace, 0, observer, out);
  vi_scale_matrix(vi_as_column(out->weight, point_count), 1 / sum);
  out->point_weight = out->weight;
  out->log_integral = search->laplace.mode.value + log(sum / (double)point_count);
  return VI_OK;
}
