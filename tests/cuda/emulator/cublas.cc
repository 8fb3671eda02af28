// The calls of cuBLASLt that the back end makes, held to the rules of its header and its manual.
#include <cublasLt.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "base/arithmetic.h"
#include "base/scalar.h"
#include "machine.h"

namespace seqfuse::emulator {
namespace {

// Any kind of descriptor. Each attribute that may be set has its documented size and default.
class Attributes {
 public:
  struct Value {
    size_t size;
    uint64_t bits;
  };
  Attributes(std::initializer_list<std::pair<const int, Value>> defaults) : values_(defaults) {}

  static Attributes& Of(void* descriptor) { return *static_cast<Attributes*>(descriptor); }
  uint64_t operator[](int name) const { return values_.at(name).bits; }

  cublasStatus_t Set(int name, const void* value, size_t size) {
    const auto found = values_.find(name);
    if (found == values_.end() || found->second.size != size) return CUBLAS_STATUS_INVALID_VALUE;
    std::memcpy(&found->second.bits, value, size);
    return CUBLAS_STATUS_SUCCESS;
  }

 private:
  std::map<int, Value> values_;
};

template <class Descriptor>
cublasStatus_t Create(Descriptor* descriptor, const Attributes& defaults) {
  *descriptor = reinterpret_cast<Descriptor>(new Attributes(defaults));
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t Destroy(void* descriptor) {
  delete &Attributes::Of(descriptor);
  return CUBLAS_STATUS_SUCCESS;
}

// A column-major matrix, after its operation, as [batch, rows, columns].
Tensor Matrix(void* descriptor, const void* data = nullptr, uint64_t operation = CUBLAS_OP_N) {
  const Attributes& layout = Attributes::Of(descriptor);
  const auto get = [&](int name) { return static_cast<int64_t>(layout[name]); };
  const int64_t type = get(CUBLASLT_MATRIX_LAYOUT_TYPE);
  const Tensor matrix(
      const_cast<void*>(data),
      type == CUDA_R_32F   ? DType::kFloat32
      : type == CUDA_R_16F ? DType::kFloat16
                           : DType::kBFloat16,
      {get(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT), get(CUBLASLT_MATRIX_LAYOUT_ROWS),
       get(CUBLASLT_MATRIX_LAYOUT_COLS)},
      {get(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET), 1, get(CUBLASLT_MATRIX_LAYOUT_LD)});
  Expect(matrix.size() > 0 && matrix.strides[2] >= matrix.shape[1] && matrix.strides[0] >= 0,
         "a matrix is empty, or its leading dimension is too small");
  return operation == CUBLAS_OP_T ? matrix.Transposed() : matrix;
}

// Calls visit(element, its place in row-major order).
void ForEachElement(const Tensor& matrix, const auto& visit) {
  const Shape& shape = matrix.shape;
  const char* last = matrix.pointer<char>(shape[0] - 1, shape[1] - 1, shape[2] - 1);
  ExpectOnDevice(matrix.data, last + SizeOf(matrix.dtype) - matrix.pointer<char>());
  WithElementType(matrix.dtype, [&]<class T>(T) {
    for (int64_t batch = 0, place = 0; batch < shape[0]; ++batch) {
      for (int64_t row = 0; row < shape[1]; ++row) {
        T* first = matrix.pointer<T>(batch, row);
        for (int64_t column = 0; column < shape[2]; ++column)
          visit(first[column * matrix.strides[2]], place++);
      }
    }
  });
}

std::vector<float> Read(const Tensor& matrix) {
  std::vector<float> values(matrix.size());
  ForEachElement(matrix,
                 [&](auto element, int64_t place) { values[place] = Convert<float>(element); });
  return values;
}

void Multiply(const Tensor& a, const Tensor& b, const Tensor& c, const Tensor& bias,
              const Tensor& d) {
  const int64_t rows = d.shape[0] * d.shape[1], m = d.shape[1], n = d.shape[2], k = a.shape[2];
  const std::vector<float> left = Read(a), right = Read(b);
  std::vector<float> sums(d.size());
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t depth = 0; depth < k; ++depth) {
      const float* from = &right[(row / m * k + depth) * n];
      for (int64_t column = 0; column < n; ++column)
        sums[row * n + column] += left[row * k + depth] * from[column];
    }
  }
  for (const Tensor& term : {c, bias}) {
    if (term) std::ranges::transform(sums, Read(term), sums.begin(), std::plus());
  }
  ForEachElement(d, [&]<class T>(T& element, int64_t place) { element = Convert<T>(sums[place]); });
}

bool Aligned(const void* address, uint64_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace
}  // namespace seqfuse::emulator

using namespace seqfuse;
using namespace seqfuse::emulator;

const char* cublasLtGetStatusString(cublasStatus_t) { return "the emulator refused it"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return Create(handle, {}); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t pitch) {
  return Create(layout, {{CUBLASLT_MATRIX_LAYOUT_TYPE, {4, uint64_t(type)}},
                         {CUBLASLT_MATRIX_LAYOUT_ROWS, {8, rows}},
                         {CUBLASLT_MATRIX_LAYOUT_COLS, {8, columns}},
                         {CUBLASLT_MATRIX_LAYOUT_LD, {8, uint64_t(pitch)}},
                         {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, {4, 1}},
                         {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, {8, 0}}});
}
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  Expect(scale == CUDA_R_32F &&
             (compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_FAST_TF32),
         "a product does not sum in float32");
  return Create(operation, {{CUBLASLT_MATMUL_DESC_TRANSA, {4, CUBLAS_OP_N}},
                            {CUBLASLT_MATMUL_DESC_TRANSB, {4, CUBLAS_OP_N}},
                            {CUBLASLT_MATMUL_DESC_EPILOGUE, {4, CUBLASLT_EPILOGUE_DEFAULT}},
                            {CUBLASLT_MATMUL_DESC_BIAS_POINTER, {8, 0}}});
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) {
  return Create(wishes,
                {{CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, {8, 0}},
                 {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, {4, CUBLASLT_REDUCTION_SCHEME_MASK}},
                 {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, {4, 256}},
                 {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, {4, 256}},
                 {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, {4, 256}},
                 {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, {4, 256}}});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return Destroy(layout);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return Destroy(operation);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) {
  return Destroy(wishes);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t size) {
  return Attributes::Of(layout).Set(name, value, size);
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t size) {
  return Attributes::Of(operation).Set(name, value, size);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wishes,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t size) {
  return Attributes::Of(wishes).Set(name, value, size);
}

