// What this CPU can run, safety under fork, and reuse of memory.

#include <pthread.h>
#include <stdlib.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "vectors.h"

// An index into build.INSTRUCTION_SETS. The compiler's check includes the operating system's support.
EXPORT int widest_instruction_set() {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
        return 1;
#if defined(__clang__) || __GNUC__ >= 10
    unsigned eax, ebx, ecx, edx;
    __cpuid_count(7, 0, eax, ebx, ecx, edx);
    const bool has_amx = edx >> 24 & 1;  // oneDNN multiplies on those matrix units, and our products cannot
    if (__builtin_cpu_supports("avx512bf16")) return __builtin_cpu_supports("avx512vnni") && !has_amx ? 4 : 3;
#endif
    return 2;
#else
    return 0;
#endif
}

// Declared here, since GCC 8 lacks it. At run time the OpenMP library is torch's, which has it.
extern "C" int omp_pause_resource_all(int kind);
constexpr int OMP_PAUSE_SOFT = 1;

// A forked child has none of its parent's OpenMP threads, and GNU OpenMP would wait for them for ever.
// Ending them just before the fork lets both sides start new ones.
__attribute__((constructor)) static void end_threads_before_fork() {
    pthread_atfork([] { omp_pause_resource_all(OMP_PAUSE_SOFT); }, nullptr, nullptr);
}

// glibc keeps freed memory for reuse only up to twice the largest block that it has seen freed, if that is under 32 MB.
// Without this, a model's buffers may go back to the system after every layer, and their page faults take 5% of the time.
__attribute__((constructor)) static void keep_freed_memory() {
    void* volatile block = malloc(31 << 20);
    free(block);
}
