#pragma once

#include <utility>

#include "platform/instruction_sets.h"
#include "seqfuse/operator.h"

namespace seqfuse::test {

// While one lives, the library runs as it would on a CPU with no int8 or bfloat16 dot product.
class WithoutDotProducts {
 public:
  explicit WithoutDotProducts(bool active = true) { Use(active ? cpu::kNoDots : usable_); }
  ~WithoutDotProducts() { Use(usable_); }
  WithoutDotProducts(const WithoutDotProducts&) = delete;
  WithoutDotProducts& operator=(const WithoutDotProducts&) = delete;

 private:
  // A plan's scratch depends on them.
  static void Use(cpu::DotProducts dots) {
    if (std::exchange(cpu::UsableDotProducts(), dots) != dots) clear_cache();
  }

  cpu::DotProducts usable_ = cpu::UsableDotProducts();
};

}  // namespace seqfuse::test
