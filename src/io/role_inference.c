/* Infers the roles of a table's columns when --columns is not given: from the header's names where they are
 * conventional, and from the order of the remaining columns. */
#include "io/roles.h"

#include "base/text.h"
#include "io/names.h"
#include <limits.h>
#include <math.h>
#include <string.h>

static constexpr size_t AMBIGUOUS = VI_NO_COLUMN - 1;
/* The relative difference up to which a column counts as the modulus of two others, allowing for rounding. */
static constexpr double MODULUS_TOLERANCE = 1e-3;

static const char *const ROLE_KEYS[VI_ROLE_COUNT] = {
    [VI_ROLE_T] = "t", [VI_ROLE_D] = "d", [VI_ROLE_SIGMA] = "sigma", [VI_ROLE_IMAG] = "imag"};

#define REAL_NAMES "re|real|rez|zre|zreal|z'"
#define IMAGINARY_NAMES "im|imag|imaginary|imz|zim|zimg|zimag|z''"
#define FREQUENCY_NAMES "freq|frequency|hz"

/* In lower case, without units. */
static const char *const COMMON_NAMES[VI_ROLE_COUNT] = {
    [VI_ROLE_T] =
        ("t|time|tau|delay|lag|seconds|ms|q|x|r|radius|position|distance|depth|wavelength|" FREQUENCY_NAMES),
    [VI_ROLE_D] = ("d|signal|intensity|iq|amplitude|counts|" REAL_NAMES),
    [VI_ROLE_SIGMA] = "sigma|sd|std|stdev|stddev|stderr|err|error|errors|uncertainty|dy",
    [VI_ROLE_IMAG] = IMAGINARY_NAMES};

/* An impedance analyser's export also has a time, an amplitude and an error code. */
static const char *const IMPEDANCE_NAMES[VI_ROLE_COUNT] = {
    [VI_ROLE_T] = ("f|" FREQUENCY_NAMES), [VI_ROLE_D] = REAL_NAMES, [VI_ROLE_IMAG] = IMAGINARY_NAMES};

/* From the most specific comparison to the least. */
typedef enum { MATCH_FULL_NAME, MATCH_WITHOUT_UNIT, MATCH_ANY_WORD, MATCH_LEVELS } match_level;

typedef struct {
  const vi_table *table;
  const char *const *role_names;
  const char *kernel_names[VI_ROLE_COUNT]; /* in order of preference; they precede `role_names` */
  const size_t *candidates;
  size_t candidate_count;
  size_t columns[VI_ROLE_COUNT]; /* VI_NO_COLUMN where unassigned */
} role_inference;

/* A single letter counts only as the first word, as in t_ms. */
static bool has_listed_word(const char *choices, const char *name) {
  const size_t length = strcspn(name, "([/");
  for (size_t start = 0, end; start < length; start = end + 1) {
    for (end = start; end < length && vi_is_word_character(name[end]);)
      end++;
    if ((start == 0 || end - start > 1) && vi_find_name_key(choices, name + start, end - start) >= 0)
      return true;
  }
  return false;
}

static size_t get_compared_length(match_level level, const char *name) {
  return strcspn(name, level == MATCH_FULL_NAME ? "/" : "([/");
}

static bool matches_role(const role_inference *inference, vi_role role, match_level level, const char *name) {
  const char *const *names = inference->role_names;
  name = vi_skip_minus_sign(name);
  if (level != MATCH_ANY_WORD)
    return vi_find_name_key(names[role], name, get_compared_length(level, name)) >= 0;
  /* signal_error is not the signal, and time_error is not the signal's error. */
  const bool is_qualified =
      has_listed_word(names[VI_ROLE_SIGMA], name) || has_listed_word(names[VI_ROLE_IMAG], name);
  const bool is_excluded = role <= VI_ROLE_D ? is_qualified : has_listed_word(names[VI_ROLE_T], name);
  return !is_excluded && has_listed_word(names[role], name);
}

static bool is_assigned(const role_inference *inference, size_t column) {
  for (vi_role role = 0; role < VI_ROLE_COUNT; role++)
    if (inference->columns[role] == column)
      return true;
  return false;
}

