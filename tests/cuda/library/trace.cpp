// The record of what the host asks of the device, from all threads, as lines of "kind <tab> name <tab> bytes".
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>

#include "standin.h"

namespace standin {
namespace {

struct Trace {
    std::atomic<bool> is_on{false};
    std::mutex mutex;
    std::string lines;
};

}  // namespace

bool is_tracing() { return forever<Trace>().is_on; }

void record(std::string_view kind, std::string_view name, size_t bytes) {
    if (!is_tracing()) return;
    auto& trace = forever<Trace>();
    std::lock_guard lock(trace.mutex);
    trace.lines.append(kind).append("\t").append(name).append("\t").append(std::to_string(bytes)).append("\n");
}

void fail(std::string_view message) {
    std::fprintf(stderr, "stand-in CUDA: %.*s\n", static_cast<int>(message.size()), message.data());
    std::abort();
}

EXPORT void standin_start_trace() {
    auto& trace = forever<Trace>();
    std::lock_guard lock(trace.mutex);
    trace.lines.clear();
    trace.is_on = true;
}

EXPORT const char* standin_stop_trace() {
    auto& trace = forever<Trace>();
    std::lock_guard lock(trace.mutex);
    trace.is_on = false;
    return trace.lines.c_str();
}

EXPORT void standin_record(const char* kind, const char* name) { record(kind, name); }

// build.py points every NVIDIA function that isn't written out at this, so that no work goes uncounted.
EXPORT void standin_lacks(const char* function) {
    fail(std::string(function) + " is missing. Add it to tests/cuda/library.");
}

}  // namespace standin
