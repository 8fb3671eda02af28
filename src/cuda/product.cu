// cuBLASLt is column-major, so it sees each row-major matrix transposed and computes out' = b' ·
// a'.
#include "cuda/product.h"

#include <bit>
#include <map>
#include <mutex>

#include "cuda/packs.h"

namespace seqfuse::cuda {
namespace {

void Check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    Fail<ErrorCode::kDevice>(call, " failed: ", cublasLtGetStatusString(status));
}

// Any thread and stream may share one. They are never destroyed, since CUDA may be gone by then.
cublasLtHandle_t HandleOfCurrentDevice() {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, cublasLtHandle_t>;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[CurrentDevice()];
  if (handle == nullptr) Check(cublasLtCreate(&handle), "cublasLtCreate");
  return handle;
}

template <class Value>
void Set(cublasLtMatmulDesc_t on, cublasLtMatmulDescAttributes_t name, Value value) {
  Check(cublasLtMatmulDescSetAttribute(on, name, static_cast<const void*>(&value), sizeof(value)),
        "cublasLtMatmulDescSetAttribute");
}
template <class Value>
void Set(cublasLtMatrixLayout_t on, cublasLtMatrixLayoutAttribute_t name, Value value) {
  Check(cublasLtMatrixLayoutSetAttribute(on, name, &value, sizeof(value)),
        "cublasLtMatrixLayoutSetAttribute");
}
template <class Value>
void Set(cublasLtMatmulPreference_t on, cublasLtMatmulPreferenceAttributes_t name, Value value) {
  Check(cublasLtMatmulPreferenceSetAttribute(on, name, &value, sizeof(value)),
        "cublasLtMatmulPreferenceSetAttribute");
}

bool IsRowMajor(const Tensor& matrix) {
  return (matrix.strides[-1] == 1 || matrix.shape[-1] == 1) &&
         (matrix.shape[-2] == 1 || matrix.strides[-2] >= matrix.shape[-1]);
}

struct Layout {
  explicit Layout(const Tensor& matrix)
      : operation(IsRowMajor(matrix) ? CUBLAS_OP_N : CUBLAS_OP_T),
        rows(IsRowMajor(matrix) ? matrix : matrix.Transposed()),
        pitch(rows.shape[-2] == 1 ? rows.shape[-1] : rows.strides[-2]),
        batch(rows.rank() == 3 ? rows.shape[0] : 1) {}

  Owned<cublasLtMatrixLayout_t> Describe() const {
    const cudaDataType type = rows.dtype == DType::kFloat32   ? CUDA_R_32F
                              : rows.dtype == DType::kFloat16 ? CUDA_R_16F
                                                              : CUDA_R_16BF;
    cublasLtMatrixLayout_t layout = nullptr;
    Check(cublasLtMatrixLayoutCreate(&layout, type, rows.shape[-1], rows.shape[-2], pitch),
          "cublasLtMatrixLayoutCreate");
    Owned<cublasLtMatrixLayout_t> owned(layout, cublasLtMatrixLayoutDestroy);
    if (batch == 1) return owned;
    Set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    Set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, rows.strides[0]);
    return owned;
  }

  // Of the start of each matrix. cuBLASLt sees the pitch for itself.
  uint32_t alignment() const {
    const int64_t between = batch > 1 ? rows.strides[0] * SizeOf(rows.dtype) : 0;
    return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(rows.data) | between |
                                  kLibraryAlignment);
  }

  int32_t operation;
  Tensor rows;
  int64_t pitch, batch;
};

}  // namespace

// NVIDIA recommends 32 MB on Hopper. A small result needs only room to split its sums.
Multiplier::Multiplier(Context& context, int64_t largest_result)
    : queue_(context),
      allow_tf32_(context.allow_tf32()),
      handle_(HandleOfCurrentDevice()),
      workspace_bytes_(RoundUp(64 * Min(largest_result + (1 << 12), 1 << 19), kLibraryAlignment)),
      workspace_(LibraryWorkspace(context, workspace_bytes_)) {}

