/* Compiles formulas, differentiates them in reverse mode, and analyses how they depend on a parameter. */
#include "base/formula/graph.h"

#include <math.h>
#include <string.h>

vi_status vi_compile_complex_formula(vi_context *cx, vi_pool *pool, const char *text, vi_name_lookup lookup,
                                     const void *user, vi_formula *parts[2]) {
  VI_SCRATCH(scratch);
  if (strlen(text) > VI_MAX_FORMULA_LENGTH)
    return VI_INPUT_ERROR(cx, "a formula may have at most %d characters", VI_MAX_FORMULA_LENGTH);
  vi_graph graph = vi_create_graph(cx, &scratch);
  const vi_complex_node value = vi_parse_formula(&graph, text, lookup, user);
  VI_TRY(vi_prefix_error(cx, graph.status, "in '%s'", text));
  parts[1] = nullptr;
  if (value.imaginary != VI_ZERO_NODE)
    VI_TRY(vi_extract_formula(&graph, pool, &value.imaginary, 1, &parts[1]));
  return vi_extract_formula(&graph, pool, &value.real, 1, &parts[0]);
}

vi_status vi_compile_formula(vi_context *cx, vi_pool *pool, const char *text, vi_name_lookup lookup,
                             const void *user, vi_formula **compiled) {
  vi_formula *parts[2];
  VI_TRY(vi_compile_complex_formula(cx, pool, text, lookup, user, parts));
  *compiled = parts[0];
  if (parts[1])
    return VI_INPUT_ERROR(cx, "'%s' is complex, because j is the imaginary unit; take real, imag, abs or arg",
                          text);
  return VI_OK;
}

vi_status vi_evaluate_formula_text(vi_context *cx, const char *text, vi_name_lookup lookup, const void *user,
                                   size_t count, double *out) {
  VI_SCRATCH(scratch);
  vi_formula *formula;
  VI_TRY(vi_compile_formula(cx, &scratch, text, lookup, user, &formula));
  vi_evaluate_formula(formula, &(double){}, count, out);
  return VI_OK;
}

static bool is_parameter(const vi_formula_node *node, size_t parameter) {
  return node->opcode == VI_OP_PARAMETER && node->stride == parameter;
}

static void mark_dependent_nodes(const vi_formula *formula, const size_t *parameters, size_t count,
                                 bool *is_dependent) {
  for (size_t index = 0; index < formula->node_count; index++) {
    const vi_formula_node *node = &formula->nodes[index];
    is_dependent[index] = false;
    for (size_t k = 0; k < count; k++)
      is_dependent[index] |= is_parameter(node, parameters[k]);
    for (size_t k = 0; k < 3; k++)
      is_dependent[index] |= is_dependent[node->operands[k]];
  }
}

/* Adds the node's term of the chain rule to the adjoint of each operand. */
static void propagate_adjoint(vi_graph *graph, vi_node_index index, const bool *is_dependent,
                              vi_node_index *adjoints) {
  const vi_formula_node node = graph->nodes[index];
  const vi_complex_node arguments[] = {{node.operands[0]}, {node.operands[1]}, {node.operands[2]}, {index}};
  for (size_t k = 0; k < 3; k++) {
    const vi_node_index operand = node.operands[k];
    if (!is_dependent[operand] || !node.function->partials[k])
      continue;
    const vi_complex_node partial = vi_expand_definition(graph, node.function->partials[k], arguments);
    const vi_complex_node terms[4] = {{adjoints[operand]}, {adjoints[index]}, partial};
    adjoints[operand] = vi_expand_definition(graph, "x+_chain(y,z)", terms).real;
  }
}

