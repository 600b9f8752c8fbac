#include "engine/registry.h"

#include "base/policy.h"
#include "engine/dense_problem.h"
#include "engine/implicit/cholesky.h"
#include "engine/implicit_problem.h"

bool vi_fits_dense_engine(const vi_problem_structure *structure) {
  const double entry_count = structure->row_count * structure->unknown_count;
  return structure->unknown_count <= VI_MAX_CONVERTED_UNKNOWNS && entry_count <= VI_MAX_CONVERTED_ENTRIES;
}

/* The low-rank engine passes a matrix of high rank on to the dense one, so both have this cost. */
static double estimate_dense_cost(const vi_problem_structure *structure) {
  if (structure->is_implicit || !(structure->is_dense || vi_fits_dense_engine(structure)))
    return INFINITY;
  const double entry_count = structure->row_count * structure->unknown_count;
  const double factorisation = pow(structure->unknown_count / VI_DENSE_BREAK_EVEN_UNKNOWNS, 3);
  return VI_APPROXIMATION_COST * fmax(factorisation, entry_count / VI_DENSE_BREAK_EVEN_ENTRIES);
}

static double estimate_fourier_cost(const vi_problem_structure *structure) {
  if (!structure->is_diagonalised)
    return INFINITY;
  const bool is_exact = structure->is_conjugate && structure->unknown_count > VI_MIN_FOURIER_UNKNOWNS;
  return is_exact ? 0 : VI_APPROXIMATION_COST;
}

static double estimate_sparse_cost(const vi_problem_structure *structure) {
  return fmax(VI_APPROXIMATION_COST, structure->factor_cost);
}

double vi_get_max_factor_cost(const vi_problem_structure *structure) {
  return fmax(VI_MIN_KRYLOV_COST, VI_KRYLOV_COST_PER_ENTRY * structure->entry_count);
}

/* Products with a dense H cost more than its low-rank factorisation. */
static double estimate_krylov_cost(const vi_problem_structure *structure) {
  return structure->is_dense ? INFINITY : fmax(VI_APPROXIMATION_COST, vi_get_max_factor_cost(structure));
}

/* It is never selected by cost: vi_choose_device decides when it is used. */
static double estimate_cholesky_cost(const vi_problem_structure *) { return INFINITY; }

/* Of two engines with equal costs, the earlier is selected. */
static const vi_engine_entry ENGINES[] = {
    [VI_ENGINE_LOWRANK] = {"lowrank", VI_DENSE_CAPABILITIES, estimate_dense_cost, &vi_dense_solver},
    [VI_ENGINE_DENSE] = {"dense", VI_DENSE_CAPABILITIES, estimate_dense_cost, &vi_dense_solver},
    [VI_ENGINE_FOURIER] = {"fourier", 0, estimate_fourier_cost, nullptr, &vi_fourier_engine},
    [VI_ENGINE_SPARSE] = {"sparse", VI_IMPLICIT_CAPABILITIES | VI_RANK_TEST, estimate_sparse_cost,
                          &vi_implicit_solver, &vi_sparse_engine},
    [VI_ENGINE_KRYLOV] = {"krylov", VI_IMPLICIT_CAPABILITIES | VI_DISTRIBUTED, estimate_krylov_cost,
                          &vi_implicit_solver, &vi_krylov_engine},
    [VI_ENGINE_CHOLESKY] = {"cholesky", VI_IMPLICIT_CAPABILITIES, estimate_cholesky_cost, &vi_implicit_solver,
                            &vi_cholesky_engine}};

const vi_engine_entry *vi_get_engine(size_t choice) {
  return choice < VI_COUNT(ENGINES) ? &ENGINES[choice] : nullptr;
}

void vi_require_capability(vi_requirements *requirements, bool is_required, vi_capability capability,
                           const char *feature) {
  if (!is_required)
    return;
  requirements->items[requirements->count].capability = capability;
  requirements->items[requirements->count].feature = feature;
  requirements->count++;
}

/* The first feature that the engine lacks; or nullptr. */
static const char *find_missing_feature(const vi_engine_entry *engine, const vi_requirements *requirements) {
  for (size_t k = 0; k < requirements->count; k++)
    if (!(engine->capabilities & requirements->items[k].capability))
      return requirements->items[k].feature;
  return nullptr;
}

static vi_status report_missing_feature(vi_context *cx, const vi_engine_entry *engine,
                                        const vi_problem_structure *structure,
                                        const vi_requirements *requirements) {
  const char *feature = find_missing_feature(engine, requirements);
  if (cx->allreduce)
    return VI_INPUT_ERROR(cx, "a problem on several ranks does not take %s", feature);
  if (!find_missing_feature(&ENGINES[VI_ENGINE_KRYLOV], requirements))
    return VI_INPUT_ERROR(cx, "the %s engine does not take %s; use --engine krylov", engine->name, feature);
  return VI_INPUT_ERROR(
      cx, "the engines for large problems do not take %s; --engine dense does, and needs %.2g GB for H",
      find_missing_feature(&ENGINES[VI_ENGINE_KRYLOV], requirements),
      structure->row_count * structure->unknown_count * 8e-9);
}

vi_status vi_select_engine(vi_context *cx, vi_engine_choice requested, const vi_problem_structure *structure,
                           const vi_requirements *requirements, const vi_engine_entry **selected) {
  const bool is_automatic = requested == VI_ENGINE_AUTO;
  const vi_engine_entry *best = &ENGINES[is_automatic ? VI_ENGINE_KRYLOV : requested];
  double min_cost = INFINITY;
  for (size_t choice = VI_ENGINE_AUTO + 1; is_automatic && choice < VI_COUNT(ENGINES); choice++) {
    const vi_engine_entry *engine = &ENGINES[choice];
    const double cost = engine->estimate_cost(structure);
    if (cost < min_cost && !find_missing_feature(engine, requirements)) {
      min_cost = cost;
      best = engine;
    }
  }
  *selected = best;
  if (find_missing_feature(best, requirements))
    return report_missing_feature(cx, best, structure, requirements);
  return VI_OK;
}
