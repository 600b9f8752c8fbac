#include "stats/t_mixture.h"

#include "base/factorisation.h"
#include "stats/sample_statistics.h"
#include <math.h>

static constexpr double DOF = 4;
static constexpr size_t DRAW_BATCH_SIZE = 32;

/* The scale matrix is this fraction of a cluster's covariance, which the distribution's own then exceeds. */
static constexpr double SCALE_FRACTION = 0.8;

vi_status vi_create_t_mixture(vi_context *cx, vi_pool *pool, size_t dimension, size_t capacity,
                              vi_t_mixture *mixture) {
  *mixture = (vi_t_mixture){.dimension = dimension};
  for (size_t k = 0; k < capacity; k++)
    mixture->components[k] =
        (vi_t_component){.mean = VI_NEW(pool, double, dimension),
                         .root = vi_allocate_zero_matrix(pool, dimension, dimension),
                         .inverse_root = vi_allocate_zero_matrix(pool, dimension, dimension)};
  return vi_check_allocation(cx, pool);
}

void vi_set_t_weight(vi_t_component *component, double weight) {
  component->weight = weight;
  component->log_normaliser = log(weight);
  for (size_t j = 0; j < component->root.rows; j++)
    component->log_normaliser -= log(fabs(VI_AT(component->root, j, j)));
}

static double compute_component_log_density(const vi_t_component *component, const double *point) {
  const size_t dimension = component->root.rows;
  double squared_distance = 0;
  for (size_t i = 0; i < dimension; i++) {
    double standard = 0;
    for (size_t j = 0; j < dimension; j++)
      standard += component->inverse_root.values[i + j * dimension] * (point[j] - component->mean[j]);
    squared_distance += standard * standard;
  }
  return component->log_normaliser - (DOF + (double)dimension) / 2 * log(1 + squared_distance / DOF);
}

double vi_compute_t_mixture_log_density(const vi_t_mixture *mixture, const double *point, size_t *nearest) {
  double terms[VI_MAX_T_COMPONENTS] = {};
  size_t best = 0;
  for (size_t k = 0; k < mixture->count; k++) {
    terms[k] = compute_component_log_density(&mixture->components[k], point);
    best = terms[k] > terms[best] ? k : best;
  }
  if (nearest)
    *nearest = best;
  if (mixture->count == 1)
    return terms[0];
  double sum = 0;
  for (size_t k = 0; k < mixture->count; k++)
    sum += exp(terms[k] - terms[best]);
  return terms[best] + log(sum);
}

void vi_draw_t_mixture(const vi_t_mixture *mixture, vi_random *random, vi_matrix points) {
  const size_t dimension = mixture->dimension;
  const vi_t_component *component = mixture->components;
  double position = vi_draw_uniform(random) / (double)points.cols;
  double normals[DRAW_BATCH_SIZE * VI_MAX_T_DIMENSION], gammas[DRAW_BATCH_SIZE];
  for (size_t k = 0; k < points.cols; k++) {
    const size_t slot = k % DRAW_BATCH_SIZE;
    if (slot == 0) {
      vi_draw_normals(random, normals, vi_min(DRAW_BATCH_SIZE, points.cols - k) * dimension);
      vi_draw_gammas(random, DOF / 2, gammas, vi_min(DRAW_BATCH_SIZE, points.cols - k));
    }
    for (; position > component->weight && component + 1 < mixture->components + mixture->count; component++)
      position -= component->weight;
    position += 1 / (double)points.cols;
    const double scale = sqrt(DOF / 2 / gammas[slot]);
    for (size_t i = 0; i < dimension; i++) {
      double deviation = 0;
      for (size_t j = 0; j < dimension; j++)
        deviation += component->root.values[i + j * dimension] * normals[slot * dimension + j];
      VI_AT(points, i, k) = component->mean[i] + scale * deviation;
    }
  }
}

static void split_largest_cluster(vi_matrix points, size_t axis, size_t count, size_t *clusters) {
  double sizes[VI_MAX_T_COMPONENTS] = {}, sums[VI_MAX_T_COMPONENTS] = {};
  size_t largest = 0;
  for (size_t k = 0; k < points.cols; k++) {
    sums[clusters[k]] += VI_AT(points, axis, k);
    largest = ++sizes[clusters[k]] > sizes[largest] ? clusters[k] : largest;
  }
  for (size_t k = 0; k < points.cols; k++)
    if (clusters[k] == largest && VI_AT(points, axis, k) > sums[largest] / sizes[largest])
      clusters[k] = count;
}

/* `members` has a row for each point, and is overwritten. A QR factorisation keeps the width of a thin ridge.
 */
static vi_status fit_component(vi_context *cx, vi_matrix members, vi_matrix triangle,
                               vi_t_component *component, bool *is_regular) {
  for (size_t j = 0; j < members.cols; j++)
    component->mean[j] = vi_subtract_mean(vi_get_column(members, j), members.rows);
  vi_fill_matrix(triangle, 0);
  VI_TRY(vi_append_qr_rows(cx, triangle, members, (vi_matrix){}, (vi_matrix){}));
  vi_scale_matrix(triangle, sqrt(SCALE_FRACTION / (double)members.rows));
  vi_copy_matrix(vi_view_transpose(triangle), component->root);
  vi_copy_matrix(component->root, component->inverse_root);
  *is_regular = vi_invert_triangular(component->inverse_root, true) &&
                !isnan(vi_compute_max_abs(component->inverse_root));
  return VI_OK;
}

/* A cluster with too few points for a covariance is dropped. */
vi_status vi_refit_t_mixture(vi_context *cx, const vi_t_mixture *previous, vi_matrix points,
                             size_t split_axis, size_t max_count, size_t *clusters, vi_t_mixture *fitted) {
  VI_SCRATCH(scratch);
  const size_t dimension = points.rows;
  const vi_matrix members = vi_allocate_matrix(&scratch, points.cols, dimension);
  const vi_matrix triangle = vi_allocate_matrix(&scratch, dimension, dimension);
  VI_TRY(vi_check_allocation(cx, &scratch));
  size_t cluster_count = vi_max(previous->count, 1);
  for (size_t k = 0; k < points.cols; k++)
    vi_compute_t_mixture_log_density(previous, vi_get_column(points, k), &clusters[k]);
  if (cluster_count < max_count)
    split_largest_cluster(points, split_axis, cluster_count++, clusters);
  fitted->count = 0;
  double total_size = 0;
  for (size_t cluster = 0; cluster < cluster_count; cluster++) {
    size_t size = 0;
    for (size_t k = 0; k < points.cols; k++) {
      for (size_t j = 0; clusters[k] == cluster && j < dimension; j++)
        VI_AT(members, size, j) = VI_AT(points, j, k);
      size += clusters[k] == cluster;
    }
    bool is_regular = false;
    vi_t_component *component = &fitted->components[fitted->count];
    if (size > 5 * dimension)
      VI_TRY(fit_component(cx, vi_view_rows(members, 0, size), triangle, component, &is_regular));
    component->weight = (double)size;
    total_size += is_regular ? component->weight : 0;
    fitted->count += is_regular;
  }
  for (size_t k = 0; k < fitted->count; k++)
    vi_set_t_weight(&fitted->components[k], fitted->components[k].weight / total_size);
  return VI_OK;
}
