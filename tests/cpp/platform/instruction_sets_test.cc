// Which kernels an x86 CPU gets. `make test-older-cpus` runs them on emulated ones.
#if defined(__x86_64__) && !defined(SEQFUSE_ONE_TARGET)
#include "platform/instruction_sets.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "cpu/targets.h"
// After targets.h, which configures it.
#include <hwy/highway.h>

namespace seqfuse::test {
namespace {

using cpu::Cpu;
using cpu::ThisCpu;

// A word and a bit of it, numbered as in Intel's manual.
using Bit = std::pair<int, int>;

Cpu WithAllBut(Bit missing) {
  Cpu cpu = {.amd = true};
  std::ranges::fill(cpu.words, ~0U);
  cpu.words[missing.first] ^= 1U << missing.second;
  return cpu;
}

std::string WidestTarget(const Cpu& cpu) {
  const Cpu real = std::exchange(ThisCpu(), cpu);
#define SEQFUSE_IF_PRESENT(target, function, name, present) (present) ? (name):
  const char* widest = SEQFUSE_TARGETS(SEQFUSE_IF_PRESENT, ) "none";
  ThisCpu() = real;
  return widest;
}

TEST(InstructionSets, EachTargetNeedsWhatItIsCompiledForAndNothingElse) {
  std::map<Bit, std::string> left = {
      {{Cpu::kLeaf1Edx, 26}, "none"},  // SSE2
      {{Cpu::kLeaf1Ecx, 0}, "none"},   // SSE3
      {{Cpu::kLeaf1Ecx, 9}, "none"},   // SSSE3
      {{Cpu::kLeaf1Ecx, 19}, "none"},  // SSE4.1
      {{Cpu::kLeaf1Ecx, 20}, "none"},  // SSE4.2
      {{Cpu::kLeaf1Ecx, 23}, "none"},  // POPCNT
      {{Cpu::kLeaf1Ecx, 12}, "sse4"},  // FMA
      {{Cpu::kLeaf1Ecx, 28}, "sse4"},  // AVX
      {{Cpu::kLeaf1Ecx, 29}, "sse4"},  // F16C
      {{Cpu::kLeaf7Ebx, 3}, "sse4"},   // BMI1
      {{Cpu::kLeaf7Ebx, 5}, "sse4"},   // AVX2
      {{Cpu::kLeaf7Ebx, 8}, "sse4"},   // BMI2
      {{Cpu::kXcr0, 1}, "sse4"},       // XMM
      {{Cpu::kXcr0, 2}, "sse4"},       // YMM
      {{Cpu::kLeaf7Ebx, 16}, "avx2"},  // AVX512F
      {{Cpu::kLeaf7Ebx, 17}, "avx2"},  // AVX512DQ
      {{Cpu::kLeaf7Ebx, 30}, "avx2"},  // AVX512BW
      {{Cpu::kLeaf7Ebx, 31}, "avx2"},  // AVX512VL
      {{Cpu::kXcr0, 5}, "avx2"},       // The masks
      {{Cpu::kXcr0, 6}, "avx2"},       // ZMM0 to ZMM15
      {{Cpu::kXcr0, 7}, "avx2"},       // ZMM16 to ZMM31
  };
  if (std::string_view(HWY_TARGET_STR_AVX3).find("avx512cd") != std::string_view::npos)
    left[{Cpu::kLeaf7Ebx, 28}] = "avx2";  // Only newer releases of Highway compile for it.
  for (int word = 0; word < Cpu::kWords; ++word) {
    for (int bit = 0; bit < 32; ++bit) {
      const auto expected = left.try_emplace({word, bit}, "avx512").first;
      EXPECT_EQ(WidestTarget(WithAllBut({word, bit})), expected->second)
          << "without bit " << bit << " of word " << word;
    }
  }
}

TEST(InstructionSets, EachDotProductNeedsItsInstructionAndItsRegisters) {
  using enum cpu::DotProducts;
  EXPECT_EQ(WithAllBut({Cpu::kLeaf7Ecx, 11}).dot_products(), kBFloat16Dot | kInt8Dot256);
  EXPECT_EQ(WithAllBut({Cpu::kLeaf7Sub1Eax, 4}).dot_products(), kBFloat16Dot | kInt8Dot512);
  EXPECT_EQ(WithAllBut({Cpu::kLeaf7Sub1Eax, 5}).dot_products(), kInt8Dot512 | kInt8Dot256);
  EXPECT_EQ(WithAllBut({Cpu::kXcr0, 7}).dot_products(), kInt8Dot256);
  EXPECT_EQ(WithAllBut({Cpu::kXcr0, 2}).dot_products(), kNoDots);
}

// Without this, the other tests could pass on the reference alone.
TEST(InstructionSets, ThisCpuHasKernels) { EXPECT_NE(WidestTarget(ThisCpu()), "none"); }

TEST(InstructionSets, AnUnknownFeatureIsMissing) {
  EXPECT_TRUE(ThisCpu().Runs("sse2"));
  EXPECT_FALSE(ThisCpu().Runs("sse2,sse9"));
}

TEST(InstructionSets, ThisCpuIsReadAsTheCompilersRuntimeReadsIt) {
#define SEQFUSE_EXPECT_SAME(base, feature) \
  EXPECT_EQ(ThisCpu().Runs(base "," feature), __builtin_cpu_supports(feature) != 0) << (feature)
  SEQFUSE_EXPECT_SAME("sse2", "sse4.2");
  SEQFUSE_EXPECT_SAME("avx", "avx2");
  SEQFUSE_EXPECT_SAME("avx512f", "avx512bw");
  SEQFUSE_EXPECT_SAME("avx512f", "avx512vnni");
  SEQFUSE_EXPECT_SAME("avx512f", "avx512bf16");
  EXPECT_EQ(ThisCpu().amd, __builtin_cpu_is("amd") != 0);
}

}  // namespace
}  // namespace seqfuse::test
#endif
