#include <cmath>
#include <exception>
#include <numbers>

extern "C" {
#include "base/special_functions.h"
}

namespace {

/* The standard library throws for an argument outside the domain, and if a series does not converge. */
template <typename Function> double call_or_return_nan(Function function) {
  try {
    return function();
  } catch (const std::exception &) {
    return NAN;
  }
}

/* The cost of the recurrences is proportional to the order. */
bool is_in_domain(double order, double x) { return std::fabs(order) <= 1000 && std::isfinite(x); }

/* (-1)^order, which is NaN unless the order is an integer. */
double get_parity(double order) { return std::pow(-1.0, order); }

double compute_sin_pi(double x) { return std::sin(std::numbers::pi * x); }
double compute_cos_pi(double x) { return std::cos(std::numbers::pi * x); }

} // namespace

/* Negative orders and arguments use the reflection formulas, DLMF 10.4 and 10.27. */
double vi_compute_bessel_j(double order, double x) {
  if (!is_in_domain(order, x))
    return NAN;
  if (order == std::rint(order))
    return jn(static_cast<int>(order), x);
  const double nu = std::fabs(order);
  return call_or_return_nan([=] {
    const double value = std::cyl_bessel_j(nu, x);
    return order > 0 ? value : compute_cos_pi(nu) * value - compute_sin_pi(nu) * std::cyl_neumann(nu, x);
  });
}

double vi_compute_bessel_y(double order, double x) {
  if (!is_in_domain(order, x))
    return NAN;
  if (order == std::rint(order))
    return yn(static_cast<int>(order), x);
  const double nu = std::fabs(order);
  return call_or_return_nan([=] {
    const double value = std::cyl_neumann(nu, x);
    return order > 0 ? value : compute_cos_pi(nu) * value + compute_sin_pi(nu) * std::cyl_bessel_j(nu, x);
  });
}

double vi_compute_bessel_i(double order, double x) {
  if (!is_in_domain(order, x))
    return NAN;
  const double nu = std::fabs(order);
  return call_or_return_nan([=] {
    const double value = std::cyl_bessel_i(nu, std::fabs(x)) * (x < 0 ? get_parity(nu) : 1);
    if (order > 0 || order == std::rint(order))
      return value;
    return value + 2 * std::numbers::inv_pi * compute_sin_pi(nu) * std::cyl_bessel_k(nu, x);
  });
}

double vi_compute_bessel_k(double order, double x) {
  if (!is_in_domain(order, x))
    return NAN;
  return call_or_return_nan([=] { return std::cyl_bessel_k(std::fabs(order), x); });
}

/* Below -100, libstdc++'s series for E1 loses its accuracy, and the asymptotic series is exact to rounding.
 */
double vi_compute_exponential_integral(double x) {
  if (!(x <= -100))
    return call_or_return_nan([=] { return std::expint(x); });
  double series = 1;
  for (int k = 15; k > 0; k--)
    series = 1 + k / x * series;
  return std::exp(x) / x * series;
}
