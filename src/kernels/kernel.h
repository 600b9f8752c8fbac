/* Kernels of integral equations of the first kind, d(t) = integral of k(t, x) f(x) dx. A kernel builds H from
 * the data's coordinates t and a grid in x. The whole model is
 *
 *   d = g(H(theta) f) + E(theta) z + noise,
 *
 * where g is the identity or the square, and theta holds a few nuisance parameters. */
#ifndef VI_KERNELS_KERNEL_H
#define VI_KERNELS_KERNEL_H

#include "assess/statistics.h"

typedef struct vi_kernel vi_kernel;

constexpr int VI_MAX_KERNEL_PARAMETERS = 3;
constexpr int VI_MAX_KERNEL_EXTRA_COLUMNS = 3;
constexpr int VI_MAX_KERNEL_ALTERNATIVES = 2;

/* A nuisance parameter, which has a flat prior within its bounds. */
typedef struct {
  const char *name;
  double value, lower, upper;
  double scale; /* a change over which the model is roughly linear */
} vi_kernel_parameter;

/* What the options say of the measurement. A value that is not given is NaN or nullptr. */
typedef struct {
  double temperature, viscosity, refractive_index, wavelength, angle;
  double t_unit;     /* in seconds */
  const double *irf; /* a value for each datum */
} vi_instrument;

/* A kernel, with the values that its rows depend on. */
typedef struct vi_kernel_spec {
  const vi_kernel *kernel;
  const char *formula; /* nullptr for a named kernel */
  vi_instrument instrument;
  double constant;     /* the number after the colon, or a factor that `rescale` adjusts */
  double t_factor;     /* converts t to the unit of the kernel's formula */
  double null_time;    /* the rows with a smaller t have the opposite sign */
  const double *table; /* of a special function */
  vi_kernel_parameter parameters[VI_MAX_KERNEL_PARAMETERS];
  size_t parameter_count; /* of those that are inferred; the others keep their values */
} vi_kernel_spec;

/* The data's coordinates, with their minimum and maximum. */
typedef struct {
  const double *t;
  size_t count;
  double min, max;
} vi_data_coordinates;

/* One complex data set. A kernel may rotate it onto the real axis, which sets `phase` and makes `imag`
 * nullptr; or it may supply default sigmas. */
typedef struct {
  const double *t;
  double *real, *imag;
  size_t count;
  double phase;
  double *default_sigmas;
  bool has_default_sigmas;
} vi_complex_data;

/* An unpenalised column that a kernel adds to H. */
typedef struct {
  const char *name;
  double (*evaluate)(const vi_kernel_spec *spec, double t, bool imaginary);
  bool is_nonnegative; /* its coefficient has the kernel's non-negativity bound */
  const char *keyword; /* the keyword in --extra that enables it; nullptr if it needs none */
  bool (*is_needed)(const vi_kernel_spec *spec, vi_data_coordinates points); /* nullptr if it always is */
} vi_extra_column;

/* A constant that the evidence selects, unless --extra is given. */
#define VI_CANDIDATE_BACKGROUND                                                                              \
  {.name = "background", .evaluate = vi_evaluate_constant_column, .keyword = "background"}

/* The usual header names of a kernel's columns. Each is a list that | separates, in order of preference, and
 * may be nullptr. Case, spaces, a unit and a leading minus sign are not part of a name. */
typedef struct {
  const char *t, *d, *imag, *sigma;
  const char *block; /* of the table, in a file with several */
} vi_column_names;

/* A value in this unit, times `factor`, plus `offset`, is the value in the option's unit. */
typedef struct {
  const char *names; /* a list that | separates */
  double factor, offset;
} vi_unit_conversion;

/* A number in a file's header that is the default of an option. */
typedef struct {
  const char *option;
  const char *names;           /* a list that | separates */
  vi_unit_conversion units[4]; /* the first is the option's own, and applies if the header gives none */
} vi_header_setting;

/* Fills one row of H, including the quadrature weights. */
typedef void vi_kernel_row_function(const vi_kernel_spec *spec, double t, const vi_grid *grid, double *row);

/* A kernel needs a name, and functions for its rows, its default grid and its derived quantities. The other
 * members may be zero. */
