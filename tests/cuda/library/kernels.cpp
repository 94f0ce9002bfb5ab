// Kernels are checked and recorded, never run. PyTorch's come through the runtime, and Triton's through the driver.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "standin.h"

namespace standin {
namespace {

struct Names {
    std::mutex mutex;
    std::unordered_map<const void*, const char*> by_function;
};

struct Configuration {  // what <<<...>>> holds
    dim3 grid, block;
    size_t shared_bytes;
    void* stream;
};

thread_local std::vector<Configuration> configurations;

const char* name_of(const void* function) {
    auto& names = forever<Names>();
    std::lock_guard lock(names.mutex);
    return names.by_function.at(function);
}

bool is_valid(dim3 grid) {
    return grid.x && grid.y && grid.z && grid.x <= 2147483647u && grid.y <= 65535 && grid.z <= 65535;
}

CUresult launch_loaded(CUfunction function, dim3 grid) {
    const char* name = reinterpret_cast<const char*>(function);
    if (!is_valid(grid)) fail(std::string(name) + " has a grid that CUDA refuses");
    current_device();
    record("kernel", name);
    return CUDA_SUCCESS;
}

}  // namespace

// The runtime. nvcc writes the calls that begin with two underscores.

EXPORT void** __cudaRegisterFatBinary(void*) { return new void*; }

EXPORT void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
    auto& names = forever<Names>();
    std::lock_guard lock(names.mutex);
    names.by_function[function] = name;
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
    configurations.push_back({grid, block, shared_bytes, stream});
    return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
    Configuration last = configurations.back();
    configurations.pop_back();
    *grid = last.grid;
    *block = last.block;
    *shared_bytes = last.shared_bytes;
    *stream = last.stream;
    return cudaSuccess;
}

EXPORT cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
    *kernel = function;
    return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid) {
    if (!is_valid(grid)) fail(std::string(name_of(kernel)) + " has a grid that CUDA refuses");
    current_device();
    if (is_tracing()) record("kernel", name_of(kernel));
    return cudaSuccess;
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* kernel, void**) {
    return __cudaLaunchKernel(kernel, configuration->gridDim);
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->numRegs = 32;
    attributes->ptxVersion = attributes->binaryVersion = 90;
    return cudaDeviceGetAttribute(&attributes->maxDynamicSharedSizeBytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                          unsigned) {
    *blocks = 2;
    return cudaSuccess;
}

// The driver. A function's handle is its name.

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void*) {
    *module = new_handle<CUmodule>();
    return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
    *function = reinterpret_cast<CUfunction>(strdup(name));
    return CUDA_SUCCESS;
}

EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned,
                               unsigned, CUstream, void**, void**) {
    return launch_loaded(function, {x, y, z});
}

EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void**, void**) {
    return launch_loaded(function, {launch->gridDimX, launch->gridDimY, launch->gridDimZ});
}

// NVRTC, with which PyTorch builds a few operators as they are first used.

EXPORT int nvrtcVersion(int* major, int* minor) {
    *major = 13;
    *minor = 0;
    return 0;
}

EXPORT int nvrtcGetCUBINSize(void*, size_t* size) {
    *size = 1;
    return 0;
}

}  // namespace standin
