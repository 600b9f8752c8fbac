#include "io/names.h"

#include "base/text.h"
#include <string.h>
#include <strings.h>

static constexpr size_t MAX_KEY_LENGTH = 40;
static constexpr size_t MAX_UNIT_LENGTH = 12;

bool vi_is_word_character(char c) {
  const char lower = (char)(c | 0x20);
  return (c >= '0' && c <= '9') || (lower >= 'a' && lower <= 'z') || c == '\'' || (c & 0x80);
}

/* Keeps the double prime of Z". */
static void make_key(const char *text, size_t length, char key[static MAX_KEY_LENGTH + 1]) {
  size_t key_length = 0;
  for (size_t i = 0; i < length && key_length < MAX_KEY_LENGTH; i++)
    if (vi_is_word_character(text[i]) || (text[i] == '"' && i > 0 && (text[i - 1] | 0x20) == 'z'))
      key[key_length++] = text[i];
  key[key_length] = '\0';
}

int vi_find_name_key(const char *choices, const char *name, size_t length) {
  char key[MAX_KEY_LENGTH + 1], choice_key[MAX_KEY_LENGTH + 1];
  make_key(name, length, key);
  for (int index = 0; choices && *choices && *key; index++) {
    const size_t choice_length = strcspn(choices, "|");
    make_key(choices, choice_length, choice_key);
    if (strcasecmp(key, choice_key) == 0)
      return index;
    choices += choice_length + (choices[choice_length] == '|');
  }
  return -1;
}

const char *vi_skip_minus_sign(const char *name) {
  static const char MINUS_SIGN[] = "\u2212";
  return strncmp(name, MINUS_SIGN, strlen(MINUS_SIGN)) == 0 ? name + strlen(MINUS_SIGN)
                                                            : name + (*name == '-');
}

/* Sets `length` to 0 if the name has no unit. The brackets of I(q), Re(Z) and Z'(a) hold none. */
static const char *find_unit(const char *name, size_t *length) {
  const char *end = name + strlen(name);
  const bool ends_with_bracket = end > name && strchr(")]", end[-1]);
  const char *start = ends_with_bracket ? strrchr(name, end[-1] == ')' ? '(' : '[') : nullptr;
  if (start) {
    *length = (size_t)(end - start - 2);
    if (*start == '(' && *length == 1 && strchr("qQZtab", start[1]))
      *length = 0;
    return start + 1;
  }
  start = strchr(name, '/');
  if (start) {
    start += 1 + strspn(start + 1, " ");
    *length = strlen(start);
    return start;
  }
  start = strrchr(name, '_');
  *length = start && vi_find_choice("s|ms|us|ns|Hz|ohm|nm", start + 1) >= 0 ? strlen(start + 1) : 0;
  return start ? start + 1 : name;
}

/* The second header line may hold group names instead, so a bare word must be a common unit. */
const char *vi_get_column_unit(vi_pool *pool, const vi_table *table, size_t column) {
  static const char COMMON_UNITS[] =
      "s|sec|ms|us|\u00b5s|\u03bcs|ns|min|h|Hz|kHz|ohm|\u03a9|V|mV|A|mA|nm|mm|m";
  for (size_t line = 0; line < VI_HEADER_LINES && table->names[line]; line++) {
    const char *name = table->names[line][column];
    if (line > 0 && vi_find_choice(COMMON_UNITS, name) >= 0)
      return name;
    size_t length;
    const char *unit = find_unit(name, &length);
    if (length > 0 && length <= MAX_UNIT_LENGTH)
      return vi_format_string(pool, "%.*s", (int)length, unit);
  }
  return nullptr;
}
