/* Special functions of the C++ standard library. Each returns NaN outside its domain. */
#ifndef VI_BASE_SPECIAL_FUNCTIONS_H
#define VI_BASE_SPECIAL_FUNCTIONS_H

/* Bessel functions of any real order. A negative x needs an integer order, and the first or third. */
double vi_compute_bessel_j(double order, double x);
double vi_compute_bessel_y(double order, double x);
double vi_compute_bessel_i(double order, double x);
double vi_compute_bessel_k(double order, double x);

/* The exponential integral Ei(x). */
double vi_compute_exponential_integral(double x);

#endif
