// Stands in for libcuda, libnvrtc and libcublas, so that the code that calls them runs without a GPU.
//
// Work is done at once on the calling thread, so this shows nothing about order or speed. Kernels are
// built with the C++ compiler and may not synchronise their threads. As the real driver does, it refuses a
// thread without a current context, and everything after a trap. EMULATED_DRIVER and EMULATED_GPUS set the
// driver's version and the number of GPUs.

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <string>

namespace {

enum Status { ok = 0, no_memory = 2, no_device = 100, no_context = 201, bad_ptx = 218, not_found = 500, trapped = 719 };
constexpr size_t memory_bytes = size_t{1} << 30;
constexpr int compilation_failed = 6;

// What NVRTC returns as PTX is this, followed by the source.
const std::string prelude = R"(// emulated
#include <utility>
#define __global__
struct Index { unsigned x, y, z; };
static thread_local Index blockIdx, blockDim, threadIdx;
static void __trap() { throw 0; }
template <class... A, std::size_t... I> void call(void (*f)(A...), void** args, std::index_sequence<I...>) {
    f(*static_cast<A*>(args[I])...);
}
template <class... A> bool run(void (*f)(A...), unsigned blocks, unsigned threads, void** args) try {
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) call(f, args, std::index_sequence_for<A...>());
    return true;
} catch (int) { return false; }
)";

using Kernel = bool (*)(unsigned blocks, unsigned threads, void** args);
struct Built { void* library; std::string log; };
struct Program { std::string ptx, log; };

thread_local void* current_context;
std::atomic<bool> has_trapped;
char handles[8];

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
int status() { return !current_context ? no_context : has_trapped ? trapped : ok; }
template <class T, class V> int give(T* out, V value, int result = ok) { *out = value; return result; }

Built build(const std::string& source) {
    static std::mutex lock;
    static std::map<std::string, Built> known;
    std::lock_guard guard(lock);
    if (known.count(source)) return known[source];
    auto name = "cuda-emulator-" + std::to_string(getpid()) + "-" + std::to_string(known.size());
    std::string path = std::filesystem::temp_directory_path() / name;
    std::ofstream(path + ".cpp") << source;
    bool is_built = !system(("p='" + path + "'; c++ -O1 -fPIC -shared -o \"$p.so\" \"$p.cpp\" 2>\"$p.log\"").c_str());
    std::ifstream log(path + ".log");
    Built built{is_built ? dlopen((path + ".so").c_str(), RTLD_NOW) : nullptr, {std::istreambuf_iterator<char>(log), {}}};
    for (auto end : {".cpp", ".so", ".log"}) std::filesystem::remove(path + end);
    return known[source] = built;
}

int allocate(void** out, size_t bytes) {
    if (status() || bytes > memory_bytes) return status() ? status() : no_memory;
    // Not zeros, which nobody may count on.
    return give(out, memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xAB, bytes));
}

}  // namespace

#define SUCCEEDS(name) int name() { return ok; }
#define NEEDS_CONTEXT(name) int name() { return status(); }
#define MAKES_HANDLE(name) int name(void** out) { return give(out, handles, status()); }
#define COPIES(name) int name(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), status(); }
#define FREES(name) int name(void* memory) { return free(memory), status(); }

