/* Optional modules: shared objects in the library's directory, which are loaded on first use. */
#ifndef VI_BASE_MODULE_H
#define VI_BASE_MODULE_H

#include "base/context.h"

/* Finds `symbol_name` in libvarinv-NAME-VERSION.so, which then stays loaded. The error message starts with
 * `description`. */
vi_status vi_load_module_symbol(vi_context *cx, const char *module_name, const char *symbol_name,
                                const char *description, void **symbol);

#endif
