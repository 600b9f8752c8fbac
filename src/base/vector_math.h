/* Declares glibc's SIMD variants (libmvec) of these functions, so that `omp simd` loops can call them. */
#ifndef VI_BASE_VECTOR_MATH_H
#define VI_BASE_VECTOR_MATH_H

#include "base/simd.h"
#include <math.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
__attribute__((simd("notinbranch"))) double exp(double);
__attribute__((simd("notinbranch"))) double log(double);
__attribute__((simd("notinbranch"))) double sin(double);
__attribute__((simd("notinbranch"))) double cos(double);
__attribute__((simd("notinbranch"))) float expf(float);
__attribute__((simd("notinbranch"))) float logf(float);
#endif

#endif
