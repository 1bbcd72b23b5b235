// A stand-in for one GPU, preloaded in front of the CUDA runtime, the driver, cuBLAS and cuDNN.
//
// These files hold the calls whose answers torch or Triton act on. build.py generates every other call as "succeed and
// do nothing". A function lists its parameters only up to the last one that it uses, which the C calling convention
// allows.
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include <driver_types.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2 };

// The card that DRY_GPU_CARD names.
const struct cudaDeviceProp *dry_gpu_properties(void);

// The times that the host waited for the device. state.py reads it.
extern long dry_gpu_syncs;

static inline int count(long *counter) {
    __sync_fetch_and_add(counter, 1);
    return OK;
}

static inline int answer(int *result, int value) {
    *result = value;
    return OK;
}
