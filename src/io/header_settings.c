#include "io/header_settings.h"

#include "api/option_values.h"
#include "base/text.h"
#include "io/names.h"
#include "io/records.h"
#include <math.h>
#include <string.h>

static constexpr int MAX_LINE_LENGTH = 200;
static const char DELIMITERS[] = " \t:=,;\"'";

static void copy_prefix(char *buffer, size_t size, const char *text, size_t length) {
  *buffer = '\0';
  vi_append_formatted(buffer, size, "%.*s", (int)length, text);
}

/* The decimal mark is a point or a comma. A comma at the end of the text is a separator. */
static double parse_value(const char *text, size_t *length) {
  char number[40];
  *length = strspn(text, "+-.,0123456789eE");
  while (*length > 0 && strchr(",eE", text[*length - 1]))
    --*length;
  copy_prefix(number, sizeof number, text, *length);
  char *comma = strchr(number, ',');
  if (comma)
    *comma = '.';
  double value;
  return vi_parse_number(number, &value) ? value : NAN;
}

static void parse_entry(const char *line, vi_header_entry *entry) {
  *entry = (vi_header_entry){};
  line += strspn(line, " \t#%!;/*\"");
  const size_t name_length = strcspn(line, "[(/:=\t,;\"'-+.0123456789");
  copy_prefix(entry->name, sizeof entry->name, line, name_length);
  line += name_length;
  if (*line && strchr("[(/", *line)) {
    const size_t unit_length = strcspn(line + 1, *line == '/' ? DELIMITERS : "])");
    copy_prefix(entry->unit, sizeof entry->unit, line + 1, unit_length);
    line += 1 + unit_length;
    line += strspn(line, "])");
  }
  line += strspn(line, DELIMITERS);
  copy_prefix(entry->text, sizeof entry->text, line, strcspn(line, DELIMITERS));
  size_t length;
  entry->value = parse_value(line, &length);
  if (*entry->unit || isnan(entry->value))
    return;
  line += length;
  line += strspn(line, " \t,;\"[(");
  copy_prefix(entry->unit, sizeof entry->unit, line, strcspn(line, "\t,;\"])#"));
}

bool vi_find_header_entry(const char *text, const char *names, vi_header_entry *entry) {
  while (text && *text) {
    char line[MAX_LINE_LENGTH];
    const vi_span span = vi_take_line(&text);
    copy_prefix(line, sizeof line, span.start, vi_min((size_t)(span.end - span.start), sizeof line));
    parse_entry(line, entry);
    if (*entry->text && vi_find_name_key(names, entry->name, strlen(entry->name)) >= 0)
      return true;
  }
  return false;
}

/* An option is unset if resetting it changes nothing. */
static vi_status is_option_unset(vi_context *cx, const vi_options *options, const char *name,
                                 bool *is_unset) {
  VI_SCRATCH(scratch);
  unsigned char before[sizeof *options];
  vi_options reset = *options;
  memcpy(before, &reset, sizeof reset);
  VI_TRY(vi_set_option(cx, &scratch, &reset, name, nullptr, &(bool){}));
  *is_unset = memcmp(before, (const unsigned char *)&reset, sizeof reset) == 0;
  return VI_OK;
}

static vi_status convert_entry(vi_context *cx, const vi_header_setting *setting, const vi_header_entry *entry,
                               double *value) {
  for (size_t k = 0; k < VI_COUNT(setting->units) && setting->units[k].names; k++) {
    const vi_unit_conversion *unit = &setting->units[k];
    if (*entry->unit && vi_find_name_key(unit->names, entry->unit, strlen(entry->unit)) < 0)
      continue;
    *value = entry->value * unit->factor + unit->offset;
    return VI_OK;
  }
  *value = entry->value;
  if (!setting->units[0].names)
    return VI_OK;
  return VI_INPUT_ERROR(cx, "the header gives the %s in the unknown unit '%s'; give --%s", setting->option,
                        entry->unit, setting->option);
}

static vi_status read_setting(vi_context *cx, vi_pool *pool, const vi_table *table,
                              const vi_header_setting *setting, vi_header_values *values) {
  vi_header_entry entry;
  if (!vi_find_header_entry(table->preamble, setting->names, &entry) || isnan(entry.value))
    return VI_OK;
  const char *units = setting->units[0].names ? setting->units[0].names : "";
  vi_header_value value = {.option = setting->option,
                           .unit = vi_format_string(pool, "%.*s", (int)strcspn(units, "|"), units)};
  VI_TRY(convert_entry(cx, setting, &entry, &value.value));
  values->values = vi_reserve_capacity(pool, values->values, values->count + 1, sizeof value);
  VI_TRY(vi_check_allocation(cx, pool));
  values->values[values->count++] = value;
  return VI_OK;
}

static const char *find_time_unit(const char *unit) {
  static const struct {
    const char *value, *names;
  } UNITS[] = {{"s", "s|sec|second|seconds"},
               {"ms", "ms|msec|milliseconds"},
               {"us", "us|usec|\u00b5s|\u03bcs|\u00b5sec|microseconds"},
               {"ns", "ns|nsec|nanoseconds"}};
  for (size_t k = 0; unit && k < VI_COUNT(UNITS); k++)
    if (vi_find_choice(UNITS[k].names, unit) >= 0)
      return UNITS[k].value;
  return nullptr;
}

vi_status vi_read_header_values(vi_context *cx, vi_pool *pool, const vi_table *table,
                                const vi_column_roles *columns, const vi_kernel *kernel,
                                const vi_options *options, vi_header_values *values) {
  *values = (vi_header_values){};
  if (!kernel)
    return VI_OK;
  if (!options->t_unit)
    values->t_unit = find_time_unit(columns->role_units[VI_ROLE_T]);
  for (const vi_header_setting *setting = kernel->header_settings; setting && setting->option; setting++) {
    bool is_unset;
    VI_TRY(is_option_unset(cx, options, setting->option, &is_unset));
    if (is_unset)
      VI_TRY(read_setting(cx, pool, table, setting, values));
  }
  return VI_OK;
}