struct vi_kernel {
  const char *name;
  const char *parameter_name;  /* of the number after the colon, as in blur:WIDTH */
  const char *default_columns; /* the default column roles of a table with exactly this many columns */
  const char *default_ends;    /* the default of --ends */
  const char *equation;        /* the model, as plain UTF-8 text for the report */
  vi_column_names column_names;
  const vi_header_setting *header_settings; /* ends with an entry whose option is nullptr; or nullptr */
  /* The units of derived quantities, as NAME=UNIT,... A unit may refer to those of the data's columns as {t}
   * and {d}, and to the unit of the grid as {x}. `x` is the grid's own unit. `peak_area` stands for every
   * peakK_area, and so on. A quantity that is not listed has no known unit. */
  const char *units;
  bool has_two_axes;         /* the data and the unknowns are matrices, with the second index fastest */
  bool has_inversion_factor; /* the first of two axes has the kernel 1 + c k(t, x), where c is inferred */
  vi_kernel_row_function *fill_row;
  /* For a complex kernel. The rows of H are all the real parts, and then all the imaginary parts. */
  vi_kernel_row_function *fill_imaginary_row;
  /* Preprocesses complex data. Without it, the kernel accepts only real data. */
  vi_status (*prepare_complex_data)(vi_context *cx, vi_complex_data *data);
  /* In place of fill_row, if the rows depend on each other. `transpose` has a column for each row of H. */
  vi_status (*fill_matrix)(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                           const vi_grid *grid, vi_matrix transpose);
  bool is_squared; /* g is the square */
  /* Completes the spec from its instrument. It may replace the kernel by a related one. */
  vi_status (*prepare)(vi_context *cx, vi_pool *pool, vi_data_coordinates points, vi_kernel_spec *spec);
  /* Declares the nuisance parameters of one data set, in which NaN is missing, and estimates the spec's
   * values. */
  vi_status (*initialise)(vi_context *cx, vi_data_coordinates points, const double *data,
                          vi_kernel_spec *spec);
  /* Modifies copies of the spec into discrete alternatives that the data may prefer, and returns their
   * number. */
  size_t (*list_alternatives)(vi_data_coordinates points, const double *data, vi_kernel_spec *alternatives);
  /* Adjusts spec->constant, which only sets the scale of f, to an estimate of f and then z. Returns the
   * factor by which f changes. */
  double (*rescale)(const vi_grid *grid, const double *unknowns, vi_kernel_spec *spec);
  bool has_area_offset; /* the first extra coefficient is part of the integral of f */
  /* True if the data do not fall to zero at their ends, so that there is a background or f extends past the
   * default grid. */
  vi_status (*test_truncation)(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                               const double *data, bool *is_truncated);
  bool may_have_negative_peaks; /* the evidence may remove the non-negativity bound */
  vi_extra_column extra_columns[VI_MAX_KERNEL_EXTRA_COLUMNS];
  /* Computes the endpoints and the size of the default grid. */
  vi_status (*choose_default_grid)(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                                   double *first, double *last, size_t *size);
  /* Under log-smooth the default grid starts this many points earlier, so that a tail can extend there. */
  size_t tail_point_count;
  /* If set, the evidence chooses the default grid's last point and whether f is non-negative. This returns
   * the lower limit of that point. */
  double (*compute_min_extent)(vi_data_coordinates points);
  /* Appends the kernel's derived quantities to `list`. */
  vi_status (*add_quantities)(vi_context *cx, const vi_kernel_spec *spec, const vi_grid *grid,
                              vi_quantity_list *list);
  /* Appends values that it computes from the data, and warnings about the other derived quantities. */
  vi_status (*review_solution)(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                               vi_solution *solution, vi_summary_list *derived);
  /* If set, f is a non-negative distribution with peaks. The text names the derived quantities that are
   * biased by mass at an end of the grid, for the warning about it. */
  const char *edge_sensitive_quantities;
  vi_axis_labels labels; /* the default axis labels */
  bool has_log_grid;     /* the default grid is logarithmic */
  bool requires_nonnegative_t;
  bool requires_nonnegative_x;
};

extern const vi_kernel vi_blur_kernel, vi_abel_kernel, vi_saxs_kernel, vi_decay_kernel, vi_recovery_kernel,
    vi_laplace_kernel, vi_drt_kernel, vi_dls_kernel, vi_deer_kernel, vi_reconvolution_kernel, vi_t1t2_kernel,
    vi_t2t2_kernel, vi_dt2_kernel;

/* Parses NAME, NAME:PARAMETER, or a formula in t and x. */
vi_status vi_parse_kernel(vi_context *cx, const char *text, vi_kernel_spec *choice);
vi_data_coordinates vi_scan_coordinates(const double *t, size_t count);
vi_status vi_build_kernel_matrix(vi_context *cx, vi_pool *pool, const vi_kernel_spec *spec,
                                 vi_data_coordinates points, const vi_grid *grid, vi_matrix *matrix);

/* Copies the rows that are not missing, in ascending order of t, to the columns t and d of a new matrix. */
vi_status vi_sort_data(vi_context *cx, vi_pool *pool, vi_data_coordinates points, const double *data,
                       vi_matrix *sorted);

/* Appends the derived quantity `area`, the integral of f. `spec` is unused. */
vi_status vi_add_area(vi_context *cx, const vi_kernel_spec *spec, const vi_grid *grid,
                      vi_quantity_list *list);

/* Appends `mean`, the mean of x under the density f. */
vi_status vi_add_mean(vi_context *cx, const vi_grid *grid, vi_quantity_list *list);

/* Appends `area`, `mean` and `log_mean`. */
vi_status vi_add_decay_quantities(vi_context *cx, const vi_kernel_spec *spec, const vi_grid *grid,
                                  vi_quantity_list *list);

/* A `rescale` function that gives f an integral of 1, if spec->constant multiplies H. */
double vi_normalise_area(const vi_grid *grid, const double *unknowns, vi_kernel_spec *spec);

/* Fills a row with exp(-t / x), or with exp(-t x), times the quadrature weights. */
void vi_fill_exponentials(double t, bool x_is_rate, const vi_grid *grid, double *row);

/* Rotates a complex signal so that its largest values are real and positive. */
vi_status vi_correct_decay_phase(vi_context *cx, vi_complex_data *data);

/* The extra column of a real constant: 1 in a real row, and 0 in an imaginary one. */
double vi_evaluate_constant_column(const vi_kernel_spec *spec, double t, bool imaginary);

/* Converts a row for a density per unit x to one for the grid's unknowns, which on a logarithmic grid are a
 * density per unit ln x. */
void vi_convert_row_to_grid_density(const vi_grid *grid, double *row);

#endif
