#include "model/nonlinear/formula_model.h"

#include <math.h>

/* A formula for each segment, whose outputs are the value and the derivatives in the listed parameters. */
typedef struct {
  size_t *parameters, parameter_count;
  vi_formula **formulas;
} derivative_set;

struct vi_formula_model {
  const vi_parameter_map *map;
  const vi_formula_segment *segments;
  size_t segment_count, row_count;
  derivative_set jacobian, basis;
};

static size_t get_unknown(const vi_named_parameter *item, size_t set) {
  return item->first_unknown + (item->is_shared ? 0 : set);
}

void vi_expand_parameters(const vi_parameter_map *map, size_t set, const double *x, double *parameters) {
  for (size_t k = 0; k < map->count; k++)
    parameters[k] = map->items[k].is_fixed ? map->items[k].start : x[get_unknown(&map->items[k], set)];
}

static int evaluate_values(void *user, size_t count, const double *x, double *values) {
  const vi_formula_model *model = user;
  double parameters[VI_MAX_FORMULA_PARAMETERS];
  for (size_t point = 0; point < count; point++)
    for (size_t k = 0; k < model->segment_count; k++) {
      const vi_formula_segment *segment = &model->segments[k];
      double *output = values + point * model->row_count + segment->first_output;
      vi_expand_parameters(model->map, segment->set, x + point * model->map->unknown_count, parameters);
      vi_evaluate_formula_rows(segment->formula, parameters, segment->first_row, segment->count, &output, 1);
    }
  return VI_FORWARD_DONE;
}

/* The columns of `out` are the unknowns of the listed parameters, in order. `value` may be nullptr. */
static void evaluate_derivatives(const vi_formula_model *model, const derivative_set *derivatives,
                                 const double *x, double *value, vi_matrix out) {
  double parameters[VI_MAX_FORMULA_PARAMETERS];
  double *outputs[1 + VI_MAX_FORMULA_PARAMETERS];
  if (model->map->set_count > 1)
    vi_fill_matrix(out, 0);
  for (size_t k = 0; k < model->segment_count; k++) {
    const vi_formula_segment *segment = &model->segments[k];
    outputs[0] = value ? value + segment->first_output : nullptr;
    for (size_t n = 0, column = 0; n < derivatives->parameter_count; n++) {
      const vi_named_parameter *item = &model->map->items[derivatives->parameters[n]];
      outputs[1 + n] = &VI_AT(out, segment->first_output, column + (item->is_shared ? 0 : segment->set));
      column += vi_count_parameter_unknowns(model->map, item);
    }
    vi_expand_parameters(model->map, segment->set, x, parameters);
    vi_evaluate_formula_rows(derivatives->formulas[k], parameters, segment->first_row, segment->count,
                             outputs, out.row_stride);
  }
}

static int evaluate_jacobian(void *user, const double *x, double *jacobian) {
  const vi_formula_model *model = user;
  const vi_matrix transposed = vi_as_matrix(jacobian, model->map->unknown_count, model->row_count);
  evaluate_derivatives(model, &model->jacobian, x, nullptr, vi_view_transpose(transposed));
  return VI_FORWARD_DONE;
}

void vi_evaluate_linear_basis(const vi_model_structure *structure, const double *x, vi_matrix basis) {
  evaluate_derivatives(structure->model, &structure->model->basis, x, basis.values,
                       vi_view_columns(basis, 1, basis.cols - 1));
}

