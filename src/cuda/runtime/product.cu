// cuBLASLt is column-major, so it sees each row-major matrix transposed and computes out' = b' ·
// a'.
#include "cuda/runtime/product.h"

#include <bit>
#include <map>
#include <mutex>

#include "cuda/runtime/packs.h"
#include "cuda/runtime/recent.h"

namespace seqfuse::cuda {

template <class Descriptor>
using Owned = std::shared_ptr<std::remove_pointer_t<Descriptor>>;

struct ProductKernel {
  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> first, second, addend, out;
  cublasLtMatmulAlgo_t algorithm;
};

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

uint32_t Alignment(const void* address, int64_t step = 0) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(address) | step | kLibraryAlignment);
}

// A matrix as cuBLASLt sees it.
struct Layout {
  explicit Layout(const Tensor& matrix) {
    const Tensor stored = IsRowMajor(matrix) ? matrix : matrix.Transposed();
    operation = IsRowMajor(matrix) ? CUBLAS_OP_N : CUBLAS_OP_T;
    type = stored.dtype == DType::kFloat32   ? CUDA_R_32F
           : stored.dtype == DType::kFloat16 ? CUDA_R_16F
                                             : CUDA_R_16BF;
    rows = stored.shape[-1], columns = stored.shape[-2];
    pitch = columns == 1 ? rows : stored.strides[-2];
    batch = stored.ndim() == 3 ? stored.shape[0] : 1;
    batch_stride = batch > 1 ? stored.strides[0] : 0;
    alignment = Alignment(stored.data, batch_stride * SizeOf(stored.dtype));
  }
  bool operator==(const Layout&) const = default;

  Owned<cublasLtMatrixLayout_t> Describe() const {
    cublasLtMatrixLayout_t layout = nullptr;
    Check(cublasLtMatrixLayoutCreate(&layout, type, rows, columns, pitch),
          "cublasLtMatrixLayoutCreate");
    Owned<cublasLtMatrixLayout_t> owned(layout, cublasLtMatrixLayoutDestroy);
    if (batch == 1) return owned;
    Set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    Set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_stride);
    return owned;
  }

  int64_t rows, columns, pitch, batch, batch_stride;
  int32_t operation;
  cudaDataType type;
  uint32_t alignment;  // Of the start of each matrix. cuBLASLt sees the pitch for itself.
};

// All that the choice of a kernel depends on.
struct Problem {
  bool operator==(const Problem&) const = default;

  Layout first, second, addend, out;
  uint32_t bias_alignment;  // 0 if the kernel adds none.
  bool tf32;
  uint64_t workspace_bytes;
  cublasLtHandle_t handle;
};

// Null if cuBLASLt has none.
std::shared_ptr<const ProductKernel> ChooseKernel(const Problem& problem, const void* bias) {
  cublasLtMatmulDesc_t operation = nullptr;
  Check(
      cublasLtMatmulDescCreate(
          &operation, problem.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
      "cublasLtMatmulDescCreate");
  ProductKernel kernel = {.operation = {operation, cublasLtMatmulDescDestroy},
                          .first = problem.first.Describe(),
                          .second = problem.second.Describe(),
                          .addend = problem.addend.Describe(),
                          .out = problem.out.Describe()};
  Set(operation, CUBLASLT_MATMUL_DESC_TRANSA, problem.first.operation);
  Set(operation, CUBLASLT_MATMUL_DESC_TRANSB, problem.second.operation);
  if (bias != nullptr) {
    Set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
    Set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }

  cublasLtMatmulPreference_t wishes = nullptr;
  Check(cublasLtMatmulPreferenceCreate(&wishes), "cublasLtMatmulPreferenceCreate");
  const Owned<cublasLtMatmulPreference_t> owned_wishes(wishes, cublasLtMatmulPreferenceDestroy);
  Set(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, problem.workspace_bytes);
  // The other ways to split a sum round its parts to out's dtype.
  Set(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  Set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.first.alignment);
  Set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.second.alignment);
  Set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.addend.alignment);
  Set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.out.alignment);

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      problem.handle, operation, kernel.first.get(), kernel.second.get(), kernel.addend.get(),
      kernel.out.get(), wishes, 1, &best, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return nullptr;
  // This is how it may refuse a bias for a single row or column.
  if (status == CUBLAS_STATUS_INVALID_VALUE && bias != nullptr) return nullptr;
  Check(status, "cublasLtMatmulAlgoGetHeuristic");
  if (found == 0 || best.state != CUBLAS_STATUS_SUCCESS) return nullptr;
  kernel.algorithm = best.algo;
  return std::make_shared<const ProductKernel>(std::move(kernel));
}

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

// A plan cannot hold the kernels: alignment and TF32 change from call to call, and threads that
// share a plan would each write their bias's address into one descriptor.
bool Product::Choose() {
  thread_local Recent<Problem, std::shared_ptr<const ProductKernel>> kernels;
  const void* bias = fuses_bias_ ? t_.bias.data : nullptr;
  const Problem problem = {
      .first = Layout(t_.b),
      .second = Layout(t_.a),
      .addend = Layout(t_.addend && (fuses_bias_ || !t_.bias) ? t_.addend : t_.out),
      .out = Layout(t_.out),
      .bias_alignment = fuses_bias_ ? Alignment(bias) : 0,
      .tf32 = multiplier_.allow_tf32_ && t_.a.dtype == DType::kFloat32,
      .workspace_bytes = multiplier_.workspace_bytes_,
      .handle = multiplier_.handle_};
  kernel_ = kernels.Get(problem, [&] { return ChooseKernel(problem, bias); });
  return kernel_ != nullptr;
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
  const auto& [operation, first, second, addend_layout, out, algorithm] = *kernel_;
  if (fuses_bias_) Set(operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, t_.bias.data);
  const float alpha = 1, beta = addend ? 1 : 0;
  Check(cublasLtMatmul(multiplier_.handle_, operation.get(), &alpha, t_.b.data, first.get(),
                       t_.a.data, second.get(), &beta, addend ? addend.data : t_.out.data,
                       addend_layout.get(), t_.out.data, out.get(), &algorithm,
                       multiplier_.workspace_, multiplier_.workspace_bytes_, queue.stream),
        "cublasLtMatmul");
}

}  // namespace seqfuse::cuda
