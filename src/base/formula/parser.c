/* A precedence-climbing parser. It lowers each complex operation to real ones as it builds the graph. */
#include "base/formula/graph.h"

#include "base/decimal.h"
#include "base/text.h"
#include <math.h>
#include <string.h>

#define DIGITS "0123456789"
#define NAME_CHARACTERS DIGITS "_.abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

enum { LOWEST_PRECEDENCE = 1, POWER_PRECEDENCE = 6 };

/* A token precedes those that are its prefixes. */
static const struct {
  const char *token, *function;
  int precedence;
} OPERATORS[] = {{"||", "||", 1}, {"&&", "&&", 2}, {"<=", "<=", 3}, {">=", ">=", 3}, {"==", "==", 3},
                 {"!=", "!=", 3}, {"<", "<", 3},   {">", ">", 3},   {"+", "+", 4},   {"-", "-", 4},
                 {"**", "^", 6},  {"*", "*", 5},   {"/", "/", 5},   {"^", "^", 6}};

typedef struct {
  vi_graph *graph;
  const char *cursor;
  vi_name_lookup lookup;
  const void *user;
  const vi_complex_node *arguments; /* in a text of the function table; else nullptr */
} parser;

#define FAIL(graph, ...)                                                                                     \
  ((graph)->status = (graph)->status == VI_OK ? VI_INPUT_ERROR((graph)->cx, __VA_ARGS__) : (graph)->status)

static vi_complex_node parse_expression(parser *state);
static vi_complex_node parse_operations(parser *state, int min_precedence);

static vi_complex_node make_real(vi_node_index node) { return (vi_complex_node){.real = node}; }

static bool accept_token(parser *state, const char *token) {
  state->cursor += strspn(state->cursor, " \t\r\n");
  if (state->graph->status != VI_OK || strncmp(state->cursor, token, strlen(token)) != 0)
    return false;
  state->cursor += strlen(token);
  return true;
}

static void report_unexpected_token(const parser *state, const char *expected) {
  if (*state->cursor == ',')
    FAIL(state->graph, "a comma is in a number or outside a function; write decimals with a point");
  else if (*state->cursor == '=')
    FAIL(state->graph, "'=' is not valid in a formula; '==' compares");
  else if (*state->cursor)
    FAIL(state->graph, "expected %s at '%s'", expected, state->cursor);
  else
    FAIL(state->graph, "expected %s at the end", expected);
}

static const vi_formula_function *find_function(const char *name, size_t length) {
  const vi_formula_function *function;
  for (size_t k = 0; (function = vi_get_formula_function(k)); k++)
    if (*function->name == *name && strncmp(function->name, name, length) == 0 && !function->name[length])
      break;
  return function;
}

static vi_complex_node apply_function(vi_graph *graph, const vi_formula_function *function,
                                      const vi_complex_node arguments[4]) {
  const bool is_real =
      (arguments[0].imaginary | arguments[1].imaginary | arguments[2].imaginary) == VI_ZERO_NODE;
  if (graph->status != VI_OK)
    return (vi_complex_node){};
  if (function->opcode == VI_OP_COMPLEX)
    return (vi_complex_node){.real = arguments[0].real, .imaginary = arguments[1].real};
  if (function->opcode == VI_OP_SELECT && arguments[0].imaginary != VI_ZERO_NODE)
    FAIL(graph, "a condition cannot be complex");
  const vi_formula_node *exponent = &graph->nodes[arguments[1].real];
  if (function->opcode == VI_OP_POWER && exponent->opcode == VI_OP_CONSTANT && !arguments[1].imaginary &&
      (exponent->constant == 2 || exponent->constant == 3))
    return vi_expand_definition(graph, exponent->constant == 2 ? "x*x" : "x*x*x", arguments);
  if (is_real && function->opcode != VI_OP_CONSTANT)
    return make_real(vi_add_operation(
        graph, function, (vi_node_index[]){arguments[0].real, arguments[1].real, arguments[2].real}));
  if (function->definition)
    return vi_expand_definition(graph, function->definition, arguments);
  FAIL(graph, "'%s' does not take a complex argument", function->name);
  return (vi_complex_node){};
}

static vi_complex_node apply_operator(vi_graph *graph, const char *name, vi_complex_node x,
                                      vi_complex_node y) {
  return apply_function(graph, find_function(name, strlen(name)), (vi_complex_node[4]){x, y});
}

/* It is not inlined, so that its buffer stays out of the recursion's frames. */
[[gnu::noinline]] static void report_unknown_function(vi_graph *graph, const char *name, size_t length) {
  char list[600] = "";
  const vi_formula_function *function;
  for (size_t k = 0; (function = vi_get_formula_function(k)); k++)
    if (*function->name >= 'a' && *function->name <= 'z')
      vi_append_formatted(list, sizeof list, "%s%s", *list ? ", " : "", function->name);
  FAIL(graph, "there is no function '%.*s'; a product needs its '*', and the functions are %s", (int)length,
       name, list);
}

static vi_complex_node parse_call(parser *state, const char *name, size_t length) {
  const vi_formula_function *function = find_function(name, length);
  vi_complex_node arguments[4] = {};
  if (!function || (*name == '_' && !state->arguments)) {
    report_unknown_function(state->graph, name, length);
    return arguments[0];
  }
  size_t count = 0;
  do {
    arguments[vi_min(count, function->is_variadic ? 1 : 2)] = parse_expression(state);
    if (count++ > 0 && function->is_variadic)
      arguments[0] = apply_function(state->graph, function, arguments);
  } while (accept_token(state, ","));
  if (!accept_token(state, ")"))
    report_unexpected_token(state, "an operator or a closing parenthesis");
  if (strcmp(function->name, "avg") == 0)
    return apply_operator(state->graph, "/", arguments[0],
                          make_real(vi_add_constant(state->graph, (double)count)));
  if (function->is_variadic)
    return arguments[0];
  if (count != function->arity)
    FAIL(state->graph, "%s takes %zu argument%s, not %zu; write decimals with a point", function->name,
         function->arity, function->arity > 1 ? "s" : "", count);
  return apply_function(state->graph, function, arguments);
}