vi_status vi_create_formula_forward(vi_context *cx, vi_pool *pool, const vi_parameter_map *map,
                                    const vi_formula_segment *segments, size_t count, vi_forward *forward) {
  vi_formula_model *model = VI_NEW(pool, vi_formula_model, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  if (map->count > VI_MAX_FORMULA_PARAMETERS)
    return VI_INPUT_ERROR(cx, "a formula takes at most %zu parameters", VI_MAX_FORMULA_PARAMETERS);
  *model = (vi_formula_model){.map = map, .segments = segments, .segment_count = count};
  *forward = (vi_forward){
      .unknown_count = map->unknown_count, .evaluate = evaluate_values, .user = model, .thread_safe = true};
  for (size_t k = 0; k < count; k++) {
    model->row_count += segments[k].count;
    forward->seconds += 1e-7 + (double)segments[k].count * vi_estimate_formula_seconds(segments[k].formula);
  }
  return VI_OK;
}

/* Consecutive segments with the same formula share its derivatives. */
static vi_status differentiate_segments(vi_context *cx, vi_pool *pool, const vi_formula_model *model,
                                        const bool *is_selected, derivative_set *derivatives) {
  *derivatives = (derivative_set){.parameters = VI_NEW(pool, size_t, model->map->count),
                                  .formulas = VI_NEW(pool, vi_formula *, model->segment_count)};
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t k = 0; k < model->map->count; k++)
    if (is_selected[k])
      derivatives->parameters[derivatives->parameter_count++] = k;
  for (size_t k = 0; k < model->segment_count; k++)
    if (k > 0 && model->segments[k].formula == model->segments[k - 1].formula)
      derivatives->formulas[k] = derivatives->formulas[k - 1];
    else
      VI_TRY(vi_differentiate_formula(cx, pool, model->segments[k].formula, derivatives->parameters,
                                      derivatives->parameter_count, &derivatives->formulas[k]));
  return VI_OK;
}

/* A greedy choice, in the order of the parameters. */
static void select_linear_parameters(const vi_formula_model *model, const vi_parameter_prior *priors,
                                     bool *is_linear) {
  for (size_t k = 0; k < model->map->count; k++) {
    const vi_named_parameter *item = &model->map->items[k];
    is_linear[k] = !item->is_fixed && !(priors && priors[item->first_unknown].family != VI_FLAT);
    for (size_t n = 0; is_linear[k] && n < model->segment_count; n++)
      is_linear[k] = vi_is_formula_affine(model->segments[n].formula, is_linear);
  }
}

static void describe_parameter(const vi_formula_model *model, size_t parameter, bool is_linear,
                               vi_model_structure *structure) {
  const vi_named_parameter *item = &model->map->items[parameter];
  for (size_t k = 0; k < vi_count_parameter_unknowns(model->map, item); k++) {
    const size_t j = item->first_unknown + k;
    structure->is_linear[j] = is_linear;
    if (is_linear)
      structure->linear_unknowns[structure->linear_count++] = j;
    structure->location_range[j][0] = INFINITY;
    structure->location_range[j][1] = -INFINITY;
  }
  for (size_t k = 0; !item->is_fixed && k < model->segment_count; k++) {
    const vi_formula_segment *segment = &model->segments[k];
    const size_t j = get_unknown(item, segment->set);
    structure->has_jump[j] |= vi_has_formula_jump(segment->formula, parameter);
    vi_widen_location_range(segment->formula, parameter, segment->first_row, segment->count,
                            structure->location_range[j]);
  }
}

vi_status vi_analyse_formula_forward(vi_context *cx, vi_pool *pool, vi_nonlinear_model *nonlinear) {
  vi_forward *forward = &nonlinear->forward;
  vi_formula_model *model = forward->user;
  const size_t size = forward->unknown_count;
  bool is_free[VI_MAX_FORMULA_PARAMETERS] = {}, is_linear[VI_MAX_FORMULA_PARAMETERS] = {};
  vi_model_structure *result = VI_NEW(pool, vi_model_structure, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *result = (vi_model_structure){.model = model,
                                 .start = nonlinear->start,
                                 .linear_unknowns = VI_NEW(pool, size_t, size),
                                 .is_linear = VI_NEW(pool, bool, size),
                                 .has_jump = VI_NEW(pool, bool, size),
                                 .location_range = vi_allocate(pool, size, sizeof *result->location_range)};
  VI_TRY(vi_check_allocation(cx, pool));
  select_linear_parameters(model, nonlinear->priors, is_linear);
  for (size_t k = 0; k < model->map->count; k++) {
    is_free[k] = !model->map->items[k].is_fixed;
    describe_parameter(model, k, is_linear[k], result);
  }
  forward->jacobian = evaluate_jacobian;
  nonlinear->structure = result;
  VI_TRY(differentiate_segments(cx, pool, model, is_free, &model->jacobian));
  return differentiate_segments(cx, pool, model, is_linear, &model->basis);
}