// The algorithm counts on all the alignment and workspace that it was promised. There is none for a
// bias with one to four columns, and each is refused in another of the ways open to cuBLASLt.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  const Attributes& wishes = Attributes::Of(preference);
  results[0].algo = {{wishes[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES],
                      wishes[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES],
                      wishes[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES],
                      wishes[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES],
                      wishes[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES]}};
  const bool biased =
      Attributes::Of(operation)[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS;
  const int64_t refusal = biased ? Matrix(d).shape[2] : 0;
  *found = refusal >= 1 && refusal <= 3 ? 0 : 1;
  results[0].state = refusal == 4 ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
  return refusal == 1   ? CUBLAS_STATUS_INVALID_VALUE
         : refusal == 2 ? CUBLAS_STATUS_NOT_SUPPORTED
                        : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t descriptor, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout,
                              const void* b_data, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c_data, cublasLtMatrixLayout_t c_layout, void* d_data,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t) {
  const Attributes& operation = Attributes::Of(descriptor);
  const Tensor a = Matrix(a_layout, a_data, operation[CUBLASLT_MATMUL_DESC_TRANSA]);
  const Tensor b = Matrix(b_layout, b_data, operation[CUBLASLT_MATMUL_DESC_TRANSB]);
  const Tensor c = Matrix(c_layout, c_data), d = Matrix(d_layout, d_data);
  Expect(a.shape == Shape{d.shape[0], d.shape[1], b.shape[1]} &&
             b.shape == Shape{d.shape[0], a.shape[2], d.shape[2]} && c.shape == d.shape,
         "the shapes of a product do not go together");
  Expect(a.dtype == b.dtype && c.dtype == d.dtype &&
             (d.dtype == a.dtype || d.dtype == DType::kFloat32),
         "the dtypes of a product do not go together");
  Expect(d.data != a.data && d.data != b.data && (d.data != c.data || d.strides == c.strides),
         "a product overwrites an operand");
  Expect(Aligned(a_data, algorithm->data[0]) && Aligned(b_data, algorithm->data[1]) &&
             Aligned(c_data, algorithm->data[2]) && Aligned(d_data, algorithm->data[3]) &&
             Aligned(workspace, 256) && workspace_bytes >= algorithm->data[4],
         "a product gets less alignment or workspace than it was promised");
  ExpectOnDevice(workspace, workspace_bytes);
  const float of_c = *static_cast<const float*>(beta);
  Expect(*static_cast<const float*>(alpha) == 1 && (of_c == 0 || of_c == 1), "a product is scaled");

  Tensor bias;
  if (operation[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS) {
    Expect(d.shape[2] > 4, "a product runs an algorithm that was refused");
    bias = Tensor(reinterpret_cast<void*>(operation[CUBLASLT_MATMUL_DESC_BIAS_POINTER]), d.dtype,
                  d.shape, {0, 1, 0});
  }
  Enqueue([=] {
    Multiply(a, b, of_c == 1 ? c : Tensor(), bias, d);
    for (const size_t end : {size_t{0}, workspace_bytes - 256})
      std::memset(static_cast<char*>(workspace) + end, kPoison, 256);
  });
  return CUBLAS_STATUS_SUCCESS;
}
