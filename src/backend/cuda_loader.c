/* Opens the CUDA module. It links the user's CUDA libraries, which are slow to load and may be absent. */
#include "backend/backend.h"

#include "base/module.h"
#include <dlfcn.h>

bool vi_has_cuda_driver() { return dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL); }

vi_status vi_open_cuda_backend(vi_context *cx, const vi_backend **backend) {
  if (!vi_has_cuda_driver())
    return VI_FAIL(cx, VI_ERROR_SYSTEM, "the NVIDIA driver cannot be loaded: %s", dlerror());
  typeof(vi_module_open_backend) *open_backend;
  VI_TRY(vi_load_module_symbol(
      cx, "cuda", "vi_module_open_backend",
      "the CUDA module, which needs a build with the CUDA toolkit and its libraries at run time,",
      (void **)&open_backend));
  return open_backend(cx, backend);
}
