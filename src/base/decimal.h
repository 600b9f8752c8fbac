/* Exact, locale-independent conversion between doubles and decimal text. */
#ifndef VI_BASE_DECIMAL_H
#define VI_BASE_DECIMAL_H

constexpr int VI_MAX_DECIMAL_LENGTH = 32;

/* Writes the shortest representation that round-trips, without a null terminator. Returns its end. */
char *vi_format_decimal(char *text, double value);

/* Parses the number at the start of `text`, which must begin with a digit, '.' or '-'. Returns its end. */
const char *vi_parse_decimal(const char *text, const char *end, double *value);

#endif
