// Each handle is a number of its own, since torch keeps one cuBLAS workspace for each.
#include "driver.h"

static int new_handle(void **handle) {
    static intptr_t last = 0x1000;
    *handle = (void *)__sync_add_and_fetch(&last, 16);
    return OK;
}

#define CREATES(name) \
    int name(void **handle) { return new_handle(handle); }

CREATES(__cudaGetKernel)
CREATES(cuDevicePrimaryCtxRetain)
CREATES(cuModuleGetFunction)
CREATES(cuModuleLoad)
CREATES(cuModuleLoadData)
CREATES(cuModuleLoadDataEx)
CREATES(cublasCreate_v2)
CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)
CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)
CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithPriority)
CREATES(cudnnCreate)
CREATES(cudnnCreateTensorDescriptor)

int cudnnBackendCreateDescriptor(int type, void **descriptor) { return new_handle(descriptor); }
