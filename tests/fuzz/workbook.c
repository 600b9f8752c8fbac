/* Passes the input to the .xlsx reader as the XML of a worksheet and of the shared strings. The harness
 * builds the zip archive, whose checksums a fuzzer would not find. */
#include "io/formats/format.h"

#include <stdlib.h>
#include <string.h>
#include <zip.h>

static const char WORKBOOK[] = "<w><sheet name='a' id='1'/><sheet name='b' id='1'/></w>";
static const char RELATIONSHIPS[] = "<r><Relationship Id='1' Target='sheet'/>"
                                    "<Relationship Id='2' Type='/sharedStrings' Target='sheet'/></r>";

static void add_member(zip_t *zip, const char *name, const void *bytes, size_t size) {
  const zip_int64_t index = zip_file_add(zip, name, zip_source_buffer(zip, bytes, size, 0), 0);
  if (index < 0 || zip_set_file_compression(zip, (zip_uint64_t)index, ZIP_CM_STORE, 0) != 0)
    abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) { // NOLINT(misc-use-internal-linkage)
  VI_SCRATCH(pool);
  zip_source_t *archive = zip_source_buffer_create(nullptr, 0, 0, nullptr);
  zip_t *zip = zip_open_from_source(archive, ZIP_TRUNCATE, nullptr);
  zip_source_keep(archive);
  add_member(zip, "xl/workbook.xml", WORKBOOK, strlen(WORKBOOK));
  add_member(zip, "xl/_rels/workbook.xml.rels", RELATIONSHIPS, strlen(RELATIONSHIPS));
  add_member(zip, "xl/sheet", bytes, size);
  const size_t capacity = size + 2000;
  vi_source source = {
      .owner = &pool, .bytes = vi_allocate(&pool, capacity, 1), .block = size % 4 ? "a" : nullptr};
  if (zip_close(zip) != 0 || zip_source_open(archive) != 0)
    abort();
  source.size = (size_t)zip_source_read(archive, source.bytes, capacity);
  zip_source_close(archive);
  zip_source_free(archive);
  vi_read_module_format(&(vi_context){.error = &(vi_error){}}, &pool, source, &(vi_table){.path = "input"});
  return 0;
}
