/* The atoms that may be added to the Gaussian process. Each has unit height. */
#ifndef VI_INFER_ADAPTIVE_DICTIONARY_H
#define VI_INFER_ADAPTIVE_DICTIONARY_H

#include "infer/adaptive/compressed.h"

typedef enum {
  VI_ATOM_TREND,
  VI_ATOM_SPIKE,
  VI_ATOM_STEP,
  VI_ATOM_KINK,
  VI_ATOM_BUMP,
  VI_ATOM_CUSP,
  VI_ATOM_KIND_COUNT
} vi_atom_kind;

typedef struct {
  vi_atom_kind kind;
  double centre; /* a fractional index; for a trend, its degree */
  double width;  /* in cells */
} vi_atom;

/* The atoms that one entry of the dictionary may hold: their centre and log width are uniform in a box. */
typedef struct {
  vi_atom middle;
  double centre_range, log_width_range;
} vi_atom_box;

typedef struct {
  const vi_compressed_problem *problem;
  const vi_atom_box *boxes;
  vi_atom *atoms;                            /* the current one of each box */
  double *values;                            /* a workspace for one atom */
  const double *prior;                       /* of each atom within its kind */
  double kind_prior[VI_ATOM_KIND_COUNT];     /* the mean probability of each kind */
  size_t kind_start[VI_ATOM_KIND_COUNT + 1]; /* the atoms are sorted by kind */
  vi_matrix images;                          /* row j is B times atom j */
} vi_dictionary;

vi_status vi_create_dictionary(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                               vi_dictionary *dictionary);

/* Replaces an entry, and its image. Returns true if it has changed. */
bool vi_set_atom(const vi_dictionary *dictionary, size_t index, vi_atom atom);

/* The entry whose box has a range and contains the atom; or SIZE_MAX. */
size_t vi_find_entry(const vi_dictionary *dictionary, vi_atom atom);

typedef struct {
  size_t first, count;
} vi_atom_support;

/* Sets only the values within the support. */
vi_atom_support vi_evaluate_atom(const vi_compressed_problem *problem, vi_atom atom, double *values);

#endif
