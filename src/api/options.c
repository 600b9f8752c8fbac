#include "api/options.h"

#include "base/text.h"
#include <math.h>
#include <string.h>

typedef enum { FLAG, TEXT, TEXT_LIST, CHOICE, NUMBER, INTEGER, GAMMA } option_type;

typedef struct {
  double min, max;
  const char *words;
} range;

typedef struct {
  vi_option_info info;
  option_type type;
  size_t offset, size;
  bool remodels;
  const range *range;
} option;

static const range POSITIVE = {1e-150, 1e150, "a positive number"};
static const range NOT_NEGATIVE = {0, 1e150, "a number that is not negative"};
static const range FRACTION = {1e-300, 1 - 1e-9, "a number between 0 and 1"};
static const range BELOW_TWO = {1e-300, 2 - 1e-15, "a number between 0 and 2"};
static const range UNIT_INTERVAL = {0, 1, "a number from 0 to 1"};
static const range NU_RANGE = {0.05, 1e6, "a number from 0.05 to 1e6"};
static const range NU_MIN_RANGE = {0, 1000, "a number from 0 to 1000"};
static const range RATE = {1e-4, 100, "a number from 1e-4 to 100"};
static const range ALPHA_RANGE = {-100, 100, "a number from -100 to 100"};
static const range COUNT = {1, 1e9, "a whole number from 1 to 1e9"};
static const range SMALL_COUNT = {1, VI_MAX_CHAINS, "a whole number from 1 to 1024"};
static const range DRAWS = {10, 1e9, "a whole number from 10 to 1e9"};
static const range AXIS = {-VI_MAX_AXES, VI_MAX_AXES - 1, "a whole number from -3 to 2"};
static const range SEED = {0, 9e15, "a whole number from 0 to 9e15"};

enum { SOLVE = VI_FOR_SOLVE, DEMO = VI_FOR_DEMO, FIT = VI_FOR_FIT };
enum { FILES = SOLVE | FIT, LINEAR = SOLVE | DEMO, ANY = FILES | DEMO };
enum { KEEPS, RESETS };

#define OPTION(name, field, type, range, argument, fallback, scope, remodels, help)                          \
  {{name, argument, fallback, help, scope}, type,     offsetof(vi_options, field),                           \
   sizeof vi_default_options.field,         remodels, range}

