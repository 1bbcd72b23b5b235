// What each card says about itself.
#include "driver.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct {
    const char *key;
    int clock_khz, memory_clock_khz;
    struct cudaDeviceProp properties;
} Card;

#define CARD(title, capability, gib, l2_mib, bus_bits, processors, threads, blocks, shared_kib, reserved_kib)         \
    {                                                                                                                 \
        .name = title, .major = capability / 10, .minor = capability % 10, .totalGlobalMem = (size_t)gib << 30,       \
        .l2CacheSize = l2_mib << 20, .memoryBusWidth = bus_bits, .multiProcessorCount = processors,                   \
        .maxThreadsPerMultiProcessor = threads, .maxBlocksPerMultiProcessor = blocks,                                 \
        .sharedMemPerMultiprocessor = shared_kib << 10, .sharedMemPerBlockOptin = (shared_kib - reserved_kib) << 10,  \
        .sharedMemPerBlock = 48 << 10, .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64}, \
        .maxGridSize = {INT32_MAX, 65535, 65535}, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,              \
        .unifiedAddressing = 1,                                                                                       \
    }

static const Card CARDS[] = {
    {"t4", 1590000, 5001000, CARD("Tesla T4", 75, 15, 4, 256, 40, 1024, 16, 64, 0)},
    {"4090", 2520000, 10501000, CARD("NVIDIA GeForce RTX 4090", 89, 24, 72, 384, 128, 1536, 24, 100, 1)},
    {"a100", 1410000, 1593000, CARD("NVIDIA A100-SXM4-80GB", 80, 80, 40, 5120, 108, 2048, 32, 164, 1)},
    {"h100", 1980000, 2619000, CARD("NVIDIA H100 80GB HBM3", 90, 80, 50, 5120, 132, 2048, 32, 228, 1)},
};

static const Card *chosen(void) {
    const char *key = getenv("DRY_GPU_CARD");
    for (size_t index = 0; key && index < sizeof CARDS / sizeof *CARDS; index++) {
        if (!strcmp(key, CARDS[index].key)) return &CARDS[index];
    }
    fputs("dry_gpu: DRY_GPU_CARD names no card\n", stderr);
    abort();
}

const struct cudaDeviceProp *dry_gpu_properties(void) { return &chosen()->properties; }

static int device_attribute(enum cudaDeviceAttr attribute) {
    const struct cudaDeviceProp *card = dry_gpu_properties();
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: return card->major;
        case cudaDevAttrComputeCapabilityMinor: return card->minor;
        case cudaDevAttrClockRate: return chosen()->clock_khz;
        case cudaDevAttrMemoryClockRate: return chosen()->memory_clock_khz;
        case cudaDevAttrL2CacheSize: return card->l2CacheSize;
        case cudaDevAttrGlobalMemoryBusWidth: return card->memoryBusWidth;
        case cudaDevAttrMultiProcessorCount: return card->multiProcessorCount;
        case cudaDevAttrWarpSize: return card->warpSize;
        case cudaDevAttrMaxThreadsPerBlock: return card->maxThreadsPerBlock;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return card->maxThreadsPerMultiProcessor;
        case cudaDevAttrMaxBlockDimX: return card->maxThreadsDim[0];
        case cudaDevAttrMaxBlockDimY: return card->maxThreadsDim[1];
        case cudaDevAttrMaxBlockDimZ: return card->maxThreadsDim[2];
        case cudaDevAttrMaxGridDimX: return card->maxGridSize[0];
        case cudaDevAttrMaxGridDimY: return card->maxGridSize[1];
        case cudaDevAttrMaxGridDimZ: return card->maxGridSize[2];
        case cudaDevAttrMaxRegistersPerBlock: return card->regsPerBlock;
        case cudaDevAttrMaxRegistersPerMultiprocessor: return card->regsPerMultiprocessor;
        case cudaDevAttrMaxSharedMemoryPerBlock: return card->sharedMemPerBlock;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card->sharedMemPerBlockOptin;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card->sharedMemPerMultiprocessor;
        default: return 0;
    }
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = *dry_gpu_properties();
    return OK;
}

// The runtime and the driver number their attributes alike.
int cudaDeviceGetAttribute(int *value, int attribute) { return answer(value, device_attribute(attribute)); }
int cuDeviceGetAttribute(int *value, int attribute) { return answer(value, device_attribute(attribute)); }
int cudaGetDeviceCount(int *devices) { return answer(devices, 1); }
int cudaGetDevice(int *device) { return answer(device, 0); }
int cuDeviceGet(int *device) { return answer(device, 0); }
int cudaDriverGetVersion(int *version) { return answer(version, DRY_GPU_CUDA_VERSION); }
int cudaRuntimeGetVersion(int *version) { return answer(version, DRY_GPU_CUDA_VERSION); }
int cuDriverGetVersion(int *version) { return answer(version, DRY_GPU_CUDA_VERSION); }

int cuDevicePrimaryCtxGetState(int device, int *flags, int *is_active) {
    *flags = 0;
    return answer(is_active, true);
}

int cuCtxGetCurrent(const void **context) {
    *context = chosen();
    return OK;
}
