#include "platform/instruction_sets.h"

#include <cstdlib>

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

namespace seqfuse::cpu {

#if defined(__x86_64__)
namespace {

struct Need {
  std::string_view feature;
  Cpu::Word word;
  uint32_t bits;
};

constexpr uint32_t kYmmState = 0x06, kZmmState = 0xE6;

// A feature has a row for each word that it needs. Compilers take SSE3 to come with SSSE3, and
// POPCNT with SSE4.2.
constexpr Need kNeeds[] = {
    {"sse2", Cpu::kLeaf1Edx, bit_SSE2},
    {"ssse3", Cpu::kLeaf1Ecx, bit_SSSE3 | bit_SSE3},
    {"sse4.1", Cpu::kLeaf1Ecx, bit_SSE4_1},
    {"sse4.2", Cpu::kLeaf1Ecx, bit_SSE4_2 | bit_POPCNT},
    {"avx", Cpu::kLeaf1Ecx, bit_AVX},
    {"avx", Cpu::kXcr0, kYmmState},
    {"f16c", Cpu::kLeaf1Ecx, bit_F16C},
    {"fma", Cpu::kLeaf1Ecx, bit_FMA},
    {"bmi", Cpu::kLeaf7Ebx, bit_BMI},
    {"bmi2", Cpu::kLeaf7Ebx, bit_BMI2},
    {"avx2", Cpu::kLeaf7Ebx, bit_AVX2},
    {"avxvnni", Cpu::kLeaf7Sub1Eax, bit_AVXVNNI},
    {"avx512f", Cpu::kLeaf7Ebx, bit_AVX512F},
    {"avx512f", Cpu::kXcr0, kZmmState},
    {"evex512", Cpu::kLeaf7Ebx, bit_AVX512F},
    {"avx512bw", Cpu::kLeaf7Ebx, bit_AVX512BW},
    {"avx512cd", Cpu::kLeaf7Ebx, bit_AVX512CD},
    {"avx512dq", Cpu::kLeaf7Ebx, bit_AVX512DQ},
    {"avx512vl", Cpu::kLeaf7Ebx, bit_AVX512VL},
    {"avx512vnni", Cpu::kLeaf7Ecx, bit_AVX512VNNI},
    {"avx512bf16", Cpu::kLeaf7Sub1Eax, bit_AVX512BF16},
};

Cpu ReadCpu() {
  Cpu cpu;
  uint32_t* words = cpu.words;
  uint32_t unused = 0, vendor = 0;
  __get_cpuid(0, &unused, &vendor, &unused, &unused);
  cpu.amd = vendor == signature_AMD_ebx;
  __get_cpuid(1, &unused, &unused, &words[Cpu::kLeaf1Ecx], &words[Cpu::kLeaf1Edx]);
  __get_cpuid_count(7, 0, &unused, &words[Cpu::kLeaf7Ebx], &words[Cpu::kLeaf7Ecx], &unused);
  __get_cpuid_count(7, 1, &words[Cpu::kLeaf7Sub1Eax], &unused, &unused, &unused);
  if ((words[Cpu::kLeaf1Ecx] & bit_OSXSAVE) != 0)  // Volatile, since it traps on any other CPU.
    asm volatile("xgetbv" : "=a"(words[Cpu::kXcr0]), "=d"(unused) : "c"(0));
  return cpu;
}

DotProducts DetectDotProducts() { return ThisCpu().dot_products(); }

}  // namespace

bool Cpu::Runs(std::string_view features) const {
  const size_t comma = features.find(',');
  bool known = false;
  for (const Need& need : kNeeds) {
    if (need.feature != features.substr(0, comma)) continue;
    if ((words[need.word] & need.bits) != need.bits) return false;
    known = true;
  }
  return known && (comma == std::string_view::npos || Runs(features.substr(comma + 1)));
}

DotProducts Cpu::dot_products() const {
  // Intel's cores have the bfloat16 one too, but take longer over it than over two multiply-adds.
  return static_cast<DotProducts>((amd && Runs("avx512f,avx512bf16") ? kBFloat16Dot : 0) |
                                  (Runs("avx512f,avx512vnni") ? kInt8Dot512 : 0) |
                                  (Runs("avx,avxvnni") ? kInt8Dot256 : 0));
}

Cpu& ThisCpu() {
  static Cpu cpu = ReadCpu();
  return cpu;
}
#else
namespace {

DotProducts DetectDotProducts() {
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? kInt8Dot128 : kNoDots;
}

}  // namespace
#endif

DotProducts& UsableDotProducts() {
  static DotProducts usable = [] {
    const char* refusal = std::getenv("SEQFUSE_NO_DOT_PRODUCTS");
    if (refusal != nullptr && std::string_view(refusal) == "1") return kNoDots;
    return DetectDotProducts();
  }();
  return usable;
}

}  // namespace seqfuse::cpu
