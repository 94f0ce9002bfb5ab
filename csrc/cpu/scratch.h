// A thread's working memory, which starts on a cache line and is kept from call to call.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

class Scratch {
public:
    // What it held before may be lost.
    float* floats(int64_t count) {
        if (const size_t bytes = count * sizeof(float); bytes >= size_) grow(bytes);
        return data_.get();
    }

private:
    static constexpr size_t LINE = 64, HUGE_PAGE = 2 << 20;

    // Small pages fall on the cache's sets at random, so a block of half its size would already evict itself.
    [[gnu::noinline]] void grow(size_t bytes) {
        const size_t unit = bytes < HUGE_PAGE / 8 ? LINE : HUGE_PAGE;
        size_ = (bytes / unit + 1) * unit;
        data_.reset(static_cast<float*>(std::aligned_alloc(unit, size_)));
        if (!data_) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
        if (unit == HUGE_PAGE) madvise(data_.get(), size_, MADV_HUGEPAGE);  // only advice
#endif
    }

    struct Free {
        void operator()(float* data) const { std::free(data); }
    };
    std::unique_ptr<float, Free> data_;
    size_t size_ = 0;
};
