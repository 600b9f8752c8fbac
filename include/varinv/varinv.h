/* varinv: solves d = Hx + noise, and returns x with error bars. docs/c-api.md is the guide.
 *
 * The library never prints, aborts or keeps global state. A handle serves one thread at a time;
 * different handles may be used at once. Every `error` argument may be NULL. */
#ifndef VARINV_VARINV_H
#define VARINV_VARINV_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define VI_API __attribute__((visibility("default")))

VI_API const char *vi_version(void);

/* Ends the calling thread's idle workers. Call it before a fork whose child will use the library. */
VI_API void vi_release_threads(void);

/* ---- Errors. A method that does not converge is an outcome (vi_info), not an error. ---- */

typedef enum {
  VI_OK = 0,
  VI_ERROR_INPUT,     /* bad data, option or file */
  VI_ERROR_TOO_LARGE, /* refused: it needs more memory than the machine has */
  VI_ERROR_MEMORY,    /* an allocation failed */
  VI_ERROR_NUMERIC,   /* a factorisation broke down */
  VI_ERROR_SYSTEM,    /* output could not be written, or a module or the GPU failed */
  VI_CANCELLED        /* the monitor asked to stop */
} vi_status;

typedef struct {
  vi_status status;
  char message[1024];
} vi_error;

/* ---- Arrays ---- */

/* A borrowed matrix: entry (i, j) is values[i * row_stride + j * col_stride]. */
typedef struct {
  const double *values;
  size_t rows, cols;
  size_t row_stride, col_stride;
} vi_array;

/* The most dimensions that an image, or a grid of unknowns, may have. */
enum { VI_MAX_AXES = 3 };

VI_API vi_array vi_row_major(const double *values, size_t rows, size_t cols);
VI_API vi_array vi_column_major(const double *values, size_t rows, size_t cols);
VI_API vi_array vi_vector(const double *values, size_t size);

/* ---- Options: one table serves C, the command line and the manual ---- */

typedef enum { VI_FOR_SOLVE = 1, VI_FOR_DEMO = 2, VI_FOR_DIAGNOSE = 4, VI_FOR_FIT = 8 } vi_option_scope;

typedef struct {
  const char *name;
  const char *argument; /* how the value is written; NULL for a flag */
  const char *fallback; /* the default; NULL where there is none, or where it depends on the problem */
  const char *help;
  unsigned scope; /* vi_option_scope bits */
} vi_option_info;

/* The option at `index`, or NULL past the last. */
VI_API const vi_option_info *vi_option_at(size_t index);

/* ---- Problems ---- */

typedef struct vi_problem vi_problem;
typedef struct vi_result vi_result;

/* The arrays of a problem with n data and m unknowns. A vector may be a row or a column. */
typedef enum {
  VI_MATRIX,       /* H: n x m */
  VI_POINTS,       /* t: n places at which the data were measured, for a kernel or extra columns */
  VI_SIGMAS,       /* n standard deviations, known up to a common factor */
  VI_COVARIANCE,   /* n x n noise covariance, known up to a common factor */
  VI_GRID,         /* m increasing places of the unknowns */
  VI_PRIOR_MATRIX, /* L: any number of rows x m, of any rank */
  VI_PRIOR_MEAN,   /* m values */
  VI_EXTRA,        /* n x p unpenalised columns */
  VI_FUNCTIONALS,  /* a row of m weights for each derived quantity */
  VI_NOISE_GROUPS, /* n numbers: the rows with the same one share a noise scale */
  VI_LOWER_BOUNDS, /* m values, which may be infinite */
  VI_UPPER_BOUNDS,
  VI_START,        /* m values from which a nonlinear fit starts */
  VI_VARIABLES,    /* n x v columns that formulas name; see vi_set_variables */
  VI_NODES,        /* m x k coordinates of scattered unknowns, for k from 1 to 3: the option points */
  VI_CELL_WEIGHTS, /* m positive values: the prior applies to their product with x */
  VI_IRF,          /* n values of the instrument response, for the decay kernel */
  VI_POINTS2,      /* the data's coordinates along the second axis, for a kernel with two */
  VI_GRID2,        /* the unknowns' coordinates along that axis */
  VI_ARRAY_ROLES
} vi_array_role;

/* Called between steps, on the calling thread. `done` runs from 0 to 1. Return false to cancel. */
typedef bool (*vi_monitor)(void *user, const char *stage, double done);

/* Returns NULL when out of memory. */
VI_API vi_problem *vi_problem_create(void);
VI_API void vi_problem_free(vi_problem *problem);

/* Sets an option as the command line writes it. Flags take "true" or "false". NULL restores the default. */
VI_API vi_status vi_set(vi_problem *problem, const char *name, const char *value, vi_error *error);
VI_API vi_status vi_set_number(vi_problem *problem, const char *name, double value, vi_error *error);

