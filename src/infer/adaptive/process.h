/* A lattice of Gaussian process priors g ~ N(0, amplitude sigma^2 K), seen through the compressed matrix B.
 */
#ifndef VI_INFER_ADAPTIVE_PROCESS_H
#define VI_INFER_ADAPTIVE_PROCESS_H

#include "infer/adaptive/compressed.h"

typedef enum {
  VI_STATIONARY,
  VI_ZERO_ENDS,
  VI_FINE_START,
  VI_FINE_END,
  VI_PROCESS_KIND_COUNT
} vi_process_kind;
constexpr size_t VI_SMOOTHNESS_COUNT = 4;
constexpr size_t VI_LENGTH_COUNT = 10;
constexpr size_t VI_MEMBERS_PER_KIND = VI_SMOOTHNESS_COUNT * VI_LENGTH_COUNT;
constexpr size_t VI_WHITE_MEMBER = VI_PROCESS_KIND_COUNT * VI_MEMBERS_PER_KIND; /* K = I */
constexpr size_t VI_MEMBER_COUNT = VI_WHITE_MEMBER + 1;
/* Stationary and infinitely smooth, with a length of about a sixth of the grid. */
constexpr size_t VI_SMOOTH_MEMBER = (VI_SMOOTHNESS_COUNT - 1) * VI_LENGTH_COUNT + VI_LENGTH_COUNT / 2;
/* The same with the greatest length, which is nearly a line. */
constexpr size_t VI_TREND_MEMBER = VI_MEMBERS_PER_KIND - 1;
constexpr size_t VI_AMPLITUDE_COUNT = 144;
constexpr size_t VI_MAX_NEIGHBOUR_COUNT = 12;

typedef struct {
  vi_matrix functions; /* Phi, a column each */
  vi_matrix images;    /* B Phi */
} vi_process_basis;

/* K = Phi diag(variance) Phi' + nugget I, scaled so that B K B' = W T W' has unit trace. */
typedef struct {
  const vi_process_basis *basis;
  double *variance, nugget;
  size_t function_count;                  /* beyond which the variances are zero */
  vi_matrix rotation;                     /* W */
  double *diagonal, *subdiagonal;         /* of T */
  double *target;                         /* W' b */
  double log_prior[VI_AMPLITUDE_COUNT];   /* of the member at each amplitude */
  double log_det[VI_AMPLITUDE_COUNT];     /* of I + amplitude T */
  double log_density[VI_AMPLITUDE_COUNT]; /* the joint density of the member and the data, without atoms */
  size_t best_amplitude;
} vi_process_member;

/* Members are computed on first use. */
typedef struct {
  vi_pool *pool;
  const vi_compressed_problem *problem;
  vi_matrix gram;        /* the lower triangle of B B' */
  double white_log_odds; /* the unnormalised log prior of VI_WHITE_MEMBER */
  double log_normaliser; /* of the prior on members and amplitudes */
  vi_process_basis bases[VI_PROCESS_KIND_COUNT + 1];
  vi_process_member *members[VI_MEMBER_COUNT];
  size_t prepared_count;
} vi_process_lattice;

vi_status vi_create_process_lattice(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                    vi_process_lattice *lattice);
vi_status vi_prepare_member(vi_context *cx, vi_process_lattice *lattice, size_t index);

static inline bool vi_is_smooth_member(size_t index) {
  return index % VI_MEMBERS_PER_KIND >= VI_SMOOTH_MEMBER;
}

/* The relation is symmetric. Returns their number. */
size_t vi_list_neighbours(size_t index, size_t *neighbours);

/* Prepares the members that have appreciable probability without atoms, and finds the most probable. */
vi_status vi_explore_lattice(vi_context *cx, vi_process_lattice *lattice, size_t *best);

double vi_get_amplitude(size_t index);

/* out = rows L^-T, where I + amplitude T = L L'. Both are column-major, and may be the same. */
void vi_whiten_rows(const vi_process_member *member, size_t amplitude, vi_matrix rows, vi_matrix out);

/* rows = rows (I + amplitude T)^-1. `pivots` is a workspace with an entry for each column. */
void vi_solve_rows(const vi_process_member *member, size_t amplitude, double *pivots, vi_matrix rows);

#endif
