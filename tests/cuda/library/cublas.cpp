// Matrix products are recorded, each as one launch. Trailing arguments that don't matter are left out.
#include <string>

#include "standin.h"

namespace standin {
namespace {

struct Layout {
    uint64_t rows, columns;
};

int product(size_t m, size_t n, size_t k) {
    current_device();
    if (is_tracing()) record("product", std::to_string(m) + "x" + std::to_string(n) + "x" + std::to_string(k));
    return 0;
}

}  // namespace

#define GEMM(name) \
    EXPORT int name(void*, int, int, int m, int n, int k) { return product(m, n, k); }
#define GEMV(name) \
    EXPORT int name(void*, int, int m, int k) { return product(m, 1, k); }
#define DOT(name) \
    EXPORT int name(void*, int k) { return product(1, 1, k); }

GEMM(cublasGemmEx)
GEMM(cublasGemmStridedBatchedEx)
GEMM(cublasSgemmEx)
GEMM(cublasSgemm_v2)
GEMM(cublasSgemmStridedBatched)
GEMM(cublasDgemm_v2)
GEMM(cublasDgemmStridedBatched)
GEMV(cublasSgemv_v2)
GEMV(cublasDgemv_v2)
DOT(cublasDotEx)
DOT(cublasSdot_v2)
DOT(cublasDdot_v2)

EXPORT int cublasCreate_v2(void** handle) {
    *handle = new_handle<void*>();
    return 0;
}

EXPORT int cublasLtMatrixLayoutCreate(Layout** layout, int, uint64_t rows, uint64_t columns) {
    *layout = new Layout{rows, columns};
    return 0;
}

EXPORT int cublasLtMatrixLayoutDestroy(Layout* layout) {
    delete layout;
    return 0;
}

EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, Layout*, Layout*, Layout*, Layout*, void*, int, void*,
                                          int* found) {
    *found = 1;
    return 0;
}

EXPORT int cublasLtMatmul(void*, void*, void*, void*, Layout* a, void*, Layout*, void*, void*, Layout* c) {
    return product(c->rows, c->columns, a->rows * a->columns / c->rows);
}

}  // namespace standin