/* Borrows an array, which must stay unchanged while the problem or its results are in use.
 * Row- and column-major matrices are never copied. An array with NULL values clears the role. */
VI_API vi_status vi_set_array(vi_problem *problem, vi_array_role role, vi_array array, vi_error *error);
VI_API void vi_set_monitor(vi_problem *problem, vi_monitor monitor, void *user);

/* Spares a monitor that is dear to call: this long passes before its first call, and between calls. */
VI_API void vi_pace_monitor(vi_problem *problem, double seconds);

/* For a monitor to call: an estimate of the time that its stage still needs, or NaN if there is none yet. */
VI_API double vi_seconds_left(const vi_problem *problem);

/* Compressed rows: row i has the entries from starts[i] to starts[i + 1] - 1. Those in one column add up. */
typedef struct {
  size_t rows, cols;
  const int *starts, *columns;
  const double *values;
} vi_sparse_matrix;

/* Each takes `count` vectors that lie one after another, fills as many, and returns 0; anything else cancels
 * the call. They run on the thread that called the library, during a solve and whenever a result computes
 * more. */
typedef struct {
  size_t rows, cols;
  int (*apply)(void *user, size_t count, const double *x, double *y);
  int (*adjoint)(void *user, size_t count, const double *y, double *x);
  void *user;
} vi_linear_operator;

/* These borrow H or L, for the role VI_MATRIX or VI_PRIOR_MATRIX. One that is all zeros clears it. */
VI_API vi_status vi_set_sparse(vi_problem *problem, vi_array_role role, vi_sparse_matrix matrix,
                               vi_error *error);
VI_API vi_status vi_set_operator(vi_problem *problem, vi_array_role role, vi_linear_operator callbacks,
                                 vi_error *error);

/* Borrows a row- or column-major H whose values are in CUDA device memory; NULL values clear it. Work that
 * writes it must be complete, or queued on the legacy default stream. */
VI_API vi_status vi_set_device_matrix(vi_problem *problem, vi_array array, vi_error *error);

/* Appends a matrix to the terms of the option penalty, and borrows it. One of `dense` and `sparse` is the
 * matrix, and the other is all zeros. Setting the option to NULL removes all terms. */
VI_API vi_status vi_add_penalty(vi_problem *problem, vi_array dense, vi_sparse_matrix sparse,
                                vi_error *error);

/* Borrows a point-spread function, whose last index is fastest; NULL clears it. H is then the convolution
 * with it. The data are one column, and the option shape gives their extents. */
VI_API vi_status vi_set_psf(vi_problem *problem, const double *values, size_t axes, const size_t *shape,
                            vi_error *error);

/* Borrows columns that the options model, scale-model and predict may name, and copies their names. */
VI_API vi_status vi_set_variables(vi_problem *problem, const char *const *names, vi_array columns,
                                  vi_error *error);

/* What a model's callback returns. After a failure, or a value that is not finite, the step is shortened. */
enum { VI_FORWARD_STOP = -1, VI_FORWARD_DONE, VI_FORWARD_FAILED };

/* A nonlinear model d = K(x) + noise, with at most one form of its Jacobian J. It is called only during a
 * solve, except that a result of the krylov engine may call jvp and vjp whenever it computes more. */
typedef struct {
  size_t unknown_count;
  /* For `count` points, whose m unknowns lie one after another, as their n values do. */
  int (*evaluate)(void *user, size_t count, const double *x, double *values);
  /* Fills a row-major n x m matrix. If NULL, differences are taken. */
  int (*jacobian)(void *user, const double *x, double *jacobian);
  void *user;
  bool thread_safe;         /* otherwise all are called only on the thread that called the library */
  double seconds;           /* roughly what a point takes, which decides how many are spent; 0 if unknown */
  const char *const *names; /* of the unknowns, borrowed; or NULL */
  /* out = J(x) v and out = J(x)' w, for `count` vectors that lie one after another. */
  int (*jvp)(void *user, const double *x, size_t count, const double *v, double *out);
  int (*vjp)(void *user, const double *x, size_t count, const double *w, double *out);
  /* Sets `jacobian` to arrays that stay valid until the next call. */
  int (*sparse_jacobian)(void *user, const double *x, vi_sparse_matrix *jacobian);
} vi_forward;

/* Takes the place of H. One whose `evaluate` is NULL clears it. */
VI_API void vi_set_forward(vi_problem *problem, vi_forward forward);

/* Holds a model's Jacobian against central differences at x. It gives the largest relative gap of a column.
 */
VI_API vi_status vi_check_jacobian(vi_forward forward, size_t data_count, const double *x, double *gap,
                                   size_t *unknown, vi_error *error);