vi_status vi_differentiate_formula(vi_context *cx, vi_pool *pool, const vi_formula *formula,
                                   const size_t *parameters, size_t count, vi_formula **derivatives) {
  VI_SCRATCH(scratch);
  const size_t node_count = formula->node_count;
  vi_graph graph = {.cx = cx,
                    .pool = &scratch,
                    .nodes = vi_reserve_capacity(&scratch, nullptr, node_count, sizeof *formula->nodes),
                    .count = node_count};
  bool *is_dependent = VI_NEW(&scratch, bool, node_count);
  vi_node_index *adjoints = VI_NEW(&scratch, vi_node_index, node_count);
  vi_node_index *outputs = VI_NEW(&scratch, vi_node_index, 1 + count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  memcpy(graph.nodes, formula->nodes, node_count * sizeof *formula->nodes);
  mark_dependent_nodes(formula, parameters, count, is_dependent);
  outputs[0] = formula->outputs[0];
  adjoints[outputs[0]] = vi_add_constant(&graph, 1);
  for (size_t index = node_count; index-- > 0 && graph.status == VI_OK;) {
    if (adjoints[index] != VI_ZERO_NODE && formula->nodes[index].function)
      propagate_adjoint(&graph, (vi_node_index)index, is_dependent, adjoints);
    for (size_t k = 0; k < count; k++)
      if (is_parameter(&formula->nodes[index], parameters[k]))
        outputs[1 + k] = adjoints[index];
  }
  return vi_extract_formula(&graph, pool, outputs, 1 + count, derivatives);
}

typedef enum : uint8_t { INDEPENDENT, AFFINE, NONLINEAR } polynomial_degree;

static polynomial_degree combine_degrees(vi_opcode opcode, polynomial_degree x, polynomial_degree y,
                                         polynomial_degree z) {
  const polynomial_degree highest = (polynomial_degree)vi_max(x, vi_max(y, z));
  const bool is_linear = opcode == VI_OP_ADD || opcode == VI_OP_SUBTRACT ||
                         ((opcode == VI_OP_MULTIPLY || opcode == VI_OP_SELECT) && x == INDEPENDENT) ||
                         ((opcode == VI_OP_MULTIPLY || opcode == VI_OP_DIVIDE) && y == INDEPENDENT);
  return is_linear || highest == INDEPENDENT ? highest : NONLINEAR;
}

bool vi_is_formula_affine(const vi_formula *formula, const bool *is_selected) {
  polynomial_degree degrees[VI_MAX_FORMULA_NODES];
  degrees[VI_ZERO_NODE] = INDEPENDENT;
  for (size_t index = 0; index < formula->node_count; index++) {
    const vi_formula_node *node = &formula->nodes[index];
    if (node->opcode == VI_OP_PARAMETER)
      degrees[index] = is_selected[node->stride] ? AFFINE : INDEPENDENT;
    else
      degrees[index] = combine_degrees(node->opcode, degrees[node->operands[0]], degrees[node->operands[1]],
                                       degrees[node->operands[2]]);
  }
  return degrees[formula->outputs[0]] != NONLINEAR;
}

/* True if the node is piecewise constant in its first operand. */
static bool is_step_function(const vi_formula_node *node) {
  return node->function && !node->function->partials[0];
}

bool vi_has_formula_jump(const vi_formula *formula, size_t parameter) {
  bool is_dependent[VI_MAX_FORMULA_NODES];
  mark_dependent_nodes(formula, &parameter, 1, is_dependent);
  for (size_t index = 0; index < formula->node_count; index++)
    if (is_dependent[index] && formula->nodes[index].opcode == VI_OP_CALL &&
        is_step_function(&formula->nodes[index]))
      return true;
  return false;
}

void vi_widen_location_range(const vi_formula *formula, size_t parameter, size_t first, size_t count,
                             double range[2]) {
  for (const vi_formula_node *node = formula->nodes; node < formula->nodes + formula->node_count; node++) {
    const bool is_difference = node->opcode == VI_OP_SUBTRACT || is_step_function(node);
    for (size_t side = 0; side < 2 && (is_difference || node->opcode == VI_OP_ADD); side++) {
      const vi_formula_node *column = &formula->nodes[node->operands[1 - side]];
      if (!is_parameter(&formula->nodes[node->operands[side]], parameter) || column->opcode != VI_OP_COLUMN)
        continue;
      for (size_t i = first; i < first + count; i++) {
        const double location = (is_difference ? 1 : -1) * column->values[i * column->stride];
        range[0] = fmin(range[0], location);
        range[1] = fmax(range[1], location);
      }
    }
  }
}
