// Device memory is host memory. Unless values are kept it is never touched, so a model of any size costs nothing.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "standin.h"

namespace standin {
namespace {

struct Block {
    size_t size;
    int owner;
};

struct Blocks {
    std::mutex mutex;
    std::map<const char*, Block> by_start;
};

std::atomic<bool> values_are_kept{false};
thread_local bool is_rehearsing = false;

cudaError_t remember(void* start, Block block) {
    auto& blocks = forever<Blocks>();
    std::lock_guard lock(blocks.mutex);
    blocks.by_start[static_cast<char*>(start)] = block;
    return cudaSuccess;
}

size_t forget(void* start) {
    auto& blocks = forever<Blocks>();
    std::lock_guard lock(blocks.mutex);
    auto block = blocks.by_start.extract(static_cast<char*>(start));
    return block ? block.mapped().size : 0;
}

cudaError_t allocate(void** start, size_t size, int owner) {
    record("allocation", owner == PINNED ? "pinned" : "device", size);
    size = std::max<size_t>(size, 1);
    *start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *start == MAP_FAILED ? cudaErrorMemoryAllocation : remember(*start, {size, owner});
}

cudaError_t release(void* start) {
    if (size_t size = forget(start)) {
        record("sync", "free");  // a real one waits for the device
        munmap(start, size);
    }
    return cudaSuccess;
}

std::string place(int owner) { return owner == PINNED ? "pinned" : owner == PAGEABLE ? "pageable" : "device"; }

}  // namespace

int owner(const void* address) {
    auto& blocks = forever<Blocks>();
    std::lock_guard lock(blocks.mutex);
    auto after = blocks.by_start.upper_bound(static_cast<const char*>(address));
    if (after == blocks.by_start.begin()) return PAGEABLE;
    auto& [start, block] = *std::prev(after);
    return address < start + block.size ? block.owner : PAGEABLE;
}

bool keeps_values() { return values_are_kept && !is_rehearsing; }

EXPORT void standin_keep_values() { values_are_kept = true; }

// While a thread rehearses an operator, whose kernels don't run, that operator's copies mustn't spoil any values.
EXPORT void standin_rehearse(bool is_on) { is_rehearsing = is_on; }

EXPORT cudaError_t cudaMalloc(void** start, size_t size) { return allocate(start, size, current_device()); }
EXPORT cudaError_t cudaFree(void* start) { return release(start); }
EXPORT cudaError_t cudaFreeHost(void* start) { return release(start); }

EXPORT cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
    current_device();  // pinning opens it
    return allocate(start, size, PINNED);
}

EXPORT cudaError_t cudaHostRegister(void* start, size_t size, unsigned) { return remember(start, {size, PINNED}); }

EXPORT cudaError_t cudaHostUnregister(void* start) {
    return forget(start) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

EXPORT cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
    int source = owner(from), target = owner(to);
    if (is_tracing()) record("copy", place(source) + " to " + place(target), size);
    if (keeps_values() || (source < 0 && target < 0)) {
        std::memmove(to, from, size);
    } else if (target < 0) {
        std::memset(to, 0, size);
    }
    return cudaSuccess;
}

EXPORT cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    cudaMemcpyAsync(to, from, size, kind, nullptr);
    return cudaStreamSynchronize(nullptr);
}

EXPORT cudaError_t cudaMemsetAsync(void* start, int value, size_t size, cudaStream_t) {
    record("memset", "", size);
    if (keeps_values()) std::memset(start, value, size);
    return cudaSuccess;
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    int holder = owner(address);
    *attributes = {};
    attributes->type = holder == PAGEABLE ? cudaMemoryTypeUnregistered
                       : holder == PINNED ? cudaMemoryTypeHost
                                          : cudaMemoryTypeDevice;
    attributes->device = std::max(holder, 0);
    return cudaSuccess;
}

// Triton asks this of each tensor that it passes to a kernel, so one that the device can't reach is refused.
EXPORT CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
    int holder = owner(reinterpret_cast<void*>(address));
    if (address && holder != PINNED && holder != current_device()) return CUDA_ERROR_INVALID_VALUE;
    *static_cast<CUdeviceptr*>(value) = address;
    return CUDA_SUCCESS;
}

}  // namespace standin
