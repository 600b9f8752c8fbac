/* The hyperparameters, as a list to which the prior and the likelihood add their own. Theta is the vector of
 * the free ones, each mapped onto the real line. */
#ifndef VI_MODEL_HYPERPARAMETERS_H
#define VI_MODEL_HYPERPARAMETERS_H

#include "base/settings.h"
#include <stdint.h>

constexpr int VI_MAX_GROUPS = 32;
constexpr int VI_MAX_HYPERPARAMETERS = VI_MAX_GROUPS + VI_MAX_PENALTIES + 4;

typedef struct {
  double at[VI_MAX_HYPERPARAMETERS];
} vi_theta;

/* The values. A hyperparameter names its field by an offset, its slot. */
typedef struct {
  double lambda, eta;
  double weights[VI_MAX_PENALTIES]; /* of several penalties, whose lambda is a typical value */
  double nu, alpha;                 /* the likelihood's tail index and skewness */
  double rho, trend;
  double sigma[VI_MAX_GROUPS], typical_sigma; /* the second is the groups' geometric mean */
} vi_hyperparameter_values;

#define VI_SLOT(field) offsetof(vi_hyperparameter_values, field)

static inline double vi_read_slot(const vi_hyperparameter_values *values, size_t slot) {
  return *(const double *)((const char *)values + slot);
}

static inline void vi_write_slot(vi_hyperparameter_values *values, size_t slot, double value) {
  *(double *)((char *)values + slot) = value;
}

/* What a change of the hyperparameter acts on. */
typedef enum { VI_PRIOR_WEIGHT, VI_NOISE_SHAPE, VI_NOISE_WHITENING, VI_NOISE_SCALE } vi_effect;

typedef struct {
  double (*to_unconstrained)(double);
  double (*from_unconstrained)(double);
} vi_bijection;

extern const vi_bijection vi_log_bijection, vi_asinh_bijection, vi_atanh_bijection, vi_identity_bijection;

typedef struct vi_hyperparameter vi_hyperparameter;

/* value = offset + scale * from_unconstrained(theta). */
struct vi_hyperparameter {
  const char *name;
  vi_effect effect;
  size_t slot;
  double fixed; /* NaN if it is free */
  const vi_bijection *bijection;
  double offset, scale;
  double low, high;            /* the limits of theta */
  double min_start, max_start; /* the limits of a starting value of theta, unless both are 0 */
  /* The log prior density of theta at a value; nullptr if it is flat. */
  double (*compute_log_prior)(const vi_hyperparameter *parameter, double value);
  double prior[3]; /* its constants */
  /* If positive, value / pooling_unit shares a hierarchical prior with the other such items. */
  double pooling_unit;
};

typedef struct {
  vi_hyperparameter items[VI_MAX_HYPERPARAMETERS];
  size_t count;
  uint8_t free[VI_MAX_HYPERPARAMETERS]; /* the item behind each coordinate of theta */
  size_t free_count;
} vi_hyperparameter_list;

void vi_add_hyperparameter(vi_hyperparameter_list *list, vi_hyperparameter parameter);

static inline const vi_hyperparameter *vi_get_free(const vi_hyperparameter_list *list, size_t coordinate) {
  return &list->items[list->free[coordinate]];
}

/* The coordinate of theta that fills a slot; `free_count` if there is none. */
size_t vi_find_coordinate(const vi_hyperparameter_list *list, size_t slot);

static inline bool vi_is_free(const vi_hyperparameter_list *list, size_t slot) {
  return vi_find_coordinate(list, slot) < list->free_count;
}

/* The number of free hyperparameters with an effect. The prior's weights come first in theta. */
size_t vi_count_free(const vi_hyperparameter_list *list, vi_effect effect);

/* Fills the slots of all items; and the inverse, for the free ones. */
void vi_decode_theta(const vi_hyperparameter_list *list, const vi_theta *theta,
                     vi_hyperparameter_values *values);
vi_theta vi_encode_theta(const vi_hyperparameter_list *list, const vi_hyperparameter_values *values);

/* The same coordinates in another list's order. One that `from` lacks is 0. */
vi_theta vi_convert_theta(const vi_hyperparameter_list *from, const vi_theta *theta,
                          const vi_hyperparameter_list *to);

double vi_compute_log_hyperprior(const vi_hyperparameter_list *list, const vi_hyperparameter_values *values);

#endif