bool vi_is_formula_constant(const char *name) {
  static const char *const NAMES[] = {"j", "pi", "_pi", "_e"};
  return vi_find_name(NAMES, VI_COUNT(NAMES), name) < VI_COUNT(NAMES);
}

static vi_complex_node add_named_constant(vi_graph *graph, const char *name) {
  if (*name == 'j')
    return (vi_complex_node){.imaginary = vi_add_constant(graph, 1)};
  return make_real(vi_add_constant(graph, strcmp(name, "_e") == 0 ? M_E : M_PI));
}

static vi_complex_node resolve_argument(const parser *state, const char *name) {
  const char *const letters = "xyzfabcd";
  const char *letter = strchr(letters, *name);
  if (!letter)
    return add_named_constant(state->graph, name);
  const size_t index = (size_t)(letter - letters);
  if (index < 4)
    return state->arguments[index];
  const vi_complex_node argument = state->arguments[(index - 4) / 2];
  return make_real(index % 2 ? argument.imaginary : argument.real);
}

/* A column or a parameter hides a constant of the same name. */
[[gnu::noinline]] static vi_complex_node resolve_name(const parser *state, const char *start, size_t length) {
  vi_graph *graph = state->graph;
  const char *name = vi_format_string(graph->pool, "%.*s", (int)length, start);
  graph->status = vi_check_allocation(graph->cx, graph->pool);
  if (graph->status != VI_OK)
    return (vi_complex_node){};
  const bool is_constant = vi_is_formula_constant(name);
  vi_formula_node node = {};
  vi_context silent = {};
  const vi_status status =
      state->lookup(is_constant ? &silent : graph->cx, state->user, name, &node.values, &node.stride);
  if (is_constant && status == VI_ERROR_INPUT)
    return add_named_constant(graph, name);
  graph->status = is_constant && status != VI_OK ? vi_check_allocation(graph->cx, nullptr) : status;
  node.opcode = node.values ? VI_OP_COLUMN : VI_OP_PARAMETER;
  node.is_uniform = !node.values;
  return make_real(vi_add_node(graph, node));
}

static vi_complex_node parse_operand(parser *state) {
  if (accept_token(state, "-"))
    return apply_operator(state->graph, "-", (vi_complex_node){}, parse_operations(state, POWER_PRECEDENCE));
  if (accept_token(state, "+"))
    return parse_operations(state, POWER_PRECEDENCE);
  if (accept_token(state, "(")) {
    const vi_complex_node value = parse_expression(state);
    if (!accept_token(state, ")"))
      report_unexpected_token(state, "an operator or a closing parenthesis");
    return value;
  }
  const char *start = state->cursor;
  const size_t length = strspn(start, NAME_CHARACTERS);
  if (length == 0)
    report_unexpected_token(state, "a number, a name or an opening parenthesis");
  if (state->graph->status != VI_OK)
    return (vi_complex_node){};
  if (strspn(start + (*start == '.'), DIGITS) > 0) {
    double value;
    state->cursor = vi_parse_decimal(start, start + strlen(start), &value);
    return make_real(vi_add_constant(state->graph, value));
  }
  state->cursor += length;
  if (accept_token(state, "("))
    return parse_call(state, start, length);
  return state->arguments ? resolve_argument(state, start) : resolve_name(state, start, length);
}

/* Only powers associate to the right. */
static vi_complex_node parse_operations(parser *state, int min_precedence) {
  vi_complex_node left = parse_operand(state);
  for (;;) {
    const char *start = state->cursor;
    size_t k = 0;
    while (k < VI_COUNT(OPERATORS) && !accept_token(state, OPERATORS[k].token))
      k++;
    if (k == VI_COUNT(OPERATORS) || OPERATORS[k].precedence < min_precedence) {
      state->cursor = start;
      return left;
    }
    const int precedence = OPERATORS[k].precedence;
    const vi_complex_node right = parse_operations(state, precedence + (precedence < POWER_PRECEDENCE));
    left = apply_operator(state->graph, OPERATORS[k].function, left, right);
  }
}

static vi_complex_node parse_expression(parser *state) {
  vi_complex_node arguments[4] = {parse_operations(state, LOWEST_PRECEDENCE)};
  if (!accept_token(state, "?"))
    return arguments[0];
  arguments[1] = parse_expression(state);
  if (!accept_token(state, ":"))
    report_unexpected_token(state, "':'");
  arguments[2] = parse_expression(state);
  return apply_function(state->graph, find_function("?", 1), arguments);
}

vi_complex_node vi_parse_formula(vi_graph *graph, const char *text, vi_name_lookup lookup, const void *user) {
  VI_USE_C_LOCALE();
  parser state = {.graph = graph, .cursor = text, .lookup = lookup, .user = user};
  const vi_complex_node value = parse_expression(&state);
  if (*state.cursor)
    report_unexpected_token(&state, "an operator");
  return value;
}

vi_complex_node vi_expand_definition(vi_graph *graph, const char *text, const vi_complex_node arguments[4]) {
  return parse_expression(&(parser){.graph = graph, .cursor = text, .arguments = arguments});
}