static const option OPTIONS[] = {
    OPTION("matrix", matrix, TEXT, nullptr, "FILE", nullptr, SOLVE, RESETS,
           "The matrix H, with a row for each datum and a column for each unknown."),
    OPTION("kernel", kernel, TEXT, nullptr, "NAME", nullptr, SOLVE, RESETS,
           "Build H from a kernel: decay, recovery, laplace, drt, saxs, abel, dls, deer, t1t2, t2t2, dt2, "
           "blur:WIDTH, or a "
           "formula in t "
           "and x."),
    OPTION("irf", irf, TEXT, nullptr, "FILE", nullptr, SOLVE, RESETS,
           "For the decay kernel: the instrument response at the times of the data, with which the decay is "
           "convolved."),
    OPTION("t2", t2, TEXT, nullptr, "A:B:N|log:A:B:N|FILE", nullptr, SOLVE, RESETS,
           "For a kernel with two axes: the coordinates of the data along the second."),
    OPTION("grid2", grid2, TEXT, nullptr, "A:B:N|log:A:B:N|FILE", nullptr, SOLVE, RESETS,
           "For a kernel with two axes: the coordinates of the unknowns along the second."),
    OPTION("t-unit", t_unit, TEXT, nullptr, "s|ms|us|ns", nullptr, SOLVE, RESETS,
           "The unit of t. The default is the file's, else ms for dls and us for deer."),
    OPTION("temperature", temperature, NUMBER, &POSITIVE, "KELVIN", nullptr, SOLVE, RESETS,
           "For dls: the sample's temperature."),
    OPTION("viscosity", viscosity, NUMBER, &POSITIVE, "CENTIPOISE", nullptr, SOLVE, RESETS,
           "For dls: the solvent's viscosity."),
    OPTION("refractive-index", refractive_index, NUMBER, &POSITIVE, "NUMBER", nullptr, SOLVE, RESETS,
           "For dls: the solvent's refractive index."),
    OPTION("wavelength", wavelength, NUMBER, &POSITIVE, "NM", nullptr, SOLVE, RESETS,
           "For dls: the laser's wavelength in a vacuum."),
    OPTION("angle", angle, NUMBER, &POSITIVE, "DEGREES", nullptr, SOLVE, RESETS,
           "For dls: the scattering angle."),
    OPTION("psf", psf, TEXT, nullptr, "FILE", nullptr, SOLVE, RESETS,
           "Deconvolve: H is the convolution with this point-spread function, and the data are a signal, an "
           "image or a volume."),
    OPTION("boundary", boundary, CHOICE, nullptr, "reflect|periodic|zero|extend", nullptr, LINEAR, RESETS,
           "The boundary condition of a convolution. The default is extend, which assumes nothing of the "
           "exterior, or reflect with options that extend does not support."),
    OPTION("normalise-psf", normalise_psf, CHOICE, nullptr, "auto|true|false", "auto", SOLVE, RESETS,
           "Divide the psf by its sum. auto does so if it holds unsigned integers or is an image file."),
    OPTION("channel-axis", channel_axis, INTEGER, &AXIS, "N", nullptr, SOLVE, RESETS,
           "This axis of the data holds channels, such as colours, which are deconvolved separately. Axes "
           "count from 0, and -1 is the last."),
    OPTION("no-error-bars", no_error_bars, FLAG, nullptr, nullptr, nullptr, LINEAR, KEEPS,
           "Skip the sds and intervals of the image solver's unknowns."),
    OPTION("pixel-tables", pixel_tables, FLAG, nullptr, nullptr, nullptr, LINEAR, KEEPS,
           "Above a million pixels, --out still writes a row for each in its CSV and JSON files."),
    OPTION("mask", mask, TEXT, nullptr, "FILE", nullptr, SOLVE, KEEPS,
           "Treat the data as missing where this array is non-zero."),
    OPTION("model", model, TEXT, nullptr, "'Y ~ FORMULA'", nullptr, FIT, RESETS,
           "The data, and their nonlinear model: a formula in columns and parameters."),
    OPTION("start", start, TEXT, nullptr, "NAME=VALUE,...", nullptr, ANY, RESETS,
           "The parameters of a nonlinear model, and their initial values."),
    OPTION("fix", fix, TEXT, nullptr, "NAME=VALUE,...", nullptr, FIT | DEMO, RESETS,
           "Hold these parameters of a nonlinear model at the given values."),
    OPTION("shared", shared, TEXT, nullptr, "NAME,...", nullptr, FIT, RESETS,
           "Fit all groups or files jointly, with one value of these parameters for all of them."),
    OPTION("bounds", bounds, TEXT, nullptr, "NAME=LOW:HIGH,...", nullptr, ANY, RESETS,
           "Bounds on parameters. Either bound may be omitted."),
    OPTION("param-prior", param_prior, TEXT, nullptr, "NAME=DISTRIBUTION(A,B),...", nullptr, FIT | DEMO,
           RESETS,
           "Priors on parameters: normal(MEAN,SD), gamma(SHAPE,RATE) or lognormal(MEANLOG,SDLOG). The "
           "default is flat."),
    OPTION("log-errors", settings.log_errors, FLAG, nullptr, nullptr, nullptr, FIT | DEMO, KEEPS,
           "Multiplicative errors in a nonlinear model: the noise family applies to their logarithms."),
    OPTION("derive", derive, TEXT, nullptr, "NAME=FORMULA,...", nullptr, ANY, RESETS,
           "Report these functions of the parameters."),
    OPTION("predict", predict, TEXT, nullptr, "NAME=A:B:N,...", nullptr, FIT, RESETS,
           "Report the model at these values of its variables."),
    OPTION("grid", grid, TEXT, nullptr, "A:B:N|log:A:B:N|FILE", nullptr, LINEAR, RESETS,
           "The coordinates of the unknowns. With a kernel, the default is the range that the data resolve."),
    OPTION("shape", shape, TEXT, nullptr, "20x100", nullptr, LINEAR, RESETS,
           "The unknowns form a 2-D or 3-D array, with the last index fastest."),
    OPTION("spacing", spacing, TEXT, nullptr, "5x25", nullptr, LINEAR, RESETS,
           "The size of a cell along each axis, in any unit. The default is cubic cells."),
    OPTION("points", points, TEXT, nullptr, "FILE", nullptr, LINEAR, RESETS,
           "The unknowns lie at scattered points: a row of 1 to 3 coordinates for each."),
    OPTION("cell-weights", cell_weights, TEXT, nullptr, "auto|none|FILE", nullptr, LINEAR, RESETS,
           "Depth weighting: the prior applies to x times these weights. auto takes powers of the column "
           "norms of H, and is the default of --prior auto on several axes or on points."),
    OPTION("columns", columns, TEXT, nullptr, "t=1,d=NAME,sigma=3", nullptr, FILES, KEEPS,
           "The roles t, d, imag, sigma and noise-group of the data file's columns, each by number, header "
           "name or formula."),
    OPTION("where", where, TEXT, nullptr, "CONDITIONS", nullptr, FILES, KEEPS,
           "Use only the rows that meet all of these, as in c1>0.01,sex=F."),
    OPTION("by", by, TEXT, nullptr, "COLUMN", nullptr, FILES, KEEPS,
           "One fit for each value in this column."),
    OPTION("each", each, FLAG, nullptr, nullptr, nullptr, SOLVE, KEEPS,
           "Every data column is a separate data set, and H is factorised once."),
    OPTION("smooth-sets", smooth_sets, FLAG, nullptr, nullptr, nullptr, FILES, KEEPS,
           "Joins an ordered series of data sets with a penalty across them, whose weight is inferred."),
    OPTION("decimal", decimal, CHOICE, nullptr, "auto|point|comma", "auto", ANY | VI_FOR_DIAGNOSE, KEEPS,
           "The decimal mark, for text files in which it is ambiguous."),
    OPTION("prior", prior, TEXT, nullptr,
           "auto|adaptive|log-smooth|matern|edges|spikes|identity|diff1|diff2|tv|sparse|none|FILE", nullptr,
           ANY, RESETS,
           "The prior, or a penalty matrix L. The default, auto, averages over priors by their evidence."),
    OPTION("penalty", penalties, TEXT_LIST, nullptr, "identity|diff1[:AXIS]|diff2[:AXIS]|FILE", nullptr,
           LINEAR, RESETS,
           "In place of --prior: one term of a sum of penalties, each with its own inferred weight. Repeat "
           "it, up to four times. Axes count from 1."),
    OPTION("ends", ends, TEXT, nullptr, "free|zero|periodic|reflect", nullptr, ANY, RESETS,
           "The prior's boundary condition at both ends, or at each end as in free,zero. The default is the "
           "kernel's or the psf's, else free."),
    OPTION("prior-mean", prior_mean, TEXT, nullptr, "NUMBER|FILE", nullptr, ANY, RESETS,
           "The x at which the prior's penalty is zero."),
    OPTION("extra", extra, TEXT, nullptr, "FORMULAS|FILE", nullptr, LINEAR, RESETS,
           "Unpenalised columns, such as a background: formulas in t, as in 1,t, or a file."),
    OPTION("nonneg", nonneg, FLAG, nullptr, nullptr, nullptr, ANY, RESETS,
           "Constrain the unknowns to be non-negative. This is the default for decay, recovery, laplace and "
           "drt."),
    OPTION("no-nonneg", no_nonneg, FLAG, nullptr, nullptr, nullptr, ANY, RESETS,
           "Remove a kernel's default non-negativity constraint."),
    OPTION("lower", lower, TEXT, nullptr, "NUMBER|FILE", nullptr, ANY, RESETS,
           "Lower bounds on the unknowns."),
    OPTION("upper", upper, TEXT, nullptr, "NUMBER|FILE", nullptr, ANY, RESETS,
           "Upper bounds on the unknowns."),
    OPTION("noise", settings.noise, CHOICE, nullptr, "auto|gaussian|t|skew-normal|skew-t|poisson", "auto",
           ANY, KEEPS, "The noise family. auto selects the simplest that the evidence supports."),
    OPTION("gain", settings.gain, NUMBER, &POSITIVE, "NUMBER", nullptr, LINEAR, KEEPS,
           "For Poisson noise: the value of one count, in the units of the data. By default the data are "
           "counts."),
    OPTION("read-noise", settings.read_noise, NUMBER, &NOT_NEGATIVE, "NUMBER", nullptr, LINEAR, KEEPS,
           "For Poisson noise: the sd of the detector's read noise, in the units of the data."),
    OPTION("background", settings.background, NUMBER, &NOT_NEGATIVE, "NUMBER", nullptr, LINEAR, KEEPS,
           "A known constant that the data hold besides H x."),
    OPTION("correlation", correlation, TEXT, nullptr, "auto|none|ar1|stationary|FILE", nullptr, ANY, RESETS,
           "Correlation between rows, or a covariance known up to a factor. The default is auto with "
           "automatic noise, real data and a free sigma, else none."),
    OPTION("scale-model", scale_model, TEXT, nullptr, "auto|none|fitted|smooth|power:COLUMN|exp:COLUMN",
           nullptr, ANY, RESETS,
           "How the noise's scale varies between rows: with the fitted value, along the data, or as a power "
           "or an exponential of a column. The default is auto with automatic noise and a free sigma, else "
           "none."),
    OPTION("trust-sigma", settings.trust_sigma, FLAG, nullptr, nullptr, nullptr, ANY, KEEPS,
           "Treat the sigma column or the covariance as exact, and estimate no common factor."),
    OPTION("method", settings.method, CHOICE, nullptr, "refined|vb|vb-point|map|tikhonov|lsq|mcmc", "refined",
           ANY, KEEPS, "The inference method."),
    OPTION("rule", settings.rule, CHOICE, nullptr, "gcv|lcurve|discrepancy", nullptr, ANY, KEEPS,
           "How tikhonov chooses eta when it is not fixed. The default is gcv."),
    OPTION("sigma", settings.sigma, NUMBER, &POSITIVE, "NUMBER", nullptr, ANY, KEEPS,
           "Fix the noise scale; with a sigma column, its factor."),
    OPTION("eta", settings.eta, NUMBER, &NOT_NEGATIVE, "NUMBER", nullptr, ANY, KEEPS,
           "Fix eta, the regularisation weight in |Hx-d|^2 + eta |Lx|^2."),
    OPTION("lambda", settings.lambda, NUMBER, &NOT_NEGATIVE, "NUMBER", nullptr, ANY, KEEPS,
           "Fix the prior's precision, lambda = eta / sigma^2."),
    OPTION("nu", settings.nu, NUMBER, &NU_RANGE, "NUMBER", nullptr, ANY, KEEPS,
           "Fix the degrees of freedom of t or skew-t noise."),
    OPTION("alpha", settings.alpha, NUMBER, &ALPHA_RANGE, "NUMBER", nullptr, ANY, KEEPS,
           "Fix the skewness of skew-normal or skew-t noise."),
    OPTION("centre", settings.centre, CHOICE, nullptr, "mode|location|mean", nullptr, ANY, KEEPS,
           "The point of skewed noise that counts as zero error. The default is mode."),
    OPTION("nu-min", settings.nu_min, NUMBER, &NU_MIN_RANGE, "NUMBER", nullptr, ANY, KEEPS,
           "The prior on nu is this plus an exponential. The default is 0.5."),
    OPTION("nu-rate", settings.nu_rate, NUMBER, &RATE, "NUMBER", nullptr, ANY, KEEPS,
           "The rate of the exponential in the prior on nu. The default is 0.1."),
    OPTION("profile-nu", settings.profile_nu, FLAG, nullptr, nullptr, nullptr, ANY, KEEPS,
           "Also report the evidence at fixed values of nu."),
    OPTION("lambda-prior", settings.lambda_prior, GAMMA, nullptr, "SHAPE,RATE", nullptr, ANY, KEEPS,
           "A Gamma prior on lambda. The default is flat in log lambda."),
    OPTION("tau-prior", settings.tau_prior, GAMMA, nullptr, "SHAPE,RATE", nullptr, ANY, KEEPS,
           "A Gamma prior on tau = 1 / sigma^2. The default is flat in log tau."),
    OPTION("preset", settings.preset, CHOICE, nullptr, "default|published", "default", ANY, KEEPS,
           "Use the hyperpriors of the published method. They depend on the units."),
    OPTION("adapt", settings.adapt, NUMBER, &BELOW_TWO, "D", nullptr, ANY, KEEPS,
           "Strengthen the prior on lambda as the noise decreases, at a rate 0 < D < 2."),
    OPTION("start-eta", settings.start_eta, NUMBER, &POSITIVE, "NUMBER", nullptr, ANY, KEEPS,
           "The initial eta of vb, vb-point or map. The default is the best fixed point of vb."),
    OPTION("max-iter", settings.max_iter, INTEGER, &COUNT, "N", "10000", ANY, KEEPS,
           "The maximum number of iterations of a fit. An MCMC chain may take ten times as many. It also "
           "scales the krylov engine's limit on conjugate-gradient iterations."),
    OPTION("tol", settings.tol, NUMBER, &FRACTION, "NUMBER", "1e-9", ANY, KEEPS,
           "The convergence tolerance of vb, on the relative change in one iteration."),
    OPTION("check", check, FLAG, nullptr, nullptr, nullptr, ANY, KEEPS,
           "Also run MCMC, and report the largest differences between the two results."),
    OPTION("draws", settings.draws, INTEGER, &DRAWS, "N", nullptr, ANY, KEEPS,
           "The number of draws in each chain. By default the chains run until they converge. On the krylov "
           "engine, the number of solves that estimate the sds."),
    OPTION("chains", settings.chains, INTEGER, &SMALL_COUNT, "N", nullptr, ANY, KEEPS,
           "The number of chains. The default is 4."),
    OPTION("engine", settings.engine, CHOICE, nullptr, "auto|lowrank|dense|fourier|sparse|krylov|cholesky",
           "auto", ANY, RESETS, "The linear-algebra back end."),
    OPTION("device", device, CHOICE, nullptr, "auto|cpu|cuda", "auto", ANY, RESETS,
           "Where dense linear algebra runs. auto takes a GPU for an H that is in its memory."),
    OPTION("threads", threads, INTEGER, &SMALL_COUNT, "N", nullptr, ANY | VI_FOR_DIAGNOSE, KEEPS,
           "The maximum number of threads. The default is OpenMP's."),
    OPTION("seed", settings.seed, INTEGER, &SEED, "N", "1", ANY, KEEPS,
           "The random seed of the sampler, the krylov engine, and a demo's noise."),
    OPTION("level", settings.level, NUMBER, &FRACTION, "NUMBER", "0.95", ANY, KEEPS,
           "The probability of each credible interval."),
    OPTION("area", area, TEXT, nullptr, "A:B", nullptr, LINEAR, RESETS,
           "Report the integral of the solution from A to B. Separate several ranges with commas."),
    OPTION("functional", functional, TEXT, nullptr, "FILE", nullptr, LINEAR, RESETS,
           "Report weighted sums of the unknowns, one for each row of weights."),
    OPTION("title", title, TEXT, nullptr, "TEXT", nullptr, ANY | VI_FOR_DIAGNOSE, KEEPS,
           "The report's title."),
    OPTION("x-label", x_label, TEXT, nullptr, "TEXT", nullptr, ANY, KEEPS,
           "The axis label of the unknowns' coordinates."),
    OPTION("y-label", y_label, TEXT, nullptr, "TEXT", nullptr, ANY, KEEPS, "The axis label of the solution."),
    OPTION("t-label", t_label, TEXT, nullptr, "TEXT", nullptr, ANY, KEEPS,
           "The axis label of the data's coordinates. The default is their column's name."),
    OPTION("d-label", d_label, TEXT, nullptr, "TEXT", nullptr, ANY, KEEPS,
           "The axis label of the data. The default is their column's name."),
    OPTION("noise-level", noise_level, NUMBER, &NOT_NEGATIVE, "NUMBER", nullptr, DEMO, KEEPS,
           "The noise scale, as a fraction of the largest noise-free datum. The default is 0.01, or the "
           "demo's own."),
    OPTION("outlier-share", outlier_share, NUMBER, &UNIT_INTERVAL, "NUMBER", nullptr, DEMO, KEEPS,
           "The fraction of the data that are outliers, with errors as large as the largest datum."),
    OPTION("size", size, TEXT, nullptr, "N|NxM", nullptr, DEMO, KEEPS,
           "The numbers of data and unknowns of a 1-D test problem. The default is 200x100. For an image, "
           "its rows and columns; the default is 128."),
};

