#include "base/isa.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <sstream>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__riscv)
#include <sys/auxv.h>
#include <unistd.h>
#endif

namespace dt {
namespace {

using Answers = std::vector<std::pair<const char*, bool>>;

#if defined(__x86_64__)

bool cpuid_bit(unsigned leaf, unsigned subleaf, int reg, int bit) {
  unsigned regs[4] = {};
  return __get_cpuid_count(leaf, subleaf, &regs[0], &regs[1], &regs[2], &regs[3]) && (regs[reg] >> bit & 1);
}

// Linux faults on AMX's registers until the process has asked for them. It refuses if it cannot save them, or if a
// thread's signal stack could not hold them.
bool may_use_tiles() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

Answers ask_cpu() {
  constexpr int eax = 0, ecx = 2, edx = 3;
  const bool avx2 = __builtin_cpu_supports("avx2");  // The builtin also asks whether the system saves the registers.
  return {
      {"amd", __builtin_cpu_is("amd")},
      {"avx2", avx2},
      {"fma", __builtin_cpu_supports("fma")},
      {"f16c", avx2 && cpuid_bit(1, 0, ecx, 29)},
      {"bmi2", __builtin_cpu_supports("bmi2")},
      {"avx_vnni", avx2 && cpuid_bit(7, 1, eax, 4)},
      {"avx512f", __builtin_cpu_supports("avx512f")},
      {"avx512bw", __builtin_cpu_supports("avx512bw")},
      {"avx512dq", __builtin_cpu_supports("avx512dq")},
      {"avx512vl", __builtin_cpu_supports("avx512vl")},
      {"avx512_vbmi", __builtin_cpu_supports("avx512vbmi")},
      {"avx512_vnni", __builtin_cpu_supports("avx512vnni")},
      {"avx512_bf16", __builtin_cpu_supports("avx512bf16")},
      {"amx_tile", cpuid_bit(7, 0, edx, 24) && may_use_tiles()},
      {"amx_bf16", cpuid_bit(7, 0, edx, 22)},
      {"amx_int8", cpuid_bit(7, 0, edx, 25)},
  };
}

#elif defined(__riscv)

// Vendor kernels set AT_HWCAP's V for the incompatible 0.7 draft too. The two differ in vsetvli: 1.0 accepts the
// agnostic policies, whose bits are reserved in the draft, so that it answers with a length of 0.
bool vectors_are_ratified() {
  long length;
  asm volatile(".insn i 0x57, 7, %0, zero, 0xc0" : "=r"(length));  // vsetvli length, zero, e8, m1, ta, ma
  return length > 0;
}

Answers ask_cpu() {
  // Spelled out, as the headers of many boards are older than riscv_hwprobe. Where the call fails, no bit is set.
  constexpr long kHwprobe = 258, kExtensionsKey = 4;
  struct {
    int64_t key;
    uint64_t value;
  } extensions{kExtensionsKey, 0};
  syscall(kHwprobe, &extensions, 1L, 0L, nullptr, 0L);
  const bool v = (getauxval(AT_HWCAP) >> ('V' - 'A') & 1) && vectors_are_ratified();
  const auto has = [&](int bit) { return v && (extensions.value >> bit & 1); };
  return {{"v", v}, {"zvfh", has(30)}, {"zvfbfmin", has(53)}, {"zvfbfwma", has(54)}};
}

#else

Answers ask_cpu() { return {}; }

#endif

}  // namespace

const std::vector<std::string>& cpu_features() {
  static const auto features = [] {
    std::vector<std::string> names;
    for (const auto& [name, present] : ask_cpu()) {
      if (present) names.emplace_back(name);
    }
    return names;
  }();
  return features;
}

bool cpu_has(const std::string& feature) {
  return std::find(cpu_features().begin(), cpu_features().end(), feature) != cpu_features().end();
}

std::string missing_features(int isa) {
  std::istringstream needs(kIsas[isa].needs);
  std::string missing;
  for (std::string feature; needs >> feature;) {
    if (!cpu_has(feature)) missing += (missing.empty() ? "" : " ") + feature;
  }
  return missing;
}

void require_isa(int isa) {
  static const auto usable = [] {
    std::array<bool, kIsaCount> answers{};
    for (int i = 0; i < kIsaCount; ++i) answers[i] = missing_features(i).empty();
    return answers;
  }();
  if (isa < 0 || isa >= kIsaCount || !usable[isa]) {
    throw std::invalid_argument("isa is " + std::to_string(isa) + "; expected the index of one that this CPU runs");
  }
}

}  // namespace dt
