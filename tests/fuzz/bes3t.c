/* The input is a descriptor, a NUL, and the bytes of both the data and the axis. */
#include "io/formats/bes3t.h"
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) { // NOLINT(misc-use-internal-linkage)
  VI_SCRATCH(scratch);
  const uint8_t *terminator = memchr(bytes, '\0', size);
  if (!terminator)
    return 0;
  const vi_source data = {.bytes = (char *)terminator + 1, .size = size - (size_t)(terminator + 1 - bytes)};
  vi_error error;
  vi_parse_bes3t(&(vi_context){.error = &error}, &scratch, (const char *)bytes, data, data, &(vi_table){});
  return 0;
}
