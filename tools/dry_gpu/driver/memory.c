// Device memory is address space. A page takes RAM only once it is written, so only small copies are made: enough for
// `.item()` and indices.
#include "driver.h"

#include <pthread.h>
#include <sys/mman.h>

size_t dry_gpu_largest_copy = 64 << 10;

typedef struct {
    char *start;  // NULL in a free slot
    size_t size;
    enum cudaMemoryType type;
} Block;

enum { MOST_BLOCKS = 1 << 16 };
static Block blocks[MOST_BLOCKS];
static int slots_used;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

// Whether there was a slot for it.
static bool remember(Block block) {
    pthread_mutex_lock(&blocks_lock);
    int slot = 0;
    while (slot < slots_used && blocks[slot].start) slot++;
    if (slot < MOST_BLOCKS) {
        blocks[slot] = block;
        slots_used += slot == slots_used;
    }
    pthread_mutex_unlock(&blocks_lock);
    return slot < MOST_BLOCKS;
}

static int allocate(void **pointer, size_t size, enum cudaMemoryType type) {
    size = size ? size : 1;
    // Shared, so that it does not count against the limit that the launcher puts on the host's own memory.
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    madvise(start, size, MADV_NOHUGEPAGE);
    if (!remember((Block){start, size, type})) {
        munmap(start, size);
        return OUT_OF_MEMORY;
    }
    *pointer = start;
    return OK;
}

// The block that holds `pointer`, or one of type `cudaMemoryTypeUnregistered`.
static Block find(const char *pointer, bool forget) {
    Block found = {NULL, 0, cudaMemoryTypeUnregistered};
    pthread_mutex_lock(&blocks_lock);
    for (Block *block = blocks; block < blocks + slots_used && !found.start; block++) {
        if (block->start && block->start <= pointer && pointer < block->start + block->size) {
            found = *block;
            if (forget) block->start = NULL;
        }
    }
    pthread_mutex_unlock(&blocks_lock);
    return found;
}

static int release(void *pointer) {
    Block block = find(pointer, true);
    if (block.start) munmap(block.start, block.size);
    return OK;
}

int cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeDevice); }
int cudaHostAlloc(void **pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeHost); }
int cudaGetSymbolAddress(void **pointer) { return allocate(pointer, 4096, cudaMemoryTypeDevice); }
int cudaFree(void *pointer) { return release(pointer); }
int cudaFreeHost(void *pointer) { return release(pointer); }

int cudaHostRegister(void *start, size_t size) {
    if (find(start, false).start) return INVALID_VALUE;
    return remember((Block){start, size, cudaMemoryTypeHost}) ? OK : OUT_OF_MEMORY;
}

int cudaHostUnregister(void *start) { return find(start, true).start ? OK : INVALID_VALUE; }

int cudaMemGetInfo(size_t *available, size_t *total) {
    *available = *total = dry_gpu_properties()->totalGlobalMem;
    return OK;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = (struct cudaPointerAttributes){.type = find(pointer, false).type};
    return OK;
}

// How Triton rejects a CPU tensor that is passed to a kernel.
int cuPointerGetAttribute(void **device_pointer, int attribute, void *pointer) {
    if (!find(pointer, false).start) return INVALID_VALUE;
    *device_pointer = pointer;
    return OK;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size) {
    if (size <= dry_gpu_largest_copy) memmove(target, source, size);
    return OK;
}

int cudaMemcpy(void *target, const void *source, size_t size) {
    count(&dry_gpu_syncs);
    return cudaMemcpyAsync(target, source, size);
}

int cudaMemsetAsync(void *target, int value, size_t size) {
    if (size <= dry_gpu_largest_copy) memset(target, value, size);
    return OK;
}