extern "C" {

int cuDriverGetVersion(int* out) { return give(out, setting("EMULATED_DRIVER", 13000)); }
int cuInit() { return setting("EMULATED_GPUS", 2) ? ok : no_device; }
int cuDeviceGetCount(int* out) { return give(out, setting("EMULATED_GPUS", 2)); }
int cuDeviceGet(int* out, int ordinal) { return give(out, ordinal); }
int cuDeviceGetName(char* out, int len) { return snprintf(out, len, "Emulated GPU"), ok; }
int cuDeviceTotalMem_v2(size_t* out) { return give(out, memory_bytes); }
int cuDeviceGetAttribute(int* out) { return give(out, 1); }
int cuDeviceCanAccessPeer(int* out) { return give(out, 1); }
int cuDevicePrimaryCtxRetain(void** out, int device) { return give(out, handles + device); }
int cuCtxGetCurrent(void** out) { return give(out, current_context); }
int cuCtxSetCurrent(void* context) { return give(&current_context, context); }
int cuGetErrorString(int, const char** out) { return give(out, "an emulated error"); }
int cuGetErrorName(int, const char** out) { return give(out, "EMULATED"); }
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
NEEDS_CONTEXT(cuCtxEnablePeerAccess)
NEEDS_CONTEXT(cuCtxSynchronize)

MAKES_HANDLE(cuStreamCreate)
MAKES_HANDLE(cuEventCreate)
NEEDS_CONTEXT(cuStreamDestroy_v2)
NEEDS_CONTEXT(cuStreamSynchronize)
NEEDS_CONTEXT(cuStreamWaitEvent)
NEEDS_CONTEXT(cuEventDestroy_v2)
NEEDS_CONTEXT(cuEventRecord)
NEEDS_CONTEXT(cuEventQuery)

int cuMemAlloc_v2(void** out, size_t bytes) { return allocate(out, bytes); }
int cuMemAllocAsync(void** out, size_t bytes) { return allocate(out, bytes); }
int cuMemHostAlloc(void** out, size_t bytes) { return allocate(out, bytes); }
int cuMemsetD8Async(void* at, unsigned char value, size_t bytes) { return memset(at, value, bytes), status(); }
FREES(cuMemFree_v2)
FREES(cuMemFreeAsync)
FREES(cuMemFreeHost)
COPIES(cuMemcpyAsync)
COPIES(cuMemcpyHtoDAsync_v2)
COPIES(cuMemcpyDtoDAsync_v2)

int cuModuleLoadData(std::string** out, const char* ptx) {
    if (std::string(ptx).rfind(prelude, 0)) return bad_ptx;
    return give(out, new std::string(ptx), status());
}
int cuModuleLoadDataEx(std::string** out, const char* ptx) { return cuModuleLoadData(out, ptx); }
int cuModuleUnload(std::string* module) { return delete module, status(); }
int cuModuleGetFunction(void** out, std::string* module, const char* entry) {
    auto launcher = "\nextern \"C\" bool launch(unsigned b, unsigned t, void** a) { return run(" + std::string(entry);
    void* library = build(*module + launcher + ", b, t, a); }").library;
    return library ? give(out, dlsym(library, "launch"), status()) : not_found;
}
int cuLaunchKernel(Kernel kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, void*, void** args) {
    int before = status();
    if (!before && !kernel(blocks, threads, args)) has_trapped = true;
    return before;
}

void emulateTrap() { has_trapped = true; }

int nvrtcVersion(int* major, int* minor) { return give(major, 12), give(minor, 0); }
int nvrtcCreateProgram(Program** out, const char* source) { return give(out, new Program{prelude + source, ""}); }
int nvrtcCompileProgram(Program* program) {
    Built built = build(program->ptx);
    return give(&program->log, built.log, built.library ? ok : compilation_failed);
}
int nvrtcGetPTXSize(Program* program, size_t* out) { return give(out, program->ptx.size() + 1); }
int nvrtcGetPTX(Program* program, char* out) { return strcpy(out, program->ptx.c_str()), ok; }
int nvrtcGetCUBINSize(Program* program, size_t* out) { return nvrtcGetPTXSize(program, out); }
int nvrtcGetCUBIN(Program* program, char* out) { return nvrtcGetPTX(program, out); }
int nvrtcGetProgramLogSize(Program* program, size_t* out) { return give(out, program->log.size() + 1); }
int nvrtcGetProgramLog(Program* program, char* out) { return strcpy(out, program->log.c_str()), ok; }
int nvrtcDestroyProgram(Program** program) { return delete *program, ok; }

MAKES_HANDLE(cublasCreate_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasDestroy_v2)
int cublasSgemm_v2(void*, int transposes_a, int transposes_b, int m, int n, int k, const float* alpha, const float* a,
                   int lda, const float* b, int ldb, const float* beta, float* c, int ldc) {
    if (transposes_a || transposes_b) abort();
    for (int column = 0; column < n; column++) {
        for (int row = 0; row < m; row++) {
            float sum = 0, &out = c[column * ldc + row];
            for (int i = 0; i < k; i++) sum += a[i * lda + row] * b[column * ldb + i];
            out = *alpha * sum + (*beta ? *beta * out : 0);
        }
    }
    return status();
}
}