/* The candidate with the kernel's most preferred name for the role, or VI_NO_COLUMN if that is not unique. */
static size_t find_preferred_column(const role_inference *inference, vi_role role) {
  size_t found = VI_NO_COLUMN;
  int best_rank = INT_MAX;
  for (match_level level = 0; level < MATCH_ANY_WORD && best_rank == INT_MAX; level++)
    for (size_t k = 0; k < inference->candidate_count; k++) {
      const size_t column = inference->candidates[k];
      const char *name = vi_get_column_name(inference->table, column);
      if (!name || is_assigned(inference, column))
        continue;
      name = vi_skip_minus_sign(name);
      const int rank =
          vi_find_name_key(inference->kernel_names[role], name, get_compared_length(level, name));
      if (rank < 0 || rank > best_rank)
        continue;
      found = rank < best_rank ? column : VI_NO_COLUMN;
      best_rank = rank;
    }
  return found;
}

/* The candidate whose name has the role; VI_NO_COLUMN if there is none, and AMBIGUOUS if there are several.
 */
static size_t find_named_column(const role_inference *inference, vi_role role) {
  size_t found = find_preferred_column(inference, role);
  for (match_level level = 0; level < MATCH_LEVELS && found == VI_NO_COLUMN; level++)
    for (size_t k = 0; k < inference->candidate_count; k++) {
      const size_t column = inference->candidates[k];
      const char *name = vi_get_column_name(inference->table, column);
      if (name && !is_assigned(inference, column) && matches_role(inference, role, level, name))
        found = found == VI_NO_COLUMN ? column : AMBIGUOUS;
    }
  return found;
}

static void assign_by_name(role_inference *inference, vi_role role) {
  const size_t column = find_named_column(inference, role);
  inference->columns[role] = column == AMBIGUOUS ? VI_NO_COLUMN : column;
}

/* y is the data only beside a column that is named as t: alone, it may be a coordinate. */
static void assign_y_as_data(role_inference *inference) {
  const bool has_t =
      inference->columns[VI_ROLE_T] != VI_NO_COLUMN || find_named_column(inference, VI_ROLE_T) < AMBIGUOUS;
  if (!has_t || inference->columns[VI_ROLE_D] != VI_NO_COLUMN ||
      find_named_column(inference, VI_ROLE_D) == AMBIGUOUS)
    return;
  role_inference with_y = *inference;
  with_y.role_names = (const char *[VI_ROLE_COUNT]){[VI_ROLE_D] = "y"};
  assign_by_name(&with_y, VI_ROLE_D);
  inference->columns[VI_ROLE_D] = with_y.columns[VI_ROLE_D];
}

/* A column of text that is named as the data, such as "1.5 V" throughout, must not leave another to be d. */
static vi_status check_named_text_columns(vi_context *cx, const role_inference *inference) {
  const vi_table *table = inference->table;
  for (size_t j = 0; inference->columns[VI_ROLE_D] == VI_NO_COLUMN && j < table->values.cols; j++) {
    const char *name = vi_get_column_name(table, j);
    if (name && matches_role(inference, VI_ROLE_D, MATCH_WITHOUT_UNIT, name))
      VI_TRY(vi_check_numeric_column(cx, table, j, true));
  }
  return VI_OK;
}

static bool is_increasing(const vi_table *table, size_t column) {
  for (size_t i = 1; i < table->values.rows; i++)
    if (!(VI_AT(table->values, i, column) > VI_AT(table->values, i - 1, column)))
      return false;
  return true;
}

static bool is_integer_column(const vi_table *table, size_t column) {
  for (size_t i = 0; i < table->values.rows; i++)
    if (VI_AT(table->values, i, column) != floor(VI_AT(table->values, i, column)))
      return false;
  return true;
}

/* The unnamed index of R or pandas is t if it is not integer, or if no other column can be. */
static bool is_unused_index(const role_inference *inference, vi_role_request request) {
  if (inference->candidate_count < 2 || inference->candidates[0] != 0 ||
      !vi_has_index_column(inference->table))
    return false;
  if (!request.kernel)
    return true;
  if (inference->candidate_count == 2 || !is_integer_column(inference->table, 0))
    return false;
  return !request.each || find_named_column(inference, VI_ROLE_T) < AMBIGUOUS ||
         is_increasing(inference->table, inference->candidates[1]);
}

