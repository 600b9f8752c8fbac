#include "model/hyperparameters.h"

#include "stats/distributions.h"
#include <math.h>

/* The pooled logarithms are normal about a common mean, which has a flat prior. Their variance has a scaled
 * inverse chi-squared prior with these degrees of freedom and this scale, so the data can overrule the
 * pooling. */
static constexpr double POOLING_DOF = 4;
static constexpr double POOLING_SCALE = 1;

static double return_argument(double value) { return value; }

const vi_bijection vi_log_bijection = {log, exp};
const vi_bijection vi_asinh_bijection = {asinh, sinh};
const vi_bijection vi_atanh_bijection = {atanh, tanh};
const vi_bijection vi_identity_bijection = {return_argument, return_argument};

void vi_add_hyperparameter(vi_hyperparameter_list *list, vi_hyperparameter parameter) {
  if (isnan(parameter.fixed))
    list->free[list->free_count++] = (uint8_t)list->count;
  list->items[list->count++] = parameter;
}

size_t vi_find_coordinate(const vi_hyperparameter_list *list, size_t slot) {
  size_t coordinate = 0;
  while (coordinate < list->free_count && vi_get_free(list, coordinate)->slot != slot)
    coordinate++;
  return coordinate;
}

size_t vi_count_free(const vi_hyperparameter_list *list, vi_effect effect) {
  size_t count = 0;
  for (size_t k = 0; k < list->free_count; k++)
    count += vi_get_free(list, k)->effect == effect;
  return count;
}

void vi_decode_theta(const vi_hyperparameter_list *list, const vi_theta *theta,
                     vi_hyperparameter_values *values) {
  const double *coordinate = theta->at;
  for (const vi_hyperparameter *item = list->items; item < list->items + list->count; item++) {
    double value = item->fixed;
    if (isnan(value))
      value = item->offset + item->scale * item->bijection->from_unconstrained(*coordinate++);
    vi_write_slot(values, item->slot, value);
  }
}

vi_theta vi_encode_theta(const vi_hyperparameter_list *list, const vi_hyperparameter_values *values) {
  vi_theta theta = {};
  for (size_t k = 0; k < list->free_count; k++) {
    const vi_hyperparameter *item = vi_get_free(list, k);
    theta.at[k] =
        item->bijection->to_unconstrained((vi_read_slot(values, item->slot) - item->offset) / item->scale);
    if (item->min_start != 0 || item->max_start != 0)
      theta.at[k] = fmin(fmax(theta.at[k], item->min_start), item->max_start);
  }
  return theta;
}

vi_theta vi_convert_theta(const vi_hyperparameter_list *from, const vi_theta *theta,
                          const vi_hyperparameter_list *to) {
  vi_theta converted = {};
  for (size_t k = 0; k < to->free_count; k++) {
    const size_t source = vi_find_coordinate(from, vi_get_free(to, k)->slot);
    if (source < from->free_count)
      converted.at[k] = theta->at[source];
  }
  return converted;
}

/* With the mean and the variance integrated out, the contrasts have a multivariate t distribution. Each ratio
 * r also has the factor r^2 / (1 + r^2), which makes a small variance uniform and not log-uniform: a scale
 * that the data only bound from above then stays near that bound. */
static double compute_pooled_log_prior(const vi_hyperparameter_list *list,
                                       const vi_hyperparameter_values *values) {
  double count = 0, sum = 0, squares = 0, log_factor = 0;
  for (size_t k = 0; k < list->free_count; k++) {
    const vi_hyperparameter *item = vi_get_free(list, k);
    if (item->pooling_unit == 0)
      continue;
    const double log_ratio = log(vi_read_slot(values, item->slot) / item->pooling_unit);
    log_factor -= log1p(exp(-2 * log_ratio));
    count++;
    sum += log_ratio;
    squares += log_ratio * log_ratio;
  }
  if (count < 2)
    return 0;
  const double prior_squares = POOLING_DOF * POOLING_SCALE * POOLING_SCALE;
  const double shape = (POOLING_DOF + count - 1) / 2;
  const double log_normaliser = vi_log_gamma(shape) - vi_log_gamma(POOLING_DOF / 2) -
                                ((count - 1) * log(M_PI * prior_squares) + log(count)) / 2;
  return log_normaliser + log_factor - shape * log1p((squares - sum * sum / count) / prior_squares);
}

double vi_compute_log_hyperprior(const vi_hyperparameter_list *list, const vi_hyperparameter_values *values) {
  double sum = compute_pooled_log_prior(list, values);
  for (size_t k = 0; k < list->free_count; k++) {
    const vi_hyperparameter *item = vi_get_free(list, k);
    if (item->compute_log_prior)
      sum += item->compute_log_prior(item, vi_read_slot(values, item->slot));
  }
  return sum;
}