/* Solves for n data, in which NaN marks a missing datum. The problem keeps its factorisation for the next
 * call. The result may outlive the problem. */
VI_API vi_status vi_solve(vi_problem *problem, vi_array data, vi_result **result, vi_error *error);

/* Solves for each column of `data`, and fills data.cols results: all of them, or none. */
VI_API vi_status vi_solve_each(vi_problem *problem, vi_array data, vi_result **results, vi_error *error);

/* ---- Convergence tests, of our chains or anyone's. A value that does not exist is NaN. ---- */

/* The rank-normalised split R-hat, and the effective sample sizes of the bulk and of the 5% tails. */
typedef struct {
  double r_hat, bulk_ess, tail_ess;
} vi_mixing;

/* Of one chain. */
typedef struct {
  double geweke; /* a z-score: the first tenth's mean against the last half's */
  double spectral_ess;
  bool stationary; /* by Heidelberger and Welch's test, once the first `start` draws are dropped */
  size_t start;
  double p_value;
  double mean, half_width; /* of the stationary part, and of that mean's 95% interval */
  bool precise;            /* the half-width is at most a tenth of the mean */
} vi_chain_tests;

enum { VI_LAGS = 50 };

/* Of one variable, over all chains. */
typedef struct {
  const char *name;
  double mean, sd;
  vi_mixing mixing;
  double spectral_ess;
  double autocorrelation[VI_LAGS + 1]; /* the chains' mean, from lag 0 on */
  const vi_chain_tests *chains;
} vi_diagnosis;

/* `draws` has a column for each chain, and `tests` room for as many. The diagnosis has no name. */
VI_API vi_status vi_diagnose(vi_array draws, vi_diagnosis *diagnosis, vi_chain_tests *tests, vi_error *error);

/* ---- Results. What is not free is computed on first use, and owned by the result. ---- */

typedef struct {
  size_t data_count, unknown_count;
  const char *method, *noise, *prior, *engine;
  bool correlated; /* the noise is AR(1) */
  bool converged;
  size_t iterations;
  double dof;          /* effective number of fitted parameters */
  double log_evidence; /* NaN where the method has none */
  double level;        /* of the intervals */
  /* For a nonlinear model; else NULL, 0 and NaN. */
  const char *const *names; /* of the unknowns */
  size_t forward_solves;
  double pareto_k; /* of the weights that held the approximation against the true model */
  /* The unknowns as an array, with the last index fastest. */
  size_t axes, shape[VI_MAX_AXES];
  size_t extra_count; /* of the unpenalised columns */
  double sd_error; /* the typical relative Monte Carlo error of sds that the krylov engine sampled; else 0 */
  const char *device;      /* "cpu" or "cuda" */
  const char *scale_model; /* how the noise's scale varies: "none", "fitted", "smooth" or "column" */
} vi_info;

/* A value that does not exist is NaN. */
typedef struct {
  const char *name;
  double mean, sd, lower, median, upper;
} vi_summary;

typedef enum {
  VI_MEAN, /* m values each */
  VI_SD,
  VI_LOWER,
  VI_UPPER,
  VI_PLACES, /* the grid; without one, 1 to m */
  VI_CELL_WIDTHS,
  VI_FITTED, /* n values each */
  VI_FITTED_SD,
  VI_LOO_RESIDUAL, /* the datum less what all the others predict of it; NaN in a missing row */
  VI_LATENT_W,     /* E[w]: near 1 for an ordinary datum, and near 0 for an outlier */
  VI_LATENT_Z,     /* E[z], for skewed noise; else NaN */
  VI_RESULT_VECTORS
} vi_result_role;

/* One sweep of an alternating method. `objective` is the quantity that the method raises. */
typedef struct {
  double eta, sigma, objective;
} vi_sweep;

typedef struct {
  double nu, log_evidence;
} vi_profile_point;

/* Each of `count` chains kept `length` draws, one for every `thinning` sweeps after its warm-up. */
typedef struct {
  size_t count, length, warm_up, thinning;
  size_t variable_count; /* the free hyperparameters, x, and the extra coefficients */
  vi_mixing worst;       /* over the variables */
} vi_chain_info;

/* How far an answer lies from a reference, at worst over the unknowns. */
typedef struct {
  double mean, interval; /* the shifts of the mean and of either end, in the reference's sds */
  size_t unknown;        /* where the mean shifts most, counted from 0 */
  double least_sd_ratio, most_sd_ratio;
} vi_gaps;

typedef struct {
  vi_result *sampled; /* the reference, which the result that was checked owns */
  vi_gaps gaps;
} vi_check;

/* A datum's log predictive density: within the sample, by WAIC and by PSIS-LOO, with that one's tail shape.
 */
typedef struct {
  double fit, waic, loo, pareto_k;
} vi_datum_score;