const vi_options vi_default_options = {
    .boundary = VI_UNSET,
    .channel_axis = NAN,
    .outlier_share = NAN,
    .noise_level = NAN,
    .threads = NAN,
    .temperature = NAN,
    .viscosity = NAN,
    .refractive_index = NAN,
    .wavelength = NAN,
    .angle = NAN,
    .settings = VI_DEFAULT_SETTINGS,
};

const vi_option_info *vi_option_at(size_t index) {
  return index < VI_COUNT(OPTIONS) ? &OPTIONS[index].info : nullptr;
}

static bool parse_ranged(const option *entry, const char *text, double *field) {
  double value;
  if (!vi_parse_number(text, &value) || value < entry->range->min || value > entry->range->max ||
      (entry->type == INTEGER && value != floor(value)))
    return false;
  *field = value;
  return true;
}

static bool parse_gamma(vi_pool *pool, const char *text, vi_gamma *field) {
  const vi_string_list words = vi_split_string(pool, text, ',');
  vi_gamma parsed;
  if (words.count != 2 || !vi_parse_number(words.items[0], &parsed.shape) ||
      !vi_parse_number(words.items[1], &parsed.rate) || parsed.shape < 0 || parsed.rate < 0)
    return false;
  *field = parsed;
  return true;
}

