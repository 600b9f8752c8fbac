/* The engines, and the choice among them by capability and estimated cost. */
#ifndef VI_ENGINE_REGISTRY_H
#define VI_ENGINE_REGISTRY_H

#include "base/settings.h"
#include "engine/implicit/system.h"
#include "engine/interface.h"

/* What the costs depend on. The caller may select again when it knows more. */
typedef struct {
  double row_count, unknown_count;
  bool is_dense;        /* H is stored as a dense matrix */
  bool is_implicit;     /* the problem has been built for the implicit engines */
  double entry_count;   /* of a sparse H; otherwise 0 */
  double factor_cost;   /* of a sparse Cholesky factor: 0 before the analysis, and infinite without one */
  bool is_diagonalised; /* one transform diagonalises H and L */
  bool is_conjugate;    /* the noise and the prior are known to be Gaussian, without bounds */
} vi_problem_structure;

typedef struct {
  const char *name;
  unsigned capabilities;
  /* In floating-point operations; infinite if the structure does not suit the engine. */
  double (*estimate_cost)(const vi_problem_structure *structure);
  const vi_solver_ops *solver;        /* for sites; nullptr without VI_ROW_WEIGHTS */
  const vi_implicit_engine *implicit; /* nullptr for an engine that factors a dense H */
} vi_engine_entry;

/* For each choice but VI_ENGINE_AUTO; nullptr past the last. */
const vi_engine_entry *vi_get_engine(size_t choice);

/* The capabilities that a problem needs. A feature is named, in an error, as the user asked for it. */
typedef struct {
  struct {
    vi_capability capability;
    const char *feature;
  } items[16];
  size_t count;
} vi_requirements;

void vi_require_capability(vi_requirements *requirements, bool is_required, vi_capability capability,
                           const char *feature);

/* The requested engine, or for VI_ENGINE_AUTO the cheapest one that meets the requirements. */
vi_status vi_select_engine(vi_context *cx, vi_engine_choice requested, const vi_problem_structure *structure,
                           const vi_requirements *requirements, const vi_engine_entry **selected);

/* True if the dense engines could hold the problem. */
bool vi_fits_dense_engine(const vi_problem_structure *structure);

/* The cost above which a sparse factorisation cannot be selected. */
double vi_get_max_factor_cost(const vi_problem_structure *structure);

#endif
