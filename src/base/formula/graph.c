/* Builds the graph, with common subexpression elimination and constant folding. */
#include "base/formula/graph.h"

#include <math.h>
#include <string.h>

static bool are_nodes_equal(const vi_formula_node *a, const vi_formula_node *b) {
  return a->opcode == b->opcode && a->function == b->function && a->constant == b->constant &&
         a->values == b->values && a->stride == b->stride &&
         memcmp(a->operands, b->operands, sizeof a->operands) == 0;
}

vi_node_index vi_add_node(vi_graph *graph, vi_formula_node node) {
  for (vi_node_index k = VI_ZERO_NODE + 1; graph->status == VI_OK && k < graph->count; k++)
    if (are_nodes_equal(&graph->nodes[k], &node))
      return k;
  if (graph->status == VI_OK && graph->count == VI_MAX_FORMULA_NODES)
    graph->status = VI_INPUT_ERROR(graph->cx, "the formula and its derivatives need more than %zu operations",
                                   VI_MAX_FORMULA_NODES);
  if (graph->status != VI_OK)
    return VI_ZERO_NODE;
  graph->nodes = vi_reserve_capacity(graph->pool, graph->nodes, graph->count + 1, sizeof node);
  graph->status = vi_check_allocation(graph->cx, graph->pool);
  if (graph->status != VI_OK)
    return VI_ZERO_NODE;
  graph->nodes[graph->count] = node;
  return (vi_node_index)graph->count++;
}

vi_node_index vi_add_constant(vi_graph *graph, double value) {
  return vi_add_node(graph, (vi_formula_node){.is_uniform = true, .constant = value});
}

vi_graph vi_create_graph(vi_context *cx, vi_pool *pool) {
  vi_graph graph = {.cx = cx, .pool = pool};
  vi_add_constant(&graph, 0);
  return graph;
}

static bool is_constant(const vi_graph *graph, vi_node_index index, double value) {
  return graph->nodes[index].opcode == VI_OP_CONSTANT && graph->nodes[index].constant == value;
}

/* Returns true if an identity such as x * 1 = x gives the result. */
static bool apply_identity(const vi_graph *graph, vi_opcode opcode, vi_node_index x, vi_node_index y,
                           vi_node_index *result) {
  const bool is_product = opcode == VI_OP_MULTIPLY || opcode == VI_OP_CHAIN;
  const bool is_sum = opcode == VI_OP_ADD || opcode == VI_OP_SUBTRACT;
  const bool keeps_x = ((is_product || opcode == VI_OP_DIVIDE) && x == VI_ZERO_NODE) ||
                       ((is_product || opcode == VI_OP_POWER) && is_constant(graph, y, 1)) ||
                       (is_sum && y == VI_ZERO_NODE);
  const bool keeps_y = (is_product && (y == VI_ZERO_NODE || is_constant(graph, x, 1))) ||
                       (opcode == VI_OP_ADD && x == VI_ZERO_NODE);
  *result = keeps_x ? x : y;
  return keeps_x || keeps_y;
}

vi_node_index vi_add_operation(vi_graph *graph, const vi_formula_function *function,
                               const vi_node_index operands[3]) {
  vi_node_index result = VI_ZERO_NODE;
  if (graph->status != VI_OK || apply_identity(graph, function->opcode, operands[0], operands[1], &result))
    return result;
  vi_formula_node node = {.opcode = function->opcode, .is_uniform = true, .function = function};
  bool is_foldable = true;
  double constants[3];
  for (size_t k = 0; k < 3; k++) {
    const vi_formula_node *operand = &graph->nodes[operands[k]];
    node.operands[k] = operands[k];
    node.is_uniform = node.is_uniform && operand->is_uniform;
    is_foldable = is_foldable && operand->opcode == VI_OP_CONSTANT;
    constants[k] = operand->constant;
  }
  if (!is_foldable)
    return vi_add_node(graph, node);
  double value;
  vi_run_operation(&node, &constants[0], &constants[1], &constants[2], 1, &value);
  return vi_add_constant(graph, value);
}

vi_status vi_extract_formula(const vi_graph *graph, vi_pool *pool, const vi_node_index *outputs, size_t count,
                             vi_formula **formula) {
  VI_SCRATCH(scratch);
  VI_TRY(graph->status);
  bool *is_needed = VI_NEW(&scratch, bool, graph->count);
  vi_node_index *new_index = VI_NEW(&scratch, vi_node_index, graph->count);
  VI_TRY(vi_check_allocation(graph->cx, &scratch));
  is_needed[VI_ZERO_NODE] = true;
  for (size_t k = 0; k < count; k++)
    is_needed[outputs[k]] = true;
  size_t node_count = 0;
  for (size_t index = graph->count; index-- > 0;) {
    node_count += is_needed[index];
    for (size_t k = 0; is_needed[index] && k < 3; k++)
      is_needed[graph->nodes[index].operands[k]] = true;
  }
  vi_formula extracted = {.nodes = VI_NEW(pool, vi_formula_node, node_count),
                          .outputs = VI_NEW(pool, vi_node_index, count),
                          .output_count = count};
  *formula = VI_NEW(pool, vi_formula, 1);
  VI_TRY(vi_check_allocation(graph->cx, pool));
  for (size_t index = 0; index < graph->count; index++) {
    if (!is_needed[index])
      continue;
    vi_formula_node node = graph->nodes[index];
    for (size_t k = 0; k < 3; k++)
      node.operands[k] = new_index[node.operands[k]];
    new_index[index] = (vi_node_index)extracted.node_count;
    extracted.nodes[extracted.node_count++] = node;
  }
  for (size_t k = 0; k < count; k++)
    extracted.outputs[k] = new_index[outputs[k]];
  **formula = extracted;
  return VI_OK;
}