static const char *get_choices(const option *entry) {
  return entry->type == FLAG ? "false|true" : entry->info.argument;
}

static bool parse_value(vi_pool *pool, const option *entry, const char *text, void *field) {
  if (entry->range)
    return parse_ranged(entry, text, field);
  if (entry->type == GAMMA)
    return parse_gamma(pool, text, field);
  if (entry->type == TEXT_LIST) {
    vi_text_list *list = field;
    if (*text)
      list->items[list->count++] = vi_format_string(pool, "%s", text);
    return *text;
  }
  if (entry->type == TEXT) {
    if (*text)
      *(const char **)field = vi_format_string(pool, "%s", text);
    return *text;
  }
  const int choice = vi_find_choice(get_choices(entry), text);
  if (choice >= 0 && entry->type == FLAG)
    *(bool *)field = choice;
  else if (choice >= 0)
    *(int *)field = choice;
  return choice >= 0;
}

static const char *describe_valid_values(const option *entry) {
  if (entry->type == GAMMA)
    return "SHAPE,RATE: two numbers that are not negative";
  return entry->range ? entry->range->words : get_choices(entry);
}

static const char CORRELATION_MODELS[] = "auto|none|ar1|stationary";

bool vi_is_correlation_model(const char *text) { return vi_find_choice(CORRELATION_MODELS, text) >= 0; }

