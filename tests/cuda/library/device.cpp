// Eight H100s, of which CUDA_VISIBLE_DEVICES chooses, with their streams and events. Queued work is always done.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

#include "standin.h"

namespace standin {
namespace {

constexpr int DEVICES = 8, CUDA_13 = 13000;
constexpr size_t MEMORY = 81079ull << 20;

thread_local int current = 0;
std::atomic<unsigned> contexts{0};  // a bit for each device that this process has opened

std::vector<int> visible_devices() {
    const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream list(chosen ? chosen : "0,1,2,3,4,5,6,7");
    std::vector<int> devices;
    for (int device; list >> device && 0 <= device && device < DEVICES; list.ignore()) devices.push_back(device);
    return devices;
}

// The driver numbers attributes as the runtime does.
int attribute(int which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return 9;
        case cudaDevAttrMultiProcessorCount: return 132;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY: return 1024;
        case cudaDevAttrMaxBlockDimZ: return 64;
        case cudaDevAttrMaxGridDimX: return 2147483647;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 65535;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
        case cudaDevAttrL2CacheSize: return 50 << 20;
        case cudaDevAttrClockRate: return 1980000;
        case cudaDevAttrMemoryClockRate: return 2619000;
        case cudaDevAttrGlobalMemoryBusWidth: return 5120;
        case cudaDevAttrUnifiedAddressing: return 1;
        default: return 0;
    }
}

template <class T, class Value>
cudaError_t answer(T* place, Value value) {
    *place = value;
    return cudaSuccess;
}

template <class T, class Value>
CUresult driver_answer(T* place, Value value) {
    *place = value;
    return CUDA_SUCCESS;
}

cudaError_t synchronise(const char* what) {
    record("sync", what);
    return cudaSuccess;
}

}  // namespace

int current_device() {
    contexts |= 1u << current;
    return current;
}

EXPORT unsigned standin_contexts() { return contexts; }

// Devices

EXPORT cudaError_t cudaGetDeviceCount(int* count) { return answer(count, visible_devices().size()); }
EXPORT cudaError_t cudaGetDevice(int* device) { return answer(device, current); }
EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
    return answer(value, attribute(which));
}
EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 1); }
EXPORT cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_13); }
EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_13); }
EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return answer(free, *total = MEMORY); }
EXPORT const char* cudaGetErrorName(cudaError_t) { return "cudaErrorStandIn"; }
EXPORT const char* cudaGetErrorString(cudaError_t) { return "the stand-in CUDA refused the call"; }

EXPORT cudaError_t cudaSetDevice(int device) {
    static const int count = visible_devices().size();
    if (device < 0 || device >= count) return cudaErrorInvalidDevice;
    current = device;
    contexts |= 1u << device;
    return cudaSuccess;
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    *properties = {};
    std::strcpy(properties->name, "NVIDIA H100 80GB HBM3");
    properties->uuid.bytes[0] = 1 + visible_devices().at(device);
    properties->totalGlobalMem = MEMORY;
    properties->major = attribute(cudaDevAttrComputeCapabilityMajor);
    properties->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
    properties->warpSize = attribute(cudaDevAttrWarpSize);
    properties->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    properties->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    properties->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    properties->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
    properties->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
    properties->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    properties->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    properties->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    properties->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
    properties->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    properties->unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
    for (int axis = 0; axis < 3; ++axis) {
        properties->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
        properties->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
    }
    return cudaSuccess;
}

// With NVML to ask, PyTorch counts devices without starting CUDA, so a process that has imported it can still fork.
EXPORT int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, DEVICES); }

// Streams and events

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    return answer(stream, new_handle<cudaStream_t>());
}
EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    return answer(greatest, -5);
}
EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
    return answer(status, cudaStreamCaptureStatusNone);
}
EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                            cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    return cudaStreamIsCapturing(stream, status);
}
EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    static const auto any = new_handle<cudaEvent_t>();
    return answer(event, any);
}
EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
    return answer(milliseconds, 5.0f);
}
EXPORT cudaError_t cudaDeviceSynchronize() { return synchronise("device"); }
EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t) { return synchronise("stream"); }
EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t) { return synchronise("event"); }

// The driver

EXPORT CUresult cuDriverGetVersion(int* version) { return driver_answer(version, CUDA_13); }
EXPORT CUresult cuDeviceGetCount(int* count) { return driver_answer(count, visible_devices().size()); }
EXPORT CUresult cuDeviceGet(CUdevice* device, int number) { return driver_answer(device, number); }
EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
    return driver_answer(value, attribute(which));
}
EXPORT CUresult cuCtxGetDevice(CUdevice* device) { return driver_answer(device, current); }
EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
    static const auto any = new_handle<CUcontext>();
    return driver_answer(context, any);
}
EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
    *flags = 0;
    return driver_answer(is_active, contexts >> device & 1);
}
EXPORT CUresult cuGetErrorString(CUresult, const char** text) {
    return driver_answer(text, cudaGetErrorString(cudaErrorUnknown));
}

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                    cudaDriverEntryPointQueryResult* result) {
    static void* library = dlopen("libcuda.so.1", RTLD_NOW);
    *function = dlsym(library, name);
    if (!*function) *function = dlsym(library, (std::string(name) + "_v2").c_str());
    if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

EXPORT size_t cudnnGetVersion() { return 91900; }

}  // namespace standin
