/* The units of derived quantities, from the kernel's table and the units of the data's columns. */
#include "io/write.h"

#include "base/text.h"
#include "kernels/kernel.h"
#include <string.h>

/* The text after NAME= in a list NAME=UNIT,..., up to the end of the list; or nullptr. */
static const char *find_unit_pattern(const char *units, const char *name) {
  const size_t length = strlen(name);
  for (; units; units = strchr(units, ',') ? strchr(units, ',') + 1 : nullptr)
    if (strncmp(units, name, length) == 0 && units[length] == '=')
      return units + length + 1;
  return nullptr;
}

/* Appends 1/unit to a text that ends with "1/", and cancels a reciprocal such as 1/nm or nm^-1. */
static void append_reciprocal(const char *unit, vi_unit *result) {
  static const char *const EXPONENTS[] = {"^-1", "-1", "\u207b\u00b9"};
  size_t length = strlen(unit);
  const size_t start = strncmp(unit, "1/", 2) == 0 ? 2 : 0;
  for (size_t k = 0; k < VI_COUNT(EXPONENTS) && length == strlen(unit); k++)
    if (length > strlen(EXPONENTS[k]) && strcmp(unit + length - strlen(EXPONENTS[k]), EXPONENTS[k]) == 0)
      length -= strlen(EXPONENTS[k]);
  if (start > 0 || length < strlen(unit))
    *result->text = '\0';
  vi_append_formatted(result->text, sizeof result->text, "%.*s", (int)(length - vi_min(start, length)),
                      unit + start);
}

static vi_unit get_placeholder_unit(const vi_result_report *report, char placeholder) {
  if (placeholder == 'x')
    return vi_get_quantity_unit(report, "x");
  const char *t_unit = report->result->options.t_unit;
  const char *text = report->part->columns.role_units[placeholder == 't' ? VI_ROLE_T : VI_ROLE_D];
  if (placeholder == 't' && t_unit)
    text = strcmp(t_unit, "us") == 0 ? "\u00b5s" : t_unit;
  vi_unit unit = {};
  vi_append_formatted(unit.text, sizeof unit.text, "%s", text ? text : "");
  return unit;
}

vi_unit vi_get_quantity_unit(const vi_result_report *report, const char *name) {
  const vi_kernel *kernel = report->result->setup->kernel;
  const char *suffix;
  const bool is_peak = vi_parse_peak_number(name, &suffix) > 0;
  char key[40] = "";
  if (is_peak)
    vi_append_formatted(key, sizeof key, "peak%s", suffix);
  else /* area(A:B) has the unit of area. */
    vi_append_formatted(key, sizeof key, "%.*s", (int)strcspn(name, "("), name);
  const char *pattern = kernel ? find_unit_pattern(kernel->units, key) : nullptr;
  vi_unit unit = {};
  for (; pattern && *pattern && *pattern != ','; pattern += *pattern == '{' ? strlen("{t}") : 1) {
    if (*pattern != '{') {
      vi_append_formatted(unit.text, sizeof unit.text, "%c", *pattern);
      continue;
    }
    const vi_unit factor = get_placeholder_unit(report, pattern[1]);
    if (!*factor.text)
      return (vi_unit){};
    if (strcmp(unit.text, "1/") == 0)
      append_reciprocal(factor.text, &unit);
    else
      vi_append_formatted(unit.text, sizeof unit.text, "%s", factor.text);
  }
  return unit;
}