/* The roles that the candidates have by their order. */
static size_t list_positional_roles(vi_role_request request, size_t candidate_count,
                                    vi_role roles[static 3]) {
  size_t count = 0;
  if (request.kernel)
    roles[count++] = VI_ROLE_T;
  if (request.each)
    return count;
  roles[count++] = VI_ROLE_D;
  const char *defaults = request.kernel && candidate_count == 3 ? request.kernel->default_columns : nullptr;
  if (defaults && strstr(defaults, "imag"))
    roles[count++] = VI_ROLE_IMAG;
  else if (defaults && strstr(defaults, "sigma"))
    roles[count++] = VI_ROLE_SIGMA;
  return count;
}

/* Gives the unnamed roles to the unassigned candidates. False if their numbers differ. */
static bool assign_by_order(role_inference *inference, const vi_role *roles, size_t role_count,
                            bool allow_extra) {
  size_t k = 0;
  for (size_t r = 0; r <= role_count; r++) {
    while (k < inference->candidate_count && is_assigned(inference, inference->candidates[k]))
      k++;
    if (r == role_count || inference->columns[roles[r]] != VI_NO_COLUMN)
      continue;
    if (k == inference->candidate_count)
      return false;
    inference->columns[roles[r]] = inference->candidates[k];
  }
  return allow_extra || k == inference->candidate_count;
}

/* A single name may be a word of a title, such as "Signal decay". It does not outweigh a first column that
 * increases where the named t does not. */
static bool contradicts_values(const role_inference *inference) {
  return is_increasing(inference->table, inference->candidates[0]) &&
         !is_increasing(inference->table, inference->columns[VI_ROLE_T]);
}

static const char *format_roles(vi_pool *pool, const role_inference *inference) {
  char text[120] = "";
  for (vi_role role = 0; role < VI_ROLE_COUNT; role++) {
    const size_t column = inference->columns[role];
    if (column == VI_NO_COLUMN)
      continue;
    const char *name = vi_get_column_name(inference->table, column);
    const bool is_negated = role == VI_ROLE_IMAG && name && vi_skip_minus_sign(name) != name; /* -Im(Z) */
    vi_append_formatted(text, sizeof text, "%s%s=%s%zu", *text ? "," : "", ROLE_KEYS[role],
                        is_negated ? "-c" : "", column + 1);
  }
  return vi_format_string(pool, "%s", text);
}

static vi_status report_undetermined_roles(vi_context *cx, const role_inference *inference,
                                           vi_role_request request) {
  const char *example = request.kernel ? "--columns t=1,d=2" : "--columns d=2, or use --each";
  return vi_report_column_error(cx, inference->table, "say which column is which, as in ", example);
}

/* True if the last of four candidates is the modulus of the two before it. */
static bool has_modulus_column(const role_inference *inference) {
  const vi_matrix values = inference->table->values;
  const size_t *columns = inference->candidates;
  if (inference->candidate_count != 4)
    return false;
  const double tolerance = MODULUS_TOLERANCE * vi_compute_max_abs(vi_view_columns(values, columns[3], 1));
  for (size_t i = 0; i < values.rows; i++) {
    const double modulus = hypot(VI_AT(values, i, columns[1]), VI_AT(values, i, columns[2]));
    if (!(fabs(modulus - VI_AT(values, i, columns[3])) < tolerance))
      return false;
  }
  return true;
}

/* A correlator writes a column for each channel, with zeros in those that are not used. d is their mean. */
static const char *format_channel_roles(vi_pool *pool, const role_inference *inference) {
  char sum[200] = "";
  size_t channel_count = 0;
  for (size_t k = 1; k < inference->candidate_count; k++) {
    const size_t column = inference->candidates[k];
    if (vi_compute_max_abs(vi_view_columns(inference->table->values, column, 1)) != 0)
      vi_append_formatted(sum, sizeof sum, channel_count++ ? "+c%zu" : "c%zu", column + 1);
  }
  const size_t t_number = inference->candidates[0] + 1;
  if (channel_count < 2)
    return vi_format_string(pool, "t=%zu,d=%s", t_number, channel_count ? sum : "2");
  return vi_format_string(pool, "t=%zu,d=(%s)/%zu", t_number, sum, channel_count);
}

/* For a table without names that has more columns than roles. Leaves `roles` nullptr if the layout is not
 * known. */