/* A covariance from a file is whitened away, so that no correlation is left to model. */
static vi_correlation_choice parse_correlation(const char *text) {
  if (!text)
    return VI_CORRELATION_DEFAULT;
  const int choice = vi_find_choice(CORRELATION_MODELS, text);
  return choice >= 0 ? (vi_correlation_choice)choice : VI_CORRELATION_NONE;
}

/* Any other text names a column, and is validated when the model is built. */
static vi_scale_choice parse_scale_model(const char *text) {
  if (!text)
    return VI_SCALE_DEFAULT;
  const int choice = vi_find_choice("auto|none|fitted|smooth", text);
  return choice >= 0 ? (vi_scale_choice)choice : VI_SCALE_COLUMN;
}

vi_status vi_set_option(vi_context *cx, vi_pool *pool, vi_options *options, const char *name,
                        const char *value, bool *remodels) {
  const option *entry = OPTIONS, *end = OPTIONS + VI_COUNT(OPTIONS);
  while (entry < end && strcmp(entry->info.name, name) != 0)
    entry++;
  if (entry == end)
    return VI_INPUT_ERROR(cx, "there is no option '%s'", name);
  void *field = (char *)options + entry->offset;
  *remodels = entry->remodels;
  if (field == &options->correlation)
    options->settings.correlation = (int)parse_correlation(value);
  if (field == &options->scale_model)
    options->settings.scale_model = (int)parse_scale_model(value);
  if (!value) {
    memcpy(field, (const char *)&vi_default_options + entry->offset, entry->size);
    return VI_OK;
  }
  if (entry->type == TEXT_LIST && ((vi_text_list *)field)->count == VI_MAX_PENALTIES)
    return VI_INPUT_ERROR(cx, "--%s may be given at most %d times", name, VI_MAX_PENALTIES);
  const bool valid = parse_value(pool, entry, value, field);
  VI_TRY(vi_check_allocation(cx, pool));
  return valid ? VI_OK
               : VI_INPUT_ERROR(cx, "--%s takes %s, not '%s'", name, describe_valid_values(entry), value);
}
