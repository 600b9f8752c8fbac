/* Seven classical integral equations of the first kind, d(t) = integral of k(t, x) f(x) dx, each discretised
 * by the midpoint rule. */
#include "demos/demo.h"

#include "base/simd.h"
#include <math.h>

typedef struct {
  double t_range[2], x_range[2];
  double (*kernel)(double t, double x);
  double (*solution)(double x);
} integral_equation;

static double get_midpoint(const double *range, size_t index, size_t count) {
  return range[0] + (range[1] - range[0]) * ((double)index + 0.5) / (double)count;
}

static vi_status build_instance(vi_context *, vi_pool *, const vi_demo *demo, vi_demo_problem *instance) {
  const integral_equation *equation = demo->user_data;
  const vi_matrix matrix = instance->matrix;
  const double cell_width = (equation->x_range[1] - equation->x_range[0]) / (double)matrix.cols;
  for (size_t i = 0; i < matrix.rows; i++)
    instance->t[i] = get_midpoint(equation->t_range, i, matrix.rows);
#pragma omp parallel for if (matrix.rows * matrix.cols > VI_MIN_PARALLEL_WORK)
  for (size_t j = 0; j < matrix.cols; j++) {
    const double x = get_midpoint(equation->x_range, j, matrix.cols);
    instance->coordinates[j] = x;
    instance->truth[j] = equation->solution(x);
    for (size_t i = 0; i < matrix.rows; i++)
      VI_AT(matrix, i, j) = cell_width * equation->kernel(instance->t[i], x);
  }
  return VI_OK;
}

static double evaluate_shaw_kernel(double t, double x) {
  const double u = M_PI * (sin(t) + sin(x));
  const double sinc = u == 0 ? 1 : sin(u) / u;
  return vi_square((cos(t) + cos(x)) * sinc);
}

static double evaluate_shaw_solution(double x) {
  return 2 * exp(-6 * vi_square(x - 0.8)) + exp(-2 * vi_square(x + 0.5));
}

static double evaluate_raised_cosine(double x) { return fabs(x) < 3 ? 1 + cos(M_PI * x / 3) : 0; }

static double evaluate_phillips_kernel(double t, double x) { return evaluate_raised_cosine(t - x); }

static double evaluate_gravity_kernel(double t, double x) {
  const double depth = 0.25;
  const double squared_distance = depth * depth + vi_square(t - x);
  return depth / (squared_distance * sqrt(squared_distance));
}

static double evaluate_gravity_solution(double x) { return sin(M_PI * x) + sin(2 * M_PI * x) / 2; }

/* Below the cutoff the kernel is under 1e-50. */
static double evaluate_heat_kernel(double t, double x) {
  const double lag = t - x;
  return lag > 0.002 ? exp(-1 / (4 * lag)) / (2 * lag * sqrt(M_PI * lag)) : 0;
}

static double evaluate_heat_solution(double x) {
  const double s = 20 * x;
  if (s < 2)
    return 0.1875 * s * s;
  if (s < 3)
    return 0.75 + (s - 2) * (3 - s);
  return s < 10 ? 0.75 * exp(6 - 2 * s) : 0;
}

/* The Green's function of the second derivative, with zero boundary values. */
static double evaluate_deriv2_kernel(double t, double x) { return fmin(t, x) * (fmax(t, x) - 1); }

static double evaluate_ramp(double x) { return x; }

static double evaluate_baart_kernel(double t, double x) { return exp(t * cos(x)); }

static double evaluate_foxgood_kernel(double t, double x) { return sqrt(t * t + x * x); }

/* The variable arguments initialise an integral_equation. */
#define DEFINE_DEMO(identifier, text, ...)                                                                   \
  const vi_demo vi_##identifier##_demo = {.name = #identifier,                                               \
                                          .description = (text),                                             \
                                          .prior = "diff2",                                                  \
                                          .build = build_instance,                                           \
                                          .user_data = &(const integral_equation){__VA_ARGS__}}

DEFINE_DEMO(shaw, "Light through a slit", {-M_PI_2, M_PI_2}, {-M_PI_2, M_PI_2}, evaluate_shaw_kernel,
            evaluate_shaw_solution);
DEFINE_DEMO(phillips, "Convolution with a cosine bump", {-6, 6}, {-6, 6}, evaluate_phillips_kernel,
            evaluate_raised_cosine);
DEFINE_DEMO(gravity, "Buried mass from the field above it", {0, 1}, {0, 1}, evaluate_gravity_kernel,
            evaluate_gravity_solution);
DEFINE_DEMO(heat, "Surface temperature from a buried sensor", {0, 1}, {0, 1}, evaluate_heat_kernel,
            evaluate_heat_solution);
DEFINE_DEMO(deriv2, "The second derivative of noisy values", {0, 1}, {0, 1}, evaluate_deriv2_kernel,
            evaluate_ramp);
DEFINE_DEMO(baart, "An exponential kernel", {0, M_PI_2}, {0, M_PI}, evaluate_baart_kernel, sin);
DEFINE_DEMO(foxgood, "A kernel with a corner", {0, 1}, {0, 1}, evaluate_foxgood_kernel, evaluate_ramp);