static vi_status infer_unnamed_layout(vi_context *cx, vi_pool *pool, const role_inference *inference,
                                      const vi_kernel *kernel, const char **roles,
                                      vi_warning_list *warnings) {
  const size_t *columns = inference->candidates;
  if (inference->table->names[0] || inference->candidate_count < 3)
    return VI_OK;
  if (kernel->prepare_complex_data && has_modulus_column(inference)) {
    *roles = vi_format_string(pool, "t=%zu,d=%zu,imag=%zu", columns[0] + 1, columns[1] + 1, columns[2] + 1);
  } else if (vi_equals_ignoring_case(kernel->default_columns, "t,d") && inference->table->has_usual_title) {
    *roles = format_channel_roles(pool, inference);
  } else if (vi_equals_ignoring_case(kernel->default_columns, "t,d")) {
    *roles = vi_format_string(pool, "t=%zu,d=%zu", columns[0] + 1, columns[1] + 1);
    vi_append_warning(
        pool, warnings,
        "of %zu columns without names, the first two were read as t and d; give --columns if that is wrong",
        inference->candidate_count);
  }
  return vi_check_allocation(cx, pool);
}

static role_inference start_inference(const vi_table *table, vi_role_request request,
                                      const size_t *candidates, size_t candidate_count) {
  const bool is_impedance = request.kernel && request.kernel->fill_imaginary_row;
  const vi_column_names names = request.kernel ? request.kernel->column_names : (vi_column_names){};
  role_inference inference = {.table = table,
                              .role_names = is_impedance ? IMPEDANCE_NAMES : COMMON_NAMES,
                              .kernel_names = {[VI_ROLE_T] = names.t,
                                               [VI_ROLE_D] = names.d,
                                               [VI_ROLE_SIGMA] = names.sigma,
                                               [VI_ROLE_IMAG] = names.imag},
                              .candidates = candidates,
                              .candidate_count = candidate_count};
  for (vi_role role = 0; role < VI_ROLE_COUNT; role++)
    inference.columns[role] = VI_NO_COLUMN;
  if (is_unused_index(&inference, request)) {
    inference.candidates++;
    inference.candidate_count--;
  }
  return inference;
}

vi_status vi_infer_roles(vi_context *cx, vi_pool *pool, const vi_table *table, vi_role_request request,
                         const size_t *candidates, size_t candidate_count, const char **roles,
                         bool *is_positional, vi_warning_list *warnings) {
  role_inference inference = start_inference(table, request, candidates, candidate_count);
  vi_role required[3];
  const size_t required_count = list_positional_roles(request, inference.candidate_count, required);
  for (size_t r = 0; r < required_count; r++)
    assign_by_name(&inference, required[r]);
  if (!request.each && inference.candidate_count > required_count) {
    if (request.kernel)
      assign_by_name(&inference, VI_ROLE_IMAG);
    else if (find_named_column(&inference, VI_ROLE_IMAG) != VI_NO_COLUMN)
      return vi_report_column_error(cx, table, "say which column is which, as in ", "--columns d=1,imag=2");
    assign_by_name(&inference, VI_ROLE_SIGMA);
  }
  if (!request.each) {
    assign_y_as_data(&inference);
    VI_TRY(check_named_text_columns(cx, &inference));
  }
  *is_positional = request.each;
  for (size_t r = 0; r < required_count; r++)
    *is_positional |= inference.columns[required[r]] == VI_NO_COLUMN;
  if (*is_positional && !assign_by_order(&inference, required, required_count, request.each)) {
    *roles = nullptr;
    if (request.kernel)
      VI_TRY(infer_unnamed_layout(cx, pool, &inference, request.kernel, roles, warnings));
    return *roles ? VI_OK : report_undetermined_roles(cx, &inference, request);
  }
  bool is_reordered =
      *is_positional && request.kernel && inference.columns[VI_ROLE_T] != inference.candidates[0];
  if (is_reordered && contradicts_values(&inference)) {
    for (size_t r = 0; r < required_count; r++)
      inference.columns[required[r]] = VI_NO_COLUMN;
    assign_by_order(&inference, required, required_count, request.each);
    is_reordered = false;
  }
  *roles = format_roles(pool, &inference);
  VI_TRY(vi_check_allocation(cx, pool));
  if (is_reordered && !request.each)
    vi_append_warning(pool, warnings,
                      "the header's names were read as --columns %s; give --columns if that is wrong",
                      *roles);
  return vi_check_allocation(cx, pool);
}
