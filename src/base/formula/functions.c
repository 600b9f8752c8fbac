/* The functions and operators of formulas, with their derivatives and their extensions to complex values. */
#include "base/formula/graph.h"

#include "base/special_functions.h"
#include <cerf.h>
#define MATHLIB_STANDALONE
#include <Rmath.h>

static double is_less(double x, double y) { return x < y; }
static double is_less_or_equal(double x, double y) { return x <= y; }
static double is_equal(double x, double y) { return x == y; }
static double are_both_true(double x, double y) { return x != 0 && y != 0; }
static double is_either_true(double x, double y) { return x != 0 || y != 0; }

/* Unlike fmin and fmax, these propagate NaN. */
static double get_minimum(double x, double y) { return x < y || isnan(x) ? x : y; }
static double get_maximum(double x, double y) { return x > y || isnan(x) ? x : y; }

static double get_sign(double x) { return isnan(x) ? x : (x > 0) - (x < 0); }

/* lgamma writes the global signgam. */
static double compute_log_gamma(double x) { return lgamma_r(x, &(int){}); }

/* Rmath prints a warning at a pole. */
static double compute_digamma(double x) { return x > 0 || x != rint(x) ? digamma(x) : NAN; }
static double compute_trigamma(double x) { return x > 0 || x != rint(x) ? trigamma(x) : NAN; }

/* libcerf indexes its tables by the argument, which must therefore be finite. */
static double complex compute_faddeeva(double x, double y) {
  return isfinite(x + y) ? w_of_z(x + y * I) : __builtin_complex((double)NAN, (double)NAN);
}
static double compute_faddeeva_real(double x, double y) { return creal(compute_faddeeva(x, y)); }
static double compute_faddeeva_imaginary(double x, double y) { return cimag(compute_faddeeva(x, y)); }

/* C(x) + i S(x) = (1 + i) / 2 erf(sqrt(pi) (1 - i) x / 2). */
static double complex compute_fresnel(double x) {
  return isfinite(x * x) ? __builtin_complex(0.5, 0.5) * cerf(__builtin_complex(x, -x) / M_2_SQRTPI)
                         : __builtin_complex((double)NAN, (double)NAN);
}
static double compute_fresnel_c(double x) { return creal(compute_fresnel(x)); }
static double compute_fresnel_s(double x) { return cimag(compute_fresnel(x)); }

#define UNARY(name, function, derivative, definition)                                                        \
  {name, 1, VI_OP_CALL, {derivative}, definition, function}
#define BINARY(name, function, ...) {name, 2, VI_OP_CALL, {__VA_ARGS__}, .binary = (function)}
#define DEFINED(name, arity, text) {name, arity, .definition = (text)}

/* The derivative in the order has no closed form, so it is a central difference. */
#define BESSEL(name, function, derivative)                                                                   \
  BINARY(name, function, "(" name "(x+1e-5,y)-" name "(x-1e-5,y))/2e-5", derivative)

