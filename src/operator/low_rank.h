/* A matrix of low rank, left * right', as an operator. */
#ifndef VI_OPERATOR_LOW_RANK_H
#define VI_OPERATOR_LOW_RANK_H

#include "operator/linear_operator.h"

/* Both have the same number of columns, which may be 0. */
typedef struct {
  vi_matrix left, right;
} vi_low_rank_matrix;

/* The operator borrows the argument. */
vi_operator vi_make_low_rank_operator(const vi_low_rank_matrix *matrix);

#endif
