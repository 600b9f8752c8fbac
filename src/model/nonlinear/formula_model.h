/* Forward models made of formulas, with exact Jacobians, and what the formulas reveal of each unknown. */
#ifndef VI_MODEL_NONLINEAR_FORMULA_MODEL_H
#define VI_MODEL_NONLINEAR_FORMULA_MODEL_H

#include "base/formula.h"
#include "model/nonlinear/nonlinear_model.h"

/* Each takes a character and a separator. */
constexpr size_t VI_MAX_FORMULA_PARAMETERS = VI_MAX_FORMULA_LENGTH / 2 + 1;

/* Maps the parameters, as the user names them, to the unknowns of the fit. A parameter is fixed, or one
 * unknown that all data sets share, or a consecutive unknown for each set. */
typedef struct {
  const char *name;
  double start;
  bool is_fixed, is_shared;
  size_t first_unknown;
} vi_named_parameter;

typedef struct {
  vi_named_parameter *items;
  size_t count, set_count, unknown_count;
} vi_parameter_map;

static inline size_t vi_count_parameter_unknowns(const vi_parameter_map *map,
                                                 const vi_named_parameter *item) {
  if (item->is_fixed)
    return 0;
  return item->is_shared ? 1 : map->set_count;
}

/* Fills the values of all parameters in one data set, from the unknowns x. */
void vi_expand_parameters(const vi_parameter_map *map, size_t set, const double *x, double *parameters);

/* `count` values of a model from `first_output` on: a formula in one set, from row `first_row` of its
 * columns. */
typedef struct {
  const vi_formula *formula;
  size_t set, first_row, count, first_output;
} vi_formula_segment;

typedef struct vi_formula_model vi_formula_model;

typedef struct vi_model_structure {
  const vi_formula_model *model;
  const double *start;                   /* the user's, which stays when a refit has a warm start */
  size_t *linear_unknowns, linear_count; /* K is affine in these together, and they have flat priors */
  bool *is_linear, *has_jump;            /* of each unknown */
  double (*location_range)[2]; /* as vi_widen_location_range gives it; empty if the first is higher */
} vi_model_structure;

/* The segments cover all outputs, and are borrowed with the map. */
vi_status vi_create_formula_forward(vi_context *cx, vi_pool *pool, const vi_parameter_map *map,
                                    const vi_formula_segment *segments, size_t count, vi_forward *forward);

/* Gives such a forward model its Jacobian and its structure. The start and the priors must be set. */
vi_status vi_analyse_formula_forward(vi_context *cx, vi_pool *pool, vi_nonlinear_model *nonlinear);

/* Fills the first column of the column-major `basis` with K(x), and the others with its derivatives in the
 * linear unknowns. */
void vi_evaluate_linear_basis(const vi_model_structure *structure, const double *x, vi_matrix basis);

#endif
