#include "dispatch.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace llama_main {
namespace variants {
extern const Kernels portable, avx2, avxvnni, avx512, avx512vnni, neon, i8mm;
}

#ifdef HAVE_I8MM
static bool has_i8mm() {
#if defined(__APPLE__)
  int answer = 0;
  size_t size = sizeof answer;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &answer, &size, nullptr, 0) == 0 && answer;
#elif defined(__linux__)
  return getauxval(AT_HWCAP2) & 1 << 13;  // HWCAP2_I8MM, which older headers lack
#else
  return false;
#endif
}
#endif

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#ifdef HAVE_I8MM
  if (has_i8mm()) found.push_back(&variants::i8mm);
#endif
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back(&variants::avx512vnni);
  if (avx512) found.push_back(&variants::avx512);
#ifdef HAVE_AVXVNNI
  if (avx2 && __builtin_cpu_supports("avxvnni")) found.push_back(&variants::avxvnni);
#endif
  if (avx2) found.push_back(&variants::avx2);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&variants::neon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&variants::neon);
#endif
  found.push_back(&variants::portable);
  return found;
}

namespace {
const Kernels* chosen = supported_kernels().front();
}

const Kernels& kernels() { return *chosen; }
void use_kernels(const Kernels& variant) { chosen = &variant; }

}  // namespace llama_main
