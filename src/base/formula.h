/* Formulas over named columns of numbers, and over parameters. */
#ifndef VI_BASE_FORMULA_H
#define VI_BASE_FORMULA_H

#include "base/pool.h"
#include <stdint.h>

constexpr int VI_MAX_FORMULA_LENGTH = 2000;

/* Resolves a name. For a column, value i is values[i * stride]. For parameter k, `values` is nullptr and
 * `stride` is k. An unknown name is an input error; the formula then tries it as a constant. */
typedef vi_status (*vi_name_lookup)(vi_context *cx, const void *user, const char *name, const double **values,
                                    size_t *stride);

typedef struct vi_formula vi_formula;

/* `^` and `**` are powers, and `log` is natural. The columns are borrowed. A complex result is an error. */
vi_status vi_compile_formula(vi_context *cx, vi_pool *pool, const char *text, vi_name_lookup lookup,
                             const void *user, vi_formula **compiled);

/* Compiles the real and the imaginary part. The second is nullptr if the formula is real. */
vi_status vi_compile_complex_formula(vi_context *cx, vi_pool *pool, const char *text, vi_name_lookup lookup,
                                     const void *user, vi_formula *parts[2]);

/* True for pi and the imaginary unit j. */
bool vi_is_formula_constant(const char *name);

/* Evaluates `count` rows of each output, one output after another. It is thread-safe. */
void vi_evaluate_formula(const vi_formula *formula, const double *parameters, size_t count, double *out);

/* Evaluates `count` rows from `first` on. Row first + i of output k goes to outputs[k][i * stride], unless
 * outputs[k] is nullptr. */
void vi_evaluate_formula_rows(const vi_formula *formula, const double *parameters, size_t first, size_t count,
                              double *const *outputs, size_t stride);

/* Compiles and evaluates a formula without parameters. */
vi_status vi_evaluate_formula_text(vi_context *cx, const char *text, vi_name_lookup lookup, const void *user,
                                   size_t count, double *out);

/* Creates a formula whose outputs are the value, and then the exact derivative in each listed parameter. */
vi_status vi_differentiate_formula(vi_context *cx, vi_pool *pool, const vi_formula *formula,
                                   const size_t *parameters, size_t count, vi_formula **derivatives);

/* True if the formula is an affine function of all the selected parameters together. */
bool vi_is_formula_affine(const vi_formula *formula, const bool *is_selected);

/* True if the parameter enters a comparison or a rounding, so that the formula may jump as it changes. */
bool vi_has_formula_jump(const vi_formula *formula, size_t parameter);

/* If the formula subtracts or compares the parameter and a column, as in x - x0, widens `range` to the values
 * at which that difference vanishes in one of the given rows. */
void vi_widen_location_range(const vi_formula *formula, size_t parameter, size_t first, size_t count,
                             double range[2]);

/* Returns the approximate time to evaluate one row. */
double vi_estimate_formula_seconds(const vi_formula *formula);

#endif
