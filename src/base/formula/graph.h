/* A formula as a directed acyclic graph of real operations, in topological order. */
#ifndef VI_BASE_FORMULA_GRAPH_H
#define VI_BASE_FORMULA_GRAPH_H

#include "base/formula.h"

/* The evaluator keeps a block of rows for each node in a stack buffer of this many values. */
constexpr size_t VI_MAX_FORMULA_NODES = 16384;

typedef enum : uint8_t {
  VI_OP_CONSTANT,
  VI_OP_PARAMETER,
  VI_OP_COLUMN,
  VI_OP_ADD,
  VI_OP_SUBTRACT,
  VI_OP_MULTIPLY,
  VI_OP_DIVIDE,
  VI_OP_POWER,
  VI_OP_CHAIN, /* a product in which zero times anything is zero, for the chain rule */
  VI_OP_SELECT,
  VI_OP_EXP,
  VI_OP_LOG,
  VI_OP_SIN,
  VI_OP_COS,
  VI_OP_SQRT,
  VI_OP_CALL,
  VI_OP_COMPLEX /* joins two parts; it creates no node */
} vi_opcode;

/* A function or an operator. Its texts are formulas in the arguments x, y and z, the result f, and the real
 * and imaginary parts a and b of x, and c and d of y. */
typedef struct {
  const char *name;
  size_t arity;
  vi_opcode opcode;        /* VI_OP_CONSTANT if `definition` always applies */
  const char *partials[3]; /* nullptr for a derivative that is zero almost everywhere */
  const char *definition;  /* for complex arguments; or nullptr */
  double (*unary)(double);
  double (*binary)(double, double);
  bool is_variadic; /* further arguments are folded from the left */
} vi_formula_function;

/* Returns nullptr past the last. Names that start with an underscore are for the table's own texts. */
const vi_formula_function *vi_get_formula_function(size_t index);

typedef uint32_t vi_node_index;

/* Node 0 of each graph is a structural zero: unlike a literal 0, it removes the products that contain it. */
constexpr vi_node_index VI_ZERO_NODE = 0;

typedef struct {
  vi_opcode opcode;
  bool is_uniform; /* it has the same value in all rows */
  vi_node_index operands[3];
  const vi_formula_function *function;
  double constant;
  const double *values;
  size_t stride; /* of a column; or a parameter's index */
} vi_formula_node;

struct vi_formula {
  vi_formula_node *nodes;
  size_t node_count;
  vi_node_index *outputs;
  size_t output_count;
};

/* After the first error, `status` holds it and each function returns the zero node. */
typedef struct {
  vi_context *cx;
  vi_pool *pool;
  vi_status status;
  vi_formula_node *nodes;
  size_t count;
} vi_graph;

typedef struct {
  vi_node_index real, imaginary;
} vi_complex_node;

vi_graph vi_create_graph(vi_context *cx, vi_pool *pool);

/* Returns an equal node if the graph has one. */
vi_node_index vi_add_node(vi_graph *graph, vi_formula_node node);
vi_node_index vi_add_constant(vi_graph *graph, double value);

/* Applies a function whose opcode creates a node, with constant folding. */
vi_node_index vi_add_operation(vi_graph *graph, const vi_formula_function *function,
                               const vi_node_index operands[3]);

/* Copies the nodes on which the outputs depend into a formula. */
vi_status vi_extract_formula(const vi_graph *graph, vi_pool *pool, const vi_node_index *outputs, size_t count,
                             vi_formula **formula);

/* Computes `count` values of an operation. */
void vi_run_operation(const vi_formula_node *node, const double *x, const double *y, const double *z,
                      size_t count, double *out);

vi_complex_node vi_parse_formula(vi_graph *graph, const char *text, vi_name_lookup lookup, const void *user);

/* Parses a text of the function table. `arguments` holds x, y, z and f. */
vi_complex_node vi_expand_definition(vi_graph *graph, const char *text, const vi_complex_node arguments[4]);

#endif
