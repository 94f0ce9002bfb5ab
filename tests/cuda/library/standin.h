// What the parts of the stand-in share. One library plays the driver, the runtime, NVML, cuBLAS and NCCL.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace standin {

// device.cpp
int current_device();

// memory.cpp
constexpr int PINNED = -1, PAGEABLE = -2;
int owner(const void* address);  // a device's number, PINNED or PAGEABLE
bool keeps_values();             // otherwise no data moves, and device memory reads as zeros

// trace.cpp
bool is_tracing();
void record(std::string_view kind, std::string_view name, size_t bytes = 0);
[[noreturn]] void fail(std::string_view message);

// A global that is never destroyed: PyTorch calls in both before our constructors and after our destructors.
template <class T>
T& forever() {
    static T* value = new T;
    return *value;
}

// For handles that callers only pass back.
template <class Handle>
Handle new_handle() {
    return reinterpret_cast<Handle>(new char);
}

}  // namespace standin
