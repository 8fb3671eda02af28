// Matrix products, by cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <memory>

#include "cuda/runtime/launch.h"

namespace seqfuse::cuda {

// out = a · b + bias + addend, summed in float32. The matrices may be in either order, and all may
// have a batch axis in front. `out` has the operands' dtype or float32, and may be added to.
struct ProductTensors {
  Tensor a;       // [m, k]
  Tensor b;       // [k, n]
  Tensor out;     // [m, n]; nothing happens if it is left out
  Tensor bias;    // [n], optional. It needs the operands' dtype, and `out` to be row-major.
  Tensor addend;  // [m, n], optional. It needs out's dtype and order, and excludes adding to it.
};

// What the products of one call share.
class Multiplier {
 public:
  // Sizes the workspace for results of up to this many elements.
  Multiplier(Context& context, int64_t largest_result);

  void operator()(const ProductTensors& t) const;

 private:
  friend class Product;

  Queue queue_;
  bool allow_tf32_;
  cublasLtHandle_t handle_;
  size_t workspace_bytes_;
  void* workspace_;
};

// cuBLASLt's descriptors and algorithm for one kind of product.
struct ProductKernel;

// A product whose kernel is looked up once, for the same thread to run any number of times.
class Product {
 public:
  Product(const Multiplier& multiplier, const ProductTensors& t);

  void operator()() const;

 private:
  // Whether cuBLASLt has a kernel for it.
  bool Choose();

  const Multiplier& multiplier_;
  ProductTensors t_;
  bool idle_;
  bool fuses_bias_ = false;
  std::shared_ptr<const ProductKernel> kernel_;
};

}  // namespace seqfuse::cuda
