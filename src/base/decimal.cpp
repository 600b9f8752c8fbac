/* C++ is used here because <charconv> is five times as fast as printf and strtod. */
#include <charconv>
#include <cmath>
#include <cstdlib>

extern "C" {
#include "base/decimal.h"
}

char *vi_format_decimal(char *text, double value) {
  char *const end = text + VI_MAX_DECIMAL_LENGTH;
  /* Zero is excluded because the cast would lose the sign of -0. */
  const bool is_integer = std::fabs(value) < 1e15 && value == std::floor(value) && value != 0;
  if (is_integer)
    return std::to_chars(text, end, static_cast<long long>(value)).ptr;
  return std::to_chars(text, end, value, std::chars_format::general).ptr;
}

const char *vi_parse_decimal(const char *text, const char *end, double *value) {
  const std::from_chars_result result = std::from_chars(text, end, *value);
  /* from_chars does not distinguish overflow from underflow; strtod does. */
  if (result.ec == std::errc::result_out_of_range)
    *value = std::strtod(text, nullptr);
  return result.ptr;
}
