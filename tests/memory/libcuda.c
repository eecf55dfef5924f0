/* Stands in for the CUDA driver beneath the real cuda-bindings. It prints what arrives, and every call
   succeeds. The structures follow the driver API's reference. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef struct { unsigned char bytes[64]; } Handle;
typedef struct { int type, id; } Location;
typedef struct { Location location; int flags; } Access;
typedef struct {
  int type, handle_types;
  Location location;
  void *win32;
  unsigned char compression, rdma;
} Properties;

static int succeed(void) { return 0; }

static int attribute(int *value, int which, int device) { *value = 1; return 0; }

static int get_handle(Handle *handle, uint64_t start) {
  for (int i = 0; i < 64; i++) handle->bytes[i] = i % 2 ? 255 - i : 0;
  return 0;
}

static int open_handle(uint64_t *address, Handle handle, unsigned flags) {
  printf("open flags=%u ", flags);
  for (int i = 0; i < 64; i++) printf("%02x", handle.bytes[i]);
  puts("");
  *address = 1ull << 46;
  return 0;
}

static int create(uint64_t *handle, size_t nbytes, const Properties *p, uint64_t flags) {
  printf("create %zu type=%d handles=%d at=%d:%d rdma=%d\n", nbytes, p->type, p->handle_types,
         p->location.type, p->location.id, p->rdma);
  *handle = 7;
  return 0;
}

static int set_access(uint64_t address, size_t nbytes, const Access *a, size_t count) {
  printf("access at=%d:%d flags=%d\n", a->location.type, a->location.id, a->flags);
  return 0;
}

static int export_fd(int *fd, uint64_t handle, int type, uint64_t flags) { *fd = 35 + handle; return 0; }

static int import_fd(uint64_t *handle, intptr_t fd, int type) {
  printf("import %ld type=%d\n", (long)fd, type);
  return 0;
}

static int buffer_id(uint64_t *id, int which, uint64_t address) { *id = address + which; return 0; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
  *function = !strcmp(name, "cuDeviceGetAttribute")             ? (void *)attribute
              : !strcmp(name, "cuIpcGetMemHandle")              ? (void *)get_handle
              : !strcmp(name, "cuIpcOpenMemHandle")             ? (void *)open_handle
              : !strcmp(name, "cuMemCreate")                    ? (void *)create
              : !strcmp(name, "cuMemSetAccess")                 ? (void *)set_access
              : !strcmp(name, "cuMemExportToShareableHandle")   ? (void *)export_fd
              : !strcmp(name, "cuMemImportFromShareableHandle") ? (void *)import_fd
              : !strcmp(name, "cuPointerGetAttribute")          ? (void *)buffer_id
                                                                : (void *)succeed;
  if (status) *status = 0;
  return 0;
}
