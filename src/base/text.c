#include "base/text.h"

#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool vi_parse_number(const char *text, double *value) {
  VI_USE_C_LOCALE();
  char *end;
  *value = strtod(text, &end);
  return end != text && *end == '\0' && isfinite(*value) && !strpbrk(text, "xX");
}

bool vi_parse_count(const char *text, size_t *value) {
  double number;
  if (!vi_parse_number(text, &number) || number < 1 || number > INT_MAX || number != floor(number))
    return false;
  *value = (size_t)number;
  return true;
}

bool vi_equals_ignoring_case(const char *a, const char *b) { return a && b && strcasecmp(a, b) == 0; }

int vi_find_choice(const char *choices, const char *word) {
  for (int index = 0;; index++) {
    const size_t length = strcspn(choices, "|");
    if (length == strlen(word) && strncasecmp(choices, word, length) == 0)
      return index;
    if (!choices[length])
      return -1;
    choices += length + 1;
  }
}

static char *trim_whitespace(char *text) {
  text += strspn(text, " \t");
  for (size_t length = strlen(text); length > 0 && strchr(" \t", text[length - 1]); length--)
    text[length - 1] = '\0';
  return text;
}

vi_string_list vi_split_string(vi_pool *pool, const char *text, char separator) {
  char *start = vi_format_string(pool, "%s", text);
  vi_string_list words = {.items = VI_NEW(pool, char *, strlen(text) + 1)};
  if (!start || !words.items)
    return words;
  int depth = 0;
  for (char *cursor = start; *cursor; cursor++) {
    depth += (*cursor == '(') - (*cursor == ')');
    if (*cursor == separator && depth <= 0) {
      *cursor = '\0';
      words.items[words.count++] = trim_whitespace(start);
      start = cursor + 1;
    }
  }
  words.items[words.count++] = trim_whitespace(start);
  return words;
}

void vi_append_formatted(char *message, size_t size, const char *format, ...) {
  const size_t length = strlen(message);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + length, size - length, format, arguments);
  va_end(arguments);
}

size_t vi_find_name(const char *const *names, size_t count, const char *name) {
  size_t index = 0;
  while (index < count && strcmp(names[index], name) != 0)
    index++;
  return index;
}

const char *vi_quote_for_shell(vi_pool *pool, const char *word) {
  static const char SAFE_CHARACTERS[] =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789%+,-./:=@_";
  const size_t length = strlen(word);
  if (length > 0 && strspn(word, SAFE_CHARACTERS) == length)
    return word;
  char *quoted = vi_allocate_zeros(pool, 4 * length + 3, 1);
  if (!quoted)
    return word;
  char *end = quoted;
  *end++ = '\'';
  for (size_t i = 0; i < length; i++) {
    if (word[i] == '\'')
      end = stpcpy(end, "'\\''");
    else
      *end++ = word[i];
  }
  *end = '\'';
  return quoted;
}