VI_API void vi_result_free(vi_result *result);
VI_API const vi_info *vi_result_info(const vi_result *result);

/* In a job with several data sets, the reason why this one failed; else NULL. All its values are then NaN. */
VI_API const char *vi_result_failure(const vi_result *result);
VI_API const double *vi_result_mean(const vi_result *result);
VI_API const double *vi_result_sd(const vi_result *result);
VI_API vi_status vi_result_vector(vi_result *result, vi_result_role role, const double **values,
                                  vi_error *error);

/* The m values of the posterior mode, at the posterior medians of the hyperparameters. */
VI_API vi_status vi_result_map_estimate(vi_result *result, const double **values, vi_error *error);

/* The hyperparameters that the model has, and the derived quantities. */
VI_API vi_status vi_result_hypers(vi_result *result, const vi_summary **list, size_t *count, vi_error *error);
VI_API vi_status vi_result_derived(vi_result *result, const vi_summary **list, size_t *count,
                                   vi_error *error);

/* The model's values at the points of the option predict. Row i of `points` holds the variables of the i-th.
 */
typedef struct {
  const char *const *names;
  vi_array points;
  const vi_summary *values;
  const vi_summary *observations; /* of a new datum at each point: the value plus the noise */
} vi_prediction;

/* A mode of a nonlinear model's posterior: its probability, and the m unknowns at its maximum. */
typedef struct {
  double weight;
  const double *x;
} vi_mode;

/* Returns the number of modes, most probable first; 0 unless several were found. */
VI_API size_t vi_result_modes(const vi_result *result, const vi_mode **modes);

/* NULL without that option. */
VI_API const vi_prediction *vi_result_prediction(const vi_result *result);

/* Looks a name up among the hyperparameters, then among the derived quantities. */
VI_API vi_status vi_result_summary(vi_result *result, const char *name, vi_summary *summary, vi_error *error);

/* The outlying rows, counted from 0. */
VI_API vi_status vi_result_outliers(vi_result *result, const size_t **rows, size_t *count, vi_error *error);

/* A posterior predictive check of the residuals. docs/checks.md defines each statistic. */
typedef struct {
  const char *name;
  double statistic;
  bool passed;
} vi_predictive_check;

typedef enum { VI_VERDICT_OK, VI_VERDICT_WARNING, VI_VERDICT_FAILURE } vi_verdict_level;

typedef struct {
  vi_verdict_level level;
  const char *name;   /* "ok", "warning" or "failure" */
  const char *caveat; /* why the method understates the error bars; or NULL */
  const vi_predictive_check *checks;
  size_t check_count;
} vi_verdict;

/* Runs the checks, and computes the outliers and the derived quantities. The warnings are then complete. */
VI_API vi_status vi_result_verdict(vi_result *result, const vi_verdict **verdict, vi_error *error);

/* The warning, or the reason for an automatic choice, at `index`; NULL past the last.
 * Asking for the verdict, the outliers or the derived quantities may add warnings. */
VI_API const char *vi_result_warning(const vi_result *result, size_t index);
VI_API const char *vi_result_reason(const vi_result *result, size_t index);

/* Each returns the length of its list. The profile needs the option profile-nu. */
VI_API size_t vi_result_profile(const vi_result *result, const vi_profile_point **points);
VI_API size_t vi_result_history(const vi_result *result, const vi_sweep **sweeps);

/* NULL for a result that was not sampled, and for one without the option check. */
VI_API const vi_chain_info *vi_result_chains(const vi_result *result);
VI_API const vi_check *vi_result_check(const vi_result *result);

/* A chain's draws, with a column for each variable; without values if there is no such chain. */
VI_API vi_array vi_result_chain(const vi_result *result, size_t chain);

/* One for each variable, in the order of those columns; none for a result that was not sampled. */
VI_API vi_status vi_result_diagnoses(vi_result *result, const vi_diagnosis **list, size_t *count,
                                     vi_error *error);

/* These fill the caller's row-major memory: m x m, m x m, and count x m.
 * The resolution matrix maps a true x to the mean that its noise-free data would give. */
VI_API vi_status vi_result_covariance(vi_result *result, double *covariance, vi_error *error);
VI_API vi_status vi_result_resolution(vi_result *result, double *resolution, vi_error *error);
VI_API vi_status vi_result_draws(vi_result *result, size_t count, unsigned long long seed, double *draws,
                                 vi_error *error);

/* The covariance of the unknowns and then of the extra columns' coefficients, which has extra_count more
 * rows. */
VI_API vi_status vi_result_full_covariance(vi_result *result, double *covariance, vi_error *error);

/* The log density of an error of Azzalini's skew-t noise, centred at its location. nu may be infinite. */
VI_API double vi_noise_log_density(double error, double sigma, double alpha, double nu);

#ifdef __cplusplus
}
#endif
#endif
