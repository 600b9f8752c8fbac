/* Evaluates a graph one operation at a time on a block of rows, so that each inner loop is vectorised. */
#include "base/formula/graph.h"

#include "base/vector_math.h"

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
__attribute__((simd("notinbranch"))) double pow(double, double);
#endif

static constexpr size_t MAX_BLOCK_SIZE = 128;

#define FOR_EACH_ROW(expression)                                                                             \
  _Pragma("omp simd") for (size_t i = 0; i < count; i++) out[i] = (expression);                              \
  break

VI_INLINE void run_operation(const vi_formula_node *node, const double *x, const double *y, const double *z,
                             size_t count, double *out) {
  /* NOLINTBEGIN(bugprone-branch-clone): the check does not compare the bodies of OpenMP loops */
  switch (node->opcode) {
  case VI_OP_ADD:
    FOR_EACH_ROW(x[i] + y[i]);
  case VI_OP_SUBTRACT:
    FOR_EACH_ROW(x[i] - y[i]);
  case VI_OP_MULTIPLY:
    FOR_EACH_ROW(x[i] * y[i]);
  case VI_OP_DIVIDE:
    FOR_EACH_ROW(x[i] / y[i]);
  case VI_OP_POWER:
    FOR_EACH_ROW(pow(x[i], y[i]));
  case VI_OP_CHAIN:
    FOR_EACH_ROW((y[i] == 0 ? 0 : x[i]) * (x[i] == 0 ? 0 : y[i]));
  case VI_OP_SELECT:
    FOR_EACH_ROW(x[i] != 0 ? y[i] : z[i]);
  case VI_OP_EXP:
    FOR_EACH_ROW(exp(x[i]));
  case VI_OP_LOG:
    FOR_EACH_ROW(log(x[i]));
  case VI_OP_SIN:
    FOR_EACH_ROW(sin(x[i]));
  case VI_OP_COS:
    FOR_EACH_ROW(cos(x[i]));
  case VI_OP_SQRT:
    FOR_EACH_ROW(sqrt(x[i]));
  default:
    for (size_t i = 0; i < count; i++)
      out[i] = node->function->unary ? node->function->unary(x[i]) : node->function->binary(x[i], y[i]);
  }
  /* NOLINTEND(bugprone-branch-clone) */
}

void vi_run_operation(const vi_formula_node *node, const double *x, const double *y, const double *z,
                      size_t count, double *out) {
  run_operation(node, x, y, z, count, out);
}

/* Node k has its values at registers + k * block_size. */
typedef struct {
  const vi_formula *formula;
  const double *parameters;
  double *registers;
  size_t block_size;
} evaluation;

VI_INLINE void run_node(const evaluation *state, size_t index, size_t count) {
  const vi_formula_node *node = &state->formula->nodes[index];
  const size_t size = state->block_size;
  run_operation(node, state->registers + node->operands[0] * size,
                state->registers + node->operands[1] * size, state->registers + node->operands[2] * size,
                count, state->registers + index * size);
}

VI_VECTORISED static void evaluate_uniform_nodes(const evaluation *state) {
  for (size_t index = 0; index < state->formula->node_count; index++) {
    const vi_formula_node *node = &state->formula->nodes[index];
    double *out = state->registers + index * state->block_size;
    if (!node->is_uniform)
      continue;
    if (node->function)
      run_node(state, index, 1);
    else
      *out = node->opcode == VI_OP_PARAMETER ? state->parameters[node->stride] : node->constant;
    const double value = *out;
#pragma omp simd
    for (size_t i = 0; i < state->block_size; i++)
      out[i] = value;
  }
}

VI_VECTORISED static void evaluate_block(const evaluation *state, size_t first, size_t count) {
  for (size_t index = 0; index < state->formula->node_count; index++) {
    const vi_formula_node *node = &state->formula->nodes[index];
    double *out = state->registers + index * state->block_size;
    for (size_t i = 0; node->opcode == VI_OP_COLUMN && i < count; i++)
      out[i] = node->values[(first + i) * node->stride];
    if (node->function && !node->is_uniform)
      run_node(state, index, count);
  }
}

/* Output k starts at outputs[k], or without that array at contiguous + k * count. */
static void evaluate_outputs(const vi_formula *formula, const double *parameters, size_t first, size_t count,
                             double *const *outputs, size_t stride, double *contiguous) {
  double registers[VI_MAX_FORMULA_NODES];
  const size_t max_block_size = vi_min(VI_MAX_FORMULA_NODES / formula->node_count, MAX_BLOCK_SIZE);
  const evaluation state = {.formula = formula,
                            .parameters = parameters,
                            .registers = registers,
                            .block_size = vi_min(vi_max(count, 1), max_block_size)};
  evaluate_uniform_nodes(&state);
  for (size_t offset = 0; offset < count; offset += state.block_size) {
    const size_t row_count = vi_min(state.block_size, count - offset);
    evaluate_block(&state, first + offset, row_count);
    for (size_t k = 0; k < formula->output_count; k++) {
      const double *source = registers + formula->outputs[k] * state.block_size;
      double *destination = outputs ? outputs[k] : nullptr;
      if (contiguous)
        destination = contiguous + k * count;
      for (size_t i = 0; destination && i < row_count; i++)
        destination[(offset + i) * stride] = source[i];
    }
  }
}

void vi_evaluate_formula_rows(const vi_formula *formula, const double *parameters, size_t first, size_t count,
                              double *const *outputs, size_t stride) {
  evaluate_outputs(formula, parameters, first, count, outputs, stride, nullptr);
}

void vi_evaluate_formula(const vi_formula *formula, const double *parameters, size_t count, double *out) {
  evaluate_outputs(formula, parameters, 0, count, nullptr, 1, out);
}

double vi_estimate_formula_seconds(const vi_formula *formula) {
  double seconds = 2e-9;
  for (const vi_formula_node *node = formula->nodes; node < formula->nodes + formula->node_count; node++) {
    if (node->is_uniform)
      continue;
    const bool is_transcendental = node->opcode == VI_OP_POWER || node->opcode >= VI_OP_EXP;
    if (node->opcode == VI_OP_CALL)
      seconds += node->function->partials[0] ? 4e-8 : 3e-9;
    else
      seconds += is_transcendental ? 4e-9 : 5e-10;
  }
  return seconds;
}