void Multiplier::operator()(const ProductTensors& t) const { Product(*this, t)(); }

Product::Product(const Multiplier& multiplier, const ProductTensors& t)
    : multiplier_(multiplier),
      t_(t),
      idle_(multiplier.queue_.discards || !t.out || t.out.size() == 0) {
  if (idle_ || t.a.shape[-1] == 0) return;
  if (!IsRowMajor(t.out)) t_ = {t.b.Transposed(), t.a.Transposed(), t.out.Transposed()};
  fuses_bias_ = t.bias && t.bias.dtype == t.out.dtype && t.bias.strides[0] == 1 &&
                reinterpret_cast<uintptr_t>(t.bias.data) % sizeof(Words) == 0;
  if (Choose()) return;
  if (std::exchange(fuses_bias_, false) && Choose()) return;
  Fail<ErrorCode::kDevice>("cuBLASLt has no kernel for ", t.a, " times ", t.b, " into ", t.out);
}

bool Product::Choose() {
  const Layout first(t_.b), second(t_.a), out(t_.out);
  const Layout addend(t_.addend && (fuses_bias_ || !t_.bias) ? t_.addend : t_.out);
  first_ = first.Describe(), second_ = second.Describe();
  addend_ = addend.Describe(), out_ = out.Describe();

  const bool tf32 = multiplier_.allow_tf32_ && t_.a.dtype == DType::kFloat32;
  cublasLtMatmulDesc_t operation = nullptr;
  Check(cublasLtMatmulDescCreate(
            &operation, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "cublasLtMatmulDescCreate");
  operation_.reset(operation, cublasLtMatmulDescDestroy);
  Set(operation, CUBLASLT_MATMUL_DESC_TRANSA, first.operation);
  Set(operation, CUBLASLT_MATMUL_DESC_TRANSB, second.operation);
  if (fuses_bias_) {
    Set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
    Set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, t_.bias.data);
  }

  cublasLtMatmulPreference_t wishes = nullptr;
  Check(cublasLtMatmulPreferenceCreate(&wishes), "cublasLtMatmulPreferenceCreate");
  const Owned<cublasLtMatmulPreference_t> owned_wishes(wishes, cublasLtMatmulPreferenceDestroy);
  Set(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{multiplier_.workspace_bytes_});
  // The other ways to split a sum round its parts to out's dtype.
  Set(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  Set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, first.alignment());
  Set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, second.alignment());
  Set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, addend.alignment());
  Set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out.alignment());

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(multiplier_.handle_, operation, first_.get(), second_.get(),
                                     addend_.get(), out_.get(), wishes, 1, &best, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  Check(status, "cublasLtMatmulAlgoGetHeuristic");
  algorithm_ = best.algo;
  return found > 0;
}

void Product::operator()() const {
  if (idle_) return;
  const Queue queue = multiplier_.queue_;
  const bool empty_sum = t_.a.shape[-1] == 0;
  Tensor addend = t_.out.accumulate ? t_.out : t_.addend;
  if (empty_sum || (t_.bias && !fuses_bias_)) {  // Then `out` starts as all the other terms.
    Tensor bias = t_.bias.Unsqueezed(0);
    bias.shape = t_.out.shape;
    Copy(queue, bias, t_.out);
    if (t_.addend) Copy(queue, t_.addend, AddTo(t_.out));
    if (empty_sum) return;
    addend = t_.out;
  }
  const float alpha = 1, beta = addend ? 1 : 0;
  Check(cublasLtMatmul(multiplier_.handle_, operation_.get(), &alpha, t_.b.data, first_.get(),
                       t_.a.data, second_.get(), &beta, addend ? addend.data : t_.out.data,
                       addend_.get(), t_.out.data, out_.get(), &algorithm_, multiplier_.workspace_,
                       multiplier_.workspace_bytes_, queue.stream),
        "cublasLtMatmul");
}

}  // namespace seqfuse::cuda
