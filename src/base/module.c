#include "base/module.h"

#include "base/pool.h"
#include <dlfcn.h>
#include <string.h>

static const char FILE_SUFFIX[] = "-" VI_VERSION ".so";

vi_status vi_load_module_symbol(vi_context *cx, const char *module_name, const char *symbol_name,
                                const char *description, void **symbol) {
  VI_SCRATCH(scratch);
  Dl_info library;
  const char *library_path = dladdr(FILE_SUFFIX, &library) ? library.dli_fname : "";
  const char *last_slash = strrchr(library_path, '/');
  const int directory_length = last_slash ? (int)(last_slash + 1 - library_path) : 0;
  const char *path = vi_format_string(&scratch, "%.*slibvarinv-%s%s", directory_length, library_path,
                                      module_name, FILE_SUFFIX);
  VI_TRY(vi_check_allocation(cx, &scratch));
  void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  *symbol = module ? dlsym(module, symbol_name) : nullptr;
  return *symbol ? VI_OK : VI_FAIL(cx, VI_ERROR_SYSTEM, "%s cannot be loaded: %s", description, dlerror());
}
