/* The inverse Robin problem for Laplace's equation on the unit square, by finite elements. The unknown is
 * gamma in
 *
 *   du/dn + gamma u = 0
 *
 * on the top edge, in a basis of hat functions. The other three edges have unit flux, and the data are u on
 * them. */
#include "demos/demo.h"

#include "demos/laplace_fem.h"
#include <math.h>

static constexpr size_t CELLS_PER_SIDE = 40;
static constexpr size_t NODES_PER_SIDE = CELLS_PER_SIDE + 1;
static constexpr size_t BASIS_SIZE = 21;
static constexpr size_t DATA_COUNT = 3 * CELLS_PER_SIDE - 1;

typedef struct {
  vi_laplace_response response;
  vi_matrix basis;
  vi_matrix observation; /* the rows of response.fields at the measured nodes */
} robin_model;

static double evaluate_flux(vi_edge, double) { return 1; }

typedef struct {
  double factor[NODES_PER_SIDE * NODES_PER_SIDE];
  double top_values[NODES_PER_SIDE + 1]; /* the last entry, 1, multiplies the flux's column */
} edge_solution;

static bool solve_edge(const robin_model *model, const double *x, edge_solution *edge) {
  double gamma[NODES_PER_SIDE];
  edge->top_values[NODES_PER_SIDE] = 1;
  vi_gemm(1, model->basis, vi_as_column(x, BASIS_SIZE), 0, vi_as_column(gamma, NODES_PER_SIDE));
  return vi_solve_robin_edge(&model->response, gamma,
                             vi_as_matrix(edge->factor, NODES_PER_SIDE, NODES_PER_SIDE), edge->top_values);
}

static int evaluate_point(void *user, const double *x, double *data) {
  const robin_model *model = user;
  edge_solution edge;
  if (!solve_edge(model, x, &edge))
    return VI_FORWARD_FAILED;
  vi_gemm(1, model->observation, vi_as_column(edge.top_values, NODES_PER_SIDE + 1), 0,
          vi_as_column(data, DATA_COUNT));
  return VI_FORWARD_DONE;
}

static int evaluate_jacobian(void *user, const double *x, double *jacobian) {
  const robin_model *model = user;
  edge_solution edge;
  double storage[NODES_PER_SIDE * BASIS_SIZE];
  const vi_matrix derivatives = vi_as_matrix(storage, NODES_PER_SIDE, BASIS_SIZE);
  if (!solve_edge(model, x, &edge))
    return VI_FORWARD_FAILED;
  vi_differentiate_robin_edge(vi_as_matrix(edge.factor, NODES_PER_SIDE, NODES_PER_SIDE), edge.top_values,
                              model->basis, derivatives);
  vi_gemm(1, vi_view_transpose(derivatives),
          vi_view_transpose(vi_view_columns(model->observation, 0, NODES_PER_SIDE)), 0,
          vi_as_matrix(jacobian, BASIS_SIZE, DATA_COUNT));
  return VI_FORWARD_DONE;
}

static int evaluate_batch(void *user, size_t count, const double *x, double *data) {
  return vi_evaluate_each_point(evaluate_point, user, vi_as_matrix(x, BASIS_SIZE, count),
                                vi_as_matrix(data, DATA_COUNT, count));
}

/* The rows run down the left edge, along the bottom, and up the right edge. */
static size_t get_measured_node(size_t row) {
  if (row < CELLS_PER_SIDE)
    return (CELLS_PER_SIDE - 1 - row) * NODES_PER_SIDE;
  if (row < 2 * CELLS_PER_SIDE - 1)
    return row + 1 - CELLS_PER_SIDE;
  return (row + 1 - 2 * CELLS_PER_SIDE) * NODES_PER_SIDE + CELLS_PER_SIDE;
}

static vi_status build_instance(vi_context *cx, vi_pool *pool, const vi_demo *, vi_demo_problem *instance) {
  robin_model *model = VI_NEW(pool, robin_model, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  model->basis = vi_allocate_matrix(pool, NODES_PER_SIDE, BASIS_SIZE);
  model->observation = vi_allocate_matrix(pool, DATA_COUNT, NODES_PER_SIDE + 1);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_solve_laplace_fem(cx, pool, CELLS_PER_SIDE, evaluate_flux, &model->response));
  vi_fill_hat_basis(model->basis);
  for (size_t i = 0; i < DATA_COUNT; i++) {
    vi_copy_matrix(vi_view_rows(model->response.nodal_values, get_measured_node(i), 1),
                   vi_view_rows(model->observation, i, 1));
    instance->t[i] = (double)(i + 1) / CELLS_PER_SIDE;
  }
  for (size_t k = 0; k < BASIS_SIZE; k++) {
    instance->coordinates[k] = (double)k / (BASIS_SIZE - 1);
    instance->truth[k] = 1 + sin(M_PI * instance->coordinates[k]);
    instance->initial_values[k] = 1;
  }
  instance->forward = (vi_forward){.unknown_count = BASIS_SIZE,
                                   .evaluate = evaluate_batch,
                                   .jacobian = evaluate_jacobian,
                                   .user = model,
                                   .thread_safe = true,
                                   .seconds = 1e-5};
  return VI_OK;
}

const vi_demo vi_robin_demo = {.name = "robin",
                               .description = "A Robin coefficient from boundary values; nonlinear",
                               .prior = "diff1",
                               .rows = DATA_COUNT,
                               .cols = BASIS_SIZE,
                               .build = build_instance,
                               .nonlinear = true};
