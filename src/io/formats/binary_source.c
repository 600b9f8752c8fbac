/* Loads large binary files. A file whose items must be converted is mapped, so that they are converted
 * straight from the page cache. A .npy file of doubles is used as it is, so it is read, on all threads. */
#include "io/formats/format.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static constexpr size_t MIN_FILE_SIZE = 1 << 20;
static constexpr size_t TASK_SIZE = 8 << 20;

typedef struct {
  int descriptor;
  const char *path;
  vi_source *source;
} file_loader;

static void close_loader(const file_loader *loader) {
  if (loader->descriptor >= 0)
    close(loader->descriptor);
}

static vi_status read_range(vi_context *cx, void *state, size_t task) {
  const file_loader *loader = state;
  const size_t end = vi_min((task + 1) * TASK_SIZE, loader->source->size);
  for (size_t offset = task * TASK_SIZE; offset < end;) {
    const ssize_t count =
        pread(loader->descriptor, loader->source->bytes + offset, end - offset, (off_t)offset);
    if (count <= 0)
      return VI_INPUT_ERROR(cx, "%s: %s", loader->path,
                            count ? strerror(errno) : "it was truncated during the read");
    offset += (size_t)count;
  }
  return VI_OK;
}

static vi_status read_file(vi_context *cx, file_loader *loader) {
  vi_source *source = loader->source;
  source->bytes = vi_allocate(source->owner, source->size + 1, 1);
  VI_TRY(vi_check_allocation(cx, source->owner));
  source->bytes[source->size] = '\0';
  return vi_run_parallel_tasks(cx, 1 + source->size / TASK_SIZE, read_range, loader);
}

static void unmap_file(void *memory) {
  const vi_source *mapped = memory;
  if (mapped->bytes)
    munmap(mapped->bytes, mapped->size + 1);
}

/* The file is mapped over anonymous pages, which supply the final NUL. */
static vi_status map_file(vi_context *cx, const file_loader *loader) {
  constexpr int PROTECTION = PROT_READ | PROT_WRITE;
  vi_source *source = loader->source;
  vi_source *mapped = vi_allocate_with_finaliser(source->owner, sizeof *mapped, unmap_file);
  VI_TRY(vi_check_allocation(cx, source->owner));
  char *start = mmap(nullptr, source->size + 1, PROTECTION, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start != MAP_FAILED) {
    *mapped = (vi_source){.bytes = start, .size = source->size};
    start = mmap(start, source->size, PROTECTION, MAP_PRIVATE | MAP_FIXED, loader->descriptor, 0);
  }
  if (start == MAP_FAILED)
    return VI_FAIL(cx, VI_ERROR_SYSTEM, "cannot map %s: %s", loader->path, strerror(errno));
  source->bytes = start;
  source->is_mapped = true;
  return VI_OK;
}

vi_status vi_load_binary_source(vi_context *cx, const char *path, vi_source *source) {
  struct stat status;
  if (strcmp(path, "-") == 0 || stat(path, &status) != 0 || !S_ISREG(status.st_mode) ||
      (size_t)status.st_size < MIN_FILE_SIZE)
    return VI_OK;
  [[gnu::cleanup(close_loader)]] file_loader loader = {open(path, O_RDONLY | O_CLOEXEC), path, source};
  char header[256];
  if (loader.descriptor < 0 || pread(loader.descriptor, header, sizeof header, 0) != sizeof header ||
      !memchr(header, '\0', sizeof header))
    return VI_OK;
  source->size = (size_t)status.st_size;
  VI_TRY(vi_prefix_error(cx, vi_require_memory(cx, (double)source->size / sizeof(double), "the file"), "%s",
                         path));
  const bool is_npy_of_doubles = *header == '\x93' && memmem(header, sizeof header, "'<f8'", 5);
  return is_npy_of_doubles ? read_file(cx, &loader) : map_file(cx, &loader);
}
