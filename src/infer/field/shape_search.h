/* The posterior of a Matern prior's shape and of the power of its cell weights, as a few weighted members. */
#ifndef VI_INFER_FIELD_SHAPE_SEARCH_H
#define VI_INFER_FIELD_SHAPE_SEARCH_H

#include "infer/field/shape_evidence.h"

constexpr size_t VI_MAX_FIELD_MEMBERS = 32;

typedef struct {
  const vi_grid *grid;
  bool is_isotropic;
  size_t max_order;
  double order_penalty;       /* the log prior odds of an order against the next higher one */
  const double *cell_weights; /* or nullptr */
  bool infers_power;          /* of the cell weights; otherwise it is 1 */
  bool is_one_sided;          /* most unknowns have a bound at their prior mean */
  double sigma;               /* NaN if it is free */
  size_t member_count;        /* a target, which is raised so that each probable power has a member */
} vi_shape_request;

typedef struct {
  vi_matern_shape shape;
  const double *cell_weights; /* or nullptr */
  double power;               /* of the request's cell weights; NaN if these are focused */
  double weight;
  double log_evidence; /* of the sketch */
} vi_field_member;

typedef struct {
  vi_field_member items[VI_MAX_FIELD_MEMBERS]; /* the first has the largest weight */
  size_t count;
  double log_length_sds[VI_MAX_AXES]; /* of the posterior, within one member */
} vi_field_members;

/* `pool` owns the members' cell weights. */
vi_status vi_search_field_shapes(vi_context *cx, vi_pool *pool, const vi_shape_request *request,
                                 vi_field_sketch sketch, vi_field_members *members);

#endif