static const vi_formula_function FUNCTIONS[] = {
    {"+", 2, VI_OP_ADD, {"1", "1"}, "_complex(a+c,b+d)"},
    {"-", 2, VI_OP_SUBTRACT, {"1", "-1"}, "_complex(a-c,b-d)"},
    {"*", 2, VI_OP_MULTIPLY, {"y", "x"}, "_complex(a*c-b*d,a*d+b*c)"},
    {"/", 2, VI_OP_DIVIDE, {"1/y", "-f/y"}, "_complex((a*c+b*d)/(c*c+d*d),(b*c-a*d)/(c*c+d*d))"},
    {"^", 2, VI_OP_POWER, {"_chain(y,x^(y-1))", "_chain(f,log(x))"}, "exp(y*log(x))"},
    {"?", 3, VI_OP_SELECT, {nullptr, "x!=0", "x==0"}, "_complex(x?c:real(z),x?d:imag(z))"},
    {"_chain", 2, VI_OP_CHAIN},
    {"_complex", 2, VI_OP_COMPLEX},
    BINARY("<", is_less, nullptr),
    BINARY("<=", is_less_or_equal, nullptr),
    BINARY("==", is_equal, nullptr),
    BINARY("&&", are_both_true, nullptr),
    BINARY("||", is_either_true, nullptr),
    DEFINED(">", 2, "y<x"),
    DEFINED(">=", 2, "y<=x"),
    DEFINED("!=", 2, "1-(x==y)"),
    UNARY("abs", fabs, "x<0?-1:1", "sqrt(a*a+b*b)"),
    UNARY("acos", acos, "-1/sqrt(1-x*x)", nullptr),
    UNARY("acosh", acosh, "1/sqrt(x*x-1)", nullptr),
    DEFINED("arg", 1, "atan2(b,a)"),
    UNARY("asin", asin, "1/sqrt(1-x*x)", nullptr),
    UNARY("asinh", asinh, "1/sqrt(x*x+1)", nullptr),
    UNARY("atan", atan, "1/(1+x*x)", nullptr),
    BINARY("atan2", atan2, "y/(x*x+y*y)", "-x/(x*x+y*y)"),
    UNARY("atanh", atanh, "1/(1-x*x)", nullptr),
    {"avg", 2, .definition = "x+y", .is_variadic = true},
    BESSEL("besseli", vi_compute_bessel_i, "(besseli(x-1,y)+besseli(x+1,y))/2"),
    BESSEL("besselj", vi_compute_bessel_j, "(besselj(x-1,y)-besselj(x+1,y))/2"),
    BESSEL("besselk", vi_compute_bessel_k, "-(besselk(x-1,y)+besselk(x+1,y))/2"),
    BESSEL("bessely", vi_compute_bessel_y, "(bessely(x-1,y)-bessely(x+1,y))/2"),
    DEFINED("conj", 1, "_complex(a,-b)"),
    {"cos", 1, VI_OP_COS, {"-sin(x)"}, "_complex(cos(a)*cosh(b),-sin(a)*sinh(b))"},
    UNARY("cosh", cosh, "sinh(x)", "_complex(cosh(a)*cos(b),sinh(a)*sin(b))"),
    DEFINED("coth", 1, "1/tanh(x)"),
    UNARY("digamma", compute_digamma, "_trigamma(x)", nullptr),
    UNARY("_trigamma", compute_trigamma, nullptr, nullptr),
    UNARY("erf", erf, "2/sqrt(pi)*exp(-x*x)", nullptr),
    UNARY("erfc", erfc, "-2/sqrt(pi)*exp(-x*x)", nullptr),
    DEFINED("erfcx", 1, "_wr(0,x)"),
    {"exp", 1, VI_OP_EXP, {"f"}, "_complex(exp(a)*cos(b),exp(a)*sin(b))"},
    DEFINED("exp1", 1, "-expi(-x)"),
    UNARY("expi", vi_compute_exponential_integral, "exp(x)/x", nullptr),
    UNARY("expm1", expm1, "exp(x)", "exp(x)-1"),
    DEFINED("faddeeva", 1, "_complex(_wr(a,b),_wi(a,b))"),
    BINARY("_wr", compute_faddeeva_real, "2*(y*_wi(x,y)-x*f)", "2*(x*_wi(x,y)+y*f)-2/sqrt(pi)"),
    BINARY("_wi", compute_faddeeva_imaginary, "2/sqrt(pi)-2*(x*f+y*_wr(x,y))", "2*(y*f-x*_wr(x,y))"),
    UNARY("floor", floor, nullptr, nullptr),
    UNARY("fresnelc", compute_fresnel_c, "cos(pi/2*x*x)", nullptr),
    UNARY("fresnels", compute_fresnel_s, "sin(pi/2*x*x)", nullptr),
    UNARY("gamma", tgamma, "f*digamma(x)", nullptr),
    UNARY("gammaln", compute_log_gamma, "digamma(x)", nullptr),
    DEFINED("imag", 1, "b"),
    DEFINED("ln", 1, "log(x)"),
    {"log", 1, VI_OP_LOG, {"1/x"}, "_complex(log(a*a+b*b)/2,atan2(b,a))"},
    UNARY("log10", log10, "1/(x*log(10))", "log(x)/log(10)"),
    UNARY("log1p", log1p, "1/(1+x)", "log(1+x)"),
    UNARY("log2", log2, "1/(x*log(2))", "log(x)/log(2)"),
    {"max", 2, VI_OP_CALL, {"y<x", "x<=y"}, .binary = get_maximum, .is_variadic = true},
    {"min", 2, VI_OP_CALL, {"x<y", "y<=x"}, .binary = get_minimum, .is_variadic = true},
    DEFINED("real", 1, "a"),
    DEFINED("rint", 1, "floor(x+0.5)"),
    UNARY("sign", get_sign, nullptr, nullptr),
    {"sin", 1, VI_OP_SIN, {"cos(x)"}, "_complex(sin(a)*cosh(b),cos(a)*sinh(b))"},
    UNARY("sinh", sinh, "cosh(x)", "_complex(sinh(a)*cos(b),cosh(a)*sin(b))"),
    {"sqrt", 1, VI_OP_SQRT, {"0.5/f"}, "exp(log(x)/2)"},
    {"sum", 2, .definition = "x+y", .is_variadic = true},
    UNARY("tan", tan, "1+f*f", "-j*tanh(j*x)"),
    UNARY("tanh", tanh, "1/cosh(x)^2", "_complex(tanh(a),tan(b))/_complex(1,tanh(a)*tan(b))"),
    DEFINED("voigt", 3, "_wr(x/abs(y)/sqrt(2),abs(z/y)/sqrt(2))/abs(y)/sqrt(2*pi)"),
};

const vi_formula_function *vi_get_formula_function(size_t index) {
  return index < VI_COUNT(FUNCTIONS) ? &FUNCTIONS[index] : nullptr;
}
