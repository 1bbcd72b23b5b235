// cuBLAS and cuDNN. Each offers one algorithm for any problem, and that algorithm needs no workspace.
#include "driver.h"

enum { CUBLAS_VERSION = 130100 };

typedef void *Unused;

size_t cublasLtGetVersion(void) { return CUBLAS_VERSION; }

int cublasLtMatmulAlgoGetHeuristic(Unused handle, Unused operation, Unused a, Unused b, Unused c, Unused d,
                                   Unused preference, int wanted, void *results, int *found) {
    enum { SIZE_OF_HEURISTIC_RESULT = 96 };
    memset(results, 0, SIZE_OF_HEURISTIC_RESULT);
    return answer(found, 1);
}

size_t cudnnGetVersion(void) { return 10000 * DRY_GPU_CUDNN_MAJOR + 100 * DRY_GPU_CUDNN_MINOR; }
size_t cudnnGetCudartVersion(void) { return DRY_GPU_CUDA_VERSION; }

int cudnnGetProperty(int property, int *value) {
    enum { MAJOR, MINOR };
    return answer(value, property == MAJOR ? DRY_GPU_CUDNN_MAJOR : property == MINOR ? DRY_GPU_CUDNN_MINOR : 0);
}

// From cudnn_graph.h, whose prototypes would clash with the short ones here.
enum {
    CUDNN_TYPE_INT64 = 3,
    CUDNN_ATTR_ENGINECFG_KNOB_CHOICES = 302,
    CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED = 304,
    CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION = 405,
    CUDNN_ATTR_ENGINE_KNOB_INFO = 1302,
    CUDNN_ATTR_ENGINE_NUMERICAL_NOTE = 1303,
    CUDNN_ATTR_ENGINE_LAYOUT_INFO = 1304,
    CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE = 1305,
};

// Lists are empty, numbers are zero, and of anything else there is one.
int cudnnBackendGetAttribute(Unused descriptor, int name, int type, int64_t wanted, int64_t *found, void *values) {
    bool is_list = name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES || name == CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION ||
                   (CUDNN_ATTR_ENGINE_KNOB_INFO <= name && name <= CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE);
    if (found) *found = is_list ? 0 : 1;
    if (values && name == CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED) *(int32_t *)values = 0;
    if (values && wanted > 0 && type == CUDNN_TYPE_INT64) *(int64_t *)values = 0;
    return OK;
}

static int no_workspace(size_t *size) {
    *size = 0;
    return OK;
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Unused handle, int mode, int ops, Unused x, Unused z,
                                                             Unused y, Unused scale, Unused activation, size_t *size) {
    return no_workspace(size);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Unused handle, int mode, int ops, Unused x, Unused y, Unused dy,
                                                      Unused dz, Unused dx, Unused scale, Unused activation,
                                                      size_t *size) {
    return no_workspace(size);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Unused handle, int mode, int ops, Unused activation, Unused x,
                                                         size_t *size) {
    return no_workspace(size);
}
