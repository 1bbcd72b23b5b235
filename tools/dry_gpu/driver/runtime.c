// Streams, events and kernels. A kernel does nothing.
#include "driver.h"

#include <dlfcn.h>

long dry_gpu_syncs;

int cudaDeviceSynchronize(void) { return count(&dry_gpu_syncs); }
int cudaEventSynchronize(void) { return count(&dry_gpu_syncs); }
int cudaStreamSynchronize(void) { return count(&dry_gpu_syncs); }

int cudaStreamIsCapturing(void *stream, int *status) { return answer(status, cudaStreamCaptureStatusNone); }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return answer(status, cudaStreamCaptureStatusNone); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    return answer(greatest, -5);
}

// Long, so that Inductor's autotuner repeats each candidate only a few times.
int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 20;
    return OK;
}

// Kernels. Each takes few registers and spills none.

enum { REGISTERS = 32, BLOCKS_PER_MULTIPROCESSOR = 2 };
enum { CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0, CU_FUNC_ATTRIBUTE_NUM_REGS = 4 };

int cuFuncGetAttribute(int *value, int attribute) {
    int threads = dry_gpu_properties()->maxThreadsPerBlock;
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer(value, threads);
    return answer(value, attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? REGISTERS : 0);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    int architecture = 10 * dry_gpu_properties()->major + dry_gpu_properties()->minor;
    // torch has no kernels for 8.9, so such a card runs those for 8.6. CUB refuses a version that it was not built for.
    if (architecture == 89) architecture = 86;
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = dry_gpu_properties()->maxThreadsPerBlock,
        .numRegs = REGISTERS,
        .ptxVersion = architecture,
        .binaryVersion = architecture,
    };
    return OK;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n) { return answer(n, BLOCKS_PER_MULTIPROCESSOR); }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *n) { return answer(n, BLOCKS_PER_MULTIPROCESSOR); }

void **__cudaRegisterFatBinary(void) {
    static void *binary;
    return &binary;
}

static int succeed(void) { return OK; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *status) {
    void *ours = dlsym(RTLD_DEFAULT, name);
    *function = ours ? ours : (void *)succeed;
    return status ? answer(status, cudaDriverEntryPointSuccess) : OK;
}

// Errors.

static const char ERROR[] = "an error of the stand-in GPU";

const char *cudaGetErrorName(void) { return ERROR; }
const char *cudaGetErrorString(void) { return ERROR; }
const char *cudnnGetErrorString(void) { return ERROR; }

int cuGetErrorString(int error, const char **text) {
    *text = ERROR;
    return OK;
}

// NVRTC asks for a table of the driver's private calls, and does without one if it is refused.
int cuGetExportTable(void) { return INVALID_VALUE; }
